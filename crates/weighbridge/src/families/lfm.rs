//! Liquid's LFM2 and LFM3, whose layers mostly have a short gated convolution for attention.

use super::hybrid::*;
use super::routing::{GATING_KEY, SIGMOID};
use super::shared::*;
use crate::error::Error;

pub(super) const CONVOLUTION: &str = "conv";
const KERNEL: Dim = Setting("conv_L_cache");

pub(super) fn attends(config: &Config, layer: u64) -> Result<bool> {
    Ok(config.of_layer("layer_types", layer)? != CONVOLUTION)
}

pub(super) fn if_attending(config: &Config, layer: u64) -> Result<Need> {
    Ok(attends(config, layer)?.into())
}

pub(super) fn if_convolving(config: &Config, layer: u64) -> Result<Need> {
    Ok((!attends(config, layer)?).into())
}

fn is_routed(config: &Config, layer: u64) -> Result<bool> {
    Ok(layer >= config.settings.count_or_zero("num_dense_layers")?)
}

const BODY: &[Rule] =
    &[EMBEDDINGS, ATTENTION_NORM.named("#.operator_norm"), FFN_NORM.named("#.ffn_norm")];
/// Despite its names, this comes last.
const LAST_NORM: Rule = rule("embedding_norm", "token_embd_norm", &[Hidden]);
const CONVOLUTIONS: &[Rule] = &only(
    if_convolving,
    [
        rule("#.conv.in_proj", "#.shortconv.in_proj", &[Product(&[THREE, Hidden]), Hidden]),
        rule("#.conv.conv", "#.shortconv.conv", &[Hidden, ONE, KERNEL])
            .with(&[Reshape(&[Hidden, KERNEL])]),
        rule("#.conv.out_proj", "#.shortconv.out_proj", &[Hidden, Hidden]),
    ],
);
const ATTENTION: &[Rule] = &only(
    if_attending,
    [
        Q,
        K,
        V,
        // llama.cpp takes no other shape.
        O.named("#.self_attn.out_proj").shaped(&[Hidden, Hidden]),
        Q_NORM.named("#.self_attn.q_layernorm"),
        K_NORM.named("#.self_attn.k_layernorm"),
    ],
);
pub(super) const FEED_FORWARD: [Rule; 3] = [
    GATE.named("#.feed_forward.w1"),
    DOWN.named("#.feed_forward.w2"),
    UP.named("#.feed_forward.w3"),
];
const EXPERTS: &[Rule] = &only(
    |config, layer| Ok(is_routed(config, layer)?.into()),
    [
        ROUTER.named("#.feed_forward.gate"),
        rule("#.feed_forward.expert_bias", "#.exp_probs_b.bias", &[Experts]).whole(),
        GATE_EXPERTS.named("#.feed_forward.experts.@.w1"),
        DOWN_EXPERTS.named("#.feed_forward.experts.@.w2"),
        UP_EXPERTS.named("#.feed_forward.experts.@.w3"),
        FUSED_GATE_AND_UP.named("#.feed_forward.experts.gate_up_proj").alternative(|_| true),
        FUSED_DOWN.named("#.feed_forward.experts.down_proj").alternative(|_| true),
    ],
);

const KEYS: &[Key] = &[
    PerLayer(
        KEY_VALUE_HEADS_KEY,
        Computed(|config, layer| key_value_heads_if(config, attends(config, layer)?)),
    ),
    Real("attention.layer_norm_rms_epsilon", "norm_eps"),
    Count("attention.key_length", "head_dim"),
    Count("attention.value_length", "head_dim"),
    Needed("shortconv.l_cache", "conv_L_cache"),
];
const FIELDS: &[Field] = &[
    Mapped(&["conv_bias", "layer_types", "num_key_value_heads", "tie_embedding"]),
    // Without it, llama.cpp would also centre the convolutions.
    Fixed("is_causal", "[true]"),
];
#[rustfmt::skip]
const LFM2_FIELDS: Field = Mapped(&[
    "block_auto_adjust_ff_dim", "block_ff_dim", "block_ffn_dim_multiplier", "block_multiple_of",
    "full_attn_idxs",
]);

pub(super) const LFM2: Family = Family {
    name: "lfm2",
    classes: &["Lfm2ForCausalLM", "LFM2ForCausalLM", "Lfm2Model"],
    wrappers: &[("lfm2_vl", "Lfm2VlForConditionalGeneration")],
    components: &[Component {
        model_type: "lfm2",
        rules: &[BODY, &[LAST_NORM], CONVOLUTIONS, ATTENTION, &FEED_FORWARD],
        keys: &[SIZE_KEYS, KEYS, &[VOCABULARY_SIZE]],
        fields: &[COMMON_FIELDS, DECODER_FIELDS, FIELDS, &[LFM2_FIELDS]],
        assumed: r#"{"block_auto_adjust_ff_dim": false}"#,
        complete: complete_lfm2,
        read: |model, keys, config| {
            if model.get("dense_2.weight").is_some() {
                let message = "a checkpoint has no place for ColBERT's last matrix";
                return Err(Error::unsupported("arch.inverse", message));
            }
            // llama.cpp would apply it, and transformers would not.
            keys.get(WINDOW_KEY, |size| size.as_u64().filter(|&size| size == 0))?;
            read_layer_types(keys, config, CONVOLUTION)
        },
        ..DECODER
    }],
    tokenizer: &[Capability::PreTokenizerName("lfm2")],
    runs_dense_modules: true,
    ..FAMILY
};

pub(super) const LFM2_MOE: Family = Family {
    name: "lfm2moe",
    classes: &["Lfm2MoeForCausalLM"],
    components: &[Component {
        model_type: "lfm2_moe",
        rules: &[
            BODY,
            &[LAST_NORM],
            CONVOLUTIONS,
            ATTENTION,
            &only(|config, layer| Ok((!is_routed(config, layer)?).into()), FEED_FORWARD),
            EXPERTS,
        ],
        spellings: &[("num_local_experts", "num_experts")],
        keys: &[
            SIZE_KEYS,
            KEYS,
            EXPERT_KEYS,
            &[
                VOCABULARY_SIZE,
                Needed("expert_feed_forward_length", "moe_intermediate_size"),
                Count("leading_dense_block_count", "num_dense_layers"),
                Derived(GATING_KEY, Constant(SIGMOID as u64)),
            ],
        ],
        fields: &[
            COMMON_FIELDS,
            DECODER_FIELDS,
            FIELDS,
            &[
                Fixed("norm_topk_prob", "[true]"),
                Fixed("routed_scaling_factor", "[1.0]"),
                Fixed("use_expert_bias", "[true]"),
            ],
        ],
        assumed: r#"{"num_dense_layers": 0}"#,
        complete: |config| complete(config, &[FULL, CONVOLUTION]),
        read: |_, keys, config| read_layer_types(keys, config, CONVOLUTION),
        ..DECODER
    }],
    tokenizer: LFM2.tokenizer,
    ..FAMILY
};

const GATED_ATTENTION: &[Rule] = &only(
    if_attending,
    [Q, K, V, O, Q_NORM, K_NORM, rule("#.self_attn.gate_proj", "#.attn_gate", &[Heads, Hidden])],
);
const SANDWICH_NORMS: &[Rule] = &only(
    |config, _| Ok(config.settings.is_on("use_sandwich_norm").into()),
    [
        POST_ATTENTION_NORM.named("#.post_operator_norm"),
        rule("#.post_ffn_norm", "#.post_ffw_norm", &[Hidden]),
    ],
);

pub(super) const LFM3: Family = Family {
    name: "lfm3",
    classes: &["Lfm3ForCausalLM"],
    wrappers: &[("lfm3_vl", "Lfm3VlForConditionalGeneration")],
    components: &[Component {
        model_type: "lfm3",
        rules: &[
            BODY,
            &[LAST_NORM.into("output_norm")],
            CONVOLUTIONS,
            GATED_ATTENTION,
            SANDWICH_NORMS,
            &FEED_FORWARD,
        ],
        renames: &[(".g_proj.", ".gate_proj.")],
        keys: &[
            SIZE_KEYS,
            KEYS,
            &[Derived("rope.dimension_count", HeadSize), Needed(WINDOW_KEY, "sliding_window")],
        ],
        fields: &[
            COMMON_FIELDS,
            DECODER_FIELDS,
            FIELDS,
            &[Mapped(&["use_sandwich_norm"]), Fixed("use_attention_gate", "[true]")],
        ],
        rope: &[Rope::Proportional, Rope::SlidingBase],
        complete: complete_lfm3,
        write: write_window,
        read: read_lfm3,
        ..DECODER
    }],
    tokenizer: LFM2.tokenizer,
    ..FAMILY
};

/// `layer_types` may name these `kinds`.
fn complete(config: &mut Config, kinds: &[&str]) -> Result<()> {
    if let Some(is_tied) = config.settings.flag("tie_embedding") {
        config.settings.set("tie_word_embeddings", is_tied);
    }
    let listed = config.settings.list::<String>("layer_types")?.unwrap_or_default();
    if listed.len() as u64 != config.layers()? || !listed.iter().all(|it| kinds.contains(&&**it)) {
        let problem = format!("this must name one of {} for each layer", kinds.join(", "));
        return Err(bad_setting("layer_types", problem));
    }
    if config.dim(KERNEL)? < 2 {
        return Err(bad_setting("conv_L_cache", "llama.cpp needs two or more"));
    }
    Ok(())
}

fn complete_lfm2(config: &mut Config) -> Result<()> {
    let attending = config.settings.list::<u64>("full_attn_idxs")?;
    config.default_list("layer_types", |_, layer| {
        let attends = attending.as_ref().is_none_or(|list| list.contains(&layer));
        Ok(if attends { FULL } else { CONVOLUTION })
    })?;
    let settings = &config.settings;
    let mut width = settings.size_or("block_ff_dim", config.dim(FeedForward)?)?;
    if settings.is_on("block_auto_adjust_ff_dim") {
        width = 2 * width / 3;
        if let Some(factor) = settings.real("block_ffn_dim_multiplier")? {
            let scaled = u64::from((factor * width as f64) as u32);
            width = scaled.next_multiple_of(settings.size("block_multiple_of")?);
        }
    }
    config.settings.set("intermediate_size", width);
    complete(config, &[FULL, CONVOLUTION])
}

fn complete_lfm3(config: &mut Config) -> Result<()> {
    config.default_list("layer_types", |_, layer| {
        Ok(match layer % 4 {
            2 => FULL,
            0 if layer > 0 => SLIDING,
            _ => CONVOLUTION,
        })
    })?;
    complete(config, &[FULL, SLIDING, CONVOLUTION])
}

fn write_window(config: &Config, keys: &mut KeyWriter, _: &mut Losses) -> Result<()> {
    let layers_of =
        |kind: &str| config.each_layer(|layer| Ok(config.of_layer("layer_types", layer)? == kind));
    let sliding = layers_of(SLIDING)?;
    if !sliding.contains(&true) || !layers_of(FULL)?.contains(&true) {
        return Err(bad_setting("layer_types", "llama.cpp needs both sliding and full attention"));
    }
    keys.set(PATTERN_KEY, Array::from_iter(sliding));
    Ok(())
}

fn read_lfm3(model: &Model, keys: KeyReader, config: &mut Config) -> Result<()> {
    let has_norms = model.get("blk.0.post_ffw_norm.weight").is_some();
    config.settings.set("use_sandwich_norm", has_norms);
    let sliding = keys.list(PATTERN_KEY, config.layers()?, Value::as_bool)?;
    let sliding = sliding.ok_or_else(|| keys.missing(PATTERN_KEY))?;
    let layers = read_attention_layers(keys, config)?.into_iter().zip(sliding);
    let kinds = layers.map(|layer| match layer {
        (false, _) => CONVOLUTION,
        (true, false) => FULL,
        (true, true) => SLIDING,
    });
    config.settings.set("layer_types", Vec::from_iter(kinds));
    Ok(())
}
