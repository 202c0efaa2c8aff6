//! The families without a close relative here.

use super::shared::*;
use crate::arch::dim::Dim::{
    ExpertFeedForward, FeedForward, GateAndUp, Heads, Hidden, Positions, Query, QueryKeyValue,
    Rotary, TokenTypes, Vocabulary,
};
use crate::arch::family::Key::{Constant, Count, Derived, Real, Text};
use crate::arch::family::{Family, Head, Rope, Window};
use crate::arch::row::{Change, Row, row};
use crate::tokenizer::Capability;

pub(super) const PHI3: Family = Family {
    name: "phi3",
    model_type: "phi3",
    classes: &["Phi3ForCausalLM"],
    defaults: r#"{"vocab_size": 32064, "hidden_size": 3072, "intermediate_size": 8192,
        "num_hidden_layers": 32, "num_attention_heads": 32, "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5}"#,
    tensors: &[
        FRAME,
        &[
            row("layers.#.self_attn.qkv_proj", "blk.#.attn_qkv", &[QueryKeyValue, Hidden]),
            row("layers.#.mlp.gate_up_proj", "blk.#.ffn_up", &[GateAndUp, Hidden]),
            O,
            DOWN,
        ],
    ],
    keys: &[
        SIZE_KEYS,
        DECODER_KEYS,
        &[
            Derived("rope.dimension_count", Rotary),
            Count("rope.scaling.original_context_length", "original_max_position_embeddings"),
        ],
    ],
    rope: Rope::Phi3,
    window: Window::Recorded,
    tokenizer: &[Capability::VerbatimAddedTokens],
    ..DECODER
};

const fn alternating(row: Row, parity: Option<u64>) -> Row {
    row.change(Change::Experts { parity }).bare().biased()
}

pub(super) const GPT_OSS: Family = Family {
    name: "gpt-oss",
    model_type: "gpt_oss",
    classes: &["GptOssForCausalLM"],
    defaults: r#"{"vocab_size": 201088, "hidden_size": 2880, "intermediate_size": 2880,
        "num_hidden_layers": 36, "num_attention_heads": 64, "num_key_value_heads": 8,
        "head_dim": 64, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5,
        "num_local_experts": 128, "num_experts_per_tok": 4, "sliding_window": 128,
        "rope_theta": 150000, "rope_scaling": {"rope_type": "yarn", "factor": 32.0,
            "beta_fast": 32.0, "beta_slow": 1.0, "truncate": false,
            "original_max_position_embeddings": 4096}}"#,
    tensors: &[&[
        EMBEDDINGS,
        FINAL_NORM,
        ATTENTION_NORM,
        POST_ATTENTION_NORM,
        Q.biased(),
        K.biased(),
        V.biased(),
        O.biased(),
        row("layers.#.self_attn.sinks", "blk.#.attn_sinks", &[Heads]).bare(),
        router("layers.#.mlp.router").biased(),
        alternating(gate_experts("layers.#.mlp.experts.gate_up_proj"), Some(0)),
        alternating(up_experts("layers.#.mlp.experts.gate_up_proj"), Some(1)),
        alternating(down_experts("layers.#.mlp.experts.down_proj"), None),
    ]],
    head: Head::Always,
    keys: &[
        SIZE_KEYS,
        DECODER_KEYS,
        EXPERT_KEYS,
        &[Derived("expert_feed_forward_length", ExpertFeedForward)],
    ],
    fixed: &[("swiglu_limit", "[7.0]"), ("swiglu_alpha", "[1.702]")],
    window: Window::Periodic { usual: 2, optional: false },
    ..DECODER
};

/// GPT-2 stores a projection as `[in, out]`.
const fn convolution(row: Row) -> Row {
    row.change(Change::Transposed).biased()
}

pub(super) const GPT2: Family = Family {
    name: "gpt2",
    model_type: "gpt2",
    classes: &["GPT2LMHeadModel", "GPT2Model"],
    defaults: r#"{"vocab_size": 50257, "hidden_size": 768, "num_hidden_layers": 12,
        "num_attention_heads": 12, "max_position_embeddings": 1024, "layer_norm_epsilon": 1e-5,
        "tie_word_embeddings": true}"#,
    spellings: &[
        ("hidden_size", "n_embd"),
        ("intermediate_size", "n_inner"),
        ("num_hidden_layers", "n_layer"),
        ("num_attention_heads", "n_head"),
        ("max_position_embeddings", "n_positions"),
    ],
    base: "transformer.",
    unused: &[".attn.bias", ".attn.masked_bias"],
    tensors: &[&[
        row("wte", "token_embd", &[Vocabulary, Hidden]),
        row("wpe", "position_embd", &[Positions, Hidden]),
        row("ln_f", "output_norm", &[Hidden]).biased(),
        row("h.#.ln_1", "blk.#.attn_norm", &[Hidden]).biased(),
        row("h.#.ln_2", "blk.#.ffn_norm", &[Hidden]).biased(),
        convolution(row("h.#.attn.c_attn", "blk.#.attn_qkv", &[QueryKeyValue, Hidden])),
        convolution(row("h.#.attn.c_proj", "blk.#.attn_output", &[Hidden, Query])),
        convolution(row("h.#.mlp.c_fc", "blk.#.ffn_up", &[FeedForward, Hidden])),
        convolution(row("h.#.mlp.c_proj", "blk.#.ffn_down", &[Hidden, FeedForward])),
    ]],
    keys: &[SIZE_KEYS, &[Real("attention.layer_norm_epsilon", "layer_norm_epsilon")]],
    fixed: &[
        ("activation_function", r#"["gelu_new", "gelu_pytorch_tanh", "gelu_fast", "gelu"]"#),
        ("scale_attn_weights", "[true]"),
        ("scale_attn_by_inverse_layer_idx", "[false]"),
    ],
    rope: Rope::None,
    complete: |config| {
        config.settings.set("intermediate_size", config.dim(FeedForward)?);
        Ok(())
    },
    ..DECODER
};

pub(super) const BERT: Family = Family {
    name: "bert",
    model_type: "bert",
    classes: &["BertModel", "BertForMaskedLM", "BertForPreTraining"],
    defaults: r#"{"vocab_size": 30522, "hidden_size": 768, "intermediate_size": 3072,
        "num_hidden_layers": 12, "num_attention_heads": 12, "max_position_embeddings": 512,
        "type_vocab_size": 2, "layer_norm_eps": 1e-12}"#,
    base: "bert.",
    renames: &[(".gamma", ".weight"), (".beta", ".bias")],
    unused: &["pooler.", ".position_ids", "cls.predictions.", "cls.seq_relationship."],
    tensors: &[&[
        row("embeddings.word_embeddings", "token_embd", &[Vocabulary, Hidden]),
        row("embeddings.position_embeddings", "position_embd", &[Positions, Hidden]),
        row("embeddings.token_type_embeddings", "token_types", &[TokenTypes, Hidden]),
        row("embeddings.LayerNorm", "token_embd_norm", &[Hidden]).biased(),
        Row { hugging_face: "encoder.layer.#.attention.self.query", ..Q }.biased(),
        Row { hugging_face: "encoder.layer.#.attention.self.key", ..K }.biased(),
        Row { hugging_face: "encoder.layer.#.attention.self.value", ..V }.biased(),
        Row { hugging_face: "encoder.layer.#.attention.output.dense", ..O }.biased(),
        Row { hugging_face: "encoder.layer.#.intermediate.dense", ..UP }.biased(),
        Row { hugging_face: "encoder.layer.#.output.dense", ..DOWN }.biased(),
        row("encoder.layer.#.attention.output.LayerNorm", "blk.#.attn_output_norm", &[Hidden])
            .biased(),
        row("encoder.layer.#.output.LayerNorm", "blk.#.layer_output_norm", &[Hidden]).biased(),
    ]],
    head: Head::None,
    keys: &[SIZE_KEYS, &[Real("attention.layer_norm_epsilon", "layer_norm_eps")]],
    fixed: &[
        ("hidden_act", r#"["gelu", "gelu_new", "gelu_pytorch_tanh", "gelu_fast"]"#),
        ("position_embedding_type", r#"["absolute"]"#),
        ("is_decoder", "[false]"),
    ],
    rope: Rope::None,
    ..DECODER
};

pub(super) const BITNET: Family = Family {
    name: "bitnet",
    model_type: "bitnet",
    classes: &["BitNetForCausalLM", "BitnetForCausalLM"],
    defaults: r#"{"vocab_size": 128256, "hidden_size": 2560, "intermediate_size": 6912,
        "num_hidden_layers": 30, "num_attention_heads": 20, "num_key_value_heads": 5,
        "max_position_embeddings": 2048, "rms_norm_eps": 1e-5, "rope_theta": 500000,
        "hidden_act": "relu2"}"#,
    renames: &[(".inner_attn_ln.", ".attn_sub_norm."), (".ffn_layernorm.", ".ffn_sub_norm.")],
    tensors: &[
        FRAME,
        &[
            row("layers.#.self_attn.attn_sub_norm", "blk.#.attn_sub_norm", &[Hidden]),
            row("layers.#.mlp.ffn_sub_norm", "blk.#.ffn_sub_norm", &[FeedForward]),
            Q.change(Change::Ternary),
            K.change(Change::Ternary),
            V.change(Change::Ternary),
            O.change(Change::Ternary),
            GATE.change(Change::Ternary),
            UP.change(Change::Ternary),
            DOWN.change(Change::Ternary),
        ],
    ],
    head: Head::Never,
    keys: &[
        SIZE_KEYS,
        DECODER_KEYS,
        &[Text("rope.scaling.type", "linear"), Constant("rope.scaling.factor", 1.0)],
    ],
    ..DECODER
};
