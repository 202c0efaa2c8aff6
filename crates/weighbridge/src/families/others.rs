//! The families without a close relative here.

use super::shared::*;
use crate::arch::ROUND_TO_TERNARY;
use crate::model::Type;

const QKV: Dim = Sum(&[Query, KeyValue, KeyValue]);
const TERNARY: &[Operation] = &[ROUND_TO_TERNARY];
const TOKEN_TYPES: Dim = Setting("type_vocab_size");
const TOKEN_TYPES_KEY: &str = "tokenizer.ggml.token_type_count";

pub(super) const PHI3: Family = Family {
    name: "phi3",
    classes: &["Phi3ForCausalLM"],
    components: &[Component {
        model_type: "phi3",
        rules: &[
            FRAME,
            &[
                rule("#.self_attn.qkv_proj", "#.attn_qkv", &[QKV, Hidden]),
                rule("#.mlp.gate_up_proj", "#.ffn_up", &[Product(&[TWO, FeedForward]), Hidden]),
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
        fields: &[COMMON_FIELDS, DECODER_FIELDS, &[SILU, Mapped(&["sliding_window"])]],
        rope: &[Rope::Linear, Rope::Yarn, Rope::LongFactors, Rope::Partial],
        window: Window::CapsContext,
        ..DECODER
    }],
    tokenizer: &[Capability::VerbatimAddedTokens],
    ..FAMILY
};

/// Gate and up alternate in gpt-oss's experts.
const UNZIP: Operation = Interleave {
    axis: 1,
    skip: Constant(0),
    block: GATE_AND_UP,
    groups: ExpertFeedForward,
    unit: ONE,
};
/// The stacks are `[experts, in, out]`, but in MXFP4 `[experts, out, in]`.
const GPT_OSS_EXPERTS: &[Rule] = &[
    FUSED_GATE_AND_UP.shaped(&[Experts, Hidden, GATE_AND_UP]).with(&[Transpose, UNZIP, HALVES]),
    FUSED_DOWN.shaped(&[Experts, ExpertFeedForward, Hidden]).with(&[Transpose]),
    FUSED_GATE_AND_UP.with(&[UNZIP, HALVES]).alternative(|stack| stack.dtype == Type::MXFP4),
    FUSED_DOWN.alternative(|stack| stack.dtype == Type::MXFP4),
    many(
        &[("#.mlp.experts.gate_up_proj_bias", &[Experts, GATE_AND_UP])],
        &[UNZIP, HALVES],
        &["#.ffn_gate_exps.bias", "#.ffn_up_exps.bias"],
    )
    .whole(),
    rule("#.mlp.experts.down_proj_bias", "#.ffn_down_exps.bias", &[Experts, Hidden]).whole(),
];

pub(super) const GPT_OSS: Family = Family {
    name: "gpt-oss",
    classes: &["GptOssForCausalLM"],
    components: &[Component {
        model_type: "gpt_oss",
        rules: &[
            &[
                EMBEDDINGS,
                FINAL_NORM,
                ATTENTION_NORM,
                POST_ATTENTION_NORM,
                Q.biased(),
                K.biased(),
                V.biased(),
                O.biased(),
                rule("#.self_attn.sinks", "#.attn_sinks", &[Heads]).bare(),
                ROUTER.named("#.mlp.router").biased(),
            ],
            GPT_OSS_EXPERTS,
        ],
        head: Head::Always,
        keys: &[
            SIZE_KEYS,
            DECODER_KEYS,
            EXPERT_KEYS,
            &[Derived("expert_feed_forward_length", ExpertFeedForward)],
        ],
        fields: &[
            COMMON_FIELDS,
            DECODER_FIELDS,
            &[
                Fixed("swiglu_limit", "[7.0]"),
                Fixed("swiglu_alpha", "[1.702]"),
                Mapped(&["layer_types", "sliding_window"]),
                Irrelevant(&["hidden_act"]),
            ],
        ],
        rope: &[Rope::Linear, Rope::Yarn, Rope::YarnToleratesTruncation],
        window: Window::Periodic { usual: 2, optional: false },
        ..DECODER
    }],
    ..FAMILY
};

/// GPT-2 stores a projection as `[in, out]`.
const fn convolution(rule: Rule) -> Rule {
    rule.with(&[Transpose]).biased()
}

pub(super) const GPT2: Family = Family {
    name: "gpt2",
    classes: &["GPT2LMHeadModel", "GPT2Model"],
    components: &[Component {
        model_type: "gpt2",
        prefix: "transformer.",
        stack: ["h.", "blk."],
        rules: &[&[
            rule("wte", "token_embd", &[Vocabulary, Hidden]),
            rule("wpe", "position_embd", &[Positions, Hidden]),
            rule("ln_f", "output_norm", &[Hidden]).biased(),
            rule("#.ln_1", "#.attn_norm", &[Hidden]).biased(),
            rule("#.ln_2", "#.ffn_norm", &[Hidden]).biased(),
            convolution(rule("#.attn.c_attn", "#.attn_qkv", &[Hidden, QKV])),
            convolution(rule("#.attn.c_proj", "#.attn_output", &[Query, Hidden])),
            convolution(rule("#.mlp.c_fc", "#.ffn_up", &[Hidden, FeedForward])),
            convolution(rule("#.mlp.c_proj", "#.ffn_down", &[FeedForward, Hidden])),
        ]],
        unused: &[".attn.bias", ".attn.masked_bias"],
        spellings: &[
            ("hidden_size", "n_embd"),
            ("intermediate_size", "n_inner"),
            ("num_hidden_layers", "n_layer"),
            ("num_attention_heads", "n_head"),
            ("max_position_embeddings", "n_positions"),
        ],
        keys: &[SIZE_KEYS, &[Real("attention.layer_norm_epsilon", "layer_norm_epsilon")]],
        fields: &[
            COMMON_FIELDS,
            &[
                Fixed(
                    "activation_function",
                    r#"["gelu_new", "gelu_pytorch_tanh", "gelu_fast", "gelu"]"#,
                ),
                Fixed("scale_attn_weights", "[true]"),
                Fixed("scale_attn_by_inverse_layer_idx", "[false]"),
                Mapped(&["is_causal"]),
                // Precision, and the head for multiple choice.
                Irrelevant(&["reorder_and_upcast_attn", "summary_type", "summary_use_proj"]),
                Irrelevant(&["summary_activation", "summary_proj_to_labels"]),
                Irrelevant(&["summary_first_dropout", "summary_last_dropout"]),
            ],
        ],
        rope: &[],
        complete: |config| {
            config.settings.set("intermediate_size", config.dim(FeedForward)?);
            Ok(())
        },
        ..DECODER
    }],
    ..FAMILY
};

pub(super) const BERT: Family = Family {
    name: "bert",
    classes: &["BertModel", "BertForMaskedLM", "BertForPreTraining"],
    components: &[Component {
        model_type: "bert",
        prefix: "bert.",
        stack: ["encoder.layer.", "blk."],
        rules: &[&[
            rule("embeddings.word_embeddings", "token_embd", &[Vocabulary, Hidden]),
            rule("embeddings.position_embeddings", "position_embd", &[Positions, Hidden]),
            rule("embeddings.token_type_embeddings", "token_types", &[TOKEN_TYPES, Hidden]),
            rule("embeddings.LayerNorm", "token_embd_norm", &[Hidden]).biased(),
            Q.named("#.attention.self.query").biased(),
            K.named("#.attention.self.key").biased(),
            V.named("#.attention.self.value").biased(),
            O.named("#.attention.output.dense").biased(),
            UP.named("#.intermediate.dense").biased(),
            DOWN.named("#.output.dense").biased(),
            rule("#.attention.output.LayerNorm", "#.attn_output_norm", &[Hidden]).biased(),
            rule("#.output.LayerNorm", "#.layer_output_norm", &[Hidden]).biased(),
        ]],
        head: Head::None,
        renames: &[(".gamma", ".weight"), (".beta", ".bias")],
        unused: &["pooler.", ".position_ids", "cls.predictions.", "cls.seq_relationship."],
        keys: &[SIZE_KEYS, &[Real("attention.layer_norm_epsilon", "layer_norm_eps")]],
        fields: &[
            COMMON_FIELDS,
            &[
                Fixed("hidden_act", r#"["gelu", "gelu_new", "gelu_pytorch_tanh", "gelu_fast"]"#),
                Fixed("position_embedding_type", r#"["absolute"]"#),
                Fixed("is_decoder", "[false]"),
                Mapped(&["type_vocab_size"]),
                // It only turns a check of the sizes off.
                Irrelevant(&["embedding_size"]),
            ],
        ],
        rope: &[],
        write: write_encoder,
        read: |_, keys, config| {
            config.settings.set("type_vocab_size", keys.metadata.unsigned(TOKEN_TYPES_KEY));
            Ok(())
        },
        ..DECODER
    }],
    ..FAMILY
};

fn write_encoder(config: &Config, keys: &mut KeyWriter, _: &mut Losses) -> Result<()> {
    keys.set("attention.causal", false);
    keys.metadata.set(TOKEN_TYPES_KEY, config.dim(TOKEN_TYPES)? as u32);
    Ok(())
}

pub(super) const BITNET: Family = Family {
    name: "bitnet",
    classes: &["BitNetForCausalLM", "BitnetForCausalLM"],
    components: &[Component {
        model_type: "bitnet",
        rules: &[
            FRAME,
            &[
                rule("#.self_attn.attn_sub_norm", "#.attn_sub_norm", &[Hidden]),
                rule("#.mlp.ffn_sub_norm", "#.ffn_sub_norm", &[FeedForward]),
                Q.with(TERNARY),
                K.with(TERNARY),
                V.with(TERNARY),
                O.with(TERNARY),
                GATE.with(TERNARY),
                UP.with(TERNARY),
                DOWN.with(TERNARY),
            ],
        ],
        head: Head::Never,
        renames: &[(".inner_attn_ln.", ".attn_sub_norm."), (".ffn_layernorm.", ".ffn_sub_norm.")],
        // The reference converter writes a scaling that does nothing.
        write: |_, keys, _| {
            keys.set("rope.scaling.type", "linear");
            keys.set("rope.scaling.factor", 1.0_f32);
            Ok(())
        },
        ..DECODER
    }],
    ..FAMILY
};
