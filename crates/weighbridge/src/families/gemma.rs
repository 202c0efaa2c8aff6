//! Gemma 2 and 3.

use super::shared::*;

const GEMMA_LAYERS: &[Rule] = &[
    FINAL_NORM.with(PLUS_ONE),
    ATTENTION_NORM.with(PLUS_ONE),
    POST_ATTENTION_NORM.with(PLUS_ONE),
    rule("#.pre_feedforward_layernorm", "#.ffn_norm", &[Hidden]).with(PLUS_ONE),
    rule("#.post_feedforward_layernorm", "#.post_ffw_norm", &[Hidden]).with(PLUS_ONE),
    Q,
    K,
    V,
    O,
    GATE,
    UP,
    DOWN,
];
const CAUSAL: Field = Fixed("use_bidirectional_attention", "[false]");

/// llama.cpp takes the head size, but in the 27B model, which it knows by its depth, the hidden
/// size per head.
fn query_scalar<const LAYERS_OF_27B: u64>(config: &Config, _: u64) -> Result<u64> {
    match config.layers()? == LAYERS_OF_27B {
        true => Ok(config.dim(Hidden)? / config.dim(Heads)?),
        false => config.dim(HeadSize),
    }
}

pub(super) const GEMMA2: Family = Family {
    name: "gemma2",
    classes: &["Gemma2ForCausalLM"],
    components: &[Component {
        model_type: "gemma2",
        rules: &[&[EMBEDDINGS], GEMMA_LAYERS],
        head: Head::Never,
        keys: &[
            SIZE_KEYS,
            DECODER_KEYS,
            &[
                AlwaysOn("attn_logit_softcapping", "attn_logit_softcapping"),
                AlwaysOn("final_logit_softcapping", "final_logit_softcapping"),
            ],
        ],
        fields: &[
            COMMON_FIELDS,
            DECODER_FIELDS,
            &[
                GEMMA_GELU,
                CAUSAL,
                FixedAt("query_pre_attn_scalar", Computed(query_scalar::<46>)),
                Mapped(&["layer_types", "sliding_window"]),
            ],
        ],
        window: Window::Periodic { usual: 2, optional: false },
        ..DECODER
    }],
    tokenizer: &[Capability::NoSpacePrefix],
    ..FAMILY
};

pub(super) const GEMMA3: Family = Family {
    name: "gemma3",
    classes: &["Gemma3ForCausalLM"],
    wrappers: &[("gemma3", "Gemma3ForConditionalGeneration")],
    components: &[Component {
        model_type: "gemma3_text",
        rules: &[
            &[EMBEDDINGS.with(&[Trim])],
            GEMMA_LAYERS,
            &[Q_NORM.with(PLUS_ONE), K_NORM.with(PLUS_ONE)],
        ],
        head: Head::UnlessTied,
        keys: &[
            SIZE_KEYS,
            DECODER_KEYS,
            &[Real("final_logit_softcapping", "final_logit_softcapping")],
        ],
        fields: &[
            COMMON_FIELDS,
            DECODER_FIELDS,
            &[
                GEMMA_GELU,
                CAUSAL,
                Fixed("attn_logit_softcapping", "[null]"),
                FixedAt("query_pre_attn_scalar", Computed(query_scalar::<62>)),
                Mapped(&[
                    "layer_types",
                    "sliding_window",
                    "sliding_window_pattern",
                    "rope_local_base_freq",
                ]),
            ],
        ],
        rope: &[Rope::Linear, Rope::Yarn, Rope::SlidingBase],
        window: Window::Periodic { usual: 6, optional: true },
        ..GEMMA2.components[0]
    }],
    ..GEMMA2
};
