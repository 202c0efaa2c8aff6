//! Codecs: the meaning of a type's bytes, to and from `f32`.
//!
//! Output depends only on input, never on the CPU or on how the values are split into calls. The
//! block encoders give ggml's bytes. Bytes are little-endian and need no alignment.

mod blocks;
mod distance;
mod feedback;
mod fp4;
mod iq4;
mod k_affine;
mod k_symmetric;
mod lattice;
mod low_rank;
mod minifloat;
mod overflow;
mod packing;
mod plain;
pub(crate) mod ptqtp;
pub(crate) mod runtime;
mod search;
mod simd;
mod squares;
mod table;
mod ternary;
#[cfg(test)]
mod tests;
mod uniform;

pub(crate) use self::feedback::{FEEDBACK_ROWS, Feedback};
pub(crate) use distance::Distance;
pub(crate) use low_rank::Product;
pub(crate) use overflow::check_range;
pub(crate) use simd::SimdPath;
pub(crate) use squares::{Squares, is_trusted};
use table::Encoder;

use crate::error::{Error, Result};
use crate::model::Type;

/// Encodes `values` as `dtype` into `out`, whose length must be [`Type::byte_len`] of them.
///
/// Block types refuse NaN and infinity, and `out` is then unspecified. Plain floats take anything.
/// Values too large for a type's binary16 scales give infinite scales, as they do in ggml.
/// Block types are fastest on a multiple of 32 blocks.
///
/// ```
/// use weighbridge::Type;
///
/// let values: Vec<f32> = (0..64).map(|i| i as f32 * 0.1 - 3.2).collect();
/// let (mut bytes, mut back) = ([0; 68], [0.0; 64]);
/// weighbridge::encode(Type::Q8_0, &values, &mut bytes)?;
/// weighbridge::decode(Type::Q8_0, &bytes, &mut back)?;
/// assert!(values.iter().zip(back).all(|(a, b)| (a - b).abs() < 0.02));
/// # Ok::<(), weighbridge::Error>(())
/// ```
pub fn encode(dtype: Type, values: &[f32], out: &mut [u8]) -> Result<()> {
    encode_on(SimdPath::current()?, dtype, values, None, out)
}

/// Like [`encode`], but spends precision on the columns that matter, as llama.cpp does with an
/// importance matrix.
///
/// `importance` has a finite number of at least zero for each column, and `values` is whole rows.
/// If all are zero, as for an expert that no token reached, the columns count alike.
/// A type with no choices to make, such as [`Type::Q8_0`], gives the same bytes as without it.
pub fn encode_weighted(
    dtype: Type,
    values: &[f32],
    importance: &[f32],
    out: &mut [u8],
) -> Result<()> {
    encode_on(SimdPath::current()?, dtype, values, Some(importance), out)
}

/// Decodes `bytes` of `dtype` into `out`, which must have room for exactly their values.
pub fn decode(dtype: Type, bytes: &[u8], out: &mut [f32]) -> Result<()> {
    decode_on(SimdPath::current()?, dtype, bytes, out)
}

/// Rounds a count of blocks or rows down to what fills the encoders' vectors, but not to zero.
pub(crate) fn whole_batches(count: usize) -> usize {
    let rounded = count - count % simd::MAX_WIDE_LANES;
    if rounded == 0 { count.max(1) } else { rounded }
}

pub(crate) fn can_encode(dtype: Type) -> bool {
    table::codec(dtype).is_some_and(|codec| codec.encode.is_some())
}

pub(crate) fn can_decode(dtype: Type) -> bool {
    table::codec(dtype).is_some()
}

/// Whether only [`encode_weighted`] can make this type. llama.cpp's mixes ask for more than this.
pub(crate) fn needs_importance(dtype: Type) -> bool {
    matches!(dtype, Type::IQ1_S | Type::IQ2_XXS | Type::IQ2_XS)
}

fn encode_on(
    path: SimdPath,
    dtype: Type,
    values: &[f32],
    importance: Option<&[f32]>,
    out: &mut [u8],
) -> Result<()> {
    let encoder = table::codec(dtype).and_then(|codec| codec.encode).ok_or_else(|| {
        Error::unsupported("codec.no_encoder", format!("values cannot be encoded as {dtype}"))
    })?;
    check_lengths(dtype, values.len(), out.len())?;
    check_importance(dtype, values.len(), importance)?;
    // With no weight on any column, every block would fit as well as zeros.
    let alike =
        importance.filter(|row| row.iter().all(|&x| x == 0.0)).map(|row| vec![1.0; row.len()]);
    let importance = alike.as_deref().or(importance);
    match encoder {
        Encoder::Cast(cast) => cast(path, values, out),
        Encoder::Blocks(encode) => encode(path, values, importance, out).map_err(|_| {
            Error::refused("codec.non_finite", format!("{dtype} cannot hold NaN or infinity"))
        })?,
    }
    Ok(())
}

fn decode_on(path: SimdPath, dtype: Type, bytes: &[u8], out: &mut [f32]) -> Result<()> {
    let codec = table::codec(dtype).ok_or_else(|| {
        Error::unsupported("codec.no_decoder", format!("{dtype} cannot be decoded to f32"))
    })?;
    check_lengths(dtype, out.len(), bytes.len())?;
    (codec.decode)(path, bytes, out);
    Ok(())
}

fn check_lengths(dtype: Type, values: usize, bytes: usize) -> Result<()> {
    let fault = match dtype.byte_len(values as u64) {
        Some(needed) if needed == bytes as u64 => return Ok(()),
        Some(needed) => format!("{values} values of {dtype} take {needed} bytes, not {bytes}"),
        None => format!("{values} values are no whole number of {dtype} blocks"),
    };
    Err(Error::invalid(fault).with_rule("codec.length"))
}

fn check_importance(dtype: Type, values: usize, importance: Option<&[f32]>) -> Result<()> {
    let Some(importance) = importance else {
        if needs_importance(dtype) {
            let fault = format!("{dtype} cannot be encoded without an importance matrix");
            return Err(Error::refused("codec.needs_importance", fault));
        }
        return Ok(());
    };
    let row = importance.len();
    let fault = if row == 0 || !values.is_multiple_of(row) {
        format!("{values} values are no whole number of rows of {row} importances")
    } else if dtype.byte_len(row as u64).is_none() {
        format!("a row of {row} importances is no whole number of {dtype} blocks")
    } else if !importance.iter().fold(true, |all, value| all & (0.0..=f32::MAX).contains(value)) {
        "an importance is negative, infinite or NaN".to_owned()
    } else {
        return Ok(());
    };
    Err(Error::invalid(fault).with_rule("codec.importance"))
}
