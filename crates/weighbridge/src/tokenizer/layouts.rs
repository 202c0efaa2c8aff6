//! What the tokenizer classes of encoders add to files from before `tokenizer.json`.

use serde_json::{Value as Json, json};

use super::files::DECODER;
use super::sentencepiece::{ModelProto, Piece};
use super::vocabulary::TokenType;
use crate::error::{Error, Result};
use crate::model::{Settings, limits};

const FAIRSEQ: &str = "sentencepiece.bpe.model";
/// Their names for a SentencePiece model.
pub(super) const FILES: [&str; 2] = ["spiece.model", FAIRSEQ];

/// Gives `settings` the class that transformers takes if they name none, and that class's roles.
/// Returns its post-processor.
pub(super) fn complete(config: &Settings, settings: &mut Settings) -> Json {
    let usual = match config.text("model_type").unwrap_or_default() {
        "t5" | "mt5" | "umt5" => Some("T5Tokenizer"),
        "roberta" => Some("RobertaTokenizer"),
        "xlm-roberta" => Some("XLMRobertaTokenizer"),
        "camembert" => Some("CamembertTokenizer"),
        _ => None,
    };
    if let (None, Some(usual)) = (settings.get("tokenizer_class"), usual) {
        settings.set("tokenizer_class", config.text("tokenizer_class").unwrap_or(usual));
    }
    let roles = [("eos", "/s"), ("unk", "unk"), ("pad", "pad"), ("bos", "s"), ("mask", "mask")];
    let (roles, processor) = match class(settings) {
        "T5Tokenizer" => (&roles[..3], Json::Null),
        "RobertaTokenizer" | "XLMRobertaTokenizer" | "CamembertTokenizer" => {
            (&roles[..], json!({"type": "RobertaProcessing", "cls": ["<s>"], "sep": ["</s>"]}))
        }
        _ => return Json::Null,
    };
    for (role, name) in roles {
        settings.0.entry(format!("{role}_token")).or_insert(format!("<{name}>").into());
    }
    processor
}

fn class(settings: &Settings) -> &str {
    settings.text("tokenizer_class").unwrap_or_default().trim_end_matches("Fast")
}

/// Puts the pieces of `proto`, which is the file `name`, where the tokenizer's class has them.
pub(super) fn arrange(name: &str, settings: &Settings, proto: &mut ModelProto) -> Result<()> {
    let piece = |text: &str| {
        let kind = if text == "<unk>" { TokenType::Unknown } else { TokenType::Control };
        Piece { piece: text.into(), score: 0.0, r#type: kind as u64 }
    };
    let (replaced, first) = match class(settings) {
        "XLMRobertaTokenizer" => (3, "<s> <pad> </s> <unk>"),
        "CamembertTokenizer" => (1, "<s>NOTUSED <pad> </s>NOTUSED <unk> <unk>NOTUSED"),
        // Settings that list added tokens have these among them.
        "T5Tokenizer" if settings.get(DECODER).is_none() => {
            let count = settings.count("extra_ids")?.unwrap_or(100);
            limits::TOKENS.check(count.into())?;
            proto.pieces.extend((0..count).rev().map(|id| piece(&format!("<extra_id_{id}>"))));
            return Ok(());
        }
        _ if name == FAIRSEQ => {
            let message = "its ids depend on a tokenizer class that is not known";
            return Err(Error::unsupported("tokenizer.kind", message).in_file(name));
        }
        _ => return Ok(()),
    };
    proto.pieces.splice(..replaced.min(proto.pieces.len()), first.split(' ').map(piece));
    proto.pieces.push(piece("<mask>"));
    Ok(())
}
