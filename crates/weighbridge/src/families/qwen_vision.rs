//! The vision encoders of Qwen2-VL, Qwen2.5-VL and Qwen3-VL, on which later models build.

use super::shared::*;
use super::towers::*;

/// A square of four patches, which the merger makes one token of.
pub(super) const MERGED: Dim = Product(&[Constant(4), Hidden]);
pub(super) const DEEPSTACK: &str = "deepstack_visual_indexes";
const FULL_LAYERS: &str = "fullatt_block_indexes";

/// A patch spans two frames, and llama.cpp has a kernel for each.
pub(super) const FRAME_KERNELS: Rule =
    rule("patch_embed.proj.weight", "", &[Hidden, THREE, TWO, PATCH, PATCH])
        .with(&[Split(2, &[ONE, ONE]), Reshape(&[Hidden, THREE, PATCH, PATCH])])
        .into_all(&["v.patch_embd.weight", "v.patch_embd.weight.1"])
        .whole()
        .stored_as(Precision::F16OrF32);
pub(super) const PATCH_BIAS: Rule =
    rule("patch_embed.proj.bias", "v.patch_embd.bias", &[Hidden]).whole();
pub(super) const NORM_1: Rule = rule("#.norm1", "#.ln1", &[Hidden]);
pub(super) const NORM_2: Rule = rule("#.norm2", "#.ln2", &[Hidden]);
pub(super) const JOINED_QKV: Rule =
    rule("#.attn.qkv", "#.attn_qkv", &[Product(&[THREE, Hidden]), Hidden]);
pub(super) const SPLIT_QKV: Rule = JOINED_QKV
    .with(&[Split(0, &[Hidden, Hidden, Hidden])])
    .into_all(&["#.attn_q", "#.attn_k", "#.attn_v"]);
pub(super) const ATTENTION_OUT: Rule = rule("#.attn.proj", "#.attn_out", SQUARE);
pub(super) const MERGER_NORM: Rule = rule("merger.ln_q", "v.post_ln", &[Hidden]);
pub(super) const MERGER: [Rule; 2] = [
    rule("merger.mlp.0", "mm.0", &[MERGED, MERGED]).biased(),
    rule("merger.mlp.2", "mm.2", &[TEXT_HIDDEN, MERGED]).biased(),
];

pub(super) const VISION_SPELLINGS: &[(&str, &str)] =
    &[("num_attention_heads", "num_heads"), ("num_hidden_layers", "depth")];
/// Some of these models look for the list, and none acts on it.
pub(super) const IDLE_LAYER_TYPES: Field = Irrelevant(&["layer_types"]);
pub(super) const VISION_FIELDS: &[Field] = &[
    Fixed("in_channels", "[3]"),
    Fixed("spatial_merge_size", "[2]"),
    Fixed("temporal_patch_size", "[2]"),
    FixedAt("out_hidden_size", TEXT_HIDDEN),
    FixedAt("head_dim", Quotient(&[Hidden, Heads])),
    Mapped(&["rope_parameters", "rope_theta"]),
    IDLE_LAYER_TYPES,
];
/// No setting changes it in transformers.
pub(super) const FIXED_EPSILON: Key = Formula(VISION_EPSILON, |_| Ok(1e-6));

pub(super) const QWEN2_VISION: Component = Component {
    model_type: "qwen2_vl_vision",
    prefix: "visual.",
    stack: ["blocks.", "v.blk."],
    rules: &[
        &[FRAME_KERNELS, NORM_1.biased(), NORM_2.biased(), MERGER_NORM.biased()],
        &[SPLIT_QKV.biased(), ATTENTION_OUT.biased()],
        &[UP.named("#.mlp.fc1").biased(), DOWN.named("#.mlp.fc2").biased()],
        &MERGER,
    ],
    spellings: &[
        VISION_SPELLINGS[0],
        VISION_SPELLINGS[1],
        ("out_hidden_size", "hidden_size"),
        ("hidden_size", "embed_dim"),
    ],
    keys: &[VISION_KEYS, PIXEL_KEYS, &[FIXED_EPSILON]],
    fields: &[
        COMMON_FIELDS,
        VISION_FIELDS,
        &[Fixed("hidden_act", r#"["quick_gelu"]"#), Mapped(&["mlp_ratio"])],
    ],
    complete: |config| {
        let width = config.dim(Hidden)? as f64 * config.settings.number("mlp_ratio")?;
        config.settings.set("intermediate_size", width as u64);
        default_image_size(config)
    },
    write: |config, _, losses| check_vision_rope(config, losses),
    ..VISION
};

pub(super) const QWEN25_VISION: Component = Component {
    model_type: "qwen2_5_vl_vision",
    rules: &[
        &[FRAME_KERNELS, NORM_1, NORM_2, MERGER_NORM],
        &[SPLIT_QKV.biased(), ATTENTION_OUT.biased()],
        &[GATE.biased(), UP.biased(), DOWN.biased()],
        &MERGER,
    ],
    spellings: VISION_SPELLINGS,
    keys: &[VISION_KEYS, PIXEL_KEYS, &[FIXED_EPSILON, Flag("use_silu", true)]],
    fields: &[
        COMMON_FIELDS,
        VISION_FIELDS,
        &[SILU, Fixed("window_size", "[112]"), Mapped(&[FULL_LAYERS])],
        // The caller numbers the frames of a video.
        &[Irrelevant(&["tokens_per_second"])],
    ],
    complete: default_image_size,
    write: write_window_period,
    ..QWEN2_VISION
};

const QWEN3_LAYERS: &[Rule] = &[
    FRAME_KERNELS,
    PATCH_BIAS,
    POSITIONS.named("pos_embed"),
    NORM_1.biased(),
    NORM_2.biased(),
    JOINED_QKV.biased(),
    ATTENTION_OUT.biased(),
    UP.named("#.mlp.linear_fc1").biased(),
    DOWN.named("#.mlp.linear_fc2").biased(),
    MERGER_NORM.named("merger.norm").biased(),
    MERGER[0].named("merger.linear_fc1"),
    MERGER[1].named("merger.linear_fc2"),
];
/// Mergers after some layers, whose outputs the first text layers add to their own.
const DEEPSTACK_MERGERS: &[Rule] = &over(
    &Series {
        count: Computed(|config, _| Ok(deepstack(config)?.len() as u64)),
        names: |config, index| {
            let layer = config.of_layer(DEEPSTACK, index)?;
            Ok([format!("deepstack_merger_list.{index}"), format!("v.deepstack.{layer}")])
        },
    },
    [
        rule("#.norm", "#.norm", &[MERGED]).biased(),
        MERGER[0].named("#.linear_fc1").into("#.fc1"),
        MERGER[1].named("#.linear_fc2").into("#.fc2"),
    ],
);
const QWEN3_FIELDS: &[Field] = &[TANH_GELU, Mapped(&["num_position_embeddings"])];

pub(super) const QWEN3_VISION: Component = Component {
    model_type: "qwen3_vl_vision",
    rules: &[QWEN3_LAYERS, DEEPSTACK_MERGERS],
    keys: &[
        VISION_KEYS,
        PIXEL_KEYS,
        &[FIXED_EPSILON, Flag("use_gelu", true), Derived("vision.spatial_merge_size", TWO)],
    ],
    fields: &[COMMON_FIELDS, VISION_FIELDS, QWEN3_FIELDS, &[Mapped(&[DEEPSTACK])]],
    complete: |config| {
        let side = config.settings.size("num_position_embeddings")?.isqrt();
        config.settings.set("image_size", side * config.dim(PATCH)?);
        Ok(())
    },
    write: |config, keys, losses| {
        let tapped = deepstack(config)?;
        let is_tapped = config.each_layer(|layer| Ok(tapped.contains(&layer)))?;
        keys.set("vision.is_deepstack_layers", Array::from_iter(is_tapped));
        check_vision_rope(config, losses)
    },
    ..QWEN25_VISION
};

/// It has no deepstack, whatever its config lists.
pub(super) const QWEN35_VISION: Component = Component {
    model_type: "qwen3_5_vision",
    fields: &[COMMON_FIELDS, VISION_FIELDS, QWEN3_FIELDS],
    ..QWEN3_VISION
};

/// The layers that have a deepstack merger.
pub(super) fn deepstack(config: &Config) -> Result<Vec<u64>> {
    let (tapped, layers) = (config.settings.list(DEEPSTACK)?.unwrap_or_default(), config.layers()?);
    let is_valid =
        |(index, layer): (usize, &u64)| *layer < layers && !tapped[..index].contains(layer);
    match tapped.iter().enumerate().all(is_valid) {
        true => Ok(tapped),
        false => Err(bad_setting(DEEPSTACK, format!("these must be some of {layers} layers"))),
    }
}

/// The encoder takes pictures of any size, but llama.cpp needs the key.
pub(super) fn default_image_size(config: &mut Config) -> Result<()> {
    config.settings.set("image_size", config.settings.size_or("image_size", 560)?);
    Ok(())
}

pub(super) fn check_vision_rope(config: &Config, losses: &mut Losses) -> Result<()> {
    if let Some(base) = config.rope().real("rope_theta")?.filter(|&base| base != 10_000.0) {
        losses.lose("rope_theta", format!("the encoder's is {base}, and llama.cpp's is 10000"));
    }
    Ok(())
}

/// Every n-th layer attends to the whole picture, and the others to windows of it.
pub(super) fn write_window_period(
    config: &Config,
    keys: &mut KeyWriter,
    losses: &mut Losses,
) -> Result<()> {
    let full = config.settings.list::<u64>(FULL_LAYERS)?.unwrap_or_default();
    let layers = config.layers()?;
    let period = 1 + (0..layers).take_while(|layer| !full.contains(layer)).count() as u64;
    if (0..layers).any(|layer| full.contains(&layer) != (layer + 1).is_multiple_of(period)) {
        losses.lose(FULL_LAYERS, format!("llama.cpp gives one layer in {period} full attention"));
    }
    keys.set_size("vision.n_wa_pattern", period)?;
    check_vision_rope(config, losses)
}
