//! Read-only passes over the values of many tensors.

use std::ops::Range;

use super::Workers;
use crate::error::Result;
use crate::model::Tensor;

/// Fixed, so that float sums are the same at any thread count and budget.
const SPAN: u64 = 4 << 20;

impl Workers {
    /// Runs `work` on spans of each tensor's element indices, in parallel, and `commit` on the
    /// results in order. Both are given the tensor's position. An empty tensor has no span.
    pub(crate) fn over_spans<R: Send + Sync>(
        &self,
        tensors: &[&Tensor],
        work: impl Fn(usize, Range<u64>) -> Result<R> + Sync,
        mut commit: impl FnMut(usize, Range<u64>, R) + Send,
    ) -> Result<()> {
        let total = tensors.iter().map(|t| t.byte_len()).fold(0, u64::saturating_add);
        let mut meter =
            self.meter(total).reading(tensors.iter().map(|t| (t.byte_len(), t.parts())));
        let spans = tensors.iter().enumerate().flat_map(|(index, tensor)| {
            let len = tensor.elements();
            (0..len)
                .step_by(SPAN as usize)
                .map(move |start| (index, start..len.min(start.saturating_add(SPAN))))
        });
        self.in_order(
            spans,
            |(index, span): (usize, Range<u64>), _| {
                let result = work(index, span.clone())
                    .map_err(|error| error.in_tensor(tensors[index].name()))?;
                Ok((index, span, result))
            },
            |(index, span, result), _| {
                let share = (span.end - span.start) as f64 / tensors[index].elements() as f64;
                commit(index, span, result);
                meter.advance((share * tensors[index].byte_len() as f64).ceil() as u64)
            },
        )
    }
}
