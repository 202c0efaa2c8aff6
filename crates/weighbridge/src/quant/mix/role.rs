//! What a GGUF tensor name says: the layer, the job, and whether to quantize at all.
//!
//! The names are llama.cpp's.

/// The job of a matrix, as far as any mix cares.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Role {
    /// The projection to logits.
    Head,
    Embedding,
    Query,
    Key,
    /// Also a fused matrix that holds the values.
    Value,
    AttentionOutput,
    Up,
    Gate,
    Down,
    Other,
}

pub(super) const HEAD: &str = "output.weight";

const EMBEDDINGS: [&str; 2] = ["token_embd.weight", "per_layer_token_embd.weight"];

const MARKS: [(&str, Role); 9] = [
    ("attn_qkv.weight", Role::Value),
    ("attn_kv_b.weight", Role::Value),
    ("attn_v.weight", Role::Value),
    ("attn_k.weight", Role::Key),
    ("attn_q.weight", Role::Query),
    ("attn_output.weight", Role::AttentionOutput),
    ("ffn_up", Role::Up),
    ("ffn_gate", Role::Gate),
    ("ffn_down", Role::Down),
];

/// Tables that are looked up or added rather than multiplied by.
const KEPT_NAMES: [&str; 2] = ["position_embd.weight", "token_types.weight"];

/// A matrix whose name holds one of these is small, or goes to an operation that takes floats only.
#[rustfmt::skip]
const KEPT_MARKS: &[&str] = &[
    // Norms, routers and relative positions.
    "_norm.weight", "ffn_gate_inp.weight", "attn_rel_b.weight",
    // Gemma 3n.
    "altup", "laurel", "per_layer_model_proj",
    // Short convolutions.
    "ssm_conv1d", "shortconv.conv.weight",
    // RWKV.
    "time_mix_first.weight", "time_mix_lerp_fused.weight",
    "time_mix_w0.weight", "time_mix_w1.weight", "time_mix_w2.weight",
    "time_mix_v0.weight", "time_mix_v1.weight", "time_mix_v2.weight",
    "time_mix_a0.weight", "time_mix_a1.weight", "time_mix_a2.weight",
    "time_mix_g1.weight", "time_mix_g2.weight",
    "time_mix_decay_w1.weight", "time_mix_decay_w2.weight",
    // Vision towers.
    ".position_embd", ".rel_pos", ".patch_embd", ".patch_merger",
    "sam.pos_embd", "sam.neck.", "sam.net_",
];

impl Role {
    pub(super) fn of(name: &str) -> Self {
        match name {
            HEAD => Role::Head,
            _ if EMBEDDINGS.contains(&name) => Role::Embedding,
            _ => MARKS.iter().find(|row| name.contains(row.0)).map_or(Role::Other, |row| row.1),
        }
    }

    pub(super) fn is_vocabulary(self) -> bool {
        matches!(self, Role::Head | Role::Embedding)
    }
}

/// Whether a matrix of this name may change its type.
pub(super) fn is_quantizable(name: &str) -> bool {
    name.ends_with("weight")
        && !KEPT_NAMES.contains(&name)
        && !KEPT_MARKS.iter().any(|mark| name.contains(mark))
}

/// Splits `blk.7.attn_q.weight` into 7 and `attn_q.weight`.
pub(super) fn split_layer(name: &str) -> Option<(u64, &str)> {
    let (number, rest) = name.strip_prefix("blk.")?.split_once('.')?;
    Some((number.parse().ok()?, rest))
}

pub(super) fn layer(name: &str) -> Option<u64> {
    Some(split_layer(name)?.0)
}
