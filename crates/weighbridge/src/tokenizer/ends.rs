//! The tokens that end generation.
//!
//! transformers stops on a list of any length. llama.cpp stops on the tokens of three keys, and on
//! some that it knows by their spelling.

use serde_json::Value as Json;

use super::special::id_key;
use super::vocabulary::TokenType;
use super::{GENERATION, TOKENS, TYPES};
use crate::model::{Array, Losses, Metadata, Model, Settings, Value, abridged};

const SETTING: &str = "eos_token_id";
const KEYS: [&str; 3] = ["eos", "eot", "eom"];

/// The end tokens of `llama-vocab.cpp` that build 9222 has too.
const SPELLINGS: &str = "<|eot_id|> <|eom_id|> <|im_end|> <|end|> <|return|> <|call|> <|calls|> \
    <|flush|> <|endoftext|> <|end_of_text|> <end_of_turn> <end_of_utterance> </s> <eos> <turn|> \
    <|tool_response> <EOT> _<EOT> [EOT] [EOS] <\u{ff5c}end\u{2581}of\u{2581}sentence\u{ff5c}>";
/// llama.cpp never stops on the first of these if the vocabulary has the others, whatever the keys.
const EXEMPTIONS: [(&str, &[&str]); 5] = [
    ("<|end|>", &["<|return|>", "<|call|>"]),
    ("<|end|>", &["<|return|>", "<|calls|>"]),
    ("<|end|>", &["<|flush|>", "<|call|>"]),
    ("<|end|>", &["<|flush|>", "<|calls|>"]),
    ("</s>", &["<|tool_response>"]),
];

/// The ids that a setting gives: one, or a list.
pub(super) fn ids(setting: Option<&Json>) -> Vec<u64> {
    let list = |ids| Json::as_array(ids).map_or(std::slice::from_ref(ids), Vec::as_slice);
    setting.map(list).unwrap_or_default().iter().filter_map(Json::as_u64).collect()
}

/// `generation_config.json`. One that cannot be read is refused with the sampling defaults.
pub(super) fn generation(model: &Model) -> Settings {
    Settings::read(model, GENERATION).unwrap_or_default()
}

fn texts(metadata: &Metadata) -> Vec<&[u8]> {
    let texts = metadata.get(TOKENS).and_then(Value::as_array).and_then(Array::strings);
    texts.into_iter().flatten().collect()
}

fn is_marker(metadata: &Metadata, id: u64) -> bool {
    let types = metadata.get(TYPES).and_then(Value::as_array);
    let number = types.and_then(|types| types.get(id as usize)?.as_u64()).unwrap_or(0);
    matches!(TokenType::from_number(number), TokenType::Control | TokenType::UserDefined)
}

/// The tokens that llama.cpp stops on by their spelling, and those that it never stops on.
fn by_spelling(texts: &[&[u8]]) -> (Vec<u64>, Vec<u64>) {
    let is_known = |text: &[u8]| {
        matches!(text.last(), Some(b'>' | b']'))
            && SPELLINGS.split(' ').any(|known| known.as_bytes() == text)
    };
    let found = Vec::from_iter((0..).zip(texts).filter(|(_, text)| is_known(text)));
    let id_of = |name: &str| found.iter().find(|(_, text)| **text == name.as_bytes()).map(|f| f.0);
    let exempt = EXEMPTIONS.iter().filter(|(_, others)| others.iter().all(|t| id_of(t).is_some()));
    let exempt = Vec::from_iter(exempt.filter_map(|(name, _)| id_of(name)));
    (found.iter().map(|pair| pair.0).filter(|id| !exempt.contains(id)).collect(), exempt)
}

/// Makes llama.cpp stop on each end token of `generation_config.json`, or else of `configured`,
/// which `config.json` gives. `metadata` has the vocabulary and the tokenizer's own end token.
pub(super) fn write(
    model: &Model,
    configured: Vec<u64>,
    metadata: &mut Metadata,
    losses: &mut Losses,
) {
    let (generation, keys) = (generation(model), metadata.clone());
    let texts = texts(&keys);
    let (spelt, exempt) = by_spelling(&texts);
    let (mut needed, overridden) = match ids(generation.get(SETTING)) {
        listed if listed.is_empty() => (configured, Vec::new()),
        listed => (listed, configured),
    };
    let eos = keys.unsigned(&id_key("eos"));
    needed.extend(eos);
    // The model cannot say a token that has no row.
    needed.retain(|&id| id < texts.len() as u64);

    let mut free = Vec::from_iter(KEYS.map(id_key));
    // Where llama.cpp would find a turn's end by itself, `eot` is left to that one if possible.
    if needed.iter().any(|&id| Some(id) != eos && spelt.contains(&id)) {
        free.swap(1, 2);
    }
    let mut stops = spelt;
    stops.extend(free.iter().filter_map(|key| keys.unsigned(key)));
    let mut free = free.into_iter().filter(|key| keys.get(key).is_none());
    let mut stop_on = |id: u64| {
        if !stops.contains(&id)
            && !exempt.contains(&id)
            && let Some(key) = free.next()
        {
            metadata.set(&key, id as u32);
            stops.push(id);
        }
        stops.contains(&id) && !exempt.contains(&id)
    };
    let text = |id: u64| String::from_utf8_lossy(texts[id as usize]);
    let missed = needed.iter().filter(|&&id| !stop_on(id)).map(|&id| text(id));
    let missed = indexmap::IndexSet::<_>::from_iter(missed);
    // Other runtimes stop on these too. An ordinary token among them is a stale id.
    for id in overridden.into_iter().filter(|&id| is_marker(&keys, id)) {
        stop_on(id);
    }
    if !missed.is_empty() {
        let names = abridged(&Vec::from_iter(missed.iter().map(|name| &**name)), "tokens");
        losses.lose(SETTING, format!("llama.cpp would not stop on {names}"));
    }

    let strings = generation.get("stop_strings").into_iter();
    let strings = strings.flat_map(|s| s.as_array().map_or(std::slice::from_ref(s), Vec::as_slice));
    let ends = |string: &str| {
        let mut ends = stops.iter().filter(|id| !exempt.contains(id));
        ends.any(|&id| texts.get(id as usize) == Some(&string.as_bytes()))
    };
    if let Some(string) = strings.filter_map(Json::as_str).find(|string| !ends(string)) {
        losses.lose("stop_strings", format!("llama.cpp stops on {string:?} only when told to"));
    }
}

/// The markers that llama.cpp stops on, those of the keys first.
pub(super) fn read(metadata: &Metadata) -> Vec<u64> {
    let (spelt, exempt) = by_spelling(&texts(metadata));
    let keyed = KEYS.iter().filter_map(|role| metadata.unsigned(&id_key(role)));
    let all = keyed.chain(spelt.into_iter().filter(|&id| is_marker(metadata, id)));
    indexmap::IndexSet::<_>::from_iter(all.filter(|id| !exempt.contains(id))).into_iter().collect()
}
