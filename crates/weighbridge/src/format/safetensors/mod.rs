//! safetensors: the length of a JSON header, the header, and tensors that cover the rest exactly.

mod header;
pub(crate) mod index;
mod read;
mod write;

use std::cmp::Ordering;

pub(crate) use read::read_frame;

use super::shards::NumberedShards;
use super::{Container, InFolder, Output, Script, Step, Writable, WriteOptions};
use crate::error::{Error, Result};
use crate::io::Source;
use crate::model::{Format, Model, Name, Part, Tensor, Type, Value, Verification};

const LARGEST_HEADER: u64 = 100_000_000;
const METADATA_KEY: &str = "__metadata__";

/// In upstream's order of declaration, which decides the order of tensors in a file.
#[rustfmt::skip]
const TYPES: &[(&str, Type)] = &[
    ("BOOL", Type::BOOL), ("F4", Type::F4_E2M1), ("F6_E2M3", Type::F6_E2M3),
    ("F6_E3M2", Type::F6_E3M2), ("U8", Type::U8), ("I8", Type::I8), ("F8_E5M2", Type::F8_E5M2),
    ("F8_E4M3", Type::F8_E4M3), ("F8_E8M0", Type::F8_E8M0), ("F8_E4M3FNUZ", Type::F8_E4M3FNUZ),
    ("F8_E5M2FNUZ", Type::F8_E5M2FNUZ), ("I16", Type::I16), ("U16", Type::U16), ("F16", Type::F16),
    ("BF16", Type::BF16), ("I32", Type::I32), ("U32", Type::U32), ("F32", Type::F32),
    ("C64", Type::C64), ("F64", Type::F64), ("I64", Type::I64), ("U64", Type::U64),
];

fn type_position(dtype: Type) -> Option<usize> {
    TYPES.iter().position(|row| row.1 == dtype)
}

fn upstream_order(a: &Tensor, b: &Tensor) -> Ordering {
    type_position(b.dtype).cmp(&type_position(a.dtype)).then_with(|| a.name().cmp(b.name()))
}

pub(crate) struct Safetensors;

impl Container for Safetensors {
    fn format(&self) -> Format {
        Format::SAFETENSORS
    }

    fn extensions(&self) -> &'static [&'static str] {
        &["safetensors", "sft"]
    }

    fn in_folder(&self) -> InFolder {
        InFolder { follows_config: true, ..InFolder::PLAIN }
    }

    fn recognizes(&self, head: &[u8]) -> bool {
        head.split_first_chunk().is_some_and(|(len, json)| {
            u64::from_le_bytes(*len) <= u32::MAX.into() && json.trim_ascii_start().starts_with(b"{")
        })
    }

    fn read(&self, source: &Source) -> Result<Model> {
        read::read(source)
    }

    fn verify(&self, model: &Model, found: &mut Verification) -> Result<Vec<Part>> {
        for source in &model.provenance.sources {
            found.record(read::check_padding(source))?;
        }
        Ok(Vec::new())
    }

    fn tensor_order(&self) -> Option<fn(&Tensor, &Tensor) -> Ordering> {
        Some(upstream_order)
    }
}

impl Writable for Safetensors {
    fn check_tensor(&self, tensor: &Tensor) -> Result<()> {
        if tensor.name.is_empty() || !tensor.name.is_utf8() || tensor.name() == METADATA_KEY {
            let message = format!("a name must be UTF-8, not empty and not {METADATA_KEY}");
            return Err(Error::refused("safetensors.name", message));
        }
        super::check_plain(tensor, Format::SAFETENSORS, "safetensors.layout")?;
        if type_position(tensor.dtype).is_none() {
            let message = format!("safetensors has no type {}", tensor.dtype);
            return Err(Error::refused("safetensors.dtype", message));
        }
        if tensor.dtype.byte_len(tensor.elements()) != Some(tensor.byte_len()) {
            let message = "safetensors needs the elements to fill whole bytes";
            return Err(Error::refused("safetensors.partial_byte", message));
        }
        Ok(())
    }

    fn stored_value(&self, key: &Name, value: &Value) -> Option<Value> {
        (key.is_utf8() && value.as_str().is_some()).then(|| value.clone())
    }

    fn script(&self, model: &Model, options: &WriteOptions) -> Result<Script> {
        if options.alignment.is_some() {
            return Err(Error::invalid("safetensors allows no padding, so it cannot be aligned"));
        }
        write::script(model)
    }

    fn files(&self, model: &Model, options: &WriteOptions, name: &str) -> Result<Vec<Output>> {
        let keys = &|number, _| {
            let mut keys = model.metadata.clone();
            // transformers wants `format` in every shard.
            keys.retain(|key, _| number == 0 || &**key == "format");
            Ok(keys)
        };
        let files = NumberedShards { container: self, model, options, keys }.files(name)?;
        let index = (!files[0].0.is_entry).then(|| {
            let text = index::text(files.iter().map(|(file, tensors)| (&*file.name, *tensors)));
            Output::entry(format!("{name}{}", index::SUFFIX), Script::of(Step::Bytes(text.into())))
        });
        Ok(files.into_iter().map(|(file, _)| file).chain(index).collect())
    }
}
