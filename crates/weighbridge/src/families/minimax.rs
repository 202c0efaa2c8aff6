//! MiniMax M2, and M3 with its sparse attention.

use super::layer_lists::*;
use super::routing::*;
use super::shared::*;

const ROUTING_FIELDS: &[Field] =
    &[SIGMOID_SCORES, Fixed("use_routing_bias", "[true]"), Fixed("use_qk_norm", "[true]")];
const KEYS: &[Key] = &[
    SIGMOID_GATING,
    Derived("expert_feed_forward_length", ExpertFeedForward),
    Derived("rope.dimension_count", Rotary),
];

pub(super) const MINIMAX_M2: Family = Family {
    name: "minimax-m2",
    classes: &["MiniMaxM2ForCausalLM"],
    components: &[Component {
        model_type: "minimax_m2",
        rules: &[
            FRAME,
            // The norms are over all heads together.
            &[Q, K, V, O, Q_NORM.shaped(&[Query]), K_NORM.shaped(&[KeyValue])],
            &[
                ROUTER.named("#.block_sparse_moe.gate"),
                ROUTER_BIAS[0].named("#.block_sparse_moe.e_score_correction_bias"),
                GATE_EXPERTS.named("#.block_sparse_moe.experts.@.w1"),
                DOWN_EXPERTS.named("#.block_sparse_moe.experts.@.w2"),
                UP_EXPERTS.named("#.block_sparse_moe.experts.@.w3"),
                FUSED_DOWN.named("#.block_sparse_moe.experts.down_proj").alternative(|_| true),
                FUSED_GATE_AND_UP
                    .named("#.block_sparse_moe.experts.gate_up_proj")
                    .alternative(|_| true),
            ],
        ],
        head: Head::Always,
        renames: &[(".mlp.", ".block_sparse_moe.")],
        keys: &[SIZE_KEYS, DECODER_KEYS, EXPERT_KEYS, KEYS],
        fields: &[
            COMMON_FIELDS,
            DECODER_FIELDS,
            ROUTING_FIELDS,
            &[SILU, Fixed("qk_norm_type", r#"["per_layer"]"#), Mapped(&["rotary_dim"])],
        ],
        rope: &[Rope::Linear, Rope::Yarn, Rope::Partial],
        complete: |config| {
            if let (None, Some(rotary)) =
                (config.rope().get("partial_rotary_factor"), config.settings.real("rotary_dim")?)
            {
                config.settings.set("partial_rotary_factor", rotary / config.dim(HeadSize)? as f64);
            }
            Ok(())
        },
        read: |_, keys, config| {
            config.settings.set("rotary_dim", keys.count("rope.dimension_count")?);
            Ok(())
        },
        ..DECODER
    }],
    tokenizer: &[Capability::PreTokenizerName("minimax-m2")],
    ..FAMILY
};

const INDEXED: &str = "indexed_attention";
const INDEX_HEAD: Dim = Setting("index_head_dim");
const INDEX_QUERY: Dim = Product(&[Setting("index_n_heads"), INDEX_HEAD]);
/// Settings, each with its name in the publisher's `sparse_attention_config`.
const SPARSE_SETTINGS: [(&str, &str); 8] = [
    ("index_n_heads", "sparse_num_index_heads"),
    ("index_head_dim", "sparse_index_dim"),
    ("index_block_size", "sparse_block_size"),
    ("index_topk_blocks", "sparse_topk_blocks"),
    ("index_local_blocks", "sparse_local_block"),
    ("sparse_attention_freq", "sparse_attention_freq"),
    ("sparse_init_block", "sparse_init_block"),
    ("sparse_score_type", "sparse_score_type"),
];

/// It chooses the blocks of tokens that a query attends to, so it is kept exact.
const INDEXER: &[Rule] = &only(
    |config, layer| Ok(is_indexed(config, layer)?.into()),
    [
        rule("#.self_attn.indexer.q_proj", "#.indexer.q_proj", &[INDEX_QUERY, Hidden])
            .stored_as(Precision::F32),
        rule("#.self_attn.indexer.k_proj", "#.indexer.k_proj", &[INDEX_HEAD, Hidden])
            .stored_as(Precision::F32),
        rule("#.self_attn.indexer.q_norm", "#.indexer.q_norm", &[INDEX_HEAD]).with(PLUS_ONE),
        rule("#.self_attn.indexer.k_norm", "#.indexer.k_norm", &[INDEX_HEAD]).with(PLUS_ONE),
    ],
);
/// transformers holds the gate and up matrices of every MLP in one.
const FUSED_MLPS: &[Rule] = &[
    many(
        &[("#.mlp.gate_up_proj", &[Product(&[TWO, FeedForward]), Hidden])],
        &[Split(0, &[FeedForward, FeedForward])],
        &["#.ffn_gate", "#.ffn_up"],
    )
    .when(DENSE_LAYERS[0].need)
    .alternative(|_| true),
    many(
        &[("#.mlp.shared_experts.gate_up_proj", &[Product(&[TWO, SHARED]), Hidden])],
        &[Split(0, &[SHARED, SHARED])],
        &["#.ffn_gate_shexp", "#.ffn_up_shexp"],
    )
    .when(if_routed)
    .alternative(|_| true),
];

pub(super) const MINIMAX_M3: Family = Family {
    name: "minimax-m3",
    classes: &["MiniMaxM3VLForCausalLM", "MiniMaxM3SparseForCausalLM"],
    wrappers: &[("minimax_m3_vl", "MiniMaxM3SparseForConditionalGeneration")],
    components: &[Component {
        model_type: "minimax_m3_vl_text",
        rules: &[
            &[EMBEDDINGS, Q, K, V, O, Q_NORM.with(PLUS_ONE), K_NORM.with(PLUS_ONE)],
            &[FINAL_NORM.with(PLUS_ONE), ATTENTION_NORM.with(PLUS_ONE), FFN_NORM.with(PLUS_ONE)],
            INDEXER,
            DENSE,
            ROUTED,
            ROUTER_BIAS,
            SHARED_EXPERTS,
            FUSED_MLPS,
        ],
        head: Head::Always,
        renames: &[
            (".block_sparse_moe.e_score", ".mlp.gate.e_score"),
            (".block_sparse_moe.", ".mlp."),
            (".w1.", ".gate_proj."),
            (".w2.", ".down_proj."),
            (".w3.", ".up_proj."),
            (".self_attn.index_", ".self_attn.indexer."),
        ],
        spellings: &[
            ("moe_intermediate_size", "intermediate_size"),
            ("intermediate_size", "dense_intermediate_size"),
        ],
        keys: &[
            SIZE_KEYS,
            DECODER_KEYS,
            EXPERT_KEYS,
            ROUTING_KEYS,
            KEYS,
            &[
                Flag(NORM_KEY, true),
                Derived("attention.indexer.head_count", Setting("index_n_heads")),
                Derived("attention.indexer.key_length", INDEX_HEAD),
                Derived("attention.indexer.top_k", Setting("index_topk_blocks")),
                Derived("attention.indexer.block_size", Setting("index_block_size")),
                Count("attention.indexer.local_blocks", "index_local_blocks"),
            ],
        ],
        fields: &[
            COMMON_FIELDS,
            DECODER_FIELDS,
            ROUTING_FIELDS,
            &[
                // The class has one activation, and saves it under the name of another.
                Fixed("hidden_act", r#"["swigluoai", "silu"]"#),
                Fixed("swiglu_alpha", "[1.702]"),
                Fixed("swiglu_limit", "[7.0]"),
                Fixed("use_gemma_norm", "[true]"),
                Fixed("sparse_init_block", "[0]"),
                Fixed("sparse_score_type", r#"["max"]"#),
                Mapped(&["index_n_heads", "index_head_dim", "index_topk_blocks"]),
                Mapped(&["index_block_size", "layer_types", "sparse_attention_config"]),
                Mapped(&[MLP_TYPES, "moe_layer_freq", "shared_intermediate_size"]),
                // transformers goes by `partial_rotary_factor` alone.
                Irrelevant(&["rotary_dim"]),
            ],
        ],
        rope: MINIMAX_M2.components[0].rope,
        complete: complete_m3,
        write: write_indexer,
        ..DECODER
    }],
    tokenizer: MINIMAX_M2.tokenizer,
    is_reversible: false,
    ..FAMILY
};

fn is_indexed(config: &Config, layer: u64) -> Result<bool> {
    Ok(!config.attends_fully(layer, INDEXED, 1)?)
}

fn complete_m3(config: &mut Config) -> Result<()> {
    let sparse = config.settings.object("sparse_attention_config").unwrap_or_default();
    for (name, published) in SPARSE_SETTINGS {
        if let Some(value) = sparse.get(published) {
            config.settings.set(name, value.clone());
        }
    }
    list_from_flags(config, "layer_types", "sparse_attention_freq", [FULL, INDEXED])?;
    list_from_flags(config, MLP_TYPES, "moe_layer_freq", ["dense", "sparse"])?;
    let shared = Quotient(&[Setting("shared_intermediate_size"), ExpertFeedForward]);
    config.settings.set("n_shared_experts", config.dim(shared)?);
    count_dense_layers(config, 0)
}

fn write_indexer(config: &Config, keys: &mut KeyWriter, _: &mut Losses) -> Result<()> {
    let indexed = config.each_layer(|layer| is_indexed(config, layer))?;
    if indexed.contains(&true) {
        if config.settings.size("index_n_heads")? != config.key_value_heads()? {
            return Err(bad_setting("index_n_heads", "llama.cpp needs one for each key head"));
        }
        if config.dim(INDEX_HEAD)? < config.dim(Rotary)? {
            return Err(bad_setting("index_head_dim", "this is less than RoPE rotates"));
        }
    }
    keys.set("attention.indexer.types", Array::from_iter(indexed));
    Ok(())
}
