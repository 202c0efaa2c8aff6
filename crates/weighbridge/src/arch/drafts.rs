//! The layers for multi-token prediction. The table counts them on from the model's own layers.
//!
//! Their number comes from the tensors: transformers saves a model without them, and leaves the
//! setting that counts them as it was.

use std::collections::HashSet;

use super::checkpoint::table_name;
use super::config::Config;
use super::dim::Dim::{Constant, Hidden, Product, Vocabulary};
use super::family::Drafts;
use super::keys::{KeyReader, KeyWriter};
use super::row::{Need, Row, only, row};
use crate::error::Result;
use crate::model::Model;

const KEY: &str = "nextn_predict_layers";
pub(super) const SETTING: &str = "num_nextn_predict_layers";

/// What a drafting layer has besides an ordinary layer's tensors.
pub(super) const ROWS: &[Row] = &only(
    |config, layer| Ok((layer >= config.layers()?).into()),
    [
        row("layers.#.eh_proj", "blk.#.nextn.eh_proj", &[Hidden, Product(&[Constant(2), Hidden])]),
        row("layers.#.enorm", "blk.#.nextn.enorm", &[Hidden]),
        row("layers.#.hnorm", "blk.#.nextn.hnorm", &[Hidden]),
        row("layers.#.shared_head.norm", "blk.#.nextn.shared_head_norm", &[Hidden]),
    ],
);

/// Its own embeddings and head. Without them, it uses the model's.
pub(super) const VOCABULARY_ROWS: &[Row] = &only(
    |config, layer| Ok(if layer < config.layers()? { Need::Never } else { Need::Optional }),
    [
        row("layers.#.embed_tokens", "blk.#.nextn.embed_tokens", &[Vocabulary, Hidden]),
        row("layers.#.shared_head.head", "blk.#.nextn.shared_head_head", &[Vocabulary, Hidden]),
    ],
);

/// Modules under `mtp.`, and their names within a layer.
const APART: [(&str, &str); 5] = [
    ("mtp.fc.", "eh_proj."),
    ("mtp.pre_fc_norm_embedding.", "enorm."),
    ("mtp.pre_fc_norm_hidden.", "hnorm."),
    ("mtp.norm.", "shared_head.norm."),
    ("mtp.layers.0.", ""),
];

/// How many drafting layers the checkpoint `model` holds.
pub(super) fn count(model: &Model, config: &Config) -> Result<u64> {
    if config.family.drafts == Drafts::None {
        return Ok(0);
    }
    let names = model.tensors().iter().map(|tensor| table_name(config, &tensor.name));
    let drafting: HashSet<_> =
        names.filter(|name| name.contains(".enorm.")).filter_map(|name| layer_of(&name)).collect();
    Ok((config.layers()?..).take_while(|layer| drafting.contains(layer)).count() as u64)
}

/// How many of them the GGUF has.
pub(super) fn kept(config: &Config) -> u64 {
    if config.family.drafts == Drafts::LeftOut { 0 } else { config.drafts }
}

fn layer_of(name: &str) -> Option<u64> {
    name.strip_prefix("layers.")?.split_once('.')?.0.parse().ok()
}

/// Whether the tensor that the table calls `name` is in a drafting layer.
pub(super) fn holds(config: &Config, name: &str) -> bool {
    let layers = layer_of(name).zip(config.layers().ok());
    layers.is_some_and(|(layer, first)| (first..first + config.drafts).contains(&layer))
}

/// The prefix of the layer that a checkpoint keeps apart, if the family has one.
fn apart_prefix(config: &Config) -> Option<String> {
    let first = config.layers().ok().filter(|_| config.family.drafts == Drafts::Apart)?;
    Some(format!("layers.{first}."))
}

/// `name`, which has lost the family's base, with a drafting layer that is apart counted on.
pub(super) fn as_layer(config: &Config, name: &str) -> String {
    let moved = APART.iter().find_map(|(apart, within)| {
        let rest = name.strip_prefix(apart)?;
        Some(format!("{}{within}{rest}", apart_prefix(config)?))
    });
    moved.unwrap_or_else(|| name.to_owned())
}

/// What a checkpoint calls the tensor that the table calls `name`.
pub(super) fn published_name(config: &Config, name: &str) -> String {
    let in_layer = apart_prefix(config).and_then(|prefix| name.strip_prefix(&prefix));
    let moved = APART
        .iter()
        .find_map(|(apart, within)| Some(format!("{apart}{}", in_layer?.strip_prefix(within)?)));
    let base = if name.starts_with("lm_head.") { "" } else { config.family.base };
    moved.unwrap_or_else(|| format!("{base}{name}"))
}

pub(super) fn write(config: &Config, keys: &mut KeyWriter) -> Result<()> {
    if kept(config) > 0 || config.family.drafts == Drafts::Appended {
        keys.set_size("block_count", config.blocks()?)?;
        keys.set_size(KEY, kept(config))?;
    }
    Ok(())
}

/// Takes the drafting layers out of the count of layers, which includes them so far.
pub(super) fn read(keys: KeyReader, config: &mut Config) -> Result<()> {
    let blocks = config.layers()?;
    let most = match config.family.drafts {
        Drafts::None => return Ok(()),
        Drafts::LeftOut => 0,
        Drafts::Apart => 1.min(blocks - 1),
        Drafts::Appended => blocks - 1,
    };
    config.drafts = keys.get(KEY, |count| count.as_u64().filter(|&n| n <= most))?.unwrap_or(0);
    config.settings.set("num_hidden_layers", blocks - config.drafts);
    config.settings.set(SETTING, config.drafts);
    Ok(())
}
