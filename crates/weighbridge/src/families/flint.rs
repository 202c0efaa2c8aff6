//! Flint: experts, attention sinks, and RoPE in only the sliding layers.

use super::decoder_parts::*;
use super::routing::{DENSE, GATING_KEY, NORM_KEY, ROUTED, SIGMOID, is_routed};
use super::shared::*;

const SHARED: Dim = Setting("shared_expert_intermediate_size");
const SHARED_EXPERT: &[Rule] = &only(
    |config, layer| Ok(is_routed(config, layer)?.into()),
    [
        rule("#.mlp.shared_expert.gate_proj", "#.ffn_gate_shexp", &[SHARED, Hidden]),
        rule("#.mlp.shared_expert.up_proj", "#.ffn_up_shexp", &[SHARED, Hidden]),
        rule("#.mlp.shared_expert.down_proj", "#.ffn_down_shexp", &[Hidden, SHARED]),
    ],
);

/// The publisher's switch for the router's bias. A checkpoint may have the bias with it off.
const USES_BIAS: &str = "router_expert_bias";
const BIAS: Rule = rule("#.mlp.gate.expert_bias", "#.exp_probs_b.bias", &[Experts]).whole();
const ROUTER_BIAS: &[Rule] = &[
    BIAS.when(|config, layer| {
        Ok((config.settings.is_on(USES_BIAS) && is_routed(config, layer)?).into())
    }),
    BIAS.with(&[code(&[], |_, _| Ok(Vec::new()))]).into_all(&[]).when(|config, _| {
        Ok(if config.settings.is_on(USES_BIAS) { Need::Never } else { Need::Optional })
    }),
];

pub(super) const FLINT: Family = Family {
    name: "flint",
    classes: &["FlintForCausalLM"],
    components: &[Component {
        model_type: "flint",
        rules: &[
            FRAME,
            &[Q, K, V, O, Q_NORM, K_NORM],
            &[rule("#.self_attn.softmax_offset", "#.attn_sinks", &[Heads]).bare()],
            DENSE,
            ROUTED,
            SHARED_EXPERT,
            ROUTER_BIAS,
        ],
        head: Head::Always,
        renames: &[(".self_attn.sinks", ".self_attn.softmax_offset")],
        spellings: &[("num_local_experts", "num_experts")],
        keys: &[
            SIZE_KEYS,
            DECODER_KEYS,
            EXPERT_KEYS,
            &[
                Needed("leading_dense_block_count", "first_k_dense_replace"),
                Needed("expert_feed_forward_length", "moe_intermediate_size"),
                Needed(SHARED_SIZE_KEY, "shared_expert_intermediate_size"),
                Derived("expert_shared_count", Quotient(&[SHARED, ExpertFeedForward])),
                Formula("expert_weights_scale", |_| Ok(1.0)),
                Switch(NORM_KEY, "norm_topk_prob"),
            ],
        ],
        fields: &[
            COMMON_FIELDS,
            DECODER_FIELDS,
            &[
                SILU,
                Fixed("decoder_sparse_step", "[1]"),
                Fixed("router_score_function", r#"["sigmoid"]"#),
                Fixed("softmax_type", r#"["learnable"]"#),
                Mapped(&["layer_types", "mlp_only_layers", "sliding_window"]),
                Mapped(&["no_rope_layer_indices", USES_BIAS]),
            ],
        ],
        window: Window::Listed { usual: 4 },
        complete,
        write,
        read: |_, _, config| {
            let dense = config.settings.count_or_zero("first_k_dense_replace")?;
            config.settings.set("mlp_only_layers", Vec::from_iter(0..dense.min(config.layers()?)));
            Ok(())
        },
        ..DECODER
    }],
    tokenizer: &[Capability::PreTokenizerName("flint")],
    ..FAMILY
};

fn complete(config: &mut Config) -> Result<()> {
    let layers = config.layers()?;
    config.default_list("layer_types", |_, layer| {
        Ok(if layer < 2 || layer % 4 == 1 || layer + 1 == layers { FULL } else { SLIDING })
    })?;
    // A later dense layer is refused for its tensors.
    let dense = config.settings.list::<u64>("mlp_only_layers")?.unwrap_or(vec![0, 1]);
    let leading = (0..layers).take_while(|layer| dense.contains(layer)).count();
    config.settings.set("first_k_dense_replace", leading);
    Ok(())
}

fn write(config: &Config, keys: &mut KeyWriter, losses: &mut Losses) -> Result<()> {
    require_window(keys)?;
    keys.set(GATING_KEY, SIGMOID);
    let rotates = config.each_layer(|layer| Ok(!config.attends_fully(layer, SLIDING, 1)?))?;
    // The publisher's configs say it twice, and transformers reads only `layer_types`.
    if let Some(listed) = config.settings.list::<usize>("no_rope_layer_indices")?
        && rotates.iter().enumerate().any(|(layer, &rotates)| rotates == listed.contains(&layer))
    {
        losses.lose("no_rope_layer_indices", "only sliding layers get RoPE, as in transformers");
    }
    keys.set("attention.rope_pattern", Array::from_iter(rotates));
    Ok(())
}
