//! Comparing two models. How either is stored is no difference: only names, shapes, values, keys
//! and side files are.

mod error_sums;
mod keys;
mod tensors;

use std::collections::{BTreeMap, BTreeSet};

pub(crate) use tensors::compare_tensors;

use self::error_sums::ErrorSums;
use super::digests;
use crate::error::{Error, ErrorKind, Result};
use crate::exec::Workers;
use crate::model::{Model, SideFile, Tensor, Value};
use crate::{arch, families, normalize, schemes};

/// What changes from one model to another.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Diff {
    /// Tensors that only the second has.
    pub added: Vec<Tensor>,
    /// Tensors that only the first has.
    pub removed: Vec<Tensor>,
    /// Tensors that differ, worst first.
    pub changed: Vec<TensorChange>,
    /// How many tensors have equal values.
    pub equal: usize,
    /// How many of those are stored in another type or layout.
    pub retyped: usize,
    /// The names of the tensors that have equal values.
    pub equal_names: Vec<String>,
    /// Keys that were added, removed or changed.
    pub keys: Vec<KeyChange>,
    /// The names of side files that were added, removed or changed.
    pub side_files: Vec<String>,
    /// What was compared, where that is not simply everything.
    pub notes: Vec<String>,
}

/// A tensor that both models have, with different contents.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TensorChange {
    /// As in the first model.
    pub before: Tensor,
    /// As in the second.
    pub after: Tensor,
    /// `None` if the shapes differ, or the values cannot be decoded.
    pub size: Option<ChangeSize>,
}

/// How far the values of two tensors lie apart. A NaN or an infinity on one side alone makes both
/// errors infinite.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct ChangeSize {
    /// How many values differ.
    pub values: u64,
    /// The largest absolute difference.
    pub max_error: f64,
    /// The norm of the difference over the norm of the first tensor.
    pub relative_error: f64,
    squared_error: f64,
    squared_norm: f64,
}

impl ChangeSize {
    /// The change of two tensors taken as one.
    #[must_use]
    pub fn and(self, other: Self) -> Self {
        let mut sums = ErrorSums::from(self);
        sums.merge(other.into());
        sums.size()
    }
}

/// A key on which two models disagree.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct KeyChange {
    /// The tensor whose attribute this is. `None` for a key of the model.
    pub tensor: Option<String>,
    /// The key.
    pub key: String,
    /// Its value in the first model, if it has one.
    pub before: Option<Value>,
    /// Its value in the second.
    pub after: Option<Value>,
}

impl Diff {
    /// Like [`diff`], for only the tensors whose names `is_wanted` accepts, and no keys or side
    /// files. Between a checkpoint and a GGUF, the names are GGUF's. No match is an error.
    pub fn of_tensors(
        before: &Model,
        after: &Model,
        is_wanted: impl Fn(&str) -> bool,
        workers: &Workers,
    ) -> Result<Self> {
        let (mut models, Self { notes, .. }) = aligned(before, after)?;
        let example = models[0].tensors().last().map(|tensor| tensor.name().to_owned());
        for model in &mut models {
            let wanted = model.take_tensors().into_iter().filter(|it| is_wanted(it.name()));
            model.extend(wanted.map(|tensor| tensor.check_readable().map(|()| tensor)))?;
        }
        if models.iter().all(|model| model.tensors().is_empty()) {
            let error = Error::new(ErrorKind::NotFound, "no tensor's name matches the pattern");
            let hint = example.map(|name| format!("they are compared under names such as {name}"));
            return Err(hint.into_iter().fold(error.with_rule("tensor.missing"), Error::with_hint));
        }
        let [first, second] = models
            .each_ref()
            .map(|model| Vec::from_iter(model.tensors().iter().flat_map(Tensor::parts)));
        let compare = || compare_tensors(&models[0], &models[1], workers);
        let (tensors, _) =
            before.with_checks(&first, workers, || after.with_checks(&second, workers, compare))?;
        Ok(Self { notes, ..tensors })
    }

    /// Whether the two hold the same model.
    pub fn is_empty(&self) -> bool {
        self.added.is_empty()
            && self.removed.is_empty()
            && self.changed.is_empty()
            && self.keys.is_empty()
            && self.side_files.is_empty()
    }
}

/// Compares two models by their decoded values, across types and formats.
///
/// A Hugging Face checkpoint and a GGUF of its architecture are compared through that
/// architecture's names, row order and keys, the tokenizer's included.
pub fn diff(before: &Model, after: &Model, workers: &Workers) -> Result<Diff> {
    let mut due = Vec::new();
    for model in [before, after] {
        model.tensors().iter().try_for_each(Tensor::check_readable)?;
        due.extend(model.due_for_all()?);
    }
    let diff = digests::check_rest(due, workers, || {
        let ([before, after], Diff { keys, side_files, notes, .. }) = aligned(before, after)?;
        let (tensors, checked) = compare_tensors(&before, &after, workers)?;
        Ok((Diff { keys, side_files, notes, ..tensors }, checked))
    })?;
    before.check_unchanged().and(after.check_unchanged()).map(|()| diff)
}

/// The two models with their tensors in the same terms, and how all else differs.
fn aligned(before: &Model, after: &Model) -> Result<([Model; 2], Diff)> {
    let mut notes = Vec::new();
    let [before, after] = match [before, after].map(|model| model.provenance.training.is_some()) {
        [true, true] => {
            [before.clone().with_training_state()?, after.clone().with_training_state()?]
        }
        [one, other] => {
            notes.extend(
                (one || other)
                    .then(|| "only one is a checkpoint, so only weights are compared".into()),
            );
            [before.clone(), after.clone()]
        }
    };
    // Against a whole model, a named weights file is what converting it would make of it.
    let prepared = |model: &Model, other: &Model| match arch::is_mapped(other) {
        true if !arch::is_mapped(model) && normalize::has_settings(model) => {
            normalize::checkpoint(model.clone().with_neighbours())
        }
        // mlx-lm stacks experts and shifts norms. Two of its models have the same layout.
        _ if normalize::is_quantized_mlx(model) && !normalize::is_quantized_mlx(other) => {
            normalize::checkpoint(model.clone().with_neighbours())
        }
        _ if arch::has_config(other) => Ok(model.clone().with_neighbours()),
        _ => Ok(model.clone()),
    };
    let stored = [prepared(&before, &after)?, prepared(&after, &before)?];
    let [mut before, mut after] = stored.each_ref().map(|model| {
        model.decoded().unwrap_or_else(|error| {
            let error = error.to_string();
            let cause = error.lines().next().unwrap_or_default();
            notes.push(format!("stored entries are compared, not weights: {cause}"));
            model.clone()
        })
    });
    keep_runtime_scales(stored.each_ref(), [&mut before, &mut after], &mut notes)?;
    let is_reversed = maps_to(&after, &before);
    let is_mapped = is_reversed || maps_to(&before, &after);
    if is_mapped {
        let (checkpoint, gguf) = if is_reversed { (after, before) } else { (before, after) };
        let [checkpoint, gguf] = arch::compare(&families::REGISTRY, checkpoint, gguf, &mut notes)?;
        let mut checkpoint = crate::quant::typed_for_ggml(checkpoint, None)?;
        checkpoint.metadata.remove("general.file_type");
        (before, after) = if is_reversed { (gguf, checkpoint) } else { (checkpoint, gguf) };
        notes.push("compared under GGUF's names, row order and keys".into());
    }
    // An adapter that could not be merged still counts.
    for model in [&mut before, &mut after] {
        let adapter = model.provenance.adapter.take();
        model.extend(adapter.iter().flat_map(|adapter| adapter.tensors()).cloned().map(Ok))?;
    }
    let keys = match is_mapped {
        true => keys::changes(None, &before.metadata, &after.metadata, false),
        false => keys::compare(&before, &after),
    };

    if before.side_files.is_empty() != after.side_files.is_empty() {
        notes.push("only one has side files, so only those that hold weights count".into());
    }
    let side_files = changed_side_files([&before, &after])?;
    Ok(([before, after], Diff { keys, side_files, notes, ..Diff::default() }))
}

/// Decoding drops the scales for activations and caches. Between two quantized checkpoints they
/// count; against a float model they are only mentioned.
fn keep_runtime_scales(
    stored: [&Model; 2],
    decoded: [&mut Model; 2],
    notes: &mut Vec<String>,
) -> Result<()> {
    let are_quantized = stored
        .iter()
        .zip(&decoded)
        .all(|(stored, decoded)| stored.tensors().len() > decoded.tensors().len());
    for (stored, decoded) in stored.into_iter().zip(decoded) {
        let is_dropped =
            |name: &str| schemes::is_runtime_scale(name) && decoded.get(name).is_none();
        let scales = Vec::from_iter(
            stored.tensors().iter().filter(|tensor| is_dropped(tensor.name())).cloned(),
        );
        if are_quantized {
            decoded.extend(scales.into_iter().map(Ok))?;
        } else if !scales.is_empty() {
            notes.push(format!(
                "{} scales for activations or caches are not compared",
                scales.len()
            ));
        }
    }
    Ok(())
}

/// Whether `gguf` looks like what mapping `checkpoint` to its architecture gives.
fn maps_to(checkpoint: &Model, gguf: &Model) -> bool {
    arch::has_config(checkpoint)
        && checkpoint.get(arch::EMBEDDINGS).is_none()
        && arch::is_mapped(gguf)
}

fn changed_side_files(models: [&Model; 2]) -> Result<Vec<String>> {
    let are_both_full = models.iter().all(|model| !model.side_files.is_empty());
    let mut pairs = BTreeMap::<&str, [Option<&SideFile>; 2]>::new();
    for (side, model) in models.into_iter().enumerate() {
        let counts = |file: &&SideFile| are_both_full || SideFile::is_module_weights(file.name());
        for file in model.side_files.iter().filter(counts) {
            pairs.entry(file.name()).or_default()[side] = Some(file);
        }
    }
    let [one, other] = models.map(|model| BTreeSet::from_iter(&model.provenance.extra_weights));
    for name in one.symmetric_difference(&other) {
        pairs.entry(name).or_default();
    }
    let mut changed = Vec::new();
    for (name, pair) in pairs {
        if !matches!(pair, [Some(a), Some(b)] if a.read()? == b.read()?) {
            changed.push(name.to_owned());
        }
    }
    Ok(changed)
}
