//! Beam, whose layers with full attention have no RoPE, and queries that grow with their position.

use serde_json::Value as Json;

use super::layer_lists::*;
use super::routing::*;
use super::shared::*;

pub(super) const BEAM: Family = Family {
    name: "beam",
    classes: &["BeamForCausalLM"],
    components: &[Component {
        model_type: "beam",
        rules: &[
            &[EMBEDDINGS, FINAL_NORM, ATTENTION_NORM, POST_ATTENTION_NORM],
            &[
                FFN_NORM.named("#.pre_feedforward_layernorm"),
                rule("#.post_feedforward_layernorm", "#.post_ffw_norm", &[Hidden]),
                rule("#.self_attn.gate_proj", "#.attn_gate", &[Query, Hidden]),
                rule("#.self_attn.gate_bias", "#.attn_gate.bias", &[Heads]).whole(),
            ],
            &[Q, K, V, O, Q_NORM, K_NORM],
            DENSE,
            ROUTED,
            ROUTER_BIAS,
        ],
        defaults: r#"{"rope_parameters": null}"#,
        spellings: &[("num_local_experts", "num_experts")],
        keys: &[
            SIZE_KEYS,
            DECODER_KEYS,
            EXPERT_KEYS,
            ROUTING_KEYS,
            &[
                Derived("rope.dimension_count", HeadSize),
                Switch(NORM_KEY, "norm_topk_prob"),
                Real("final_logit_softcapping", "final_logit_softcapping"),
                // The class has no settings for how its queries grow.
                Formula("attention.temperature_scale", |_| Ok(0.1)),
                Derived("attention.temperature_length", Constant(2048)),
            ],
        ],
        fields: &[
            COMMON_FIELDS,
            DECODER_FIELDS,
            &[SILU, Mapped(&[MLP_TYPES, "layer_types", "sliding_window", "n_group", "topk_group"])],
        ],
        rope: &[Rope::Plain],
        window: Window::Listed { usual: 6 },
        assumed: r#"{"final_logit_softcapping": null}"#,
        complete,
        write: |config, keys, losses| {
            required_window(config)?;
            write_sliding_rope(config, 1.0, keys, losses)?;
            if rope_of(config, FULL).is_some() {
                losses.lose("rope_parameters", "llama.cpp has RoPE only in the sliding layers");
            }
            write_routing(config, keys, SIGMOID, true)
        },
        read: |_, keys, config| {
            let base = keys.real("rope.freq_base")?.unwrap_or(1e4);
            set_ropes(config, Json::Null, plain_rope(base, 1.0));
            // Otherwise the older layout is written too, and overrules this one.
            config.defaults.0.shift_remove("rope_parameters");
            list_dense_layers(config)?;
            read_routing(keys, config, SIGMOID)
        },
        ..DECODER
    }],
    ..FAMILY
};

fn complete(config: &mut Config) -> Result<()> {
    config.default_list("layer_types", |config, layer| {
        let is_full = (layer + 1).is_multiple_of(6) || layer + 1 == config.layers()?;
        Ok(if is_full { FULL } else { SLIDING })
    })?;
    match rope_of(config, SLIDING) {
        Some(sliding) => config.settings.set("rope_theta", sliding.number("rope_theta")?),
        None => {
            let mut flat = config.rope();
            flat.set("rope_theta", flat.real("rope_theta")?.unwrap_or(1e4));
            config.settings.set("rope_theta", flat.number("rope_theta")?);
            set_ropes(config, rope_of(config, FULL).map(|full| full.0), flat.0);
        }
    }
    count_dense_layers(config, 3)
}
