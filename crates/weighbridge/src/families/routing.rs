//! DeepSeek's way to route among experts, which many others have taken over: some dense layers
//! first, shared experts, a bias on the scores, and groups.

use super::shared::*;

pub(super) const SHARED: Dim = Product(&[ExpertFeedForward, Setting("n_shared_experts")]);

pub(super) const DENSE_COUNT: &str = "first_k_dense_replace";
pub(super) const MLP_TYPES: &str = "mlp_layer_types";

pub(super) const GATING_KEY: &str = "expert_gating_func";
pub(super) const SOFTMAX: u32 = 1;
pub(super) const SIGMOID: u32 = 2;
pub(super) const NORM_KEY: &str = "expert_weights_norm";
pub(super) const GROUPS_KEY: &str = "expert_group_count";
pub(super) const USED_GROUPS_KEY: &str = "expert_group_used_count";

pub(super) fn is_routed(config: &Config, layer: u64) -> Result<bool> {
    Ok(layer >= config.settings.count(DENSE_COUNT)?.map_or(0, u64::from))
}

/// llama.cpp wants the dense layers first, and their count. Without it or their list, it is
/// `usual`.
pub(super) fn count_dense_layers(config: &mut Config, usual: u64) -> Result<()> {
    let layers = config.layers()? as usize;
    let count = match config.settings.list::<String>(MLP_TYPES)? {
        None => config.settings.count(DENSE_COUNT)?.map_or(usual, u64::from).min(layers as u64),
        Some(kinds) => {
            let count = kinds.iter().take(layers).take_while(|kind| *kind == "dense").count();
            if kinds.get(count..layers).is_none_or(|rest| rest.iter().any(|it| it != "sparse")) {
                let problem = format!("this must name {layers} layers: first dense, then sparse");
                return Err(bad_setting(MLP_TYPES, problem));
            }
            count as u64
        }
    };
    config.settings.set(DENSE_COUNT, count);
    Ok(())
}

/// The inverse of [`count_dense_layers`].
pub(super) fn list_dense_layers(config: &mut Config) -> Result<()> {
    let kind = |layer| Ok(if is_routed(config, layer)? { "sparse" } else { "dense" });
    let kinds = (0..config.layers()?).map(kind).collect::<Result<Vec<_>>>()?;
    config.settings.set(MLP_TYPES, kinds);
    Ok(())
}

pub(super) const DENSE: &[Rule] =
    &only(|config, layer| Ok((!is_routed(config, layer)?).into()), [GATE, UP, DOWN]);
pub(super) const ROUTED: &[Rule] =
    &only(|config, layer| Ok(is_routed(config, layer)?.into()), ROUTED_EXPERTS);
pub(super) const SHARED_EXPERTS: &[Rule] = &only(
    |config, layer| {
        Ok((is_routed(config, layer)? && config.settings.is_on("n_shared_experts")).into())
    },
    [
        rule("#.mlp.shared_experts.gate_proj", "#.ffn_gate_shexp", &[SHARED, Hidden]),
        rule("#.mlp.shared_experts.up_proj", "#.ffn_up_shexp", &[SHARED, Hidden]),
        rule("#.mlp.shared_experts.down_proj", "#.ffn_down_shexp", &[Hidden, SHARED]),
    ],
);
pub(super) const ROUTER_BIAS: &[Rule] = &only(
    |config, layer| Ok(is_routed(config, layer)?.into()),
    [rule("#.mlp.gate.e_score_correction_bias", "#.exp_probs_b.bias", &[Experts]).whole()],
);

pub(super) const ROUTING_KEYS: &[Key] = &[
    Count("leading_dense_block_count", DENSE_COUNT),
    Count("expert_feed_forward_length", "moe_intermediate_size"),
    Count("expert_shared_count", "n_shared_experts"),
    Real("expert_weights_scale", "routed_scaling_factor"),
];

/// Whether a token's experts come from only some of their groups.
pub(super) fn excludes_groups(config: &Config) -> Result<bool> {
    let groups = config.settings.size_or("n_group", 1)?;
    Ok(config.settings.size_or("topk_group", groups)? < groups)
}

pub(super) fn write_routing(
    config: &Config,
    keys: &mut KeyWriter,
    gating: u32,
    is_grouped: bool,
) -> Result<()> {
    let settings = &config.settings;
    keys.set_size("expert_used_count", settings.size("num_experts_per_tok")?)?;
    keys.set(GATING_KEY, gating);
    if gating == SIGMOID && settings.is_on("norm_topk_prob") {
        keys.set(NORM_KEY, true);
    }
    let Some(groups) = settings.count("n_group")?.map(u64::from) else { return Ok(()) };
    // llama.cpp applies any groups that it is given, and aborts if none is to be left out.
    if groups == 1 || (is_grouped && excludes_groups(config)?) {
        let experts = config.dim(Experts)?;
        if groups > 1 && (groups == experts || !experts.is_multiple_of(groups)) {
            let problem = format!("{experts} experts do not make {groups} groups of two or more");
            return Err(bad_setting("n_group", problem));
        }
        keys.set_size(GROUPS_KEY, groups)?;
        keys.set_size(USED_GROUPS_KEY, settings.size_or("topk_group", groups)?)?;
    }
    Ok(())
}

pub(super) fn read_routing(keys: KeyReader, config: &mut Config, gating: u32) -> Result<()> {
    // Zero stands for the architecture's usual function.
    keys.get(GATING_KEY, |own| own.as_u64().filter(|&own| own == 0 || own == u64::from(gating)))?;
    config.settings.set("norm_topk_prob", keys.get(NORM_KEY, Value::as_bool)?.unwrap_or(false));
    config.settings.set("n_group", keys.count(GROUPS_KEY)?.unwrap_or(1).max(1));
    config.settings.set("topk_group", keys.count(USED_GROUPS_KEY)?.unwrap_or(1).max(1));
    Ok(())
}
