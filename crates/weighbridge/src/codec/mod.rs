//! Codecs: the meaning of a type's bytes, to and from `f32`.
//!
//! Output depends only on input, never on the CPU. Bytes are little-endian and need no alignment.

mod plain;

use crate::error::{Error, Result};
use crate::model::Type;

/// Encodes `values` as `dtype` into `out`, whose length must be [`Type::byte_len`] of them.
pub fn encode(dtype: Type, values: &[f32], out: &mut [u8]) -> Result<()> {
    let encoder = encoder(dtype).ok_or_else(|| {
        Error::unsupported("codec.no_encoder", format!("values cannot be encoded as {dtype}"))
    })?;
    check_lengths(dtype, values.len(), out.len())?;
    if dtype.is_quantized() && !values.iter().all(|value| value.is_finite()) {
        return Err(Error::refused(
            "codec.non_finite",
            format!("{dtype} cannot hold NaN or infinity"),
        ));
    }
    encoder(values, out);
    Ok(())
}

/// Decodes `bytes` of `dtype` into `out`, which must have room for exactly their values.
pub fn decode(dtype: Type, bytes: &[u8], out: &mut [f32]) -> Result<()> {
    let decoder = decoder(dtype).ok_or_else(|| {
        Error::unsupported("codec.no_decoder", format!("{dtype} cannot be decoded to f32"))
    })?;
    check_lengths(dtype, out.len(), bytes.len())?;
    decoder(bytes, out);
    Ok(())
}

pub(crate) fn can_encode(dtype: Type) -> bool {
    encoder(dtype).is_some()
}

pub(crate) fn can_decode(dtype: Type) -> bool {
    decoder(dtype).is_some()
}

fn check_lengths(dtype: Type, values: usize, bytes: usize) -> Result<()> {
    match dtype.byte_len(values as u64) {
        Some(needed) if needed == bytes as u64 => Ok(()),
        _ => Err(Error::invalid(format!("{values} values of {dtype} are not {bytes} bytes"))),
    }
}

fn encoder(dtype: Type) -> Option<fn(&[f32], &mut [u8])> {
    Some(match dtype {
        Type::F64 => |values, out| plain::encode(values, out, |v| f64::from(v).to_le_bytes()),
        Type::F32 => |values, out| plain::encode(values, out, f32::to_le_bytes),
        Type::F16 => {
            |values, out| plain::encode(values, out, |v| half::f16::from_f32(v).to_le_bytes())
        }
        Type::BF16 => {
            |values, out| plain::encode(values, out, |v| half::bf16::from_f32(v).to_le_bytes())
        }
        Type::Q8_0 => |values, out| {
            for (x, block) in values.chunks_exact(32).zip(out.chunks_exact_mut(34)) {
                let d = x.iter().fold(0f32, |peak, v| peak.max(v.abs())) / 127.0;
                let inverse = if d == 0.0 { 0.0 } else { 1.0 / d };
                block[..2].copy_from_slice(&half::f16::from_f32(d).to_le_bytes());
                plain::encode(x, &mut block[2..], |v| [(v * inverse).round() as i8 as u8]);
            }
        },
        _ => return None,
    })
}

fn decoder(dtype: Type) -> Option<fn(&[u8], &mut [f32])> {
    Some(match dtype {
        Type::BOOL => |bytes, out| plain::decode(bytes, out, |[b]| f32::from(b != 0)),
        Type::U8 => |bytes, out| plain::decode(bytes, out, |[b]| f32::from(b)),
        Type::I8 => |bytes, out| plain::decode(bytes, out, |[b]| f32::from(b as i8)),
        Type::I32 => |bytes, out| plain::decode(bytes, out, |b| i32::from_le_bytes(b) as f32),
        Type::I64 => |bytes, out| plain::decode(bytes, out, |b| i64::from_le_bytes(b) as f32),
        Type::F64 => |bytes, out| plain::decode(bytes, out, |b| f64::from_le_bytes(b) as f32),
        Type::F32 => |bytes, out| plain::decode(bytes, out, f32::from_le_bytes),
        Type::F16 => {
            |bytes, out| plain::decode(bytes, out, |b| half::f16::from_le_bytes(b).to_f32())
        }
        Type::BF16 => {
            |bytes, out| plain::decode(bytes, out, |b| half::bf16::from_le_bytes(b).to_f32())
        }
        Type::Q8_0 => |bytes, out| {
            for (block, y) in bytes.chunks_exact(34).zip(out.chunks_exact_mut(32)) {
                let d = half::f16::from_le_bytes([block[0], block[1]]).to_f32();
                plain::decode(&block[2..], y, |[b]| f32::from(b as i8) * d);
            }
        },
        _ => return None,
    })
}
