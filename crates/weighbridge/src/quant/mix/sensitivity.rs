//! How much each matrix's relative error matters, where no calibration has measured it.
//!
//! The figures are shares of a model's divergence when every matrix has the same relative error.
//! `bench/sensitivities.py` fits them to calibrations.

use super::role::{self, Role};

/// Summed over the layers.
fn share(role: Role) -> f64 {
    match role {
        Role::Head => 0.15,
        Role::Embedding => 0.02,
        Role::Query => 0.04,
        Role::Key => 0.05,
        Role::Value => 0.15,
        Role::AttentionOutput => 0.1,
        Role::Up => 0.17,
        Role::Gate => 0.12,
        Role::Down => 0.22,
        // Such as a recurrent layer's projections, which tend to be small and to matter.
        Role::Other => 0.15,
    }
}

/// Over the mean of all layers, from the first to the last.
const BY_DEPTH: [f64; 8] = [1.0; 8];

/// `is_head` holds for embeddings that give the logits too.
pub(super) fn usual(name: &str, is_head: bool, layers: u64) -> f64 {
    let own = Role::of(name);
    let share = match own {
        Role::Embedding if is_head => return share(Role::Head) + share(own),
        _ if own.is_vocabulary() => return share(own),
        Role::Value if name.contains("qkv") => share(Role::Query) + share(Role::Key) + share(own),
        _ if name.contains("gate_up") => share(Role::Gate) + share(Role::Up),
        _ => share(own),
    };
    let (layers, last) = (layers.max(1), BY_DEPTH.len() as u64 - 1);
    // The first layer and the last have entries of their own.
    let depth = role::layer(name).map_or(1.0, |layer| match layer {
        0 => BY_DEPTH[0],
        _ if layer >= layers - 1 => BY_DEPTH[last as usize],
        _ => {
            BY_DEPTH[1
                + (u128::from(layer - 1) * u128::from(last - 1) / u128::from(layers - 2)) as usize]
        }
    });
    share * depth / layers as f64
}
