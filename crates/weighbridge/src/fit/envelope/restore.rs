//! Opening an envelope. It comes from a file, so nothing in it is trusted.

use std::collections::{HashMap, HashSet};

use serde::Deserialize;

use super::{Envelope, KEY, VERSION, check_size, fingerprint, value};
use crate::error::{Error, ErrorKind, Result};
use crate::model::{Metadata, Model, SideFile, Value};

/// Gives `model` back all that its envelope holds, and hides the key.
///
/// An envelope that is stale, newer or damaged is ignored with a note, unless it has wrapped
/// tensors: their bytes would pass for values.
pub(crate) fn restore(model: &mut Model) -> Result<()> {
    let Some(stored) = model.metadata.remove(KEY) else { return Ok(()) };
    let text = match &stored {
        Value::String(bytes) => String::from_utf8_lossy(bytes),
        _ => "".into(),
    };
    match parse(&text).and_then(|envelope| restored(model.clone(), envelope)) {
        Ok(restored) => *model = restored,
        Err(error) if text.contains("\"wrapped\"") => {
            let hint = "its tensors are stored as raw bytes, and only this key records their real \
                types and shapes";
            return Err(error.at_key(KEY).with_hint(hint));
        }
        Err(error) => {
            model.provenance.has_ignored_envelope = true;
            // What a stale one holds belonged to other tensors, so nothing is lost with it.
            let is_stale = error.rule() == Some("envelope.stale");
            model.provenance.envelope_fault = (!is_stale).then(|| error.to_string());
            model.notes.push(format!("{KEY} is ignored: {error}"));
        }
    }
    Ok(())
}

fn parse(text: &str) -> Result<Envelope> {
    #[derive(Deserialize)]
    struct Versioned {
        version: u64,
    }
    let Versioned { version } = serde_json::from_str(text).map_err(damaged)?;
    if version != VERSION {
        let message = format!(
            "the envelope (Weighbridge's extra metadata) has version {version}, and this \
             release reads {VERSION}"
        );
        return Err(Error::new(ErrorKind::UnknownVersion, message).with_rule("envelope.version"));
    }
    check_size(text)?;
    serde_json::from_str(text).map_err(damaged)
}

fn restored(mut model: Model, envelope: Envelope) -> Result<Model> {
    if envelope.tensors != fingerprint(&model) {
        let message = "the envelope is stale: the tensors have changed since Weighbridge wrote \
            this extra metadata";
        return Err(Error::malformed("envelope.stale", message));
    }
    restore_tensors(&mut model, &envelope)?;

    value::restore_all(&envelope.keys, &mut model.metadata)
        .ok_or_else(|| damaged("a key has no value of its type"))?;
    let mut ordered = Metadata::new();
    let place = places(&envelope.key_order);
    let mut entries = Vec::from_iter(model.metadata.entries());
    entries.sort_by_key(|(key, _)| place(key));
    for (key, value) in entries.into_iter().filter(|(key, _)| &***key != KEY) {
        ordered.insert(key.clone(), value.clone());
    }
    model.metadata = ordered;
    model.provenance.is_ordered = envelope.ordered;

    // A file that lies beside the weights is newer than the one inside them.
    let mut present: HashSet<_> = model.side_files.iter().map(|file| file.name.clone()).collect();
    for file in envelope.side_files {
        if !SideFile::is_side_file(&file.name) {
            return Err(damaged(format!("'{}' is no name for a side file", file.name)));
        }
        if present.insert(file.name.clone()) {
            model.side_files.push(SideFile::inline(&file.name, file.base64.0));
        }
    }
    Ok(model)
}

fn restore_tensors(model: &mut Model, envelope: &Envelope) -> Result<()> {
    let mut wrapped: HashMap<_, _> =
        envelope.wrapped.iter().map(|entry| (&*entry.stored_as, entry)).collect();
    let annotated: HashMap<_, _> =
        envelope.annotated.iter().map(|entry| (&*entry.name, entry)).collect();
    let place = places(&envelope.tensor_order);
    let mut tensors = model.take_tensors();
    tensors.sort_by_cached_key(|tensor| place(tensor.name()));
    for tensor in tensors {
        let restored = match (wrapped.remove(tensor.name()), annotated.get(tensor.name())) {
            (Some(entry), _) => {
                let (restored, vector) = (entry.restore(&tensor)?, tensor.data()?);
                // Pieces of the vector have no digests of their own.
                let is_whole = restored.parts.iter().any(|part| part.len == vector.len);
                if vector.digest().is_some() && !is_whole {
                    model.provenance.backing.push((restored.name.clone(), vector.clone()));
                }
                restored
            }
            (_, Some(entry)) => {
                entry.restore(tensor).ok_or_else(|| damaged("an annotation does not fit"))?
            }
            _ => tensor,
        };
        model.push(restored)?;
    }
    match wrapped.keys().min() {
        Some(name) => Err(damaged("a wrapped tensor is missing").in_tensor(name)),
        None => Ok(()),
    }
}

/// A sort key that puts names in the recorded `order`, and those that it lacks last.
fn places(order: &[String]) -> impl Fn(&str) -> usize {
    let places: HashMap<_, _> = order.iter().map(String::as_str).zip(0..).collect();
    move |name| places.get(name).copied().unwrap_or(usize::MAX)
}

fn damaged(problem: impl std::fmt::Display) -> Error {
    Error::malformed(
        "envelope.json",
        format!("the envelope (Weighbridge's extra metadata) is damaged: {problem}"),
    )
}
