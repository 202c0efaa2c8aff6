//! Steps between Hurray's block schemes and those ggml blocks that are one scale and 32 codes.

use super::quantized;
use super::schemes::spreader;
use crate::decode::elements::Elements;
use crate::decode::{PIECE, contents};
use crate::error::Result;
use crate::io::Scratch;
use crate::model::{Fill, Layout, Part, Quantization, Tensor, Type};

const CODES: usize = 32;

/// A block is its scale, then its codes. Nibbles hold codes 0 to 15 low and 16 to 31 high.
#[derive(Clone, Copy)]
struct Kind {
    block: Type,
    code: Type,
    scale: Type,
    scale_len: usize,
    len: usize,
    /// Turns a stored nibble into the code, and back.
    flip: u8,
}

const KINDS: [Kind; 3] = [
    Kind { block: Type::Q8_0, code: Type::I8, scale: Type::F16, scale_len: 2, len: 34, flip: 0 },
    Kind { block: Type::Q4_0, code: Type::I4, scale: Type::F16, scale_len: 2, len: 18, flip: 8 },
    Kind {
        block: Type::MXFP4,
        code: Type::F4_E2M1,
        scale: Type::F8_E8M0,
        scale_len: 1,
        len: 17,
        flip: 0,
    },
];

impl Kind {
    fn read(self, blocks: &Part, first: u64, count: usize) -> Result<Scratch> {
        let mut stored = Scratch::new(count * self.len);
        blocks.read_at(first * self.len as u64, stored.bytes())?;
        Ok(stored)
    }

    fn unpack(self, block: &[u8]) -> [u8; CODES] {
        let bytes = &block[self.scale_len..];
        match bytes.try_into() {
            Ok(codes) => codes,
            Err(_) => std::array::from_fn(|i| (bytes[i % 16] >> (i / 16 * 4) & 15) ^ self.flip),
        }
    }

    fn pack(self, codes: &[u8], bytes: &mut [u8]) {
        if bytes.len() == CODES {
            return bytes.copy_from_slice(codes);
        }
        for (i, byte) in bytes.iter_mut().enumerate() {
            *byte = (codes[i] ^ self.flip) | (codes[i + 16] ^ self.flip) << 4;
        }
    }
}

pub(super) fn split(tensor: &Tensor) -> Result<Option<Tensor>> {
    let Some(&kind) = KINDS.iter().find(|kind| kind.block == tensor.dtype) else { return Ok(None) };
    let blocks = tensor.data()?.clone();
    let scales =
        Elements::from_fn(kind.scale, tensor.elements() / CODES as u64, move |start, cells| {
            let mut stored = kind.read(&blocks, start, cells.len() / kind.scale_len)?;
            for (cell, block) in
                cells.chunks_mut(kind.scale_len).zip(stored.bytes().chunks(kind.len))
            {
                cell.copy_from_slice(&block[..kind.scale_len]);
            }
            Ok(())
        });
    let blocks = tensor.data()?.clone();
    let codes = Elements::from_fn(kind.code, tensor.elements(), move |start, cells| {
        let skip = start as usize % CODES;
        let mut stored =
            kind.read(&blocks, start / CODES as u64, (skip + cells.len()).div_ceil(CODES))?;
        let codes = Vec::from_iter(stored.bytes().chunks(kind.len).map(|block| kind.unpack(block)));
        cells.copy_from_slice(&codes.as_flattened()[skip..][..cells.len()]);
        Ok(())
    });
    let (axis, block) = (tensor.shape.len().saturating_sub(1) as u32, CODES as u32);
    let scheme = match kind.block {
        Type::MXFP4 => Quantization::Mxfp { axis, block },
        _ => Quantization::PerBlock { axis, block, symmetric: true },
    };
    quantized(tensor, scheme, codes.into_part()?, scales, None).map(Some)
}

pub(super) fn joined(tensor: &Tensor) -> Result<Option<Tensor>> {
    let Some(
        scheme @ (Quantization::PerBlock { axis, block, symmetric: true }
        | Quantization::Mxfp { axis, block }),
    ) = tensor.quantization
    else {
        return Ok(None);
    };
    let scales = tensor.part(Part::SCALES)?;
    let kind = KINDS.iter().find(|kind| (kind.code, kind.scale) == (tensor.dtype, scales.dtype));
    let fits = tensor.layout == Layout::RowMajor
        && axis as usize + 1 == tensor.shape.len()
        && (block as usize).is_multiple_of(CODES);
    let Some(&kind) = kind.filter(|_| fits) else { return Ok(None) };
    if kind.block == Type::MXFP4 {
        // ggml reads the NaN exponent as a number.
        contents::for_each_number(scales, |scale| {
            contents::expect(!scale.is_nan(), "a scale is NaN")
        })?;
    }
    let len = Tensor::dense_byte_len(kind.block, &tensor.shape)?;
    let spread =
        spreader(tensor, scheme, tensor.elements() / CODES as u64, |number| number * CODES as u64)?;
    let scales = spread(Elements::stored(scales, scales.count())?);
    let blocks = Joined { kind, codes: Elements::of(tensor)?, scales };
    Ok(Some(tensor.with_data(Part::computed(kind.block, len, blocks))))
}

struct Joined {
    kind: Kind,
    codes: Elements,
    scales: Elements,
}

impl Fill for Joined {
    fn granule(&self) -> usize {
        self.kind.len
    }

    fn fill(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        let (Kind { len, scale_len, .. }, step) = (self.kind, PIECE / CODES);
        for (first, piece) in (offset / len as u64..).step_by(step).zip(out.chunks_mut(step * len))
        {
            let count = piece.len() / len;
            let (mut codes, mut scales) =
                (Scratch::new(count * CODES), Scratch::new(count * scale_len));
            self.codes.read(first * CODES as u64, codes.bytes())?;
            self.scales.read(first, scales.bytes())?;
            let sources = scales.bytes().chunks(scale_len).zip(codes.bytes().chunks(CODES));
            for (block, (scale, codes)) in piece.chunks_mut(len).zip(sources) {
                block[..scale_len].copy_from_slice(scale);
                self.kind.pack(codes, &mut block[scale_len..]);
            }
        }
        Ok(())
    }
}
