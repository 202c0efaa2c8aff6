//! Importance matrices from `llama-imatrix`: how strongly each input column of a matrix is driven.
//!
//! Both of its formats are read, and the numbers stay in the file: with hundreds of experts they
//! come to a gigabyte. An entry has one number for each column of each expert.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::path::Path;

use super::Quantization;
use super::calibration::Calibration;
use crate::decode::Values;
use crate::error::{Error, Result};
use crate::format;
use crate::io::{Reader, Source};
use crate::model::{Format, Metadata, Model, Part, Tensor, Type, Value, publishable};

/// llama.cpp cuts the paths that it records to this many bytes.
const LONGEST_RECORDED_PATH: usize = 127;
/// More than any name or path has. It stops a file of another kind from being read as a name.
const LONGEST_TEXT: u64 = 64 << 10;

pub(super) struct Imatrix {
    path: String,
    entries: BTreeMap<String, Values>,
    pub(super) calibration: Option<Calibration>,
    dataset: Option<Vec<u8>>,
    chunks: u32,
}

impl Imatrix {
    /// Reads the entries that `options` select, and checks their numbers.
    pub(super) fn open(path: &Path, options: &Quantization) -> Result<Self> {
        let source = Source::open(path)?;
        let empty = Self {
            path: path.display().to_string(),
            entries: BTreeMap::new(),
            calibration: None,
            dataset: None,
            chunks: 0,
        };
        let read = || {
            let mut imatrix = match source.read_vec(0, source.len().min(4))?.as_slice() {
                b"GGUF" => {
                    let file = format::container(Format::GGUF).read(&source)?;
                    let calibration =
                        options.is_calibrated.then(|| Calibration::of(&file, options));
                    Self { calibration: calibration.transpose()?, ..empty.read_gguf(&file)? }
                }
                _ if options.is_calibrated => return Err(Calibration::absent()),
                _ => empty.read_older(&source)?,
            };
            if imatrix.entries.is_empty() {
                return Err(not_a_matrix("it has no entries"));
            }
            imatrix.entries.retain(|name, _| options.weighs(name));
            for (name, importances) in &imatrix.entries {
                check_numbers(importances).map_err(|error| error.in_tensor(name))?;
            }
            Ok(imatrix)
        };
        read().map_err(|error| error.in_file(path.display()))
    }

    /// Each entry is a sum of squared activations, with the number of tokens that each expert saw.
    fn read_gguf(mut self, file: &Model) -> Result<Self> {
        for tensor in file.tensors() {
            let Some(name) = tensor.name.strip_suffix(".in_sum2") else {
                let name = tensor.name.strip_suffix(".counts");
                if name.is_some_and(|name| file.get(&format!("{name}.in_sum2")).is_none()) {
                    return Err(not_a_matrix("these counts have no sums").in_tensor(&tensor.name));
                }
                continue;
            };
            let counts = file.get(&format!("{name}.counts")).filter(|counts| {
                tensor.elements() > 0 && tensor.elements().is_multiple_of(counts.elements())
            });
            let counts = counts.ok_or_else(|| {
                not_a_matrix("its counts are missing or do not fit").in_tensor(name)
            })?;
            let columns = tensor.elements() / counts.elements();
            let counts = Values::of(counts)?;
            check_numbers(&counts).map_err(|error| error.in_tensor(name))?;
            let counts = counts.to_vec()?;
            let means = Values::of(tensor)?.map(move |start, sums| {
                let (first, rest) =
                    sums.split_at_mut(sums.len().min((columns - start % columns) as usize));
                let experts = [first].into_iter().chain(rest.chunks_mut(columns as usize));
                for (sums, &count) in experts.zip(&counts[(start / columns) as usize..]) {
                    match count {
                        // No token reached this expert, so its columns count alike.
                        0.0 => sums.fill(1.0),
                        count => sums.iter_mut().for_each(|sum| *sum /= count),
                    }
                }
            });
            self.entries.insert(name.to_owned(), means);
        }
        let keys = file.metadata();
        let datasets = keys.get("imatrix.datasets").and_then(Value::as_array);
        self.dataset = datasets.and_then(|all| all.strings()?.next()).map(<[u8]>::to_vec);
        self.chunks = keys.unsigned("imatrix.chunk_count").map_or(0, |chunks| chunks as u32);
        Ok(self)
    }

    /// A count of entries; for each a name, a count of calls and the sums; then, if the file goes
    /// on, the count of chunks and the data set's name. Every count and length is an `i32`.
    fn read_older(mut self, source: &Source) -> Result<Self> {
        let mut reader = Reader::new(source, 0, "imatrix.truncated");
        for _ in 0..count(&mut reader)? {
            let name = String::from_utf8_lossy(&text(&mut reader)?).into_owned();
            let (calls, len) = (count(&mut reader)?, count(&mut reader)?);
            if len == 0 || 4 * len > reader.remaining() {
                let fault =
                    format!("{len} numbers do not fit the {} bytes left", reader.remaining());
                return Err(Error::malformed("imatrix.truncated", fault).in_tensor(&name));
            }
            let sums = Part::extent(Type::F32, source, reader.position(), 4 * len);
            let calls = calls.max(1) as f32;
            let means = Values::of_part(&sums, len)?
                .map(move |_, sums| sums.iter_mut().for_each(|sum| *sum /= calls));
            self.entries.insert(name, means);
            reader = Reader::new(source, reader.position() + 4 * len, "imatrix.truncated");
        }
        if reader.remaining() > 0 {
            self.chunks = count(&mut reader)? as u32;
            self.dataset = Some(text(&mut reader)?).filter(|name| !name.is_empty());
        }
        Ok(self)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Refuses a matrix that was measured on another model, as far as names and sizes tell.
    pub(super) fn check_fit(&self, model: &mut Model) -> Result<()> {
        let misfit = |fault: String| {
            Error::refused("imatrix.fit", fault)
                .with_hint("make the matrix with llama-imatrix from this very model")
                .in_file(&self.path)
        };
        if let Some(calibration) = &self.calibration {
            calibration.check_fit(model).map_err(|error| error.in_file(&self.path))?;
        }
        let (known, strangers): (Vec<_>, Vec<_>) =
            self.entries.keys().partition(|name| model.get(name).is_some());
        let faults = known.iter().filter_map(|&name| {
            let (tensor, found) = (model.get(name)?, self.entries[name].len());
            let needed = columns_of_all_experts(tensor);
            // Only the embedding's entry has ever been measured along the other axis.
            (found != needed && name != "token_embd.weight").then(|| {
                misfit(format!("the importance matrix has {found} values for it, not {needed}"))
                    .in_tensor(name)
            })
        });
        Error::all(faults.collect(), "entries of the importance matrix do not fit")?;
        match strangers.first() {
            Some(first) if known.is_empty() => {
                return Err(misfit(format!(
                    "the model has none of its tensors, such as '{first}'"
                )));
            }
            Some(first) => model.notes.push(format!(
                "{} entries of the importance matrix are for tensors that the model lacks, such \
                 as '{first}'",
                strangers.len()
            )),
            None => {}
        }
        Ok(())
    }

    pub(super) fn importances(&self, tensor: &Tensor) -> Option<Values> {
        let entry = self.entries.get(tensor.name())?;
        (entry.len() == columns_of_all_experts(tensor)).then(|| entry.clone())
    }

    /// Records in the output which matrix shaped it.
    pub(super) fn describe(&self, metadata: &mut Metadata) {
        let path = |bytes: &[u8]| {
            let bytes = publishable(bytes);
            let cut = &bytes[..bytes.len().min(LONGEST_RECORDED_PATH)];
            Value::from(cut.utf8_chunks().map(|chunk| chunk.valid()).collect::<String>())
        };
        let keys = [
            ("file", Some(path(self.path.as_bytes()))),
            ("dataset", self.dataset.as_deref().map(path)),
            ("entries_count", Some(Value::U32(self.entries.len() as u32))),
            ("chunks_count", (self.chunks > 0).then_some(Value::U32(self.chunks))),
        ];
        for (key, value) in keys {
            if let Some(value) = value {
                metadata.set_last(&format!("quantize.imatrix.{key}"), value);
            }
        }
    }
}

pub(super) fn columns_of_all_experts(tensor: &Tensor) -> u64 {
    tensor.row_len() * tensor.shape.iter().rev().skip(2).product::<u64>()
}

fn check_numbers(values: &Values) -> Result<()> {
    check_within(values, 0.0..=f32::MAX)
}

pub(super) fn check_within(values: &Values, range: RangeInclusive<f32>) -> Result<()> {
    const AT_ONCE: u64 = 16 << 10;
    let mut buffer = vec![0.0; values.len().min(AT_ONCE) as usize];
    for start in (0..values.len()).step_by(AT_ONCE as usize) {
        let piece = &mut buffer[..(values.len() - start).min(AT_ONCE) as usize];
        values.read(start, piece)?;
        if let Some(bad) = piece.iter().find(|value| !range.contains(*value)) {
            let fault = format!("the importance matrix holds {bad}");
            return Err(Error::malformed("imatrix.number", fault)
                .with_hint("measure it again")
                .with_option("to leave this entry out", "exclude_weights", "NAME"));
        }
    }
    Ok(())
}

fn count(reader: &mut Reader<'_>) -> Result<u64> {
    let count = i32::from_le_bytes(reader.array()?);
    count.try_into().map_err(|_| not_a_matrix("a count is negative"))
}

fn text(reader: &mut Reader<'_>) -> Result<Vec<u8>> {
    match count(reader)? {
        len @ ..=LONGEST_TEXT => Ok(reader.take(len)?.to_vec()),
        len => Err(not_a_matrix(&format!("a name has {len} bytes"))),
    }
}

fn not_a_matrix(reason: &str) -> Error {
    Error::malformed("imatrix.format", format!("this is no importance matrix: {reason}"))
        .with_hint("give a file that llama-imatrix wrote")
}
