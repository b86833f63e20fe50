//! Writes a checkpoint of made-up weights.

use std::{fs::File, io::Write, path::Path};

use anyhow::{Context, Result};
use serde_json::{Map, json};

/// The bytes of each tensor in a transformer layer of width 4,096, in bf16.
const LAYER: [(&str, u64); 5] = [
    ("norm", 8 << 10),
    ("attention.out", 32 << 20),
    ("attention.qkv", 96 << 20),
    ("mlp.up", 128 << 20),
    ("mlp.down", 128 << 20),
];

/// Writes a new file with `bytes` of tensors, an even number. It never replaces a file, which could
/// be a real checkpoint.
pub fn write(path: &Path, bytes: u64) -> Result<()> {
    let file = File::create_new(path).map_err(anyhow::Error::from);
    file.and_then(|file| fill(file, bytes))
        .with_context(|| format!("cannot write {}", path.display()))
}

fn fill(mut file: File, bytes: u64) -> Result<()> {
    let mut tensors = Map::new();
    let mut start = 0;
    for (index, (name, size)) in LAYER.iter().cycle().enumerate() {
        if start == bytes {
            break;
        }
        let end = bytes.min(start + size);
        let tensor =
            json!({"dtype": "BF16", "shape": [(end - start) / 2], "data_offsets": [start, end]});
        tensors.insert(format!("layers.{}.{name}", index / LAYER.len()), tensor);
        start = end;
    }
    let mut header = serde_json::to_vec(&tensors)?;
    header.resize(header.len().next_multiple_of(8), b' ');
    file.write_all(&(header.len() as u64).to_le_bytes())?;
    file.write_all(&header)?;

    // No two words are alike, so a chunk that lands in the wrong place shows.
    let mut words = vec![0_u64; 128 << 10];
    let mut next = 0_u64;
    for start in (0..bytes).step_by(size_of_val(&*words)) {
        words.fill_with(|| {
            next = next.wrapping_add(0x9e37_79b9_7f4a_7c15);
            next
        });
        let chunk: &[u8] = bytemuck::cast_slice(&words);
        file.write_all(&chunk[..usize::try_from((bytes - start).min(chunk.len() as u64))?])?;
    }
    Ok(())
}
