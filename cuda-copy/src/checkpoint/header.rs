//! A file's JSON header. The `safetensors` crate's reader first builds a tree of every value, which takes
//! longer than a load of many small tensors, and aborts if memory runs out.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use serde::de::{Error, IgnoredAny, MapAccess, SeqAccess, Unexpected, Visitor};

use super::dtype::{self, bytes_of};
use super::headroom::Headroom;
use super::json::{NotText, Pairs, field, once, text};
use super::{Brief, Entry};

/// The key that names no tensor.
pub(super) const METADATA: &str = "__metadata__";

/// What the headers that have been read so far list.
#[derive(Default)]
pub(super) struct Contents {
    pub(super) entries: Vec<Entry>,
    pub(super) metadata: BTreeMap<String, String>,
}

/// Adds a header's metadata to `contents`, and its tensors in the file's order. Checks that they follow
/// one another, and gives their bytes in all.
pub(super) struct Header<'a> {
    pub(super) contents: &'a mut Contents,
    pub(super) headroom: &'a mut Headroom,
    /// Which of the checkpoint's files it is.
    pub(super) shard: usize,
    /// Where the tensors start in the file.
    pub(super) data: u64,
}

impl<'de> Visitor<'de> for Header<'_> {
    type Value = u64;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a map from names to tensors")
    }

    fn visit_map<M: MapAccess<'de>>(self, mut map: M) -> Result<u64, M::Error> {
        let (Contents { entries, metadata }, headroom) = (self.contents, self.headroom);
        let (first, mut sizes, mut described) = (entries.len(), Vec::new(), None);
        while let Some(name) = map.next_key_seed(text(|it| {
            headroom.spend(it.len()).map(|()| Arc::<str>::from(it))
        }))? {
            if &*name == METADATA {
                once(&mut described, METADATA, ())?;
                map.next_value_seed(NotText(Pairs(headroom, |key, value| {
                    metadata.insert(key, value);
                    Ok(())
                })))?;
                continue;
            }
            let entry = map.next_value_seed(NotText(Listed {
                name,
                shard: self.shard,
                headroom,
                sizes: &mut sizes,
            }))?;
            headroom.push(entries, entry).map_err(M::Error::custom)?;
        }

        let entries = &mut entries[first..];
        entries.sort_unstable_by(|a, b| {
            (a.position, a.bytes, &a.name).cmp(&(b.position, b.bytes, &b.name))
        });
        let mut end = 0;
        for entry in entries {
            if entry.position != end {
                return Err(M::Error::custom(format_args!(
                    "tensor `{}` starts at {}, but those before it end at {end}",
                    Brief(entry.name()),
                    entry.position
                )));
            }
            end += entry.bytes as u64;
            // No file is long enough for a tensor that is out of range here.
            entry.position = entry.position.saturating_add(self.data);
        }
        Ok(end)
    }
}

/// One tensor's part. The position that it gives counts from the first tensor.
struct Listed<'a> {
    name: Arc<str>,
    shard: usize,
    headroom: &'a mut Headroom,
    /// Space for a list of numbers, which is kept from one tensor to the next.
    sizes: &'a mut Vec<usize>,
}

impl<'de> Visitor<'de> for Listed<'_> {
    type Value = Entry;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a tensor's dtype, shape and data_offsets")
    }

    fn visit_map<M: MapAccess<'de>>(self, mut map: M) -> Result<Entry, M::Error> {
        let Self {
            name,
            shard,
            headroom,
            sizes,
        } = self;
        let (brief, mut dtype, mut shape, mut offsets) = (Brief(&*name), None, None, None);
        while let Some(key) = map.next_key_seed(field(&["dtype", "shape", "data_offsets"]))? {
            match key {
                Some(key @ "dtype") => {
                    let parse = text(|spelt| {
                        dtype::parse(spelt).ok_or_else(|| {
                            format!("tensor `{brief}` has the unknown type {}", Brief(spelt))
                        })
                    });
                    once(&mut dtype, key, map.next_value_seed(parse)?)?;
                }
                Some(key @ "shape") => {
                    map.next_value_seed(NotText(Sizes(headroom, sizes)))?;
                    once(
                        &mut shape,
                        key,
                        headroom.shape(sizes).map_err(M::Error::custom)?,
                    )?;
                }
                Some(key) => {
                    map.next_value_seed(NotText(Sizes(headroom, sizes)))?;
                    let [start, end] = sizes[..] else {
                        return Err(M::Error::invalid_length(sizes.len(), &"two offsets"));
                    };
                    once(&mut offsets, key, (start, end))?;
                }
                None => _ = map.next_value::<IgnoredAny>()?,
            }
        }
        let dtype = dtype.ok_or_else(|| M::Error::missing_field("dtype"))?;
        let shape = shape.ok_or_else(|| M::Error::missing_field("shape"))?;
        let (start, end) = offsets.ok_or_else(|| M::Error::missing_field("data_offsets"))?;
        let cause = match bytes_of(dtype, &shape) {
            Some(bytes) if end.checked_sub(start) == Some(bytes) => {
                let position = start as u64;
                return Ok(Entry {
                    name,
                    dtype,
                    shape,
                    shard,
                    position,
                    bytes,
                });
            }
            Some(bytes) => format!("takes {bytes} bytes, but its offsets are {start} and {end}"),
            None => "overflows, or ends inside a byte".into(),
        };
        Err(M::Error::custom(format_args!(
            "tensor `{brief}` is {dtype} with the shape {}, which {cause}",
            Brief(&shape[..])
        )))
    }
}

/// A list of whole numbers, which replace those in the vector.
struct Sizes<'a>(&'a mut Headroom, &'a mut Vec<usize>);

impl<'de> Visitor<'de> for Sizes<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list of sizes")
    }

    fn visit_seq<S: SeqAccess<'de>>(self, mut list: S) -> Result<(), S::Error> {
        self.1.clear();
        while let Some(size) = list.next_element_seed(NotText(Size))? {
            self.0.push(self.1, size).map_err(S::Error::custom)?;
        }
        Ok(())
    }
}

struct Size;

impl Visitor<'_> for Size {
    type Value = usize;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a size")
    }

    fn visit_u64<E: Error>(self, size: u64) -> Result<usize, E> {
        usize::try_from(size).map_err(|_| E::invalid_value(Unexpected::Unsigned(size), &self))
    }
}
