//! Packed codes as numbers, before any scale.

use crate::codec;
use crate::decode::Values;
use crate::error::Result;
use crate::io::Scratch;
use crate::model::{Part, Tensor, Type};

/// The two numbers that each byte stands for.
pub(super) type Pairs = [[f32; 2]; 256];

pub(super) const E2M1_LEVELS: [f32; 16] =
    [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0];
pub(super) static E2M1: Pairs = pairs(E2M1_LEVELS, First::Low);
static UNSIGNED: Pairs = pairs(integers_from(0.0), First::Low);
static CENTERED: Pairs = pairs(integers_from(-8.0), First::Low);

/// Which half of a byte holds the first of its two codes.
#[derive(Clone, Copy)]
pub(super) enum First {
    Low,
    High,
}

pub(super) const fn pairs(levels: [f32; 16], first: First) -> Pairs {
    let (mut pairs, mut byte) = ([[0.0; 2]; 256], 0);
    while byte < 256 {
        let (low, high) = (levels[byte & 15], levels[byte >> 4]);
        pairs[byte] = if matches!(first, First::Low) { [low, high] } else { [high, low] };
        byte += 1;
    }
    pairs
}

const fn integers_from(least: f32) -> [f32; 16] {
    let (mut levels, mut code) = ([0.0; 16], 0);
    while code < 16 {
        levels[code] = least + code as f32;
        code += 1;
    }
    levels
}

/// The first `len` 4-bit codes of `part`.
pub(super) fn nibbles(part: &Part, len: u64, pairs: &'static Pairs) -> Values {
    unpacked(part, len, 4, move |bytes, out| {
        let outputs = out.as_chunks_mut().0.iter_mut();
        outputs.zip(bytes).for_each(|(out, &byte)| *out = pairs[usize::from(byte)]);
    })
}

/// The first `len` integers of 1 to 8 bits in `part`, which follow one another from the lowest bit
/// up. If they are `centered`, the middle code stands for zero.
pub(super) fn bit_stream(part: &Part, len: u64, bits: u64, is_centered: bool) -> Values {
    let zero = if is_centered { 1 << (bits - 1) } else { 0 };
    let unpack = match bits {
        4 => return nibbles(part, len, if is_centered { &CENTERED } else { &UNSIGNED }),
        1 => integers::<1>,
        2 => integers::<2>,
        3 => integers::<3>,
        5 => integers::<5>,
        6 => integers::<6>,
        7 => integers::<7>,
        _ => whole_bytes,
    };
    unpacked(part, len, bits, move |bytes, out| unpack(bytes, zero, out))
}

fn integers<const BITS: usize>(bytes: &[u8], zero: i32, out: &mut [f32]) {
    for (out, bytes) in out.as_chunks_mut::<8>().0.iter_mut().zip(bytes.as_chunks::<BITS>().0) {
        let mut word = [0; 8];
        word[..BITS].copy_from_slice(bytes);
        let word = u64::from_le_bytes(word);
        // Masking in place and scaling down needs no shift by lane, which SSE2 lacks.
        for (out, half) in out.as_chunks_mut::<4>().0.iter_mut().zip([word, word >> (4 * BITS)]) {
            *out = std::array::from_fn(|lane| {
                let field = half as i32 & (((1 << BITS) - 1) << (lane * BITS));
                field as f32 * (1.0 / (1 << (lane * BITS)) as f32) - zero as f32
            });
        }
    }
}

fn whole_bytes(bytes: &[u8], zero: i32, out: &mut [f32]) {
    out.iter_mut().zip(bytes).for_each(|(out, &byte)| *out = (i32::from(byte) - zero) as f32);
}

/// `unpack` is given whole runs of eight codes, which fill whole bytes.
fn unpacked(
    part: &Part,
    len: u64,
    bits: u64,
    unpack: impl Fn(&[u8], &mut [f32]) + Send + Sync + 'static,
) -> Values {
    let part = part.clone();
    Values::from_fn(len, move |start, out| {
        let (skip, offset) = ((start % 8) as usize, start / 8 * bits);
        let runs = (skip + out.len()).div_ceil(8);
        let mut bytes = Scratch::new(runs * bits as usize);
        let bytes = bytes.bytes();
        // The part may end inside the last run, whose other codes nobody asked for.
        let present = part.len.saturating_sub(offset).min(bytes.len() as u64) as usize;
        part.read_at(offset, &mut bytes[..present])?;
        if runs * 8 == out.len() {
            unpack(bytes, out);
        } else {
            let mut whole = Scratch::for_floats(runs * 8);
            unpack(bytes, whole.floats());
            out.copy_from_slice(&whole.floats()[skip..][..out.len()]);
        }
        Ok(())
    })
}

/// The bytes of `tensor` as numbers of the 8-bit type `dtype`. Files call most of these `u8`.
pub(super) fn bytes_as(tensor: &Tensor, dtype: Type) -> Result<Values> {
    let part = tensor.data()?;
    Values::of_part(&part.clone().with_dtype(dtype), part.len)
}

/// The values of a scale or the like. The joined weight lists what it reads, so they need not.
pub(super) fn numbers(tensor: &Tensor) -> Result<Values> {
    Ok(Values::of(tensor)?.reading(&[]))
}

/// `values` as a library has them that computes in `dtype`.
pub(super) fn rounded(values: Values, dtype: Type) -> Values {
    const AT_ONCE: usize = 2 << 10;
    if ![Type::F16, Type::BF16].contains(&dtype) {
        return values;
    }
    Values::from_fn(values.len(), move |start, out| {
        values.read(start, out)?;
        let mut halves = [0; 2 * AT_ONCE];
        out.chunks_mut(AT_ONCE).try_for_each(|run| {
            let halves = &mut halves[..2 * run.len()];
            codec::encode(dtype, run, halves).and_then(|()| codec::decode(dtype, halves, run))
        })
    })
}
