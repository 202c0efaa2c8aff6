//! What a format can do. Nothing outside `format` asks which format it has: it asks these traits.

use std::cmp::Ordering;
use std::path::PathBuf;

use super::{Earlier, Output, Script, Sharding};
use crate::error::{Error, Result};
use crate::io::Source;
use crate::model::{ExtentCheck, Format, Model, Name, Part, Tensor, Value, Verification};

/// The caller's wishes for a file's layout. A format refuses those that it cannot meet.
#[derive(Clone, Debug, Default)]
pub(crate) struct WriteOptions {
    pub(crate) alignment: Option<u64>,
    pub(crate) compress: bool,
    pub(crate) earlier: Option<Earlier>,
    pub(crate) sharding: Sharding,
}

/// Where the other files that a file names may be.
#[derive(Clone, Copy, Default)]
pub(crate) struct Surroundings<'a> {
    /// Opens the files beside it, and gives its own name among them.
    pub(crate) home: Option<(&'a OpenBeside<'a>, &'a str)>,
    /// Further folders to look in.
    pub(crate) stores: &'a [PathBuf],
}

pub(crate) type OpenBeside<'a> = dyn Fn(&str) -> Result<Source> + 'a;

/// What a format's files are to the folder that they lie in.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct InFolder {
    /// It may hold something other than the model, such as an optimizer, so any other format wins.
    pub(crate) is_last_resort: bool,
    /// It has its config and tokenizer inside, and the files beside it are not its own.
    pub(crate) is_self_contained: bool,
    /// A config beside it says what its tensors mean, even if the file is named alone.
    pub(crate) follows_config: bool,
}

impl InFolder {
    pub(super) const PLAIN: Self =
        Self { is_last_resort: false, is_self_contained: false, follows_config: false };
    pub(super) const LAST_RESORT: Self = Self { is_last_resort: true, ..Self::PLAIN };
}

/// The ways to hold a ternary matrix without bit planes.
#[derive(Clone, Copy)]
pub(crate) enum TernaryForm {
    /// 2-bit codes in groups with a scale.
    Groups,
    /// 2-bit integers with one scale.
    Int2,
    /// ggml's `tq2_0`.
    Blocks,
}

/// A format that can be read.
pub(crate) trait Container: Sync {
    fn format(&self) -> Format;

    /// File name extensions without the dot, the usual one first.
    fn extensions(&self) -> &'static [&'static str];

    fn recognizes(&self, head: &[u8]) -> bool;

    /// Reads one file. The caller adds the file's name to errors.
    fn read(&self, source: &Source) -> Result<Model>;

    /// Reads one file, with the files that it refers to.
    fn read_among(&self, source: &Source, _others: Surroundings) -> Result<Model> {
        self.read(source)
    }

    /// The file that lists the numbered file `name` as its shard, if the format has such roots.
    fn root_of(&self, _open: &OpenBeside, _name: &str) -> Option<String> {
        None
    }

    /// Checks that `shards` are one whole set, in order, and removes the keys that say so.
    fn check_shards(&self, _shards: &mut [Model]) -> Result<()> {
        Ok(())
    }

    /// Refuses a shard that came without the others: it would pass for a whole model.
    fn check_whole(&self, _model: &Model) -> Result<()> {
        Ok(())
    }

    fn in_folder(&self) -> InFolder {
        InFolder::PLAIN
    }

    /// The format's own check of all of a file's data, which then needs no other.
    fn payload_check(&self, _source: &Source) -> Option<Result<ExtentCheck>> {
        None
    }

    /// Runs the checks that only this format has. Gives any whole files whose digests are due.
    fn verify(&self, _model: &Model, _found: &mut Verification) -> Result<Vec<Part>> {
        Ok(Vec::new())
    }

    /// Holds the keys and tensors to what the format's runtime asks of them.
    fn check_loadable(&self, _model: &Model, _found: &mut Verification) {}

    /// A fault under the rule that the format's specification has for it.
    fn name_fault(&self, fault: Error) -> Error {
        fault
    }

    /// Whether an `f8_e8m0` tensor may not hold the least and the greatest exponent.
    fn forbids_extreme_exponents(&self) -> bool {
        false
    }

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

    fn ternary_form(&self) -> Option<TernaryForm> {
        None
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
