//! The terms in which an architecture is described. One description serves both directions.

use super::config::{Config, Settings};
use super::dim::Dim;
use super::keys::{KeyReader, KeyWriter};
use super::row::Row;
use crate::error::Result;
use crate::model::{Losses, Model};
use crate::tokenizer::Capability;

/// One kind of Hugging Face model, and its form in GGUF.
pub(super) struct Family {
    /// `general.architecture`. Several families may share one.
    pub name: &'static str,
    pub model_type: &'static str,
    /// Values of `architectures`. The way back writes the first.
    pub classes: &'static [&'static str],
    /// What transformers assumes for a setting that the config leaves out, as a JSON object.
    pub defaults: &'static str,
    /// Settings that this family names in its own way: the usual name, then its own.
    pub spellings: &'static [(&'static str, &'static str)],
    /// The prefix of every tensor but the head. Checkpoints may lack it.
    pub base: &'static str,
    /// Pieces of tensor names that some checkpoints have, and what the rows call them.
    pub renames: &'static [(&'static str, &'static str)],
    /// Pieces of the names of tensors that llama.cpp has no use for.
    pub unused: &'static [&'static str],
    pub tensors: &'static [&'static [Row]],
    pub head: Head,
    pub keys: &'static [&'static [Key]],
    /// Settings that llama.cpp fixes, each with a JSON list of the values that match it. The way
    /// back writes the first.
    pub fixed: &'static [(&'static str, &'static str)],
    pub rope: Rope,
    pub window: Window,
    /// Set where the config has a `query_pre_attn_scalar`. llama.cpp takes the head size for it,
    /// but at this many layers the hidden size per head.
    pub query_scale_exception: Option<u64>,
    pub drafts: Drafts,
    pub tokenizer: &'static [Capability],
    /// Set if it is a family only as the text model of this `model_type`.
    pub wrapper: Option<&'static str>,
    /// Whether a GGUF's keys tell it from the first family of its name.
    pub has_mark: fn(KeyReader) -> Result<bool>,
    /// What llama.cpp assumes for a key that a GGUF leaves out, as a JSON object of settings.
    pub assumed: &'static str,
    /// Fills in the settings that transformers derives from others.
    pub complete: fn(&mut Config) -> Result<()>,
    /// Writes the keys that need more than a [`Key`]. The weights have confirmed the sizes.
    pub write: fn(&Config, &mut KeyWriter, &mut Losses) -> Result<()>,
    /// The inverse of `write`. No size has been confirmed yet.
    pub read: fn(&Model, KeyReader, &mut Config) -> Result<()>,
}

impl Family {
    pub(super) fn defaults(&self) -> Settings {
        serde_json::from_str(self.defaults).expect("the table's defaults are JSON")
    }

    pub(super) fn has_default(&self, setting: &str) -> bool {
        self.defaults().get(setting).is_some()
    }
}

/// Whether llama.cpp reads an output matrix apart from the embeddings.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Head {
    UnlessTied,
    Always,
    /// It always uses the embeddings.
    Never,
    /// An encoder has no logits.
    None,
}

/// The rope kinds that llama.cpp runs for a family.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Rope {
    None,
    /// Plain, linear and YaRN.
    Scaled,
    /// Those, Llama 3's divisors and LongRoPE.
    Llama,
    /// Those of `Scaled`, and LongRoPE, on all or part of each head.
    Phi3,
    /// Those of `Scaled`, with a plain rope of its own for the sliding layers.
    Gemma3,
    /// Those of `Scaled`, on part of each head.
    Partial,
    /// Likewise, in sections for the positions of images.
    Sections,
    /// Plain, and the YaRN of latent attention, which raises all of a head's attention alike.
    Latent,
    /// Those of `Scaled`, with queries that grow with their position.
    Ministral,
    /// Plain, with the slower waves stopped in the layers with full attention.
    Proportional,
}

impl Rope {
    pub(super) fn may_be_partial(self) -> bool {
        matches!(self, Self::Phi3 | Self::Partial | Self::Sections)
    }
}

/// What becomes of the layers for multi-token prediction, which draft tokens past the next one.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Drafts {
    None,
    /// They follow the model's layers, and llama.cpp has no place for them.
    LeftOut,
    /// They follow the model's layers, on both sides.
    Appended,
    /// A checkpoint has one under `mtp.`, and GGUF after the model's layers.
    Apart,
}

/// What a family's `sliding_window` means, and what llama.cpp makes of it.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Window {
    None,
    /// It applies to every layer, and GGUF has no place for it.
    Lost,
    /// Likewise, but only with `use_sliding_window`, and perhaps only to the last layers.
    LostIfUsed,
    /// GGUF records it, and llama.cpp runs without it, so the context is capped at the window.
    Recorded,
    /// It applies to all layers but every n-th, where `usual` is the default n on both sides. If
    /// it is `optional`, llama.cpp takes a file without a window to have none.
    Periodic {
        usual: u64,
        optional: bool,
    },
}

/// A key under the architecture's name.
pub(super) enum Key {
    /// A `u32` and its setting. Absent on one side, it is absent on the other.
    Count(&'static str, &'static str),
    /// An `f32` and its setting, likewise.
    Real(&'static str, &'static str),
    /// An `f32` that llama.cpp replaces with a default, so that its setting cannot be off.
    AlwaysOn(&'static str, &'static str),
    /// A `u32` that follows from other settings.
    Derived(&'static str, Dim),
    /// A constant `f32`.
    Constant(&'static str, f32),
    /// Constant text.
    Text(&'static str, &'static str),
}
