//! Statistics of each tensor's values.
//!
//! A large 16-bit tensor is read once, counting how often each bit pattern occurs; everything else
//! follows from those counts. Any other is read twice, since its histogram needs its range.

mod moments;
mod patterns;

use self::moments::{BINS, Bins, Moments};
use self::patterns::Patterns;
use crate::decode::Values;
use crate::error::{Error, Result};
use crate::exec::Workers;
use crate::model::Tensor;

/// What one tensor's values are like, as `f32`. Range, mean, deviation and histogram are of the
/// finite values, and are `None` or empty where there are none.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Stats {
    /// The least value.
    pub min: Option<f64>,
    /// The greatest value.
    pub max: Option<f64>,
    /// The mean.
    pub mean: Option<f64>,
    /// The population's standard deviation.
    pub deviation: Option<f64>,
    /// How many values are zero, of either sign.
    pub zeros: u64,
    /// How many are NaN.
    pub nans: u64,
    /// How many are infinite.
    pub infinities: u64,
    /// Counts in bins of equal width from `min` to `max`.
    pub histogram: Vec<u64>,
}

/// The statistics of each of `tensors`, in order. For a quantized checkpoint, take them from
/// [`Model::decoded`](crate::Model::decoded).
pub fn stats<'a>(
    tensors: impl IntoIterator<Item = &'a Tensor>,
    workers: &Workers,
) -> Result<Vec<Stats>> {
    let tensors = Vec::from_iter(tensors);
    let faults = tensors.iter().filter_map(|tensor| Values::of(tensor).err());
    Error::all(faults.collect(), "tensors cannot be decoded")?;

    let (counted, summed): (Vec<&Tensor>, Vec<&Tensor>) =
        tensors.iter().partition(|t| Patterns::suit(t));
    let mut counted = by_patterns(&counted, workers)?.into_iter();
    let mut summed = by_values(&summed, workers)?.into_iter();
    let next =
        |tensor: &&Tensor| if Patterns::suit(tensor) { counted.next() } else { summed.next() };
    Ok(tensors.iter().filter_map(next).collect())
}

fn by_patterns(tensors: &[&Tensor], workers: &Workers) -> Result<Vec<Stats>> {
    let (mut totals, mut all) = (Patterns::new(), Vec::new());
    workers.over_spans(
        tensors,
        |index, span| patterns::count(tensors[index].data()?, span),
        |index, span, counts| {
            totals.add(&counts);
            if span.end == tensors[index].elements() {
                all.push(totals.take_stats(tensors[index].dtype));
            }
        },
    )?;
    all.into_iter().collect()
}

fn by_values(tensors: &[&Tensor], workers: &Workers) -> Result<Vec<Stats>> {
    let values: Vec<_> = tensors.iter().map(|tensor| Values::of(tensor)).collect::<Result<_>>()?;
    let mut moments = vec![Moments::NONE; tensors.len()];
    workers.over_spans(
        tensors,
        |index, span| {
            let mut moments = Moments::NONE;
            values[index].visit(span, |piece| moments.merge(Moments::of(piece)))?;
            Ok(moments)
        },
        |index, _, span| moments[index].merge(span),
    )?;

    let mut histograms = vec![[0; BINS]; tensors.len()];
    workers.over_spans(
        tensors,
        |index, span| {
            let (bins, mut counts) = (Bins::over(&moments[index]), [0; BINS]);
            let finite = |value: &&f32| value.is_finite();
            values[index].visit(span, |piece| {
                piece.iter().filter(finite).for_each(|&value| counts[bins.of(value)] += 1)
            })?;
            Ok(counts)
        },
        |index, _, counts| {
            histograms[index].iter_mut().zip(counts).for_each(|(sum, count)| *sum += count)
        },
    )?;
    Ok(moments
        .iter()
        .zip(histograms)
        .map(|(moments, histogram)| moments.stats(histogram))
        .collect())
}
