//! The float type that each tensor has for the program that will load it.

use std::collections::HashMap;

use crate::error::{Error, Result};
use crate::model::{Layout, Tensor, Type};

/// The types that matrices can have here, with their `general.file_type`.
const FILE_TYPES: [(Type, u32); 6] = [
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

/// Whether both llama.cpp and transformers compute with this element type.
pub(super) fn is_plain_float(dtype: Type) -> bool {
    matches!(dtype, Type::F32 | Type::F16 | Type::BF16)
}

/// Whether llama.cpp needs this tensor as `f32`.
pub(super) fn ggml_needs_f32(tensor: &Tensor) -> bool {
    let suffixes = [".weight", ".weight.lora_a", ".weight.lora_b"];
    let module = suffixes.iter().find_map(|suffix| tensor.name.strip_suffix(suffix));
    tensor.shape.len() < 2
        || module.is_none_or(|module| F32_MODULES.iter().any(|end| module.ends_with(end)))
}

/// The type of a tensor that has llama.cpp's name, where the matrices are to be `asked`.
pub(crate) fn for_ggml(tensor: &Tensor, asked: Option<Type>) -> Result<Type> {
    let stored = tensor.widened_from.unwrap_or(tensor.dtype);
    Ok(match asked {
        _ if ggml_needs_f32(tensor) => Type::F32,
        // As the reference converter does: these blocks are the model's own weights.
        _ if stored == Type::MXFP4 => stored,
        Some(dtype) => dtype,
        None if is_plain_float(stored) || stored.is_quantized() => stored,
        None if tensor.layout == Layout::BitPlanes => stored,
        None => return Err(not_loaded("llama.cpp", tensor, stored)),
    })
}

/// The type of a tensor on its way from a GGUF to a folder.
pub(crate) fn for_transformers(tensor: &Tensor, asked: Option<Type>) -> Result<Type> {
    let stored = tensor.widened_from.unwrap_or(tensor.dtype);
    let dtype = asked.or(Some(stored).filter(|dtype| dtype.is_float()));
    dtype.ok_or_else(|| not_loaded("transformers", tensor, stored))
}

fn not_loaded(program: &str, tensor: &Tensor, stored: Type) -> Error {
    Error::refused("arch.type", format!("{program} does not compute with {stored}"))
        .with_option("to convert the weights to floats", "dtype", Type::BF16)
        .in_tensor(&tensor.name)
}

/// `general.file_type`: that of the type which most layers' weights have.
pub(crate) fn file_type(tensors: &[Tensor]) -> u32 {
    let mut weights = HashMap::<Type, u64>::new();
    for tensor in tensors.iter().filter(|t| t.shape.len() > 1 && t.name.starts_with("blk.")) {
        let dtype = if tensor.layout == Layout::BitPlanes { Type::TQ2_0 } else { tensor.dtype };
        let sum = weights.entry(dtype).or_default();
        *sum = sum.saturating_add(tensor.elements());
    }
    if weights.contains_key(&Type::MXFP4) {
        return MXFP4_EXPERTS;
    }
    FILE_TYPES.iter().max_by_key(|row| weights.get(&row.0)).map_or(0, |row| row.1)
}
