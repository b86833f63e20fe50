//! Opens the files of a checkpoint, and finds where each tensor lies in them.
//!
//! A safetensors file is a little-endian `u64`, that many bytes of JSON, and then the tensors.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    fs::{self, File},
    io::{self, Read},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use safetensors::tensor::Metadata;
use serde::Deserialize;

/// The format's own limit on the JSON.
const MAX_HEADER: u64 = 100_000_000;

/// How the files begin that are most often mistaken for a safetensors file.
const LOOKALIKES: [(&[u8], &str); 5] = [
    (b"version ", "a Git LFS pointer: run `git lfs pull`"),
    (
        b"PK\x03\x04",
        "a zip archive, such as PyTorch saves: convert it to safetensors",
    ),
    (b"GGUF", "a GGUF file: convert it to safetensors"),
    (b"<!", "a web page: download the file itself"),
    (b"<html", "a web page: download the file itself"),
];

pub struct Checkpoint {
    pub shards: Vec<Shard>,
}

pub struct Shard {
    pub path: PathBuf,
    pub file: File,
    /// In the order of the file.
    pub tensors: Vec<Tensor>,
}

pub struct Tensor {
    pub name: String,
    /// Where its bytes start in the file.
    pub start: u64,
    pub len: usize,
}

impl Checkpoint {
    /// Reads and checks every header. A `.json` path stands for the shards that it lists.
    pub fn open(paths: &[PathBuf]) -> Result<Self> {
        let cannot_load = |path: &Path| format!("cannot load {}", path.display());
        let mut shards = Vec::new();
        for path in paths {
            for path in expand(path).with_context(|| cannot_load(path))? {
                shards.push(Shard::open(&path).with_context(|| cannot_load(&path))?);
            }
        }
        let checkpoint = Self { shards };

        let mut homes = HashMap::new();
        for (shard, Tensor { name, .. }) in checkpoint.tensors() {
            if let Some(other) = homes.insert(name, &shard.path) {
                let (first, second) = (other.display(), shard.path.display());
                bail!(
                    "tensor `{name}` is in both {first} and {second}: give the shards of one checkpoint, each once"
                );
            }
        }
        Ok(checkpoint)
    }

    pub fn tensors(&self) -> impl Iterator<Item = (&Shard, &Tensor)> {
        self.shards
            .iter()
            .flat_map(|shard| shard.tensors.iter().map(move |tensor| (shard, tensor)))
    }

    /// The size of all the tensors.
    pub fn bytes(&self) -> u64 {
        self.tensors().map(|(_, tensor)| tensor.len as u64).sum()
    }

    /// Reads every tensor once, so that no timed way of loading pays for the disk on another's behalf.
    pub fn warm_page_cache(&self) -> Result<()> {
        let mut scratch = vec![0; 1 << 20];
        for (shard, tensor) in self.tensors() {
            for offset in (0..tensor.len).step_by(scratch.len()) {
                let len = scratch.len().min(tensor.len - offset);
                shard.read(&mut scratch[..len], tensor, offset)?;
            }
        }
        Ok(())
    }
}

/// The files that `path` stands for.
fn expand(path: &Path) -> Result<BTreeSet<PathBuf>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, PathBuf>,
    }

    ensure!(
        !path.is_dir(),
        "it is a folder: name the .safetensors files in it"
    );
    if path.extension().is_none_or(|extension| extension != "json") {
        return Ok([path.to_owned()].into());
    }
    let index: Index = serde_json::from_slice(&fs::read(path)?)
        .context("it is not an index of safetensors shards")?;
    Ok(index
        .weight_map
        .values()
        .map(|shard| path.with_file_name(shard))
        .collect())
}

impl Shard {
    fn open(path: &Path) -> Result<Self> {
        let mut file = File::open(path)?;
        let size = file.metadata()?.len();
        ensure!(size > 0, "it is empty");
        ensure!(
            size >= 8,
            "it is truncated or not a safetensors file: it has only {size} bytes"
        );

        let mut prefix = [0; 8];
        file.read_exact(&mut prefix)?;
        let header_len = u64::from_le_bytes(prefix);
        if header_len > MAX_HEADER {
            match LOOKALIKES
                .iter()
                .find(|(magic, _)| prefix.starts_with(magic))
            {
                Some((_, what)) => bail!("it is {what}"),
                None => bail!(
                    "it is not a safetensors file: it starts with \"{}\"",
                    prefix.escape_ascii()
                ),
            }
        }
        let data_start = 8 + header_len;
        ensure!(
            size >= data_start,
            "it is truncated: its header needs {data_start} bytes, and it has {size}"
        );

        let mut header = vec![0; usize::try_from(header_len)?];
        file.read_exact(&mut header)?;
        // Parsing also checks that the tensors follow one another, and that shapes and sizes agree.
        let metadata: Metadata = serde_json::from_slice(&header)
            .context("its header is not a valid safetensors header")?;
        let (needed, found) = (metadata.data_len() as u64, size - data_start);
        ensure!(
            found >= needed,
            "it is truncated: its tensors need {needed} bytes, and it has {found}; download it again"
        );
        ensure!(
            found == needed,
            "it is damaged: {} bytes follow its last tensor",
            found - needed
        );

        let mut tensors: Vec<Tensor> = (metadata.tensors().into_iter())
            .map(|(name, info)| {
                let (start, end) = info.data_offsets;
                Tensor {
                    name,
                    start: data_start + start as u64,
                    len: end - start,
                }
            })
            .collect();
        tensors.sort_by_key(|tensor| tensor.start);
        Ok(Self {
            path: path.to_owned(),
            file,
            tensors,
        })
    }

    /// Fills `dst` from `offset` of a tensor. The read names its position, so threads can share the file.
    pub fn read(&self, dst: &mut [u8], tensor: &Tensor, offset: usize) -> Result<()> {
        read_exact_at(&self.file, dst, tensor.start + offset as u64).with_context(|| {
            format!(
                "cannot read tensor `{}` from {}",
                tensor.name,
                self.path.display()
            )
        })
    }
}

fn read_exact_at(file: &File, mut dst: &mut [u8], mut position: u64) -> io::Result<()> {
    while !dst.is_empty() {
        #[cfg(unix)]
        let read = std::os::unix::fs::FileExt::read_at(file, dst, position);
        #[cfg(windows)]
        let read = std::os::windows::fs::FileExt::seek_read(file, dst, position);
        match read {
            Ok(0) => {
                return Err(io::Error::other(
                    "the file was truncated after it was opened",
                ));
            }
            Ok(count) => {
                dst = &mut dst[count..];
                position += count as u64;
            }
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}
