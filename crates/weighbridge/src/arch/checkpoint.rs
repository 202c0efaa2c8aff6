//! A checkpoint's tensors under the names that the table uses, handed out one slot at a time.
//!
//! Nothing leaves here unless it holds values of the expected shape, and whatever no slot asked for
//! is an error.

use indexmap::IndexMap;

use super::changes::is_plain_float;
use super::config::Config;
use super::drafts;
use super::family::Drafts;
use super::slots::{check_shape, missing, unmapped};
use crate::error::{Error, Result};
use crate::model::{Model, Notes, Tensor, Type};
use crate::ops;

/// Where wrappers keep their text model.
const TEXT_PREFIXES: [&str; 4] =
    ["model.language_model.", "language_model.", "model.text_model.", "text_model."];
/// What wrappers keep beside their text model, although it belongs to it.
const OUTSIDE_THE_TEXT_MODEL: [&str; 3] = ["lm_head.", "mtp.", "model.mtp."];

struct Entry {
    tensor: Tensor,
    is_used: bool,
}

pub(super) struct Checkpoint<'a> {
    config: &'a Config,
    /// In the reference converter's order: file by file, and by name within each.
    entries: IndexMap<String, Entry>,
    /// The latest position among the tensors handed out since this was last taken.
    pub position: usize,
    /// Weights that the GGUF lacks, such as a vision tower's.
    pub left_out: Vec<&'a Tensor>,
}

impl<'a> Checkpoint<'a> {
    pub(super) fn new(model: &'a Model, config: &'a Config, notes: &mut Notes) -> Result<Self> {
        let family = config.family;
        let is_wrapped = config.wrapper.is_some()
            && model.tensors().iter().any(|tensor| text_name(&tensor.name).is_some());
        let (mut entries, mut other_towers, mut unused) = (IndexMap::new(), Vec::new(), Vec::new());
        let mut left_out = Vec::new();
        for tensor in in_reference_order(model) {
            let is_own = !is_wrapped
                || OUTSIDE_THE_TEXT_MODEL.iter().any(|prefix| tensor.name.starts_with(prefix));
            if !is_own && text_name(&tensor.name).is_none() {
                other_towers.push(tensor.name());
                left_out.push(tensor);
                continue;
            }
            let name = table_name(config, &tensor.name);
            if family.unused.iter().chain(&["rotary_emb.inv_freq"]).any(|part| name.contains(part))
                || (family.drafts == Drafts::LeftOut && drafts::holds(config, &name))
            {
                unused.push(tensor.name());
                left_out.extend(drafts::holds(config, &name).then_some(tensor));
            } else if let Some(twin) =
                entries.insert(name, Entry { tensor: tensor.clone(), is_used: false })
            {
                let message = format!("it is the same weight as '{}'", twin.tensor.name);
                return Err(Error::malformed("tensor.duplicate", message).in_tensor(&tensor.name));
            }
        }
        if let (Some(wrapper), false) = (&config.wrapper, other_towers.is_empty()) {
            notes.push(format!(
                "converted the text model of {wrapper}; the vision tower and other parts were left \
                 out: {}",
                super::abridged(&other_towers, "tensors"),
            ));
        }
        if !unused.is_empty() {
            let unused = super::abridged(&unused, "tensors");
            notes.push(format!("left out what llama.cpp has no use for: {unused}"));
        }
        Ok(Self { config, entries, position: 0, left_out })
    }

    pub(super) fn get(&self, name: &str) -> Option<&Tensor> {
        self.entries.get(name).map(|entry| &entry.tensor)
    }

    /// The tensor `name` as one row-major array of values, which must have `shape`.
    pub(super) fn take(&mut self, name: &str, shape: &[u64]) -> Result<Tensor> {
        let tensor = self.take_stored(name, shape)?;
        if tensor.is_plain() { Ok(tensor) } else { ops::cast(&tensor, Type::F32) }
    }

    /// Likewise, but in whatever layout it has.
    pub(super) fn take_stored(&mut self, name: &str, shape: &[u64]) -> Result<Tensor> {
        let Some((position, _, entry)) = self.entries.get_full_mut(name) else {
            return Err(missing(&drafts::published_name(self.config, name)));
        };
        entry.is_used = true;
        self.position = self.position.max(position);
        let tensor = &entry.tensor;
        if tensor.is_plain() && !tensor.dtype.is_float() && !tensor.dtype.is_quantized() {
            let message =
                format!("it holds {} codes{}, not weights", tensor.dtype, scheme(self.config));
            return Err(Error::unsupported("arch.packed", message).in_tensor(&tensor.name));
        }
        check_shape(tensor, shape)?;
        Ok(tensor.clone())
    }

    /// An error for each tensor that nothing took.
    pub(super) fn leftovers(&self) -> impl Iterator<Item = Error> {
        let left = self.entries.values().filter(|entry| !entry.is_used);
        left.map(|Entry { tensor, .. }| {
            let scheme = scheme(self.config);
            if scheme.is_empty() || (is_plain_float(tensor.dtype) && !tensor.name.contains("scale"))
            {
                return unmapped(self.config, &tensor.name);
            }
            let message = format!("it is part of a weight{scheme} that is not decoded");
            Error::unsupported("arch.packed", message).in_tensor(&tensor.name)
        })
    }
}

/// Words that name the config's quantization scheme, or none.
fn scheme(config: &Config) -> String {
    let quantization = config.settings.object("quantization_config").unwrap_or_default();
    quantization.text("quant_method").map_or(String::new(), |name| format!(" in the {name} scheme"))
}

/// What the table calls the tensor `name` of a text model.
pub(super) fn table_name(config: &Config, name: &str) -> String {
    let name = text_name(name).unwrap_or(name);
    let name = drafts::as_layer(config, name.strip_prefix(config.family.base).unwrap_or(name));
    config.family.renames.iter().fold(name, |name, (from, to)| name.replace(from, to))
}

fn text_name(name: &str) -> Option<&str> {
    TEXT_PREFIXES.iter().find_map(|prefix| name.strip_prefix(prefix))
}

fn in_reference_order(model: &Model) -> Vec<&Tensor> {
    // A computed tensor counts as being in the file of the one before it.
    let mut file = 0;
    let mut tensors = Vec::from_iter(model.tensors().iter().map(|tensor| {
        file = model.file_of(tensor).unwrap_or(file);
        (file, tensor)
    }));
    tensors.sort_by_key(|&(file, tensor)| (file, tensor.name()));
    tensors.into_iter().map(|(_, tensor)| tensor).collect()
}
