//! What is done to text before it is split. Each step is one that llama.cpp's tokenizer of that
//! kind takes too, or a loss.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::Value as Json;

use super::definition::{Definition, Kind, is_doubling, steps};
use super::files::{Class, Files};
use super::sentencepiece::ModelProto;
use super::{
    CHARSMAP, Capability, DEFINITION, LOWERCASE, MERGES_SPACES, NFC, PREPEND_SCHEME, SPACE,
    STRIP_ACCENTS, set_flag,
};
use crate::error::{Error, Result};
use crate::model::{Array, Losses, Metadata, Value};

fn lose(step: &str, losses: &mut Losses) {
    losses.lose("normalizer", format!("llama.cpp does not apply the tokenizer's {step}"));
}

pub(super) fn write(files: &Files, metadata: &mut Metadata, losses: &mut Losses) -> Result<()> {
    if let Some(definition) = &files.definition {
        write_defined(definition, files, metadata, losses)?;
        if files.kind == Kind::Pieces && files.class == Class::Generic {
            check_splitting(definition, losses);
        }
    } else if let Some(proto) = &files.proto {
        write_pieces(proto, files, metadata, losses);
    }
    Ok(())
}

/// llama.cpp merges pieces over the whole text, so no step may split it where a token could lie.
fn check_splitting(definition: &Definition, losses: &mut Losses) {
    let has_token = |spans: fn(&str) -> bool| {
        let texts = definition.model.vocab.tokens.iter().map(|token| &*token.0);
        texts.filter(|text| !text.starts_with(['<', '['])).any(spans)
    };
    for step in steps(&definition.pre_tokenizer) {
        let name = step["type"].as_str().unwrap_or_default();
        let matters = match name {
            "Metaspace" => {
                step["split"] != false
                    && has_token(|text| text.rfind(SPACE).is_some_and(|at| at > 0))
            }
            "Digits" => {
                has_token(|text| text.chars().count() > 1 && text.contains(char::is_numeric))
            }
            // Gemma's, which finds no space once they are all marked.
            _ => step["pattern"]["String"] != " ",
        };
        if matters {
            losses.lose("pre_tokenizer", format!("llama.cpp does not split text by its {name}"));
        }
    }
}

/// From `tokenizer.json`.
fn write_defined(
    definition: &Definition,
    files: &Files,
    metadata: &mut Metadata,
    losses: &mut Losses,
) -> Result<()> {
    let kind = files.kind;
    let is_spaced = matches!(kind, Kind::Pieces | Kind::MergedPieces | Kind::Unigram);
    let splitters = steps(&definition.pre_tokenizer);
    let mut merges_spaces = splitters.iter().any(|step| step["type"] == "WhitespaceSplit");
    for step in steps(&definition.normalizer) {
        let name = step["type"].as_str().unwrap_or_default();
        match name {
            "NFC" => metadata.set(NFC, true),
            "Lowercase" => metadata.set(LOWERCASE, true),
            "StripAccents" => metadata.set(STRIP_ACCENTS, true),
            _ => {
                set_flag(metadata, LOWERCASE, step["lowercase"].as_bool());
                set_flag(metadata, STRIP_ACCENTS, step["strip_accents"].as_bool());
            }
        }
        match (name, kind) {
            ("NFC", _)
            | ("BertNormalizer" | "NFD" | "Lowercase" | "StripAccents", Kind::WordPiece) => {}
            ("NFKC", _) if files.target.has(Capability::WithoutNfkc) => {
                losses.notes.push("llama.cpp does not apply the tokenizer's NFKC");
            }
            ("Prepend", _) if is_spaced && step["prepend"] == SPACE => {}
            ("Replace", _)
                if is_spaced && step["pattern"]["String"] == " " && step["content"] == SPACE => {}
            ("Replace", _) if is_spaced && is_doubling(step) => {}
            ("Replace", Kind::Unigram) if step["pattern"]["Regex"] == r"\A +| +\z" => {}
            ("Replace", Kind::Unigram) if step["pattern"]["Regex"] == " {2,}" => {
                merges_spaces = true
            }
            ("Strip", Kind::Unigram) => {}
            ("Precompiled", _) => {
                let encoded = step["precompiled_charsmap"].as_str().unwrap_or_default();
                let charsmap = BASE64_STANDARD.decode(encoded).map_err(|_| {
                    Error::malformed("tokenizer.charsmap", "its charsmap is not Base64")
                        .in_file(DEFINITION)
                })?;
                write_charsmap(&charsmap, kind, metadata, losses);
            }
            _ => lose(name, losses),
        }
    }
    let is_off = |key| metadata.get(key) == Some(&Value::Bool(false));
    if kind == Kind::WordPiece
        && (metadata.get(LOWERCASE).is_none() || is_off(LOWERCASE) || is_off(STRIP_ACCENTS))
    {
        let effect = "llama.cpp build 9222 lowercases all text and strips its accents";
        losses.lose("do_lower_case", effect);
    }
    if kind == Kind::Unigram {
        write_merges_spaces(merges_spaces, definition.has_space_prefix(), metadata, losses);
    }
    let scheme =
        splitters.iter().find_map(|step| step.get("prepend_scheme").and_then(Json::as_str));
    // llama.cpp does not load a BPE by merges that has this one. mmBERT's name implies it.
    if let Some(scheme) = scheme.filter(|&it| (kind, it) != (Kind::MergedPieces, "always")) {
        metadata.set(PREPEND_SCHEME, scheme);
    }
    Ok(())
}

/// From `tokenizer.model`.
fn write_pieces(model: &ModelProto, files: &Files, metadata: &mut Metadata, losses: &mut Losses) {
    let (spec, kind) = (&model.normalizer_spec, files.kind);
    // The other classes leave the spaces of a BPE model as they are, as llama.cpp does.
    if kind == Kind::Pieces && spec.remove_extra_whitespaces && files.class == Class::Generic {
        losses.notes.push("llama.cpp keeps the extra spaces that tokenizer.model removes");
    }
    write_charsmap(&spec.precompiled_charsmap, kind, metadata, losses);
    if !spec.escape_whitespaces || model.trainer_spec.treat_whitespace_as_suffix {
        lose("way of marking spaces", losses);
    }
    if kind == Kind::Unigram {
        write_merges_spaces(spec.remove_extra_whitespaces, spec.add_dummy_prefix, metadata, losses);
    }
}

/// SentencePiece's compiled table of replacements, usually a variant of NFKC.
fn write_charsmap(charsmap: &[u8], kind: Kind, metadata: &mut Metadata, losses: &mut Losses) {
    match (charsmap, kind) {
        ([], _) => {}
        (_, Kind::Unigram) => metadata.set(CHARSMAP, Array::from_iter(charsmap.iter().copied())),
        _ => lose("character map", losses),
    }
}

fn write_merges_spaces(
    merges: bool,
    has_prefix: bool,
    metadata: &mut Metadata,
    losses: &mut Losses,
) {
    metadata.set(MERGES_SPACES, merges);
    if merges && !has_prefix {
        losses
            .lose("normalizer", "where llama.cpp merges spaces, it also puts one before the text");
    }
}
