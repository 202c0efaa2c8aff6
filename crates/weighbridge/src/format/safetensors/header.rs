//! Parsing and checking the JSON header. Nothing is exposed until all of it has passed.

use std::collections::HashSet;
use std::fmt;
use std::marker::PhantomData;

use serde::Deserialize;
use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use super::{LARGEST_HEADER, METADATA_KEY, TYPES};
use crate::error::{Error, Result};
use crate::model::{Metadata, Name, Tensor, Type, limits};

pub(super) struct Header {
    pub(super) metadata: Metadata,
    /// By offset. They run from 0 to `data_len` without gap or overlap.
    pub(super) entries: Vec<Entry>,
    pub(super) data_len: u64,
    pub(super) is_padded_with_nul: bool,
}

pub(super) struct Entry {
    pub(super) name: Name,
    pub(super) dtype: Type,
    pub(super) shape: Vec<u64>,
    pub(super) start: u64,
    pub(super) end: u64,
}

#[derive(Deserialize)]
struct EntryJson {
    dtype: String,
    shape: Vec<u64>,
    data_offsets: [u64; 2],
}

/// Some writers do that, where the format asks for spaces.
pub(super) fn is_padded_with_nul(header: &[u8]) -> bool {
    header.iter().rev().find(|&&byte| byte != b' ') == Some(&0)
}

pub(super) fn check_len(len: u64) -> Result<u64> {
    if len > LARGEST_HEADER {
        let message = format!("the header has {len} bytes; the format allows {LARGEST_HEADER}");
        return Err(Error::malformed("safetensors.header_too_large", message));
    }
    Ok(len)
}

impl Header {
    pub(super) fn parse(bytes: &[u8]) -> Result<Self> {
        let text = str::from_utf8(bytes)
            .map_err(|_| Error::malformed("safetensors.utf8", "the header is not UTF-8"))?;
        let Pairs::<&RawValue>(pairs) =
            serde_json::from_str(text.trim_end_matches(['\0', ' '])).map_err(bad_json)?;
        limits::TENSORS.check(pairs.iter().filter(|pair| pair.0 != METADATA_KEY).count() as u64)?;
        if let Some(name) = repeated(&pairs) {
            return Err(Error::malformed("tensor.duplicate", "it is listed twice").in_tensor(name));
        }
        let (mut metadata, mut entries) = (Metadata::new(), Vec::with_capacity(pairs.len()));
        for (name, json) in pairs {
            if name == METADATA_KEY {
                metadata = parse_metadata(json)?;
            } else {
                entries.push(parse_entry(&name, json).map_err(|error| error.in_tensor(&name))?);
            }
        }
        entries.sort_by_key(|entry| (entry.start, entry.end));
        let mut data_len = 0;
        for entry in &entries {
            if entry.start != data_len {
                let message = format!("it starts at {}, where {data_len} is next", entry.start);
                return Err(Error::malformed("safetensors.offsets", message).in_tensor(&entry.name));
            }
            data_len = entry.end;
        }
        Ok(Self { metadata, entries, data_len, is_padded_with_nul: is_padded_with_nul(bytes) })
    }
}

fn parse_entry(name: &str, json: &RawValue) -> Result<Entry> {
    let EntryJson { dtype, shape, data_offsets: [start, end] } =
        serde_json::from_str(json.get()).map_err(bad_json)?;
    limits::SAFETENSORS_RANK.check(shape.len() as u64)?;
    let Some(&(_, dtype)) = TYPES.iter().find(|row| row.0 == dtype) else {
        return Err(Error::malformed("safetensors.dtype", format!("there is no type '{dtype}'")));
    };
    let len = Tensor::dense_byte_len(dtype, &shape).map_err(|error| match error.rule() {
        Some("tensor.blocks") => error.into_malformed("safetensors.partial_byte"),
        _ => error.into_malformed("safetensors.overflow"),
    })?;
    if end < start {
        return Err(Error::malformed("safetensors.offsets", "it ends before it starts"));
    }
    if end - start != len {
        let message = format!("{dtype} {shape:?} takes {len} bytes, not {}", end - start);
        return Err(Error::malformed("safetensors.length", message));
    }
    Ok(Entry { name: name.into(), dtype, shape, start, end })
}

fn parse_metadata(json: &RawValue) -> Result<Metadata> {
    let invalid = |problem| Error::malformed("safetensors.metadata", problem);
    let pairs: Option<Pairs<String>> = serde_json::from_str(json.get())
        .map_err(|error| invalid(format!("{METADATA_KEY} must map strings to strings: {error}")))?;
    let pairs = pairs.map_or_else(Vec::new, |pairs| pairs.0);
    limits::KEY_VALUES.check(pairs.len() as u64)?;
    if let Some(key) = repeated(&pairs) {
        return Err(invalid("it is set twice".into()).at_key(key));
    }
    let mut metadata = Metadata::new();
    pairs.into_iter().for_each(|(key, value)| metadata.set(&key, value));
    Ok(metadata)
}

fn bad_json(error: serde_json::Error) -> Error {
    Error::malformed("safetensors.json", format!("the header's JSON is wrong: {error}"))
}

fn repeated<V>(pairs: &[(String, V)]) -> Option<&str> {
    let mut seen = HashSet::new();
    pairs.iter().map(|pair| pair.0.as_str()).find(|&key| !seen.insert(key))
}

/// A JSON object with its repeated keys, which a map would hide.
struct Pairs<V>(Vec<(String, V)>);

impl<'de, V: Deserialize<'de>> Deserialize<'de> for Pairs<V> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(PairsVisitor(PhantomData))
    }
}

struct PairsVisitor<V>(PhantomData<V>);

impl<'de, V: Deserialize<'de>> Visitor<'de> for PairsVisitor<V> {
    type Value = Pairs<V>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        std::iter::from_fn(|| map.next_entry().transpose()).collect::<Result<_, _>>().map(Pairs)
    }
}
