//! Choosing among a folder's files: variants, series of shards, and what an earlier save has left.

use std::fs;

use anyhow::Result;
use cuda_copy::safetensors::Checkpoint;
use cuda_copy_tests::expect::invalid;
use cuda_copy_tests::{Env, register};
use tempfile::TempDir;

use super::{index, names, put, shard};

/// An index, its shards with `#` for the numbering, and the single file that would take their place.
#[rustfmt::skip]
const NAMINGS: [[&str; 3]; 8] = [
    ["model.safetensors.index.json", "model-#.safetensors", "model.safetensors"],
    ["model.safetensors.index.json", "model.safetensors-#.safetensors", "model.safetensors"],
    ["unet.safetensors.index.json", "unet-#.safetensors", "unet.safetensors"],
    ["qwen2.5.safetensors.index.json", "qwen2.5_#.safetensors", "qwen2.5.safetensors"],
    // Variants, as transformers and diffusers name them now, and as diffusers used to.
    ["model.safetensors.index.fp16.json", "model.fp16-#.safetensors", "model.fp16.safetensors"],
    ["unet.safetensors.index.non_ema.json", "unet.non_ema-#.safetensors", "unet.non_ema.safetensors"],
    ["unet.safetensors.fp16.index.json", "unet-#.fp16.safetensors", "unet.fp16.safetensors"],
    ["unet.safetensors.mine.index.json", "unet-#.mine.safetensors", "unet.mine.safetensors"],
];

/// Writes an index and its shards, which have the tensors `a` and `b`. Gives the shards' names.
fn put_sharded(folder: &TempDir, name: &str, pattern: &str) -> Result<[String; 2]> {
    let [a, b] = [1, 2].map(|it| pattern.replace('#', &format!("0000{it}-of-00002")));
    put(folder, name, index([("a", &a[..]), ("b", &b[..])]))?;
    put(folder, &a, shard("a"))?;
    put(folder, &b, shard("b"))?;
    Ok([a, b])
}

fn a_missing_shard_is_named_under_every_naming(_: &Env) -> Result<()> {
    for [name, pattern, _] in NAMINGS {
        for (lost, keeps_index) in [(0, true), (1, true), (0, false), (1, false)] {
            let folder = TempDir::new()?;
            let shards = put_sharded(&folder, name, pattern)?;
            match keeps_index {
                true => drop(put(&folder, "other.safetensors", shard("a"))?),
                false => fs::remove_file(folder.path().join(name))?,
            }
            assert_eq!(names(&folder)?, "ab");
            fs::remove_file(folder.path().join(&shards[lost]))?;
            invalid(Checkpoint::open(&folder), &[&shards[lost]]);
        }
    }
    Ok(())
}

fn a_single_file_beside_all_its_shards_is_refused(_: &Env) -> Result<()> {
    for [name, pattern, single] in NAMINGS {
        let folder = TempDir::new()?;
        let [first, second] = put_sharded(&folder, name, pattern)?;
        let path = put(&folder, single, shard("ba"))?;
        invalid(Checkpoint::open(&folder), &[single, name]);
        assert_eq!(
            [names(path)?, names(folder.path().join(name))?],
            ["ba", "ab"]
        );

        let listed = fs::read(folder.path().join(name))?;
        fs::remove_file(folder.path().join(name))?;
        invalid(Checkpoint::open(&folder), &[single, "-of-00002"]);

        // A save that needs fewer files deletes the earlier shards, and may leave their index.
        put(&folder, name, listed)?;
        for stale in [first, second] {
            fs::remove_file(folder.path().join(stale))?;
        }
        assert_eq!(names(&folder)?, "ba");
    }
    Ok(())
}

fn a_single_file_beside_some_of_its_shards_is_refused(_: &Env) -> Result<()> {
    for [name, pattern, single] in NAMINGS {
        for lost in [0, 1] {
            let folder = TempDir::new()?;
            let shards = put_sharded(&folder, name, pattern)?;
            put(&folder, single, shard("ba"))?;
            fs::remove_file(folder.path().join(&shards[lost]))?;
            invalid(Checkpoint::open(&folder), &[single, name]);
            fs::remove_file(folder.path().join(name))?;
            invalid(Checkpoint::open(&folder), &["-of-00002"]);
        }
    }

    // Only the index tells that a file of such a name is a shard.
    let (folder, name) = (TempDir::new()?, "model.safetensors.index.json");
    put(&folder, "model.safetensors", shard("ba"))?;
    let homes = [("a", "body.safetensors"), ("b", "head.safetensors")];
    put(&folder, name, index(homes))?;
    put(&folder, "head.safetensors", shard("b"))?;
    invalid(Checkpoint::open(&folder), &[name, "may be the newer"]);
    Ok(())
}

fn an_index_may_list_the_single_file(_: &Env) -> Result<()> {
    let (folder, name) = (TempDir::new()?, "model.safetensors.index.json");
    put(&folder, "model.safetensors", shard("a"))?;
    put(&folder, name, index([("a", "./model.safetensors")]))?;
    assert_eq!(names(&folder)?, "a");
    put(
        &folder,
        name,
        index([("a", "model.safetensors"), ("b", "more.safetensors")]),
    )?;
    invalid(Checkpoint::open(&folder), &["more.safetensors"]);
    put(&folder, "more.safetensors", shard("b"))?;
    assert_eq!(names(&folder)?, "ab");
    Ok(())
}

fn the_plain_checkpoint_is_taken_beside_its_variants(_: &Env) -> Result<()> {
    for stem in ["x", "model", "sd-1.5"] {
        let named = |rest: &str| format!("{stem}{rest}");
        let folder = TempDir::new()?;
        let plain = put(&folder, &named(".safetensors"), shard("ba"))?;
        put(&folder, &named(".fp16.safetensors"), shard("ab"))?;
        put(&folder, &named(".mine.safetensors"), shard("abc"))?;
        put(
            &folder,
            &named(".non_ema.safetensors"),
            "version https://git-lfs",
        )?;
        put(
            &folder,
            &named(".int8-00001-of-00002.safetensors"),
            shard("a"),
        )?;
        assert_eq!(names(&folder)?, "ba");
        for (name, pattern) in [
            (".safetensors.index.bf16.json", ".bf16-#.safetensors"),
            (".safetensors.old.index.json", "-#.old.safetensors"),
        ] {
            put_sharded(&folder, &named(name), &named(pattern))?;
            assert_eq!(names(&folder)?, "ba");
        }
        fs::remove_file(plain)?;
        invalid(
            Checkpoint::open(&folder),
            &["index.bf16.json", "old.index.json"],
        );

        let name = named(".safetensors.index.json");
        let [first, _] = put_sharded(&folder, &name, &named("-#.safetensors"))?;
        put(&folder, &first, shard("ac"))?;
        assert_eq!(names(&folder)?, "acb");
        fs::remove_file(folder.path().join(name))?;
        assert_eq!(names(&folder)?, "acb");
    }
    Ok(())
}

fn variants_with_no_plain_checkpoint_are_refused(_: &Env) -> Result<()> {
    let (folder, name) = (TempDir::new()?, "x.safetensors.index.fp16.json");
    put(&folder, "x.bf16.safetensors", shard("ab"))?;
    let second = put(&folder, "x.fp16.safetensors", shard("ab"))?;
    invalid(
        Checkpoint::open(&folder),
        &["x.bf16.safetensors", "x.fp16.safetensors"],
    );
    fs::remove_file(second)?;
    put_sharded(&folder, name, "x.fp16-#.safetensors")?;
    invalid(Checkpoint::open(&folder), &["x.bf16.safetensors", name]);
    let path = |name| folder.path().join(name);
    fs::rename(path("x.bf16.safetensors"), path("x.mine.safetensors"))?;
    invalid(Checkpoint::open(&folder), &["x.mine.safetensors", name]);
    Ok(())
}

fn a_part_that_is_named_like_a_variant_is_not_left_out(_: &Env) -> Result<()> {
    let folder = TempDir::new()?;
    put(&folder, "x.safetensors", shard("ab"))?;
    put(&folder, "x.head.safetensors", shard("c"))?;
    put(&folder, "x.ema.safetensors", shard("d"))?;
    assert_eq!(names(&folder)?, "dcab");
    put(&folder, "x.head.safetensors", shard("bc"))?;
    invalid(Checkpoint::open(&folder), &["`b`", "x.head.safetensors"]);
    put(&folder, "x.head.safetensors", &shard("c")[..20])?;
    invalid(
        Checkpoint::open(&folder),
        &["x.head.safetensors", "truncated"],
    );
    Ok(())
}

fn a_damaged_part_is_not_taken_for_a_variant(_: &Env) -> Result<()> {
    let cut = |names| shard(names).split_last().unwrap().1.to_vec();
    let folder = TempDir::new()?;
    put(&folder, "x.safetensors", shard("ab"))?;
    put(&folder, "x.ema.safetensors", cut("ab"))?;
    assert_eq!(names(&folder)?, "ab");
    let part = put(&folder, "x.ema.safetensors", cut("c"))?;
    invalid(
        Checkpoint::open(&folder),
        &["x.ema.safetensors", "truncated"],
    );
    fs::remove_file(part)?;
    put(&folder, "x.fp32-1-of-2.safetensors", shard("c"))?;
    invalid(
        Checkpoint::open(&folder),
        &["x.fp32-2-of-2.safetensors is missing"],
    );
    Ok(())
}

fn a_series_may_count_from_zero_or_one_padded_or_not(_: &Env) -> Result<()> {
    for (start, numbers, width, count) in [
        ("model-", 1..=10_u8, 0, "10"),
        ("model-", 1..=12, 2, "12"),
        ("model-", 1..=3, 5, "000003"),
        ("model-", 0..=11, 0, "12"),
        ("model-", 0..=2, 5, "00002"),
        ("", 0..=2, 5, "00002"),
    ] {
        let name = |number: u8| format!("{start}{number:0width$}-of-{count}.safetensors");
        let letter = |number: u8| char::from(b'a' + number).to_string();
        let folder = TempDir::new()?;
        for number in numbers.clone() {
            put(&folder, &name(number), shard(&letter(number)))?;
        }
        assert_eq!(
            names(&folder)?,
            String::from_iter(numbers.clone().map(letter))
        );
        // Without its first or last, a series from 0 to its count looks like a whole one of another kind.
        for lost in 1..=*numbers.end() - u8::from(count == "00002") {
            fs::remove_file(folder.path().join(name(lost)))?;
            invalid(
                Checkpoint::open(&folder),
                &[&format!("{} is missing", name(lost))],
            );
            put(&folder, &name(lost), shard(&letter(lost)))?;
        }
    }
    Ok(())
}

register! {
    sim: [
        a_missing_shard_is_named_under_every_naming,
        a_single_file_beside_all_its_shards_is_refused,
        a_single_file_beside_some_of_its_shards_is_refused,
        an_index_may_list_the_single_file,
        the_plain_checkpoint_is_taken_beside_its_variants,
        variants_with_no_plain_checkpoint_are_refused,
        a_part_that_is_named_like_a_variant_is_not_left_out,
        a_damaged_part_is_not_taken_for_a_variant,
        a_series_may_count_from_zero_or_one_padded_or_not,
    ],
}
