//! Moves a run of codes that is no point of its grid to a neighbour that is.
//!
//! A pattern's neighbours are the points in the few nearest shells around it, ordered by distance
//! and then by index. The first with the least weighted error wins. Lists differ too much in length
//! to share a vector, so here, unlike everywhere else, the lanes work on one run at a time.

use std::sync::LazyLock;

use super::grids::{self, code, code_bits};
use crate::codec::simd::{Floats, Ints, MAX_LANES, Mask, Simd};

// Each is built when first used, in some milliseconds.
pub(super) static IQ1: LazyLock<Lattice<8>> = LazyLock::new(|| Lattice::new(&grids::IQ1, 3));
pub(super) static IQ2_XXS: LazyLock<Lattice<8>> =
    LazyLock::new(|| Lattice::new(&grids::IQ2_XXS, 2));
pub(super) static IQ2_XS: LazyLock<Lattice<8>> = LazyLock::new(|| Lattice::new(&grids::IQ2_XS, 2));
pub(super) static IQ2_S: LazyLock<Lattice<8>> = LazyLock::new(|| Lattice::new(&grids::IQ2_S, 1));
pub(super) static IQ3_XXS: LazyLock<Lattice<4>> =
    LazyLock::new(|| Lattice::new(&grids::IQ3_XXS, 2));
pub(super) static IQ3_S: LazyLock<Lattice<4>> = LazyLock::new(|| Lattice::new(&grids::IQ3_S, 3));

/// A grid of points with `D` codes each, and the neighbours of every other pattern.
pub(super) struct Lattice<const D: usize> {
    places: Vec<Place>,
    /// A pattern in the low half, and its rank in its list above. Each list is padded with its
    /// first entry to whole vectors.
    neighbours: Vec<[u32; MAX_LANES]>,
}

#[derive(Clone, Copy, Default)]
struct Place {
    /// Where the list starts; for a point of the grid, its index.
    start: u16,
    /// Zero for a point of the grid.
    len: u16,
}

type Costs<S, const D: usize> = [[Floats<S>; 8]; D];

/// A run in each lane, laid out for reading one lane at a time.
#[derive(Clone, Copy)]
pub(super) struct Run<const D: usize> {
    x: [[f32; MAX_LANES]; D],
    w: [[f32; MAX_LANES]; D],
}

impl<const D: usize> Run<D> {
    pub(super) const EMPTY: Self = Self { x: [[0.0; MAX_LANES]; D], w: [[0.0; MAX_LANES]; D] };

    #[inline(always)]
    pub(super) fn set<S: Simd>(&mut self, i: usize, x: Floats<S>, w: Floats<S>) {
        x.store(&mut self.x[i]);
        w.store(&mut self.w[i]);
    }
}

impl<const D: usize> Lattice<D> {
    pub(super) const TOP_CODE: i32 = if D == 8 { 2 } else { 7 };

    fn new(grid: &[u16], shells: usize) -> Self {
        let half_bits = code_bits::<D>() * D / 2;
        let [low, high] = [0, D / 2].map(|from| Self::half_distances(grid, from));
        let mut lattice =
            Self { places: vec![Place::default(); 1 << (2 * half_bits)], neighbours: Vec::new() };
        let mut distances = vec![0; grid.len()];
        for (high_half, high) in &high {
            for (low_half, low) in &low {
                for ((distance, low), high) in distances.iter_mut().zip(low).zip(high) {
                    *distance = low + high;
                }
                lattice.places[high_half << half_bits | low_half] =
                    lattice.add_place(grid, &distances, shells);
            }
        }
        lattice
    }

    /// Each half of a pattern, with its squared distance to that half of every point.
    fn half_distances(grid: &[u16], from: usize) -> Vec<(usize, Vec<u8>)> {
        let is_valid = |&half: &u16| (0..D).all(|i| code::<D>(half, i) <= Self::TOP_CODE as u8);
        let distance = |half, point| {
            (0..D / 2).map(|i| code::<D>(half, i).abs_diff(code::<D>(point, from + i)).pow(2)).sum()
        };
        (0..1 << (code_bits::<D>() * D / 2))
            .filter(is_valid)
            .map(|half| (half.into(), grid.iter().map(|&point| distance(half, point)).collect()))
            .collect()
    }

    fn add_place(&mut self, grid: &[u16], distances: &[u8], shells: usize) -> Place {
        // Distances below `floor` wrap to above all others.
        let least_from = |floor: u8| {
            floor + distances.iter().fold(u8::MAX, |least, d| least.min(d.wrapping_sub(floor)))
        };
        let mut reach = least_from(0);
        if reach == 0 {
            let index = distances.iter().take_while(|&&distance| distance != 0).count();
            return Place { start: index as u16, len: 0 };
        }
        for _ in 1..shells {
            reach = least_from(reach + 1);
        }
        let mut near: Vec<_> = distances.iter().zip(grid).filter(|&(&d, _)| d <= reach).collect();
        near.sort_by_key(|&(distance, _)| distance);

        let start = self.neighbours.len();
        self.neighbours.resize(start + near.len().div_ceil(MAX_LANES), [(*near[0].1).into(); _]);
        let list = self.neighbours[start..].as_flattened_mut();
        for (rank, &(_, &pattern)) in near.iter().enumerate() {
            list[rank] = (rank as u32) << 16 | u32::from(pattern);
        }
        Place { start: start.try_into().expect("the grids are fixed"), len: near.len() as u16 }
    }

    /// The indices of points of the grid.
    #[inline(always)]
    pub(super) fn indices<S: Simd>(&self, points: Ints<S>) -> Ints<S> {
        let mut lanes = points.to_array();
        for lane in &mut lanes[..S::LANES] {
            *lane = self.places[*lane as usize].start.into();
        }
        Ints::load(&lanes)
    }

    /// Snaps the `wanted` lanes of `patterns`, whose codes stand for `step * (code + base)`. Each
    /// list is searched a vector of neighbours at a time.
    pub(super) fn snap<S: Simd>(
        &self,
        run: &Run<D>,
        patterns: Ints<S>,
        wanted: Mask<S>,
        step: Floats<S>,
        base: Floats<S>,
    ) -> Ints<S> {
        S::enable(
            #[inline(always)]
            || {
                let mut patterns = patterns.to_array();
                let (steps, bases) = (step.bits().to_array(), base.bits().to_array());
                let mut off_grid = 0;
                for (lane, &pattern) in patterns[..S::LANES].iter().enumerate() {
                    off_grid |= u32::from(self.places[pattern as usize].len != 0) << lane;
                }
                off_grid &= wanted.bits();
                // Two short loops overlap better in the CPU than one long one.
                let mut found = [(Ints::zero(), Ints::zero()); MAX_LANES];
                for lane in lanes(off_grid) {
                    let (step, base) = (f32::from_bits(steps[lane]), f32::from_bits(bases[lane]));
                    let place = self.places[patterns[lane] as usize];
                    found[lane] = self.best_neighbours::<S>(place, run, lane, step, base);
                }
                for lane in lanes(off_grid) {
                    let (entries, errors) = found[lane];
                    let is_least = errors.eq(errors.least());
                    let first = is_least.select_ints(entries, Ints::splat(i32::MAX)).least();
                    patterns[lane] = first as u32 & 0xffff;
                }
                Ints::load(&patterns)
            },
        )
    }

    /// Snaps up to a vector's worth of trials at once, for codes that stand for `2 * code + 1`
    /// times each trial's scale.
    ///
    /// A run's pattern changes only now and then along a sweep. So here the lanes hold one run's
    /// trials, and each list is walked once for all the trials that share it.
    pub(super) fn snap_sweep<S: Simd>(
        &self,
        run: &Run<D>,
        patterns: &[Ints<S>],
        wanted: Mask<S>,
        scales: &[Floats<S>],
    ) -> [Ints<S>; MAX_LANES] {
        S::enable(
            #[inline(always)]
            || {
                let mut scale_bits = [Ints::zero(); MAX_LANES];
                for (bits, scale) in scale_bits.iter_mut().zip(scales) {
                    *bits = scale.bits();
                }
                let (mut sweeps, scales) = (transposed(patterns), transposed(&scale_bits));
                let mut costs = [[Floats::zero(); 8]; D];
                for lane in lanes(wanted.bits()) {
                    let (sweep, each) = (sweeps[lane], sweeps[lane].to_array());
                    let (mut pending, mut has_costs) = ((1u32 << patterns.len()) - 1, false);
                    while pending != 0 {
                        let pattern = each[pending.trailing_zeros() as usize % MAX_LANES];
                        let sharing = sweep.eq(pattern as i32);
                        pending &= !sharing.bits();
                        let place = self.places[pattern as usize];
                        if place.len == 0 {
                            continue;
                        }
                        if !std::mem::replace(&mut has_costs, true) {
                            Self::fill_costs(run, lane, scales[lane].as_floats(), &mut costs);
                        }
                        let best = self.cheapest(place, &costs);
                        sweeps[lane] = sharing.select_ints(best, sweeps[lane]);
                    }
                }
                transposed(&sweeps)
            },
        )
    }

    /// The error of each code for each value of one lane's run.
    #[inline(always)]
    fn fill_costs<S: Simd>(run: &Run<D>, lane: usize, scale: Floats<S>, costs: &mut Costs<S, D>) {
        for code in 0..Self::TOP_CODE as usize + 1 {
            let level = scale * (2 * code + 1) as f32;
            for (i, costs) in costs.iter_mut().enumerate() {
                let miss = level - run.x[i][lane];
                costs[code] = miss * run.w[i][lane] * miss;
            }
        }
    }

    #[inline(always)]
    fn cheapest<S: Simd>(&self, place: Place, costs: &Costs<S, D>) -> Ints<S> {
        let list = &self.neighbours[place.start.into()..].as_flattened()[..place.len.into()];
        let (mut best, mut least_error) = (Ints::splat(list[0] as i32), Floats::splat(f32::MAX));
        for &entry in list {
            let mut error = costs[0][usize::from(code::<D>(entry as u16, 0))];
            for (i, costs) in costs.iter().enumerate().skip(1) {
                error += costs[usize::from(code::<D>(entry as u16, i))];
            }
            best = error.lt(least_error).select_ints(Ints::splat(entry as i32), best);
            least_error = error.min(least_error);
        }
        best & 0xffff
    }

    /// The best entry that each lane saw, and its error's bits, which order like the errors.
    ///
    /// If every error overflows, which stops ggml, the first neighbour wins.
    #[inline(always)]
    fn best_neighbours<S: Simd>(
        &self,
        place: Place,
        run: &Run<D>,
        lane: usize,
        step: f32,
        base: f32,
    ) -> (Ints<S>, Ints<S>) {
        let list = self.neighbours[place.start.into()..].as_flattened();
        let (mut best, mut least_error) = (Ints::splat(list[0] as i32), Floats::splat(f32::MAX));
        for entries in list.chunks_exact(S::LANES).take(usize::from(place.len).div_ceil(S::LANES)) {
            let entries = Ints::<S>::load(entries);
            let mut error = Floats::zero();
            for i in 0..D {
                let miss = (code_at::<S, D>(entries, i) + base) * step - run.x[i][lane];
                error += miss * run.w[i][lane] * miss;
            }
            best = error.lt(least_error).select_ints(entries, best);
            least_error = error.min(least_error);
        }
        (best, least_error.bits())
    }
}

/// Lane `j` of vector `i` becomes lane `i` of vector `j`, for as many vectors as there are lanes.
#[inline(always)]
fn transposed<S: Simd>(vectors: &[Ints<S>]) -> [Ints<S>; MAX_LANES] {
    let mut rows = [[0; MAX_LANES]; MAX_LANES];
    for (row, vector) in rows[..S::LANES].iter_mut().zip(vectors) {
        *row = vector.to_array();
    }
    let rows = bytemuck::cast_slice(rows.as_flattened());
    let mut columns = [Ints::zero(); MAX_LANES];
    for i in 0..S::LANES.div_ceil(4) {
        for (k, column) in Floats::load_columns(&rows[4 * i..], MAX_LANES).iter().enumerate() {
            columns[4 * i + k] = column.bits();
        }
    }
    columns
}

/// The numbers of the bits that are set.
#[inline(always)]
fn lanes(mut bits: u32) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = (bits != 0).then_some(bits.trailing_zeros() as usize % MAX_LANES);
        bits &= bits.wrapping_sub(1);
        lane
    })
}

/// Code `i` of each lane's pattern.
#[inline(always)]
pub(super) fn code_at<S: Simd, const D: usize>(patterns: Ints<S>, i: usize) -> Floats<S> {
    (patterns >> (code_bits::<D>() * i) & ((1 << code_bits::<D>()) - 1)).to_floats()
}
