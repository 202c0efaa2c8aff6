//! Finds values that were too large for their block type.
//!
//! The encoders give ggml's bytes even then, and those decode to infinity, NaN, zero or a
//! clipped value. A conversion must refuse them.

use super::packing::field;
use crate::error::{Error, Result};
use crate::model::Type;

/// The exponent of a binary16, which is all ones for infinity and NaN.
const EXPONENT: u16 = 0x7c00;

/// Refuses `bytes`, just encoded from `values`, if those were out of the type's range.
pub(crate) fn check_range(dtype: Type, values: &[f32], bytes: &[u8]) -> Result<()> {
    let exceeds = |limit: f32| values.iter().fold(false, |any, x| any | (x.abs() > limit));
    let overflowed = match dtype {
        _ if !dtype.is_quantized() => false,
        Type::MXFP4 => false,
        // Its scale saturates at 448, and its top level is 6.
        Type::NVFP4 => exceeds(448.0 * 6.0),
        Type::Q8_0 => has_infinite_scale(dtype, bytes),
        // No binary16 scale reaches 1e9. Far above, a search's sums overflow and can leave zeros.
        _ => has_infinite_scale(dtype, bytes) || exceeds(1e9),
    };
    if overflowed {
        let fault = format!("some values are too large for {dtype}");
        return Err(Error::refused("codec.overflow", fault));
    }
    Ok(())
}

fn has_infinite_scale(dtype: Type, bytes: &[u8]) -> bool {
    let halves: &[usize] = match dtype {
        Type::Q4_1 | Type::Q5_1 | Type::Q4_K | Type::Q5_K => &[0, 2],
        Type::Q2_K => &[80, 82],
        Type::Q3_K => &[108],
        Type::Q6_K => &[208],
        Type::TQ1_0 => &[52],
        Type::TQ2_0 => &[64],
        Type::IQ1_M => &[54],
        _ => &[0],
    };
    let Some(block) = dtype.block() else { return false };
    let word = |block: &[u8], at| u16::from_le_bytes(field(block, at));
    halves.iter().any(|&at| {
        let mut blocks = bytes.chunks_exact(block.bytes);
        if dtype == Type::IQ1_M {
            // Its scale is spread over the top nibbles of its last words.
            blocks
                .any(|block| !(word(block, at) & 0xf000 | word(block, at - 2) >> 4) & EXPONENT == 0)
        } else {
            blocks.any(|block| !word(block, at) & EXPONENT == 0)
        }
    })
}
