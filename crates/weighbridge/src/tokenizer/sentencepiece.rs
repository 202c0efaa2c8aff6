//! The few fields of SentencePiece's `tokenizer.model` that GGUF needs, under the names and numbers
//! of its `sentencepiece_model.proto`.

use prost::Message;

use crate::error::{Error, Result};
use crate::model::{SideFile, limits};

pub(super) const UNIGRAM: i32 = 1;
pub(super) const BPE: i32 = 2;

#[derive(Message)]
pub(super) struct ModelProto {
    #[prost(message, repeated, tag = 1)]
    pub pieces: Vec<Piece>,
    #[prost(message, required, tag = 2)]
    pub trainer_spec: TrainerSpec,
    #[prost(message, required, tag = 3)]
    pub normalizer_spec: NormalizerSpec,
}

#[derive(Message)]
pub(super) struct Piece {
    #[prost(string, tag = 1)]
    pub piece: String,
    #[prost(float, tag = 2)]
    pub score: f32,
    #[prost(uint64, tag = 3)]
    pub r#type: u64,
}

#[derive(Message)]
pub(super) struct TrainerSpec {
    #[prost(int32, required, tag = 3, default = 1)]
    pub model_type: i32,
    #[prost(bool, tag = 24)]
    pub treat_whitespace_as_suffix: bool,
}

#[derive(Message)]
pub(super) struct NormalizerSpec {
    #[prost(bytes = "vec", tag = 2)]
    pub precompiled_charsmap: Vec<u8>,
    #[prost(bool, required, tag = 3, default = true)]
    pub add_dummy_prefix: bool,
    #[prost(bool, required, tag = 4, default = true)]
    pub remove_extra_whitespaces: bool,
    #[prost(bool, required, tag = 5, default = true)]
    pub escape_whitespaces: bool,
}

/// Counts the pieces without taking memory for them.
#[derive(Message)]
struct Outline {
    #[prost(message, repeated, tag = 1)]
    pieces: Vec<()>,
}

pub(super) fn read(file: &SideFile) -> Result<ModelProto> {
    let bytes = file.read()?;
    let count = Outline::decode(&*bytes).map_or(0, |outline| outline.pieces.len());
    limits::TOKENS.check(count as u64).map_err(|error| error.in_file(file.name()))?;
    let model = (count > 0).then(|| ModelProto::decode(&*bytes).ok()).flatten();
    model.ok_or_else(|| {
        let pointer = SideFile::lfs_pointer(str::from_utf8(&bytes).unwrap_or_default());
        let other =
            || Error::malformed("tokenizer.sentencepiece", "this is no SentencePiece model");
        pointer.unwrap_or_else(other).in_file(file.name())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const MODEL: &[u8] =
        b"\x0a\x0c\x0a\x03<s>\x15\x00\x00\x80\xbf\x18\x03\x12\x02\x18\x02\x1a\x02\x18\x00";

    fn parse(bytes: &[u8]) -> Result<ModelProto> {
        read(&SideFile::inline("tokenizer.model", bytes))
    }

    #[test]
    fn pieces_and_settings_are_read() {
        let (model, bare) = (parse(MODEL).unwrap(), parse(&MODEL[..14]).unwrap());
        let pieces: Vec<_> = model.pieces.iter().map(|p| (&*p.piece, p.score, p.r#type)).collect();
        assert_eq!(pieces, [("<s>", -1.0, 3)]);
        assert!(model.trainer_spec.model_type == BPE && !model.normalizer_spec.add_dummy_prefix);
        assert!(bare.trainer_spec.model_type == UNIGRAM && bare.normalizer_spec.add_dummy_prefix);
    }

    #[test]
    fn a_cut_within_a_field_is_refused() {
        let whole: Vec<_> = (0..MODEL.len()).filter(|&len| parse(&MODEL[..len]).is_ok()).collect();
        assert_eq!(whole, [14, 18]);
        assert!(parse(b"\x0a\xff\xff\xff\xff\xff\xff\xff\xff\xff\x01").is_err());
    }
}
