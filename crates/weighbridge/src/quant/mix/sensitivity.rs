//! How much each matrix's relative error matters, where no calibration has measured it.
//!
//! `bench/sensitivities.py` fitted the figures to SmolLM2's 135M, 360M and 1.7B. Sparing a matrix
//! costs little and starving one much, so those that differed most between the three are raised:
//! the values, and attention in the first layer. The sums with importances were then moved towards
//! the ratio of a sample's calibrated cost to its relative error, which is what they multiply.
//!
//! Without importances the encoders spread their error evenly, also over the columns with large
//! inputs and small weights. So that case has figures of its own.

use super::role::{self, Role};

/// The first layer, six equal stretches of those between, and the last, each over the mean.
type ByDepth = [f64; 8];

const FLAT: ByDepth = [1.0; 8];
const SCORES: ByDepth = [1.5, 1.1, 0.95, 1.35, 1.2, 1.1, 0.75, 0.8];
const VALUES: ByDepth = [4.0, 1.1, 0.7, 1.05, 1.05, 1.1, 0.8, 3.0];
const UP: ByDepth = [1.5, 0.7, 0.85, 0.8, 0.75, 1.15, 1.4, 9.5];
const DOWN: ByDepth = [2.1, 1.4, 0.95, 0.75, 0.45, 0.85, 1.6, 9.3];
/// One or two early layers, others in each model, make massive activations. Even errors cost a
/// hundred times as much there, and each of those layers gets a part of that risk.
const UNWEIGHTED_DOWN: ByDepth = [5.0, 8.0, 4.0, 1.5, 0.8, 1.4, 3.0, 24.0];

fn unweighted(role: Role) -> (f64, ByDepth) {
    match role {
        Role::Head => (1.0, FLAT),
        Role::Embedding => (0.08, FLAT),
        Role::Query | Role::Key => (0.11, SCORES),
        Role::Value | Role::Other => (0.21, FLAT),
        Role::AttentionOutput => (0.07, VALUES),
        Role::Up | Role::Gate => (0.18, UP),
        Role::Down => (0.19, UNWEIGHTED_DOWN),
    }
}

/// The sum over all layers, and how it is spread.
fn weighted(role: Role) -> (f64, ByDepth) {
    match role {
        // The three tie their embeddings, so only the sum of these two is measured.
        Role::Head => (0.6, FLAT),
        Role::Embedding => (0.03, FLAT),
        Role::Query => (0.028, SCORES),
        Role::Key => (0.036, SCORES),
        Role::Value => (0.044, VALUES),
        Role::AttentionOutput => (0.026, VALUES),
        Role::Up => (0.075, UP),
        Role::Gate => (0.068, UP),
        Role::Down => (0.088, DOWN),
        // Not measured: a recurrent layer's projections and the like get the highest.
        Role::Other => (0.1, FLAT),
    }
}

/// What a squared relative `error` counts for. At two bits, starving one matrix to feed another was
/// measured to cost more than in proportion, and the table is too rough for that gamble.
pub(super) fn cautious(error: f64) -> f64 {
    error * (1.0 + 20.0 * error)
}

/// `is_head` holds for embeddings that give the logits too.
pub(super) fn usual(name: &str, is_head: bool, layers: u64, is_weighted: bool) -> f64 {
    let of_role = if is_weighted { weighted } else { unweighted };
    let roles: &[Role] = match Role::of(name) {
        Role::Embedding if is_head => &[Role::Head, Role::Embedding],
        Role::Value if name.contains("qkv") => &[Role::Query, Role::Key, Role::Value],
        Role::Gate if name.contains("gate_up") => &[Role::Gate, Role::Up],
        own => &[own],
    };
    let layers = layers.max(1);
    let depth = role::layer(name).map(|layer| match layer {
        0 => 0,
        _ if layer >= layers - 1 => 7,
        _ => 1 + (u128::from(layer - 1) * 6 / u128::from(layers - 2)) as usize,
    });
    let share = |&role: &Role| match of_role(role) {
        (sum, _) if role.is_vocabulary() => sum,
        (sum, by_depth) => sum * depth.map_or(1.0, |depth| by_depth[depth]) / layers as f64,
    };
    roles.iter().map(share).sum()
}
