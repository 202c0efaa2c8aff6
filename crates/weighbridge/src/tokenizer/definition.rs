//! `tokenizer.json`, parsed once. The vocabulary borrows from the text and the merges are packed,
//! since an allocation for each would be most of a small conversion's time.

use std::borrow::Cow;
use std::fmt;

use serde::Deserialize;
use serde::de::{self, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::{Value as Json, json};

use super::vocabulary::{TokenType, Vocabulary};
use super::{DEFINITION, SPACE, files, splitter};
use crate::error::{Error, Result};
use crate::model::{Array, Model, Settings, SideFile};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    ByteLevel,
    /// SentencePiece's BPE.
    Pieces,
    /// The same, run from its merges and not from scores.
    MergedPieces,
    Unigram,
    WordPiece,
    Other,
}

impl Kind {
    pub(super) fn gguf_name(self) -> &'static str {
        match self {
            Self::ByteLevel => "gpt2",
            Self::Pieces => "llama",
            Self::MergedPieces => "gemma4",
            Self::Unigram => "t5",
            Self::WordPiece => "bert",
            Self::Other => "none",
        }
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Definition<'a> {
    pub added_tokens: Vec<Added>,
    pub normalizer: Json,
    pub pre_tokenizer: Json,
    pub post_processor: Json,
    pub decoder: Json,
    #[serde(borrow)]
    pub model: Algorithm<'a>,
}

#[derive(Clone, Default, Deserialize)]
pub(super) struct Added {
    pub id: u32,
    pub content: String,
    /// `None` where the file that lists the token cannot say.
    pub special: Option<bool>,
    /// It takes the spaces before it, or those after it.
    #[serde(default)]
    pub lstrip: bool,
    #[serde(default)]
    pub rstrip: bool,
    #[serde(default)]
    pub single_word: bool,
    /// It is normalized, and looked for in the normalized text.
    #[serde(default)]
    pub normalized: bool,
}

impl Added {
    /// A token of the settings, still without an id.
    pub(super) fn described(token: &Json) -> Option<Self> {
        let is = |flag: &str| token[flag] == true;
        Some(Self {
            id: 0,
            content: files::token_text(token)?.to_owned(),
            special: Some(is("special")),
            lstrip: is("lstrip"),
            rstrip: is("rstrip"),
            single_word: is("single_word"),
            normalized: is("normalized"),
        })
    }

    /// The token of a file in which one that is not called special is not.
    pub(super) fn with_kind(self) -> Self {
        Self { special: self.special.or(Some(false)), ..self }
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Algorithm<'a> {
    /// Old files have none.
    r#type: Option<String>,
    #[serde(borrow)]
    pub vocab: Vocab<'a>,
    pub merges: Merges,
    pub byte_fallback: bool,
    pub unk_id: Option<u32>,
    pub ignore_merges: bool,
    continuing_subword_prefix: Option<String>,
    end_of_word_suffix: Option<String>,
}

/// Without the blanks that editors leave after a line and after the last: no token of these files
/// has one. Other white space, such as U+2028, is a token in some vocabularies.
fn token_lines<'t>(text: &'t str, file: &str) -> Result<impl Iterator<Item = &'t str> + use<'t>> {
    match text.trim_ascii_end() {
        "" => Err(Error::malformed("side_file.empty", "the file is empty").in_file(file)),
        text => Ok(text.lines().map(str::trim_ascii_end)),
    }
}

impl<'a> Definition<'a> {
    pub(super) fn parse(text: &'a str) -> Result<Self> {
        serde_json::from_str(text)
            .map_err(|error| SideFile::bad_json(text, &error).in_file(DEFINITION))
    }

    /// What `vocab.json` with `merges.txt`, or `vocab.txt`, stand for.
    pub(super) fn from_older_files(model: &Model, settings: &Settings) -> Result<Option<Self>> {
        let mut definition = Self::default();
        let files = ["vocab.json", "merges.txt", "vocab.txt"].map(|name| model.side_file(name));
        if let [Some(vocabulary), Some(merges), _] = files {
            let ids: std::collections::BTreeMap<String, u32> = vocabulary.json()?;
            definition.model.vocab.tokens =
                ids.into_iter().map(|(text, id)| (text.into(), id)).collect();
            let merges = merges.text()?;
            let lines = token_lines(&merges, "merges.txt")?
                .filter(|line| !line.is_empty() && !line.starts_with("#version"));
            lines.for_each(|line| definition.model.merges.push(line));
            let class = settings.text("tokenizer_class").unwrap_or("GPT2Tokenizer");
            splitter::imply(class, &mut definition);
            definition.decoder = json!({"type": "ByteLevel"});
        } else if let [.., Some(vocabulary)] = files {
            let text = vocabulary.text()?;
            definition.model.vocab.tokens = token_lines(&text, "vocab.txt")?
                .map(|line| line.to_owned().into())
                .zip(0..)
                .collect();
            definition.model.continuing_subword_prefix = Some("##".into());
            let lowercase = settings.flag("do_lower_case").unwrap_or(true);
            definition.normalizer = json!({"type": "BertNormalizer", "lowercase": lowercase});
        } else {
            return Ok(None);
        }
        // These files do not say which tokens are special; transformers' classes have their own.
        let usual = ["<|endoftext|>", "[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"];
        let special =
            definition.model.vocab.tokens.iter().filter(|(text, _)| usual.contains(&&**text));
        definition.added_tokens = special
            .map(|(text, id)| Added {
                id: *id,
                content: text.to_string(),
                special: Some(true),
                ..Added::default()
            })
            .collect();
        Ok(Some(definition))
    }

    pub(super) fn kind(&self) -> Kind {
        let model = &self.model;
        let prefix = model.continuing_subword_prefix.as_deref().unwrap_or_default();
        let suffix = model.end_of_word_suffix.as_deref().unwrap_or_default();
        let mut steps = steps(&self.pre_tokenizer).into_iter().chain(steps(&self.decoder));
        match (model.r#type.as_deref(), prefix, suffix) {
            (Some("WordPiece") | None, "##", _) => Kind::WordPiece,
            (Some("BPE") | None, "", "") if steps.any(|s| s["type"] == "ByteLevel") => {
                Kind::ByteLevel
            }
            (Some("BPE") | None, "", "") if model.byte_fallback => Kind::Pieces,
            (Some("Unigram") | None, "", "") if self.is_scored_by_words() => Kind::Unigram,
            _ => Kind::Other,
        }
    }

    /// Whether it has scores, and splits text only at spaces, as llama.cpp's Unigram does.
    fn is_scored_by_words(&self) -> bool {
        let at_spaces =
            |step: &&Json| step["type"] == "Metaspace" || step["type"] == "WhitespaceSplit";
        !self.model.vocab.scores.is_empty() && steps(&self.pre_tokenizer).iter().all(at_spaces)
    }

    pub(super) fn fill<'b>(&'b self, vocabulary: &mut Vocabulary<'b>) {
        for (text, id) in &self.model.vocab.tokens {
            vocabulary.put(*id as usize, text, TokenType::Normal, 0.0);
        }
    }

    pub(super) fn has_space_prefix(&self) -> bool {
        let prepends = |step: &&Json| {
            step["type"] == "Metaspace"
                && step["prepend_scheme"] != "never"
                && step["add_prefix_space"] != false
        };
        steps(&self.normalizer).iter().any(|step| step["type"] == "Prepend")
            || steps(&self.pre_tokenizer).iter().any(prepends)
    }

    /// Whether every run of text gets a space before it, and is then split before each space.
    pub(super) fn starts_each_word(&self) -> bool {
        matches!(steps(&self.pre_tokenizer)[..], [step] if step["type"] == "Metaspace"
            && step["prepend_scheme"] == "always"
            && step["split"] == true)
    }

    /// Whether a text that starts with a space gets another, which `Metaspace` alone does not add.
    pub(super) fn doubles_first_space(&self) -> bool {
        steps(&self.normalizer).into_iter().any(is_doubling)
    }
}

/// The step by which transformers 5 spaces the start of a text as SentencePiece does.
pub(super) fn is_doubling(step: &Json) -> bool {
    step["pattern"]["Regex"] == format!(r"\A{SPACE}") && step["content"] == SPACE.repeat(2)
}

/// A stage of the pipeline as a flat list, whether it is absent, one step or a sequence.
pub(super) fn steps(stage: &Json) -> Vec<&Json> {
    let Some(fields) = stage.as_object() else { return Vec::new() };
    match fields.values().find_map(Json::as_array).filter(|_| stage["type"] == "Sequence") {
        Some(inner) => inner.iter().flat_map(steps).collect(),
        None => vec![stage],
    }
}

#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

/// Tokens with their ids and, in a Unigram model, their scores.
#[derive(Default)]
pub(super) struct Vocab<'a> {
    pub tokens: Vec<(Cow<'a, str>, u32)>,
    pub scores: Vec<f32>,
}

impl<'de: 'a, 'a> Deserialize<'de> for Vocab<'a> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Vocab::default())
    }
}

impl<'de: 'a, 'a> Visitor<'de> for Vocab<'a> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a vocabulary")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some((Text(text), id)) = map.next_entry()? {
            self.tokens.push((text, id));
        }
        Ok(self)
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut list: A) -> Result<Self, A::Error> {
        while let Some((Text(text), score)) = list.next_element()? {
            self.tokens.push((text, self.scores.len() as u32));
            self.scores.push(score);
        }
        Ok(self)
    }
}

/// Merges in GGUF's form, two parts and a space, one after another.
#[derive(Default)]
pub(super) struct Merges {
    text: String,
    ends: Vec<usize>,
}

impl Merges {
    pub(super) fn push(&mut self, merge: &str) {
        self.text.push_str(merge);
        self.ends.push(self.text.len());
    }

    pub(super) fn len(&self) -> usize {
        self.ends.len()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &str> + Clone {
        let starts = [0].into_iter().chain(self.ends.iter().copied());
        starts.zip(&self.ends).map(|(start, &end)| &self.text[start..end])
    }

    pub(super) fn to_array(&self) -> Array {
        Array::from_joined_strings(self.text.clone().into_bytes(), self.ends.clone())
    }
}

impl<'de> Deserialize<'de> for Merges {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(Merges::default())
    }
}

impl<'de> Visitor<'de> for Merges {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a list of merges")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut list: A) -> Result<Self, A::Error> {
        while list.next_element_seed(NextMerge(&mut self))?.is_some() {}
        Ok(self)
    }
}

/// Appends one merge, which older files hold as a string and newer ones as a pair.
struct NextMerge<'a>(&'a mut Merges);

impl<'de> DeserializeSeed<'de> for NextMerge<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for NextMerge<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a merge of two tokens")
    }

    fn visit_str<E: de::Error>(self, merge: &str) -> Result<(), E> {
        self.0.push(merge);
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut pair: A) -> Result<(), A::Error> {
        for (index, after) in [" ", ""].into_iter().enumerate() {
            let part = pair.next_element()?;
            let Text(part) = part.ok_or_else(|| de::Error::invalid_length(index, &self))?;
            // A space within a part takes its byte-level form.
            let part = if part.contains(' ') { part.replace(' ', "\u{120}").into() } else { part };
            self.0.text.extend([&*part, after]);
        }
        self.0.push("");
        Ok(())
    }
}
