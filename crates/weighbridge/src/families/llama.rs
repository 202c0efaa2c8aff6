//! Llama, and the families that differ from it only in a few keys.

use super::shared::*;

pub(super) const LLAMA_KEYS: &[Key] = &[VOCABULARY_SIZE, Derived("rope.dimension_count", HeadSize)];
pub(super) const LLAMA_ATTENTION: &[Rule] = &[
    Q.with(PAIRED).bias_if("attention_bias"),
    K.with(PAIRED).bias_if("attention_bias"),
    V.bias_if("attention_bias"),
    O.bias_if("attention_bias"),
];

pub(super) const LLAMA: Family = Family {
    name: "llama",
    classes: &["LlamaForCausalLM", "LLaMAForCausalLM", "LlamaModel"],
    components: &[Component {
        model_type: "llama",
        rules: &[
            FRAME,
            LLAMA_ATTENTION,
            &[GATE.bias_if("mlp_bias"), UP.bias_if("mlp_bias"), DOWN.bias_if("mlp_bias")],
        ],
        keys: &[
            SIZE_KEYS,
            DECODER_KEYS,
            &[
                Derived("attention.key_length", HeadSize),
                Derived("attention.value_length", HeadSize),
            ],
            LLAMA_KEYS,
        ],
        rope: &[Rope::Linear, Rope::Yarn, Rope::Divisors, Rope::LongFactors],
        ..DECODER
    }],
    ..FAMILY
};

pub(super) const MISTRAL: Family = Family {
    classes: &["MistralForCausalLM", "MistralModel"],
    components: &[Component {
        model_type: "mistral",
        fields: &[
            COMMON_FIELDS,
            DECODER_FIELDS,
            &[SILU, Mapped(&["sliding_window", "layer_types"])],
        ],
        window: Window::Lost,
        ..LLAMA.components[0]
    }],
    ..LLAMA
};

pub(super) const MIXTRAL: Family = Family {
    classes: &["MixtralForCausalLM"],
    components: &[Component {
        model_type: "mixtral",
        rules: &[
            FRAME,
            LLAMA_ATTENTION,
            &[
                ROUTER.named("#.block_sparse_moe.gate"),
                GATE_EXPERTS.named("#.block_sparse_moe.experts.@.w1"),
                DOWN_EXPERTS.named("#.block_sparse_moe.experts.@.w2"),
                UP_EXPERTS.named("#.block_sparse_moe.experts.@.w3"),
                FUSED_DOWN.named("#.block_sparse_moe.experts.down_proj").alternative(|_| true),
                FUSED_GATE_AND_UP
                    .named("#.block_sparse_moe.experts.gate_up_proj")
                    .alternative(|_| true),
            ],
        ],
        renames: &[(".mlp.", ".block_sparse_moe.")],
        keys: &[SIZE_KEYS, DECODER_KEYS, EXPERT_KEYS, LLAMA_KEYS],
        fields: &[COMMON_FIELDS, DECODER_FIELDS, &[SILU, Mapped(&["sliding_window"])]],
        ..MISTRAL.components[0]
    }],
    matches_keys: |keys| Ok(keys.count("expert_count")?.is_some_and(|count| count > 0)),
    ..MISTRAL
};

/// Mistral Small 3.1 and 3.2.
pub(super) const MISTRAL3: Family = Family {
    name: "mistral3",
    wrappers: &[("mistral3", "Mistral3ForConditionalGeneration"), ("mistral3", "Mistral3Model")],
    components: &[Component {
        rope: &[Rope::Linear, Rope::Yarn, Rope::YarnBetas, Rope::Divisors, Rope::LongFactors],
        ..MISTRAL.components[0]
    }],
    ..MISTRAL
};

pub(super) const MINISTRAL3: Family = Family {
    name: "mistral3",
    classes: &["Ministral3ForCausalLM", "Ministral3Model"],
    components: &[Component {
        model_type: "ministral3",
        fields: &[COMMON_FIELDS, DECODER_FIELDS, &[SILU, Mapped(&["sliding_window"])]],
        rope: &[Rope::Linear, Rope::Yarn, Rope::YarnBetas, Rope::YarnMscale, Rope::Temperature],
        ..MISTRAL.components[0]
    }],
    matches_keys: |keys| Ok(keys.real("attention.temperature_scale")?.is_some()),
    ..MISTRAL
};

pub(super) const SMOLLM3: Family = Family {
    name: "smollm3",
    classes: &["SmolLM3ForCausalLM"],
    components: &[Component {
        model_type: "smollm3",
        rules: &[FRAME, &[Q.with(PAIRED), K.with(PAIRED), V, O, GATE, UP, DOWN]],
        keys: &[SIZE_KEYS, DECODER_KEYS, LLAMA_KEYS],
        fields: &[
            COMMON_FIELDS,
            DECODER_FIELDS,
            &[
                SILU,
                Mapped(&["layer_types", "sliding_window", "use_sliding_window"]),
                Mapped(&["no_rope_layers", "no_rope_layer_interval"]),
            ],
        ],
        window: Window::Lost,
        assumed: r#"{"no_rope_layer_interval": 4}"#,
        write: write_rope_layers,
        ..DECODER
    }],
    ..FAMILY
};

/// llama.cpp gives every fourth layer of SmolLM3 no rope, whatever the key says.
fn write_rope_layers(config: &Config, keys: &mut KeyWriter, losses: &mut Losses) -> Result<()> {
    let layers = config.layers()?;
    let pattern = |period| Vec::from_iter((1..=layers).map(|layer| !layer.is_multiple_of(period)));
    let turning = match config.settings.get("no_rope_layers") {
        None => pattern(config.settings.size("no_rope_layer_interval")?),
        Some(list) => {
            let turns = |layer| Some(list.get(layer as usize)?.as_u64()? != 0);
            let problem = format!("this must list 0 or 1 for each of {layers} layers");
            let turning: Option<_> = (0..layers).map(turns).collect();
            turning.ok_or_else(|| bad_setting("no_rope_layers", problem))?
        }
    };
    if turning != pattern(4) {
        losses.lose("no_rope_layers", "llama.cpp runs every fourth layer without a rope");
    }
    keys.set("attention.rope_pattern", Array::from_iter(turning));
    Ok(())
}
