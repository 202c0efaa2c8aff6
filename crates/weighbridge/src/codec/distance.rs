//! How far two runs of values lie apart, summed in `f32`.
//!
//! There are always 16 partial sums, whatever the vector width, so every CPU rounds alike.

use super::simd::{Floats, Kernel, MAX_LANES, Simd, SimdPath, dispatch};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Distance {
    pub(crate) differing: u32,
    pub(crate) max_error: f32,
    pub(crate) squared_error: f32,
    /// Of the first run.
    pub(crate) squared_norm: f32,
}

impl Distance {
    /// The runs must be equally long, and short enough for `f32` to count them. `None` unless they
    /// fill the widest vectors.
    pub(crate) fn between(path: SimdPath, before: &[f32], after: &[f32]) -> Option<Self> {
        let ((before, []), (after, [])) = (before.as_chunks(), after.as_chunks()) else {
            return None;
        };
        let [differing, max_errors, errors, norms] = dispatch(path, PartialSums { before, after });
        Some(Self {
            differing: differing.iter().sum::<f32>() as u32,
            max_error: max_errors.into_iter().fold(0.0, f32::max),
            squared_error: errors.iter().sum(),
            squared_norm: norms.iter().sum(),
        })
    }
}

struct PartialSums<'a> {
    before: &'a [[f32; MAX_LANES]],
    after: &'a [[f32; MAX_LANES]],
}

impl Kernel for PartialSums<'_> {
    type Output = [[f32; MAX_LANES]; 4];

    #[inline(always)]
    fn run<S: Simd>(self) -> Self::Output {
        let mut sums = [[0.0; MAX_LANES]; 4];
        for lane in (0..MAX_LANES).step_by(S::LANES) {
            let [mut differing, mut max_error, mut errors, mut norms] = [Floats::<S>::zero(); 4];
            for (before, after) in self.before.iter().zip(self.after) {
                let before = Floats::<S>::load(&before[lane..]);
                let error = (before - Floats::load(&after[lane..])).abs();
                differing += Floats::splat(1.0).zero_where(error.eq(0.0));
                max_error = max_error.max(error);
                errors += error * error;
                norms += before * before;
            }
            differing.store(&mut sums[0][lane..]);
            max_error.store(&mut sums[1][lane..]);
            errors.store(&mut sums[2][lane..]);
            norms.store(&mut sums[3][lane..]);
        }
        sums
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_path_gives_the_same_sums() {
        let before = Vec::from_iter((0..320).map(|index| (index * 37 % 101) as f32 / 7.0));
        let after = Vec::from_iter(before.iter().map(|value| value.round()));
        let expected = Distance::between(SimdPath::Scalar, &before, &after).unwrap();
        let differing = before.iter().zip(&after).filter(|(a, b)| a != b).count();
        assert_eq!(expected.differing as usize, differing);
        for path in SimdPath::available() {
            assert_eq!(Distance::between(path, &before, &after), Some(expected), "{path}");
        }
    }
}
