//! Hyper-connections: residual streams, which each block reads and writes in learned shares.

use super::shared::*;

pub(super) const STREAMS: Dim = Setting("hc_mult");
pub(super) const ALL_STREAMS: Dim = Product(&[STREAMS, Hidden]);
/// For each stream: a share to read, a share to write, and a share of each stream.
const MIXES: Dim = Product(&[Sum(&[TWO, STREAMS]), STREAMS]);

/// A parameter that sets shares. Rounding it would disturb every stream.
pub(super) const fn mixer(
    source: &'static str,
    target: &'static str,
    shape: &'static [Dim],
) -> Rule {
    rule(source, target, shape).bare().stored_as(Precision::F32)
}

/// The manifold-constrained kind (mHC), which also mixes the streams with each other.
pub(super) const MHC: [Rule; 6] = [
    mixer("#.hc_attn_fn", "#.hc_attn_fn", &[MIXES, ALL_STREAMS]),
    mixer("#.hc_attn_base", "#.hc_attn_base", &[MIXES]),
    mixer("#.hc_attn_scale", "#.hc_attn_scale", &[THREE]),
    mixer("#.hc_ffn_fn", "#.hc_ffn_fn", &[MIXES, ALL_STREAMS]),
    mixer("#.hc_ffn_base", "#.hc_ffn_base", &[MIXES]),
    mixer("#.hc_ffn_scale", "#.hc_ffn_scale", &[THREE]),
];
/// It joins the streams after the last layer.
pub(super) const STREAM_HEAD: &[Rule] = &[
    mixer("hc_head_fn", "output_hc_fn", &[STREAMS, ALL_STREAMS]),
    mixer("hc_head_base", "output_hc_base", &[STREAMS]),
    mixer("hc_head_scale", "output_hc_scale", &[ONE]),
];

pub(super) const STREAM_KEYS: &[Key] =
    &[Needed("hyper_connection.count", "hc_mult"), Real("hyper_connection.epsilon", "hc_eps")];
pub(super) const SINKHORN_KEY: Key =
    Count("hyper_connection.sinkhorn_iterations", "hc_sinkhorn_iters");

pub(super) fn require_four_streams(config: &Config) -> Result<()> {
    match config.dim(STREAMS)? {
        4 => Ok(()),
        _ => Err(bad_setting("hc_mult", "llama.cpp runs this model only with 4 streams")),
    }
}
