//! The first step of a conversion: merging adapters, or giving an adapter GGUF's form.

use super::ConvertOptions;
use crate::error::Result;
use crate::lora::{self, Afterwards};
use crate::model::{Format, Model};
use crate::{arch, schemes};

/// Afterwards `options` say what is left to do.
pub(super) fn apply(model: Model, format: Format, options: &mut ConvertOptions) -> Result<Model> {
    let is_for_ggml = format == Format::GGUF && !options.raw;
    if options.loras.is_empty() {
        if !(is_for_ggml && lora::is_peft(&model)) {
            return Ok(model);
        }
        options.raw = true;
        return lora::to_gguf(model, options.base.take().as_ref());
    }
    let afterwards = match (&options.quant, options.dtype) {
        (Some(_), _) => Afterwards::Quantized,
        (None, Some(_)) => Afterwards::Cast,
        (None, None) => Afterwards::Stored,
    };
    let mapping = arch::Options {
        allow_loss: options.allow_loss.clone(),
        pre_tokenizer: options.pre_tokenizer.clone(),
    };
    let decode = if is_for_ggml { schemes::decoded_for_ggml } else { schemes::decoded };
    let merged = lora::merge(model, decode, &options.loras, afterwards, &mapping);
    merged.map_err(|error| match error.rule() {
        // The usual ways on are flags that this format does not take.
        Some("lora.quantized_base") if format == Format::TRIT => error.with_hint(
            "merge into a folder with --dtype f32 first, and convert that folder to .trit",
        ),
        _ => error,
    })
}

/// Every model that values are read from.
pub(super) fn with_adapters<'a>(model: &'a Model, options: &'a ConvertOptions) -> Vec<&'a Model> {
    options.loras.iter().map(|lora| &*lora.model).chain([model]).collect()
}
