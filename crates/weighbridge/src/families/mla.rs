//! DeepSeek's latent attention (MLA), which caches one compressed vector for all heads.

use super::shared::*;

/// The width of the compressed keys and values.
pub(super) const LATENT: Dim = Setting("kv_lora_rank");
/// The part of a key that RoPE does not rotate.
pub(super) const LATENT_KEY: Dim = Setting("qk_nope_head_dim");
pub(super) const LATENT_VALUE: Dim = Setting("v_head_dim");
pub(super) const EXPANDED: Dim = Sum(&[LATENT_KEY, LATENT_VALUE]);
pub(super) const QUERY_LATENT: Dim = Setting("q_lora_rank");
/// A model without positions has none.
pub(super) const ROTATED: Dim = Computed(|config, _| config.settings.count_or_zero(ROTATED_FIELD));
const ROTATED_FIELD: &str = "qk_rope_head_dim";
pub(super) const KEY: Dim = Sum(&[LATENT_KEY, ROTATED]);
pub(super) const QUERY: Dim = Product(&[Heads, KEY]);
pub(super) const CACHED: Dim = Sum(&[LATENT, ROTATED]);
pub(super) const QUERY_LATENT_KEY: &str = "attention.q_lora_rank";
pub(super) const KEY_SIZE_KEY: &str = "attention.key_length_mla";

pub(super) const PLAIN_QUERY: &[Rule] = &only(
    |config, _| Ok((!config.settings.is_on("q_lora_rank")).into()),
    [Q.shaped(&[QUERY, Hidden])],
);
pub(super) const LATENT_QUERY: &[Rule] = &only(
    |config, _| Ok(config.settings.is_on("q_lora_rank").into()),
    [
        rule("#.self_attn.q_a_proj", "#.attn_q_a", &[QUERY_LATENT, Hidden]),
        rule("#.self_attn.q_a_layernorm", "#.attn_q_a_norm", &[QUERY_LATENT]),
        rule("#.self_attn.q_b_proj", "#.attn_q_b", &[QUERY, QUERY_LATENT]),
    ],
);
pub(super) const LATENT_ATTENTION: &[Rule] = &[
    rule("#.self_attn.kv_a_proj_with_mqa", "#.attn_kv_a_mqa", &[CACHED, Hidden]),
    rule("#.self_attn.kv_a_layernorm", "#.attn_kv_a_norm", &[LATENT]),
    // It expands the latent into each head's key, then its value.
    many(
        &[("#.self_attn.kv_b_proj", &[Product(&[Heads, EXPANDED]), LATENT])],
        &[
            Reshape(&[Heads, EXPANDED, LATENT]),
            Split(1, &[LATENT_KEY, LATENT_VALUE]),
            On(0, &Transpose),
        ],
        &["#.attn_k_b", "#.attn_v_b"],
    ),
    O.shaped(&[Hidden, Product(&[Heads, LATENT_VALUE])]),
];

/// llama.cpp caches the latent as one key head, which serves as the value too.
pub(super) const LATENT_KEYS: &[Key] = &[
    Derived("attention.head_count_kv", ONE),
    Derived("attention.key_length", CACHED),
    Derived("attention.value_length", LATENT),
    Derived(KEY_SIZE_KEY, KEY),
    Count("attention.value_length_mla", "v_head_dim"),
    Count("attention.kv_lora_rank", "kv_lora_rank"),
    Count(QUERY_LATENT_KEY, "q_lora_rank"),
    Count("rope.dimension_count", ROTATED_FIELD),
    Real("attention.layer_norm_rms_epsilon", "rms_norm_eps"),
    VOCABULARY_SIZE,
];
/// MLA has its own sizes for these.
pub(super) const LATENT_HEADS: Field = Irrelevant(&["head_dim", "num_key_value_heads"]);

/// RoPE takes the rotated part for the whole head.
pub(super) fn complete_latent(config: &mut Config) -> Result<()> {
    config.settings.set("head_dim", config.settings.size(ROTATED_FIELD)?);
    Ok(())
}

/// llama.cpp knows the models without a latent query by their depth, and needs the key in others.
pub(super) fn write_query_latent(
    config: &Config,
    keys: &mut KeyWriter,
    losses: &mut Losses,
) -> Result<()> {
    let is_lite =
        matches!((config.layers()?, config.dim(Vocabulary)?), (26 | 27, _) | (48, 128_256));
    match (config.settings.is_on("q_lora_rank"), is_lite) {
        (false, false) => keys.set(QUERY_LATENT_KEY, 0_u32),
        (true, true) => {
            losses.lose("q_lora_rank", "at this depth, llama.cpp expects plain queries")
        }
        _ => {}
    }
    Ok(())
}

pub(super) fn read_latent(keys: KeyReader, config: &mut Config) -> Result<()> {
    let rotated = config.dim(ROTATED)?;
    let Some(key_size) = keys.count(KEY_SIZE_KEY)? else {
        let message = "files from before this key, which have attn_kv_b, are not mapped back";
        return Err(keys.refusal(KEY_SIZE_KEY, message));
    };
    config.settings.set("qk_nope_head_dim", key_size.saturating_sub(rotated));
    config.settings.set("head_dim", rotated);
    config.settings.set("num_key_value_heads", config.dim(Heads)?);
    config.settings.set("q_lora_rank", keys.count(QUERY_LATENT_KEY)?.filter(|&rank| rank > 0));
    Ok(())
}
