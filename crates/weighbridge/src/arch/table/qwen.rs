//! Qwen 2 and 3.

use super::shared::*;
use crate::arch::family::Key::Count;
use crate::arch::family::{Family, Window};

pub(super) const QWEN2: Family = Family {
    name: "qwen2",
    model_type: "qwen2",
    classes: &["Qwen2ForCausalLM", "Qwen2Model"],
    defaults: r#"{"vocab_size": 151936, "hidden_size": 4096, "intermediate_size": 22016,
        "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 32,
        "max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "sliding_window": 4096,
        "max_window_layers": 28}"#,
    tensors: &[FRAME, &[Q.biased(), K.biased(), V.biased(), O, GATE, UP, DOWN]],
    window: Window::LostIfUsed,
    ..DECODER
};

pub(super) const QWEN3: Family = Family {
    name: "qwen3",
    model_type: "qwen3",
    classes: &["Qwen3ForCausalLM", "Qwen3Model"],
    defaults: r#"{"vocab_size": 151936, "hidden_size": 4096, "intermediate_size": 22016,
        "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 32,
        "head_dim": 128, "max_position_embeddings": 32768, "rms_norm_eps": 1e-6,
        "sliding_window": 4096, "max_window_layers": 28}"#,
    tensors: &[FRAME, &[Q, K, V, O, Q_NORM, K_NORM, GATE, UP, DOWN]],
    ..QWEN2
};

pub(super) const QWEN3_MOE: Family = Family {
    name: "qwen3moe",
    model_type: "qwen3_moe",
    classes: &["Qwen3MoeForCausalLM"],
    defaults: r#"{"vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 6144,
        "num_hidden_layers": 24, "num_attention_heads": 32, "num_key_value_heads": 4,
        "max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "sliding_window": 4096,
        "moe_intermediate_size": 768, "num_local_experts": 128, "num_experts_per_tok": 8,
        "norm_topk_prob": false}"#,
    spellings: &[("num_local_experts", "num_experts")],
    tensors: &[FRAME, &[Q, K, V, O, Q_NORM, K_NORM], &ROUTED_EXPERTS],
    keys: &[
        SIZE_KEYS,
        DECODER_KEYS,
        EXPERT_KEYS,
        &[Count("expert_feed_forward_length", "moe_intermediate_size")],
    ],
    fixed: &[
        SILU,
        ("norm_topk_prob", "[true]"),
        ("decoder_sparse_step", "[1]"),
        ("mlp_only_layers", "[[]]"),
    ],
    ..QWEN2
};
