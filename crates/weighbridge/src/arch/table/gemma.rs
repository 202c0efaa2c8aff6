//! Gemma 2 and 3.

use super::shared::*;
use crate::arch::dim::Dim::Hidden;
use crate::arch::family::Key::{AlwaysOn, Real};
use crate::arch::family::{Family, Head, Rope, Window};
use crate::arch::row::{Change, Row, row};
use crate::tokenizer::Capability;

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
const CAUSAL: (&str, &str) = ("use_bidirectional_attention", "[false]");

pub(super) const GEMMA2: Family = Family {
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
    tokenizer: &[Capability::NoSpacePrefix],
    ..DECODER
};

pub(super) const GEMMA3: Family = Family {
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
