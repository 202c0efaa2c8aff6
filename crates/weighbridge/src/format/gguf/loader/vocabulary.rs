//! The tokenizer's keys, which llama.cpp reads alike for every architecture.

use std::collections::HashSet;

use super::Findings;
use crate::model::{Array, Metadata, Value};

pub(super) const MODEL: &str = "tokenizer.ggml.model";
const TOKENS: &str = "tokenizer.ggml.tokens";
const MERGES: &str = "tokenizer.ggml.merges";
/// llama.cpp itself writes this id for a token that a model does not have.
const NO_TOKEN: u64 = u32::MAX as u64;

/// Returns the number of tokens, if it can be told.
pub(super) fn check(keys: &Metadata, architecture: &str, found: &mut Findings) -> Option<u64> {
    let is_missing = |key| keys.get(key).is_none();
    let needs_merges = match keys.string(MODEL) {
        Some("no_vocab" | "none") => {
            let size = keys.get(&format!("{architecture}.vocab_size"));
            return size.map_or(Some(0), Value::as_u64);
        }
        Some("gpt2" | "hybriddna" | "whitespace") => {
            keys.string("tokenizer.ggml.pre") != Some("kimi-k2")
        }
        name => name == Some("gemma4"),
    };
    let needed = [MODEL, TOKENS].into_iter().chain(needs_merges.then_some(MERGES));
    needed.filter(|key| is_missing(key)).for_each(|key| found.missing_key(key));

    let tokens = keys.get(TOKENS)?.as_array()?;
    let count = tokens.len() as u64;
    if let Some((id, text)) = repeated(tokens) {
        let text = String::from_iter(String::from_utf8_lossy(text).chars().take(40));
        let message = format!("token {id}, '{text}', is there twice, which stops llama.cpp");
        found.of_key("gguf.vocabulary", TOKENS, message);
    }
    for key in ["tokenizer.ggml.scores", "tokenizer.ggml.token_type"] {
        let length = keys.get(key).and_then(Value::as_array).map(Array::len);
        if let Some(length) = length.filter(|&length| length < tokens.len()) {
            let message = format!("it has {length} values for {count} tokens");
            found.of_key("gguf.vocabulary", key, message);
        }
    }
    let start = format!("{architecture}.decoder_start_token_id");
    for (key, value) in keys.iter() {
        let is_id = key.starts_with("tokenizer.ggml.") && key.ends_with("_token_id");
        let id = value.as_u64().filter(|_| is_id || key == start);
        if let Some(id) = id.filter(|&id| id >= count && id != NO_TOKEN) {
            let message = format!("there is no token {id}: the vocabulary has {count}");
            found.of_key("gguf.token_id", key, message);
        }
    }
    Some(count)
}

/// llama.cpp reads a token up to its first zero byte, and names the empty ones itself.
fn repeated(tokens: &Array) -> Option<(usize, &[u8])> {
    // Not sized in advance: an empty token costs a file little.
    let mut seen = HashSet::with_capacity(tokens.len().min(1 << 18));
    let texts = tokens.strings()?.filter_map(|text| text.split(|&byte| byte == 0).next());
    texts.enumerate().find(|(_, text)| !text.is_empty() && !seen.insert(*text))
}
