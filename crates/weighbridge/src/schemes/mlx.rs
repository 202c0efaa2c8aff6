//! MLX: `weight` is a stream of codes in `u32` words, with `scales` for each group of a row.
//!
//! Affine weights also have `biases`, and MLX rounds to the scales' type after the product and after
//! the sum. The float modes have a byte for a scale. Names and axes stay those of mlx-lm's layout.

use std::ops::{Add, Mul};

use serde_json::Value as Json;

use super::blocks::by_group;
use super::codes::{E2M1, bit_stream, bytes_as, nibbles, numbers, rounded};
use super::{Joined, NEEDS_CONFIG, Stored, foreign, misfit};
use crate::error::{Error, Result};
use crate::model::{Model, Tensor, Type};

const SCHEME: &str = "MLX";
const WIDTHS: [u64; 6] = [2, 3, 4, 5, 6, 8];
const GROUP_SIZES: [u64; 3] = [32, 64, 128];
const MODES: [&str; 4] = ["affine", "mxfp4", "mxfp8", "nvfp4"];
/// A `global_scale` is its expert's largest magnitude, for which the largest code and scale stand.
const LARGEST_NVFP4: f32 = 6.0 * 448.0;

/// Whether `tensor` holds the codes of a weight that MLX has quantized.
pub(crate) fn is_weight(model: &Model, tensor: &Tensor) -> bool {
    let module = tensor.name.strip_suffix(".weight").filter(|_| tensor.dtype == Type::U32);
    module.is_some_and(|module| model.get(&format!("{module}.scales")).is_some())
}

/// Refuses what is not known in the config's `quantization`, or in its entry for one module.
pub(super) fn check_settings(section: &Json) -> Result<()> {
    for (key, value) in section.as_object().into_iter().flatten() {
        match (key.as_str(), value) {
            ("bits" | "group_size", Json::Number(_)) | (_, Json::Bool(_) | Json::Null) => {}
            ("mode", Json::String(mode)) if MODES.contains(&mode.as_str()) => {}
            (_, Json::Object(_)) => check_settings(value)?,
            _ => return Err(foreign::refusal_of_setting(key, &value.to_string(), SCHEME)),
        }
    }
    Ok(())
}

pub(super) fn join(stored: &Stored<'_>, codes: &Tensor) -> Result<Option<Joined>> {
    let module = codes.name.strip_suffix(".weight").filter(|_| is_weight(stored.model, codes));
    let Some(module) = module else { return Ok(None) };
    let scales = stored.find(SCHEME, module, ".scales")?;
    let mut companions = vec![scales];
    let (outer, groups, group_bits) = match (&codes.shape[..], &scales.shape[..]) {
        ([outer @ .., words], [same @ .., groups @ 1..=u64::MAX])
            if outer == same && codes.elements() > 0 && (32 * words).is_multiple_of(*groups) =>
        {
            (outer, *groups, 32 * words / groups)
        }
        _ => return Err(misfit(SCHEME, &[codes, scales])),
    };
    let (part, count) = (codes.data()?, scales.elements());
    let (bits, size, values) = match (scales.dtype, group_bits) {
        (Type::U8, 64) => {
            let mut factors = bytes_as(scales, Type::F8_E4M3)?;
            if let Some(largest) = stored.get(module, ".global_scale") {
                if !largest.dtype.is_float() || largest.shape != outer[..outer.len().max(1) - 1] {
                    return Err(misfit(SCHEME, &[codes, scales, largest]));
                }
                let each = count / largest.elements();
                factors = by_group(factors, each, numbers(largest)?, |scale, largest| {
                    scale * (largest / LARGEST_NVFP4)
                });
                companions.push(largest);
            }
            (4, 16, by_group(nibbles(part, 16 * count, &E2M1), 16, factors, f32::mul))
        }
        (Type::U8, 128 | 256) => {
            let numbers = match group_bits {
                128 => nibbles(part, 32 * count, &E2M1),
                _ => bytes_as(codes, Type::F8_E4M3)?,
            };
            (group_bits / 32, 32, by_group(numbers, 32, bytes_as(scales, Type::F8_E8M0)?, f32::mul))
        }
        (dtype @ (Type::F16 | Type::BF16 | Type::F32), _) => {
            let biases = stored.find(SCHEME, module, ".biases")?;
            if (biases.dtype, &biases.shape) != (dtype, &scales.shape) {
                return Err(misfit(SCHEME, &[codes, scales, biases]));
            }
            companions.push(biases);
            let bits = affine_width(&stored.settings.mlx, module, group_bits)?;
            let bits = bits.ok_or_else(|| misfit(SCHEME, &[codes, scales]))?;
            let size = group_bits / bits;
            let levels = bit_stream(part, size * count, bits, false);
            let products = rounded(by_group(levels, size, numbers(scales)?, f32::mul), dtype);
            (bits, size, rounded(by_group(products, size, numbers(biases)?, f32::add), dtype))
        }
        _ => return Err(misfit(SCHEME, &[codes, scales])),
    };
    Joined::of(&codes.name, [outer, &[groups * size]].concat(), values, companions, bits).map(Some)
}

/// Shapes give only the bits of a whole group: 64 codes of 4 bits look like 32 of 8.
fn affine_width(section: &Json, module: &str, group_bits: u64) -> Result<Option<u64>> {
    let fits = |bits: &u64| GROUP_SIZES.iter().any(|size| size * bits == group_bits);
    let mut widths = WIDTHS.into_iter().filter(fits);
    let own = section.get(module).filter(|own| own.is_object());
    let settings = own.unwrap_or(section);
    let is_affine = settings["mode"].as_str().is_none_or(|mode| mode == "affine");
    let number = |key: &str, usual| settings[key].as_u64().unwrap_or(usual);
    let (bits, size) = (number("bits", 4), number("group_size", 64));
    let is_stated = settings.is_object() && is_affine && bits.checked_mul(size) == Some(group_bits);
    if is_stated || own.is_some() {
        return Ok(widths.find(|&width| is_stated && width == bits));
    }
    match (widths.next(), widths.next()) {
        (Some(one), Some(other)) => {
            let message = format!("no setting says whether MLX gave it {one} or {other} bits");
            Err(Error::refused("decoded.settings", message).with_hint(NEEDS_CONFIG))
        }
        (only, _) => Ok(only),
    }
}
