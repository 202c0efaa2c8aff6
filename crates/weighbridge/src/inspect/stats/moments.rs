//! Running statistics that can be merged without losing precision (Chan, Golub and LeVeque).

use super::Stats;

pub(super) const BINS: usize = 16;
/// Independent sums, which the compiler turns into vector code.
const LANES: usize = 8;

#[derive(Clone, Copy)]
pub(super) struct Moments {
    finite: u64,
    mean: f64,
    /// The sum of squared distances from the mean.
    spread: f64,
    min: f32,
    max: f32,
    zeros: u64,
    nans: u64,
    infinities: u64,
}

impl Moments {
    pub(super) const NONE: Self = Self {
        finite: 0,
        mean: 0.0,
        spread: 0.0,
        min: f32::INFINITY,
        max: f32::NEG_INFINITY,
        zeros: 0,
        nans: 0,
        infinities: 0,
    };

    /// `count` times the same value.
    pub(super) fn repeated(value: f32, count: u64) -> Self {
        match value {
            _ if value.is_nan() => Self { nans: count, ..Self::NONE },
            _ if value.is_infinite() => Self { infinities: count, ..Self::NONE },
            _ => {
                let zeros = if value == 0.0 { count } else { 0 };
                Self {
                    finite: count,
                    mean: value.into(),
                    min: value,
                    max: value,
                    zeros,
                    ..Self::NONE
                }
            }
        }
    }

    pub(super) fn of(values: &[f32]) -> Self {
        let (groups, rest) = values.as_chunks::<LANES>();
        let (mut moments, singly) = match Self::of_finite(groups) {
            Some(moments) => (moments, rest),
            None => (Self::NONE, values),
        };
        singly.iter().for_each(|&value| moments.merge(Self::repeated(value, 1)));
        moments
    }

    /// `None` if there are no values, or one is not finite.
    fn of_finite(groups: &[[f32; LANES]]) -> Option<Self> {
        // Distances from one of the values keep the squares small, so that little cancels.
        let origin = f64::from(groups.first()?[0]);
        let (mut sum, mut squares) = ([0.0; LANES], [0.0; LANES]);
        let (mut min, mut max, mut zeros) = (groups[0], groups[0], [0_u32; LANES]);
        for group in groups {
            for (lane, &value) in group.iter().enumerate() {
                let distance = f64::from(value) - origin;
                sum[lane] += distance;
                squares[lane] += distance * distance;
                min[lane] = if value < min[lane] { value } else { min[lane] };
                max[lane] = if value > max[lane] { value } else { max[lane] };
                zeros[lane] += u32::from(value == 0.0);
            }
        }
        let (sum, squares): (f64, f64) = (sum.iter().sum(), squares.iter().sum());
        let count = (groups.len() * LANES) as f64;
        squares.is_finite().then(|| Self {
            finite: count as u64,
            mean: origin + sum / count,
            spread: (squares - sum * sum / count).max(0.0),
            min: min.into_iter().fold(f32::INFINITY, f32::min),
            max: max.into_iter().fold(f32::NEG_INFINITY, f32::max),
            zeros: zeros.iter().sum::<u32>().into(),
            ..Self::NONE
        })
    }

    pub(super) fn merge(&mut self, other: Self) {
        let finite = self.finite + other.finite;
        let (shift, share) = (other.mean - self.mean, other.finite as f64 / finite.max(1) as f64);
        *self = Self {
            finite,
            mean: self.mean + shift * share,
            spread: self.spread + other.spread + shift * shift * self.finite as f64 * share,
            min: self.min.min(other.min),
            max: self.max.max(other.max),
            zeros: self.zeros + other.zeros,
            nans: self.nans + other.nans,
            infinities: self.infinities + other.infinities,
        };
    }

    pub(super) fn stats(&self, histogram: [u64; BINS]) -> Stats {
        // Adding zero drops the sign of a negative zero, which `min` may or may not have kept.
        let of_finite = |value: f64| (self.finite > 0).then_some(value + 0.0);
        Stats {
            min: of_finite(self.min.into()),
            max: of_finite(self.max.into()),
            mean: of_finite(self.mean),
            deviation: of_finite((self.spread / self.finite as f64).sqrt()),
            zeros: self.zeros,
            nans: self.nans,
            infinities: self.infinities,
            histogram: if self.finite > 0 { histogram.into() } else { Vec::new() },
        }
    }
}

/// Equal divisions of a range. Its greatest value is in the last one.
pub(super) struct Bins {
    min: f64,
    per_unit: f64,
}

impl Bins {
    pub(super) fn over(moments: &Moments) -> Self {
        let (min, max) = (f64::from(moments.min), f64::from(moments.max));
        Self { min, per_unit: if max > min { BINS as f64 / (max - min) } else { 0.0 } }
    }

    pub(super) fn of(&self, value: f32) -> usize {
        (((f64::from(value) - self.min) * self.per_unit) as u32 as usize).min(BINS - 1)
    }
}
