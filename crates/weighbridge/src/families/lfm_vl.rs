//! The projectors of LFM2-VL, which has SigLIP 2, and of LFM3-VL, whose encoder is like LFM itself.

use super::lfm::{CONVOLUTION, FEED_FORWARD, if_attending, if_convolving};
use super::shared::*;
use super::towers::*;

const PROJECTOR_HIDDEN: Dim = Setting("projector_hidden_size");
const FACTOR: Dim = Setting("downsample_factor");
const MERGED: Dim = Product(&[VISION_HIDDEN, FACTOR, FACTOR]);
const FIRST: Rule =
    rule("multi_modal_projector.linear_1", "mm.1", &[PROJECTOR_HIDDEN, MERGED]).biased();
const SECOND: Rule =
    rule("multi_modal_projector.linear_2", "mm.2", &[TEXT_HIDDEN, PROJECTOR_HIDDEN]).biased();
const NORM: Rule = rule("multi_modal_projector.layer_norm", "mm.input_norm", &[MERGED]).biased();
const FIELDS: &[Field] = &[
    SUBCONFIGS,
    Mapped(&["projector_bias", "projector_hidden_size"]),
    Fixed("projector_hidden_act", r#"["gelu"]"#),
    Irrelevant(&["head_dim", "tie_embedding"]),
];

pub(super) const LFM2_VL: Projector = Projector {
    classes: &["Lfm2VlForConditionalGeneration"],
    components: &[
        Component {
            model_type: "lfm2_vl",
            rules: &[&[
                FIRST,
                SECOND,
                NORM.when(|config, _| Ok(config.settings.is_on("projector_use_layernorm").into())),
            ]],
            keys: &[&[
                Text("projector_type", "lfm2"),
                Count("vision.projector.scale_factor", "downsample_factor"),
            ]],
            fields: &[COMMON_FIELDS, FIELDS, &[Mapped(&["projector_use_layernorm"])]],
            write: write_tiles,
            ..WRAPPER
        },
        Component {
            model_type: "siglip2_vision_model",
            rules: &[
                CLIP_LAYER,
                &[
                    PATCH_EMBEDDING
                        .shaped(&[Hidden, Product(&[PATCH, PATCH, THREE])])
                        .with(&[Reshape(&[Hidden, PATCH, PATCH, THREE]), Permute(&[0, 3, 1, 2])])
                        .biased(),
                    POSITIONS.shaped(&[Setting("num_patches"), Hidden]),
                    POST_NORM.biased(),
                ],
            ],
            fields: &[
                COMMON_FIELDS,
                &[RGB, TANH_GELU, Mapped(&["num_patches"]), Irrelevant(&["vision_use_head"])],
            ],
            complete: |config| {
                // Pictures have any size, but llama.cpp needs the key.
                config.settings.set("image_size", 256);
                Ok(())
            },
            ..SIGLIP
        },
    ],
    ..PROJECTOR
};

/// The filters of the Python Imaging Library, by its numbers for them.
const FILTERS: [(u32, &str); 3] = [(1, "lanczos"), (2, "bilinear"), (3, "bicubic")];

fn write_filter(filters: &[(u32, &str)], number: u32, keys: &mut KeyWriter, losses: &mut Losses) {
    let filter = filters.iter().find(|filter| filter.0 == number);
    if filter.is_none() {
        losses.lose("resample", "llama.cpp lacks this filter, and scales pictures bilinearly");
    }
    keys.set("vision.image_resize_algo", filter.map_or("bilinear", |filter| filter.1));
}

fn write_tiles(config: &Config, keys: &mut KeyWriter, losses: &mut Losses) -> Result<()> {
    let settings = &config.settings;
    if let Some(number) = settings.count("processor.resample")? {
        write_filter(&FILTERS, number, keys, losses);
    }
    let (mut least, mut most) = (1, 1);
    if settings.flag("processor.do_image_splitting") != Some(false) {
        least = settings.size_or("processor.min_tiles", 2)?;
        most = settings.size_or("processor.max_tiles", 10)?;
    }
    keys.set_size("vision.preproc_min_tiles", least)?;
    keys.set_size("vision.preproc_max_tiles", most)?;
    keys.set_size("vision.preproc_tile_size", settings.size_or("processor.tile_size", 512)?)?;
    let tolerance = settings.real("processor.max_pixels_tolerance")?.unwrap_or(2.0);
    keys.set("vision.preproc_max_pixels_tolerance", tolerance as f32);
    Ok(())
}

const ATTENTION: &[Rule] = &only(
    if_attending,
    [
        Q,
        K,
        V,
        rule("#.self_attn.out_proj", "#.attn_out", SQUARE),
        Q_NORM.named("#.self_attn.q_layernorm"),
        K_NORM.named("#.self_attn.k_layernorm"),
    ],
);
const CONVOLUTIONS: &[Rule] = &only(
    if_convolving,
    [
        rule("#.conv.in_proj", "#.conv2d_in_proj", &[Product(&[THREE, Hidden]), Hidden]),
        rule("#.conv.spatial_conv", "#.conv2d_spatial", &[Hidden, ONE, THREE, THREE])
            .stored_as(Precision::F32),
        rule("#.conv.out_proj", "#.conv2d_out_proj", SQUARE),
    ],
);
/// A patch spans two frames, and llama.cpp has a kernel for each.
const PATCHIFIER: Rule = many(
    &[("patchifier.weight", &[Hidden, Product(&[THREE, TWO, PATCH, PATCH])])],
    &[
        Reshape(&[Product(&[Hidden, THREE]), TWO, PATCH, PATCH]),
        Split(1, &[ONE, ONE]),
        Reshape(&[Hidden, THREE, PATCH, PATCH]),
    ],
    &["v.patch_embd.weight", "v.patch_embd.weight.1"],
);

pub(super) const LFM3_VL: Projector = Projector {
    classes: &["Lfm3VlForConditionalGeneration"],
    components: &[
        Component {
            model_type: "lfm3_vl",
            rules: &[&[
                NORM.shaped(&[VISION_HIDDEN]),
                FIRST.shaped(&[PROJECTOR_HIDDEN, Product(&[VISION_HIDDEN, TWO, TWO])]).into("mm.0"),
                SECOND,
            ]],
            keys: &[&[Text("vision.projector_type", "lfm3vl")]],
            fields: &[COMMON_FIELDS, FIELDS],
            write: write_picture_size,
            ..WRAPPER
        },
        Component {
            model_type: "lfm3_vl_vision",
            prefix: "vision_tower.",
            stack: ["layers.", "v.blk."],
            rules: &[
                &[
                    PATCHIFIER.whole().stored_as(Precision::F16),
                    rule("embedding_norm", "v.embedding_norm", &[Hidden]),
                    rule("#.operator_norm", "#.ln1", &[Hidden]),
                    rule("#.ffn_norm", "#.ln2", &[Hidden]),
                ],
                ATTENTION,
                CONVOLUTIONS,
                &FEED_FORWARD,
            ],
            renames: &[
                ("patch_embed.", "patchifier."),
                (".q_norm.", ".q_layernorm."),
                (".k_norm.", ".k_layernorm."),
            ],
            keys: &[
                VISION_KEYS,
                PIXEL_KEYS,
                &[
                    Count("vision.attention.head_count_kv", "num_key_value_heads"),
                    Derived("vision.spatial_merge_size", TWO),
                    Real(VISION_EPSILON, "norm_eps"),
                    Flag("use_silu", true),
                ],
            ],
            fields: &[
                COMMON_FIELDS,
                &[
                    Mapped(&["layer_types", "rope_parameters", "rope_theta"]),
                    Fixed("conv_kernel_size", "[3]"),
                    Fixed("in_channels", "[3]"),
                    Fixed("spatial_merge_size", "[2]"),
                    Fixed("temporal_patch_size", "[2]"),
                    FixedAt("head_dim", Quotient(&[Hidden, Heads])),
                ],
            ],
            complete: |config| {
                // Pictures have any size, but llama.cpp needs the key.
                config.settings.set("image_size", 512);
                config.default_list("layer_types", |_, layer| {
                    Ok(if layer < 2 || layer % 2 == 1 { CONVOLUTION } else { FULL })
                })
            },
            write: |config, _, losses| check_rope(config, 1e6, losses),
            ..VISION
        },
    ],
    ..PROJECTOR
};

/// Despite their names, both bounds count pixels.
fn write_picture_size(config: &Config, keys: &mut KeyWriter, losses: &mut Losses) -> Result<()> {
    let size = config.settings.object("processor.size").unwrap_or_default();
    keys.set_size("vision.image_min_pixels", size.size("shortest_edge")?)?;
    keys.set_size("vision.image_max_pixels", size.size("longest_edge")?)?;
    let number = config.settings.size("processor.resample")? as u32;
    write_filter(&FILTERS[1..], number, keys, losses);
    Ok(())
}
