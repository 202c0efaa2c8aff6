//! Values as a part of another type, rounded once.

use super::{PIECE, Values};
use crate::codec;
use crate::error::{Error, Result};
use crate::io::Scratch;
use crate::model::{Block, Fill, Inputs, Name, Part, Stretch, Type};

/// What becomes of a value that is too large for the float type that it is cast to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize)]
pub(crate) enum Overflow {
    #[default]
    Refuse,
    /// It becomes what the type makes of it: infinity, NaN or the largest value.
    Allow,
}

impl Values {
    /// The values of an `f64` part as `f32`.
    pub(crate) fn narrowed(part: &Part, name: &Name, overflow: Overflow) -> Self {
        let (stored, name) = (part.clone(), name.clone());
        let values = Self::from_fn(part.len / 8, move |start, out| {
            let mut bytes = Scratch::new(8 * out.len());
            stored.read_at(8 * start, bytes.bytes())?;
            codec::decode(Type::F64, bytes.bytes(), out)?;
            let wide = bytes.bytes().as_chunks().0.iter().map(|&bytes| f64::from_le_bytes(bytes));
            match wide.zip(&*out).find(|(wide, narrow)| wide.is_finite() && narrow.is_infinite()) {
                Some((wide, _)) if overflow == Overflow::Refuse => {
                    Err(too_large(wide, Type::F32).in_tensor(&name))
                }
                _ => Ok(()),
            }
        });
        values.reading(std::slice::from_ref(part))
    }

    /// The values as whole blocks of `dtype`. `name` is the tensor to blame.
    pub(crate) fn encoded(self, name: &Name, dtype: Type, overflow: Overflow) -> Result<Part> {
        if dtype == Type::F32 {
            return self.into_part();
        }
        let (block, name) = (encodable_block(dtype)?, name.clone());
        let len = crate::model::Tensor::dense_byte_len(dtype, &[self.len()])?;
        let refused = overflowing(dtype).filter(|_| overflow == Overflow::Refuse);
        Ok(Part::computed(dtype, len, Encoder { name, values: self, dtype, block, refused }))
    }
}

/// The block of `dtype`, if values can be encoded so.
pub(crate) fn encodable_block(dtype: Type) -> Result<Block> {
    let block = dtype.block().filter(|_| codec::can_encode(dtype));
    block.ok_or_else(|| {
        Error::unsupported("codec.no_encoder", format!("cannot encode type {dtype}"))
    })
}

fn too_large(value: f64, dtype: Type) -> Error {
    let wider = match dtype {
        Type::F32 => "f64",
        Type::BF16 => "f32",
        _ => "bf16",
    };
    Error::refused("cast.overflow", format!("the value {value:e} is too large for {dtype}"))
        .with_hint(format!("choose a type with a wider range, such as {wider}"))
}

/// The magnitudes that round past the type's largest finite value. Infinity is one of them for a
/// type that lacks it.
fn overflowing(dtype: Type) -> Option<(f32, f32)> {
    match dtype {
        Type::BF16 => Some((f32::from_bits(0x7f7f_8000), f32::MAX)),
        Type::F16 => Some((65520.0, f32::MAX)),
        Type::F8_E4M3 => Some((464_f32.next_up(), f32::INFINITY)),
        Type::F8_E4M3FNUZ => Some((248.0, f32::INFINITY)),
        Type::F8_E5M2 => Some((61440.0, f32::MAX)),
        Type::F8_E5M2FNUZ => Some((61440.0, f32::INFINITY)),
        _ => None,
    }
}

struct Encoder {
    name: Name,
    values: Values,
    dtype: Type,
    block: Block,
    /// The least and the greatest magnitude that is an error.
    refused: Option<(f32, f32)>,
}

impl Encoder {
    fn encode_piece(&self, start: u64, out: &mut [u8]) -> Result<()> {
        let mut scratch = Scratch::for_floats(out.len() / self.block.bytes * self.block.elements);
        let values = scratch.floats();
        self.values.read(start, values)?;
        if let Some((least, greatest)) = self.refused {
            let overflows = |value: &f32| (value.abs() >= least) & (value.abs() <= greatest);
            // The fold vectorises, and the search does not.
            if values.iter().fold(false, |any, value| any | overflows(value))
                && let Some(value) = values.iter().copied().find(overflows)
            {
                return Err(too_large(value.into(), self.dtype));
            }
        }
        codec::encode(self.dtype, values, out)?;
        codec::check_range(self.dtype, values, out)
    }
}

impl Fill for Encoder {
    fn inputs(&self, stretch: Stretch, inputs: Inputs) {
        self.values.inputs(stretch, inputs);
    }

    fn granule(&self) -> usize {
        self.block.bytes
    }

    fn fill(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        let Block { elements, bytes } = self.block;
        let starts = (offset / bytes as u64 * elements as u64..).step_by(PIECE);
        starts
            .zip(out.chunks_mut(PIECE / elements * bytes))
            .try_for_each(|(start, piece)| self.encode_piece(start, piece))
            .map_err(|error| error.in_tensor(&self.name))
    }
}
