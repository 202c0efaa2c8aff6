//! The best codes for a group of the `iq1` types, before they are snapped to the grid.
//!
//! With the values sorted, two cuts decide every code. ggml tries each pair of cuts with each
//! shift. Here a rough sum first drops the pairs that are clearly worse than a good guess.

use bytemuck::{cast_slice, cast_slice_mut};

use super::IQ1_SHIFT;
use crate::codec::search::{Best, Sums};
use crate::codec::simd::{Floats, Ints, Mask, Simd};

const SHIFTS: [f32; 2] = [IQ1_SHIFT, -IQ1_SHIFT];

/// A group's best fit.
pub(super) struct Cuts<S> {
    pub(super) scale: Floats<S>,
    pub(super) patterns: [Ints<S>; 4],
    /// A bit for each run that is shifted down.
    pub(super) downs: Ints<S>,
    /// Whether anything fits at all.
    pub(super) is_found: Mask<S>,
}

/// One shift for all: each part's sums are differences of running sums.
pub(super) fn cut_whole<S: Simd>(x: &[Floats<S>; 32], w: &[Floats<S>; 32]) -> Cuts<S> {
    S::enable(
        #[inline(always)]
        || {
            let ranks = ranks(x);
            let below = running_sums::<S, 32, 33, 1>(x, w, &ranks);
            let mut choice = Choice::new();
            for &[low, high] in promising::<S, 33, 1, 2>(x, w, &below, &mut [[0; 2]; _]) {
                let [[l], [h], [all]] = [below[low as usize], below[high as usize], below[32]];
                let wx = [l.wx, h.wx - l.wx, all.wx - h.wx];
                let w = [l.w, h.w - l.w, all.w - h.w];
                for (down, b) in SHIFTS.into_iter().enumerate() {
                    let (a, c) = (b - 1.0, b + 1.0);
                    let lx = wx[0] * a + wx[1] * b + wx[2] * c;
                    let ll = w[0] * a * a + w[1] * b * b + w[2] * c * c;
                    choice.consider(Sums { lx, ll }, low, high, down * 0b1111);
                }
            }
            choice.cuts(&ranks)
        },
    )
}

/// A shift for each of two runs, which have running sums of their own.
///
/// Below a cut the level is one less. So a run's sum of `w * level * x` is that at the top level,
/// less the running sum at each cut, and likewise for `w * level * level`.
pub(super) fn cut_halves<S: Simd>(x: &[Floats<S>; 16], w: &[Floats<S>; 16]) -> Cuts<S> {
    S::enable(
        #[inline(always)]
        || {
            let ranks = ranks(x);
            let below = running_sums::<S, 16, 17, 2>(x, w, &ranks);
            let mut choice = Choice::new();
            for &[low, high] in promising::<S, 17, 2, 4>(x, w, &below, &mut [[0; 2]; _]) {
                let mut runs = [[Sums::zero(); 2]; 2];
                for (run, by_shift) in runs.iter_mut().enumerate() {
                    let (l, h) = (below[low as usize][run], below[high as usize][run]);
                    let all = below[16][run];
                    for (sums, b) in by_shift.iter_mut().zip(SHIFTS) {
                        let (a, c) = (b - 1.0, b + 1.0);
                        sums.lx = all.wx * c - (l.wx + h.wx);
                        sums.ll = all.w * c * c + l.w * (a * a - b * b) + h.w * (b * b - c * c);
                    }
                }
                for downs in [0b00, 0b10, 0b01, 0b11] {
                    let (first, second) = (runs[0][downs & 1], runs[1][downs >> 1]);
                    let sums = Sums { lx: first.lx + second.lx, ll: first.ll + second.ll };
                    choice.consider(sums, low, high, downs);
                }
            }
            choice.cuts(&ranks)
        },
    )
}

/// Each value's place in rising order. Equal values keep their order.
#[inline(always)]
fn ranks<S: Simd, const N: usize>(x: &[Floats<S>; N]) -> [Ints<S>; N] {
    let mut ranks = [Ints::zero(); N];
    for i in 0..N {
        let mut rank = Ints::splat(i as i32);
        for j in 0..i {
            let swap = x[i].lt(x[j]).then(-1);
            ranks[j] -= swap;
            rank += swap;
        }
        ranks[i] = rank;
    }
    ranks
}

#[derive(Clone, Copy)]
struct Moments<S> {
    wx: Floats<S>,
    w: Floats<S>,
}

/// Entry `i` has the sums over the `i` least values, apart for each of the group's `PARTS`. There
/// are `N + 1` places for `CUTS`.
#[inline(always)]
fn running_sums<S: Simd, const N: usize, const CUTS: usize, const PARTS: usize>(
    x: &[Floats<S>; N],
    w: &[Floats<S>; N],
    ranks: &[Ints<S>; N],
) -> [[Moments<S>; PARTS]; CUTS] {
    // A value's terms go to its own part. The others add a zero, which changes no sum.
    let mut sorted = [[[Floats::<S>::zero(); 2]; PARTS]; N];
    let cells = cast_slice_mut::<_, f32>(sorted.as_flattened_mut().as_flattened_mut());
    let mut wx = *x;
    for i in 0..N {
        wx[i] *= w[i];
    }
    let (wx, w, ranks) = (cast_slice::<_, f32>(&wx), cast_slice(w), cast_slice::<_, u32>(ranks));
    for i in 0..N {
        for lane in 0..S::LANES {
            let from = i * S::LANES + lane;
            let to = (ranks[from] as usize % N * PARTS + i * PARTS / N) * 2 * S::LANES + lane;
            (cells[to], cells[to + S::LANES]) = (wx[from], w[from]);
        }
    }
    let mut below = [[Moments { wx: Floats::zero(), w: Floats::zero() }; PARTS]; CUTS];
    for i in 0..N {
        for (part, &[wx, w]) in sorted[i].iter().enumerate() {
            let sums = below[i][part];
            below[i + 1][part] = Moments { wx: sums.wx + wx, w: sums.w + w };
        }
    }
    below
}

/// The pairs of cuts that may win in some lane, in ggml's order. `CHOICES` counts the ways to
/// shift.
#[inline(always)]
fn promising<'a, S: Simd, const CUTS: usize, const PARTS: usize, const CHOICES: usize>(
    x: &[Floats<S>],
    w: &[Floats<S>],
    below: &[[Moments<S>; PARTS]; CUTS],
    pairs: &'a mut [[u8; 2]; 1024],
) -> &'a [[u8; 2]] {
    let n = CUTS - 1;
    let bar = bar::<S, PARTS, CHOICES>(x, w, &below[n]);
    // A pair's `lx` and `ll * bar` are each a term of the low cut plus a term of the high one.
    let mut wx = [Floats::zero(); CUTS];
    let [mut lows, mut highs] = [[[Floats::zero(); CHOICES]; CUTS]; 2];
    let mut tops = [Floats::zero(); CHOICES];
    for part in 0..PARTS {
        for i in 0..CUTS {
            wx[i] += below[i][part].wx;
        }
        for downs in 0..CHOICES {
            let b = SHIFTS[downs >> part & 1];
            let (a, c, all) = (b - 1.0, b + 1.0, below[n][part]);
            tops[downs] += all.wx * c;
            let (low, high, top) = (bar * (a * a - b * b), bar * (c * c - b * b), bar * (c * c));
            for i in 0..CUTS {
                lows[i][downs] += below[i][part].w.mul_add(low, all.w * top);
                highs[i][downs] = below[i][part].w.mul_add(high, highs[i][downs]);
            }
        }
    }
    let mut len = 0;
    for low in 0..CUTS {
        let mut rests = tops;
        for rest in &mut rests {
            *rest -= wx[low];
        }
        for high in low..CUTS {
            let mut is_worse = Mask::splat(true);
            for downs in 0..CHOICES {
                let lx = rests[downs] - wx[high];
                is_worse &= lx.mul_add(lx, highs[high][downs]).lt(lows[low][downs]);
            }
            pairs[len % 1024] = [low as u8, high as u8];
            len += usize::from(!is_worse.all());
        }
    }
    &pairs[..len]
}

/// A gain that the winner exceeds by far more than all rounding, or NaN where sums may overflow or
/// underflow. Such a margin also keeps the pairs below it from deciding between those that tie.
///
/// It is that of a few steps of Lloyd's algorithm: round with a scale, and fit the scale again.
#[inline(always)]
fn bar<S: Simd, const PARTS: usize, const CHOICES: usize>(
    x: &[Floats<S>],
    w: &[Floats<S>],
    all: &[Moments<S>; PARTS],
) -> Floats<S> {
    let (mut total, mut energy) = (Floats::zero(), Floats::zero());
    for (&x, &w) in x.iter().zip(w) {
        total += w;
        energy = (w * x).mul_add(x, energy);
    }
    let mut scale = (energy / total).sqrt() * 1.25;
    let (mut middle, mut gain) = (Floats::zero(), Floats::zero());
    let len = x.len() / PARTS;
    for _ in 0..3 {
        let (low, high) = (scale.mul_add(-0.5, middle), scale.mul_add(0.5, middle));
        let mut sums = [Sums::zero(); CHOICES];
        for (part, all) in all.iter().enumerate() {
            // The weights of the levels -1 and 1, and `lx` before any shift.
            let [mut under, mut over, mut lx] = [Floats::zero(); 3];
            for i in part * len..(part + 1) * len {
                let down = x[i].lt(low).then(w[i].bits()).as_floats();
                let up = x[i].gt(high).then(w[i].bits()).as_floats();
                (under, over, lx) = (under + down, over + up, (up - down).mul_add(x[i], lx));
            }
            for (downs, sums) in sums.iter_mut().enumerate() {
                let b = SHIFTS[downs >> part & 1];
                sums.lx += all.wx.mul_add(b, lx);
                sums.ll += under * (1.0 - 2.0 * b) + over * (1.0 + 2.0 * b) + all.w * (b * b);
            }
        }
        for (downs, sums) in sums.iter().enumerate() {
            let trial = sums.lx / sums.ll;
            let is_better = (trial * sums.lx).gt(gain) & trial.gt(0.0);
            let shift = (SHIFTS[downs & 1] + SHIFTS[downs >> (PARTS - 1)]) / 2.0;
            scale = is_better.select(trial, scale);
            middle = is_better.select(trial * shift, middle);
            gain = is_better.select(trial * sums.lx, gain);
        }
    }
    let mut is_tame = Mask::splat(true);
    for size in [total, energy, total * energy] {
        is_tame &= size.gt(1e-28) & size.lt(1e28);
    }
    is_tame.select(gain - energy / 1024.0, Floats::splat(f32::NAN))
}

/// The best pair of cuts so far.
struct Choice<S> {
    best: Best<S>,
    /// A byte each for the two cuts, and then a bit for each run that is shifted down. It is -1
    /// until something fits.
    fields: Ints<S>,
}

impl<S: Simd> Choice<S> {
    #[inline(always)]
    fn new() -> Self {
        let best = Best { scale: Floats::zero(), gain: Floats::splat(-f32::MAX) };
        Self { best, fields: Ints::splat(-1) }
    }

    #[inline(always)]
    fn consider(&mut self, sums: Sums<S>, low: u8, high: u8, downs: usize) {
        let fields = Ints::splat(i32::from_le_bytes([low, high, downs as u8, 0]));
        self.fields = self.best.consider(sums).select_ints(fields, self.fields);
    }

    #[inline(always)]
    fn cuts(self, ranks: &[Ints<S>]) -> Cuts<S> {
        let Self { best, fields } = self;
        let (low, high) = ((fields & 0xff).to_floats(), (fields >> 8 & 0xff).to_floats());
        // Scales are stored without a sign, so a negative one mirrors the levels instead.
        let mirrored = best.scale.lt(0.0);
        let mut patterns = [Ints::zero(); 4];
        for (pattern, ranks) in patterns.iter_mut().zip(ranks.as_chunks::<8>().0) {
            for (i, rank) in ranks.iter().enumerate() {
                let (rank, one) = (rank.to_floats(), 1 << (2 * i));
                *pattern += low.le(rank).then(one) + high.le(rank).then(one);
            }
            *pattern = mirrored.select_ints(Ints::splat(0xaaaa) - *pattern, *pattern);
        }
        let downs = fields >> 16 ^ mirrored.then(0b1111);
        Cuts { scale: best.scale.abs(), patterns, downs, is_found: !fields.eq(-1) }
    }
}
