//! DeepSeek V2 and V3, with their latent attention (MLA), and GLM-4.5, which routes as V3 does.

use super::routing::*;
use super::shared::*;

/// The width of the compressed keys and values.
const LATENT: Dim = Setting("kv_lora_rank");
/// The part of a key that RoPE does not rotate.
const LATENT_KEY: Dim = Setting("qk_nope_head_dim");
const LATENT_VALUE: Dim = Setting("v_head_dim");
const EXPANDED: Dim = Sum(&[LATENT_KEY, LATENT_VALUE]);
const QUERY_LATENT: Dim = Setting("q_lora_rank");
const ROTATED: Dim = Setting("qk_rope_head_dim");
const KEY: Dim = Sum(&[LATENT_KEY, ROTATED]);
const QUERY: Dim = Product(&[Heads, KEY]);
const CACHED: Dim = Sum(&[LATENT, ROTATED]);
const QUERY_LATENT_KEY: &str = "attention.q_lora_rank";
const KEY_SIZE_KEY: &str = "attention.key_length_mla";

/// An MTP layer's own embeddings and head. Without them, it uses the model's.
const MTP_VOCABULARY: &[Rule] = &only(
    |config, layer| Ok(if layer < config.layers()? { Need::Never } else { Need::Optional }),
    [
        rule("#.embed_tokens", "#.nextn.embed_tokens", &[Vocabulary, Hidden]),
        rule("#.shared_head.head", "#.nextn.shared_head_head", &[Vocabulary, Hidden]),
    ],
);

const PLAIN_QUERY: &[Rule] = &only(
    |config, _| Ok((!config.settings.is_on("q_lora_rank")).into()),
    [Q.shaped(&[QUERY, Hidden])],
);
const LATENT_QUERY: &[Rule] = &only(
    |config, _| Ok(config.settings.is_on("q_lora_rank").into()),
    [
        rule("#.self_attn.q_a_proj", "#.attn_q_a", &[QUERY_LATENT, Hidden]),
        rule("#.self_attn.q_a_layernorm", "#.attn_q_a_norm", &[QUERY_LATENT]),
        rule("#.self_attn.q_b_proj", "#.attn_q_b", &[QUERY, QUERY_LATENT]),
    ],
);
const LATENT_ATTENTION: &[Rule] = &[
    rule("#.self_attn.kv_a_proj_with_mqa", "#.attn_kv_a_mqa", &[CACHED, Hidden]),
    rule("#.self_attn.kv_a_layernorm", "#.attn_kv_a_norm", &[LATENT]),
    // It expands the latent into each head's key, then its value.
    many(
        &[("#.self_attn.kv_b_proj", &[Product(&[Heads, EXPANDED]), LATENT])],
        &[
            Reshape(&[Heads, EXPANDED, LATENT]),
            Split(1, &[LATENT_KEY, LATENT_VALUE]),
            On(0, &Transpose),
        ],
        &["#.attn_k_b", "#.attn_v_b"],
    ),
    O.shaped(&[Hidden, Product(&[Heads, LATENT_VALUE])]),
];

/// llama.cpp caches the latent as one key head, which serves as the value too.
const LATENT_KEYS: &[Key] = &[
    Derived("attention.head_count_kv", ONE),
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
const EVERY_LAYER: Field = Fixed("moe_layer_freq", "[1]");
/// MLA has its own sizes for these.
const LATENT_HEADS: Field = Irrelevant(&["head_dim", "num_key_value_heads"]);
/// The tensors say how many there are.
const MTP_COUNT: Field = Irrelevant(&["num_nextn_predict_layers"]);

pub(super) const DEEPSEEK_V2: Family = Family {
    name: "deepseek2",
    classes: &["DeepseekV2ForCausalLM"],
    components: &[Component {
        model_type: "deepseek_v2",
        rules: &[FRAME, PLAIN_QUERY, LATENT_QUERY, LATENT_ATTENTION, DENSE, ROUTED, SHARED_EXPERTS],
        spellings: &[("num_local_experts", "n_routed_experts")],
        keys: &[SIZE_KEYS, LATENT_KEYS, EXPERT_KEYS, ROUTING_KEYS],
        fields: &[
            COMMON_FIELDS,
            DECODER_FIELDS,
            &[
                SILU,
                EVERY_LAYER,
                Fixed("scoring_func", r#"["softmax"]"#),
                Fixed("norm_topk_prob", "[false]"),
                Mapped(&["topk_method", "n_group", "topk_group", "qk_nope_head_dim"]),
                LATENT_HEADS,
            ],
        ],
        rope: &[Rope::Yarn, Rope::YarnForMla],
        assumed: r#"{"first_k_dense_replace": 0, "routed_scaling_factor": 1.0}"#,
        complete: |config| {
            config.settings.set("head_dim", config.dim(ROTATED)?);
            Ok(())
        },
        write: write_v2,
        read: read_v2,
        ..DECODER
    }],
    ..FAMILY
};

pub(super) const DEEPSEEK_V3: Family = Family {
    classes: &["DeepseekV3ForCausalLM"],
    components: &[Component {
        model_type: "deepseek_v3",
        rules: &[
            FRAME,
            PLAIN_QUERY,
            LATENT_QUERY,
            LATENT_ATTENTION,
            DENSE,
            ROUTED,
            SHARED_EXPERTS,
            ROUTER_BIAS,
        ],
        fields: &[
            COMMON_FIELDS,
            DECODER_FIELDS,
            &[
                SILU,
                EVERY_LAYER,
                Fixed("scoring_func", r#"["sigmoid"]"#),
                Fixed("topk_method", r#"["noaux_tc"]"#),
                Fixed("rope_interleave", "[true]"),
                Mapped(&["norm_topk_prob", "n_group", "topk_group", "qk_nope_head_dim"]),
                LATENT_HEADS,
                MTP_COUNT,
            ],
        ],
        mtp: Mtp::Dropped,
        write: |config, keys, losses| {
            write_query_latent(config, keys, losses)?;
            write_routing(config, keys, SIGMOID, true)
        },
        read: |_, keys, config| {
            read_latent(keys, config)?;
            read_routing(keys, config, SIGMOID)
        },
        ..DEEPSEEK_V2.components[0]
    }],
    matches_keys: |keys| Ok(keys.count(GATING_KEY)? == Some(SIGMOID.into())),
    ..DEEPSEEK_V2
};

pub(super) const GLM4_MOE: Family = Family {
    name: "glm4moe",
    classes: &["Glm4MoeForCausalLM"],
    components: &[Component {
        model_type: "glm4_moe",
        rules: &[
            &[EMBEDDINGS, FINAL_NORM, ATTENTION_NORM, POST_ATTENTION_NORM, O],
            &[
                Q.bias_if("attention_bias"),
                K.bias_if("attention_bias"),
                V.bias_if("attention_bias"),
            ],
            &only(|_, _| Ok(Need::If("use_qk_norm")), [Q_NORM, K_NORM]),
            DENSE,
            ROUTED,
            SHARED_EXPERTS,
            ROUTER_BIAS,
            &MTP,
            MTP_VOCABULARY,
        ],
        spellings: DEEPSEEK_V2.components[0].spellings,
        keys: &[
            SIZE_KEYS,
            DECODER_KEYS,
            EXPERT_KEYS,
            ROUTING_KEYS,
            &[Derived("rope.dimension_count", Rotary)],
        ],
        fields: &[
            COMMON_FIELDS,
            DECODER_FIELDS,
            &[SILU, Mapped(&["norm_topk_prob", "n_group", "topk_group", "use_qk_norm"]), MTP_COUNT],
        ],
        rope: &[Rope::Linear, Rope::Yarn, Rope::Partial],
        mtp: Mtp::Appended,
        assumed: DEEPSEEK_V2.components[0].assumed,
        write: |config, keys, _| {
            keys.set(NORM_KEY, false);
            write_routing(config, keys, SIGMOID, true)
        },
        read: |_, keys, config| read_routing(keys, config, SIGMOID),
        ..DECODER
    }],
    tokenizer: &[
        Capability::PreTokenizerName("glm4"),
        Capability::Role("bos", "[gMASK]"),
        Capability::Role("eot", "<|user|>"),
        Capability::Role("unknown", "<|endoftext|>"),
        Capability::Role("eom", "<|observation|>"),
    ],
    ..FAMILY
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
    let rotated = config.dim(ROTATED)?;
    let Some(key_size) = keys.count(KEY_SIZE_KEY)? else {
        let message = "files from before this key, which have attn_kv_b, are not mapped back";
        return Err(keys.refusal(KEY_SIZE_KEY, message));
    };
    config.settings.set("qk_nope_head_dim", key_size.saturating_sub(rotated));
    config.settings.set("head_dim", rotated);
    config.settings.set("num_key_value_heads", config.dim(Heads)?);
    config.settings.set("q_lora_rank", keys.count(QUERY_LATENT_KEY)?.filter(|&rank| rank > 0));
    Ok(())
}
