//! Bit planes to their values, and to and from the other formats' ways of holding a ternary matrix.

use half::f16;

use crate::codec;
use crate::decode::trits::{Codes, OFFSET_CODES, Trits};
use crate::decode::{PIECE, Values, pieces};
use crate::error::{Error, Result};
use crate::io::Scratch;
use crate::model::{Layout, Notes, Part, Quantization, ScaleForm, Tensor, Type, ZeroPoint, planes};

const TWOS_COMPLEMENT: Codes = [0b11, 0b00, 0b01];

/// The trits and the scale of a matrix in bit planes.
fn open(tensor: &Tensor) -> Result<(Trits, f32)> {
    let (Layout::BitPlanes, &[rows, columns]) = (&tensor.layout, tensor.shape()) else {
        let error = Error::unsupported("ternary.layout", "it is not a ternary matrix");
        return Err(error.in_tensor(&tensor.name));
    };
    Ok((Trits::of_planes(tensor, [rows, columns])?, planes::scale(tensor)?))
}

/// Hurray's form: `i2` with a scale for the whole tensor.
pub(crate) fn as_int2(tensor: &Tensor) -> Result<Tensor> {
    let (trits, scale) = open(tensor)?;
    let codes = tensor.with_data(trits.into_codes(Type::I2, TWOS_COMPLEMENT));
    Ok(Tensor { quantization: Some(Quantization::PerTensor { scale, zero: 0 }), ..codes })
}

/// zTensor's form: a group for each row, all with the one scale. The codes are unsigned with an
/// implied zero point, since the profile does not say when codes are signed.
pub(crate) fn as_groups(tensor: &Tensor) -> Result<Tensor> {
    let (trits, scale) = open(tensor)?;
    let (bits, data) = match trits.len().is_multiple_of(4) {
        true => (2, trits.into_codes(Type::U8, OFFSET_CODES)),
        false => {
            let bytes = trits.into_blocks(Type::U8, (1, 1), |trits, out| {
                out.iter_mut().zip(trits).for_each(|(code, trit)| *code = (trit + 1) as u8);
                Ok(())
            });
            (8, bytes)
        }
    };
    let scales = Values::from_fn(tensor.shape[0], move |_, out| {
        out.fill(scale);
        Ok(())
    });
    let mut grouped = tensor.with_data(data);
    grouped.parts.push(scales.into_part()?.with_role(Part::SCALES));
    grouped.quantization = Some(Quantization::Group {
        bits,
        axis: 1,
        group: tensor.row_len(),
        msb_first: false,
        scale: ScaleForm::F32,
        zero: ZeroPoint::Implied(1),
    });
    Ok(grouped)
}

/// ggml's form: `dtype` is `tq1_0` or `tq2_0`, whose scales are `f16`. Every block gets the scale,
/// one of zeros too, so that it survives in any matrix. `notes` says if it was rounded.
pub(crate) fn as_blocks(tensor: &Tensor, dtype: Type, notes: &mut Notes) -> Result<Tensor> {
    let (trits, scale) = open(tensor)?;
    let name = &tensor.name;
    if !tensor.row_len().is_multiple_of(256) {
        let message = format!("{dtype} needs rows of a multiple of 256, not {}", tensor.row_len());
        return Err(Error::refused("ternary.row_length", message).in_tensor(name));
    }
    let stored = f16::from_f32(scale);
    let is_lost = stored.is_infinite() || (stored == f16::ZERO && has_nonzero(&trits)?);
    if is_lost {
        let message = format!("its scale {scale:e} is outside the range of {dtype}'s f16 scales");
        return Err(Error::refused("ternary.scale_range", message).in_tensor(name));
    }
    if stored.to_f32() != scale {
        let rounded = stored.to_f32();
        notes.push(format!(
            "tensor '{name}': its scale {scale:e} is rounded to f16, as {rounded:e}"
        ));
    }
    let bytes = dtype.byte_len(256).unwrap_or(0) as usize;
    Ok(tensor.with_data(trits.into_blocks(dtype, (256, bytes), move |trits, out| {
        let mut values = Scratch::for_floats(trits.len());
        values.floats().iter_mut().zip(trits).for_each(|(value, &trit)| *value = trit.into());
        codec::encode(dtype, values.floats(), out)?;
        for block in out.chunks_mut(bytes) {
            block[bytes - 2..].copy_from_slice(&stored.to_le_bytes());
        }
        Ok(())
    })))
}

fn has_nonzero(trits: &Trits) -> Result<bool> {
    for (start, len) in pieces(0..trits.len()) {
        if trits.read(start, len, |trits| trits.iter().any(|&trit| trit != 0))? {
            return Ok(true);
        }
    }
    Ok(false)
}

/// A matrix in any of the forms above as bit planes. `None` for any other tensor, or if its values
/// are not just zero and one magnitude. Finding that out reads them, up to the first that is not.
pub(crate) fn as_planes(tensor: &Tensor) -> Result<Option<Tensor>> {
    let &[rows, columns @ 1..=u64::MAX] = tensor.shape() else { return Ok(None) };
    let Some(stated) = stated_scale(tensor)? else { return Ok(None) };
    let values = Values::of(tensor)?;
    let (mut found, mut scratch) = (0.0, Scratch::for_floats(PIECE));
    for (start, len) in pieces(0..values.len()) {
        let piece = &mut scratch.floats()[..len];
        values.read(start, piece)?;
        if found == 0.0 {
            found = piece.iter().find(|value| **value != 0.0).map_or(0.0, |value| value.abs());
        }
        let fits = |value: &f32| (*value == 0.0) | (value.abs() == found);
        if found.is_infinite() || !piece.iter().fold(true, |all, value| all & fits(value)) {
            return Ok(None);
        }
    }
    let scales = [found, stated.abs()].into_iter();
    let scale = scales.flat_map(planes::check_scale).next().unwrap_or(1.0);
    let trits = Trits::of_values(&tensor.name, [rows, columns], values, |values, trits| {
        for (trit, &value) in trits.iter_mut().zip(values) {
            *trit = i8::from(value > 0.0) - i8::from(value < 0.0);
        }
        Ok(())
    });
    let (name, shape) = (tensor.name.clone(), tensor.shape.clone());
    let ternary = planes::tensor(name, shape, trits.into_planes()?, planes::scale_part(scale));
    Ok(Some(Tensor { attributes: tensor.attributes.clone(), ..ternary }))
}

/// The first scale of a tensor in one of the forms above. A matrix of zeros has only this to keep.
fn stated_scale(tensor: &Tensor) -> Result<Option<f32>> {
    let mut scale = [1.0];
    match (tensor.quantization, tensor.dtype) {
        (Some(Quantization::PerTensor { scale, .. }), _) => return Ok(Some(scale)),
        (Some(Quantization::Group { .. }), _) | (None, Type::TQ1_0 | Type::TQ2_0)
            if tensor.elements() == 0 => {}
        (Some(Quantization::Group { .. }), _) => {
            let scales = tensor.part(Part::SCALES)?;
            if scales.dtype.is_float() {
                Values::of_part(scales, 1)?.read(0, &mut scale)?;
            }
        }
        (None, Type::TQ1_0 | Type::TQ2_0) => {
            let mut half = [0; 2];
            tensor.data()?.read_at(tensor.dtype.byte_len(256).unwrap_or(2) - 2, &mut half)?;
            scale = [f16::from_le_bytes(half).to_f32()];
        }
        _ => return Ok(None),
    }
    Ok(Some(scale[0]))
}
