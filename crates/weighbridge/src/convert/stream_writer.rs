//! Writing tensors one at a time, for a program that cannot hold them all.

use std::collections::HashMap;
use std::io::{self, Read, Write};

use super::ConvertOptions;
use super::plan::Job;
use crate::error::{Error, Result};
use crate::format::{Script, Step};
use crate::model::{Fill, Format, Metadata, Model, Name, Part, PartIdentity, Tensor, Type};

/// Writes a file whose tensors are declared first and supplied one by one. The bytes are those of
/// [`write`](super::write).
///
/// ```
/// use weighbridge::{Format, Metadata, StreamWriter, Type};
///
/// let declared = [("a", Type::F32, &[2_u64][..]), ("b", Type::F32, &[2])];
/// let mut writer = StreamWriter::new(Vec::new(), Format::GGUF, &Metadata::new(), declared)?;
/// while let Some(name) = writer.next_tensor().map(str::to_owned) {
///     writer.write_tensor(&name, &[0; 8])?;
/// }
/// let file = writer.finish()?;
/// # assert!(file.starts_with(b"GGUF"));
/// # Ok::<(), weighbridge::Error>(())
/// ```
pub struct StreamWriter<W> {
    out: W,
    script: Script,
    /// The tensor that each declared part belongs to.
    names: HashMap<PartIdentity, Name>,
    next_step: usize,
}

impl<W: Write> StreamWriter<W> {
    /// Checks the declarations, each a name, a type and a shape, and writes the header.
    pub fn new<'a>(
        out: W,
        format: Format,
        metadata: &Metadata,
        tensors: impl IntoIterator<Item = (&'a str, Type, &'a [u64])>,
    ) -> Result<Self> {
        let mut model = Model::new();
        model.metadata = metadata.clone();
        let mut names = HashMap::new();
        for (name, dtype, shape) in tensors {
            let len =
                Tensor::dense_byte_len(dtype, shape).map_err(|error| error.in_tensor(name))?;
            let part = Part::computed(dtype, len, Declared);
            names.insert(part.identity(), name.into());
            model.push(Tensor::dense(name, shape.to_vec(), part))?;
        }
        let mut job = Job::of_stream(&model, format, &ConvertOptions::new())?;
        let script = job.targets.remove(0).outputs.remove(0).script;
        let is_streamable = |step: &Step| match step {
            Step::Part(part) => names.contains_key(&part.identity()),
            other => matches!(other, Step::Bytes(_) | Step::Zeros(_)),
        };
        if !script.steps().iter().all(is_streamable) {
            return Err(Declared::refusal());
        }
        let mut writer = Self { out, script, names, next_step: 0 };
        writer.write_until_tensor()?;
        Ok(writer)
    }

    /// The tensor to write next, or `None` when all are written. GGUF keeps the declared order;
    /// safetensors has one of its own.
    pub fn next_tensor(&self) -> Option<&str> {
        self.next_part().map(|(name, _)| name)
    }

    /// Writes the bytes of the tensor that [`next_tensor`](Self::next_tensor) names.
    pub fn write_tensor(&mut self, name: &str, bytes: &[u8]) -> Result<()> {
        let (rule, problem) = match self.next_part() {
            None => ("stream.order", "all declared tensors have been written".to_owned()),
            Some((next, _)) if next != name => ("stream.order", format!("'{next}' comes next")),
            Some((_, len)) if len != bytes.len() as u64 => {
                ("tensor.length", format!("it takes {len} bytes, not {}", bytes.len()))
            }
            Some(_) => {
                self.out.write_all(bytes)?;
                self.next_step += 1;
                return self.write_until_tensor();
            }
        };
        Err(Error::invalid(problem).with_rule(rule).in_tensor(name))
    }

    /// Flushes and returns the sink. It is an error if a declared tensor was not written.
    pub fn finish(mut self) -> Result<W> {
        if let Some(name) = self.next_tensor() {
            let error = Error::invalid("it was declared but not written");
            return Err(error.with_rule("stream.incomplete").in_tensor(name));
        }
        self.out.flush()?;
        Ok(self.out)
    }

    fn next_part(&self) -> Option<(&str, u64)> {
        match self.script.steps().get(self.next_step)? {
            Step::Part(part) => Some((&self.names[&part.identity()], part.len)),
            _ => None,
        }
    }

    fn write_until_tensor(&mut self) -> Result<()> {
        loop {
            match self.script.steps().get(self.next_step) {
                Some(Step::Bytes(bytes)) => self.out.write_all(bytes)?,
                Some(Step::Zeros(len)) => {
                    _ = io::copy(&mut io::repeat(0).take(*len), &mut self.out)?
                }
                _ => return Ok(()),
            }
            self.next_step += 1;
        }
    }
}

/// Stands for bytes that the caller will supply.
struct Declared;

impl Declared {
    fn refusal() -> Error {
        Error::unsupported("stream.format", "this format cannot take these tensors one at a time")
            .with_hint("build a model and call `write`")
    }
}

impl Fill for Declared {
    fn fill(&self, _offset: u64, _out: &mut [u8]) -> Result<()> {
        Err(Self::refusal())
    }
}
