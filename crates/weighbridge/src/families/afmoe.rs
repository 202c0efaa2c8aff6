//! Arcee's Trinity (AFMoE), with gated attention and a norm on each side of a block.

use super::layer_lists::*;
use super::routing::*;
use super::shared::*;

/// Every such layer has full attention and no RoPE. llama.cpp has no key for the second.
const PERIOD: u64 = 4;
const MUP: &str = "mup_enabled";

/// llama.cpp always multiplies embeddings by the root of their size, and the model only with muP.
const UNDO_SCALE: Operation = ScaleBy(|config, _| {
    Ok(if config.settings.is_on(MUP) { 1.0 } else { (config.dim(Hidden)? as f64).sqrt().recip() })
});

pub(super) const AFMOE: Family = Family {
    name: "afmoe",
    classes: &["AfmoeForCausalLM"],
    components: &[Component {
        model_type: "afmoe",
        rules: &[
            &[EMBEDDINGS.with(&[UNDO_SCALE]), FINAL_NORM, ATTENTION_NORM, POST_ATTENTION_NORM],
            &[
                FFN_NORM.named("#.pre_mlp_layernorm"),
                rule("#.post_mlp_layernorm", "#.post_ffw_norm", &[Hidden]),
                rule("#.self_attn.gate_proj", "#.attn_gate", &[Query, Hidden]),
                ROUTER_BIAS[0].named("#.mlp.expert_bias"),
            ],
            &[Q, K, V, O, Q_NORM, K_NORM],
            DENSE,
            &routed_by("#.mlp.router.gate"),
            SHARED_EXPERTS,
        ],
        spellings: &[
            ("num_local_experts", "num_experts"),
            ("n_shared_experts", "num_shared_experts"),
            ("routed_scaling_factor", "route_scale"),
            (DENSE_COUNT, "num_dense_layers"),
        ],
        keys: &[
            SIZE_KEYS,
            DECODER_KEYS,
            EXPERT_KEYS,
            ROUTING_KEYS,
            &[
                VOCABULARY_SIZE,
                Derived("rope.dimension_count", HeadSize),
                Flag(NORM_KEY, true),
                SIGMOID_GATING,
            ],
        ],
        fields: &[
            COMMON_FIELDS,
            DECODER_FIELDS,
            &[
                SILU,
                Fixed("route_norm", "[true]"),
                Fixed("score_func", r#"["sigmoid"]"#),
                Mapped(&[MUP, "sliding_window", "layer_types", "global_attn_every_n_layers"]),
            ],
        ],
        window: Window::Periodic { usual: PERIOD, optional: false },
        assumed: r#"{"mup_enabled": true, "first_k_dense_replace": 0, "routed_scaling_factor": 1}"#,
        complete: |config| {
            config.default_list("layer_types", |config, layer| {
                let period = config.settings.size("global_attn_every_n_layers")?;
                Ok(if (layer + 1).is_multiple_of(period) { FULL } else { SLIDING })
            })
        },
        write,
        read: |_, keys, _| require_normalized(keys),
        ..DECODER
    }],
    tokenizer: &[Capability::PreTokenizerName("afmoe")],
    ..FAMILY
};

fn write(config: &Config, _: &mut KeyWriter, losses: &mut Losses) -> Result<()> {
    let is_usual = |(layer, slides): (u64, bool)| slides != layer.is_multiple_of(PERIOD);
    if !(1..).zip(sliding_layers(config)?).all(is_usual) {
        losses.lose("layer_types", format!("llama.cpp leaves RoPE out of one layer in {PERIOD}"));
    }
    if !config.settings.is_on(MUP) && config.settings.is_on("tie_word_embeddings") {
        losses.lose(MUP, "with tied embeddings, llama.cpp's logits come out too small");
    }
    Ok(())
}
