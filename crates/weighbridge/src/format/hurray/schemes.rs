//! A descriptor's quantization record, both ways.

use super::wire::{self, Fields, Put};
use crate::error::{Error, Result, require};
use crate::model::{Part, Quantization, Tensor, Type};

const VERSION: u8 = 1;
const SYMMETRIC: u16 = 1;
const NO_BUFFER: u32 = u32::MAX;

pub(super) struct Scheme {
    pub(super) quantization: Quantization,
    pub(super) scale_type: Type,
    /// The numbers of the buffers of its scales and its zero points, as far as it has them.
    pub(super) buffers: Vec<u32>,
}

/// The record may have padding after it.
pub(super) fn parse(record: &[u8]) -> Result<Scheme> {
    const RULE: &str = "hurray.quantization";
    let mut fields = Fields::new(record, RULE);
    let (tag, version, flags) = (fields.get::<u8>()?, fields.get::<u8>()?, fields.get::<u16>()?);
    let symmetric = flags == SYMMETRIC && matches!(tag, 2 | 3);
    let is_known = (1..=5).contains(&tag) && version == VERSION && (flags == 0 || symmetric);
    require(is_known, RULE, "its quantization has an unknown scheme, version or flag")?;
    let quantization = match tag {
        1 => Quantization::PerTensor { scale: fields.get()?, zero: fields.get()? },
        2 => Quantization::PerChannel { axis: fields.get()?, symmetric },
        3 => Quantization::PerBlock { axis: fields.get()?, block: fields.get()?, symmetric },
        4 => Quantization::Nf4 { axis: fields.get()?, block: fields.get()? },
        _ => Quantization::Mxfp { axis: fields.get()?, block: fields.get()? },
    };
    let mut scale_type = if tag == 5 { Type::F8_E8M0 } else { Type::F32 };
    let mut buffers = fields.list(if tag == 1 { 0 } else { 1 })?;
    if tag == 1 {
        fields.reserved(4)?;
    } else if tag <= 3 {
        let zeros = fields.get::<u32>()?;
        require(symmetric == (zeros == NO_BUFFER), RULE, "its zero points contradict its flags")?;
        buffers.extend((!symmetric).then_some(zeros));
        scale_type = wire::type_of(fields.get()?)
            .ok_or_else(|| Error::malformed(RULE, "its scales have an unknown type"))?;
        fields.reserved(3)?;
    }
    Ok(Scheme { quantization, scale_type, buffers })
}

/// The scales go in buffer `first`, and any zero points in the next.
pub(super) fn encode(tensor: &Tensor, quantization: Quantization, first: u32) -> Result<Vec<u8>> {
    let start = |tag: u8, symmetric: bool| vec![tag, VERSION, symmetric.into(), 0];
    let affine = |symmetric: bool| -> Result<_> {
        let scale_tag = wire::tag_of(tensor.part(Part::SCALES)?.dtype).unwrap_or(0);
        Ok([first, if symmetric { NO_BUFFER } else { first + 1 }, scale_tag.into()])
    };
    Ok(match quantization {
        Quantization::PerTensor { scale, zero } => {
            start(1, false).put(scale).put(zero).put_zeros(4).clone()
        }
        Quantization::PerChannel { axis, symmetric } => {
            start(2, symmetric).put(axis).put_all(&affine(symmetric)?).clone()
        }
        Quantization::PerBlock { axis, block, symmetric } => {
            start(3, symmetric).put(axis).put(block).put_all(&affine(symmetric)?).clone()
        }
        Quantization::Nf4 { axis, block } => start(4, false).put_all(&[axis, block, first]).clone(),
        Quantization::Mxfp { axis, block } => {
            start(5, false).put_all(&[axis, block, first]).clone()
        }
        Quantization::Mx { .. } | Quantization::Group { .. } => {
            let message = format!("Hurray has no {} scheme like this one", quantization.name());
            return Err(Error::refused("hurray.quantization", message));
        }
    })
}
