//! Good checkpoints load, and each kind of bad one is refused by name.

use std::{fs, path::PathBuf};

use anyhow::Result;
use cuda_copy::{Queue, QueueOptions};
use cuda_sim::Sim;
use safetensors::{Dtype, tensor::TensorView};
use tempfile::TempDir;

use crate::{checkpoint::Checkpoint, generate, load};

/// A file as the safetensors crate writes it.
fn serialize(tensors: &[(&str, &[u8])]) -> Result<Vec<u8>> {
    let mut views = Vec::new();
    for &(name, data) in tensors {
        views.push((name, TensorView::new(Dtype::U8, vec![data.len()], data)?));
    }
    Ok(safetensors::serialize(views, None)?)
}

fn save(folder: &TempDir, name: &str, bytes: impl AsRef<[u8]>) -> Result<PathBuf> {
    let path = folder.path().join(name);
    fs::write(&path, bytes)?;
    Ok(path)
}

/// A queue that cuts even small tensors into chunks for its workers.
fn queue() -> Result<Queue> {
    let options = QueueOptions::new()
        .workers(2)
        .chunk_size(4096)
        .large_from(4096);
    Ok(options.open(&Sim::new().device(0)?)?)
}

#[track_caller]
fn assert_fails<T>(result: Result<T>, causes: &[&str]) {
    let message = format!("{:#}", result.err().expect("it should fail"));
    for cause in causes {
        assert!(message.contains(cause), "`{cause}` is not in: {message}");
    }
}

#[test]
fn shards_load_both_ways_by_name_or_by_index() -> Result<()> {
    let (folder, queue) = (TempDir::new()?, queue()?);
    let large: Vec<u8> = (0..=250).cycle().take(100_001).collect();
    let shards = vec![
        save(
            &folder,
            "1.safetensors",
            serialize(&[("a", b"abc"), ("b", &large)])?,
        )?,
        save(&folder, "2.safetensors", serialize(&[("empty", b"")])?)?,
    ];
    let index =
        r#"{"weight_map": {"a": "1.safetensors", "b": "1.safetensors", "empty": "2.safetensors"}}"#;

    for paths in [shards, vec![save(&folder, "model.index.json", index)?]] {
        let checkpoint = Checkpoint::open(&paths)?;
        checkpoint.warm_page_cache()?;
        let mut staged = load::allocate(&queue, &checkpoint)?;
        let mut mapped = load::allocate(&queue, &checkpoint)?;
        load::through_staging(&queue, &checkpoint, &mut staged)?;
        load::through_memory_map(&queue, &checkpoint, &mut mapped)?;
        for buffers in [staged, mapped] {
            let found = buffers.iter().map(|buffer| queue.to_vec(buffer));
            assert_eq!(
                found.collect::<Result<Vec<_>, _>>()?,
                [b"abc", &large[..], b""]
            );
        }
    }
    Ok(())
}

#[test]
fn a_generated_file_is_valid_and_replaces_nothing() -> Result<()> {
    let folder = TempDir::new()?;
    let path = folder.path().join("generated.safetensors");
    generate::write(&path, 1_500_000)?;
    assert_fails(generate::write(&path, 2), &["cannot write", "exists"]);
    assert_eq!(
        safetensors::SafeTensors::deserialize(&fs::read(&path)?)?.len(),
        2
    );
    assert_eq!(Checkpoint::open(&[path])?.bytes(), 1_500_000);
    Ok(())
}

#[test]
fn one_wrong_byte_on_the_device_fails_the_check() -> Result<()> {
    let (folder, queue) = (TempDir::new()?, queue()?);
    let checkpoint =
        Checkpoint::open(&[save(&folder, "model", serialize(&[("w", b"weights")])?)?])?;
    load::verify(&queue, &checkpoint, &[queue.upload(b"weights")?])?;
    assert_fails(
        load::verify(&queue, &checkpoint, &[queue.upload(b"weightz")?]),
        &["`w` differs"],
    );
    Ok(())
}

#[test]
fn a_file_cut_anywhere_is_called_truncated() -> Result<()> {
    let (folder, whole) = (TempDir::new()?, serialize(&[("w", b"weights")])?);
    for len in 1..whole.len() {
        assert_fails(
            Checkpoint::open(&[save(&folder, "cut", &whole[..len])?]),
            &["cut: it is truncated"],
        );
    }
    Ok(())
}

#[test]
fn a_file_cut_after_it_was_opened_names_the_tensor() -> Result<()> {
    let (folder, queue) = (TempDir::new()?, queue()?);
    let whole = serialize(&[("w", &[7; 50_000])])?;
    let checkpoint = Checkpoint::open(&[save(&folder, "model", &whole)?])?;
    save(&folder, "model", &whole[..30_000])?;
    let mut buffers = load::allocate(&queue, &checkpoint)?;
    assert_fails(
        load::through_staging(&queue, &checkpoint, &mut buffers),
        &["`w`", "truncated"],
    );
    Ok(())
}

#[test]
fn a_wrong_file_is_refused_with_its_name_and_the_cause() -> Result<()> {
    let folder = TempDir::new()?;
    let framed = |json: &str| [&(json.len() as u64).to_le_bytes(), json.as_bytes()].concat();
    let misshapen = framed(r#"{"w": {"dtype": "F32", "shape": [2], "data_offsets": [0, 4]}}"#);
    let padded = [serialize(&[("w", b"weights")])?, vec![0; 3]].concat();
    let cases: [(&str, &[u8], &str); 8] = [
        ("nothing", b"", "it is empty"),
        ("pointer", b"version https://git-lfs", "git lfs pull"),
        ("model.pt", b"PK\x03\x04\0\0\x08\x08\0\0", "zip archive"),
        ("notes.txt", b"some other text", "not a safetensors file"),
        (
            "garbled",
            &framed("not JSON"),
            "not a valid safetensors header",
        ),
        ("misshapen", &misshapen, "shape"),
        ("padded", &padded, "3 bytes follow"),
        ("config.json", b"{}", "not an index"),
    ];
    for (name, bytes, cause) in cases {
        assert_fails(
            Checkpoint::open(&[save(&folder, name, bytes)?]),
            &[name, cause],
        );
    }
    Ok(())
}

#[test]
fn a_missing_shard_a_folder_and_a_repeated_tensor_are_refused() -> Result<()> {
    let folder = TempDir::new()?;
    let index = save(
        &folder,
        "index.json",
        r#"{"weight_map": {"w": "absent.safetensors"}}"#,
    )?;
    assert_fails(
        Checkpoint::open(&[index]),
        &["absent.safetensors", "os error 2"],
    );
    assert_fails(
        Checkpoint::open(&[folder.path().into()]),
        &["it is a folder"],
    );
    let shard = save(&folder, "model", serialize(&[("w", b"weights")])?)?;
    assert_fails(
        Checkpoint::open(&[shard.clone(), shard]),
        &["`w` is in both"],
    );
    Ok(())
}
