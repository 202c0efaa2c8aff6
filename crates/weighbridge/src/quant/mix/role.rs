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

pub(super) const PER_LAYER_EMBEDDING: &str = "per_layer_token_embd.weight";

const EMBEDDINGS: [&str; 2] = ["token_embd.weight", PER_LAYER_EMBEDDING];

const MARKS: [(&str, Role); 10] = [
    ("attn_qkv.weight", Role::Value),
    ("attn_qkv_gate.weight", Role::Value),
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
/// A mark with `^` must start the name.
#[rustfmt::skip]
const KEPT_MARKS: &[&str] = &[
    // Norms, routers and relative positions.
    "_norm.weight", "ffn_gate_inp.weight", "attn_rel_b.weight", "ffn_gate_tid2eid.weight",
    // Elementwise gates, and the indexers of sparse attention.
    "engram_gate.weight", "indexer.k_proj.weight", "indexer.q_proj.weight",
    // Gemma 3n.
    "altup", "laurel", "per_layer_model_proj",
    // Short convolutions.
    "ssm_conv1d", "shortconv.conv.weight", "conv2d_spatial.weight", "conv_dw",
    // Audio encoders and their codebooks.
    "^a.conv1d.", "^a.gen.wav.quant.", "a.rvq.codebook", "mm.a.code_embd",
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

const INKLING_MARKS: &[&str] =
    &["_conv.weight", "_clip.weight", "_res_query.weight", "attn_rel_bias.weight", ".loop_"];

/// Further marks of matrices that keep their type, by architecture.
#[rustfmt::skip]
const KEPT_BY_ARCHITECTURE: [(&str, &[&str]); 9] = [
    ("limite", &["attn_gate.weight", "attn_ve_gate.weight", "mudd_"]),
    ("inkling2", INKLING_MARKS),
    ("inkling2_loop", INKLING_MARKS),
    ("zaya1", &["ffn_router_", "cca_conv_grp"]),
    ("metis16", &["^depth_mem_", "^cont_", "stream_embd", "attn_pass_lora", "ffn_exp_embd", "hc_"]),
    ("kimi-k31", &["indexer.attn_q_b", "indexer.attn_k", "indexer.proj"]),
    ("glm5-next", &[
        "hc_", "indexer.attn_q_b", "indexer.attn_k", "indexer.proj", "indexer_compressor_gate",
        "indexer_compressor_ape", "ssm_f_a.weight", "ssm_f_b.weight", "ssm_g_a.weight",
        "ssm_g_b.weight", "ssm_beta.weight", "attn_kv_a_mqa.weight", "attn_k_b.weight",
        "attn_v_b.weight",
    ]),
    ("xing4_0", &["hc_"]),
    ("vllm-decision2", &["^decision."]),
];

/// Marks of small matrices that get `q8_0` in every mix of block types, by architecture.
const PRECISE_BY_ARCHITECTURE: [(&str, &[&str]); 2] = [
    ("glm5-next", &["attn_q_a", "attn_q_b", "nextn.eh_proj"]),
    ("muse-spark", &["ffn_latent", "attn_gate.weight"]),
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
pub(super) fn is_quantizable(architecture: &str, name: &str) -> bool {
    name.ends_with("weight") && !is_never_quantized(architecture, name)
}

pub(crate) fn is_never_quantized(architecture: &str, name: &str) -> bool {
    name.ends_with("weight")
        && (KEPT_NAMES.contains(&name)
            || has_any(name, KEPT_MARKS)
            || KEPT_BY_ARCHITECTURE.iter().any(|row| row.0 == architecture && has_any(name, row.1)))
}

pub(super) fn needs_eight_bits(architecture: &str, name: &str) -> bool {
    PRECISE_BY_ARCHITECTURE.iter().any(|row| row.0 == architecture && has_any(name, row.1))
}

pub(super) fn is_stack_of_experts(name: &str) -> bool {
    has_any(name, &["_exps.", "_chexps."])
}

fn has_any(name: &str, marks: &[&str]) -> bool {
    marks.iter().any(|mark| match mark.strip_prefix('^') {
        Some(start) => name.starts_with(start),
        None => name.contains(mark),
    })
}

/// Splits `blk.7.attn_q.weight` into 7 and `attn_q.weight`.
pub(super) fn split_layer(name: &str) -> Option<(u64, &str)> {
    let (number, rest) = name.strip_prefix("blk.")?.split_once('.')?;
    Some((number.parse().ok()?, rest))
}

pub(super) fn layer(name: &str) -> Option<u64> {
    Some(split_layer(name)?.0)
}
