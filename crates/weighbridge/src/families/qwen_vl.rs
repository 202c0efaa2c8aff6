//! Qwen2-VL, Qwen2.5-VL and Qwen3-VL: Qwen's text models with M-RoPE, and their projectors.

use super::qwen::{ALL_LAYERS_ROUTED, QWEN2, QWEN2_FIELDS, QWEN3, QWEN3_MOE};
use super::qwen_retrieval::{RERANKER, find_retrieval_form};
use super::qwen_vision::*;
use super::shared::*;
use super::towers::*;
use crate::model::{Settings, SideFile};

pub(super) const QWEN2_VL: Family = Family {
    name: "qwen2vl",
    wrappers: &[("qwen2_vl", "Qwen2VLForConditionalGeneration"), ("qwen2_vl", "Qwen2VLModel")],
    towers: &["visual.", "model.visual."],
    components: &[Component {
        model_type: "qwen2_vl_text",
        // llama.cpp does not read the epsilon here.
        fields: &[COMMON_FIELDS, DECODER_FIELDS, QWEN2_FIELDS, &[SMALL_EPSILON]],
        rope: &[Rope::Linear, Rope::Yarn, Rope::SectionBlocks],
        complete: |config| {
            config.default_rope("mrope_section", [16, 24, 24]);
            Ok(())
        },
        ..QWEN2.components[0]
    }],
    ..FAMILY
};

pub(super) const QWEN25_VL: Family = Family {
    wrappers: &[("qwen2_5_vl", "Qwen2_5_VLForConditionalGeneration")],
    components: &[Component { model_type: "qwen2_5_vl_text", ..QWEN2_VL.components[0] }],
    ..QWEN2_VL
};

pub(super) const QWEN3_LAYER: &[Rule] = &[Q, K, V, O, Q_NORM, K_NORM];
pub(super) const DEEPSTACK_KEY: &str = "n_deepstack_layers";
const DEEPSTACK_COUNT: &[Key] = &[Count(DEEPSTACK_KEY, DEEPSTACK_KEY)];

pub(super) const QWEN3_VL: Family = Family {
    name: "qwen3vl",
    wrappers: &[("qwen3_vl", "Qwen3VLForConditionalGeneration")],
    components: &[Component {
        model_type: "qwen3_vl_text",
        rules: &[RERANKER, FRAME, QWEN3_LAYER, &[GATE, UP, DOWN]],
        keys: &[SIZE_KEYS, DECODER_KEYS, DEEPSTACK_COUNT],
        inspect: |model, config| {
            count_deepstack(model, config)?;
            find_retrieval_form(model, config)
        },
        fields: &[COMMON_FIELDS, DECODER_FIELDS, &[SILU, IDLE_LAYER_TYPES]],
        rope: &[Rope::Linear, Rope::Yarn, Rope::Sections],
        window: Window::None,
        complete: |config| {
            config.default_rope("mrope_section", [24, 20, 20]);
            Ok(())
        },
        ..QWEN3.components[0]
    }],
    ..QWEN2_VL
};

/// The published checkpoints have each expert's matrices as `[in, out]`.
const TRANSPOSED_EXPERTS: &[Rule] = &only(
    |config, _| Ok(config.settings.is_on(TRANSPOSED).into()),
    [
        FUSED_DOWN.shaped(&[Experts, ExpertFeedForward, Hidden]).with(&[Transpose]),
        FUSED_GATE_AND_UP.shaped(&[Experts, Hidden, GATE_AND_UP]).with(&[Transpose, HALVES]),
    ],
);
const TRANSPOSED: &str = "has_transposed_experts";
const PLAIN_EXPERTS: &[Rule] = &only(
    |config, _| Ok((!config.settings.is_on(TRANSPOSED)).into()),
    [DOWN_EXPERTS, GATE_EXPERTS, UP_EXPERTS, ROUTED_EXPERTS[4], ROUTED_EXPERTS[5]],
);

pub(super) const QWEN3_VL_MOE: Family = Family {
    name: "qwen3vlmoe",
    wrappers: &[("qwen3_vl_moe", "Qwen3VLMoeForConditionalGeneration")],
    components: &[Component {
        model_type: "qwen3_vl_moe_text",
        rules: &[FRAME, QWEN3_LAYER, &[ROUTER], PLAIN_EXPERTS, TRANSPOSED_EXPERTS],
        spellings: QWEN3_MOE.components[0].spellings,
        keys: &[
            SIZE_KEYS,
            DECODER_KEYS,
            EXPERT_KEYS,
            QWEN3_MOE.components[0].keys[3],
            DEEPSTACK_COUNT,
        ],
        fields: &[COMMON_FIELDS, DECODER_FIELDS, ALL_LAYERS_ROUTED, &[SILU, IDLE_LAYER_TYPES]],
        inspect: |model, config| {
            count_deepstack(model, config)?;
            find_expert_layout(model, config)
        },
        ..QWEN3_VL.components[0]
    }],
    ..QWEN3_VL
};

/// Only shapes tell the layouts apart. Both matrices cannot be square, so one of them does.
fn find_expert_layout(model: &Model, config: &mut Config) -> Result<()> {
    let (hidden, inner) = (config.dim(Hidden)?, config.dim(ExpertFeedForward)?);
    let (name, columns) = match hidden == inner {
        true => ("experts.gate_up_proj", 2 * inner),
        false => ("experts.down_proj", hidden),
    };
    let fused =
        model.tensors().iter().find(|it| it.name().trim_end_matches(".weight").ends_with(name));
    config.settings.set(TRANSPOSED, fused.is_some_and(|it| it.shape().last() == Some(&columns)));
    Ok(())
}

/// llama.cpp expects each picture's embeddings to be followed by this many more.
fn count_deepstack(model: &Model, config: &mut Config) -> Result<()> {
    let outer = Settings::read(model, SideFile::CONFIG)?;
    let outer = outer.object("thinker_config").unwrap_or(outer);
    let listed = outer.object("vision_config").unwrap_or_default().list::<u64>(DEEPSTACK)?;
    // transformers' default lists three layers.
    config.settings.set(DEEPSTACK_KEY, listed.map_or(3, |layers| layers.len()));
    Ok(())
}

/// Fields that the model's code looks for, though never at the top level.
pub(super) const NO_ATTENTION: Field = Irrelevant(&["head_dim", "layer_types"]);

pub(super) const QWEN2_VL_PROJECTOR: Projector = Projector {
    classes: &["Qwen2VLForConditionalGeneration", "Qwen2VLModel"],
    components: &[
        Component {
            model_type: "qwen2_vl",
            keys: &[&[Text("projector_type", "qwen2vl_merger")]],
            ..QWEN3_VL_WRAPPER
        },
        QWEN2_VISION,
    ],
    ..PROJECTOR
};

pub(super) const QWEN25_VL_PROJECTOR: Projector = Projector {
    classes: &["Qwen2_5_VLForConditionalGeneration"],
    components: &[
        Component {
            model_type: "qwen2_5_vl",
            keys: &[&[Text("projector_type", "qwen2.5vl_merger")]],
            ..QWEN3_VL_WRAPPER
        },
        QWEN25_VISION,
    ],
    ..PROJECTOR
};

pub(super) const QWEN3_VL_WRAPPER: Component = Component {
    model_type: "qwen3_vl",
    keys: &[&[Text("projector_type", "qwen3vl_merger")]],
    fields: &[COMMON_FIELDS, &[SUBCONFIGS, NO_ATTENTION, Irrelevant(&["torch_dtype"])]],
    ..WRAPPER
};

pub(super) const QWEN3_VL_PROJECTOR: Projector = Projector {
    classes: &["Qwen3VLForConditionalGeneration"],
    components: &[QWEN3_VL_WRAPPER, QWEN3_VISION],
    ..PROJECTOR
};

pub(super) const QWEN3_VL_MOE_PROJECTOR: Projector = Projector {
    classes: &["Qwen3VLMoeForConditionalGeneration"],
    components: &[
        Component { model_type: "qwen3_vl_moe", ..QWEN3_VL_WRAPPER },
        Component { model_type: "qwen3_vl_moe_vision", ..QWEN3_VISION },
    ],
    ..PROJECTOR
};
