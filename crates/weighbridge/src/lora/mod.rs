//! LoRA adapters: merging them into a base, and turning PEFT's into GGUF's.
//!
//! An adapter of any kind is read into one description ([`adapter`]), which is then put in the
//! base's names and orientation ([`base`]). Nothing in an adapter is passed over: a setting that is
//! not implemented, half a pair or a tensor without a target is an error.

mod adapter;
mod base;
mod export;
mod peft;
mod side_files;
mod suffixed;
#[cfg(test)]
mod tests;
mod vocabulary;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use indexmap::IndexMap;

use self::adapter::{Adapter, Saved, Update};
use self::base::Base;
pub(crate) use self::export::to_gguf;
pub(crate) use self::peft::is_peft;
use crate::error::{Error, Result};
use crate::model::{Model, Notes, Tensor, Type};
use crate::ops::{self, LowRank};
use crate::{arch, codec, schemes};

/// An adapter to merge, for [`ConvertOptions::lora`](crate::ConvertOptions::lora).
///
/// ```no_run
/// use weighbridge::{ConvertOptions, Lora, Mix};
///
/// let adapter = Lora::new(&weighbridge::open("adapter")?).scale(0.5);
/// let options = ConvertOptions::new().lora(adapter).quant(Mix::Q4_K_M);
/// weighbridge::convert(&weighbridge::open("base")?, "tuned.gguf", &options)?;
/// # Ok::<(), weighbridge::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Lora {
    pub(crate) model: Arc<Model>,
    pub(crate) scale: f32,
    allow_requantize: bool,
}

impl Lora {
    /// `adapter` is an opened PEFT folder, GGUF adapter or Fucina checkpoint.
    pub fn new(adapter: &Model) -> Self {
        Self { model: Arc::new(adapter.clone()), scale: 1.0, allow_requantize: false }
    }

    /// Multiplies the adapter's own scale. Modules that it saves whole are not scaled.
    pub fn scale(self, scale: f32) -> Self {
        Self { scale, ..self }
    }

    /// Lets a quantized tensor be decoded, changed and quantized again, which adds a second error to
    /// the first.
    pub fn allow_requantize(self, allow_requantize: bool) -> Self {
        Self { allow_requantize, ..self }
    }

    fn name(&self) -> String {
        self.model.provenance.sources.first().map_or("the adapter".to_owned(), ToString::to_string)
    }
}

/// What happens to merged tensors next.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Afterwards {
    /// Nothing, so each goes back to the type that it had.
    Stored,
    /// They stay `f32` in these cases, to be rounded only once.
    Cast,
    Quantized,
}

/// All that the adapters do to one tensor of the base.
#[derive(Clone, Default)]
struct Edit {
    saved: Option<Saved>,
    /// In the adapters' order.
    updates: Vec<Update>,
}

type Edits = IndexMap<String, Edit>;

/// `stored` with `adapters` merged in. `decode` gives its decoded view.
pub(crate) fn merge(
    stored: Model,
    decode: fn(Model) -> Result<Model>,
    adapters: &[Lora],
    afterwards: Afterwards,
    mapping: &arch::Options,
) -> Result<Model> {
    let staying = (afterwards == Afterwards::Stored).then(|| stored.clone());
    let mut model = decode(stored)?;
    if let Some(stored) = staying {
        check_types_can_stay(&stored, &model)?;
    }
    let (base, mut notes, mut edits) = (Base::new(&model), Notes::default(), Edits::new());
    for lora in adapters {
        let adapter = read(lora, &base, afterwards, &mut notes);
        adapter.and_then(|adapter| add(&mut edits, adapter)).map_err(|e| e.in_file(lora.name()))?;
    }
    // llama.cpp adds an adapter to the weight that a tensor stands for, after its scale or rotation.
    let stored_types = edits.keys().map(|name| Ok((name.clone(), base.tensor(name)?.dtype)));
    let stored_types: HashMap<_, _> = stored_types.collect::<Result<_>>()?;
    let targets = edits.keys().flat_map(|name| [Some(&**name), base.vocabulary.stand_in(name)]);
    let targets: HashSet<_> = targets.flatten().map(str::to_owned).collect();
    model = schemes::decoded_where(model, |name| targets.contains(name))?;
    let base = Base::new(&model);
    let change = base.vocabulary.settle(&base, &mut edits, &mut notes)?;

    let (mut merged, mut faults) = (IndexMap::with_capacity(edits.len()), Vec::new());
    for (name, edit) in edits {
        let tensor = base.tensor(&name).and_then(|original| {
            let tensor = apply(&original, &edit)?.renamed(&name);
            let dtype = stored_types.get(&name).copied().unwrap_or(original.dtype);
            match afterwards {
                // Without their scale, the values may be too small for such a type.
                Afterwards::Stored if dtype != original.dtype && dtype.bits() < Some(16) => {
                    Err(cannot_write_back())
                }
                Afterwards::Stored => ops::cast(&tensor, dtype),
                _ => Ok(tensor),
            }
        });
        match tensor {
            Ok(tensor) => drop(merged.insert(name, tensor)),
            Err(fault) => faults.push(fault.in_tensor(&name)),
        }
    }
    Error::all(faults, "tensors do not fit their adapter")?;

    let is_gguf = base.is_gguf;
    model.notes.append(notes);
    side_files::update(&mut model, is_gguf, adapters, &change, mapping)?;
    for tensor in model.take_tensors() {
        model.push(merged.swap_remove(tensor.name()).unwrap_or(tensor))?;
    }
    // What is left is a head that was tied.
    model.extend(merged.into_values().map(Ok))?;
    Ok(model)
}

/// Nothing here encodes the schemes that the decoded view takes apart.
fn check_types_can_stay(stored: &Model, decoded: &Model) -> Result<()> {
    let is_joined = |tensor: &&Tensor| {
        tensor.dtype == Type::F32 && stored.get(&tensor.name).is_none_or(|t| t.dtype != Type::F32)
    };
    let joined = decoded.tensors().iter().find(is_joined);
    joined.map_or(Ok(()), |tensor| Err(cannot_write_back().in_tensor(&tensor.name)))
}

fn cannot_write_back() -> Error {
    Error::refused("lora.quantized_base", "it is stored in a scheme that a merge cannot write back")
        .with_option("to choose the output's type", "dtype", Type::BF16)
}

/// The adapter in the base's terms, checked against the base's types.
fn read(lora: &Lora, base: &Base, afterwards: Afterwards, notes: &mut Notes) -> Result<Adapter> {
    if !lora.scale.is_finite() {
        return Err(Error::invalid(format!("{} is no scale for an adapter", lora.scale)));
    }
    let adapter = base.adopt(Adapter::read(&lora.model, lora.scale, notes)?)?;
    if lora.scale != 1.0 && adapter.saved.iter().any(|saved| saved.is_own_copy) {
        notes.push(format!("the modules that {} saves whole are not scaled", lora.name()));
    }
    let saved = adapter.saved.iter().map(|saved| &saved.target);
    for target in adapter.updates.iter().map(|update| &update.target).chain(saved) {
        let tensor = base.tensor(target)?;
        let refusal =
            |message: String| Error::refused("lora.quantized_base", message).in_tensor(target);
        let (storage, dtype) = (tensor.storage(), tensor.dtype);
        let can_stay =
            tensor.is_plain() && codec::can_encode(dtype) && !codec::needs_importance(dtype);
        if !tensor.holds_floats() {
            let message = format!("the base has it as {storage}, which holds no weights");
            return Err(Error::malformed("lora.target", message).in_tensor(target));
        }
        if afterwards == Afterwards::Stored && !can_stay {
            let fault =
                refusal(format!("the base has it as {storage}, which a merge cannot write"));
            return Err(fault.with_option("to choose the output's type", "dtype", Type::BF16));
        }
        let is_quantized = dtype.is_quantized() || tensor.quantization.is_some();
        if is_quantized && afterwards != Afterwards::Cast && !lora.allow_requantize {
            return Err(refusal(format!("the base has it as {storage}"))
                .with_hint("merge into unquantized weights")
                .with_switch("to accept the added error", "allow_requantize"));
        }
    }
    Ok(adapter)
}

fn add(edits: &mut Edits, adapter: Adapter) -> Result<()> {
    edits.reserve(adapter.updates.len());
    for update in adapter.updates {
        // Updates are large, and most tensors have one.
        let new = || Edit { saved: None, updates: Vec::with_capacity(1) };
        edits.entry(update.target.clone()).or_insert_with(new).updates.push(update);
    }
    for saved in adapter.saved {
        let slot = &mut edits.entry(saved.target.clone()).or_default().saved;
        match slot {
            Some(earlier) if earlier.is_own_copy && !saved.is_own_copy => {}
            Some(earlier)
                if earlier.is_own_copy == saved.is_own_copy
                    && !arch::are_equal(&earlier.tensor, &saved.tensor)? =>
            {
                let message = "two adapters save it whole, with different values";
                return Err(Error::refused("lora.conflict", message).in_tensor(&saved.target));
            }
            _ => *slot = Some(saved),
        }
    }
    Ok(())
}

/// `original` after `edit`.
fn apply(original: &Tensor, edit: &Edit) -> Result<Tensor> {
    let start = edit.saved.as_ref().map_or(original, |saved| &saved.tensor);
    let start = Tensor { attributes: original.attributes.clone(), ..start.clone() };
    if edit.updates.iter().all(|update| update.expert.is_none()) {
        return add_updates(&start, edit.updates.iter());
    }
    // A stack has a matrix for each expert.
    let stack = ops::cast(&start, Type::F32)?;
    let experts = if stack.shape.len() == 3 { stack.shape[0] } else { 0 };
    let is_outside = |update: &&Update| update.expert.is_none_or(|expert| expert >= experts);
    if let Some(update) = edit.updates.iter().find(is_outside) {
        return Err(update.misfit(&stack.shape));
    }
    // Untouched experts go in runs, so the work is bounded by the adapter.
    let mut touched = Vec::from_iter(edit.updates.iter().filter_map(|update| update.expert));
    touched.sort_unstable();
    touched.dedup();
    let (mut pieces, mut next) = (Vec::new(), 0);
    for expert in touched {
        pieces.push(ops::slice(&stack, std::slice::from_ref(&(next..expert)))?);
        next = expert + 1;
        let matrix = adapter::matrix_of(&stack, expert)?;
        let updates = edit.updates.iter().filter(|update| update.expert == Some(expert));
        pieces.push(add_updates(&matrix, updates)?);
    }
    pieces.push(ops::slice(&stack, std::slice::from_ref(&(next..experts)))?);
    ops::concatenate(&stack.name, stack.shape.clone(), &pieces)
}

fn add_updates<'a>(
    start: &Tensor,
    mut updates: impl Iterator<Item = &'a Update>,
) -> Result<Tensor> {
    updates.try_fold(start.clone(), |matrix, update| {
        if matrix.shape != update.shape() {
            return Err(update.misfit(&matrix.shape));
        }
        let product = LowRank::new(&update.left, &update.right, update.scale)?;
        let sum = product.added_to(&matrix)?;
        match &update.lengths {
            // As in peft, DoRA measures the weight without the other adapters.
            Some((lengths, lines)) => {
                ops::rescale(&sum, &product.added_to(start)?, lengths, *lines)
            }
            None => Ok(sum),
        }
    })
}
