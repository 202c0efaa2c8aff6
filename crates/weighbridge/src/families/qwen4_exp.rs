//! Qwen3.8-Flash-Next: Qwen 3.5's layers between hyper-connections, with an indexer that makes full
//! attention sparse, and one layer that looks up hashed n-grams (PLE, per-layer embeddings).

use super::qwen::{EXPERT_SIZE_KEYS, SHARED_EXPERT};
use super::qwen_vision::QWEN35_VISION;
use super::qwen_vl::QWEN3_VL_WRAPPER;
use super::qwen35::*;
use super::shared::*;
use super::towers::PROJECTOR;
use crate::error::Error;
use crate::model::{Settings, SideFile, Type};

const STREAM_COUNT: Dim = Setting("hc_count");
/// The residual streams side by side.
const STREAMS: Dim = Product(&[STREAM_COUNT, Hidden]);
const RANK: Dim = Setting("hc_lowrank");

const fn stream_norm(source: &'static str, target: &'static str) -> Rule {
    rule(source, target, &[STREAMS]).with(PLUS_ONE)
}
const MIX_DOWN: &[Dim] = &[RANK, STREAMS];
const MIX_UP: &[Dim] = &[STREAMS, RANK];
const INJECTION: &[Dim] = &[STREAM_COUNT, STREAMS];

/// They take the place of all norms between modules.
const HYPER_CONNECTIONS: &[Rule] = &[
    stream_norm("#.attn_hyper_connection.hc_norm", "#.hc_attn_norm"),
    rule("#.attn_hyper_connection.input_mix_weight_down", "#.hc_attn_down", MIX_DOWN),
    rule("#.attn_hyper_connection.input_mix_weight_up", "#.hc_attn_up", MIX_UP),
    rule("#.attn_hyper_connection.block_inject_weight", "#.hc_attn_inject", INJECTION),
    stream_norm("#.mlp_hyper_connection.hc_norm", "#.hc_ffn_norm"),
    rule("#.mlp_hyper_connection.input_mix_weight_down", "#.hc_ffn_down", MIX_DOWN),
    rule("#.mlp_hyper_connection.input_mix_weight_up", "#.hc_ffn_up", MIX_UP),
    rule("#.mlp_hyper_connection.block_inject_weight", "#.hc_ffn_inject", INJECTION),
    stream_norm("hyper_connection_mixer.hc_norm", "output_hc_norm"),
    rule("hyper_connection_mixer.input_mix_weight_down", "output_hc_down", MIX_DOWN),
    rule("hyper_connection_mixer.input_mix_weight_up", "output_hc_up", MIX_UP),
];

const INDEX_KEY: Dim = Setting("indexer_head_dim");
const INDEX_QUERIES: Dim = Product(&[Setting("indexer_n_heads"), INDEX_KEY]);
const INDEX_BLOCK: &str = "indexer_compress_ratio";
const INDEXER: &[Rule] = &only(
    |config, layer| Ok((!is_linear(config, layer)?).into()),
    [
        rule("#.self_attn.indexer.index_qk_proj", "", &[Sum(&[INDEX_QUERIES, INDEX_KEY]), Hidden])
            .with(&[Split(0, &[INDEX_QUERIES, INDEX_KEY])])
            .into_all(&["#.indexer.q_proj", "#.indexer.k_proj"]),
        rule("#.self_attn.indexer.q_layernorm", "#.indexer.q_norm", &[INDEX_KEY]).with(PLUS_ONE),
        rule("#.self_attn.indexer.k_layernorm", "#.indexer.k_norm", &[INDEX_KEY]).with(PLUS_ONE),
    ],
);

const PLE_LAYERS: &str = "ple_layer_ids";
const PLE_KERNEL: Dim = Setting("ple_conv_kernel_size");
const HASHES: Dim = Computed(|config, _| hash_count(config));
const TABLE_WIDTH: Dim = Quotient(&[Hidden, HASHES]);
const TABLE_ROWS: Dim = Computed(|config, _| table_rows(config));
const SHARDS: Dim = Setting("split_ngram_parts");
const TABLE_SHAPE: &[Dim] = &[TABLE_ROWS, TABLE_WIDTH];
const TABLE: Rule =
    rule("#.ple.ple_embedding.ngram_embedding", "per_layer_token_embd", TABLE_SHAPE);

const PLE: &[Rule] = &only(
    |config, layer| Ok((ple_layer(config)? == Some(layer)).into()),
    [
        rule("#.ple.key_proj", "#.ple_key", &[STREAMS, Hidden]),
        rule("#.ple.value_proj", "#.ple_value", &[Hidden, Hidden]),
        stream_norm("#.ple.norm_key", "#.ple_norm_key"),
        stream_norm("#.ple.norm_query", "#.ple_norm_query"),
        stream_norm("#.ple.norm_conv", "#.ple_norm_conv"),
        rule("#.ple.conv1d", "#.ple_conv1d", &[STREAMS, ONE, PLE_KERNEL])
            .with(&[Reshape(&[STREAMS, PLE_KERNEL])]),
        TABLE
            .named("#.ple.ple_embedding.ngram_embedding.shard_@")
            .shaped(&[Quotient(&[TABLE_ROWS, SHARDS]), TABLE_WIDTH])
            .with(&[Stack(SHARDS), Reshape(TABLE_SHAPE)]),
        TABLE.alternative(|_| true),
        many(
            &[
                ("#.ple.ple_embedding.layer_multipliers", &[Setting("ngram_size")]),
                ("#.ple.ple_embedding.ngram_heads_offsets", &[HASHES]),
                ("#.ple.ple_embedding.ngram_heads_vocab_sizes", &[HASHES]),
            ],
            &[code(&[], write_hashing)],
            &[],
        )
        .whole(),
    ],
);

const MTP_LAYER: &[Rule] = &only(
    |config, layer| Ok((layer >= config.layers()?).into()),
    [
        many(
            &[("#.e_proj", &[Hidden, Hidden]), ("#.h_proj", &[Hidden, Hidden])],
            &[Concatenate(1)],
            &["#.nextn.eh_proj"],
        ),
        MTP[1].with(PLUS_ONE),
        stream_norm("#.hnorm", "#.nextn.hnorm"),
        stream_norm("#.mixer.hc_norm", "#.nextn.hc_head_norm"),
        rule("#.mixer.input_mix_weight_down", "#.nextn.hc_head_down", MIX_DOWN),
        rule("#.mixer.input_mix_weight_up", "#.nextn.hc_head_up", MIX_UP),
    ],
);

pub(super) const QWEN4_EXP: Family = Family {
    name: "qwen4exp",
    classes: &["Qwen4ExpForCausalLM"],
    wrappers: &[("qwen4_exp", "Qwen4ExpForConditionalGeneration")],
    components: &[Component {
        model_type: "qwen4_exp_text",
        rules: &[
            &[EMBEDDINGS],
            HYPER_CONNECTIONS,
            FULL_ATTENTION,
            INDEXER,
            LINEAR_ATTENTION,
            PLE,
            &ROUTED_EXPERTS,
            SHARED_EXPERT,
            MTP_LAYER,
        ],
        joined: &[],
        keys: &[
            SIZE_KEYS,
            DECODER_KEYS,
            LINEAR_KEYS,
            EXPERT_KEYS,
            EXPERT_SIZE_KEYS,
            &[
                Count("hyper_connection.count", "hc_count"),
                Count("hyper_connection.low_rank", "hc_lowrank"),
                Count("attention.indexer.head_count", "indexer_n_heads"),
                Count("attention.indexer.key_length", "indexer_head_dim"),
                Count("attention.indexer.top_k", "indexer_budget"),
                PerLayer("attention.compress_ratios", Computed(index_block)),
            ],
        ],
        fields: &[
            COMMON_FIELDS,
            &[SMALL_EPSILON],
            DECODER_FIELDS,
            &[
                SILU,
                Fixed("output_gate_type", r#"["sigmoid"]"#),
                Fixed("norm_topk_prob", "[true]"),
                Fixed("indexer_kv_heads", "[1]"),
                FixedAt("ple_embed_dim", Hidden),
                Mapped(&["layer_types", "linear_value_head_dim", INDEX_BLOCK, PLE_LAYERS]),
                Mapped(&["heads_per_ngram", "ngram_size", "ple_conv_kernel_size"]),
                Mapped(&["make_ngram_vocab_size_divisible_by", "ngram_vocab_size_base"]),
                Mapped(&["split_ngram_parts"]),
                // The checkpoint has the multipliers that were drawn from it.
                Irrelevant(&["seed"]),
            ],
        ],
        mtp: Mtp::Separate(&[
            ("mtp.fc_embedding.", "e_proj."),
            ("mtp.fc_hidden.", "h_proj."),
            ("mtp.pre_fc_norm_embedding.", "enorm."),
            ("mtp.pre_fc_norm_hidden.", "hnorm."),
            ("mtp.hyper_connection_mixer.", "mixer."),
            ("mtp.layers.0.", ""),
        ]),
        complete,
        ..QWEN35_MOE.components[0]
    }],
    is_reversible: false,
    ..FAMILY
};

pub(super) const QWEN4_EXP_PROJECTOR: Projector = Projector {
    classes: &["Qwen4ExpForConditionalGeneration"],
    components: &[
        Component { model_type: "qwen4_exp", ..QWEN3_VL_WRAPPER },
        Component { model_type: "qwen4_exp_vision", ..QWEN35_VISION },
    ],
    ..PROJECTOR
};

fn complete(config: &mut Config) -> Result<()> {
    let settings = &mut config.settings;
    if let Some(kinds) = settings.list::<String>("layer_types")? {
        let usual = kinds.iter().map(|kind| if kind == "indexed_attention" { FULL } else { kind });
        settings.set("layer_types", Vec::from_iter(usual));
    }
    if settings.get("output_gate_type").is_none() {
        settings.set("output_gate_type", settings.get("hidden_act").cloned());
    }
    let block = settings.size(INDEX_BLOCK)?;
    if block < 2 || !settings.size("indexer_budget")?.is_multiple_of(block) {
        return Err(bad_setting(INDEX_BLOCK, "this must be above 1 and divide indexer_budget"));
    }
    check_heads(config)
}

/// How many tokens share one key of the indexer. Zero stands for a layer without one.
fn index_block(config: &Config, layer: u64) -> Result<u64> {
    if is_linear(config, layer)? { Ok(0) } else { config.settings.size(INDEX_BLOCK) }
}

/// The layer that has the n-gram table. The config counts layers from one.
fn ple_layer(config: &Config) -> Result<Option<u64>> {
    match config.settings.list::<u64>(PLE_LAYERS)?.unwrap_or_default()[..] {
        [] => Ok(None),
        [id] if (1..=config.layers()?).contains(&id) && is_linear(config, id - 1)? => {
            Ok(Some(id - 1))
        }
        _ => Err(bad_setting(PLE_LAYERS, "llama.cpp takes one layer, with linear attention")),
    }
}

/// How many rows of the table a token looks up.
fn hash_count(config: &Config) -> Result<u64> {
    let (longest, each) =
        (config.settings.size("ngram_size")?, config.settings.size("heads_per_ngram")?);
    match (longest - 1) * each {
        count @ 1..=64 if longest <= 8 => Ok(count),
        _ => Err(bad_setting("ngram_size", "llama.cpp takes 2 to 8 tokens, in at most 64 heads")),
    }
}

/// Each hash has a prime number of rows: the next one from the base on.
fn table_rows(config: &Config) -> Result<u64> {
    let is_prime = |number: &u64| (2..=number.isqrt()).all(|factor| !number.is_multiple_of(factor));
    let primes = (config.settings.size("ngram_vocab_size_base")?.max(2)..).filter(is_prime);
    let rows = primes.take(hash_count(config)? as usize).sum::<u64>();
    Ok(rows.next_multiple_of(config.settings.size("make_ngram_vocab_size_divisible_by")?))
}

/// The constants of the hashes become keys, since an `f32` would round them.
fn write_hashing(constants: Vec<Tensor>, context: &mut Context) -> Result<Vec<Tensor>> {
    let Context { config, keys, .. } = context;
    let names = ["ple.layer_multipliers", "ple.head_offsets", "ple.head_vocab_sizes"];
    for (key, tensor) in names.into_iter().zip(&constants) {
        keys.set(key, Array::from_iter(integers(tensor)?));
    }
    keys.set("ple.layers", Array::from_iter([context.layer as i32]));
    keys.set_size("ple.ngram_size", config.settings.size("ngram_size")?)?;
    keys.set_size("ple.heads_per_ngram", config.settings.size("heads_per_ngram")?)?;
    keys.set_size("ple.conv_kernel", config.dim(PLE_KERNEL)?)?;
    keys.set_size("embedding_length_per_layer_input", config.dim(TABLE_WIDTH)?)?;

    // N-grams end at the text model's own first end token, whichever a wrapper names for chat.
    let outer = Settings::read(context.model, SideFile::CONFIG)?;
    let text = outer.object("text_config");
    let ends = text.as_ref().unwrap_or(&outer).get("eos_token_id");
    let end = ends.and_then(|ends| ends.get(0).unwrap_or(ends).as_u64());
    let end = end.ok_or_else(|| bad_setting("eos_token_id", "the n-gram table needs this"))?;
    keys.set_size("ple.eos_token_id", end)?;
    if let Some(id) = outer.count("image_token_id")?.or(text.map(|_| USUAL_IMAGE_TOKEN)) {
        keys.set("ple.image_token_id", id);
    }
    Ok(Vec::new())
}

/// transformers' default. llama.cpp hashes this token in place of a picture's.
const USUAL_IMAGE_TOKEN: u32 = 248_056;

fn integers(tensor: &Tensor) -> Result<Vec<u64>> {
    if tensor.dtype() != Type::I64 {
        let message = format!("it is {}, which cannot hold a hash's constants", tensor.dtype());
        return Err(Error::malformed("arch.packed", message).in_tensor(tensor.name()));
    }
    let bytes = tensor.data()?.to_vec()?;
    Ok(bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect())
}
