//! What models share whose layers are partly recurrent. llama.cpp tells such a layer by its lack
//! of key-value heads.

use super::shared::*;

pub(super) const KEY_VALUE_HEADS_KEY: &str = "attention.head_count_kv";

/// The modules around the layers of Jamba, and of those that took its names over.
pub(super) const JAMBA_FRAME: &[Rule] = &[
    EMBEDDINGS,
    FINAL_NORM.named("final_layernorm"),
    ATTENTION_NORM,
    FFN_NORM.named("#.pre_ff_layernorm"),
];

/// The value of [`KEY_VALUE_HEADS_KEY`] for a layer.
pub(super) fn key_value_heads_if(config: &Config, attends: bool) -> Result<u64> {
    if attends { config.key_value_heads() } else { Ok(0) }
}

/// Which layers have a size other than zero under `key`. That size goes to `setting`.
pub(super) fn read_layers_with(
    keys: KeyReader,
    key: &str,
    config: &mut Config,
    setting: &str,
) -> Result<Vec<bool>> {
    let sizes = keys.list(key, config.blocks()?, Value::as_u64)?;
    let sizes = sizes.ok_or_else(|| keys.missing(key))?;
    if let Some(&size) = sizes.iter().find(|&&size| size > 0) {
        if sizes.iter().any(|&other| other != 0 && other != size) {
            return Err(keys.refusal(key, "this model's config has one size for all layers"));
        }
        config.settings.set(setting, size);
    }
    Ok(sizes.into_iter().take(config.layers()? as usize).map(|size| size > 0).collect())
}

/// Which layers have attention.
pub(super) fn read_attention_layers(keys: KeyReader, config: &mut Config) -> Result<Vec<bool>> {
    read_layers_with(keys, KEY_VALUE_HEADS_KEY, config, "num_key_value_heads")
}

/// Sets `layer_types`, where the layers without attention are of the `other` kind.
pub(super) fn read_layer_types(keys: KeyReader, config: &mut Config, other: &str) -> Result<()> {
    let attending = read_attention_layers(keys, config)?;
    let kinds = attending.into_iter().map(|attends| if attends { FULL } else { other });
    config.settings.set("layer_types", Vec::from_iter(kinds));
    Ok(())
}
