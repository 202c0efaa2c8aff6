//! Added tokens, which are looked for in the raw text before it is split.
//!
//! Four files can list them, each with ids. transformers uses those only for their order: a text
//! that the vocabulary has keeps its id, and any other gets the next free one.

use std::collections::{BTreeMap, HashMap, HashSet};

use indexmap::IndexMap;

use super::definition::{Added, Kind};
use super::files::{Class, DECODER, Files, named_tokens};
use super::vocabulary::{TokenType, Vocabulary, looks_special};
use super::{Capability, DEFINITION, SETTINGS, SPACE, sentencepiece};
use crate::error::{Error, Result};
use crate::model::{Losses, Notes, abridged};

/// Puts the added tokens into `vocabulary`, which has the ordinary ones, and gives those that
/// have an embedding.
pub(super) fn resolve(
    files: &Files,
    vocabulary: &mut Vocabulary,
    losses: &mut Losses,
) -> Result<Vec<Added>> {
    let (listed, described) = listed(files)?;
    let mut tokens = IndexMap::new();
    for added in user_defined(files).chain(defined(files, &listed, &mut losses.notes)).chain(listed)
    {
        tokens.insert(added.content.clone(), added);
    }
    let listed_count = tokens.len();
    for named in named_tokens(&files.settings) {
        tokens.entry(named.content.clone()).or_insert(named).special = Some(true);
    }

    let known: HashMap<_, _> = vocabulary
        .tokens()
        .filter_map(|(id, text, kind)| Some((tokens.get_index_of(text)?, (id, kind))))
        .collect();
    let (mut next, rows) = (vocabulary.next_id(), vocabulary.len() as u32);
    let first_free = next;
    let (mut placed, mut moved, mut left_out) = (Vec::new(), Vec::new(), Vec::new());
    for (index, mut added) in tokens.into_values().enumerate() {
        let (stated, known) = ((index < listed_count).then_some(added.id), known.get(&index));
        // Only the settings can give a placeholder in `tokenizer.model` its name.
        let renames = files.definition.is_none() && (files.class == Class::Generic || next >= rows);
        added.id = match (known, stated) {
            (Some(&(id, _)), _) => id,
            _ if added.content.is_empty() => continue,
            (None, Some(id)) if renames && id < first_free => id,
            _ => {
                next = next.saturating_add(1);
                next - 1
            }
        };
        if added.id >= rows {
            left_out.push(added.content);
            continue;
        }
        if stated.is_some_and(|id| id != added.id) {
            moved.push(format!("{} is {}", added.content, added.id));
        }
        // The reference converter keeps such a piece's type and score, and so do we.
        let is_special_piece = matches!(known, Some((_, TokenType::Control | TokenType::Unknown)));
        let is_redescribed = described.contains(&added.content)
            || files.proto.is_none()
            || (files.has_tokenizer_json() && files.target.has(Capability::VerbatimAddedTokens));
        if !is_special_piece || (is_redescribed && stated.is_some()) {
            let (text, kind) = entry(files, &added, known.is_some());
            match (files.kind, known) {
                (Kind::Unigram, Some((_, TokenType::Unknown))) => {}
                (Kind::Unigram, Some(_)) => vocabulary.mark(added.id, text, kind),
                _ => vocabulary.add(added.id, text, kind),
            }
        }
        placed.push(added);
    }
    note("left out added tokens without an embedding", &left_out, &mut losses.notes);
    note("some tokens get transformers' ids, not the listed ones", &moved, &mut losses.notes);
    Ok(placed)
}

fn note(what: &str, tokens: &[String], notes: &mut Notes) {
    if !tokens.is_empty() {
        let tokens = Vec::from_iter(tokens.iter().map(String::as_str));
        notes.push(format!("{what}: {}", abridged(&tokens, "tokens")));
    }
}

/// The list that every class adds, by id, and the texts of those that the settings describe.
fn listed(files: &Files) -> Result<(Vec<Added>, HashSet<String>)> {
    let mut listed = BTreeMap::new();
    let Some(decoder) = files.settings.object(DECODER) else {
        if let Some(file) = files.model.side_file("added_tokens.json") {
            for (content, id) in file.json::<BTreeMap<String, u32>>()? {
                listed.insert(id, Added { id, content, normalized: true, ..Added::default() });
            }
        }
        let defined = files.definition.iter().flat_map(|definition| &definition.added_tokens);
        listed.extend(defined.map(|added| (added.id, added.clone().with_kind())));
        return Ok((listed.into_values().collect(), HashSet::new()));
    };
    for (id, token) in &decoder.0 {
        let (Ok(id), Some(added)) = (id.parse(), Added::described(token)) else {
            let error = Error::malformed("tokenizer.added", "it is no id with a token's text");
            return Err(error.at_key(&format!("{DECODER}.{id}")).in_file(SETTINGS));
        };
        listed.insert(id, Added { id, ..added });
    }
    let described = listed.values().map(|added| added.content.clone()).collect();
    Ok((listed.into_values().collect(), described))
}

/// The pieces that SentencePiece's BPE takes whole. `tokenizer.json` lists them itself.
fn user_defined<'a>(files: &'a Files) -> impl Iterator<Item = Added> + use<'a> {
    let proto = files.proto.iter().filter(|proto| {
        files.definition.is_none() && proto.trainer_spec.model_type == sentencepiece::BPE
    });
    let pieces = proto.flat_map(|proto| proto.pieces.iter().zip(0..));
    pieces.filter(|(piece, _)| piece.r#type == TokenType::UserDefined as u64).map(|(piece, id)| {
        Added { id, content: piece.piece.clone(), special: Some(false), ..Added::default() }
    })
}

/// The added tokens of `tokenizer.json`, which only the generic class loads ahead of `listed`.
fn defined(files: &Files, listed: &[Added], notes: &mut Notes) -> Vec<Added> {
    let defined = files.definition.iter().flat_map(|definition| &definition.added_tokens);
    if files.class == Class::Generic || !files.has_tokenizer_json() {
        return defined.map(|added| added.clone().with_kind()).collect();
    }
    let kept = listed.iter().cloned().chain(named_tokens(&files.settings));
    let kept: HashSet<_> = kept.map(|added| added.content).collect();
    let ignored = defined.map(|added| added.content.clone()).filter(|text| !kept.contains(text));
    let what = format!(
        "as in transformers, tokens that {DEFINITION} adds and the {DECODER} of {SETTINGS} lacks \
         are not added"
    );
    note(&what, &Vec::from_iter(ignored), notes);
    Vec::new()
}

/// The text and type that make llama.cpp find `added`. `is_piece`: merges lead to it too.
fn entry(files: &Files, added: &Added, is_piece: bool) -> (String, TokenType) {
    let Added { content, special, .. } = added;
    let is_verbatim = match files.kind {
        Kind::MergedPieces => true,
        _ if files.proto.is_none() => false,
        _ => special.is_none() || files.target.has(Capability::VerbatimAddedTokens),
    };
    let is_special = *special == Some(true) || (!is_verbatim && looks_special(content));
    if files.target.hides(content).unwrap_or(is_special) {
        return (content.clone(), TokenType::Control);
    }
    // llama.cpp looks for it in the raw text, whose spaces are not marked yet.
    let stands_for_spaces = !is_verbatim
        && matches!(files.kind, Kind::Pieces | Kind::Unigram)
        && (is_piece || (added.normalized && files.class != Class::Llama));
    let text = if stands_for_spaces { content.replace(SPACE, " ") } else { content.clone() };
    (text, TokenType::UserDefined)
}
