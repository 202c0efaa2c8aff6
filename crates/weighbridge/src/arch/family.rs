//! The terms in which an architecture is described. One description serves both directions.

use super::config::Config;
use super::fields::{ConfigClass, Field};
use super::keys::{Key, KeyReader, KeyWriter};
use super::mtp::Mtp;
use super::rope::Rope;
use super::rule::Rule;
use super::window::Window;
use crate::error::Result;
use crate::model::{Losses, Model, Settings};
use crate::tokenizer::Capability;

/// All that the engine knows of particular architectures.
pub(crate) struct Registry {
    /// Of those with one GGUF name, the way back takes the first, unless a later one matches.
    pub families: &'static [&'static Family],
    pub projectors: &'static [&'static Projector],
    /// A JSON object of [`ConfigClass`]es by `model_type`, with one line for each.
    pub classes: &'static str,
}

impl Registry {
    pub(super) fn class(&self, model_type: &str) -> ConfigClass {
        self.find_class(model_type).expect("the table is generated from the families")
    }

    /// The fields of the text model's config class, with their defaults.
    pub(crate) fn defaults(&self, model_type: &str) -> Option<Settings> {
        let class = self.find_class(&format!("{model_type}_text"));
        Some(class.or_else(|| self.find_class(model_type))?.defaults)
    }

    fn find_class(&self, model_type: &str) -> Option<ConfigClass> {
        let start = format!("\"{model_type}\": ");
        let line = self.classes.lines().find_map(|line| line.strip_prefix(&start))?;
        serde_json::from_str(line.trim_end_matches(',')).ok()
    }
}

/// One kind of Hugging Face model, and its form in GGUF.
pub(crate) struct Family {
    /// `general.architecture`. Several families may share one.
    pub name: &'static str,
    /// Values of `architectures`. The way back writes the first. A family without any is only
    /// ever the text model of its wrappers.
    pub classes: &'static [&'static str],
    /// The multimodal models whose text model this is by default: a `model_type` and a class.
    pub wrappers: &'static [(&'static str, &'static str)],
    /// What the names of the text model's tensors start with in a wrapper, besides the usual.
    pub text_prefixes: &'static [&'static str],
    /// What the names of a wrapper's other tensors start with, where nothing else tells them apart.
    pub towers: &'static [&'static str],
    /// The first has the vocabulary, and its `model_type` names the family.
    pub components: &'static [Component],
    pub tokenizer: &'static [Capability],
    /// Whether it is the one for these settings, where several families have one class.
    pub applies: fn(&Config) -> bool,
    /// Whether a GGUF's keys tell it from the first family of its name.
    pub matches_keys: fn(KeyReader) -> Result<bool>,
    /// Whether llama.cpp runs the `Dense` modules of a sentence-transformers model.
    pub runs_dense_modules: bool,
    /// Whether the keys and tensors of a GGUF give the checkpoint back.
    pub is_reversible: bool,
}

/// A multimodal model's vision and audio encoders, which llama.cpp reads from a file of their own.
///
/// Each component also sees the others' settings, as `vision_config.hidden_size` and the like, the
/// top level's as `outer.NAME`, the text model's as `text_config.NAME`, and those of the image
/// processor or feature extractor as `processor.NAME`.
pub(crate) struct Projector {
    /// Values of `architectures`.
    pub classes: &'static [&'static str],
    /// The first has the wrapper's `model_type` and the top level of its config. Any other is left
    /// out if the config lacks its object.
    pub components: &'static [Component],
    /// Whether a config of that `model_type` has these encoders, and not others.
    pub applies: fn(&Settings) -> bool,
}

/// A stack of layers and the tensors around it, with its own settings and keys.
pub(crate) struct Component {
    /// Names transformers' config class, which has the fields and their defaults.
    pub model_type: &'static str,
    /// The objects of `config.json` that may hold its settings, as paths with dots. Without one,
    /// the top level does.
    pub config: &'static [&'static str],
    /// What its tensors' names start with in a checkpoint. The first component's may lack it. A
    /// projector's names have lost a leading `model.` or `thinker.`.
    pub prefix: &'static str,
    /// The modules that stand outside that prefix. The first is the output matrix, if there is one.
    pub outside: &'static [&'static str],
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
    /// What its wrapper assumes in place of the class's defaults, as a JSON object of settings.
    pub defaults: &'static str,
    /// What llama.cpp assumes for a key that a GGUF leaves out, as a JSON object of settings.
    pub assumed: &'static str,
    /// Adds the settings that only a checkpoint's other files or its tensors tell.
    pub inspect: fn(&Model, &mut Config) -> Result<()>,
    /// Fills in the settings that transformers derives from others.
    pub complete: fn(&mut Config) -> Result<()>,
    /// Writes the keys that need more than a [`Key`], after all others. The weights have confirmed
    /// the sizes.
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
