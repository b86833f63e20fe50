//! Parsing JSON of any length within the host's memory, for headers and indexes.

use std::fmt;
use std::path::Path;

use serde::de::{DeserializeSeed, Deserializer, Error, MapAccess, SeqAccess, Unexpected, Visitor};

use super::file::{no_memory, unusable};
use super::headroom::Headroom;

type Parser<'de> = serde_json::Deserializer<serde_json::de::SliceRead<'de>>;

/// Has `read` take the one value in `text`, which is from the file at `path`. A failure is put after
/// `complaint`.
pub(super) fn parse<'de, T>(
    path: &Path,
    text: &'de [u8],
    complaint: &str,
    headroom: &mut Headroom,
    read: impl FnOnce(&mut Parser<'de>, &mut Headroom) -> serde_json::Result<T>,
) -> crate::Result<T> {
    // The parser has a buffer, which doubles, for strings with escapes and for the values that it skips.
    headroom.keep(2 * text.len()).map_err(|_| no_memory(path))?;
    let mut parser = serde_json::Deserializer::from_slice(text);
    let outcome = read(&mut parser, headroom).and_then(|value| parser.end().map(|()| value));
    drop(parser);
    let value = outcome.map_err(|error| match headroom.has_run_out() {
        true => no_memory(path),
        false => unusable(path, format_args!("{complaint}: {error}")),
    })?;
    headroom.keep(0).map_err(|_| no_memory(path))?;
    Ok(value)
}

/// A string, which a function turns into a value or refuses.
pub(super) struct Text<F>(F);

pub(super) fn text<T, R, F: FnOnce(&str) -> Result<T, R>>(read: F) -> Text<F> {
    Text(read)
}

impl<'de, T, R: fmt::Display, F: FnOnce(&str) -> Result<T, R>> DeserializeSeed<'de> for Text<F> {
    type Value = T;

    fn deserialize<D: Deserializer<'de>>(self, json: D) -> Result<T, D::Error> {
        json.deserialize_str(self)
    }
}

impl<T, R: fmt::Display, F: FnOnce(&str) -> Result<T, R>> Visitor<'_> for Text<F> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a string")
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<T, E> {
        self.0(text).map_err(E::custom)
    }
}

/// A value other than a string, for its visitor. The parser's own error for a string would quote all of it.
pub(super) struct NotText<V>(pub(super) V);

impl<'de, V: Visitor<'de>> DeserializeSeed<'de> for NotText<V> {
    type Value = V::Value;

    fn deserialize<D: Deserializer<'de>>(self, json: D) -> Result<V::Value, D::Error> {
        json.deserialize_any(self)
    }
}

impl<'de, V: Visitor<'de>> Visitor<'de> for NotText<V> {
    type Value = V::Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.expecting(f)
    }

    fn visit_str<E: Error>(self, _: &str) -> Result<V::Value, E> {
        Err(E::invalid_type(Unexpected::Other("string"), &self))
    }

    fn visit_unit<E: Error>(self) -> Result<V::Value, E> {
        self.0.visit_unit()
    }

    fn visit_u64<E: Error>(self, number: u64) -> Result<V::Value, E> {
        self.0.visit_u64(number)
    }

    fn visit_seq<S: SeqAccess<'de>>(self, list: S) -> Result<V::Value, S::Error> {
        self.0.visit_seq(list)
    }

    fn visit_map<M: MapAccess<'de>>(self, map: M) -> Result<V::Value, M::Error> {
        self.0.visit_map(map)
    }
}

/// A map from strings to strings, or `null`. A function puts each pair into a `BTreeMap`, or refuses it.
pub(super) struct Pairs<'a, F>(pub(super) &'a mut Headroom, pub(super) F);

impl<'de, F: FnMut(String, String) -> Result<(), String>> Visitor<'de> for Pairs<'_, F> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a map from strings to strings")
    }

    fn visit_unit<E: Error>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_map<M: MapAccess<'de>>(self, mut map: M) -> Result<(), M::Error> {
        let Self(headroom, mut insert) = self;
        while let Some(key) = map.next_key_seed(text(|it| headroom.string(it)))? {
            let value = map.next_value_seed(text(|it| headroom.string(it)))?;
            // A node of the tree.
            headroom.spend(0).map_err(M::Error::custom)?;
            insert(key, value).map_err(M::Error::custom)?;
        }
        Ok(())
    }
}

/// The key of a map with fixed fields: the one of `known` that it is, if any.
pub(super) fn field<'de>(
    known: &'static [&'static str],
) -> impl DeserializeSeed<'de, Value = Option<&'static str>> {
    text(|key| Ok::<_, String>(known.iter().copied().find(|&it| it == key)))
}

/// Stores the value of `field`, which may occur only once.
pub(super) fn once<T, E: Error>(
    slot: &mut Option<T>,
    field: &'static str,
    value: T,
) -> Result<(), E> {
    match slot.replace(value) {
        None => Ok(()),
        Some(_) => Err(E::duplicate_field(field)),
    }
}
