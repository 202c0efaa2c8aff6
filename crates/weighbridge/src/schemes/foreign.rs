//! Recognising the schemes that are not decoded, so that their words never pass for values.

use std::collections::HashSet;

use indexmap::IndexMap;

use super::{Stored, is_ggml, is_narrow, is_runtime_scale};
use crate::error::{Error, Result};
use crate::model::{Model, Name, Tensor, Type};

/// The end of a tensor's name, and the scheme that gives it away.
const MARKS: &[(&str, &str)] = &[
    (".weight_compressed", "sparse compressed-tensors"),
    (".pre_quant_scale", "SmoothQuant"),
    (".q_weight", "EXL2"),
    (".wscales", "Nunchaku's SVDQuant"),
    (".trellis", "EXL3"),
    (".W_q", "HQQ"),
    (".weight._data", "quanto"),
    (".weight._scale", "quanto"),
    ("._weight_qdata", "torchao"),
    (".act.scales", "AWQ with scaled activations"),
    (".gelu_impl.scales", "AWQ with scaled activations"),
];

/// The same for the schemes that are decoded, whose tensors may yet be left over.
const MARKS_OF_DECODED: [(&str, &str); 8] = [
    (".weight.absmax", "bitsandbytes"),
    (".weight.quant_map", "bitsandbytes"),
    (".SCB", "bitsandbytes"),
    ("weight_scale_2", "NVFP4"),
    ("weight_global_scale", "NVFP4"),
    (".weight_packed", "packed compressed-tensors"),
    (".weight_zero_point", "compressed-tensors with zero points"),
    (".weight_g_idx", "compressed-tensors with reordered groups"),
];

/// For a tensor of integers: the end of its name, that of a sibling's, and the scheme.
const PAIRS: [(&str, &str, &str); 3] =
    [(".weight", ".weight.scale", "MLX"), (".codes", ".codebooks", "AQLM"), (".B", ".s", "Marlin")];

/// A name with one of these in it tells how to read the codes beside it.
const PARAMETERS: [&str; 6] = ["scale", "zero", "absmax", "quant", "offset", "codebook"];

pub(super) fn refusal(scheme: &str) -> Error {
    Error::unsupported("decoded.scheme", format!("{scheme} weights cannot be decoded")).with_hint(
        "start from the unquantized checkpoint; a plain copy keeps these tensors as they are stored",
    )
}

pub(super) fn refusal_of_setting(key: &str, value: &str, method: &str) -> Error {
    refusal(&format!("with the setting {key:.200} = {value:.80}, {method}"))
}

/// Refuses a model in which a tensor's name gives a scheme away.
pub(super) fn check_marks(model: &Model) -> Result<()> {
    let scheme_of = |tensor: &Tensor| {
        let name = tensor.name();
        let is_paired = |(end, sibling, _): &&(&str, &str, &str)| {
            let stem = name.strip_suffix(end).filter(|_| tensor.dtype.is_integer());
            stem.is_some_and(|stem| model.get(&format!("{stem}{sibling}")).is_some())
        };
        let marked = MARKS.iter().find(|(end, _)| name.ends_with(end)).map(|row| row.1);
        let scheme = marked.or_else(|| PAIRS.iter().find(is_paired).map(|row| row.2))?;
        Some(refusal(scheme).in_tensor(name))
    };
    model.tensors().iter().find_map(scheme_of).map_or(Ok(()), Err)
}

/// Refuses if any tensor that no joiner took is part of a quantized weight.
pub(super) fn check_leftovers(
    stored: &Stored<'_>,
    left: &[&Tensor],
    joined: &IndexMap<Name, Box<Tensor>>,
) -> Result<()> {
    let Stored { model, settings, .. } = stored;
    let is_quantized =
        !joined.is_empty() || settings.method.is_some() || model.get("scaled_fp8").is_some();
    let modules = joined.values().filter(|weight| weight.dtype == Type::F32);
    let modules: HashSet<_> = modules.filter_map(|w| w.name.strip_suffix(".weight")).collect();
    let stray = |tensor: &&Tensor| {
        let name = tensor.name();
        let (module, leaf) = name.rsplit_once('.').unwrap_or(("", name));
        let is_in_joined = module.strip_suffix(".weight").is_some_and(|m| modules.contains(m))
            || (modules.contains(module) && !leaf.ends_with("bias") && !is_runtime_scale(name));
        let fault = if is_in_joined {
            refusal("with this unknown tensor beside them, quantized")
        } else {
            refusal(match codes_described_by(model, name, joined)?.dtype {
                Type::U8 if leaf == "weight_scale" => "packed BitNet or FP4",
                dtype if dtype.is_integer() => "scaled integer",
                _ => "with this unknown tensor beside them, FP8 or FP4",
            })
        };
        Some(fault.in_tensor(name))
    };
    let incomplete = |tensor: &&Tensor| {
        let name = tensor.name();
        let fault = if is_quantized && super::fp8::is_weight(tensor) && !is_ggml(model) {
            super::missing("FP8", &format!("{name}_scale_inv' or '{name}_scale"))
        } else if let Some(weight) = name.strip_suffix("weight_scale_inv") {
            let fault = format!("it scales '{weight}weight', which is missing or not FP8");
            Error::malformed("decoded.missing", fault)
        } else if is_quantized && name.ends_with(".weight") && is_narrow(tensor) && !is_ggml(model)
        {
            refusal(settings.method.as_deref().unwrap_or("packed"))
        } else {
            super::missing("GPTQ or AWQ", &format!("{}.qweight", name.strip_suffix(".qzeros")?))
        };
        Some(fault.in_tensor(name))
    };
    let marked = |tensor: &&Tensor| {
        let (_, scheme) = MARKS_OF_DECODED.iter().find(|(end, _)| tensor.name.ends_with(end))?;
        Some(refusal(&format!("in this form, {scheme}")).in_tensor(&tensor.name))
    };
    if let Some(fault) = left.iter().find_map(marked) {
        return Err(fault);
    }
    let strays = left.iter().filter(|_| !is_ggml(model)).find_map(stray);
    strays.or_else(|| left.iter().find_map(incomplete)).map_or(Ok(()), Err)
}

/// The undecoded codes that a tensor called `name` is a scale, a zero or the like for: the weight of
/// its module, or the tensor whose name it extends.
fn codes_described_by<'a>(
    model: &'a Model,
    name: &str,
    joined: &IndexMap<Name, Box<Tensor>>,
) -> Option<&'a Tensor> {
    let leaf = name.rfind('.').map_or(0, |dot| dot + 1);
    let word = leaf + PARAMETERS.iter().filter_map(|word| name[leaf..].find(word)).min()?;
    let owners =
        [format!("{}weight", &name[..leaf]), name[..word].trim_end_matches(['.', '_']).into()];
    let mut owners = owners.iter().filter_map(|owner| model.get(owner));
    owners.find(|owner| is_narrow(owner) && !joined.contains_key(&owner.name))
}
