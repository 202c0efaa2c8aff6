//! Gemma 1, 2 and 3, Gemma 3's projector, and EmbeddingGemma.

use super::shared::*;
use super::towers::*;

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

pub(super) const GEMMA: Family = Family {
    name: "gemma",
    classes: &["GemmaForCausalLM"],
    components: &[Component {
        model_type: "gemma",
        rules: &[
            &[FINAL_NORM.with(PLUS_ONE), ATTENTION_NORM.with(PLUS_ONE), FFN_NORM.with(PLUS_ONE)],
            &[EMBEDDINGS, Q, K, V, O, GATE, UP, DOWN],
        ],
        head: Head::Never,
        fields: &[COMMON_FIELDS, DECODER_FIELDS, &[TANH_GELU, CAUSAL]],
        ..DECODER
    }],
    ..GEMMA2
};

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

const GEMMA3_FIELDS: &[Field] = &[
    GEMMA_GELU,
    Fixed("attn_logit_softcapping", "[null]"),
    Mapped(&["layer_types", "sliding_window", "sliding_window_pattern", "rope_local_base_freq"]),
];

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
            GEMMA3_FIELDS,
            &[CAUSAL, FixedAt("query_pre_attn_scalar", Computed(query_scalar::<62>))],
        ],
        rope: &[Rope::Linear, Rope::Yarn, Rope::SlidingBase],
        window: Window::Periodic { usual: 6, optional: true },
        ..GEMMA2.components[0]
    }],
    ..GEMMA2
};

pub(super) const EMBEDDING_GEMMA: Family = Family {
    name: "gemma-embedding",
    classes: &["Gemma3TextModel"],
    applies: |config| config.settings.is_on("use_bidirectional_attention"),
    runs_dense_modules: true,
    // The way back has no place for those modules.
    is_reversible: false,
    components: &[Component {
        head: Head::None,
        keys: &[SIZE_KEYS, DECODER_KEYS, &[Flag("attention.causal", false)]],
        fields: &[
            COMMON_FIELDS,
            DECODER_FIELDS,
            GEMMA3_FIELDS,
            &[
                Fixed("use_bidirectional_attention", "[true]"),
                FixedAt("query_pre_attn_scalar", HeadSize),
                Irrelevant(&["final_logit_softcapping"]),
            ],
        ],
        window: Window::Periodic { usual: 6, optional: false },
        write: |config, _, _| {
            let period = config.settings.size_or("sliding_window_pattern", 6)?;
            let full = config.each_layer(|layer| config.attends_fully(layer, SLIDING, period))?;
            let problem = "llama.cpp needs a layer with full attention";
            full.contains(&true).then_some(()).ok_or_else(|| bad_setting("layer_types", problem))
        },
        ..GEMMA3.components[0]
    }],
    ..GEMMA2
};

/// llama.cpp runs EmbeddingGemma only both ways, and other embedders of its class are causal.
pub(super) const CAUSAL_EMBEDDER: Family = Family {
    classes: EMBEDDING_GEMMA.classes,
    wrappers: &[],
    applies: |config| !(EMBEDDING_GEMMA.applies)(config),
    ..GEMMA3
};

pub(super) const GEMMA3_PROJECTOR: Projector = Projector {
    classes: &["Gemma3ForConditionalGeneration"],
    components: &[
        Component {
            model_type: "gemma3",
            prefix: "multi_modal_projector.",
            rules: &[&[
                rule("mm_soft_emb_norm", "mm.soft_emb_norm", &[VISION_HIDDEN]).with(PLUS_ONE),
                rule(
                    "mm_input_projection_weight",
                    "mm.input_projection",
                    &[VISION_HIDDEN, TEXT_HIDDEN],
                )
                .bare()
                .stored_as(Precision::F16),
            ]],
            keys: &[&[Text("projector_type", "gemma3")]],
            fields: &[
                COMMON_FIELDS,
                &[
                    SUBCONFIGS,
                    Mapped(&["mm_tokens_per_image"]),
                    Irrelevant(&["boi_token_index", "eoi_token_index", "image_token_index"]),
                    // Only the text model's are read.
                    Irrelevant(&["head_dim", "layer_types", "use_bidirectional_attention"]),
                ],
            ],
            write: write_pooling,
            ..WRAPPER
        },
        SIGLIP,
    ],
    ..PROJECTOR
};

/// The side of the square of patches that make one token.
fn write_pooling(config: &Config, keys: &mut KeyWriter, _: &mut Losses) -> Result<()> {
    let settings = &config.settings;
    let patches =
        settings.size("vision_config.image_size")? / settings.size("vision_config.patch_size")?;
    let tokens = settings.size("mm_tokens_per_image")?.isqrt();
    match patches / tokens {
        side if side == 0 || !patches.is_multiple_of(side) => {
            let problem = format!("{patches} patches along a side do not make {tokens} tokens");
            Err(bad_setting("mm_tokens_per_image", problem))
        }
        4 => Ok(()),
        side => keys.set_size("vision.projector.scale_factor", side),
    }
}
