//! Storing the same values in another way.
//!
//! Each step is lazy, knows nothing of formats, and gives `None` for a tensor that it does not
//! apply to. A search chains them until the target takes the result. No step changes a value,
//! though the sign of a zero may change.

mod ggml;
mod layouts;
mod scales;
mod schemes;
#[cfg(test)]
mod tests;

use crate::decode::elements::Elements;
use crate::error::Result;
use crate::model::{Part, Quantization, Tensor};

type Step = fn(&Tensor) -> Result<Option<Tensor>>;

/// Of two chains of one length, the one whose steps come first here is taken.
const STEPS: &[Step] = &[
    layouts::row_major,
    layouts::other_bool,
    layouts::whole_bytes,
    layouts::wide_indices,
    layouts::other_coo,
    schemes::other_mx,
    schemes::as_groups,
    schemes::as_blocks,
    ggml::split,
    ggml::joined,
];
const LONGEST_CHAIN: usize = 3;

/// The nearest form of `tensor` that `is_held` accepts. An error says why its values cannot take
/// that form; finding out reads its scales.
pub(crate) fn repack(tensor: &Tensor, is_held: impl Fn(&Tensor) -> bool) -> Option<Result<Tensor>> {
    let mut forms = vec![tensor.clone()];
    for _ in 0..LONGEST_CHAIN {
        let next = forms.iter().flat_map(|form| STEPS.iter().map(move |step| step(form)));
        let next = next.filter_map(|form| form.ok().flatten());
        forms = next.filter(|form| form.validate().is_ok()).collect();
        if let Some(held) = forms.iter().find(|form| is_held(form)) {
            return Some(scales::made_legal(held));
        }
    }
    None
}

/// A row-major tensor like `tensor`, of these codes and parameters.
fn quantized(
    tensor: &Tensor,
    scheme: Quantization,
    codes: Part,
    scales: Elements,
    zeros: Option<Elements>,
) -> Result<Tensor> {
    let mut repacked = tensor.with_data(codes);
    repacked.quantization = Some(scheme);
    repacked.parts.push(scales.into_part()?.with_role(Part::SCALES));
    if let Some(zeros) = zeros {
        repacked.parts.push(zeros.into_part()?.with_role(Part::ZEROS));
    }
    Ok(repacked)
}
