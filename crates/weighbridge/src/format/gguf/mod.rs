//! GGUF: versions 2 and 3 are read, in either byte order; version 3 is written, little-endian.
//!
//! GGUF lists dimensions innermost first. They are reversed here, at the edge, and nowhere else.

mod extents;
mod fields;
pub(crate) mod known_keys;
pub(crate) mod loader;
mod read;
mod split;
mod wire;
mod write;

use super::shards::NumberedShards;
use super::{Container, InFolder, Output, Script, TernaryForm, Writable, WriteOptions};
use crate::error::{Error, Result};
use crate::io::Source;
use crate::model::{Format, Model, Name, Part, Tensor, Value, Verification, limits};

const MAGIC: &[u8] = b"GGUF";
const MAX_RANK: usize = 4;
/// Video models have kernels of five axes, which their runtimes read and llama.cpp does not.
const MAX_RANK_READ: usize = 8;
/// The leftover that marks such a tensor, so that it can be copied.
const HIGH_RANK: &str = "gguf.high_rank";
const MAX_NESTING: usize = limits::GGUF_NESTING.most as usize;
const ALIGNMENT_KEY: &str = "general.alignment";
const DEFAULT_ALIGNMENT: u64 = 32;
/// ggml keeps a name and its terminator in 64 bytes.
const LONGEST_GGML_NAME: usize = 63;

pub(crate) struct Gguf;

impl Container for Gguf {
    fn format(&self) -> Format {
        Format::GGUF
    }

    fn extensions(&self) -> &'static [&'static str] {
        &["gguf"]
    }

    fn recognizes(&self, head: &[u8]) -> bool {
        head.starts_with(MAGIC)
    }

    fn read(&self, source: &Source) -> Result<Model> {
        read::read(source)
    }

    fn check_shards(&self, shards: &mut [Model]) -> Result<()> {
        split::check_and_strip(shards)
    }

    fn check_whole(&self, model: &Model) -> Result<()> {
        split::check_whole(model)
    }

    fn verify(&self, model: &Model, found: &mut Verification) -> Result<Vec<Part>> {
        found.warnings.extend(self.warnings(model));
        Ok(Vec::new())
    }

    fn check_loadable(&self, model: &Model, found: &mut Verification) {
        let findings = loader::check_with_types(model);
        found.checks.extend(findings.checks);
        found.warnings.extend(findings.warnings);
        found.faults.extend(loader::by_rule(&findings.faults));
    }

    fn in_folder(&self) -> InFolder {
        InFolder { is_self_contained: true, ..InFolder::PLAIN }
    }
}

impl Writable for Gguf {
    fn check_tensor(&self, tensor: &Tensor) -> Result<()> {
        if tensor.name.is_empty() {
            return Err(Error::refused("gguf.name", "GGUF needs a name for every tensor"));
        }
        super::check_plain(tensor, Format::GGUF, "gguf.layout")?;
        if wire::tensor_type_number(tensor.dtype).is_none() {
            return Err(Error::refused("gguf.type", format!("GGUF has no type {}", tensor.dtype)));
        }
        let rank = tensor.shape.len();
        let most = if tensor.leftovers.get(HIGH_RANK).is_some() { MAX_RANK_READ } else { MAX_RANK };
        if !(1..=most).contains(&rank) {
            let message = format!("llama.cpp will refuse rank {rank}: GGUF holds 1 to {MAX_RANK}");
            return Err(Error::refused("gguf.rank", message));
        }
        match tensor.dtype.block_elements() {
            Some(block) if !tensor.row_len().is_multiple_of(block) => {
                Err(Error::refused("gguf.blocks", "GGUF needs whole blocks in every row"))
            }
            _ => Ok(()),
        }
    }

    fn stored_value(&self, key: &Name, value: &Value) -> Option<Value> {
        // llama.cpp refuses an empty key.
        (!key.is_empty() && wire::holds(value, MAX_NESTING)).then(|| value.clone())
    }

    fn script(&self, model: &Model, options: &WriteOptions) -> Result<Script> {
        write::script(model, options)
    }

    fn files(&self, model: &Model, options: &WriteOptions, name: &str) -> Result<Vec<Output>> {
        let keys = &|number, count| split::part_keys(model, number, count, &options.sharding);
        let files = NumberedShards { container: self, model, options, keys }.files(name)?;
        let mut files = Vec::from_iter(files.into_iter().map(|(file, _)| file));
        files[0].is_entry = true;
        Ok(files)
    }

    fn is_for_llama_cpp(&self) -> bool {
        true
    }

    fn ternary_form(&self) -> Option<TernaryForm> {
        Some(TernaryForm::Blocks)
    }

    fn warnings(&self, model: &Model) -> Vec<String> {
        let first = |test: fn(&&Tensor) -> bool| model.tensors().iter().find(test);
        let long = first(|tensor| tensor.name.stored().len() > LONGEST_GGML_NAME)
            .map(|tensor| (tensor, format!("tensor names of up to {LONGEST_GGML_NAME} bytes")));
        let high = first(|tensor| tensor.shape.len() > MAX_RANK)
            .map(|tensor| (tensor, format!("up to {MAX_RANK} axes")));
        let warning = |(tensor, limit): (&Tensor, _)| {
            format!(
                "llama.cpp will refuse this file: it takes {limit}, and '{}' has more",
                tensor.name
            )
        };
        long.into_iter().chain(high).map(warning).collect()
    }
}

/// The alignment that `general.alignment` asks for.
fn alignment(value: Option<&Value>) -> Result<u64> {
    let Some(value) = value else { return Ok(DEFAULT_ALIGNMENT) };
    value.as_u64().filter(|&bytes| bytes.is_power_of_two() && bytes <= 1 << 20).ok_or_else(|| {
        let message = "the alignment must be an integer power of two, at most 1048576";
        Error::malformed("gguf.alignment", message).at_key(ALIGNMENT_KEY)
    })
}
