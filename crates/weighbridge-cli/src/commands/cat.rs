//! `weigh cat`.

use std::io::Write;
use std::ops::Range;
use std::path::{Path, PathBuf};

use clap::Args;
use weighbridge::{ConvertOptions, Format, Model, Part, Tensor, Type};

use crate::console::Console;
use crate::failure::{Answer, Failure, Outcome, need};
use crate::jobs::{Digests, Host, Resources, SOURCE_HELP, Source};

const CHUNK_LEN: u64 = 1 << 20;

/// Write one tensor's bytes or values to standard output or a file
#[derive(Args)]
pub(crate) struct Cat {
    #[arg(value_name = "SRC", help = SOURCE_HELP)]
    source: Source,

    /// The tensor's name, unless it is the only one
    name: Option<String>,

    /// Decode to row-major little-endian values of this type, such as f32
    #[arg(long = "as", value_name = "TYPE")]
    dtype: Option<Type>,

    /// Only this slice, as in NumPy: 0:8,: or -1,16:
    #[arg(long, value_name = "RANGES", allow_hyphen_values = true)]
    slice: Option<String>,

    /// Only this part of a tensor that has several, such as scales
    #[arg(long, value_name = "ROLE", conflicts_with_all = ["dtype", "slice"])]
    part: Option<String>,

    /// Write to this file; a name that ends in .npy gets NumPy's header
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,

    /// Replace an existing file
    #[arg(long)]
    force: bool,

    #[command(flatten)]
    digests: Digests,
}

impl Cat {
    pub(crate) fn run(self, console: &Console) -> Outcome {
        let output = self.output.as_deref().filter(|path| *path != Path::new("-"));
        need(&[("force", self.force)], &[("output", output.is_some())])?;
        let is_array = self.is_array()?;
        let mut model = self.source.open(&self.digests.opening(console).stream(true), console)?;
        let name = match &self.name {
            Some(name) => name.clone(),
            None => model.only_tensor()?.name().to_owned(),
        };
        if model.get(&name).is_none() {
            model = model.with_training_state()?;
        }
        let (tensor, shape) = self.sliced(self.cast(&model, &name, console)?)?;
        let parts = self.parts(&tensor)?;
        let workers = Resources { threads: None, memory: None }.workers(console);
        let Some(path) = output else {
            let mut out = console.standard_output()?;
            model.with_checks(&parts, &workers, || copy(&parts, &mut out))?;
            return Ok(Answer::Yes);
        };
        let options = ConvertOptions::new().force(self.force).workers(workers.clone());
        let options = self.source.protected_in(options);
        console.before_writing(path)?;
        if is_array {
            // The array is a model of its own, which knows nothing of the source's files.
            model.with_checks(&parts, &workers, || Ok::<_, Failure>(()))?;
            let own_file = self.is_among_arrays(path, &model).then_some(path);
            let mut array = Model::new();
            array.push(tensor.reshaped(&shape)?)?;
            let options = own_file.into_iter().fold(options, ConvertOptions::protect);
            weighbridge::convert(&array, path, &options)?;
        } else {
            let parts = Vec::from_iter(parts.into_iter().cloned());
            weighbridge::save_parts(&model, &parts, path, &options)?;
        }
        Ok(Answer::Yes)
    }

    /// Whether the output gets NumPy's header. Raw bytes may not take another format's extension.
    fn is_array(&self) -> Outcome<bool> {
        match self.output.as_ref().and_then(Format::from_extension) {
            // `.bin` is as often raw bytes as it is PyTorch's.
            None | Some(Format::PYTORCH) => Ok(false),
            Some(Format::NPY) if self.part.is_none() => Ok(true),
            Some(Format::NPY) => Err(Failure::option("part", "gives raw bytes, and no .npy file")),
            Some(format) => Err(Failure::option(
                "output",
                format!("gets raw bytes, and no {format} file: end it with .bin or .npy"),
            )),
        }
    }

    /// Whether `path` is in a source that is a folder of `.npy` files.
    fn is_among_arrays(&self, path: &Path, model: &Model) -> bool {
        let Source::Path(source) = &self.source else { return false };
        let both = source.canonicalize().ok().zip(path.canonicalize().ok());
        model.format() == Some(Format::NPY) && both.is_some_and(|(all, one)| one.starts_with(all))
    }

    fn cast(&self, model: &Model, name: &str, console: &Console) -> Outcome<Tensor> {
        let Some(dtype) = self.dtype else { return Ok(model.tensor(name)?.clone()) };
        let decoded = model.decoded()?;
        console.notes(&decoded.notes()[model.notes().len()..]);
        // A scale or a plane that has gone into its weight can still be asked for.
        let has_values = |t: &&Tensor| t.dtype().is_float() || t.dtype().is_quantized();
        Ok(match (decoded.tensor(name), model.get(name).filter(has_values)) {
            (Err(_), Some(scale)) => scale.cast(dtype)?,
            (weight, _) => weight?.cast(dtype)?,
        })
    }

    /// The box, and its shape without the axes that a single index has dropped.
    fn sliced(&self, tensor: Tensor) -> Outcome<(Tensor, Vec<u64>)> {
        let Some(slice) = &self.slice else { return Ok((tensor.clone(), tensor.shape().to_vec())) };
        let cuts = parse_slice(slice, tensor.shape())?;
        let tensor = tensor.slice(&Vec::from_iter(cuts.iter().map(|cut| cut.range.clone())))?;
        let is_kept = |axis: &usize| cuts.get(*axis).is_none_or(|cut| !cut.drops_axis);
        let shape = (0..tensor.shape().len()).filter(is_kept).map(|axis| tensor.shape()[axis]);
        Ok((tensor.clone(), shape.collect()))
    }

    fn parts<'a>(&self, tensor: &'a Tensor) -> Outcome<Vec<&'a Part>> {
        let is_wanted = |part: &&Part| self.part.as_ref().is_none_or(|role| role == part.role());
        let parts = Vec::from_iter(tensor.parts().iter().filter(is_wanted));
        if parts.is_empty() {
            let (name, roles) =
                (tensor.name(), Vec::from_iter(tensor.parts().iter().map(Part::role)));
            let message = format!("'{name}' has the parts {roles:?}; pass one of them or --as f32");
            return Err(Failure::usage(message));
        }
        Ok(parts)
    }
}

fn copy(parts: &[&Part], out: &mut dyn Write) -> Outcome<()> {
    let mut buffer = Vec::new();
    for part in parts {
        for offset in (0..part.byte_len()).step_by(CHUNK_LEN as usize) {
            buffer.resize((part.byte_len() - offset).min(CHUNK_LEN) as usize, 0);
            part.read_at(offset, &mut buffer)?;
            out.write_all(&buffer)?;
        }
    }
    Ok(out.flush()?)
}

pub(super) struct Cut {
    range: Range<u64>,
    /// A single index, not a range.
    drops_axis: bool,
}

/// A negative bound counts from the end. A bound outside its axis is an error, not clamped.
pub(super) fn parse_slice(text: &str, shape: &[u64]) -> Outcome<Vec<Cut>> {
    let cut = |(axis, item): (usize, &str)| {
        let len = *shape.get(axis)?;
        let bound = |text: &str, default: Option<u64>| match text.trim() {
            "" => default,
            text => match text.strip_prefix('-') {
                Some(back) => len.checked_sub(back.parse().ok()?),
                None => text.parse().ok(),
            },
        };
        Some(match item.split_once(':') {
            Some((start, end)) => {
                Cut { range: bound(start, Some(0))?..bound(end, Some(len))?, drops_axis: false }
            }
            None => {
                let index = bound(item, None)?;
                Cut { range: index..index.checked_add(1)?, drops_axis: true }
            }
        })
    };
    text.split(',').enumerate().map(cut).collect::<Option<_>>().ok_or_else(|| {
        Failure::usage(format!(
            "'{text}' is no slice of shape {shape:?}; write it like 0:8,: or 3,-16:"
        ))
    })
}
