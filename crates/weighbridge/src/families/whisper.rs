//! Whisper's encoder, and the models that put it before Qwen 2: Qwen2-Audio and Audio Flamingo 3.

use super::qwen::QWEN2;
use super::shared::*;
use super::towers::*;

const QWEN2_AUDIO_CLASS: &str = "Qwen2AudioForConditionalGeneration";
const FLAMINGO_CLASS: &str = "AudioFlamingo3ForConditionalGeneration";

const FIRST_CONVOLUTION: Rule =
    rule("conv1", "a.conv1d.1", &[Hidden, Setting("num_mel_bins"), THREE]);
const SECOND_CONVOLUTION: Rule = rule("conv2", "a.conv1d.2", &[Hidden, Hidden, THREE]);
pub(super) const CONVOLUTIONS: &[Rule] =
    &[FIRST_CONVOLUTION.stored_as(Precision::F16), SECOND_CONVOLUTION.stored_as(Precision::F16)];
/// llama.cpp adds these to a matrix with a row for each channel.
const COLUMN: &[Operation] = &[Reshape(&[Hidden, ONE])];
pub(super) const CONVOLUTION_BIASES: &[Rule] = &[
    rule("conv1.bias", "a.conv1d.1.bias", &[Hidden]).with(COLUMN).whole(),
    rule("conv2.bias", "a.conv1d.2.bias", &[Hidden]).with(COLUMN).whole(),
];
const TRANSFORMER: &[Rule] = &[
    rule("embed_positions", "a.position_embd", &[Setting("max_source_positions"), Hidden])
        .stored_as(Precision::F32),
    rule("#.self_attn_layer_norm", "#.ln1", &[Hidden]).biased(),
    rule("#.final_layer_norm", "#.ln2", &[Hidden]).biased(),
    Q.shaped(SQUARE).biased(),
    K.shaped(SQUARE),
    V.shaped(SQUARE).biased(),
    rule("#.self_attn.out_proj", "#.attn_out", SQUARE).biased(),
    UP.named("#.fc1").biased(),
    DOWN.named("#.fc2").biased(),
    rule("layer_norm", "a.post_ln", &[Hidden]).biased(),
];
pub(super) const MEL_KEY: Key = Count("audio.num_mel_bins", "num_mel_bins");

pub(super) const WHISPER: Component = Component {
    model_type: "qwen2_audio_encoder",
    prefix: "audio_tower.",
    rules: &[CONVOLUTIONS, CONVOLUTION_BIASES, TRANSFORMER],
    spellings: &[
        ("hidden_size", "d_model"),
        ("intermediate_size", "encoder_ffn_dim"),
        ("num_attention_heads", "encoder_attention_heads"),
        ("num_hidden_layers", "encoder_layers"),
    ],
    keys: &[AUDIO_KEYS, &[MEL_KEY, Formula(AUDIO_EPSILON, |_| Ok(1e-5))]],
    fields: &[
        COMMON_FIELDS,
        &[
            Fixed("activation_function", r#"["gelu"]"#),
            // llama.cpp always encodes thirty seconds.
            Fixed("max_source_positions", "[1500]"),
            Irrelevant(&["activation_dropout", "dropout", "encoder_layerdrop", "layerdrop"]),
            // transformers works the scale out and never applies it.
            Irrelevant(&["scale_embedding"]),
        ],
    ],
    write: |config, _, losses| check_spectrogram(config, losses),
    ..AUDIO
};

pub(super) const QWEN2_AUDIO: Family = Family {
    classes: &[],
    wrappers: &[("qwen2_audio", QWEN2_AUDIO_CLASS), ("audioflamingo3", FLAMINGO_CLASS)],
    ..QWEN2
};

pub(super) const QWEN2_AUDIO_PROJECTOR: Projector = Projector {
    classes: &[QWEN2_AUDIO_CLASS],
    components: &[
        Component {
            model_type: "qwen2_audio",
            rules: &[&[rule(
                "multi_modal_projector.linear",
                "mm.a.fc",
                &[TEXT_HIDDEN, AUDIO_HIDDEN],
            )
            .biased()]],
            keys: &[&[Text("projector_type", "qwen2a")]],
            fields: &[COMMON_FIELDS, &[SUBCONFIGS, Irrelevant(&["audio_token_index"])]],
            ..WRAPPER
        },
        WHISPER,
    ],
    ..PROJECTOR
};

pub(super) const ADAPTER_IN: Rule =
    rule("multi_modal_projector.linear_1", "mm.a.mlp.1", &[TEXT_HIDDEN, AUDIO_HIDDEN]);
pub(super) const ADAPTER_OUT: Rule =
    rule("multi_modal_projector.linear_2", "mm.a.mlp.2", &[TEXT_HIDDEN, TEXT_HIDDEN]);

pub(super) const AUDIO_FLAMINGO3_PROJECTOR: Projector = Projector {
    classes: &[FLAMINGO_CLASS],
    components: &[
        Component {
            model_type: "audioflamingo3",
            rules: &[&[ADAPTER_IN.biased(), ADAPTER_OUT.biased()]],
            keys: &[&[Text("projector_type", "musicflamingo")]],
            fields: &[
                COMMON_FIELDS,
                &[SUBCONFIGS, PROJECTOR_GELU, Fixed("projector_bias", "[true]")],
            ],
            ..WRAPPER
        },
        Component {
            model_type: "audioflamingo3_encoder",
            rules: &[
                // It was trained in `bf16`, whose range `f16` lacks.
                &[
                    FIRST_CONVOLUTION.stored_as(Precision::F32),
                    SECOND_CONVOLUTION.stored_as(Precision::F32),
                ],
                CONVOLUTION_BIASES,
                TRANSFORMER,
            ],
            ..WHISPER
        },
    ],
    ..PROJECTOR
};

/// Reports a feature extractor whose spectrogram is not Whisper's, which llama.cpp computes.
pub(super) fn check_spectrogram(config: &Config, losses: &mut Losses) -> Result<()> {
    [("sampling_rate", 16_000), ("n_fft", 400), ("hop_length", 160)]
        .into_iter()
        .try_for_each(|(name, usual)| check_extractor(config, name, usual, losses))
}

pub(super) fn check_extractor(
    config: &Config,
    name: &'static str,
    usual: u32,
    losses: &mut Losses,
) -> Result<()> {
    let stated = config.settings.count(&format!("processor.{name}"))?;
    if let Some(stated) = stated.filter(|&stated| stated != usual) {
        losses.lose(name, format!("it is {stated}, and llama.cpp runs with {usual}"));
    }
    Ok(())
}
