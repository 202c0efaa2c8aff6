//! Mistral's `tekken.json`: byte strings by rank, as in tiktoken, after a block of special tokens.

use std::borrow::Cow;
use std::collections::HashMap;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::Deserialize;
use serde_json::json;

use super::TEKKEN;
use super::definition::{Added, Definition};
use crate::error::{Error, Result};
use crate::model::{Settings, SideFile, limits};

/// What mistral-common assumes for files up to version 7, which list none.
const USUAL_SPECIAL_TOKENS: &str = "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] \
    [/AVAILABLE_TOOLS] [TOOL_RESULTS] [/TOOL_RESULTS] [TOOL_CALLS] [IMG] <pad> [IMG_BREAK] \
    [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT]";
const ROLES: [(&str, &str); 4] =
    [("bos_token", "<s>"), ("eos_token", "</s>"), ("unk_token", "<unk>"), ("pad_token", "<pad>")];
/// Longer than any trained token; it bounds the search for one token's merges.
const LONGEST_TOKEN: usize = 1024;

#[derive(Deserialize)]
struct File<'a> {
    config: Config,
    #[serde(borrow)]
    vocab: Vec<Token<'a>>,
    special_tokens: Option<Vec<Special>>,
}

#[derive(Deserialize)]
struct Config {
    pattern: String,
    default_vocab_size: Option<usize>,
    default_num_special_tokens: Option<usize>,
}

#[derive(Deserialize)]
struct Token<'a> {
    #[serde(borrow)]
    token_bytes: Cow<'a, str>,
}

#[derive(Deserialize)]
struct Special {
    rank: usize,
    token_str: String,
}

/// What `file` stands for. The roles of its special tokens go into `settings`, where those are silent.
pub(super) fn read(file: &SideFile, settings: &mut Settings) -> Result<Definition<'static>> {
    let text = file.text()?;
    let parsed = serde_json::from_str(&text).map_err(|error| SideFile::bad_json(&text, &error));
    let definition = parsed.and_then(definition).map_err(|error| error.in_file(TEKKEN))?;
    for (role, text) in ROLES {
        let is_there = definition.added_tokens.iter().any(|added| added.content == text);
        if is_there && settings.get(role).is_none() {
            settings.set(role, text);
        }
    }
    if settings.get("add_bos_token").is_none() {
        settings.set("add_bos_token", true);
    }
    Ok(definition)
}

fn definition(file: File) -> Result<Definition<'static>> {
    let malformed = |problem| Error::malformed("tokenizer.tekken", problem);
    let mut special = match file.special_tokens {
        None => Vec::from_iter(USUAL_SPECIAL_TOKENS.split(' ').map(String::from)),
        Some(mut listed) => {
            listed.sort_by_key(|token| token.rank);
            if listed.iter().enumerate().any(|(rank, token)| token.rank != rank) {
                return Err(malformed("the ranks of its special tokens are not 0, 1, 2 and so on"));
            }
            listed.into_iter().map(|token| token.token_str).collect()
        }
    };
    let first = file.config.default_num_special_tokens.unwrap_or(special.len());
    let size = file.config.default_vocab_size.unwrap_or(first.saturating_add(file.vocab.len()));
    limits::TOKENS.check(size as u64)?;
    if !(special.len()..=size).contains(&first) {
        return Err(malformed("default_num_special_tokens does not fit its tokens"));
    }
    special.extend((special.len()..first).map(|id| format!("<SPECIAL_{id}>")));

    let tokens = file.vocab.iter().take(size - first);
    let tokens = tokens.map(|token| BASE64_STANDARD.decode(&*token.token_bytes).ok());
    let tokens = tokens.map(|bytes| bytes.filter(|bytes| bytes.len() <= LONGEST_TOKEN));
    let tokens: Vec<_> = tokens
        .collect::<Option<_>>()
        .ok_or_else(|| malformed("a token is not Base64, or is longer than 1024 bytes"))?;
    let ranks: HashMap<&[u8], usize> = tokens.iter().map(Vec::as_slice).zip(0..).collect();
    if ranks.len() < tokens.len() {
        return Err(malformed("a token is listed twice"));
    }

    let mut definition = Definition::default();
    let alphabet = alphabet();
    let spelt = |bytes: &[u8]| String::from_iter(bytes.iter().map(|&b| alphabet[usize::from(b)]));
    let mut merged_bytes = 0;
    for token in &tokens {
        // tiktoken joins any two tokens that make a third, the lowest rank first.
        let pairs = (1..token.len()).map(|at| token.split_at(at));
        let pairs = pairs.filter_map(|(l, r)| Some((ranks.get(l)?, ranks.get(r)?, l, r)));
        let mut pairs = Vec::from_iter(pairs);
        pairs.sort_unstable();
        // Runs of one character would make them far larger than the file.
        merged_bytes += (pairs.len() * token.len()) as u64;
        limits::SIDE_FILE.check(merged_bytes)?;
        for (.., left, right) in pairs {
            definition.model.merges.push(&format!("{} {}", spelt(left), spelt(right)));
        }
    }
    let texts = special.iter().cloned().chain(tokens.iter().map(|token| spelt(token)));
    definition.model.vocab.tokens = texts.map(Cow::from).zip(0..).collect();
    definition.model.ignore_merges = true;
    definition.added_tokens = (special.into_iter().zip(0..))
        .map(|(content, id)| Added { id, content, special: Some(true), ..Added::default() })
        .collect();
    definition.pre_tokenizer = json!({"type": "Sequence", "pretokenizers": [
        {"type": "Split", "pattern": {"Regex": file.config.pattern}, "behavior": "Isolated"},
        {"type": "ByteLevel", "use_regex": false},
    ]});
    Ok(definition)
}

/// GPT-2's character for each byte: itself if that is printable, else the next one from U+0100.
fn alphabet() -> [char; 256] {
    let mut spare = '\u{100}'..;
    std::array::from_fn(|byte| match byte as u8 {
        byte @ (b'!'..=b'~' | 0xa1..=0xac | 0xae..) => char::from(byte),
        _ => spare.next().unwrap_or_default(),
    })
}
