//! Moves each run of codes that is no point of its grid to the best of its neighbours.
//!
//! An encoder asks for this at every scale of a sweep, but a run's pattern changes only two or
//! three times on the way, and the winning neighbour about as often. So one search is made for each
//! *stretch* of trials with the same pattern. If its winner does not last, the rest of the stretch
//! is searched again.
//!
//! Here a lane holds a search and not a block. Searches are sorted by their number of neighbours,
//! so that the lanes of a vector finish together.

use std::hint::black_box;
use std::slice;

use bytemuck::{cast_slice, cast_slice_mut};

use super::neighbours::{Lattice, MAX_SHORTLIST};
use super::search::{self, Row, Searches};
use crate::codec::simd::{Floats, Ints, MAX_LANES, Mask, Simd};

/// How many runs of each block are snapped together.
pub(super) const RUNS: usize = 16;
pub(super) const MAX_TRIALS: usize = 32;

/// Marks a point that its pattern was moved to.
pub(super) const SNAPPED: i32 = 1 << 16;

/// Stands for the point of the trial before.
const REPEAT: i32 = -1;

// A stretch is a word. Its low half numbers a lane of [`Trials`], that of its first trial. Its high
// half is the trial after its last.
const END: usize = 16;

/// By run and trial, a pattern or a point.
pub(super) type Trials<S> = [[Ints<S>; MAX_TRIALS]; RUNS];

/// A run in each lane. In trial `t`, its codes stand for `steps[t] * (code + base)`.
#[derive(Clone, Copy)]
pub(super) struct Run<'a, S, const D: usize> {
    pub(super) x: &'a [Floats<S>; D],
    pub(super) w: &'a [Floats<S>; D],
    pub(super) steps: &'a [Floats<S>],
    pub(super) base: Floats<S>,
    /// The other lanes keep the pattern of their first trial.
    pub(super) wanted: Mask<S>,
}

/// Stretches, each with the place of its pattern.
#[derive(Default)]
struct Queue {
    stretches: Vec<u32>,
    places: Vec<u32>,
    len: usize,
}

impl Queue {
    /// Makes room for `more`, and for a whole vector after that.
    #[inline(always)]
    fn reserve(&mut self, more: usize) {
        let needed = self.len + more + MAX_LANES;
        if self.stretches.len() < needed {
            self.stretches.resize(needed + 512, 0);
            self.places.resize(needed + 512, 0);
        }
    }

    /// Adds the lanes of `which`. There must be room.
    #[inline(always)]
    fn push<S: Simd>(&mut self, which: Mask<S>, stretches: Ints<S>, places: Ints<S>) {
        which.compress(stretches, &mut self.stretches[self.len..]);
        self.len += which.compress(places, &mut self.places[self.len..]);
    }

    /// Adds those of `other` whose shortlists have a length in `low..high`.
    #[inline(always)]
    fn extend<S: Simd>(&mut self, other: &Self, low: usize, high: usize) {
        let mut len = self.len;
        let padded = other.len.next_multiple_of(S::LANES);
        let (stretches, places) = (&mut self.stretches[..], &mut self.places[..]);
        let vectors = other.stretches[..padded].chunks_exact(S::LANES);
        for (stretch, place) in vectors.zip(other.places.chunks_exact(S::LANES)) {
            let place = Ints::<S>::load(place);
            let size = place & (MAX_SHORTLIST as i32 - 1);
            let fits = size.clamp(low as i32, high as i32 - 1).eq(size);
            fits.compress(Ints::load(stretch), &mut stretches[len..]);
            len += fits.compress(place, &mut places[len..]);
        }
        self.len = len;
        // With no neighbours, the lanes past the end fit no range.
        places[len..][..S::LANES].fill(0);
    }
}

/// Snaps runs, and keeps the memory for that between calls.
pub(super) struct Snapper<'a, S, const D: usize> {
    lattice: &'a Lattice<D>,
    rows: [[Row<D>; MAX_LANES]; RUNS],
    queue: Queue,
    spare: Queue,
    /// What the estimate left open, with patterns for places.
    doubts: Queue,
    rivals: Vec<[Floats<S>; 2]>,
}

impl<'a, S: Simd, const D: usize> Snapper<'a, S, D> {
    const LANE_BITS: usize = S::LANES.ilog2() as usize;
    const CELLS: usize = RUNS * MAX_TRIALS * S::LANES;

    #[inline(always)]
    pub(super) fn new(lattice: &'a Lattice<D>) -> Self {
        let (rows, (queue, spare, doubts)) =
            ([[[[0.0; D]; 2]; MAX_LANES]; RUNS], Default::default());
        Self { lattice, rows, queue, spare, doubts, rivals: Vec::new() }
    }

    /// Turns the pattern of each run and step into a point.
    ///
    /// With several steps, they must be proportional to `1 / (origin + t)` within a few roundings,
    /// `origin` must be from 1 to 100, `base` a half, and each pattern the run's values rounded.
    pub(super) fn snap(&mut self, runs: &[Run<S, D>; RUNS], origin: f32, trials: &mut Trials<S>) {
        S::enable(
            #[inline(always)]
            || {
                self.find_stretches(runs, origin, trials);
                self.sort();
            },
        );
        S::enable(
            #[inline(always)]
            || {
                let mut done = 0;
                while done < self.queue.len {
                    done += self.search(done, origin, trials);
                }
            },
        );
        S::enable(
            #[inline(always)]
            || {
                self.settle_doubts(runs, trials);
                for (run, points) in runs.iter().zip(trials) {
                    let mut last = points[0];
                    for point in &mut points[1..run.steps.len()] {
                        last = point.eq(REPEAT).select_ints(last, *point);
                        *point = last;
                    }
                }
            },
        );
    }

    /// Queues every stretch, and leaves [`REPEAT`] in all its trials but the first.
    #[inline(always)]
    fn find_stretches(&mut self, runs: &[Run<S, D>; RUNS], origin: f32, trials: &mut Trials<S>) {
        self.queue.len = 0;
        for (k, (run, patterns)) in runs.iter().zip(&mut *trials).enumerate() {
            let count = run.steps.len();
            let growth = 1.0 + count as f32 / origin;
            let columns = search::rows(run.x, run.w, run.steps[0], run.base, growth);
            let rows = cast_slice_mut(self.rows[k].as_flattened_mut().as_flattened_mut());
            for (j, &words) in cast_slice(columns.as_flattened()).as_chunks().0.iter().enumerate() {
                Ints::<S>::store_columns(words, &mut rows[16 * j..], 8 * D);
            }

            self.queue.reserve(count * S::LANES);
            let (stretches, mut len) = (&mut self.queue.stretches[..], self.queue.len);
            let mut cell = Ints::lane_numbers() + (k * MAX_TRIALS * S::LANES) as i32;
            let (mut last, mut first, mut end) = (patterns[0], cell, Ints::splat(1 << END));
            for pattern in &mut patterns[1..count] {
                let ends = !pattern.eq(last) & run.wanted;
                len += ends.compress(first | end, &mut stretches[len..]);
                (cell, end) = (cell + S::LANES as i32, end + (1 << END));
                first = first.max(ends.then(cell));
                last = *pattern;
                *pattern = last | (!ends).then(REPEAT);
            }
            self.queue.len = len + run.wanted.compress(first | end, &mut stretches[len..]);
        }
        let cells = &cast_slice::<_, u32>(trials.as_flattened())[..Self::CELLS];
        let Queue { stretches, places, len } = &mut self.queue;
        for (place, &stretch) in places.iter_mut().zip(&stretches[..*len]) {
            *place = self.lattice.place(cells[stretch as usize % Self::CELLS] as u16);
        }
        places[*len..][..S::LANES].fill(0);
    }

    /// Drops the stretches that are on the grid, and puts those with long shortlists first.
    #[inline(always)]
    fn sort(&mut self) {
        let bounds: &[usize] = match D {
            8 => &[MAX_SHORTLIST, 32, 22, 16, 12, 10, 8, 1],
            _ => &[MAX_SHORTLIST, 11, 8, 6, 4, 1],
        };
        self.spare.len = 0;
        self.spare.reserve(self.queue.len);
        self.spare.extend::<S>(&self.queue, 1, MAX_SHORTLIST);
        self.queue.len = 0;
        for range in bounds.windows(2) {
            self.queue.extend::<S>(&self.spare, range[1], range[0]);
        }
    }

    /// Searches a vector's worth of the queue from `at`, queues what is left of those stretches,
    /// and says how many they were.
    #[inline(always)]
    fn search(&mut self, at: usize, origin: f32, trials: &mut Trials<S>) -> usize {
        let count = S::LANES.min(self.queue.len - at);
        let is_used = Ints::lane_numbers().to_floats().lt(count as f32);
        let stretch = Ints::<S>::load(&self.queue.stretches[at..]);
        // The lanes past the end get no neighbours.
        let places = &mut self.queue.places[at..][..S::LANES];
        if count < S::LANES {
            places[count..].fill(0);
        }
        let (stretches, places) = (&self.queue.stretches[at..][..S::LANES], &*places);
        let place = Ints::<S>::load(places);

        let lanes = stretch & (S::LANES as i32 - 1);
        let run = stretch >> Self::LANE_BITS >> MAX_TRIALS.ilog2() as usize;
        let numbers = (run << MAX_LANES.ilog2() as usize | lanes).to_array();
        // Lanes are read faster from memory than from a vector.
        let numbers = black_box(&numbers);
        let mut row = [[Floats::zero(); D]; 2];
        for (j, columns) in row.as_flattened_mut().as_chunks_mut().0.iter_mut().enumerate() {
            *columns = Floats::gather_columns(
                #[inline(always)]
                |i| {
                    let row = &self.rows.as_flattened()[numbers[i] as usize % (RUNS * MAX_LANES)];
                    &row.as_flattened()[4 * j..]
                },
            );
        }
        let first = stretch >> Self::LANE_BITS & (MAX_TRIALS as i32 - 1);
        let left = (stretch >> END) - first;
        let searches = Searches { row, places, first: first.to_floats(), trials: left.to_floats() };
        let [patterns, points, held] =
            search::estimate(self.lattice, searches, origin, &mut self.rivals);

        let cells = &mut cast_slice_mut::<_, u32>(trials.as_flattened_mut())[..Self::CELLS];
        for (&stretch, &point) in stretches[..count].iter().zip(&(points | SNAPPED).to_array()) {
            cells[stretch as usize % Self::CELLS] = point;
        }
        self.doubts.reserve(0);
        self.doubts.push(is_used & held.eq(0), stretch, patterns);

        let held = held.max(1);
        let goes_on = is_used & !held.eq(left);
        self.queue.reserve(0);
        self.queue.push(goes_on, stretch + (held << Self::LANE_BITS), place);
        count
    }

    /// Decides the first trial of each stretch that is in doubt.
    #[inline(always)]
    fn settle_doubts(&mut self, runs: &[Run<S, D>; RUNS], trials: &mut Trials<S>) {
        let cells = cast_slice_mut::<_, u32>(trials.as_flattened_mut());
        let Queue { stretches, places: patterns, len } = &mut self.doubts;
        for (&stretch, &pattern) in stretches[..std::mem::take(len)].iter().zip(&*patterns) {
            let cell = stretch as usize % Self::CELLS;
            let (trial, lane) = (cell / S::LANES, cell % S::LANES);
            let (run, t) = (&runs[trial / MAX_TRIALS], trial % MAX_TRIALS);
            let own = |vector: &Floats<S>| cast_slice::<_, f32>(slice::from_ref(vector))[lane];
            let row = [run.x, run.w].map(|values| values.each_ref().map(own));
            let (step, base) = (own(&run.steps[t]), own(&run.base));
            let point = search::exact::<S, D>(self.lattice, pattern as u16, row, step, base);
            cells[cell] = u32::from(point) | SNAPPED as u32;
        }
    }
}
