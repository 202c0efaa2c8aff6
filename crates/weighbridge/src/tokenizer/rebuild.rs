//! `tokenizer.json` and its companions from GGUF's keys.

use std::borrow::Cow;
use std::collections::HashMap;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::Serialize;
use serde_json::{Value as Json, json};

use super::definition::Kind;
use super::special::{ROLES, add_key, id_key};
use super::vocabulary::TokenType;
use super::{
    CHARSMAP, CLEAN_SPACES, DEFINITION, GENERATION, LOWERCASE, MERGES, MERGES_SPACES, MODEL, NFC,
    PRE, PREPEND_SCHEME, SCORES, SETTINGS, SPACE, SPACE_PREFIX, STRIP_ACCENTS, SUPPRESSED, TOKENS,
    TYPES, ends, spaces, splitter, template,
};
use crate::error::{Error, Result};
use crate::model::{Array, Metadata, Notes, Settings, SideFile, Value, json_file};

struct Token<'a> {
    id: u32,
    text: Cow<'a, str>,
    kind: TokenType,
}

/// The file, with its two long lists kept out of a JSON tree.
#[derive(Serialize)]
struct File<'a> {
    #[serde(flatten)]
    pipeline: Json,
    model: Algorithm<'a>,
}

#[derive(Serialize)]
struct Algorithm<'a> {
    #[serde(flatten)]
    settings: Json,
    /// Empty where the settings hold it.
    #[serde(serialize_with = "as_map", skip_serializing_if = "<[_]>::is_empty")]
    vocab: &'a [Token<'a>],
    #[serde(skip_serializing_if = "Option::is_none")]
    merges: Option<Vec<(&'a str, &'a str)>>,
}

fn as_map<S: serde::Serializer>(tokens: &&[Token], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(tokens.iter().map(|token| (&token.text, token.id)))
}

/// The tokenizer's files. The ids of its special tokens also go into `config`.
pub(crate) fn read(
    metadata: &Metadata,
    pre: Option<&str>,
    config: &mut Settings,
    notes: &mut Notes,
) -> Result<Vec<SideFile>> {
    let name = metadata.string(MODEL).filter(|name| !["none", "no_vocab"].contains(name));
    let Some(name) = name else {
        notes.push("the model has no tokenizer, so the folder gets none");
        return Ok(Vec::new());
    };
    let kinds = [Kind::ByteLevel, Kind::Pieces, Kind::MergedPieces, Kind::Unigram, Kind::WordPiece];
    let kind = kinds.into_iter().find(|kind| kind.gguf_name() == name).ok_or_else(|| {
        Error::unsupported("tokenizer.kind", format!("cannot rebuild a '{name}' tokenizer"))
            .with_switch("to keep the tensors' own names, which transformers does not load", "raw")
    })?;
    if pre.is_some() && kind != Kind::ByteLevel {
        return Err(splitter::has_none(kind));
    }
    let mut tokens = tokens(metadata, kind)?;
    let settings = settings(metadata, kind, &mut tokens, config);
    let keys = Keys { metadata, kind, tokens: &tokens, settings: &settings };
    let (mut pipeline, model) = match kind {
        Kind::ByteLevel => keys.byte_level(pre.or(metadata.string(PRE)).unwrap_or("default"))?,
        Kind::Pieces => keys.pieces(keys.merges_by_score()),
        Kind::MergedPieces => keys.pieces(keys.merges()?),
        Kind::Unigram => keys.unigram(),
        _ => keys.word_piece(),
    };
    pipeline["version"] = "1.0".into();
    let is_phi3 = spaces::is_named_phi3(metadata);
    pipeline["added_tokens"] = tokens.iter().filter_map(|token| added(token, is_phi3)).collect();
    if pipeline["pre_tokenizer"]["type"] == "Metaspace" && kind == Kind::Pieces {
        notes.push(format!(
            "the tokenizer follows {PREPEND_SCHEME}, as its source did; llama.cpp ignores that, \
             and puts a space before every run of ordinary text"
        ));
    }
    pipeline["post_processor"] = keys.post_processor();
    let definition = json_file(DEFINITION, &File { pipeline, model });
    let files = [definition, json_file(SETTINGS, &settings.0)].into_iter();
    Ok(files.chain(generation(metadata, config)).chain(template::read(metadata)).collect())
}

/// `generation_config.json`, if several tokens end generation or some are never to be sampled.
/// transformers takes the special tokens from it too, once it is there.
fn generation(metadata: &Metadata, config: &Settings) -> Option<SideFile> {
    let mut settings = json!({});
    for name in ["bos_token_id", "eos_token_id", "pad_token_id"] {
        settings[name] = config.get(name).cloned().into();
    }
    let (ends, suppressed) = (ends::read(metadata), metadata.get(SUPPRESSED));
    if ends.len() > 1 {
        settings["eos_token_id"] = ends.into();
    } else if suppressed.is_none() {
        return None;
    }
    if let Some(ids) = suppressed.and_then(Value::as_array) {
        settings["suppress_tokens"] = ids.iter().filter_map(|id| id.as_u64()).collect();
    }
    Some(json_file(GENERATION, &settings))
}

fn texts<'a>(metadata: &'a Metadata, key: &str) -> Result<Vec<&'a str>> {
    let strings = metadata.get(key).and_then(Value::as_array).and_then(Array::strings);
    let texts = strings.and_then(|strings| strings.map(|s| str::from_utf8(s).ok()).collect());
    texts.ok_or_else(|| {
        Error::malformed("tokenizer.key", "the tokenizer needs an array of UTF-8 strings here")
            .at_key(key)
    })
}

/// The tokens as transformers spells them, by id, without the fillers.
fn tokens(metadata: &Metadata, algorithm: Kind) -> Result<Vec<Token<'_>>> {
    let types = metadata.get(TYPES).and_then(Value::as_array);
    let token = |(text, id): (_, u32)| {
        let number = types.and_then(|types| types.get(id as usize)?.as_u64());
        let kind = TokenType::from_number(number.unwrap_or(0));
        let text = match str::strip_prefix(text, SPACE) {
            _ if algorithm != Kind::WordPiece || kind == TokenType::Control => Cow::from(text),
            Some(word) => word.into(),
            None if kind == TokenType::UserDefined => text.into(),
            None => format!("##{text}").into(),
        };
        let is_filler = kind == TokenType::Unused && text.starts_with("[PAD");
        // In a Unigram list a token's place is its id, so there the fillers stay.
        (!is_filler || algorithm == Kind::Unigram).then_some(Token { id, text, kind })
    };
    Ok(texts(metadata, TOKENS)?.into_iter().zip(0..).filter_map(token).collect())
}

/// `tokenizer_config.json`. A marker with a role is made special if it is not.
fn settings(
    metadata: &Metadata,
    kind: Kind,
    tokens: &mut [Token],
    config: &mut Settings,
) -> Settings {
    let mut settings = Settings::default();
    // This class takes tokenizer.json as it is; the others replace parts of it.
    settings.set("tokenizer_class", "PreTrainedTokenizerFast");
    for (role, spelling, in_bert) in ROLES {
        let id = metadata.unsigned(&id_key(spelling));
        let token = tokens.iter_mut().find(|token| match id {
            Some(id) => u64::from(token.id) == id,
            None if kind == Kind::WordPiece => token.text == in_bert,
            None => role == "unk" && token.kind == TokenType::Unknown,
        });
        if ["bos", "eos", "pad"].contains(&role) {
            config.set(&format!("{role}_token_id"), token.as_ref().map(|token| token.id));
        }
        let Some(token) = token else { continue };
        if token.kind == TokenType::Normal {
            // Naming a token makes it special, which would change how ordinary text is split.
            if !token.text.starts_with(['<', '[']) || !token.text.ends_with(['>', ']']) {
                continue;
            }
            token.kind = TokenType::Control;
        }
        let name = if (role, kind) == ("bos", Kind::WordPiece) { "cls" } else { role };
        settings.set(&format!("{name}_token"), &*token.text);
    }
    let turn_ends = ["eos", "eot", "eom"].map(|role| metadata.unsigned(&id_key(role)));
    if turn_ends[0].is_some() && turn_ends[1..].iter().any(Option::is_some) {
        config.set("eos_token_id", Vec::from_iter(turn_ends.into_iter().flatten()));
    }
    let cleans = metadata.get(CLEAN_SPACES).and_then(Value::as_bool);
    settings.set("clean_up_tokenization_spaces", cleans.unwrap_or(false));
    settings.set("model_max_length", config.get("max_position_embeddings").cloned());
    if kind == Kind::WordPiece {
        let inputs = ["input_ids", "token_type_ids", "attention_mask"];
        settings.set("model_input_names", inputs.as_slice());
    }
    settings
}

fn added(token: &Token, is_phi3: bool) -> Option<Json> {
    let special = match token.kind {
        TokenType::Control | TokenType::Unknown => true,
        TokenType::UserDefined => false,
        _ => return None,
    };
    Some(json!({
        "id": token.id, "content": token.text, "single_word": false, "lstrip": false,
        "rstrip": is_phi3 && spaces::phi3_strips(&token.text), "normalized": false,
        "special": special,
    }))
}

struct Keys<'a> {
    metadata: &'a Metadata,
    kind: Kind,
    tokens: &'a [Token<'a>],
    settings: &'a Settings,
}

impl<'a> Keys<'a> {
    fn flag(&self, key: &str) -> Option<bool> {
        self.metadata.get(key)?.as_bool()
    }

    fn merges(&self) -> Result<Vec<(&'a str, &'a str)>> {
        let merges = texts(self.metadata, MERGES)?.into_iter().map(|merge| merge.split_once(' '));
        merges.collect::<Option<_>>().ok_or_else(|| {
            Error::malformed("tokenizer.key", "a merge is not two tokens").at_key(MERGES)
        })
    }

    fn byte_level(&self, pre: &str) -> Result<(Json, Algorithm<'a>)> {
        let splitter = splitter::named(pre)?;
        let merges = self.merges()?;
        // Files from before this key do not say that Qwen's tokenizer composes characters.
        let composes = self.flag(NFC).unwrap_or(pre == "qwen2");
        let pipeline = json!({
            "normalizer": composes.then(|| json!({"type": "NFC"})),
            "pre_tokenizer": splitter.to_json(),
            "decoder": {
                "type": "ByteLevel", "add_prefix_space": true, "trim_offsets": true,
                "use_regex": true,
            },
        });
        let settings = json!({"type": "BPE", "ignore_merges": splitter.ignore_merges});
        Ok((pipeline, Algorithm { settings, vocab: self.tokens, merges: Some(merges) }))
    }

    fn pieces(&self, merges: Vec<(&'a str, &'a str)>) -> (Json, Algorithm<'a>) {
        let has_prefix = self.flag(SPACE_PREFIX).unwrap_or(self.kind == Kind::Pieces);
        let replace =
            |from, to| json!({"type": "Replace", "pattern": {"String": from}, "content": to});
        let mut decoders =
            vec![replace(SPACE, " "), json!({"type": "ByteFallback"}), json!({"type": "Fuse"})];
        decoders.extend(
            has_prefix.then(|| json!({"type": "Strip", "content": " ", "start": 1, "stop": 0})),
        );
        let mut pipeline = json!({"decoder": {"type": "Sequence", "decoders": decoders}});
        let scheme = self.metadata.string(PREPEND_SCHEME);
        if let Some(scheme @ "first") = scheme.filter(|_| has_prefix) {
            pipeline["pre_tokenizer"] = json!({
                "type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme, "split": false,
            });
        } else {
            let prefix = has_prefix.then(|| json!({"type": "Prepend", "prepend": SPACE}));
            let steps = Vec::from_iter(prefix.into_iter().chain([replace(" ", SPACE)]));
            pipeline["normalizer"] = json!({"type": "Sequence", "normalizers": steps});
        }
        let settings = json!({
            "type": "BPE", "unk_token": self.settings.get("unk_token"), "fuse_unk": true,
            "byte_fallback": true,
        });
        (pipeline, Algorithm { settings, vocab: self.tokens, merges: Some(merges) })
    }

    /// SentencePiece joins any two tokens that make up a third, the best score first.
    fn merges_by_score(&self) -> Vec<(&'a str, &'a str)> {
        /// Longer than any trained piece; it bounds the search within one token.
        const LONGEST_PIECE: usize = 1024;
        let scores = self.metadata.get(SCORES).and_then(Value::as_array);
        let ids: HashMap<&str, u32> = self.tokens.iter().map(|t| (&*t.text, t.id)).collect();
        let is_merged = |t: &&Token| t.kind == TokenType::Normal && t.text.len() <= LONGEST_PIECE;
        let mut merges = Vec::new();
        for token in self.tokens.iter().filter(is_merged) {
            let score = scores.and_then(|scores| scores.get(token.id as usize)?.as_f64());
            for (left, right) in
                token.text.char_indices().skip(1).map(|(at, _)| token.text.split_at(at))
            {
                if let Some(parts) = ids.get(left).zip(ids.get(right)) {
                    merges.push((score.unwrap_or(0.0), (token.id, parts), (left, right)));
                }
            }
        }
        merges.sort_by(|a, b| b.0.total_cmp(&a.0).then(a.1.cmp(&b.1)));
        merges.into_iter().map(|merge| merge.2).collect()
    }

    fn unigram(&self) -> (Json, Algorithm<'a>) {
        let merges_spaces = self.flag(MERGES_SPACES) == Some(true);
        let charsmap =
            self.metadata.get(CHARSMAP).and_then(Value::as_array).and_then(Array::le_bytes);
        let charsmap = charsmap.map(|bytes| BASE64_STANDARD.encode(bytes));
        let steps = [
            (self.flag(NFC) == Some(true)).then(|| json!({"type": "NFC"})),
            charsmap.map(|text| json!({"type": "Precompiled", "precompiled_charsmap": text})),
            merges_spaces
                .then(|| json!({"type": "Strip", "strip_left": true, "strip_right": true})),
            merges_spaces
                .then(|| json!({"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": " "})),
        ];
        let has_prefix = merges_spaces || self.flag(SPACE_PREFIX) == Some(true);
        let scheme = if has_prefix { "always" } else { "never" };
        let spaces = json!({
            "type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme, "split": false,
        });
        let steps = Vec::from_iter(steps.into_iter().flatten());
        let pipeline = json!({
            "normalizer": {"type": "Sequence", "normalizers": steps},
            "pre_tokenizer": spaces, "decoder": spaces,
        });
        let scores = self.metadata.get(SCORES).and_then(Value::as_array);
        let score = |id: u32| scores.and_then(|scores| scores.get(id as usize)?.as_f64());
        let scored =
            self.tokens.iter().map(|token| json!([token.text, score(token.id).unwrap_or(0.0)]));
        // llama.cpp's default.
        let unknown = self.metadata.unsigned(&id_key("unknown")).unwrap_or(2);
        let settings =
            json!({"type": "Unigram", "unk_id": unknown, "vocab": Json::from_iter(scored)});
        (pipeline, Algorithm { settings, vocab: &[], merges: None })
    }

    fn word_piece(&self) -> (Json, Algorithm<'a>) {
        let pipeline = json!({
            "normalizer": {
                "type": "BertNormalizer", "clean_text": true, "handle_chinese_chars": true,
                "strip_accents": self.flag(STRIP_ACCENTS),
                "lowercase": self.flag(LOWERCASE).unwrap_or(true),
            },
            "pre_tokenizer": {"type": "BertPreTokenizer"},
            "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": true},
        });
        let settings = json!({
            "type": "WordPiece", "unk_token": self.settings.text("unk_token").unwrap_or("[UNK]"),
            "continuing_subword_prefix": "##", "max_input_chars_per_word": 100,
        });
        (pipeline, Algorithm { settings, vocab: self.tokens, merges: None })
    }

    fn post_processor(&self) -> Json {
        let is_bert = self.kind == Kind::WordPiece;
        let usually_starts = match self.kind {
            Kind::ByteLevel => self.metadata.string(PRE).is_some_and(splitter::starts_by_default),
            kind => kind != Kind::Unigram,
        };
        let usually_ends = is_bert || self.kind == Kind::Unigram;
        let token = |role: &str, in_bert: &str, usually| {
            let adds = self.flag(&add_key(role)).unwrap_or(usually);
            let id = self.metadata.unsigned(&id_key(role));
            let is_it =
                |token: &&Token| id.map_or(token.text == in_bert, |id| id == u64::from(token.id));
            self.tokens.iter().find(is_it).filter(|_| adds)
        };
        let (first, last) =
            (token("bos", "[CLS]", usually_starts), token("eos", "[SEP]", usually_ends));
        let framed = |first: Option<&Token>, name: &str, segment: u8| {
            let special =
                |token: &Token| json!({"SpecialToken": {"id": token.text, "type_id": segment}});
            let text = json!({"Sequence": {"id": name, "type_id": segment}});
            Vec::from_iter(first.map(special).into_iter().chain([text]).chain(last.map(special)))
        };
        let separates = !is_bert && self.flag(&add_key("sep")) == Some(true);
        let separator = token("seperator", "[SEP]", separates);
        let described = first.into_iter().chain(last).chain(separator).map(|token| {
            (&*token.text, json!({"id": token.text, "ids": [token.id], "tokens": [token.text]}))
        });
        // An encoder starts a pair only once. RoBERTa has a second separator, and one token type.
        let second = match separator {
            Some(_) => framed(separator, "B", 0),
            None => framed(first.filter(|_| !is_bert && last.is_none()), "B", 1),
        };
        let pair = [framed(first, "A", 0), second].concat();
        json!({
            "type": "TemplateProcessing", "single": framed(first, "A", 0), "pair": pair,
            "special_tokens": Json::from_iter(described),
        })
    }
}
