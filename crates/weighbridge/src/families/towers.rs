//! What most projectors share: the keys of their encoders, and the modules of a plain vision
//! transformer. A projector's keys are written in full, after `clip.`.

use super::shared::*;

pub(super) const TEXT_HIDDEN: Dim = Setting("text_config.hidden_size");
pub(super) const VISION_HIDDEN: Dim = Setting("vision_config.hidden_size");
pub(super) const AUDIO_HIDDEN: Dim = Setting("audio_config.hidden_size");
pub(super) const PATCH: Dim = Setting("patch_size");
/// Along one side of a picture.
pub(super) const PATCHES: Dim = Quotient(&[Setting("image_size"), PATCH]);

pub(super) const PROJECTOR: Projector =
    Projector { classes: &[], components: &[], applies: |_| true };

/// The top level of a wrapper's config, and the modules between its towers and its text model.
pub(super) const WRAPPER: Component = Component {
    config: &[],
    prefix: "",
    outside: &[],
    head: Head::None,
    keys: &[],
    fields: &[COMMON_FIELDS, &[SUBCONFIGS]],
    rope: &[],
    ..DECODER
};
/// Components of their own answer for these.
pub(super) const SUBCONFIGS: Field = Irrelevant(&["text_config", "vision_config", "audio_config"]);

pub(super) const VISION: Component = Component {
    config: &["vision_config"],
    stack: ["encoder.layers.", "v.blk."],
    keys: &[VISION_KEYS, PIXEL_KEYS],
    fields: &[COMMON_FIELDS, &[RGB]],
    ..WRAPPER
};
pub(super) const RGB: Field = Fixed("num_channels", "[3]");
pub(super) const VISION_KEYS: &[Key] = &[
    Flag("has_vision_encoder", true),
    Derived("vision.projection_dim", TEXT_HIDDEN),
    Count("vision.image_size", "image_size"),
    Count("vision.patch_size", "patch_size"),
    Count("vision.embedding_length", "hidden_size"),
    Count("vision.feed_forward_length", "intermediate_size"),
    Count("vision.block_count", "num_hidden_layers"),
    Count("vision.attention.head_count", "num_attention_heads"),
];
/// How pixels are normalized.
pub(super) const PIXEL_KEYS: &[Key] = &[
    NeededReals("vision.image_mean", "processor.image_mean"),
    NeededReals("vision.image_std", "processor.image_std"),
];
pub(super) const VISION_EPSILON: &str = "vision.attention.layer_norm_epsilon";

pub(super) const AUDIO: Component = Component {
    config: &["audio_config"],
    stack: ["layers.", "a.blk."],
    keys: &[AUDIO_KEYS],
    fields: &[COMMON_FIELDS],
    ..WRAPPER
};
pub(super) const AUDIO_KEYS: &[Key] = &[
    Flag("has_audio_encoder", true),
    Derived("audio.projection_dim", TEXT_HIDDEN),
    Count("audio.embedding_length", "hidden_size"),
    Count("audio.feed_forward_length", "intermediate_size"),
    Count("audio.block_count", "num_hidden_layers"),
    Count("audio.attention.head_count", "num_attention_heads"),
];
pub(super) const AUDIO_EPSILON: &str = "audio.attention.layer_norm_epsilon";

pub(super) const SQUARE: &[Dim] = &[Hidden, Hidden];
/// A layer of CLIP or SigLIP.
pub(super) const CLIP_LAYER: &[Rule] = &[
    rule("#.layer_norm1", "#.ln1", &[Hidden]).biased(),
    rule("#.layer_norm2", "#.ln2", &[Hidden]).biased(),
    Q.shaped(SQUARE).biased(),
    K.shaped(SQUARE).biased(),
    V.shaped(SQUARE).biased(),
    rule("#.self_attn.out_proj", "#.attn_out", SQUARE).biased(),
    UP.named("#.mlp.fc1").biased(),
    DOWN.named("#.mlp.fc2").biased(),
];
pub(super) const PATCH_EMBEDDING: Rule =
    rule("embeddings.patch_embedding", "v.patch_embd", &[Hidden, THREE, PATCH, PATCH])
        .stored_as(Precision::F16OrF32);
pub(super) const POSITIONS: Rule = rule(
    "embeddings.position_embedding",
    "v.position_embd",
    &[Product(&[PATCHES, PATCHES]), Hidden],
);
pub(super) const POST_NORM: Rule = rule("post_layernorm", "v.post_ln", &[Hidden]);
pub(super) const TANH_GELU: Field = Fixed("hidden_act", GELUS);
pub(super) const PROJECTOR_GELU: Field = Fixed("projector_hidden_act", EXACT_GELU_FIRST);
/// For an encoder that calls [`check_rope`].
pub(super) const FIXED_ROPE: Field = Mapped(&["rope_parameters", "rope_scaling", "rope_theta"]);
/// llama.cpp has one RoPE for the rows and columns of a picture.
pub(super) const AXIAL_ROPE: &[Field] = &[
    Fixed("rope_theta", "[10000]"),
    Fixed(
        "rope_parameters",
        r#"[{"rope_type": "axial"}, {"rope_type": "axial", "rope_theta": 10000},
            {"rope_type": "default", "rope_theta": 10000}]"#,
    ),
    FixedAt("head_dim", Quotient(&[Hidden, Heads])),
];

pub(super) const SIGLIP: Component = Component {
    model_type: "siglip_vision_model",
    prefix: "vision_tower.",
    rules: &[
        CLIP_LAYER,
        &[PATCH_EMBEDDING.biased().stored_as(Precision::F32), POSITIONS, POST_NORM.biased()],
    ],
    renames: &[("vision_model.", "")],
    // The head that pools a whole picture.
    unused: &["head."],
    keys: &[
        VISION_KEYS,
        PIXEL_KEYS,
        &[Real(VISION_EPSILON, "layer_norm_eps"), Flag("use_gelu", true)],
    ],
    fields: &[COMMON_FIELDS, &[RGB, TANH_GELU, Irrelevant(&["vision_use_head"])]],
    ..VISION
};

/// llama.cpp has one `base` for the RoPE of each kind of encoder, and no key for it.
pub(super) fn check_rope(config: &Config, base: f64, losses: &mut Losses) -> Result<()> {
    let rope = config.rope();
    if rope.real("rope_theta")? != Some(base) {
        losses.lose("rope_theta", format!("llama.cpp runs this encoder with {base}"));
    }
    if !matches!(rope.text("rope_type"), None | Some("default" | "axial")) {
        losses.lose("rope_scaling", "llama.cpp runs this encoder's RoPE unscaled");
    }
    Ok(())
}
