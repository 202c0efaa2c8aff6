//! 8-bit floats with a scale for the tensor, for each row, or for each block.
//!
//! The value is the stored number times its scale, in `f32`, even where the scale's name ends in
//! `_inv`. Only GPTQModel divides, and its settings say so. Blocks at the lower and right edges may be cut short.

use super::settings::Settings;
use super::{Joined, Stored, foreign, is_ggml, misfit};
use crate::decode::{Values, from_rows};
use crate::error::{Error, Result};
use crate::io::Scratch;
use crate::model::{Tensor, Type};

const TYPES: [Type; 4] = [Type::F8_E4M3, Type::F8_E5M2, Type::F8_E4M3FNUZ, Type::F8_E5M2FNUZ];

/// What replaces the end of a weight's name to name its scale.
const SCALE_NAMES: [(&str, &str); 5] = [
    ("", "_scale_inv"),
    ("", "_scale"),
    ("weight", "scale"),
    ("weight", "scale_weight"),
    ("weight", "qscale_weight"),
];

/// The side of a block where no setting gives it.
const USUAL_BLOCK: u64 = 128;
/// A factor above this would mean weights of tens of thousands. A divisor is nearly always above it.
const LARGEST_UNSTATED_FACTOR: f32 = 64.0;

pub(super) fn is_weight(tensor: &Tensor) -> bool {
    TYPES.contains(&tensor.dtype) && tensor.shape.len() >= 2
}

pub(super) fn join(stored: &Stored<'_>, weight: &Tensor) -> Result<Option<Joined>> {
    if !TYPES.contains(&weight.dtype) {
        return Ok(None);
    }
    let mut scales = SCALE_NAMES.iter().filter_map(|(end, scale_end)| {
        // A GGUF's `NAME.scale` is llama.cpp's to apply.
        (*scale_end != "scale" || !is_ggml(stored.model)).then_some(())?;
        stored.model.get(&format!("{}{scale_end}", weight.name.strip_suffix(end)?))
    });
    // The shards of Qwen3.8-Flash-Next's n-gram table share one scale.
    let shared = || {
        let (table, _) = weight.name.rsplit_once(".shard_")?;
        stored.model.get(&format!("{table}.weight_scale")).filter(|scale| scale.elements() == 1)
    };
    let Some(scale) = scales.next().or_else(shared) else { return Ok(None) };
    if let Some(second) = scales.next() {
        return Err(misfit("FP8", &[weight, scale, second]));
    }
    let scale_values = match scale.dtype {
        // MXFP8 checkpoints have no better type for their exponents.
        Type::U8 => {
            Values::of_part(&scale.data()?.clone().with_dtype(Type::F8_E8M0), scale.elements())?
        }
        dtype if dtype.is_float() => Values::of(scale)?,
        _ => return Err(foreign::refusal("FP8 with packed scales")),
    };
    let settings = stored.settings;
    let is_exponent = matches!(scale.dtype, Type::U8 | Type::F8_E8M0);
    let found = match is_exponent && settings.is("comfy") {
        true => untiled(weight, scale_values),
        false => axes(weight, scale, settings).map(|axes| (axes, scale_values)),
    };
    let (mut axes, scale_values) = found.ok_or_else(|| misfit("FP8", &[weight, scale]))?;
    let divides = settings.all("weight_scale_semantics weight_scale_method").next().is_some();
    let may_divide = settings.method.is_none() && !is_exponent && scale.name.ends_with("_inv");
    let last = axes.pop().unwrap_or(Axis { len: 1, block: 1, scales: 1 });
    let axes = axes.into_boxed_slice();
    // The joined weight lists what it reads, and a model can have 45,000 of them.
    let (numbers, scale_values) = (Values::of(weight)?.reading(&[]), scale_values.reading(&[]));

    let decoded = from_rows(&weight.name, weight.shape.clone(), move |row, column, out| {
        numbers.read(row * last.len + column, out)?;
        let (mut rest, mut stride, mut first_scale) = (row, last.scales, column / last.block);
        for axis in axes.iter().rev() {
            first_scale += rest % axis.len / axis.block * stride;
            (rest, stride) = (rest / axis.len, stride * axis.scales);
        }
        let (first, others) =
            out.split_at_mut((last.block - column % last.block).min(out.len() as u64) as usize);
        let mut scales = Scratch::for_floats(1 + others.len().div_ceil(last.block as usize));
        scale_values.read(first_scale, scales.floats())?;
        let blocks = [first].into_iter().chain(others.chunks_mut(last.block as usize));
        for (block, scale) in blocks.zip(scales.floats()) {
            if divides {
                block.iter_mut().for_each(|value| *value /= *scale);
            } else if may_divide && *scale > LARGEST_UNSTATED_FACTOR {
                let fault = format!("no setting says whether its scale {scale} is a divisor");
                return Err(
                    Error::refused("decoded.settings", fault).with_hint(super::NEEDS_CONFIG)
                );
            } else {
                block.iter_mut().for_each(|value| *value *= *scale);
            }
        }
        Ok(())
    })?;
    Ok(Some(Joined { weight: decoded, companions: vec![scale.name.clone()], code_bits: None }))
}

/// One axis of a weight, cut into `scales` blocks.
#[derive(Clone, Copy)]
struct Axis {
    len: u64,
    block: u64,
    scales: u64,
}

/// ComfyUI's MXFP8 has an exponent for each 32 columns, stored in cuBLAS's tiles of 128 rows and 4
/// exponents, with padding to whole tiles. Gives them in row-major order.
fn untiled(weight: &Tensor, tiled: Values) -> Option<(Vec<Axis>, Values)> {
    let &[rows, columns] = weight.shape.as_slice() else { return None };
    let across = columns.div_ceil(32);
    let tiles_across = across.div_ceil(4);
    (rows.div_ceil(128).checked_mul(tiles_across)?.checked_mul(512)? == tiled.len())
        .then_some(())?;
    let exponents = Values::from_fn(rows * across, move |mut start, mut out| {
        while !out.is_empty() {
            let (row, column) = (start / across, start % across);
            let len = (4 - column % 4).min(across - column).min(out.len() as u64);
            let (run, rest) = out.split_at_mut(len as usize);
            let tile = row / 128 * tiles_across + column / 4;
            tiled.read(tile * 512 + row % 32 * 16 + row % 128 / 32 * 4 + column % 4, run)?;
            (start, out) = (start + len, rest);
        }
        Ok(())
    });
    let down = Axis { len: rows, block: 1, scales: rows };
    Some((vec![down, Axis { len: columns, block: 32, scales: across }], exponents))
}

/// `None` unless exactly one size of block explains the scale's shape.
fn axes(weight: &Tensor, scale: &Tensor, settings: &Settings) -> Option<Vec<Axis>> {
    let rank = weight.shape.len();
    let counts = if scale.elements() == 1 { &[] } else { scale.shape.as_slice() };
    let axis = |(index, &len): (usize, &u64)| {
        // A scale with fewer axes lacks the inner ones.
        let scales = counts.get(index).copied().unwrap_or(1);
        let fits = |block: &u64| *block > 0 && len.div_ceil(*block) == scales;
        if let Some(block) = [len.max(1), 1].into_iter().find(fits) {
            return Some(Axis { len, block, scales });
        }
        let side = (index + 2).checked_sub(rank).filter(|_| counts.len() == rank)?;
        // Groups of layers may differ in their blocks, so any that is stated can be this weight's.
        let blocks = settings.all("weight_block_size block_structure").map(|block| &block[side]);
        let groups = settings.all("group_size").filter(|_| side == 1);
        let mut sizes = Vec::from_iter(blocks.chain(groups).filter_map(|size| size.as_u64()));
        if sizes.is_empty() {
            let is_default = settings.is("fp8") && fits(&USUAL_BLOCK);
            sizes.push(USUAL_BLOCK);
            sizes
                .extend(len.checked_div(scales).filter(|size| !is_default && size * scales == len));
        }
        let mut fitting = sizes.into_iter().filter(fits);
        let block = fitting.next()?;
        fitting.all(|other| other == block).then_some(Axis { len, block, scales })
    };
    (counts.len() <= rank).then(|| weight.shape.iter().enumerate().map(axis).collect())?
}
