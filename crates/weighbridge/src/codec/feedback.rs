//! Error feedback: later blocks of a row make up for the rounding errors of earlier ones.
//!
//! GPTQ (Frantar and others, 2022) does this with the full covariance of a matrix's inputs. Here
//! their correlation is a diagonal plus a low rank, `D + V Vᵀ`, so all that a row must remember of
//! its errors `e` is `s = Vᵀ e`. With `P` the inverse of `I + Vᵀ D⁻¹ V` over the columns that are
//! still to come, a block is best moved by `-D⁻¹ V P s` before it is encoded. Any encoder serves.

use super::{Product, SimdPath, decode, encode_weighted};
use crate::error::Result;
use crate::model::{Block, Type};

/// Added to the diagonal, since a calibration overstates what columns share on other text. GPTQ's
/// 0.02 gained no more on text of the calibration's kind, and lost on another.
const DAMPING: f32 = 1.0;
const LEAST_RESIDUAL: f32 = 1e-3;
/// Rows that go through the encoder together, to fill its vectors.
pub(crate) const FEEDBACK_ROWS: usize = 64;

/// The share of a column's variance that its `row` of `V` leaves to the diagonal.
fn residual(row: &[f32]) -> f32 {
    (1.0 - row.iter().fold(0.0, |sum, value| sum + value * value)).max(LEAST_RESIDUAL) + DAMPING
}

/// The gains for one matrix and one length of block.
pub(crate) struct Feedback {
    rank: usize,
    steps: Vec<Step>,
}

/// What belongs to the columns of one block.
struct Step {
    /// `(D⁻¹ V P)ᵀ`, packed.
    gains: Vec<f32>,
    /// `V`, packed.
    factor: Vec<f32>,
    /// What an error in each column costs once the later blocks have made up for it.
    costs: Vec<f32>,
}

impl Feedback {
    /// `factor` is `V`, with `rank` values for each column.
    pub(crate) fn new(factor: &[f32], rank: usize, block: usize) -> Result<Self> {
        let path = SimdPath::current()?;
        let product = |left: &[f32], right: &[f32], terms: usize, out: &mut [f32]| {
            Product { left, right, first_column: 0, rank: terms, scale: 1.0 }.add_to(path, out);
        };
        let mut information = vec![0.0; rank * rank];
        information.iter_mut().step_by(rank + 1).for_each(|value| *value = 1.0);
        let mut later = packed(&information, rank);
        let mut steps = Vec::new();
        for rows in factor.rchunks_exact(block * rank) {
            let residuals = Vec::from_iter(rows.chunks(rank).map(residual));
            let mut spread = vec![0.0; block * rank];
            product(rows, &later, rank, &mut spread);
            let leaks = spread.chunks(rank).zip(rows.chunks(rank)).map(|(spread, row)| {
                spread.iter().zip(row).fold(0.0, |sum, (a, b)| sum + a * b).max(0.0)
            });
            let costs = leaks.zip(&residuals).map(|(leak, own)| leak + own).collect();

            let divided = rows.chunks(rank).zip(&residuals);
            let divided =
                Vec::from_iter(divided.flat_map(|(row, own)| row.iter().map(move |v| v / own)));
            let factor = packed(rows, rank);
            product(&transposed(&divided, rank), &factor, block, &mut information);
            later = packed(&inverse(&information, rank), rank);
            spread.fill(0.0);
            product(&divided, &later, rank, &mut spread);
            steps.push(Step { gains: packed(&transposed(&spread, rank), block), factor, costs });
        }
        steps.reverse();
        Ok(Self { rank, steps })
    }

    pub(crate) fn byte_len(&self) -> u64 {
        let floats = self.steps.iter().map(|it| it.gains.len() + it.factor.len() + it.costs.len());
        4 * floats.sum::<usize>() as u64
    }

    /// Encodes whole rows. `scales` has the root mean square of each input, which is above zero.
    pub(crate) fn encode(
        &self,
        (dtype, Block { elements, bytes }): (Type, Block),
        values: &[f32],
        scales: &[f32],
        out: &mut [u8],
    ) -> Result<()> {
        let (path, rank, columns) = (SimdPath::current()?, self.rank, scales.len());
        let row_bytes = columns / elements * bytes;
        let groups = values.chunks(FEEDBACK_ROWS * columns);
        for (values, out) in groups.zip(out.chunks_mut(FEEDBACK_ROWS * row_bytes)) {
            let rows = values.len() / columns;
            let (mut state, mut work) = (vec![0.0; rows * rank], vec![0.0; rows * elements]);
            let (mut blocks, mut importances) = (vec![0; rows * bytes], vec![0.0; elements]);
            for (index, (step, scales)) in
                self.steps.iter().zip(scales.chunks(elements)).enumerate()
            {
                let originals =
                    values.chunks(columns).map(|row| &row[index * elements..][..elements]);
                work.fill(0.0);
                if index > 0 {
                    Product {
                        left: &state,
                        right: &step.gains,
                        first_column: 0,
                        rank,
                        scale: -1.0,
                    }
                    .add_to(path, &mut work);
                }
                for (moves, originals) in work.chunks_mut(elements).zip(originals.clone()) {
                    let each = moves.iter_mut().zip(originals).zip(scales);
                    each.for_each(|((value, original), scale)| *value = original + *value / scale);
                }
                let each = importances.iter_mut().zip(&step.costs).zip(scales);
                each.for_each(|((importance, cost), scale)| *importance = cost * scale * scale);
                encode_weighted(dtype, &work, &importances, &mut blocks)?;
                for (row, block) in out.chunks_mut(row_bytes).zip(blocks.chunks(bytes)) {
                    row[index * bytes..][..bytes].copy_from_slice(block);
                }
                if index + 1 == self.steps.len() {
                    break;
                }
                decode(dtype, &blocks, &mut work)?;
                for (decoded, originals) in work.chunks_mut(elements).zip(originals) {
                    let each = decoded.iter_mut().zip(originals).zip(scales);
                    each.for_each(|((value, original), scale)| {
                        *value = (*value - original) * scale
                    });
                }
                Product {
                    left: &work,
                    right: &step.factor,
                    first_column: 0,
                    rank: elements,
                    scale: 1.0,
                }
                .add_to(path, &mut state);
            }
        }
        Ok(())
    }
}

/// A row-major `matrix` as the right factor of a [`Product`].
fn packed(matrix: &[f32], columns: usize) -> Vec<f32> {
    let rows = matrix.len() / columns;
    let mut packed = vec![0.0; Product::packed_len(rows as u64, columns as u64) as usize];
    for (term, row) in matrix.chunks(columns).enumerate() {
        Product::pack(rows, term, row, &mut packed);
    }
    packed
}

fn transposed(matrix: &[f32], columns: usize) -> Vec<f32> {
    let column = |first| matrix[first..].iter().step_by(columns).copied();
    (0..columns).flat_map(column).collect()
}

/// By Gauss-Jordan elimination, which needs no pivoting: no eigenvalue of `matrix` is below one.
fn inverse(matrix: &[f32], size: usize) -> Vec<f32> {
    let mut all = Vec::from_iter(matrix.iter().copied().map(f64::from));
    let mut pivot_row = vec![0.0; size];
    for pivot in 0..size {
        pivot_row.copy_from_slice(&all[pivot * size..][..size]);
        let reciprocal = std::mem::replace(&mut pivot_row[pivot], 1.0).recip();
        pivot_row.iter_mut().for_each(|value| *value *= reciprocal);
        for row in all.chunks_mut(size) {
            let multiple = std::mem::take(&mut row[pivot]);
            row.iter_mut().zip(&pivot_row).for_each(|(value, other)| *value -= multiple * other);
        }
        all[pivot * size..][..size].copy_from_slice(&pivot_row);
    }
    all.into_iter().map(|value| value as f32).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn noise(seed: u64, count: usize) -> Vec<f32> {
        let next =
            |state: &u64| Some(state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1));
        let states = std::iter::successors(Some(seed), next).skip(2).take(count);
        states.map(|state| (state >> 40) as f32 / (1 << 23) as f32 - 1.0).collect()
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 24,
            rng_seed: prop::test_runner::RngSeed::Fixed(3),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn the_outputs_err_less_however_the_rows_are_grouped(
            dtype in prop::sample::select(vec![Type::Q4_0, Type::Q3_K, Type::Q4_K, Type::IQ4_NL]),
            rank in 1_usize..20,
            rows in 40_usize..70,
            seed in any::<u64>(),
        ) {
            let (columns, block) = (2048, dtype.block().unwrap());
            let length = (2.4 / rank as f32).sqrt();
            let factor = Vec::from_iter(noise(seed, columns * rank).iter().map(|v| v * length));
            let scales = Vec::from_iter(noise(seed ^ 1, columns).iter().map(|v| 1.5 + v));
            let values = noise(seed ^ 2, rows * columns);
            let feedback = Feedback::new(&factor, rank, block.elements).unwrap();
            let row_bytes = columns / block.elements * block.bytes;
            let [mut fed, mut plain, mut alone] = [rows, rows, 1].map(|n| vec![0; n * row_bytes]);
            feedback.encode((dtype, block), &values, &scales, &mut fed).unwrap();
            feedback.encode((dtype, block), &values[(rows - 1) * columns..], &scales, &mut alone).unwrap();
            prop_assert!(fed.ends_with(&alone));

            let squares = Vec::from_iter(scales.iter().map(|scale| scale * scale));
            encode_weighted(dtype, &values, &squares, &mut plain).unwrap();
            let cost = |bytes: &[u8]| {
                let mut decoded = vec![0.0; values.len()];
                decode(dtype, bytes, &mut decoded).unwrap();
                let of_row = |(after, before): (&[f32], &[f32])| {
                    let (mut own, mut shared) = (0.0, vec![0.0; rank]);
                    for (column, row) in factor.chunks(rank).enumerate() {
                        let error = (after[column] - before[column]) * scales[column];
                        own += error * error * residual(row);
                        shared.iter_mut().zip(row).for_each(|(sum, v)| *sum += error * v);
                    }
                    own + shared.iter().map(|sum| sum * sum).sum::<f32>()
                };
                decoded.chunks(columns).zip(values.chunks(columns)).map(of_row).sum::<f32>()
            };
            prop_assert!(cost(&fed) < 0.85 * cost(&plain));
        }
    }
}
