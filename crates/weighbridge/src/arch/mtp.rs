//! MTP (multi-token prediction) layers, which rules number after the model's last layer.
//!
//! Their number comes from the tensors: transformers saves a model without them, and leaves the
//! setting that counts them as it was.

use super::config::Config;
use super::keys::{KeyReader, KeyWriter};
use crate::error::Result;

const KEY: &str = "nextn_predict_layers";
/// The module that each such layer has, and no other.
pub(super) const MARKER: &str = ".enorm.";

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Mtp {
    None,
    /// They follow the model's layers in a checkpoint, and are left out.
    Dropped,
    /// They follow the model's layers on both sides.
    Appended,
    /// A checkpoint has one, outside its stack. Each pair is a prefix of names there, and what the
    /// rules call that within a layer.
    Separate(&'static [(&'static str, &'static str)]),
    /// A checkpoint numbers them from zero after this prefix. They have no way back.
    Numbered(&'static str),
}

impl Mtp {
    pub(super) fn separate_names(self) -> &'static [(&'static str, &'static str)] {
        if let Self::Separate(names) = self { names } else { &[] }
    }

    /// What the rules call `name`, if it is in a numbered MTP layer. `stack` precedes their layers.
    pub(super) fn renumbered(self, name: &str, stack: &str, config: &Config) -> Option<String> {
        let Self::Numbered(prefix) = self else { return None };
        let (index, rest) = name.strip_prefix(prefix)?.split_once('.')?;
        let layer = config.layers().ok()?.checked_add(index.parse().ok()?)?;
        Some(format!("{stack}{layer}.{rest}"))
    }

    pub(super) fn write(self, config: &Config, keys: &mut KeyWriter) -> Result<()> {
        if config.mtp_layers > 0 || self == Self::Appended {
            keys.set_size("block_count", config.blocks()?)?;
            keys.set_size(KEY, config.mtp_layers)?;
        }
        Ok(())
    }

    /// Takes the MTP layers out of the count of layers, which includes them so far.
    pub(super) fn read(self, keys: KeyReader, config: &mut Config) -> Result<()> {
        let blocks = config.layers()?;
        let most = match self {
            Self::None => return Ok(()),
            Self::Dropped | Self::Numbered(_) => 0,
            Self::Separate(_) => 1.min(blocks - 1),
            Self::Appended => blocks - 1,
        };
        let count = keys.get(KEY, |count| count.as_u64().filter(|&n| n <= most))?;
        config.mtp_layers = count.unwrap_or(0);
        config.settings.set("num_hidden_layers", blocks - config.mtp_layers);
        config.settings.set("num_nextn_predict_layers", config.mtp_layers);
        Ok(())
    }
}
