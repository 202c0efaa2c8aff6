//! tiktoken's lists: a byte string in Base64 and its rank on each line. The pattern and the special
//! tokens are in the publisher's code, so the file's name or the tokenizer's class stands for them.

use std::collections::{BTreeMap, HashMap};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::json;

use super::definition::{Added, Definition};
use super::files::{DECODER, token_text};
use super::{SENTENCEPIECE, splitter};
use crate::error::{Error, Result};
use crate::model::{Model, Settings, SideFile, limits};

const QWEN: &str = "qwen.tiktoken";
const HUNYUAN: &str = "hy.tiktoken";
pub(super) const FILES: [&str; 3] = ["tiktoken.model", QWEN, HUNYUAN];
const RULE: &str = "tokenizer.tiktoken";
/// Longer than any trained token; it bounds the search for one token's merges.
const LONGEST_TOKEN: usize = 1024;

/// The list of `model`. Llama 3 and GLM-4 give theirs the name of a SentencePiece model.
pub(super) fn file(model: &Model) -> Option<&SideFile> {
    // `!` in Base64, and its rank.
    let is_list = |file: &&SideFile| file.read().is_ok_and(|bytes| bytes.starts_with(b"IQ== 0"));
    match model.side_file(SENTENCEPIECE) {
        Some(file) => Some(file).filter(is_list),
        None => FILES.iter().find_map(|name| model.side_file(name)),
    }
}

/// What a publisher's code adds to its list.
struct Code {
    splitter: &'static str,
    /// The tokens that follow the list, unless the settings name them otherwise.
    special: Vec<String>,
    /// Its settings, where the files are silent.
    roles: &'static [(&'static str, &'static str)],
}

impl Code {
    fn of(file: &str, settings: &Settings, config: &Settings, first: usize) -> Option<Self> {
        let with_extras = |names: &str| {
            let extras = (0..205).map(|number| format!("<|extra_{number}|>"));
            names.split(' ').map(String::from).chain(extras).collect()
        };
        let plain = |splitter, special| Self { splitter, special, roles: &[] };
        let class = settings.text("tokenizer_class").unwrap_or_default();
        let model_type = config.text("model_type").unwrap_or_default();
        // Settings that name ids within the list are another vocabulary's.
        let lowest = settings
            .object(DECODER)
            .and_then(|all| all.0.keys().filter_map(|id| id.parse::<usize>().ok()).min());
        let names_later_ids = lowest.is_some_and(|id| id >= first);
        Some(match file {
            QWEN => Self {
                roles: &[("bos_token", "<|endoftext|>"), ("eos_token", "<|endoftext|>")],
                ..plain("qwen2", with_extras("<|endoftext|> <|im_start|> <|im_end|>"))
            },
            HUNYUAN => Self {
                roles: &[("bos_token", "<|bos|>"), ("pad_token", "<|pad|>")],
                ..plain(
                    "qwen2",
                    with_extras("<|endoftext|> <|startoftext|> <|bos|> <|eos|> <|pad|>"),
                )
            },
            _ if !names_later_ids => return None,
            _ if class == "TikTokenTokenizer" || model_type.starts_with("kimi") => {
                let reserved = (first..first + 256).map(|id| format!("<|reserved_token_{id}|>"));
                plain("kimi-k2", reserved.collect())
            }
            _ if settings.get("auto_map").is_some() && class != "ChatGLM4Tokenizer" => return None,
            _ if model_type.starts_with("llama4") => plain("llama4", Vec::new()),
            _ => plain("llama-bpe", Vec::new()),
        })
    }
}

/// What `file` stands for in a model of `rows` tokens. What the publisher's code sets goes into
/// `settings`.
pub(super) fn read(
    file: &SideFile,
    rows: u64,
    config: &Settings,
    settings: &mut Settings,
) -> Result<Definition<'static>> {
    let text = file.text()?;
    let lines = Vec::from_iter(text.lines().filter_map(|line| line.trim().split_once(' ')));
    let Some(code) = Code::of(file.name(), settings, config, lines.len()) else {
        let message = "this is a tiktoken list, and no file names its special tokens and pattern";
        return Err(Error::unsupported(RULE, message)
            .with_option("to take a tokenizer.json from another folder", "tokenizer", "FOLDER")
            .in_file(file.name()));
    };
    let mut tokens = decoded(lines.iter().map(|line| line.0), RULE)
        .map_err(|error| error.in_file(file.name()))?;
    if file.name() == HUNYUAN {
        // Its code counts the distinct tokens, and reads no rank.
        tokens = indexmap::IndexSet::<_>::from_iter(tokens).into_iter().collect();
    } else if lines.iter().enumerate().any(|(rank, line)| line.1.parse() != Ok(rank)) {
        let error = Error::malformed(RULE, "its ranks are not 0, 1, 2 and so on");
        return Err(error.in_file(file.name()));
    }
    let first = tokens.len() as u32;
    let mut special = BTreeMap::from_iter((first..).zip(code.special));
    for (id, token) in settings.object(DECODER).unwrap_or_default().0 {
        special.extend(id.parse().ok().zip(token_text(&token).map(String::from)));
    }
    special.retain(|&id, _| id >= first && u64::from(id) < rows);
    let special = special.into_iter().map(|(id, text)| (text, id));
    let mut definition =
        definition(&tokens, 0, special, RULE).map_err(|error| error.in_file(file.name()))?;
    definition.pre_tokenizer = splitter::named(code.splitter)?.to_json();
    if code.splitter == "qwen2" {
        definition.normalizer = json!({"type": "NFC"});
    }
    for &(role, text) in code.roles {
        settings.0.entry(role).or_insert(text.into());
    }
    if settings.get("bos_token").and_then(token_text) == Some("<|begin_of_text|>") {
        settings.0.entry("add_bos_token").or_insert(true.into());
    }
    Ok(definition)
}

pub(super) fn decoded<'a>(
    tokens: impl Iterator<Item = &'a str>,
    rule: &'static str,
) -> Result<Vec<Vec<u8>>> {
    let tokens = tokens.map(|token| BASE64_STANDARD.decode(token).ok());
    let tokens = tokens.map(|bytes| bytes.filter(|bytes| bytes.len() <= LONGEST_TOKEN));
    let tokens: Vec<_> = tokens.collect::<Option<_>>().ok_or_else(|| {
        Error::malformed(rule, "a token is not Base64, or is longer than 1024 bytes")
    })?;
    limits::TOKENS.check(tokens.len() as u64).map(|()| tokens)
}

/// The BPE of `tokens`, which are in the order of their ranks and have ids from `first` on.
pub(super) fn definition(
    tokens: &[Vec<u8>],
    first: u32,
    special: impl Iterator<Item = (String, u32)>,
    rule: &'static str,
) -> Result<Definition<'static>> {
    let ranks: HashMap<&[u8], usize> = tokens.iter().map(Vec::as_slice).zip(0..).collect();
    if ranks.len() < tokens.len() {
        return Err(Error::malformed(rule, "a token is listed twice"));
    }

    let mut definition = Definition::default();
    let alphabet = alphabet();
    let spelt = |bytes: &[u8]| String::from_iter(bytes.iter().map(|&b| alphabet[usize::from(b)]));
    let mut merged_bytes = 0;
    for token in tokens {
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
    definition.added_tokens = special
        .map(|(content, id)| Added { id, content, special: Some(true), ..Added::default() })
        .collect();
    let special = definition.added_tokens.iter().map(|added| (added.content.clone(), added.id));
    let all = special.chain(tokens.iter().map(|token| spelt(token)).zip(first..));
    definition.model.vocab.tokens = all.map(|(text, id)| (text.into(), id)).collect();
    definition.model.ignore_merges = true;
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
