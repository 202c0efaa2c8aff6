//! Using a model that has opened, with bounded work.
//!
//! Beyond a panic, three things are findings: an error whose text could drive a terminal, a file
//! that the library writes and cannot open, and a plain copy that changes a value.

use std::io;

use weighbridge::{
    ConvertOptions, DigestAlgorithm, Format, Model, OpenOptions, Result, Tensor, Type, Workers,
};

/// A model with more elements or bytes than this is only sampled.
const SMALL: u64 = 1 << 15;
const LARGEST_OUTPUT: usize = 1 << 20;

const NAMED_FORMATS: [Format; 5] =
    [Format::SAFETENSORS, Format::GGUF, Format::ZT, Format::HURRAY, Format::NPZ];
const OTHER_FORMATS: [Format; 3] = [Format::HURRAY_STREAM, Format::TRIT, Format::NPY];

fn workers() -> Workers {
    Workers::new().threads(1)
}

pub fn options() -> ConvertOptions {
    // A vocabulary of three tokens has no room for the 256 byte tokens.
    ConvertOptions::new().workers(workers()).allow_loss("byte_fallback")
}

/// Checks the text of an error.
pub fn shown<T>(outcome: Result<T>) -> Result<T> {
    outcome.inspect_err(|error| {
        let text = error.to_string();
        assert!(!text.contains(|c: char| c.is_control() && c != '\n'), "{text:?}");
    })
}

pub fn is_small(model: &Model) -> bool {
    fn size(tensor: &Tensor) -> u64 {
        let own = tensor.elements().max(tensor.byte_len());
        tensor.members().iter().map(size).fold(own, u64::saturating_add)
    }
    model.tensors().iter().map(size).fold(0, u64::saturating_add) <= SMALL
}

/// Reads, checks and converts `model`. The way to convert it follows from `input`.
pub fn exercise(model: &Model, input: &[u8]) {
    for (_, value) in model.metadata().iter() {
        let _ = (value.type_name(), value.as_array().map(|array| array.iter().take(64).count()));
    }
    let _ = (model.aliases(), model.architecture());
    model.tensors().iter().for_each(sample);
    if !is_small(model) {
        return;
    }
    let _ = shown(weighbridge::verify(model, &workers()));
    let _ = shown(weighbridge::id(model, DigestAlgorithm::XXH3, &workers()));

    let choice = crc32fast::hash(input) as usize;
    let (format, way) = (NAMED_FORMATS[choice % NAMED_FORMATS.len()], choice >> 8);
    // The usual 64 KiB of a `.zt` would be most of the work.
    let raw = if format == Format::ZT { options().align(4096) } else { options() }.raw(true);
    match way % 8 {
        0 => drop(write(model, format, &raw.dtype(Type::F16))),
        1 => drop(write(model, OTHER_FORMATS[choice % OTHER_FORMATS.len()], &options().raw(true))),
        2 => drop(shown(weighbridge::diff(model, model, &workers()))),
        3 => {
            let decoded = shown(model.decoded());
            let _ = decoded.and_then(|decoded| weighbridge::stats(decoded.tensors(), &workers()));
        }
        _ => {
            if let Ok(copy) = write(model, format, &raw.wrap(way % 2 == 0)) {
                model.tensors().iter().for_each(|tensor| compare(tensor, &copy));
            }
        }
    }
}

/// Reads both ends of a tensor, however large it claims to be.
fn sample(tensor: &Tensor) {
    let _ = (tensor.storage(), tensor.entries());
    let len = tensor.elements().min(8);
    for start in [0, tensor.elements() - len] {
        let _ = shown(tensor.read_f32(start, &mut vec![0.0; len as usize]));
    }
    for part in tensor.parts() {
        let len = part.byte_len().min(8);
        let _ = shown(part.read_at(part.byte_len() - len, &mut vec![0; len as usize]));
    }
    if let Some(&rows) = tensor.shape().first() {
        let second_half = rows / 2..rows;
        let _ = shown(tensor.slice(&[second_half]));
    }
}

fn compare(tensor: &Tensor, copy: &Model) {
    let (Ok(before), Some(twin)) = (tensor.to_f32(), copy.get(tensor.name())) else { return };
    // GGUF's padding can hide which type 42 or 43 a small or empty tensor has. Its bytes stay,
    // unless it was repacked from another layout.
    if ["ggml_42", "ggml_43"].contains(&&*twin.dtype().to_string()) {
        let [own, copied] = [tensor, twin].map(|it| it.parts()[0].to_vec().expect("it is read"));
        let is_dense = tensor.storage() == tensor.dtype().to_string();
        return assert!(copied.starts_with(&own) || !is_dense);
    }
    let after = twin.to_f32().expect("a copy's values are read");
    let is_same = |(a, b): (&f32, &f32)| a == b || (a.is_nan() && b.is_nan());
    assert!(
        before.len() == after.len() && before.iter().zip(&after).all(is_same),
        "{} changed in {:?}",
        tensor.storage(),
        copy.format()
    );
}

/// Converts in memory, and opens the result.
pub fn write(model: &Model, format: Format, options: &ConvertOptions) -> Result<Model> {
    let mut out = Capped(Vec::new());
    shown(weighbridge::write(model, format, &mut out, options))?;
    // A stream of no tensors has no bytes to tell its format by.
    if out.0.is_empty() {
        return Ok(Model::new());
    }
    let opened = OpenOptions::new().open_bytes(out.0);
    Ok(opened.unwrap_or_else(|error| panic!("the written {format} does not open: {error}")))
}

struct Capped(Vec<u8>);

impl io::Write for Capped {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.len() + bytes.len() > LARGEST_OUTPUT {
            return Err(io::ErrorKind::StorageFull.into());
        }
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
