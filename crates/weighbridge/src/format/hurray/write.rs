//! Laying out a file or a stream, in one forward pass.

use std::collections::BTreeMap;
use std::io::Write;

use super::directory::{self, Header, Place};
use super::encode::{self, Entry};
use super::wire::{self, HEADER_LEN, WORD};
use super::{groups, keys};
use crate::error::{Error, Result};
use crate::format::{Script, Step, WriteOptions};
use crate::model::{Metadata, Model, Name, Tensor, limits};

/// The header's count of tensors, where the writer does not know it.
const UNKNOWN_COUNT: u64 = u64::MAX;

pub(super) fn file(model: &Model, options: &WriteOptions) -> Result<Script> {
    let entries = groups::entries(model)?;
    let mut file = FileLayout::new(&model.metadata, options.alignment, entries.len() as u64)?;
    entries.into_iter().try_for_each(|entry| file.add(entry))?;
    file.finish()?;
    let mut script = Script::default();
    file.steps.into_iter().for_each(|step| script.push(step));
    Ok(script)
}

/// A file that is being laid out.
struct FileLayout {
    alignment: u64,
    /// The encoded keys, which are written last. Empty if there are none.
    keys: Vec<u8>,
    index: BTreeMap<String, Place>,
    steps: Vec<Step>,
    len: u64,
}

impl FileLayout {
    fn new(metadata: &Metadata, alignment: Option<u64>, count: u64) -> Result<Self> {
        let alignment = alignment.unwrap_or(*wire::ALIGNMENTS.start());
        if !directory::is_alignment(alignment) {
            let message =
                format!("Hurray aligns to a power of two from 4 KiB to 2 MiB, not {alignment}");
            return Err(Error::invalid(message).with_rule("hurray.alignment"));
        }
        let (keys, has_keys) = match metadata.is_empty() {
            true => (Vec::new(), 0),
            false => (keys::encode(metadata)?, wire::HAS_KEYS),
        };
        let flags = wire::IS_SORTED | wire::HAS_CRC | has_keys;
        let mut file = Self { alignment, keys, index: BTreeMap::new(), steps: Vec::new(), len: 0 };
        file.bytes(Header { flags, alignment, first_descriptor: HEADER_LEN }.encode(count));
        Ok(file)
    }

    fn check_name(&self, name: &Name) -> Result<()> {
        let (rule, problem) = match self.index.contains_key(&**name) {
            _ if !wire::holds_name(name) => ("hurray.name", "Hurray cannot hold this name"),
            true => ("hurray.duplicate", "another tensor, or a composite's member, has this name"),
            false => return limits::TENSORS.check(self.index.len() as u64 + 1),
        };
        Err(Error::refused(rule, problem).in_tensor(name))
    }

    fn add(&mut self, entry: Entry) -> Result<()> {
        self.check_name(&entry.name)?;
        let (descriptor, descriptor_len) = (self.len, entry.descriptor.len() as u32);
        self.bytes(entry.descriptor);
        self.align(if entry.buffers.is_empty() { WORD } else { self.alignment });
        let data = self.len;
        for buffer in entry.buffers {
            self.align(self.alignment);
            self.len = self.len.saturating_add(buffer.len);
            self.steps.push(Step::Part(buffer));
        }
        let place = Place { descriptor, descriptor_len, data, data_len: self.len - data };
        self.index.insert(entry.name.to_string(), place);
        self.align(WORD);
        Ok(())
    }

    fn finish(&mut self) -> Result<()> {
        let mut key_range = 0..0;
        if !self.keys.is_empty() {
            let (start, keys) = (self.len, std::mem::take(&mut self.keys));
            self.bytes(keys);
            key_range = start..self.len;
            self.align(WORD);
        }
        let index = Vec::from_iter(self.index.iter().map(|(name, &place)| (&**name, place)));
        let tail = directory::encode_tail(&index, self.len, key_range);
        limits::HEADER.check(tail.len() as u64)?;
        self.bytes(tail);
        Ok(())
    }

    fn bytes(&mut self, bytes: Vec<u8>) {
        self.len = self.len.saturating_add(bytes.len() as u64);
        self.steps.push(Step::Bytes(bytes));
    }

    fn align(&mut self, alignment: u64) {
        let end = self.len.checked_next_multiple_of(alignment).unwrap_or(u64::MAX);
        self.steps.push(Step::Zeros(end - self.len));
        self.len = end;
    }
}

/// Writes a Hurray file forward, for a program that does not know beforehand which tensors it will
/// have. Numbers in the keys are widened to 64 bits. After an error of I/O, discard the output.
///
/// ```
/// use weighbridge::{HurrayWriter, Metadata, OpenOptions, Tensor, Type};
///
/// let mut writer = HurrayWriter::new(Vec::new(), &Metadata::new())?;
/// writer.write_tensor(&Tensor::new("w", Type::I8, &[2], [1, 2])?)?;
/// let model = OpenOptions::new().open_bytes(writer.finish()?)?;
/// assert_eq!(model.only_tensor()?.to_f32()?, [1.0, 2.0]);
/// # Ok::<(), weighbridge::Error>(())
/// ```
pub struct HurrayWriter<W> {
    out: W,
    file: FileLayout,
}

impl<W: Write> HurrayWriter<W> {
    /// The header must say whether there are keys, so they are given now and written last.
    pub fn new(out: W, metadata: &Metadata) -> Result<Self> {
        let mut keys = Model::new();
        keys.metadata = metadata.clone();
        limits::check_counts(&keys)?;
        if let Some((key, _)) = metadata.entries().find(|(key, _)| !wire::holds_name(key)) {
            return Err(Error::refused("hurray.kv_key", "Hurray cannot hold this name").at_key(key));
        }
        Ok(Self { out, file: FileLayout::new(metadata, None, UNKNOWN_COUNT)? })
    }

    /// Writes `tensor`, whose name must be new.
    pub fn write_tensor(&mut self, tensor: &Tensor) -> Result<()> {
        let entries = encode::entries(tensor).map_err(|error| error.in_tensor(tensor.name()))?;
        entries.iter().try_for_each(|entry| self.file.check_name(&entry.name))?;
        entries.into_iter().try_for_each(|entry| self.file.add(entry))?;
        self.write_steps()
    }

    /// Writes the keys and the index, flushes, and returns the sink.
    pub fn finish(mut self) -> Result<W> {
        self.file.finish()?;
        self.write_steps()?;
        self.out.flush()?;
        Ok(self.out)
    }

    fn write_steps(&mut self) -> Result<()> {
        for step in self.file.steps.drain(..) {
            match step {
                Step::Bytes(bytes) => self.out.write_all(&bytes)?,
                Step::Zeros(len) => self.out.write_all(&vec![0; len as usize])?,
                Step::Part(part) => part.scan(|piece| Ok(self.out.write_all(piece)?))?,
                _ => unreachable!("a Hurray file has no other steps"),
            }
        }
        Ok(())
    }
}

pub(super) fn stream(model: &Model) -> Result<Script> {
    let mut script = Script::default();
    for entry in groups::entries(model)? {
        script.push(Step::Bytes(entry.descriptor));
        entry.buffers.into_iter().for_each(|buffer| script.push(Step::Part(buffer)));
    }
    Ok(script)
}
