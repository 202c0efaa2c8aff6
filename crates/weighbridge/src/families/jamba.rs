//! Jamba: Mamba layers, with attention without positions in every n-th and experts in every m-th.

use super::hybrid::*;
use super::mamba::*;
use super::shared::*;

/// The settings that say in which layers something recurs.
const ATTENTION_LAYERS: [&str; 2] = ["attn_layer_period", "attn_layer_offset"];
const EXPERT_LAYERS: [&str; 2] = ["expert_layer_period", "expert_layer_offset"];

fn is_among(config: &Config, layer: u64, [period, offset]: [&str; 2]) -> Result<bool> {
    Ok(layer % config.settings.size(period)? == config.settings.count_or_zero(offset)?)
}

fn attends(config: &Config, layer: u64) -> Result<bool> {
    is_among(config, layer, ATTENTION_LAYERS)
}

fn is_routed(config: &Config, layer: u64) -> Result<bool> {
    let experts = config.settings.count_or_zero("num_local_experts")?;
    Ok(experts > 1 && is_among(config, layer, EXPERT_LAYERS)?)
}

fn if_recurrent(config: &Config, layer: u64) -> Result<Need> {
    Ok((!attends(config, layer)?).into())
}

const MIXER_NORMS: [Rule; 3] = [
    rule("#.dt_layernorm", "#.ssm_dt_norm", &[STEP_RANK]),
    rule("#.b_layernorm", "#.ssm_b_norm", &[STATE]),
    rule("#.c_layernorm", "#.ssm_c_norm", &[STATE]),
];
const DENSE: &[Rule] = &only(
    |config, layer| Ok((!is_routed(config, layer)?).into()),
    [
        GATE.named("#.feed_forward.gate_proj"),
        UP.named("#.feed_forward.up_proj"),
        DOWN.named("#.feed_forward.down_proj"),
    ],
);
const ROUTED: &[Rule] = &only(
    |config, layer| Ok(is_routed(config, layer)?.into()),
    [
        ROUTER.named("#.feed_forward.router"),
        GATE_EXPERTS.named("#.feed_forward.experts.@.gate_proj"),
        UP_EXPERTS.named("#.feed_forward.experts.@.up_proj"),
        DOWN_EXPERTS.named("#.feed_forward.experts.@.down_proj"),
        FUSED_GATE_AND_UP.named("#.feed_forward.experts.gate_up_proj").alternative(|_| true),
        FUSED_DOWN.named("#.feed_forward.experts.down_proj").alternative(|_| true),
    ],
);

pub(super) const JAMBA: Family = Family {
    name: "jamba",
    classes: &["JambaForCausalLM"],
    components: &[Component {
        model_type: "jamba",
        rules: &[
            JAMBA_FRAME,
            &only(if_recurrent, over(AS_MAMBA, MAMBA_MIXER)),
            &only(if_recurrent, over(AS_MAMBA, MIXER_NORMS)),
            &only(|config, layer| Ok(attends(config, layer)?.into()), [Q, K, V, O]),
            DENSE,
            ROUTED,
        ],
        spellings: &[("num_local_experts", "num_experts")],
        keys: &[
            SIZE_KEYS,
            MAMBA_KEYS,
            EXPERT_KEYS,
            &[
                PerLayer(
                    KEY_VALUE_HEADS_KEY,
                    Computed(|config, layer| key_value_heads_if(config, attends(config, layer)?)),
                ),
                Real("attention.layer_norm_rms_epsilon", "rms_norm_eps"),
            ],
        ],
        fields: &[
            COMMON_FIELDS,
            MIXER_FIELDS,
            &[
                SILU,
                Mapped(&ATTENTION_LAYERS),
                Mapped(&EXPERT_LAYERS),
                Mapped(&["num_key_value_heads"]),
                FixedAt("head_dim", Quotient(&[Hidden, Heads])),
            ],
        ],
        rope: &[],
        assumed: r#"{"num_local_experts": 1, "num_experts_per_tok": 1}"#,
        complete: |config| {
            let inner = config.dim(Product(&[Setting("mamba_expand"), Hidden]))?;
            check_width(config, inner, "mamba_expand")?;
            // A dense model ignores this setting, and llama.cpp aborts if it exceeds the experts.
            if config.dim(Experts)? == 1 {
                config.settings.set("num_experts_per_tok", 1);
            }
            complete_step_rank(config)
        },
        read,
        ..DECODER
    }],
    ..FAMILY
};

/// The first two layers of a kind give its period. The tensors then confirm it.
fn read(model: &Model, keys: KeyReader, config: &mut Config) -> Result<()> {
    let attending = read_attention_layers(keys, config)?;
    let has_router = |layer| model.get(&format!("blk.{layer}.ffn_gate_inp.weight")).is_some();
    let routed = config.each_layer(|layer| Ok(has_router(layer)))?;
    for ([period, offset], flags) in [(ATTENTION_LAYERS, attending), (EXPERT_LAYERS, routed)] {
        let mut layers = (0..flags.len()).filter(|&layer| flags[layer]);
        let first = layers.next().unwrap_or(flags.len());
        config.settings.set(offset, first);
        config.settings.set(period, layers.next().map_or(flags.len() + 1, |next| next - first));
    }
    Ok(())
}
