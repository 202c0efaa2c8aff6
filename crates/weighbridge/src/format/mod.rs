//! The containers. Each finds bytes and gives them no meaning: that is `codec`'s job.
//!
//! A reader turns a source into a [`Model`] and touches headers only. A writer says what its
//! format holds and turns a fitted model into a [`Script`]; it does no I/O. A new format is one
//! folder and one row of [`FORMATS`].

pub(crate) mod fucina;
pub(crate) mod gguf;
pub(crate) mod hurray;
mod numbering;
mod numpy;
mod pytorch;
mod raw;
pub(crate) mod safetensors;
mod script;
mod shards;
pub(crate) mod trit;
mod zip;
pub(crate) mod zt;

use std::cmp::Ordering;
use std::path::Path;

pub(crate) use numbering::Numbered;
pub(crate) use script::{
    Blob, Committed, Compression, FileHash, Home, Script, SerialHash, Step, TieKey,
};
pub(crate) use shards::{Output, Sharding};
pub(crate) use zt::Earlier;

use crate::error::{Error, Result};
use crate::io::Source;
use crate::model::{Format, Model, Name, Tensor, Value};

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

/// The caller's wishes for a file's layout. A format refuses those that it cannot meet.
#[derive(Clone, Debug, Default)]
pub(crate) struct WriteOptions {
    pub(crate) alignment: Option<u64>,
    pub(crate) compress: bool,
    pub(crate) earlier: Option<Earlier>,
    pub(crate) sharding: Sharding,
}

/// A format that can be read.
pub(crate) trait Container: Sync {
    fn format(&self) -> Format;

    /// File name extensions without the dot, the usual one first.
    fn extensions(&self) -> &'static [&'static str];

    fn recognizes(&self, head: &[u8]) -> bool;

    /// Reads one file. The caller adds the file's name to errors.
    fn read(&self, source: &Source) -> Result<Model>;

    /// The keys and the one tensor called `name`, if an index makes that quicker than reading all.
    fn read_one(&self, _source: &Source, _name: &str) -> Result<Option<Model>> {
        Ok(None)
    }

    /// The order in which reading gives tensors back, if not the one that they were written in.
    /// The order within such a format means nothing.
    fn tensor_order(&self) -> Option<fn(&Tensor, &Tensor) -> Ordering> {
        None
    }
}

/// A format that a model can be converted to.
pub(crate) trait Writable: Container {
    /// Succeeds if the format holds `tensor` as it is. The error says why not.
    fn check_tensor(&self, tensor: &Tensor) -> Result<()>;

    /// What reading would give back for this key if it were written: `value` itself, something
    /// wider or looser, or `None` if the format has no place for it. Whatever differs from `value`
    /// travels in the envelope as well. A format without keys has no envelope either.
    fn stored_value(&self, _key: &Name, _value: &Value) -> Option<Value> {
        None
    }

    /// Whether reading gives keys back in the order that they were written in.
    fn keeps_key_order(&self) -> bool {
        true
    }

    /// Whether tied weights are stored once.
    fn shares_equal_parts(&self) -> bool {
        false
    }

    /// Whether the format has a place of its own for the side file called `name`.
    fn holds_side_file(&self, _name: &str) -> bool {
        false
    }

    /// What is legal in the format but will trouble its usual readers.
    fn warnings(&self, _model: &Model) -> Vec<String> {
        Vec::new()
    }

    /// Lays out a model whose tensors and keys have been fitted to the format.
    fn script(&self, model: &Model, options: &WriteOptions) -> Result<Script>;

    /// Lays it out as the file `name`, or as the shards that stand for that, in writing order.
    fn files(&self, model: &Model, options: &WriteOptions, name: &str) -> Result<Vec<Output>> {
        let script = self.script(model, options)?;
        let error = Error::invalid(format!("{} has no shards", self.format()));
        match options.sharding {
            Sharding::BySize(most) if script.len() > most && model.tensors().len() > 1 => {
                Err(error.about_option("max_shard_size"))
            }
            Sharding::ByCount(_) => Err(error.about_option("keep_split")),
            _ => Ok(vec![Output::whole(name, script)]),
        }
    }

    /// Whether llama.cpp loads it, so that a model gets llama.cpp's names, keys and types.
    fn is_for_llama_cpp(&self) -> bool {
        false
    }

    /// Whether it is made for ternary matrices, and so chooses a model's types itself.
    fn is_ternary(&self) -> bool {
        false
    }

    /// Whether it can store its parts compressed.
    fn compresses(&self) -> bool {
        false
    }

    /// The files of `earlier` that a new file may refer to, as its overlay or its next generation.
    /// `None` if the format has no such thing.
    fn files_to_build_on(&self, _earlier: &Model) -> Option<Result<Vec<Source>>> {
        None
    }
}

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
