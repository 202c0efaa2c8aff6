//! Adding a low-rank product to a matrix, and DoRA's rescaling of the sum.
//!
//! A range of rows needs those rows of the left factor, which are read as they come, and all of the
//! right factor, which is read once and cached while it is in use.

use std::sync::Arc;

use crate::codec::{Product, SimdPath};
use crate::decode::{PIECE, Values};
use crate::error::{Error, Result};
use crate::io::{Cached, Scratch, sized, zeroed};
use crate::model::Tensor;

/// A function that gives what `load` gives, and calls it again only if that has left the cache.
fn cached(
    load: impl Fn() -> Result<Vec<f32>> + Send + Sync + 'static,
) -> impl Fn() -> Result<Arc<Vec<f32>>> + Send + Sync + 'static {
    let cached = Cached::default();
    move || cached.get(0, || load().map(sized))
}

/// `scale * left * right`, ready to be added to matrices.
#[derive(Clone)]
pub(crate) struct LowRank {
    left: Values,
    right: Arc<dyn Fn() -> Result<Arc<Vec<f32>>> + Send + Sync>,
    shape: [u64; 2],
    rank: usize,
    scale: f32,
}

impl LowRank {
    pub(crate) fn new(left: &Tensor, right: &Tensor, scale: f32) -> Result<Self> {
        let (rows, rank, columns) = match (&left.shape[..], &right.shape[..]) {
            (&[rows, rank @ (1..)], &[terms, columns]) if rank == terms => (rows, rank, columns),
            (left, right) => {
                return Err(Error::invalid(format!("{left:?} and {right:?} have no product")));
            }
        };
        let (source, name) = (Values::of(right)?, right.name.clone());
        let right = cached(move || {
            let (mut packed, mut row) =
                (zeroed(Product::packed_len(rank, columns))?, zeroed(columns)?);
            for term in 0..rank {
                source.read(term * columns, &mut row)?;
                check_finite(&row).map_err(|error| error.in_tensor(&name))?;
                Product::pack(rank as usize, term as usize, &row, &mut packed);
            }
            Ok(packed)
        });
        let (source, name) = (Values::of(left)?, left.name.clone());
        let left = Values::from_fn(source.len(), move |start, out| {
            source.read(start, out)?;
            check_finite(out).map_err(|error| error.in_tensor(&name))
        });
        Ok(Self {
            left,
            right: Arc::new(right),
            shape: [rows, columns],
            rank: rank as usize,
            scale,
        })
    }

    /// `matrix` plus the product, in `f32`.
    pub(crate) fn added_to(&self, matrix: &Tensor) -> Result<Tensor> {
        if matrix.shape != self.shape {
            let message = format!("a product of shape {:?} cannot be added to it", self.shape);
            return Err(Error::invalid(message).in_tensor(&matrix.name));
        }
        let (base, product, path) = (Values::of(matrix)?, self.clone(), SimdPath::current()?);
        let sum = Values::from_fn(base.len(), move |start, out| {
            base.read(start, out)?;
            product.add_range(path, start, out)
        });
        let sum = sum.reading(matrix.parts());
        Ok(matrix.with_data(sum.into_part()?))
    }

    fn add_range(&self, path: SimdPath, mut start: u64, mut out: &mut [f32]) -> Result<()> {
        let (right, columns, rank) = ((self.right)()?, self.shape[1] as usize, self.rank);
        while !out.is_empty() {
            let (row, column) = (start / columns as u64, (start % columns as u64) as usize);
            let whole_rows = if column == 0 { (out.len() / columns).min(PIECE / rank) } else { 0 };
            let len = (whole_rows * columns).max(out.len().min(columns - column));
            let mut left = Scratch::for_floats(whole_rows.max(1) * rank);
            self.left.read(row * rank as u64, left.floats())?;
            let (rows, rest) = out.split_at_mut(len);
            Product {
                left: left.floats(),
                right: &right,
                first_column: column,
                rank,
                scale: self.scale,
            }
            .add_to(path, rows);
            (start, out) = (start + len as u64, rest);
        }
        Ok(())
    }
}

fn check_finite(values: &[f32]) -> Result<()> {
    match values.iter().fold(true, |all, value| all & value.is_finite()) {
        true => Ok(()),
        false => Err(Error::refused("lora.non_finite", "it holds NaN or infinity")),
    }
}

/// Which lines of a matrix have a length of their own.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Lines {
    Rows,
    Columns,
}

/// `matrix` with each line multiplied by the factor that would give that line of `reference` its
/// length in `lengths`. The caller has checked the shapes.
pub(crate) fn rescale(
    matrix: &Tensor,
    reference: &Tensor,
    lengths: &Tensor,
    lines: Lines,
) -> Result<Tensor> {
    let (values, reference, columns) =
        (Values::of(matrix)?, Values::of(reference)?, matrix.row_len());
    let (name, lengths) = (lengths.name.clone(), Values::of(lengths)?);
    let factor = move |length: f32, squares: f64| match length / squares.sqrt() as f32 {
        factor if factor.is_finite() => Ok(factor),
        _ => {
            let message =
                "a line of its weight is zero or not finite, so it cannot be given a length";
            Err(Error::refused("lora.non_finite", message).in_tensor(&name))
        }
    };
    let rescaled = match lines {
        Lines::Rows => Values::from_fn(values.len(), move |start, out| {
            values.read(start, out)?;
            let rows = start / columns..(start + out.len() as u64).div_ceil(columns);
            let mut squares = vec![0.0; (rows.end - rows.start) as usize];
            each_run(&reference, columns, rows.clone(), |row, _, run| {
                squares[(row - rows.start) as usize] += sum_of_squares(run);
            })?;
            let mut wanted = vec![0.0; squares.len()];
            lengths.read(rows.start, &mut wanted)?;
            let head = (columns - start % columns).min(out.len() as u64);
            let (head, rest) = out.split_at_mut(head as usize);
            let runs = [head].into_iter().chain(rest.chunks_mut(columns as usize));
            for ((run, length), squares) in runs.zip(wanted).zip(squares) {
                let factor = factor(length, squares)?;
                run.iter_mut().for_each(|value| *value *= factor);
            }
            Ok(())
        }),
        Lines::Columns => {
            let factors = cached(move || {
                let mut squares: Vec<f64> = zeroed(columns)?;
                each_run(&reference, columns, 0..reference.len() / columns, |_, column, run| {
                    let sums = squares[column as usize..].iter_mut().zip(run);
                    sums.for_each(|(sum, &value)| *sum += f64::from(value) * f64::from(value));
                })?;
                lengths.to_vec()?.into_iter().zip(squares).map(|(a, b)| factor(a, b)).collect()
            });
            Values::from_fn(values.len(), move |start, out| {
                values.read(start, out)?;
                let factors = factors()?;
                let factors =
                    factors[(start % columns) as usize..].iter().chain(factors.iter().cycle());
                out.iter_mut().zip(factors).for_each(|(value, factor)| *value *= factor);
                Ok(())
            })
        }
    };
    Ok(matrix.with_data(rescaled.into_part()?))
}

/// Calls `visit(row, first_column, values)` on all of `rows`. How a row is cut into runs depends
/// only on its length.
fn each_run(
    matrix: &Values,
    columns: u64,
    rows: std::ops::Range<u64>,
    mut visit: impl FnMut(u64, u64, &[f32]),
) -> Result<()> {
    let band = (PIECE as u64 / columns).max(1);
    for row in rows.clone().step_by(band as usize) {
        for column in (0..columns).step_by(PIECE) {
            let run = (columns - column).min(PIECE as u64) as usize;
            let mut values = Scratch::for_floats(band.min(rows.end - row) as usize * run);
            matrix.read(row * columns + column, values.floats())?;
            (row..).zip(values.floats().chunks(run)).for_each(|(row, run)| visit(row, column, run));
        }
    }
    Ok(())
}

/// Eight interleaved sums, since one would wait on each addition. The order is fixed all the same.
fn sum_of_squares(values: &[f32]) -> f64 {
    let square = |value: &f32| f64::from(*value) * f64::from(*value);
    let (eights, rest) = values.as_chunks::<8>();
    let mut sums = [0.0; 8];
    for eight in eights {
        sums.iter_mut().zip(eight).for_each(|(sum, value)| *sum += square(value));
    }
    sums.into_iter().chain(rest.iter().map(square)).sum()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::model::Type;

    fn tensor(shape: &[u64], seed: u64) -> Tensor {
        let value = |i: u64| ((i + seed) * (i + 7) % 101) as f32 / 50.0 - 1.01;
        let bytes = (0..shape.iter().product()).flat_map(|i| value(i).to_le_bytes());
        Tensor::new("t", Type::F32, shape, Vec::from_iter(bytes)).unwrap()
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 48,
            rng_seed: prop::test_runner::RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn lines_get_their_lengths_however_the_matrix_is_read(
            rows in 1_u64..12,
            columns in prop::sample::select(vec![1_u64, 17, 64, 5000, 40_000]),
            rank in 1_u64..5,
            lines in prop::sample::select(vec![Lines::Rows, Lines::Columns]),
            cut in 0.0..1.0_f64,
        ) {
            let (left, right) = (tensor(&[rows, rank], 1), tensor(&[rank, columns], 2));
            let product = LowRank::new(&left, &right, 0.37).unwrap();
            let sum = product.added_to(&tensor(&[rows, columns], 3)).unwrap();
            let lengths = tensor(&[if lines == Lines::Rows { rows } else { columns }], 4);
            let rescaled = rescale(&sum, &sum, &lengths, lines).unwrap();

            let (whole, lengths) = (rescaled.to_f32().unwrap(), lengths.to_f32().unwrap());
            let mut squares = vec![0.0; lengths.len()];
            for (i, &value) in (0..).zip(&whole) {
                let line = if lines == Lines::Rows { i / columns } else { i % columns };
                squares[line as usize] += f64::from(value).powi(2);
            }
            for (squares, length) in squares.into_iter().zip(lengths) {
                prop_assert!((squares.sqrt() / f64::from(length.abs()) - 1.0).abs() < 1e-6);
            }
            let start = (cut * whole.len() as f64) as usize;
            let mut part = vec![0.0; (whole.len() - start).div_ceil(2)];
            rescaled.read_f32(start as u64, &mut part).unwrap();
            prop_assert!(part == whole[start..][..part.len()]);
        }
    }
}
