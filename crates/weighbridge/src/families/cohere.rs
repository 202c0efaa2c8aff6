//! Cohere's Command R, Command A, Aya and North. Attention and the MLP share one norm.

use super::decoder_parts::*;
use super::routing::{
    DENSE, GATING_KEY, NORM_KEY, ROUTED, SHARED, SHARED_EXPERTS, SIGMOID, SOFTMAX,
};
use super::shared::*;

const BODY: &[Rule] = &[EMBEDDINGS, FINAL_NORM, ATTENTION_NORM, Q, K, V, O];
const MLP: &[Rule] = &[GATE, UP, DOWN];
const KEYS: &[Key] = &[Real(EPSILON_KEY, "layer_norm_eps"), Real("logit_scale", "logit_scale")];
const WINDOW_FIELDS: Field = Mapped(&["layer_types", "sliding_window", "sliding_window_pattern"]);
/// llama.cpp tells Command R+, which normalizes queries and keys, by its depth.
const LAYERS_WITH_QK_NORM: u64 = 64;

pub(super) const COMMAND_R: Family = Family {
    name: "command-r",
    classes: &["CohereForCausalLM"],
    components: &[Component {
        model_type: "cohere",
        rules: &[
            BODY,
            MLP,
            &only(
                |config, _| Ok(config.settings.is_on("use_qk_norm").into()),
                [
                    Q_NORM.shaped(&[Heads, HeadSize]),
                    K_NORM.shaped(&[Setting("num_key_value_heads"), HeadSize]),
                ],
            ),
        ],
        head: Head::Never,
        keys: &[SIZE_KEYS, STATED_HEAD_KEYS, KEYS],
        fields: &[
            COMMON_FIELDS,
            DECODER_FIELDS,
            &[SILU, EVEN_HEADS, Mapped(&["model_max_length", "use_qk_norm"])],
        ],
        assumed: r#"{"logit_scale": 1.0}"#,
        // The first Command R states its real context only there.
        complete: |config| {
            adopt_setting(config, "max_position_embeddings", "model_max_length");
            Ok(())
        },
        write: |config, keys, _| {
            if config.settings.is_on("use_qk_norm") != (config.layers()? >= LAYERS_WITH_QK_NORM) {
                let problem =
                    format!("llama.cpp has it on from {LAYERS_WITH_QK_NORM} layers, and off below");
                return Err(bad_setting("use_qk_norm", problem));
            }
            mark_unscaled(keys);
            Ok(())
        },
        read: |_, _, config| {
            config.settings.set("use_qk_norm", config.layers()? >= LAYERS_WITH_QK_NORM);
            config.settings.set("num_key_value_heads", config.key_value_heads()?);
            Ok(())
        },
        ..DECODER
    }],
    tokenizer: &[Capability::PreTokenizerName("command-r")],
    ..FAMILY
};

/// Some checkpoints have biases of zero, for which llama.cpp has no place.
const ZERO_BIASES: &[Rule] = &[
    zero_bias(&[("#.self_attn.q_proj.bias", &[Query])]),
    zero_bias(&[("#.self_attn.k_proj.bias", &[KeyValue])]),
    zero_bias(&[("#.self_attn.v_proj.bias", &[KeyValue])]),
    zero_bias(&[("#.self_attn.o_proj.bias", &[Hidden])]),
];

const fn zero_bias(source: &'static [(&'static str, &'static [Dim])]) -> Rule {
    const DROP: &[Operation] = &[code(&[], |biases, context| {
        for bias in biases {
            if crate::decode::Values::of(&bias)?.to_vec()?.iter().any(|&value| value != 0.0) {
                let effect = format!("llama.cpp runs without {}, which is not zero", bias.name());
                context.losses.lose("attention_bias", effect);
            }
        }
        Ok(Vec::new())
    })];
    many(source, DROP, &[]).whole().optional()
}

/// Only sliding layers have RoPE.
pub(super) const COHERE2: Family = Family {
    name: "cohere2",
    classes: &["Cohere2ForCausalLM"],
    components: &[Component {
        model_type: "cohere2",
        rules: &[BODY, MLP, ZERO_BIASES],
        head: Head::Never,
        // No setting makes transformers read these.
        unused: &["gate_proj.bias", "up_proj.bias", "down_proj.bias", "norm.bias", "lm_head.bias"],
        keys: &[
            SIZE_KEYS,
            HEAD_KEYS,
            KEYS,
            &[VOCABULARY_SIZE, Derived("rope.dimension_count", HeadSize)],
        ],
        fields: &[COMMON_FIELDS, DECODER_FIELDS, &[SILU, EVEN_HEADS, WINDOW_FIELDS]],
        window: Window::Periodic { usual: 4, optional: false },
        write: |_, keys, _| {
            mark_unscaled(keys);
            Ok(())
        },
        ..DECODER
    }],
    tokenizer: &[Capability::PreTokenizerName("command-r")],
    ..FAMILY
};

const OPTIONAL_IN_MTP: &[Rule] = &only(
    |config, layer| Ok(if layer < config.layers()? { Need::Never } else { Need::Optional }),
    [
        rule("#.shared_head.norm", "#.nextn.shared_head_norm", &[Hidden]),
        rule("#.shared_head.head", "#.nextn.shared_head_head", &[Vocabulary, Hidden]),
        rule("#.embed_tokens", "#.nextn.embed_tokens", &[Vocabulary, Hidden]),
    ],
);

pub(super) const COHERE2_MOE: Family = Family {
    name: "cohere2moe",
    classes: &["Cohere2MoeForCausalLM"],
    components: &[Component {
        model_type: "cohere2_moe",
        rules: &[
            BODY,
            ZERO_BIASES,
            DENSE,
            ROUTED,
            SHARED_EXPERTS,
            &[MTP[0], MTP[1], MTP[2]],
            OPTIONAL_IN_MTP,
        ],
        head: Head::UnlessTied,
        spellings: &[
            ("num_local_experts", "num_experts"),
            ("n_shared_experts", "num_shared_experts"),
        ],
        keys: &[
            SIZE_KEYS,
            DECODER_KEYS,
            EXPERT_KEYS,
            KEYS,
            &[
                VOCABULARY_SIZE,
                Derived("rope.dimension_count", HeadSize),
                Derived("expert_feed_forward_length", ExpertFeedForward),
                Count("leading_dense_block_count", "first_k_dense_replace"),
            ],
        ],
        fields: &[
            COMMON_FIELDS,
            DECODER_FIELDS,
            &[
                SILU,
                WINDOW_FIELDS,
                Mapped(&["expert_selection_fn", "mlp_layer_types", "norm_topk_prob"]),
                Mapped(&["n_shared_experts", "shared_expert_combination_strategy"]),
                Mapped(&["prefix_dense_intermediate_size", "prefix_dense_sliding_window_pattern"]),
            ],
        ],
        window: Window::Listed { usual: 4 },
        // llama.cpp runs one at most. It has its place in the stack, and no key when it is absent.
        mtp: Mtp::Separate(&[]),
        complete: complete_layers,
        write: write_experts,
        ..COHERE2.components[0]
    }],
    tokenizer: &[Capability::PreTokenizerName("cohere2moe")],
    is_reversible: false,
    ..FAMILY
};

fn complete_layers(config: &mut Config) -> Result<()> {
    config.settings.set("moe_intermediate_size", config.dim(FeedForward)?);
    adopt_setting(config, "intermediate_size", "prefix_dense_intermediate_size");
    let dense = config.settings.count_or_zero("first_k_dense_replace")?;
    // The period of full attention starts anew after the dense layers.
    config.default_list("layer_types", |config, layer| {
        let (index, period) = match layer.checked_sub(dense) {
            Some(index) => (index, "sliding_window_pattern"),
            None => (layer, "prefix_dense_sliding_window_pattern"),
        };
        Ok(if (index + 1).is_multiple_of(config.settings.size(period)?) { FULL } else { SLIDING })
    })?;
    // A later dense layer is refused for its tensors.
    let kinds = config.settings.list::<String>("mlp_layer_types")?;
    let listed = kinds.map(|kinds| kinds.iter().take_while(|&kind| kind == "dense").count() as u64);
    config.settings.set("first_k_dense_replace", listed.unwrap_or(dense).min(config.layers()?));
    Ok(())
}

fn write_experts(config: &Config, keys: &mut KeyWriter, losses: &mut Losses) -> Result<()> {
    let settings = &config.settings;
    require_window(keys)?;
    mark_unscaled(keys);
    let (gating, normalizes) = match settings.text("expert_selection_fn") {
        Some("sigmoid") => (SIGMOID, settings.is_on("norm_topk_prob")),
        // This softmax is over only the chosen experts, so their weights add up to one.
        Some("softmax") => (SOFTMAX, true),
        _ => return Err(bad_setting("expert_selection_fn", "this must be sigmoid or softmax")),
    };
    keys.set(GATING_KEY, gating);
    keys.set(NORM_KEY, normalizes);
    if settings.is_on("n_shared_experts") {
        keys.set_size("expert_shared_count", settings.size("n_shared_experts")?)?;
        keys.set_size(SHARED_SIZE_KEY, config.dim(SHARED)?)?;
        if settings.text("shared_expert_combination_strategy") != Some("average") {
            let effect = "llama.cpp averages the shared and the routed experts";
            losses.lose("shared_expert_combination_strategy", effect);
        }
    }
    let dense = 0..settings.count_or_zero("first_k_dense_replace")?;
    let full = dense.map(|layer| config.attends_fully(layer, SLIDING, 1));
    if full.collect::<Result<Vec<_>>>()?.contains(&true)
        && settings.size("prefix_dense_sliding_window_pattern")? != 1
    {
        losses
            .lose("prefix_dense_sliding_window_pattern", "llama.cpp gives every dense layer RoPE");
    }
    Ok(())
}
