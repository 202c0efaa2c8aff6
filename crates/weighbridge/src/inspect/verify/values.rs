//! Checks of the values themselves: the rules that they must keep, and signs of damage.

use std::collections::HashSet;

use super::{Verification, with_members};
use crate::decode;
use crate::decode::Values;
use crate::error::{Error, Result};
use crate::exec::Workers;
use crate::model::{Model, Part, Tensor, Type};

/// A run of zeros this long, in a matrix that has other values too, is worth a look.
const SUSPECT_ZEROS: u64 = 128 << 10;

/// Indices, scales and bools.
pub(super) fn check_rules(model: &Model, found: &mut Verification) -> Result<()> {
    let mut checked = 0;
    for tensor in model.tensors() {
        if !tensor.is_plain() {
            found.record(check_layout(tensor).map_err(|error| error.in_tensor(tensor.name())))?;
            checked += 1;
        }
        let parts = with_members(tensor).into_iter().flat_map(|tensor| &tensor.parts);
        for part in parts.filter(|part| part.dtype == Type::BOOL && part.rule.is_none()) {
            found.record(check_bools(part).map_err(|error| error.in_tensor(tensor.name())))?;
            checked += 1;
        }
    }
    if checked > 0 {
        found.checks.push(format!("the indices, scales or bools of {checked} tensors"));
    }
    Ok(())
}

/// Trying one value shows whether the layout is one that can be checked at all.
fn check_layout(tensor: &Tensor) -> Result<()> {
    tensor.check_readable()?;
    decode::check_contents(tensor)?;
    Values::of(tensor)?.visit(0..tensor.elements().min(1), |_| ())
}

fn check_bools(part: &Part) -> Result<()> {
    part.scan(|bytes| match bytes.iter().max() {
        Some(byte @ 2..) => {
            Err(Error::malformed("tensor.bool", format!("a bool is {byte}, not 0 or 1")))
        }
        _ => Ok(()),
    })
}

#[derive(Clone, Copy, Default)]
struct Signs {
    non_finite: u64,
    /// Counted in whole pieces, so it is a lower bound but for a tensor of only zeros.
    longest_zeros: u64,
    latest_zeros: u64,
}

/// Warns of non-finite values and of zeroed matrices, which is how damage to a file looks.
pub(super) fn look_for_damage(
    tensors: &[&Tensor],
    workers: &Workers,
    found: &mut Verification,
) -> Result<()> {
    let faulty: HashSet<_> =
        found.faults.iter().filter_map(Error::tensor).map(str::to_owned).collect();
    let (mut readable, mut values) = (Vec::new(), Vec::new());
    for &tensor in
        tensors.iter().filter(|tensor| tensor.holds_floats() && !tensor.layout.is_sparse())
    {
        if !faulty.contains(tensor.name())
            && let Some(decoded) = found.record(Values::of(tensor))?
        {
            readable.push(tensor);
            values.push(decoded);
        }
    }
    let mut signs = vec![Signs::default(); readable.len()];
    let scan = workers.over_spans(
        &readable,
        |index, span| {
            let mut pieces = Vec::new();
            values[index].visit(span, |piece| {
                let non_finite: u32 = piece.iter().map(|value| u32::from(!value.is_finite())).sum();
                let zeros = if piece.iter().all(|&value| value == 0.0) { piece.len() } else { 0 };
                pieces.push((u64::from(non_finite), zeros as u64));
            })?;
            Ok(pieces)
        },
        |index, _, pieces| {
            let signs = &mut signs[index];
            for (non_finite, zeros) in pieces {
                signs.non_finite += non_finite;
                signs.latest_zeros = if zeros == 0 { 0 } else { signs.latest_zeros + zeros };
                signs.longest_zeros = signs.longest_zeros.max(signs.latest_zeros);
            }
        },
    );
    found.record(scan)?;
    found.checks.push(format!(
        "the values of {} tensors, for NaN, infinity and zeroed stretches",
        readable.len()
    ));

    for (tensor, signs) in readable.into_iter().zip(signs) {
        let mut warn =
            |text: String| found.warnings.push(format!("tensor '{}': {text}", tensor.name()));
        if signs.non_finite > 0 {
            warn(format!("{} values are NaN or infinite", signs.non_finite));
        }
        match signs.longest_zeros {
            zeros if zeros == 0 || may_be_zero(tensor) => {}
            zeros if zeros == tensor.elements() => warn("the whole matrix is zero".into()),
            zeros if zeros >= SUSPECT_ZEROS => {
                warn(format!("at least {zeros} values in a row are zero"))
            }
            _ => {}
        }
    }
    Ok(())
}

/// Biases start at zero, and so does a LoRA adapter's second factor, or an embedding's first.
fn may_be_zero(tensor: &Tensor) -> bool {
    let name = tensor.name().to_ascii_lowercase();
    tensor.shape.iter().filter(|&&axis| axis > 1).count() < 2
        || ["bias", "lora_b", "lora_embedding_a"].iter().any(|word| name.contains(word))
}
