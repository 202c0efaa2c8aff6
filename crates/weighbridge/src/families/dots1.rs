//! dots.llm1: Qwen3's attention, with DeepSeek V3's experts.

use super::deepseek::*;
use super::routing::*;
use super::shared::*;

pub(super) const DOTS1: Family = Family {
    name: "dots1",
    classes: &["Dots1ForCausalLM"],
    components: &[Component {
        model_type: "dots1",
        rules: &[FRAME, &[Q, K, V, O, Q_NORM, K_NORM], DENSE, ROUTED, SHARED_EXPERTS, ROUTER_BIAS],
        head: Head::Always,
        spellings: DEEPSEEK_V2.components[0].spellings,
        keys: &[
            SIZE_KEYS,
            DECODER_KEYS,
            EXPERT_KEYS,
            ROUTING_KEYS,
            &[Switch(NORM_KEY, "norm_topk_prob")],
        ],
        fields: &[
            COMMON_FIELDS,
            DECODER_FIELDS,
            &[
                SILU,
                EVERY_LAYER,
                // The first published configs have the second name for it.
                Fixed("scoring_func", r#"["sigmoid", "noaux_tc"]"#),
                Mapped(&["n_group", "topk_group"]),
                Mapped(&["layer_types", "max_window_layers", "sliding_window"]),
            ],
        ],
        assumed: r#"{"first_k_dense_replace": 0, "routed_scaling_factor": 1.0,
                     "sliding_window": null}"#,
        write,
        read: |_, keys, config| read_routing(keys, config, SIGMOID),
        ..DECODER
    }],
    ..FAMILY
};

fn write(config: &Config, keys: &mut KeyWriter, losses: &mut Losses) -> Result<()> {
    if config.key_value_heads()? != config.dim(Heads)? {
        return Err(bad_setting("num_key_value_heads", "llama.cpp needs one for each query head"));
    }
    let slides = match config.settings.list::<String>("layer_types")? {
        Some(kinds) => kinds.iter().any(|kind| kind == SLIDING),
        None => config.settings.count_or_zero("max_window_layers")? < config.layers()?,
    };
    let window = config.settings.count_or_zero("sliding_window")?;
    if slides && (1..config.dim(Positions)?).contains(&window) {
        losses.lose("sliding_window", "llama.cpp runs this model with full attention");
    }
    write_routing(config, keys, SIGMOID, true)
}
