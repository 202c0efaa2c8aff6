//! State dicts and training checkpoints, with the bytes that Fucina reads and writes.
//!
//! ```
//! use weighbridge::checkpoint::{Checkpoint, LoadOptions, Target, TrainerState};
//! use weighbridge::{Tensor, Type};
//! # let home = tempfile::tempdir()?;
//! # let folder = home.path().join("run");
//!
//! let weights = vec![Tensor::new("w", Type::F32, &[1], 1.5_f32.to_le_bytes())?];
//! Checkpoint::new(TrainerState::new(100, 42), weights).save(&folder)?;
//!
//! let checkpoint = Checkpoint::open(&folder)?;
//! let mut w = [0; 4];
//! checkpoint.load_weights(&mut [Target::new("w", Type::F32, &[1], &mut w)], &LoadOptions::new())?;
//! assert_eq!((checkpoint.state.step, f32::from_le_bytes(w)), (100, 1.5));
//! # Ok::<(), weighbridge::Error>(())
//! ```
//!
//! A load is all or nothing. A save that fails or is killed leaves the old checkpoint or the new.

#[cfg(test)]
mod crash_tests;
mod optimizer;
mod state_dict;

use std::path::Path;

pub use state_dict::{LoadOptions, Target, Unmatched, load_state_dict, save_state_dict};

use crate::error::{Error, ErrorKind, Result};
use crate::exec::{self, Workers};
use crate::format::fucina::{self, OPTIMIZER_FILE, STATE_FILE};
pub use crate::format::fucina::{Algorithm, Frame, Optimizer, Slot, TrainerState};
use crate::format::{Output, Script, Step};
use crate::model::{Data, Model, Part, Tensor};
use crate::open;
use crate::store::Destination;

/// A checkpoint folder's contents. Opening reads headers only, and the tensors stay readable after
/// the folder is saved over.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Checkpoint {
    /// Where training stands.
    pub state: TrainerState,
    /// The model's weights, or the adapters' if the state has a `lora_rank`.
    pub weights: Vec<Tensor>,
    /// The optimizer's state. Evolution strategies have none.
    pub optimizer: Option<Frame>,
}

impl Checkpoint {
    /// A checkpoint without an optimizer.
    pub fn new(state: TrainerState, weights: Vec<Tensor>) -> Self {
        Self { state, weights, optimizer: None }
    }

    /// Opens a folder, after finishing or undoing a save that was interrupted there.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self> {
        let folder = folder.as_ref();
        let mut model = open::open(folder)?;
        let Some(training) = model.provenance.training.take() else {
            let message = format!("this is no checkpoint: it has no {STATE_FILE} of Fucina's");
            return Err(Error::new(ErrorKind::NotFound, message)
                .with_rule("checkpoint.uncommitted")
                .in_file(folder.display()));
        };
        let optimizer = training.optimizer.as_ref().map(|source| {
            fucina::read::from_source(source).map(|read| read.0).map_err(|e| e.in_file(source))
        });
        let (state, weights) = (TrainerState::from_json(&training.state)?, model.take_tensors());
        Ok(Self { state, weights, optimizer: optimizer.transpose()? })
    }

    /// Copies the weights into `targets`, as [`load_state_dict`] does.
    pub fn load_weights(&self, targets: &mut [Target], options: &LoadOptions) -> Result<Unmatched> {
        state_dict::load(&self.weights, targets, options)
    }

    /// Writes and syncs the folder, in place of any checkpoint there. Other files in it are kept.
    pub fn save(&self, folder: impl AsRef<Path>) -> Result<()> {
        self.save_with(folder, &Workers::new())
    }

    /// Like [`save`](Self::save), with a limit on threads and a listener that can stop it.
    pub fn save_with(&self, folder: impl AsRef<Path>, workers: &Workers) -> Result<()> {
        let weights_file = self.state.weights_file();
        let mut outputs = vec![Output::side_file(weights_file, state_dict::script(&self.weights)?)];
        if let Some(frame) = &self.optimizer {
            outputs.push(Output::side_file(OPTIMIZER_FILE, fucina::write::script(frame)?));
        }
        // It is what commits the others.
        let state = Script::of(Step::Bytes(self.state.to_json()?.into()));
        outputs.push(Output::entry(STATE_FILE.to_owned(), state));
        let destination = Destination::checkpoint(folder.as_ref(), weights_file, OPTIMIZER_FILE)?;
        exec::save(&destination, &outputs, workers)
    }
}

impl Model {
    /// A checkpoint folder opens as its weights. This adds the rest of it: tensors and keys under
    /// `optimizer.`, and keys under `trainer.`. Any other model comes back as it is.
    pub fn with_training_state(mut self) -> Result<Self> {
        let Some(training) = self.provenance.training.take() else { return Ok(self) };
        for (key, value) in TrainerState::from_json(&training.state)?.fields() {
            self.metadata.set(&format!("trainer.{key}"), value);
        }
        if let Some(source) = &training.optimizer {
            fucina::describe(source, "optimizer.", &mut self).map_err(|e| e.in_file(source))?;
            self.provenance.sources.push(source.clone());
        }
        Ok(self)
    }
}

/// What is stored is valid, but does not fit what the caller has.
fn mismatch(rule: &'static str, message: impl Into<String>) -> Error {
    Error::refused(rule, message)
}

/// The bytes of `tensor` where reading them cannot fail.
fn to_memory(tensor: &Tensor) -> Result<Part> {
    let part = tensor.data()?;
    match &part.data {
        Data::Extent { source, .. } if source.is_local() && source.path().is_none() => {
            Ok(part.clone())
        }
        _ => Ok(Part::inline(part.dtype, part.to_vec()?)),
    }
}
