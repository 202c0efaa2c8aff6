//! Mistral's `tekken.json`: byte strings by rank, as in tiktoken, after a block of special tokens.

use std::borrow::Cow;

use serde::Deserialize;
use serde_json::json;

use super::definition::Definition;
use super::{TEKKEN, tiktoken};
use crate::error::{Error, Result};
use crate::model::{Settings, SideFile, limits};

/// What mistral-common assumes for files up to version 7, which list none.
const USUAL_SPECIAL_TOKENS: &str = "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] \
    [/AVAILABLE_TOOLS] [TOOL_RESULTS] [/TOOL_RESULTS] [TOOL_CALLS] [IMG] <pad> [IMG_BREAK] \
    [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT]";
const ROLES: [(&str, &str); 4] =
    [("bos_token", "<s>"), ("eos_token", "</s>"), ("unk_token", "<unk>"), ("pad_token", "<pad>")];
const RULE: &str = "tokenizer.tekken";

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

/// What `file` stands for. Its tokens' roles go into `settings`, where those are silent.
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
    let malformed = |problem| Error::malformed(RULE, problem);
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

    let ranked = file.vocab.iter().take(size - first).map(|token| &*token.token_bytes);
    let tokens = tiktoken::decoded(ranked, RULE)?;
    let mut definition =
        tiktoken::definition(&tokens, first as u32, special.into_iter().zip(0..), RULE)?;
    definition.pre_tokenizer = json!({"type": "Sequence", "pretokenizers": [
        {"type": "Split", "pattern": {"Regex": file.config.pattern}, "behavior": "Isolated"},
        {"type": "ByteLevel", "use_regex": false},
    ]});
    Ok(definition)
}
