//! LoRA adapters: merging them into a base, and turning PEFT's into GGUF's and back.
//!
//! An adapter of any kind is read into one description ([`adapter`]), which is then put in the
//! base's names and orientation ([`base`]). Nothing in an adapter is passed over: a setting that is
//! not implemented, half a pair or a tensor without a target is an error.

mod adapter;
mod base;
mod experts;
mod export;
mod identity;
mod kohya;
mod loading;
mod mlx;
pub(crate) mod overview;
mod peft;
mod rows;
mod side_files;
mod suffixed;
#[cfg(test)]
mod tests;
mod unadapted;
mod vocabulary;

use std::collections::BTreeMap;
use std::sync::Arc;

use indexmap::IndexMap;

use self::adapter::{Adapter, Saved, Update};
use self::base::Base;
pub(crate) use self::export::to_gguf;
pub(crate) use self::peft::{is_lone_peft as is_peft, take_inner, to_peft};
use self::rows::Rows;
pub(crate) use self::suffixed::is_gguf_adapter;
use crate::error::{Error, Result};
use crate::model::{Model, Notes, Tensor, Type};
use crate::ops::{self, LowRank};
use crate::{arch, codec, normalize, schemes};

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
    /// `adapter` is an opened PEFT or MLX folder, a GGUF, kohya or ComfyUI file, or a Fucina
    /// checkpoint.
    pub fn new(adapter: &Model) -> Self {
        // A folder may hold the base's weights too.
        let model = adapter.provenance.adapter.clone().unwrap_or_else(|| Arc::new(adapter.clone()));
        Self { model, scale: 1.0, allow_requantize: false }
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

impl Model {
    /// The decoded view: each weight that is stored as several tensors, such as FP8 numbers and
    /// their scales or GPTQ's packed words, becomes one `f32` tensor that is computed as it is read.
    /// Packed BitNet becomes a ternary tensor. A GGUF's `NAME.scale` tensors, and the keys that state
    /// a rotation or an original shape, are applied. So is a PEFT adapter in the model's own folder.
    ///
    /// A scheme that cannot be decoded is an error that names it. A model with none of these comes
    /// back unchanged.
    pub fn decoded(&self) -> Result<Model> {
        let Some(adapter) = &self.provenance.adapter else { return schemes::decoded(self.clone()) };
        let (base, adapters) = (normalize::checkpoint(self.clone())?, [Lora::new(adapter)]);
        merge(base, schemes::decoded, &adapters, Afterwards::Read, &arch::Options::default())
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
    /// Their values are read. Only plain floats go back to the type that they had.
    Read,
}

/// All that the adapters do to one tensor of the base.
#[derive(Clone, Default)]
struct Edit {
    saved: Option<Saved>,
    rows: Vec<Rows>,
    /// In the adapters' order.
    updates: Vec<Update>,
    /// One of the adapters does not allow a second quantization.
    must_not_requantize: bool,
}

impl Edit {
    fn is_change(&self) -> bool {
        self.saved.is_some() || !self.rows.is_empty() || !self.updates.is_empty()
    }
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
    let (base, mut notes, mut edits) = (Base::new(&model)?, Notes::default(), Edits::new());
    for lora in adapters {
        let adapter = read(lora, &base, &mapping.allow_loss, &mut notes);
        let added = adapter.and_then(|adapter| add(&mut edits, adapter, lora));
        added.map_err(|error| error.in_file(lora.name()))?;
    }
    let change = base.vocabulary.settle(&base, &mut edits, &mut notes)?;
    if let Some(embeddings) = edits.keys().find_map(|name| base.vocabulary.stand_in(name)) {
        // A head that is untied starts from the embeddings, so they are decoded with it.
        edits.entry(embeddings.to_owned()).or_default();
    }

    // llama.cpp adds an adapter after a weight's scale and rotation, so these go into the targets.
    let folded = schemes::decoded_where(model.clone(), |name| edits.contains_key(name))?;
    let folded_base = Base::new(&folded)?;
    let (mut merged, mut faults) = (IndexMap::with_capacity(edits.len()), Vec::new());
    for (name, edit) in edits {
        let tensor = base.tensor(&name).and_then(|stored| {
            let original = folded_base.tensor(&name)?;
            if !edit.is_change() {
                return Ok(original);
            }
            let dtype = merged_type(&stored, &original, &edit, afterwards)?;
            let tensor = apply(&original, &edit)?.renamed(&name);
            // A checkpoint of gpt-oss has its stacks as `[experts, in, out]`, except in MXFP4.
            let turns = !base.is_gguf && stored.dtype == Type::MXFP4 && stored.shape.len() == 3;
            match dtype {
                Some(dtype) => ops::cast(&tensor, dtype),
                None if turns => ops::transpose(&tensor),
                None => Ok(tensor),
            }
        });
        match tensor {
            Ok(tensor) => drop(merged.insert(name, tensor)),
            Err(fault) => faults.push(fault.in_tensor(&name)),
        }
    }
    Error::all(faults, "tensors do not fit their adapter")?;

    let is_gguf = base.is_gguf;
    model = folded;
    // The sums are new values, and no longer codes of the base's scheme.
    model.provenance.code_bits = None;
    model.notes.append(notes);
    identity::update(&mut model, is_gguf, adapters)?;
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
    decoded.tensors().iter().find(is_joined).map_or(Ok(()), |tensor| Err(cannot_stay(tensor)))
}

pub(crate) fn cannot_stay(tensor: &Tensor) -> Error {
    needs_type("it is stored in a scheme that a merge cannot write back").in_tensor(&tensor.name)
}

fn needs_type(message: impl Into<String>) -> Error {
    Error::refused("lora.quantized_base", message)
        .with_option("to write floats", "dtype", "bf16")
        .with_option("to quantize", "quant", "q8_0")
}

/// The adapter in the base's terms.
fn read(lora: &Lora, base: &Base, allow_loss: &[String], notes: &mut Notes) -> Result<Adapter> {
    if !lora.scale.is_finite() {
        return Err(Error::invalid(format!("{} is no scale for an adapter", lora.scale)));
    }
    let adapter = base.adopt(Adapter::read(&lora.model, lora.scale, allow_loss, notes)?, notes)?;
    if lora.scale != 1.0 && adapter.saved.iter().any(|saved| saved.is_own_copy) {
        notes.push(format!(
            "the modules that {} saves in full (modules_to_save) are not scaled",
            lora.name()
        ));
    }
    Ok(adapter)
}

/// The type to round a merged tensor to, unless a later step chooses one. `folded` is `stored` with
/// its scale and rotation applied.
fn merged_type(
    stored: &Tensor,
    folded: &Tensor,
    edit: &Edit,
    afterwards: Afterwards,
) -> Result<Option<Type>> {
    let dtype = stored.dtype;
    let has_it_as = format!("the base has it as {}", stored.storage());
    if !stored.holds_floats() {
        return Err(Error::malformed("lora.target", has_it_as + ", which holds no weights"));
    }
    // A narrow type would lose much more without the scale or the rotation that it was made for.
    let is_widened = folded.dtype != dtype && dtype != Type::F16;
    let can_stay = stored.is_plain() && codec::can_encode(dtype) && !codec::needs_importance(dtype);
    let is_quantized = dtype.is_quantized() || stored.quantization.is_some();
    match afterwards {
        Afterwards::Cast => Ok(None),
        Afterwards::Read => Ok(Some(dtype).filter(|_| can_stay && !is_quantized && !is_widened)),
        Afterwards::Stored if is_widened => Ok(Some(Type::BF16)),
        Afterwards::Stored if !can_stay => {
            Err(needs_type(has_it_as + ", which a merge cannot write"))
        }
        _ if is_quantized && edit.must_not_requantize => {
            Err(Error::refused("lora.quantized_base", has_it_as)
                .with_hint("merge into unquantized weights")
                .with_switch("to accept the added error", "allow_requantize"))
        }
        Afterwards::Stored => Ok(Some(dtype)),
        Afterwards::Quantized => Ok(None),
    }
}

fn add(edits: &mut Edits, adapter: Adapter, lora: &Lora) -> Result<()> {
    edits.reserve(adapter.updates.len());
    for update in adapter.updates {
        // Updates are large, and most tensors have one.
        let new = || Edit { updates: Vec::with_capacity(1), ..Edit::default() };
        let edit = edits.entry(update.target.clone()).or_insert_with(new);
        edit.must_not_requantize |= !lora.allow_requantize;
        edit.updates.push(update);
    }
    for rows in adapter.rows {
        let edit = edits.entry(rows.target.clone()).or_default();
        edit.must_not_requantize |= !lora.allow_requantize;
        edit.rows.push(rows);
    }
    for saved in adapter.saved {
        let edit = edits.entry(saved.target.clone()).or_default();
        edit.must_not_requantize |= !lora.allow_requantize;
        let slot = &mut edit.saved;
        match slot {
            Some(earlier) if earlier.is_own_copy && !saved.is_own_copy => {}
            Some(earlier)
                if earlier.is_own_copy == saved.is_own_copy
                    && !ops::are_equal(&earlier.tensor, &saved.tensor)? =>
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
    let start = edit.rows.iter().try_fold(start.clone(), |matrix, rows| rows.put_in(&matrix))?;
    let start = Tensor { attributes: original.attributes.clone(), ..start };
    if edit.updates.is_empty() {
        return Ok(start);
    }
    if edit.updates.iter().all(|update| update.expert.is_none()) {
        let sum = add_updates(&kohya::as_matrix(&start)?, edit.updates.iter())?;
        return Ok(Tensor { shape: start.shape, ..sum });
    }
    // A stack has a matrix for each expert.
    let stack = ops::cast(&start, Type::F32)?;
    let experts = if stack.shape.len() == 3 { stack.shape[0] } else { 0 };
    let is_outside = |update: &&Update| update.expert.is_none_or(|expert| expert >= experts);
    if let Some(update) = edit.updates.iter().find(is_outside) {
        return Err(update.misfit(&stack.shape));
    }
    // Untouched experts go in runs, so the work is bounded by the adapter.
    let mut touched = BTreeMap::<u64, Vec<_>>::new();
    for update in &edit.updates {
        touched.entry(update.expert.unwrap_or_default()).or_default().push(update);
    }
    let (mut pieces, mut next) = (Vec::new(), 0);
    for (expert, updates) in touched {
        pieces.push(ops::slice(&stack, std::slice::from_ref(&(next..expert)))?);
        next = expert + 1;
        let matrix = adapter::matrix_of(&stack, expert)?;
        pieces.push(add_updates(&matrix, updates.into_iter())?);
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
