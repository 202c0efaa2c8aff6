//! Fucina's optimizer frames and trainer state, and the names of a checkpoint's files.
//!
//! As a model, a frame is its buffers as tensors and all its other fields as keys.

mod frame;
pub(crate) mod read;
mod trainer_state;
pub(crate) mod write;

pub use frame::{Algorithm, Frame, Optimizer, Slot};
pub(crate) use trainer_state::MARKER;
pub use trainer_state::TrainerState;

use super::{Container, InFolder};
use crate::error::Result;
use crate::io::Source;
use crate::model::{Format, Model};

pub(crate) const MODEL_FILE: &str = "model.safetensors";
pub(crate) const ADAPTERS_FILE: &str = "adapters.safetensors";
pub(crate) const OPTIMIZER_FILE: &str = "optimizer.fucina";
pub(crate) const STATE_FILE: &str = "trainer_state.json";

impl TrainerState {
    /// The file that holds the weights of a checkpoint with this state.
    pub(crate) fn weights_file(&self) -> &'static str {
        if self.lora_rank.is_some() { ADAPTERS_FILE } else { MODEL_FILE }
    }
}

pub(crate) struct Fucina;

impl Container for Fucina {
    fn format(&self) -> Format {
        Format::FUCINA
    }

    fn extensions(&self) -> &'static [&'static str] {
        &["fucina", "fzt1"]
    }

    fn in_folder(&self) -> InFolder {
        InFolder::LAST_RESORT
    }

    fn recognizes(&self, head: &[u8]) -> bool {
        matches!(head, [b'F', b'Z', b'A', b'D', ..])
            || matches!(
                head,
                [b'F', b'Z', b'A' | b'D' | b'M' | b'S' | b'P' | b'O' | b'T', b'0'..=b'9', ..]
            )
    }

    fn read(&self, source: &Source) -> Result<Model> {
        let mut model = Model::read_from(Format::FUCINA, source);
        describe(source, "", &mut model)?;
        Ok(model)
    }
}

/// Adds the frame in `source` to `model`, with `prefix` before every name.
pub(crate) fn describe(source: &Source, prefix: &str, model: &mut Model) -> Result<()> {
    let (frame, trailing) = read::from_source(source)?;
    if trailing > 0 {
        model.notes.push(format!("{source} has {trailing} bytes after its frame"));
    }
    match &frame {
        Frame::Optimizer(optimizer) => describe_optimizer(optimizer, prefix, model),
        Frame::Set(members) => members.iter().enumerate().try_for_each(|(number, member)| {
            describe_optimizer(member, &format!("{prefix}{number}."), model)
        }),
        Frame::Tensors(tensors) => tensors
            .iter()
            .try_for_each(|tensor| model.push(tensor.renamed(&format!("{prefix}{}", tensor.name)))),
    }
}

fn describe_optimizer(optimizer: &Optimizer, prefix: &str, model: &mut Model) -> Result<()> {
    model.metadata.set(&format!("{prefix}algorithm"), optimizer.algorithm.name());
    model.metadata.set(&format!("{prefix}version"), optimizer.versions[0]);
    for (key, value) in optimizer.algorithm.settings() {
        model.metadata.set(&format!("{prefix}{key}"), value);
    }
    let (form, fallback_form) = optimizer.algorithm.forms();
    let own = optimizer.slots.iter().map(|slot| ("slots", slot, form));
    let fallback = optimizer.fallback.iter().filter_map(|s| Some(("fallback", s, fallback_form?)));
    for (list, slot, form) in own.chain(fallback) {
        let name = |field: &str| format!("{prefix}{list}.{}.{field}", slot.name);
        model.metadata.set(&name("rows"), slot.rows);
        model.metadata.set(&name("cols"), slot.cols);
        if form.has_step {
            model.metadata.set(&name("step"), slot.step);
        }
        if form.projection.is_some() {
            model.metadata.set(&name("seed"), slot.seed);
            model.metadata.set(&name("prev_norm"), slot.prev_norm);
        }
        for (field, buffer) in slot.buffers() {
            buffer.iter().try_for_each(|buffer| model.push(buffer.renamed(&name(field))))?;
        }
    }
    Ok(())
}
