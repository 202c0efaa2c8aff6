//! Whether a row of the embeddings stands for the same token in two models.

use crate::error::{Error, Result};
use crate::model::{Losses, Metadata, Model, Settings, SideFile, Value};
use crate::tokenizer::{self, Target};

const TOKENS: &str = "tokenizer.ggml.tokens";
const TYPES: &str = "tokenizer.ggml.token_type";
/// The type of a row that only pads the embeddings.
const UNUSED: i64 = 5;
/// More rows than any vocabulary has.
const MOST_ROWS: u64 = 1 << 20;

pub(super) fn lists_tokens(file: &SideFile) -> bool {
    tokenizer::is_file(&file.name) && !file.name.contains("chat_template")
}

/// How the vocabularies differ, if both models have one.
pub(super) fn difference(pair: [&Model; 2]) -> Option<String> {
    let files =
        pair.map(|model| Vec::from_iter(model.side_files.iter().filter(|it| lists_tokens(it))));
    let is_same = |(ours, theirs): (&&SideFile, &&SideFile)| {
        ours.name == theirs.name
            && ours.data.len == theirs.data.len
            && matches!((ours.read(), theirs.read()), (Ok(ours), Ok(theirs)) if ours == theirs)
    };
    let [ours, theirs] = &files;
    let has_keys = pair.map(|model| model.metadata.get(TOKENS).is_some());
    if (0..2).any(|side| files[side].is_empty() && !has_keys[side])
        || (has_keys == [false; 2]
            && ours.len() == theirs.len()
            && ours.iter().zip(theirs).all(is_same))
    {
        return None;
    }
    match pair.map(keys_of) {
        [Ok(ours), Ok(theirs)] => first_difference([&ours, &theirs]),
        [Err(error), _] | [_, Err(error)] => {
            Some(format!("their vocabularies cannot be compared: {}", error.without_hints()))
        }
    }
}

fn keys_of(model: &Model) -> Result<Metadata> {
    if model.metadata.get(TOKENS).is_some() {
        return Ok(model.metadata.clone());
    }
    let matrices = model.tensors().iter().filter(|tensor| tensor.shape.len() == 2);
    let rows = matrices.map(|tensor| tensor.shape[0]).max().unwrap_or(0).min(MOST_ROWS);
    let config = Settings::read(model, SideFile::CONFIG)?;
    let keys = |pre_tokenizer| {
        let (mut keys, target) =
            (Metadata::new(), Target { rows, config: &config, capabilities: &[], pre_tokenizer });
        tokenizer::write(model, &target, &mut keys, &mut Losses::default())?;
        keys.retain(|key, _| [TOKENS, TYPES].contains(&&**key));
        Ok(keys)
    };
    // How text is split does not matter here, so an unknown way is no fault.
    keys(Some("default")).or_else(|_: Error| keys(None))
}

fn first_difference(keys: [&Metadata; 2]) -> Option<String> {
    let [ours, theirs] = keys.map(|keys| {
        let list = |key| keys.get(key).and_then(Value::as_array);
        let tokens = list(TOKENS).and_then(|tokens| tokens.strings()).into_iter().flatten();
        let types = list(TYPES);
        tokens.enumerate().map(move |(id, token)| {
            let is_unused = types.and_then(|types| types.get(id)?.as_i64()) == Some(UNUSED);
            (String::from_utf8_lossy(token), is_unused)
        })
    });
    // Converters differ in how they name padding, and in how they write an added token's spaces.
    let spaced = |token: &str| token.replace('\u{2581}', " ");
    let mut differing = ours.zip(theirs).enumerate().filter(|(_, (ours, theirs))| {
        ours.0 != theirs.0 && !(ours.1 && theirs.1) && spaced(&ours.0) != spaced(&theirs.0)
    });
    let (id, ((ours, _), (theirs, _))) = differing.next()?;
    let count = 1 + differing.count();
    Some(format!(
        "the vocabularies differ in {count} of their tokens: number {id} is '{theirs}' here, and '{ours}' in the first model"
    ))
}
