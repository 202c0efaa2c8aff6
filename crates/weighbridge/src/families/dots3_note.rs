//! dots3.note: gated MLA, sparse in some layers and with a window and other sizes in the rest.

use serde_json::{Value as Json, json};

use super::deepseek::*;
use super::dsa::*;
use super::glm4v::halves_of_pairs;
use super::mla::*;
use super::routing::*;
use super::shared::*;
use crate::model::Settings;

/// The sizes of attention, each with its name and default for the sliding layers.
const SLIDING_SIZES: [(&str, &str, u64); 6] = [
    ("num_attention_heads", "swa_num_attention_heads", 64),
    ("q_lora_rank", "swa_q_lora_rank", 1024),
    ("kv_lora_rank", "swa_kv_lora_rank", 1024),
    ("qk_nope_head_dim", "swa_qk_nope_head_dim", 192),
    ("qk_rope_head_dim", "swa_qk_rope_head_dim", 64),
    ("v_head_dim", "swa_v_head_dim", 128),
];
const SLIDING_LATENT: Dim = Setting("swa_kv_lora_rank");

const OWN_HEADS: Dim = Computed(|config, layer| size_in(config, layer, "num_attention_heads"));
const OWN_LATENT: Dim = Computed(|config, layer| size_in(config, layer, "kv_lora_rank"));
const OWN_KEY: Dim = Computed(|config, layer| size_in(config, layer, "qk_nope_head_dim"));
const OWN_VALUE: Dim = Computed(|config, layer| size_in(config, layer, "v_head_dim"));
const OWN_EXPANDED: Dim = Sum(&[OWN_KEY, OWN_VALUE]);

/// The model scales both latents after their norms, which llama.cpp leaves to the norms' weights.
const ATTENTION: &[Rule] = &[
    rule("#.self_attn.q_a_proj", "#.attn_q_a", &[QUERY_LATENT, Hidden]),
    rule("#.self_attn.q_a_layernorm", "#.attn_q_a_norm", &[QUERY_LATENT])
        .with(&[ScaleBy(|config, layer| gain(config, layer, QUERY_LATENT))]),
    rule(
        "#.self_attn.q_b_proj",
        "#.attn_q_b",
        &[Product(&[OWN_HEADS, Sum(&[OWN_KEY, ROTATED])]), QUERY_LATENT],
    ),
    rule(
        "#.self_attn.kv_a_proj_with_mqa",
        "#.attn_kv_a_mqa",
        &[Sum(&[OWN_LATENT, ROTATED]), Hidden],
    ),
    rule("#.self_attn.kv_a_layernorm", "#.attn_kv_a_norm", &[OWN_LATENT])
        .with(&[ScaleBy(|config, layer| gain(config, layer, OWN_LATENT))]),
    rule("#.self_attn.k_rope_only_layernorm", "#.attn_k_norm", &[ROTATED]),
    many(
        &[("#.self_attn.kv_b_proj", &[Product(&[OWN_HEADS, OWN_EXPANDED]), OWN_LATENT])],
        &[
            Reshape(&[OWN_HEADS, OWN_EXPANDED, OWN_LATENT]),
            Split(1, &[OWN_KEY, OWN_VALUE]),
            On(0, &Transpose),
        ],
        &["#.attn_k_b", "#.attn_v_b"],
    ),
    rule("#.self_attn.g_proj", "#.attn_gate", &[OWN_HEADS, Hidden]),
    O.shaped(&[Hidden, Product(&[OWN_HEADS, OWN_VALUE])]),
];

/// The model's indexer rotates neighbouring rows, and llama.cpp's the halves of the rotated part.
const IN_HALVES: &[Operation] =
    &[Reorder(0, |config, _| Ok(halves_of_pairs(config.dim(ROTATED)?, config.dim(INDEX_HEAD)?)))];
const INDEXER_IN_HALVES: &[Rule] = &only(
    |config, layer| Ok((!slides(config, layer)?).into()),
    [
        INDEXER[0].with(IN_HALVES),
        INDEXER[1].with(IN_HALVES),
        INDEXER[2].with(IN_HALVES),
        INDEXER[3],
    ],
);

pub(super) const DOTS3_NOTE: Family = Family {
    name: "dots3note",
    classes: &["Dots3NoteForCausalLM"],
    wrappers: &[("dots3_note", "Dots3NoteForConditionalGeneration")],
    towers: &["vision_encoder.", "audio_encoder.", "audio_adapter."],
    components: &[Component {
        model_type: "dots3_note_text",
        rules: &[
            FRAME,
            ATTENTION,
            INDEXER_IN_HALVES,
            &only(|config, layer| Ok((!has_experts(config, layer)?).into()), [GATE, UP, DOWN]),
            &only(where_experts, ROUTED_EXPERTS),
            &only(
                where_experts,
                [SHARED_EXPERTS[0], SHARED_EXPERTS[1], SHARED_EXPERTS[2], ROUTER_BIAS[0]],
            ),
            &MTP,
            MTP_VOCABULARY,
        ],
        spellings: DEEPSEEK_V2.components[0].spellings,
        keys: &[
            SIZE_KEYS,
            LATENT_KEYS,
            EXPERT_KEYS,
            ROUTING_KEYS,
            INDEXER_KEYS,
            &[
                PerLayer("attention.head_count", OWN_HEADS),
                Derived(WINDOW_KEY, Setting("sliding_window")),
                Derived("attention.kv_lora_rank_swa", SLIDING_LATENT),
                Derived("attention.key_length_swa", Sum(&[SLIDING_LATENT, ROTATED])),
                Derived("attention.value_length_swa", SLIDING_LATENT),
                Derived(
                    "attention.key_length_mla_swa",
                    Sum(&[Setting("swa_qk_nope_head_dim"), ROTATED]),
                ),
                Count("attention.value_length_mla_swa", "swa_v_head_dim"),
            ],
        ],
        fields: &[COMMON_FIELDS, V3_ROUTING, V3_ATTENTION, FIELDS],
        rope: &[Rope::SlidingBase],
        mtp: Mtp::Separate(&[("mtp.embed_tokens.", "embed_tokens.")]),
        complete,
        write,
        ..DECODER
    }],
    tokenizer: &[Capability::Role("eot", "<|endofassistant|>")],
    is_reversible: false,
    ..FAMILY
};

#[rustfmt::skip]
const FIELDS: &[Field] = &[
    ATTENTION_FIELDS,
    Mapped(&[
        "layer_types", MLP_TYPES, "per_layer_config", "sliding_window", "sliding_window_size",
        "swa_kv_lora_rank", "swa_num_attention_heads", "swa_q_lora_rank", "swa_qk_nope_head_dim",
        "swa_qk_rope_head_dim", "swa_rope_theta", "use_sliding_window",
    ]),
    // The shared experts' shapes must be those of the others.
    Mapped(&["moe_shared_expert_intermediate_size", "shared_experts_intermediate_size"]),
    Fixed("use_dsa", "[true]"),
    Fixed("indexer_rope_interleave", "[true]"),
    Fixed("apply_mla_qkv_lora_rescale", "[true]"),
    Fixed("use_dynamic_rsf", "[false]"),
];

/// The MTP layer slides.
fn slides(config: &Config, layer: u64) -> Result<bool> {
    Ok(layer >= config.layers()? || config.of_layer("layer_types", layer)? == SLIDING)
}

/// The MTP layer is dense.
fn has_experts(config: &Config, layer: u64) -> Result<bool> {
    Ok(layer < config.layers()? && is_routed(config, layer)?)
}

fn where_experts(config: &Config, layer: u64) -> Result<Need> {
    Ok(has_experts(config, layer)?.into())
}

fn size_in(config: &Config, layer: u64, name: &str) -> Result<u64> {
    let prefix = if slides(config, layer)? { "swa_" } else { "" };
    config.settings.size(&format!("{prefix}{name}"))
}

fn gain(config: &Config, layer: u64, latent: Dim) -> Result<f64> {
    Ok((config.dim(Hidden)? as f64 / config.dim_in_layer(latent, layer)? as f64).sqrt())
}

/// What `per_layer_config` states for `layer`. transformers pads the numbers with zeros.
pub(super) fn settings_of_layer(config: &Config, layer: u64) -> Settings {
    let all = config.settings.object("per_layer_config").unwrap_or_default();
    let number = all.0.keys().find(|number| number.parse() == Ok(layer));
    number.and_then(|number| all.object(number)).unwrap_or_default()
}

/// Gives a config that transformers has saved the publisher's settings.
fn complete(config: &mut Config) -> Result<()> {
    config.default_list("layer_types", |config, layer| {
        let is_full = layer < 2 || layer % 4 == 1 || !config.settings.is_on("use_sliding_window");
        Ok(if is_full { FULL } else { SLIDING })
    })?;
    let is_sliding = |layer: &u64| slides(config, *layer).unwrap_or(false);
    let first = (0..config.layers()?).find(is_sliding);
    let sliding = first.map(|layer| settings_of_layer(config, layer)).unwrap_or_default();
    for layer in 0..config.layers()? {
        let own = settings_of_layer(config, layer);
        let fits = if is_sliding(&layer) { own.0 == sliding.0 } else { own.0.is_empty() };
        if !fits {
            return Err(bad_setting(
                "per_layer_config",
                "only the sliding layers may differ, alike",
            ));
        }
    }
    let settings = &mut config.settings;
    let is_size = |name: &String| {
        ["head_dim", "num_key_value_heads"].contains(&name.as_str())
            || SLIDING_SIZES.iter().any(|size| size.0 == name)
    };
    if !sliding.0.keys().all(is_size) {
        return Err(bad_setting("per_layer_config", "only the sizes of attention may differ"));
    }
    for (name, sliding_name, usual) in SLIDING_SIZES {
        let size = match settings.get("per_layer_config") {
            Some(_) => sliding.size_or(name, settings.size(name)?)?,
            None => settings.size_or(sliding_name, usual)?,
        };
        let is_shared = matches!(name, "q_lora_rank" | "qk_rope_head_dim");
        if is_shared && first.is_some() && size != settings.size(name)? {
            return Err(bad_setting(sliding_name, format!("llama.cpp needs it to equal {name}")));
        }
        settings.set(sliding_name, size);
    }
    let window = settings.size_or("sliding_window", settings.size("sliding_window_size")?)?;
    settings.set("sliding_window", window);
    complete_rope(config)?;
    complete_indexed_latent(config)?;
    count_dense_layers(config, 1)
}

fn complete_rope(config: &mut Config) -> Result<()> {
    let settings = &mut config.settings;
    // The class derives its default from the settings at the top.
    let stated = settings.get("rope_parameters");
    let stated = stated.filter(|&own| Some(own) != config.defaults.get("rope_parameters"));
    let stated = stated.or(settings.get("rope_scaling")).cloned();
    let rope_of = |kind: &str, base: &str| {
        let mut rope = match &stated {
            Some(all) => all.get(kind).unwrap_or(all).as_object().cloned().unwrap_or_default(),
            None => Default::default(),
        };
        let base = settings.get(if stated.is_some() { "rope_theta" } else { base });
        rope.entry("rope_theta").or_insert(base.cloned().unwrap_or(Json::Null));
        // It follows from qk_rope_head_dim.
        rope.shift_remove("partial_rotary_factor");
        rope
    };
    let ropes = json!({
        FULL: rope_of("indexed_attention", "rope_theta"),
        SLIDING: rope_of(SLIDING, "swa_rope_theta"),
    });
    settings.0.shift_remove("rope_scaling");
    settings.set("rope_parameters", ropes);
    Ok(())
}

fn write(config: &Config, keys: &mut KeyWriter, _: &mut Losses) -> Result<()> {
    let pattern = (0..config.layers()?).map(|layer| slides(config, layer));
    let pattern = pattern.collect::<Result<Vec<_>>>()?;
    keys.set(INDEXER_TYPES_KEY, Array::from_iter(pattern.iter().map(|slides| !slides)));
    keys.set(PATTERN_KEY, Array::from_iter(pattern));
    write_routing(config, keys, SIGMOID, true)
}
