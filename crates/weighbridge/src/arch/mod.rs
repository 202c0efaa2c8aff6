//! The engine that maps Hugging Face checkpoints to the GGUF that llama.cpp runs, and back.
//!
//! It knows no architecture: its callers pass a [`Registry`]. Both directions are lazy, and neither
//! guesses: a tensor without a place, a missing one or a shape that contradicts the settings is an
//! error, and a setting that cannot cross is refused by name.

mod checkpoint;
mod class;
mod compare;
mod config;
mod configured;
pub(crate) mod description;
mod export;
mod family;
mod fields;
mod import;
mod keys;
mod listing;
mod mapping;
mod mtp;
mod operation;
mod origins;
mod places;
mod pooling;
mod projector;
mod rearrange;
mod rope;
mod rule;
mod slots;
mod ternary;
#[cfg(test)]
mod tests;
mod unknown;
mod window;

use std::fs;
use std::path::Path;

pub(crate) use self::compare::compare;
pub(crate) use self::config::{Config, Dim, FULL, SLIDING};
pub(crate) use self::export::{Mapped, to_gguf};
pub(crate) use self::family::{Component, Family, Head, Projector, Registry};
pub(crate) use self::fields::Field;
pub(crate) use self::import::from_gguf;
pub(crate) use self::keys::{Key, KeyReader, KeyWriter};
pub use self::listing::Architecture;
pub(crate) use self::listing::list;
pub(crate) use self::mapping::{EMBEDDINGS, Options, has_config, is_mapped};
pub(crate) use self::mtp::Mtp;
pub(crate) use self::operation::{Context, Operation, code, from_values, map};
pub use self::origins::MatrixOrigin;
pub(crate) use self::origins::origins;
pub(crate) use self::places::{Place, Places};
pub(crate) use self::rearrange::{join, permute, slice};
pub(crate) use self::rope::{Rope, yarn_gain};
pub(crate) use self::rule::{Need, Rule, Series, many, only, over, rule};
pub(crate) use self::ternary::ROUND_TO_TERNARY;
pub(crate) use self::window::Window;
use crate::error::{Error, Result};
use crate::model::{Model, SideFile};
use crate::tokenizer;

/// Gives `model` the tokenizer files of `folder`, in place of its own.
pub(crate) fn replace_tokenizer(model: &mut Model, folder: &Path) -> Result<()> {
    let mut files = Vec::new();
    for prefix in ["", "additional_chat_templates/"] {
        let entries = match fs::read_dir(folder.join(prefix)) {
            Err(_) if !prefix.is_empty() => continue,
            entries => entries.map_err(|error| Error::from(error).in_file(folder.display()))?,
        };
        for entry in entries {
            let entry = entry?;
            let name = format!("{prefix}{}", entry.file_name().to_string_lossy());
            if tokenizer::is_file(&name) && entry.path().is_file() {
                files.push(SideFile::in_folder(folder, &name)?);
            }
        }
    }
    if files.is_empty() {
        return Err(tokenizer::missing().in_file(folder.display()));
    }
    files.sort_by(|a, b| a.name.cmp(&b.name));
    model.side_files.retain(|file| !tokenizer::is_file(&file.name));
    model.side_files.extend(files);
    Ok(())
}
