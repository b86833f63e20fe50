//! What a save writes, and what a failed one leaves.

use std::collections::BTreeMap;
use std::fs;

use anyhow::Result;
use cuda_copy::safetensors::{Checkpoint, View, save};
use cuda_copy::{Dtype, F8E4M3, F8E5M2, Pod, Queue, Space, bf16, f16};
use cuda_copy_tests::data::{MIB, noise};
use cuda_copy_tests::expect::{invalid, same};
use cuda_copy_tests::threads::in_parallel;
use cuda_copy_tests::{Env, register};
use cuda_sim::Failure;
use safetensors::SafeTensors;
use tempfile::TempDir;

use super::{DTYPES, file_of, of_every_type, put, stored};

fn what_is_saved_is_what_was_loaded(env: &Env) -> Result<()> {
    let (folder, mut all, queue) = (TempDir::new()?, of_every_type(), Queue::new(&env.device())?);
    // One that goes alone, and more that go together than one batch holds.
    for (index, len) in [3 * MIB + 1].into_iter().chain([MIB - 1; 10]).enumerate() {
        all.push(stored(&index.to_string(), "U8", &[len], &noise(index, len)));
    }
    let path = put(&folder, "model.safetensors", file_of(&all))?;
    let (checkpoint, permissions) = (Checkpoint::open(&path)?, fs::metadata(&path)?.permissions());
    let tensors = checkpoint.load(&queue, checkpoint.entries())?;
    drop(checkpoint);
    let metadata = BTreeMap::from([("step".to_owned(), "7".to_owned())]);
    save(&queue, &path, &tensors, &metadata)?;

    let file = fs::read(&path)?;
    let (found, (_, header)) = (
        SafeTensors::deserialize(&file)?,
        SafeTensors::read_metadata(&file)?,
    );
    assert_eq!(
        (
            found.len(),
            &header.metadata().as_ref().unwrap()["step"][..]
        ),
        (all.len(), "7")
    );
    for (name, dtype, shape, bytes) in &all {
        let tensor = found.tensor(name)?;
        assert_eq!(
            (&tensor.dtype().to_string()[..], tensor.shape()),
            (*dtype, &shape[..])
        );
        let position = tensor.data().as_ptr().addr() - file.as_ptr().addr();
        assert!(position.is_multiple_of(tensor.dtype().bitsize().div_ceil(8)));
        same(tensor.data(), bytes);
    }

    let empty = folder.path().join("empty.safetensors");
    for metadata in [metadata, BTreeMap::new()] {
        save(&queue, &empty, &tensors[..0], &metadata)?;
        assert_eq!(Checkpoint::open(&empty)?.metadata(), &metadata);
    }
    assert_eq!(
        [&path, &empty].map(|it| fs::metadata(it).unwrap().permissions()),
        [(); 2].map(|()| permissions.clone())
    );
    Ok(())
}

fn the_same_save_gives_the_same_bytes(env: &Env) -> Result<()> {
    let (folder, queue) = (TempDir::new()?, Queue::new(&env.device())?);
    let (path, bytes) = (folder.path().join("model"), queue.upload(b"abcd")?);
    let views = [
        View::new("z", Dtype::U8, &[4], &bytes),
        View::new("y", Dtype::I8, &[2, 2], &bytes),
        View::new("x", Dtype::F32, &[], &bytes),
    ];
    let metadata = BTreeMap::from_iter(('a'..='h').map(|key| (key.into(), String::new())));
    let json = concat!(
        r#"{"__metadata__":{"a":"","b":"","c":"","d":"","e":"","f":"","g":"","h":""},"#,
        r#""x":{"dtype":"F32","shape":[],"data_offsets":[0,4]},"#,
        r#""z":{"dtype":"U8","shape":[4],"data_offsets":[4,8]},"#,
        r#""y":{"dtype":"I8","shape":[2,2],"data_offsets":[8,12]}}"#,
    );
    let padded = format!("{json:0$}", json.len().next_multiple_of(8));
    for _ in 0..2 {
        save(&queue, &path, views, &metadata)?;
        same(
            &fs::read(&path)?,
            &[super::framed(&padded), b"abcd".repeat(3)].concat(),
        );
    }
    Ok(())
}

fn numbers_are_saved_only_as_their_own_type(env: &Env) -> Result<()> {
    /// Saves a buffer of `T` as each of `dtypes`, and lists those that were not refused.
    fn accepted<T: Pod>(queue: &Queue, dtypes: &[Dtype]) -> Result<String> {
        let (folder, buffer) = (TempDir::new()?, queue.zeros::<T>(48 / size_of::<T>())?);
        let mut accepted = Vec::new();
        for &dtype in dtypes {
            let (path, shape) = (
                folder.path().join(dtype.to_string()),
                [48 * 8 / dtype.bits()],
            );
            let view = View::new("w", dtype, &shape, &buffer);
            match save(queue, &path, [view], &BTreeMap::new()) {
                Ok(()) => accepted.push(dtype.to_string()),
                refusal => {
                    invalid(refusal, &["`w`", &format!("as {dtype}"), "cast"]);
                    assert!(!path.exists());
                }
            }
        }
        Ok(accepted.join(" "))
    }

    let (folder, queue) = (TempDir::new()?, Queue::new(&env.device())?);
    let empty = DTYPES.map(|(name, _)| stored(name, name, &[0], &[]));
    let listed = Checkpoint::open(put(&folder, "model", file_of(&empty))?)?;
    let dtypes = DTYPES.map(|(name, _)| listed.get(name).unwrap().dtype());
    let any = DTYPES.map(|(name, _)| name).join(" ");
    macro_rules! check {
        ($($element:ty => $expected:expr,)*) => {$(
            assert_eq!(accepted::<$element>(&queue, &dtypes)?, $expected, stringify!($element));
        )*};
    }
    check! {
        bf16 => "BF16", f16 => "F16", f32 => "F32 C64", f64 => "F64",
        F8E4M3 => "F8_E4M3", F8E5M2 => "F8_E5M2",
        i8 => "I8", i16 => "I16", i32 => "I32", i64 => "I64", isize => "I64", i128 => "",
        u16 => "U16", u32 => "U32", u64 => "U64", usize => "U64", u128 => "",
        [bf16; 4] => "BF16", [[f32; 2]; 3] => "F32 C64",
        cuda_copy::Complex<f32> => "F32 C64", [cuda_copy::Complex<f64>; 3] => "F64",
        u8 => any, [u8; 3] => any, std::num::Wrapping<u16> => any,
    }
    Ok(())
}

fn a_failed_save_leaves_the_earlier_file_and_no_other(env: &Env) -> Result<()> {
    let (folder, queue, none) = (TempDir::new()?, Queue::new(&env.device())?, BTreeMap::new());
    let (path, words) = (put(&folder, "model", "earlier")?, queue.zeros::<f32>(MIB)?);
    let view = |name, shape| View::new(name, Dtype::F32, shape, &words);
    let good = view("w", &[MIB]);
    for (other, phrase) in [
        (good, "`w` is taken"),
        (view("__metadata__", &[MIB]), "`__metadata__` is taken"),
        (view("short", &[MIB, 2]), "not [1048576, 2] of F32"),
        (view("vast", &[usize::MAX, 2]), "`vast`"),
    ] {
        invalid(
            save(&queue, &path, [good, other], &none),
            &["model", phrase],
        );
    }
    let wordy = BTreeMap::from([(String::new(), "a".repeat(100_000_000))]);
    invalid(save(&queue, &path, [good], &wordy), &["limit of 100 MB"]);
    invalid(
        save(&queue, folder.path().join("absent/model"), [good], &none),
        &["absent/model"],
    );
    invalid(
        save(&queue, &folder, [good], &none),
        &["not an ordinary file"],
    );
    env.expect_sim()
        .inject(Failure::every("cuEventSynchronize"));
    assert!(save(&queue, &path, [good], &none).is_err());
    env.expect_sim().clear_failures();
    assert_eq!(
        (fs::read(&path)?, fs::read_dir(&folder)?.count()),
        (b"earlier".into(), 1)
    );
    Ok(())
}

/// A link to itself fails for root too, as one into a closed folder would not.
#[cfg(unix)]
fn a_save_fails_if_it_cannot_look_at_the_earlier_file(env: &Env) -> Result<()> {
    use cuda_copy::ErrorKind;
    use cuda_copy_tests::expect::refused;

    let (folder, queue) = (TempDir::new()?, Queue::new(&env.device())?);
    let link_and_save = |name: &str, target: &str| {
        let path = folder.path().join(name);
        std::os::unix::fs::symlink(target, &path)?;
        let outcome = save(&queue, &path, [] as [View<'_>; 0], &BTreeMap::new());
        anyhow::Ok((outcome, path.is_symlink()))
    };
    let (outcome, is_link) = link_and_save("circle", "circle")?;
    refused(outcome, ErrorKind::Io, &["cannot save", "circle"]);
    assert!(is_link && fs::read_dir(&folder)?.count() == 1);
    let (outcome, is_link) = link_and_save("dangling", "absent")?;
    assert!(outcome.is_ok() && !is_link);
    Ok(())
}

#[cfg(unix)]
register! { sim: [a_save_fails_if_it_cannot_look_at_the_earlier_file] }

fn threads_load_and_save_with_little_pinned_memory(env: &Env) -> Result<()> {
    let sizes = [4 * MIB].into_iter().chain([MIB / 4; 8]).enumerate();
    let all = Vec::from_iter(
        sizes.map(|(at, len)| stored(&at.to_string(), "U8", &[len], &noise(at, len))),
    );
    let folder = TempDir::new()?;
    let checkpoint = Checkpoint::open(put(&folder, "model", file_of(&all))?)?;
    env.device().pool(Space::Pinned).set_cap(Some(MIB))?;
    in_parallel(0..2, |thread| {
        let (queue, path) = (
            Queue::new(&env.device())?,
            folder.path().join(thread.to_string()),
        );
        for _ in 0..5 {
            let tensors = checkpoint.load(&queue, checkpoint.entries())?;
            save(&queue, &path, &tensors, &BTreeMap::new())?;
        }
        let file = fs::read(&path)?;
        for (name, .., bytes) in &all {
            same(SafeTensors::deserialize(&file)?.tensor(name)?.data(), bytes);
        }
        Ok(())
    })
}

register! {
    alone: [threads_load_and_save_with_little_pinned_memory],
    both: [what_is_saved_is_what_was_loaded],
    sim: [
        the_same_save_gives_the_same_bytes,
        numbers_are_saved_only_as_their_own_type,
        a_failed_save_leaves_the_earlier_file_and_no_other,
    ],
}
