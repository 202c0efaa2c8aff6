//! Integer sums of rows of planes against 8-bit activations.
//!
//! [`sum_row`] is the definition. The vector kernel, written once over [`Vector`], never widens a
//! bit into a byte mask. It adds the two planes into 2-bit codes `weight + 1`, four to a byte, and
//! multiplies each field where it lies by activations that [`arrange`] has put in the same order.
//! Taking away the activations' total then undoes the `+ 1`. No activation is negated, so -128 is
//! like any other.

use crate::codec::SimdPath;
use crate::model::planes::{BEAT_BYTES, BEAT_COLUMNS, split_beat};

/// The widest vector of any path.
const WIDEST: usize = 64;

/// A group is two vectors of planes. It adds 8 products of at most 8 · 128 to a 16-bit lane, so
/// four groups reach -32768 at worst.
const GROUPS_PER_WIDENING: usize = 4;

/// How far ahead planes are fetched. The hardware's own prefetcher stops at each page.
const PREFETCH_DISTANCE: usize = 2048;

/// Aligned, so that no load of activations straddles two cache lines.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct Line([u8; WIDEST]);

// SAFETY: a line is plain bytes, as many as its alignment, so it has no padding.
unsafe impl bytemuck::Zeroable for Line {}
// SAFETY: as above.
unsafe impl bytemuck::Pod for Line {}

/// Activation codes in the order in which one path reads them.
#[derive(Clone)]
pub(super) struct Arranged {
    path: SimdPath,
    lines: Vec<Line>,
    total: i32,
}

impl Arranged {
    pub(super) fn new(path: SimdPath, codes: &[i8]) -> Self {
        assert!(path.is_available());
        let lines = match path {
            SimdPath::Scalar => padded(codes, BEAT_COLUMNS),
            SimdPath::Neon => arrange(codes, 16),
            SimdPath::Avx2 => arrange(codes, 32),
            SimdPath::Avx512 => arrange(codes, 64),
        };
        Self { path, lines, total: total(codes) }
    }

    /// Writes the sum of each row of `planes`, which holds `sums.len()` rows as long as the codes.
    pub(super) fn sum_rows(&self, planes: &[u8], sums: &mut [i32]) {
        let codes = bytemuck::cast_slice(&self.lines);
        match self.path {
            #[cfg(target_arch = "x86_64")]
            // SAFETY: `new` checked that the CPU has this path.
            SimdPath::Avx2 => unsafe { super::x86::sum_rows_avx2(planes, codes, self.total, sums) },
            #[cfg(target_arch = "x86_64")]
            // SAFETY: as above.
            SimdPath::Avx512 => unsafe {
                super::x86::sum_rows_avx512(planes, codes, self.total, sums);
            },
            #[cfg(target_arch = "aarch64")]
            // SAFETY: as above.
            SimdPath::Neon => unsafe { super::neon::sum_rows(planes, codes, self.total, sums) },
            _ => rows(planes, sums).for_each(|(row, sum)| *sum = sum_row(row, codes)),
        }
    }
}

fn total(codes: &[i8]) -> i32 {
    codes.iter().map(|&code| i32::from(code)).sum()
}

fn padded(codes: &[i8], multiple: usize) -> Vec<Line> {
    let mut lines = vec![Line([0; WIDEST]); codes.len().next_multiple_of(multiple) / WIDEST];
    bytemuck::cast_slice_mut(&mut lines)[..codes.len()].copy_from_slice(codes);
    lines
}

/// For each group, eight vectors of `width` codes. Byte `i` of vector `k` is the column of bit `k`
/// of byte `i` of the planes, as [`Vector::planes`] leaves them.
fn arrange(codes: &[i8], width: usize) -> Vec<Line> {
    let plain = padded(codes, 8 * width);
    let mut lines = plain.clone();
    let groups = bytemuck::cast_slice::<_, u8>(&plain).chunks(8 * width);
    for (group, out) in groups.zip(bytemuck::cast_slice_mut(&mut lines).chunks_mut(8 * width)) {
        let beats_per_vector = width / BEAT_BYTES;
        for (beat, columns) in group.as_chunks::<BEAT_COLUMNS>().0.iter().enumerate() {
            let at = beat % beats_per_vector * 16 + beat / beats_per_vector * 8;
            for bit in 0..8 {
                let bytes: [u8; 8] = std::array::from_fn(|byte| columns[8 * byte + bit]);
                out[bit * width + at..][..8].copy_from_slice(&bytes);
            }
        }
    }
    lines
}

fn rows<'a>(
    planes: &'a [u8],
    sums: &'a mut [i32],
) -> impl Iterator<Item = (&'a [u8], &'a mut i32)> {
    planes.chunks_exact((planes.len() / sums.len().max(1)).max(1)).zip(sums)
}

fn sum_row(row: &[u8], codes: &[u8]) -> i32 {
    let mut sum = 0;
    for (beat, codes) in row.as_chunks().0.iter().zip(codes.as_chunks::<BEAT_COLUMNS>().0) {
        let (positive, negative) = split_beat(beat);
        for (bit, &code) in codes.iter().enumerate() {
            let weight = (positive >> bit & 1) as i32 - (negative >> bit & 1) as i32;
            sum += weight * i32::from(code as i8);
        }
    }
    sum
}

/// One register. Only a function that has the register's CPU features may name an implementation,
/// which is what makes these methods safe.
pub(super) trait Vector: Copy {
    /// In bytes: a multiple of 16, and at most [`WIDEST`].
    const WIDTH: usize;

    fn splat(byte: u8) -> Self;
    /// The first [`WIDTH`](Self::WIDTH) bytes.
    fn load(bytes: &[u8]) -> Self;
    /// Within each 16 bytes: the first halves of `self` and `next`, and their second halves.
    fn planes(self, next: Self) -> (Self, Self);
    fn and(self, other: Self) -> Self;
    /// `self & !other`.
    fn and_not(self, other: Self) -> Self;
    fn add_bytes(self, other: Self) -> Self;
    /// Half the sum of unsigned bytes, rounded up, without overflow.
    fn average_bytes(self, other: Self) -> Self;
    /// Moves each byte's high nibble down. The high nibbles are then arbitrary.
    fn high_nibbles(self) -> Self;
    /// Adds the products of `small` bytes, 0 to 8, and `signed` ones: two to each 16-bit lane.
    fn add_products(self, small: Self, signed: Self) -> Self;
    /// Adds the 16-bit lanes of `ones + fours / 4` to the 32-bit lanes, two to each.
    fn add_widened(self, ones: Self, fours: Self) -> Self;
    /// The wrapping sum of the 32-bit lanes.
    fn sum(self) -> i32;
    /// Hints that `address`, which need not be valid, will be read.
    fn prefetch(_address: *const u8) {}
}

/// Sums in 16-bit lanes. Fields that are masked and not shifted count four times over, so they
/// have a sum of their own.
#[derive(Clone, Copy)]
struct Narrow<V> {
    ones: V,
    fours: V,
    odd_bits: V,
}

impl<V: Vector> Narrow<V> {
    /// Adds the first `count` groups of `planes`.
    #[inline(always)]
    fn add(mut self, count: usize, planes: &[u8], codes: &[u8]) -> Self {
        let (planes, codes) = (&planes[..count * 2 * V::WIDTH], &codes[..count * 8 * V::WIDTH]);
        for group in 0..count {
            self.add_group(&planes[group * 2 * V::WIDTH..], &codes[group * 8 * V::WIDTH..]);
        }
        self
    }

    #[inline(always)]
    fn add_group(&mut self, planes: &[u8], codes: &[u8]) {
        for line in 0..V::WIDTH.div_ceil(32) {
            V::prefetch(planes.as_ptr().wrapping_add(PREFETCH_DISTANCE + 64 * line));
        }
        let (positive, negative) = V::load(planes).planes(V::load(&planes[V::WIDTH..]));
        let (even_bits, odd_bits) = (V::splat(0x55), self.odd_bits);
        let even = positive.and(even_bits).add_bytes(even_bits.and_not(negative));
        let odd = positive.and(odd_bits).average_bytes(odd_bits.and_not(negative));
        self.add_fields(even, codes);
        self.add_fields(odd, &codes[V::WIDTH..]);
        self.add_fields(even.high_nibbles(), &codes[4 * V::WIDTH..]);
        self.add_fields(odd.high_nibbles(), &codes[5 * V::WIDTH..]);
    }

    /// Adds the two fields of each low nibble, whose columns are two apart.
    #[inline(always)]
    fn add_fields(&mut self, fields: V, codes: &[u8]) {
        let (low, high) = (fields.and(V::splat(0x03)), fields.and(V::splat(0x0c)));
        self.ones = self.ones.add_products(low, V::load(codes));
        self.fours = self.fours.add_products(high, V::load(&codes[2 * V::WIDTH..]));
    }
}

#[inline(always)]
pub(super) fn sum_rows<V: Vector>(planes: &[u8], codes: &[u8], total: i32, sums: &mut [i32]) {
    let (group_len, zero) = (2 * V::WIDTH, V::splat(0));
    let run_len = GROUPS_PER_WIDENING * group_len;
    // Where the compiler can see this mask, it turns the one average into five instructions.
    let empty = Narrow { ones: zero, fours: zero, odd_bits: std::hint::black_box(V::splat(0xaa)) };
    for (mut row, sum) in rows(planes, sums) {
        let (mut wide, mut codes) = (zero, codes);
        while row.len() >= run_len {
            let narrow = empty.add(GROUPS_PER_WIDENING, row, codes);
            wide = wide.add_widened(narrow.ones, narrow.fours);
            // A byte of planes is four columns.
            (row, codes) = (&row[run_len..], &codes[4 * run_len..]);
        }
        let mut narrow = empty;
        while row.len() >= group_len {
            narrow = narrow.add(1, row, codes);
            (row, codes) = (&row[group_len..], &codes[4 * group_len..]);
        }
        if !row.is_empty() {
            let mut padded = [0; 2 * WIDEST];
            padded[..row.len()].copy_from_slice(row);
            narrow = narrow.add(1, &padded, codes);
        }
        *sum = wide.add_widened(narrow.ones, narrow.fours).sum().wrapping_sub(total);
    }
}

#[cfg(test)]
mod tests;
