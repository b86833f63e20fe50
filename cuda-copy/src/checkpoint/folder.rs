//! Choosing the files of one checkpoint among those of a folder.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::file::{failed, no_memory, unusable};
use super::header::Contents;
use super::headroom::Headroom;
use super::index::Index;
use super::naming::{self, Role, Series, is_usual_variant, plainer};
use super::shard;
use crate::{Error, ErrorKind, Result};

pub(super) enum Choice {
    Index(Index),
    Files(Vec<PathBuf>),
}

/// The names of the files that share a label.
#[derive(Default)]
struct Group {
    /// Only names that are not Unicode can make this more than one.
    singles: Vec<OsString>,
    indexes: Vec<OsString>,
    series: BTreeMap<Series, Shards>,
}

#[derive(Default)]
struct Shards {
    numbers: BTreeSet<u16>,
    names: Vec<OsString>,
}

impl Shards {
    fn missing(&self, series: &Series) -> Option<String> {
        series.missing(&self.numbers, &self.names[0].to_string_lossy())
    }
}

type Groups = BTreeMap<String, Group>;

/// What `folder` stands for. [`Checkpoint::open`](super::Checkpoint::open) states the rules.
pub(super) fn choose(folder: &Path) -> Result<Choice> {
    let mut groups = list(folder)?;
    // An index stands for a whole checkpoint, and so for no part of the plain one.
    let is_variant = |(label, group): &(&String, &Group)| {
        !group.indexes.is_empty() && plain_of(label, &groups).is_some()
    };
    for label in Vec::from_iter(groups.iter().filter(is_variant).map(|it| it.0.clone())) {
        groups.remove(&label);
    }

    let is_named = |it: &&Group| !(it.singles.is_empty() && it.indexes.is_empty());
    if let Some(usual) = groups.get("model").filter(is_named) {
        return usual.choose(folder);
    }
    let Some((label, indexed)) = groups.iter().find(|it| !it.1.indexes.is_empty()) else {
        return all_files(folder, &groups).map(Choice::Files);
    };
    let is_rival = |(other, group): &(&String, &Group)| {
        let is_sibling = (is_usual_variant(other) || is_usual_variant(label))
            && plainer(other).next() == plainer(label).next();
        is_sibling || !group.indexes.is_empty()
    };
    match &Vec::from_iter(groups.iter().filter(is_rival))[..] {
        [_] => indexed.choose(folder),
        rivals => Err(several(
            folder,
            rivals.iter().filter_map(|(_, it)| it.names().next()),
        )),
    }
}

fn list(folder: &Path) -> Result<Groups> {
    let listed = fs::read_dir(folder).and_then(|all| all.map(|it| Ok(it?.file_name())).collect());
    let names: BTreeSet<_> = listed.map_err(|error| failed("load", folder, error))?;
    let mut groups = Groups::new();
    for name in names {
        let Some((label, role)) = naming::parse(&name.to_string_lossy()) else {
            continue;
        };
        let group = groups.entry(label).or_default();
        match role {
            Role::Single => group.singles.push(name),
            Role::Index => group.indexes.push(name),
            Role::Shard(series, number) => {
                let shards = group.series.entry(series).or_default();
                shards.numbers.insert(number);
                shards.names.push(name);
            }
        }
    }
    Ok(groups)
}

/// The group that the one with this label could be a variant of.
fn plain_of<'a>(label: &str, groups: &'a Groups) -> Option<(&'a String, &'a Group)> {
    plainer(label).find_map(|it| groups.get_key_value(it))
}

fn several<'a>(folder: &Path, names: impl Iterator<Item = &'a OsString>) -> Error {
    let names = Vec::from_iter(names.map(|it| it.to_string_lossy())).join(", ");
    let cause =
        format_args!("the folder has several indexes or variants ({names}): name one of them");
    unusable(folder, cause)
}

/// The files of a folder that has no index, without the variants.
fn all_files(folder: &Path, groups: &Groups) -> Result<Vec<PathBuf>> {
    let (mut names, mut plain_tensors) = (Vec::new(), BTreeMap::new());
    for (label, group) in groups {
        if let Some((plain_label, plain)) = plain_of(label, groups) {
            if !plain_tensors.contains_key(plain_label) {
                let mut tensors = HashSet::new();
                plain.list_tensors(folder, &mut tensors)?;
                plain_tensors.insert(plain_label, tensors);
            }
            let (plain, mut tensors) = (&plain_tensors[plain_label], HashSet::new());
            let is_usual = is_usual_variant(label);
            // A download often has only a part of the variants that it did not ask for.
            let is_damaged = match group.list_tensors(folder, &mut tensors) {
                Ok(()) => false,
                Err(error) if is_usual && error.kind() == ErrorKind::InvalidInput => true,
                Err(error) => return Err(error),
            };
            // Any word can name a variant, or a further part of the checkpoint. The tensors tell which.
            let is_copy = !plain.is_disjoint(&tensors) && (is_usual || plain.is_subset(&tensors));
            if is_copy || is_damaged && tensors.is_empty() {
                continue;
            }
        }
        group.check_series(folder)?;
        names.extend(group.names());
    }
    if names.is_empty() {
        return Err(unusable(folder, "the folder has no .safetensors file"));
    }
    names.sort_by(|a, b| {
        naming::order(&a.to_string_lossy()).cmp(&naming::order(&b.to_string_lossy()))
    });
    Ok(names.iter().map(|name| folder.join(name)).collect())
}

impl Group {
    fn names(&self) -> impl Iterator<Item = &OsString> {
        let shards = self.series.values().flat_map(|it| &it.names);
        self.indexes.iter().chain(&self.singles).chain(shards)
    }

    fn check_series(&self, folder: &Path) -> Result<()> {
        match self
            .series
            .iter()
            .find_map(|(series, it)| it.missing(series))
        {
            Some(name) => Err(unusable(
                folder,
                format_args!("its shard {name} is missing: download it"),
            )),
            None => Ok(()),
        }
    }

    /// Adds the names of the tensors, for a group that has no index. If a file is damaged or missing, it adds
    /// those that it has read by then, and fails.
    fn list_tensors(&self, folder: &Path, names: &mut HashSet<Arc<str>>) -> Result<()> {
        let (mut contents, mut headroom) = (Contents::default(), Headroom::new());
        let outcome = self.names().try_for_each(|name| {
            shard::open(&folder.join(name), 0, &mut contents, &mut headroom).map(drop)
        });
        (names.try_reserve(contents.entries.len())).map_err(|_| no_memory(folder))?;
        names.extend(contents.entries.into_iter().map(|it| it.name));
        outcome.and_then(|()| self.check_series(folder))
    }

    /// Chooses between the index and the single file, of which it has at least one. A save that goes from
    /// shards to a single file deletes them, but may leave their index. A shard that is there may be the start
    /// of a newer checkpoint, whose download or save was interrupted.
    fn choose(&self, folder: &Path) -> Result<Choice> {
        let index = match &self.indexes[..] {
            [] => None,
            [name] => Some((name, Index::read(&folder.join(name))?)),
            names => return Err(several(folder, names.iter())),
        };
        let both = |single: &OsString, other: &OsString| {
            let (single, other) = (single.display(), other.display());
            let cause = format_args!(
                "the folder has both {single} and {other} with some or all of its shards, and either may be the newer: name a file or an index, or delete the older"
            );
            Err(unusable(folder, cause))
        };
        if let Some((name, index)) = index {
            let Some(single) = self.singles.first() else {
                return Ok(Choice::Index(index));
            };
            match index.files.iter().any(|it| **it == **single) {
                true if index.files.len() > 1 => return Ok(Choice::Index(index)),
                false if index.has_any_file()? => return both(single, name),
                _ => {}
            }
        }
        let single = &self.singles[0];
        match self.series.values().next() {
            Some(shards) => both(single, &shards.names[0]),
            None => Ok(Choice::Files(vec![folder.join(single)])),
        }
    }
}
