//! DeepSeek V4: a short window, compressed keys for what lies before it, and hyper-connections.
//!
//! The rules have the publisher's names, which `save_pretrained` restores only in part.

use super::deepseek::*;
use super::dsa::*;
use super::hyper_connections::*;
use super::mla::QUERY_LATENT;
use super::routing::*;
use super::shared::*;
use crate::arch::slice;
use crate::error::Error;
use crate::model::{Settings, Type};

/// For each layer, how many tokens make one compressed key. Zero stands for no compression.
const RATIOS: &str = "compress_ratios";
/// Layers with this ratio have an indexer, and their groups of tokens overlap.
const INDEXED_RATIO: u64 = 4;
const HEAVY_RATIO: u64 = 128;
const SQRT_SOFTPLUS: u64 = 4;

const RATIO: Dim = Computed(ratio);
const OVERLAP: Dim =
    Computed(|config, layer| Ok(if ratio(config, layer)? == INDEXED_RATIO { 2 } else { 1 }));
const COMPRESSED: Dim = Product(&[OVERLAP, HeadSize]);
const INDEXED: Dim = Product(&[TWO, INDEX_HEAD]);
const OUTPUT_LATENT: Dim = Product(&[Setting("o_groups"), Setting("o_lora_rank")]);
const OUTPUT_GROUP: Dim = Quotient(&[Query, Setting("o_groups")]);

const ATTENTION: &[Rule] = &[
    ATTENTION_NORM.named("#.attn_norm"),
    rule("#.attn.wq_a", "#.attn_q_a", &[QUERY_LATENT, Hidden]),
    rule("#.attn.q_norm", "#.attn_q_a_norm", &[QUERY_LATENT]),
    rule("#.attn.wq_b", "#.attn_q_b", &[Query, QUERY_LATENT]),
    rule("#.attn.wkv", "#.attn_kv", &[HeadSize, Hidden]),
    rule("#.attn.kv_norm", "#.attn_kv_a_norm", &[HeadSize]),
    rule("#.attn.attn_sink", "#.attn_sinks", &[Heads]).bare(),
    rule("#.attn.wo_a", "#.attn_output_a", &[OUTPUT_LATENT, OUTPUT_GROUP]),
    rule("#.attn.wo_b", "#.attn_output_b", &[Hidden, OUTPUT_LATENT]),
];
const COMPRESSOR: &[Rule] = &only(
    |config, layer| Ok((ratio(config, layer)? > 0).into()),
    [
        rule("#.attn.compressor.wkv", "#.attn_compressor_kv", &[COMPRESSED, Hidden]),
        rule("#.attn.compressor.wgate", "#.attn_compressor_gate", &[COMPRESSED, Hidden]),
        rule("#.attn.compressor.norm", "#.attn_compressor_norm", &[HeadSize]),
        rule("#.attn.compressor.ape", "#.attn_compressor_ape", &[RATIO, COMPRESSED])
            .bare()
            .stored_as(Precision::F32),
    ],
);
const COMPRESSING_INDEXER: &[Rule] = &only(
    |config, layer| Ok((ratio(config, layer)? == INDEXED_RATIO).into()),
    [
        INDEXER[0].named("#.attn.indexer.wq_b"),
        INDEXER[3].named("#.attn.indexer.weights_proj"),
        rule("#.attn.indexer.compressor.wkv", "#.indexer_compressor_kv", &[INDEXED, Hidden]),
        rule("#.attn.indexer.compressor.wgate", "#.indexer_compressor_gate", &[INDEXED, Hidden]),
        rule("#.attn.indexer.compressor.norm", "#.indexer_compressor_norm", &[INDEX_HEAD]),
        rule("#.attn.indexer.compressor.ape", "#.indexer_compressor_ape", &[RATIO, INDEXED])
            .bare()
            .stored_as(Precision::F32),
    ],
);

/// In the first layers, a table gives each token its experts.
const TABLE: &[Dim] = &[Vocabulary, Setting("num_experts_per_tok")];
const EXPERTS: &[Rule] = &[
    FFN_NORM.named("#.ffn_norm"),
    ROUTER.named("#.ffn.gate"),
    rule("#.ffn.gate.tid2eid", "#.ffn_gate_tid2eid", TABLE)
        .with(&[code(&[TABLE], |tables, _| tables.iter().map(narrowed).collect())])
        .bare()
        .when(|config, layer| Ok(is_hashed(config, layer)?.into())),
    rule("#.ffn.gate.bias", "#.exp_probs_b.bias", &[Experts])
        .whole()
        .when(|config, layer| Ok((!is_hashed(config, layer)?).into())),
    // A model that sees has a bias beside each table, and never uses it.
    many(&[("#.ffn.gate.bias", &[Experts])], &[code(&[], |_, _| Ok(Vec::new()))], &[])
        .whole()
        .when(|config, layer| {
            Ok(if is_hashed(config, layer)? { Need::Optional } else { Need::Never })
        }),
    rule("#.ffn.gate.bias_vl", "#.exp_probs_b_vl.bias", &[Experts]).whole().optional(),
    GATE_EXPERTS.named("#.ffn.experts.@.w1"),
    DOWN_EXPERTS.named("#.ffn.experts.@.w2"),
    UP_EXPERTS.named("#.ffn.experts.@.w3"),
    FUSED_GATE_AND_UP.named("#.ffn.experts.gate_up_proj").alternative(|_| true),
    FUSED_DOWN.named("#.ffn.experts.down_proj").alternative(|_| true),
    rule("#.ffn.shared_experts.w1", "#.ffn_gate_shexp", &[SHARED, Hidden]),
    rule("#.ffn.shared_experts.w2", "#.ffn_down_shexp", &[Hidden, SHARED]),
    rule("#.ffn.shared_experts.w3", "#.ffn_up_shexp", &[SHARED, Hidden]),
];

/// From transformers' names. Each applies to the result of those before it.
const RENAMES: &[(&str, &str)] = &[
    ("embed_tokens.", "embed."),
    ("lm_head.", "head."),
    ("hc_head.hc_", "hc_head_"),
    (".attn_hc.", ".hc_attn_"),
    (".ffn_hc.", ".hc_ffn_"),
    (".input_layernorm.", ".attn_norm."),
    (".post_attention_layernorm.", ".ffn_norm."),
    (".self_attn.", ".attn."),
    (".mlp.", ".ffn."),
    (".compressor.indexer.scorer.", ".indexer."),
    (".compressor.indexer.q_b_proj.", ".indexer.wq_b."),
    (".compressor.indexer.", ".indexer.compressor."),
    (".compressor.kv_norm.", ".compressor.norm."),
    (".compressor.gate_proj.", ".compressor.wgate."),
    (".position_bias", ".ape"),
    (".attn.norm.", ".attn.kv_norm."),
    (".sinks", ".attn_sink"),
    (".q_a_norm.", ".q_norm."),
    (".q_a_proj.", ".wq_a."),
    (".q_b_proj.", ".wq_b."),
    (".kv_proj.", ".wkv."),
    (".o_a_proj.", ".wo_a."),
    (".o_b_proj.", ".wo_b."),
    (".e_score_correction_bias", ".bias"),
    (".shared_experts.gate_proj.", ".shared_experts.w1."),
    (".shared_experts.down_proj.", ".shared_experts.w2."),
    (".shared_experts.up_proj.", ".shared_experts.w3."),
];

pub(super) const DEEPSEEK_V4: Family = Family {
    name: "deepseek4",
    classes: &["DeepseekV4ForCausalLM"],
    towers: &["vision.", "aligner.", "image_"],
    components: &[Component {
        model_type: "deepseek_v4",
        outside: &["head"],
        rules: &[
            &[EMBEDDINGS.named("embed"), FINAL_NORM],
            STREAM_HEAD,
            &MHC,
            ATTENTION,
            COMPRESSOR,
            COMPRESSING_INDEXER,
            EXPERTS,
            &[many(&[], &[code(&[], note_missing_template)], &[])],
        ],
        head: Head::Always,
        renames: RENAMES,
        // llama.cpp reads them only from a file of their own.
        unused: &["mtp."],
        spellings: DEEPSEEK_V2.components[0].spellings,
        keys: &[
            SIZE_KEYS,
            DECODER_KEYS,
            EXPERT_KEYS,
            ROUTING_KEYS,
            INDEXER_KEYS,
            STREAM_KEYS,
            &[
                SINKHORN_KEY,
                Flag(NORM_KEY, true),
                Derived(GATING_KEY, Constant(SQRT_SOFTPLUS)),
                Derived("rope.dimension_count", Rotary),
                Derived("embedding_length_out", ALL_STREAMS),
                Derived(WINDOW_KEY, Setting("sliding_window")),
                Count("hash_layer_count", "num_hash_layers"),
                Count("attention.q_lora_rank", "q_lora_rank"),
                Count("attention.output_group_count", "o_groups"),
                Count("attention.output_lora_rank", "o_lora_rank"),
                Counts("attention.compress_ratios", RATIOS),
                Real("attention.compress_rope_freq_base", "compress_rope_theta"),
            ],
        ],
        fields: &[
            COMMON_FIELDS,
            DECODER_FIELDS,
            &[
                SILU,
                MTP_COUNT,
                Mapped(&["layer_types", MLP_TYPES, "qk_rope_head_dim"]),
                Mapped(&["sliding_window", "swiglu_limit"]),
                Fixed("scoring_func", r#"["sqrtsoftplus"]"#),
                Fixed("topk_method", r#"["noaux_tc"]"#),
                Fixed("attention_factor", "[1]"),
                Fixed("compress_rate_csa", "[4]"),
                Fixed("compress_rate_hca", "[128]"),
                Fixed(
                    "compress_rates",
                    r#"[{"compressed_sparse_attention": 4, "heavily_compressed_attention": 128}]"#,
                ),
                // The model always normalizes.
                Irrelevant(&["norm_topk_prob"]),
            ],
        ],
        rope: &[Rope::Yarn, Rope::Partial],
        complete,
        write: |config, keys, _| write_clamps(config, keys, &CLAMP_KEYS),
        ..DECODER
    }],
    is_reversible: false,
    ..FAMILY
};

fn ratio(config: &Config, layer: u64) -> Result<u64> {
    let ratio = config.of_layer(RATIOS, layer)?.as_u64();
    let ratio = ratio.filter(|ratio| [0, INDEXED_RATIO, HEAVY_RATIO].contains(ratio));
    ratio.ok_or_else(|| bad_setting(RATIOS, "each entry must be 0, 4 or 128"))
}

fn is_hashed(config: &Config, layer: u64) -> Result<bool> {
    Ok(layer < config.settings.count_or_zero("num_hash_layers")?)
}

/// A table of experts as `i32`. Each number is all in the low half of its `i64`.
fn narrowed(table: &Tensor) -> Result<Tensor> {
    match table.dtype {
        Type::I32 => Ok(table.clone()),
        Type::I64 => {
            let words = table.data()?.clone().with_dtype(Type::I32);
            let halves = Tensor::dense(table.name(), vec![table.elements(), 2, 1], words);
            slice(&halves, 1, 0..1)?.reshaped(&table.shape)
        }
        other => {
            let message = format!("it holds {other} values, not the numbers of experts");
            Err(Error::unsupported("arch.packed", message).in_tensor(table.name()))
        }
    }
}

/// The publisher formats chats with a script, and llama.cpp falls back on a format not the model's.
fn note_missing_template(_: Vec<Tensor>, context: &mut Context) -> Result<Vec<Tensor>> {
    let settings = Settings::read(context.model, "tokenizer_config.json")?;
    let has_file = context.model.side_files.iter().any(|it| it.name().contains("chat_template"));
    if !has_file && settings.get("chat_template").is_none() {
        let note = "there is no chat template: for chats, give llama.cpp its own template file, \
                    models/templates/deepseek-ai-DeepSeek-V4.jinja";
        context.losses.notes.push(note);
    }
    Ok(Vec::new())
}

/// Gives a config that transformers has saved the publisher's settings.
fn complete(config: &mut Config) -> Result<()> {
    require_four_streams(config)?;
    config.settings.set("num_key_value_heads", 1);
    if let Some(kinds) = config.settings.list::<String>("layer_types")? {
        let ratios = kinds.iter().map(|kind| match kind.as_str() {
            SLIDING => Ok(0),
            "compressed_sparse_attention" => Ok(INDEXED_RATIO),
            "heavily_compressed_attention" => Ok(HEAVY_RATIO),
            _ => Err(bad_setting("layer_types", format!("'{kind}' is no kind of this model's"))),
        });
        config.settings.set(RATIOS, ratios.collect::<Result<Vec<_>>>()?);
    }
    config.default_list(RATIOS, |_, layer| {
        Ok(if layer > 2 && layer % 2 == 1 { INDEXED_RATIO } else { HEAVY_RATIO })
    })?;
    let hashed = match config.settings.list::<String>(MLP_TYPES)? {
        Some(kinds) => kinds.iter().take_while(|kind| *kind == "hash_moe").count() as u64,
        None => config.settings.count("num_hash_layers")?.map_or(3, u64::from),
    };
    config.settings.set("num_hash_layers", hashed);
    complete_rope(config)
}

/// Layers that compress have a base of their own, and only they are scaled. GGUF's usual keys have
/// that scaling, with the other layers' base.
fn complete_rope(config: &mut Config) -> Result<()> {
    // The class derives its default from the settings at the top.
    if config.settings.get("rope_parameters") == config.defaults.get("rope_parameters") {
        config.settings.0.shift_remove("rope_parameters");
    }
    let mut scaling = config.rope();
    let usual_share = match config.settings.real("qk_rope_head_dim")? {
        Some(rotated) => rotated / config.dim(HeadSize)? as f64,
        None => 0.125,
    };
    let settings = &mut config.settings;
    let mut share = settings.real("partial_rotary_factor")?.unwrap_or(usual_share);
    let is_scaled = |rope: &Settings| rope.text("rope_type").is_some_and(|kind| kind != "default");
    if let Some((main, compress)) = scaling.object("main").zip(scaling.object("compress")) {
        let shares = [&main, &compress].map(|rope| rope.get("partial_rotary_factor"));
        let has_gain = is_scaled(&compress) && compress.get("attention_factor").is_none();
        if is_scaled(&main) || has_gain || shares[0] != shares[1] {
            return Err(bad_setting("rope_parameters", "llama.cpp has no such pair of RoPEs"));
        }
        share = main.real("partial_rotary_factor")?.unwrap_or(share);
        settings.set("rope_theta", main.number("rope_theta")?);
        settings.set("compress_rope_theta", compress.number("rope_theta")?);
        scaling = compress;
    }
    // This YaRN does not raise attention, and llama.cpp reads no key that would.
    settings.set("attention_factor", scaling.get("attention_factor").cloned());
    for name in ["rope_theta", "attention_factor", "mscale", "mscale_all_dim"] {
        scaling.0.shift_remove(name);
    }
    scaling.set("partial_rotary_factor", share);
    settings.0.shift_remove("rope_scaling");
    settings.set("rope_parameters", scaling.0);
    Ok(())
}
