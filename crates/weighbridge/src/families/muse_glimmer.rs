//! Muse Glimmer and its projector.

use super::shared::*;
use super::towers::*;
use crate::arch::{from_values, permute, slice};
use crate::decode::Values;

const CLASS: &str = "MuseGlimmerForConditionalGeneration";
const PERIOD: u64 = 4;

pub(super) const MUSE_LAYER: &[Rule] = &[
    EMBEDDINGS,
    FINAL_NORM,
    ATTENTION_NORM.with(PLUS_ONE),
    FFN_NORM.named("#.pre_feedforward_layernorm").with(PLUS_ONE),
    rule("#.post_feedforward_layernorm", "#.post_ffw_norm", &[Hidden]).with(PLUS_ONE),
    Q.with(PAIRED),
    K.with(PAIRED),
    V,
    O,
    rule("#.self_attn.gate_proj", "#.attn_gate", &[Query, Hidden]),
    many(
        &[],
        &[code(&[&[HeadSize], &[HeadSize]], query_and_key_norms)],
        &["#.attn_q_norm", "#.attn_k_norm"],
    ),
];
pub(super) const LOGIT_KEYS: &[Key] = &[
    Formula("final_logit_softcapping", |it| it.settings.number("final_logit_softcapping")),
    Formula("logit_scale", |it| it.settings.number("output_multiplier")),
];
pub(super) const MUSE_FIELDS: &[Field] = &[
    Mapped(&["final_logit_softcapping", "output_multiplier", "qk_scale_factor"]),
    Mapped(&["layer_rope_theta", "layer_types", "sliding_window"]),
];

pub(super) const MUSE_GLIMMER: Family = Family {
    name: "muse-glimmer",
    wrappers: &[("muse_glimmer", CLASS)],
    components: &[Component {
        model_type: "muse_glimmer_text",
        rules: &[MUSE_LAYER, &[POST_ATTENTION_NORM.with(PLUS_ONE), GATE, UP, DOWN]],
        head: Head::Always,
        keys: &[SIZE_KEYS, DECODER_KEYS, LOGIT_KEYS],
        fields: &[
            COMMON_FIELDS,
            DECODER_FIELDS,
            MUSE_FIELDS,
            &[Fixed("hidden_activation", r#"["silu", "swish"]"#), Fixed("post_norm_eps", "[1e-8]")],
        ],
        rope: &[Rope::Plain],
        window: Window::Listed { usual: PERIOD },
        complete: complete_layers,
        write: |config, _, losses| check_layers(config, losses),
        ..DECODER
    }],
    tokenizer: &[Capability::Role("eot", "<|eot|>")],
    is_reversible: false,
    ..FAMILY
};

/// These norms have no weights, but a factor for the queries.
fn query_and_key_norms(_: Vec<Tensor>, context: &mut Context) -> Result<Vec<Tensor>> {
    let size = context.config.dim(HeadSize)?;
    let factors = [context.config.settings.number("qk_scale_factor")? as f32, 1.0];
    factors.into_iter().map(|it| from_values(&[size], (0..size).map(|_| it))).collect()
}

/// The period is counted back from the last layer, which has full attention and no RoPE.
pub(super) fn complete_layers(config: &mut Config) -> Result<()> {
    let layers = config.layers()?;
    let is_full = |layer: u64| (layers - 1 - layer).is_multiple_of(PERIOD);
    config
        .default_list("layer_types", |_, layer| Ok(if is_full(layer) { FULL } else { SLIDING }))?;
    // transformers only asks whether an entry is zero.
    config.default_list("layer_rope_theta", |_, layer| Ok(u8::from(!is_full(layer))))
}

pub(super) fn check_layers(config: &Config, losses: &mut Losses) -> Result<()> {
    let sliding = config.each_layer(|layer| Ok(!config.attends_fully(layer, SLIDING, PERIOD)?))?;
    if !sliding.contains(&true) || !config.settings.is_on("sliding_window") {
        return Err(bad_setting("sliding_window", "llama.cpp needs a layer that slides"));
    }
    let rotates = |layer| {
        Ok(config.of_layer("layer_rope_theta", layer)?.as_f64().is_some_and(|base| base != 0.0))
    };
    if config.each_layer(rotates)? != sliding {
        losses.lose("layer_rope_theta", "llama.cpp gives RoPE to the sliding layers and no others");
    }
    Ok(())
}

const FRAMES: Dim = Setting("patch_temporal");
const GRID: Dim = Setting("pos_emb_height");
const MERGE: Dim = Setting("vision_config.merge_size");
const ADAPTED: Dim = Setting("projector_hidden_size");

pub(super) const MUSE_GLIMMER_PROJECTOR: Projector = Projector {
    classes: &[CLASS],
    components: &[
        Component {
            model_type: "muse_glimmer",
            rules: &[&[
                rule(
                    "vision_adapter.fc1",
                    "mm.0",
                    &[ADAPTED, Product(&[VISION_HIDDEN, MERGE, MERGE])],
                ),
                rule("vision_adapter.fc2", "mm.1", &[ADAPTED, ADAPTED]),
                rule("vision_projection", "mm.2", &[TEXT_HIDDEN, ADAPTED]),
            ]],
            fields: &[
                COMMON_FIELDS,
                &[
                    SUBCONFIGS,
                    PROJECTOR_GELU,
                    Mapped(&["projector_hidden_size"]),
                    // The weights confirm the second.
                    Irrelevant(&["head_dim", "out_hidden_size"]),
                ],
            ],
            ..WRAPPER
        },
        Component {
            model_type: "muse_glimmer_vision",
            prefix: "vision_tower.",
            stack: ["layers.", "v.blk."],
            rules: &[VISION_RULES],
            keys: &[
                VISION_KEYS,
                PIXEL_KEYS,
                &[
                    Text("vision.projector_type", "muse-glimmer"),
                    // Pictures keep their own size, so this one is only nominal.
                    Derived("vision.image_size", Product(&[GRID, PATCH, MERGE])),
                    Count("vision.spatial_merge_size", "merge_size"),
                    Real(VISION_EPSILON, "layer_norm_eps"),
                ],
            ],
            fields: &[
                COMMON_FIELDS,
                &[
                    FIXED_ROPE,
                    Fixed("hidden_act", r#"["gelu"]"#),
                    // The layers' norms have this one, and llama.cpp has one for all norms.
                    Fixed("layer_norm_eps", "[1e-5]"),
                    FixedAt("pos_emb_width", GRID),
                    Mapped(&["layer_types", "patch_temporal", "pos_emb_height"]),
                    Irrelevant(&["head_dim", "max_position_embeddings"]),
                ],
            ],
            write: |config, _, losses| check_vision(config, losses),
            ..VISION
        },
    ],
    ..PROJECTOR
};

const VISION_RULES: &[Rule] = &[
    PATCH_EMBEDDING
        .named("patch_embedder.patch_embedding")
        .shaped(&[Hidden, Product(&[FRAMES, THREE, PATCH, PATCH])])
        .with(&[code(&[&[Hidden, THREE, PATCH, PATCH]], add_frames)]),
    POSITIONS
        .named("patch_embedder.position_embedding_table")
        .shaped(&[Product(&[GRID, GRID]), Hidden]),
    rule("ln_pre", "v.pre_ln", &[Hidden]).biased(),
    POST_NORM.named("ln_post").biased(),
    rule("#.norm1", "#.ln1", &[Hidden]).biased(),
    rule("#.norm2", "#.ln2", &[Hidden]).biased(),
    rule("#.attn.q_proj", "#.attn_q", SQUARE).with(PAIRED).biased(),
    rule("#.attn.k_proj", "#.attn_k", SQUARE).with(PAIRED).biased(),
    rule("#.attn.v_proj", "#.attn_v", SQUARE).biased(),
    rule("#.attn.proj", "#.attn_out", SQUARE).biased(),
    UP.named("#.mlp.fc1").biased(),
    DOWN.named("#.mlp.fc2").biased(),
];

/// A still picture is the same in each frame, so the frames' weights add up.
fn add_frames(tensors: Vec<Tensor>, context: &mut Context) -> Result<Vec<Tensor>> {
    let (config, weights) = (context.config, &tensors[0]);
    let (patch, count) = (config.dim(PATCH)?, config.dim(FRAMES)?);
    let shape = [config.dim(Hidden)?, 3, patch, patch];
    let weights = weights.reshaped(&[shape[0], count, 3 * patch * patch])?;
    let first = slice(&weights, 1, 0..1)?.reshaped(&shape)?;
    let (frames, size) = (Values::of(&permute(&weights, &[1, 0, 2])?)?, first.elements());
    let sums = Values::from_fn(size, move |start, sums| {
        frames.read(start, sums)?;
        let mut terms = vec![0.0; sums.len()];
        for frame in 1..count {
            frames.read(frame * size + start, &mut terms)?;
            sums.iter_mut().zip(&terms).for_each(|(sum, term)| *sum += term);
        }
        Ok(())
    });
    Ok(vec![first.with_data(sums.reading(weights.parts()).into_part()?)])
}

fn check_vision(config: &Config, losses: &mut Losses) -> Result<()> {
    let layers = config.layers()?;
    let differs = |layer: u64| {
        let is_usually_full = (layer + 1).is_multiple_of(PERIOD) || layer + 1 == layers;
        Ok(config.attends_fully(layer, "window_attention", PERIOD)? != is_usually_full)
    };
    if config.settings.get("layer_types").is_some() && config.each_layer(differs)?.contains(&true) {
        let effect = "llama.cpp gives full attention to the last layer and every fourth";
        losses.lose("layer_types", effect);
    }
    check_rope(config, 1e4, losses)
}
