//! `weigh cat`.

use std::fs::{self, File};
use std::io::{self, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};

use clap::Args;
use tempfile::NamedTempFile;
use weighbridge::{ConvertOptions, Format, Model, Part, Tensor, Type};

use crate::args::{self, SOURCE_HELP};
use crate::console::Console;
use crate::failure::{Answer, Failure, Outcome};
use crate::jobs::{Host, Resources};

const CHUNK_LEN: u64 = 1 << 20;
const DRAFT_PREFIX: &str = ".weigh-cat-";

/// Write one tensor's bytes or values to standard output or a file
#[derive(Args)]
pub(crate) struct Cat {
    #[arg(value_name = "SRC", help = SOURCE_HELP)]
    source: PathBuf,

    /// The tensor's name
    name: String,

    /// Decode to row-major little-endian values of this type, such as f32
    #[arg(long = "as", value_name = "TYPE")]
    dtype: Option<Type>,

    /// Only this box, as in NumPy: 0:8,: or -1,16:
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
}

impl Cat {
    pub(crate) fn run(self, console: &Console) -> Outcome {
        let mut model = args::open(&self.source, console)?;
        if model.get(&self.name).is_none() {
            model = model.with_training_state()?;
        }
        let mut tensor = match self.dtype {
            Some(dtype) => {
                let decoded = model.decoded()?;
                console.notes(&decoded.notes()[model.notes().len()..]);
                // A scale or a plane that has gone into its weight can still be asked for.
                let has_values = |t: &&Tensor| t.dtype().is_float() || t.dtype().is_quantized();
                let stored = model.get(&self.name).filter(has_values);
                match (decoded.tensor(&self.name), stored) {
                    (Err(_), Some(scale)) => scale.cast(dtype)?,
                    (weight, _) => weight?.cast(dtype)?,
                }
            }
            None => model.tensor(&self.name)?.clone(),
        };
        let mut shape = tensor.shape().to_vec();
        if let Some(slice) = &self.slice {
            let cuts = parse_slice(slice, &shape)?;
            tensor = tensor.slice(&Vec::from_iter(cuts.iter().map(|cut| cut.range.clone())))?;
            let is_kept = |axis: &usize| cuts.get(*axis).is_none_or(|cut| !cut.drops_axis);
            shape = (0..shape.len()).filter(is_kept).map(|axis| tensor.shape()[axis]).collect();
        }
        let parts = self.parts(&tensor)?;
        match self.output.as_deref().filter(|path| *path != Path::new("-")) {
            None => copy(&parts, &mut console.standard_output()?, console)?,
            Some(path) => {
                self.check_spares_input(path, &model)?;
                console.before_writing(path)?;
                if path.extension().is_some_and(|extension| extension == "npy") {
                    self.save_array(path, tensor.reshaped(&shape)?, console)?;
                } else {
                    self.save(path, &parts, console)?;
                    // `.bin` is as often raw bytes as it is PyTorch's.
                    if let Some(format) =
                        Format::from_extension(path).filter(|f| *f != Format::PYTORCH)
                    {
                        console.notes(&[format!("these are raw bytes, not a {format} file")]);
                    }
                }
            }
        }
        Ok(Answer::Yes)
    }

    fn parts<'a>(&self, tensor: &'a Tensor) -> Outcome<Vec<&'a Part>> {
        let is_wanted = |part: &&Part| self.part.as_ref().is_none_or(|role| role == part.role());
        let parts = Vec::from_iter(tensor.parts().iter().filter(is_wanted));
        if parts.is_empty() {
            let roles = Vec::from_iter(tensor.parts().iter().map(Part::role));
            let message =
                format!("'{}' has the parts {roles:?}; pass one of them or --as f32", self.name);
            return Err(Failure::usage(message));
        }
        Ok(parts)
    }

    fn check_spares_input(&self, path: &Path, model: &Model) -> Outcome<()> {
        let (Ok(source), Ok(existing)) = (self.source.canonicalize(), path.canonicalize()) else {
            return Ok(());
        };
        let folder = if source.is_dir() { &self.source } else { parent(&self.source) };
        let mut side_files = model.side_files().iter().map(|file| folder.join(file.name()));
        if existing == source
            || model.format() == Some(Format::NPY) && existing.starts_with(source)
            || side_files.any(|file| file.canonicalize().is_ok_and(|file| file == existing))
        {
            let path = path.display();
            return Err(Failure::usage(format!("{path}: this output is also the input")));
        }
        Ok(())
    }

    fn save_array(&self, path: &Path, tensor: Tensor, console: &Console) -> Outcome<()> {
        let mut array = Model::new();
        array.push(tensor)?;
        let workers = Resources { threads: None, memory: None }.workers(console);
        let options = ConvertOptions::new().force(self.force).workers(workers);
        weighbridge::convert(&array, path, &options)?;
        Ok(())
    }

    fn save(&self, path: &Path, parts: &[&Part], console: &Console) -> Outcome<()> {
        let problem =
            |text: &dyn std::fmt::Display| Failure::usage(format!("{}: {text}", path.display()));
        if let Ok(existing) = path.canonicalize() {
            if !self.force {
                return Err(problem(&"it exists already; pass --force to replace it"));
            }
            // Any model there may be one of the source's files, under this name or another.
            if !existing.is_file() || weighbridge::open(&existing).is_ok() {
                return Err(problem(&"cat replaces neither a model nor a device"));
            }
        }
        let mut file = draft_of(path).map_err(|error| problem(&error))?;
        copy(parts, &mut file, console)?;
        file.as_file().sync_all()?;
        file.persist(path).map_err(|error| problem(&error))?;
        Ok(())
    }
}

fn parent(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// A hidden file beside `path`, locked while this run lives. Those of killed runs are removed.
fn draft_of(path: &Path) -> io::Result<NamedTempFile> {
    for entry in fs::read_dir(parent(path))?.flatten() {
        // An empty one may be a run's that has yet to take its lock.
        let is_draft = entry.file_name().to_string_lossy().starts_with(DRAFT_PREFIX)
            && entry.metadata().is_ok_and(|file| file.is_file() && file.len() > 0);
        if is_draft && File::open(entry.path()).is_ok_and(|file| file.try_lock().is_ok()) {
            let _ = fs::remove_file(entry.path());
        }
    }
    let draft = tempfile::Builder::new()
        .prefix(DRAFT_PREFIX)
        .make_in(parent(path), |path| File::create_new(path))?;
    let _ = draft.as_file().try_lock();
    Ok(draft)
}

fn copy(parts: &[&Part], out: &mut dyn Write, console: &Console) -> Outcome<()> {
    let (mut buffer, listener) = (Vec::new(), console.listener());
    for part in parts {
        for offset in (0..part.byte_len()).step_by(CHUNK_LEN as usize) {
            if listener(offset, part.byte_len()).is_break() {
                return Err(Failure::usage("interrupted"));
            }
            buffer.resize((part.byte_len() - offset).min(CHUNK_LEN) as usize, 0);
            part.read_at(offset, &mut buffer)?;
            out.write_all(&buffer)?;
        }
    }
    Ok(out.flush()?)
}

struct Cut {
    range: Range<u64>,
    /// A single index, not a range.
    drops_axis: bool,
}

/// A negative bound counts from the end. A bound outside its axis is an error, not clamped.
fn parse_slice(text: &str, shape: &[u64]) -> Outcome<Vec<Cut>> {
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
