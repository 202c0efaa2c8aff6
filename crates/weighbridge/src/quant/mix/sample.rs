//! What each type would cost a matrix, measured by encoding a sample of its rows.

use crate::codec;
use crate::decode::Values;
use crate::error::Result;
use crate::io::zeroed;
use crate::model::{Tensor, Type};

/// The rows come in this many runs, spread over the tensor. Each is one read.
const RUNS: u64 = 16;
const WEIGHTS: u64 = 48 << 10;
/// A few inputs are thousands of times the rest at tokens that hardly matter, such as the first.
const MOST_OVER_THE_MEDIAN: f32 = 30.0;

pub(super) struct Sample {
    values: Vec<f32>,
    /// For the encoder: one for each column, of all experts together.
    importances: Option<Vec<f32>>,
    /// What a squared error costs in each column.
    prices: Vec<f32>,
}

impl Sample {
    /// With a `sensitivity`, costs are twice the expected divergence. Without one, they are squared
    /// errors relative to the weights.
    pub(super) fn of(
        tensor: &Tensor,
        importances: Option<&Values>,
        sensitivity: Option<&Values>,
    ) -> Result<Self> {
        let (columns, all) = (tensor.row_len(), Values::of(tensor)?);
        let (rows, runs) = (all.len() / columns, RUNS.min(all.len() / columns));
        let run = (WEIGHTS / RUNS).div_ceil(columns).min(rows / runs);
        let mut values = zeroed(runs * run * columns)?;
        for (index, out) in (0..).zip(values.chunks_mut((run * columns) as usize)) {
            // Away from the ends, and at another place in each head or expert.
            let stretch = rows / runs;
            let within = (stretch - run + 1) * (index * 7 % RUNS * 2 + 1) / (2 * RUNS);
            all.read((index * stretch + within) * columns, out)?;
        }
        let importances = importances.map(|all| summed(all, columns)).transpose()?;
        let mut sample = Self { values, importances, prices: Vec::new() };
        let divisor = match sensitivity {
            Some(sensitivity) => {
                sample.prices = summed(sensitivity, columns)?;
                (runs * run) as f64
            }
            None => {
                sample.prices =
                    sample.importances.as_deref().map_or(vec![1.0; columns as usize], capped);
                sample.priced(&vec![0.0; sample.values.len()])
            }
        };
        let divisor = divisor.max(f64::MIN_POSITIVE);
        sample
            .prices
            .iter_mut()
            .for_each(|price| *price = (f64::from(*price) / divisor).min(1e30) as f32);
        Ok(sample)
    }

    /// The cost of losing the weights altogether.
    pub(super) fn whole(&self) -> f64 {
        self.priced(&vec![0.0; self.values.len()])
    }

    pub(super) fn cost(&self, dtype: Type) -> Result<f64> {
        let len = Tensor::dense_byte_len(dtype, &[self.values.len() as u64])?;
        let (mut bytes, mut decoded) = (vec![0; len as usize], vec![0.0; self.values.len()]);
        match self.importances.as_ref().filter(|_| dtype.is_quantized()) {
            Some(importances) => {
                codec::encode_weighted(dtype, &self.values, importances, &mut bytes)?
            }
            None => codec::encode(dtype, &self.values, &mut bytes)?,
        }
        codec::decode(dtype, &bytes, &mut decoded)?;
        Ok(self.priced(&decoded))
    }

    fn priced(&self, decoded: &[f32]) -> f64 {
        let each = decoded.iter().zip(&self.values).zip(self.prices.iter().cycle());
        each.map(|((after, before), &price)| f64::from(after - before).powi(2) * f64::from(price))
            .sum()
    }
}

/// The sum of a stack's entries for each column.
fn summed(all: &Values, columns: u64) -> Result<Vec<f32>> {
    let (mut sums, mut row) = (zeroed::<f32>(columns)?, zeroed(columns)?);
    for start in (0..all.len()).step_by(columns as usize) {
        all.read(start, &mut row)?;
        sums.iter_mut().zip(&row).for_each(|(sum, value)| *sum = (*sum + value).min(f32::MAX));
    }
    Ok(sums)
}

fn capped(importances: &[f32]) -> Vec<f32> {
    let mut sorted = importances.to_vec();
    let median = *sorted.select_nth_unstable_by(importances.len() / 2, f32::total_cmp).1;
    let most = if median > 0.0 { MOST_OVER_THE_MEDIAN * median } else { f32::MAX };
    importances.iter().map(|value| value.min(most)).collect()
}
