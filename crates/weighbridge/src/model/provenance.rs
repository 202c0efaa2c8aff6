//! Where a model came from.

use std::sync::Arc;

use super::{Format, Metadata, Model, Name, Part, SideFile};
use crate::io::Source;

/// What is known of a model's files. Edits of the model leave it as it is.
#[derive(Clone, Default)]
pub(crate) struct Provenance {
    /// The files and folders beside it that no loader reads and nobody asked for.
    pub(crate) strays: Vec<String>,
    /// If one weights file was named, the side files beside it. They are no part of the model, so
    /// no copy has them, but they say what its tensors mean.
    pub(crate) neighbours: Vec<SideFile>,
    /// The weight files beside it that were not read and would add to it, such as a value head.
    pub(crate) extra_weights: Vec<String>,
    /// If one weights file was named, the adapter beside it, which naming the folder would apply.
    pub(crate) adapter_beside: Option<String>,
    /// The PEFT adapter in its folder, which transformers applies when it loads that folder.
    pub(crate) adapter: Option<Arc<Model>>,
    pub(crate) format: Option<Format>,
    /// The weight files that it was read from, the root or first part first.
    pub(crate) sources: Vec<Source>,
    /// The index that named them.
    pub(crate) index: Option<Source>,
    /// Whether its file has an envelope that could not be restored, and that no copy will have.
    pub(crate) has_ignored_envelope: bool,
    /// Why that envelope could not be read, unless it was merely stale.
    pub(crate) envelope_fault: Option<String>,
    /// Whether it is a file of bytes that only another file describes, and so has no tensors.
    pub(crate) is_data_shard: bool,
    /// The stored parts that state a digest, by file and offset.
    pub(crate) digested: Arc<[Part]>,
    /// Whether the caller has turned the checking of digests off.
    pub(crate) skips_digests: bool,
    /// A GGUF's keys as they were read. A copy may keep the faults that they had.
    pub(crate) opened_keys: Metadata,
    /// The name of its folder or repository, if it came from one.
    pub(crate) label: Option<String>,
    /// Whether the order of tensors and keys was stored on purpose, and so must be kept.
    pub(crate) is_ordered: bool,
    /// What else its folder holds, if that is a training checkpoint.
    pub(crate) training: Option<Arc<Training>>,
    /// For a tensor that is a piece or another form of bytes with a stated digest, those bytes.
    pub(crate) backing: Vec<(Name, Part)>,
    /// The width of the codes that its weights were decoded from, if a scheme such as GPTQ held
    /// them in fewer than 8 bits.
    pub(crate) code_bits: Option<u32>,
}

pub(crate) struct Training {
    /// The text of the trainer's state.
    pub(crate) state: String,
    pub(crate) optimizer: Option<Source>,
}
