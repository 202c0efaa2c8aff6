//! The rules that a layout or a scheme sets for what its parts contain.

use super::elements::{Elements, Listing, Pages};
use super::pieces;
use crate::error::{Error, Result, require};
use crate::io::Scratch;
use crate::model::{Layout, Part, Quantization, Tensor, Type};

/// Reads the indices and the parameters of `tensor` and of its members, and no other data.
pub(crate) fn check_contents(tensor: &Tensor) -> Result<()> {
    tensor.members.iter().try_for_each(check_contents)?;
    match &tensor.layout {
        Layout::Paged { .. } => Pages::of(tensor)?.check()?,
        layout if layout.is_sparse() => Listing::of(tensor)?.check()?,
        _ => {}
    }
    check_parameters(tensor).map_err(|error| error.in_tensor(&tensor.name))
}

/// Hurray forbids the least and the greatest exponent byte, wherever they stand.
pub(crate) fn check_exponents(tensor: &Tensor) -> Result<()> {
    tensor.members.iter().try_for_each(check_exponents)?;
    if tensor.dtype != Type::F8_E8M0 || !tensor.is_plain() {
        return Ok(());
    }
    for_each_number(tensor.data()?, |value| match (value as f32).is_normal() {
        true => Ok(()),
        false => Err(Error::malformed(
            "hurray.exponent",
            "Hurray forbids the bytes 0x00 and 0xFF in f8_e8m0",
        )),
    })
    .map_err(|error| error.in_tensor(&tensor.name))
}

fn check_parameters(tensor: &Tensor) -> Result<()> {
    let is_legal: fn(f64) -> bool = match tensor.quantization {
        Some(Quantization::PerChannel { .. } | Quantization::PerBlock { .. }) => {
            |scale| scale.is_finite() && scale != 0.0
        }
        Some(Quantization::Nf4 { .. }) => |scale| scale.is_finite() && scale >= 0.0,
        Some(Quantization::Mxfp { .. }) => |scale| (scale as f32).is_normal(),
        _ => return Ok(()),
    };
    let scales = tensor.part(Part::SCALES)?;
    for_each_number(scales, |scale| {
        expect(is_legal(scale), "its scheme forbids one of its scales")
    })?;
    if let Some(Quantization::PerChannel { symmetric: false, .. }) = tensor.quantization {
        for_each_number(tensor.part(Part::ZEROS)?, |zero| {
            expect(tensor.dtype.holds_integer(zero as i32), "a zero point is outside its type")
        })?;
    }
    Ok(())
}

pub(crate) fn expect(holds: bool, problem: &str) -> Result<()> {
    require(holds, "quantization.values", problem)
}

pub(crate) fn for_each_number(part: &Part, mut visit: impl FnMut(f64) -> Result<()>) -> Result<()> {
    let stored = Elements::stored(part, part.count())?;
    for (start, count) in pieces(0..stored.len()) {
        let mut cells = Scratch::new(count * stored.width());
        stored.read(start, cells.bytes())?;
        stored.numbers(cells.bytes())?.into_iter().try_for_each(&mut visit)?;
    }
    Ok(())
}
