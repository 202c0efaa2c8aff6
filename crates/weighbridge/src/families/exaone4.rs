//! LG's EXAONE 4, 4.5 and K-EXAONE. If they have a sliding window, only its layers have RoPE.

use super::layer_lists::*;
use super::routing::*;
use super::shared::*;

/// llama.cpp knows the dense models with a window by this number of layers.
const HYBRID_LAYERS: u64 = 64;
const PATTERN: &str = "sliding_window_pattern";
const WINDOW_FIELDS: Field = Mapped(&["sliding_window", PATTERN, "layer_types"]);
const ATTENTION: &[Rule] = &[Q, K, V, O, Q_NORM, K_NORM];

pub(super) const EXAONE4: Family = Family {
    name: "exaone4",
    classes: &["Exaone4ForCausalLM"],
    wrappers: &[("exaone4_5", "Exaone4_5_ForConditionalGeneration")],
    components: &[Component {
        model_type: "exaone4",
        rules: &[
            ATTENTION,
            &[EMBEDDINGS, FINAL_NORM, POST_ATTENTION_NORM, GATE, UP, DOWN],
            &[rule("#.post_feedforward_layernorm", "#.post_ffw_norm", &[Hidden])],
            &MTP,
        ],
        keys: &[SIZE_KEYS, DECODER_KEYS, &[VOCABULARY_SIZE]],
        fields: &[
            COMMON_FIELDS,
            DECODER_FIELDS,
            &[SILU, WINDOW_FIELDS, MTP_COUNT, FixedAt("head_dim", Quotient(&[Hidden, Heads]))],
        ],
        rope: &[Rope::Linear, Rope::Yarn, Rope::Divisors],
        window: Window::Listed { usual: 4 },
        mtp: Mtp::Separate(QWEN_MTP_NAMES),
        assumed: r#"{"sliding_window": null}"#,
        complete: list_layers,
        write: |config, _, losses| {
            if config.layers()? == HYBRID_LAYERS {
                required_window(config)?;
            } else if config.settings.get("sliding_window").is_some() {
                let effect = format!(
                    "unless there are {HYBRID_LAYERS} layers, llama.cpp gives each full attention \
                     and RoPE"
                );
                losses.lose("sliding_window", effect);
            }
            Ok(())
        },
        ..DECODER
    }],
    tokenizer: &[Capability::PreTokenizerName("exaone4")],
    ..FAMILY
};

pub(super) const EXAONE_MOE: Family = Family {
    name: "exaone-moe",
    classes: &["ExaoneMoeForCausalLM", "ExaoneMoEForCausalLM"],
    components: &[Component {
        model_type: "exaone_moe",
        rules: &[
            FRAME,
            ATTENTION,
            DENSE_LAYERS,
            SPARSE_LAYERS,
            &[SCORE_BIAS.named("#.mlp.e_score_correction_bias")],
            &only(if_sparse, [SHARED_EXPERTS[0], SHARED_EXPERTS[1], SHARED_EXPERTS[2]]),
            &MTP,
            MTP_VOCABULARY,
        ],
        head: Head::Always,
        renames: &[(".mlp.gate.e_score", ".mlp.e_score")],
        spellings: &[
            ("num_local_experts", "num_experts"),
            ("n_shared_experts", "num_shared_experts"),
        ],
        keys: &[
            SIZE_KEYS,
            DECODER_KEYS,
            EXPERT_KEYS,
            ROUTING_KEYS,
            &[
                VOCABULARY_SIZE,
                Derived(SHARED_SIZE_KEY, SHARED),
                Switch(NORM_KEY, "norm_topk_prob"),
                // A scaling or an MTP layer overwrites these.
                Text("rope.scaling.type", "none"),
                Derived("nextn_predict_layers", ZERO),
            ],
        ],
        fields: &[
            COMMON_FIELDS,
            DECODER_FIELDS,
            &[SILU, WINDOW_FIELDS, MTP_COUNT, SIGMOID_SCORES],
            &[Mapped(&[MLP_TYPES, "n_group", "topk_group"])],
        ],
        assumed: r#"{"first_k_dense_replace": 0, "routed_scaling_factor": 1.0}"#,
        complete: |config| {
            count_dense_layers(config, 1)?;
            list_layers(config)
        },
        write: |config, keys, _| {
            required_window(config)?;
            write_routing(config, keys, SIGMOID, true)
        },
        read: |_, keys, config| read_routing(keys, config, SIGMOID),
        ..EXAONE4.components[0]
    }],
    ..FAMILY
};

/// The pattern is a period, or letters such as `LLLG` for local and global layers.
fn list_layers(config: &mut Config) -> Result<()> {
    // The publisher's list may go on through the MTP layer.
    if let Some(mut kinds) = config.settings.list::<String>("layer_types")? {
        kinds.truncate(config.layers()? as usize);
        config.settings.set("layer_types", kinds);
    }
    config.default_list("layer_types", |config, layer| {
        let slides = match config.settings.text(PATTERN) {
            _ if config.settings.get("sliding_window").is_none() => false,
            Some(letters) => letters.bytes().cycle().nth(layer as usize) == Some(b'L'),
            None => !(layer + 1).is_multiple_of(config.settings.size(PATTERN)?),
        };
        Ok(if slides { SLIDING } else { FULL })
    })
}
