//! Pruning within a mix, whose statistics and rules go by the layers' old numbers.

use super::Quantization;
use super::choose::Architecture;
use crate::error::Result;
use crate::model::{Metadata, Tensor};
use crate::ops::Pruned;

/// Checks the layers to prune against the model, and makes the keys describe what is left.
pub(super) fn update_keys(
    metadata: &mut Metadata,
    _: Option<&Architecture>,
    options: &Quantization,
) -> Result<()> {
    Pruned(&options.prune_layers).update_keys(metadata, &options.overrides)
}

/// `tensor` under its new layer's name, or `None` if its layer goes.
pub(super) fn renumbered(tensor: &Tensor, pruned: &[u64]) -> Option<Tensor> {
    Pruned(pruned).renumbered(tensor, "blk.")
}
