//! For each pattern of codes that is no point of its grid, the points that it may be snapped to.
//!
//! Those are the points in the few nearest shells around it, ordered by distance and then by index.

use std::sync::LazyLock;

use super::grids::{self, code, code_bits};
use crate::codec::simd::{Ints, Simd};

// Each is built when first used, in some milliseconds.
pub(super) static IQ1: LazyLock<Lattice<8>> = LazyLock::new(|| Lattice::new(&grids::IQ1, 3));
pub(super) static IQ2_XXS: LazyLock<Lattice<8>> =
    LazyLock::new(|| Lattice::new(&grids::IQ2_XXS, 2));
pub(super) static IQ2_XS: LazyLock<Lattice<8>> = LazyLock::new(|| Lattice::new(&grids::IQ2_XS, 2));
pub(super) static IQ2_S: LazyLock<Lattice<8>> = LazyLock::new(|| Lattice::new(&grids::IQ2_S, 1));
pub(super) static IQ3_XXS: LazyLock<Lattice<4>> =
    LazyLock::new(|| Lattice::new(&grids::IQ3_XXS, 2));
pub(super) static IQ3_S: LazyLock<Lattice<4>> = LazyLock::new(|| Lattice::new(&grids::IQ3_S, 3));

/// Every list is shorter than this.
pub(super) const MAX_NEIGHBOURS: usize = 512;

/// A grid of points with `D` codes each, and the neighbours of every other pattern.
pub(super) struct Lattice<const D: usize> {
    places: Vec<Place>,
    /// All the lists, and then room to read the longest one from the start of the last.
    neighbours: Vec<u16>,
}

/// Where a pattern's list starts, and its length below that. A point of the grid has its index as
/// the start, and no length.
#[derive(Clone, Copy)]
pub(super) struct Place(pub(super) u32);

impl Place {
    fn new(start: usize, len: usize) -> Self {
        assert!(len < MAX_NEIGHBOURS, "the grids are fixed");
        Self((start * MAX_NEIGHBOURS + len) as u32)
    }

    #[inline(always)]
    fn start(self) -> usize {
        self.0 as usize / MAX_NEIGHBOURS
    }

    #[inline(always)]
    pub(super) fn len(self) -> usize {
        self.0 as usize % MAX_NEIGHBOURS
    }
}

impl<const D: usize> Lattice<D> {
    pub(super) const TOP_CODE: i32 = if D == 8 { 2 } else { 7 };

    fn new(grid: &[u16], shells: usize) -> Self {
        let half_bits = code_bits::<D>() * D / 2;
        let [low, high] = [0, D / 2].map(|from| Self::half_distances(grid, from));
        let mut lattice =
            Self { places: vec![Place(0); 1 << (2 * half_bits)], neighbours: Vec::new() };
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
        lattice.neighbours.extend([0; MAX_NEIGHBOURS]);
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
            return Place::new(index, 0);
        }
        for _ in 1..shells {
            reach = least_from(reach + 1);
        }
        let mut near: Vec<_> = distances.iter().zip(grid).filter(|&(&d, _)| d <= reach).collect();
        near.sort_by_key(|&(distance, _)| distance);

        let place = Place::new(self.neighbours.len(), near.len());
        self.neighbours.extend(near.iter().map(|&(_, &point)| point));
        place
    }

    #[inline(always)]
    pub(super) fn place(&self, pattern: u32) -> Place {
        self.places[pattern as usize]
    }

    /// The list at `place`, and whatever follows it.
    #[inline(always)]
    pub(super) fn list(&self, place: Place) -> &[u16; MAX_NEIGHBOURS] {
        self.neighbours[place.start()..].first_chunk().expect("the lists are padded")
    }

    /// The indices of points of the grid. Bits above a pattern's 16 are ignored.
    #[inline(always)]
    pub(super) fn indices<S: Simd>(&self, points: Ints<S>) -> Ints<S> {
        let mut lanes = (points & 0xffff).to_array();
        for lane in &mut lanes[..S::LANES] {
            *lane = self.place(*lane).start() as u32;
        }
        Ints::load(&lanes)
    }
}
