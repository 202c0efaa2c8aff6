//! The free fit: scales and trits are improved in turn until the scales settle.
//!
//! Groups need different numbers of rounds. A lane whose group has settled takes the next group at
//! once, so that no lane waits for the slowest.

use super::ridge::Moments;
use super::search::{Levels, trit};
use super::{GROUP, MOST_PLANES, Scales, WideSums, lanes, load_batch};
use crate::codec::simd::{Floats, Kernel, MAX_LANES, Simd};

const MOST_ROUNDS: u32 = 50;
/// Absolute, so very small weights stop early.
const LEAST_MOVE: f32 = 1e-4;

pub(super) struct Fit<'a, const PLANES: usize>(pub(super) &'a [f32]);

/// What a lane is working on.
#[derive(Clone, Copy)]
struct Task {
    group: usize,
    rounds: u32,
}

impl<const PLANES: usize> Kernel for Fit<'_, PLANES> {
    type Output = Vec<Scales>;

    #[inline(always)]
    fn run<S: Simd>(self) -> Vec<Scales> {
        let groups = self.0.as_chunks::<GROUP>().0;
        let mut scales = first_round::<S, PLANES>(self.0);
        let mut waiting = 0..groups.len();
        let mut tasks = [None::<Task>; MAX_LANES];
        // Weight `i` of the group in each lane, then weight `i + 1`.
        let mut weights = vec![0.0; GROUP * S::LANES];
        let mut lane_scales = [[0.0; MAX_LANES]; PLANES];
        loop {
            for (lane, task) in tasks[..S::LANES].iter_mut().enumerate() {
                let is_open = |&group: &usize| !has_settled::<PLANES>([1.0; 3], scales[group]);
                if task.is_none()
                    && let Some(group) = waiting.find(is_open)
                {
                    *task = Some(Task { group, rounds: 1 });
                    for (to, &weight) in weights.chunks_exact_mut(S::LANES).zip(&groups[group]) {
                        to[lane] = weight;
                    }
                }
                for (plane, to) in lane_scales.iter_mut().enumerate() {
                    to[lane] = task.map_or(0.0, |task| scales[task.group][plane]);
                }
            }
            if tasks[..S::LANES].iter().all(Option::is_none) {
                return scales;
            }
            let sums = S::enable(
                #[inline(always)]
                || Sums::of_nearest::<S>(&weights, &lane_scales),
            );
            for (lane, slot) in tasks[..S::LANES].iter_mut().enumerate() {
                let Some(Task { group, rounds }) = *slot else { continue };
                let better = sums.moments(lane).solve::<PLANES>();
                let is_done =
                    rounds + 1 == MOST_ROUNDS || has_settled::<PLANES>(scales[group], better);
                scales[group] = better;
                *slot = (!is_done).then_some(Task { group, rounds: rounds + 1 });
            }
        }
    }
}

/// The scales for planes that are each the signs of the weights.
#[inline(always)]
fn first_round<S: Simd, const PLANES: usize>(values: &[f32]) -> Vec<Scales> {
    let mut scales = Vec::with_capacity(values.len() / GROUP);
    let mut x = [Floats::<S>::zero(); GROUP];
    for batch in values.chunks(S::LANES * GROUP) {
        load_batch(batch, &mut x);
        let (mut signs, mut magnitudes) = (Floats::zero(), WideSums::default());
        for &x in &x {
            signs += x.abs().gt(0.0).select(Floats::splat(1.0), Floats::zero());
            magnitudes.add(x.abs());
        }
        for (signs, sum) in lanes(signs).into_iter().zip(magnitudes.0).take(batch.len() / GROUP) {
            let gram = [[signs.into(); MOST_PLANES]; MOST_PLANES];
            scales.push(Moments { gram, overlap: [sum; MOST_PLANES] }.solve::<PLANES>());
        }
    }
    scales
}

fn has_settled<const PLANES: usize>(before: Scales, after: Scales) -> bool {
    let moves = (0..PLANES).map(|plane| f64::from(after[plane]) - f64::from(before[plane]));
    moves.fold(0.0, |sum, step| sum + step * step).sqrt() < f64::from(LEAST_MOVE)
}

/// The [`Moments`] of every lane.
struct Sums<const PLANES: usize> {
    gram: [[[f32; MAX_LANES]; PLANES]; PLANES],
    overlap: [WideSums; PLANES],
}

impl<const PLANES: usize> Sums<PLANES> {
    /// For the trits that are nearest to `weights` at these scales.
    #[inline(always)]
    fn of_nearest<S: Simd>(weights: &[f32], lane_scales: &[[f32; MAX_LANES]; PLANES]) -> Self {
        let mut scales = [Floats::<S>::zero(); PLANES];
        for plane in 0..PLANES {
            scales[plane] = Floats::load(&lane_scales[plane]);
        }
        let levels = Levels::new(&scales);
        // Whole numbers up to 256, so `f32` holds them exactly.
        let mut gram = [[Floats::<S>::zero(); PLANES]; PLANES];
        let mut overlap = [WideSums::default(); PLANES];
        for weight in weights.chunks_exact(S::LANES) {
            let weight = Floats::load(weight);
            let code = levels.nearest(weight);
            for p in 0..PLANES {
                overlap[p].add(trit(code, p) * weight);
                for (q, sum) in gram[p].iter_mut().enumerate().skip(p) {
                    *sum += trit(code, p) * trit(code, q);
                }
            }
        }
        let mut sums = Self { gram: [[[0.0; MAX_LANES]; PLANES]; PLANES], overlap };
        for (to, from) in sums.gram.as_flattened_mut().iter_mut().zip(gram.as_flattened()) {
            from.store(to);
        }
        sums
    }

    fn moments(&self, lane: usize) -> Moments {
        let mut moments = Moments::default();
        for p in 0..PLANES {
            moments.overlap[p] = self.overlap[p].0[lane];
            for q in p..PLANES {
                moments.gram[p][q] = self.gram[p][q][lane].into();
            }
        }
        moments
    }
}
