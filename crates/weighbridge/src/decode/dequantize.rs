//! The values of tensors that keep their scales apart from their codes.
//!
//! Every scheme is `(code - zero) * scale`, with an exact subtraction and one `f32` product. They
//! differ in which scale an element takes.

use super::elements::{Elements, Pages};
use crate::decode::Values;
use crate::error::{Error, Result};
use crate::io::Scratch;
use crate::model::{Class, Layout, Order, Part, Quantization, ScaleForm, Tensor, Type, ZeroPoint};

/// The NormalFloat levels of QLoRA (Dettmers et al., 2023), as Hurray lists them.
#[rustfmt::skip]
pub(crate) const NF4_LEVELS: [f32; 16] = [
    -1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0,
    0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0,
];

/// Which parameter each element takes. An element's index is `[outer, along, inner]` around the
/// scheme's axis.
pub(crate) enum Grouping {
    /// By `outer * outer_step + along / block * block_step + inner * inner_step`.
    Blocks { len: u64, inner_len: u64, block: u64, steps: [u64; 3] },
    /// By the slot of its token.
    Slots { pages: Pages, token_len: u64 },
}

pub(crate) enum Parameter {
    Constant(f64),
    Stored(Elements),
}

fn ambiguous<T>(problem: &str) -> Result<T> {
    Err(Error::unsupported("quantization.ambiguous", format!("its format leaves open {problem}")))
}

pub(crate) fn dequantized(tensor: &Tensor, scheme: Quantization) -> Result<Values> {
    let (codes, grouping) = (codes(tensor, scheme)?, Grouping::of(tensor, scheme)?);
    let (scales, zeros) = (scales(tensor, scheme)?, zeros(tensor, scheme)?);
    let is_nf4 = matches!(scheme, Quantization::Nf4 { .. });
    if tensor.layout.is_sparse() && (is_nf4 || !matches!(zeros, Parameter::Constant(0.0))) {
        return ambiguous("whether its unlisted elements are zero as codes or as values");
    }
    let to_half = matches!(scheme, Quantization::Group { scale: ScaleForm::F16, .. })
        && tensor.part(Part::SCALES)?.dtype.bits() > Some(16);
    Ok(Values::from_fn(codes.len(), move |start, mut out| {
        let mut cells = Scratch::new(out.len() * codes.width());
        codes.read(start, cells.bytes())?;
        let mut numbers = codes.numbers(cells.bytes())?;
        if is_nf4 {
            numbers.iter_mut().for_each(|n| *n = NF4_LEVELS[*n as usize].into());
        }
        let (groups, lens) = grouping.runs(start, out.len())?;
        let mut numbers = numbers.into_iter();
        for ((scale, zero), len) in
            scales.at(&groups)?.into_iter().zip(zeros.at(&groups)?).zip(lens)
        {
            let scale = if to_half { half::f16::from_f64(scale).to_f32() } else { scale as f32 };
            let (run, rest) = out.split_at_mut(len);
            run.iter_mut()
                .zip(&mut numbers)
                .for_each(|(out, code)| *out = (code - zero) as f32 * scale);
            out = rest;
        }
        Ok(())
    }))
}

/// One code for each element, in row-major order.
pub(crate) fn codes(tensor: &Tensor, scheme: Quantization) -> Result<Elements> {
    match scheme {
        Quantization::Group { bits, msb_first, .. } => {
            unpacked(tensor.part(Part::DATA)?, bits, msb_first, tensor.elements())
        }
        _ => Elements::of(tensor),
    }
}

pub(crate) fn code_type(bits: u8, is_signed: bool) -> Type {
    match (bits, is_signed) {
        (2, false) => Type::U2,
        (2, true) => Type::I2,
        (4, false) => Type::U4,
        (4, true) => Type::I4,
        (_, false) => Type::U8,
        (_, true) => Type::I8,
    }
}

/// The codes in integer words, which are signed if the words are.
fn unpacked(words: &Part, bits: u8, msb_first: bool, len: u64) -> Result<Elements> {
    let dtype = code_type(bits, words.dtype.class() == Class::Signed);
    let codes = Elements::stored_from(words, dtype, 0, len)?;
    if !msb_first {
        return Ok(codes);
    }
    let last = u64::from(words.dtype.bits().unwrap_or(8) / u32::from(bits)) - 1;
    Ok(codes.rearranged(len, move |start, count| {
        Ok((start..start + count as u64).map(|position| position ^ last).collect())
    }))
}

pub(crate) fn scales(tensor: &Tensor, scheme: Quantization) -> Result<Parameter> {
    if let Quantization::PerTensor { scale, .. } = scheme {
        return Ok(Parameter::Constant(scale.into()));
    }
    let part = tensor.part(Part::SCALES)?;
    let dtype = if part.dtype == Type::U8 { Type::F8_E8M0 } else { part.dtype };
    Elements::stored_from(part, dtype, 0, part.count()).map(Parameter::Stored)
}

pub(crate) fn zeros(tensor: &Tensor, scheme: Quantization) -> Result<Parameter> {
    let count = scheme.scale_count(tensor);
    Ok(match (scheme, tensor.part(Part::ZEROS)) {
        (Quantization::PerTensor { zero, .. }, _) => Parameter::Constant(zero.into()),
        (Quantization::Group { zero: ZeroPoint::Implied(zero), .. }, _) => {
            Parameter::Constant(zero as f64)
        }
        (Quantization::Group { zero: ZeroPoint::Packed, bits, msb_first, .. }, Ok(words)) => {
            Parameter::Stored(unpacked(words, bits, msb_first, count)?)
        }
        (_, Ok(part)) => Parameter::Stored(Elements::stored(part, count)?),
        (_, Err(_)) => Parameter::Constant(0.0),
    })
}

impl Parameter {
    fn at(&self, groups: &[u64]) -> Result<Vec<f64>> {
        match self {
            Self::Constant(number) => Ok(vec![*number; groups.len()]),
            Self::Stored(stored) => {
                let mut cells = Scratch::new(groups.len() * stored.width());
                stored.gather(groups.iter().copied().zip(0..).collect(), cells.bytes())?;
                stored.numbers(cells.bytes())
            }
        }
    }
}

impl Grouping {
    pub(crate) fn of(tensor: &Tensor, scheme: Quantization) -> Result<Self> {
        let (Some(axis), 1..) = (scheme.axis(), tensor.elements()) else {
            return Ok(Self::Blocks {
                len: u64::MAX,
                inner_len: 1,
                block: u64::MAX,
                steps: [0; 3],
            });
        };
        let (len, inner_len) = (tensor.shape[axis], tensor.shape[axis + 1..].iter().product());
        let row_major = |block| (block, [len / block * inner_len, inner_len, 1]);
        let (block, steps) = match scheme {
            Quantization::PerBlock { .. } if matches!(tensor.layout, Layout::Paged { .. }) => {
                return Ok(Self::Slots { pages: Pages::of(tensor)?, token_len: inner_len });
            }
            Quantization::PerTensor { .. } | Quantization::PerChannel { .. } => (1, [0, 1, 0]),
            Quantization::PerBlock { block, .. }
            | Quantization::Nf4 { block, .. }
            | Quantization::Mxfp { block, .. } => {
                if may_pad_blocks(tensor, axis, block.into()) {
                    return ambiguous("whether its short last blocks are stored padded");
                }
                let blocks = len.div_ceil(block.into());
                (block.into(), [blocks * inner_len, 1, blocks])
            }
            Quantization::Mx { .. } if inner_len > 1 => {
                return ambiguous("the order of scales for blocks off the last axis");
            }
            Quantization::Group { group: 0, .. } => {
                let count = scheme.scale_count(tensor);
                match [len, tensor.elements() / len].map(|meant| meant == count) {
                    [true, true] if count > 1 => return ambiguous("which axis has the channels"),
                    [true, _] => (1, [0, 1, 0]),
                    [_, true] => row_major(len),
                    _ => row_major(1),
                }
            }
            Quantization::Mx { block, .. } | Quantization::Group { group: block, .. } => {
                row_major(block)
            }
        };
        Ok(Self::Blocks { len, inner_len, block, steps })
    }

    /// Cuts `count` elements from `start` on into runs that share a parameter: the parameters'
    /// numbers, and the runs' lengths.
    pub(crate) fn runs(&self, start: u64, count: usize) -> Result<(Vec<u64>, Vec<usize>)> {
        let end = start + count as u64;
        let slots = match self {
            Self::Slots { pages, token_len } => {
                pages.slots(start / token_len, end.div_ceil(*token_len))?
            }
            Self::Blocks { .. } => Vec::new(),
        };
        let (mut position, mut groups, mut lens) = (start, Vec::new(), Vec::new());
        while position < end {
            let (group, run) = match *self {
                Self::Slots { token_len, .. } => {
                    (slots[groups.len()], token_len - position % token_len)
                }
                Self::Blocks { len, inner_len, block, steps } => {
                    let (line, inner) = (position / inner_len, position % inner_len);
                    let (outer, along) = (line / len, line % len);
                    let run = match (inner_len, steps[2]) {
                        (1, _) => (block - along % block).min(len - along),
                        (_, 0) => inner_len - inner,
                        _ => 1,
                    };
                    (outer * steps[0] + along / block * steps[1] + inner * steps[2], run)
                }
            };
            let run = run.min(end - position);
            groups.push(group);
            lens.push(run as usize);
            position += run;
        }
        Ok((groups, lens))
    }
}

/// Hurray asks for short blocks to be stored at full size, but no layout has room for that. Whether
/// the buffer is large enough for it, in a place where it would move elements.
fn may_pad_blocks(tensor: &Tensor, axis: usize, block: u64) -> bool {
    let slower_axes = match &tensor.layout {
        Layout::RowMajor | Layout::Placed { order: Order::RowMajor, .. } => &tensor.shape[..axis],
        Layout::Placed { order: Order::ColumnMajor, .. } => &tensor.shape[axis + 1..],
        _ => return false,
    };
    let len = tensor.shape[axis];
    let padded =
        (tensor.elements() / len).saturating_mul(len.div_ceil(block).saturating_mul(block));
    !len.is_multiple_of(block)
        && slower_axes.iter().any(|&len| len > 1)
        && tensor.part(Part::DATA).is_ok_and(|data| data.count() >= padded)
}
