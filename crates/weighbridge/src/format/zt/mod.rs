//! zTensor version 2: aligned blobs, a CBOR manifest, and a footer that points at it.
//!
//! Section numbers in this folder are those of the specification's draft 4.

mod canonical;
mod cbor;
mod describe;
mod draft;
mod footer;
mod heap;
mod interpret;
mod manifest;
mod profile;
mod read;
pub(crate) mod seekable;
mod shard;
mod types;
mod write;

use std::cmp::Ordering;

pub(crate) use canonical::why_not_canonical;
pub(crate) use describe::content_digest;
pub(crate) use heap::Earlier;
pub(crate) use manifest::Shard;
pub(crate) use read::{read, shard_table};
pub(crate) use shard::shard_file_name;
pub(crate) use write::scripts;

use super::{Container, Script, Writable, WriteOptions};
use crate::error::Result;
use crate::io::Source;
use crate::model::{Format, Model, Name, Tensor, Value};

pub(crate) struct ZTensor;

impl Container for ZTensor {
    fn format(&self) -> Format {
        Format::ZT
    }

    fn extensions(&self) -> &'static [&'static str] {
        &["zt"]
    }

    fn recognizes(&self, head: &[u8]) -> bool {
        // The rest of the magic number is there to be damaged, and the reader says when it is.
        head.starts_with(&footer::MAGIC[..4])
    }

    fn read(&self, source: &Source) -> Result<Model> {
        read(source, |shard, _| Source::custom(&shard.name, shard.clone()))
    }

    fn tensor_order(&self) -> Option<fn(&Tensor, &Tensor) -> Ordering> {
        Some(|a, b| a.name().cmp(b.name()))
    }
}

impl Writable for ZTensor {
    fn check_tensor(&self, tensor: &Tensor) -> Result<()> {
        describe::Description::of(tensor).map(drop)
    }

    fn stored_value(&self, key: &Name, value: &Value) -> Option<Value> {
        let written = describe::attribute_value(value, 2).filter(|_| describe::holds_name(key))?;
        Some(cbor::to_value(cbor::Item::parse(written.as_bytes()).ok()?, &mut false))
    }

    fn keeps_key_order(&self) -> bool {
        false
    }

    fn shares_equal_parts(&self) -> bool {
        true
    }

    fn script(&self, model: &Model, options: &WriteOptions) -> Result<Script> {
        Ok(scripts(model, options, None)?.1)
    }
}
