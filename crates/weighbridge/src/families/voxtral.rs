//! Voxtral, which is Llama behind Whisper's encoder, and Voxtral Realtime, which transcribes a
//! stream with a causal encoder.

use super::llama::{LLAMA, LLAMA_ATTENTION, MISTRAL3};
use super::shared::*;
use super::towers::*;
use super::whisper::{
    ADAPTER_IN, ADAPTER_OUT, CONVOLUTION_BIASES, CONVOLUTIONS, MEL_KEY, WHISPER, check_spectrogram,
};

const CLASS: &str = "VoxtralForConditionalGeneration";
const REALTIME_CLASS: &str = "VoxtralRealtimeForConditionalGeneration";
const STACK_KEY: &str = "audio.projector.stack_factor";
const DELAY_KEY: &str = "realtime_delay_tokens";

/// How many of the encoder's frames make up one token.
const STACKED: Dim = Quotient(&[Setting("audio_config.intermediate_size"), AUDIO_HIDDEN]);
const DOWNSAMPLED: Dim = Setting("downsample_factor");
/// The width of the network that scales a norm by the delay.
const CONDITION: Dim = Constant(32);

pub(super) const VOXTRAL: Family = Family {
    classes: &[],
    wrappers: &[("voxtral", CLASS)],
    components: &[Component {
        defaults: r#"{
            "vocab_size": 131072, "hidden_size": 3072, "intermediate_size": 8192, "head_dim": 128,
            "num_hidden_layers": 30, "num_key_value_heads": 8, "max_position_embeddings": 131072,
            "rms_norm_eps": 1e-5, "rope_theta": 1e8
        }"#,
        ..LLAMA.components[0]
    }],
    ..LLAMA
};

pub(super) const VOXTRAL_PROJECTOR: Projector = Projector {
    classes: &[CLASS],
    components: &[
        Component {
            model_type: "voxtral",
            rules: &[&[
                ADAPTER_IN.shaped(&[TEXT_HIDDEN, Product(&[AUDIO_HIDDEN, STACKED])]),
                ADAPTER_OUT,
            ]],
            keys: &[&[Text("projector_type", "voxtral"), Derived(STACK_KEY, STACKED)]],
            fields: &[COMMON_FIELDS, &[SUBCONFIGS, PROJECTOR_GELU]],
            write: |_, _, losses| {
                let effect = "llama.cpp averages Voxtral's frames in pairs, which the model does \
                              not, and some versions abort on its projector";
                losses.lose("audio_frames", effect);
                Ok(())
            },
            ..WRAPPER
        },
        Component { model_type: "voxtral_encoder", ..WHISPER },
    ],
    ..PROJECTOR
};

const REALTIME_FIELDS: &[Field] = &[SUBCONFIGS, Irrelevant(&["head_dim", "sliding_window"])];

pub(super) const VOXTRAL_REALTIME: Family = Family {
    classes: &[REALTIME_CLASS],
    wrappers: &[("voxtral_realtime", REALTIME_CLASS)],
    components: &[
        Component {
            model_type: "voxtral_realtime_text",
            rules: &[
                FRAME,
                LLAMA_ATTENTION,
                &[
                    GATE,
                    UP,
                    DOWN,
                    rule("#.ada_rms_norm.linear1", "#.ffn_norm_ada_down", &[CONDITION, Hidden]),
                    rule("#.ada_rms_norm.linear2", "#.ffn_norm_ada_up", &[Hidden, CONDITION]),
                ],
            ],
            window: Window::CapsContext,
            defaults: r#"{
                "vocab_size": 131072, "hidden_size": 3072, "intermediate_size": 9216,
                "head_dim": 128, "num_hidden_layers": 26, "rms_norm_eps": 1e-5, "rope_theta": 1e6,
                "sliding_window": 8192, "tie_word_embeddings": true
            }"#,
            ..MISTRAL3.components[0]
        },
        Component {
            model_type: "voxtral_realtime",
            prefix: "time_embedding.",
            keys: &[&[Needed(DELAY_KEY, "default_num_delay_tokens")]],
            fields: &[
                COMMON_FIELDS,
                REALTIME_FIELDS,
                // The projector answers for these.
                &[Irrelevant(&[
                    "audio_length_per_tok",
                    "downsample_factor",
                    "projector_hidden_act",
                ])],
            ],
            ..WRAPPER
        },
    ],
    matches_keys: |keys| Ok(keys.count(DELAY_KEY)?.is_some()),
    is_reversible: false,
    ..MISTRAL3
};

pub(super) const VOXTRAL_REALTIME_PROJECTOR: Projector = Projector {
    classes: &[REALTIME_CLASS],
    components: &[
        Component {
            model_type: "voxtral_realtime",
            rules: &[&[
                ADAPTER_IN.shaped(&[TEXT_HIDDEN, Product(&[AUDIO_HIDDEN, DOWNSAMPLED])]),
                ADAPTER_OUT,
            ]],
            keys: &[&[Text("projector_type", "voxtral_rt"), Count(STACK_KEY, "downsample_factor")]],
            fields: &[
                COMMON_FIELDS,
                REALTIME_FIELDS,
                &[
                    PROJECTOR_GELU,
                    FixedAt("audio_length_per_tok", Product(&[TWO, DOWNSAMPLED])),
                    // The text model answers for this.
                    Irrelevant(&["default_num_delay_tokens"]),
                ],
            ],
            ..WRAPPER
        },
        Component {
            model_type: "voxtral_realtime_encoder",
            prefix: "audio_tower.",
            rules: &[
                CONVOLUTIONS,
                CONVOLUTION_BIASES,
                &[
                    rule("#.self_attn_layer_norm", "#.ln1", &[Hidden]),
                    rule("#.final_layer_norm", "#.ln2", &[Hidden]),
                    Q.with(PAIRED).biased(),
                    K.with(PAIRED),
                    V.biased(),
                    O.into("#.attn_out").biased(),
                    GATE,
                    UP,
                    DOWN.biased(),
                    rule("norm", "a.post_ln", &[Hidden]),
                ],
            ],
            renames: &[("embedder.", "")],
            keys: &[
                AUDIO_KEYS,
                &[
                    MEL_KEY,
                    Derived("audio.attention.head_dim", HeadSize),
                    Derived("audio.window_size", Setting("sliding_window")),
                    Real(AUDIO_EPSILON, "rms_norm_eps"),
                ],
            ],
            fields: &[
                COMMON_FIELDS,
                &[
                    SILU,
                    FIXED_ROPE,
                    Mapped(&["head_dim", "sliding_window"]),
                    // transformers does not use these.
                    Irrelevant(&["activation_function", "max_position_embeddings"]),
                ],
            ],
            write: |config, _, losses| {
                check_spectrogram(config, losses)?;
                check_rope(config, 1e6, losses)
            },
            ..AUDIO
        },
    ],
    ..PROJECTOR
};
