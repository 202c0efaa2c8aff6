//! What llama.cpp derives from a layer's number or from their count, as its `src/models` has it.

use std::collections::HashSet;
use std::ops::RangeInclusive;

use super::Obstacles;
use crate::error::Result;
use crate::model::{Metadata, Model, Value};
use crate::ops::{MTP_COUNT, Pruned};

const WINDOW_PATTERN: &str = "attention.sliding_window_pattern";
const RECURRENT: &str = "attention.recurrent_layers";
/// How often a layer has no sliding window, where no key says so.
const WINDOW_PERIODS: [(u64, &str); 6] = [
    (2, "gemma2 gpt-oss"),
    (3, "modern-bert"),
    (4, "afmoe cohere2 cohere2moe exaone4 exaone-moe laguna limite mellum muse-glimmer olmo2"),
    (5, "ricursive"),
    (6, "gemma3 gemma-embedding gemma-embedding2"),
    (8, "plamo3"),
];
/// These have no RoPE in one layer of four, whatever their keys say.
const WITH_ROPE_PERIOD: [&str; 4] = ["afmoe", "llama4", "smallthinker", "smollm3"];
const PERIOD_KEYS: [&str; 3] =
    ["interleave_moe_layer_step", "moe_every_n_layers", "rescale_every_n_layers"];
/// The starts of the keys by which layers name or reuse one another.
const LINKING_KEYS: &str = "attention.shared_kv_layers attention.kv_source_ attn_res. \
    attention.indexer.source_layers attention.indexer.candidate_source_layer decision. \
    decoder_block_count deepstack_mapping embedding_length_per_layer_input hrm. loop. metis. mudd. \
    num_loops ple.layers target_layers";
/// These compute with the number of layers.
const SCALED_BY_DEPTH: [&str; 4] = ["baichuan", "minicpm3", "minimax-01", "t5encoder"];
/// The depths by which llama.cpp recognises a variant that computes differently.
const VARIANTS: [(&str, RangeInclusive<u64>); 4] =
    [("command-r", 64..=u64::MAX), ("exaone4", 64..=64), ("gemma2", 46..=46), ("gemma3", 62..=62)];
/// A layer of which one of these lists says zero or false is of another kind than the rest.
const KIND_LISTS: [&str; 3] = [WINDOW_PATTERN, "attention.head_count_kv", RECURRENT];
/// The first layer of these is like no other.
const WITH_SPECIAL_FIRST: [&str; 5] = ["arwkv7", "modern-bert", "rwkv7", "zaya", "zaya1"];
/// In these, a layer without an indexer does not reuse an earlier one's choice.
const WITH_UNSHARED_INDEXERS: [&str; 2] = ["dots3note", "minimax-m3"];

const QUERY_RANK: &str = "attention.q_lora_rank";
const GATING: &str = "expert_gating_func";
const SOFTMAX: u32 = 1;
const SIGMOID: u32 = 2;
/// llama.cpp tells two `deepseek2` models by their vocabulary's size and their depth.
const GLM_TOKENS: u64 = 154_880;
const KANANA_TOKENS: u64 = 128_256;

/// Refuses to prune where llama.cpp would then run the other layers differently. What it infers
/// from the depth is written down first, where a key can say it.
pub(in crate::convert) fn check(model: &mut Model, pruned: Pruned, is_allowed: bool) -> Result<()> {
    let keys = &model.metadata;
    let name = keys.string("general.architecture").unwrap_or_default();
    let get = |key: &str| keys.get(&format!("{name}.{key}"));
    let count = |key: &str| get(key).and_then(Value::as_u64);
    // Updating the keys refuses a model that does not count its layers.
    let Some(blocks) = count("block_count") else { return Ok(()) };
    pruned.check_within(blocks)?;
    let layers = blocks.saturating_sub(count(MTP_COUNT).unwrap_or(0));
    // The layers for multi-token prediction may go, but are no model by themselves.
    Pruned(&pruned.0[..pruned.0.partition_point(|&layer| layer < layers)]).check_within(layers)?;
    if pruned.left_of(layers) == layers {
        return Ok(());
    }

    let (mut obstacles, stack) = (Obstacles::default(), (pruned, layers));
    let list = |key: &str| get(key).and_then(Value::as_array).map(|it| Vec::from_iter(it.iter()));
    let is_list = |key: &str| list(key).is_some();
    let slides = count("attention.sliding_window").map_or(name == "gemma2", |size| size > 0);
    let usual = WINDOW_PERIODS.iter().find(|row| row.1.split(' ').any(|it| it == name));
    let period = count(WINDOW_PATTERN).or(usual.map(|row| row.0));
    let period = period.filter(|_| slides && !is_list(WINDOW_PATTERN));
    if let Some(period) = period {
        obstacles.check_period("the sliding window", period, stack);
    }
    if WITH_ROPE_PERIOD.contains(&name) {
        obstacles.check_period("the use of RoPE", 4, stack);
    }
    let interval = (!is_list(RECURRENT)).then_some("full_attention_interval");
    for key in PERIOD_KEYS.into_iter().chain(interval) {
        obstacles.check_period(key, count(key).unwrap_or(0), stack);
    }
    let loses_kind = |entries: Vec<Value>| {
        let is_on = |entry: &Value| entry.as_bool().unwrap_or(entry.as_u64() != Some(0));
        let kinds = || entries.iter().take(layers as usize).map(is_on);
        HashSet::<_>::from_iter(pruned.kept(kinds())) != HashSet::from_iter(kinds())
    };
    let mut periods = period.into_iter().chain(interval.and_then(count));
    if KIND_LISTS.into_iter().filter_map(list).any(loses_kind)
        || periods.any(|period| (pruned.left_of(layers) + 1..=layers).contains(&period))
    {
        obstacles.0.push("llama.cpp needs a layer of each kind of attention to stay".into());
    }
    if !WITH_UNSHARED_INDEXERS.contains(&name) {
        obstacles.check_indexers(&list("attention.indexer.types").unwrap_or_default(), pruned);
    }
    if name == "beam" {
        obstacles.check_unmoved(name, stack);
    }
    for (key, value) in keys.iter() {
        let own =
            key.strip_prefix(name).and_then(|rest| rest.strip_prefix('.')).unwrap_or_default();
        if LINKING_KEYS.split(' ').any(|it| own.starts_with(it)) && value.as_u64() != Some(0) {
            obstacles.depends_on(key);
        }
    }
    let is_variant = |depth| VARIANTS.iter().any(|row| row.0 == name && row.1.contains(&depth));
    let left = pruned.left_of(layers);
    let loses_rank = name == "deepseek2"
        && count(QUERY_RANK).is_some_and(|rank| rank > 0)
        && !is_lite(keys, layers)
        && is_lite(keys, left);
    if SCALED_BY_DEPTH.contains(&name) || is_variant(layers) != is_variant(left) || loses_rank {
        obstacles.0.push(format!("llama.cpp runs {name} differently with fewer layers"));
    }
    // Images enter the first layers.
    let special = WITH_SPECIAL_FIRST.contains(&name);
    let fixed = count("n_deepstack_layers").unwrap_or(0).max(special.into());
    obstacles.check_leading(fixed, pruned);
    if crate::schemes::is_rotated(model) {
        obstacles.depends_on("the rotation of its weights");
    }
    for (key, value) in inferred(keys, name, layers) {
        model.metadata.set(&key, value);
    }
    obstacles.settle(model, is_allowed)
}

/// The keys whose values llama.cpp takes from a depth of `layers`, with those values.
fn inferred(keys: &Metadata, name: &str, layers: u64) -> Vec<(String, Value)> {
    let named = |key: &str| format!("{name}.{key}");
    let mut found = Vec::new();
    if name == "minicpm" && keys.get(&named("residual_scale")).is_none() {
        found.push((named("residual_scale"), Value::F32(1.4 / (layers as f32).sqrt())));
    }
    if name == "deepseek2" {
        if is_lite(keys, layers) {
            found.push((named(QUERY_RANK), Value::U32(0)));
        }
        if keys.unsigned(&named(GATING)).unwrap_or(0) == 0 && tokens(keys) == Some(GLM_TOKENS) {
            let gating = if matches!(layers, 47 | 48) { SIGMOID } else { SOFTMAX };
            found.push((named(GATING), Value::U32(gating)));
        }
    }
    found
}

/// Whether llama.cpp takes a `deepseek2` of this depth to have no rank for its queries.
fn is_lite(keys: &Metadata, layers: u64) -> bool {
    matches!(layers, 26 | 27) || (layers == 48 && tokens(keys) == Some(KANANA_TOKENS))
}

/// The size of a `deepseek2`'s vocabulary.
fn tokens(keys: &Metadata) -> Option<u64> {
    let listed = keys.get("tokenizer.ggml.tokens").and_then(Value::as_array);
    keys.unsigned("deepseek2.vocab_size").or(listed.map(|list| list.len() as u64))
}
