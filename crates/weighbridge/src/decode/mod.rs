//! Reading any stored form as values, and values as blocks of a type. All of it is lazy.

pub(crate) mod contents;
pub(crate) mod dequantize;
pub(crate) mod elements;
mod encoded;
mod folded;
mod pieces;
pub(crate) mod trits;
mod values;

pub(crate) use contents::{check_contents, check_exponents};
pub(crate) use encoded::{Overflow, encodable_block};
pub(crate) use pieces::pieces;
pub(crate) use values::{PIECE, Values, from_rows};

use self::elements::Elements;
use crate::error::Result;
use crate::model::Tensor;

/// The elements of a tensor without quantization, as one row-major array of its own type.
pub(crate) fn densified(tensor: &Tensor) -> Result<Tensor> {
    Ok(tensor.with_data(Elements::of(tensor)?.into_part()?))
}
