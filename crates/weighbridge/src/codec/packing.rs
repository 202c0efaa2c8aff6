//! Codes to bytes and back.
//!
//! Nearly every field of ggml's is a *plane*: `BITS` bits of each code, in runs of `WIDTH` bytes.
//! The first `WIDTH` codes take the lowest bits of a run's bytes, the next `WIDTH` the bits above,
//! and so on until the bytes are full. Wider codes are split over two planes.

use half::f16;

use super::simd::{Floats, Ints, Mask, Simd};

/// The bytes of one block in each lane, as little-endian words.
pub(super) struct Packer<'a, S>(&'a mut [Ints<S>]);

impl<'a, S: Simd> Packer<'a, S> {
    /// `words` must reach past the block's last byte.
    #[inline(always)]
    pub(super) fn new(words: &'a mut [Ints<S>]) -> Self {
        for word in &mut *words {
            *word = Ints::zero();
        }
        Self(words)
    }

    /// Sets the bits of `value` in the four bytes from `at`.
    #[inline(always)]
    pub(super) fn put(&mut self, at: usize, value: Ints<S>) {
        let shift = at % 4 * 8;
        self.0[at / 4] |= value << shift;
        if shift != 0 && at / 4 + 1 < self.0.len() {
            self.0[at / 4 + 1] |= value >> (32 - shift);
        }
    }

    /// Stores `scale` as binary16, and gives the value that a decoder will read.
    #[inline(always)]
    pub(super) fn half(&mut self, at: usize, scale: Floats<S>) -> Floats<S> {
        let (bits, rounded) = scale.to_half();
        self.put(at, bits);
        rounded
    }

    /// Stores the bits of `codes` from bit `from` up, as a plane.
    #[inline(always)]
    pub(super) fn plane<const BITS: usize, const WIDTH: usize>(
        &mut self,
        at: usize,
        codes: &[Ints<S>],
        from: usize,
    ) {
        let per_byte = 8 / BITS;
        let len = codes.len() / per_byte;
        for start in 0..len.div_ceil(4) {
            let mut word = Ints::zero();
            for i in 0..len.min(4) {
                let byte = 4 * start + i;
                let first = byte / WIDTH * WIDTH * per_byte + byte % WIDTH;
                for k in 0..per_byte {
                    let bits = (codes[first + k * WIDTH] >> from) & ((1 << BITS) - 1);
                    word |= bits << (8 * i + k * BITS);
                }
            }
            self.put(at + 4 * start, word);
        }
    }

    /// Makes the blocks in these lanes all zeros.
    #[inline(always)]
    pub(super) fn clear(&mut self, lanes: Mask<S>) {
        for word in &mut *self.0 {
            *word = word.zero_where(lanes);
        }
    }

    /// Writes one block for each lane. Blocks have at least 16 bytes.
    #[inline(always)]
    pub(super) fn store<const BYTES: usize>(&self, out: &mut [u8]) {
        let out = &mut out[..S::LANES * BYTES];
        for (i, &words) in self.0[..BYTES / 16 * 4].as_chunks().0.iter().enumerate() {
            Ints::store_columns(words, &mut out[16 * i..], BYTES);
        }
        if !BYTES.is_multiple_of(16) {
            // The last 16 bytes overlap what is written already.
            let at = BYTES - 16;
            let words = [self.get(at), self.get(at + 4), self.get(at + 8), self.get(at + 12)];
            Ints::store_columns(words, &mut out[at..], BYTES);
        }
    }

    #[inline(always)]
    fn get(&self, at: usize) -> Ints<S> {
        match at % 4 * 8 {
            0 => self.0[at / 4],
            shift => self.0[at / 4] >> shift | self.0[at / 4 + 1] << (32 - shift),
        }
    }
}

/// Reads a plane of `N` codes from the start of `bytes`.
#[inline(always)]
pub(super) fn plane<const BITS: usize, const WIDTH: usize, const N: usize>(
    bytes: &[u8],
) -> [u8; N] {
    let mut codes = [0; N];
    let runs = bytes[..N * BITS / 8].as_chunks::<WIDTH>().0;
    for (run, codes) in runs.iter().zip(codes.chunks_exact_mut(WIDTH * 8 / BITS)) {
        for (k, codes) in codes.as_chunks_mut::<WIDTH>().0.iter_mut().enumerate() {
            for i in 0..WIDTH {
                codes[i] = run[i] >> (k * BITS) & ((1 << BITS) - 1);
            }
        }
    }
    codes
}

/// Joins two planes: `high` goes above the `bits` of `low`.
#[inline(always)]
pub(super) fn join<const N: usize>(mut low: [u8; N], high: [u8; N], bits: u32) -> [u8; N] {
    for i in 0..N {
        low[i] |= high[i] << bits;
    }
    low
}

/// Writes the value of each code.
#[inline(always)]
pub(super) fn expand<const N: usize>(
    codes: &[u8; N],
    out: &mut [f32; N],
    value: impl Fn(u8) -> f32,
) {
    for i in 0..N {
        out[i] = value(codes[i]);
    }
}

/// The `N` bytes from `at`.
#[inline(always)]
pub(super) fn field<const N: usize>(block: &[u8], at: usize) -> [u8; N] {
    let mut field = [0; N];
    field.copy_from_slice(&block[at..at + N]);
    field
}

#[inline(always)]
pub(super) fn half_at(block: &[u8], at: usize) -> f32 {
    f16::from_le_bytes(field(block, at)).to_f32_const()
}
