//! The rest of a checkpoint folder, which opening leaves unread.

use super::Verification;
use crate::error::{ErrorKind, Result};
use crate::model::Model;

/// The weights and the optimizer's buffers together. `None` if `model` is no checkpoint, or its
/// optimizer's frame is at fault.
pub(super) fn with_training_state(
    model: &Model,
    found: &mut Verification,
) -> Result<Option<Model>> {
    let Some(training) = &model.provenance.training else { return Ok(None) };
    found.checks.push("the trainer's state".into());
    found.checks.extend(training.optimizer.as_ref().map(|_| "the optimizer's frame".into()));
    match model.clone().with_training_state() {
        Ok(whole) => {
            found.warnings.extend_from_slice(&whole.notes()[model.notes().len()..]);
            Ok(Some(whole))
        }
        Err(error) if error.kind() == ErrorKind::Io => Err(error),
        Err(fault) => {
            found.faults.push(fault);
            Ok(None)
        }
    }
}
