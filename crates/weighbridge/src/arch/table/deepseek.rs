//! DeepSeek V2 and V3, with their latent attention, and GLM-4.5, which routes as V3 does.

use super::shared::*;
use crate::arch::config::{Config, bad_setting};
use crate::arch::dim::Dim::{
    self, ExpertFeedForward, Experts, Heads, Hidden, Product, Rotary, Setting, Sum, Vocabulary,
};
use crate::arch::drafts;
use crate::arch::family::Key::{Count, Derived, Real};
use crate::arch::family::{Drafts, Family, Key, Rope};
use crate::arch::heads::{LATENT, LATENT_KEY, LATENT_VALUE};
use crate::arch::keys::{KeyReader, KeyWriter};
use crate::arch::row::{Change, Need, Row, only, row};
use crate::error::Result;
use crate::model::{Losses, Model, Value};
use crate::tokenizer::Capability;

const QUERY_LATENT: Dim = Setting("q_lora_rank");
const TURNED: Dim = Setting("qk_rope_head_dim");
const KEY: Dim = Sum(&[LATENT_KEY, TURNED]);
const QUERY: Dim = Product(&[Heads, KEY]);
const CACHED: Dim = Sum(&[LATENT, TURNED]);
const SHARED: Dim = Product(&[ExpertFeedForward, Setting("n_shared_experts")]);

const GATING_KEY: &str = "expert_gating_func";
const SOFTMAX: u32 = 1;
const SIGMOID: u32 = 2;
const NORM_KEY: &str = "expert_weights_norm";
const GROUPS_KEY: &str = "expert_group_count";
const USED_GROUPS_KEY: &str = "expert_group_used_count";
const QUERY_LATENT_KEY: &str = "attention.q_lora_rank";
const KEY_SIZE_KEY: &str = "attention.key_length_mla";

fn is_routed(config: &Config, layer: u64) -> Result<bool> {
    Ok(layer >= config.settings.count("first_k_dense_replace")?.map_or(0, u64::from))
}

const DENSE: &[Row] =
    &only(|config, layer| Ok((!is_routed(config, layer)?).into()), [GATE, UP, DOWN]);
const ROUTED: &[Row] = &only(|config, layer| Ok(is_routed(config, layer)?.into()), ROUTED_EXPERTS);
const SHARED_EXPERTS: &[Row] = &only(
    |config, layer| {
        Ok((is_routed(config, layer)? && config.settings.is_on("n_shared_experts")).into())
    },
    [
        row("layers.#.mlp.shared_experts.gate_proj", "blk.#.ffn_gate_shexp", &[SHARED, Hidden]),
        row("layers.#.mlp.shared_experts.up_proj", "blk.#.ffn_up_shexp", &[SHARED, Hidden]),
        row("layers.#.mlp.shared_experts.down_proj", "blk.#.ffn_down_shexp", &[Hidden, SHARED]),
    ],
);
const ROUTER_BIAS: &[Row] = &only(
    |config, layer| Ok(is_routed(config, layer)?.into()),
    [row("layers.#.mlp.gate.e_score_correction_bias", "blk.#.exp_probs_b.bias", &[Experts])
        .whole()],
);

const PLAIN_QUERY: &[Row] = &only(
    |config, _| Ok((!config.settings.is_on("q_lora_rank")).into()),
    [Row { shape: &[QUERY, Hidden], ..Q }],
);
const LATENT_QUERY: &[Row] = &only(
    |config, _| Ok(config.settings.is_on("q_lora_rank").into()),
    [
        row("layers.#.self_attn.q_a_proj", "blk.#.attn_q_a", &[QUERY_LATENT, Hidden]),
        row("layers.#.self_attn.q_a_layernorm", "blk.#.attn_q_a_norm", &[QUERY_LATENT]),
        row("layers.#.self_attn.q_b_proj", "blk.#.attn_q_b", &[QUERY, QUERY_LATENT]),
    ],
);
const LATENT_ATTENTION: &[Row] = &[
    row("layers.#.self_attn.kv_a_proj_with_mqa", "blk.#.attn_kv_a_mqa", &[CACHED, Hidden]),
    row("layers.#.self_attn.kv_a_layernorm", "blk.#.attn_kv_a_norm", &[LATENT]),
    row("layers.#.self_attn.kv_b_proj", "blk.#.attn_k_b", &[Heads, LATENT, LATENT_KEY])
        .change(Change::LatentKeys),
    row("layers.#.self_attn.kv_b_proj", "blk.#.attn_v_b", &[Heads, LATENT_VALUE, LATENT])
        .change(Change::LatentValues),
    Row { shape: &[Hidden, Product(&[Heads, LATENT_VALUE])], ..O },
];

const ROUTING_KEYS: &[Key] = &[
    Count("leading_dense_block_count", "first_k_dense_replace"),
    Count("expert_feed_forward_length", "moe_intermediate_size"),
    Count("expert_shared_count", "n_shared_experts"),
    Real("expert_weights_scale", "routed_scaling_factor"),
];
/// llama.cpp caches the latent as one key head, which serves as the value too.
const LATENT_KEYS: &[Key] = &[
    Derived("attention.head_count_kv", Dim::Constant(1)),
    Derived("attention.key_length", CACHED),
    Derived("attention.value_length", LATENT),
    Derived(KEY_SIZE_KEY, KEY),
    Count("attention.value_length_mla", "v_head_dim"),
    Count("attention.kv_lora_rank", "kv_lora_rank"),
    Count(QUERY_LATENT_KEY, "q_lora_rank"),
    Count("rope.dimension_count", "qk_rope_head_dim"),
    Real("attention.layer_norm_rms_epsilon", "rms_norm_eps"),
    Derived("vocab_size", Vocabulary),
];
const EVERY_LAYER: (&str, &str) = ("moe_layer_freq", "[1]");

pub(super) const DEEPSEEK_V2: Family = Family {
    name: "deepseek2",
    model_type: "deepseek_v2",
    classes: &["DeepseekV2ForCausalLM"],
    defaults: r#"{"vocab_size": 102400, "hidden_size": 4096, "intermediate_size": 11008,
        "num_hidden_layers": 32, "num_attention_heads": 32, "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-6, "first_k_dense_replace": 0, "kv_lora_rank": 512, "q_lora_rank": 1536,
        "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128,
        "num_local_experts": 64, "n_shared_experts": 2, "moe_intermediate_size": 1407,
        "routed_scaling_factor": 1.0, "topk_method": "greedy"}"#,
    spellings: &[("num_local_experts", "n_routed_experts")],
    tensors: &[FRAME, PLAIN_QUERY, LATENT_QUERY, LATENT_ATTENTION, DENSE, ROUTED, SHARED_EXPERTS],
    keys: &[SIZE_KEYS, LATENT_KEYS, EXPERT_KEYS, ROUTING_KEYS],
    fixed: &[SILU, EVERY_LAYER, ("scoring_func", r#"["softmax"]"#), ("norm_topk_prob", "[false]")],
    rope: Rope::Latent,
    assumed: r#"{"first_k_dense_replace": 0, "routed_scaling_factor": 1.0}"#,
    complete: |config| {
        config.settings.set("head_dim", config.dim(TURNED)?);
        Ok(())
    },
    write: write_v2,
    read: read_v2,
    ..DECODER
};

pub(super) const DEEPSEEK_V3: Family = Family {
    model_type: "deepseek_v3",
    classes: &["DeepseekV3ForCausalLM"],
    defaults: r#"{"vocab_size": 129280, "hidden_size": 7168, "intermediate_size": 18432,
        "num_hidden_layers": 61, "num_attention_heads": 128, "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-6, "first_k_dense_replace": 3, "kv_lora_rank": 512, "q_lora_rank": 1536,
        "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128,
        "num_local_experts": 256, "num_experts_per_tok": 8, "n_shared_experts": 1,
        "moe_intermediate_size": 2048, "routed_scaling_factor": 2.5, "n_group": 8, "topk_group": 4,
        "norm_topk_prob": true}"#,
    tensors: &[
        FRAME,
        PLAIN_QUERY,
        LATENT_QUERY,
        LATENT_ATTENTION,
        DENSE,
        ROUTED,
        SHARED_EXPERTS,
        ROUTER_BIAS,
    ],
    fixed: &[
        SILU,
        EVERY_LAYER,
        ("scoring_func", r#"["sigmoid"]"#),
        ("topk_method", r#"["noaux_tc"]"#),
        ("rope_interleave", "[true]"),
    ],
    drafts: Drafts::LeftOut,
    has_mark: |keys| Ok(keys.count(GATING_KEY)? == Some(SIGMOID.into())),
    write: |config, keys, losses| {
        write_query_latent(config, keys, losses)?;
        write_routing(config, keys, SIGMOID, true)
    },
    read: |_, keys, config| {
        read_latent(keys, config)?;
        read_routing(keys, config, SIGMOID)
    },
    ..DEEPSEEK_V2
};

pub(super) const GLM4_MOE: Family = Family {
    name: "glm4moe",
    model_type: "glm4_moe",
    classes: &["Glm4MoeForCausalLM"],
    defaults: r#"{"vocab_size": 151552, "hidden_size": 4096, "intermediate_size": 10944,
        "num_hidden_layers": 46, "num_attention_heads": 96, "num_key_value_heads": 8,
        "max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "partial_rotary_factor": 0.5,
        "first_k_dense_replace": 1, "num_local_experts": 128, "num_experts_per_tok": 8,
        "n_shared_experts": 1, "moe_intermediate_size": 1408, "routed_scaling_factor": 1.0,
        "n_group": 1, "topk_group": 1, "norm_topk_prob": true}"#,
    spellings: DEEPSEEK_V2.spellings,
    tensors: &[
        &[EMBEDDINGS, FINAL_NORM, ATTENTION_NORM, POST_ATTENTION_NORM, O],
        &[Q.bias_if("attention_bias"), K.bias_if("attention_bias"), V.bias_if("attention_bias")],
        &only(|_, _| Ok(Need::If("use_qk_norm")), [Q_NORM, K_NORM]),
        DENSE,
        ROUTED,
        SHARED_EXPERTS,
        ROUTER_BIAS,
        drafts::ROWS,
        drafts::VOCABULARY_ROWS,
    ],
    keys: &[
        SIZE_KEYS,
        DECODER_KEYS,
        EXPERT_KEYS,
        ROUTING_KEYS,
        &[Derived("rope.dimension_count", Rotary)],
    ],
    rope: Rope::Partial,
    drafts: Drafts::Appended,
    tokenizer: &[
        Capability::PreTokenizerName("glm4"),
        Capability::Role("bos", "[gMASK]"),
        Capability::Role("eot", "<|user|>"),
        Capability::Role("unknown", "<|endoftext|>"),
        Capability::Role("eom", "<|observation|>"),
    ],
    assumed: DEEPSEEK_V2.assumed,
    write: |config, keys, _| {
        keys.set(NORM_KEY, false);
        write_routing(config, keys, SIGMOID, true)
    },
    read: |_, keys, config| read_routing(keys, config, SIGMOID),
    ..DECODER
};

fn write_v2(config: &Config, keys: &mut KeyWriter, losses: &mut Losses) -> Result<()> {
    write_query_latent(config, keys, losses)?;
    let is_grouped = config.settings.text("topk_method").is_some_and(|method| method != "greedy");
    if is_grouped && excludes_groups(config)? {
        let effect = "llama.cpp ranks a group of experts by its two best, not by its best";
        losses.lose("topk_method", effect);
    }
    write_routing(config, keys, SOFTMAX, is_grouped)
}

fn read_v2(_: &Model, keys: KeyReader, config: &mut Config) -> Result<()> {
    read_latent(keys, config)?;
    read_routing(keys, config, SOFTMAX)?;
    if config.settings.is_on("norm_topk_prob") {
        return Err(keys.refusal(NORM_KEY, "DeepSeek V2 does not normalize its experts' weights"));
    }
    let method = if excludes_groups(config)? { "group_limited_greedy" } else { "greedy" };
    config.settings.set("topk_method", method);
    Ok(())
}

/// llama.cpp knows the models without a latent query by their depth, and needs the key in others.
fn write_query_latent(config: &Config, keys: &mut KeyWriter, losses: &mut Losses) -> Result<()> {
    let is_lite =
        matches!((config.layers()?, config.dim(Vocabulary)?), (26 | 27, _) | (48, 128_256));
    match (config.settings.is_on("q_lora_rank"), is_lite) {
        (false, false) => keys.set(QUERY_LATENT_KEY, 0_u32),
        (true, true) => {
            losses.lose("q_lora_rank", "at this depth, llama.cpp expects plain queries")
        }
        _ => {}
    }
    Ok(())
}

fn read_latent(keys: KeyReader, config: &mut Config) -> Result<()> {
    let turned = config.dim(TURNED)?;
    let Some(key_size) = keys.count(KEY_SIZE_KEY)? else {
        let message = "files from before this key, which have attn_kv_b, are not mapped back";
        return Err(keys.refusal(KEY_SIZE_KEY, message));
    };
    config.settings.set("qk_nope_head_dim", key_size.saturating_sub(turned));
    config.settings.set("head_dim", turned);
    config.settings.set("num_key_value_heads", config.dim(Heads)?);
    config.settings.set("q_lora_rank", keys.count(QUERY_LATENT_KEY)?.filter(|&rank| rank > 0));
    Ok(())
}

/// Whether a token's experts come from only some of their groups.
fn excludes_groups(config: &Config) -> Result<bool> {
    let groups = config.settings.size_or("n_group", 1)?;
    Ok(config.settings.size_or("topk_group", groups)? < groups)
}

fn write_routing(
    config: &Config,
    keys: &mut KeyWriter,
    gating: u32,
    is_grouped: bool,
) -> Result<()> {
    let settings = &config.settings;
    keys.set_size("expert_used_count", settings.size("num_experts_per_tok")?)?;
    keys.set(GATING_KEY, gating);
    if gating == SIGMOID && settings.is_on("norm_topk_prob") {
        keys.set(NORM_KEY, true);
    }
    let Some(groups) = settings.count("n_group")?.map(u64::from) else { return Ok(()) };
    // llama.cpp applies any groups that it is given, and aborts if none is to be left out.
    if groups == 1 || (is_grouped && excludes_groups(config)?) {
        let experts = config.dim(Experts)?;
        if groups > 1 && (groups == experts || !experts.is_multiple_of(groups)) {
            let problem = format!("{experts} experts do not make {groups} groups of two or more");
            return Err(bad_setting("n_group", problem));
        }
        keys.set_size(GROUPS_KEY, groups)?;
        keys.set_size(USED_GROUPS_KEY, settings.size_or("topk_group", groups)?)?;
    }
    Ok(())
}

fn read_routing(keys: KeyReader, config: &mut Config, gating: u32) -> Result<()> {
    // Zero stands for the architecture's usual function.
    keys.get(GATING_KEY, |own| own.as_u64().filter(|&own| own == 0 || own == u64::from(gating)))?;
    config.settings.set("norm_topk_prob", keys.get(NORM_KEY, Value::as_bool)?.unwrap_or(false));
    config.settings.set("n_group", keys.count(GROUPS_KEY)?.unwrap_or(1).max(1));
    config.settings.set("topk_group", keys.count(USED_GROUPS_KEY)?.unwrap_or(1).max(1));
    Ok(())
}
