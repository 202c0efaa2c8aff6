//! The scales that best fit given trits: ridge regression, in `f64`.
//!
//! The first round's planes are all equal, so its rounding errors decide how they come apart.
//! That is why the order of every operation here is Fucina's.

use super::{MOST_PLANES, Scales};

const FIRST_RIDGE: f32 = 1e-8;
const LARGEST_RIDGE: f64 = 1.0;
const WORST_CONDITION: f64 = 1e6;

/// What the regression needs to know of one group.
#[derive(Default)]
pub(super) struct Moments {
    /// The dot product of each two planes. Only the upper triangle is read.
    pub(super) gram: [[f64; MOST_PLANES]; MOST_PLANES],
    /// The dot product of each plane with the weights.
    pub(super) overlap: [f64; MOST_PLANES],
}

/// A symmetric matrix's inverse, not yet divided.
struct Inverse {
    adjugate: [[f64; MOST_PLANES]; MOST_PLANES],
    determinant: f64,
    /// In the Frobenius norm.
    condition: f64,
}

impl Moments {
    pub(super) fn solve<const PLANES: usize>(&self) -> Scales {
        let mut ridge = f64::from(FIRST_RIDGE);
        if PLANES == 1 {
            return [(self.overlap[0] / (self.gram[0][0] + ridge)) as f32, 0.0, 0.0];
        }
        let invert = if PLANES == 2 { Self::invert_two } else { Self::invert_three };
        let mut inverse = invert(self, ridge);
        while inverse.condition > WORST_CONDITION && ridge < LARGEST_RIDGE {
            ridge = (ridge * 10.0).min(LARGEST_RIDGE);
            inverse = invert(self, ridge);
        }
        let mut scales = Scales::default();
        for (scale, row) in scales[..PLANES].iter_mut().zip(inverse.adjugate) {
            let sum = (0..PLANES).fold(0.0, |sum, plane| sum + row[plane] * self.overlap[plane]);
            *scale = (sum / inverse.determinant) as f32;
        }
        scales
    }

    fn invert_two(&self, ridge: f64) -> Inverse {
        let (a, b, d) = (self.gram[0][0] + ridge, self.gram[0][1], self.gram[1][1] + ridge);
        let determinant = a * d - b * b;
        let condition = (a * a + d * d + 2.0 * b * b) / determinant;
        Inverse { adjugate: [[d, -b, 0.0], [-b, a, 0.0], [0.0; 3]], determinant, condition }
    }

    fn invert_three(&self, ridge: f64) -> Inverse {
        let [[a, b, c], [_, d, e], [_, _, f]] = self.gram;
        let (a, d, f) = (a + ridge, d + ridge, f + ridge);
        let top = [d * f - e * e, e * c - b * f, b * e - d * c];
        let middle = [top[1], a * f - c * c, b * c - a * e];
        let adjugate = [top, middle, [top[2], middle[2], a * d - b * b]];
        let determinant = a * top[0] + b * top[1] + c * top[2];
        let norms = norm([[a, b, c], [b, d, e], [c, e, f]]) * norm(adjugate);
        Inverse { adjugate, determinant, condition: norms / determinant }
    }
}

/// The Frobenius norm of a symmetric matrix.
fn norm([[a, b, c], [_, d, e], [_, _, f]]: [[f64; 3]; 3]) -> f64 {
    (a * a + d * d + f * f + 2.0 * (b * b + c * c + e * e)).sqrt()
}
