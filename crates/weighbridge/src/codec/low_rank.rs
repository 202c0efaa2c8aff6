//! Adding a scaled product of two thin matrices to rows of values.
//!
//! Each value becomes `value + scale * (l₀r₀ + l₁r₁ + …)`, summed in that order whether it falls
//! in a tile or at an edge. Lanes run along a row, so the result is the same on every CPU.

use super::simd::{self, Floats, Kernel, Simd, SimdPath};

/// Rows that share each load of the right factor. Their sums fill half of AVX2's registers.
const TILE_ROWS: usize = 4;

/// Part of a product of `rank` terms, which is at least 1.
#[derive(Clone, Copy)]
pub(crate) struct Product<'a> {
    /// `rank` values for each row.
    pub(crate) left: &'a [f32],
    /// Term `k` of column `j` is at `k * stride + j`.
    pub(crate) right: &'a [f32],
    pub(crate) stride: usize,
    pub(crate) rank: usize,
    pub(crate) scale: f32,
}

impl Product<'_> {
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
        let tiled = columns - columns % S::LANES;
        for column in (0..tiled).step_by(S::LANES) {
            let mut sums = [Floats::<S>::zero(); ROWS];
            for (term, left) in by_term.iter().enumerate() {
                let at = term * self.stride + column;
                let right = Floats::<S>::load(&self.right[at..at + S::LANES]);
                for row in 0..ROWS {
                    sums[row] += right * left[row];
                }
            }
            for (row, sum) in sums.into_iter().enumerate() {
                let out = &mut out[row * columns + column..][..S::LANES];
                (Floats::<S>::load(out) + sum * self.scale).store(out);
            }
        }
        for column in tiled..columns {
            for row in 0..ROWS {
                let terms = by_term.iter().zip(self.right[column..].iter().step_by(self.stride));
                let sum = terms.fold(0.0, |sum, (left, right)| sum + right * left[row]);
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
            let stride = columns + 3;
            let (left, right) = (random.values(rows * rank), random.values(rank * stride));
            let base = random.values(rows * columns);
            let expected = Vec::from_iter(base.iter().enumerate().map(|(i, value)| {
                let term = |k| left[i / columns * rank + k] * right[k * stride + i % columns];
                value + 0.3 * (0..rank).fold(0.0, |sum, k| sum + term(k))
            }));
            for path in SimdPath::available() {
                let mut out = base.clone();
                let product = Product { left: &left, right: &right, stride, rank, scale: 0.3 };
                product.add_to(path, &mut out);
                assert_eq!(out, expected, "{rows} x {columns} on {path}");
            }
        }
    }
}
