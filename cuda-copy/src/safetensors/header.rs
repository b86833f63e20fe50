//! A file's JSON header. The `safetensors` crate parses each tensor's part, and checks them together. Its
//! own reader of the whole first builds a tree of every value, which takes longer than a load of many
//! small tensors.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use safetensors::tensor::{Metadata, TensorInfo};
use serde::de::{Deserialize, Deserializer, Error, MapAccess, Visitor};

use super::Shape;

/// A tensor as the header lists it.
pub(super) struct Listed {
    pub(super) name: Arc<str>,
    pub(super) dtype: safetensors::Dtype,
    pub(super) shape: Shape,
    pub(super) offsets: (usize, usize),
}

#[derive(Default)]
pub(super) struct Header {
    /// In the file's order. They follow one another, and their shapes and sizes agree.
    pub(super) tensors: Vec<Listed>,
    pub(super) data_len: usize,
    pub(super) metadata: HashMap<String, String>,
}

impl<'de> Deserialize<'de> for Header {
    fn deserialize<D: Deserializer<'de>>(json: D) -> Result<Self, D::Error> {
        json.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Header {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a map from names to tensors")
    }

    fn visit_map<M: MapAccess<'de>>(mut self, mut map: M) -> Result<Self, M::Error> {
        let mut tensors = Vec::<(String, TensorInfo)>::new();
        let mut metadata = None::<Option<_>>;
        while let Some(name) = map.next_key::<String>()? {
            if name != "__metadata__" {
                tensors.push((name, map.next_value()?));
            } else if metadata.replace(map.next_value()?).is_some() {
                return Err(M::Error::duplicate_field("__metadata__"));
            }
        }
        self.metadata = metadata.flatten().unwrap_or_default();
        tensors.sort_unstable_by(|(a, of_a), (b, of_b)| {
            (of_a.data_offsets, a).cmp(&(of_b.data_offsets, b))
        });
        self.tensors
            .extend(tensors.iter().map(|(name, info)| Listed {
                name: name[..].into(),
                dtype: info.dtype,
                shape: Shape::from_slice(&info.shape),
                offsets: info.data_offsets,
            }));
        self.data_len = Metadata::new(None, tensors)
            .map_err(M::Error::custom)?
            .data_len();
        Ok(self)
    }
}
