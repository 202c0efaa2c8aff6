//! Casting floats, to types that the program which will load them computes with.

use std::collections::HashMap;

use super::{Assignment, Form, mix};
use crate::error::{Error, Result};
use crate::model::{Class, Layout, Model, Precision, SideFile, Tensor, Type};

/// The types that matrices can have here, with their `general.file_type`.
pub(super) const FILE_TYPES: [(Type, u32); 6] = [
    (Type::F32, 0),
    (Type::F16, 1),
    (Type::BF16, 32),
    (Type::Q8_0, 7),
    (Type::TQ1_0, 36),
    (Type::TQ2_0, 37),
];
const MXFP4_EXPERTS: u32 = 38;

/// The modules whose weights llama.cpp computes with only as `f32`, as its converter lists them.
#[rustfmt::skip]
const F32_MODULES: [&str; 21] = [
    "ffn_gate_inp", "ffn_gate_inp_shexp", "position_embd", "token_types", "ssm_conv1d",
    "ssm_conv1d_q", "ssm_conv1d_k", "ssm_conv1d_v", "shortconv.conv", "time_mix_first",
    "time_mix_w1", "time_mix_w2", "time_mix_decay_w1", "time_mix_decay_w2", "time_mix_lerp_fused",
    "norm1", "norm2", "altup_correct_coef", "altup_predict_coef", "indexer.proj", "_norm",
];

pub(super) const FILE_TYPE: &str = "general.file_type";
/// The types that both programs compute with, by their names in a `config.json`.
const PLAIN: [(Type, &str); 3] =
    [(Type::F32, "float32"), (Type::F16, "float16"), (Type::BF16, "bfloat16")];

/// The program that will load a model.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Loader {
    LlamaCpp,
    /// The output is a folder with a `config.json`.
    Transformers,
    Unknown,
}

pub(crate) struct Floats {
    /// The type of every float tensor that the loader allows it for.
    pub(crate) dtype: Option<Type>,
    pub(crate) loader: Loader,
    /// Whether this conversion has mapped the model to the loader's names.
    pub(crate) is_mapped_here: bool,
}

impl Floats {
    /// Refuses a type that no model can be given, or that the loader does not compute with.
    pub(crate) fn check(&self, keeps_names: bool) -> Result<()> {
        let error = match self.dtype {
            Some(dtype) if !dtype.is_float() => Error::invalid(format!("{dtype} is no float type"))
                .with_option("to quantize", "quant", "MIX"),
            Some(Type::F64) if self.loader == Loader::Transformers && !self.is_mapped_here => {
                return Ok(());
            }
            Some(dtype) if !is_plain(dtype) && self.loader != Loader::Unknown && !keeps_names => {
                Error::invalid(format!("a model that is cast to {dtype} does not run"))
                    .with_hint("cast it to f32, f16 or bf16")
                    .with_switch("for the bare tensors, which its runtime will not load", "raw")
            }
            _ => return Ok(()),
        };
        Err(error.about_option("dtype"))
    }

    /// Refuses 8-bit floats for transformers, unless the config says how they are scaled.
    pub(crate) fn check_scales(&self, model: &Model) -> Result<()> {
        let is_copied = self.loader == Loader::Transformers && self.dtype.is_none();
        let is_short = |t: &&Tensor| t.dtype.is_float() && t.dtype.bits() <= Some(8);
        match model.tensors().iter().find(is_short).filter(|_| is_copied && !self.is_mapped_here) {
            Some(short)
                if model.config()?.is_some_and(|it| it["quantization_config"].is_null()) =>
            {
                Err(not_computed("transformers", short.dtype).in_tensor(&short.name))
            }
            _ => Ok(()),
        }
    }

    pub(super) fn is_cast_for_llama_cpp(&self) -> bool {
        self.loader == Loader::LlamaCpp && self.dtype.is_some()
    }

    /// `None` if nothing is to change.
    pub(super) fn assign(&self, model: &Model) -> Result<Option<Assignment>> {
        let is_for_llama_cpp = self.loader == Loader::LlamaCpp;
        if self.dtype.is_none() && !self.is_mapped_here && !is_for_llama_cpp {
            return Ok(None);
        }
        let (mut types, architecture) = (Vec::new(), model.metadata.string("general.architecture"));
        let mut assignment = Assignment::of(model, |tensor| {
            // The mapping may have made it `f32` for an operation that takes nothing else.
            let stays = is_for_llama_cpp
                && !self.is_mapped_here
                && tensor.dtype == Type::F32
                && architecture.is_some_and(|name| mix::is_never_quantized(name, &tensor.name));
            let dtype = if stays { None } else { self.choose(tensor)? };
            types.push(dtype.unwrap_or(tensor.dtype));
            Ok(match dtype {
                Some(dtype) => Form::of_type(tensor, dtype),
                None if self.dtype.is_some() && !tensor.is_plain() => Form::Dense,
                None => Form::Stored,
            })
        })?;
        let is_stated = model.metadata.get(FILE_TYPE).is_some();
        let asked = FILE_TYPES.iter().find(|row| Some(row.0) == self.dtype).map(|row| row.1);
        match asked {
            _ if is_for_llama_cpp && self.is_mapped_here => {
                assignment.keys.set(FILE_TYPE, file_type(model.tensors(), &types));
            }
            Some(number) if is_stated => assignment.keys.set(FILE_TYPE, number),
            _ => {}
        }
        Ok(Some(assignment))
    }

    /// `None` for a tensor that keeps its type.
    fn choose(&self, tensor: &Tensor) -> Result<Option<Type>> {
        let stored = tensor.widened_from.unwrap_or(tensor.dtype);
        let is_integer = matches!(
            stored.class(),
            Class::Bool | Class::Signed | Class::Unsigned | Class::Complex
        );
        let needs_f32 = self.loader == Loader::LlamaCpp && llama_cpp_needs_f32(tensor);
        if !self.is_mapped_here {
            return Ok(match self.dtype {
                _ if !tensor.holds_floats() && (is_integer || !tensor.is_plain()) => None,
                Some(dtype) => Some(if needs_f32 && is_plain(dtype) { Type::F32 } else { dtype }),
                // An archive may have been cast since it was made from a GGUF.
                None if !stored.is_float() || !tensor.is_plain() => None,
                None if needs_f32 => Some(Type::F32),
                None if stored == Type::F64 => return Err(not_computed("llama.cpp", stored)),
                None => None,
            });
        }
        let (program, is_loaded) = match self.loader {
            Loader::LlamaCpp => ("llama.cpp", is_plain(stored) || stored.is_quantized()),
            _ => ("transformers", stored.is_float()),
        };
        Ok(Some(match self.dtype {
            // A table of indices.
            _ if stored == Type::I32 && self.loader == Loader::LlamaCpp => return Ok(None),
            _ if tensor.precision == Some(Precision::F16) && tensor.shape.len() > 1 => Type::F16,
            _ if needs_f32 || tensor.precision == Some(Precision::F32) => Type::F32,
            dtype if tensor.precision.is_some() && dtype.unwrap_or(stored) != Type::F16 => {
                Type::F32
            }
            // As the reference converter does: these blocks are the model's own weights.
            _ if stored == Type::MXFP4 && self.loader == Loader::LlamaCpp => stored,
            Some(dtype) => dtype,
            None if tensor.layout == Layout::BitPlanes => return Ok(None),
            None if is_loaded => stored,
            None => return Err(not_computed(program, stored)),
        }))
    }

    /// transformers loads weights as the type that the config names, so it must name that of most.
    pub(super) fn state_in_config(&self, model: &mut Model) -> Result<()> {
        let weights = |dtype| {
            let tensors = model.tensors().iter().filter(|tensor| tensor.dtype == dtype);
            tensors.map(Tensor::elements).fold(0, u64::saturating_add)
        };
        let most =
            PLAIN.iter().chain([&(Type::F64, "float64")]).map(|row| (weights(row.0), row.1)).max();
        let config = model.side_files.iter_mut().find(|file| file.name == SideFile::CONFIG);
        let Some((config, (1.., name))) = config.zip(most) else { return Ok(()) };
        if self.loader == Loader::Unknown && self.dtype.is_none() {
            return Ok(());
        }
        // In the text, so that the rest of the file stays as its author wrote it.
        let stated =
            regex_lite::Regex::new(r#"("(?:torch_)?dtype"\s*:\s*")(?:torch\.)?b?float\d\d""#);
        let text = config.text()?;
        let restated =
            stated.expect("the pattern is valid").replace_all(&text, format!("${{1}}{name}\""));
        if restated != text {
            *config = SideFile::inline(SideFile::CONFIG, restated.into_owned());
        }
        Ok(())
    }
}

pub(super) fn not_computed(program: &str, dtype: Type) -> Error {
    Error::refused("arch.type", format!("{program} does not compute with {dtype}")).with_option(
        "to convert the weights to floats",
        "dtype",
        Type::BF16,
    )
}

/// The type that a config's `dtype` names, if loaders compute with it.
pub(super) fn type_named(name: &serde_json::Value) -> Option<Type> {
    PLAIN.iter().find(|row| name == row.1).map(|row| row.0)
}

pub(super) fn is_plain(dtype: Type) -> bool {
    PLAIN.iter().any(|row| row.0 == dtype)
}

pub(super) fn llama_cpp_needs_f32(tensor: &Tensor) -> bool {
    let is_adapter = tensor.name.ends_with(".lora_a") || tensor.name.ends_with(".lora_b");
    // A kernel over two frames is stored as two.
    let module = tensor.name.strip_suffix(".weight").or(tensor.name.strip_suffix(".weight.1"));
    let is_listed = module.is_none_or(|module| F32_MODULES.iter().any(|end| module.ends_with(end)));
    tensor.shape.len() < 2 || (is_listed && !is_adapter)
}

/// `general.file_type`: that of the type which most layers' weights have.
fn file_type(tensors: &[Tensor], types: &[Type]) -> u32 {
    let mut weights = HashMap::<Type, u64>::new();
    let is_of_a_layer = |tensor: &Tensor| tensor.shape.len() > 1 && tensor.name.contains("blk.");
    for (tensor, &dtype) in tensors.iter().zip(types).filter(|(tensor, _)| is_of_a_layer(tensor)) {
        let dtype = if dtype == Type::TRIT { Type::TQ2_0 } else { dtype };
        let sum = weights.entry(dtype).or_default();
        *sum = sum.saturating_add(tensor.elements());
    }
    if weights.contains_key(&Type::MXFP4) {
        return MXFP4_EXPERTS;
    }
    FILE_TYPES.iter().max_by_key(|row| weights.get(&row.0)).map_or(0, |row| row.1)
}
