//! The names under which mlx-lm reads a config, which are mostly those of transformers 4.
//!
//! It ignores the names that transformers 5 saves instead, and then fails or takes a default: a
//! fine-tuned Llama would run with the wrong RoPE base. It also needs settings that transformers has
//! defaults for, and that a config made from a GGUF lacks. No setting that it can read is replaced.

use serde_json::{Map, Value as Json, json};

/// The starts of the model types for which mlx-lm reads `rope_parameters`.
const READ_ROPE_PARAMETERS: [&str; 5] =
    ["gemma4", "glm_moe_dsa", "mellum", "ministral3", "qwen3_5"];

/// The start of a model type, a key that mlx-lm reads, and the key that has its value.
const ALIASES: [(&str, &str, &str); 8] = [
    ("qwen3_moe", "num_experts", "num_local_experts"),
    ("mellum", "num_experts", "num_local_experts"),
    ("gemma3", "sliding_window_pattern", "_sliding_window_pattern"),
    ("cohere2", "sliding_window_pattern", "_sliding_window_pattern"),
    ("gpt2", "n_ctx", "n_positions"),
    ("gpt_neox", "rotary_emb_base", "rope_theta"),
    ("gpt_neox", "rotary_pct", "partial_rotary_factor"),
    ("lfm2", "block_dim", "hidden_size"),
];

/// Text models that mlx-lm knows only by the model type of their multimodal wrapper.
const WRAPPED: [(&str, &str); 2] =
    [("qwen3_5_text", "qwen3_5"), ("qwen3_5_moe_text", "qwen3_5_moe")];

pub(super) fn name_as_wrapper(config: &mut Json) {
    if let Some(names) = WRAPPED.iter().find(|names| config["model_type"] == names.0) {
        config["model_type"] = names.1.into();
    }
}

/// transformers would ignore the settings beside a wrapper's type, and build a model of its defaults.
pub(super) fn name_as_text_model(config: &mut Json) {
    let is_text_model = config["text_config"].is_null()
        && config["architectures"][0].as_str().is_some_and(|class| class.ends_with("ForCausalLM"));
    let names = WRAPPED.iter().find(|names| is_text_model && config["model_type"] == names.1);
    if let Some(names) = names {
        config["model_type"] = names.0.into();
    }
}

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
    } else if !["gemma4", "mellum"].iter().any(|start| model_type.starts_with(start)) {
        // Those two have parameters for each kind of layer, which the older names cannot state.
        add_rope_parameters(fields);
    }
    state_original_context(fields);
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
    if ["cohere2", "gemma3"].iter().any(|start| model_type.starts_with(start)) {
        let kinds = fields.get("layer_types").and_then(Json::as_array);
        if let Some(full) = kinds.and_then(|it| it.iter().position(|it| it == "full_attention")) {
            fields.entry("sliding_window_pattern").or_insert((full + 1).into());
        }
    }
    for (_, older, newer) in ALIASES.iter().filter(|alias| model_type.starts_with(alias.0)) {
        if let Some(value) = fields.get(*newer).cloned() {
            fields.entry(*older).or_insert(value);
        }
    }
    if model_type == "exaone4" {
        spell_out_pattern(fields);
    }
    if let Json::Object(defaults) = defaults(&model_type, fields) {
        for (key, value) in defaults {
            fields.entry(key).or_insert(value);
        }
    }
}

/// What transformers takes for the settings that mlx-lm has no default for, or another one.
fn defaults(model_type: &str, fields: &Map<String, Json>) -> Json {
    let size = |key: &str| fields.get(key).and_then(Json::as_u64);
    let inner = size("hidden_size").and_then(|it| it.checked_mul(size("expand").unwrap_or(2)));
    match model_type {
        "ernie4_5" => json!({"use_bias": false}),
        "exaone4" => json!({"rope_scaling": null, "sliding_window_pattern": null}),
        "glm" | "glm4" | "seed_oss" => json!({"attention_bias": true}),
        "glm4_moe" => json!({"attention_bias": false, "rope_scaling": null, "use_qk_norm": false}),
        "glm_moe_dsa" | "granitemoe" => json!({"attention_bias": false}),
        "granite" => json!({"attention_bias": false, "mlp_bias": false}),
        "lfm2" => {
            json!({"block_ffn_dim_multiplier": 1.0, "block_multiple_of": 256, "conv_bias": false})
        }
        "lfm2_moe" => json!({"conv_bias": false}),
        "mamba" | "falcon_mamba" => {
            json!({"intermediate_size": inner, "use_bias": false, "use_conv_bias": true})
        }
        "mamba2" => json!({
            "intermediate_size": inner, "time_step_limit": [0.0, {"__float__": "Infinity"}],
            "time_step_rank": "auto", "use_bias": false, "use_conv_bias": true,
        }),
        // Only mlx-lm has this one, and it does not use it.
        "minimax_m2" => json!({"shared_intermediate_size": 0}),
        "nemotron_h" => json!({
            "attention_bias": false, "intermediate_size": 21504, "mamba_proj_bias": false,
            "mlp_bias": false, "use_bias": false, "use_conv_bias": true,
        }),
        "stablelm" => json!({"use_qkv_bias": false}),
        _ => Json::Null,
    }
}

/// Where YaRN has none, transformers takes the model's context, and mlx-lm 4096.
fn state_original_context(fields: &mut Map<String, Json>) {
    const ORIGINAL: &str = "original_max_position_embeddings";
    let context = fields.get(ORIGINAL).or(fields.get("max_position_embeddings")).cloned();
    let Some(context) = context else { return };
    for key in ["rope_scaling", "rope_parameters"] {
        let rope =
            fields.get_mut(key).filter(|it| it["rope_type"] == "yarn" || it["type"] == "yarn");
        rope.and_then(Json::as_object_mut).map(|it| it.entry(ORIGINAL).or_insert(context.clone()));
    }
}

/// mlx-lm reads no `layer_types` for EXAONE 4, but a letter for each local or global layer.
fn spell_out_pattern(fields: &mut Map<String, Json>) {
    const PATTERN: &str = "sliding_window_pattern";
    let is_needed = fields.get("sliding_window").is_some_and(Json::is_number)
        && !fields.get(PATTERN).is_some_and(Json::is_string);
    let layers = fields.get("layer_types").and_then(Json::as_array).filter(|_| is_needed);
    let Some(layers) = layers else { return };
    let letter = |kind: &Json| if *kind == "sliding_attention" { 'L' } else { 'G' };
    let pattern = String::from_iter(layers.iter().map(letter));
    fields.insert(PATTERN.into(), pattern.into());
}

/// The way back, for the model types that mlx-lm reads only the newer name of.
fn add_rope_parameters(fields: &mut Map<String, Json>) {
    if fields.get("rope_parameters").is_some_and(Json::is_object) {
        return;
    }
    let scaling = fields.get("rope_scaling").and_then(Json::as_object);
    let mut rope = scaling.cloned().unwrap_or_default();
    for key in ["rope_theta", "partial_rotary_factor"] {
        if let Some(value) = fields.get(key) {
            rope.entry(key).or_insert(value.clone());
        }
    }
    if !rope.is_empty() {
        let kind = rope.get("type").cloned().unwrap_or_else(|| "default".into());
        rope.entry("rope_type").or_insert(kind);
        fields.insert("rope_parameters".into(), rope.into());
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
