//! Llama, and the families that differ from it only in a few keys.

use super::shared::*;
use crate::arch::config::{Config, bad_setting};
use crate::arch::dim::Dim::HeadSize;
use crate::arch::family::Key::{Derived, Real};
use crate::arch::family::{Family, Rope, Window};
use crate::arch::keys::{KeyReader, KeyWriter};
use crate::arch::rope;
use crate::arch::row::{Change, Row};
use crate::error::Result;
use crate::model::{Array, Losses, Model, Value};
use crate::tokenizer::Capability;

const LLAMA_ATTENTION: &[Row] = &[
    Q.change(Change::Rotary).bias_if("attention_bias"),
    K.change(Change::Rotary).bias_if("attention_bias"),
    V.bias_if("attention_bias"),
    O.bias_if("attention_bias"),
];

pub(super) const LLAMA: Family = Family {
    name: "llama",
    model_type: "llama",
    classes: &["LlamaForCausalLM", "LLaMAForCausalLM", "LlamaModel"],
    defaults: r#"{"vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008,
        "num_hidden_layers": 32, "num_attention_heads": 32, "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-6}"#,
    tensors: &[
        FRAME,
        LLAMA_ATTENTION,
        &[GATE.bias_if("mlp_bias"), UP.bias_if("mlp_bias"), DOWN.bias_if("mlp_bias")],
    ],
    keys: &[
        SIZE_KEYS,
        DECODER_KEYS,
        &[Derived("attention.key_length", HeadSize), Derived("attention.value_length", HeadSize)],
        LLAMA_KEYS,
    ],
    rope: Rope::Llama,
    ..DECODER
};

pub(super) const MISTRAL: Family = Family {
    model_type: "mistral",
    classes: &["MistralForCausalLM", "MistralModel"],
    defaults: r#"{"vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 14336,
        "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8,
        "max_position_embeddings": 131072, "rms_norm_eps": 1e-6, "sliding_window": 4096}"#,
    window: Window::Lost,
    ..LLAMA
};

pub(super) const MIXTRAL: Family = Family {
    model_type: "mixtral",
    classes: &["MixtralForCausalLM"],
    defaults: r#"{"vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 14336,
        "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8,
        "max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "rope_theta": 1e6,
        "num_local_experts": 8, "num_experts_per_tok": 2}"#,
    renames: &[(".mlp.", ".block_sparse_moe.")],
    tensors: &[
        FRAME,
        LLAMA_ATTENTION,
        &[
            router("layers.#.block_sparse_moe.gate"),
            gate_experts("layers.#.block_sparse_moe.experts.@.w1").change(STACKED_GATE),
            down_experts("layers.#.block_sparse_moe.experts.@.w2").change(STACKED_DOWN),
            up_experts("layers.#.block_sparse_moe.experts.@.w3").change(STACKED_UP),
        ],
    ],
    keys: &[SIZE_KEYS, DECODER_KEYS, EXPERT_KEYS, LLAMA_KEYS],
    has_mark: |keys| Ok(keys.count("expert_count")?.is_some_and(|count| count > 0)),
    ..MISTRAL
};

/// Mistral Small 3.1 and 3.2.
pub(super) const MISTRAL3: Family =
    Family { name: "mistral3", wrapper: Some("mistral3"), ..MISTRAL };

pub(super) const MINISTRAL3: Family = Family {
    name: "mistral3",
    model_type: "ministral3",
    classes: &["Ministral3ForCausalLM"],
    defaults: r#"{"vocab_size": 131072, "hidden_size": 4096, "intermediate_size": 14336,
        "num_hidden_layers": 34, "num_attention_heads": 32, "num_key_value_heads": 8,
        "head_dim": 128, "max_position_embeddings": 262144, "rms_norm_eps": 1e-5,
        "rope_theta": 1e6, "rope_scaling": {"rope_type": "yarn", "factor": 16.0,
            "beta_fast": 32.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0,
            "original_max_position_embeddings": 16384, "llama_4_scaling_beta": 0.1}}"#,
    rope: Rope::Ministral,
    has_mark: |keys| Ok(keys.real(rope::TEMPERATURE_KEY)?.is_some()),
    ..MISTRAL
};

pub(super) const GRANITE: Family = Family {
    name: "granite",
    model_type: "granite",
    classes: &["GraniteForCausalLM"],
    defaults: r#"{"vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008,
        "num_hidden_layers": 32, "num_attention_heads": 32, "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-6, "attention_multiplier": 1.0, "embedding_multiplier": 1.0,
        "residual_multiplier": 1.0, "logits_scaling": 1.0}"#,
    keys: &[
        SIZE_KEYS,
        DECODER_KEYS,
        LLAMA_KEYS,
        &[
            Real("attention.scale", "attention_multiplier"),
            Real("embedding_scale", "embedding_multiplier"),
            Real("residual_scale", "residual_multiplier"),
            Real("logit_scale", "logits_scaling"),
        ],
    ],
    tokenizer: &[Capability::PreTokenizerName("refact")],
    read: read_granite,
    ..LLAMA
};

fn read_granite(_: &Model, keys: KeyReader, config: &mut Config) -> Result<()> {
    // This is llama.cpp's switch for Granite's rope, which transformers' class always has.
    keys.get("rope.scaling.finetuned", |is_on| Value::as_bool(is_on).filter(|&is_on| is_on))?;
    let usual_attention = (config.dim(HeadSize)? as f64).sqrt().recip();
    let usual = [
        ("attention_multiplier", usual_attention),
        ("embedding_multiplier", 1.0),
        ("residual_multiplier", 1.0),
    ];
    for (setting, usual) in usual {
        let stated = config.settings.real(setting)?.filter(|&stated| stated != 0.0);
        config.settings.set(setting, stated.unwrap_or(usual));
    }
    Ok(())
}

pub(super) const SMOLLM3: Family = Family {
    name: "smollm3",
    model_type: "smollm3",
    classes: &["SmolLM3ForCausalLM"],
    defaults: r#"{"vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 11008,
        "num_hidden_layers": 36, "num_attention_heads": 16, "num_key_value_heads": 4,
        "max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "rope_theta": 2e6,
        "tie_word_embeddings": true, "no_rope_layer_interval": 4}"#,
    tensors: &[FRAME, &[Q.change(Change::Rotary), K.change(Change::Rotary), V, O, GATE, UP, DOWN]],
    keys: &[SIZE_KEYS, DECODER_KEYS, LLAMA_KEYS],
    window: Window::LostIfUsed,
    assumed: r#"{"no_rope_layer_interval": 4}"#,
    write: write_rope_layers,
    ..DECODER
};

/// llama.cpp gives every fourth layer of SmolLM3 no rope, whatever the key says.
fn write_rope_layers(config: &Config, keys: &mut KeyWriter, losses: &mut Losses) -> Result<()> {
    let layers = config.layers()?;
    let pattern = |period| Vec::from_iter((1..=layers).map(|layer| !layer.is_multiple_of(period)));
    let turning = match config.settings.get("no_rope_layers") {
        None => pattern(config.settings.size("no_rope_layer_interval")?),
        Some(list) => {
            let turns = |layer| Some(list.get(layer as usize)?.as_u64()? != 0);
            let problem = format!("this must list 0 or 1 for each of {layers} layers");
            let turning: Option<_> = (0..layers).map(turns).collect();
            turning.ok_or_else(|| bad_setting("no_rope_layers", problem))?
        }
    };
    if turning != pattern(4) {
        losses.lose("no_rope_layers", "llama.cpp runs every fourth layer without a rope");
    }
    keys.set("attention.rope_pattern", Array::from_iter(turning));
    Ok(())
}
