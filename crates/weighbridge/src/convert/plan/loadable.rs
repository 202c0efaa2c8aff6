//! No run may make a GGUF that llama.cpp refuses out of one that it takes. Faults that the source
//! already had are passed on, with a note.

use std::collections::HashMap;

use crate::convert::edit::Mapping;
use crate::convert::recipe::Recipe;
use crate::error::{Error, ErrorKind, Result};
use crate::format::gguf::loader::{self, Fault, Subject};
use crate::model::Model;

/// The loss to allow for a file that llama.cpp will not load.
const LOSS: &str = "loadable";

/// Refuses the faults that `output` has and its source had not, and notes the others.
pub(super) fn check(output: &mut Model, recipe: &Recipe) -> Result<()> {
    let faults = loader::check(output).faults;
    if faults.is_empty() {
        return Ok(());
    }
    // The source before any tensor was left out or renamed, and before the caller edited its keys.
    let mut source = recipe.inputs.models[0].clone();
    if !source.provenance.opened_keys.is_empty() {
        source.metadata = source.provenance.opened_keys.clone();
    }
    let mut earlier = HashMap::<_, usize>::new();
    loader::check(&source).faults.iter().for_each(|it| *earlier.entry(kind(it)).or_default() += 1);
    let (old, new): (Vec<_>, Vec<_>) = faults.iter().partition(|fault| match &fault.subject {
        // A folder's template is copied as it is.
        _ if fault.rule == "gguf.chat_template" && recipe.edits.mapping == Mapping::ToGguf => true,
        Subject::Key(key) if output.metadata.get(key) != source.metadata.get(key) => false,
        _ => earlier.get_mut(&kind(fault)).filter(|count| **count > 0).map(|it| *it -= 1).is_some(),
    });
    if !recipe.edits.mapping_options.allow_loss.iter().any(|name| name == LOSS) {
        let errors = new.iter().map(|fault| fault.to_error(ErrorKind::Refused));
        Error::all(errors.collect(), "faults would keep llama.cpp from using the output")
            .map_err(|error| error.with_option("to write it all the same", "allow_loss", LOSS))?;
    }
    for (faults, whose) in [(old, "as its source does"), (new, "as allowed")] {
        if let Some(first) = faults.first() {
            let count = match faults.len() {
                1 => "a fault".into(),
                count => format!("{count} faults"),
            };
            let first = first.to_error(ErrorKind::Malformed);
            output.notes.push(format!("the output has {count} for llama.cpp, {whose}: {first}"));
        }
    }
    Ok(())
}

/// What stays the same about a fault when layers are renumbered.
fn kind(fault: &Fault) -> (&'static str, String) {
    let subject = match &fault.subject {
        Subject::Model => fault.message.replace(|c: char| c.is_ascii_digit(), ""),
        Subject::Key(key) => key.clone(),
        Subject::Tensor(name) => loader::without_numbers(name),
    };
    (fault.rule, subject)
}
