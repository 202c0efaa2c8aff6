//! Types without scales: integers and floats. Casts round to nearest, and refuse nothing.

use super::minifloat;
use super::simd::{self, Floats, Kernel, MAX_LANES, Simd, SimdPath};

/// Defines decoders from the value of one element's bytes.
macro_rules! decoders {
    ($($name:ident = |$element:pat_param| $value:expr;)*) => {$(
        pub(super) fn $name(path: SimdPath, bytes: &[u8], out: &mut [f32]) {
            simd::vectorized(path, #[inline(always)] || {
                for (out, &$element) in out.iter_mut().zip(bytes.as_chunks().0) {
                    *out = $value;
                }
            });
        }
    )*};
}

/// Defines encoders from the bytes of one value.
macro_rules! encoders {
    ($($name:ident = |$value:ident| $element:expr;)*) => {$(
        pub(super) fn $name(path: SimdPath, values: &[f32], out: &mut [u8]) {
            simd::vectorized(path, #[inline(always)] || {
                for (out, &$value) in out.as_chunks_mut().0.iter_mut().zip(values) {
                    *out = $element;
                }
            });
        }
    )*};
}

static E4M3: [f32; 256] = minifloat::E4M3.values();
static E5M2: [f32; 256] = minifloat::E5M2.values();
static E4M3_FNUZ: [f32; 256] = minifloat::E4M3_FNUZ.values();
static E5M2_FNUZ: [f32; 256] = minifloat::E5M2_FNUZ.values();
static E2M3: [f32; 64] = minifloat::E2M3.values();
static E3M2: [f32; 64] = minifloat::E3M2.values();
static E2M1: [f32; 16] = minifloat::E2M1.values();

decoders! {
    from_bool = |[byte]| f32::from(byte != 0);
    from_u8 = |[byte]| f32::from(byte);
    from_i8 = |[byte]| f32::from(byte as i8);
    from_u16 = |bytes| f32::from(u16::from_le_bytes(bytes));
    from_i16 = |bytes| f32::from(i16::from_le_bytes(bytes));
    from_u32 = |bytes| u32::from_le_bytes(bytes) as f32;
    from_i32 = |bytes| i32::from_le_bytes(bytes) as f32;
    from_u64 = |bytes| u64::from_le_bytes(bytes) as f32;
    from_i64 = |bytes| i64::from_le_bytes(bytes) as f32;
    from_bf16 = |bytes| f32::from_bits(u32::from(u16::from_le_bytes(bytes)) << 16);
    from_f32 = |bytes| f32::from_le_bytes(bytes);
    from_f64 = |bytes| f64::from_le_bytes(bytes) as f32;
    from_e4m3 = |[byte]| E4M3[usize::from(byte)];
    from_e5m2 = |[byte]| E5M2[usize::from(byte)];
    from_e4m3_fnuz = |[byte]| E4M3_FNUZ[usize::from(byte)];
    from_e5m2_fnuz = |[byte]| E5M2_FNUZ[usize::from(byte)];
    from_e8m0 = |[byte]| minifloat::e8m0_value(byte);
}

encoders! {
    to_bf16 = |value| bf16_bits(value).to_le_bytes();
    to_f32 = |value| value.to_le_bytes();
    to_f64 = |value| f64::from(value).to_le_bytes();
    to_e4m3 = |value| [minifloat::E4M3.cast(value)];
    to_e5m2 = |value| [minifloat::E5M2.cast(value)];
    to_e4m3_fnuz = |value| [minifloat::E4M3_FNUZ.cast(value)];
    to_e5m2_fnuz = |value| [minifloat::E5M2_FNUZ.cast(value)];
    to_e8m0 = |value| [minifloat::e8m0_cast(value)];
}

/// As in ggml, a NaN keeps what fits of its payload and becomes quiet.
#[inline(always)]
fn bf16_bits(value: f32) -> u16 {
    let bits = value.to_bits();
    let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
    (if value.is_nan() { bits | 0x40_0000 } else { rounded } >> 16) as u16
}

pub(super) fn from_e2m3(_: SimdPath, bytes: &[u8], out: &mut [f32]) {
    from_six_bits(&E2M3, bytes, out);
}

pub(super) fn from_e3m2(_: SimdPath, bytes: &[u8], out: &mut [f32]) {
    from_six_bits(&E3M2, bytes, out);
}

fn from_six_bits(values: &[f32; 64], bytes: &[u8], out: &mut [f32]) {
    for (out, &[a, b, c]) in out.as_chunks_mut().0.iter_mut().zip(bytes.as_chunks().0) {
        let codes = u32::from_le_bytes([a, b, c, 0]) as usize;
        *out = [0, 6, 12, 18].map(|shift| values[codes >> shift & 63]);
    }
}

pub(super) fn from_e2m1(_: SimdPath, bytes: &[u8], out: &mut [f32]) {
    for (out, &byte) in out.as_chunks_mut().0.iter_mut().zip(bytes) {
        *out = [E2M1[usize::from(byte & 15)], E2M1[usize::from(byte >> 4)]];
    }
}

/// Integers of `BITS` bits, packed from the lowest bit up.
pub(super) fn from_packed<const BITS: usize, const SIGNED: bool>(
    _: SimdPath,
    bytes: &[u8],
    out: &mut [f32],
) {
    for (out, &byte) in out.chunks_exact_mut(8 / BITS).zip(bytes) {
        for (i, out) in out.iter_mut().enumerate() {
            let on_top = byte << (8 - BITS * (i + 1));
            *out = if SIGNED {
                f32::from(on_top as i8 >> (8 - BITS))
            } else {
                f32::from(on_top >> (8 - BITS))
            };
        }
    }
}

pub(super) fn from_f16(path: SimdPath, bytes: &[u8], out: &mut [f32]) {
    simd::dispatch(path, Widen(bytes, out));
}

pub(super) fn to_f16(path: SimdPath, values: &[f32], out: &mut [u8]) {
    simd::dispatch(path, Narrow(values, out));
}

struct Widen<'a>(&'a [u8], &'a mut [f32]);

impl Kernel for Widen<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self) {
        let mut halves = self.0.chunks_exact(2 * S::LANES);
        let mut values = self.1.chunks_exact_mut(S::LANES);
        for (halves, values) in (&mut halves).zip(&mut values) {
            Floats::<S>::load_halves(halves).store(values);
        }
        let (halves, values) = (halves.remainder(), values.into_remainder());
        let (mut padded, mut spare) = ([0; 2 * MAX_LANES], [0.0; MAX_LANES]);
        padded[..halves.len()].copy_from_slice(halves);
        Floats::<S>::load_halves(&padded).store(&mut spare);
        values.copy_from_slice(&spare[..values.len()]);
    }
}

struct Narrow<'a>(&'a [f32], &'a mut [u8]);

impl Kernel for Narrow<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self) {
        let mut values = self.0.chunks_exact(S::LANES);
        let mut halves = self.1.chunks_exact_mut(2 * S::LANES);
        for (values, halves) in (&mut values).zip(&mut halves) {
            Floats::<S>::load(values).store_halves(halves);
        }
        let (values, halves) = (values.remainder(), halves.into_remainder());
        let (mut padded, mut spare) = ([0.0; MAX_LANES], [0; 2 * MAX_LANES]);
        padded[..values.len()].copy_from_slice(values);
        Floats::<S>::load(&padded).store_halves(&mut spare);
        halves.copy_from_slice(&spare[..halves.len()]);
    }
}
