//! Recognising the schemes that are not decoded, so that their words never pass for values.

use super::Stored;
use super::settings::Settings;
use crate::error::{Error, Result};
use crate::model::{Tensor, Type};

/// Values of `quant_method` under which a checkpoint may hold weights that are decoded. The tensors
/// then have the last word.
const METHODS: [&str; 9] = [
    "fp8",
    "fbgemm_fp8",
    "mxfp8",
    "compressed-tensors",
    "modelopt",
    "mxfp4",
    "gptq",
    "awq",
    "bitnet",
];

/// The end of a tensor's name, and the scheme that gives it away.
const MARKS: &[(&str, &str)] = &[
    (".weight.absmax", "bitsandbytes"),
    (".weight.quant_map", "bitsandbytes"),
    (".SCB", "bitsandbytes"),
    (".weight_scale_2", "NVFP4"),
    (".weight_global_scale", "NVFP4"),
    (".weight_packed", "packed compressed-tensors"),
    (".weight_compressed", "sparse compressed-tensors"),
    (".weight_zero_point", "compressed-tensors with zero points"),
    (".weight_g_idx", "compressed-tensors with reordered groups"),
    (".pre_quant_scale", "SmoothQuant"),
    (".q_weight", "EXL2"),
    (".trellis", "EXL3"),
    (".W_q", "HQQ"),
    (".weight._data", "quanto"),
    (".weight._scale", "quanto"),
    ("._weight_qdata", "torchao"),
    (".act.scales", "AWQ with scaled activations"),
    (".gelu_impl.scales", "AWQ with scaled activations"),
];

/// For a tensor of integers: the end of its name, that of a sibling's, and the scheme.
const PAIRS: [(&str, &str, &str); 6] = [
    (".weight", ".scales", "MLX"),
    (".codes", ".codebooks", "AQLM"),
    (".B", ".s", "Marlin"),
    (".weight", ".weight_scale", "scaled integer"),
    (".weight", ".weight_scale_inv", "scaled integer"),
    (".weight", ".scale", "scaled integer"),
];

pub(super) fn refusal(scheme: &str) -> Error {
    Error::unsupported("decoded.scheme", format!("{scheme} weights cannot be decoded")).with_hint(
        "start from the unquantized checkpoint; a plain copy keeps these tensors as they are stored",
    )
}

pub(super) fn check_method(settings: &Settings) -> Result<()> {
    let has = |key| !settings.get(&[key]).as_object().is_none_or(|fields| fields.is_empty());
    match &settings.method {
        Some(method) if !METHODS.iter().any(|known| settings.is(known)) => Err(refusal(method)),
        // Such weights are right only together with a rotation of the activations.
        Some(method) if has("transform_config") => Err(refusal(&format!("rotated {method}"))),
        _ => Ok(()),
    }
}

/// Refuses if any tensor that no joiner took is part of a quantized weight.
pub(super) fn check_leftovers(
    stored: &Stored<'_>,
    left: &[&Tensor],
    any_joined: bool,
) -> Result<()> {
    let named =
        |tensor: &&Tensor| Some(refusal(scheme_of(stored, tensor)?).in_tensor(&tensor.name));
    let expects_scales = any_joined || stored.settings.method.is_some();
    let incomplete = |tensor: &&Tensor| {
        let name = tensor.name();
        let fault = if expects_scales && super::fp8::is_weight(tensor) {
            super::missing("FP8", &format!("{name}_scale_inv' or '{name}_scale"))
        } else if let Some(weight) = name.strip_suffix("weight_scale_inv") {
            let fault = format!("it scales '{weight}weight', which is missing or not FP8");
            Error::malformed("decoded.missing", fault)
        } else if any_joined && name.ends_with(".weight") && tensor.dtype.is_integer() {
            refusal(stored.settings.method.as_deref().unwrap_or("packed"))
        } else {
            super::missing("GPTQ or AWQ", &format!("{}.qweight", name.strip_suffix(".qzeros")?))
        };
        Some(fault.in_tensor(name))
    };
    left.iter().find_map(named).or_else(|| left.iter().find_map(incomplete)).map_or(Ok(()), Err)
}

fn scheme_of(stored: &Stored<'_>, tensor: &Tensor) -> Option<&'static str> {
    let name = tensor.name();
    if let Some((_, scheme)) = MARKS.iter().find(|(end, _)| name.ends_with(end)) {
        return Some(scheme);
    }
    let has = |end: &str, sibling: &str| {
        let stem = name.strip_suffix(end);
        stem.is_some_and(|stem| stored.model.get(&format!("{stem}{sibling}")).is_some())
    };
    let is_packed = tensor.dtype.is_integer() || tensor.dtype == Type::F4_E2M1;
    match PAIRS.iter().find(|(end, sibling, _)| is_packed && has(end, sibling))? {
        _ if has(".weight", ".weight_scale_2") => Some("NVFP4"),
        (_, ".weight_scale", _) if tensor.dtype == Type::U8 => Some("packed BitNet or FP4"),
        (_, _, scheme) => Some(scheme),
    }
}
