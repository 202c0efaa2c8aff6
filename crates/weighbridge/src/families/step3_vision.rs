//! The projector of Step 3.7: Meta's Perception Encoder, and two convolutions that halve its grid.

use super::native_resolution::*;
use super::qwen_vision::MERGED;
use super::shared::*;
use super::towers::*;

const DOUBLE: Dim = Product(&[TWO, Hidden]);
const TRIPLE: Dim = Product(&[THREE, Hidden]);
/// What the image processor assumes. The publisher's has no file of settings.
const PROCESSOR: &str = r#"{
    "processor.image_mean": [0.48145466, 0.4578275, 0.40821073],
    "processor.image_std": [0.26862954, 0.26130258, 0.27577711],
    "processor.max_image_size": 3024
}"#;

const ENCODER: &[Rule] = &[
    PATCH_EMBEDDING.named("conv1"),
    POSITIONS.named("positional_embedding").bare().stored_as(Precision::F32),
    rule("ln_pre", "v.pre_ln", &[Hidden]).biased(),
    rule("#.ln_1", "#.ln1", &[Hidden]).biased(),
    rule("#.ln_2", "#.ln2", &[Hidden]).biased(),
    rule("#.attn.in_proj_weight", "#.attn_qkv.weight", &[TRIPLE, Hidden]).whole(),
    rule("#.attn.in_proj_bias", "#.attn_qkv.bias", &[TRIPLE]).whole(),
    rule("#.attn.out_proj", "#.attn_out", SQUARE).biased(),
    rule("#.ls_1.gamma", "#.ls1", &[Hidden]).bare(),
    rule("#.ls_2.gamma", "#.ls2", &[Hidden]).bare(),
    UP.named("#.mlp.c_fc").biased(),
    DOWN.named("#.mlp.c_proj").biased(),
    rule("vit_downsampler1", "mm.0", &[DOUBLE, Hidden, THREE, THREE])
        .biased()
        .stored_as(Precision::F16OrF32),
    rule("vit_downsampler2", "mm.1", &[MERGED, DOUBLE, THREE, THREE])
        .biased()
        .stored_as(Precision::F16OrF32),
];

pub(super) const STEP3P7: Projector = Projector {
    classes: &["Step3p7ForConditionalGeneration"],
    components: &[
        Component {
            model_type: "step3p7",
            rules: &[&[rule(
                "vit_large_projector",
                "mm.model.fc",
                &[TEXT_HIDDEN, Product(&[FOUR, VISION_HIDDEN])],
            )]],
            keys: &[&[
                Text("projector_type", "step3vl"),
                Derived("vision.projector.scale_factor", FOUR),
            ]],
            fields: &[
                COMMON_FIELDS,
                &[
                    SUBCONFIGS,
                    Fixed("understand_projector_stride", "[2]"),
                    // It only adds a tensor, which has no rule.
                    Mapped(&["projector_bias"]),
                    Irrelevant(&["head_dim"]),
                ],
            ],
            ..WRAPPER
        },
        Component {
            model_type: "step3p5_vision",
            prefix: "vision_model.",
            stack: ["transformer.resblocks.", "v.blk."],
            rules: &[ENCODER],
            spellings: &[
                ("hidden_size", "width"),
                ("num_hidden_layers", "layers"),
                ("num_attention_heads", "heads"),
            ],
            keys: &[
                VISION_KEYS,
                PIXEL_KEYS,
                &[
                    Real(VISION_EPSILON, "layer_norm_eps"),
                    Count("vision.preproc_image_size", "processor.max_image_size"),
                ],
            ],
            fields: &[
                COMMON_FIELDS,
                AXIAL_ROPE,
                &[
                    RGB,
                    Fixed("hidden_act", r#"["quick_gelu"]"#),
                    Fixed("use_rope2d", "[true]"),
                    Mapped(&["mlp_ratio"]),
                    Irrelevant(&["layer_scale_init_value", "ls_init_value"]),
                    Irrelevant(&["max_position_embeddings"]),
                ],
            ],
            defaults: PROCESSOR,
            complete: |config| {
                let width = config.dim(Hidden)? as f64 * config.settings.number("mlp_ratio")?;
                config.settings.set("intermediate_size", width as u64);
                Ok(())
            },
            ..VISION
        },
    ],
    ..PROJECTOR
};
