//! The containers. Each finds bytes and gives them no meaning: that is `codec`'s job.
//!
//! A reader turns a source into a [`Model`] and touches headers only. A writer says what its
//! format holds and turns a fitted model into a [`Script`]; it does no I/O. A new format is one
//! folder and one row of [`FORMATS`].

mod container;
pub(crate) mod fucina;
pub(crate) mod gguf;
pub(crate) mod hurray;
mod numbering;
mod numpy;
pub(crate) mod pytorch;
mod raw;
pub(crate) mod safetensors;
mod script;
mod shards;
pub(crate) mod trit;
mod zip;
pub(crate) mod zt;

use std::cmp::Ordering;
use std::path::Path;

pub(crate) use container::{
    Container, InFolder, OpenBeside, Surroundings, TernaryForm, Writable, WriteOptions,
};
pub(crate) use numbering::Numbered;
pub(crate) use script::{
    Blob, Committed, Compression, FileHash, Home, Script, SerialHash, Step, TieKey,
};
pub(crate) use shards::{Output, Sharding};
pub(crate) use zt::Earlier;

use crate::error::{Error, Result};
use crate::model::{Format, Model, Tensor};

/// In the order in which content is tried: formats without a magic number come last.
const FORMATS: &[Row] = &[
    Row::Writable(&gguf::Gguf),
    Row::Writable(&zt::ZTensor),
    Row::Writable(&trit::Trit),
    Row::Writable(&hurray::File),
    Row::Writable(&hurray::Stream),
    Row::Writable(&numpy::Npy),
    Row::Writable(&numpy::Npz),
    Row::ReadOnly(&pytorch::PyTorch),
    Row::ReadOnly(&fucina::Fucina),
    Row::Writable(&safetensors::Safetensors),
];

enum Row {
    ReadOnly(&'static dyn Container),
    Writable(&'static dyn Writable),
}

/// The format of the weights in a Hugging Face folder.
pub(crate) const OF_FOLDERS: Format = Format::SAFETENSORS;

/// How many bytes [`Container::recognizes`] is shown, if the source has that many.
pub(crate) const HEAD_LEN: u64 = 512;

/// The name of a tensor that is all of its file and has none of its own.
const LONE_TENSOR: &str = "tensor";

pub(crate) fn containers() -> impl Iterator<Item = &'static dyn Container> {
    FORMATS.iter().map(|row| match *row {
        Row::ReadOnly(container) => container,
        Row::Writable(container) => container,
    })
}

pub(crate) fn writables() -> impl Iterator<Item = &'static dyn Writable> {
    FORMATS.iter().filter_map(|row| match *row {
        Row::ReadOnly(_) => None,
        Row::Writable(container) => Some(container),
    })
}

pub(crate) fn container(format: Format) -> &'static dyn Container {
    containers().find(|row| row.format() == format).expect("every format has a row")
}

pub(crate) fn writable(format: Format) -> Result<&'static dyn Writable> {
    writables().find(|row| row.format() == format).ok_or_else(|| {
        Error::unsupported("output.read_only", format!("a model cannot be converted to {format}"))
            .with_hint("write another format, such as .safetensors")
    })
}

/// The format that a file's name suggests.
pub(crate) fn by_extension(name: impl AsRef<Path>) -> Option<&'static dyn Container> {
    let extension = name.as_ref().extension()?.to_str()?.to_ascii_lowercase();
    containers().find(|row| row.extensions().contains(&extension.as_str()))
}

impl Model {
    /// The container that it was read from.
    pub(crate) fn container(&self) -> Option<&'static dyn Container> {
        self.format().map(container)
    }
}

impl Format {
    /// The format that the extension of `name` stands for.
    pub fn from_extension(name: impl AsRef<Path>) -> Option<Self> {
        by_extension(name).map(Container::format)
    }
}

/// Refuses all but one row-major array without attributes, for the formats that hold only those.
fn check_plain(tensor: &Tensor, format: Format, rule: &'static str) -> Result<()> {
    if !tensor.is_plain() {
        return Err(Error::refused(rule, format!("{format} holds only plain row-major tensors")));
    }
    if !tensor.attributes.is_empty() {
        return Err(Error::refused(rule, format!("{format} has no place for its attributes")));
    }
    Ok(())
}

/// The order of a format that keeps any, but gives it no meaning.
fn any_order(_: &Tensor, _: &Tensor) -> Ordering {
    Ordering::Equal
}

/// A list for a note, cut off where it would fill the screen.
pub(crate) fn abridged(names: &[String]) -> String {
    const MOST: usize = 40;
    match names.len().saturating_sub(MOST) {
        0 => names.join(", "),
        more => format!("{} and {more} more", names[..MOST].join(", ")),
    }
}

/// The error for a file that ends within its tensors.
fn cut_short(rule: &'static str, expected: u128, present: u64, first_hit: &str) -> Error {
    let message =
        format!("the file is cut short here: {expected} bytes expected, {present} present");
    Error::malformed(rule, message).in_tensor(first_hit).with_hint("download or copy it again")
}
