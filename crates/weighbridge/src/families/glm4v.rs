//! The GLM models that see: the text models of GLM-4.1V, GLM-4.5V and GLM-OCR, which have M-RoPE,
//! and their projectors with that of GLM-5.3-Flash.

use super::glm4::*;
use super::glm4_moe::GLM4_MOE;
use super::qwen_vision::{FRAME_KERNELS, JOINED_QKV, NORM_1, NORM_2, PATCH_BIAS};
use super::shared::*;
use super::towers::*;

/// These models pair neighbouring rows, and llama.cpp's M-RoPE the halves of the rotated part.
const IN_HALVES: &[Operation] =
    &[Reorder(0, |config, _| Ok(halves_of_pairs(config.dim(Rotary)?, config.dim(HeadSize)?)))];
const M_ROPE: &[Rope] = &[Rope::Linear, Rope::Yarn, Rope::Partial, Rope::SectionBlocks];
pub(super) const VISUAL: &[&str] = &["model.visual.", "visual."];

pub(super) const GLM4V: Family = Family {
    classes: &["Glm4vForConditionalGeneration"],
    wrappers: &[("glm4v", "Glm4vForConditionalGeneration")],
    towers: VISUAL,
    components: &[Component {
        model_type: "glm4v_text",
        rules: &[
            FRAME,
            &[Q.with(IN_HALVES).biased(), K.with(IN_HALVES).biased(), V.biased()],
            GLM_OUTPUT_AND_MLP,
            GLM_POST_NORMS,
        ],
        rope: M_ROPE,
        complete: complete_sections,
        ..GLM4.components[0]
    }],
    matches_keys: |keys| Ok(keys.get("rope.dimension_sections", Some)?.is_some()),
    is_reversible: false,
    ..GLM4
};

pub(super) const GLM_OCR: Family = Family {
    classes: &["GlmOcrForConditionalGeneration"],
    wrappers: &[("glm_ocr", "GlmOcrForConditionalGeneration")],
    components: &[Component {
        model_type: "glm_ocr_text",
        rules: &[
            FRAME,
            &[Q.with(IN_HALVES), K.with(IN_HALVES), V],
            GLM_OUTPUT_AND_MLP,
            GLM_POST_NORMS,
            &MTP,
            MTP_VOCABULARY,
        ],
        mtp: Mtp::Appended,
        ..GLM4V.components[0]
    }],
    ..GLM4V
};

pub(super) const GLM4V_MOE: Family = Family {
    classes: &["Glm4vMoeForConditionalGeneration"],
    wrappers: &[("glm4v_moe", "Glm4vMoeForConditionalGeneration")],
    towers: VISUAL,
    components: &[Component {
        model_type: "glm4v_moe_text",
        rope: M_ROPE,
        complete: complete_sections,
        ..GLM4_MOE.components[0]
    }],
    matches_keys: GLM4V.matches_keys,
    is_reversible: false,
    ..GLM4_MOE
};

/// The order of a `head` whose first `rotated` rows go from neighbouring pairs to two halves.
pub(super) fn halves_of_pairs(rotated: u64, head: u64) -> Vec<u64> {
    (0..rotated).step_by(2).chain((1..rotated).step_by(2)).chain(rotated..head).collect()
}

fn complete_sections(config: &mut Config) -> Result<()> {
    config.default_rope("mrope_section", [8, 12, 12]);
    Ok(())
}

const OUTPUT: Dim = Setting("out_hidden_size");
/// The width of the layers' MLPs, and of the merger's. Each model has its own settings for them.
const LAYER_MLP: Dim = Setting("layer_mlp_size");
const MERGER_MLP: Dim = Setting("merger_mlp_size");
/// llama.cpp's graph merges squares of this side.
const MERGE: Dim = TWO;

pub(super) const FUSED_ATTENTION: &[Rule] =
    &[JOINED_QKV.maybe_biased(), rule("#.attn.proj", "#.attn_out", SQUARE).maybe_biased()];
pub(super) const HEAD_NORMS: &[Rule] =
    &[Q_NORM.named("#.attn.q_norm"), K_NORM.named("#.attn.k_norm")];

const TOWER: &[Rule] = &[
    FRAME_KERNELS,
    PATCH_BIAS,
    NORM_1,
    NORM_2,
    GATE.shaped(&[LAYER_MLP, Hidden]).maybe_biased(),
    UP.shaped(&[LAYER_MLP, Hidden]).maybe_biased(),
    DOWN.shaped(&[Hidden, LAYER_MLP]).maybe_biased(),
    POST_NORM,
    rule("downsample", "mm.patch_merger", &[OUTPUT, Hidden, MERGE, MERGE])
        .biased()
        .stored_as(Precision::F16OrF32),
    rule("merger.proj", "mm.model.fc", &[OUTPUT, OUTPUT]),
    rule("merger.post_projection_norm", "mm.post_norm", &[OUTPUT]).biased(),
    rule("merger.gate_proj", "mm.gate", &[MERGER_MLP, OUTPUT]),
    rule("merger.up_proj", "mm.up", &[MERGER_MLP, OUTPUT]),
    rule("merger.down_proj", "mm.down", &[TEXT_HIDDEN, MERGER_MLP]),
];
const TOWER_KEYS: &[Key] = &[Flag("use_silu", true), Real(VISION_EPSILON, "rms_norm_eps")];
const TOWER_FIELDS: &[Field] = &[
    SILU,
    Fixed("in_channels", "[3]"),
    FixedAt("spatial_merge_size", MERGE),
    Mapped(&["out_hidden_size", "projection_intermediate_size", "temporal_patch_size"]),
];

const GLM_WRAPPER: Component = Component {
    model_type: "glm4v",
    keys: &[&[Text("projector_type", "glm4v")]],
    fields: &[COMMON_FIELDS, &[SUBCONFIGS, Irrelevant(&["head_dim"])]],
    ..WRAPPER
};
const GLM_VISION: Component = Component {
    model_type: "glm4v_vision",
    prefix: "visual.",
    stack: ["blocks.", "v.blk."],
    rules: &[
        TOWER,
        FUSED_ATTENTION,
        &[POSITIONS, rule("post_conv_layernorm", "v.norm_embd", &[Hidden])],
    ],
    spellings: &[("num_hidden_layers", "depth"), ("num_attention_heads", "num_heads")],
    keys: &[VISION_KEYS, PIXEL_KEYS, TOWER_KEYS],
    fields: &[COMMON_FIELDS, TOWER_FIELDS, AXIAL_ROPE],
    complete: |config| set_mlp_sizes(config, OUTPUT, FeedForward),
    ..VISION
};
const OCR_VISION: Component = Component {
    model_type: "glm_ocr_vision",
    rules: &[TOWER, FUSED_ATTENTION, HEAD_NORMS],
    complete: |config| set_mlp_sizes(config, FeedForward, Product(&[THREE, OUTPUT])),
    ..GLM_VISION
};

pub(super) const GLM4V_PROJECTOR: Projector =
    Projector { classes: GLM4V.classes, components: &[GLM_WRAPPER, GLM_VISION], ..PROJECTOR };

pub(super) const GLM4V_MOE_PROJECTOR: Projector = Projector {
    classes: GLM4V_MOE.classes,
    components: &[
        Component { model_type: "glm4v_moe", ..GLM_WRAPPER },
        Component { model_type: "glm4v_moe_vision", ..GLM_VISION },
    ],
    ..PROJECTOR
};

pub(super) const GLM_OCR_PROJECTOR: Projector = Projector {
    classes: GLM_OCR.classes,
    components: &[Component { model_type: "glm_ocr", ..GLM_WRAPPER }, OCR_VISION],
    ..PROJECTOR
};

pub(super) const GLM5_PROJECTOR: Projector = Projector {
    classes: &["Glm5NextForConditionalGeneration"],
    components: &[
        Component {
            model_type: "glm5_next",
            keys: &[&[Text("projector_type", "glm5v")]],
            ..GLM_WRAPPER
        },
        Component {
            model_type: "glm5_next_vision",
            keys: &[
                VISION_KEYS,
                PIXEL_KEYS,
                TOWER_KEYS,
                &[
                    Derived("vision.spatial_merge_size", MERGE),
                    Real("vision.swiglu_clamp", "swiglu_limit"),
                    Derived("vision.image_min_pixels", Product(&[FEWEST_TOKENS, TOKEN_PIXELS])),
                    Derived("vision.image_max_pixels", Product(&[MOST_TOKENS, TOKEN_PIXELS])),
                ],
            ],
            complete: |config| {
                set_mlp_sizes(config, FeedForward, Setting("projection_intermediate_size"))
            },
            ..OCR_VISION
        },
    ],
    ..PROJECTOR
};

const TOKEN_PIXELS: Dim = Product(&[PATCH, MERGE, PATCH, MERGE]);
const FEWEST_TOKENS: Dim =
    Computed(|config, _| config.settings.size_or("processor.min_image_tokens", 16));
const MOST_TOKENS: Dim =
    Computed(|config, _| config.settings.size_or("processor.max_image_tokens", 8000));

fn set_mlp_sizes(config: &mut Config, layer: Dim, merger: Dim) -> Result<()> {
    config.settings.set("layer_mlp_size", config.dim(layer)?);
    config.settings.set("merger_mlp_size", config.dim(merger)?);
    Ok(())
}
