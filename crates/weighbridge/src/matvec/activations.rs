//! A vector quantized to 8 bits, as the ternary kernel takes it.

use std::fmt;

use super::kernel::Arranged;
use super::{MOST_COLUMNS, too_many_columns};
use crate::codec::SimdPath;
use crate::error::{Error, Result};

/// The input of a [`TernaryMatrix`](super::TernaryMatrix): 8-bit codes and one scale.
///
/// Making one also lays the codes out for the kernel, so share it between the matrices that take
/// the same input.
#[derive(Clone)]
pub struct Activations {
    codes: Vec<i8>,
    scale: f32,
    pub(super) arranged: Arranged,
}

impl Activations {
    /// Quantizes `values`. The scale is their greatest magnitude over 127, or 1 if all are zero.
    /// Codes round half away from zero. NaN and infinity are errors.
    pub fn quantize(values: &[f32]) -> Result<Self> {
        // Magnitudes order as their bits do, and NaN comes above them all.
        let greatest = values.iter().map(|value| value.abs().to_bits()).max().unwrap_or(0);
        let scale = if greatest == 0 { 1.0 } else { f32::from_bits(greatest) / 127.0 };
        let code = |value: &f32| {
            let ratio = (value / scale).clamp(-127.0, 127.0);
            // Equals `round`, which is a library call on many targets.
            (ratio + 0.5_f32.next_down().copysign(ratio)) as i8
        };
        Self::new(values.iter().map(code).collect(), scale)
    }

    /// Takes values that are quantized already: value `i` is `codes[i] * scale`. Any code is
    /// allowed, -128 too.
    pub fn from_codes(codes: &[i8], scale: f32) -> Result<Self> {
        Self::new(codes.to_vec(), scale)
    }

    /// A code for each value.
    pub fn codes(&self) -> &[i8] {
        &self.codes
    }

    /// What a code of 1 stands for.
    pub fn scale(&self) -> f32 {
        self.scale
    }

    fn new(codes: Vec<i8>, scale: f32) -> Result<Self> {
        if !scale.is_finite() {
            let error = Error::invalid("an activation is NaN or infinite");
            return Err(error.with_rule("matvec.non_finite"));
        }
        if codes.len() > MOST_COLUMNS {
            return Err(too_many_columns());
        }
        Ok(Self { arranged: Arranged::new(SimdPath::current()?, &codes), codes, scale })
    }
}

impl fmt::Debug for Activations {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Activations({} codes, scale {})", self.codes.len(), self.scale)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn codes_round_half_away_from_zero() {
        let halves = (-127..127).map(|whole| whole as f32 + 0.5);
        let near = halves.flat_map(|half| [half.next_down(), half, half.next_up()]);
        let values: Vec<f32> = near.chain([127.0]).collect();
        let activations = Activations::quantize(&values).unwrap();
        assert_eq!(activations.scale(), 1.0);
        assert_eq!(activations.codes(), Vec::from_iter(values.iter().map(|v| v.round() as i8)));
    }

    #[test]
    fn zeros_have_scale_one_and_non_finite_values_have_none() {
        let zeros = Activations::quantize(&[0.0, -0.0]).unwrap();
        assert_eq!((zeros.codes(), zeros.scale()), (&[0, 0][..], 1.0));
        for bad in [f32::NAN, f32::NEG_INFINITY] {
            let error = Activations::quantize(&[1.0, bad, 2.0]).unwrap_err();
            assert_eq!(error.rule(), Some("matvec.non_finite"));
        }
    }
}
