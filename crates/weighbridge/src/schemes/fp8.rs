//! 8-bit floats with a scale for the tensor, for each row, or for each block.
//!
//! The value is the stored number times its scale, in `f32`, even where the scale's name ends in
//! `_inv`. Blocks at the lower and right edges may be cut short.

use serde_json::Value;

use super::settings::Settings;
use super::{Joined, Stored, foreign, misfit};
use crate::decode::{Values, from_rows};
use crate::error::Result;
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

pub(super) fn is_weight(tensor: &Tensor) -> bool {
    TYPES.contains(&tensor.dtype) && tensor.shape.len() >= 2
}

pub(super) fn join(stored: &Stored<'_>, weight: &Tensor) -> Result<Option<Joined>> {
    if !TYPES.contains(&weight.dtype) {
        return Ok(None);
    }
    let mut scales = SCALE_NAMES.iter().filter_map(|(end, scale_end)| {
        stored.model.get(&format!("{}{scale_end}", weight.name.strip_suffix(end)?))
    });
    let Some(scale) = scales.next() else { return Ok(None) };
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
    let mut axes = axes(weight, scale, stated_block(stored.settings))
        .ok_or_else(|| misfit("FP8", &[weight, scale]))?;
    let last = axes.pop().unwrap_or(Axis { len: 1, block: 1, scales: 1 });
    let numbers = Values::of(weight)?;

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
            block.iter_mut().for_each(|value| *value *= *scale);
        }
        Ok(())
    })?;
    Ok(Some(Joined { weight: decoded, companions: vec![scale.name.clone()] }))
}

/// One axis of a weight, cut into `scales` blocks.
#[derive(Clone, Copy)]
struct Axis {
    len: u64,
    block: u64,
    scales: u64,
}

/// The rows and columns of a block, if the settings give them.
fn stated_block(settings: &Settings) -> Option<[u64; 2]> {
    let groups = settings.get(&["config_groups"]).as_object().into_iter().flatten();
    let mut stated = [settings.get(&["weight_block_size"])]
        .into_iter()
        .chain(groups.map(|(_, group)| &group["weights"]["block_structure"]));
    stated.find_map(|block: &Value| Some([block[0].as_u64()?, block[1].as_u64()?]))
}

fn axes(weight: &Tensor, scale: &Tensor, stated: Option<[u64; 2]>) -> Option<Vec<Axis>> {
    let rank = weight.shape.len();
    let counts = if scale.elements() == 1 { &[] } else { scale.shape.as_slice() };
    let axis = |(index, &len): (usize, &u64)| {
        // A scale with fewer axes lacks the inner ones.
        let scales = counts.get(index).copied().unwrap_or(1);
        let side = (index + 2).checked_sub(rank).filter(|_| counts.len() == rank);
        let blocks = match (side, stated) {
            (Some(side), Some(stated)) => [stated[side]; 2],
            (Some(_), None) => {
                [USUAL_BLOCK, len.checked_div(scales).filter(|b| b * scales == len).unwrap_or(1)]
            }
            (None, _) => [1; 2],
        };
        let mut blocks = [len.max(1), 1].into_iter().chain(blocks);
        let block = blocks.find(|&block| block > 0 && len.div_ceil(block) == scales)?;
        Some(Axis { len, block, scales })
    };
    (counts.len() <= rank).then(|| weight.shape.iter().enumerate().map(axis).collect())?
}
