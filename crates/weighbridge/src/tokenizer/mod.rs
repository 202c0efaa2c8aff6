//! A folder's tokenizer files as GGUF's `tokenizer.*` keys, and back.
//!
//! llama.cpp has six tokenizers that matter here: byte-level BPE (`gpt2`), SentencePiece's BPE by
//! scores (`llama`) or by merges (`gemma4`), Unigram (`t5`), WordPiece (`bert`) and RWKV's. The
//! list of tokens always has one entry per embedding row.

mod added;
mod definition;
mod ends;
mod files;
mod layouts;
mod normalizer;
pub(crate) mod overview;
mod patterns;
mod pieces;
mod rebuild;
mod rwkv;
mod sentencepiece;
mod spaces;
mod special;
mod splitter;
mod tekken;
mod template;
mod tiktoken;
mod vocabulary;

use self::definition::{Definition, Kind};
use self::files::Files;
pub(crate) use self::rebuild::read;
pub(crate) use self::spaces::loadable_name;
pub(crate) use self::splitter::{splits_alike, starts_by_default};
use self::vocabulary::Vocabulary;
use crate::error::{Error, ErrorKind, Result};
use crate::model::{Losses, Metadata, Model, Settings, SideFile};

const DEFINITION: &str = "tokenizer.json";
const SETTINGS: &str = "tokenizer_config.json";
const GENERATION: &str = "generation_config.json";
const SENTENCEPIECE: &str = "tokenizer.model";
const TEKKEN: &str = "tekken.json";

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
    /// BPE with byte fallback keeps its merges if it splits before each space, as mmBERT's does.
    PiecesByWords,
    /// This chat template replaces the folder's, which llama.cpp cannot use.
    ChatTemplate(&'static str),
    /// The `suppress_tokens` of `generation_config.json` are written.
    SuppressedTokens,
    /// Special tokens that llama.cpp's chat parser must see, so none may become a control token.
    VisibleTokens(&'static [&'static str]),
    /// Likewise, for all tokens that start with one of these.
    VisiblePrefixes(&'static [&'static str]),
    /// Added tokens that must not be shown, although the files do not call them special.
    ControlTokens(&'static [&'static str]),
    /// A role, as GGUF spells it, and the token that has it unless the files name another.
    Role(&'static str, &'static str),
    /// The `tokenizer.ggml.pre` to write, of those that split text as the tokenizer does.
    PreTokenizerName(&'static str),
    /// The published models have an NFKC step and run without it, so that is only a note.
    WithoutNfkc,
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

    fn template(&self) -> Option<&'static str> {
        self.capabilities.iter().find_map(|capability| match capability {
            Capability::ChatTemplate(template) => Some(*template),
            _ => None,
        })
    }

    /// Whether the family needs `token` to be a control token, or needs it to be none.
    fn hides(&self, token: &str) -> Option<bool> {
        self.capabilities.iter().find_map(|capability| match capability {
            Capability::VisibleTokens(all) => all.contains(&token).then_some(false),
            Capability::VisiblePrefixes(all) => {
                all.iter().any(|start| token.starts_with(start)).then_some(false)
            }
            Capability::ControlTokens(all) => all.contains(&token).then_some(true),
            _ => None,
        })
    }
}

/// Whether a side file is part of a tokenizer.
pub(crate) fn is_file(name: &str) -> bool {
    let others = ["vocab.json", "vocab.txt", "merges.txt", "added_tokens.json", TEKKEN, rwkv::FILE];
    ["tokenizer", "chat_template", "additional_chat_templates/", "special_tokens_map"]
        .iter()
        .any(|prefix| name.starts_with(prefix))
        || others.contains(&name)
        || layouts::FILES.contains(&name)
        || tiktoken::FILES.contains(&name)
}

/// Writes every `tokenizer.*` key.
pub(crate) fn write(
    model: &Model,
    target: &Target,
    metadata: &mut Metadata,
    losses: &mut Losses,
) -> Result<()> {
    let text = model.side_file(DEFINITION).map(SideFile::text).transpose()?;
    if let (None, Some(file)) = (&text, model.side_file(rwkv::FILE)) {
        return rwkv::write(model, file, target, metadata, losses);
    }
    let files = Files::resolve(model, target, text.as_deref(), &mut losses.notes)?;
    let (kind, definition) = (files.kind, files.definition.as_ref());
    let mut vocabulary = Vocabulary::new(target.rows)?;
    match (&files.proto, definition, kind) {
        (Some(proto), ..) => pieces::fill_from_proto(proto, &mut vocabulary),
        (_, Some(own), Kind::ByteLevel | Kind::WordPiece) => own.fill(&mut vocabulary),
        (_, Some(own), Kind::Pieces) => pieces::fill_from_merges(own, &mut vocabulary, losses),
        (_, Some(own), Kind::MergedPieces) => pieces::fill_for_merging(own, &mut vocabulary),
        (_, Some(own), Kind::Unigram) => pieces::fill_from_scores(own, &mut vocabulary),
        _ => {
            let message =
                "it is none of byte-level BPE, BPE with byte fallback, Unigram and WordPiece";
            return Err(Error::unsupported("tokenizer.kind", message).in_file(DEFINITION));
        }
    }
    let added = added::resolve(&files, &mut vocabulary, losses)?;
    vocabulary.report_excess(losses);
    if matches!(kind, Kind::Pieces | Kind::Unigram) {
        pieces::check_byte_fallback(kind, &vocabulary, losses);
    }

    metadata.set(MODEL, kind.gguf_name());
    let pre = match (definition, kind, target.pre_tokenizer) {
        (_, Kind::ByteLevel, Some(pre)) => pre,
        (Some(definition), Kind::ByteLevel, None) => {
            splitter::choose(definition, target.capabilities, &mut losses.notes)?
        }
        // Unused; this is the reference converter's name for BERT's.
        (_, Kind::WordPiece, _) => "jina-v2-en",
        _ => "default",
    };
    if target.pre_tokenizer.is_some_and(|asked| asked != pre) {
        return Err(splitter::has_none(kind));
    }
    if kind != Kind::MergedPieces {
        metadata.set(PRE, pre);
    } else if target.has(Capability::PiecesByWords) {
        metadata.set(MODEL, Kind::ByteLevel.gguf_name());
        metadata.set(PRE, "mmbert");
    }
    vocabulary.write(kind, metadata);
    if let (Some(definition), Kind::ByteLevel | Kind::MergedPieces) = (definition, kind) {
        metadata.set(MERGES, definition.model.merges.to_array());
    }
    special::write(&files, &vocabulary, metadata, losses)?;
    match target.template() {
        Some(template) => metadata.set(template::KEY, template),
        None => template::write(model, &files.settings, metadata, &mut losses.notes)?,
    }
    spaces::write_prefix(&files, &added, metadata, losses);
    spaces::check_added(kind, &added, &vocabulary, metadata, losses);
    set_flag(metadata, CLEAN_SPACES, files.settings.flag("clean_up_tokenization_spaces"));
    normalizer::write(&files, metadata, losses)
}

/// The id of `token`, as `tokenizer.json` or `vocab.json` spell it.
pub(crate) fn id_of(model: &Model, token: &str) -> Result<Option<u64>> {
    let text = model.side_file(DEFINITION).map(SideFile::text).transpose()?;
    let settings = files::settings(model)?;
    let definition = match &text {
        Some(text) => Definition::parse(text)?,
        None => Definition::from_older_files(model, &settings)?.ok_or_else(missing)?,
    };
    let ordinary = definition.model.vocab.tokens.iter().map(|(text, id)| (&**text, *id));
    let added = definition.added_tokens.iter().map(|added| (&*added.content, added.id));
    let decoder = settings.object(files::DECODER).unwrap_or_default();
    let listed = decoder.0.iter().filter_map(|(id, it)| files::token_text(it).zip(id.parse().ok()));
    Ok(ordinary.chain(added).chain(listed).find(|it| it.0 == token).map(|it| it.1.into()))
}

/// Changes the keys of a GGUF by the files of `model`, which has a tokenizer's settings or
/// templates but no vocabulary.
pub(crate) fn update(model: &Model, metadata: &mut Metadata, losses: &mut Losses) -> Result<()> {
    let settings = files::settings(model)?;
    special::update(model, &settings, metadata, losses)?;
    template::write(model, &settings, metadata, &mut losses.notes)
}

fn set_flag(metadata: &mut Metadata, key: &str, flag: Option<bool>) {
    if let Some(flag) = flag {
        metadata.set(key, flag);
    }
}

pub(crate) fn missing() -> Error {
    let message =
        "the model's folder has no tokenizer.json, tokenizer.model, tekken.json or vocab file";
    Error::new(ErrorKind::NotFound, message).with_rule("tokenizer.missing").with_option(
        "to take it from another folder",
        "tokenizer",
        "FOLDER",
    )
}
