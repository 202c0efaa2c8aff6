//! OLMo, OLMo 2, Olmo 3 and OLMoE.

use serde_json::json;

use super::decoder_parts::*;
use super::shared::*;

/// Its norms have no weights.
pub(super) const OLMO: Family = Family {
    name: "olmo",
    classes: &["OlmoForCausalLM", "OLMoForCausalLM"],
    components: &[Component {
        model_type: "olmo",
        rules: &[&[EMBEDDINGS, Q.with(PAIRED), K.with(PAIRED), V, O, GATE, UP, DOWN]],
        keys: &[
            SIZE_KEYS,
            STATED_HEAD_KEYS,
            &[Formula(EPSILON_KEY, |_| Ok(1e-5)), Real("attention.clamp_kqv", "clip_qkv")],
        ],
        fields: &[COMMON_FIELDS, DECODER_FIELDS, &[SILU, EVEN_HEADS]],
        // Zero is llama.cpp's word for no limit.
        read: |_, _, config| {
            let limit = config.settings.real("clip_qkv")?;
            config.settings.set("clip_qkv", limit.filter(|&limit| limit > 0.0));
            Ok(())
        },
        ..DECODER
    }],
    ..FAMILY
};

/// Queries and keys are normalized over all heads at once.
const ATTENTION: &[Rule] = &[Q, K, V, O, Q_NORM.shaped(&[Query]), K_NORM.shaped(&[KeyValue])];

pub(super) const OLMO2: Family = Family {
    name: "olmo2",
    classes: &["Olmo2ForCausalLM"],
    components: &[Component {
        model_type: "olmo2",
        rules: &[
            ATTENTION,
            &[EMBEDDINGS, FINAL_NORM, POST_ATTENTION_NORM, GATE, UP, DOWN],
            &[rule("#.post_feedforward_layernorm", "#.post_ffw_norm", &[Hidden])],
        ],
        head: Head::Always,
        fields: &[COMMON_FIELDS, DECODER_FIELDS, &[SILU, EVEN_HEADS]],
        ..DECODER
    }],
    ..FAMILY
};

pub(super) const OLMO3: Family = Family {
    classes: &["Olmo3ForCausalLM"],
    components: &[Component {
        model_type: "olmo3",
        fields: &[
            COMMON_FIELDS,
            DECODER_FIELDS,
            &[SILU, EVEN_HEADS, Mapped(&["layer_types", "sliding_window"])],
        ],
        rope: &[Rope::Linear, Rope::Yarn, Rope::SlidingBase],
        window: Window::Listed { usual: 4 },
        complete: complete_bases,
        write: |_, keys, losses| {
            if keys.get("rope.freq_base_swa") != keys.get("rope.freq_base") {
                losses.lose("rope_theta", "llama.cpp gives sliding layers the others' base");
            }
            Ok(())
        },
        // The class does not apply a `rope_theta` at the top to sliding layers.
        read: |_, keys, config| {
            let base = keys.real("rope.freq_base")?.unwrap_or(10_000.0);
            let plain = json!({"rope_type": "default", "rope_theta": base});
            config.settings.set("rope_parameters", json!({FULL: plain, SLIDING: plain}));
            Ok(())
        },
        ..OLMO2.components[0]
    }],
    matches_keys: |keys| Ok(keys.count(WINDOW_KEY)?.is_some_and(|size| size > 0)),
    ..OLMO2
};

/// The published configs have one `rope_theta`, which is for both kinds of layer.
fn complete_bases(config: &mut Config) -> Result<()> {
    if config.settings.get("rope_parameters") == config.defaults.get("rope_parameters") {
        config.settings.0.shift_remove("rope_parameters");
    }
    let base = config.rope().real("rope_theta")?;
    config.settings.set("rope_local_base_freq", base);
    Ok(())
}

pub(super) const OLMOE: Family = Family {
    name: "olmoe",
    classes: &["OlmoeForCausalLM"],
    components: &[Component {
        model_type: "olmoe",
        rules: &[FRAME, ATTENTION, &ROUTED_EXPERTS],
        head: Head::Always,
        spellings: &[("num_local_experts", "num_experts")],
        keys: &[SIZE_KEYS, DECODER_KEYS, EXPERT_KEYS],
        fields: &[
            COMMON_FIELDS,
            DECODER_FIELDS,
            &[
                SILU,
                EVEN_HEADS,
                FixedAt("num_key_value_heads", Heads),
                Fixed("norm_topk_prob", "[false]"),
                Fixed("clip_qkv", "[]"),
                Fixed("sliding_window", "[]"),
            ],
        ],
        ..DECODER
    }],
    ..FAMILY
};
