//! `iq4_nl` and `iq4_xs`: groups of 32 with 16 unevenly spaced levels. `iq4_nl` gives each group a
//! binary16 scale; `iq4_xs` gives eight groups 6-bit multiples of one.

use super::blocks::{Decode, Encode, Weighing, peak, squares};
use super::packing::{Packer, expand, half_at, join, plane};
use super::search::{Best, NEGLIGIBLE, Sums};
use super::simd::{Floats, Ints, Simd};

/// From ggml.
const LEVELS: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

/// Each level's height above the lowest.
const HEIGHTS: [u8; 16] = {
    let mut heights = [0; 16];
    let mut i = 0;
    while i < 16 {
        heights[i] = LEVELS[i].abs_diff(LEVELS[0]);
        i += 1;
    }
    heights
};

type Group<S> = [Floats<S>; 32];

pub(super) struct Iq4Nl;
pub(super) struct Iq4Xs;

impl Decode<32, 18> for Iq4Nl {
    #[inline(always)]
    fn decode(block: &[u8; 18], out: &mut [f32; 32]) {
        decode_group(&block[2..], half_at(block, 0), out);
    }
}

impl Encode<32, 18> for Iq4Nl {
    const WEIGHING: Weighing = Weighing::Block { times: 2.0 / 32.0, over: 1.0 };

    #[inline(always)]
    fn encode<S: Simd>(x: &Group<S>, weights: Option<&Group<S>>, out: &mut Packer<S>) {
        let scale = fit(x, weights);
        out.half(0, scale);
        out.plane::<4, 16>(2, &codes(x, scale), 0);
    }
}

impl Decode<256, 136> for Iq4Xs {
    #[inline(always)]
    fn decode(block: &[u8; 136], out: &mut [f32; 256]) {
        let unit = half_at(block, 0);
        let counts = join(plane::<4, 1, 8>(&block[4..]), plane::<2, 1, 8>(&block[2..]), 4);
        for (g, out) in out.as_chunks_mut().0.iter_mut().enumerate() {
            decode_group(&block[8 + 16 * g..], unit * f32::from(counts[g] as i8 - 32), out);
        }
    }
}

impl Encode<256, 136> for Iq4Xs {
    const WEIGHING: Weighing = Weighing::Block { times: 2.0 / 256.0, over: 1.0 };

    #[inline(always)]
    fn encode<S: Simd>(
        x: &[Floats<S>; 256],
        weights: Option<&[Floats<S>; 256]>,
        out: &mut Packer<S>,
    ) {
        let groups = x.as_chunks().0;
        let (mut scales, mut counts) = ([Floats::zero(); 8], [Ints::zero(); 8]);
        for g in 0..8 {
            scales[g] = fit(&groups[g], weights.map(|weights| &weights.as_chunks().0[g]));
        }
        let unit = -peak(&scales) / 32.0;
        out.half(0, unit);
        for g in 0..8 {
            let count = (unit.inverse_or_zero() * scales[g]).nearest().clamp(-32, 31);
            out.plane::<4, 16>(8 + 16 * g, &codes(&groups[g], unit * count.to_floats()), 0);
            counts[g] = count + 32;
        }
        out.plane::<2, 1>(2, &counts, 4);
        out.plane::<4, 1>(4, &counts, 0);
    }
}

#[inline(always)]
fn decode_group(bytes: &[u8], scale: f32, out: &mut [f32; 32]) {
    let mut levels = plane::<4, 16, 32>(bytes);
    for level in &mut levels {
        *level = LEVELS[usize::from(*level & 15)] as u8;
    }
    expand(&levels, out, |level| scale * f32::from(level as i8));
}

/// The least-squares scale of the best of 16 roundings: the peak at 127, then at -134 to -120.
fn fit<S: Simd>(x: &Group<S>, weights: Option<&Group<S>>) -> Floats<S> {
    S::enable(
        #[inline(always)]
        || {
            let w = match weights {
                Some(weights) => weights,
                None => &squares(x),
            };
            let peak = peak(x);
            let first = sums(x, w, (peak / 127.0).divides(1.0));
            let mut best = Best { scale: first.scale(), gain: first.scale() * first.lx };
            let (far, near) = (peak.divides(-134.0), peak.divides(-120.0));
            let mut choices = [Choice::zero(); 32];
            for i in 0..32 {
                choices[i] =
                    Choice::between(x[i], w[i], nearest(far * x[i]).1, nearest(near * x[i]).1);
            }
            for position in -134i16..-119 {
                let (density, mut sums) = (peak.divides(position.into()), Sums::zero());
                for i in 0..32 {
                    let Choice { midpoint, below, above } = &choices[i];
                    let is_below = (density * x[i]).lt(*midpoint);
                    sums.lx += is_below.select(below.lx, above.lx);
                    sums.ll += is_below.select(below.ll, above.ll);
                }
                best.consider(sums);
            }
            best.scale.zero_where(peak.abs().lt(NEGLIGIBLE))
        },
    )
}

/// The two levels that one value can get, with its terms for each. The trials' densities differ by
/// a factor of 134 / 120, and neighbouring midpoints by 1.23 or more, so it crosses at most one.
#[derive(Clone, Copy)]
struct Choice<S> {
    midpoint: Floats<S>,
    below: Sums<S>,
    above: Sums<S>,
}

impl<S: Simd> Choice<S> {
    #[inline(always)]
    fn zero() -> Self {
        Self { midpoint: Floats::zero(), below: Sums::zero(), above: Sums::zero() }
    }

    #[inline(always)]
    fn between(x: Floats<S>, w: Floats<S>, one: Floats<S>, other: Floats<S>) -> Self {
        let (below, above) = (terms(x, w, one.min(other)), terms(x, w, one.max(other)));
        Self { midpoint: (one + other) * 0.5, below, above }
    }
}

#[inline(always)]
fn terms<S: Simd>(x: Floats<S>, w: Floats<S>, level: Floats<S>) -> Sums<S> {
    let weighted = w * level;
    Sums { lx: weighted * x, ll: weighted * level }
}

#[inline(always)]
fn sums<S: Simd>(x: &Group<S>, w: &Group<S>, density: Floats<S>) -> Sums<S> {
    let mut sums = Sums::zero();
    for i in 0..32 {
        let own = terms(x[i], w[i], nearest(density * x[i]).1);
        sums.lx += own.lx;
        sums.ll += own.ll;
    }
    sums
}

#[inline(always)]
fn codes<S: Simd>(x: &Group<S>, scale: Floats<S>) -> [Ints<S>; 32] {
    let density = scale.inverse_or_zero();
    let mut codes = [Ints::zero(); 32];
    for i in 0..32 {
        codes[i] = nearest(density * x[i]).0;
    }
    codes
}

/// The code and the level nearest to `position`. A tie goes up, and NaN to the top.
#[inline(always)]
fn nearest<S: Simd>(position: Floats<S>) -> (Ints<S>, Floats<S>) {
    // Cells 14 wide from -110.25 hold one midpoint each, at least 1.75 from their edges. So the cell
    // names two levels, and one comparison picks between them.
    let cell = (position * (1.0 / 14.0) + 110.25 / 14.0).min(14.0).max(0.0).truncate();
    let below = (cell.lookup(&HEIGHTS) + i32::from(LEVELS[0])).to_floats();
    let above = ((cell + 1).lookup(&HEIGHTS) + i32::from(LEVELS[0])).to_floats();
    let is_below = (position + position).lt(below + above);
    (cell + 1 + is_below.then(-1), is_below.select(below, above))
}
