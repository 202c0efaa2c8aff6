//! What all block types share: the two traits that define one, and the loops that drive them.
//!
//! An encoder sees a batch of blocks, one to a lane: `x[i]` holds value `i` of each. So it is
//! written as for one block, and its sums keep their order at any vector width.

use std::marker::PhantomData;

use super::packing::Packer;
use super::simd::{self, Floats, Ints, Kernel, MAX_WIDE_LANES, Simd, SimdPath};

/// A type whose `BYTES` hold `N` values. `decode` must be `#[inline(always)]`.
pub(super) trait Decode<const N: usize, const BYTES: usize> {
    fn decode(block: &[u8; BYTES], out: &mut [f32; N]);
}

/// The way back. `encode` must be `#[inline(always)]`; `x` is finite and `out` starts as zeros.
pub(super) trait Encode<const N: usize, const BYTES: usize>: Decode<N, BYTES> {
    const WEIGHING: Weighing;
    /// See [`Kernel::WIDE`].
    const WIDE: bool = false;

    fn encode<S: Simd>(x: &[Floats<S>; N], weights: Option<&[Floats<S>; N]>, out: &mut Packer<S>);
}

/// How the importance of a column becomes the weight of one value's error.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Weighing {
    /// The encoder takes no weights.
    Ignored,
    /// The importance itself.
    Plain,
    /// `importance * sqrt(spread + x²)`, where the spread is the block's sum of squares, `times`
    /// one number and then `over` another. The order decides where it overflows.
    Block { times: f32, over: f32 },
    /// The same, with the row's mean square as the spread.
    Row,
}

impl Weighing {
    /// The spread is the mean square of a block of 256.
    pub(super) const MEAN_SQUARE: Self = Self::Block { times: 1.0, over: 256.0 };
    pub(super) const TWICE_MEAN_SQUARE: Self = Self::Block { times: 2.0, over: 256.0 };
}

/// An encoder's input had a NaN or an infinity.
#[derive(Debug, PartialEq)]
pub(super) struct NonFinite;

pub(super) fn decode<T: Decode<N, BYTES>, const N: usize, const BYTES: usize>(
    path: SimdPath,
    bytes: &[u8],
    out: &mut [f32],
) {
    simd::vectorized(
        path,
        #[inline(always)]
        || {
            for (block, out) in bytes.as_chunks().0.iter().zip(out.as_chunks_mut().0) {
                // Keeps the compiler vectorising within a block, not across blocks.
                T::decode(std::hint::black_box(block), out);
            }
        },
    );
}

/// With `importance`, `values` must be whole rows of its length, and that whole blocks.
pub(super) fn encode<T: Encode<N, BYTES>, const N: usize, const BYTES: usize>(
    path: SimdPath,
    values: &[f32],
    importance: Option<&[f32]>,
    out: &mut [u8],
) -> Result<(), NonFinite> {
    simd::dispatch(path, Batches::<T, N, BYTES> { values, importance, out, codec: PhantomData })
}

struct Batches<'a, T, const N: usize, const BYTES: usize> {
    values: &'a [f32],
    importance: Option<&'a [f32]>,
    out: &'a mut [u8],
    codec: PhantomData<T>,
}

impl<T: Encode<N, BYTES>, const N: usize, const BYTES: usize> Kernel for Batches<'_, T, N, BYTES> {
    type Output = Result<(), NonFinite>;
    const WIDE: bool = T::WIDE;

    #[inline(always)]
    fn run<S: Simd>(self) -> Self::Output {
        let mut rows = match self.importance {
            Some(importance) if T::WEIGHING != Weighing::Ignored => {
                Some((Rows::new(self.values, importance, T::WEIGHING), [Floats::zero(); N]))
            }
            _ => None,
        };
        let mut x = [Floats::<S>::zero(); N];
        let mut words = [Ints::zero(); BYTES];
        let words = &mut words[..BYTES / 4 + 1];
        // A last, short batch goes through these.
        let (mut padded, mut spare) = (Vec::new(), Vec::new());

        let outputs = self.out.chunks_mut(S::LANES * BYTES);
        for (mut values, out) in self.values.chunks(S::LANES * N).zip(outputs) {
            let is_short = values.len() < S::LANES * N;
            if is_short {
                padded.extend_from_slice(values);
                padded.resize(S::LANES * N, 0.0);
                spare.resize(S::LANES * BYTES, 0);
                values = &padded;
            }
            if !transpose(values, &mut x) {
                return Err(NonFinite);
            }
            let weights = match &mut rows {
                Some((rows, weights)) => {
                    rows.weigh(&x, weights);
                    Some(&*weights)
                }
                None => None,
            };
            let mut packer = Packer::new(words);
            T::encode(&x, weights, &mut packer);
            packer.store::<BYTES>(if is_short { &mut spare } else { out });
            if is_short {
                out.copy_from_slice(&spare[..out.len()]);
            }
        }
        Ok(())
    }
}

/// Gives each lane its block of `values`, and says whether all of them are finite.
#[inline(always)]
fn transpose<S: Simd, const N: usize>(values: &[f32], x: &mut [Floats<S>; N]) -> bool {
    let values = &values[..S::LANES * N];
    let mut largest = Ints::zero();
    for (i, x) in x.as_chunks_mut().0.iter_mut().enumerate() {
        *x = Floats::load_columns(&values[4 * i..], N);
        for x in x {
            largest = largest.max(x.abs().bits());
        }
    }
    largest.as_floats().is_finite().all()
}

/// Walks the rows block by block, to give each batch its weights.
struct Rows<'a> {
    rest: std::slice::ChunksExact<'a, f32>,
    importance: &'a [f32],
    weighing: Weighing,
    column: usize,
    mean_square: f32,
}

impl<'a> Rows<'a> {
    fn new(values: &'a [f32], importance: &'a [f32], weighing: Weighing) -> Self {
        let rest = values.chunks_exact(importance.len());
        Self { rest, importance, weighing, column: 0, mean_square: 0.0 }
    }

    /// Gives the first columns of the next blocks, and the mean squares of their rows.
    fn advance(
        &mut self,
        blocks: usize,
        block_len: usize,
    ) -> ([usize; MAX_WIDE_LANES], [f32; MAX_WIDE_LANES]) {
        let (mut columns, mut mean_squares) = ([0; MAX_WIDE_LANES], [0.0; MAX_WIDE_LANES]);
        for block in 0..blocks {
            if self.column == 0 && self.weighing == Weighing::Row {
                let row = self.rest.next().unwrap_or_default();
                let sum = row.iter().fold(0.0, |sum, x| sum + x * x);
                self.mean_square = sum / self.importance.len() as f32;
            }
            (columns[block], mean_squares[block]) = (self.column, self.mean_square);
            self.column += block_len;
            if self.column == self.importance.len() {
                self.column = 0;
            }
        }
        (columns, mean_squares)
    }

    fn weigh<S: Simd, const N: usize>(&mut self, x: &[Floats<S>; N], out: &mut [Floats<S>; N]) {
        let (columns, mean_squares) = self.advance(S::LANES, N);
        let blocks = self.importance.as_chunks::<N>().0;
        let blocks = columns.map(|column| &blocks[column / N]);
        S::enable(
            #[inline(always)]
            || {
                for (i, out) in out.as_chunks_mut().0.iter_mut().enumerate() {
                    *out = Floats::gather_columns(
                        #[inline(always)]
                        |lane| &blocks[lane][4 * i..],
                    );
                }
                let spread = match self.weighing {
                    Weighing::Ignored | Weighing::Plain => return,
                    Weighing::Block { times, over } => sum_of_squares(x) * times / over,
                    Weighing::Row => Floats::load(&mean_squares),
                };
                for (weight, &x) in out.iter_mut().zip(x) {
                    *weight *= (spread + x * x).sqrt();
                }
            },
        );
    }
}

#[inline(always)]
pub(super) fn sum<S: Simd>(x: &[Floats<S>]) -> Floats<S> {
    let mut sum = Floats::zero();
    for &x in x {
        sum += x;
    }
    sum
}

#[inline(always)]
pub(super) fn sum_of_squares<S: Simd>(x: &[Floats<S>]) -> Floats<S> {
    let mut sum = Floats::zero();
    for &x in x {
        sum += x * x;
    }
    sum
}

/// The weights that ggml's searches use where there is no importance.
#[inline(always)]
pub(super) fn squares<S: Simd, const N: usize>(x: &[Floats<S>; N]) -> [Floats<S>; N] {
    let mut squares = [Floats::zero(); N];
    for i in 0..N {
        squares[i] = x[i] * x[i];
    }
    squares
}

/// The greatest of zero and the values that are not NaN.
#[inline(always)]
pub(super) fn greatest<S: Simd>(x: &[Floats<S>]) -> Floats<S> {
    let mut greatest = Floats::zero();
    for &x in x {
        greatest = x.max(greatest);
    }
    greatest
}

/// The greatest magnitude of finite values.
#[inline(always)]
pub(super) fn magnitude<S: Simd>(x: &[Floats<S>]) -> Floats<S> {
    let mut magnitude = Ints::zero();
    for &x in x {
        magnitude = magnitude.max(x.abs().bits());
    }
    magnitude.as_floats()
}

/// The first value of the greatest magnitude, with its sign.
#[inline(always)]
pub(super) fn peak<S: Simd>(x: &[Floats<S>]) -> Floats<S> {
    let (mut peak, mut magnitude) = (Floats::zero(), Floats::zero());
    for &x in x {
        peak = x.abs().gt(magnitude).select(x, peak);
        magnitude = x.abs().max(magnitude);
    }
    peak
}

/// The least and the greatest value; of equal zeros, the first.
#[inline(always)]
pub(super) fn range<S: Simd>(x: &[Floats<S>]) -> (Floats<S>, Floats<S>) {
    let (mut least, mut greatest) = (x[0], x[0]);
    for &x in &x[1..] {
        (least, greatest) = (x.min(least), x.max(greatest));
    }
    (least, greatest)
}
