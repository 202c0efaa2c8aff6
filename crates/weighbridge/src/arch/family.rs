//! The terms in which an architecture is described. One description serves both directions.

use std::collections::HashMap;

use super::config::Config;
use super::fields::{ConfigClass, Field};
use super::keys::{Key, KeyReader, KeyWriter};
use super::mtp::Mtp;
use super::rope::Rope;
use super::rule::Rule;
use super::window::Window;
use crate::error::Result;
use crate::model::{Losses, Model};
use crate::tokenizer::Capability;

/// All that the engine knows of particular architectures.
pub(crate) struct Registry {
    /// Of those with one GGUF name, the way back takes the first, unless a later one matches.
    pub families: &'static [&'static Family],
    /// By `model_type`.
    pub classes: HashMap<String, ConfigClass>,
}

/// One kind of Hugging Face model, and its form in GGUF.
pub(crate) struct Family {
    /// `general.architecture`. Several families may share one.
    pub name: &'static str,
    /// Values of `architectures`. The way back writes the first.
    pub classes: &'static [&'static str],
    /// The `model_type` of the multimodal model whose text model this is by default.
    pub wrapper: Option<&'static str>,
    /// The first has the vocabulary, and its `model_type` names the family.
    pub components: &'static [Component],
    pub tokenizer: &'static [Capability],
    /// Whether a GGUF's keys tell it from the first family of its name.
    pub matches_keys: fn(KeyReader) -> Result<bool>,
}

/// A stack of layers and the tensors around it, with its own settings and keys.
pub(crate) struct Component {
    /// Names transformers' config class, which has the fields and their defaults.
    pub model_type: &'static str,
    /// The objects of `config.json` that may hold its settings. Without one, the top level does.
    pub config: &'static [&'static str],
    /// What its tensors' names start with in a checkpoint. The first component's may lack it.
    pub prefix: &'static str,
    /// What stands before a layer's number in a checkpoint, and in GGUF.
    pub stack: [&'static str; 2],
    /// What stands between the architecture's name and its keys.
    pub key_prefix: &'static str,

    pub rules: &'static [&'static [Rule]],
    /// How other converters join its GGUF tensors. Such a file is taken apart before it is read.
    pub joined: &'static [Rule],
    pub head: Head,
    /// Pieces of tensor names that some checkpoints have, and what the rules call them.
    pub renames: &'static [(&'static str, &'static str)],
    /// Pieces of the names of tensors that llama.cpp has no use for.
    pub unused: &'static [&'static str],

    /// Settings that it names in its own way: the usual name, then its own.
    pub spellings: &'static [(&'static str, &'static str)],
    pub keys: &'static [&'static [Key]],
    /// Every field of the config class that no key carries. Others are ignored, as by transformers.
    pub fields: &'static [&'static [Field]],
    /// Empty if it has no RoPE.
    pub rope: &'static [Rope],
    pub window: Window,
    pub mtp: Mtp,
    /// What llama.cpp assumes for a key that a GGUF leaves out, as a JSON object of settings.
    pub assumed: &'static str,
    /// Fills in the settings that transformers derives from others.
    pub complete: fn(&mut Config) -> Result<()>,
    /// Writes the keys that need more than a [`Key`]. The weights have confirmed the sizes.
    pub write: fn(&Config, &mut KeyWriter, &mut Losses) -> Result<()>,
    /// The inverse of `write`. No size has been confirmed yet.
    pub read: fn(&Model, KeyReader, &mut Config) -> Result<()>,
}

/// Whether llama.cpp reads an output matrix apart from the embeddings.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Head {
    UnlessTied,
    Always,
    /// It always uses the embeddings.
    Never,
    /// An encoder has no logits.
    None,
}

impl Component {
    /// Whether the conversion acts on the field `name`. `None` if nothing classifies it.
    pub(super) fn reads(&self, name: &str) -> Option<bool> {
        let mut keys = self.keys.iter().copied().flatten();
        if name.ends_with("_token_id") || keys.any(|key| key.setting() == Some(name)) {
            return Some(true);
        }
        let field = self.fields.iter().copied().flatten().find(|f| f.names().contains(&name));
        field.map(|field| !matches!(field, Field::Irrelevant(_)))
    }
}
