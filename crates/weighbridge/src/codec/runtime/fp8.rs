//! E4M3 codes with a scale for each row, or for each block of rows and columns.

use super::rounding::{Divisor, E4M3};
use super::{Quantized, Quantizer};
use crate::codec::blocks::NonFinite;
use crate::codec::simd::{Floats, Ints, Kernel, MAX_LANES, Simd};

/// The side of a block.
pub(crate) const BLOCK: usize = 128;

pub(super) struct Bands<'a, 'b> {
    pub(super) quantizer: Quantizer,
    pub(super) values: &'a [f32],
    pub(super) row_len: usize,
    pub(super) out: Quantized<'b>,
}

impl Kernel for Bands<'_, '_> {
    type Output = Result<(), NonFinite>;

    #[inline(always)]
    fn run<S: Simd>(self) -> Self::Output {
        let Self { quantizer, values, row_len, out: Quantized { codes, scales, mut restored } } =
            self;
        let width = quantizer.scheme.group().unwrap_or(row_len);
        let band_len = quantizer.scheme.band() * row_len;
        let bands = values.chunks(band_len).zip(scales.chunks_exact_mut(row_len / width));
        let mut peaks = vec![Ints::<S>::zero(); row_len / width];
        let mut start = 0;
        for (band, scales) in bands {
            for row in band.chunks_exact(row_len) {
                for (peaks, run) in peaks.iter_mut().zip(row.chunks_exact(width)) {
                    *peaks = raised(*peaks, run);
                }
            }
            for (scale, peaks) in scales.iter_mut().zip(&mut peaks) {
                let peak = Ints::<S>::splat(-(Ints::zero() - *peaks).least()).as_floats();
                if !peak.is_finite().all() {
                    return Err(NonFinite);
                }
                let lanes = quantizer.scale_for(peak, E4M3.largest).bits().to_array();
                (*scale, *peaks) = (f32::from_bits(lanes[0]), Ints::zero());
            }
            for (run, &scale) in band.chunks_exact(width).zip(scales.iter().cycle()) {
                let codes = &mut codes[start..][..width];
                encode::<S>(run, Divisor::new(Floats::splat(scale), quantizer.precision), codes);
                if let Some(restored) = &mut restored {
                    restore(codes, scale, &mut restored[start..][..width]);
                }
                start += width;
            }
        }
        Ok(())
    }
}

/// `peaks`, which are the bits of magnitudes, after they have seen `run`.
#[inline(always)]
fn raised<S: Simd>(mut peaks: Ints<S>, run: &[f32]) -> Ints<S> {
    let whole = run.chunks_exact(S::LANES);
    for value in whole.remainder() {
        peaks = peaks.max(value.abs().to_bits() as i32);
    }
    for values in whole {
        peaks = peaks.max(Floats::load(values).abs().bits());
    }
    peaks
}

#[inline(always)]
fn encode<S: Simd>(run: &[f32], scale: Divisor<S>, out: &mut [u8]) {
    let (mut values, mut codes) =
        (run.chunks_exact(4 * S::LANES), out.chunks_exact_mut(4 * S::LANES));
    for (values, codes) in (&mut values).zip(&mut codes) {
        let words = words(values, scale);
        codes.copy_from_slice(bytemuck::cast_slice(&words[..S::LANES]));
    }
    let (values, codes) = (values.remainder(), codes.into_remainder());
    if !values.is_empty() {
        let mut padded = [0.0; 4 * MAX_LANES];
        padded[..values.len()].copy_from_slice(values);
        let words = words(&padded, scale);
        codes.copy_from_slice(&bytemuck::cast_slice(&words)[..codes.len()]);
    }
}

/// The codes of four values for each lane.
#[inline(always)]
fn words<S: Simd>(values: &[f32], scale: Divisor<S>) -> [u32; MAX_LANES] {
    let mut word = Ints::<S>::zero();
    for (i, &x) in Floats::load_columns(values, 4).iter().enumerate() {
        let code = E4M3.code(scale.quotient(x)) | x.sign_bit() >> 24;
        word |= code << (8 * i);
    }
    word.to_array()
}

#[inline(always)]
fn restore(codes: &[u8], scale: f32, out: &mut [f32]) {
    static VALUES: [f32; 256] = crate::codec::minifloat::E4M3.values();
    for (out, &code) in out.iter_mut().zip(codes) {
        *out = VALUES[usize::from(code)] * scale;
    }
}
