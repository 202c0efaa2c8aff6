//! The read-only pass that finds what an encoder must know of a whole tensor.

use std::sync::Mutex;

use super::Workers;
use crate::error::Result;
use crate::io::locked;
use crate::model::{Data, Layout, Part, Tensor};
use crate::quant::runtime::Packed;

/// Finds the ternary scales and NVFP4's global scales that are still to be computed, a tensor to a
/// thread. Writing would find them too, but on one thread and only after it had begun.
pub(crate) fn measure(tensors: &[Tensor], workers: &Workers) -> Result<()> {
    let due = Vec::from_iter(tensors.iter().filter_map(|tensor| {
        let (part, read) = match tensor.layout {
            Layout::BitPlanes => (tensor.part(Part::SCALES).ok()?, &[][..]),
            _ => {
                let codes = tensor.parts().first()?;
                (codes, Packed::of(codes)?.to_measure()?.parts())
            }
        };
        let Data::Computed(fill) = &part.data else { return None };
        // Progress is in bytes of planes, which have four weights each.
        Some((tensor.weights() / 4, read, fill))
    }));
    let meter = workers.meter(due.iter().map(|it| it.0).fold(0, u64::saturating_add));
    let meter = Mutex::new(meter.reading(due.iter().map(|&(len, read, _)| (len, read))));
    let advance = |weights: u64| locked(&meter).advance(weights / 4);
    workers.in_order(due.into_iter(), |(.., fill), _| fill.measure(&advance), |(), _| Ok(()))
}
