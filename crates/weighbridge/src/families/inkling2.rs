//! Inkling 2, and its variant that runs its middle layers several times. It has relative positions
//! in place of RoPE, short convolutions, and learned queries that mix earlier layers' outputs.

use super::routing::{GATING_KEY, SIGMOID};
use super::shared::*;
use crate::arch::{join, slice};

/// The rows of the embeddings, of which only the first `vocab_size` have tokens.
const PADDED: &str = "padded_vocab_size";
const START: &str = "loop_layer_index_start";
const END: &str = "loop_layer_index_end";
const PASSES: &str = "loop_num_passes";
const RANK: &str = "loop_gate_rank";
const BLOCK: &str = "n_layers_per_attn_res_block";

fn slides(config: &Config, layer: u64) -> Result<bool> {
    match config.of_layer("layer_types", layer)?.as_str() {
        Some("hybrid") => Ok(false),
        Some("hybrid_sliding") => Ok(true),
        _ => Err(bad_setting("layer_types", "each must be hybrid or hybrid_sliding")),
    }
}

fn by_kind(config: &Config, layer: u64, full: Dim, sliding: Dim) -> Result<u64> {
    config.dim(if slides(config, layer)? { sliding } else { full })
}

const HEADS: Dim =
    Computed(|config, layer| by_kind(config, layer, Heads, Setting("swa_num_attention_heads")));
const KEY_HEADS: Dim = Computed(|config, layer| {
    by_kind(config, layer, Setting("num_key_value_heads"), Setting("swa_num_key_value_heads"))
});
const HEAD: Dim =
    Computed(|config, layer| by_kind(config, layer, HeadSize, Setting("swa_head_dim")));
/// How many distances have a bias.
const EXTENT: Dim = Computed(|config, layer| {
    by_kind(config, layer, Setting("rel_extent"), Setting("sliding_window"))
});
const QUERY: Dim = Product(&[HEADS, HEAD]);
const KEY_VALUE: Dim = Product(&[KEY_HEADS, HEAD]);
const RELATIVE: Dim = Setting("d_rel");
const KERNEL: Dim = Setting("conv_kernel_size");

const fn exact(source: &'static str, target: &'static str, shape: &'static [Dim]) -> Rule {
    rule(source, target, shape).stored_as(Precision::F32)
}

const fn output_kernel(source: &'static str, target: &'static str) -> Rule {
    exact(source, target, &[Hidden, ONE, KERNEL]).with(&[Reshape(&[Hidden, KERNEL])])
}

const LAYERS: &[Rule] = &[
    rule("embed", "token_embd", &[Setting(PADDED), Hidden]).with(&[Trim]),
    rule("embed_norm", "token_embd_norm", &[Hidden]),
    rule("unembed", "output", &[Setting(PADDED), Hidden]),
    FINAL_NORM,
    rule("#.attn.wq_du", "#.attn_q", &[QUERY, Hidden]),
    rule("#.attn.wk_dv", "#.attn_k", &[KEY_VALUE, Hidden]),
    rule("#.attn.wv_dv", "#.attn_v", &[KEY_VALUE, Hidden]),
    rule("#.attn.wo_ud", "#.attn_output", &[Hidden, QUERY]),
    rule("#.attn.gate_attn", "#.attn_gate", &[QUERY, Hidden]),
    rule("#.attn.attn_sink_proj", "#.attn_sink_proj", &[HEADS, Hidden]),
    rule("#.attn.wr_du", "#.attn_rel", &[Product(&[HEADS, RELATIVE]), Hidden]),
    exact("#.attn.rel_logits_proj.proj", "#.attn_rel_bias", &[RELATIVE, EXTENT])
        .with(&[Transpose])
        .bare(),
    exact("#.attn.q_l2_clip.scale", "#.attn_q_clip", &[HEADS, HEAD]).bare(),
    exact("#.attn.rel_l2_clip.scale", "#.attn_rel_clip", &[HEADS, RELATIVE]).bare(),
    output_kernel("#.attn_sconv", "#.attn_post_conv"),
    output_kernel("#.mlp_sconv", "#.ffn_post_conv"),
    FFN_NORM.named("#.mlp_norm"),
    ROUTER,
    rule("#.mlp.gate.bias", "#.exp_probs_b.bias", &[Experts]).whole(),
    // Gate and up rows alternate.
    rule("#.mlp.experts.w13_weight", "#.ffn_gate_up_exps", &[Experts, GATE_AND_UP, Hidden])
        .with(&[Interleave {
            axis: 1,
            skip: ZERO,
            block: GATE_AND_UP,
            groups: ExpertFeedForward,
            unit: ONE,
        }])
        .bare(),
    FUSED_DOWN.named("#.mlp.experts.w2_weight"),
];

const fn sliding_kernel(source: &'static str, target: &'static str) -> Rule {
    exact(source, target, &[KEY_VALUE, ONE, KERNEL]).with(&[Reshape(&[KEY_VALUE, KERNEL])])
}

const SLIDING_LAYERS: &[Rule] = &only(
    |config, layer| Ok(slides(config, layer)?.into()),
    [
        ATTENTION_NORM.named("#.attn_norm"),
        sliding_kernel("#.attn.k_sconv", "#.attn_k_conv"),
        sliding_kernel("#.attn.v_sconv", "#.attn_v_conv"),
    ],
);

/// A checkpoint has the tap for the newest token first.
const fn full_kernel(source: &'static str, target: &'static str) -> Rule {
    const OLDEST_FIRST: Operation =
        Reorder(0, |config, _| Ok((0..config.dim(KERNEL)?).rev().collect()));
    exact(source, target, &[KERNEL, KEY_VALUE]).with(&[OLDEST_FIRST, Transpose]).bare()
}

const TAPS: &[Dim] = &[Product(&[KEY_HEADS, KERNEL]), Hidden];
const FULL_LAYERS: &[Rule] = &only(
    |config, layer| Ok((!slides(config, layer)?).into()),
    [
        rule("#.q_input_norm", "#.attn_q_inp_norm", &[Hidden]),
        rule("#.k_input_norm", "#.attn_k_inp_norm", &[Hidden]),
        rule("#.v_input_norm", "#.attn_v_inp_norm", &[Hidden]),
        full_kernel("#.attn.k_sconv.static_w", "#.attn_k_conv"),
        full_kernel("#.attn.v_sconv.static_w", "#.attn_v_conv"),
        rule("#.attn.k_sconv.weight_proj", "#.attn_k_conv_proj", TAPS).bare(),
        rule("#.attn.v_sconv.weight_proj", "#.attn_v_conv_proj", TAPS).bare(),
    ],
);

/// The first layer has nothing to mix, so these start at the second.
const ATTENTION_QUERIES: Series = Series {
    count: Computed(|config, _| Ok(config.layers()? - 1)),
    names: |_, at| Ok([format!("attn_res.attn_queries.{at}"), format!("blk.{}", at + 1)]),
};
const FFN_QUERIES: Series = Series {
    count: Computed(|config, _| config.layers()),
    names: |_, at| Ok([format!("attn_res.mlp_queries.{at}"), format!("blk.{at}")]),
};
const ATTENTION_QUERY: Rule =
    Rule { series: Some(&ATTENTION_QUERIES), ..exact("#", "#.attn_res_query", &[Hidden]).bare() };
const QUERIES: &[Rule] = &[
    ATTENTION_QUERY.when(|config, at| Ok(slides(config, at + 1)?.into())),
    ATTENTION_QUERY
        .shaped(&[THREE, Hidden])
        .when(|config, at| Ok((!slides(config, at + 1)?).into())),
    Rule { series: Some(&FFN_QUERIES), ..rule("#", "#.ffn_res_query", &[Hidden]).bare() },
    rule("attn_res.output_query", "output_res_query", &[Hidden]).bare(),
];

const KEYS: &[Key] = &[
    Needed("block_count", "num_hidden_layers"),
    Needed("context_length", "max_position_embeddings"),
    Needed("embedding_length", "hidden_size"),
    Count("vocab_size", PADDED),
    Count("vocab_size_unpadded", "unpadded_vocab_size"),
    PerLayer("attention.head_count", HEADS),
    PerLayer("attention.head_count_kv", KEY_HEADS),
    Count("attention.key_length", "head_dim"),
    Count("attention.value_length", "head_dim"),
    Count("attention.key_length_swa", "swa_head_dim"),
    Count("attention.value_length_swa", "swa_head_dim"),
    Count(WINDOW_KEY, "sliding_window"),
    Count("attention.relative_length", "d_rel"),
    Count("attention.relative_extent", "rel_extent"),
    Count("attention.log_scale_floor", "log_scaling_n_floor"),
    Real("attention.log_scale_alpha", "log_scaling_alpha"),
    Real("attention.qk_clip", "qk_l2_clip_threshold"),
    Real("attention.relative_clip", "rel_l2_clip_threshold"),
    Real("attention.layer_norm_rms_epsilon", "rms_norm_eps"),
    Count("attn_res.block_size", BLOCK),
    Derived("rope.dimension_count", ZERO),
    Count("shortconv.l_cache", "conv_kernel_size"),
    Count("expert_feed_forward_length", "moe_intermediate_size"),
    Real("expert_weights_scale", "route_scale"),
    Real("activation.situ_beta", "mlp_gate_softcap"),
    Real("activation.situ_linear_beta", "mlp_up_softcap"),
    Real("final_logit_softcapping", "final_logit_softcapping"),
];
const FIELDS: &[Field] = &[
    Fixed("scoring_func", r#"["sigmoid"]"#),
    // Only the publisher's own code has these.
    Fixed("attn_res_normalize_values", "[true]"),
    Fixed("n_shared_experts", "[0]"),
    Fixed("final_norm_pre_affine", "[false]"),
    Fixed("pre_norm_pre_affine", "[false]"),
    Fixed("use_value_norm_no_gamma", "[true]"),
    Mapped(&["layer_types", "local_layer_ids", "num_attention_heads", "num_key_value_heads"]),
    Mapped(&["swa_num_attention_heads", "swa_num_key_value_heads"]),
    // The experts have an activation of their own.
    Irrelevant(&["hidden_act"]),
];

pub(super) const INKLING2: Family = Family {
    name: "inkling2",
    classes: &["Inkling2ForCausalLM"],
    wrappers: &[("inkling2", "Inkling2ForConditionalGeneration")],
    text_prefixes: &["model.llm."],
    components: &[Component {
        model_type: "inkling2_text",
        prefix: "model.llm.",
        rules: &[LAYERS, SLIDING_LAYERS, FULL_LAYERS, QUERIES],
        // The output matrix is padded too, so it has a rule.
        head: Head::None,
        unused: &["mtp.", "markov_head", "nextn_predict"],
        spellings: &[
            ("num_local_experts", "n_routed_experts"),
            ("sliding_window", "sliding_window_size"),
        ],
        keys: &[KEYS, EXPERT_KEYS],
        fields: &[COMMON_FIELDS, FIELDS],
        rope: &[],
        complete,
        write,
        ..DECODER
    }],
    tokenizer: &[Capability::PreTokenizerName("inkling2")],
    is_reversible: false,
    ..FAMILY
};

fn complete(config: &mut Config) -> Result<()> {
    let padded = config.dim(Vocabulary)?;
    let tokens = config.settings.size_or("unpadded_vocab_size", padded)?;
    if tokens > padded {
        return Err(bad_setting("unpadded_vocab_size", "this is above vocab_size"));
    }
    for (name, size) in [(PADDED, padded), ("vocab_size", tokens), ("unpadded_vocab_size", tokens)]
    {
        config.settings.set(name, size);
    }
    let local = config.settings.list::<u64>("local_layer_ids")?;
    config.default_list("layer_types", |_, layer| {
        let slides = local.as_ref().map_or(layer % 6 != 5, |local| local.contains(&layer));
        Ok(if slides { "hybrid_sliding" } else { "hybrid" })
    })
}

fn write(config: &Config, keys: &mut KeyWriter, _: &mut Losses) -> Result<()> {
    let sliding = config.each_layer(|layer| slides(config, layer))?;
    keys.set(PATTERN_KEY, Array::from_iter(sliding));
    keys.set(GATING_KEY, SIGMOID);
    Ok(())
}

const fn gate_input(source: &'static str, target: &'static str) -> Rule {
    exact(source, target, &[Setting(RANK), Product(&[TWO, Hidden])]).bare()
}

const fn gate_output(source: &'static str, target: &'static str) -> Rule {
    exact(source, target, &[Hidden, Setting(RANK)]).bare()
}

const LOOPED: Dim =
    Computed(|config, _| Ok(config.dim(Setting(END))?.saturating_sub(config.dim(Setting(START))?)));
const MESSAGE_QUERIES: &[Dim] = &[Product(&[TWO, LOOPED]), Hidden];

/// The gates that let the pass before into a layer's inputs, and the queries that mix that pass.
const LOOP: &[Rule] = &only(
    |config, layer| {
        Ok((config.dim(Setting(START))?..config.dim(Setting(END))?).contains(&layer).into())
    },
    [
        gate_input("#.controllers.attn.down_weight", "#.loop_q_ctrl_down"),
        gate_output("#.controllers.attn.gain_weight", "#.loop_q_ctrl_gain"),
        gate_output("#.controllers.attn.forget_weight", "#.loop_q_ctrl_forget"),
        gate_input("#.controllers.k.down_weight", "#.loop_k_ctrl_down"),
        gate_output("#.controllers.k.gain_weight", "#.loop_k_ctrl_gain"),
        gate_output("#.controllers.k.forget_weight", "#.loop_k_ctrl_forget"),
        gate_input("#.controllers.v.down_weight", "#.loop_v_ctrl_down"),
        gate_output("#.controllers.v.gain_weight", "#.loop_v_ctrl_gain"),
        gate_output("#.controllers.v.forget_weight", "#.loop_v_ctrl_forget"),
        gate_input("#.controllers.mlp.down_weight", "#.loop_ffn_ctrl_down"),
        gate_output("#.controllers.mlp.gain_weight", "#.loop_ffn_ctrl_gain"),
        gate_output("#.controllers.mlp.forget_weight", "#.loop_ffn_ctrl_forget"),
        many(
            &[
                ("middle_cycle_cross_pass_queries", MESSAGE_QUERIES),
                ("middle_cycle_cross_pass_kv_queries", MESSAGE_QUERIES),
            ],
            &[code(&[&[Constant(4), Hidden]], message_queries)],
            &["#.loop_msg_query"],
        )
        .bare()
        .stored_as(Precision::F32),
    ],
);

/// Each layer has two rows of each tensor: for queries and the experts, and for keys and values.
fn message_queries(all: Vec<Tensor>, context: &mut Context) -> Result<Vec<Tensor>> {
    let at = 2 * context.layer.saturating_sub(context.config.dim(Setting(START))?);
    let rows = [(0, at..at + 1), (1, at..at + 2), (0, at + 1..at + 2)];
    let rows = rows.into_iter().map(|(index, rows)| slice(&all[index], 0, rows));
    Ok(vec![join(rows.collect::<Result<_>>()?, 0, &[4, context.config.dim(Hidden)?])?])
}

pub(super) const INKLING2_LOOP: Family = Family {
    name: "inkling2_loop",
    classes: &["Inkling2LoopForCausalLM"],
    wrappers: &[("inkling2_loop", "Inkling2LoopForConditionalGeneration")],
    components: &[Component {
        model_type: "inkling2_loop_text",
        rules: &[LAYERS, SLIDING_LAYERS, FULL_LAYERS, QUERIES, LOOP],
        keys: &[
            KEYS,
            EXPERT_KEYS,
            &[
                Count("loop.start", START),
                Count("loop.end", END),
                Count("loop.count", PASSES),
                Count("loop.gate_rank", RANK),
                Switch("loop.varying", "is_varloop"),
            ],
        ],
        fields: &[COMMON_FIELDS, FIELDS, &[Mapped(&["loop_config"]), SMALL_EPSILON]],
        complete: complete_loop,
        ..INKLING2.components[0]
    }],
    ..INKLING2
};

fn complete_loop(config: &mut Config) -> Result<()> {
    complete(config)?;
    let (layers, settings) = (config.layers()?, &mut config.settings);
    let own = settings.object("loop_config").unwrap_or_default();
    for (name, inner) in
        [(START, "core_start"), (END, "core_end"), (PASSES, "num_passes"), (RANK, "gate_rank")]
    {
        settings.set(name, own.size_or(inner, settings.size(name)?)?);
    }
    // llama.cpp takes a single pass only from a model whose number of passes may vary.
    settings.set("is_varloop", own.is_on("is_varloop") || settings.size(PASSES)? == 1);
    let (start, end, block) = (settings.size(START)?, settings.size(END)?, settings.size(BLOCK)?);
    if start >= end || end > layers || !start.is_multiple_of(block) || !end.is_multiple_of(block) {
        let problem = format!("layers {start} to {end} of {layers} are no whole blocks of {block}");
        return Err(bad_setting(END, problem));
    }
    Ok(())
}
