//! Reading a GGUF header into a model.

use super::extents::{self, Entry};
use super::fields::Fields;
use super::{ALIGNMENT_KEY, HIGH_RANK, MAGIC, MAX_RANK, MAX_RANK_READ, alignment};
use crate::error::{Error, ErrorKind, Result};
use crate::io::Source;
use crate::model::{Fill, Format, Inputs, Model, Name, Part, Stretch, Tensor, limits};

/// A name's length, a rank, a type and an offset.
const LEAST_ENTRY_BYTES: u64 = 24;
/// A name's length, a type and a one-byte value.
const LEAST_KEY_BYTES: u64 = 13;

pub(super) fn read(source: &Source) -> Result<Model> {
    let mut fields = Fields::new(source);
    read_version(&mut fields)?;
    let tensor_count = fields.count("tensors", LEAST_ENTRY_BYTES)?;
    let key_count = fields.count("keys", LEAST_KEY_BYTES)?;
    limits::TENSORS.check(tensor_count)?;
    fields.key_count.add_values(key_count)?;

    let mut model = Model::read_from(Format::GGUF, source);
    for _ in 0..key_count {
        let key = Name::from_bytes(fields.string()?);
        let value = fields.value().map_err(|error| error.at_key(&key))?;
        if model.metadata.insert(key.clone(), value).is_some() {
            return Err(Error::malformed("gguf.duplicate_key", "it is set twice").at_key(&key));
        }
    }
    let alignment = alignment(model.metadata.get(ALIGNMENT_KEY))?;
    let entries: Vec<_> =
        (0..tensor_count).map(|_| read_entry(&mut fields)).collect::<Result<_>>()?;

    let data_start = fields.position().next_multiple_of(alignment);
    let has_fucina_keys = model.metadata.iter().any(|(key, _)| key.starts_with("fucina."));
    let parts = extents::locate(&entries, source, data_start, alignment, has_fucina_keys)?;
    for (entry, part) in entries.into_iter().zip(parts) {
        let part = if fields.big_endian { from_big_endian(part) } else { part };
        let mut tensor = Tensor::dense(entry.name, entry.shape, part);
        if tensor.shape.len() > MAX_RANK {
            tensor.leftovers.set(HIGH_RANK, true);
        }
        model.push(tensor)?;
    }
    if fields.big_endian {
        model
            .notes
            .push(format!("{source} is big-endian; its values are converted to little-endian"));
    }
    Ok(model)
}

fn read_version(fields: &mut Fields) -> Result<()> {
    if fields.bytes(MAGIC.len() as u64)? != MAGIC {
        return Err(Error::malformed("gguf.magic", "it does not start with GGUF"));
    }
    let stored = fields.u32()?;
    // The format has no byte order mark. A small version number serves as one.
    fields.big_endian = stored != 0 && stored.trailing_zeros() >= 16;
    let version = if fields.big_endian { stored.swap_bytes() } else { stored };
    if !matches!(version, 2 | 3) {
        let message = format!("this is GGUF version {version}; 2 and 3 can be read");
        return Err(Error::new(ErrorKind::UnknownVersion, message).with_rule("gguf.version"));
    }
    Ok(())
}

fn read_entry(fields: &mut Fields) -> Result<Entry> {
    let name = Name::from_bytes(fields.string()?);
    let rank = fields.u32()?;
    if rank as usize > MAX_RANK_READ {
        let message = format!("it has rank {rank}, and at most {MAX_RANK_READ} is read");
        return Err(Error::malformed("gguf.rank", message).in_tensor(&name));
    }
    let mut shape: Vec<_> = (0..rank).map(|_| fields.u64()).collect::<Result<_>>()?;
    shape.reverse();
    Ok(Entry { name, shape, type_number: fields.u32()?, offset: fields.u64()? })
}

fn from_big_endian(part: Part) -> Part {
    Part::computed(part.dtype, part.len, BigEndian(part))
}

struct BigEndian(Part);

impl Fill for BigEndian {
    fn inputs(&self, stretch: Stretch, inputs: Inputs) {
        self.0.inputs(stretch.start..stretch.end, inputs);
    }

    fn granule(&self) -> usize {
        self.0.dtype.block().map_or(1, |block| block.bytes)
    }

    fn fill(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        let dtype = self.0.dtype;
        // Writers disagree on whether the fields inside a block are swapped.
        if dtype.block_elements() != Some(1) {
            let message = format!("cannot read big-endian {dtype} blocks");
            return Err(Error::unsupported("gguf.big_endian", message)
                .with_hint("convert from the model's unquantized or little-endian file"));
        }
        self.0.read_at(offset, out)?;
        out.chunks_exact_mut(self.granule()).for_each(<[u8]>::reverse);
        Ok(())
    }
}
