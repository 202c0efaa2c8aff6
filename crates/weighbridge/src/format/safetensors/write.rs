//! Laying out a safetensors file with the bytes that upstream's writer gives.

use serde_json::{Map, json};

use super::{LARGEST_HEADER, METADATA_KEY, TYPES, type_position, upstream_order};
use crate::error::{Error, Result};
use crate::format::{Script, Step};
use crate::model::{Model, Tensor, limits};

pub(super) fn script(model: &Model) -> Result<Script> {
    let mut tensors: Vec<_> = model.tensors().iter().collect();
    // Scales are found while their weights are encoded, so they must follow those closely.
    // Whatever would leave the next tensor unaligned still goes last, in upstream's order.
    let keeps_order = tensors.iter().any(|tensor| tensor.packed_weights().is_some());
    let stays = |tensor: &Tensor| keeps_order && tensor.byte_len().is_multiple_of(8);
    tensors.sort_by(|a, b| match (stays(a), stays(b)) {
        (false, false) => upstream_order(a, b),
        (a, b) => b.cmp(&a),
    });

    // Entry by entry, since a tree of all of them would be ten times the size of its text.
    let mut entries = Vec::with_capacity(tensors.len() + 1);
    if !model.metadata.is_empty() {
        let pairs =
            model.metadata.iter().map(|(key, value)| (key.to_owned(), json!(value.as_str())));
        entries.push(format!("\"{METADATA_KEY}\":{}", json!(Map::from_iter(pairs))));
    }
    let mut start = 0_u64;
    for tensor in &tensors {
        let rank = limits::SAFETENSORS_RANK.check(tensor.shape.len() as u64);
        rank.map_err(|error| error.in_tensor(tensor.name()))?;
        let end = start.saturating_add(tensor.byte_len());
        let dtype = TYPES[type_position(tensor.dtype).expect("the tensor was checked")].0;
        let entry = json!({"dtype": dtype, "shape": tensor.shape, "data_offsets": [start, end]});
        entries.push(format!("{}:{entry}", json!(tensor.name())));
        start = end;
    }
    let mut header = format!("{{{}}}", entries.join(",")).into_bytes();
    header.resize(header.len().next_multiple_of(8), b' ');
    if header.len() as u64 > LARGEST_HEADER {
        let message = format!(
            "the header would have {} bytes, and readers refuse more than {LARGEST_HEADER}",
            header.len()
        );
        return Err(Error::over_limit("safetensors.header_too_large", message)
            .with_hint("write a folder, which keeps side files out of the header")
            .with_option("to divide the tensors among shards", "max_shard_size", "5GB"));
    }

    let mut script = Script::default();
    script.push(Step::Bytes((header.len() as u64).to_le_bytes().into()));
    script.push(Step::Bytes(header));
    for tensor in tensors {
        script.push(Step::Part(tensor.data()?.clone()));
    }
    Ok(script)
}
