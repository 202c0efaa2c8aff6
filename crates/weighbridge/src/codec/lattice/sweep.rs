//! Fits groups of magnitudes to a grid of levels `2 * code + 1`.
//!
//! For each group: try a sweep of scales, snapping every run to the grid each time; keep the best
//! least-squares fit; and round once more with that fit's scale.

use super::grids::code_bits;
use super::nearest_odd;
use super::neighbours::Lattice;
use super::search::level_at;
use super::snap::{MAX_TRIALS, RUNS, Run, SNAPPED, Snapper, Trials};
use crate::codec::blocks::{greatest, magnitude};
use crate::codec::search::{Best, Sums, descend_unsigned};
use crate::codec::simd::{Floats, Ints, Mask, Simd};

/// What differs between the types' searches.
#[derive(Clone, Copy)]
pub(super) struct Recipe {
    pub(super) group: usize,
    /// Whether only seven signs of eight are stored.
    pub(super) even_signs: bool,
    /// A group with no magnitude this large is left as zeros.
    pub(super) negligible: f32,
    /// The sweep moves the peak by up to `reach` times `step`, each way.
    pub(super) reach: i8,
    pub(super) step: f32,
    pub(super) polish: Polish,
}

impl Recipe {
    fn trials(self) -> usize {
        2 * self.reach as usize + 1
    }
}

/// Which runs are rounded again with the best scale.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Polish {
    /// All. The sweep of this one type also starts from a fitted peak.
    All,
    /// Those that had to be snapped.
    Snapped,
    /// All, unless the best trial snapped none.
    AllIfAnySnapped,
}

/// A group has at least two runs.
const MAX_GROUPS: usize = RUNS / 2;

#[derive(Clone, Copy)]
pub(super) struct Fit<S> {
    pub(super) scale: Floats<S>,
    /// The lanes that are too small to fit. Their points mean nothing.
    pub(super) skipped: Mask<S>,
}

pub(super) struct Sweep<'a, S, const D: usize> {
    recipe: Recipe,
    snapper: Snapper<'a, S, D>,
    /// By group and trial, the distance between two levels.
    steps: [[Floats<S>; MAX_TRIALS]; MAX_GROUPS],
    trials: Trials<S>,
}

impl<'a, S: Simd, const D: usize> Sweep<'a, S, D> {
    const TOP_LEVEL: f32 = (2 * Lattice::<D>::TOP_CODE + 1) as f32;

    #[inline(always)]
    pub(super) fn new(lattice: &'a Lattice<D>, recipe: Recipe) -> Self {
        let (steps, trials) = ([[Floats::zero(); _]; _], [[Ints::zero(); _]; _]);
        Self { recipe, snapper: Snapper::new(lattice), steps, trials }
    }

    /// Fits the groups in [`RUNS`] runs. Gives a fit for each group, and a point for each run.
    #[inline(always)]
    pub(super) fn fit(
        &mut self,
        x: &[Floats<S>],
        w: &[Floats<S>],
    ) -> ([Fit<S>; MAX_GROUPS], [Ints<S>; RUNS]) {
        let recipe = self.recipe;
        let (n, runs_in_group, count) = (recipe.group, recipe.group / D, recipe.trials());
        let groups = RUNS / runs_in_group;
        let mut fits = [Fit { scale: Floats::zero(), skipped: Mask::splat(true) }; MAX_GROUPS];
        let mut roots = [[Floats::zero(); D]; RUNS];
        for (root, w) in roots.as_flattened_mut().iter_mut().zip(w) {
            *root = w.sqrt();
        }
        let fitted = (recipe.polish == Polish::All).then(|| fitted_scales(x, w));
        for g in 0..groups {
            fits[g] =
                self.round_trials(g, &x[g * n..][..n], fitted.as_ref().map(|scales| scales[g]));
        }
        let (x, w) = (x.as_chunks::<D>().0, w.as_chunks::<D>().0);
        let (base, wanted) = (Floats::splat(0.5), Mask::splat(false));
        let mut runs = [Run { x: &x[0], w: &roots[0], steps: &[], base, wanted }; RUNS];
        for (k, run) in runs.iter_mut().enumerate() {
            let g = k / runs_in_group;
            (run.x, run.w) = (&x[k], &roots[k]);
            (run.steps, run.wanted) = (&self.steps[g][..count], !fits[g].skipped);
        }
        let origin = Self::TOP_LEVEL / recipe.step - f32::from(recipe.reach);
        self.snapper.snap(&runs, origin, &mut self.trials);

        // Before any trial has won, only one type counts the runs as snapped.
        let untried = if recipe.polish == Polish::AllIfAnySnapped { SNAPPED } else { 0 };
        let mut points = [Ints::splat(untried); RUNS];
        let mut steps = [[Floats::zero()]; MAX_GROUPS];
        let mut polished = [Mask::splat(false); MAX_GROUPS];
        for (g, fit) in fits[..groups].iter_mut().enumerate() {
            let group = g * runs_in_group..(g + 1) * runs_in_group;
            let trials = &self.trials[group.clone()];
            let points = &mut points[group.clone()];
            let (own_x, own_w) = (&x[group.clone()], &w[group.clone()]);
            fit.scale = best_trial(own_x, own_w, trials, count, fit.scale, points);

            steps[g] = [fit.scale * 2.0];
            let density = fit.scale.divides(1.0);
            let mut all = Ints::zero();
            for &point in &*points {
                all |= point;
            }
            for (k, &point) in group.zip(&*points) {
                let marks = match recipe.polish {
                    Polish::All => Ints::splat(SNAPPED),
                    Polish::Snapped => point,
                    Polish::AllIfAnySnapped => all,
                };
                runs[k].wanted &= (marks & SNAPPED).eq(SNAPPED) & fit.scale.gt(0.0);
                polished[g] |= runs[k].wanted;
                self.trials[k][0] = pattern(&x[k], density);
            }
        }

        for (k, run) in runs.iter_mut().enumerate() {
            run.steps = &steps[k / runs_in_group];
        }
        self.snapper.snap(&runs, origin, &mut self.trials);
        for (g, fit) in fits[..groups].iter_mut().enumerate() {
            let mut sums = Sums::zero();
            for k in g * runs_in_group..(g + 1) * runs_in_group {
                points[k] = runs[k].wanted.select_ints(self.trials[k][0], points[k]);
                add_run(&mut sums, &x[k], &w[k], points[k]);
            }
            fit.scale = (polished[g] & sums.ll.gt(0.0)).select(sums.lx / sums.ll, fit.scale);
        }
        (fits, points)
    }

    /// Fills in the steps and patterns of group `g`. Gives the scale that stands if no trial fits.
    #[inline(always)]
    fn round_trials(&mut self, g: usize, x: &[Floats<S>], fitted: Option<Floats<S>>) -> Fit<S> {
        let (recipe, count) = (self.recipe, self.recipe.trials());
        let mut peak = greatest(x);
        let mut fit = Fit { scale: peak / Self::TOP_LEVEL, skipped: peak.lt(recipe.negligible) };
        if let Some(scale) = fitted {
            (fit.scale, peak) = (scale, scale * 3.0);
            fit.skipped |= peak.le(0.0);
        }
        let mut densities = [Floats::zero(); MAX_TRIALS];
        for (t, offset) in (-recipe.reach..=recipe.reach).enumerate() {
            densities[t] = peak.divides(Self::TOP_LEVEL + f32::from(offset) * recipe.step);
            self.steps[g][t] = densities[t].divides(1.0) * 2.0;
        }
        let densities = &densities[..count];
        let is_tame = (densities[count - 1] * magnitude(x)).is_tame();
        let is_tame = is_tame & peak.gt(1e-30) & peak.lt(1e30);
        let is_tame = (is_tame | fit.skipped).all();
        let floor = peak / Self::TOP_LEVEL;

        let runs = x.as_chunks::<D>().0;
        for (x, trials) in runs.iter().zip(&mut self.trials[g * runs.len()..]) {
            if is_tame {
                tame_patterns(x, floor, densities, trials);
            } else {
                for (trial, &density) in trials.iter_mut().zip(densities) {
                    *trial = pattern(x, density);
                }
            }
        }
        fit
    }
}

/// The scales of groups of 32 for the levels 0 to 4, with no grid.
fn fitted_scales<S: Simd>(x: &[Floats<S>], w: &[Floats<S>]) -> [Floats<S>; RUNS / 4] {
    let [x, w] = [x, w].map(|all| all.as_chunks::<32>().0.first_chunk().expect("runs are of 8"));
    descend_unsigned(x, w, 4, &mut [[bytemuck::Zeroable::zeroed(); _]; _])
}

/// The pattern of a run, with each value rounded alone.
#[inline(always)]
fn pattern<S: Simd, const D: usize>(x: &[Floats<S>; D], density: Floats<S>) -> Ints<S> {
    let mut pattern = Ints::zero();
    for (i, &x) in x.iter().enumerate() {
        pattern |= nearest_odd(density * x, Lattice::<D>::TOP_CODE) << (code_bits::<D>() * i);
    }
    pattern
}

/// A faster [`pattern`] for each density. Positions must be tame, and that of `floor` near 1.
#[inline(always)]
fn tame_patterns<S: Simd, const D: usize>(
    x: &[Floats<S>; D],
    floor: Floats<S>,
    densities: &[Floats<S>],
    patterns: &mut [Ints<S>],
) {
    // From 2²³ up, a float's low bits count its units. So adding a half less than that to half a
    // position, which `floor` keeps above a quarter, leaves the code there.
    const WHOLE: f32 = 8_388_608.0;
    let top = WHOLE.to_bits() as i32 + Lattice::<D>::TOP_CODE;
    let mut halves = *x;
    for half in &mut halves {
        *half = half.max(floor) * 0.5;
    }
    for (pattern, &density) in patterns.iter_mut().zip(densities) {
        let mut codes = Ints::zero();
        for (i, &half) in halves.iter().enumerate() {
            codes |= (density * half + (WHOLE - 0.5)).bits().min(top) << (code_bits::<D>() * i);
        }
        *pattern = codes & ((1 << (code_bits::<D>() * D)) - 1);
    }
}

/// Gives the scale of a group's best trial, and puts that trial's points in `points`.
#[inline(always)]
fn best_trial<S: Simd, const D: usize>(
    x: &[[Floats<S>; D]],
    w: &[[Floats<S>; D]],
    trials: &[[Ints<S>; MAX_TRIALS]],
    count: usize,
    scale: Floats<S>,
    points: &mut [Ints<S>],
) -> Floats<S> {
    S::enable(
        #[inline(always)]
        || {
            let mut sums = [Sums::zero(); MAX_TRIALS];
            let sums = &mut sums[..count];
            for ((x, w), trials) in x.iter().zip(w).zip(trials) {
                let (x, w) = (*x, *w);
                for (sums, &point) in sums.iter_mut().zip(trials) {
                    add_run(sums, &x, &w, point);
                }
            }
            let mut best = Best { scale, gain: Floats::zero() };
            for (t, &sums) in sums.iter().enumerate() {
                let better = best.consider(sums);
                for (point, trials) in points.iter_mut().zip(trials) {
                    *point = better.select_ints(trials[t], *point);
                }
            }
            best.scale
        },
    )
}

#[inline(always)]
fn add_run<S: Simd, const D: usize>(
    sums: &mut Sums<S>,
    x: &[Floats<S>; D],
    w: &[Floats<S>; D],
    point: Ints<S>,
) {
    for i in 0..D {
        let level = level_at::<S, D>(point, i, 2.0, Floats::splat(1.0));
        sums.lx += w[i] * x[i] * level;
        sums.ll += w[i] * level * level;
    }
}
