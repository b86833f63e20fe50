//! Checkpoints with more files or longer headers than the process has room for.

use std::fmt::Write;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use cuda_copy::safetensors::Checkpoint;
use cuda_copy::{ErrorKind, Queue};
use cuda_copy_tests::data::MIB;
use cuda_copy_tests::expect::refused;
use cuda_copy_tests::heap::bytes_allocated;
use cuda_copy_tests::{Env, register, skip};
use tempfile::TempDir;

use super::{child, file_of, framed, handed_over, index, put, stored};

macro_rules! set_limit {
    ($resource:expr, $most:expr) => {{
        let limit = libc::rlimit {
            rlim_cur: $most as _,
            rlim_max: $most as _,
        };
        // SAFETY: the call only reads `limit`.
        assert_eq!(unsafe { libc::setrlimit($resource, &limit) }, 0);
    }};
}

/// Gives what the child has printed.
fn passes_in_a_child(path: &Path) -> Result<String> {
    let output = child(path)?.output()?;
    ensure!(output.status.success(), "{path:?}: {output:?}");
    Ok(String::from_utf8(output.stdout)?)
}

fn shard_name(number: u16, count: u16) -> String {
    format!("model-{number:05}-of-{count:05}.safetensors")
}

fn numbered(number: u16, value: u16) -> Vec<u8> {
    file_of(&[stored(
        &number.to_string(),
        "U16",
        &[],
        &value.to_le_bytes(),
    )])
}

fn series(count: u16) -> Result<TempDir> {
    let folder = TempDir::new()?;
    for number in 1..=count {
        put(
            &folder,
            &shard_name(number, count),
            numbered(number, number),
        )?;
    }
    Ok(folder)
}

fn more_shards_load_than_may_be_open_at_once(env: &Env) -> Result<()> {
    let Some(folder) = handed_over() else {
        let folder = series(1500)?;
        passes_in_a_child(folder.path())?;
        let homes = Vec::from_iter((1..=1500).map(|it| (it.to_string(), shard_name(it, 1500))));
        let listed = index(homes.iter().map(|(name, file)| (&name[..], &file[..])));
        put(&folder, "model.safetensors.index.json", listed)?;
        return passes_in_a_child(folder.path()).map(drop);
    };
    set_limit!(libc::RLIMIT_NOFILE, 1024);
    std::env::set_current_dir(&folder)?;
    let checkpoints = (0..5).map(|_| Checkpoint::open("."));
    let checkpoints = checkpoints.collect::<Result<Vec<_>, _>>()?;
    std::env::set_current_dir("/")?;
    let queue = Queue::new(&env.device())?;
    for checkpoint in [&checkpoints[0], &checkpoints[4]] {
        let tensors = checkpoint.load(&queue, checkpoint.entries())?;
        assert_eq!(tensors.len(), 1500);
        for (tensor, number) in tensors.iter().zip(1_u16..) {
            assert_eq!(queue.to_vec(tensor.buffer())?, number.to_le_bytes());
        }
    }
    Ok(())
}

fn a_shard_that_was_closed_must_still_be_the_same_file(env: &Env) -> Result<()> {
    let Some(folder) = handed_over() else {
        return passes_in_a_child(series(100)?.path()).map(drop);
    };
    set_limit!(libc::RLIMIT_NOFILE, 64);
    // One that is dropped gives its share of the open files back.
    drop(Checkpoint::open(&folder)?);
    let (checkpoint, queue) = (Checkpoint::open(&folder)?, Queue::new(&env.device())?);
    let path = |number| folder.join(shard_name(number, 100));
    for number in [2, 99] {
        fs::write(folder.join("new"), numbered(number, 0))?;
        fs::rename(folder.join("new"), path(number))?;
    }
    fs::remove_file(path(100))?;
    refused(
        checkpoint.load(&queue, ["99"]),
        ErrorKind::Io,
        &["00099-of", "changed"],
    );
    refused(
        checkpoint.load(&queue, ["100"]),
        ErrorKind::Io,
        &["00100-of"],
    );
    for (name, value) in [("2", 2), ("98", 98)] {
        assert_eq!(
            queue.to_vec(checkpoint.load(&queue, [name])?[0].buffer())?,
            [value, 0]
        );
    }
    Ok(())
}

/// Each name that is tried is allocated, so the bytes allocated count the work. The parser's trial allocations
/// are most of them, so the margin must be narrow.
fn opening_takes_work_in_proportion_to_the_shards(_: &Env) -> Result<()> {
    let work = |count| {
        let folder = series(count)?;
        let (bytes, opened) = bytes_allocated(|| Checkpoint::open(&folder));
        assert_eq!(opened?.entries().len(), usize::from(count));
        anyhow::Ok(bytes / usize::from(count))
    };
    let (few, many) = (work(200)?, work(1500)?);
    assert!(
        many < few + few / 8,
        "{few} and {many} bytes for each shard"
    );
    Ok(())
}

fn address_space() -> Result<usize> {
    let counts = fs::read_to_string("/proc/self/statm")?;
    let pages: usize = counts.split(' ').next().context("no size")?.parse()?;
    Ok(pages * cuda_copy_tests::heap::page_size())
}

/// `count` items with commas between them, in which `#` stands for the item's number.
fn list(count: usize, item: &str) -> String {
    let ((start, end), mut text) = (item.split_once('#').unwrap(), String::new());
    for number in 0..count {
        write!(text, "{start}{number:x}{end},").unwrap();
    }
    text.pop();
    text
}

fn a_header_too_long_for_the_address_space_is_out_of_memory(_: &Env) -> Result<()> {
    if address_space()? > 1 << 40 {
        return skip("a sanitizer cannot run with a limit on the address space");
    }
    if let Some(path) = handed_over() {
        set_limit!(libc::RLIMIT_AS, address_space()? + 64 * MIB);
        match Checkpoint::open(path) {
            Ok(checkpoint) => println!("Opened {}", checkpoint.metadata().len()),
            Err(error) => println!("{:?} {}", error.kind(), error.to_string().len() < 1000),
        }
        return Ok(());
    }
    let metadata = |pairs: &str| framed(&format!(r#"{{"__metadata__":{{{pairs}}}}}"#));
    let tensor = |fields: &str| framed(&format!(r#"{{"w":{{{fields},"data_offsets":[0,0]}}}}"#));
    let empty = r##""#":{"dtype":"U8","shape":[0],"data_offsets":[0,0]}"##;
    let (dims, long) = ("0,".repeat(10_000_000), "\u{7f}".repeat(15 * MIB));
    let (folder, short) = (TempDir::new()?, "OutOfMemory true");
    for (name, bytes, expected) in [
        (
            "few",
            metadata(&list(50_000, r##""#":"""##)),
            "Opened 50000",
        ),
        ("keys", metadata(&list(4_000_000, r##""#":"""##)), short),
        (
            "escapes",
            metadata(&format!(r#""a":"{}\n""#, long.repeat(4))),
            short,
        ),
        (
            "limit",
            metadata(&format!(r#""a":"{}""#, long.repeat(6))),
            short,
        ),
        (
            "tensors",
            framed(&format!("{{{}}}", list(1_000_000, empty))),
            short,
        ),
        (
            "dims",
            tensor(&format!(r#""dtype":"U8","shape":[{dims}0]"#)),
            short,
        ),
        (
            "dtype",
            tensor(&format!(r#""dtype":"{long}","shape":[0]"#)),
            "InvalidInput true",
        ),
        (
            "shape",
            tensor(&format!(r#""dtype":"U8","shape":"{long}""#)),
            "InvalidInput true",
        ),
        (
            "i.json",
            format!(
                r#"{{"weight_map":{{{}}}}}"#,
                list(1_500_000, r##""#":"f""##)
            )
            .into(),
            short,
        ),
    ] {
        let printed = passes_in_a_child(&put(&folder, name, bytes)?)?;
        ensure!(printed.contains(expected), "{name}: {printed}");
    }
    Ok(())
}

/// As when an allocator has no room for another heap, and maps a page for each small allocation.
fn no_limit_on_the_address_space_aborts_an_open(_: &Env) -> Result<()> {
    if address_space()? > 1 << 40 {
        return skip("a sanitizer cannot run with a limit on the address space");
    }
    let Some(path) = handed_over() else {
        let json = format!(
            r#"{{"__metadata__":{{{}}}}}"#,
            list(4_000_000, r##""#":"""##)
        );
        let folder = TempDir::new()?;
        return passes_in_a_child(&put(&folder, "keys", framed(&json))?).map(drop);
    };
    let used = address_space()?;
    for mib in [256, 200, 150, 100, 50, 2] {
        set_limit!(libc::RLIMIT_AS, used + mib * MIB);
        refused(
            Checkpoint::open(&path),
            ErrorKind::OutOfMemory,
            &["keys", "host memory"],
        );
    }
    Ok(())
}

fn a_header_may_be_as_long_as_the_format_allows(_: &Env) -> Result<()> {
    let (folder, value) = (TempDir::new()?, "a".repeat(100_000_000 - 25));
    let file = framed(&format!(r#"{{"__metadata__":{{"k":"{value}"}}}}"#));
    assert_eq!(file.len(), 8 + 100_000_000);
    assert!(Checkpoint::open(put(&folder, "model", file)?)?.metadata()["k"] == value);
    Ok(())
}

register! {
    sim: [
        more_shards_load_than_may_be_open_at_once,
        a_shard_that_was_closed_must_still_be_the_same_file,
        opening_takes_work_in_proportion_to_the_shards,
        a_header_too_long_for_the_address_space_is_out_of_memory,
        no_limit_on_the_address_space_aborts_an_open,
        a_header_may_be_as_long_as_the_format_allows,
    ],
}
