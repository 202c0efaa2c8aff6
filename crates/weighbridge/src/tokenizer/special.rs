//! Which tokens have a role, and which are put around every text.

use serde_json::Value as Json;

use super::definition::{Kind, steps};
use super::vocabulary::Vocabulary;
use super::{Capability, Files, GENERATION, SUPPRESSED, TOKENS};
use crate::error::{Error, Result};
use crate::model::{Array, Losses, Metadata, Model, Settings, Value};

/// A role as transformers abbreviates it, as GGUF spells it (misspelling included), and BERT's
/// token for it.
pub(super) const ROLES: [(&str, &str, &str); 6] = [
    ("bos", "bos", "[CLS]"),
    ("eos", "eos", "[SEP]"),
    ("unk", "unknown", "[UNK]"),
    ("sep", "seperator", "[SEP]"),
    ("pad", "padding", "[PAD]"),
    ("mask", "mask", "[MASK]"),
];

pub(super) fn id_key(role: &str) -> String {
    format!("tokenizer.ggml.{role}_token_id")
}

pub(super) fn add_key(role: &str) -> String {
    format!("tokenizer.ggml.add_{role}_token")
}

fn token_text(token: &Json) -> Option<&str> {
    token.as_str().or(token["content"].as_str())
}

fn named<'a>(settings: &'a Settings, role: &str) -> Option<&'a str> {
    token_text(settings.get(&format!("{role}_token"))?)
}

/// Every token that the settings call special.
pub(super) fn named_tokens(settings: &Settings) -> impl Iterator<Item = &str> {
    let lists = ["additional_special_tokens", "extra_special_tokens"].into_iter();
    let listed = lists.filter_map(|name| settings.get(name)?.as_array()).flatten();
    let roles = ROLES.iter().map(|role| role.0).chain(["cls"]);
    roles.filter_map(|role| named(settings, role)).chain(listed.filter_map(token_text))
}

/// What the post-processor does.
#[derive(Default)]
struct Frame<'a> {
    first: Option<&'a str>,
    last: Option<&'a str>,
    /// The tokens between the two texts of a pair.
    between: Vec<&'a str>,
    /// It is known to add nothing else, whatever the settings say.
    is_whole: bool,
}

impl<'a> Frame<'a> {
    fn of(processor: &'a Json, losses: &mut Losses) -> Self {
        let mut frame = Self::default();
        for step in steps(processor) {
            match step["type"].as_str() {
                Some("TemplateProcessing") => {
                    let runs = |form: &str| {
                        let items = step[form].as_array().map_or(&[][..], Vec::as_slice);
                        let runs = items.split(|item| item.get("Sequence").is_some());
                        let token = |item: &'a Json| item["SpecialToken"]["id"].as_str();
                        Vec::from_iter(runs.map(|run| Vec::from_iter(run.iter().filter_map(token))))
                    };
                    if let [before, after] = runs("single").as_slice() {
                        (frame.first, frame.last) =
                            (before.first().copied(), after.last().copied());
                        if before.len() > 1 || after.len() > 1 {
                            let effect = "llama.cpp puts at most one token on each side of a text";
                            losses.lose("post_processor", effect);
                        }
                    }
                    frame.between = runs("pair").into_iter().nth(1).unwrap_or_default();
                }
                Some(name @ ("BertProcessing" | "RobertaProcessing")) => {
                    (frame.first, frame.last) = (step["cls"][0].as_str(), step["sep"][0].as_str());
                    let count = if name == "BertProcessing" { 1 } else { 2 };
                    frame.between = frame.last.map(|sep| vec![sep; count]).unwrap_or_default();
                }
                Some("ByteLevel") => frame.is_whole = true,
                _ => {}
            }
        }
        frame
    }
}

pub(super) fn write(
    files: &Files,
    kind: Kind,
    vocabulary: &Vocabulary,
    metadata: &mut Metadata,
    losses: &mut Losses,
) -> Result<()> {
    let (settings, older) =
        (files.settings, Settings::read(files.model, "special_tokens_map.json")?);
    let processor = files.definition.map_or(&Json::Null, |definition| &definition.post_processor);
    let frame = Frame::of(processor, losses);
    let by_name = |name: Option<&str>| vocabulary.id_of(name?);
    // Of a list of ids, the first is the model's usual one.
    let by_config = |role: &str| {
        let id = files.target.config.get(&format!("{role}_token_id"))?;
        let id = id.get(0).unwrap_or(id).as_u64()?;
        (id < vocabulary.len() as u64).then_some(id as u32)
    };
    for (role, spelling, in_bert) in ROLES {
        let (framing, stand_in) = match role {
            "bos" => (frame.first, named(settings, "cls")),
            "eos" => (frame.last, named(settings, "sep")),
            _ => (None, None),
        };
        let stated = by_name(named(settings, role).or(stand_in));
        // llama.cpp's Unigram gives this id for unknown text, so no setting may move it.
        let unknown = vocabulary.unknown.filter(|_| (role, kind) == ("unk", Kind::Unigram));
        let id = unknown
            .or(by_name(framing))
            .or(stated)
            .or_else(|| by_config(role))
            .or_else(|| by_name(named(&older, role)))
            .or_else(|| by_name((kind == Kind::WordPiece).then_some(in_bert)));
        if let Some(id) = id {
            metadata.set(&id_key(spelling), id);
        }
        // The end of a text that the frame displaces still ends a turn.
        if let Some(stated) = stated.filter(|&stated| role == "eos" && id != Some(stated)) {
            metadata.set(&id_key("eot"), stated);
        }
    }
    for capability in files.target.capabilities {
        let Capability::Role(role, token) = capability else { continue };
        if let (None, Some(id)) = (metadata.get(&id_key(role)), vocabulary.id_of(token)) {
            metadata.set(&id_key(role), id);
        }
    }

    if files.target.has(Capability::SuppressedTokens) {
        write_suppressed(files.model, metadata)?;
    }

    // Always written, since llama.cpp's defaults depend on the pre-tokenizer's name.
    let has_definition = files.model.side_file(super::DEFINITION).is_some();
    let is_t5 = settings.text("tokenizer_class").is_some_and(|class| class.starts_with("T5"));
    let usually = [kind != Kind::ByteLevel && !is_t5, kind == Kind::WordPiece || is_t5];
    for ((role, token), usually) in
        [("bos", frame.first), ("eos", frame.last)].into_iter().zip(usually)
    {
        let stated = settings.flag(&format!("add_{role}_token")).filter(|_| !frame.is_whole);
        let adds = token.is_some() || stated.unwrap_or(usually && !has_definition);
        // Its Unigram has no default start token, and aborts if it is to add one.
        let adds = adds && (kind != Kind::Unigram || metadata.get(&id_key(role)).is_some());
        // Gemma 4 leaves its start token to the chat template, and llama.cpp adds it regardless.
        metadata.set(&add_key(role), adds || (role, kind) == ("bos", Kind::MergedPieces));
    }
    if let Some(separator) = frame.between.last() {
        let adds = frame.between.len() > usize::from(frame.last.is_some());
        let key = id_key("seperator");
        let id = vocabulary.id_of(separator);
        let is_separator = |key: &str| id.is_some() && metadata.unsigned(key) == id.map(u64::from);
        let adds = adds && (is_separator(&key) || is_separator(&id_key("eos")));
        if let Some(id) = id.filter(|_| adds) {
            metadata.set(&key, id);
        }
        metadata.set(&add_key("sep"), adds);
    }
    Ok(())
}

/// The tokens that are never to be sampled.
fn write_suppressed(model: &Model, metadata: &mut Metadata) -> Result<()> {
    let generation = Settings::read(model, GENERATION)?;
    let Some(list) = generation.get("suppress_tokens") else { return Ok(()) };
    let id = |id: &Json| id.as_f64().filter(|&id| f64::from(id as i32) == id).map(|id| id as i32);
    let ids = list.as_array().and_then(|ids| ids.iter().map(id).collect::<Option<Array>>());
    let ids = ids.ok_or_else(|| {
        Error::malformed("tokenizer.key", "suppress_tokens is no list of ids").in_file(GENERATION)
    })?;
    if !ids.is_empty() {
        metadata.set(SUPPRESSED, ids);
    }
    Ok(())
}

/// Gives each role the token of `metadata` that the files of `model` name for it.
pub(super) fn update(
    model: &Model,
    settings: &Settings,
    metadata: &mut Metadata,
    losses: &mut Losses,
) -> Result<()> {
    let older = Settings::read(model, "special_tokens_map.json")?;
    for (role, spelling, _) in ROLES {
        let Some(name) = named(settings, role).or(named(&older, role)) else { continue };
        let tokens = metadata.get(TOKENS).and_then(Value::as_array).and_then(Array::strings);
        match tokens.and_then(|mut tokens| tokens.position(|token| token == name.as_bytes())) {
            Some(id) => metadata.set(&id_key(spelling), id as u32),
            None => losses.lose("special_tokens", format!("the vocabulary has no '{name}'")),
        }
    }
    Ok(())
}
