//! Quantization mixes: which tensor gets which type.
//!
//! For a model with llama.cpp's names and keys, the result is `llama-quantize`'s: the same types,
//! order and keys. Any other model gets the mix's base type for each matrix and keeps the rest.
//! Only a size reads weights, a sample of each matrix.

mod budget;
mod calibration;
mod choose;
mod imatrix;
mod options;
mod patterns;
mod recipes;
mod role;
mod sample;
mod schemes;
mod sensitivity;
mod sized;
#[cfg(test)]
mod tests;

use std::sync::Mutex;

use choose::{Architecture, Chooser};
use imatrix::Imatrix;
use indexmap::IndexMap;
pub use options::Quantization;
pub use recipes::Mix;
use role::Role;
pub(super) use role::is_never_quantized;

use super::{Assignment, Form};
use crate::decode::Values;
use crate::error::{Error, Result};
use crate::model::{Layout, Metadata, Model, Name, Tensor, Type, Value};
use crate::ops::Pruned;

/// The loss to allow for rules that name tensors which the model lacks.
pub(crate) const IDLE_PATTERNS: &str = "unmatched_patterns";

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

/// A model that is ready for any mix: pruned, and in llama.cpp's order.
pub(super) struct Mixer<'a> {
    pub(super) model: Model,
    /// One for each tensor.
    pub(super) importances: Vec<Option<Values>>,
    /// Likewise, from a calibration.
    pub(super) factors: Vec<Option<Values>>,
    sensitivities: Vec<Option<Values>>,
    measured: Mutex<Vec<sized::Measured>>,
    threads: usize,
    /// How many tensors each part of the output takes, if it is to be split like the source.
    pub(super) split: Option<Vec<usize>>,
    options: &'a Quantization,
    imatrix: Option<Imatrix>,
    is_for_llama_cpp: bool,
}

/// A tensor that pruning has left.
struct Survivor {
    tensor: Tensor,
    /// Its name before pruning, which the statistics have.
    origin: Name,
    importances: Option<Values>,
    /// Which of the source's files holds it.
    file: usize,
}

impl<'a> Mixer<'a> {
    pub(super) fn new(
        mut model: Model,
        options: &'a Quantization,
        is_for_llama_cpp: bool,
        threads: usize,
    ) -> Result<Self> {
        let imatrix =
            options.imatrix.as_ref().map(|path| Imatrix::open(path, options)).transpose()?;
        if let Some(imatrix) = &imatrix {
            if imatrix.is_empty() {
                let error =
                    Error::invalid("none of its entries is selected").with_rule("mix.options");
                return Err(error.about_option("imatrix"));
            }
            imatrix.check_fit(&mut model)?;
        }
        let (mut file, tensors) = (0, model.take_tensors());
        let mut survivors = Vec::from_iter(tensors.into_iter().filter_map(|tensor| {
            if options.keep_split {
                file = model.file_of(&tensor).unwrap_or(file).max(file);
            }
            let importances = imatrix.as_ref().and_then(|imatrix| imatrix.importances(&tensor));
            Some(Survivor {
                tensor: Pruned(&options.prune_layers).renumbered(&tensor, "blk.")?,
                origin: tensor.name.clone(),
                importances,
                file,
            })
        }));
        let mut mixer = Self {
            model,
            importances: Vec::new(),
            factors: Vec::new(),
            sensitivities: Vec::new(),
            measured: Mutex::default(),
            threads,
            split: None,
            options,
            imatrix,
            is_for_llama_cpp,
        };
        if mixer.keys(options.mix)?.1.is_some() {
            arrange_as_llama_cpp(&mut survivors, options.keep_split);
        }
        if options.keep_split && mixer.model.provenance.sources.len() > 1 {
            // A first part with only keys stays so.
            let keys_only = survivors.first().filter(|first| first.file > 0).map(|_| 0);
            let counts = survivors.chunk_by(|a, b| a.file == b.file).map(<[_]>::len);
            mixer.split = Some(keys_only.into_iter().chain(counts).collect());
        }
        mixer.importances = survivors.iter_mut().map(|it| it.importances.take()).collect();
        let calibration = mixer.imatrix.as_ref().and_then(|imatrix| imatrix.calibration.as_ref());
        for Survivor { origin, .. } in &survivors {
            mixer.factors.push(calibration.map_or(Ok(None), |it| it.factor(origin))?);
            mixer.sensitivities.push(calibration.map_or(Ok(None), |it| it.sensitivity(origin))?);
        }
        mixer.model.extend(survivors.into_iter().map(|it| Ok(it.tensor)))?;
        Ok(mixer)
    }

    pub(super) fn assign(&self, mix: Mix) -> Result<Assignment> {
        let options = &Quantization { mix, ..self.options.clone() };
        let (mut keys, architecture) = self.keys(mix)?;
        let mut notes = match architecture {
            Some(_) => Vec::new(),
            None if mix.budget().is_some() => Vec::new(),
            None => Vec::from_iter(note_on_foreign_names(options)?),
        };
        let names = self.model.tensors().iter().map(Tensor::name);
        let mut chooser =
            Chooser::new(options, architecture.as_ref(), self.imatrix.is_some(), names);
        let (mut fallbacks, mut unweighted) = (Vec::new(), Vec::new());
        let mut is_used = vec![false; options.tensor_types.len()];
        let fit = |budget| {
            self.fitted(budget, &chooser, options, (&keys, architecture.as_ref()), &mut notes)
        };
        let fitted = mix.budget().map(fit).transpose()?.unwrap_or_default();
        if let Some(number) = main_type(self.model.tensors(), &fitted).and_then(Mix::file_type_of) {
            keys.set("general.file_type", number);
        }
        let mut places = 0..;
        let assignment = Assignment::of(&self.model, |tensor| {
            let place = places.next().unwrap_or_default();
            let is_weighted = self.importances[place].is_some();
            let wanted = fitted.get(place).copied().flatten().or_else(|| chooser.wanted(tensor));
            // A saved list of types also names the tensors that stay as they are.
            if wanted.is_some() || options.type_by_pattern(&tensor.name) == Some(tensor.dtype) {
                options.tensor_types.matching(&tensor.name).for_each(|rule| is_used[rule] = true);
            }
            let Some(wanted) = wanted else { return Ok(Form::Stored) };
            let last_resort = if architecture.is_some() { Type::F16 } else { tensor.dtype };
            let given = storable(tensor, wanted).unwrap_or(last_resort);
            if given != wanted {
                fallbacks.push(Fallback { tensor: tensor.name().to_owned(), wanted, given });
            }
            let expects_entry = given.is_quantized() && !Role::of(&tensor.name).is_vocabulary();
            if expects_entry && !is_weighted && options.weighs(&tensor.name) {
                unweighted.push(tensor.name.clone());
            }
            self.form(tensor, given, (is_weighted, self.factors[place].is_some()), options)
        })?;
        if mix.recipe().base.is_some() {
            options.tensor_types.check_all_used(&is_used, options.allows_idle_patterns)?;
        }
        if let (Some(_), Some(first)) = (&self.imatrix, unweighted.first()) {
            let count = unweighted.len();
            notes.push(format!("the importance matrix lacks {count} tensors, such as '{first}'"));
        }
        Ok(Assignment { keys, fallbacks, notes, ..assignment })
    }

    /// The keys of the output, in `llama-quantize`'s order, and what they say of the model.
    fn keys(&self, mix: Mix) -> Result<(Metadata, Option<Architecture>)> {
        let mut keys = self.model.metadata.clone();
        if self.is_for_llama_cpp || Architecture::of(&keys).is_some() {
            mark_as_quantized(&mut keys, mix);
        }
        for (key, value) in &self.options.overrides {
            keys.set_last(key, value.clone());
        }
        self.imatrix.iter().for_each(|imatrix| imatrix.describe(&mut keys));
        let architecture = Architecture::of(&keys);
        Pruned(&self.options.prune_layers).update_keys(&mut keys, &self.options.overrides)?;
        Ok((keys, architecture))
    }

    fn form(
        &self,
        tensor: &Tensor,
        dtype: Type,
        (is_weighted, has_factor): (bool, bool),
        options: &Quantization,
    ) -> Result<Form> {
        if Form::of_type(tensor, dtype) == Form::Stored {
            return Ok(Form::Stored);
        }
        if self.is_for_llama_cpp && dtype == Type::F64 {
            return Err(super::floats::not_computed("llama.cpp", dtype).without_hints());
        }
        if tensor.layout == Layout::BitPlanes && matches!(dtype, Type::TQ1_0 | Type::TQ2_0) {
            return Ok(Form::TritBlocks(dtype));
        }
        let is_vocabulary = Role::of(&tensor.name).is_vocabulary();
        // A block's scales add at most one bit to each code.
        let is_no_wider =
            |bits: &u32| dtype.byte_len(256).is_some_and(|len| len <= 32 * u64::from(bits + 1));
        let quantized_as = match self.model.provenance.code_bits.filter(is_no_wider) {
            _ if tensor.dtype.is_quantized() => Some(tensor.dtype.to_string()),
            Some(bits) if !is_vocabulary && tensor.layout != Layout::BitPlanes => {
                Some(format!("in {bits} bits"))
            }
            _ => None,
        };
        if let Some(form) = quantized_as.filter(|_| !options.allow_requantize) {
            let fault = format!(
                "it is {form} already, and requantizing to {dtype} would lose more precision"
            );
            return Err(Error::refused("mix.requantize", fault).with_switch(
                "start from unquantized weights, or to accept that",
                "allow_requantize",
            ));
        }
        if is_weighted && dtype.is_quantized() {
            // Eight bits leave too little error to be worth the time, and ternary weights none.
            let gains = has_factor && !matches!(dtype, Type::Q8_0 | Type::TQ1_0 | Type::TQ2_0);
            return Ok(if gains { Form::Calibrated(dtype) } else { Form::Weighted(dtype) });
        }
        let needs_importances = crate::codec::needs_importance(dtype)
            || (options.mix.wants_importance(dtype) && !is_vocabulary);
        if is_weighted || !needs_importances {
            return Ok(Form::Encoded(dtype));
        }
        let error =
            Error::refused("mix.needs_imatrix", format!("{dtype} needs an importance matrix"));
        Err(match options.imatrix {
            None => error.with_option("to use a file from llama-imatrix", "imatrix", "FILE"),
            // llama-imatrix never runs the layers for multi-token prediction.
            Some(_) => error.with_option(
                "the matrix lacks these tensors; for a type that needs none",
                "tensor_type",
                "PATTERN=q4_k",
            ),
        })
    }
}

/// The one of `types` that most weights have.
fn main_type(tensors: &[Tensor], types: &[Option<Type>]) -> Option<Type> {
    let mut weights = IndexMap::<Type, u64>::new();
    for (tensor, dtype) in tensors.iter().zip(types).filter_map(|it| Some((it.0, (*it.1)?))) {
        let sum = weights.entry(dtype).or_default();
        *sum = sum.saturating_add(tensor.elements());
    }
    weights.into_iter().max_by_key(|it| it.1).map(|it| it.0)
}

fn mark_as_quantized(metadata: &mut Metadata, mix: Mix) {
    metadata.set_last("general.quantization_version", QUANTIZATION_VERSION);
    let file_type = mix.recipe().base.map(|(number, _)| Value::U32(number));
    if let Some(file_type) = file_type.or_else(|| metadata.get("general.file_type").cloned()) {
        metadata.set_last("general.file_type", file_type);
    }
}

/// Sorts by layer and name, and drops the outer axes of length 1, which ggml does not tell from
/// absent ones.
fn arrange_as_llama_cpp(survivors: &mut [Survivor], keep_order: bool) {
    if !keep_order {
        let key = |it: &Survivor| (role::layer(&it.tensor.name), it.tensor.name().to_owned());
        survivors.sort_by_cached_key(key);
    }
    for tensor in survivors.iter_mut().map(|it| &mut it.tensor).filter(|t| t.is_plain()) {
        let outer = &tensor.shape[..tensor.shape.len().saturating_sub(1)];
        let ones = outer.iter().take_while(|&&axis| axis == 1).count();
        tensor.shape.drain(..ones);
    }
}

fn note_on_foreign_names(options: &Quantization) -> Result<Option<String>> {
    let by_role = options.output_tensor_type.or(options.token_embedding_type);
    if by_role.is_some() || options.leave_output_tensor {
        let fault = "without llama.cpp's tensor names, the output and the embedding are unknown";
        return Err(Error::invalid(fault).with_rule("mix.names").with_option(
            "to name them",
            "tensor_type",
            "PATTERN=TYPE",
        ));
    }
    let base = options.mix.recipe().base.filter(|(_, base)| base.is_quantized() && !options.pure);
    Ok(base.map(|(_, base)| {
        format!(
            "the tensors do not have llama.cpp's names, so {} gives {base} to every matrix",
            options.mix
        )
    }))
}

/// `wanted` or else its stand-in, if the rows of `tensor` are whole blocks of either.
fn storable(tensor: &Tensor, wanted: Type) -> Option<Type> {
    [wanted, recipes::stand_in(wanted)].into_iter().find(|&dtype| divides(tensor, dtype))
}

fn divides(tensor: &Tensor, dtype: Type) -> bool {
    dtype.block_elements().is_some_and(|block| tensor.row_len().is_multiple_of(block))
}
