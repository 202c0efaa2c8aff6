//! What a GGUF's runtime does to a stored tensor before it is the weight: it multiplies it by
//! `NAME.scale`, undoes a rotation, and restores the shape that ComfyUI-GGUF flattened.

use std::collections::HashSet;

use super::rotation::{Rotation, is_rotated};
use super::{is_ggml, misfit, note_code_bits};
use crate::decode::{Values, from_rows, made_from};
use crate::error::{Error, Result};
use crate::model::{Model, Tensor, Type, Value, element_count};

const SHAPE_PREFIX: &str = "comfy.gguf.orig_shape.";

/// Makes each of the `chosen` tensors the weight that it stands for, and removes the keys and
/// scales that went into it.
pub(crate) fn decoded_where(mut model: Model, chosen: impl Fn(&str) -> bool) -> Result<Model> {
    let rotation = is_rotated(&model).then(|| Rotation::take(&mut model.metadata, &chosen));
    let rotation = rotation.transpose()?;
    let (mut weights, mut scales) = (Vec::new(), HashSet::new());
    for stored in model.tensors() {
        let scale = if chosen(&stored.name) { scale_of(&model, stored)? } else { None };
        let mut changed = scale.map(|scale| scaled(stored, scale)).transpose()?;
        scales.extend(scale.map(|scale| scale.name.clone()));
        if let Some(rotation) = rotation.as_ref().filter(|r| r.names.contains(stored.name())) {
            let undone = rotation.undo(changed.as_ref().unwrap_or(stored));
            changed = Some(undone.map_err(|error| error.in_tensor(&stored.name))?);
        }
        weights.push(changed.map(|weight| made_from(weight, scale.into_iter().chain([stored]))));
    }
    if weights.iter().any(Option::is_some) {
        for (stored, changed) in model.take_tensors().into_iter().zip(weights) {
            if changed.is_some() {
                note_block_bits(&mut model, stored.dtype);
            }
            if !scales.contains(&stored.name) {
                model.push(changed.unwrap_or(stored))?;
            }
        }
    }
    reshaped(model, &chosen, true)
}

/// Gives tensors the shapes that ComfyUI-GGUF's keys state, where that changes no stored byte.
pub(crate) fn with_original_shapes(model: Model) -> Result<Model> {
    reshaped(model, &|_| true, false)
}

fn reshaped(mut model: Model, chosen: &dyn Fn(&str) -> bool, may_decode: bool) -> Result<Model> {
    if !model.metadata.iter().any(|(key, _)| key.starts_with(SHAPE_PREFIX)) {
        return Ok(model);
    }
    let mut applied = HashSet::new();
    for mut tensor in model.take_tensors() {
        let key = format!("{SHAPE_PREFIX}{}", tensor.name);
        if let Some(stated) = model.metadata.get(&key).filter(|_| chosen(&tensor.name)) {
            let shape = original_shape(stated, &tensor).map_err(|error| error.at_key(&key))?;
            let fits = |tensor: &Tensor| Tensor::dense_byte_len(tensor.dtype, &shape).is_ok();
            if may_decode && !fits(&tensor) {
                note_block_bits(&mut model, tensor.dtype);
                tensor = tensor.cast(Type::F32)?;
            }
            if fits(&tensor) {
                tensor = tensor.reshaped(&shape)?;
                applied.insert(key);
            }
        }
        model.push(tensor)?;
    }
    model.metadata.retain(|key, _| !applied.contains(&**key));
    Ok(model)
}

fn original_shape(stated: &Value, tensor: &Tensor) -> Result<Vec<u64>> {
    let shape = stated.as_array().and_then(|axes| axes.iter().map(|axis| axis.as_u64()).collect());
    shape.filter(|shape: &Vec<_>| element_count(shape) == Some(tensor.elements())).ok_or_else(
        || Error::malformed("decoded.shape", format!("it is no shape for {:?}", tensor.shape)),
    )
}

fn note_block_bits(model: &mut Model, dtype: Type) {
    if let Some(block) = dtype.block() {
        note_code_bits(model, (8 * block.bytes / block.elements) as u32);
    }
}

/// The tensor that llama.cpp multiplies `weight` by: a number for each matrix in the stack.
fn scale_of<'a>(model: &'a Model, weight: &Tensor) -> Result<Option<&'a Tensor>> {
    let stem = weight.name.strip_suffix(".weight").filter(|_| is_ggml(model));
    let Some(scale) = stem.and_then(|stem| model.get(&format!("{stem}.scale"))) else {
        return Ok(None);
    };
    // Gemma 4's router has a learned factor for each expert, which its checkpoint keeps apart too.
    let is_parameter = scale.name.ends_with(".ffn_down_exps.scale")
        && model.metadata.string("general.architecture").is_some_and(|a| a.starts_with("gemma4"));
    let matrices: u64 = weight.shape.iter().rev().skip(2).product();
    match weight.shape.len() >= 2 && scale.elements() == matrices {
        true => Ok((!is_parameter).then_some(scale)),
        // These numbers mean nothing without their scale.
        false if matches!(weight.dtype, Type::F8_E4M3 | Type::NVFP4) => {
            Err(misfit("scaled", &[weight, scale]))
        }
        false => Ok(None),
    }
}

fn scaled(weight: &Tensor, scale: &Tensor) -> Result<Tensor> {
    let (values, scales) = (Values::of(weight)?, Values::of(scale)?);
    let matrix: u64 = weight.shape.iter().rev().take(2).product();
    // Each matrix is taken as one row, so that its scale is read once for a whole range.
    let flat = from_rows(&weight.name, vec![scales.len(), matrix], move |index, start, out| {
        let mut factor = [0.0];
        scales.read(index, &mut factor)?;
        values.read(index * matrix + start, out)?;
        out.iter_mut().for_each(|value| *value *= factor[0]);
        Ok(())
    })?;
    Ok(weight.with_data(flat.data()?.clone()))
}
