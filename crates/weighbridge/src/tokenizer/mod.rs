//! A folder's tokenizer files as GGUF's `tokenizer.*` keys, and back.
//!
//! llama.cpp has five tokenizers that matter here: byte-level BPE (`gpt2`), SentencePiece's BPE by
//! scores (`llama`) or by merges (`gemma4`), Unigram (`t5`) and WordPiece (`bert`). The list of
//! tokens always has one entry per embedding row.

mod definition;
mod normalizer;
mod rebuild;
mod sentencepiece;
mod special;
mod splitter;
mod template;
mod vocabulary;

use std::collections::{BTreeMap, HashMap, HashSet};

use self::definition::{Added, Definition, Kind, Merges};
pub(crate) use self::rebuild::read;
use self::sentencepiece::ModelProto;
pub(crate) use self::splitter::splits_alike;
use self::vocabulary::{TokenType, Vocabulary};
use crate::error::{Error, ErrorKind, Result};
use crate::model::{Array, Losses, Metadata, Model, Settings, SideFile, Value};

const DEFINITION: &str = "tokenizer.json";
const SETTINGS: &str = "tokenizer_config.json";
const GENERATION: &str = "generation_config.json";
const SENTENCEPIECE: &str = "tokenizer.model";

const MODEL: &str = "tokenizer.ggml.model";
const PRE: &str = "tokenizer.ggml.pre";
const TOKENS: &str = "tokenizer.ggml.tokens";
const TYPES: &str = "tokenizer.ggml.token_type";
const SCORES: &str = "tokenizer.ggml.scores";
const MERGES: &str = "tokenizer.ggml.merges";
const SPACE_PREFIX: &str = "tokenizer.ggml.add_space_prefix";
const PREPEND_SCHEME: &str = "tokenizer.ggml.metaspace.prepend_scheme";
const CLEAN_SPACES: &str = "tokenizer.ggml.clean_spaces";
pub(crate) const SUPPRESSED: &str = "tokenizer.ggml.suppress_tokens";
const MERGES_SPACES: &str = "tokenizer.ggml.remove_extra_whitespaces";
const CHARSMAP: &str = "tokenizer.ggml.precompiled_charsmap";
const NFC: &str = "tokenizer.ggml.normalizer.nfc";
const LOWERCASE: &str = "tokenizer.ggml.normalizer.lowercase";
const STRIP_ACCENTS: &str = "tokenizer.ggml.normalizer.strip_accents";

/// SentencePiece's stand-in for a space, and llama.cpp's mark of a word's start in WordPiece.
const SPACE: &str = "\u{2581}";
/// The score that the reference converter gives added tokens.
const ADDED_SCORE: f32 = -1000.0;

/// A way in which a family's tokenizer differs from what its files alone would give.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Capability {
    /// SentencePiece puts no space before the text, whatever the files say.
    NoSpacePrefix,
    /// Added tokens are taken as they are, from `tokenizer.json` too.
    VerbatimAddedTokens,
    /// BPE with byte fallback keeps its merges, and every text gets the start token.
    PiecesByMerges,
    /// The `suppress_tokens` of `generation_config.json` are written.
    SuppressedTokens,
    /// Special tokens that llama.cpp's chat parser must see, so none may become a control token.
    VisibleTokens(&'static [&'static str]),
    /// A role, as GGUF spells it, and the token that has it unless the files name another.
    Role(&'static str, &'static str),
    /// The `tokenizer.ggml.pre` to write, of those that split text as the tokenizer does.
    PreTokenizerName(&'static str),
}

/// The model that a tokenizer is written for.
pub(crate) struct Target<'a> {
    /// The number of embedding rows.
    pub rows: u64,
    /// Its `config.json`, for the ids of special tokens.
    pub config: &'a Settings,
    pub capabilities: &'a [Capability],
    /// The caller's `tokenizer.ggml.pre`, in place of the name that the structure gives.
    pub pre_tokenizer: Option<&'a str>,
}

impl Target<'_> {
    fn has(&self, capability: Capability) -> bool {
        self.capabilities.contains(&capability)
    }

    fn usual_pre_tokenizer(&self) -> Option<&'static str> {
        self.capabilities.iter().find_map(|capability| match capability {
            Capability::PreTokenizerName(name) => Some(*name),
            _ => None,
        })
    }

    fn shows(&self, token: &str) -> bool {
        self.capabilities.iter().any(
            |capability| matches!(capability, Capability::VisibleTokens(all) if all.contains(&token)),
        )
    }
}

/// Whether a side file is part of a tokenizer.
pub(crate) fn is_file(name: &str) -> bool {
    let others = ["vocab.json", "vocab.txt", "merges.txt", "added_tokens.json"];
    ["tokenizer", "chat_template", "additional_chat_templates/", "special_tokens_map"]
        .iter()
        .any(|prefix| name.starts_with(prefix))
        || others.contains(&name)
}

/// Writes every `tokenizer.*` key.
pub(crate) fn write(
    model: &Model,
    target: &Target,
    metadata: &mut Metadata,
    losses: &mut Losses,
) -> Result<()> {
    let (settings, pre) = (Settings::read(model, SETTINGS)?, target.pre_tokenizer);
    let text = model.side_file(DEFINITION).map(SideFile::text).transpose()?;
    let pieces = model.side_file(SENTENCEPIECE);
    let definition = match &text {
        Some(text) => Some(Definition::parse(text)?),
        None if pieces.is_some() => None,
        None => Some(Definition::from_older_files(model, &settings)?.ok_or_else(missing)?),
    };
    let mut vocabulary = Vocabulary::new(target.rows)?;
    let files = Files { model, target, settings: &settings, definition: definition.as_ref() };

    let kind = definition.as_ref().map_or(Kind::Other, Definition::kind);
    let mut proto = None;
    let (kind, usual_pre, space_prefix) = match (&definition, kind, pieces) {
        (Some(definition), Kind::ByteLevel | Kind::WordPiece, _) => {
            definition.fill(&mut vocabulary);
            files.added()?.for_each(|added| vocabulary.add(&added, true));
            let usual_pre = match (kind, pre) {
                (Kind::ByteLevel, None) => {
                    splitter::choose(definition, target.usual_pre_tokenizer(), &mut losses.notes)?
                }
                // Unused for WordPiece; this is the reference converter's name for BERT's.
                _ => "jina-v2-en",
            };
            (kind, usual_pre, None)
        }
        (Some(definition), Kind::Pieces, _)
            if target.has(Capability::PiecesByMerges) && !definition.has_space_prefix() =>
        {
            files.fill_for_merging(definition, &mut vocabulary)?;
            (Kind::MergedPieces, "", Some(false))
        }
        (Some(definition), Kind::Unigram, _) => {
            files.fill_from_scores(definition, &mut vocabulary)?;
            (kind, "default", Some(definition.has_space_prefix()))
        }
        (_, _, Some(file)) => {
            let pieces = proto.insert(sentencepiece::read(file)?);
            let kind = files.fill_from_pieces(pieces, &mut vocabulary)?;
            (kind, "default", Some(pieces.normalizer_spec.add_dummy_prefix))
        }
        (Some(definition), Kind::Pieces, None) => {
            files.fill_from_merges(definition, &mut vocabulary)?;
            (kind, "default", Some(definition.has_space_prefix()))
        }
        _ => {
            let message =
                "it is none of byte-level BPE, BPE with byte fallback, Unigram and WordPiece";
            return Err(Error::unsupported("tokenizer.kind", message).in_file(DEFINITION));
        }
    };
    vocabulary.report_excess(losses);
    match (kind, vocabulary.has_bytes()) {
        (Kind::Unigram, true) => losses.lose(
            "byte_fallback",
            "llama.cpp's Unigram reads a character without a token as unknown",
        ),
        (Kind::Pieces, false) => losses.lose(
            "byte_fallback",
            "the vocabulary has no byte tokens, so llama.cpp aborts at a character without a token",
        ),
        _ => {}
    }

    metadata.set(MODEL, kind.gguf_name());
    if kind != Kind::MergedPieces {
        metadata.set(PRE, pre.unwrap_or(usual_pre));
    }
    vocabulary.write(kind, metadata);
    if let (Some(definition), Kind::ByteLevel | Kind::MergedPieces) = (&definition, kind) {
        metadata.set(MERGES, definition.model.merges.to_array());
    }
    special::write(&files, kind, &vocabulary, metadata, losses)?;
    template::write(model, &settings, metadata, &mut losses.notes)?;
    let never_spaces = kind == Kind::MergedPieces
        || (kind == Kind::Pieces && target.has(Capability::NoSpacePrefix));
    let stated = if never_spaces { Some(false) } else { settings.flag("add_prefix_space") };
    set_flag(metadata, SPACE_PREFIX, stated.or(space_prefix));
    set_flag(metadata, CLEAN_SPACES, settings.flag("clean_up_tokenization_spaces"));
    // transformers goes by tokenizer.json where there is one of the same kind.
    let is_stale = |definition: &Definition| proto.is_some() && definition.kind() != kind;
    match (definition.as_ref().filter(|definition| !is_stale(definition)), &proto) {
        (Some(definition), _) => normalizer::write(definition, kind, metadata, losses)?,
        (None, Some(proto)) => normalizer::write_pieces(proto, kind, metadata, losses),
        (None, None) => {}
    }
    Ok(())
}

/// Changes the keys of a GGUF by the files of `model`, which has a tokenizer's settings or templates
/// but no vocabulary.
pub(crate) fn update(model: &Model, metadata: &mut Metadata, losses: &mut Losses) -> Result<()> {
    let settings = Settings::read(model, SETTINGS)?;
    special::update(model, &settings, metadata, losses)?;
    template::write(model, &settings, metadata, &mut losses.notes)
}

fn set_flag(metadata: &mut Metadata, key: &str, flag: Option<bool>) {
    if let Some(flag) = flag {
        metadata.set(key, flag);
    }
}

pub(crate) fn missing() -> Error {
    Error::new(ErrorKind::NotFound, "there is no tokenizer.json, tokenizer.model or vocab file")
        .with_rule("tokenizer.missing")
        .with_option("to take it from another folder", "tokenizer", "FOLDER")
}

/// The tokenizer's files, the two that are always wanted already parsed.
struct Files<'a> {
    model: &'a Model,
    target: &'a Target<'a>,
    settings: &'a Settings,
    definition: Option<&'a Definition<'a>>,
}

impl Files<'_> {
    /// The tokens of `added_tokens.json`, then those of the settings.
    fn added_by_settings(&self) -> Result<Vec<Added>> {
        let mut added = Vec::new();
        if let Some(file) = self.model.side_file("added_tokens.json") {
            let ids: BTreeMap<String, u32> = file.json()?;
            added.extend(ids.into_iter().map(|(content, id)| Added { id, content, special: None }));
        }
        for (id, token) in self.settings.object("added_tokens_decoder").unwrap_or_default().0 {
            let (Ok(id), Some(content)) = (id.parse(), token["content"].as_str()) else {
                let error = Error::malformed("tokenizer.added", "it is no id with a token's text");
                return Err(error.at_key(&format!("added_tokens_decoder.{id}")).in_file(SETTINGS));
            };
            let special = Some(token["special"] == true);
            added.push(Added { id, content: content.to_owned(), special });
        }
        Ok(added)
    }

    fn added_by_definition(&self) -> impl Iterator<Item = Added> {
        let added = self.definition.into_iter().flat_map(|definition| &definition.added_tokens);
        added.map(|added| Added { special: Some(added.special == Some(true)), ..added.clone() })
    }

    /// All added tokens. Where two have one id, the later is the one that transformers uses.
    fn added(&self) -> Result<impl Iterator<Item = Added>> {
        let (bare, described): (Vec<_>, Vec<_>) =
            self.added_by_settings()?.into_iter().partition(|added| added.special.is_none());
        let named: HashSet<_> = special::named_tokens(self.settings).map(str::to_owned).collect();
        let all = bare.into_iter().chain(self.added_by_definition()).chain(described);
        Ok(all.map(move |added| {
            let special = added.special == Some(true) || named.contains(&added.content);
            Added { special: Some(special), ..added }
        }))
    }

    /// Fills `vocabulary` from `tokenizer.model`, and gives its kind.
    fn fill_from_pieces(
        &self,
        model: &mut ModelProto,
        vocabulary: &mut Vocabulary,
    ) -> Result<Kind> {
        for (id, piece) in model.pieces.drain(..).enumerate() {
            // The reference converter takes a user-defined piece for a normal one, unless the
            // tokenizer's other files list it too.
            let kind = match TokenType::from_number(piece.r#type) {
                TokenType::UserDefined => TokenType::Normal,
                kind => kind,
            };
            vocabulary.put(id, piece.piece.into(), kind, piece.score);
        }
        let tidies = !self.target.has(Capability::VerbatimAddedTokens);
        self.added_by_settings()?.iter().for_each(|added| vocabulary.add(added, tidies));
        for added in self.added_by_definition() {
            // Folders saved by transformers 5 list their added tokens nowhere else.
            if !tidies || vocabulary.is_unused(added.id) {
                vocabulary.add(&added, tidies);
            }
        }
        match model.trainer_spec.model_type {
            sentencepiece::BPE => Ok(Kind::Pieces),
            sentencepiece::UNIGRAM => Ok(Kind::Unigram),
            _ => Err(Error::unsupported("tokenizer.kind", "it is neither BPE nor Unigram")
                .in_file(SENTENCEPIECE)),
        }
    }

    /// Fills `vocabulary` from the `tokenizer.json` of a Unigram model.
    fn fill_from_scores<'a>(
        &self,
        definition: &'a Definition,
        vocabulary: &mut Vocabulary<'a>,
    ) -> Result<()> {
        let model = &definition.model;
        for ((text, id), score) in model.vocab.tokens.iter().zip(&model.vocab.scores) {
            let kind = match model.byte_fallback {
                _ if model.unk_id == Some(*id) => TokenType::Unknown,
                true => piece_type(text),
                false => TokenType::Normal,
            };
            vocabulary.put(*id as usize, (**text).into(), kind, *score);
        }
        self.added()?.for_each(|added| vocabulary.add(&added, true));
        Ok(())
    }

    /// Fills `vocabulary` from a `tokenizer.json` that stands for a SentencePiece model. llama.cpp
    /// merges the pair with the best score first, so a token scores by its first merge's rank.
    fn fill_from_merges<'a>(
        &self,
        definition: &'a Definition,
        vocabulary: &mut Vocabulary<'a>,
    ) -> Result<()> {
        let merges: &Merges = &definition.model.merges;
        let mut ranks = HashMap::with_capacity(merges.len());
        for (rank, merge) in merges.iter().enumerate() {
            ranks.entry(merge.replacen(' ', "", 1)).or_insert(rank);
        }
        for (text, id) in &definition.model.vocab.tokens {
            let rank = ranks.get(&**text).copied().unwrap_or(merges.len());
            vocabulary.put(*id as usize, (**text).into(), piece_type(text), -(rank as f32));
        }
        self.added()?.for_each(|added| vocabulary.add(&added, true));
        Ok(())
    }

    /// Fills `vocabulary` for the tokenizer that takes the merges, and reads no score.
    fn fill_for_merging<'a>(
        &self,
        definition: &'a Definition,
        vocabulary: &mut Vocabulary<'a>,
    ) -> Result<()> {
        for (text, id) in &definition.model.vocab.tokens {
            vocabulary.put(*id as usize, (**text).into(), piece_type(text), ADDED_SCORE);
        }
        for added in self.added()? {
            let is_shown = self.target.shows(&added.content);
            // Tidying would respell a token that merges lead to.
            vocabulary.add(&Added { special: added.special.filter(|_| !is_shown), ..added }, false);
        }
        Ok(())
    }
}

fn piece_type(text: &str) -> TokenType {
    let is_byte = text.len() == 6 && text.starts_with("<0x") && text.ends_with('>');
    if is_byte { TokenType::Byte } else { TokenType::Normal }
}

/// `label` as a `general.name` that llama.cpp loads. A name that mentions Phi-3 makes it look up
/// some tokens, and fail if one is missing.
pub(crate) fn loadable_name(label: &str, metadata: &Metadata) -> String {
    let lower = label.to_ascii_lowercase();
    let mentions = lower.match_indices("phi").map(|(at, word)| at + word.len());
    let mentions: Vec<_> = mentions
        .filter(|&end| lower[end..].starts_with('3') || lower[end..].starts_with("-3"))
        .collect();
    let has = |token: &str| {
        let tokens = metadata.get(TOKENS).and_then(Value::as_array).and_then(Array::strings);
        tokens.is_some_and(|mut tokens| tokens.any(|other| other == token.as_bytes()))
    };
    let mut name = label.to_owned();
    if !mentions.is_empty() && !["<unk>", "<s>", "</s>", "<|endoftext|>"].into_iter().all(has) {
        for &end in mentions.iter().rev() {
            name.replace_range(end..end + usize::from(lower[end..].starts_with('-')), " ");
        }
    }
    name
}
