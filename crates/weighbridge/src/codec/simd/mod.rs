//! One kernel for every instruction set.
//!
//! A kernel is generic over [`Simd`] and is written with [`Floats`], [`Ints`] and [`Mask`]. Every
//! operation gives each lane exactly what the one-lane backend gives, so output cannot depend on
//! the CPU. Nothing is fused and no sum crosses lanes. The exceptions, `mul_add` and
//! `rough_inverse`, are for results that are exact and for bounds that allow for the difference.
//!
//! The backends are private to this module, and only [`dispatch`] and [`vectorized`] name them,
//! after asking the CPU. That is why their operations are safe to call.
//!
//! Code gets an instruction set by being inlined into [`Simd::enable`]. So whatever touches vectors
//! is `#[inline(always)]`, closures too, and loops with `for`: what stays out of line is slow.

/// Lets a type be seen as its bytes. It must be `repr(C)` and hold nothing but lanes.
macro_rules! plain_lanes {
    ($type:ty $(where $parameter:ident)?) => {
        // SAFETY: lanes have no padding, and any bits are valid in them.
        unsafe impl$(<$parameter: Simd>)? bytemuck::Zeroable for $type {}
        // SAFETY: as above.
        unsafe impl$(<$parameter: Simd>)? bytemuck::Pod for $type {}
    };
}

/// Implements operations of [`Simd`] whose operands and result are all vectors.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! operations {
    ($($name:ident($($operand:ident),*) = $body:expr;)*) => {$(
        #[inline(always)]
        #[allow(clippy::missing_transmute_annotations, clippy::useless_transmute)]
        fn $name($($operand: Self),*) -> Self {
            // SAFETY: the CPU has the backend's instructions (see the module), and the transmutes
            // are between vector types of one size.
            unsafe {
                $(let $operand = std::mem::transmute($operand.0);)*
                Self(std::mem::transmute($body))
            }
        }
    )*};
}

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod lanes;
#[cfg(target_arch = "aarch64")]
mod neon;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod pair;
mod path;
mod scalar;

pub(super) use lanes::{Floats, Ints, Mask};
pub(crate) use path::SimdPath;

/// No backend has more lanes than this, unless its kernel is [`Kernel::WIDE`].
pub(super) const MAX_LANES: usize = 16;
pub(super) const MAX_WIDE_LANES: usize = 2 * MAX_LANES;

/// A vector of 32-bit lanes, which each operation reads as floats, integers or masks.
///
/// A mask's lane is all ones or all zeros. Memory operations panic on a slice that is too short.
/// A vector's own memory is its lanes, in order.
pub(super) trait Simd: bytemuck::Pod {
    const LANES: usize;
    /// Whether a loop with a long chain of operations for each value runs faster as two loops. A CPU
    /// keeps only so many operations waiting for their operands: splitting gains a tenth on Ice
    /// Lake, and loses a fifth on Zen 3, which stands for the CPUs that have only AVX2.
    const SPLITS_LOOPS: bool = false;

    /// Runs `body`, which must be `#[inline(always)]`, in a function compiled for this backend.
    fn enable<R>(body: impl FnOnce() -> R) -> R;

    fn splat(bits: u32) -> Self;
    fn load(from: &[u32]) -> Self;
    fn store(a: Self, to: &mut [u32]);
    /// Widens little-endian binary16 values.
    fn load_halves(from: &[u8]) -> Self;
    /// Rounds to little-endian binary16, ties to even.
    fn store_halves(a: Self, to: &mut [u8]);
    /// Lane `i` of the four results is the words of `row(i)`, in the CPU's byte order.
    fn gather_columns<'a>(row: impl Fn(usize) -> &'a [u8; 16]) -> [Self; 4];
    /// Stores the lanes of `mask` one after another, and then anything up to a whole vector.
    fn compress(mask: Self, a: Self, to: &mut [u32]) -> usize;
    /// Lane `i` of the four `words` becomes the 16 bytes at `to[i * stride]`.
    fn store_columns(words: [Self; 4], to: &mut [u8], stride: usize);

    fn add(a: Self, b: Self) -> Self;
    fn sub(a: Self, b: Self) -> Self;
    fn mul(a: Self, b: Self) -> Self;
    fn div(a: Self, b: Self) -> Self;
    fn sqrt(a: Self) -> Self;
    /// `a * b + c`, fused or not.
    fn mul_add(a: Self, b: Self, c: Self) -> Self;
    /// `1 / a` to ten bits, for magnitudes below 2¹²⁵. A subnormal may count as zero.
    fn rough_inverse(a: Self) -> Self;
    /// `if a < b { a } else { b }`, also for NaN and zeros.
    fn min(a: Self, b: Self) -> Self;
    /// `if a > b { a } else { b }`, also for NaN and zeros.
    fn max(a: Self, b: Self) -> Self;
    /// Ties go to even. Unspecified from 2²² up, as is the sign of a zero result.
    fn round(a: Self) -> Self;
    /// Rounds towards zero. Unspecified outside the range of `i32`.
    fn to_int(a: Self) -> Self;
    fn lt(a: Self, b: Self) -> Self;
    fn le(a: Self, b: Self) -> Self;
    fn eq(a: Self, b: Self) -> Self;

    fn to_float(a: Self) -> Self;
    fn int_add(a: Self, b: Self) -> Self;
    fn int_sub(a: Self, b: Self) -> Self;
    fn int_min(a: Self, b: Self) -> Self;
    fn int_max(a: Self, b: Self) -> Self;
    fn unsigned_min(a: Self, b: Self) -> Self;
    fn int_eq(a: Self, b: Self) -> Self;
    fn and(a: Self, b: Self) -> Self;
    fn or(a: Self, b: Self) -> Self;
    fn xor(a: Self, b: Self) -> Self;
    /// `count` is below 32.
    fn shift_left(a: Self, count: u32) -> Self;
    /// Shifts zeros in. `count` is below 32.
    fn shift_right(a: Self, count: u32) -> Self;
    /// The least of all lanes, as integers.
    fn least(a: Self) -> i32;
    /// Unspecified for an index past the table.
    fn lookup(table: &[u8; 16], index: Self) -> Self;

    fn select(mask: Self, yes: Self, no: Self) -> Self;
    /// Bit `i` is lane `i` of the mask.
    fn bitmask(mask: Self) -> u32;
}

/// Work that can run on any backend.
pub(super) trait Kernel {
    type Output;

    /// Whether to pair AVX-512's vectors too. That pays where each step waits for the last one.
    #[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
    const WIDE: bool = false;

    /// Must be `#[inline(always)]`.
    fn run<S: Simd>(self) -> Self::Output;
}

/// Runs `kernel` on the backend for `path`.
pub(super) fn dispatch<K: Kernel>(path: SimdPath, kernel: K) -> K::Output {
    assert!(path.is_available(), "this CPU has no {path}");
    match path {
        #[cfg(target_arch = "x86_64")]
        SimdPath::Avx2 => run_on::<pair::Pair<avx2::Avx2>, K>(kernel),
        #[cfg(target_arch = "x86_64")]
        SimdPath::Avx512 if K::WIDE => run_on::<pair::Pair<avx512::Avx512>, K>(kernel),
        #[cfg(target_arch = "x86_64")]
        SimdPath::Avx512 => run_on::<avx512::Avx512, K>(kernel),
        #[cfg(target_arch = "aarch64")]
        SimdPath::Neon => run_on::<pair::Pair<neon::Neon>, K>(kernel),
        _ => run_on::<scalar::Scalar, K>(kernel),
    }
}

fn run_on<S: Simd, K: Kernel>(kernel: K) -> K::Output {
    S::enable(
        #[inline(always)]
        || kernel.run::<S>(),
    )
}

/// Runs plain loops, in an `#[inline(always)]` closure, where the compiler can vectorise them.
///
/// Such loops wait on memory, so AVX-512 shares AVX2's copy.
pub(super) fn vectorized(path: SimdPath, body: impl FnOnce()) {
    assert!(path.is_available(), "this CPU has no {path}");
    match path {
        #[cfg(target_arch = "x86_64")]
        SimdPath::Avx2 | SimdPath::Avx512 => avx2::Avx2::enable(body),
        _ => body(),
    }
}
