//! Adding a scaled product of two thin matrices to rows of values.
//!
//! Each value becomes `value + scale * (l₀r₀ + l₁r₁ + …)`, summed in that order whether it falls
//! in a tile or at an edge. Lanes run along a row, so the result is the same on every CPU.

use super::simd::{self, Floats, Kernel, Simd, SimdPath};

/// Rows that share each load of the right factor. Their sums fill half of AVX2's registers.
const TILE_ROWS: usize = 4;
/// Columns of the right factor that lie together, term after term. Row by row, each term would be
/// on another page, and a high rank would overflow the CPU's caches.
const PANEL: usize = 32;

/// Part of a product of `rank` terms, which is at least 1.
#[derive(Clone, Copy)]
pub(crate) struct Product<'a> {
    /// `rank` values for each row.
    pub(crate) left: &'a [f32],
    /// All of the right factor, as [`Product::pack`] lays it out.
    pub(crate) right: &'a [f32],
    /// The column of the right factor that the rows start at.
    pub(crate) first_column: usize,
    pub(crate) rank: usize,
    pub(crate) scale: f32,
}

impl Product<'_> {
    /// The number of values in a packed right factor.
    pub(crate) fn packed_len(rank: u64, columns: u64) -> u64 {
        rank.saturating_mul(columns.div_ceil(PANEL as u64)).saturating_mul(PANEL as u64)
    }

    /// Puts `row`, which is row `term` of a right factor, into `packed`.
    pub(crate) fn pack(rank: usize, term: usize, row: &[f32], packed: &mut [f32]) {
        for (values, panel) in row.chunks(PANEL).zip(packed.chunks_mut(rank * PANEL)) {
            panel[term * PANEL..][..values.len()].copy_from_slice(values);
        }
    }

    /// The panel that has `column` of the rows, and the column's place in it.
    #[inline(always)]
    fn panel(&self, column: usize) -> (&[[f32; PANEL]], usize) {
        let column = self.first_column + column;
        (&self.right.as_chunks().0[column / PANEL * self.rank..][..self.rank], column % PANEL)
    }

    /// Adds it to `out`, which has as many rows as `left`, all of one length.
    pub(crate) fn add_to(self, path: SimdPath, out: &mut [f32]) {
        simd::dispatch(path, Add { product: self, out });
    }

    /// The same for exactly `ROWS` rows.
    #[inline(always)]
    fn add_to_rows<S: Simd, const ROWS: usize>(self, left: &[f32], out: &mut [f32]) {
        let columns = out.len() / ROWS;
        // By term, so that the inner loop reads them in order and checks no index.
        let by_term: Vec<[f32; ROWS]> = (0..self.rank)
            .map(|term| std::array::from_fn(|row| left[row * self.rank + term]))
            .collect();
        // A vector never straddles two panels.
        const { assert!(PANEL.is_multiple_of(S::LANES)) };
        let head = (self.first_column.next_multiple_of(S::LANES) - self.first_column).min(columns);
        let tiled = columns - (columns - head) % S::LANES;
        for column in (head..tiled).step_by(S::LANES) {
            let (panel, at) = self.panel(column);
            let mut sums = [Floats::<S>::zero(); ROWS];
            for (left, right) in by_term.iter().zip(panel) {
                let right = Floats::<S>::load(&right[at..at + S::LANES]);
                for row in 0..ROWS {
                    sums[row] += right * left[row];
                }
            }
            for (row, sum) in sums.into_iter().enumerate() {
                let out = &mut out[row * columns + column..][..S::LANES];
                (Floats::<S>::load(out) + sum * self.scale).store(out);
            }
        }
        for column in (0..head).chain(tiled..columns) {
            let (panel, at) = self.panel(column);
            for row in 0..ROWS {
                let terms = by_term.iter().zip(panel);
                let sum = terms.fold(0.0, |sum, (left, right)| sum + right[at] * left[row]);
                out[row * columns + column] += sum * self.scale;
            }
        }
    }
}

struct Add<'a> {
    product: Product<'a>,
    out: &'a mut [f32],
}

impl Kernel for Add<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self) {
        let Self { product, out } = self;
        let (rank, columns) = (product.rank, out.len() / (product.left.len() / product.rank));
        let tiles = product.left.chunks(TILE_ROWS * rank).zip(out.chunks_mut(TILE_ROWS * columns));
        for (left, out) in tiles {
            match left.len() / rank {
                1 => product.add_to_rows::<S, 1>(left, out),
                2 => product.add_to_rows::<S, 2>(left, out),
                3 => product.add_to_rows::<S, 3>(left, out),
                _ => product.add_to_rows::<S, TILE_ROWS>(left, out),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::codec::tests::Random;

    #[test]
    fn every_path_gives_the_plain_sum() {
        let mut random = Random(4);
        for (rows, columns, rank) in [(1, 1, 1), (2, 16, 3), (7, 45, 5), (9, 64, 16)] {
            let (first_column, stride) = (rank - 1, columns + rank);
            let (left, right) = (random.values(rows * rank), random.values(rank * stride));
            let base = random.values(rows * columns);
            let expected = Vec::from_iter(base.iter().enumerate().map(|(i, value)| {
                let term = |k| {
                    left[i / columns * rank + k] * right[k * stride + first_column + i % columns]
                };
                value + 0.3 * (0..rank).fold(0.0, |sum, k| sum + term(k))
            }));
            let mut packed = vec![0.0; Product::packed_len(rank as u64, stride as u64) as usize];
            for (term, row) in right.chunks(stride).enumerate() {
                Product::pack(rank, term, row, &mut packed);
            }
            for path in SimdPath::available() {
                let mut out = base.clone();
                let product =
                    Product { left: &left, right: &packed, first_column, rank, scale: 0.3 };
                product.add_to(path, &mut out);
                assert_eq!(out, expected, "{rows} x {columns} on {path}");
            }
        }
    }
}
