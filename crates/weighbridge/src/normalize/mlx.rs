//! The changes that mlx-lm makes to a model's weights as it loads them, and so saves too.
//!
//! Each is told by names and shapes, as mlx-lm itself tells them. A quantized MLX model is left as
//! it is, for decoding to refuse by name.

use serde_json::Value as Json;

use super::{model_type, rewrite};
use crate::decode::Values;
use crate::error::{Error, Result};
use crate::model::{Model, Tensor, limits};
use crate::ops;

/// The starts of the model types whose names in transformers are known here.
const MODEL_TYPES: [&str; 8] =
    ["deepseek_v", "gemma4", "glm4_moe", "gpt2", "gpt_oss", "mixtral", "qwen3_5", "qwen3_moe"];
/// What mlx-lm calls a layer's experts, which it keeps as one stack for each projection.
const STACKS: [&str; 3] = [".switch_mlp.", ".experts.switch_glu.", ".experts."];
const CONVOLUTION: &str = ".linear_attn.conv1d.weight";
/// Qwen 3.5 multiplies by one plus these, and mlx-lm stores that sum.
const SHIFTED_NORMS: [&str; 5] = [
    ".input_layernorm.weight",
    ".post_attention_layernorm.weight",
    "model.norm.weight",
    ".q_norm.weight",
    ".k_norm.weight",
];
/// GPT-2 has these as `[in, out]`. mlx-lm, like nanoGPT, has them as `[out, in]`.
const GPT2_MATRICES: [&str; 3] = [".c_attn.weight", ".c_proj.weight", ".c_fc.weight"];

pub(super) fn convert(model: &mut Model, config: &Json) -> Result<()> {
    let model_type = model_type(config);
    if !MODEL_TYPES.iter().any(|start| model_type.starts_with(start)) {
        return Ok(());
    }
    let any = |end: &str, holds: fn(&[u64]) -> bool| {
        model.tensors().iter().any(|tensor| tensor.name.ends_with(end) && holds(&tensor.shape))
    };
    let shifts_norms = any(CONVOLUTION, |shape| matches!(shape, [_, (2..), 1]));
    let turns_matrices = model_type == "gpt2"
        && any(".attn.c_attn.weight", |shape| matches!(shape, [out, inputs] if out > inputs));
    let has_stacks = any(".gate_proj.weight", |shape| shape.len() == 3);
    let is_changed =
        shifts_norms || turns_matrices || has_stacks || any(".embed_q.weight", |_| true);
    if !is_changed || any(".scales", |_| true) {
        return Ok(());
    }
    if model.metadata.string("format") == Some("mlx") {
        model.metadata.set("format", "pt");
    }
    let body = if config["text_config"].is_object() { "model.language_model." } else { "model." };
    rewrite(model, |tensor, stored| {
        let ends = |ends: &[&str]| ends.iter().any(|end| tensor.name.ends_with(end));
        let changed = match tensor.shape[..] {
            [_] if shifts_norms && ends(&SHIFTED_NORMS) => {
                let shift = |_, values: &mut [f32]| values.iter_mut().for_each(|it| *it -= 1.0);
                Some(tensor.with_data(Values::of(tensor)?.map(shift).into_part()?))
            }
            [channels, len, 1] if ends(&[CONVOLUTION]) => {
                Some(tensor.reshaped(&[channels, 1, len])?)
            }
            [_, _] if turns_matrices && ends(&GPT2_MATRICES) => {
                Some(ops::transpose(&*tensor.unstrided()?)?)
            }
            [_, _, _] if ends(&[".embed_q.weight"]) => Some(latent_expansion(tensor, stored)?),
            _ if ends(&[".unembed_out.weight"]) => None,
            _ => fused_experts(tensor, stored, model_type == "gpt_oss")?,
        };
        Ok(changed.map(|tensor| {
            let name = tensor.name.replacen("language_model.model.", body, 1);
            tensor.renamed(&name.replacen("language_model.lm_head.", "lm_head.", 1))
        }))
    })
}

/// DeepSeek V3's `kv_b_proj`, which mlx-lm splits into each head's transposed key and its value.
fn latent_expansion(keys: &Tensor, stored: &Model) -> Result<Tensor> {
    let values = stored.tensor(&keys.name.replace(".embed_q.", ".unembed_out."))?;
    let joined = side_by_side(&ops::transpose(keys)?, values)?;
    let matrix = joined.reshaped(&[joined.shape[0] * joined.shape[1], joined.shape[2]])?;
    Ok(matrix.renamed(&keys.name.replace(".embed_q.", ".kv_b_proj.")))
}

/// `tensor` as transformers 5 holds it, if it is a stack. The up projection goes with the gate's.
fn fused_experts(tensor: &Tensor, stored: &Model, is_gpt_oss: bool) -> Result<Option<Tensor>> {
    let found = STACKS.iter().find_map(|stack| {
        let (block, rest) = tensor.name.split_once(stack)?;
        let (projection, leaf) = rest.split_once("_proj.")?;
        ["gate", "up", "down"].contains(&projection).then_some((block, projection, leaf))
    });
    let Some((block, projection, leaf @ ("weight" | "bias"))) = found else {
        return Ok(Some(tensor.clone()));
    };
    let sibling = |own, other| stored.tensor(&tensor.name.replace(own, other));
    let (mut stack, name) = match projection {
        "down" => (tensor.clone(), "down_proj"),
        "gate" => (side_by_side(tensor, sibling(".gate_proj.", ".up_proj.")?)?, "gate_up_proj"),
        _ => return sibling(".up_proj.", ".gate_proj.").map(|_| None),
    };
    // gpt-oss alternates gate and up, and has its matrices as `[in, out]`.
    if is_gpt_oss && projection == "gate" {
        let (shape, half) = (stack.shape.clone(), tensor.shape[1]);
        let rows = stack.reshaped(&[&[shape[0] * shape[1]], &shape[2..]].concat())?;
        let source = move |row| {
            let within = row % (2 * half);
            row - within + within % 2 * half + within / 2
        };
        stack = ops::gather_rows(&rows, rows.shape[0], source)?.reshaped(&shape)?;
    }
    if is_gpt_oss && leaf == "weight" {
        stack = ops::transpose(&stack)?;
    }
    let suffix = if leaf == "bias" { "_bias" } else { "" };
    Ok(Some(stack.renamed(&format!("{block}.experts.{name}{suffix}"))))
}

/// Two stacks joined along their second axis.
fn side_by_side(first: &Tensor, second: &Tensor) -> Result<Tensor> {
    let shape = match (&first.shape[..], &second.shape[..]) {
        ([count, one, inner @ ..], [same, other, alike @ ..])
            if count == same && inner == alike =>
        {
            [&[*count, one.saturating_add(*other)], inner].concat()
        }
        (one, other) => {
            let message = format!("it is {one:?}, which does not fit '{}' {other:?}", second.name);
            return Err(Error::malformed("arch.shape", message).in_tensor(&first.name));
        }
    };
    limits::EXPERTS.check(shape[0]).map_err(|error| error.in_tensor(&first.name))?;
    let pieces = (0..shape[0]).flat_map(|index| {
        [first, second].map(|stack| stack.slice(std::slice::from_ref(&(index..index + 1))))
    });
    let pieces = pieces.collect::<Result<Vec<_>>>()?;
    ops::concatenate(&first.name, shape, &pieces)
}
