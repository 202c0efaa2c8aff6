//! Which tokens have a role, and which are put around every text.

use serde_json::Value as Json;

use super::definition::{Kind, steps};
use super::files::{Files, OLDER_ROLES, token_text};
use super::vocabulary::Vocabulary;
use super::{Capability, GENERATION, SETTINGS, SUPPRESSED, TOKENS, ends};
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

fn named<'a>(settings: &'a Settings, role: &str) -> Option<&'a str> {
    token_text(settings.get(&format!("{role}_token"))?)
}

/// Real ones have under a kilobyte, and reading one can take the square of its size.
const LARGEST_PROCESSOR: usize = 32 << 10;

/// What the post-processor does.
#[derive(Default)]
struct Frame {
    first: Option<u32>,
    last: Option<u32>,
    /// The tokens between the two texts of a pair.
    between: Vec<u32>,
}

impl Frame {
    /// The processor has its own ids, which stay when a token is renamed.
    fn of(processor: &Json, vocabulary: &Vocabulary, losses: &mut Losses) -> Self {
        let mut frame = Self::default();
        if processor.to_string().len() > LARGEST_PROCESSOR {
            losses.lose("post_processor", "it is too long to put only one token on each side");
            return frame;
        }
        let ids = |name: &Json, stated: &Json| {
            let stated = ends::ids(Some(stated));
            if stated.is_empty() {
                return Vec::from_iter(name.as_str().and_then(|name| vocabulary.id_of(name)));
            }
            let rows = stated.into_iter().filter(|&id| id < vocabulary.len() as u64);
            rows.map(|id| id as u32).collect()
        };
        for step in steps(processor) {
            match step["type"].as_str() {
                Some("TemplateProcessing") => {
                    let runs = |form: &str| {
                        let items = step[form].as_array().map_or(&[][..], Vec::as_slice);
                        let runs = items.split(|item| item.get("Sequence").is_some());
                        let token = |item: &Json| {
                            let name = &item["SpecialToken"]["id"];
                            ids(name, &step["special_tokens"][name.as_str().unwrap_or("")]["ids"])
                        };
                        Vec::from_iter(runs.map(|run| Vec::from_iter(run.iter().flat_map(token))))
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
                    let id = |role: &str| ids(&step[role][0], &step[role][1]).pop();
                    (frame.first, frame.last) = (id("cls"), id("sep"));
                    let count = if name == "BertProcessing" { 1 } else { 2 };
                    frame.between = frame.last.map(|sep| vec![sep; count]).unwrap_or_default();
                }
                _ => {}
            }
        }
        frame
    }
}

pub(super) fn write(
    files: &Files,
    vocabulary: &Vocabulary,
    metadata: &mut Metadata,
    losses: &mut Losses,
) -> Result<()> {
    let (kind, settings) = (files.kind, &files.settings);
    let (older, generation) =
        (Settings::read(files.model, OLDER_ROLES)?, ends::generation(files.model));
    let frame = Frame::of(files.post_processor(), vocabulary, losses);
    let by_name = |name: Option<&str>| vocabulary.id_of(name?);
    // Of a list of ids, the first is the model's usual one.
    let by_id = |role: &str, config: &Settings| {
        let id = *ends::ids(config.get(&format!("{role}_token_id"))).first()?;
        (id < vocabulary.len() as u64).then_some(id as u32)
    };
    let mut displaced = None;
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
            .or(framing)
            .or(stated)
            .or_else(|| by_id(role, &generation).filter(|_| role == "eos"))
            .or_else(|| by_id(role, files.target.config))
            .or_else(|| by_name(named(&older, role)))
            .or_else(|| by_name((kind == Kind::WordPiece).then_some(in_bert)));
        if let Some(id) = id {
            metadata.set(&id_key(spelling), id);
        }
        displaced = displaced.or(stated.filter(|&stated| role == "eos" && id != Some(stated)));
    }
    // The end of a text that the frame displaces still ends a turn.
    if let Some(id) = displaced {
        metadata.set(&id_key("eot"), id);
    }
    for capability in files.target.capabilities {
        let Capability::Role(role, token) = capability else { continue };
        if let (None, Some(id)) = (metadata.get(&id_key(role)), vocabulary.id_of(token)) {
            metadata.set(&id_key(role), id);
        }
    }
    // An adapter on a GGUF has no config, and the target's is then the base's.
    let config = if files.config.0.is_empty() { files.target.config } else { &files.config };
    let text_config = config.object("text_config").unwrap_or_default();
    let configured = [config, &text_config].map(|config| ends::ids(config.get("eos_token_id")));
    if kind != Kind::WordPiece {
        ends::write(files.model, configured.concat(), metadata, losses);
    }

    if files.target.has(Capability::SuppressedTokens) {
        write_suppressed(files.model, metadata)?;
    }

    // Always written, since llama.cpp's defaults depend on the pre-tokenizer's name.
    let is_t5 = settings.text("tokenizer_class").is_some_and(|class| class.starts_with("T5"));
    let has_settings = files.model.side_file(SETTINGS).is_some();
    let starts = match kind {
        Kind::ByteLevel => false,
        Kind::Pieces if has_settings => false,
        _ => !is_t5,
    };
    let usually = [starts, kind == Kind::WordPiece || is_t5];
    for ((role, token), usually) in
        [("bos", frame.first), ("eos", frame.last)].into_iter().zip(usually)
    {
        let stated = settings.flag(&format!("add_{role}_token"));
        // Beside a `tokenizer.json`, transformers disregards the setting.
        let adds = if files.has_tokenizer_json() {
            token.is_some()
        } else {
            stated.unwrap_or(usually || token.is_some())
        };
        let did_in_version_4 = stated.unwrap_or(!files.has_tokenizer_json());
        if (role, kind) == ("bos", Kind::Pieces) && !adds && did_in_version_4 {
            losses.notes.push("as in transformers 5, no start token is put before a text");
        }
        // Its Unigram has no default start token, and aborts if it is to add one.
        let adds = adds && (kind != Kind::Unigram || metadata.get(&id_key(role)).is_some());
        // Gemma 4 leaves its start token to the chat template, and llama.cpp adds it regardless.
        metadata.set(&add_key(role), adds || (role, kind) == ("bos", Kind::MergedPieces));
    }
    if let Some(&id) = frame.between.last() {
        let key = id_key("seperator");
        let is_separator = |key: &str| metadata.unsigned(key) == Some(id.into());
        let adds = frame.between.len() > usize::from(frame.last.is_some())
            && (is_separator(&key) || is_separator(&id_key("eos")));
        if adds {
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
    let older = Settings::read(model, OLDER_ROLES)?;
    let former = metadata.unsigned(&id_key("eos"));
    for (role, spelling, _) in ROLES {
        let Some(name) = named(settings, role).or(named(&older, role)) else { continue };
        let tokens = metadata.get(TOKENS).and_then(Value::as_array).and_then(Array::strings);
        match tokens.and_then(|mut tokens| tokens.position(|token| token == name.as_bytes())) {
            Some(id) => metadata.set(&id_key(spelling), id as u32),
            None => losses.lose("special_tokens", format!("the vocabulary has no '{name}'")),
        }
    }
    // The base's config still names its end token.
    ends::write(model, Vec::from_iter(former), metadata, losses);
    Ok(())
}
