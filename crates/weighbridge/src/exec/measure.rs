//! The read-only pass that finds what an encoder must know of a whole tensor.

use std::sync::Mutex;

use super::Workers;
use crate::error::Result;
use crate::io::locked;
use crate::model::{Data, Layout, Part, Tensor};

/// Finds the ternary scales that are still to be computed, a tensor to a thread. Writing would find
/// them too, but on one thread and only after it had begun.
pub(crate) fn measure(tensors: &[Tensor], workers: &Workers) -> Result<()> {
    let ternary = tensors.iter().filter(|tensor| tensor.layout == Layout::BitPlanes);
    let due = Vec::from_iter(ternary.filter_map(|tensor| {
        let Data::Computed(scale) = &tensor.part(Part::SCALES).ok()?.data else { return None };
        Some((tensor.elements(), scale))
    }));
    // Progress is in bytes of planes, which have four weights each.
    let meter = Mutex::new(workers.meter(due.iter().map(|(weights, _)| weights / 4).sum()));
    let advance = |weights: u64| locked(&meter).advance(weights / 4);
    workers.in_order(due.into_iter(), |(_, scale), _| scale.measure(&advance), |(), _| Ok(()))
}
