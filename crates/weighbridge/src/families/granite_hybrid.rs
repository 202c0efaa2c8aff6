//! Granite 4.0 and Bamba, whose layers have either a Mamba-2 mixer or attention.

use super::granite::*;
use super::hybrid::*;
use super::llama::{LLAMA_ATTENTION, LLAMA_KEYS};
use super::mamba::*;
use super::shared::*;

const POSITIONS: &str = "position_embedding_type";

/// Bamba lists the layers that do, and Granite has `layer_types`.
fn attends(config: &Config, layer: u64) -> Result<bool> {
    if config.settings.get("layer_types").is_some() {
        return config.attends_fully(layer, RECURRENT, 1);
    }
    let listed = config.settings.list::<u64>("attn_layer_indices")?;
    Ok(listed.is_some_and(|list| list.contains(&layer)))
}

fn if_attending(config: &Config, layer: u64) -> Result<Need> {
    Ok(attends(config, layer)?.into())
}

fn has_mixers(config: &Config) -> bool {
    !config.each_layer(|layer| attends(config, layer)).is_ok_and(|all| !all.contains(&false))
}

fn has_experts(config: &Config) -> bool {
    config.settings.is_on("num_local_experts")
}

fn has_rope(config: &Config) -> bool {
    config.settings.text(POSITIONS) == Some("rope")
}

const MIXERS: &[Rule] =
    &only(|config, layer| Ok((!attends(config, layer)?).into()), over(AS_MAMBA, MAMBA2_MIXER));
const ATTENTION: [Rule; 4] = only(
    if_attending,
    [LLAMA_ATTENTION[0], LLAMA_ATTENTION[1], LLAMA_ATTENTION[2], LLAMA_ATTENTION[3]],
);
const ROUTED: &[Rule] = &only(
    |config, _| Ok(has_experts(config).into()),
    [EXPERTS[0], EXPERTS[1], EXPERTS[2], SHARED_EXPERT[0], SHARED_EXPERT[1]],
);
/// Without routed experts, the shared one is the feed-forward network.
pub(super) const DENSE: &[Rule] = &only(
    |config, _| Ok((!has_experts(config)).into()),
    [SHARED_EXPERT[0].into_all(&["#.ffn_gate", "#.ffn_up"]), SHARED_EXPERT[1].into("#.ffn_down")],
);

const KEYS: &[Key] = &[
    PerLayer(
        KEY_VALUE_HEADS_KEY,
        Computed(|config, layer| key_value_heads_if(config, attends(config, layer)?)),
    ),
    Real("attention.layer_norm_rms_epsilon", "rms_norm_eps"),
    Count("attention.key_length", "head_dim"),
    Count("attention.value_length", "head_dim"),
];
const FIELDS: &[Field] = &[SILU, Mapped(&["num_key_value_heads"])];

pub(super) const GRANITE_HYBRID: Family = Family {
    name: "granitehybrid",
    classes: &["GraniteMoeHybridForCausalLM"],
    components: &[Component {
        model_type: "granitemoehybrid",
        rules: &[FRAME, MIXERS, &ATTENTION, ROUTED, DENSE],
        renames: EXPERT_RENAMES,
        keys: &[
            SIZE_KEYS,
            KEYS,
            LLAMA_KEYS,
            MULTIPLIER_KEYS,
            MAMBA2_KEYS,
            EXPERT_KEYS,
            &[Count(SHARED_SIZE_KEY, "shared_intermediate_size")],
        ],
        fields: &[
            COMMON_FIELDS,
            DECODER_FIELDS,
            MIXER_FIELDS,
            FIELDS,
            &[Mapped(&["layer_types", POSITIONS])],
        ],
        assumed: r#"{"num_local_experts": 0, "num_experts_per_tok": 0}"#,
        complete: complete_granite,
        write,
        read: read_granite,
        ..DECODER
    }],
    applies: has_mixers,
    ..GRANITE
};

/// Such as Granite 4.0 Micro, which is of the hybrid class but has attention in every layer.
pub(super) const WITHOUT_MIXERS: Family = Family {
    name: "granite",
    applies: |config| !has_mixers(config) && !has_experts(config),
    matches_keys: |keys| Ok(keys.count("ssm.conv_kernel")?.is_some()),
    ..GRANITE_HYBRID
};

pub(super) const MOE_WITHOUT_MIXERS: Family = Family {
    name: "granitemoe",
    components: &[Component {
        write: |config, keys, losses| {
            if !has_rope(config) {
                losses.lose(POSITIONS, "llama.cpp runs this architecture with RoPE");
            }
            keys.set(HAS_ROPE_KEY, true);
            Ok(())
        },
        read: |model, keys, config| {
            read_granite(model, keys, config)?;
            config.settings.set(POSITIONS, "rope");
            Ok(())
        },
        ..GRANITE_HYBRID.components[0]
    }],
    applies: |config| !has_mixers(config) && has_experts(config),
    ..WITHOUT_MIXERS
};

/// Only the rotated part of each head is paired.
const PARTLY_PAIRED: &[Operation] = &[Reorder(0, |config, _| {
    let rotary = config.dim(Rotary)? / 2 * 2;
    let source = |row| if row < rotary { row / 2 + row % 2 * (rotary / 2) } else { row };
    Ok((0..config.dim(HeadSize)?).map(source).collect())
})];

pub(super) const BAMBA: Family = Family {
    name: "granitehybrid",
    classes: &["BambaForCausalLM"],
    components: &[Component {
        model_type: "bamba",
        rules: &[
            JAMBA_FRAME,
            MIXERS,
            &[
                ATTENTION[0].with(PARTLY_PAIRED),
                ATTENTION[1].with(PARTLY_PAIRED),
                ATTENTION[2],
                ATTENTION[3],
                GATE.named("#.feed_forward.gate_proj").bias_if("mlp_bias"),
                UP.named("#.feed_forward.up_proj").bias_if("mlp_bias"),
                DOWN.named("#.feed_forward.down_proj").bias_if("mlp_bias"),
            ],
        ],
        keys: &[
            SIZE_KEYS,
            KEYS,
            MAMBA2_KEYS,
            &[VOCABULARY_SIZE, Derived("rope.dimension_count", Rotary), Flag(HAS_ROPE_KEY, true)],
        ],
        fields: &[
            COMMON_FIELDS,
            DECODER_FIELDS,
            MIXER_FIELDS,
            FIELDS,
            &[Mapped(&["attn_layer_indices"]), Irrelevant(&["z_loss_coefficient"])],
        ],
        rope: &[Rope::Linear, Rope::Yarn, Rope::Partial],
        complete: |config| {
            // The class overrules the config in this.
            config.settings.set("partial_rotary_factor", 0.5);
            complete_mixer(config)
        },
        write: |config, _, losses| check_scan(config, losses),
        read: read_bamba,
        ..DECODER
    }],
    matches_keys: |keys| Ok(keys.real("logit_scale")?.is_none()),
    ..FAMILY
};

fn complete_mixer(config: &mut Config) -> Result<()> {
    let inner = config.dim(Product(&[Setting("mamba_expand"), Hidden]))?;
    if has_mixers(config) {
        check_width(config, inner, "mamba_expand")?;
    }
    complete_head_size(config, inner)
}

fn complete_granite(config: &mut Config) -> Result<()> {
    config.default_list("layer_types", |_, _| Ok(RECURRENT))?;
    rename_layer_types(config);
    if !has_experts(config) {
        config.settings.set("intermediate_size", config.settings.size("shared_intermediate_size")?);
        config.settings.set("num_experts_per_tok", 0);
    }
    complete_mixer(config)
}

fn write(config: &Config, keys: &mut KeyWriter, losses: &mut Losses) -> Result<()> {
    keys.set(HAS_ROPE_KEY, has_rope(config));
    if has_mixers(config) { check_scan(config, losses) } else { Ok(()) }
}

fn read_granite(_: &Model, keys: KeyReader, config: &mut Config) -> Result<()> {
    let has_rope = keys.get(HAS_ROPE_KEY, Value::as_bool)?.unwrap_or(true);
    config.settings.set(POSITIONS, if has_rope { "rope" } else { "nope" });
    if !has_experts(config) {
        config.settings.set("shared_intermediate_size", config.dim(FeedForward)?);
    }
    read_head_size(keys, config)?;
    config.settings.set("mamba_expand", config.dim(Quotient(&[INNER, Hidden]))?);
    read_layer_types(keys, config, RECURRENT)?;
    read_multipliers(keys, config)
}

fn read_bamba(_: &Model, keys: KeyReader, config: &mut Config) -> Result<()> {
    let key = "rope.dimension_count";
    if keys.count(key)? != Some(config.dim(HeadSize)? / 2) {
        return Err(keys.refusal(key, "Bamba rotates half of each head"));
    }
    config.settings.set("partial_rotary_factor", 0.5);
    let attending = read_attention_layers(keys, config)?;
    let layers = (0_u64..).zip(attending).filter_map(|(layer, attends)| attends.then_some(layer));
    config.settings.set("attn_layer_indices", Vec::from_iter(layers));
    read_head_size(keys, config)
}
