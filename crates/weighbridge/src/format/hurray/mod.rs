//! Hurray 1.0: self-describing tensors, in a file with an index or in a plain stream.
//!
//! Upstream's files depart from the text in three ways, all in `docs/other-formats.md`. Both forms
//! are read, and the text's form is written.

mod describe;
mod descriptor;
mod directory;
mod encode;
mod forward;
mod groups;
mod keys;
mod layouts;
mod read;
mod schemes;
mod sections;
mod wire;
mod write;

pub use forward::StreamReader;
pub use write::HurrayWriter;

use super::{Container, Script, TernaryForm, Writable, WriteOptions};
use crate::error::{Error, Result};
use crate::io::Source;
use crate::model::{Format, Model, Name, Part, Tensor, Value, Verification};

pub(crate) struct File;

impl Container for File {
    fn format(&self) -> Format {
        Format::HURRAY
    }

    fn extensions(&self) -> &'static [&'static str] {
        &["hrry", "hurray"]
    }

    fn recognizes(&self, head: &[u8]) -> bool {
        head.starts_with(wire::FILE_MAGIC)
    }

    fn read(&self, source: &Source) -> Result<Model> {
        read::file(source)
    }

    fn read_one(&self, source: &Source, name: &str) -> Result<Option<Model>> {
        read::one(source, name)
    }

    fn verify(&self, model: &Model, found: &mut Verification) -> Result<Vec<Part>> {
        for source in &model.provenance.sources {
            let has_crc =
                found.record(read::check_padding(source).map_err(|e| e.in_file(source)))?;
            let crc = if has_crc == Some(true) { "index CRC-32C, and " } else { "" };
            found.checks.push(format!("{crc}zero padding"));
        }
        Ok(Vec::new())
    }

    fn forbids_extreme_exponents(&self) -> bool {
        true
    }
}

impl Writable for File {
    fn check_tensor(&self, tensor: &Tensor) -> Result<()> {
        if !wire::holds_name(&tensor.name) {
            return Err(Error::refused("hurray.name", "a name must be 1 to 65535 bytes of UTF-8"));
        }
        encode::entries(tensor).map(drop)
    }

    fn stored_value(&self, key: &Name, value: &Value) -> Option<Value> {
        keys::stored(value).filter(|_| wire::holds_name(key))
    }

    fn ternary_form(&self) -> Option<TernaryForm> {
        Some(TernaryForm::Int2)
    }

    fn warnings(&self, model: &Model) -> Vec<String> {
        Vec::from_iter(groups::warning(model))
    }

    fn script(&self, model: &Model, options: &WriteOptions) -> Result<Script> {
        write::file(model, options)
    }
}

pub(crate) struct Stream;

impl Container for Stream {
    fn format(&self) -> Format {
        Format::HURRAY_STREAM
    }

    fn extensions(&self) -> &'static [&'static str] {
        &[]
    }

    fn recognizes(&self, head: &[u8]) -> bool {
        // The byte after the magic is a version here, and a letter in a file.
        head.strip_prefix(wire::MAGIC).and_then(<[u8]>::first).is_some_and(u8::is_ascii_control)
    }

    fn read(&self, source: &Source) -> Result<Model> {
        read::stream(source)
    }

    fn forbids_extreme_exponents(&self) -> bool {
        true
    }
}

impl Writable for Stream {
    fn check_tensor(&self, tensor: &Tensor) -> Result<()> {
        encode::entries(tensor).map(drop)
    }

    fn ternary_form(&self) -> Option<TernaryForm> {
        Some(TernaryForm::Int2)
    }

    fn warnings(&self, model: &Model) -> Vec<String> {
        let is_number = |name: &str| name.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'.'));
        let names = Vec::from_iter(model.tensors().iter().map(Tensor::name));
        let has_names = !names.iter().copied().all(is_number);
        let dropped = has_names.then(|| format!("names left out, in order: {}", names.join(", ")));
        dropped.into_iter().chain(groups::warning(model)).collect()
    }

    fn script(&self, model: &Model, options: &WriteOptions) -> Result<Script> {
        if options.alignment.is_some() {
            return Err(Error::invalid("a Hurray stream has no padding, so it cannot be aligned"));
        }
        write::stream(model)
    }
}
