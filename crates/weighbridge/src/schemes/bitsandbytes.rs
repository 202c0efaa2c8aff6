//! bitsandbytes: QLoRA's 4-bit codes (Dettmers et al., 2023), and LLM.int8()'s rows.
//!
//! A 4-bit weight is flattened, with the first code in a byte's high half and an `absmax` for each
//! block. Its shape is in the JSON text of `quant_state`. Double quantization stores the `absmax`
//! as 8-bit codes with blocks of their own. The bytes may be saved as any type, for FSDP's sake.

use std::ops::Mul;

use serde::Deserialize;

use super::blocks::by_group;
use super::codes::{First, Pairs, nibbles, numbers, pairs, rounded};
use super::grouped::is_conv1d;
use super::settings::read_json;
use super::{Joined, Stored, foreign, misfit};
use crate::decode::Values;
use crate::decode::dequantize::NF4_LEVELS;
use crate::error::{Error, Result};
use crate::model::{Tensor, Type, element_count};
use crate::ops::transpose;

const SCHEME: &str = "bitsandbytes";
pub(super) const STATE: &str = ".quant_state.bitsandbytes__";

/// The library decodes with its own levels, whatever the file's `quant_map` says.
static NF4: Pairs = pairs(NF4_LEVELS, First::High);
static FP4: Pairs = {
    let sizes = [0.0, 0.0625, 8.0, 12.0, 4.0, 6.0, 2.0, 3.0];
    let (mut levels, mut code) = ([0.0; 16], 1);
    while code < 8 {
        (levels[code], levels[code + 8]) = (sizes[code] / 12.0, -sizes[code] / 12.0);
        code += 1;
    }
    pairs(levels, First::High)
};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct State {
    quant_type: String,
    blocksize: u64,
    dtype: String,
    shape: Vec<u64>,
    nested_blocksize: Option<u64>,
    nested_dtype: Option<String>,
    nested_offset: Option<f64>,
}

pub(super) fn join(stored: &Stored<'_>, codes: &Tensor) -> Result<Option<Joined>> {
    let module = codes.name.strip_suffix("weight");
    let row_scales = module.filter(|_| codes.dtype == Type::I8);
    let joined = match row_scales.and_then(|module| stored.get(module, "SCB")) {
        Some(scales) => eight_bits(stored, codes, scales)?,
        None if stored.get(&codes.name, ".absmax").is_some() => four_bits(stored, codes)?,
        None => return Ok(None),
    };
    // transformers turns a `Conv1D` into a `Linear` to quantize it.
    Ok(Some(match joined.weight.shape.len() == 2 && is_conv1d(stored.settings, &codes.name)? {
        true => Joined { weight: transpose(&joined.weight)?, ..joined },
        false => joined,
    }))
}

fn eight_bits(stored: &Stored<'_>, codes: &Tensor, scales: &Tensor) -> Result<Joined> {
    let (&[rows, columns], true) = (&codes.shape[..], scales.dtype.is_float()) else {
        return Err(misfit(SCHEME, &[codes, scales]));
    };
    if scales.shape != [rows] {
        return Err(misfit(SCHEME, &[codes, scales]));
    }
    let order = stored.get(&codes.name, "_format");
    if let Some(order) = order
        && (order.elements() != 1 || order.to_f32()? != [0.0])
    {
        return Err(foreign::refusal("in a GPU's tiles, bitsandbytes"));
    }
    let values = by_group(numbers(codes)?, columns, numbers(scales)?, |code, largest| {
        code * largest * (1.0 / 127.0)
    });
    Joined::of(&codes.name, codes.shape.clone(), values, [scales].into_iter().chain(order), 8)
}

fn four_bits(stored: &Stored<'_>, codes: &Tensor) -> Result<Joined> {
    let find = |end: &str| stored.find(SCHEME, &codes.name, end);
    let (kind, levels) = match stored.get(&codes.name, &format!("{STATE}fp4")) {
        Some(_) => ("fp4", &FP4),
        None => ("nf4", &NF4),
    };
    let (text, maxima) = (find(&format!("{STATE}{kind}"))?, find(".absmax")?);
    let mut companions = vec![text, maxima, find(".quant_map")?];
    let state = State::deserialize(read_json(text)?).map_err(|error| {
        Error::malformed("decoded.settings", format!("its quant_state cannot be read: {error}"))
    })?;
    let dtype = match (state.dtype.as_str(), state.nested_dtype.as_deref()) {
        ("float32", None | Some("float32")) => Type::F32,
        ("float16", None | Some("float32")) => Type::F16,
        ("bfloat16", None | Some("float32")) => Type::BF16,
        _ => return Err(foreign::refusal("with this dtype in their quant_state, bitsandbytes")),
    };
    let are_blocks_of =
        |scales: &Tensor, len: u64, block: u64| block > 0 && scales.shape == [len.div_ceil(block)];
    let len = element_count(&state.shape).filter(|&len| {
        state.quant_type == kind
            && matches!(codes.shape[..], [_] | [_, 1])
            && codes.byte_len() == len.div_ceil(2)
            && are_blocks_of(maxima, len, state.blocksize)
    });
    let len = len.ok_or_else(|| misfit(SCHEME, &[codes, maxima, text]))?;
    let scales = match (state.nested_blocksize, state.nested_offset) {
        (None, None) if maxima.dtype.is_float() => numbers(maxima)?,
        (Some(block), Some(offset)) if maxima.dtype == Type::U8 => {
            let (outer, map) = (find(".nested_absmax")?, find(".nested_quant_map")?);
            let are_floats = outer.dtype.is_float() && map.dtype.is_float();
            if !(are_floats && are_blocks_of(outer, maxima.elements(), block) && map.shape == [256])
            {
                return Err(misfit(SCHEME, &[maxima, outer, map]));
            }
            companions.extend([outer, map]);
            let (levels, offset) = (looked_up(numbers(maxima)?, numbers(map)?), offset as f32);
            by_group(levels, block, numbers(outer)?, move |level, scale| level * scale + offset)
        }
        _ => return Err(misfit(SCHEME, &[codes, maxima, text])),
    };
    let values = by_group(nibbles(codes.data()?, len, levels), state.blocksize, scales, f32::mul);
    Joined::of(&codes.name, state.shape, rounded(values, dtype), companions, 4)
}

/// The entries of `map`, which has 256, that `bytes` name.
fn looked_up(bytes: Values, map: Values) -> Values {
    Values::from_fn(bytes.len(), move |start, out| {
        let mut levels = [0.0; 256];
        map.read(0, &mut levels).and_then(|()| bytes.read(start, out))?;
        out.iter_mut().for_each(|code| *code = levels[usize::from(*code as u8)]);
        Ok(())
    })
}
