//! The projector of Idefics 3 and SmolVLM: SigLIP, and one matrix over squares of its patches.

use super::shared::*;
use super::towers::*;

const SCALE: Dim = Setting("scale_factor");

pub(super) const IDEFICS3: Projector = Projector {
    classes: &["Idefics3ForConditionalGeneration"],
    components: &[
        Component {
            model_type: "idefics3",
            rules: &[&[rule(
                "connector.modality_projection.proj",
                "mm.model.fc",
                &[TEXT_HIDDEN, Product(&[VISION_HIDDEN, SCALE, SCALE])],
            )]],
            keys: &[&[
                Text("projector_type", "idefics3"),
                Count("vision.projector.scale_factor", "scale_factor"),
                Derived("vision.preproc_image_size", Computed(longest_edge)),
            ]],
            ..WRAPPER
        },
        Component { model_type: "idefics3_vision", prefix: "vision_model.", ..SIGLIP },
    ],
    ..PROJECTOR
};

pub(super) const SMOLVLM: Projector = Projector {
    classes: &["SmolVLMForConditionalGeneration"],
    components: &[
        Component { model_type: "smolvlm", ..IDEFICS3.components[0] },
        Component { model_type: "smolvlm_vision", ..IDEFICS3.components[1] },
    ],
    ..PROJECTOR
};

/// The size to which a picture is scaled before it is cut into tiles.
fn longest_edge(config: &Config, _: u64) -> Result<u64> {
    let size = config.settings.object("processor.size").unwrap_or_default();
    size.size_or("longest_edge", config.settings.size("vision_config.image_size")?)
}
