//! StableLM and Stable Code.

use super::decoder_parts::*;
use super::shared::*;

/// Each head has a norm of its own.
const HEAD_NORMS: &[Rule] = &only(
    |config, _| Ok(config.settings.is_on("qk_layernorm").into()),
    [
        Q_NORM.named("#.self_attn.q_layernorm.norms.@").with(&[Stack(Heads)]),
        K_NORM
            .named("#.self_attn.k_layernorm.norms.@")
            .with(&[Stack(Computed(|config, _| config.key_value_heads()))]),
    ],
);

pub(super) const STABLELM: Family = Family {
    name: "stablelm",
    classes: &["StableLmForCausalLM", "StableLMEpochForCausalLM"],
    components: &[Component {
        model_type: "stablelm",
        rules: &[
            &[
                EMBEDDINGS,
                FINAL_NORM.biased(),
                ATTENTION_NORM.biased(),
                FFN_NORM
                    .biased()
                    .when(|config, _| Ok((!config.settings.is_on("use_parallel_residual")).into())),
                Q.bias_if("use_qkv_bias"),
                K.bias_if("use_qkv_bias"),
                V.bias_if("use_qkv_bias"),
            ],
            &[O, GATE, UP, DOWN],
            HEAD_NORMS,
        ],
        head: Head::Always,
        keys: &[
            SIZE_KEYS,
            &[
                KV_HEADS,
                ROTARY_SIZE,
                Real(EPSILON_KEY, "layer_norm_eps"),
                Switch("use_parallel_residual", "use_parallel_residual"),
            ],
        ],
        fields: &[
            COMMON_FIELDS,
            DECODER_FIELDS,
            &[SILU, EVEN_HEADS, Mapped(&["norm_eps", "qk_layernorm", "rope_pct", "use_qkv_bias"])],
        ],
        rope: PARTIAL_ROPE,
        // The first releases, as `StableLMEpochForCausalLM`, have these names.
        complete: |config| {
            // Their code's default for the biases varied, so there the tensors decide.
            if config.settings.get("norm_eps").is_some() && !config.settings.is_on("use_qkv_bias") {
                config.settings.0.shift_remove("use_qkv_bias");
            }
            adopt_setting(config, "layer_norm_eps", "norm_eps");
            adopt_setting(config, "partial_rotary_factor", "rope_pct");
            Ok(())
        },
        // llama.cpp goes by the tensors, whatever the key says.
        read: |model, _, config| {
            let has = |name| model.get(name).is_some();
            config.settings.set("use_parallel_residual", !has("blk.0.ffn_norm.weight"));
            config.settings.set("qk_layernorm", has("blk.0.attn_q_norm.weight"));
            Ok(())
        },
        ..DECODER
    }],
    ..FAMILY
};
