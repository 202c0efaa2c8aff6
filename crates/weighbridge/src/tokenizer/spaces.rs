//! Spaces at the start of a text and beside added tokens, where llama.cpp has fewer choices than
//! transformers. What published models have and work with gets a note; the rest is a loss.

use super::definition::{Added, Kind, steps};
use super::files::{Class, Files};
use super::vocabulary::{TokenType, Vocabulary};
use super::{Capability, SPACE_PREFIX, TOKENS, set_flag};
use crate::model::{Array, Losses, Metadata, Value, abridged};

/// Our own key: the added tokens strip spaces just as llama.cpp makes them for a Phi-3.
const STRIPS_AS_PHI3: &str = "tokenizer.ggml.phi3_rstrip";
/// The special tokens that strip nothing there. With `</s>`, llama.cpp fails if one is missing.
const PHI3_UNSTRIPPED: [&str; 3] = ["<unk>", "<s>", "<|endoftext|>"];

/// Writes whether a space is put before the text.
pub(super) fn write_prefix(
    files: &Files,
    added: &[Added],
    metadata: &mut Metadata,
    losses: &mut Losses,
) {
    let stated = files.settings.flag("add_prefix_space");
    let own = match (&files.definition, &files.proto) {
        (Some(definition), _) => definition.has_space_prefix(),
        (None, proto) => proto.as_ref().is_some_and(|p| p.normalizer_spec.add_dummy_prefix),
    };
    let has_prefix = match (files.kind, files.class) {
        (Kind::ByteLevel | Kind::WordPiece, _) => stated,
        (Kind::MergedPieces, _) => Some(false),
        (Kind::Pieces, _) if files.target.has(Capability::NoSpacePrefix) => Some(false),
        (Kind::Pieces, Class::Llama) => stated.or(Some(true)),
        (_, Class::Generic) => Some(own),
        _ => stated.or(Some(own)),
    };
    set_flag(metadata, SPACE_PREFIX, has_prefix);
    match (files.kind, has_prefix) {
        (Kind::ByteLevel, Some(true)) if files.class == Class::Own => losses
            .lose("add_prefix_space", "llama.cpp's byte-level BPE puts no space before the text"),
        (Kind::Pieces, Some(true)) => {
            if let Some(exception) = prefix_exception(files, added) {
                losses.notes.push(format!(
                    "llama.cpp puts a space before a text and after each special token; \
                     transformers puts none {exception}"
                ));
            }
        }
        _ => {}
    }
}

/// Where transformers leaves out the space that llama.cpp puts before each run of ordinary text.
fn prefix_exception(files: &Files, added: &[Added]) -> Option<&'static str> {
    const NOT_LEGACY: &str = "after a special token or before another space, as `legacy` is off";
    const BEFORE_SPACES: &str = "before another space";
    let legacy = files.settings.flag("legacy");
    let definition = match (files.class, &files.definition) {
        (Class::Llama, _) if legacy == Some(true) => return Some(BEFORE_SPACES),
        (Class::Llama, _) => return Some(NOT_LEGACY),
        (_, None) => return (legacy == Some(false)).then_some(NOT_LEGACY),
        (_, Some(definition)) => definition,
    };
    let splitters = steps(&definition.pre_tokenizer);
    match splitters.iter().find(|step| step["type"] == "Metaspace") {
        Some(step) if step["prepend_scheme"] == "first" => Some(NOT_LEGACY),
        Some(_) => (!definition.doubles_first_space()).then_some(BEFORE_SPACES),
        None => (added.iter().any(|added| added.normalized))
            .then_some("after a `normalized` added token, which it finds only after a space"),
    }
}

/// Reports the added tokens that take spaces with them, or match only as whole words.
pub(super) fn check_added(
    kind: Kind,
    added: &[Added],
    vocabulary: &Vocabulary,
    metadata: &mut Metadata,
    losses: &mut Losses,
) {
    let names = |has: &dyn Fn(&Added) -> bool| {
        let names = Vec::from_iter(added.iter().filter(|a| has(a)).map(|a| &*a.content));
        (!names.is_empty()).then(|| abridged(&names, "tokens"))
    };
    if let Some(names) = names(&|added| added.single_word) {
        losses.lose("single_word", format!("llama.cpp also finds {names} within a word"));
    }
    // WordPiece drops all spaces anyway.
    if kind == Kind::WordPiece || names(&|added| added.lstrip || added.rstrip).is_none() {
        return;
    }
    if strips_as_phi3(added, vocabulary) {
        metadata.set(STRIPS_AS_PHI3, true);
        return losses.notes.push(
            "llama.cpp strips the spaces after this model's turn tokens, as transformers does, \
             only while general.name has \"Phi-3\" in it",
        );
    }
    let is_marker = |a: &Added| a.special == Some(true) || a.content.starts_with(['<', '[']);
    for (setting, side, is_left) in [("lstrip", "before", true), ("rstrip", "after", false)] {
        let strips = |added: &Added| if is_left { added.lstrip } else { added.rstrip };
        let effect = |names| format!("llama.cpp does not strip the spaces {side} {names}");
        if let Some(names) = names(&|added| strips(added) && !is_marker(added)) {
            losses.lose(setting, effect(names));
        }
        if let Some(names) = names(&|added| strips(added) && is_marker(added)) {
            losses.notes.push(format!("{}; transformers does ({setting})", effect(names)));
        }
    }
}

fn strips_as_phi3(added: &[Added], vocabulary: &Vocabulary) -> bool {
    let is_special =
        |kind| matches!(kind, TokenType::Control | TokenType::UserDefined | TokenType::Unknown);
    let theirs =
        vocabulary.tokens().filter(|&(_, text, kind)| is_special(kind) && phi3_strips(text));
    let mut ours = Vec::from_iter(added.iter().filter(|added| added.rstrip).map(|added| added.id));
    ours.sort_unstable();
    theirs.map(|token| token.0).eq(ours)
        && !added.iter().any(|added| added.lstrip)
        && PHI3_UNSTRIPPED.iter().chain(&["</s>"]).all(|text| vocabulary.id_of(text).is_some())
}

/// Whether this special token strips the spaces after it, in a model named after Phi-3.
pub(super) fn phi3_strips(text: &str) -> bool {
    !PHI3_UNSTRIPPED.contains(&text)
}

/// Whether llama.cpp takes the GGUF of `metadata` for a Phi-3.
pub(super) fn is_named_phi3(metadata: &Metadata) -> bool {
    let tokens = || metadata.get(TOKENS).and_then(Value::as_array).and_then(Array::strings);
    let has = |text: &&str| tokens().is_some_and(|mut all| all.any(|t| t == text.as_bytes()));
    !phi3_mentions(metadata.string("general.name").unwrap_or_default()).is_empty()
        && PHI3_UNSTRIPPED.iter().all(has)
}

/// The end of each "phi" that llama.cpp reads as the start of Phi-3.
fn phi3_mentions(name: &str) -> Vec<usize> {
    let lower = name.to_ascii_lowercase();
    let ends = lower.match_indices("phi").map(|(at, word)| at + word.len());
    ends.filter(|&end| lower[end..].starts_with('3') || lower[end..].starts_with("-3")).collect()
}

/// `label` as the `general.name` under which llama.cpp tokenizes as `metadata` should. A name that
/// mentions Phi-3 makes it strip the spaces after special tokens, or fail if it misses one.
pub(crate) fn loadable_name(label: &str, metadata: &Metadata) -> String {
    let (mut name, mentions) = (label.to_owned(), phi3_mentions(label));
    if metadata.get(STRIPS_AS_PHI3).is_none() {
        for &end in mentions.iter().rev() {
            name.replace_range(end..end + usize::from(label[end..].starts_with('-')), " ");
        }
    } else if mentions.is_empty() {
        match label.to_ascii_lowercase().find("phi 3") {
            Some(at) => name.replace_range(at + 3..at + 4, "-"),
            None => name.push_str(" (Phi-3)"),
        }
    }
    name
}
