//! Janus: Llama behind SigLIP. llama.cpp does not run the half that draws pictures.

use super::llama::LLAMA;
use super::shared::*;
use super::towers::*;

const CLASS: &str = "JanusForConditionalGeneration";

pub(super) const JANUS: Family = Family { classes: &[], wrappers: &[("janus", CLASS)], ..LLAMA };

pub(super) const JANUS_PROJECTOR: Projector = Projector {
    classes: &[CLASS],
    components: &[
        Component {
            model_type: "janus",
            rules: &[&[
                rule("aligner.fc1", "mm.0", &[TEXT_HIDDEN, VISION_HIDDEN]).biased(),
                rule("aligner.hidden_layers.0", "mm.1", &[TEXT_HIDDEN, TEXT_HIDDEN]).biased(),
            ]],
            unused: &["vqmodel.", "generation_"],
            keys: &[&[Text("projector_type", "janus_pro")]],
            fields: &[COMMON_FIELDS, &[SUBCONFIGS, Irrelevant(&["beta", "vq_config"])]],
            ..WRAPPER
        },
        Component {
            model_type: "janus_vision_model",
            prefix: "vision_model.",
            rules: &[CLIP_LAYER, &[PATCH_EMBEDDING.biased(), POSITIONS, POST_NORM.biased()]],
            renames: &[(".projection_layer.", ".out_proj.")],
            fields: &[
                COMMON_FIELDS,
                &[
                    RGB,
                    TANH_GELU,
                    Fixed("depth", "[2]"),
                    Fixed("use_qk_norm", "[false]"),
                    Mapped(&["mlp_ratio"]),
                    // The weights confirm the first two.
                    Irrelevant(&["num_image_tokens", "projection_dim"]),
                    Irrelevant(&["beta", "hidden_dropout_rate", "projection_dropout"]),
                ],
            ],
            complete: derive_feed_forward,
            ..SIGLIP
        },
    ],
    ..PROJECTOR
};

fn derive_feed_forward(config: &mut Config) -> Result<()> {
    let size = config.dim(Hidden)? as f64 * config.settings.number("mlp_ratio")?;
    config.settings.set("intermediate_size", size as u64);
    Ok(())
}
