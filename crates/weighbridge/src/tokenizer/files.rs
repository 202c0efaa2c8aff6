//! A tokenizer's files, and which of them counts where they disagree. The order is that of
//! transformers 5, since a fine-tune was trained and tested with what that loads.

use serde_json::Value as Json;

use super::definition::{Added, Definition, Kind};
use super::sentencepiece::{self, ModelProto};
use super::{
    Capability, DEFINITION, SENTENCEPIECE, SETTINGS, TEKKEN, Target, layouts, missing, pieces,
    tekken, tiktoken,
};
use crate::error::Result;
use crate::model::{Model, Notes, Settings, SideFile};

/// The list of added tokens in `tokenizer_config.json`, which transformers 4 wrote.
pub(super) const DECODER: &str = "added_tokens_decoder";
pub(super) const OLDER_ROLES: &str = "special_tokens_map.json";

/// Model types for which transformers disregards the class that the files name.
const GENERIC_TYPES: [&str; 7] =
    ["glm4_moe", "granite", "ministral3", "mistral", "mistral3", "mixtral", "phi3"];
const QWEN_TYPES: [&str; 4] = ["qwen2", "qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text"];
/// How the model types start that have a class of their own if the files name none.
const OWN_CLASS_TYPES: [&str; 5] = ["bert", "gemma2", "gemma3", "gpt2", "qwen"];

/// The class that transformers loads the tokenizer with.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Class {
    /// `TokenizersBackend`, which takes `tokenizer.json` or `tokenizer.model` as it is.
    Generic,
    /// `LlamaTokenizer`, which takes only tokens and merges, and marks spaces by its settings.
    Llama,
    /// Another class that takes only tokens and merges.
    Own,
}

impl Class {
    fn of(config: &Settings, settings: &Settings, is_byte_level: bool) -> Self {
        let model_type = config.text("model_type").unwrap_or_default();
        let named = settings.text("tokenizer_class").or(config.text("tokenizer_class"));
        match named.map(|name| name.trim_end_matches("Fast")) {
            _ if GENERIC_TYPES.contains(&model_type) => Self::Generic,
            _ if QWEN_TYPES.contains(&model_type) => Self::Own,
            Some("LlamaTokenizer") if !is_byte_level => Self::Llama,
            Some("LlamaTokenizer" | "PreTrainedTokenizer" | "TokenizersBackend") => Self::Generic,
            None if !OWN_CLASS_TYPES.iter().any(|start| model_type.starts_with(start)) => {
                Self::Generic
            }
            _ => Self::Own,
        }
    }
}

pub(super) struct Files<'a> {
    pub model: &'a Model,
    pub target: &'a Target<'a>,
    pub settings: Settings,
    /// `config.json` as it was saved, if there is one.
    pub config: Settings,
    pub class: Class,
    pub kind: Kind,
    /// `tokenizer.json`, or what stands for it. Without this there is a `proto`.
    pub definition: Option<Definition<'a>>,
    /// `tokenizer.model`, unless `tokenizer.json` has left it behind.
    pub proto: Option<ModelProto>,
    /// The post-processor that the class has, where there is no `tokenizer.json`.
    implied_processor: Json,
}

impl<'a> Files<'a> {
    /// `text` is that of `tokenizer.json`.
    pub(super) fn resolve(
        model: &'a Model,
        target: &'a Target<'a>,
        text: Option<&'a str>,
        notes: &mut Notes,
    ) -> Result<Self> {
        let mut settings = settings(model)?;
        let config = Settings::read(model, SideFile::CONFIG)?;
        let implied_processor =
            if text.is_none() { layouts::complete(&config, &mut settings) } else { Json::Null };
        let pieces_file = sentencepiece_file(model);
        let definition = match (text, model.side_file(TEKKEN)) {
            (Some(text), _) => Some(Definition::parse(text)?),
            (None, Some(file)) => Some(tekken::read(file, &mut settings)?),
            (None, None) => match tiktoken::file(model) {
                Some(file) => Some(tiktoken::read(file, target.rows, &config, &mut settings)?),
                None if pieces_file.is_some() => None,
                None => Some(Definition::from_older_files(model, &settings)?.ok_or_else(missing)?),
            },
        };
        let mut kind = definition.as_ref().map_or(Kind::Other, Definition::kind);
        if let Some(definition) = &definition
            && kind == Kind::Pieces
            && ((target.has(Capability::PiecesByMerges) && !definition.has_space_prefix())
                || (target.has(Capability::PiecesByWords) && definition.starts_each_word()))
        {
            kind = Kind::MergedPieces;
        }
        let proto = match (&definition, pieces_file) {
            (None, Some(file)) => {
                let mut proto = sentencepiece::read(file)?;
                layouts::arrange(file.name(), &settings, &mut proto)?;
                Some(proto)
            }
            (Some(definition), Some(file)) if matches!(kind, Kind::Pieces | Kind::Other) => {
                // It has the true scores, which `tokenizer.json` only implies.
                let proto = sentencepiece::read(file).ok();
                let proto = proto.and_then(|proto| pieces::reconciled(proto, definition));
                if proto.is_none() {
                    let name = file.name();
                    notes.push(format!("{name} is not used, as it differs from {DEFINITION}"));
                }
                proto
            }
            _ => None,
        };
        let kind = proto.as_ref().map_or(Ok(kind), pieces::kind)?;
        let class = Class::of(&config, &settings, kind == Kind::ByteLevel);
        Ok(Self {
            model,
            target,
            settings,
            config,
            class,
            kind,
            definition,
            proto,
            implied_processor,
        })
    }

    pub(super) fn post_processor(&self) -> &Json {
        let own = self.definition.as_ref().map(|own| &own.post_processor);
        own.filter(|own| !own.is_null()).unwrap_or(&self.implied_processor)
    }

    pub(super) fn has_tokenizer_json(&self) -> bool {
        self.model.side_file(DEFINITION).is_some()
    }
}

/// `tokenizer.model`, the latest of Mistral's `tokenizer.model.v3` and the like, or an encoder's.
fn sentencepiece_file(model: &Model) -> Option<&SideFile> {
    let versions = model.side_files().iter().filter_map(|file| {
        let version = file.name().strip_prefix(SENTENCEPIECE)?.strip_prefix(".v")?;
        Some((version.split('m').next()?.parse::<u32>().ok()?, file))
    });
    let latest = versions.max_by_key(|pair| pair.0).map(|pair| pair.1);
    let other = || layouts::FILES.iter().find_map(|name| model.side_file(name));
    model.side_file(SENTENCEPIECE).or(latest).or_else(other)
}

/// `tokenizer_config.json`. `special_tokens_map.json` overrides it, unless it lists added tokens.
pub(super) fn settings(model: &Model) -> Result<Settings> {
    let (mut settings, older) =
        (Settings::read(model, SETTINGS)?, Settings::read(model, OLDER_ROLES)?);
    if settings.get(DECODER).is_some() {
        return Ok(settings);
    }
    for (name, value) in older.0 {
        match (settings.0.get_mut(&name), value) {
            (Some(Json::Array(listed)), Json::Array(more)) => listed.extend(more),
            (_, value) => settings.set(&name, value),
        }
    }
    Ok(settings)
}

/// A token that settings give as its text, or as an object.
pub(super) fn token_text(token: &Json) -> Option<&str> {
    token.as_str().or(token["content"].as_str())
}

/// Every token that the settings call special, in the order in which transformers adds them.
pub(super) fn named_tokens(settings: &Settings) -> impl Iterator<Item = Added> {
    let roles = ["bos", "eos", "unk", "sep", "pad", "cls", "mask"];
    let others = settings.0.keys().filter_map(|name| name.strip_suffix("_token"));
    let roles = roles.into_iter().chain(others.filter(move |role| !roles.contains(role)));
    let roles = roles.filter_map(|role| settings.get(&format!("{role}_token")));
    let lists = ["extra_special_tokens", "additional_special_tokens"].into_iter();
    let listed = lists.filter_map(|name| settings.get(name)).flat_map(|list| {
        let by_name = list.as_object().into_iter().flat_map(|tokens| tokens.values());
        by_name.chain(list.as_array().into_iter().flatten())
    });
    // Older versions saved the Hub's access token among the settings, as `use_auth_token`.
    let roles = roles.filter(|token| !token.as_str().is_some_and(|text| text.starts_with("hf_")));
    let tokens = roles.chain(listed).filter_map(Added::described);
    tokens.map(|added| Added { special: Some(true), ..added })
}
