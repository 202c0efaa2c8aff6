//! The few fields of SentencePiece's `tokenizer.model`, a protocol buffer, that GGUF needs.

use super::vocabulary::TokenType;

pub(super) struct Pieces<'a> {
    pub pieces: Vec<Piece<'a>>,
    pub is_bpe: bool,
    pub has_space_prefix: bool,
}

pub(super) struct Piece<'a> {
    pub text: &'a str,
    pub score: f32,
    pub kind: TokenType,
}

enum Field<'a> {
    Number(u64),
    Float(f32),
    Bytes(&'a [u8]),
    Other,
}

/// `None` unless `bytes` is a whole model with at least one piece.
pub(super) fn parse(bytes: &[u8]) -> Option<Pieces<'_>> {
    const BPE: u64 = 2;
    let mut model = Pieces { pieces: Vec::new(), is_bpe: false, has_space_prefix: true };
    for_each_field(bytes, |number, field| {
        match (number, field) {
            (1, Field::Bytes(piece)) => model.pieces.push(parse_piece(piece)?),
            (2, Field::Bytes(trainer)) => model.is_bpe = number_at(trainer, 3)? == Some(BPE),
            (3, Field::Bytes(normalizer)) => {
                model.has_space_prefix = number_at(normalizer, 3)? != Some(0);
            }
            _ => {}
        }
        Some(())
    })?;
    (!model.pieces.is_empty()).then_some(model)
}

fn parse_piece(bytes: &[u8]) -> Option<Piece<'_>> {
    let mut piece = Piece { text: "", score: 0.0, kind: TokenType::Normal };
    for_each_field(bytes, |number, field| {
        match (number, field) {
            (1, Field::Bytes(text)) => piece.text = str::from_utf8(text).ok()?,
            (2, Field::Float(score)) => piece.score = score,
            // The reference converter takes a user-defined piece for a normal one, unless the
            // tokenizer's other files list it too.
            (3, Field::Number(kind)) if kind != TokenType::UserDefined as u64 => {
                piece.kind = TokenType::from_number(kind);
            }
            _ => {}
        }
        Some(())
    })?;
    Some(piece)
}

/// The integer field `wanted` of a sound message, if it has one.
fn number_at(message: &[u8], wanted: u64) -> Option<Option<u64>> {
    let mut found = None;
    for_each_field(message, |number, field| {
        if let (true, Field::Number(value)) = (number == wanted, field) {
            found = Some(value);
        }
        Some(())
    })?;
    Some(found)
}

fn for_each_field<'a>(
    mut bytes: &'a [u8],
    mut visit: impl FnMut(u64, Field<'a>) -> Option<()>,
) -> Option<()> {
    while !bytes.is_empty() {
        let tag = varint(&mut bytes)?;
        let field = match tag & 7 {
            0 => Field::Number(varint(&mut bytes)?),
            1 => bytes.split_off(..8).map(|_| Field::Other)?,
            2 => {
                let len = usize::try_from(varint(&mut bytes)?).ok()?;
                Field::Bytes(bytes.split_off(..len)?)
            }
            5 => Field::Float(f32::from_le_bytes(bytes.split_off(..4)?.try_into().ok()?)),
            _ => return None,
        };
        visit(tag >> 3, field)?;
    }
    Some(())
}

fn varint(bytes: &mut &[u8]) -> Option<u64> {
    let mut value = 0;
    for shift in (0..64).step_by(7) {
        let byte = bytes.split_off_first()?;
        value |= u64::from(byte & 0x7f) << shift;
        if byte & 0x80 == 0 {
            return Some(value);
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    const MODEL: &[u8] =
        b"\x0a\x0c\x0a\x03<s>\x15\x00\x00\x80\xbf\x18\x03\x12\x02\x18\x02\x1a\x02\x18\x00";

    #[test]
    fn pieces_and_settings_are_read() {
        let model = parse(MODEL).unwrap();
        let pieces: Vec<_> = model.pieces.iter().map(|p| (p.text, p.score, p.kind)).collect();
        assert_eq!(pieces, [("<s>", -1.0, TokenType::Control)]);
        assert!(model.is_bpe && !model.has_space_prefix);
    }

    #[test]
    fn a_cut_within_a_field_is_refused() {
        let whole: Vec<_> =
            (0..MODEL.len()).filter(|&len| parse(&MODEL[..len]).is_some()).collect();
        assert_eq!(whole, [14, 18]);
        assert!(parse(b"\x0a\xff\xff\xff\xff\xff\xff\xff\xff\xff\x01").is_none());
    }
}
