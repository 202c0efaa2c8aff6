//! Casting and quantizing: decode to `f32`, then round once to the new type.

use crate::codec;
use crate::decode::{Encoder, NonFinite, PIECE, Values, check_finite};
use crate::error::Result;
use crate::io::Scratch;
use crate::model::{Block, Fill, Inputs, Name, Part, Stretch, Tensor, Type};

/// The values of `tensor` as a dense tensor of `dtype`. Reading one that overflows is an error.
pub(crate) fn cast(tensor: &Tensor, dtype: Type) -> Result<Tensor> {
    if tensor.is_plain() && tensor.dtype == dtype {
        return Ok(tensor.clone());
    }
    encoded(tensor, &Encoder::new(tensor, dtype, NonFinite::Carry)?)
}

/// The values of `tensor` as `dtype`, with precision spent by `importances`: one number for each
/// column of each matrix in the stack.
pub(crate) fn quantize(tensor: &Tensor, dtype: Type, importances: Values) -> Result<Tensor> {
    encoded(tensor, &Encoder::new(tensor, dtype, NonFinite::Carry)?.weighted(importances)?)
}

fn encoded(tensor: &Tensor, encoder: &Encoder) -> Result<Tensor> {
    Ok(tensor.with_data(encoder.part(Values::to_encode(tensor, NonFinite::Carry)?)?))
}

/// `tensor` with the bytes that it has. Reading NaN or infinity is an error, if its type can be
/// decoded.
pub(crate) fn finite(tensor: &Tensor) -> Tensor {
    let has_floats = tensor.holds_floats() && codec::can_decode(tensor.dtype);
    match (tensor.data(), tensor.dtype.block()) {
        (Ok(part), Some(block))
            if has_floats && tensor.dtype.bits().is_none_or(|bits| bits >= 8) =>
        {
            let finite = Finite { name: tensor.name.clone(), part: part.clone(), block };
            let data = Part::computed(part.dtype, part.len, finite);
            Tensor { parts: vec![data], ..tensor.clone() }
        }
        _ => tensor.clone(),
    }
}

struct Finite {
    name: Name,
    part: Part,
    block: Block,
}

impl Fill for Finite {
    fn inputs(&self, stretch: Stretch, inputs: Inputs) {
        self.part.inputs(stretch.of(&self.part), inputs);
    }

    fn granule(&self) -> usize {
        self.block.bytes
    }

    fn fill(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        self.part.read_checked(offset, out)?;
        let Block { elements, bytes } = self.block;
        out.chunks(PIECE / elements * bytes).try_for_each(|piece| {
            let mut values = Scratch::for_floats(piece.len() / bytes * elements);
            codec::decode(self.part.dtype, piece, values.floats())?;
            check_finite(values.floats()).map_err(|error| error.in_tensor(&self.name))
        })
    }
}
