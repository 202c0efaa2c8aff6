//! The projector of HunyuanOCR: a plain vision transformer, and convolutions that merge patches.

use super::native_resolution::*;
use super::qwen_vision::MERGED;
use super::shared::*;
use super::towers::*;

const DOUBLE: Dim = Product(&[TWO, Hidden]);
const GRID: Dim = Product(&[PATCHES, PATCHES]);
/// A class finds these in the text model's settings.
const OF_THE_TEXT_MODEL: Field = Irrelevant(&["head_dim", "rope_parameters", "rope_theta"]);

const ENCODER: &[Rule] = &[
    PATCH_EMBEDDING.biased(),
    // The first row is for a class token that the model does not have.
    POSITIONS.shaped(&[Sum(&[ONE, GRID]), Hidden]).with(&[Slice {
        axis: 0,
        start: ONE,
        len: GRID,
    }]),
    ATTENTION_NORM.into("#.ln1").biased(),
    FFN_NORM.into("#.ln2").biased(),
    Q.shaped(SQUARE).biased(),
    K.shaped(SQUARE).biased(),
    V.shaped(SQUARE).biased(),
    O.shaped(SQUARE).into("#.attn_out").biased(),
    UP.named("#.mlp.dense_h_to_4h").biased(),
    DOWN.named("#.mlp.dense_4h_to_h").biased(),
];
const MERGER: &[Rule] = &[
    rule("perceive.before_rms", "mm.pre_norm", &[Hidden]),
    rule("perceive.proj.0", "mm.0", &[DOUBLE, Hidden, TWO, TWO])
        .biased()
        .stored_as(Precision::F16OrF32),
    rule("perceive.proj.2", "mm.2", &[MERGED, DOUBLE, ONE, ONE])
        .biased()
        .stored_as(Precision::F16OrF32),
    rule("perceive.mlp", "mm.model.fc", &[TEXT_HIDDEN, MERGED]).biased(),
    rule("perceive.after_rms", "mm.post_norm", &[TEXT_HIDDEN]),
    rule("perceive.image_newline", "v.image_newline", &[MERGED]).whole(),
    rule("perceive.image_begin", "mm.image_begin", &[TEXT_HIDDEN]).whole(),
    rule("perceive.image_end", "mm.image_end", &[TEXT_HIDDEN]).whole(),
    rule("perceive.image_sep", "v.view_seperator", &[TEXT_HIDDEN]).whole().optional(),
];

pub(super) const HUNYUAN_VL: Projector = Projector {
    classes: &["HunYuanVLForConditionalGeneration"],
    components: &[
        Component {
            model_type: "hunyuan_vl",
            keys: &[&[Text("projector_type", "hunyuanvl")]],
            fields: &[
                COMMON_FIELDS,
                &[SUBCONFIGS, OF_THE_TEXT_MODEL],
                &[Irrelevant(&["im_start_id", "im_end_id", "im_newline_id"])],
            ],
            ..WRAPPER
        },
        Component {
            model_type: "hunyuan_vl_vision",
            prefix: "vit.",
            stack: ["layers.", "v.blk."],
            rules: &[ENCODER, MERGER],
            spellings: &[("image_size", "max_image_size")],
            keys: &[
                VISION_KEYS,
                PIXEL_KEYS,
                PIXEL_BOUNDS,
                &[MERGE_KEY, Real(VISION_EPSILON, "rms_norm_eps"), Flag("use_gelu", true)],
            ],
            fields: &[
                COMMON_FIELDS,
                &[
                    RGB,
                    TANH_GELU,
                    MERGES_FOUR,
                    OF_THE_TEXT_MODEL,
                    Fixed("interpolate_mode", r#"["bilinear"]"#),
                    // The model reads none of these, or takes the text model's size in their place.
                    Irrelevant(&["num_key_value_heads", "out_hidden_size", "text_hidden_size"]),
                    Irrelevant(&["temporal_patch_size", "img_max_token_num", "min_image_size"]),
                    Irrelevant(&["max_vit_seq_len"]),
                ],
            ],
            ..VISION
        },
    ],
    ..PROJECTOR
};
