//! Xiaomi's MiMo-V2-Flash, whose sliding layers have sinks and more key heads than the others.

use super::layer_lists::*;
use super::routing::*;
use super::shared::*;

const KEY_HEADS: Dim = Computed(|config, layer| match slides(config, layer)? {
    true => config.settings.size_or("swa_num_key_value_heads", 2 * config.key_value_heads()?),
    false => config.key_value_heads(),
});
const VALUE_HEAD: Dim = Setting("v_head_dim");
/// The share of a head that RoPE rotates, unless the config states one.
const ROTARY_SHARE: f64 = 0.334;

pub(super) const MIMO_V2_FLASH: Family = Family {
    name: "mimo2",
    classes: &["MiMoV2FlashForCausalLM"],
    components: &[Component {
        model_type: "mimo_v2_flash",
        rules: &[
            FRAME,
            &[
                Q,
                K.shaped(&[Product(&[KEY_HEADS, HeadSize]), Hidden]),
                V.shaped(&[Product(&[KEY_HEADS, VALUE_HEAD]), Hidden]),
                O.shaped(&[Hidden, Product(&[Heads, VALUE_HEAD])]),
                rule("#.self_attn.sinks", "#.attn_sinks", &[Heads]).bare().when(has_sinks),
                SCORE_BIAS,
            ],
            DENSE_LAYERS,
            SPARSE_LAYERS,
            &[
                MTP[0],
                MTP[1],
                MTP[2],
                MTP[3].named("#.final_layernorm").into("#.layer_output_norm"),
            ],
        ],
        head: Head::Always,
        renames: &[
            (".attention_sink_bias", ".sinks"),
            (".pre_mlp_layernorm.", ".post_attention_layernorm."),
        ],
        // The publisher's settings of RoPE are at the top of the config.
        defaults: r#"{"rope_parameters": null, "rope_theta": 5e6}"#,
        spellings: &[
            ("num_local_experts", "n_routed_experts"),
            ("rms_norm_eps", "layernorm_epsilon"),
        ],
        keys: &[
            SIZE_KEYS,
            EXPERT_KEYS,
            &[
                PerLayer("attention.head_count_kv", KEY_HEADS),
                Real("attention.layer_norm_rms_epsilon", "rms_norm_eps"),
                Count("attention.key_length", "head_dim"),
                Count("attention.value_length", "v_head_dim"),
                Real("attention.value_scale", "attention_value_scale"),
                Derived(WINDOW_KEY, Computed(|config, _| required_window(config))),
                PerLayer(PATTERN_KEY, Computed(|config, layer| Ok(slides(config, layer)?.into()))),
                Derived("rope.dimension_count", Rotary),
                Count("expert_feed_forward_length", "moe_intermediate_size"),
                Derived(GROUPS_KEY, ONE),
                Derived(USED_GROUPS_KEY, ONE),
                SIGMOID_GATING,
            ],
        ],
        fields: &[
            COMMON_FIELDS,
            DECODER_FIELDS,
            &[
                SILU,
                SIGMOID_SCORES,
                Fixed("norm_topk_prob", "[true]"),
                Fixed("routed_scaling_factor", "[1.0]"),
                Fixed("n_group", "[1]"),
                Fixed("topk_group", "[1]"),
                Mapped(&["num_key_value_heads", "sliding_window", "layer_types", MLP_TYPES]),
                // The publisher's names.
                Mapped(&["hybrid_layer_pattern", "moe_layer_freq", "sliding_window_size"]),
                Mapped(&["swa_num_key_value_heads", "swa_rope_theta"]),
                Mapped(&["add_full_attention_sink_bias"]),
            ],
        ],
        rope: &[Rope::Linear, Rope::Yarn, Rope::Partial, Rope::SlidingBase],
        mtp: Mtp::Numbered("mtp.layers."),
        complete,
        write: |config, keys, losses| {
            if config.settings.real("attention_value_scale")? == Some(0.0) {
                losses.lose("attention_value_scale", "llama.cpp takes zero for no scale");
            }
            let rotary = write_sliding_rope(config, ROTARY_SHARE, keys, losses)?;
            if rotary != config.dim(Rotary)? {
                keys.set_size(SLIDING_ROTARY_KEY, rotary)?;
            }
            Ok(())
        },
        ..DECODER
    }],
    is_reversible: false,
    ..FAMILY
};

/// Every MTP layer does.
fn slides(config: &Config, layer: u64) -> Result<bool> {
    Ok(layer >= config.layers()? || !config.attends_fully(layer, SLIDING, 1)?)
}

fn has_sinks(config: &Config, layer: u64) -> Result<Need> {
    Ok((slides(config, layer)? || config.settings.is_on("add_full_attention_sink_bias")).into())
}

fn complete(config: &mut Config) -> Result<()> {
    list_from_flags(config, "layer_types", "hybrid_layer_pattern", [FULL, SLIDING])?;
    config.default_list("layer_types", |_, layer| {
        Ok(if layer == 0 || (layer + 1).is_multiple_of(6) { FULL } else { SLIDING })
    })?;
    list_from_flags(config, MLP_TYPES, "moe_layer_freq", ["dense", "sparse"])?;
    // The publisher's size does not count the token itself.
    if let Some(size) = config.settings.count("sliding_window_size")? {
        config.settings.set("sliding_window", u64::from(size) + 1);
    }
    let mut full = config.rope();
    if rope_of(config, FULL).is_none() {
        let share = full.real("partial_rotary_factor")?.unwrap_or(ROTARY_SHARE);
        let sliding_base = config.settings.real("swa_rope_theta")?.unwrap_or(1e4);
        full.set("partial_rotary_factor", share);
        set_ropes(config, full.0, plain_rope(sliding_base, share));
    }
    settle_rotary_share(config, ROTARY_SHARE);
    count_dense_layers(config, 1)
}
