//! The schemes with a scale for each short run of a row.
//!
//! Each lane holds a run of 128 values, which is whole groups and a multiple of 16 bytes in all.

use super::rounding::{ALL_WHOLE, Divisor, E2M1, E4M3, EXPONENT, F16_LEAST_NORMAL, whole};
use super::{Precision, Quantized, Quantizer, Scheme};
use crate::codec::blocks::NonFinite;
use crate::codec::simd::{Floats, Ints, Kernel, Mask, Simd};

const RUN: usize = 128;
/// Twice the magnitude of each E2M1 code.
const DOUBLED_E2M1: [u8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, 1, 2, 3, 4, 6, 8, 12];

pub(super) struct Groups<'a, 'b> {
    pub(super) quantizer: Quantizer,
    pub(super) values: &'a [f32],
    pub(super) out: Quantized<'b>,
}

/// What a group's values are rounded to: a code's level times `step`, plus `bias`.
#[derive(Clone, Copy)]
struct Grid<S> {
    step: Floats<S>,
    bias: Floats<S>,
    /// As it is stored.
    scale: Floats<S>,
}

impl Kernel for Groups<'_, '_> {
    type Output = Result<(), NonFinite>;

    #[inline(always)]
    fn run<S: Simd>(self) -> Self::Output {
        let Self { quantizer, values, out: Quantized { codes: out, scales, mut restored } } = self;
        let (group, bits) = (quantizer.scheme.group().unwrap_or(RUN), quantizer.scheme.bits());
        let (scales, biases) = scales.split_at_mut(values.len() / group);
        let (mut x, mut codes) = ([Floats::<S>::zero(); RUN], [Ints::zero(); RUN]);
        let (batch_len, mut is_finite) = (S::LANES * RUN, Mask::splat(true));
        // A last, short batch goes through these.
        let (mut padded, mut spare) = (Vec::new(), Vec::new());

        let batches = values.chunks(batch_len).zip(out.chunks_mut(batch_len * bits / 8));
        for (start, (mut values, out)) in (0..).step_by(batch_len).zip(batches) {
            let len = values.len();
            if len < batch_len {
                padded.extend_from_slice(values);
                padded.resize(batch_len, 0.0);
                spare.resize(4 * batch_len, 0);
                values = &padded;
            }
            let values = &values[..batch_len];
            let groups = x.chunks_exact_mut(group).zip(codes.chunks_exact_mut(group));
            for (number, (x, codes)) in groups.enumerate() {
                let peak = load(&values[number * group..], x);
                let place = start / group + number;
                let grid = quantizer.grid(x, peak);
                is_finite &= peak.is_finite() & grid.step.is_finite();
                quantizer.round_to(grid, x, codes);
                let bias = quantizer.precision.round(grid.bias);
                scatter(grid.scale, scales, place, RUN / group);
                scatter(bias, biases, place, RUN / group);
                if restored.is_some() {
                    quantizer.restore(Grid { bias, ..grid }, codes, x);
                }
            }
            pack(&codes, bits, if len < batch_len { &mut spare } else { out });
            if len < batch_len {
                out.copy_from_slice(&spare[..out.len()]);
            }
            if let Some(restored) = &mut restored {
                let restored = bytemuck::cast_slice_mut(&mut restored[start..][..len]);
                let to: &mut [u8] = if len < batch_len { &mut spare } else { restored };
                for (i, &[a, b, c, d]) in x.as_chunks().0.iter().enumerate() {
                    let words = [a.bits(), b.bits(), c.bits(), d.bits()];
                    Ints::store_columns(words, &mut to[16 * i..], 4 * RUN);
                }
                if len < batch_len {
                    restored.copy_from_slice(&spare[..4 * len]);
                }
            }
        }
        if is_finite.all() { Ok(()) } else { Err(NonFinite) }
    }
}

/// Gives each lane a group of its run, and says how large its values are.
#[inline(always)]
fn load<S: Simd>(values: &[f32], x: &mut [Floats<S>]) -> Floats<S> {
    let mut peak = Ints::zero();
    for (i, x) in x.as_chunks_mut().0.iter_mut().enumerate() {
        *x = Floats::load_columns(&values[4 * i..], RUN);
        for x in x {
            peak = peak.max(x.abs().bits());
        }
    }
    peak.as_floats()
}

/// The least and the greatest value. Taking them in pairs keeps the chain of results short.
#[inline(always)]
fn range<S: Simd>(x: &[Floats<S>]) -> (Floats<S>, Floats<S>) {
    let (mut least, mut greatest) = (x[0], x[0]);
    for &[a, b, c, d] in x.as_chunks().0 {
        least = least.min(a.min(b).min(c.min(d)));
        greatest = greatest.max(a.max(b).max(c.max(d)));
    }
    (least, greatest)
}

impl Quantizer {
    #[inline(always)]
    fn grid<S: Simd>(self, x: &[Floats<S>], peak: Floats<S>) -> Grid<S> {
        let (precision, bias) = (self.precision, Floats::zero());
        let scale = match self.scheme {
            Scheme::MlxAffine { bits, .. } => return affine_grid(x, bits, precision),
            Scheme::Nvfp4 => {
                let scale = E4M3.nearest(precision.round(peak / E2M1.largest) * self.global_scale);
                let scale = scale.eq(0.0).select(Floats::splat(0.125), scale);
                return Grid { step: scale / self.global_scale, bias, scale };
            }
            Scheme::MlxMxfp4 => {
                let least = precision.round(peak / E2M1.largest);
                let scale = power_of_two((least.bits() + 0x7f_ffff) & EXPONENT);
                // Values that are too small for a scale keep only their signs.
                return Grid { step: least.eq(0.0).select(Floats::splat(1.0), scale), bias, scale };
            }
            Scheme::Mxfp4 => mx_scale(peak, precision),
            Scheme::Int4 { .. } => self.scale_for(peak, 7.5),
            Scheme::Fp8Rows | Scheme::Fp8Blocks => unreachable!("FP8 has a kernel of its own"),
        };
        Grid { step: scale, bias, scale }
    }

    /// compressed-tensors' float scale, which takes `peak` to the level `largest`.
    #[inline(always)]
    pub(super) fn scale_for<S: Simd>(self, peak: Floats<S>, largest: f32) -> Floats<S> {
        let scale = self.precision.round(peak / largest);
        scale.eq(0.0).select(Floats::splat(self.precision.epsilon()), scale)
    }

    #[inline(always)]
    fn round_to<S: Simd>(self, grid: Grid<S>, x: &[Floats<S>], codes: &mut [Ints<S>]) {
        let pairs = codes.iter_mut().zip(x);
        match self.scheme {
            Scheme::MlxAffine { bits, .. } => {
                let top = f32::from(u8::MAX >> (8 - bits));
                for (code, &x) in pairs {
                    let level = ((x - grid.bias) / grid.step).at_least_zero().at_most(top);
                    *code = (level + ALL_WHOLE).bits() & 0xff;
                }
            }
            Scheme::Int4 { .. } => {
                let divisor = Divisor::new(grid.step, self.precision);
                for (code, &x) in pairs {
                    let level = divisor.quotient(x).at_most(7.0).at_least(-8.0);
                    *code = (level + (ALL_WHOLE + 8.0)).bits() & 0xf;
                }
            }
            // The global scale is `f32`, and so is what follows from it.
            Scheme::Nvfp4 => {
                for (code, &x) in pairs {
                    *code = e2m1(x / grid.step);
                }
            }
            // Dividing by a power of two is exact, unless the result vanishes.
            _ if self.precision == Precision::F16 => {
                for (code, &x) in pairs {
                    *code = e2m1(Precision::F16.round(x / grid.step));
                }
            }
            _ => {
                let inverse = grid.step.divides(1.0);
                for (code, &x) in pairs {
                    *code = e2m1(x * inverse);
                }
            }
        }
    }

    #[inline(always)]
    fn restore<S: Simd>(self, grid: Grid<S>, codes: &[Ints<S>], out: &mut [Floats<S>]) {
        for (out, &code) in out.iter_mut().zip(codes) {
            *out = match self.scheme {
                Scheme::MlxAffine { .. } => code.to_floats() * grid.scale + grid.bias,
                Scheme::Int4 { .. } => (code - 8).to_floats() * grid.step,
                _ => {
                    let size = code.lookup(&DOUBLED_E2M1).to_floats() * 0.5;
                    (size.bits() | code >> 3 << 31).as_floats() * grid.step
                }
            };
        }
    }
}

/// Code 0 is the end of the range that is further from zero, and zero itself is a level.
#[inline(always)]
fn affine_grid<S: Simd>(x: &[Floats<S>], bits: u8, precision: Precision) -> Grid<S> {
    let (least, greatest) = range(x);
    let step = ((greatest - least) / f32::from(u8::MAX >> (8 - bits))).max(1e-7);
    let rises = least.abs().gt(greatest.abs());
    let (edge, step) = (rises.select(least, greatest), rises.select(step, -step));
    let steps_to_zero = whole(edge / step);
    let is_near_zero = steps_to_zero.eq(0.0);
    let step = is_near_zero.select(step, edge / steps_to_zero);
    Grid { step, bias: edge.zero_where(is_near_zero), scale: precision.round(step) }
}

/// A quarter of the power of two below `peak`, or of the next one if `peak` is 7/8 of that.
#[inline(always)]
fn mx_scale<S: Simd>(peak: Floats<S>, precision: Precision) -> Floats<S> {
    let power = (peak.bits() + (1 << 21)) & EXPONENT;
    if precision != Precision::F16 {
        return power_of_two(power - (2 << 23));
    }
    // The reference works on the bits of the `f16`, which has no lower exponent.
    let scale = power.as_floats().max(F16_LEAST_NORMAL) * 0.25;
    peak.lt(0.75 * F16_LEAST_NORMAL).select(Floats::splat(1.0), scale)
}

/// The float with these bits, or the least E8M0 value if they are below it.
#[inline(always)]
fn power_of_two<S: Simd>(bits: Ints<S>) -> Floats<S> {
    bits.max(1 << 22).as_floats()
}

/// In both libraries a negative value that rounds to zero keeps its sign, and -0 does not.
#[inline(always)]
fn e2m1<S: Simd>(x: Floats<S>) -> Ints<S> {
    E2M1.code(x) | x.lt(0.0).then(8)
}

/// Lane `i` goes to `out[start + i * stride]`, if there is such a place.
#[inline(always)]
fn scatter<S: Simd>(lanes: Floats<S>, out: &mut [f32], start: usize, stride: usize) {
    for (i, &bits) in lanes.bits().to_array()[..S::LANES].iter().enumerate() {
        let Some(out) = out.get_mut(start + i * stride) else { return };
        *out = f32::from_bits(bits);
    }
}

#[inline(always)]
fn pack<S: Simd>(codes: &[Ints<S>; RUN], bits: usize, out: &mut [u8]) {
    let mut words = [Ints::zero(); RUN / 4];
    for (codes, words) in codes.as_chunks().0.iter().zip(words.chunks_exact_mut(bits)) {
        match bits {
            2 => bit_stream::<S, 2>(codes, words),
            3 => bit_stream::<S, 3>(codes, words),
            4 => bit_stream::<S, 4>(codes, words),
            5 => bit_stream::<S, 5>(codes, words),
            6 => bit_stream::<S, 6>(codes, words),
            _ => bit_stream::<S, 8>(codes, words),
        }
    }
    for (i, &words) in words.as_chunks().0[..bits].iter().enumerate() {
        Ints::store_columns(words, &mut out[16 * i..], 16 * bits);
    }
}

/// 32 codes as `BITS` words. A code may straddle two of them.
#[inline(always)]
fn bit_stream<S: Simd, const BITS: usize>(codes: &[Ints<S>; 32], out: &mut [Ints<S>]) {
    let mut words = [Ints::zero(); BITS];
    for (i, &code) in codes.iter().enumerate() {
        let (word, shift) = (i * BITS / 32, i * BITS % 32);
        words[word] |= code << shift;
        if shift + BITS > 32 {
            words[word + 1] |= code >> (32 - shift);
        }
    }
    out.copy_from_slice(&words);
}
