//! An index of shards: a JSON file whose `weight_map` says which file has each tensor.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fmt;
use std::io::Read;
use std::path::{Component, Path, PathBuf};

use serde::de::{DeserializeSeed, Error, IgnoredAny, MapAccess, Visitor};

use super::file::{self, failed, no_memory, unusable};
use super::headroom::Headroom;
use super::json::{self, NotText, Pairs, field, once};
use super::shard::lookalike;
use super::{Brief, Entry, naming};
use crate::Result;

/// Some editors start a file with it.
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();
const LONGEST_PATH: usize = 4096;

pub(super) struct Index {
    path: PathBuf,
    /// The file of each tensor.
    homes: BTreeMap<String, String>,
    /// Each of those files once, in order.
    pub(super) files: Vec<String>,
}

impl Index {
    pub(super) fn read(path: &Path) -> Result<Self> {
        let (mut text, mut headroom) = (Vec::new(), Headroom::new());
        (file::open(path)?.read_to_end(&mut text)).map_err(|it| failed("load", path, it))?;
        if let Some(what) = lookalike(&text) {
            return Err(unusable(path, format_args!("it is {what}")));
        }
        let homes = json::parse(
            path,
            text.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&text),
            "it is not an index of safetensors shards, in JSON and UTF-8",
            &mut headroom,
            |parser, headroom| NotText(Homes(headroom)).deserialize(parser),
        )?;
        if homes.is_empty() {
            return Err(unusable(path, "it lists no tensor"));
        }
        let (mut seen, mut files) = (BTreeSet::new(), Vec::new());
        for name in homes.values().filter(|&name| seen.insert(name)) {
            let refuse = |cause| {
                let name = Brief(&name[..]);
                Err(unusable(path, format_args!("its shard {name} {cause}")))
            };
            let is_inside = |it| matches!(it, Component::Normal(_) | Component::CurDir);
            if !Path::new(name).components().all(is_inside) {
                return refuse("is outside its folder");
            } else if name.len() > LONGEST_PATH {
                return refuse("has a longer name than a file can");
            }
            (headroom
                .string(name)
                .and_then(|it| headroom.push(&mut files, it)))
            .map_err(|_| no_memory(path))?;
        }
        files.sort_unstable_by(|a, b| naming::order(a).cmp(&naming::order(b)));
        let path = path.to_owned();
        Ok(Self { path, homes, files })
    }

    pub(super) fn paths(&self) -> impl Iterator<Item = PathBuf> {
        self.files.iter().map(|name| self.path.with_file_name(name))
    }

    pub(super) fn has_any_file(&self) -> Result<bool> {
        for path in self.paths() {
            if path.try_exists().map_err(|it| failed("load", &path, it))? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Of the tensors in its files, removes the copies that are elsewhere than it says. Fails if it lists
    /// a tensor in a file that lacks it.
    pub(super) fn select(self, entries: &mut Vec<Entry>) -> Result<()> {
        let Self { path, homes, files } = self;
        let mut found = HashSet::new();
        found
            .try_reserve(homes.len())
            .map_err(|_| no_memory(&path))?;
        let home_of = |entry: &Entry| homes.get_key_value(entry.name());
        for entry in entries.iter() {
            found.extend(
                home_of(entry)
                    .filter(|it| *it.1 == files[entry.shard])
                    .map(|it| it.0),
            );
        }
        if let Some((name, home)) = homes.iter().find(|it| !found.contains(it.0)) {
            let cause = match entries.iter().find(|it| it.name() == name) {
                Some(other) => format!("only {} has that", files[other.shard]),
                None => "no shard has that".into(),
            };
            let name = Brief(&name[..]);
            let cause = format_args!(
                "it lists tensor `{name}` in {home}, but {cause}: correct the index, or download the files again"
            );
            return Err(unusable(&path, cause));
        }
        entries.retain(|entry| home_of(entry).is_none_or(|it| *it.1 == files[entry.shard]));
        Ok(())
    }
}

struct Homes<'a>(&'a mut Headroom);

impl<'de> Visitor<'de> for Homes<'_> {
    type Value = BTreeMap<String, String>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a map with a `weight_map`")
    }

    fn visit_map<M: MapAccess<'de>>(self, mut map: M) -> Result<Self::Value, M::Error> {
        let (mut homes, mut seen) = (Self::Value::new(), None);
        while let Some(key) = map.next_key_seed(field(&["weight_map"]))? {
            let Some(key) = key else {
                map.next_value::<IgnoredAny>()?;
                continue;
            };
            once(&mut seen, key, ())?;
            map.next_value_seed(NotText(Pairs(self.0, |name: String, mut home: String| {
                home.drain(..home.len() - home.trim_start_matches("./").len());
                if let Some(other) = homes.get(&name).filter(|&other| *other != home) {
                    let [name, other, home] = [&name, other, &home].map(|it| Brief(&it[..]));
                    return Err(format!(
                        "it lists tensor `{name}` in both {other} and {home}"
                    ));
                }
                homes.insert(name, home);
                Ok(())
            })))?;
        }
        seen.map(|()| homes)
            .ok_or_else(|| M::Error::missing_field("weight_map"))
    }
}
