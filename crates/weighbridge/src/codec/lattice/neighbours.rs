//! For each pattern of codes that is no point of its grid, the points that it may be snapped to.
//!
//! Those are the points in the few nearest shells around it, ordered by distance and then by index.
//!
//! Most of them lie behind another: each of that one's codes is the same, or on the way to it from
//! the pattern. While the pattern is the nearest in each code, such a point has no less error under
//! any weights, and comes later, so it never wins. The others make the pattern's *shortlist*.

use std::sync::LazyLock;

use super::grids::{self, code, code_bits};
use crate::codec::simd::{Ints, MAX_LANES, Simd};

// Each is built when first used, in some milliseconds.
pub(super) static IQ1: LazyLock<Lattice<8>> = LazyLock::new(|| Lattice::new(&grids::IQ1, 3));
pub(super) static IQ2_XXS: LazyLock<Lattice<8>> =
    LazyLock::new(|| Lattice::new(&grids::IQ2_XXS, 2));
pub(super) static IQ2_XS: LazyLock<Lattice<8>> = LazyLock::new(|| Lattice::new(&grids::IQ2_XS, 2));
pub(super) static IQ2_S: LazyLock<Lattice<8>> = LazyLock::new(|| Lattice::new(&grids::IQ2_S, 1));
pub(super) static IQ3_XXS: LazyLock<Lattice<4>> =
    LazyLock::new(|| Lattice::new(&grids::IQ3_XXS, 2));
pub(super) static IQ3_S: LazyLock<Lattice<4>> = LazyLock::new(|| Lattice::new(&grids::IQ3_S, 3));

/// Every shortlist is shorter than this.
pub(super) const MAX_SHORTLIST: usize = 256;
const MAX_START: usize = 1 << 18;

/// A grid of points with `D` codes each, and the neighbours of every other pattern.
pub(super) struct Lattice<const D: usize> {
    /// By pattern: where its shortlist starts, times [`MAX_SHORTLIST`], plus its length. A point of
    /// the grid has its index as the start, and no length.
    places: Box<[u32; 1 << 16]>,
    /// Each pattern and then its shortlist. The fixed sizes spare the searches all bounds checks.
    shortlists: Box<[u16; MAX_START + 2 * MAX_SHORTLIST]>,
    shortlists_len: usize,
    /// By pattern, its range of `neighbours`.
    ranges: Vec<[u32; 2]>,
    neighbours: Vec<u16>,
}

impl<const D: usize> Lattice<D> {
    pub(super) const TOP_CODE: i32 = if D == 8 { 2 } else { 7 };

    fn new(grid: &[u16], shells: usize) -> Self {
        let half_bits = code_bits::<D>() * D / 2;
        let [low, high] = [0, D / 2].map(|from| Self::half_distances(grid, from));
        let mut lattice = Self {
            places: zeros(),
            shortlists: zeros(),
            shortlists_len: 0,
            ranges: vec![[0; 2]; 1 << (2 * half_bits)],
            neighbours: Vec::new(),
        };
        let bars: Vec<_> = grid.iter().map(|&point| Self::bars(point)).collect();
        let mut distances = vec![0; grid.len()];
        for (high_half, high) in &high {
            for (low_half, low) in &low {
                for ((distance, low), high) in distances.iter_mut().zip(low).zip(high) {
                    *distance = low + high;
                }
                let pattern = high_half << half_bits | low_half;
                let near = nearest_shells(&distances, shells);
                if distances[near[0]] == 0 {
                    lattice.places[pattern] = (near[0] * MAX_SHORTLIST) as u32;
                } else {
                    lattice.add(pattern as u16, near.iter().map(|&i| (grid[i], bars[i])));
                }
            }
        }
        lattice.neighbours.extend([0; MAX_LANES]);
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

    /// A point's codes in unary. The bits in which two differ are the steps from one to the other.
    fn bars(point: u16) -> u32 {
        (0..D).map(|i| ((1 << code::<D>(point, i)) - 1) << (32 / D * i)).sum()
    }

    /// Lists the neighbours of `pattern`, which come with their bars.
    fn add(&mut self, pattern: u16, neighbours: impl Iterator<Item = (u16, u32)>) {
        let (first, start, origin) =
            (self.neighbours.len(), self.shortlists_len, Self::bars(pattern));
        let (mut ways, mut len) = ([0; MAX_SHORTLIST], 0);
        self.shortlists[start] = pattern;
        for (point, bars) in neighbours {
            self.neighbours.push(point);
            let way = bars ^ origin;
            if !ways[..len].iter().fold(false, |behind, shorter| behind | (shorter & !way == 0)) {
                ways[len] = way;
                len += 1;
                self.shortlists[start + len] = point;
            }
        }
        assert!(start < MAX_START && len < MAX_SHORTLIST, "the grids are fixed");
        self.shortlists_len += 1 + len;
        self.places[usize::from(pattern)] = (start * MAX_SHORTLIST + len) as u32;
        self.ranges[usize::from(pattern)] = [first as u32, self.neighbours.len() as u32];
    }

    #[inline(always)]
    pub(super) fn place(&self, pattern: u16) -> u32 {
        self.places[usize::from(pattern)]
    }

    /// The pattern at `place`, its shortlist, and whatever follows.
    #[inline(always)]
    pub(super) fn shortlist(&self, place: u32) -> &[u16] {
        &self.shortlists[place as usize / MAX_SHORTLIST % MAX_START..][..2 * MAX_SHORTLIST]
    }

    /// All the neighbours of `pattern`, followed by at least [`MAX_LANES`] others, and their
    /// number.
    #[inline(always)]
    pub(super) fn neighbours(&self, pattern: u16) -> (&[u16], usize) {
        let [first, end] = self.ranges[usize::from(pattern)];
        (&self.neighbours[first as usize..], (end - first) as usize)
    }

    /// The indices of points of the grid. Bits above a pattern's 16 are ignored.
    #[inline(always)]
    pub(super) fn indices<S: Simd>(&self, points: Ints<S>) -> Ints<S> {
        let mut lanes = points.to_array();
        for lane in &mut lanes[..S::LANES] {
            *lane = self.place(*lane as u16) / MAX_SHORTLIST as u32;
        }
        Ints::load(&lanes)
    }
}

/// The indices of the distances that have one of the few least values, nearest first. A distance of
/// zero comes alone.
fn nearest_shells(distances: &[u8], shells: usize) -> Vec<usize> {
    // Distances below `floor` wrap to above all others.
    let least_from = |floor: u8| {
        floor + distances.iter().fold(u8::MAX, |least, d| least.min(d.wrapping_sub(floor)))
    };
    let mut reach = least_from(0);
    if reach != 0 {
        for _ in 1..shells {
            reach = least_from(reach + 1);
        }
    }
    let mut near = Vec::with_capacity(MAX_SHORTLIST);
    for (chunk, distances) in distances.as_chunks::<8>().0.iter().enumerate() {
        let mut hits = u64::from_le_bytes(distances.map(|distance| u8::from(distance <= reach)));
        while hits != 0 {
            near.push(8 * chunk + hits.trailing_zeros() as usize / 8);
            hits &= hits - 1;
        }
    }
    near.sort_by_key(|&i| distances[i]);
    near
}

/// Pages that stay zero take no memory.
fn zeros<T: Copy + Default, const N: usize>() -> Box<[T; N]> {
    vec![T::default(); N].try_into().ok().expect("the length is right")
}
