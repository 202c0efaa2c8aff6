//! Inkling 2's projector: a vision transformer with a class token and RoPE, and two matrices over
//! squares of its patches.

use super::shared::*;
use super::towers::*;

const GRID: Dim = Setting("posemb_grid_size");
const MERGE: Dim = Setting("spatial_merge_size");
const INNER: Dim = Setting("projection_hidden_dim");

const TOWER: Component = Component {
    model_type: "inkling2_vision",
    prefix: "visual.",
    stack: ["layers.", "v.blk."],
    rules: &[
        CLIP_LAYER,
        &[
            PATCH_EMBEDDING
                .shaped(&[Hidden, Product(&[PATCH, PATCH, THREE])])
                .with(&[Reshape(&[Hidden, PATCH, PATCH, THREE]), Permute(&[0, 3, 1, 2])]),
            POSITIONS.shaped(&[Product(&[GRID, GRID]), Hidden]).bare(),
            rule("embeddings.class_embedding", "v.class_embd", &[Hidden]).whole(),
            rule("embeddings.cls_position_embedding", "v.class_position_embd", &[Hidden]).bare(),
            rule("ln_pre", "v.pre_ln", &[Hidden]).biased(),
            rule("#.ls_1.gamma", "#.ls1", &[Hidden]).bare(),
            rule("#.ls_2.gamma", "#.ls2", &[Hidden]).bare(),
            rule("proj_in", "mm.1", &[INNER, Product(&[MERGE, MERGE, Hidden])])
                .bias_if("projector_bias"),
            rule("proj_out", "mm.2", &[TEXT_HIDDEN, INNER]).bias_if("projector_bias"),
        ],
    ],
    renames: &[
        ("backbone.", ""),
        (".ln_", ".layer_norm"),
        (".c_fc.", ".fc1."),
        (".c_proj.", ".fc2."),
    ],
    keys: &[
        VISION_KEYS,
        &[
            Text("vision.projector_type", "inkling2v"),
            Derived("vision.image_size", Product(&[GRID, PATCH])),
            Count("vision.spatial_merge_size", "spatial_merge_size"),
            Real(VISION_EPSILON, "layer_norm_eps"),
        ],
    ],
    fields: &[
        COMMON_FIELDS,
        &[
            RGB,
            Fixed("hidden_act", r#"["gelu"]"#),
            FixedAt("head_dim", Quotient(&[Hidden, Heads])),
            FixedAt("text_hidden_size", TEXT_HIDDEN),
            Mapped(&["mlp_ratio", "posemb_grid_size", "projection_hidden_dim", "projector_bias"]),
            Mapped(&["rope_parameters", "rope_theta"]),
            Irrelevant(&["layer_scale_init_value"]),
        ],
    ],
    complete: |config| {
        let usual = config.dim(Hidden)? as f64 * config.settings.number("mlp_ratio")?;
        let width = config.settings.size_or("intermediate_size", usual as u64)?;
        config.settings.set("intermediate_size", width);
        Ok(())
    },
    write: |config, keys, losses| {
        if config.rope().real("rope_theta")? != Some(10_000.0) {
            losses.lose("rope_theta", "llama.cpp gives this vision encoder a base of 10000");
        }
        for name in ["image_mean", "image_std"] {
            let stated = config.settings.list::<f32>(&format!("processor.{name}"))?;
            keys.set(&format!("vision.{name}"), Array::from_iter(stated.unwrap_or(vec![0.5; 3])));
        }
        Ok(())
    },
    ..VISION
};

pub(super) const INKLING2: Projector = Projector {
    classes: &["Inkling2ForConditionalGeneration"],
    components: &[
        Component {
            model_type: "inkling2",
            fields: &[COMMON_FIELDS, &[SUBCONFIGS, Irrelevant(&["head_dim"])]],
            ..WRAPPER
        },
        TOWER,
    ],
    ..PROJECTOR
};

pub(super) const INKLING2_LOOP: Projector = Projector {
    classes: &["Inkling2LoopForConditionalGeneration"],
    components: &[Component { model_type: "inkling2_loop", ..INKLING2.components[0] }, TOWER],
    ..PROJECTOR
};
