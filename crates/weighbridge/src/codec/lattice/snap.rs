//! Moves each run of codes that is no point of its grid to the first of its neighbours with the
//! least weighted error.
//!
//! An encoder asks for this at every scale of a sweep, but a run's pattern changes only two or three
//! times on the way, and the winning neighbour about as often. So one search is made for each
//! *stretch* of trials with the same pattern. It finds the winner of the first trial, in ggml's
//! arithmetic, and proves for how many more trials that stays the winner. What is left of the stretch
//! is searched again.
//!
//! Here a lane holds a search and not a block. Searches are sorted by their number of neighbours, so
//! that the lanes of a vector finish together.

use bytemuck::{cast_slice, cast_slice_mut};

use super::grids::code_bits;
use super::neighbours::{Lattice, MAX_NEIGHBOURS, Place};
use crate::codec::simd::{Floats, Ints, MAX_LANES, Mask, Simd};

/// How many runs of each block are snapped together, at most.
pub(super) const MAX_RUNS: usize = 16;
pub(super) const MAX_TRIALS: usize = 31;

/// Marks a point that its pattern was moved to.
pub(super) const SNAPPED: i32 = 1 << 16;

/// Where a trial's point is that of the trial before.
const REPEAT: i32 = -1;

/// A run in each lane. In trial `t`, its codes stand for `steps[t] * (code + base)`.
#[derive(Clone, Copy)]
pub(super) struct Run<'a, S, const D: usize> {
    pub(super) x: &'a [Floats<S>; D],
    pub(super) w: &'a [Floats<S>; D],
    pub(super) steps: &'a [Floats<S>],
    pub(super) base: Floats<S>,
    /// The other lanes keep their patterns.
    pub(super) wanted: Mask<S>,
}

/// One lane of one run, for the trials from `first` to before `end`.
#[derive(Clone, Copy)]
struct Stretch(u32);

impl Stretch {
    const FIRST: usize = 0;
    const END: usize = 5;
    const LANE: usize = 10;
    /// The pattern, until that is looked up. Then the number of the run.
    const REST: usize = 16;

    #[inline(always)]
    fn first(self) -> usize {
        (self.0 >> Self::FIRST) as usize & 31
    }

    #[inline(always)]
    fn lane(self) -> usize {
        (self.0 >> Self::LANE) as usize % MAX_LANES
    }

    #[inline(always)]
    fn run(self) -> usize {
        (self.0 >> Self::REST) as usize % MAX_RUNS
    }
}

/// A stretch, the place of its neighbours, and the bits of its first step and of its base.
type Search = [u32; 4];

/// Snaps runs, and keeps the memory for that between calls.
pub(super) struct Snapper<'a, S, const D: usize> {
    lattice: &'a Lattice<D>,
    /// Each lane of each run, with its values side by side and then its weights.
    rows: [[[[f32; D]; 2]; MAX_LANES]; MAX_RUNS],
    unsorted: Vec<Search>,
    queue: Vec<Search>,
    /// For each neighbour of the searches in hand, its error and its sum of `w * x * level`.
    rivals: Vec<[Floats<S>; 2]>,
}

impl<'a, S: Simd, const D: usize> Snapper<'a, S, D> {
    pub(super) fn new(lattice: &'a Lattice<D>) -> Self {
        let rows = [[[[0.0; D]; 2]; MAX_LANES]; MAX_RUNS];
        Self { lattice, rows, unsorted: Vec::new(), queue: Vec::new(), rivals: Vec::new() }
    }

    /// Turns the patterns of each run's trials into points.
    ///
    /// With several trials, a run's steps must be proportional to `1 / (origin + t)`, within three
    /// roundings, and `origin` must be positive.
    pub(super) fn snap(&mut self, runs: &[Run<S, D>], origin: f32, patterns: &mut [Ints<S>]) {
        let trials = patterns.len() / runs.len();
        assert!(runs.len() <= MAX_RUNS && trials <= MAX_TRIALS && S::LANES <= MAX_LANES);
        S::enable(
            #[inline(always)]
            || self.find_stretches(runs, trials, patterns),
        );
        S::enable(
            #[inline(always)]
            || {
                let mut done = 0;
                while done < self.queue.len() {
                    let count = S::LANES.min(self.queue.len() - done);
                    let mut searches = [self.queue[done]; MAX_LANES];
                    if count == S::LANES {
                        searches[..S::LANES].copy_from_slice(&self.queue[done..][..S::LANES]);
                    } else {
                        searches[..count].copy_from_slice(&self.queue[done..]);
                    }
                    done += count;
                    let (points, held) = self.search(&searches, origin);
                    let (points, held) = ((points | SNAPPED).to_array(), held.to_array());
                    let mut unfinished = 0u32;
                    let cells = cast_slice_mut::<_, u32>(patterns);
                    for (i, search) in searches[..count].iter().enumerate() {
                        let stretch = Stretch(search[0]);
                        let trial = stretch.run() * trials + stretch.first();
                        cells[trial * S::LANES + stretch.lane()] = points[i];
                        unfinished |= u32::from(held[i] != 0) << i;
                    }
                    while unfinished != 0 {
                        let i = unfinished.trailing_zeros() as usize % MAX_LANES;
                        unfinished &= unfinished - 1;
                        let [stretch, place, _, base] = searches[i];
                        let rest = Stretch(stretch + (held[i] << Stretch::FIRST));
                        let steps = cast_slice::<_, u32>(runs[rest.run()].steps);
                        let step = steps[rest.first() * S::LANES + rest.lane()];
                        self.queue.push([rest.0, place, step, base]);
                    }
                }
                for points in patterns.chunks_exact_mut(trials) {
                    let mut last = points[0];
                    for point in &mut points[1..] {
                        last = point.eq(REPEAT).select_ints(last, *point);
                        *point = last;
                    }
                }
            },
        );
    }

    /// Queues a search for each stretch that is off the grid, and leaves [`REPEAT`] within each.
    #[inline(always)]
    fn find_stretches(&mut self, runs: &[Run<S, D>], trials: usize, patterns: &mut [Ints<S>]) {
        let lanes: [u32; MAX_LANES] = std::array::from_fn(|lane| (lane as u32) << Stretch::LANE);
        let lanes = Ints::<S>::load(&lanes);
        let mut stretches = [0; MAX_LANES * MAX_TRIALS];
        let (mut found, mut counts) = (0, [0u16; MAX_NEIGHBOURS]);
        let mut longest = 0;
        for (k, (run, patterns)) in runs.iter().zip(patterns.chunks_exact_mut(trials)).enumerate() {
            let rows = cast_slice_mut(self.rows[k].as_flattened_mut().as_flattened_mut());
            for (i, values) in [run.x, run.w].into_iter().enumerate() {
                for (j, &words) in cast_slice(values).as_chunks().0.iter().enumerate() {
                    Ints::<S>::store_columns(words, &mut rows[4 * D * i + 16 * j..], 8 * D);
                }
            }

            let (mut last, mut first, mut len) = (patterns[0], lanes, 0);
            for (t, pattern) in (1..).zip(&mut patterns[1..]) {
                let ends = !pattern.eq(last) & run.wanted;
                let stretch = last << Stretch::REST | first | t << Stretch::END;
                len += ends.compress(stretch, &mut stretches[len..]);
                first = ends.select_ints(lanes | t << Stretch::FIRST, first);
                last = *pattern;
                *pattern = ends.select_ints(last, Ints::splat(REPEAT));
            }
            let stretch = last << Stretch::REST | first | (trials as i32) << Stretch::END;
            len += run.wanted.compress(stretch, &mut stretches[len..]);

            if self.unsorted.len() < found + len {
                self.unsorted.resize(2 * (found + len), [0; 4]);
            }
            let (steps, bases) = (cast_slice::<_, u32>(run.steps), run.base.bits().to_array());
            let unsorted = &mut self.unsorted[..];
            for &stretch in &stretches[..len] {
                let place = self.lattice.place(stretch >> Stretch::REST);
                let stretch = Stretch(stretch & 0xffff | (k as u32) << Stretch::REST);
                let step = steps[stretch.first() * S::LANES + stretch.lane()];
                unsorted[found] = [stretch.0, place.0, step, bases[stretch.lane()]];
                found += usize::from(place.len() != 0);
                longest |= place.len();
            }
        }

        // A counting sort, with the longest lists first.
        let unsorted = &self.unsorted[..found];
        for search in unsorted {
            counts[Place(search[1]).len()] += 1;
        }
        let mut before = 0;
        for count in counts[..=longest].iter_mut().rev() {
            before += std::mem::replace(count, before);
        }
        self.queue.resize(found, [0; 4]);
        let queue = &mut self.queue[..];
        for search in unsorted {
            let at = &mut counts[Place(search[1]).len()];
            queue[usize::from(*at)] = *search;
            *at += 1;
        }
        if self.rivals.len() < longest + 8 {
            self.rivals.resize(longest + 8, [Floats::zero(); 2]);
        }
    }

    /// Gives each search's winner, and for how many trials that holds, or zero for all of them.
    #[inline(always)]
    fn search(&mut self, searches: &[Search; MAX_LANES], origin: f32) -> (Ints<S>, Ints<S>) {
        let [stretch, place, step, base] = Floats::<S>::load_columns(cast_slice(searches), 4);
        let len = place.bits() & (MAX_NEIGHBOURS as i32 - 1);
        let longest = -(Ints::zero() - len).least() as usize;
        let len = len.to_floats();
        let [mut x, mut w, mut wx] = [[Floats::<S>::zero(); D]; 3];
        for (side, values) in [&mut x, &mut w].into_iter().enumerate() {
            for (j, values) in values.as_chunks_mut().0.iter_mut().enumerate() {
                *values = Floats::gather_columns(
                    #[inline(always)]
                    |i| {
                        let stretch = Stretch(searches[i][0]);
                        &self.rows[stretch.run()][stretch.lane()][side][4 * j..]
                    },
                );
            }
        }
        for i in 0..D {
            wx[i] = w[i] * x[i];
        }
        let mut lists = [self.lattice.list(Place(0)); MAX_LANES];
        for i in 0..S::LANES {
            lists[i] = self.lattice.list(Place(searches[i][1]));
        }

        let rivals = &mut self.rivals[..longest];
        let (mut best, mut best_lx) = (Ints::zero(), Floats::zero());
        let mut least = Floats::splat(f32::MAX);
        let mut rank = Floats::zero();
        for (chunk, rivals) in rivals.chunks_mut(8).enumerate() {
            let at = 8 * chunk % MAX_NEIGHBOURS;
            let pairs = Floats::<S>::gather_columns(
                #[inline(always)]
                |i| &lists[i][at..],
            );
            let mut points = [Ints::zero(); 8];
            for j in 0..4 {
                let halves = [pairs[j].bits(), pairs[j].bits() >> 16];
                let low = usize::from(cfg!(target_endian = "big"));
                (points[2 * j], points[2 * j + 1]) = (halves[low], halves[1 - low]);
            }
            if chunk == 0 {
                // If every error overflows, which stops ggml, the first neighbour wins.
                best = points[0];
            }
            for (rival, &point) in rivals.iter_mut().zip(&points) {
                let (mut error, mut lx) = (Floats::zero(), Floats::zero());
                for i in 0..D {
                    let level = level_at::<S, D>(point, i, 1.0, base);
                    let miss = level * step - x[i];
                    let cost = miss * w[i] * miss;
                    error = if i == 0 { cost } else { error + cost };
                    lx = wx[i].mul_add(level, lx);
                }
                let error = rank.lt(len).select(error, Floats::splat(f32::INFINITY));
                rank += 1.0;
                let is_better = error.lt(least);
                best = is_better.select(point.as_floats(), best.as_floats()).bits();
                best_lx = is_better.select(lx, best_lx);
                least = error.min(least);
                *rival = [error, lx];
            }
        }

        let first = (stretch.bits() >> Stretch::FIRST & 31).to_floats();
        let trials = (stretch.bits() >> Stretch::END & 31).to_floats() - first;
        if trials.le(1.0).all() {
            return (best & 0xffff, Ints::zero());
        }
        let growth = (first + origin).divides(1.0);
        let top = step * (base + Lattice::<D>::TOP_CODE as f32);
        let mut bound = Floats::zero();
        for i in 0..D {
            let reach = x[i].abs().mul_add(growth.mul_add(trials, 1.0), top);
            bound = (w[i] * reach + 1e-30).mul_add(reach, bound);
        }
        let line = least + bound.mul_add(1.0 / 131_072.0, 1e-36);
        let (mut close, mut fastest) = (Ints::zero(), Floats::zero());
        for &[error, lx] in &*rivals {
            let gap = error - line;
            close -= gap.le(0.0).then(-1);
            fastest = ((lx - best_lx) * gap.rough_inverse()).max(fastest);
        }
        let more = (fastest * step * growth).divides(0.499).min(trials).truncate();
        let held = (close.eq(1) & bound.lt(1e30)).then(more) + 1;
        (best & 0xffff, held.to_floats().lt(trials).then(held))
    }
}

/// `code * factor + base` for code `i` of each lane's pattern. That must need no rounding.
#[inline(always)]
pub(super) fn level_at<S: Simd, const D: usize>(
    patterns: Ints<S>,
    i: usize,
    factor: f32,
    base: Floats<S>,
) -> Floats<S> {
    let unit = 1 << (code_bits::<D>() * i);
    let code = patterns & unit * ((1 << code_bits::<D>()) - 1);
    code.to_floats().mul_add(factor / unit as f32, base)
}
