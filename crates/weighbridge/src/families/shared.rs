//! The rules, keys and fields that most families have, and the engine's terms for writing them.

pub(super) use crate::arch::Dim::*;
pub(super) use crate::arch::Field::*;
pub(super) use crate::arch::Key::*;
pub(super) use crate::arch::Operation::*;
pub(super) use crate::arch::{
    Component, Config, Context, Dim, FULL, Family, Field, Head, Key, KeyReader, KeyWriter, Mtp,
    Need, Operation, Projector, Rope, Rule, SLIDING, Series, Window, code, many, only, over, rule,
};
pub(super) use crate::error::Result;
pub(super) use crate::model::{Array, Losses, Model, Precision, Tensor, Value, bad_setting};
pub(super) use crate::tokenizer::Capability;

pub(super) const ONE: Dim = Constant(1);
pub(super) const TWO: Dim = Constant(2);
pub(super) const THREE: Dim = Constant(3);
pub(super) const ZERO: Dim = Constant(0);
pub(super) const QKV: Dim = Sum(&[Query, KeyValue, KeyValue]);

/// llama.cpp's usual RoPE pairs neighbouring rows, and transformers' the two halves of each head.
pub(super) const PAIRED: &[Operation] =
    &[Interleave { axis: 0, skip: ZERO, block: HeadSize, groups: TWO, unit: ONE }];

/// For a norm by which the model multiplies as `1 + weight`.
pub(super) const PLUS_ONE: &[Operation] = &[Add(1.0)];

pub(super) const EMBEDDINGS: Rule = rule("embed_tokens", "token_embd", &[Vocabulary, Hidden]);
pub(super) const FINAL_NORM: Rule = rule("norm", "output_norm", &[Hidden]);
pub(super) const ATTENTION_NORM: Rule = rule("#.input_layernorm", "#.attn_norm", &[Hidden]);
pub(super) const FFN_NORM: Rule = rule("#.post_attention_layernorm", "#.ffn_norm", &[Hidden]);
pub(super) const POST_ATTENTION_NORM: Rule =
    rule("#.post_attention_layernorm", "#.post_attention_norm", &[Hidden]);
pub(super) const Q: Rule = rule("#.self_attn.q_proj", "#.attn_q", &[Query, Hidden]);
pub(super) const K: Rule = rule("#.self_attn.k_proj", "#.attn_k", &[KeyValue, Hidden]);
pub(super) const V: Rule = rule("#.self_attn.v_proj", "#.attn_v", &[KeyValue, Hidden]);
pub(super) const O: Rule = rule("#.self_attn.o_proj", "#.attn_output", &[Hidden, Query]);
pub(super) const Q_NORM: Rule = rule("#.self_attn.q_norm", "#.attn_q_norm", &[HeadSize]);
pub(super) const K_NORM: Rule = rule("#.self_attn.k_norm", "#.attn_k_norm", &[HeadSize]);
pub(super) const GATE: Rule = rule("#.mlp.gate_proj", "#.ffn_gate", &[FeedForward, Hidden]);
pub(super) const UP: Rule = rule("#.mlp.up_proj", "#.ffn_up", &[FeedForward, Hidden]);
pub(super) const DOWN: Rule = rule("#.mlp.down_proj", "#.ffn_down", &[Hidden, FeedForward]);
pub(super) const FRAME: &[Rule] = &[EMBEDDINGS, FINAL_NORM, ATTENTION_NORM, FFN_NORM];

pub(super) const ROUTER: Rule = rule("#.mlp.gate", "#.ffn_gate_inp", &[Experts, Hidden]);
const STACK: &[Operation] = &[Stack(Experts)];
pub(super) const GATE_EXPERTS: Rule =
    rule("#.mlp.experts.@.gate_proj", "#.ffn_gate_exps", &[ExpertFeedForward, Hidden]).with(STACK);
pub(super) const UP_EXPERTS: Rule =
    rule("#.mlp.experts.@.up_proj", "#.ffn_up_exps", &[ExpertFeedForward, Hidden]).with(STACK);
pub(super) const DOWN_EXPERTS: Rule =
    rule("#.mlp.experts.@.down_proj", "#.ffn_down_exps", &[Hidden, ExpertFeedForward]).with(STACK);

pub(super) const GATE_AND_UP: Dim = Product(&[TWO, ExpertFeedForward]);
pub(super) const HALVES: Operation = Split(1, &[ExpertFeedForward, ExpertFeedForward]);
/// transformers 5 holds all of a layer's experts in two tensors.
pub(super) const FUSED_GATE_AND_UP: Rule =
    rule("#.mlp.experts.gate_up_proj", "", &[Experts, GATE_AND_UP, Hidden])
        .with(&[HALVES])
        .into_all(&["#.ffn_gate_exps", "#.ffn_up_exps"])
        .bare();
pub(super) const FUSED_DOWN: Rule =
    rule("#.mlp.experts.down_proj", "#.ffn_down_exps", &[Experts, Hidden, ExpertFeedForward])
        .bare();
pub(super) const ROUTED_EXPERTS: [Rule; 6] = [
    ROUTER,
    DOWN_EXPERTS,
    GATE_EXPERTS,
    UP_EXPERTS,
    FUSED_DOWN.alternative(|_| true),
    FUSED_GATE_AND_UP.alternative(|_| true),
];

/// What an MTP layer has besides an ordinary layer's tensors.
pub(super) const MTP: [Rule; 4] = only(
    |config, layer| Ok((layer >= config.layers()?).into()),
    [
        rule("#.eh_proj", "#.nextn.eh_proj", &[Hidden, Product(&[TWO, Hidden])]),
        rule("#.enorm", "#.nextn.enorm", &[Hidden]),
        rule("#.hnorm", "#.nextn.hnorm", &[Hidden]),
        rule("#.shared_head.norm", "#.nextn.shared_head_norm", &[Hidden]),
    ],
);
/// An MTP layer's own embeddings and head. Without them, it uses the model's.
pub(super) const MTP_VOCABULARY: &[Rule] = &only(
    |config, layer| Ok(if layer < config.layers()? { Need::Never } else { Need::Optional }),
    [
        rule("#.embed_tokens", "#.nextn.embed_tokens", &[Vocabulary, Hidden]),
        rule("#.shared_head.head", "#.nextn.shared_head_head", &[Vocabulary, Hidden]),
    ],
);
/// The tensors say how many MTP layers there are.
pub(super) const MTP_COUNT: Field = Irrelevant(&["num_nextn_predict_layers"]);

pub(super) const EPSILON_KEY: &str = "attention.layer_norm_epsilon";
pub(super) const WINDOW_KEY: &str = "attention.sliding_window";
pub(super) const PATTERN_KEY: &str = "attention.sliding_window_pattern";
pub(super) const SHARED_SIZE_KEY: &str = "expert_shared_feed_forward_length";
pub(super) const VOCABULARY_SIZE: Key = Derived("vocab_size", Vocabulary);
/// The names of an MTP layer that is stored outside the stack, as Qwen introduced them.
pub(super) const QWEN_MTP_NAMES: &[(&str, &str)] = &[
    ("mtp.fc.", "eh_proj."),
    ("mtp.pre_fc_norm_embedding.", "enorm."),
    ("mtp.pre_fc_norm_hidden.", "hnorm."),
    ("mtp.norm.", "shared_head.norm."),
    ("mtp.layers.0.", ""),
];

pub(super) const SIZE_KEYS: &[Key] = &[
    Needed("block_count", "num_hidden_layers"),
    Needed("context_length", "max_position_embeddings"),
    Needed("embedding_length", "hidden_size"),
    Count("feed_forward_length", "intermediate_size"),
    Count("attention.head_count", "num_attention_heads"),
];
pub(super) const DECODER_KEYS: &[Key] = &[
    Count("attention.head_count_kv", "num_key_value_heads"),
    Real("attention.layer_norm_rms_epsilon", "rms_norm_eps"),
    Count("attention.key_length", "head_dim"),
    Count("attention.value_length", "head_dim"),
];
pub(super) const EXPERT_KEYS: &[Key] = &[
    Count("expert_count", "num_local_experts"),
    Count("expert_used_count", "num_experts_per_tok"),
];

/// For a model in which llama.cpp gives some norms another epsilon than transformers does. With the
/// published values, neither matters.
pub(super) const SMALL_EPSILON: Field = AtMost("rms_norm_eps", 1e-5);

#[rustfmt::skip]
pub(super) const COMMON_FIELDS: &[Field] = &[
    Mapped(&["architectures", "quantization_config", "tie_word_embeddings", "vocab_size"]),
    // These only add tensors, and each tensor has a rule or is refused.
    Mapped(&["add_cross_attention", "attention_bias", "mlp_bias"]),
    // Training.
    Irrelevant(&[
        "attention_dropout", "attention_probs_dropout_prob", "attn_pdrop", "classifier_dropout",
        "embd_pdrop", "hidden_dropout", "hidden_dropout_prob", "initializer_range",
        "pretraining_tp", "resid_pdrop", "router_aux_loss_coef", "router_jitter_noise",
    ]),
    // How transformers runs the model, and what it returns.
    Irrelevant(&[
        "chunk_size_feed_forward", "dtype", "id2label", "is_encoder_decoder", "label2id",
        "output_hidden_states", "output_router_logits", "problem_type", "return_dict",
        "transformers_version", "use_cache",
    ]),
];
#[rustfmt::skip]
pub(super) const ATTENTION_FIELDS: Field = Mapped(&[
    "is_causal", "original_max_position_embeddings", "partial_rotary_factor", "rope_parameters",
    "rope_scaling", "rope_theta",
]);
pub(super) const DECODER_FIELDS: &[Field] = &[ATTENTION_FIELDS, Fixed("per_layer_config", "[]")];
pub(super) const SILU: Field = Fixed("hidden_act", r#"["silu", "swish"]"#);
/// llama.cpp runs them all as the approximation by tanh.
pub(super) const GELUS: &str = r#"["gelu_pytorch_tanh", "gelu_new", "gelu_fast", "gelu"]"#;
/// The same, for a class whose own is the exact one, which the way back then writes.
pub(super) const EXACT_GELU_FIRST: &str =
    r#"["gelu", "gelu_pytorch_tanh", "gelu_new", "gelu_fast"]"#;
pub(super) const GEMMA_GELU: Field = Fixed("hidden_activation", GELUS);

pub(super) const FAMILY: Family = Family {
    name: "",
    classes: &[],
    wrappers: &[],
    text_prefixes: &[],
    towers: &[],
    components: &[],
    tokenizer: &[],
    applies: |_| true,
    matches_keys: |_| Ok(false),
    runs_dense_modules: false,
    is_reversible: true,
};

pub(super) const DECODER: Component = Component {
    model_type: "",
    config: &["text_config", "llm_config"],
    prefix: "model.",
    outside: &["lm_head"],
    stack: ["layers.", "blk."],
    key_prefix: "",
    rules: &[],
    joined: &[],
    head: Head::UnlessTied,
    renames: &[],
    unused: &[],
    spellings: &[],
    keys: &[SIZE_KEYS, DECODER_KEYS],
    fields: &[COMMON_FIELDS, DECODER_FIELDS, &[SILU]],
    rope: &[Rope::Linear, Rope::Yarn],
    window: Window::None,
    mtp: Mtp::None,
    defaults: "{}",
    assumed: "{}",
    inspect: |_, _| Ok(()),
    complete: |_| Ok(()),
    write: |_, _, _| Ok(()),
    read: |_, _, _| Ok(()),
};

/// For an architecture on which llama.cpp aborts unless some layer has a window.
pub(super) fn require_sliding(sliding: &[bool]) -> Result<()> {
    match sliding.contains(&true) {
        true => Ok(()),
        false => Err(bad_setting("layer_types", "llama.cpp needs a layer with a sliding window")),
    }
}
