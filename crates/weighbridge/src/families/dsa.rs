//! DeepSeek's sparse attention (DSA), in which an indexer chooses the tokens that MLA attends to.

use super::mla::*;
use super::shared::*;

pub(super) const INDEX_HEADS: Dim = Setting("index_n_heads");
pub(super) const INDEX_HEAD: Dim = Setting("index_head_dim");
pub(super) const INDEX_QUERY: Dim = Product(&[INDEX_HEADS, INDEX_HEAD]);

pub(super) const INDEXER: [Rule; 4] = [
    rule("#.self_attn.indexer.wq_b", "#.indexer.attn_q_b", &[INDEX_QUERY, QUERY_LATENT]),
    rule("#.self_attn.indexer.wk", "#.indexer.attn_k", &[INDEX_HEAD, Hidden]),
    rule("#.self_attn.indexer.k_norm", "#.indexer.k_norm", &[INDEX_HEAD]).biased(),
    rule("#.self_attn.indexer.weights_proj", "#.indexer.proj", &[INDEX_HEADS, Hidden])
        .stored_as(Precision::F32),
];
pub(super) const INDEXER_KEYS: &[Key] = &[
    Needed("attention.indexer.head_count", "index_n_heads"),
    Needed("attention.indexer.key_length", "index_head_dim"),
    Needed("attention.indexer.top_k", "index_topk"),
];

pub(super) const INDEXER_TYPES: &str = "indexer_types";
pub(super) const INDEXER_TYPES_KEY: &str = "attention.indexer.types";
/// They say which layers have an indexer, and which share the choice of the one before.
pub(super) const INDEXER_SHARING: Field =
    Mapped(&[INDEXER_TYPES, "index_topk_pattern", "index_topk_freq", "index_skip_topk_offset"]);

/// Whether `layer` has an indexer of its own. An MTP layer has.
pub(super) fn has_indexer(config: &Config, layer: u64) -> Result<bool> {
    if layer >= config.layers()? {
        return Ok(true);
    }
    match config.of_layer(INDEXER_TYPES, layer)?.as_str() {
        Some("full") => Ok(true),
        Some("shared") if layer > 0 => Ok(false),
        _ => Err(bad_setting(INDEXER_TYPES, "each entry must be full, or shared after a full one")),
    }
}

/// Derives the list as GLM's configs do: from a pattern, or else from a period.
pub(super) fn complete_indexer_types(config: &mut Config) -> Result<()> {
    config.default_list(INDEXER_TYPES, |config, layer| {
        let settings = &config.settings;
        let letter = match (settings.get("index_topk_pattern"), settings.text("index_topk_pattern"))
        {
            (_, Some(letters)) => letters.chars().nth(layer as usize),
            (Some(_), None) => return config.of_layer("index_topk_pattern", layer).cloned(),
            (None, None) => {
                let period = settings.count_or_zero("index_topk_freq")?.max(1);
                let skipped = settings.count_or_zero("index_skip_topk_offset")?;
                let is_due = (layer + 1).saturating_sub(skipped).is_multiple_of(period);
                Some(if is_due { 'F' } else { 'S' })
            }
        };
        match letter {
            Some('F') => Ok("full".into()),
            Some('S') => Ok("shared".into()),
            _ => Err(bad_setting("index_topk_pattern", "this must have F or S for each layer")),
        }
    })
}

pub(super) fn write_indexer_types(config: &Config, keys: &mut KeyWriter) -> Result<()> {
    let owners = (0..config.layers()?).map(|layer| has_indexer(config, layer));
    keys.set(INDEXER_TYPES_KEY, Array::from_iter(owners.collect::<Result<Vec<_>>>()?));
    Ok(())
}

/// Without the key, the layers for which `usual` holds have an indexer.
pub(super) fn read_indexer_types(
    keys: KeyReader,
    config: &mut Config,
    usual: impl Fn(u64) -> bool,
) -> Result<()> {
    let layers = config.layers()?;
    let owners = keys.list(INDEXER_TYPES_KEY, layers, Value::as_bool)?;
    let owners = owners.unwrap_or_else(|| (0..layers).map(usual).collect());
    let kinds = owners.into_iter().map(|is_owner| if is_owner { "full" } else { "shared" });
    config.settings.set(INDEXER_TYPES, Vec::from_iter(kinds));
    Ok(())
}

/// RoPE takes as much of an indexer's head as of a key.
pub(super) fn complete_indexed_latent(config: &mut Config) -> Result<()> {
    if config.dim(ROTATED)? > config.dim(INDEX_HEAD)? {
        return Err(bad_setting("index_head_dim", "this is less than qk_rope_head_dim"));
    }
    complete_latent(config)
}
