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
mod locate;
mod manifest;
mod profile;
mod read;
pub(crate) mod seekable;
mod shard;
mod types;
mod verify;
mod write;

use std::cmp::Ordering;

pub(crate) use describe::content_digest;
pub(crate) use heap::Earlier;
use read::{read, shard_table};
use shard::shard_file_name;

use super::{
    Container, OpenBeside, Output, Script, Sharding, Surroundings, TernaryForm, Writable,
    WriteOptions,
};
use crate::error::{Error, Result};
use crate::io::Source;
use crate::model::{Format, Model, Name, Part, Tensor, Value, Verification};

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

    fn read_among(&self, source: &Source, others: Surroundings) -> Result<Model> {
        locate::read(source, others)
    }

    fn root_of(&self, open: &OpenBeside, name: &str) -> Option<String> {
        locate::root_of(open, name)
    }

    fn verify(&self, model: &Model, found: &mut Verification) -> Result<Vec<Part>> {
        verify::check(model, found)
    }

    fn name_fault(&self, fault: Error) -> Error {
        verify::name_fault(fault)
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
        Ok(write::scripts(model, options, None)?.1)
    }

    fn files(&self, model: &Model, options: &WriteOptions, name: &str) -> Result<Vec<Output>> {
        let shard_size = match options.sharding {
            Sharding::None => None,
            Sharding::BySize(most) => Some(most),
            Sharding::ByCount(_) => {
                let error = Error::invalid("zTensor's shards are divided by size alone");
                return Err(error.about_option("keep_split"));
            }
        };
        let (shards, root) = write::scripts(model, options, shard_size)?;
        let root = Output { is_shard: shards.is_empty(), ..Output::whole(name, root) };
        let shard =
            |(label, script): (String, _)| Output::shard(shard_file_name(name, &label), script);
        Ok(shards.into_iter().map(shard).chain([root]).collect())
    }

    fn ternary_form(&self) -> Option<TernaryForm> {
        Some(TernaryForm::Groups)
    }

    fn compresses(&self) -> bool {
        true
    }

    fn files_to_build_on(&self, earlier: &Model) -> Option<Result<Vec<Source>>> {
        let files = &earlier.provenance.sources;
        let is_one_root =
            |root| shard_table(root).is_ok_and(|table| table.len() + 1 == files.len());
        if earlier.format() == Some(Format::ZT) && files.first().is_some_and(is_one_root) {
            return Some(Ok(files.clone()));
        }
        let error = Error::invalid("only a .zt file can be built on").with_hint("convert it first");
        Some(Err(files.first().into_iter().fold(error, Error::in_file)))
    }
}
