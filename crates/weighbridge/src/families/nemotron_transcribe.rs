//! The projector of Nemotron 3.5 Transcribe: one encoder for the words, and one that tells the
//! speakers apart. Its tensors have NeMo's names.

use std::f64::consts::PI;

use super::shared::*;
use super::towers::*;
use crate::arch::from_values;

const WORDS_HIDDEN: Dim = Setting("asr_config.hidden_size");
const SPEAKERS_HIDDEN: Dim = Setting("audio_config.hidden_size");
const HEAD_HIDDEN: Dim = Setting("head_hidden_size");
const SPEAKERS: Dim = Setting("diarization_config.num_speakers");
const MELS: Dim = Setting("num_mel_bins");
/// llama.cpp has no other numbers of stacked frames, frequencies and samples in a frame.
const STACKED: Dim = Constant(8);
const FREQUENCIES: u64 = 257;
const SAMPLES: u64 = 400;

const LAYER: &[Rule] = &[
    rule("#.norm1", "#.ln1", &[Hidden]).biased(),
    rule("#.attn.w_qkv", "#.attn_qkv", &[Product(&[THREE, Hidden]), Hidden]),
    rule("#.attn.out_proj", "#.attn_out", SQUARE).biased(),
    rule("#.norm2", "#.ln2", &[Hidden]).biased(),
    UP.named("#.ffn.net.0").biased(),
    DOWN.named("#.ffn.net.3").biased(),
];
const INPUT: Rule =
    rule("pre_encode.proj", "a.input_projection", &[Hidden, Product(&[STACKED, MELS])]);
const FIRST_NORM: Rule = rule("embed_norm", "a.pre_ln", &[Hidden]).biased();
const LAST_NORM: Rule = rule("final_norm", "a.post_ln", &[Hidden]).biased();
const ENCODER_FIELDS: &[Field] = &[
    Mapped(&["hidden_size", "intermediate_size", "num_mel_bins"]),
    Mapped(&["partial_rotary_factor", "rope_parameters", "rope_theta"]),
    Fixed("hidden_act", r#"["gelu"]"#),
    Fixed("subsampling_factor", "[8]"),
    FixedAt("head_dim", Quotient(&[Hidden, Heads])),
    FixedAt("num_key_value_heads", Heads),
    Irrelevant(&["max_position_embeddings"]),
];

/// NeMo saves these two. transformers does not, and works them out.
const FRONT_END: &[Rule] = &[
    many(&[], &[MEL_FILTERS], &["a.mel_filters"]).whole(),
    many(&[], &[HANN_WINDOW], &["a.window"]).whole(),
    rule("preprocessor.featurizer.fb", "a.mel_filters", &[ONE, MELS, Constant(FREQUENCIES)])
        .with(&[Reshape(&[MELS, Constant(FREQUENCIES)])])
        .whole()
        .alternative(|_| true),
    rule("preprocessor.featurizer.window", "a.window", &[Constant(SAMPLES)])
        .whole()
        .alternative(|_| true),
];

const HANN_WINDOW: Operation = code(&[&[Constant(SAMPLES)]], |_, _| {
    let value = |sample| (PI * sample as f64 / (SAMPLES - 1) as f64).sin().powi(2) as f32;
    Ok(vec![from_values(&[SAMPLES], (0..SAMPLES).map(value))?])
});

/// Triangles of equal area up to 8 kHz, on Slaney's mel scale, which is linear below 1 kHz.
const MEL_FILTERS: Operation = code(&[&[MELS, Constant(FREQUENCIES)]], |_, context| {
    let (mels, growth) = (context.config.dim(MELS)?, 6.4_f64.ln() / 27.0);
    let top = 15.0 + 8_f64.ln() / growth;
    let corner = |index: u64| match top * index as f64 / (mels + 1) as f64 {
        mel if mel < 15.0 => mel * 1000.0 / 15.0,
        mel => 1000.0 * (growth * (mel - 15.0)).exp(),
    };
    let value = |index: u64| {
        let [low, peak, high] = [0, 1, 2].map(|step| corner(index / FREQUENCIES + step));
        let hertz = 8000.0 * (index % FREQUENCIES) as f64 / (FREQUENCIES - 1) as f64;
        let height = ((hertz - low) / (peak - low)).min((high - hertz) / (high - peak));
        (height.max(0.0) * 2.0 / (high - low)) as f32
    };
    Ok(vec![from_values(&[mels, FREQUENCIES], (0..mels * FREQUENCIES).map(value))?])
});

const WORDS: Component = Component {
    model_type: "nemotron3_5_transcribe_asr_audio",
    config: &["audio_config.asr_config"],
    prefix: "perception.",
    rules: &[
        LAYER,
        FRONT_END,
        &[
            INPUT,
            FIRST_NORM,
            LAST_NORM,
            Q_NORM.named("#.attn.q_norm").biased(),
            K_NORM.named("#.attn.k_norm").biased(),
            rule("encoder.asr_norm", "a.fusion.asr_norm", &[Hidden]).biased(),
            rule("encoder.diar_norm", "a.fusion.spk_norm", &[SPEAKERS]).biased(),
            rule("proj", "mm.a.fc", &[TEXT_HIDDEN, Hidden]).biased(),
        ],
    ],
    renames: &[("encoder.asr_encoder.", "")],
    unused: &["_extra_state", "diarization_model.preprocessor."],
    keys: &[
        AUDIO_KEYS,
        &[
            Count("audio.num_mel_bins", "num_mel_bins"),
            Derived("audio.rope_dims", Rotary),
            Derived("audio.subsampling_factor", STACKED),
            Formula(AUDIO_EPSILON, |_| Ok(1e-5)),
        ],
    ],
    fields: &[COMMON_FIELDS, ENCODER_FIELDS],
    write: |config, _, losses| check_rope(config, 1e4, losses),
    ..AUDIO
};

const SPEAKER_ENCODER: Component = Component {
    model_type: "nemotron3_diarization_audio",
    config: &["audio_config.diarization_config.audio_config"],
    prefix: "perception.encoder.diarization_model.encoder.",
    stack: ["layers.", "a.spk.blk."],
    rules: &[
        LAYER,
        &[
            INPUT.into("a.spk.input_projection"),
            FIRST_NORM.into("a.spk.pre_ln"),
            LAST_NORM.into("a.spk.post_ln"),
        ],
    ],
    renames: &[],
    keys: &[&[
        Count("audio.spk.block_count", "num_hidden_layers"),
        Count("audio.spk.head_count", "num_attention_heads"),
    ]],
    write: |config, _, losses| {
        if config.rotary_share()? != 1.0 {
            losses.lose("partial_rotary_factor", "llama.cpp rotates the whole of each head");
        }
        check_rope(config, 1e4, losses)
    },
    ..WORDS
};

/// How a long recording is cut up, and how the speakers are remembered from piece to piece.
const STREAMING_FIELDS: &[Field] = &[
    Fixed("chunk_length", "[500]"),
    Fixed("chunk_left_context", "[50]"),
    Fixed("chunk_right_context", "[50]"),
    Fixed("fifo_length", "[40]"),
    Fixed("speaker_cache_update_period", "[300]"),
    Fixed("speaker_cache_length", "[188]"),
    Fixed("speaker_cache_silence_frames_per_speaker", "[1]"),
    Fixed("prediction_score_threshold", "[0.25]"),
    Fixed("latest_frames_score_boost", "[0.05]"),
    Fixed("strong_boost_rate", "[0.75]"),
    Fixed("weak_boost_rate", "[1.5]"),
    Fixed("min_positive_scores_rate", "[0.5]"),
];

const SPEAKER_HEAD: Component = Component {
    model_type: "nemotron3_diarization",
    config: &["audio_config.diarization_config"],
    prefix: "perception.encoder.diarization_model.sortformer_modules.",
    rules: &[&[
        rule("encoder_proj", "a.spk.head.proj", &[HEAD_HIDDEN, SPEAKERS_HIDDEN]).biased(),
        rule(
            "subpixel_upsample",
            "a.spk.head.upsample",
            &[Product(&[STACKED, HEAD_HIDDEN]), HEAD_HIDDEN, THREE],
        )
        .biased()
        .stored_as(Precision::F16),
        rule("first_hidden_to_hidden", "a.spk.head.fc1", &[HEAD_HIDDEN, HEAD_HIDDEN]).biased(),
        rule("single_head", "a.spk.head.fc2", &[SPEAKERS, HEAD_HIDDEN]).biased(),
        rule("learnable_sil_emb", "a.spk.head.sil_emb", &[SPEAKERS_HIDDEN]).whole(),
        many(&[], &[SPEAKER_CODES], &["a.fusion.spk_kernel"]).whole(),
    ]],
    // The name of the head in use holds that of the head which only training has.
    renames: &[("single_hidden_to_spks.", "single_head.")],
    unused: &["_extra_state", "hidden_to_spks."],
    fields: &[
        COMMON_FIELDS,
        STREAMING_FIELDS,
        &[Mapped(&["head_config", "streaming_config"]), Irrelevant(&["audio_config", "head_dim"])],
    ],
    complete: flatten,
    ..WRAPPER
};

/// Brings up the settings of two inner objects, with transformers' defaults where they matter.
fn flatten(config: &mut Config) -> Result<()> {
    let settings = &mut config.settings;
    let head = settings.object("head_config").unwrap_or_default();
    settings.set("head_hidden_size", head.size_or("hidden_size", 192)?);
    settings.set("num_speakers", head.size_or("num_speakers", 8)?);
    settings.set("speaker_cache_length", 264);
    for (name, value) in settings.object("streaming_config").unwrap_or_default().0 {
        // The outer object's values of these two apply.
        if name != "fifo_length" && name != "speaker_cache_update_period" && name != "num_speakers"
        {
            settings.set(&name, value);
        }
    }
    Ok(())
}

/// A column for each speaker, with the sinusoids that the first transformer had for positions.
const SPEAKER_CODES: Operation = code(&[&[WORDS_HIDDEN, SPEAKERS]], |_, context| {
    let (width, speakers) = (context.config.dim(WORDS_HIDDEN)?, context.config.dim(SPEAKERS)?);
    let value = |index: u64| {
        let (row, speaker) = (index / speakers, index % speakers);
        let angle = speaker as f64 / 1e4_f64.powf((row - row % 2) as f64 / width as f64);
        (if row % 2 == 0 { angle.sin() } else { angle.cos() }) as f32
    };
    Ok(vec![from_values(&[width, speakers], (0..width * speakers).map(value))?])
});

pub(super) const NEMOTRON_TRANSCRIBE: Projector = Projector {
    classes: &["Nemotron3_5TranscribeForConditionalGeneration"],
    components: &[
        Component {
            model_type: "nemo_speechlm",
            unused: &["ctc_timestamp."],
            keys: &[&[Text("projector_type", "nemotron_transcribe")]],
            fields: &[
                COMMON_FIELDS,
                &[
                    Mapped(&["audio_config", "pe_encoder_config"]),
                    Fixed("speaker_activity_threshold", "[0.5]"),
                    Fixed("spk_kernel_scale", "[1]"),
                    Fixed("processor.hop_length", "[160]"),
                    Fixed("processor.n_fft", "[512]"),
                    Fixed("processor.preemphasis", "[0.97]"),
                    Fixed("processor.sampling_rate", "[16000]"),
                    Fixed("processor.win_length", "[400]"),
                    Irrelevant(&["head_dim", "text_config", "word_timestamp_config"]),
                ],
            ],
            complete: |config| {
                let inner = [
                    ("audio_config", "speaker_activity_threshold"),
                    ("pe_encoder_config", "spk_kernel_scale"),
                ];
                for (object, name) in inner {
                    let value = config.settings.get(object).and_then(|it| it.get(name)).cloned();
                    config.settings.set(name, value);
                }
                Ok(())
            },
            ..WRAPPER
        },
        WORDS,
        SPEAKER_ENCODER,
        SPEAKER_HEAD,
    ],
    ..PROJECTOR
};
