//! Parsing a frame, from a file without touching its buffers or from a stream into memory.

use std::io::Read;

use super::frame::{
    Algorithm, BUFFER_TYPES, Frame, MOST_AXES, Optimizer, SET_MAGIC, Slot, SlotForm, TAGGED,
    TENSORS_MAGIC, WITH_MASTERS, check_names,
};
use crate::error::{Error, ErrorKind, Result};
use crate::io::{Reader, Source};
use crate::model::{Part, Tensor, Type};

const TRUNCATED: &str = "fucina.truncated";

/// The frame at the start of `source`, and the number of bytes after it.
pub(crate) fn from_source(source: &Source) -> Result<(Frame, u64)> {
    let mut input = InFile { source, reader: Reader::new(source, 0, TRUNCATED) };
    Ok((Parser(&mut input).frame()?, input.reader.remaining()))
}

/// Exactly one frame. Memory grows with the bytes that arrive, not with those that it claims.
pub(crate) fn from_stream(stream: &mut dyn Read) -> Result<Frame> {
    Parser(&mut InStream(stream)).frame()
}

trait Input {
    fn bytes(&mut self, len: u64) -> Result<Vec<u8>>;

    fn part(&mut self, dtype: Type, len: u64, owner: &str) -> Result<Part>;
}

struct InFile<'a> {
    source: &'a Source,
    reader: Reader<'a>,
}

impl Input for InFile<'_> {
    fn bytes(&mut self, len: u64) -> Result<Vec<u8>> {
        Ok(self.reader.take(len)?.into())
    }

    fn part(&mut self, dtype: Type, len: u64, owner: &str) -> Result<Part> {
        let start = self.reader.position();
        if len > self.reader.remaining() {
            let expected = u128::from(start) + u128::from(len);
            return Err(crate::format::cut_short(TRUNCATED, expected, self.source.len(), owner));
        }
        self.reader.skip(len)?;
        Ok(Part::extent(dtype, self.source, start, len))
    }
}

struct InStream<'a>(&'a mut dyn Read);

impl Input for InStream<'_> {
    fn bytes(&mut self, len: u64) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        if (self.0.take(len).read_to_end(&mut bytes)? as u64) < len {
            return Err(Error::malformed(TRUNCATED, "the stream ends within a frame"));
        }
        Ok(bytes)
    }

    fn part(&mut self, dtype: Type, len: u64, owner: &str) -> Result<Part> {
        Ok(Part::inline(dtype, self.bytes(len).map_err(|error| error.in_tensor(owner))?))
    }
}

struct Parser<'a>(&'a mut dyn Input);

impl Parser<'_> {
    fn frame(&mut self) -> Result<Frame> {
        Ok(match &self.array()? {
            SET_MAGIC => Frame::Set(self.counted(|parser, _| {
                let magic = parser.array()?;
                parser.optimizer(magic)
            })?),
            TENSORS_MAGIC => Frame::Tensors(self.counted(Self::positional)?),
            magic => Frame::Optimizer(self.optimizer(*magic)?),
        })
    }

    fn positional(&mut self, position: u32) -> Result<Tensor> {
        let shape = self.counted(|parser, axis| match axis as usize {
            MOST_AXES.. => Err(Error::over_limit("fucina.rank", "a tensor has too many axes")),
            _ => parser.u64(),
        })?;
        self.tensor(&position.to_string(), Type::F32, shape)
    }

    fn optimizer(&mut self, magic: [u8; 4]) -> Result<Optimizer> {
        let (letter, version) = match magic {
            [b'F', b'Z', b'A', b'D'] => (b'D', 3),
            [b'F', b'Z', b'D', b'3'] | [b'F', b'Z', b'P', b'4'] => return Err(unknown(magic)),
            [b'F', b'Z', letter, digit @ b'3'..=b'5'] => (letter, digit - b'0'),
            _ => return Err(unknown(magic)),
        };
        let mut optimizer = Optimizer::new(self.algorithm(letter)?.ok_or_else(|| unknown(magic))?);
        optimizer.versions = [version; 2];
        let (form, fallback_form) = optimizer.algorithm.forms();
        optimizer.slots = self.slots(form, version)?;
        if let Algorithm::Muon { .. } = optimizer.algorithm {
            optimizer.versions[1] = match self.array()? {
                [b'F', b'Z', b'A', digit @ b'3'..=b'5'] => digit - b'0',
                _ => {
                    let message = "no AdamW frame follows Muon's";
                    return Err(Error::malformed("checkpoint.magic_mismatch", message));
                }
            };
        }
        if let Some(form) = fallback_form {
            optimizer.fallback = self.slots(form, optimizer.versions[1])?;
        }
        Ok(optimizer)
    }

    fn algorithm(&mut self, letter: u8) -> Result<Option<Algorithm>> {
        Ok(Some(match letter {
            b'D' => Algorithm::Adam,
            b'A' => Algorithm::AdamW,
            b'M' => Algorithm::Muon {
                match_rms_adamw: self.flag()?,
                nesterov: self.flag()?,
                ns_steps: u32::from_le_bytes(self.array()?),
            },
            b'S' => Algorithm::Sgd {
                momentum: self.f32()?,
                dampening: self.f32()?,
                nesterov: self.flag()?,
            },
            b'P' => Algorithm::Apollo {
                rank: self.u64()?,
                update_proj_gap: self.u64()?,
                scale: self.f32()?,
                scale_by_tensor: self.flag()?,
                correct_bias: self.flag()?,
                scale_front: self.flag()?,
                disable_norm_growth_limiter: self.flag()?,
            },
            _ => return Ok(None),
        }))
    }

    fn slots(&mut self, form: SlotForm, version: u8) -> Result<Vec<Slot>> {
        let slots = self.counted(|parser, _| parser.slot(form, version))?;
        check_names(&slots).map(|()| slots)
    }

    fn slot(&mut self, form: SlotForm, version: u8) -> Result<Slot> {
        let len = u16::from_le_bytes(self.array()?);
        let name = String::from_utf8(self.0.bytes(len.into())?).ok().filter(|_| len > 0);
        let name = name.ok_or_else(|| {
            Error::malformed("checkpoint.invalid_name", "a slot's name is empty or not UTF-8")
        })?;
        let mut slot = Slot::new(&name, self.u64()?, self.u64()?);
        if form.has_step {
            slot.step = self.u64()?;
        }
        if form.projection.is_some() {
            (slot.seed, slot.prev_norm) = (self.u64()?, self.f32()?);
        }
        let (shape, is_tagged) = (form.shape(&slot), form.has_tags && version >= TAGGED);
        // SGD without momentum stores a buffer of no elements.
        let m = self.buffer(&name, if form.has_m { shape.clone() } else { vec![0] }, is_tagged)?;
        slot.m = form.has_m.then_some(m);
        slot.v = form.has_v.then(|| self.buffer(&name, shape, is_tagged)).transpose()?;
        if version >= WITH_MASTERS && self.array()? != [0] {
            slot.master = Some(self.tensor(&name, Type::F32, vec![slot.rows, slot.cols])?);
        }
        Ok(slot)
    }

    fn buffer(&mut self, name: &str, shape: Vec<u64>, is_tagged: bool) -> Result<Tensor> {
        let [tag] = if is_tagged { self.array()? } else { [0] };
        let dtype = BUFFER_TYPES.get(usize::from(tag)).ok_or_else(|| {
            Error::malformed(
                "checkpoint.unsupported_dtype",
                format!("buffer type {tag} is unknown"),
            )
            .in_tensor(name)
        })?;
        self.tensor(name, *dtype, shape)
    }

    fn tensor(&mut self, name: &str, dtype: Type, shape: Vec<u64>) -> Result<Tensor> {
        let len = Tensor::dense_byte_len(dtype, &shape);
        let len = len.map_err(|error| error.into_malformed("fucina.shape").in_tensor(name))?;
        Ok(Tensor::dense(name, shape, self.0.part(dtype, len, name)?))
    }

    /// A count and that many items. Room is taken only for those that are there.
    fn counted<T>(&mut self, mut item: impl FnMut(&mut Self, u32) -> Result<T>) -> Result<Vec<T>> {
        let items = (0..u32::from_le_bytes(self.array()?)).map(|position| {
            crate::model::limits::TENSORS.check(u64::from(position) + 1)?;
            item(self, position)
        });
        items.collect()
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        Ok(self.0.bytes(N as u64)?.try_into().expect("that many bytes were read"))
    }

    fn u64(&mut self) -> Result<u64> {
        self.array().map(u64::from_le_bytes)
    }

    fn f32(&mut self) -> Result<f32> {
        self.array().map(f32::from_le_bytes)
    }

    fn flag(&mut self) -> Result<bool> {
        match self.array()? {
            [byte @ (0 | 1)] => Ok(byte == 1),
            [byte] => {
                Err(Error::malformed("fucina.setting", format!("a setting is {byte}, not 0 or 1")))
            }
        }
    }
}

fn unknown(magic: [u8; 4]) -> Error {
    let kind =
        if magic.starts_with(b"FZ") { ErrorKind::UnknownVersion } else { ErrorKind::Malformed };
    Error::new(kind, format!("no optimizer's frame starts with {}", magic.escape_ascii()))
        .with_rule("checkpoint.magic_mismatch")
}
