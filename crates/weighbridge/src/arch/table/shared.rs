//! The rows, keys and settings that most families have.

use crate::arch::dim::Dim::{
    ExpertFeedForward, Experts, FeedForward, HeadSize, Hidden, KeyValue, Query, Rotary, Vocabulary,
};
use crate::arch::family::Key::{Count, Derived, Real};
use crate::arch::family::{Drafts, Family, Head, Key, Rope, Window};
use crate::arch::row::{Change, Row, row};

pub(super) const EMBEDDINGS: Row = row("embed_tokens", "token_embd", &[Vocabulary, Hidden]);
pub(super) const FINAL_NORM: Row = row("norm", "output_norm", &[Hidden]);
pub(super) const ATTENTION_NORM: Row =
    row("layers.#.input_layernorm", "blk.#.attn_norm", &[Hidden]);
pub(super) const FFN_NORM: Row =
    row("layers.#.post_attention_layernorm", "blk.#.ffn_norm", &[Hidden]);
pub(super) const POST_ATTENTION_NORM: Row = Row { gguf: "blk.#.post_attention_norm", ..FFN_NORM };
pub(super) const Q: Row = row("layers.#.self_attn.q_proj", "blk.#.attn_q", &[Query, Hidden]);
pub(super) const K: Row = row("layers.#.self_attn.k_proj", "blk.#.attn_k", &[KeyValue, Hidden]);
pub(super) const V: Row = row("layers.#.self_attn.v_proj", "blk.#.attn_v", &[KeyValue, Hidden]);
pub(super) const O: Row = row("layers.#.self_attn.o_proj", "blk.#.attn_output", &[Hidden, Query]);
pub(super) const Q_NORM: Row = row("layers.#.self_attn.q_norm", "blk.#.attn_q_norm", &[HeadSize]);
pub(super) const K_NORM: Row = row("layers.#.self_attn.k_norm", "blk.#.attn_k_norm", &[HeadSize]);
pub(super) const GATE: Row =
    row("layers.#.mlp.gate_proj", "blk.#.ffn_gate", &[FeedForward, Hidden]);
pub(super) const UP: Row = row("layers.#.mlp.up_proj", "blk.#.ffn_up", &[FeedForward, Hidden]);
pub(super) const DOWN: Row =
    row("layers.#.mlp.down_proj", "blk.#.ffn_down", &[Hidden, FeedForward]);
pub(super) const FRAME: &[Row] = &[EMBEDDINGS, FINAL_NORM, ATTENTION_NORM, FFN_NORM];

pub(super) const fn router(name: &'static str) -> Row {
    row(name, "blk.#.ffn_gate_inp", &[Experts, Hidden])
}

pub(super) const fn gate_experts(name: &'static str) -> Row {
    row(name, "blk.#.ffn_gate_exps", &[Experts, ExpertFeedForward, Hidden])
}

pub(super) const fn up_experts(name: &'static str) -> Row {
    row(name, "blk.#.ffn_up_exps", &[Experts, ExpertFeedForward, Hidden])
}

pub(super) const fn down_experts(name: &'static str) -> Row {
    row(name, "blk.#.ffn_down_exps", &[Experts, Hidden, ExpertFeedForward])
}

pub(super) const STACKED_GATE: Change = Change::Stacked { fused: "gate_up_proj", half: Some(0) };
pub(super) const STACKED_UP: Change = Change::Stacked { fused: "gate_up_proj", half: Some(1) };
pub(super) const STACKED_DOWN: Change = Change::Stacked { fused: "down_proj", half: None };

pub(super) const ROUTED_EXPERTS: [Row; 4] = [
    router("layers.#.mlp.gate"),
    down_experts("layers.#.mlp.experts.@.down_proj").change(STACKED_DOWN),
    gate_experts("layers.#.mlp.experts.@.gate_proj").change(STACKED_GATE),
    up_experts("layers.#.mlp.experts.@.up_proj").change(STACKED_UP),
];

pub(super) const SIZE_KEYS: &[Key] = &[
    Count("block_count", "num_hidden_layers"),
    Count("context_length", "max_position_embeddings"),
    Count("embedding_length", "hidden_size"),
    Count("feed_forward_length", "intermediate_size"),
    Count("attention.head_count", "num_attention_heads"),
];
pub(super) const DECODER_KEYS: &[Key] = &[
    Count("attention.head_count_kv", "num_key_value_heads"),
    Real("attention.layer_norm_rms_epsilon", "rms_norm_eps"),
    Count("attention.key_length", "head_dim"),
    Count("attention.value_length", "head_dim"),
];
pub(super) const LLAMA_KEYS: &[Key] =
    &[Derived("vocab_size", Vocabulary), Derived("rope.dimension_count", Rotary)];
pub(super) const EXPERT_KEYS: &[Key] = &[
    Count("expert_count", "num_local_experts"),
    Count("expert_used_count", "num_experts_per_tok"),
];

pub(super) const SILU: (&str, &str) = ("hidden_act", r#"["silu", "swish"]"#);
pub(super) const GEMMA_GELU: (&str, &str) =
    ("hidden_activation", r#"["gelu_pytorch_tanh", "gelu_new", "gelu_fast", "gelu"]"#);

pub(super) const DECODER: Family = Family {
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
    drafts: Drafts::None,
    tokenizer: &[],
    wrapper: None,
    has_mark: |_| Ok(false),
    assumed: "{}",
    complete: |_| Ok(()),
    write: |_, _, _| Ok(()),
    read: |_, _, _| Ok(()),
};
