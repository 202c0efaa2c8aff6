//! The tensors that llama.cpp runs without an adapter's pair, although it loads that pair.
//!
//! Its graphs apply a pair only where they call `build_lora_mm`. The table lists the matrices that
//! they multiply by directly, and `test_catalog_adapters.py` holds it to the pinned llama.cpp.

const LATENT_ATTENTION: &str = "attn_q attn_q_a attn_q_b attn_kv_a_mqa attn_kv_b";
const DELTA_ATTENTION: &str =
    "attn_qkv attn_k attn_v attn_output ssm_beta ssm_f_a ssm_f_b ssm_g_a ssm_g_b";
const INDEXER: &str = "indexer.attn_k indexer.attn_q_b indexer.proj indexer_compressor_gate";
const STREAM_MIXES: &str = "hc_attn_fn hc_ffn_fn";

/// Architectures, and names without the layer and `.weight`.
const DIRECT: &[(&str, &[&str])] = &[
    ("deepseek2 deepseek2-ocr mistral4", &[LATENT_ATTENTION, "output"]),
    ("deepseek32 glm-dsa dots3note mistral-large4", &[LATENT_ATTENTION, INDEXER, "output"]),
    ("deepseek4", &[STREAM_MIXES, "attn_output_a output"]),
    ("gemma3n", &["altup_router altup_predict_coef altup_correct_coef"]),
    ("glm5-next", &[LATENT_ATTENTION, DELTA_ATTENTION, INDEXER, STREAM_MIXES, "output"]),
    ("hy_v4", &[LATENT_ATTENTION, INDEXER, STREAM_MIXES, "attn_gate output"]),
    ("kimi-linear", &[LATENT_ATTENTION, DELTA_ATTENTION, "output"]),
    ("minicpm3", &[LATENT_ATTENTION]),
    ("nemotron_h nemotron_h_moe", &["ffn_latent_down ffn_latent_up"]),
    // Here a pair would act on encoder and decoder alike, which have a module each.
    ("t5", &["token_embd"]),
];

/// Whether llama.cpp adds a pair to the matrix `name`, or to each expert of that stack.
pub(super) fn takes_pair(architecture: &str, name: &str, is_stack: bool) -> bool {
    let name = name.strip_suffix(".weight").unwrap_or(name);
    let kind = match name.split_once("blk.").and_then(|(_, rest)| rest.split_once('.')) {
        Some((_, kind)) => kind,
        None if name == "token_embd" || name == "output" => name,
        // Classifiers, position tables and whatever else stands beside the layers.
        None => return false,
    };
    let has = |list: &str, word| list.split(' ').any(|own| own == word);
    let mut direct = DIRECT.iter().filter(|row| has(row.0, architecture)).flat_map(|row| row.1);
    is_stack == kind.ends_with("_exps") && !direct.any(|list| has(list, kind))
}
