//! MXFP4 as gpt-oss stores it: `NAME_blocks` of 32 E2M1 numbers, low nibble first, and
//! `NAME_scales` with one E8M0 exponent for each block.
//!
//! Blocks run along the inputs. The unquantized checkpoint has its stacks of experts the other way
//! round, with the outputs last.
//!
//! DeepSeek V4 has the same bytes as a matrix `NAME.weight`, with the exponents in `NAME.scale`.

use std::ops::Mul;

use super::blocks::by_group;
use super::codes::{E2M1, E2M1_LEVELS, bytes_as, nibbles};
use super::{Joined, Stored, misfit, missing};
use crate::decode::from_rows;
use crate::error::Result;
use crate::io::Scratch;
use crate::model::{Fill, Inputs, Part, Stretch, Tensor, Type};
use crate::ops::transpose;

const BLOCK: u64 = 32;
const PACKED_BYTES: usize = 16;
const GGML_BYTES: usize = 17;

/// The ends of the two names: in Hugging Face's checkpoint, and in OpenAI's own.
const NAMES: [(&str, &str); 2] = [("_blocks", "_scales"), (".blocks", ".scales")];

pub(super) fn join(stored: &Stored<'_>, blocks: &Tensor) -> Result<Option<Joined>> {
    if let Some(scales) = scales_of_matrix(stored, blocks) {
        let fits = match (blocks.shape.as_slice(), scales.shape.as_slice()) {
            (&[rows, bytes], &[scale_rows, count]) => {
                rows == scale_rows && count.checked_mul(PACKED_BYTES as u64) == Some(bytes)
            }
            _ => false,
        };
        return joined(stored, &blocks.name, [blocks, scales], fits, false).map(Some);
    }
    let ends = NAMES.iter().find_map(|(end, other)| Some((blocks.name.strip_suffix(end)?, other)));
    let (Some((name, &scales_end)), Type::U8, &[.., _, 16]) =
        (ends, blocks.dtype, blocks.shape.as_slice())
    else {
        return Ok(None);
    };
    let scales_name = format!("{name}{scales_end}");
    let scales = stored.model.get(&scales_name).ok_or_else(|| missing("MXFP4", &scales_name))?;
    let fits = scales.shape == blocks.shape[..blocks.shape.len() - 1];
    let is_turned = scales_end == "_scales" && scales.shape.len() == 3;
    joined(stored, name, [blocks, scales], fits, is_turned).map(Some)
}

/// Only the config tells such a matrix from one of 8-bit integers with a scale for each 16.
fn scales_of_matrix<'a>(stored: &Stored<'a>, matrix: &Tensor) -> Option<&'a Tensor> {
    let settings = stored.settings;
    let is_packed = matches!(matrix.dtype, Type::I8 | Type::U8)
        && (settings.model_type.as_deref() == Some("deepseek_v4")
            || settings.says("expert_dtype", "fp4"));
    let module = matrix.name.strip_suffix(".weight").filter(|_| is_packed)?;
    stored.model.get(&format!("{module}.scale"))
}

/// `fits` says whether there is one scale for each block, and `is_turned` whether the unquantized
/// weight has its outputs last.
fn joined(
    stored: &Stored<'_>,
    name: &str,
    [blocks, scales]: [&Tensor; 2],
    fits: bool,
    is_turned: bool,
) -> Result<Joined> {
    let (true, Type::U8 | Type::F8_E8M0, [outer @ .., count]) =
        (fits, scales.dtype, scales.shape.as_slice())
    else {
        return Err(misfit("MXFP4", &[blocks, scales]));
    };
    let shape = [outer, &[count.saturating_mul(BLOCK)]].concat();
    let weight = if stored.as_ggml_blocks {
        let repacked = Repacked { blocks: blocks.data()?.clone(), scales: scales.data()?.clone() };
        let len = Tensor::dense_byte_len(Type::MXFP4, &shape)?;
        Tensor::dense(name, shape, Part::computed(Type::MXFP4, len, repacked))
    } else if is_turned {
        with_outputs_last(name, blocks, scales)?
    } else {
        with_inputs_last(name, shape, blocks, scales)?
    };
    let code_bits = (!stored.as_ggml_blocks).then_some(4);
    Ok(Joined { weight, companions: vec![scales.name.clone()], code_bits })
}

fn with_inputs_last(
    name: &str,
    shape: Vec<u64>,
    blocks: &Tensor,
    scales: &Tensor,
) -> Result<Tensor> {
    let len = Tensor::dense_byte_len(Type::F32, &shape)? / 4;
    let numbers = nibbles(blocks.data()?, len, &E2M1);
    let values = by_group(numbers, BLOCK, bytes_as(scales, Type::F8_E8M0)?, f32::mul);
    Ok(Tensor::dense(name, shape, values.into_part()?))
}

/// Turns the packed bytes rather than the values, which are eight times as large.
fn with_outputs_last(name: &str, blocks: &Tensor, scales: &Tensor) -> Result<Tensor> {
    let (experts, outputs, count) = (scales.shape[0], scales.shape[1], scales.shape[2]);
    let flat =
        Tensor { shape: vec![experts, outputs, count * PACKED_BYTES as u64], ..blocks.clone() };
    let pairs = transpose(&flat)?.data()?.clone();
    let scales = bytes_as(&transpose(scales)?, Type::F8_E8M0)?;

    from_rows(
        &name.into(),
        vec![experts, count.saturating_mul(BLOCK), outputs],
        move |input, output, out| {
            let mut bytes = Scratch::new(out.len());
            pairs.read_at(input / 2 * outputs + output, bytes.bytes())?;
            scales.read(input / BLOCK * outputs + output, out)?;
            for (value, byte) in out.iter_mut().zip(bytes.bytes()) {
                *value *= E2M1_LEVELS[usize::from(*byte >> (input % 2 * 4) & 15)];
            }
            Ok(())
        },
    )
}

/// ggml's block is the exponent, then byte `i` with number `i` low and number `i + 16` high.
struct Repacked {
    blocks: Part,
    scales: Part,
}

impl Fill for Repacked {
    fn inputs(&self, stretch: Stretch, inputs: Inputs) {
        for part in [&self.scales, &self.blocks] {
            part.inputs(stretch.of(part), inputs);
        }
    }

    fn granule(&self) -> usize {
        GGML_BYTES
    }

    fn fill(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        const AT_ONCE: usize = 8 << 10;
        let firsts = (offset / GGML_BYTES as u64..).step_by(AT_ONCE);
        for (first, piece) in firsts.zip(out.as_chunks_mut::<GGML_BYTES>().0.chunks_mut(AT_ONCE)) {
            let mut stored = Scratch::new(piece.len() * GGML_BYTES);
            let (scales, packed) = stored.bytes().split_at_mut(piece.len());
            self.scales.read_at(first, scales)?;
            self.blocks.read_at(first * PACKED_BYTES as u64, packed)?;
            let sources = scales.iter().zip(packed.as_chunks::<PACKED_BYTES>().0);
            for ([exponent, numbers @ ..], (scale, packed)) in piece.iter_mut().zip(sources) {
                *exponent = *scale;
                for (index, pair) in numbers.as_chunks_mut::<2>().0.iter_mut().enumerate() {
                    let (low, high) = (packed[index], packed[index + 8]);
                    *pair = [low & 0x0f | high << 4, low >> 4 | high & 0xf0];
                }
            }
        }
        Ok(())
    }
}
