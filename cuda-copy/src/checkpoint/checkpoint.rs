//! Opening the files of a checkpoint, and listing their tensors.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::file::{no_memory, unusable};
use super::folder::{self, Choice};
use super::header::Contents;
use super::headroom::Headroom;
use super::index::Index;
use super::source::Source;
use super::{Brief, Entry, shard};
use crate::Result;

/// The files of a checkpoint, with their headers read and checked.
pub struct Checkpoint {
    pub(super) shards: Vec<Source>,
    entries: Vec<Entry>,
    by_name: HashMap<Arc<str>, usize>,
    metadata: BTreeMap<String, String>,
}

impl Checkpoint {
    /// Opens a file, an index of shards (a `.json` file), or a folder. Links are followed.
    ///
    /// Of a folder it takes `model.safetensors` or its index, or else the one index, or else all the
    /// `.safetensors` files. It leaves out a variant, such as `x.fp16.safetensors` beside `x.safetensors`, and
    /// an index that has lost all its shards beside the single file of the same name. Without an index, only names
    /// like `model-2-of-3.safetensors` can tell that one is missing. Where several shards have a tensor, the
    /// index says which counts.
    ///
    /// The first file stays open, and so do the others while all checkpoints together have under a quarter of
    /// the process's limit of open files. A load opens the rest again.
    ///
    /// Blocks while it reads the headers. Fails, with the file and the cause, if one is missing, truncated,
    /// damaged or of another format, if the index lists a tensor in a shard that lacks it, if two shards have
    /// a tensor that no index lists, or if a folder has both a single file and any shard of the same
    /// name. Those are `InvalidInput`. Headers that the process has no memory for are `OutOfMemory`, and any
    /// other failure of the system is `Io`.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let choice = if path.is_dir() {
            folder::choose(path)?
        } else if path
            .extension()
            .is_some_and(|it| it.eq_ignore_ascii_case("json"))
        {
            Choice::Index(Index::read(path)?)
        } else {
            Choice::Files(vec![path.to_owned()])
        };
        let (shards, contents) = match choice {
            Choice::Files(paths) => open_shards(paths)?,
            Choice::Index(index) => {
                let (shards, mut contents) = open_shards(index.paths())?;
                index.select(&mut contents.entries)?;
                (shards, contents)
            }
        };
        let (Contents { entries, metadata }, mut by_name) = (contents, HashMap::new());
        (by_name.try_reserve(entries.len())).map_err(|_| no_memory(path))?;
        for (index, entry) in entries.iter().enumerate() {
            if let Some(other) = by_name.insert(entry.name.clone(), index) {
                let (name, other) = (Brief(entry.name()), entries[other].shard);
                let cause = match other == entry.shard {
                    true => format!("its header lists tensor `{name}` twice"),
                    false => format!(
                        "tensor `{name}` is in {} too: open the files one at a time",
                        shards[other].path.display()
                    ),
                };
                return Err(unusable(&shards[entry.shard].path, cause));
            }
        }
        Ok(Self {
            shards,
            entries,
            by_name,
            metadata,
        })
    }

    /// Every tensor, in the order of the files. Does not block.
    pub fn entries(&self) -> &[Entry] {
        &self.entries
    }

    /// The tensor of this name, if there is one. Does not block.
    pub fn get(&self, name: &str) -> Option<&Entry> {
        self.by_name.get(name).map(|&index| &self.entries[index])
    }

    /// The text in the files' headers. Where two have a key, the later file's counts. Does not block.
    pub fn metadata(&self) -> &BTreeMap<String, String> {
        &self.metadata
    }
}

impl fmt::Debug for Checkpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Checkpoint")
            .field(
                "files",
                &Vec::from_iter(self.shards.iter().map(|it| &it.path)),
            )
            .field("tensors", &self.entries.len())
            .finish()
    }
}

fn open_shards(paths: impl IntoIterator<Item = PathBuf>) -> Result<(Vec<Source>, Contents)> {
    let (mut shards, mut contents, mut headroom) =
        (Vec::new(), Contents::default(), Headroom::new());
    for path in paths {
        let mut source = shard::open(&path, shards.len(), &mut contents, &mut headroom)?;
        if !shards.is_empty() {
            source.close_if_crowded();
        }
        (headroom.push(&mut shards, source)).map_err(|_| no_memory(&path))?;
    }
    Ok((shards, contents))
}
