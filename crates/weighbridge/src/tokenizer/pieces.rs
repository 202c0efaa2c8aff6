//! SentencePiece vocabularies, from `tokenizer.model` or from the `tokenizer.json` made of one.

use std::collections::{HashMap, HashSet};

use super::definition::{Definition, Kind};
use super::sentencepiece::{self, ModelProto};
use super::vocabulary::{TokenType, Vocabulary};
use super::{ADDED_SCORE, SENTENCEPIECE};
use crate::error::{Error, Result};
use crate::model::{Losses, abridged};

/// Longer tokens are runs of one character, and checking one takes the square of its length.
const LONGEST_CHECKED: usize = 64;

pub(super) fn kind(proto: &ModelProto) -> Result<Kind> {
    match proto.trainer_spec.model_type {
        sentencepiece::BPE => Ok(Kind::Pieces),
        sentencepiece::UNIGRAM => Ok(Kind::Unigram),
        _ => Err(Error::unsupported("tokenizer.kind", "it is neither BPE nor Unigram")
            .in_file(SENTENCEPIECE)),
    }
}

/// The byte that a token such as `<0x0A>` stands for.
fn byte_of(text: &str) -> Option<u8> {
    let digits = text.strip_prefix("<0x")?.strip_suffix('>').filter(|digits| digits.len() == 2)?;
    u8::from_str_radix(digits, 16).ok()
}

fn piece_type(text: &str) -> TokenType {
    if byte_of(text).is_some() { TokenType::Byte } else { TokenType::Normal }
}

fn added_texts<'a>(definition: &'a Definition) -> HashSet<&'a str> {
    definition.added_tokens.iter().map(|added| &*added.content).collect()
}

/// `proto` with the names that `definition` gives its placeholders, if both have the same ordinary
/// tokens and merge them in the same order.
pub(super) fn reconciled(mut proto: ModelProto, definition: &Definition) -> Option<ModelProto> {
    let (added, tokens) = (added_texts(definition), &definition.model.vocab.tokens);
    let mut shared = 0;
    for (text, id) in tokens {
        let piece = proto.pieces.get_mut(*id as usize);
        shared += usize::from(piece.is_some());
        match piece {
            Some(piece) if piece.piece == *text => {}
            // Gemma's `tokenizer.json` has a tab in place of its byte token.
            Some(piece) if byte_of(&piece.piece).is_some_and(|b| text.as_bytes() == [b]) => {}
            _ if !added.contains(&**text) => return None,
            Some(piece) => (piece.piece, piece.r#type) = (text.to_string(), 0),
            None => {}
        }
    }
    let merged = proto.pieces.iter().filter(|piece| {
        TokenType::from_number(piece.r#type) == TokenType::Normal && !added.contains(&*piece.piece)
    });
    let scores: HashMap<_, _> = merged.map(|piece| (&*piece.piece, piece.score)).collect();
    let merges = definition.model.merges.iter();
    let scores = merges.filter_map(|merge| scores.get(&*merge.replacen(' ', "", 1)));
    let agrees = shared == proto.pieces.len() && scores.is_sorted_by(|a, b| a >= b);
    agrees.then_some(proto)
}

pub(super) fn fill_from_proto<'a>(proto: &'a ModelProto, vocabulary: &mut Vocabulary<'a>) {
    for (id, piece) in proto.pieces.iter().enumerate() {
        // A user-defined piece is special only as one of the added tokens.
        let kind = match TokenType::from_number(piece.r#type) {
            TokenType::UserDefined => TokenType::Normal,
            kind => kind,
        };
        vocabulary.put(id, &piece.piece, kind, piece.score);
    }
}

/// For a Unigram model.
pub(super) fn fill_from_scores<'a>(definition: &'a Definition, vocabulary: &mut Vocabulary<'a>) {
    let model = &definition.model;
    for ((text, id), score) in model.vocab.tokens.iter().zip(&model.vocab.scores) {
        let kind = match model.byte_fallback {
            _ if model.unk_id == Some(*id) => TokenType::Unknown,
            true => piece_type(text),
            false => TokenType::Normal,
        };
        vocabulary.put(*id as usize, text, kind, *score);
    }
}

/// For the tokenizer that takes the merges, and reads no score.
pub(super) fn fill_for_merging<'a>(definition: &'a Definition, vocabulary: &mut Vocabulary<'a>) {
    for (text, id) in &definition.model.vocab.tokens {
        vocabulary.put(*id as usize, text, piece_type(text), ADDED_SCORE);
    }
}

/// llama.cpp merges the pair with the best score first, so a token scores by its first merge's
/// rank. It merges any pair that makes a token, so each that it can meet must be listed.
pub(super) fn fill_from_merges<'a>(
    definition: &'a Definition,
    vocabulary: &mut Vocabulary<'a>,
    losses: &mut Losses,
) {
    let (merges, added) = (&definition.model.merges, added_texts(definition));
    let pairs = merges.iter().filter_map(|merge| merge.split_once(' '));
    let mut first_ranks = HashMap::with_capacity(merges.len());
    for (rank, (left, right)) in pairs.clone().enumerate() {
        first_ranks.entry([left, right].concat()).or_insert(rank);
    }
    let mut ranks = HashMap::with_capacity(definition.model.vocab.tokens.len());
    for (text, id) in &definition.model.vocab.tokens {
        let rank = first_ranks.get(&**text).copied().unwrap_or(merges.len());
        vocabulary.put(*id as usize, text, piece_type(text), -(rank as f32));
        ranks.insert(&**text, rank);
    }
    ranks.retain(|text, _| !added.contains(text));
    let pairs: HashSet<_> = pairs.collect();
    let texts = definition.model.vocab.tokens.iter().map(|token| &*token.0);
    let unlisted = Vec::from_iter(texts.filter(|text| {
        text.len() <= LONGEST_CHECKED
            && ranks.contains_key(text)
            && last_merge(text, &ranks).is_some_and(|pair| !pairs.contains(&pair))
    }));
    if !unlisted.is_empty() {
        let names = abridged(&unlisted, "tokens");
        losses.lose(
            "merges",
            format!("llama.cpp would form {names}, which no BPE merge of this tokenizer produces"),
        );
    }
}

/// The two parts from which merging by `ranks` forms `text`. They are the same in any context.
fn last_merge<'a>(text: &'a str, ranks: &HashMap<&str, usize>) -> Option<(&'a str, &'a str)> {
    let mut cuts = Vec::from_iter(text.char_indices().map(|(at, _)| at).chain([text.len()]));
    while cuts.len() > 3 {
        let pairs = cuts.windows(3).zip(1..);
        let ranked =
            pairs.filter_map(|(ends, cut)| Some((ranks.get(&text[ends[0]..ends[2]])?, cut)));
        cuts.remove(ranked.min()?.1);
    }
    (cuts.len() == 3).then(|| text.split_at(cuts[1]))
}

/// Reports where llama.cpp treats a character without a token otherwise than the tokenizer.
pub(super) fn check_byte_fallback(kind: Kind, vocabulary: &Vocabulary, losses: &mut Losses) {
    // UTF-8 has no other bytes.
    let mut lacks: [bool; 256] = std::array::from_fn(|byte| !matches!(byte, 0xc0 | 0xc1 | 0xf5..));
    let mut has_bytes = false;
    for (_, text, token_type) in vocabulary.tokens() {
        has_bytes |= token_type == TokenType::Byte;
        if let Some(byte) = byte_of(text).or(text.bytes().next().filter(|_| text.len() == 1)) {
            lacks[usize::from(byte)] = false;
        }
    }
    let effect = match kind {
        Kind::Unigram if has_bytes => {
            "llama.cpp's Unigram reads a character without a token as unknown"
        }
        Kind::Pieces if lacks.contains(&true) => {
            "the vocabulary lacks byte tokens, so llama.cpp aborts at a character without a token"
        }
        _ => return,
    };
    losses.lose("byte_fallback", effect);
}
