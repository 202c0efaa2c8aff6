//! Poolside's Laguna, with gated attention and a number of heads for each layer.

use super::layer_lists::*;
use super::routing::*;
use super::shared::*;

const HEAD_COUNTS: &str = "num_attention_heads_per_layer";
const HEADS: Dim = Computed(|config, layer| {
    let count = config.of_layer(HEAD_COUNTS, layer)?.as_u64().filter(|&count| count > 0);
    count.ok_or_else(|| bad_setting(HEAD_COUNTS, "this must list numbers above zero"))
});
const QUERY: Dim = Product(&[HEADS, HeadSize]);
/// llama.cpp tells by this size whether a gate is for a head, or for each of its values.
const GATES: Dim = Computed(|config, layer| {
    let gating = config.settings.get("gating");
    let is_per_head = gating.is_some_and(|gating| gating == true || gating == "per-head");
    config.dim_in_layer(if is_per_head { HEADS } else { QUERY }, layer)
});

pub(super) const LAGUNA: Family = Family {
    name: "laguna",
    classes: &["LagunaForCausalLM"],
    components: &[Component {
        model_type: "laguna",
        rules: &[
            FRAME,
            &[Q.shaped(&[QUERY, Hidden]), K, V, O.shaped(&[Hidden, QUERY]), Q_NORM, K_NORM],
            &[rule("#.self_attn.g_proj", "#.attn_gate", &[GATES, Hidden])],
            DENSE,
            ROUTED,
            ROUTER_BIAS,
            &SHARED_MLP,
        ],
        renames: &[
            (".mlp.experts.e_score", ".mlp.gate.e_score"),
            (".shared_expert.", ".shared_experts."),
        ],
        spellings: &[
            ("num_local_experts", "num_experts"),
            ("routed_scaling_factor", "moe_routed_scaling_factor"),
        ],
        keys: &[
            SIZE_KEYS,
            DECODER_KEYS,
            EXPERT_KEYS,
            ROUTING_KEYS,
            &[
                PerLayer("attention.head_count", HEADS),
                VOCABULARY_SIZE,
                Derived("rope.dimension_count", Rotary),
                Count(SHARED_SIZE_KEY, SHARED_WIDTH),
                Flag(NORM_KEY, true),
                SIGMOID_GATING,
            ],
        ],
        fields: &[
            COMMON_FIELDS,
            DECODER_FIELDS,
            &[
                SILU,
                Fixed("moe_apply_router_weight_on_input", "[false]"),
                Fixed("moe_router_logit_softcapping", "[0.0]"),
                Fixed("norm_topk_prob", "[true]"),
                Mapped(&[HEAD_COUNTS, MLP_TYPES, "gating", "layer_types", "sliding_window"]),
            ],
        ],
        rope: &[Rope::Linear, Rope::Yarn, Rope::YarnBetas, Rope::Partial],
        complete: |config| {
            config.default_list(HEAD_COUNTS, |config, _| config.dim(Heads))?;
            settle_rotary_share(config, 1.0);
            count_dense_layers(config, 1)
        },
        write: write_window,
        ..DECODER
    }],
    // It ends a turn, and the publisher does not mark it as special.
    tokenizer: &[Capability::ControlTokens(&["</assistant>"])],
    is_reversible: false,
    ..FAMILY
};

fn write_window(config: &Config, keys: &mut KeyWriter, losses: &mut Losses) -> Result<()> {
    let sliding = sliding_layers(config)?;
    // llama.cpp makes layers slide whenever there is a window.
    if !sliding.contains(&true) {
        return Ok(());
    }
    keys.set_size(WINDOW_KEY, config.settings.size("sliding_window")?)?;
    // Without a list, it gives the first of every four layers full attention.
    if sliding.iter().enumerate().any(|(layer, &slides)| slides == layer.is_multiple_of(4)) {
        keys.set(PATTERN_KEY, Array::from_iter(sliding));
    }
    let rotary = write_sliding_rope(config, 1.0, keys, losses)?;
    keys.set_size(SLIDING_ROTARY_KEY, rotary)
}
