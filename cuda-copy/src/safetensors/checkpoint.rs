//! Finding the files of a checkpoint, and listing their tensors.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io::{BufRead, BufReader};
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;
use std::{fmt, fs};

use serde::Deserialize;

use super::Entry;
use super::file::{self, failed, unusable};
use super::shard::{Shard, lookalike};
use crate::Result;

/// The open files of a checkpoint, with their headers read and checked.
pub struct Checkpoint {
    pub(super) shards: Vec<Shard>,
    entries: Vec<Entry>,
    by_name: HashMap<Arc<str>, usize>,
    metadata: BTreeMap<String, String>,
}

impl Checkpoint {
    /// Opens a file, an index of shards (a `.json` file), or a folder. Links are followed.
    ///
    /// Of a folder it takes `model.safetensors`, or else `model.safetensors.index.json`, or else its one
    /// `.safetensors.index.json`, or else all its `.safetensors` files. Without an index, only names like
    /// `model-2-of-3.safetensors` can tell that one is missing.
    ///
    /// Blocks while it reads the headers. Fails, with the file and the cause, if one is missing,
    /// truncated, damaged or of another format, if the index names a tensor that no shard has, or if two
    /// shards have the same. Those are `InvalidInput`, and any other failure of the system is `Io`.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        match &files_at(path)?[..] {
            [index] if index.extension().is_some_and(|it| it == "json") => Self::from_index(index),
            files => Self::from_shards(files),
        }
    }

    fn from_index(path: &Path) -> Result<Self> {
        #[derive(Deserialize)]
        struct Index {
            weight_map: BTreeMap<String, PathBuf>,
        }

        let mut text = BufReader::new(file::open(path)?.0);
        if let Some(what) = lookalike(text.fill_buf().map_err(|it| failed("load", path, it))?) {
            return Err(unusable(path, format_args!("it is {what}")));
        }
        let Index { weight_map } = serde_json::from_reader(text).map_err(|error| {
            unusable(
                path,
                format_args!(
                    "it is not an index of safetensors shards, in JSON and plain UTF-8: {error}"
                ),
            )
        })?;
        if weight_map.is_empty() {
            return Err(unusable(path, "it lists no tensor"));
        }
        let mut shards = BTreeSet::new();
        for name in BTreeSet::from_iter(weight_map.values()) {
            if !(name.components()).all(|it| matches!(it, Component::Normal(_) | Component::CurDir))
            {
                let name = name.display();
                return Err(unusable(
                    path,
                    format_args!("its shard {name} is outside its folder"),
                ));
            }
            shards.insert(path.with_file_name(name.strip_prefix(".").unwrap_or(name)));
        }
        let checkpoint = Self::from_shards(&Vec::from_iter(shards))?;
        match weight_map
            .iter()
            .find(|(name, _)| checkpoint.get(name).is_none())
        {
            None => Ok(checkpoint),
            Some((name, shard)) => Err(unusable(
                path,
                format_args!(
                    "it lists tensor `{name}` in {}, but no shard has that",
                    shard.display()
                ),
            )),
        }
    }

    fn from_shards(paths: &[PathBuf]) -> Result<Self> {
        let (mut shards, mut entries, mut metadata) = (Vec::new(), Vec::new(), BTreeMap::new());
        for path in paths {
            let (shard, its_entries, its_metadata) = Shard::open(path, shards.len())?;
            shards.push(shard);
            entries.extend(its_entries);
            metadata.extend(its_metadata);
        }
        let mut by_name = HashMap::with_capacity(entries.len());
        for (index, entry) in entries.iter().enumerate() {
            if let Some(other) = by_name.insert(entry.name.clone(), index) {
                let (name, other) = (entry.name(), entries[other].shard);
                let cause = match other == entry.shard {
                    true => format!("its header lists tensor `{name}` twice"),
                    false => format!(
                        "tensor `{name}` is in {} too: open the files one at a time",
                        paths[other].display()
                    ),
                };
                return Err(unusable(&paths[entry.shard], cause));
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

/// The index, or the shards, that `path` stands for.
fn files_at(path: &Path) -> Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let listed = fs::read_dir(path).and_then(|all| all.map(|it| Ok(it?.file_name())).collect());
    let names: BTreeSet<_> = listed.map_err(|error| failed("load", path, error))?;
    // Hidden ones are not a checkpoint's: macOS keeps a file's attributes in `._NAME`.
    let names = || {
        (names.iter())
            .map(|it| (it.to_string_lossy(), it))
            .filter(|(it, _)| !it.starts_with('.'))
    };
    let find = |is_wanted: &dyn Fn(&str) -> bool| {
        Vec::from_iter(
            names()
                .filter(|(it, _)| is_wanted(it))
                .map(|(_, it)| path.join(it)),
        )
    };
    for usual in ["model.safetensors", "model.safetensors.index.json"] {
        if let found @ [_] = &find(&|name| name == usual)[..] {
            return Ok(found.to_vec());
        }
    }
    let indexes = find(&|name| name.ends_with(".safetensors.index.json"));
    let shards = find(&|name| name.ends_with(".safetensors"));
    match indexes.len() {
        0 if shards.is_empty() => Err(unusable(path, "the folder has no .safetensors file")),
        0 => match names().find_map(|(name, _)| missing_sibling(path, &name)) {
            Some(name) => Err(unusable(path, format_args!("its shard {name} is missing"))),
            None => Ok(shards),
        },
        1 => Ok(indexes),
        _ => Err(unusable(
            path,
            "the folder has several indexes: name one of them",
        )),
    }
}

/// For a name like `model-00001-of-00003.safetensors`, another of the series that `folder` lacks.
fn missing_sibling(folder: &Path, name: &str) -> Option<String> {
    let (start, count) = name.strip_suffix(".safetensors")?.rsplit_once("-of-")?;
    let (stem, number) = start.rsplit_once('-')?;
    let digits = number.parse::<u16>().map(|_| number.len()).ok()?;
    let named = |number: u16| format!("{stem}-{number:0digits$}-of-{count}.safetensors");
    let is_missing = |name: &String| !folder.join(name).exists();
    // A few series count from 0.
    let first = u16::from(is_missing(&named(0)));
    (0..count.parse().ok()?)
        .map(|index| named(first + index))
        .find(is_missing)
}
