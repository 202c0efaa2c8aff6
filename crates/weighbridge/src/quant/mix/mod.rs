//! Quantization mixes: which tensor gets which type.
//!
//! For a model with llama.cpp's names and keys, the result is `llama-quantize`'s: the same types,
//! order and keys. Any other model gets the mix's base type for each matrix and keeps the rest.
//! No weight is read here.

mod choose;
mod imatrix;
mod options;
mod prune;
mod recipes;
mod role;
#[cfg(test)]
mod tests;

use std::collections::HashMap;

use choose::{Architecture, Chooser};
use imatrix::Imatrix;
pub use options::Quantization;
pub use recipes::Mix;
use role::Role;

use crate::decode::Values;
use crate::error::{Error, Result};
use crate::io::Source;
use crate::model::{Format, Layout, Metadata, Model, Notes, Tensor, Type, Value};
use crate::ops;
use crate::ops::Original;

/// ggml's number for today's block layouts.
const QUANTIZATION_VERSION: u32 = 2;

/// A tensor whose rows are no whole number of the blocks that its mix wanted for it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fallback {
    tensor: String,
    wanted: Type,
    given: Type,
}

impl Fallback {
    /// The tensor's name in the output.
    pub fn tensor(&self) -> &str {
        &self.tensor
    }

    /// The type that the mix, or the caller, chose.
    pub fn wanted(&self) -> Type {
        self.wanted
    }

    /// The type that the tensor has instead.
    pub fn given(&self) -> Type {
        self.given
    }
}

/// A model under a mix.
pub(crate) struct Mixed {
    pub(crate) model: Model,
    pub(crate) fallbacks: Vec<Fallback>,
    /// How many tensors each part of the output takes, if it is to be split like the source.
    pub(crate) split: Option<Vec<usize>>,
    /// What each tensor was made from.
    pub(crate) originals: Vec<Original>,
}

/// The tensors that earlier mixes of a set have made, by position and type.
type Made = HashMap<(usize, Type), Tensor>;

/// One tensor on its way to the output.
struct Entry {
    tensor: Tensor,
    importances: Option<Values>,
    /// Which of the source's files holds it.
    part: usize,
}

/// Quantizes `model` lazily, for a file of format `target`.
pub(crate) fn apply(mut model: Model, options: &Quantization, target: Format) -> Result<Mixed> {
    options.check()?;
    let imatrix = open_imatrix(&mut model, options)?;
    apply_with(model, options, target, imatrix.as_ref(), &mut Made::new())
}

/// [`apply`] for each of `mixes`, in place of the mix of `options`. The results have their tensors
/// in one order, and those that are encoded alike share their part.
pub(crate) fn apply_each(
    mut model: Model,
    options: &Quantization,
    mixes: &[Mix],
    target: Format,
) -> Result<Vec<Result<Mixed>>> {
    options.check()?;
    let (imatrix, mut made) = (open_imatrix(&mut model, options)?, Made::new());
    let each = mixes.iter().map(|&mix| {
        let options = Quantization { mix, ..options.clone() };
        apply_with(model.clone(), &options, target, imatrix.as_ref(), &mut made)
    });
    Ok(each.collect())
}

fn apply_with(
    mut model: Model,
    options: &Quantization,
    target: Format,
    imatrix: Option<&Imatrix>,
    made: &mut Made,
) -> Result<Mixed> {
    if target == Format::GGUF || Architecture::of(&model.metadata).is_some() {
        mark_as_quantized(&mut model.metadata, options.mix);
    }
    for (key, value) in &options.overrides {
        model.metadata.set_last(key, value.clone());
    }
    imatrix.iter().for_each(|imatrix| imatrix.describe(&mut model.metadata));
    let architecture = Architecture::of(&model.metadata);
    prune::update_keys(&mut model.metadata, architecture.as_ref(), options)?;

    let mut entries = take_entries(&mut model, options, imatrix);
    if architecture.is_some() {
        arrange_as_llama_cpp(&mut entries, options.keep_split);
    } else {
        note_foreign_names(options, &mut model.notes)?;
    }
    note_idle_patterns(&entries, options, &mut model.notes);

    let names = entries.iter().map(|entry| entry.tensor.name());
    let mut chooser = Chooser::new(options, architecture.as_ref(), imatrix.is_some(), names);
    let (mut fallbacks, mut tensors, mut unweighted) = (Vec::new(), Vec::new(), Vec::new());
    for (position, Entry { tensor, importances, .. }) in entries.iter().enumerate() {
        let Some(wanted) = chooser.wanted(tensor) else {
            tensors.push(Ok(tensor.clone()));
            continue;
        };
        let last_resort = if architecture.is_some() { Type::F16 } else { tensor.dtype };
        let candidates = [wanted, recipes::stand_in(wanted)];
        let given = candidates.into_iter().find(|&t| divides(tensor, t)).unwrap_or(last_resort);
        if given != wanted {
            fallbacks.push(Fallback { tensor: tensor.name().to_owned(), wanted, given });
        }
        let expects_entry = given.is_quantized() && !Role::of(&tensor.name).is_vocabulary();
        if expects_entry && importances.is_none() && options.weighs(&tensor.name) {
            unweighted.push(tensor.name());
        }
        let tensor = retyped(tensor, given, importances.clone(), options, &mut model.notes);
        tensors.push(tensor.map(|tensor| made.entry((position, given)).or_insert(tensor).clone()));
    }
    if let (Some(_), Some(first)) = (imatrix, unweighted.first()) {
        let count = unweighted.len();
        model.notes.push(format!("the importance matrix lacks {count} tensors, such as '{first}'"));
    }
    model.extend(tensors)?;
    let parts = entries.chunk_by(|a, b| a.part == b.part).map(<[Entry]>::len);
    let split = (options.keep_split && model.provenance.sources.len() > 1).then(|| parts.collect());
    let original = |Entry { tensor, importances, .. }| Original { tensor, importances };
    Ok(Mixed { model, fallbacks, split, originals: entries.into_iter().map(original).collect() })
}

/// A model that stands for the importance matrix's file, so that no output replaces it.
pub(crate) fn imatrix_as_input(options: &Quantization) -> Option<Model> {
    let source = Source::open(options.imatrix.as_deref()?).ok()?;
    Some(Model::read_from(Format::GGUF, &source))
}

fn open_imatrix(model: &mut Model, options: &Quantization) -> Result<Option<Imatrix>> {
    let Some(path) = &options.imatrix else { return Ok(None) };
    let imatrix = Imatrix::open(path, options)?;
    if imatrix.is_empty() {
        model.notes.push("the importance matrix is not used: none of its entries was selected");
        return Ok(None);
    }
    imatrix.check_fit(model)?;
    Ok(Some(imatrix))
}

fn mark_as_quantized(metadata: &mut Metadata, mix: Mix) {
    metadata.set_last("general.quantization_version", QUANTIZATION_VERSION);
    let file_type = mix.recipe().base.map(|(number, _)| Value::U32(number));
    if let Some(file_type) = file_type.or_else(|| metadata.get("general.file_type").cloned()) {
        metadata.set_last("general.file_type", file_type);
    }
}

/// The tensors that pruning leaves, under their new names.
fn take_entries(
    model: &mut Model,
    options: &Quantization,
    imatrix: Option<&Imatrix>,
) -> Vec<Entry> {
    let mut part = 0;
    let tensors = model.take_tensors();
    let entries = tensors.iter().filter_map(|tensor| {
        part = model.file_of(tensor).unwrap_or(part).max(part);
        let importances = imatrix.and_then(|imatrix| imatrix.importances(tensor));
        Some(Entry { tensor: prune::renumbered(tensor, &options.prune_layers)?, importances, part })
    });
    entries.collect()
}

/// Sorts by layer and name, and drops the outer axes of length 1, which ggml does not tell from
/// absent ones.
fn arrange_as_llama_cpp(entries: &mut [Entry], keep_order: bool) {
    if !keep_order {
        let key = |entry: &Entry| (role::layer(&entry.tensor.name), entry.tensor.name().to_owned());
        entries.sort_by_cached_key(key);
    }
    for tensor in entries.iter_mut().map(|entry| &mut entry.tensor).filter(|t| t.is_plain()) {
        let outer = &tensor.shape[..tensor.shape.len().saturating_sub(1)];
        let ones = outer.iter().take_while(|&&axis| axis == 1).count();
        tensor.shape.drain(..ones);
    }
}

fn note_foreign_names(options: &Quantization, notes: &mut Notes) -> Result<()> {
    let by_role = options.output_tensor_type.or(options.token_embedding_type);
    if by_role.is_some() || options.leave_output_tensor {
        let fault = "without llama.cpp's tensor names, the output and the embedding are unknown";
        return Err(Error::invalid(fault)
            .with_rule("mix.names")
            .with_hint("name them with --tensor-type PATTERN=TYPE"));
    }
    match options.mix.recipe().base {
        Some((_, base)) if base.is_quantized() && !options.pure => notes.push(format!(
            "the tensors do not have llama.cpp's names, so {} gives {base} to every matrix",
            options.mix
        )),
        _ => {}
    }
    Ok(())
}

fn note_idle_patterns(entries: &[Entry], options: &Quantization, notes: &mut Notes) {
    for (pattern, _) in &options.tensor_types {
        if !entries.iter().any(|entry| pattern.is_match(&entry.tensor.name)) {
            notes.push(format!("no tensor matches the pattern '{pattern}'"));
        }
    }
}

fn divides(tensor: &Tensor, dtype: Type) -> bool {
    dtype.block_elements().is_some_and(|block| tensor.row_len().is_multiple_of(block))
}

fn retyped(
    tensor: &Tensor,
    dtype: Type,
    importances: Option<Values>,
    options: &Quantization,
    notes: &mut Notes,
) -> Result<Tensor> {
    if tensor.is_plain() && tensor.dtype == dtype {
        return Ok(tensor.clone());
    }
    if tensor.layout == Layout::BitPlanes && matches!(dtype, Type::TQ1_0 | Type::TQ2_0) {
        return ops::ternary::as_blocks(tensor, dtype, notes);
    }
    let refused = |rule, fault: String, hint| {
        Err(Error::refused(rule, fault).with_hint(hint).in_tensor(&tensor.name))
    };
    if tensor.dtype.is_quantized() && !options.allow_requantize {
        let hint = "start from unquantized weights, or accept the added error: --allow-requantize";
        return refused("mix.requantize", format!("it is {} already", tensor.dtype), hint);
    }
    let needs_importances = crate::codec::needs_importance(dtype)
        || (options.mix.wants_importance(dtype) && !Role::of(&tensor.name).is_vocabulary());
    match importances {
        Some(importances) if dtype.is_quantized() => ops::quantize(tensor, dtype, importances),
        None if needs_importances => {
            let hint = match options.imatrix {
                None => "give --imatrix a file from llama-imatrix that covers these tensors",
                // llama-imatrix never runs the layers for multi-token prediction.
                Some(_) => "the matrix lacks these tensors: --tensor-type PATTERN=q4_k needs none",
            };
            refused("mix.needs_imatrix", format!("{dtype} needs an importance matrix"), hint)
        }
        _ => ops::cast(tensor, dtype),
    }
}
