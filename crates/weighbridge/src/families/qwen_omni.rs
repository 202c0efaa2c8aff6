//! Qwen3-Omni's thinker and Qwen3-ASR, which share an audio encoder. llama.cpp runs their text
//! models as Qwen3-VL's.

use super::qwen::{ALL_LAYERS_ROUTED, QWEN3};
use super::qwen_vision::{IDLE_LAYER_TYPES, QWEN3_VISION, deepstack};
use super::qwen_vl::*;
use super::shared::*;
use super::towers::*;
use crate::arch::join;
use crate::decode::from_rows;
use crate::model::Type;
use crate::ops::cast;

const TEXT_OBJECTS: &[&str] = &["thinker_config.text_config", "text_config"];
/// llama.cpp would otherwise take a comma for the start token.
const ROLES: [Capability; 2] =
    [Capability::Role("bos", "<|im_end|>"), Capability::Role("eos", "<|im_end|>")];
/// The publisher's template drops the text that marks a recording's place in llama.cpp. The model
/// names the language before `<asr_text>`, which llama.cpp splits off if it looks like reasoning.
const ASR_TEMPLATE: &str = "{% for turn in messages %}<|im_start|>{{ turn.role ~ '\\n' }}\
    {% if turn.reasoning_content %}{{ turn.reasoning_content }}<asr_text>{% endif %}\
    {{ turn.content }}<|im_end|>{{ '\\n' }}{% endfor %}\
    {% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}";

pub(super) const QWEN3_OMNI: Family = Family {
    wrappers: &[("qwen3_omni_moe", "Qwen3OmniMoeForConditionalGeneration")],
    text_prefixes: &["thinker."],
    towers: &["thinker.visual.", "thinker.audio_tower."],
    components: &[Component {
        model_type: "qwen3_omni_moe.thinker_config.text_config",
        config: TEXT_OBJECTS,
        fields: &[
            COMMON_FIELDS,
            DECODER_FIELDS,
            ALL_LAYERS_ROUTED,
            &[
                SILU,
                IDLE_LAYER_TYPES,
                Fixed("norm_topk_prob", "[true]"),
                Fixed("sliding_window", "[]"),
            ],
        ],
        ..QWEN3_VL_MOE.components[0]
    }],
    tokenizer: &ROLES,
    ..QWEN3_VL_MOE
};

pub(super) const QWEN3_ASR: Family = Family {
    name: "qwen3vl",
    wrappers: &[("qwen3_asr", "Qwen3ASRForConditionalGeneration")],
    components: &[Component {
        config: TEXT_OBJECTS,
        rules: &[FRAME, QWEN3_LAYER, &[GATE, UP, DOWN]],
        keys: &[SIZE_KEYS, DECODER_KEYS, &[Derived(DEEPSTACK_KEY, ZERO)]],
        rope: QWEN3_VL.components[0].rope,
        inspect: DECODER.inspect,
        // Its RoPE is plain, which is M-RoPE with every frequency in a section.
        complete: |config| {
            let waves = config.dim(HeadSize)? / 2;
            config.default_rope("mrope_section", [2, 1, 0].map(|more| (waves + more) / 3));
            Ok(())
        },
        ..QWEN3.components[0]
    }],
    tokenizer: &[ROLES[0], ROLES[1], Capability::ChatTemplate(ASR_TEMPLATE)],
    ..QWEN3_OMNI
};

const CHANNELS: Dim = Setting("downsample_hidden_size");
/// What three strides of two leave of the spectrum.
const BANDS: Dim = Computed(|config, _| Ok(config.settings.size("num_mel_bins")?.div_ceil(8)));
const POSITION_COUNT: u64 = 1500;

const fn kernel(source: &'static str, target: &'static str, shape: &'static [Dim]) -> Rule {
    rule(source, target, shape).stored_as(Precision::F16)
}
const fn kernel_bias(source: &'static str, target: &'static str) -> Rule {
    rule(source, target, &[CHANNELS]).with(&[Reshape(&[CHANNELS, ONE, ONE])]).whole()
}
const ENCODER: &[Rule] = &[
    kernel("conv2d1", "a.conv2d.1", &[CHANNELS, ONE, THREE, THREE]),
    kernel("conv2d2", "a.conv2d.2", &[CHANNELS, CHANNELS, THREE, THREE]),
    kernel("conv2d3", "a.conv2d.3", &[CHANNELS, CHANNELS, THREE, THREE]),
    kernel_bias("conv2d1.bias", "a.conv2d.1.bias"),
    kernel_bias("conv2d2.bias", "a.conv2d.2.bias"),
    kernel_bias("conv2d3.bias", "a.conv2d.3.bias"),
    kernel("conv_out", "a.conv_out", &[Hidden, Product(&[CHANNELS, BANDS])]),
    many(&[], &[code(&[&[Constant(POSITION_COUNT), Hidden]], sinusoids)], &["a.position_embd"])
        .stored_as(Precision::F32),
    rule("#.self_attn_layer_norm", "#.ln1", &[Hidden]).biased(),
    rule("#.final_layer_norm", "#.ln2", &[Hidden]).biased(),
    Q.shaped(SQUARE).biased(),
    K.shaped(SQUARE).biased(),
    V.shaped(SQUARE).biased(),
    rule("#.self_attn.out_proj", "#.attn_out", SQUARE).biased(),
    UP.named("#.fc1").biased(),
    DOWN.named("#.fc2").biased(),
    rule("ln_post", "a.post_ln", &[Hidden]).biased(),
    rule("proj1", "mm.a.mlp.1", SQUARE).biased(),
];
const OUTPUT: Rule = rule("proj2", "mm.a.mlp.2", &[TEXT_HIDDEN, Hidden]);
/// A picture's embeddings with those of its deepstack.
const INPUT_WIDTH: Dim = Product(&[
    TEXT_HIDDEN,
    Computed(|config, _| Ok(1 + config.settings.count_or_zero("vision_config.deepstack_count")?)),
]);

const ASR_ENCODER: Component = Component {
    model_type: "qwen3_asr_encoder",
    config: &["thinker_config.audio_config", "audio_config"],
    prefix: "audio_tower.",
    rules: &[ENCODER, &[OUTPUT.biased()]],
    spellings: &[
        ("num_hidden_layers", "encoder_layers"),
        ("num_attention_heads", "encoder_attention_heads"),
        ("hidden_size", "d_model"),
        ("intermediate_size", "encoder_ffn_dim"),
    ],
    keys: &[
        AUDIO_KEYS,
        &[
            Text("audio.projector_type", "qwen3a"),
            Count("audio.num_mel_bins", "num_mel_bins"),
            Formula(AUDIO_EPSILON, |_| Ok(1e-5)),
        ],
    ],
    fields: &[
        COMMON_FIELDS,
        &[
            Fixed("activation_function", r#"["gelu"]"#),
            Fixed("n_window", "[50]"),
            Fixed("n_window_infer", "[800]"),
            FixedAt("output_dim", TEXT_HIDDEN),
            NO_ATTENTION,
            Mapped(&["downsample_hidden_size"]),
            Irrelevant(&["activation_dropout", "conv_chunksize", "dropout"]),
            // Positions start again in each window, and the model never applies this scale.
            Irrelevant(&["max_position_embeddings", "max_source_positions", "scale_embedding"]),
        ],
    ],
    ..AUDIO
};

pub(super) const QWEN3_ASR_PROJECTOR: Projector = Projector {
    classes: &["Qwen3ASRForConditionalGeneration"],
    components: &[
        Component {
            model_type: "qwen3_asr",
            // Names have lost this, so all tensors are the encoder's.
            prefix: "thinker.",
            fields: &[
                COMMON_FIELDS,
                &[SUBCONFIGS, NO_ATTENTION, Irrelevant(&["token_classification_bias"])],
            ],
            ..WRAPPER
        },
        // transformers has the last two matrices beside the tower, and the publisher within it.
        Component {
            prefix: "",
            renames: &[("audio_tower.", ""), ("multi_modal_projector.linear_", "proj")],
            ..ASR_ENCODER
        },
    ],
    ..PROJECTOR
};

pub(super) const QWEN3_OMNI_PROJECTOR: Projector = Projector {
    classes: &["Qwen3OmniMoeForConditionalGeneration"],
    components: &[
        Component {
            model_type: "qwen3_omni_moe",
            // These turn the text into speech.
            unused: &["talker.", "code2wav."],
            keys: &[&[Text("vision.projector_type", "qwen3vl_merger")]],
            fields: &[
                COMMON_FIELDS,
                &[
                    NO_ATTENTION,
                    Irrelevant(&[
                        "code2wav_config",
                        "enable_audio_output",
                        "talker_config",
                        "thinker_config",
                    ]),
                ],
            ],
            ..WRAPPER
        },
        Component {
            model_type: "qwen3_omni_moe.thinker_config.vision_config",
            config: &["thinker_config.vision_config"],
            renames: &[
                ("merger_list.", "deepstack_merger_list."),
                (".ln_q.", ".norm."),
                (".mlp.0.", ".linear_fc1."),
                (".mlp.2.", ".linear_fc2."),
            ],
            complete: |config| {
                config.settings.set("deepstack_count", deepstack(config)?.len());
                (QWEN3_VISION.complete)(config)
            },
            ..QWEN3_VISION
        },
        Component {
            model_type: "qwen3_omni_moe.thinker_config.audio_config",
            rules: &[
                ENCODER,
                &[
                    OUTPUT.with(&[code(&[&[INPUT_WIDTH, Hidden]], without_deepstack)]),
                    rule("proj2.bias", "mm.a.mlp.2.bias", &[TEXT_HIDDEN])
                        .with(&[code(&[&[INPUT_WIDTH]], without_deepstack)])
                        .whole(),
                ],
            ],
            ..ASR_ENCODER
        },
    ],
    ..PROJECTOR
};

/// llama.cpp needs sound's embeddings as wide as pictures'. Rows of zeros add nothing to a layer.
fn without_deepstack(tensors: Vec<Tensor>, context: &mut Context) -> Result<Vec<Tensor>> {
    let (own, width) = (&tensors[0], context.config.dim(INPUT_WIDTH)?);
    let with_rows = |rows| [&[rows], &own.shape()[1..]].concat();
    if width == own.shape()[0] {
        return Ok(tensors);
    }
    let zeros = from_rows(&own.name, with_rows(width - own.shape()[0]), |_, _, out| {
        out.fill(0.0);
        Ok(())
    })?;
    Ok(vec![join(vec![cast(own, Type::F32)?, zeros], 0, &with_rows(width))?])
}

/// Whisper's: the sines of all frequencies, then their cosines.
fn sinusoids(_: Vec<Tensor>, context: &mut Context) -> Result<Vec<Tensor>> {
    let width = context.config.dim(Hidden)?;
    let waves = (width / 2).max(2);
    let table =
        from_rows(&"positions".into(), vec![POSITION_COUNT, width], move |row, first, out| {
            for (column, value) in (first..).zip(out) {
                let exponent = (column % waves) as f64 / (waves - 1) as f64;
                let angle = row as f64 / 10_000_f64.powf(exponent);
                *value = if column < waves { angle.sin() } else { angle.cos() } as f32;
            }
            Ok(())
        })?;
    Ok(vec![table])
}
