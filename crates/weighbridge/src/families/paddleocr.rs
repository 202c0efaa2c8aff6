//! PaddleOCR-VL: ERNIE 4.5 with M-RoPE, and SigLIP with RoPE.

use super::ernie::ERNIE4_5;
use super::native_resolution::*;
use super::shared::*;
use super::towers::*;

const CLASS: &str = "PaddleOCRVLForConditionalGeneration";
const SQUARE_OF_PATCHES: Dim = Product(&[FOUR, VISION_HIDDEN]);

pub(super) const PADDLEOCR_TEXT: Family = Family {
    name: "paddleocr",
    wrappers: &[("paddleocr_vl", CLASS)],
    towers: &["visual.", "mlp_AR."],
    components: &[Component {
        model_type: "paddleocr_vl_text",
        fields: &[
            COMMON_FIELDS,
            DECODER_FIELDS,
            &[SILU, Mapped(&["use_bias"]), Fixed("layer_types", "[]")],
        ],
        rope: &[Rope::Linear, Rope::Yarn, Rope::SectionBlocks],
        complete: |config| {
            config.default_rope("mrope_section", [16, 24, 24]);
            Ok(())
        },
        ..ERNIE4_5.components[0]
    }],
    is_reversible: false,
    ..FAMILY
};

pub(super) const PADDLEOCR_VL: Projector = Projector {
    classes: &[CLASS],
    components: &[
        Component {
            model_type: "paddleocr_vl",
            rules: &[&[
                rule("mlp_AR.pre_norm", "mm.input_norm", &[VISION_HIDDEN]).biased(),
                rule("mlp_AR.linear_1", "mm.1", &[SQUARE_OF_PATCHES, SQUARE_OF_PATCHES]).biased(),
                rule("mlp_AR.linear_2", "mm.2", &[TEXT_HIDDEN, SQUARE_OF_PATCHES]).biased(),
            ]],
            renames: &[("projector.", "mlp_AR.")],
            keys: &[&[Text("projector_type", "paddleocr")]],
            fields: &[
                COMMON_FIELDS,
                // The text model's settings may stand at the top.
                &[SUBCONFIGS, Irrelevant(&["head_dim", "layer_types", "torch_dtype"])],
            ],
            ..WRAPPER
        },
        Component {
            model_type: "paddleocr_vl_vision",
            prefix: "visual.",
            rules: &[CLIP_LAYER, &[PATCH_EMBEDDING.biased(), POSITIONS, POST_NORM.biased()]],
            unused: &["head.", "packing_position_embedding"],
            keys: &[
                VISION_KEYS,
                PIXEL_KEYS,
                PIXEL_BOUNDS,
                &[
                    // The side of the largest square picture.
                    Derived(
                        "vision.image_size",
                        Computed(|config, _| Ok(config.dim(MOST_PIXELS)?.isqrt())),
                    ),
                    Real(VISION_EPSILON, "layer_norm_eps"),
                    Flag("use_gelu", true),
                ],
            ],
            fields: &[
                COMMON_FIELDS,
                AXIAL_ROPE,
                &[RGB, TANH_GELU, MERGES_FOUR, Irrelevant(&["layer_types"])],
            ],
            ..SIGLIP
        },
    ],
    ..PROJECTOR
};
