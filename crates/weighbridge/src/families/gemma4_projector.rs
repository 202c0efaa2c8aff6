//! Gemma 4's projectors: a vision transformer and a conformer, or in the unified models only
//! embeddings of raw patches and samples.

use super::shared::*;
use super::towers::*;
use crate::arch::map;

const POOLING: &str = "pooling_kernel_size";
const CHANNELS: &str = "subsampling_conv_channels";
const FOUR: Dim = Constant(4);

/// `rules`, as matrices whose inputs and outputs may be clipped.
const fn matrices<const N: usize>(mut rules: [Rule; N]) -> [Rule; N] {
    let mut index = 0;
    while index < N {
        rules[index].suffixes = [".linear.weight", ".weight"];
        index += 1;
    }
    rules
}

/// One of the four bounds of each of those matrices.
const fn bounds<const N: usize>(suffix: &'static str, mut rules: [Rule; N]) -> [Rule; N] {
    const FINITE: &[Operation] = &[
        Reshape(&[ONE]),
        code(&[&[ONE]], |all, _| Ok(vec![map(&all[0], |x| Some(x.clamp(f32::MIN, f32::MAX)))?])),
    ];
    let mut index = 0;
    while index < N {
        rules[index] = Rule { suffixes: [suffix; 2], ..rules[index].shaped(&[]).with(FINITE) };
        index += 1;
    }
    only(|config, _| Ok(config.settings.is_on("use_clipped_linears").into()), rules)
}

const VISION_MATRICES: [Rule; 7] = [Q, K, V, O.into("#.attn_out"), GATE, UP, DOWN];
const VISION_RULES: &[Rule] = &[
    rule("patch_embedder.input_proj", "v.patch_embd", &[Hidden, Product(&[PATCH, PATCH, THREE])])
        .with(&[Reshape(&[Hidden, PATCH, PATCH, THREE]), Permute(&[0, 3, 1, 2])])
        .stored_as(Precision::F16OrF32),
    rule(
        "patch_embedder.position_embedding_table",
        "v.position_embd",
        &[TWO, Setting("position_embedding_size"), Hidden],
    )
    .bare(),
    ATTENTION_NORM.into("#.ln1"),
    POST_ATTENTION_NORM.into("#.attn_post_norm"),
    rule("#.pre_feedforward_layernorm", "#.ln2", &[Hidden]),
    rule("#.post_feedforward_layernorm", "#.ffn_post_norm", &[Hidden]),
    Q_NORM,
    K_NORM,
];
const STANDARDIZATION: &[Rule] = &only(
    |config, _| Ok(config.settings.is_on("standardize").into()),
    [
        rule("std_bias", "v.std_bias", &[Hidden]).whole(),
        rule("std_scale", "v.std_scale", &[Hidden]).whole(),
    ],
);
/// llama.cpp needs an image size, and takes pictures of any.
const PICTURE_KEYS: &[Key] =
    &[Derived("vision.image_size", Constant(224)), Real(VISION_EPSILON, "rms_norm_eps")];
/// The model code that the classes share asks for these, but only of a text model.
const TEXT_FIELDS: Field = Irrelevant(&["head_dim", "layer_types"]);

const VISION_TOWER: Component = Component {
    model_type: "gemma4_vision",
    prefix: "vision_tower.",
    rules: &[
        VISION_RULES,
        STANDARDIZATION,
        &matrices(VISION_MATRICES),
        &bounds(".input_min", VISION_MATRICES),
        &bounds(".input_max", VISION_MATRICES),
        &bounds(".output_min", VISION_MATRICES),
        &bounds(".output_max", VISION_MATRICES),
    ],
    keys: &[
        VISION_KEYS,
        PICTURE_KEYS,
        &[Text("vision.projector_type", "gemma4v"), Flag("use_gelu", true)],
    ],
    fields: &[
        COMMON_FIELDS,
        &[
            GEMMA_GELU,
            FixedAt("head_dim", Quotient(&[Hidden, Heads])),
            FixedAt("num_key_value_heads", Heads),
            Mapped(&[POOLING, "position_embedding_size", "standardize", "use_clipped_linears"]),
            Mapped(&["rope_parameters", "rope_theta"]),
            Irrelevant(&["layer_types", "max_position_embeddings"]),
        ],
    ],
    write: |config, keys, losses| {
        if config.rope().real("rope_theta")? != Some(100.0) {
            losses.lose("rope_theta", "llama.cpp gives this vision encoder a base of 100");
        }
        write_pixels(config, keys)
    },
    ..VISION
};

fn write_pixels(config: &Config, keys: &mut KeyWriter) -> Result<()> {
    let settings = &config.settings;
    let normalizes = settings.flag("processor.do_normalize") != Some(false);
    for (name, neutral) in [("image_mean", 0.0_f32), ("image_std", 1.0)] {
        let stated = settings.list(&format!("processor.{name}"))?.filter(|_| normalizes);
        keys.set(&format!("vision.{name}"), Array::from_iter(stated.unwrap_or(vec![neutral; 3])));
    }
    match settings.size(POOLING)? {
        3 => Ok(()),
        side => keys.set_size("vision.projector.scale_factor", side),
    }
}

fn channels<const STAGE: u64>(config: &Config, _: u64) -> Result<u64> {
    let count = config.of_layer(CHANNELS, STAGE)?.as_u64().filter(|&count| count > 0);
    count.ok_or_else(|| bad_setting(CHANNELS, "this must list two counts"))
}

/// The model takes as many mel bins as its first convolution has channels.
const FIRST: Dim = Computed(channels::<0>);
const SECOND: Dim = Computed(channels::<1>);
const WIDE: Dim = Product(&[FOUR, Hidden]);
const KERNEL: Dim = Setting("conv_kernel_size");

const AUDIO_MATRICES: [Rule; 10] = [
    Q.shaped(SQUARE),
    K.shaped(SQUARE),
    V.shaped(SQUARE),
    rule("#.self_attn.post", "#.attn_out", SQUARE),
    rule("#.feed_forward1.ffw_layer_1", "#.ffn_up", &[WIDE, Hidden]),
    rule("#.feed_forward1.ffw_layer_2", "#.ffn_down", &[Hidden, WIDE]),
    rule("#.feed_forward2.ffw_layer_1", "#.ffn_up_1", &[WIDE, Hidden]),
    rule("#.feed_forward2.ffw_layer_2", "#.ffn_down_1", &[Hidden, WIDE]),
    rule("#.lconv1d.linear_start", "#.conv_pw1", &[Product(&[TWO, Hidden]), Hidden]),
    rule("#.lconv1d.linear_end", "#.conv_pw2", SQUARE),
];
const AUDIO_RULES: &[Rule] = &[
    rule("layer0.conv", "a.conv1d.0", &[FIRST, ONE, THREE, THREE]).stored_as(Precision::F32),
    rule("layer1.conv", "a.conv1d.1", &[SECOND, FIRST, THREE, THREE]).stored_as(Precision::F32),
    rule("layer0.norm", "a.conv1d.0.norm", &[FIRST]),
    rule("layer1.norm", "a.conv1d.1.norm", &[SECOND]),
    rule(
        "input_proj_linear",
        "a.input_projection",
        &[Hidden, Product(&[Quotient(&[FIRST, FOUR]), SECOND])],
    )
    .stored_as(Precision::F32),
    rule("output_proj", "a.pre_encode.out", &[Setting("output_proj_dims"), Hidden]).biased(),
    rule("#.feed_forward1.pre_layer_norm", "#.ffn_norm", &[Hidden]),
    rule("#.feed_forward1.post_layer_norm", "#.ffn_post_norm", &[Hidden]),
    rule("#.feed_forward2.pre_layer_norm", "#.ffn_norm_1", &[Hidden]),
    rule("#.feed_forward2.post_layer_norm", "#.ffn_post_norm_1", &[Hidden]),
    rule("#.norm_pre_attn", "#.attn_pre_norm", &[Hidden]),
    rule("#.norm_post_attn", "#.attn_post_norm", &[Hidden]),
    rule("#.norm_out", "#.ln2", &[Hidden]),
    rule("#.self_attn.relative_k_proj", "#.attn_k_rel", SQUARE),
    rule("#.self_attn.per_dim_scale", "#.per_dim_scale", &[HeadSize])
        .with(&[code(&[&[HeadSize]], |all, _| Ok(vec![map(&all[0], softplus)?]))])
        .bare(),
    // llama.cpp reads these two under each other's names.
    rule("#.lconv1d.pre_layer_norm", "#.conv_norm", &[Hidden]),
    rule("#.lconv1d.conv_norm", "#.norm_conv", &[Hidden]),
    rule("#.lconv1d.depthwise_conv1d", "#.conv_dw", &[Hidden, ONE, KERNEL])
        .with(&[Reshape(&[Hidden, KERNEL])])
        .stored_as(Precision::F32),
];

fn softplus(x: f32) -> Option<f32> {
    let x = f64::from(x);
    Some((x.max(0.0) + (-x.abs()).exp().ln_1p()) as f32)
}

const SOUND_KEYS: &[Key] = &[Real(AUDIO_EPSILON, "rms_norm_eps")];
const SOUND_FIELDS: &[Field] =
    &[TEXT_FIELDS, Fixed("rms_norm_eps", "[1e-6]"), Fixed("processor.sampling_rate", "[16000]")];

const AUDIO_TOWER: Component = Component {
    model_type: "gemma4_audio",
    prefix: "audio_tower.",
    rules: &[
        AUDIO_RULES,
        &matrices(AUDIO_MATRICES),
        &bounds(".input_min", AUDIO_MATRICES),
        &bounds(".input_max", AUDIO_MATRICES),
        &bounds(".output_min", AUDIO_MATRICES),
        &bounds(".output_max", AUDIO_MATRICES),
    ],
    renames: &[("subsample_conv_projection.", "")],
    keys: &[
        AUDIO_KEYS,
        SOUND_KEYS,
        &[
            Text("audio.projector_type", "gemma4a"),
            Derived("audio.feed_forward_length", WIDE),
            Derived("audio.num_mel_bins", FIRST),
        ],
    ],
    fields: &[
        COMMON_FIELDS,
        SOUND_FIELDS,
        &[
            SILU,
            Fixed("attention_chunk_size", "[12]"),
            Fixed("attention_context_left", "[13]"),
            Fixed("attention_context_right", "[0]"),
            Fixed("attention_invalid_logits_value", "[-1e9]"),
            Fixed("attention_logit_cap", "[50]"),
            // No value reaches this bound.
            Fixed("gradient_clipping", "[1e10]"),
            Fixed("residual_weight", "[0.5]"),
            Fixed("processor.fft_length", "[512]"),
            Fixed("processor.frame_length", "[320]"),
            Fixed("processor.hop_length", "[160]"),
            Mapped(&[CHANNELS, "conv_kernel_size", "output_proj_dims", "use_clipped_linears"]),
        ],
    ],
    ..AUDIO
};

const EMBED_VISION: Rule =
    rule("embed_vision.embedding_projection", "mm.input_projection", &[TEXT_HIDDEN, VISION_HIDDEN])
        .when(|config, _| Ok(config.settings.is_on("vision_config.hidden_size").into()));
const EMBED_AUDIO: Rule = rule(
    "embed_audio.embedding_projection",
    "mm.a.input_projection",
    &[TEXT_HIDDEN, Setting("audio_config.output_proj_dims")],
)
.when(|config, _| Ok(config.settings.is_on("audio_config.output_proj_dims").into()));

const EMBEDDERS: Component = Component {
    rules: &[&[EMBED_VISION, EMBED_AUDIO]],
    fields: &[COMMON_FIELDS, &[SUBCONFIGS, TEXT_FIELDS, Irrelevant(&["eoa_token_index"])]],
    ..WRAPPER
};

/// llama.cpp decides by itself whether a picture's tokens see the later ones.
fn check_picture_attention(config: &Config, is_causal: bool, losses: &mut Losses) -> Result<()> {
    let settings = &config.settings;
    let sees_ahead = settings.text("text_config.use_bidirectional_attention") == Some("vision");
    if settings.is_on("vision_config.patch_size") && sees_ahead == is_causal {
        let way = if is_causal { "causally" } else { "both ways" };
        let effect = format!("llama.cpp lets the tokens of this model's pictures attend {way}");
        losses.lose("use_bidirectional_attention", effect);
    }
    Ok(())
}

pub(super) const GEMMA4: Projector = Projector {
    classes: &["Gemma4ForConditionalGeneration"],
    components: &[
        Component {
            model_type: "gemma4",
            write: |config, _, losses| {
                // The widths of E2B and E4B.
                let is_causal = [1536, 2560].contains(&config.dim(TEXT_HIDDEN)?);
                check_picture_attention(config, is_causal, losses)
            },
            ..EMBEDDERS
        },
        VISION_TOWER,
        AUDIO_TOWER,
    ],
    ..PROJECTOR
};

pub(super) const EMBEDDING_GEMMA2: Projector = Projector {
    classes: &["EmbeddingGemma2Model"],
    components: &[
        Component { model_type: "embedding_gemma2", ..EMBEDDERS },
        VISION_TOWER,
        AUDIO_TOWER,
    ],
    ..PROJECTOR
};

const SIDE: Dim = Product(&[PATCH, Setting(POOLING)]);
const PIXELS: Dim = Product(&[SIDE, SIDE, THREE]);

/// llama.cpp lays a patch out colour by colour, and transformers pixel by pixel.
const fn by_colour(axis: usize) -> Operation {
    Interleave { axis, skip: ZERO, block: PIXELS, groups: Product(&[SIDE, SIDE]), unit: ONE }
}

const RAW_PATCHES: Component = Component {
    model_type: "gemma4_unified_vision",
    prefix: "vision_embedder.",
    rules: &[&[
        rule("patch_ln1", "v.patch_norm.1", &[PIXELS]).with(&[by_colour(0)]).biased(),
        rule("patch_dense", "v.patch_embd", &[Hidden, PIXELS])
            .with(&[by_colour(1)])
            .biased()
            .stored_as(Precision::F16OrF32),
        rule("patch_ln2", "v.patch_norm.2", &[Hidden]).biased(),
        rule("pos_embedding", "v.position_embd", &[Setting("mm_posemb_size"), TWO, Hidden])
            .with(&[Permute(&[1, 0, 2])])
            .bare(),
        rule("pos_norm", "v.patch_norm.3", &[Hidden]).biased(),
    ]],
    spellings: &[("hidden_size", "mm_embed_dim")],
    keys: &[
        VISION_KEYS,
        PICTURE_KEYS,
        &[
            Text("vision.projector_type", "gemma4uv"),
            Flag("use_gelu", true),
            Derived("vision.feed_forward_length", ZERO),
            Derived("vision.block_count", ZERO),
            Derived("vision.attention.head_count", ZERO),
        ],
    ],
    fields: &[
        COMMON_FIELDS,
        &[TEXT_FIELDS, FixedAt("output_proj_dims", Hidden), Mapped(&[POOLING, "mm_posemb_size"])],
    ],
    write: |config, keys, _| write_pixels(config, keys),
    ..VISION
};

const RAW_SAMPLES: Component = Component {
    model_type: "gemma4_unified_audio",
    prefix: "audio_embedder.",
    spellings: &[("output_proj_dims", "audio_embed_dim")],
    keys: &[
        AUDIO_KEYS,
        SOUND_KEYS,
        &[
            Text("audio.projector_type", "gemma4ua"),
            Count("audio.embedding_length", "output_proj_dims"),
            Derived("audio.feed_forward_length", ZERO),
            Derived("audio.block_count", ZERO),
            Derived("audio.attention.head_count", ZERO),
            // llama.cpp needs the key, and replaces its value.
            Derived("audio.num_mel_bins", Constant(128)),
        ],
    ],
    fields: &[COMMON_FIELDS, SOUND_FIELDS, &[Fixed("output_proj_dims", "[640]")]],
    ..AUDIO
};

pub(super) const GEMMA4_UNIFIED: Projector = Projector {
    classes: &["Gemma4UnifiedForConditionalGeneration"],
    components: &[
        Component {
            model_type: "gemma4_unified",
            write: |config, _, losses| check_picture_attention(config, false, losses),
            ..EMBEDDERS
        },
        RAW_PATCHES,
        RAW_SAMPLES,
    ],
    ..PROJECTOR
};
