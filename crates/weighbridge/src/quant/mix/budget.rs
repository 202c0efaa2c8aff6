//! Sharing a size out among tensors, so that the sum of their costs is least.

use std::cmp::Ordering;
use std::collections::BinaryHeap;
use std::fmt;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Budget {
    /// Of the whole file.
    Bytes(u64),
    /// For each weight, counting only the tensors' data.
    Millibits(u32),
}

impl Budget {
    pub(crate) fn option(self) -> &'static str {
        if matches!(self, Self::Bytes(_)) { "size" } else { "bpw" }
    }
}

/// A name for a file, which no other budget has: `4.5GB`, `4.25bpw`.
impl fmt::Display for Budget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Bytes(bytes) if bytes >= 1_000_000_000 => write!(f, "{}GB", bytes as f64 / 1e9),
            Self::Bytes(bytes) => write!(f, "{}MB", bytes as f64 / 1e6),
            Self::Millibits(millibits) => write!(f, "{}bpw", f64::from(millibits) / 1e3),
        }
    }
}

/// One way to store a tensor.
#[derive(Clone, Copy, Debug)]
pub(super) struct Choice {
    pub bytes: u64,
    /// The divergence that it is expected to cause.
    pub cost: f64,
}

/// Going on to a larger choice. The greatest saves most for each byte.
#[derive(PartialEq)]
struct Upgrade {
    saving: f64,
    tensor: usize,
    choice: usize,
}

impl Eq for Upgrade {}

impl Ord for Upgrade {
    fn cmp(&self, other: &Self) -> Ordering {
        self.saving.total_cmp(&other.saving).then(other.tensor.cmp(&self.tensor))
    }
}

impl PartialOrd for Upgrade {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

/// The index of one choice for each tensor. Its first is its smallest, and those fit `bytes`.
///
/// Taking the best upgrade that fits, again and again, gives the Lagrangian optimum and then fills
/// what is left.
pub(super) fn share_out(tensors: &[Vec<Choice>], bytes: u64) -> Vec<usize> {
    let mut chosen = vec![0; tensors.len()];
    let mut left = tensors.iter().fold(bytes, |left, all| left.saturating_sub(all[0].bytes));
    let best = |tensor: usize, from: usize, left: u64| {
        let now = tensors[tensor][from];
        let upgrades = tensors[tensor].iter().enumerate().filter_map(|(choice, next)| {
            let more = next.bytes.checked_sub(now.bytes).filter(|&more| more <= left)?;
            let saving = (now.cost - next.cost) / (more as f64).max(0.5);
            (saving > 0.0).then_some(Upgrade { saving, tensor, choice })
        });
        upgrades.max()
    };
    let mut heap = BinaryHeap::from_iter((0..tensors.len()).filter_map(|it| best(it, 0, left)));
    while let Some(Upgrade { tensor, choice, .. }) = heap.pop() {
        let more = tensors[tensor][choice].bytes - tensors[tensor][chosen[tensor]].bytes;
        if more <= left {
            (chosen[tensor], left) = (choice, left - more);
        }
        heap.extend(best(tensor, chosen[tensor], left));
    }
    chosen
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: prop::test_runner::RngSeed::Fixed(5),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn it_fits_and_no_uniform_choice_that_is_a_step_smaller_costs_less(
            tensors in prop::collection::vec((1..50_u64, 0.01..100.0_f64), 1..30),
            bits in 2..7_usize,
        ) {
            let choices = |&(weights, sensitivity): &(u64, f64)| {
                let cost = |bits| sensitivity / 4_f64.powi(bits as i32);
                Vec::from_iter((1..=8).map(|bits| Choice { bytes: weights * bits, cost: cost(bits) }))
            };
            let all = Vec::from_iter(tensors.iter().map(choices));
            let total = |chosen: &[usize]| {
                let each = all.iter().zip(chosen).map(|(all, &index)| all[index]);
                each.fold((0, 0.0), |sum, it| (sum.0 + it.bytes, sum.1 + it.cost))
            };
            let uniform = total(&vec![bits; all.len()]);
            let budget = uniform.0 + tensors.iter().map(|it| it.0).max().unwrap();
            let fitted = total(&share_out(&all, budget));
            prop_assert!(fitted.0 <= budget);
            prop_assert!(fitted.1 <= uniform.1 * (1.0 + 1e-9));
        }
    }
}
