//! NVFP4 as Inkling 2's checkpoints have it for stacked experts.
//!
//! A byte holds two E2M1 codes, the first in its low half. Each 16 codes share an FP8 scale, and
//! each expert has a factor: its `_amax` over the tensor's `_outer_scale_denominator`.

use super::{Joined, Stored, misfit, missing};
use crate::decode::{Values, from_rows};
use crate::error::Result;
use crate::io::Scratch;
use crate::model::{Tensor, Type};

const SCHEME: &str = "NVFP4";
const BLOCK: u64 = 16;
const E2M1: [f32; 16] =
    [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0];

pub(super) fn join(stored: &Stored<'_>, codes: &Tensor) -> Result<Option<Joined>> {
    let companion = |end: &str| {
        let name = format!("{}{end}", codes.name);
        stored.model.get(&name).ok_or_else(|| missing(SCHEME, &name))
    };
    if codes.dtype != Type::U8 {
        return Ok(None);
    }
    let Ok(denominator) = companion("_outer_scale_denominator") else { return Ok(None) };
    let all = [codes, companion("_scale")?, companion("_amax")?, denominator];
    let [_, scales, maxima, _] = all;
    let &[experts, rows, bytes] = codes.shape.as_slice() else { return Err(misfit(SCHEME, &all)) };
    let blocks = bytes / (BLOCK / 2);
    let fits = bytes.is_multiple_of(BLOCK / 2)
        && codes.elements().checked_mul(2).is_some_and(|elements| elements > 0)
        && (scales.dtype, &*scales.shape) == (Type::F8_E4M3, &[experts, rows, blocks][..])
        && (maxima.dtype, &*maxima.shape) == (Type::F32, &[experts][..])
        && (denominator.dtype, denominator.elements()) == (Type::F32, 1);
    if !fits {
        return Err(misfit(SCHEME, &all));
    }
    let values = |tensor| Values::of(tensor).map(|values| values.reading(&[]));
    let (pairs, scales) = (values(codes)?, values(scales)?);
    let (maxima, denominator) = (values(maxima)?, values(denominator)?);

    let shape = vec![experts, rows, 2 * bytes];
    let weight = from_rows(&codes.name, shape, move |row, column, out| {
        let (mut maximum, mut divisor) = ([0.0], [0.0]);
        maxima.read(row / rows, &mut maximum)?;
        denominator.read(0, &mut divisor)?;
        let factor = maximum[0] / divisor[0];
        let end = column + out.len() as u64;
        let mut own_pairs = Scratch::for_floats((end.div_ceil(2) - column / 2) as usize);
        pairs.read(row * bytes + column / 2, own_pairs.floats())?;
        let mut own_scales = Scratch::for_floats((end.div_ceil(BLOCK) - column / BLOCK) as usize);
        scales.read(row * blocks + column / BLOCK, own_scales.floats())?;
        let (own_pairs, own_scales) = (own_pairs.floats(), own_scales.floats());
        for (at, value) in (column..).zip(out) {
            let code = (own_pairs[(at / 2 - column / 2) as usize] as usize >> (at % 2 * 4)) & 15;
            *value = E2M1[code] * own_scales[(at / BLOCK - column / BLOCK) as usize] * factor;
        }
        Ok(())
    })?;
    let companions = all[1..].iter().map(|tensor| tensor.name.clone()).collect();
    Ok(Some(Joined { weight, companions, code_bits: Some(4) }))
}
