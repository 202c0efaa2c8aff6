//! Which matrices of a checkpoint vLLM and transformers load as quantized linear layers.
//!
//! A checkpoint does not say what kind of module a matrix belongs to, and a loader that expects
//! floats would take FP8 codes for values. So only well-known names in the text model's layers are
//! quantized, and only in the families that were tested.

use std::collections::HashMap;

use serde_json::Value as Json;

use crate::error::{Error, Result};
use crate::model::{Model, Tensor};

/// The loss to allow for a model type that is not in [`TESTED_FAMILIES`].
pub(super) const UNTESTED_FAMILY: &str = "untested_family";

/// The model types in which transformers finds every weight again, as
/// `tests/reference/runtime_families.py` lists them.
const TESTED_FAMILIES: &str = "\
    afmoe apertus arcee bloom cohere cohere2 cohere2_moe deepseek_v2 deepseek_v3 dots1 \
    embedding_gemma2 ernie4_5 ernie4_5_moe exaone4 exaone4_5 exaone_moe falcon gemma gemma2 \
    gemma3 gemma3_text gemma4 gemma4_text gemma4_unified glm glm4 glm4_moe glm4_moe_lite glm4v \
    glm4v_moe glm_ocr gpt_bigcode gpt_neox granite granite_swa hunyuan_v1_dense hunyuan_v1_moe \
    hy_v3 idefics3 lfm2 lfm2_moe lfm3 llama llava mellum mimo_v2_flash minimax_m2 ministral3 \
    mistral mistral3 mixtral nemotron nemotron_h olmo olmo2 olmo3 olmoe phi phi3 qwen2 qwen2_5_vl \
    qwen2_moe qwen2_vl qwen3 qwen3_5 qwen3_5_moe qwen3_5_text qwen3_moe qwen3_next qwen3_vl \
    seed_oss smollm3 smolvlm solar_open stablelm starcoder2";

/// Those whose stacks of experts it finds again as `gate_proj`, `up_proj` and `down_proj`.
const SPLIT_STACKS: &str = "qwen2_moe qwen3_moe qwen3_next qwen3_5_moe qwen3_5_moe_text \
    deepseek_v2 deepseek_v3 glm4_moe glm4_moe_lite olmoe";

/// The words of the path to the text model's layers.
#[rustfmt::skip]
const BODY: [&str; 10] = [
    "model", "language_model", "text_model", "thinker", "transformer", "backbone", "decoder",
    "gpt_neox", "layers", "h",
];
#[rustfmt::skip]
const LINEAR_LAYERS: [&str; 33] = [
    "q_proj", "k_proj", "v_proj", "o_proj", "qkv_proj", "out_proj", "query_key_value", "dense",
    "q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "g_proj", "b_proj", "f_a_proj",
    "in_proj_qkv", "in_proj_z", "in_proj_qkvz", "gate_proj", "up_proj", "down_proj",
    "gate_up_proj", "w1", "w2", "w3", "fc1", "fc2", "c_fc", "c_proj", "dense_h_to_4h",
    "dense_4h_to_h", "input_linear", "output_linear",
];
/// Modules that loaders keep as floats, with all that is in them.
const FLOAT_MODULES: [&str; 6] = ["router", "gate", "indexer", "compressor", "mamba", "conv"];

/// The siblings that vLLM joins into one matrix, largest set first, and those that join if they are
/// there. All but the last, which is Qwen3.5's, are in llmcompressor's list.
const FUSED: [(&[&str], &[&str]); 6] = [
    (&["q_proj", "k_proj", "v_proj", "b_proj", "f_a_proj"], &["g_proj"]),
    (&["q_proj", "k_proj"], &["v_proj"]),
    (&["q_a_proj", "kv_a_proj_with_mqa"], &["g_proj"]),
    (&["gate_proj", "up_proj"], &[]),
    (&["w1", "w3"], &[]),
    (&["in_proj_qkv", "in_proj_z"], &[]),
];

pub(super) fn check_family(config: &Json, allows_untested: bool) -> Result<()> {
    let model_type = config["model_type"].as_str().unwrap_or_default();
    if allows_untested || TESTED_FAMILIES.split_whitespace().any(|it| it == model_type) {
        return Ok(());
    }
    let message = format!(
        "it is not known which matrices of the model type '{model_type:.80}' load as quantized"
    );
    Err(Error::refused("runtime.family", message).with_option(
        "to go by their names, and test the result yourself",
        "allow_loss",
        UNTESTED_FAMILY,
    ))
}

/// For a module in a layer of the text model: the layer's number, and the path within it.
pub(super) fn in_layer(path: &str) -> Option<(&str, &str)> {
    let mut rest = path;
    loop {
        let (word, after) = rest.split_once('.')?;
        if !BODY.contains(&word) {
            let is_number = !word.is_empty() && word.bytes().all(|byte| byte.is_ascii_digit());
            return (is_number && rest != path).then_some((word, after));
        }
        rest = after;
    }
}

/// The first word of `path` that leads away from the text model's layers, such as `vision_tower`.
pub(super) fn part_of_model(path: &str) -> &str {
    path.split('.').find(|word| !BODY.contains(word)).unwrap_or(path)
}

fn module_in_layer(tensor: &Tensor) -> Option<&str> {
    let is_matrix = tensor.shape.len() == 2 && tensor.elements() > 0 && tensor.holds_floats();
    Some(in_layer(tensor.name.strip_suffix(".weight").filter(|_| is_matrix)?)?.1)
}

pub(super) fn is_linear(tensor: &Tensor) -> bool {
    module_in_layer(tensor).is_some_and(|path| {
        let mut words = path.rsplit('.');
        words.next().is_some_and(|own| LINEAR_LAYERS.contains(&own))
            && !words.any(|word| FLOAT_MODULES.contains(&word))
    })
}

pub(super) fn is_expert(tensor: &Tensor) -> bool {
    module_in_layer(tensor).is_some_and(|path| path.split('.').any(|word| word == "experts"))
}

/// For each tensor, the place of the first of the siblings that it is joined with, or its own.
pub(super) fn leaders(tensors: &[Tensor]) -> Vec<usize> {
    let mut siblings = HashMap::<_, HashMap<_, _>>::new();
    for (place, tensor) in tensors.iter().enumerate().filter(|(_, it)| is_linear(it)) {
        let path = tensor.name.strip_suffix(".weight").and_then(|path| path.rsplit_once('.'));
        let Some((parent, own)) = path else { continue };
        // transformers nests Kimi's `f_a_proj` one deeper.
        let parent = parent.strip_suffix(".forget_gate").unwrap_or(parent);
        siblings.entry(parent).or_default().insert(own, place);
    }
    let mut leaders = Vec::from_iter(0..tensors.len());
    for places in siblings.values_mut() {
        for (needed, optional) in FUSED {
            if needed.iter().all(|own| places.contains_key(own)) {
                let members = needed.iter().chain(optional).filter_map(|own| places.remove(own));
                let members = Vec::from_iter(members);
                members.iter().for_each(|&place| leaders[place] = members[0]);
            }
        }
    }
    leaders
}

/// Splits stacks of experts into the matrices that compressed-tensors stores, one for each.
pub(super) fn with_experts_apart(mut model: Model, config: &Json) -> Result<Model> {
    let may_split = SPLIT_STACKS.split_whitespace().any(|it| config["model_type"] == it);
    let stored = model.clone();
    for tensor in model.take_tensors() {
        let is_stack = tensor.shape.len() == 3
            && in_layer(&tensor.name)
                .is_some_and(|(_, it)| it.contains("expert") || it.contains("moe"));
        if !is_stack {
            model.push(tensor)?;
            continue;
        }
        let (parent, names, rows) =
            stack_layout(&tensor, &stored).filter(|_| may_split).ok_or_else(|| {
                let message =
                    "compressed-tensors has no form for experts that are stacked this way";
                Error::refused("runtime.experts", message).in_tensor(&tensor.name)
            })?;
        crate::model::limits::TENSORS.check(tensor.shape[0])?;
        for expert in 0..tensor.shape[0] {
            for (start, name) in (0..).map(|number| number * rows).zip(names) {
                let matrix = tensor.slice(&[expert..expert + 1, start..start + rows])?;
                let matrix = matrix.reshaped(&[rows, tensor.row_len()])?;
                model.push(matrix.renamed(&format!("{parent}.experts.{expert}.{name}.weight")))?;
            }
        }
    }
    Ok(model)
}

/// For a stack as transformers holds it: its block, the matrices of each expert, and their rows.
fn stack_layout<'a>(
    stack: &'a Tensor,
    model: &Model,
) -> Option<(&'a str, &'static [&'static str], u64)> {
    let (parent, own) = stack.name.rsplit_once(".experts.")?;
    let shape = |own| Some(&model.get(&format!("{parent}.experts.{own}"))?.shape[..]);
    let &[experts, hidden @ (1..), inner @ (1..)] = shape("down_proj")? else { return None };
    // gpt-oss and Llama 4 have both transposed.
    (shape("gate_up_proj")? == [experts, inner.checked_mul(2)?, hidden]).then_some(())?;
    match own {
        "gate_up_proj" => Some((parent, &["gate_proj", "up_proj"], inner)),
        "down_proj" => Some((parent, &["down_proj"], hidden)),
        _ => None,
    }
}
