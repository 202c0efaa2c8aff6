//! The header and the tensor table, with checks 1 to 16 of section 4.

use super::{
    ALIGNMENT, CONFIG, DTYPES, MAGIC, MOST_CONFIG_BYTES, MOST_NAME_BYTES, MOST_TENSORS, NO_CONFIG,
    RANKS, VERSION,
};
use crate::error::{Error, ErrorKind, Result};
use crate::io::{Reader, Source};
use crate::model::{
    Format, Model, Name, Part, SideFile, Tensor, Type, element_count, limits, planes,
};

/// What verification needs beside the tensors.
pub(super) struct Payload {
    pub(super) start: u64,
    pub(super) hash: u64,
}

/// A tensor's entry in the table. `offset` counts from the start of the payload.
pub(crate) struct Record {
    pub(crate) name: Name,
    pub(crate) dtype: Type,
    pub(crate) shape: Vec<u64>,
    pub(crate) scale: f32,
    pub(crate) offset: u64,
    pub(crate) len: u64,
}

/// Reads the fields of a header one after another.
pub(crate) struct Fields<'a>(Reader<'a>);

impl<'a> Fields<'a> {
    /// Reads the magic number and gives the version.
    pub(crate) fn open(source: &'a Source) -> Result<(Self, u32)> {
        let mut fields = Self(Reader::new(source, 0, "trit.truncated"));
        if fields.0.array()? != MAGIC {
            return Err(Error::malformed("trit.magic", "this is not a .trit file: bad magic"));
        }
        let version = fields.u32()?;
        Ok((fields, version))
    }

    pub(crate) fn position(&self) -> u64 {
        self.0.position()
    }

    pub(crate) fn u8(&mut self) -> Result<u8> {
        self.0.array().map(u8::from_le_bytes)
    }

    pub(crate) fn u32(&mut self) -> Result<u32> {
        self.0.array().map(u32::from_le_bytes)
    }

    pub(crate) fn u64(&mut self) -> Result<u64> {
        self.0.array().map(u64::from_le_bytes)
    }

    pub(crate) fn scale(&mut self) -> Result<f32> {
        planes::check_scale(f32::from_bits(self.u32()?))
    }

    pub(crate) fn config(&mut self) -> Result<Option<SideFile>> {
        let len = self.u32()?.into();
        if len > MOST_CONFIG_BYTES {
            let message = format!("the config has {len} bytes, and may have {MOST_CONFIG_BYTES}");
            return Err(Error::malformed("trit.config_length", message));
        }
        let config = self.0.take(len)?;
        if let Err(error) = str::from_utf8(config) {
            let message = format!("the config is not UTF-8 at its byte {}", error.valid_up_to());
            return Err(Error::malformed("trit.config_utf8", message));
        }
        Ok((!config.is_empty() && config != NO_CONFIG).then(|| SideFile::inline(CONFIG, config)))
    }

    /// The table, where `rest` reads what follows each name.
    pub(crate) fn records(
        &mut self,
        rest: impl Fn(&mut Self, Name) -> Result<Record>,
    ) -> Result<Vec<Record>> {
        let count = self.u32()?;
        if count as usize > MOST_TENSORS {
            let message = format!("it has {count} tensors, and may have {MOST_TENSORS}");
            return Err(Error::malformed("trit.tensor_count", message));
        }
        let record = |index| {
            limits::HEADER.check(self.position())?;
            let name = self.name(index)?;
            rest(self, name.clone()).map_err(|error| error.in_tensor(&name))
        };
        (0..count).map(record).collect()
    }

    fn name(&mut self, index: u32) -> Result<Name> {
        let len = u16::from_le_bytes(self.0.array()?);
        if !(1..=MOST_NAME_BYTES).contains(&len.into()) {
            let message =
                format!("record {index} has a name of {len} bytes, not 1 to {MOST_NAME_BYTES}");
            return Err(Error::malformed("trit.name_length", message));
        }
        let name = Name::from_bytes(self.0.take(len.into())?);
        if !name.is_utf8() {
            let error = Error::malformed("trit.name_utf8", "its name is not UTF-8");
            return Err(error.in_tensor(&name));
        }
        Ok(name)
    }

    /// One of `dtypes` by its number, and the rank.
    pub(crate) fn dtype_and_rank(&mut self, dtypes: &[Type]) -> Result<(Type, u8)> {
        let (number, rank) = (self.u8()?, self.u8()?);
        let dtype = dtypes.get(usize::from(number)).ok_or_else(|| {
            Error::malformed("trit.dtype", format!("its type number {number} is unknown"))
        })?;
        if !RANKS.contains(&rank.into()) {
            return Err(Error::malformed("trit.rank", format!("it has {rank} axes, not 1 to 4")));
        }
        Ok((*dtype, rank))
    }

    pub(crate) fn shape(&mut self, dtype: Type, rank: u8) -> Result<Vec<u64>> {
        let shape = (0..rank).map(|_| self.u32().map(u64::from)).collect::<Result<Vec<_>>>()?;
        let (rule, problem) = match shape[..] {
            _ if element_count(&shape).is_none() => ("trit.overflow", "is too large"),
            _ if dtype != Type::TRIT => return Ok(shape),
            [_, 0] => ("trit.ternary_columns", "has no columns, which a ternary tensor needs"),
            [_, _] => return Ok(shape),
            _ => ("trit.ternary_rank", "is no matrix, which a ternary tensor must be"),
        };
        Err(Error::malformed(rule, format!("its shape {shape:?} {problem}")))
    }
}

impl Record {
    /// Checks 15 and 16, where planes should take `ternary_len` bytes.
    pub(crate) fn check_len(&self, ternary_len: impl Fn(u64, u64) -> Option<u64>) -> Result<()> {
        let Self { dtype, shape, len, .. } = self;
        let (rule, expected) = match *dtype {
            Type::TRIT => ("trit.ternary_length", ternary_len(shape[0], shape[1])),
            _ => ("trit.dense_length", Tensor::dense_byte_len(*dtype, shape).ok()),
        };
        match expected {
            Some(expected) if expected == *len => Ok(()),
            Some(expected) => {
                let message = format!("{dtype} {shape:?} takes {expected} bytes, not {len}");
                Err(Error::malformed(rule, message))
            }
            None => Err(Error::malformed("trit.overflow", format!("{shape:?} is too large"))),
        }
    }
}

/// Checks the records' extents and names, and makes a model of them. `ternary` gives a tensor's
/// planes from its stored bytes.
pub(crate) fn assemble(
    source: &Source,
    config: Option<SideFile>,
    records: Vec<Record>,
    payload_start: u64,
    ternary: impl Fn(&Record, Part) -> Result<Part>,
) -> Result<Model> {
    check_extents(&records, payload_start, source.len())?;
    let mut model = Model::read_from(Format::TRIT, source);
    model.side_files.extend(config);
    for record in records {
        let (name, shape) = (record.name.clone(), record.shape.clone());
        let stored = Part::extent(record.dtype, source, payload_start + record.offset, record.len);
        let tensor = if record.dtype == Type::TRIT {
            planes::tensor(name, shape, ternary(&record, stored)?, planes::scale_part(record.scale))
        } else {
            if record.scale != 1.0 {
                let scale = record.scale;
                model.notes.push(format!("dense tensor '{name}' has scale {scale}: it is ignored"));
            }
            Tensor::dense(name, shape, stored)
        };
        model.push(tensor).map_err(|error| error.with_rule("trit.duplicate"))?;
    }
    Ok(model)
}

fn check_extents(records: &[Record], payload_start: u64, file_len: u64) -> Result<()> {
    for Record { name, offset, len, .. } in records {
        let end = u128::from(payload_start) + u128::from(*offset) + u128::from(*len);
        if end > file_len.into() {
            let message = format!("cut short: {end} bytes expected, {file_len} present");
            let error = Error::malformed("trit.bounds", message).in_tensor(name);
            return Err(error.with_hint("download or copy it again"));
        }
    }
    let mut by_offset: Vec<_> = records.iter().filter(|record| record.len > 0).collect();
    by_offset.sort_by_key(|record| record.offset);
    match by_offset.windows(2).find(|pair| pair[0].offset + pair[0].len > pair[1].offset) {
        None => Ok(()),
        Some(pair) => {
            let message = format!("its bytes overlap those of '{}'", pair[0].name);
            Err(Error::malformed("trit.overlap", message).in_tensor(&pair[1].name))
        }
    }
}

pub(super) fn read(source: &Source) -> Result<(Model, Payload)> {
    let (mut fields, version) = Fields::open(source)?;
    check_version(version)?;
    let flags = fields.u32()?;
    if flags != 0 {
        let message = format!("unknown header flags {flags:#x}");
        return Err(Error::malformed("trit.header_flags", message));
    }
    let hash = fields.u64()?;
    let config = fields.config()?;
    let records = fields.records(record)?;
    let start = fields.position().next_multiple_of(ALIGNMENT);
    fields.0.take(start - fields.position())?;
    let model = assemble(source, config, records, start, |_, stored| Ok(stored))?;
    Ok((model, Payload { start, hash }))
}

fn check_version(version: u32) -> Result<()> {
    let unknown = |rule, message| Error::new(ErrorKind::UnknownVersion, message).with_rule(rule);
    match version {
        VERSION => Ok(()),
        0 => Err(unknown("trit.v0", "this is .trit version 0, which must be upgraded".to_owned())),
        _ => Err(unknown("trit.version", format!("unsupported .trit version {version}"))),
    }
}

fn record(fields: &mut Fields, name: Name) -> Result<Record> {
    let (dtype, rank) = fields.dtype_and_rank(&DTYPES)?;
    if [fields.u8()?, fields.u8()?] != [0, 0] {
        return Err(Error::malformed("trit.reserved", "its reserved bytes are not zero"));
    }
    let (shape, scale, flags) = (fields.shape(dtype, rank)?, fields.scale()?, fields.u32()?);
    if flags != 0 {
        return Err(Error::malformed("trit.tensor_flags", format!("unknown flags {flags:#x}")));
    }
    let (offset, len) = (fields.u64()?, fields.u64()?);
    if !offset.is_multiple_of(ALIGNMENT) {
        let message = format!("its offset {offset} is no multiple of {ALIGNMENT}");
        return Err(Error::malformed("trit.alignment", message));
    }
    let record = Record { name, dtype, shape, scale, offset, len };
    record.check_len(planes::byte_len)?;
    Ok(record)
}
