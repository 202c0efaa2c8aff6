//! Weighted sums of squares, from which an encoding's relative error follows.
//!
//! There are always 16 partial sums, whatever the vector width, so every CPU rounds alike.

use super::simd::{Floats, Kernel, MAX_LANES, Simd, SimdPath, dispatch};

/// Whether a sum of squares in `f32` is in the range where none has vanished or overflowed.
pub(crate) fn is_trusted(sum: f32) -> bool {
    (1e-25..f32::INFINITY).contains(&sum)
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Squares {
    of_errors: f64,
    of_values: f64,
}

impl Squares {
    /// The runs must be equally long, and short enough to be summed in `f32`.
    pub(crate) fn of(path: SimdPath, before: &[f32], after: &[f32], weights: &[f32]) -> Self {
        if let ((before, []), (after, []), (weights, [])) =
            (before.as_chunks(), after.as_chunks(), weights.as_chunks())
        {
            let sums = dispatch(path, PartialSums { before, after, weights });
            let [errors, values] = sums.map(|lanes| lanes.iter().sum::<f32>());
            if errors.is_finite() && is_trusted(values) {
                return Self { of_errors: errors.into(), of_values: values.into() };
            }
        }
        let mut sums = Self::default();
        for ((&before, &after), &weight) in before.iter().zip(after).zip(weights) {
            let [before, after, weight] = [before, after, weight].map(f64::from);
            if before.is_finite() {
                sums.of_values += weight * before * before;
            }
            if before != after && !(before.is_nan() && after.is_nan()) {
                sums.of_errors += weight * (before - after) * (before - after);
            }
        }
        sums
    }

    pub(crate) fn add(&mut self, other: Self) {
        self.of_errors += other.of_errors;
        self.of_values += other.of_values;
    }

    /// The length of the error over that of the values. It is infinite if a value became so.
    pub(crate) fn relative_error(self) -> f64 {
        let ratio = if self.of_errors == 0.0 { 0.0 } else { self.of_errors / self.of_values };
        if ratio.is_nan() { f64::INFINITY } else { ratio.sqrt() }
    }
}

struct PartialSums<'a> {
    before: &'a [[f32; MAX_LANES]],
    after: &'a [[f32; MAX_LANES]],
    weights: &'a [[f32; MAX_LANES]],
}

impl Kernel for PartialSums<'_> {
    type Output = [[f32; MAX_LANES]; 2];

    #[inline(always)]
    fn run<S: Simd>(self) -> Self::Output {
        let mut sums = [[0.0; MAX_LANES]; 2];
        for lane in (0..MAX_LANES).step_by(S::LANES) {
            let [mut errors, mut values] = [Floats::<S>::zero(); 2];
            for ((before, after), weight) in self.before.iter().zip(self.after).zip(self.weights) {
                let before = Floats::<S>::load(&before[lane..]);
                let error = before - Floats::load(&after[lane..]);
                let weight = Floats::<S>::load(&weight[lane..]);
                errors += weight * error * error;
                values += weight * before * before;
            }
            errors.store(&mut sums[0][lane..]);
            values.store(&mut sums[1][lane..]);
        }
        sums
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_error_is_the_same_on_every_path_and_at_any_scale() {
        let weights = [[3.0, 0.0]; 16].concat();
        for scale in [1e-30, 1.0, 1e30] {
            let (before, after) = ([4.0 * scale; 32], [[3.0 * scale, 0.0]; 16].concat());
            let expected = Squares::of(SimdPath::Scalar, &before, &after, &weights);
            assert!((expected.relative_error() - 0.25).abs() < 1e-6, "{scale}");
            for path in SimdPath::available() {
                assert_eq!(Squares::of(path, &before, &after, &weights), expected, "{path}");
            }
        }
    }
}
