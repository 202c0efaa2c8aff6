//! The numbers in cells.

use super::Elements;
use crate::codec;
use crate::decode::Values;
use crate::error::{Error, Result};
use crate::io::Scratch;
use crate::model::{Class, Type};

impl Elements {
    /// The value of an integer or a bool.
    pub(crate) fn integer(dtype: Type, cell: &[u8]) -> i128 {
        let code = cell.iter().rev().fold(0, |code, &byte| code << 8 | i128::from(byte));
        let spare = 128 - dtype.bits().unwrap_or(64);
        if dtype.class() == Class::Signed { code << spare >> spare } else { code }
    }

    /// The elements as `f32`, without any scale.
    pub(crate) fn into_values(self) -> Result<Values> {
        let decoder = Decoder::of(self.dtype)?;
        Ok(Values::from_fn(self.len, move |start, out| {
            let mut cells = Scratch::new(out.len() * self.width());
            self.read(start, cells.bytes())?;
            decoder.decode(cells.bytes(), out)
        }))
    }

    /// The numbers in `cells`, which were read from here. Integers of up to 53 bits stay exact.
    pub(crate) fn numbers(&self, cells: &[u8]) -> Result<Vec<f64>> {
        if self.dtype.is_integer() && self.width() > 2 {
            let cells = cells.chunks_exact(self.width());
            return Ok(cells.map(|cell| Self::integer(self.dtype, cell) as f64).collect());
        }
        let mut floats = Scratch::for_floats(cells.len() / self.width());
        Decoder::of(self.dtype)?.decode(cells, floats.floats())?;
        Ok(floats.floats().iter().map(|&value| value.into()).collect())
    }
}

enum Decoder {
    Codec(Type),
    /// The value of each code of a type narrower than a byte.
    Table(Vec<f32>),
    Quadruple,
}

impl Decoder {
    fn of(dtype: Type) -> Result<Self> {
        let narrow = dtype.bits().filter(|&bits| bits < 8 && !dtype.is_opaque());
        match (narrow, dtype.block()) {
            (Some(bits), Some(block)) => {
                let value = |code: u8| {
                    let mut values = [Elements::integer(dtype, &[code]) as f32; 8];
                    if dtype.is_float() {
                        let packed = &[code, 0, 0][..block.bytes];
                        codec::decode(dtype, packed, &mut values[..block.elements])?;
                    }
                    Ok(values[0])
                };
                (0..1 << bits).map(value).collect::<Result<_>>().map(Self::Table)
            }
            _ if dtype == Type::F128 => Ok(Self::Quadruple),
            _ if codec::can_decode(dtype) => Ok(Self::Codec(dtype)),
            _ => Err(Error::unsupported("codec.no_decoder", format!("cannot decode type {dtype}"))),
        }
    }

    fn decode(&self, cells: &[u8], out: &mut [f32]) -> Result<()> {
        match self {
            Self::Codec(dtype) => return codec::decode(*dtype, cells, out),
            Self::Table(values) => {
                out.iter_mut().zip(cells).for_each(|(out, &code)| *out = values[usize::from(code)]);
            }
            Self::Quadruple => {
                for (out, &cell) in out.iter_mut().zip(cells.as_chunks().0) {
                    *out = narrow_quadruple(u128::from_le_bytes(cell));
                }
            }
        }
        Ok(())
    }
}

/// Goes through `f64`, keeping any dropped bit in the last place so that only one rounding counts.
fn narrow_quadruple(bits: u128) -> f32 {
    let (exponent, fraction) = ((bits >> 112 & 0x7fff) as i64 - 16383, bits & ((1 << 112) - 1));
    let magnitude = match exponent {
        16384 if fraction != 0 => f32::NAN,
        200.. => f32::INFINITY,
        ..-200 => 0.0,
        _ => {
            let kept = (fraction >> 60) as u64 | u64::from(fraction & ((1 << 60) - 1) != 0);
            f64::from_bits(((exponent + 1023) as u64) << 52 | kept) as f32
        }
    };
    if bits >> 127 == 1 { -magnitude } else { magnitude }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quadruple_is_rounded_once() {
        let (one, half_step) = (16383 << 112, 1 << (112 - 24));
        assert_eq!(narrow_quadruple(one | half_step), 1.0);
        assert_eq!(narrow_quadruple(one | half_step | 1), 1_f32.next_up());
        assert_eq!(narrow_quadruple(0xffff << 112), f32::NEG_INFINITY);
        assert!(narrow_quadruple(0x7fff << 112 | 1).is_nan());
    }
}
