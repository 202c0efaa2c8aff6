//! The supported architectures. A new one is a [`Family`] here and a line in [`FAMILIES`].
//!
//! Names and keys are llama.cpp's; the defaults are those of transformers' config classes.

use super::config::Dim::{
    ExpertFeedForward, Experts, FeedForward, GateAndUp, HeadSize, Heads, Hidden, KeyValue,
    Positions, Query, QueryKeyValue, Rotary, TokenTypes, Vocabulary,
};
use super::family::Key::{AlwaysOn, Constant, Count, Derived, Real, Text};
use super::family::{Change, Dialect, Family, Head, Key, Rope, Row, Window, row};

pub(super) const FAMILIES: &[&Family] = &[
    &LLAMA, &MISTRAL, &MIXTRAL, &QWEN2, &QWEN3, &QWEN3_MOE, &GEMMA2, &GEMMA3, &PHI3, &GPT_OSS,
    &GPT2, &BERT, &BITNET,
];

pub(super) const OUTPUT: Row = row("lm_head", "output", &[Vocabulary, Hidden]);
const EMBEDDINGS: Row = row("embed_tokens", "token_embd", &[Vocabulary, Hidden]);
const FINAL_NORM: Row = row("norm", "output_norm", &[Hidden]);
const ATTENTION_NORM: Row = row("layers.#.input_layernorm", "blk.#.attn_norm", &[Hidden]);
const FFN_NORM: Row = row("layers.#.post_attention_layernorm", "blk.#.ffn_norm", &[Hidden]);
const POST_ATTENTION_NORM: Row = Row { gguf: "blk.#.post_attention_norm", ..FFN_NORM };
const Q: Row = row("layers.#.self_attn.q_proj", "blk.#.attn_q", &[Query, Hidden]);
const K: Row = row("layers.#.self_attn.k_proj", "blk.#.attn_k", &[KeyValue, Hidden]);
const V: Row = row("layers.#.self_attn.v_proj", "blk.#.attn_v", &[KeyValue, Hidden]);
const O: Row = row("layers.#.self_attn.o_proj", "blk.#.attn_output", &[Hidden, Query]);
const Q_NORM: Row = row("layers.#.self_attn.q_norm", "blk.#.attn_q_norm", &[HeadSize]);
const K_NORM: Row = row("layers.#.self_attn.k_norm", "blk.#.attn_k_norm", &[HeadSize]);
const GATE: Row = row("layers.#.mlp.gate_proj", "blk.#.ffn_gate", &[FeedForward, Hidden]);
const UP: Row = row("layers.#.mlp.up_proj", "blk.#.ffn_up", &[FeedForward, Hidden]);
const DOWN: Row = row("layers.#.mlp.down_proj", "blk.#.ffn_down", &[Hidden, FeedForward]);
const FRAME: &[Row] = &[EMBEDDINGS, FINAL_NORM, ATTENTION_NORM, FFN_NORM];

const fn router(name: &'static str) -> Row {
    row(name, "blk.#.ffn_gate_inp", &[Experts, Hidden]).f32()
}

const fn gate_experts(name: &'static str) -> Row {
    row(name, "blk.#.ffn_gate_exps", &[Experts, ExpertFeedForward, Hidden])
}

const fn up_experts(name: &'static str) -> Row {
    row(name, "blk.#.ffn_up_exps", &[Experts, ExpertFeedForward, Hidden])
}

const fn down_experts(name: &'static str) -> Row {
    row(name, "blk.#.ffn_down_exps", &[Experts, Hidden, ExpertFeedForward])
}

const STACKED_GATE: Change = Change::Stacked { fused: "gate_up_proj", half: Some(0) };
const STACKED_UP: Change = Change::Stacked { fused: "gate_up_proj", half: Some(1) };
const STACKED_DOWN: Change = Change::Stacked { fused: "down_proj", half: None };

const SIZE_KEYS: &[Key] = &[
    Count("block_count", "num_hidden_layers"),
    Count("context_length", "max_position_embeddings"),
    Count("embedding_length", "hidden_size"),
    Count("feed_forward_length", "intermediate_size"),
    Count("attention.head_count", "num_attention_heads"),
];
const DECODER_KEYS: &[Key] = &[
    Count("attention.head_count_kv", "num_key_value_heads"),
    Real("attention.layer_norm_rms_epsilon", "rms_norm_eps"),
    Count("attention.key_length", "head_dim"),
    Count("attention.value_length", "head_dim"),
];
const LLAMA_KEYS: &[Key] =
    &[Derived("vocab_size", Vocabulary), Derived("rope.dimension_count", Rotary)];
const EXPERT_KEYS: &[Key] = &[
    Count("expert_count", "num_local_experts"),
    Count("expert_used_count", "num_experts_per_tok"),
];

const SILU: (&str, &str) = ("hidden_act", r#"["silu", "swish"]"#);

const DECODER: Family = Family {
    name: "",
    model_type: "",
    classes: &[],
    defaults: "{}",
    spellings: &[],
    base: "model.",
    renames: &[],
    unused: &[],
    tensors: &[],
    head: Head::UnlessTied,
    keys: &[SIZE_KEYS, DECODER_KEYS],
    fixed: &[SILU],
    rope: Rope::Scaled,
    window: Window::None,
    query_scale_exception: None,
    dialect: Dialect::Plain,
};

const LLAMA_ATTENTION: &[Row] = &[
    Q.change(Change::Rotary).bias_if("attention_bias"),
    K.change(Change::Rotary).bias_if("attention_bias"),
    V.bias_if("attention_bias"),
    O.bias_if("attention_bias"),
];

const LLAMA: Family = Family {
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

const MISTRAL: Family = Family {
    model_type: "mistral",
    classes: &["MistralForCausalLM", "MistralModel"],
    defaults: r#"{"vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 14336,
        "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8,
        "max_position_embeddings": 131072, "rms_norm_eps": 1e-6, "sliding_window": 4096}"#,
    window: Window::Lost,
    ..LLAMA
};

const MIXTRAL: Family = Family {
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
    ..MISTRAL
};

const QWEN2: Family = Family {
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

const QWEN3: Family = Family {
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

const QWEN3_MOE: Family = Family {
    name: "qwen3moe",
    model_type: "qwen3_moe",
    classes: &["Qwen3MoeForCausalLM"],
    defaults: r#"{"vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 6144,
        "num_hidden_layers": 24, "num_attention_heads": 32, "num_key_value_heads": 4,
        "max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "sliding_window": 4096,
        "moe_intermediate_size": 768, "num_local_experts": 128, "num_experts_per_tok": 8,
        "norm_topk_prob": false}"#,
    spellings: &[("num_local_experts", "num_experts")],
    tensors: &[
        FRAME,
        &[Q, K, V, O, Q_NORM, K_NORM],
        &[
            router("layers.#.mlp.gate"),
            down_experts("layers.#.mlp.experts.@.down_proj").change(STACKED_DOWN),
            gate_experts("layers.#.mlp.experts.@.gate_proj").change(STACKED_GATE),
            up_experts("layers.#.mlp.experts.@.up_proj").change(STACKED_UP),
        ],
    ],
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

const GEMMA_LAYERS: &[Row] = &[
    FINAL_NORM.change(Change::PlusOne),
    ATTENTION_NORM.change(Change::PlusOne),
    POST_ATTENTION_NORM.change(Change::PlusOne),
    row("layers.#.pre_feedforward_layernorm", "blk.#.ffn_norm", &[Hidden]).change(Change::PlusOne),
    row("layers.#.post_feedforward_layernorm", "blk.#.post_ffw_norm", &[Hidden])
        .change(Change::PlusOne),
    Q,
    K,
    V,
    O,
    GATE,
    UP,
    DOWN,
];
const GEMMA_GELU: (&str, &str) =
    ("hidden_activation", r#"["gelu_pytorch_tanh", "gelu_new", "gelu_fast", "gelu"]"#);
const CAUSAL: (&str, &str) = ("use_bidirectional_attention", "[false]");

const GEMMA2: Family = Family {
    name: "gemma2",
    model_type: "gemma2",
    classes: &["Gemma2ForCausalLM"],
    defaults: r#"{"vocab_size": 256000, "hidden_size": 2304, "intermediate_size": 9216,
        "num_hidden_layers": 26, "num_attention_heads": 8, "num_key_value_heads": 4,
        "head_dim": 256, "max_position_embeddings": 8192, "rms_norm_eps": 1e-6,
        "tie_word_embeddings": true, "query_pre_attn_scalar": 256, "sliding_window": 4096,
        "final_logit_softcapping": 30.0, "attn_logit_softcapping": 50.0}"#,
    tensors: &[&[EMBEDDINGS], GEMMA_LAYERS],
    head: Head::Never,
    keys: &[
        SIZE_KEYS,
        DECODER_KEYS,
        &[
            AlwaysOn("attn_logit_softcapping", "attn_logit_softcapping"),
            AlwaysOn("final_logit_softcapping", "final_logit_softcapping"),
        ],
    ],
    fixed: &[GEMMA_GELU, CAUSAL],
    window: Window::Periodic { usual: 2, optional: false },
    query_scale_exception: Some(46),
    dialect: Dialect::Gemma,
    ..DECODER
};

const GEMMA3: Family = Family {
    name: "gemma3",
    model_type: "gemma3_text",
    classes: &["Gemma3ForCausalLM"],
    defaults: r#"{"vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216,
        "num_hidden_layers": 26, "num_attention_heads": 8, "num_key_value_heads": 4,
        "head_dim": 256, "max_position_embeddings": 131072, "rms_norm_eps": 1e-6,
        "tie_word_embeddings": true, "query_pre_attn_scalar": 256, "sliding_window": 4096,
        "rope_theta": 1e6}"#,
    tensors: &[
        &[EMBEDDINGS.change(Change::Trimmed)],
        GEMMA_LAYERS,
        &[Q_NORM.change(Change::PlusOne), K_NORM.change(Change::PlusOne)],
    ],
    head: Head::UnlessTied,
    keys: &[SIZE_KEYS, DECODER_KEYS, &[Real("final_logit_softcapping", "final_logit_softcapping")]],
    fixed: &[GEMMA_GELU, CAUSAL, ("attn_logit_softcapping", "[null]")],
    rope: Rope::Gemma3,
    window: Window::Periodic { usual: 6, optional: true },
    query_scale_exception: Some(62),
    ..GEMMA2
};

const PHI3: Family = Family {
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
    dialect: Dialect::Phi3,
    ..DECODER
};

const fn alternating(row: Row, parity: Option<u64>) -> Row {
    row.change(Change::Experts { parity }).bare().biased()
}

const GPT_OSS: Family = Family {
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

const GPT2: Family = Family {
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
        row("wpe", "position_embd", &[Positions, Hidden]).f32(),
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
    ..DECODER
};

const BERT: Family = Family {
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
        row("embeddings.position_embeddings", "position_embd", &[Positions, Hidden]).f32(),
        row("embeddings.token_type_embeddings", "token_types", &[TokenTypes, Hidden]).f32(),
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

const BITNET: Family = Family {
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
