//! Granite: Llama with four multipliers. Some have experts, and some a sliding window with sinks.

use super::llama::{LLAMA, LLAMA_ATTENTION, LLAMA_KEYS};
use super::shared::*;

pub(super) const MULTIPLIER_KEYS: &[Key] = &[
    Real("attention.scale", "attention_multiplier"),
    Real("embedding_scale", "embedding_multiplier"),
    Real("residual_scale", "residual_multiplier"),
    Real("logit_scale", "logits_scaling"),
];
/// llama.cpp's switch for Granite's RoPE.
pub(super) const HAS_ROPE_KEY: &str = "rope.scaling.finetuned";
/// Which of the streams of a picture's features each layer takes.
pub(super) const STREAMS_KEY: &str = "deepstack_mapping";
const ROPE_LAYERS_KEY: &str = "attention.rope_pattern";

const ROUTER_LAYER: Rule = ROUTER.named("#.block_sparse_moe.router.layer");
const EXPERTS_IN: Rule =
    rule("#.block_sparse_moe.input_linear", "", &[Experts, GATE_AND_UP, Hidden]);
const EXPERTS_OUT: Rule = rule(
    "#.block_sparse_moe.output_linear",
    "#.ffn_down_exps",
    &[Experts, Hidden, ExpertFeedForward],
);
pub(super) const EXPERTS: [Rule; 3] = [
    ROUTER_LAYER,
    EXPERTS_IN.with(&[HALVES]).into_all(&["#.ffn_gate_exps", "#.ffn_up_exps"]),
    EXPERTS_OUT,
];
/// From the names that transformers 5 has in memory.
pub(super) const EXPERT_RENAMES: &[(&str, &str)] = &[
    ("experts.gate_up_proj.weight", "input_linear.weight"),
    ("experts.down_proj.weight", "output_linear.weight"),
    ("experts.gate_up_proj", "input_linear.weight"),
    ("experts.down_proj", "output_linear.weight"),
    ("router.weight", "router.layer.weight"),
];

const SHARED: Dim = Setting("shared_intermediate_size");
const SHARED_IN: Rule =
    rule("#.shared_mlp.input_linear", "#.ffn_up_shexp", &[Product(&[TWO, SHARED]), Hidden]);
pub(super) const SHARED_EXPERT: [Rule; 2] = [
    SHARED_IN
        .with(&[Split(0, &[SHARED, SHARED])])
        .into_all(&["#.ffn_gate_shexp", "#.ffn_up_shexp"]),
    rule("#.shared_mlp.output_linear", "#.ffn_down_shexp", &[Hidden, SHARED]),
];

fn if_shared(config: &Config, _: u64) -> Result<Need> {
    Ok(config.settings.is_on("shared_intermediate_size").into())
}

pub(super) const GRANITE: Family = Family {
    name: "granite",
    classes: &["GraniteForCausalLM"],
    components: &[Component {
        model_type: "granite",
        keys: &[SIZE_KEYS, DECODER_KEYS, LLAMA_KEYS, MULTIPLIER_KEYS],
        read: |_, keys, config| read_granite(keys, config),
        ..LLAMA.components[0]
    }],
    tokenizer: &[Capability::PreTokenizerName("refact")],
    ..FAMILY
};

pub(super) const GRANITE_MOE: Family = Family {
    name: "granitemoe",
    classes: &["GraniteMoeForCausalLM"],
    components: &[Component {
        model_type: "granitemoe",
        rules: &[FRAME, LLAMA_ATTENTION, &EXPERTS],
        renames: EXPERT_RENAMES,
        keys: &[SIZE_KEYS, DECODER_KEYS, LLAMA_KEYS, MULTIPLIER_KEYS, EXPERT_KEYS],
        ..GRANITE.components[0]
    }],
    ..GRANITE
};

pub(super) const GRANITE_MOE_SHARED: Family = Family {
    classes: &["GraniteMoeSharedForCausalLM"],
    components: &[Component {
        model_type: "granitemoeshared",
        rules: &[FRAME, LLAMA_ATTENTION, &EXPERTS, &only(if_shared, SHARED_EXPERT)],
        keys: &[
            SIZE_KEYS,
            DECODER_KEYS,
            LLAMA_KEYS,
            MULTIPLIER_KEYS,
            EXPERT_KEYS,
            &[Count(SHARED_SIZE_KEY, "shared_intermediate_size")],
        ],
        ..GRANITE_MOE.components[0]
    }],
    matches_keys: |keys| Ok(keys.count(SHARED_SIZE_KEY)?.is_some()),
    ..GRANITE_MOE
};

const SINKS: Rule = rule("#.self_attn.sinks", "#.attn_sinks", &[Heads]).bare();

pub(super) const GRANITE_SWA: Family = Family {
    name: "granite_swa",
    classes: &["GraniteSWAForCausalLM"],
    components: &[Component {
        model_type: "granite_swa",
        rules: &[
            FRAME,
            LLAMA_ATTENTION,
            &[SINKS, GATE.bias_if("mlp_bias"), UP.bias_if("mlp_bias"), DOWN.bias_if("mlp_bias")],
        ],
        fields: &[
            COMMON_FIELDS,
            DECODER_FIELDS,
            &[
                SILU,
                Mapped(&["layer_rope_theta", "layer_types", "no_rope_layers", "sliding_window"]),
            ],
        ],
        window: Window::Listed { usual: 4 },
        complete: |config| {
            let kind = |layer: u64| if layer.is_multiple_of(4) { FULL } else { SLIDING };
            config.default_list("layer_types", |_, layer| Ok(kind(layer)))
        },
        write: write_layers,
        read: read_layers,
        ..GRANITE.components[0]
    }],
    ..GRANITE
};

pub(super) const GRANITE_MOE_SWA: Family = Family {
    classes: &["GraniteMoeSWAForCausalLM"],
    components: &[Component {
        model_type: "granitemoe_swa",
        // This class is saved under the names in memory, and llama.cpp takes its matrices fused.
        rules: &[
            FRAME,
            LLAMA_ATTENTION,
            &[
                SINKS,
                ROUTER.named("#.block_sparse_moe.router"),
                EXPERTS_IN
                    .named("#.block_sparse_moe.experts.gate_up_proj")
                    .into("#.ffn_gate_up_exps")
                    .bare(),
                EXPERTS_OUT.named("#.block_sparse_moe.experts.down_proj").bare(),
            ],
            &only(if_shared, [SHARED_IN, SHARED_EXPERT[1]]),
        ],
        renames: &[
            ("moe.input_linear.weight", "moe.experts.gate_up_proj"),
            ("moe.output_linear.weight", "moe.experts.down_proj"),
            ("router.layer.", "router."),
        ],
        keys: GRANITE_MOE_SHARED.components[0].keys,
        ..GRANITE_SWA.components[0]
    }],
    matches_keys: |keys| Ok(keys.count("expert_count")?.is_some_and(|count| count > 0)),
    ..GRANITE_SWA
};

fn read_granite(keys: KeyReader, config: &mut Config) -> Result<()> {
    // Only the hybrid class can do without RoPE.
    keys.get(HAS_ROPE_KEY, |is_on| Value::as_bool(is_on).filter(|&is_on| is_on))?;
    read_multipliers(keys, config)
}

/// To llama.cpp, a multiplier of zero is one that is not stated.
pub(super) fn read_multipliers(keys: KeyReader, config: &mut Config) -> Result<()> {
    // It does nothing to text, and only the text model comes back.
    keys.get(STREAMS_KEY, Value::as_array)?;
    let usual_attention = (config.dim(HeadSize)? as f64).sqrt().recip();
    let usual = [
        ("attention_multiplier", usual_attention),
        ("embedding_multiplier", 1.0),
        ("residual_multiplier", 1.0),
    ];
    for (setting, usual) in usual {
        let stated = config.settings.real(setting)?.filter(|&stated| stated != 0.0);
        config.settings.set(setting, stated.unwrap_or(usual));
    }
    Ok(())
}

/// Each layer has its own base for RoPE, where zero stands for no RoPE.
fn write_layers(config: &Config, keys: &mut KeyWriter, losses: &mut Losses) -> Result<()> {
    let sliding = config.each_layer(|layer| Ok(!config.attends_fully(layer, SLIDING, 1)?))?;
    require_sliding(&sliding)?;
    keys.set_size(WINDOW_KEY, config.settings.size("sliding_window")?)?;
    keys.set(PATTERN_KEY, Array::from_iter(sliding));

    let base = config.rope().number("rope_theta")?;
    let bases = config.each_layer(|layer| match config.settings.get("layer_rope_theta") {
        Some(_) => Ok(config.of_layer("layer_rope_theta", layer)?.as_f64().unwrap_or(0.0)),
        None => Ok(base),
    })?;
    if bases.iter().any(|&own| own != 0.0 && own != base) {
        losses.lose("layer_rope_theta", "llama.cpp has rope_theta in all layers that have RoPE");
    }
    if bases.contains(&0.0) {
        keys.set(ROPE_LAYERS_KEY, Array::from_iter(bases.iter().map(|&own| own != 0.0)));
    } else if config.settings.list::<u64>("no_rope_layers")?.is_some_and(|list| {
        // It has either a flag for each layer, or the numbers of some.
        list.contains(&0) || (!list.is_empty() && list.len() != bases.len())
    }) {
        losses.lose("no_rope_layers", "only zeros in layer_rope_theta turn a layer's RoPE off");
    }
    Ok(())
}

fn read_layers(_: &Model, keys: KeyReader, config: &mut Config) -> Result<()> {
    if let Some(turning) = keys.list(ROPE_LAYERS_KEY, config.layers()?, Value::as_bool)? {
        let base = keys.real("rope.freq_base")?.unwrap_or(10_000.0);
        let bases = turning.into_iter().map(|turns| if turns { base } else { 0.0 });
        config.settings.set("layer_rope_theta", Vec::from_iter(bases));
    }
    read_multipliers(keys, config)
}
