//! Telling a training checkpoint from other folders, and choosing its weights.

use std::sync::Arc;

use super::detect;
use super::listing::Listing;
use crate::error::{Error, ErrorKind, Result};
use crate::format::fucina::{
    ADAPTERS_FILE, MARKER, MODEL_FILE, OPTIMIZER_FILE, STATE_FILE, TrainerState,
};
use crate::model::{Model, SideFile, Training};

/// Fucina's has some 600 bytes. Hugging Face's holds a whole log.
const LARGEST_STATE: u64 = 1 << 20;

/// The weights of the checkpoint in `listing`, and the files that it takes. `None` if the folder
/// is no checkpoint.
pub(super) fn read(
    listing: &dyn Listing,
    names: &[String],
) -> Result<Option<(Model, Vec<String>)>> {
    let has = |name: &str| names.iter().any(|present| present == name);
    let state_text = || match state_text(listing) {
        // Without an optimizer beside it, it may be another trainer's.
        Err(error) if error.kind() != ErrorKind::Io && !has(OPTIMIZER_FILE) => Ok(String::new()),
        outcome => outcome,
    };
    let text = has(STATE_FILE).then(state_text).transpose()?;
    let hint = "name its .safetensors file to read the weights alone";
    let text = match text {
        Some(text) if has(OPTIMIZER_FILE) || text.contains(MARKER) => text,
        None if has(OPTIMIZER_FILE) && (has(MODEL_FILE) || has(ADAPTERS_FILE)) => {
            let message = format!("saving this checkpoint did not finish: it has no {STATE_FILE}");
            let error = Error::malformed("checkpoint.uncommitted", message);
            return Err(error.in_file(listing).with_hint(hint));
        }
        _ => return Ok(None),
    };
    let state = TrainerState::from_json(&text)
        .map_err(|error| error.in_file(format!("{listing}: {STATE_FILE}")).with_hint(hint))?;
    // Fucina leaves the files of earlier saves in place, so the state decides.
    let weights = [state.weights_file(), MODEL_FILE, ADAPTERS_FILE].into_iter().find(|n| has(n));
    let weights = weights.ok_or_else(|| {
        let message = format!("this checkpoint has no {}", state.weights_file());
        Error::malformed("checkpoint.no_weights", message).in_file(listing)
    })?;
    let mut model = detect::read_in(listing, weights)?;
    let optimizer = has(OPTIMIZER_FILE).then(|| listing.open(OPTIMIZER_FILE)).transpose()?;
    // A trainer may be running, and files of two of its saves do not belong together.
    if state_text()? != text {
        return Err(Error::new(
            ErrorKind::Io,
            "the checkpoint was saved while it was being opened",
        )
        .with_rule("checkpoint.changed")
        .in_file(listing)
        .with_hint("try again"));
    }
    model.provenance.training = Some(Arc::new(Training { state: text, optimizer }));
    // Adapters keep the state as a side file: they mean nothing without its alpha.
    let used = [weights, OPTIMIZER_FILE]
        .into_iter()
        .chain((state.weights_file() == MODEL_FILE).then_some(STATE_FILE));
    Ok(Some((model, used.map(str::to_owned).collect())))
}

fn state_text(listing: &dyn Listing) -> Result<String> {
    let source = listing.open(STATE_FILE)?;
    if source.len() > LARGEST_STATE {
        let message = format!("a checkpoint's state may have at most {LARGEST_STATE} bytes");
        return Err(Error::over_limit("side_file.size", message).in_file(&source));
    }
    SideFile::of_source(&source.to_string(), &source).text()
}
