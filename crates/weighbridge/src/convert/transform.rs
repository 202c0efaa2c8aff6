//! The changes that the caller asked for, as one lazy model.

use super::{ConvertOptions, ternarize};
use crate::error::{Error, Result};
use crate::model::{Class, Format, Model, Tensor, Type};
use crate::{arch, decode, ops, schemes};

pub(super) fn apply(
    mut model: Model,
    format: Format,
    is_folder: bool,
    options: &ConvertOptions,
) -> Result<Model> {
    if format == Format::TRIT {
        return ternarize::apply(model, options);
    }
    if options.embed_dtype.is_some() {
        return Err(Error::invalid("--embed-dtype applies only to .trit output"));
    }
    if let Some(dtype) = options.dtype.filter(|dtype| !dtype.is_float()) {
        return Err(Error::invalid(format!("--dtype takes a float type, not {dtype}"))
            .with_hint("to quantize, pass --quant"));
    }
    if let Some(folder) = &options.tokenizer {
        arch::replace_tokenizer(&mut model, folder)?;
    }
    let mapping = arch::Options {
        allow_loss: options.allow_loss.clone(),
        pre_tokenizer: options.pre_tokenizer.clone(),
    };
    // Wrapped tensors need the envelope, which a mapped GGUF lacks.
    let keeps_names = options.raw || options.fit.wrap;
    if format == Format::GGUF && !keeps_names && !arch::is_mapped(&model) {
        if arch::has_config(&model) {
            return crate::quant::typed_for_ggml(
                arch::to_gguf(schemes::decoded_for_ggml(model)?, &mapping)?,
                options.dtype,
            );
        }
        if model.provenance.format.is_some_and(|source| source != Format::GGUF) {
            model.notes.push(
                "the tensors keep their own names; for llama.cpp, convert the folder with its \
                 config.json",
            );
        }
    }
    if is_folder && format == Format::SAFETENSORS && !options.raw && arch::is_mapped(&model) {
        return crate::quant::typed_for_transformers(
            arch::from_gguf(schemes::decoded(model)?, &mapping)?,
            options.dtype,
        );
    }
    match options.dtype {
        Some(dtype) => {
            if let Some(note) = stale_type(&model, dtype).filter(|_| is_folder) {
                model.notes.push(note);
            }
            cast_floats(schemes::decoded(model)?, dtype)
        }
        None => Ok(model),
    }
}

/// The config is copied unchanged, and transformers loads weights as the type that it names.
fn stale_type(model: &Model, dtype: Type) -> Option<String> {
    const NAMES: [(&str, Type); 3] =
        [("float32", Type::F32), ("float16", Type::F16), ("bfloat16", Type::BF16)];
    let config: serde_json::Value = model.side_file("config.json")?.json().ok()?;
    let stated = config["dtype"].as_str().or(config["torch_dtype"].as_str())?;
    NAMES.iter().find(|row| row.0 == stated && row.1 != dtype).map(|_| {
        format!("config.json still says {stated}, which transformers will load these weights as")
    })
}

fn cast_floats(mut model: Model, dtype: Type) -> Result<Model> {
    let tensors = model.take_tensors();
    let cast = |tensor: Tensor| match tensor.dtype.class() {
        Class::Bool | Class::Signed | Class::Unsigned | Class::Complex if tensor.is_plain() => {
            Ok(tensor)
        }
        _ if !tensor.holds_floats() && !tensor.is_plain() => decode::densified(&tensor),
        _ => ops::cast(&tensor, dtype),
    };
    let tensors = Vec::from_iter(tensors.into_iter().map(cast));
    model.extend(tensors)?;
    Ok(model)
}
