//! Parts made from other parts' bytes, for containers that store arrays as they lay in memory.

use crate::error::Result;
use crate::model::{Class, Fill, Inputs, Part, Stretch, Type};

/// `len` bytes of `whole` from `offset` on, as `dtype`.
pub(super) fn window(whole: &Part, dtype: Type, offset: u64, len: u64) -> Part {
    whole.range(offset, len).expect("the caller has checked the range").with_dtype(dtype)
}

/// The same elements in little-endian order. Their type must not be a block type.
pub(super) fn from_big_endian(part: Part) -> Part {
    match number_width(part.dtype) {
        1 => part,
        width => Part::computed(part.dtype, part.len, Swapped { part, width }),
    }
}

/// The bytes of one real number: half of a complex element.
fn number_width(dtype: Type) -> usize {
    let bytes = dtype.block().map_or(1, |block| block.bytes);
    if dtype.class() == Class::Complex { bytes / 2 } else { bytes }
}

struct Swapped {
    part: Part,
    width: usize,
}

impl Fill for Swapped {
    fn inputs(&self, stretch: Stretch, inputs: Inputs) {
        self.part.inputs(stretch.start..stretch.end, inputs);
    }

    fn granule(&self) -> usize {
        self.width
    }

    fn fill(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        self.part.read_at(offset, out)?;
        out.chunks_exact_mut(self.width).for_each(<[u8]>::reverse);
        Ok(())
    }
}

/// The same elements negated, conjugated or both. `None` for a type without a plain sign bit.
pub(super) fn with_signs_flipped(part: Part, negate: bool, conjugate: bool) -> Option<Part> {
    let flips = match part.dtype {
        Type::C64 | Type::C128 => [negate, negate != conjugate],
        _ if !negate => [false; 2],
        Type::F16 | Type::BF16 | Type::F32 | Type::F64 => [true; 2],
        _ => return None,
    };
    let width = number_width(part.dtype);
    Some(match flips {
        [false, false] => part,
        _ => Part::computed(part.dtype, part.len, Flipped { part, width, flips }),
    })
}

struct Flipped {
    part: Part,
    width: usize,
    /// For the even numbers, and for the odd ones.
    flips: [bool; 2],
}

impl Fill for Flipped {
    fn inputs(&self, stretch: Stretch, inputs: Inputs) {
        self.part.inputs(stretch.start..stretch.end, inputs);
    }

    fn granule(&self) -> usize {
        2 * self.width
    }

    fn fill(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        self.part.read_at(offset, out)?;
        for (number, flip) in out.chunks_exact_mut(self.width).zip(self.flips.iter().cycle()) {
            number[self.width - 1] ^= u8::from(*flip) << 7;
        }
        Ok(())
    }
}
