//! One safetensors file: a little-endian `u64`, that many bytes of JSON, and then the tensors.

use std::collections::HashMap;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::dtype::from_stored;
use super::file::{self, failed, unusable};
use super::header::{Header, Listed};
use super::{Dtype, Shape};
use crate::Result;

/// The format's own limit on the JSON.
pub(super) const MAX_HEADER: u64 = 100_000_000;

/// How the files begin that are most often mistaken for a checkpoint's.
const LOOKALIKES: [(&[u8], &str); 6] = [
    (b"version ", "a Git LFS pointer: run `git lfs pull`"),
    (
        b"PK\x03\x04",
        "a zip archive, such as PyTorch saves: convert it to safetensors",
    ),
    (b"GGUF", "a GGUF file: convert it to safetensors"),
    (b"\x89HDF", "an HDF5 file: convert it to safetensors"),
    (b"<!", "a web page: download the file itself"),
    (b"<html", "a web page: download the file itself"),
];

/// What a file that starts with these bytes is instead, and what to do.
pub(super) fn lookalike(start: &[u8]) -> Option<&'static str> {
    let found = LOOKALIKES
        .iter()
        .find(|(magic, _)| start.starts_with(magic));
    found.map(|(_, what)| *what)
}

/// A tensor as a checkpoint lists it. No method blocks.
#[derive(Clone, Debug)]
pub struct Entry {
    pub(super) name: Arc<str>,
    dtype: Dtype,
    shape: Shape,
    /// Which of the checkpoint's files it is in, and where.
    pub(super) shard: usize,
    pub(super) position: u64,
    bytes: usize,
}

impl Entry {
    /// Its name, which no other has.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The type of its elements.
    pub fn dtype(&self) -> Dtype {
        self.dtype
    }

    /// Its size along each dimension, outermost first.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// Its size in the file.
    pub fn byte_len(&self) -> usize {
        self.bytes
    }
}

#[derive(Debug)]
pub(super) struct Shard {
    pub(super) path: PathBuf,
    pub(super) file: File,
}

impl Shard {
    /// Checks the header of the file that is `number` among a checkpoint's. Gives its tensors, in the
    /// file's order, and its metadata.
    pub(super) fn open(
        path: &Path,
        number: usize,
    ) -> Result<(Self, Vec<Entry>, HashMap<String, String>)> {
        let (file, size) = file::open(path)?;
        let read = |dst: &mut [u8], at| {
            file::read_at(&file, dst, at).map_err(|it| failed("load", path, it))
        };
        let refuse = |cause: String| Err(unusable(path, cause));
        let mut start = [0; 9];
        match size {
            0 => return refuse("it is empty".into()),
            1..9 => {
                return refuse(format!(
                    "it is truncated, or not a safetensors file: it has only {size} bytes"
                ));
            }
            _ => read(&mut start, 0)?,
        }
        let [length @ .., first] = start;
        let length = u64::from_le_bytes(length);
        let is_cut = size - 8 < length;
        if length > MAX_HEADER || is_cut && first != b'{' && !first.is_ascii_whitespace() {
            return refuse(match lookalike(&start) {
                Some(what) => format!("it is {what}"),
                None if first == b'{' && length >> 48 == 0 => {
                    format!("its header has {length} bytes, past the format's limit of 100 MB")
                }
                None => format!(
                    "it is not a safetensors file: it starts with \"{}\"",
                    start.escape_ascii()
                ),
            });
        }
        let data = 8 + length;
        if is_cut {
            return refuse(format!(
                "it is truncated: its header needs {data} bytes, and it has {size}"
            ));
        }

        let mut header = vec![0; length as usize];
        read(&mut header, 8)?;
        let header: Header = serde_json::from_slice(&header).map_err(|error| {
            unusable(
                path,
                format_args!("its header is not a valid safetensors header: {error}"),
            )
        })?;
        let (needed, found) = (header.data_len as u64, size - data);
        if found < needed {
            return refuse(format!(
                "it is truncated: its tensors need {needed} bytes, and it has {found}; download it again"
            ));
        } else if found > needed {
            return refuse(format!(
                "it is damaged: {} bytes follow its last tensor",
                found - needed
            ));
        }

        let mut entries = Vec::with_capacity(header.tensors.len());
        for Listed {
            name,
            dtype,
            shape,
            offsets: (start, end),
        } in header.tensors
        {
            let Some(dtype) = from_stored(dtype) else {
                return refuse(format!("tensor `{name}` has the unknown type {dtype}"));
            };
            entries.push(Entry {
                name,
                dtype,
                shape,
                shard: number,
                position: data + start as u64,
                bytes: end - start,
            });
        }
        let path = path.to_owned();
        Ok((Self { path, file }, entries, header.metadata))
    }
}
