//! Parts that some decoders share and Llama lacks: LayerNorm, GELU, and Q, K and V in one matrix.

use super::shared::*;

pub(super) const LAYER_NORM_FRAME: &[Rule] =
    &[EMBEDDINGS, FINAL_NORM.biased(), ATTENTION_NORM.biased(), FFN_NORM.biased()];

/// For a matrix with the rows of each KV head together: its queries, its key, then its value.
/// llama.cpp reads all queries first, then all keys, then all values.
pub(super) const UNGROUP_QKV: &[Operation] = &[Reorder(0, |config, _| {
    let (heads, groups) = (config.dim(Heads)?, config.key_value_heads()?);
    if !heads.is_multiple_of(groups) {
        let problem = format!("{heads} heads do not make {groups} equal groups");
        return Err(bad_setting("num_key_value_heads", problem));
    }
    let size = config.dim(HeadSize)?;
    let (key, value) = (heads / groups * size, (heads / groups + 1) * size);
    let stride = value + size;
    let in_every_group = |rows: std::ops::Range<u64>| {
        (0..groups).flat_map(move |group| rows.clone().map(move |row| group * stride + row))
    };
    Ok([0..key, key..value, value..stride].into_iter().flat_map(in_every_group).collect())
})];

pub(super) const KV_HEADS: Key = Count("attention.head_count_kv", "num_key_value_heads");
pub(super) const ROTARY_SIZE: Key = Derived("rope.dimension_count", Rotary);
pub(super) const STATED_HEAD_KEYS: &[Key] = &[
    KV_HEADS,
    Count("attention.key_length", "head_dim"),
    Count("attention.value_length", "head_dim"),
];
/// For a class that always has a `head_dim`.
pub(super) const HEAD_KEYS: &[Key] = &[
    KV_HEADS,
    Count("attention.key_length", "head_dim"),
    Derived("attention.key_length", HeadSize),
    Derived("attention.value_length", HeadSize),
];

pub(super) const SQUARED_RELU: Field = Fixed("hidden_act", r#"["relu2"]"#);
/// For an architecture whose heads llama.cpp expects to add up to the hidden size.
pub(super) const EVEN_HEADS: Field = FixedAt("head_dim", Quotient(&[Hidden, Heads]));
pub(super) const PARTIAL_ROPE: &[Rope] = &[Rope::Linear, Rope::Yarn, Rope::Partial];

/// Gives the setting `usual` the value that an older config has under the name `old`.
pub(super) fn adopt_setting(config: &mut Config, usual: &str, old: &str) {
    if let Some(value) = config.settings.get(old).cloned() {
        config.settings.set(usual, value);
    }
}

/// For some architectures, the reference converter spells out that RoPE is not scaled.
pub(super) fn mark_unscaled(keys: &mut KeyWriter) {
    if keys.get("rope.scaling.type").is_none() {
        keys.set("rope.scaling.type", "none");
    }
}

/// For an architecture that llama.cpp does not load without a sliding window.
pub(super) fn require_window(keys: &KeyWriter) -> Result<()> {
    let problem = "llama.cpp runs this architecture only if some layer has a window";
    keys.get(WINDOW_KEY).map(|_| ()).ok_or_else(|| bad_setting("sliding_window", problem))
}
