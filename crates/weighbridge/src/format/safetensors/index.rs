//! Hugging Face's index: which shard holds which tensor.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::json;

use crate::model::Tensor;

pub(crate) const SUFFIX: &str = ".index.json";

/// What the weights would be called as one file, if `name` is an index. A variant's index is
/// `model.safetensors.index.fp16.json`, for `model.fp16.safetensors`.
pub(crate) fn single(name: &str) -> Option<String> {
    let lower = name.to_ascii_lowercase();
    let front = lower.strip_suffix(".json")?;
    if let Some(weights) = front.strip_suffix(".index") {
        return Some(name[..weights.len()].to_owned());
    }
    let (weights, variant) = front.rsplit_once(".index.")?;
    let (stem, extension) = name[..weights.len()].rsplit_once('.')?;
    Some(format!("{stem}.{}.{extension}", &name[front.len() - variant.len()..front.len()]))
}

#[derive(Deserialize)]
pub(crate) struct Index {
    /// From tensor name to file name.
    pub(crate) weight_map: BTreeMap<String, String>,
}

/// The index of `shards`, each a file name and its tensors, laid out as transformers does.
pub(crate) fn text<'a>(shards: impl Iterator<Item = (&'a str, &'a [Tensor])>) -> String {
    let (mut weight_map, mut total_size) = (BTreeMap::new(), 0_u64);
    for (file, tensors) in shards {
        for tensor in tensors {
            weight_map.insert(tensor.name(), file);
            total_size = total_size.saturating_add(tensor.byte_len());
        }
    }
    format!("{:#}\n", json!({"metadata": {"total_size": total_size}, "weight_map": weight_map}))
}
