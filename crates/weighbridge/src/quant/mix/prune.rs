//! Leaving layers out: the rest are renumbered, and the keys that count layers follow.

use super::choose::Architecture;
use super::{Quantization, role};
use crate::error::{Error, Result};
use crate::model::{Array, Metadata, Tensor, Value};

/// Keys that may hold an array with an entry for each layer.
const PER_LAYER_KEYS: [&str; 7] = [
    "feed_forward_length",
    "expert_feed_forward_length",
    "attention.head_count",
    "attention.head_count_kv",
    "attention.sliding_window_pattern",
    "attention.recurrent_layers",
    "attention.rope_pattern",
];
/// The key that counts the first layers, which have no experts.
const DENSE_LAYERS_KEY: &str = "leading_dense_block_count";
/// The key that counts the last layers, which are for multi-token prediction.
const DRAFTING_LAYERS_KEY: &str = "nextn_predict_layers";

/// Checks the layers to prune against the model, and makes the keys describe what is left.
pub(super) fn update_keys(
    metadata: &mut Metadata,
    architecture: Option<&Architecture>,
    options: &Quantization,
) -> Result<()> {
    let pruned = &options.prune_layers;
    let Some(&last) = pruned.last() else { return Ok(()) };
    let invalid = |fault: String| Err(Error::invalid(fault).with_rule("mix.prune"));
    let Some(Architecture { name, layers, .. }) = architecture else {
        return invalid("only a model with llama.cpp's names has layers to prune".into());
    };
    if last >= *layers {
        return invalid(format!("cannot prune layer {last}: the model has {layers}, from 0"));
    }
    let left = layers - pruned.len() as u64;
    let Ok(left @ 1..) = u32::try_from(left) else {
        return invalid(format!("pruning would leave {left} layers"));
    };
    for key in PER_LAYER_KEYS.map(|key| format!("{name}.{key}")) {
        let entries = metadata.get(&key).and_then(Value::as_array);
        if let Some(entries) = entries.filter(|entries| entries.len() as u64 == *layers) {
            let kept = entries.iter().zip(0..).filter(|(_, layer)| !pruned.contains(layer));
            let kept = Array::of(entries.element_type(), kept.map(|(entry, _)| entry));
            metadata.set(&key, kept);
        }
    }
    for (key, leads) in [(DENSE_LAYERS_KEY, true), (DRAFTING_LAYERS_KEY, false)] {
        let key = format!("{name}.{key}");
        // A count that the caller sets is that of the pruned model.
        let is_set = options.overrides.iter().any(|(other, _)| *other == key);
        if let Some(count) = metadata.unsigned(&key).filter(|count| count <= layers && !is_set) {
            let counted = if leads { 0..count } else { layers - count..*layers };
            let gone = pruned.iter().filter(|&layer| counted.contains(layer)).count();
            metadata.set(&key, (count - gone as u64) as u32);
        }
    }
    metadata.set_last(&format!("{name}.block_count"), left);
    Ok(())
}

/// `tensor` under its new layer's name, or `None` if its layer goes.
pub(super) fn renumbered(tensor: &Tensor, pruned: &[u64]) -> Option<Tensor> {
    let Some((layer, rest)) = role::split_layer(&tensor.name) else { return Some(tensor.clone()) };
    match pruned.binary_search(&layer) {
        Ok(_) => None,
        Err(0) => Some(tensor.clone()),
        Err(before) => Some(tensor.renamed(&format!("blk.{}.{rest}", layer - before as u64))),
    }
}
