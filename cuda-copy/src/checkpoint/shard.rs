//! One safetensors file: a little-endian `u64`, that many bytes of JSON, and then the tensors.

use std::path::Path;

use serde::de::DeserializeSeed;

use super::file::{self, failed, no_memory, unusable};
use super::header::{Contents, Header};
use super::headroom::Headroom;
use super::json::{self, NotText};
use super::source::Source;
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

/// Checks the header of the file that is `number` among a checkpoint's, and adds what it lists to `contents`.
pub(super) fn open(
    path: &Path,
    number: usize,
    contents: &mut Contents,
    headroom: &mut Headroom,
) -> Result<Source> {
    let (source, fail) = (Source::open(path)?, |error| failed("load", path, error));
    let (file, size) = (source.file().map_err(fail)?, source.size());
    let read = |dst: &mut [u8], at| file::read_at(&file, dst, at).map_err(fail);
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

    let mut text = bytemuck::try_zeroed_vec(length as usize).map_err(|()| no_memory(path))?;
    read(&mut text, 8)?;
    let complaint = "its header is not a valid safetensors header";
    let needed = json::parse(path, &text, complaint, headroom, |parser, headroom| {
        let header = Header {
            contents,
            headroom,
            shard: number,
            data,
        };
        NotText(header).deserialize(parser)
    })?;
    let found = size - data;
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
    Ok(source)
}
