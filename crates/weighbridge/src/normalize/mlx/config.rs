//! The names under which mlx-lm reads a config, which are mostly those of transformers 4.
//!
//! It ignores the names that transformers 5 saves instead, and then fails or takes a default: a
//! fine-tuned Llama would run with the wrong RoPE base. Nothing that a config states is replaced.

use serde_json::{Map, Value as Json};

/// The starts of the model types for which mlx-lm reads `rope_parameters`.
const READ_ROPE_PARAMETERS: [&str; 5] =
    ["gemma4", "glm_moe_dsa", "mellum", "ministral3", "qwen3_5"];

/// The start of a model type, a key that mlx-lm reads, and the key that has its value.
const ALIASES: [(&str, &str, &str); 7] = [
    ("qwen3_moe", "num_experts", "num_local_experts"),
    ("mellum", "num_experts", "num_local_experts"),
    ("gemma3", "sliding_window_pattern", "_sliding_window_pattern"),
    ("gpt2", "n_ctx", "n_positions"),
    ("gpt_neox", "rotary_emb_base", "rope_theta"),
    ("gpt_neox", "rotary_pct", "partial_rotary_factor"),
    ("lfm2", "block_dim", "hidden_size"),
];

pub(super) fn add_older_names(config: &mut Json) {
    let model_type = crate::normalize::model_type(config).to_owned();
    // Gemma's wrappers put their own default in the place of the text model's.
    if let Some(size) = config["text_config"].get("vocab_size").cloned()
        && let Some(fields) = config.as_object_mut().filter(|_| model_type.starts_with("gemma"))
    {
        fields.entry("vocab_size").or_insert(size);
    }
    let Some(fields) = super::text_config_mut(config).as_object_mut() else { return };
    if !READ_ROPE_PARAMETERS.iter().any(|start| model_type.starts_with(start)) {
        add_rope(fields, model_type.starts_with("gemma3"));
    }
    // Gemma 4's layers with full attention have heads of their own.
    let layers = fields.get("per_layer_config").filter(|_| model_type.starts_with("gemma4"));
    let layers = layers.and_then(Json::as_object).cloned().unwrap_or_default();
    for (older, newer) in
        [("global_head_dim", "head_dim"), ("num_global_key_value_heads", "num_key_value_heads")]
    {
        if let Some(value) = layers.values().find_map(|layer| layer.get(newer)) {
            fields.entry(older).or_insert(value.clone());
        }
    }
    for (_, older, newer) in ALIASES.iter().filter(|alias| model_type.starts_with(alias.0)) {
        if let Some(value) = fields.get(*newer).cloned() {
            fields.entry(*older).or_insert(value);
        }
    }
}

fn add_rope(fields: &mut Map<String, Json>, has_local_base: bool) {
    let Some(all) = fields.get("rope_parameters").cloned() else { return };
    let Json::Object(mut rope) = all.get("full_attention").unwrap_or(&all).clone() else { return };
    if let Some(base) = all["sliding_attention"].get("rope_theta").filter(|_| has_local_base) {
        fields.entry("rope_local_base_freq").or_insert(base.clone());
    }
    for key in ["rope_theta", "partial_rotary_factor"] {
        if let Some(value) = rope.shift_remove(key) {
            fields.entry(key).or_insert(value);
        }
    }
    let kind = rope.get("rope_type").filter(|kind| *kind != "default").cloned();
    let scaling = kind.map_or(Json::Null, |kind| {
        rope.entry("type").or_insert(kind);
        rope.into()
    });
    // To transformers, a null states nothing.
    if fields.get("rope_scaling").is_none_or(Json::is_null) {
        fields.insert("rope_scaling".into(), scaling);
    }
}
