//! The list of tokens, with exactly one entry for each embedding row.

use std::borrow::Cow;

use super::definition::Kind;
use super::{ADDED_SCORE, SCORES, SPACE, TOKENS, TYPES};
use crate::error::Result;
use crate::model::{Array, Losses, Metadata, limits};

const UNUSED_SCORE: f32 = -10_000.0;

/// GGUF's numbers, which are SentencePiece's.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum TokenType {
    Normal = 1,
    Unknown = 2,
    Control = 3,
    UserDefined = 4,
    Unused = 5,
    Byte = 6,
}

impl TokenType {
    pub(super) fn from_number(number: u64) -> Self {
        let others = [Self::Unknown, Self::Control, Self::UserDefined, Self::Unused, Self::Byte];
        others.into_iter().find(|&kind| kind as u64 == number).unwrap_or(Self::Normal)
    }
}

#[derive(Clone)]
struct Token<'a> {
    text: Cow<'a, str>,
    kind: TokenType,
    score: f32,
}

pub(super) struct Vocabulary<'a> {
    rows: Vec<Option<Token<'a>>>,
    /// Ordinary tokens whose ids have no row.
    excess: usize,
    /// The token for text that has no other, if the vocabulary itself says which.
    pub unknown: Option<u32>,
}

impl<'a> Vocabulary<'a> {
    pub(super) fn new(rows: u64) -> Result<Self> {
        limits::TOKENS.check(rows)?;
        Ok(Self { rows: vec![None; rows as usize], excess: 0, unknown: None })
    }

    pub(super) fn len(&self) -> usize {
        self.rows.len()
    }

    pub(super) fn put(&mut self, id: usize, text: &'a str, kind: TokenType, score: f32) {
        if kind == TokenType::Unknown && id < self.len() {
            self.unknown = Some(id as u32);
        }
        match self.rows.get_mut(id) {
            Some(row) => *row = Some(Token { text: text.into(), kind, score }),
            None => self.excess += 1,
        }
    }

    /// Puts in an added token, whose `id` has a row.
    pub(super) fn add(&mut self, id: u32, text: String, kind: TokenType) {
        self.rows[id as usize] = Some(Token { text: text.into(), kind, score: ADDED_SCORE });
    }

    /// Makes a token that is there an added one, with the score that it has.
    pub(super) fn mark(&mut self, id: u32, text: String, kind: TokenType) {
        if let Some(token) = &mut self.rows[id as usize] {
            (token.text, token.kind) = (text.into(), kind);
        }
    }

    pub(super) fn tokens(&self) -> impl Iterator<Item = (u32, &str, TokenType)> {
        (0..).zip(&self.rows).filter_map(|(id, row)| row.as_ref().map(|t| (id, &*t.text, t.kind)))
    }

    /// The id after the last token's.
    pub(super) fn next_id(&self) -> u32 {
        self.rows.iter().rposition(Option::is_some).map_or(0, |last| last as u32 + 1)
    }

    pub(super) fn id_of(&self, text: &str) -> Option<u32> {
        let is_it = |row: &Option<Token>| row.as_ref().is_some_and(|token| token.text == text);
        // Special tokens mostly come last.
        self.rows.iter().rposition(is_it).map(|id| id as u32)
    }

    pub(super) fn report_excess(&self, losses: &mut Losses) {
        if self.excess > 0 {
            let (excess, rows) = (self.excess, self.len());
            let effect =
                format!("{excess} tokens of the tokenizer lie past the model's {rows} rows");
            losses.lose("vocab_size", effect);
        }
    }

    pub(super) fn write(&self, kind: Kind, metadata: &mut Metadata) {
        let (mut bytes, mut ends) = (Vec::new(), Vec::with_capacity(self.len()));
        for (id, row) in self.rows.iter().enumerate() {
            let text =
                row.as_ref().map_or_else(|| format!("[PAD{id}]").into(), |t| Cow::from(&*t.text));
            // WordPiece splits at punctuation, so a token with any must be found in the raw text.
            let is_raw = row.as_ref().is_some_and(|token| match token.kind {
                TokenType::UserDefined => !token.text.chars().all(char::is_alphanumeric),
                other => other == TokenType::Control,
            });
            // llama.cpp marks the pieces that start a word, WordPiece those that do not.
            let pieces = match text.strip_prefix("##") {
                _ if kind != Kind::WordPiece || is_raw => ["", &*text],
                Some(rest) => ["", rest],
                None => [SPACE, &*text],
            };
            pieces.iter().for_each(|piece| bytes.extend_from_slice(piece.as_bytes()));
            ends.push(bytes.len());
        }
        metadata.set(TOKENS, Array::from_joined_strings(bytes, ends));
        let rows = self.rows.iter().map(Option::as_ref);
        if matches!(kind, Kind::Pieces | Kind::MergedPieces | Kind::Unigram) {
            let scores = rows.clone().map(|row| row.map_or(UNUSED_SCORE, |token| token.score));
            metadata.set(SCORES, Array::from_iter(scores));
        }
        let types = rows.map(|row| row.map_or(TokenType::Unused, |token| token.kind) as i32);
        metadata.set(TYPES, Array::from_iter(types));
    }
}

/// Publishers often forget to mark tokens of these shapes as special.
pub(super) fn looks_special(text: &str) -> bool {
    let brackets = [("<|", "|>"), ("<\u{ff5c}", "\u{ff5c}>"), ("<unused", ">")];
    brackets.iter().any(|(open, close)| text.starts_with(open) && text.ends_with(close))
        || ["<pad>", "<mask>", "<2mass>", "[@BOS@]"].contains(&text)
}
