//! JetBrains' Mellum 2. The first Mellum is a Llama.

use super::routing::NORM_KEY;
use super::shared::*;

pub(super) const MELLUM: Family = Family {
    name: "mellum",
    classes: &["MellumForCausalLM"],
    components: &[Component {
        model_type: "mellum",
        rules: &[FRAME, &[Q, K, V, O, Q_NORM, K_NORM], &ROUTED_EXPERTS, &MTP],
        head: Head::Always,
        keys: &[
            SIZE_KEYS,
            DECODER_KEYS,
            EXPERT_KEYS,
            &[
                Count("expert_feed_forward_length", "moe_intermediate_size"),
                Switch(NORM_KEY, "norm_topk_prob"),
            ],
        ],
        fields: &[
            COMMON_FIELDS,
            DECODER_FIELDS,
            &[
                SILU,
                // The class takes RoPE only from `rope_parameters`.
                Fixed("rope_scaling", "[]"),
                Mapped(&["layer_types", "mtp_layer_types", "sliding_window"]),
                // The tensors tell these, and those of a dense layer are refused.
                Mapped(&["mlp_layer_types", "mtp_mlp_layer_types", "num_nextn_predict_layers"]),
            ],
        ],
        rope: &[Rope::Linear, Rope::Yarn, Rope::SlidingBase],
        // Without `layer_types`, no layer slides.
        window: Window::Listed { usual: 1 },
        mtp: Mtp::Separate(QWEN_MTP_NAMES),
        write: write_mtp_window,
        ..DECODER
    }],
    tokenizer: &[Capability::PreTokenizerName("mellum2")],
    is_reversible: false,
    ..FAMILY
};

/// The MTP layer slides, unless the config says otherwise.
fn write_mtp_window(config: &Config, keys: &mut KeyWriter, _: &mut Losses) -> Result<()> {
    let kinds = config.settings.list::<String>("mtp_layer_types")?.unwrap_or_default();
    let (size, layers) = (config.settings.count_or_zero("sliding_window")?, config.layers()?);
    if config.mtp_layers > 0 && size > 0 && kinds.first().is_none_or(|kind| kind == SLIDING) {
        let slides = |layer| Ok(layer >= layers || !config.attends_fully(layer, SLIDING, 1)?);
        keys.set_size(WINDOW_KEY, size)?;
        keys.set(PATTERN_KEY, Array::from_iter(config.each_layer(slides)?));
    }
    Ok(())
}
