//! The names and row order of Meta's Llama checkpoints, which Mistral's `consolidated` ones share.

use serde_json::Value as Json;

use super::{model_type, params, rewrite};
use crate::error::{Error, Result};
use crate::model::{Model, Settings, Tensor};
use crate::ops;

pub(super) const ANCHOR: &str = "layers.0.attention.wq.weight";
/// Other models that are saved under these names, as by torchtitan, may order their rows otherwise.
const MODEL_TYPES: [&str; 4] = ["llama", "mistral", "ministral3", "mixtral"];
/// RoPE's table, which follows from the settings.
const TABLES: [&str; 2] = ["rope.freqs", "freqs_cis"];

/// The starts of names, and transformers' for them.
const AROUND_LAYERS: [(&str, &str); 3] =
    [("tok_embeddings.", "model.embed_tokens."), ("norm.", "model.norm."), ("output.", "lm_head.")];
const IN_A_LAYER: [(&str, &str); 11] = [
    ("attention.wq.", "self_attn.q_proj."),
    ("attention.wk.", "self_attn.k_proj."),
    ("attention.wv.", "self_attn.v_proj."),
    ("attention.wo.", "self_attn.o_proj."),
    ("attention_norm.", "input_layernorm."),
    ("ffn_norm.", "post_attention_layernorm."),
    ("feed_forward.w1.", "mlp.gate_proj."),
    ("feed_forward.w2.", "mlp.down_proj."),
    ("feed_forward.w3.", "mlp.up_proj."),
    ("feed_forward.gate.", "block_sparse_moe.gate."),
    ("feed_forward.experts.", "block_sparse_moe.experts."),
];

pub(super) fn is_native(model: &Model) -> bool {
    model.tensors().iter().any(|tensor| tensor.name.ends_with(ANCHOR))
}

/// Gives such a checkpoint transformers' names, row order and config.
pub(super) fn convert(model: &mut Model, config: &mut Json) -> Result<()> {
    if model.get(ANCHOR).is_none() {
        return Ok(());
    }
    match (model_type(config), model.side_file(params::FILE).is_some()) {
        ("", true) => *config = params::to_config(model)?,
        (name, _) if MODEL_TYPES.contains(&name) => params::check_against(model, config)?,
        _ => return Ok(()),
    }
    let text = config.get("text_config").unwrap_or(config);
    let settings = Settings(text.as_object().cloned().unwrap_or_default());
    let head_size = model.tensor(ANCHOR)?.shape.first().copied().unwrap_or(0)
        / settings.size("num_attention_heads")?;
    model.side_files.retain(|file| file.name != params::FILE);
    rewrite(model, |tensor, _| {
        let Some(name) = transformers_name(&tensor.name) else {
            return Ok((!TABLES.contains(&tensor.name())).then(|| tensor.clone()));
        };
        // One scale for a whole FP8 matrix has no rows.
        let is_rotated = name.contains(".q_proj.") || name.contains(".k_proj.");
        let has_rows = is_rotated && tensor.elements() > 1;
        let tensor = if has_rows { &in_halves(tensor, head_size)? } else { tensor };
        Ok(Some(tensor.renamed(&name)))
    })
}

fn transformers_name(name: &str) -> Option<String> {
    let replaced = |name: &str, table: &[(&str, &str)]| {
        table.iter().find_map(|(own, usual)| Some(format!("{usual}{}", name.strip_prefix(own)?)))
    };
    let Some((layer, rest)) = name.strip_prefix("layers.").and_then(|rest| rest.split_once('.'))
    else {
        return replaced(name, &AROUND_LAYERS);
    };
    Some(format!("model.layers.{layer}.{}", replaced(rest, &IN_A_LAYER)?))
}

/// Meta's RoPE pairs neighbouring rows, and transformers' the two halves of each head.
fn in_halves(tensor: &Tensor, head_size: u64) -> Result<Tensor> {
    let rows = tensor.shape[0];
    if head_size == 0 || !head_size.is_multiple_of(2) || !rows.is_multiple_of(head_size) {
        let message = format!("its {rows} rows do not make up heads of {head_size} in pairs");
        return Err(Error::malformed("arch.shape", message).in_tensor(&tensor.name));
    }
    ops::gather_rows(&*tensor.unstrided()?, rows, move |row| {
        let (within, half) = (row % head_size, head_size / 2);
        row - within + within % half * 2 + within / half
    })
}
