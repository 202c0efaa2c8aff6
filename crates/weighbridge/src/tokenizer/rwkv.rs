//! RWKV's "world" vocabulary: an id, a Python literal and its length in bytes on each line. The
//! longest token that fits is taken, so there are no merges or scores.

use super::definition::Kind;
use super::files::{self, DECODER, token_text};
use super::special::id_key;
use super::vocabulary::{TokenType, Vocabulary};
use super::{MODEL, Target, template};
use crate::error::{Error, Result};
use crate::model::{Losses, Metadata, Model, SideFile};

pub(super) const FILE: &str = "rwkv_vocab_v20230424.txt";

/// Writes every `tokenizer.*` key.
pub(super) fn write(
    model: &Model,
    file: &SideFile,
    target: &Target,
    metadata: &mut Metadata,
    losses: &mut Losses,
) -> Result<()> {
    let (text, settings) = (file.text()?, files::settings(model)?);
    let lines = text.lines().filter(|line| !line.is_empty()).zip(1..).map(|(line, number)| {
        let message = || format!("its entry {number} is not an id, a literal and a length");
        token(line).ok_or_else(|| Error::malformed("tokenizer.rwkv", message()).in_file(FILE))
    });
    let tokens = lines.collect::<Result<Vec<_>>>()?;
    let added = settings.object(DECODER).unwrap_or_default();
    let added = added.0.iter().filter_map(|(id, token)| id.parse().ok().zip(token_text(token)));

    let mut vocabulary = Vocabulary::new(target.rows)?;
    // The list starts at 1. The id before it starts and ends every text.
    for (id, text) in [(0, "<s>")].into_iter().chain(added) {
        vocabulary.put(id, text, TokenType::Control, 0.0);
    }
    tokens.iter().for_each(|(id, text)| vocabulary.put(*id, text, TokenType::Normal, 0.0));
    vocabulary.report_excess(losses);
    metadata.set(MODEL, "rwkv");
    vocabulary.write(Kind::Other, metadata);
    // A blank line ends a turn.
    for (role, id) in [("bos", Some(0)), ("eos", Some(0)), ("eot", vocabulary.id_of(r"\n\n"))] {
        id.into_iter().for_each(|id| metadata.set(&id_key(role), id));
    }
    template::write(model, &settings, metadata, &mut losses.notes)
}

/// A line's id, and its bytes with the escapes that llama.cpp undoes.
fn token(line: &str) -> Option<(usize, String)> {
    let (id, rest) = line.split_once(' ')?;
    let (literal, len) = rest.rsplit_once(' ')?;
    let bytes = bytes_of(literal).filter(|bytes| len.parse() == Ok(bytes.len()))?;
    Some((id.parse().ok()?, bytes.escape_ascii().to_string()))
}

/// The value of what Python's `repr` gives for a string or for bytes.
fn bytes_of(literal: &str) -> Option<Vec<u8>> {
    let quoted = literal.strip_prefix('b').unwrap_or(literal);
    let is_text = quoted.len() == literal.len();
    let mut rest = quoted.strip_prefix(['\'', '"'])?.strip_suffix(['\'', '"'])?.chars();
    let mut value = String::new();
    while let Some(next) = rest.next() {
        let escape = if next == '\\' { Some(rest.next()?) } else { None };
        let mut by_number = |digits| {
            let digits = String::from_iter(rest.by_ref().take(digits));
            char::from_u32(u32::from_str_radix(&digits, 16).ok()?)
        };
        value.push(match escape {
            Some('n') => '\n',
            Some('r') => '\r',
            Some('t') => '\t',
            Some('x') => by_number(2)?,
            Some('u') => by_number(4)?,
            Some('U') => by_number(8)?,
            other => other.unwrap_or(next),
        });
    }
    match is_text {
        true => Some(value.into_bytes()),
        false => value.chars().map(|byte| u8::try_from(byte).ok()).collect(),
    }
}
