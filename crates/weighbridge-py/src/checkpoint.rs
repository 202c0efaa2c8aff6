//! State dicts and checkpoints. An optimizer crosses as tuples, which `checkpoint.py` names.

use std::io::{self, Read, Write};
use std::path::PathBuf;

use pyo3::buffer::PyBuffer;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict};
use weighbridge::checkpoint::{
    self, Algorithm, Checkpoint, Frame, LoadOptions, Optimizer, Slot, Target, TrainerState,
};
use weighbridge_cli::jobs::Listener;

use crate::background;
use crate::error::{Failure, Result};
use crate::tensor::Tensor;

/// One call to a Python stream moves at most this much, so that the lock is never held long.
const LONGEST_CALL: usize = 1 << 20;

/// Name, rows, columns, step, seed, previous norm, and the buffers `m`, `v` and `master`.
type SlotRow<T> = (String, u64, u64, u64, u64, f32, Option<T>, Option<T>, Option<T>);
/// Algorithm, settings, slots and fallback slots.
type OptimizerRow<'py, T> = (String, Bound<'py, PyDict>, Vec<SlotRow<T>>, Vec<SlotRow<T>>);
/// The frame's kind (`one`, `set` or `tensors`), its optimizers and its tensors.
type FrameRow<'py, T> = (String, Vec<OptimizerRow<'py, T>>, Vec<T>);

/// A Python file object. The listener is asked before each call whether to go on.
struct Stream<'a>(&'a Py<PyAny>, Listener);

impl Stream<'_> {
    fn call<T>(&self, act: impl FnOnce(&Bound<'_, PyAny>) -> PyResult<T>) -> io::Result<T> {
        if (self.1)(0, 0).is_break() {
            return Err(io::Error::other("interrupted"));
        }
        Python::attach(|py| act(self.0.bind(py))).map_err(io::Error::other)
    }
}

impl Read for Stream<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.call(|stream| {
            let chunk = stream.call_method1("read", (buffer.len().min(LONGEST_CALL),))?;
            Ok(chunk.extract::<&[u8]>()?.read(buffer)?)
        })
    }
}

impl Write for Stream<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let piece = &bytes[..bytes.len().min(LONGEST_CALL)];
        self.call(|stream| {
            let written = stream.call_method1("write", (PyBytes::new(stream.py(), piece),))?;
            Ok(written.extract::<Option<usize>>()?.unwrap_or(piece.len()).min(piece.len()))
        })
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn unwrapped(tensors: &[Py<Tensor>]) -> Vec<weighbridge::Tensor> {
    tensors.iter().map(|tensor| tensor.get().0.clone()).collect()
}

#[pyfunction]
pub(crate) fn save_state_dict(
    py: Python<'_>,
    stream: Py<PyAny>,
    tensors: Vec<Py<Tensor>>,
) -> Result<()> {
    background::run(py, None, |caller| {
        Ok(checkpoint::save_state_dict(Stream(&stream, caller.listener), &unwrapped(&tensors))?)
    })
}

#[pyfunction]
pub(crate) fn read_state_dict(py: Python<'_>, stream: Py<PyAny>) -> Result<Option<Vec<Tensor>>> {
    background::run(py, None, |caller| {
        let model = weighbridge::OpenOptions::new().read_frame(Stream(&stream, caller.listener))?;
        Ok(model.map(|model| model.tensors().iter().cloned().map(Tensor::from).collect()))
    })
}

/// Loads `stored` into targets, each a description and its memory. Gives the names without a
/// target, and the targets without a tensor.
#[pyfunction]
pub(crate) fn load_weights(
    py: Python<'_>,
    stored: Vec<Py<Tensor>>,
    targets: Vec<(Py<Tensor>, PyBuffer<u8>)>,
    is_strict: bool,
    aliases: Vec<(String, String)>,
) -> Result<(Vec<String>, Vec<String>)> {
    let mut spans = Vec::new();
    for (_, memory) in targets.iter().filter(|(_, memory)| memory.len_bytes() > 0) {
        if memory.readonly() || !memory.is_c_contiguous() {
            return Err(Failure::Invalid("a target must be writable and contiguous".into()));
        }
        spans.push((memory.buf_ptr().addr(), memory.buf_ptr().addr() + memory.len_bytes()));
    }
    spans.sort_unstable();
    if spans.windows(2).any(|pair| pair[0].1 > pair[1].0) {
        return Err(Failure::Invalid("two targets share memory; pass only one of them".into()));
    }
    background::run(py, None, |_| {
        let mut targets = Vec::from_iter(targets.iter().map(|(tensor, memory)| {
            let bytes = match memory.len_bytes() {
                0 => &mut [],
                // SAFETY: the memory is exported, writable and contiguous, and overlaps no other
                // target. `stored` came from a file or a stream, so it overlaps none either.
                len => unsafe { std::slice::from_raw_parts_mut(memory.buf_ptr().cast(), len) },
            };
            let tensor = &tensor.get().0;
            Target::new(tensor.name(), tensor.dtype(), tensor.shape(), bytes)
        }));
        let options = LoadOptions::new().strict(is_strict);
        let options = aliases.iter().fold(options, |options, (from, to)| options.alias(from, to));
        let holder = Checkpoint::new(TrainerState::default(), unwrapped(&stored));
        let unmatched = holder.load_weights(&mut targets, &options)?;
        Ok((unmatched.stored, unmatched.targets))
    })
}

/// Gives the trainer's state as JSON, the weights and the optimizer.
#[pyfunction]
pub(crate) fn open_checkpoint(
    py: Python<'_>,
    folder: PathBuf,
) -> Result<(String, Vec<Tensor>, Option<FrameRow<'_, Tensor>>)> {
    let opened = background::run(py, None, |_| Ok(Checkpoint::open(folder)?))?;
    let wrapped = |tensors: Vec<_>| Vec::from_iter(tensors.into_iter().map(Tensor::from));
    let rows =
        |all: Vec<_>| all.into_iter().map(|one| optimizer_row(py, one)).collect::<Result<_>>();
    let frame = match opened.optimizer {
        None => None,
        Some(Frame::Optimizer(one)) => Some(("one".into(), rows(vec![one])?, Vec::new())),
        Some(Frame::Set(all)) => Some(("set".into(), rows(all)?, Vec::new())),
        Some(Frame::Tensors(tensors)) => Some(("tensors".into(), Vec::new(), wrapped(tensors))),
        Some(_) => {
            return Err(Failure::Invalid("this kind of optimizer has no Python form".into()));
        }
    };
    Ok((opened.state.to_json()?, wrapped(opened.weights), frame))
}

/// The JSON that the library writes for this state. It lacks the keys that the library ignores.
#[pyfunction]
pub(crate) fn trainer_state(json: &str) -> Result<String> {
    Ok(TrainerState::from_json(json)?.to_json()?)
}

#[pyfunction]
pub(crate) fn save_checkpoint(
    py: Python<'_>,
    folder: PathBuf,
    state: &str,
    weights: Vec<Py<Tensor>>,
    frame: Option<FrameRow<'_, Py<Tensor>>>,
) -> Result<()> {
    let mut whole = Checkpoint::new(TrainerState::from_json(state)?, unwrapped(&weights));
    if let Some((kind, rows, tensors)) = frame {
        let mut all = rows.into_iter().map(optimizer).collect::<Result<Vec<_>>>()?;
        whole.optimizer = match kind.as_str() {
            "one" => all.pop().map(Frame::Optimizer),
            "set" => Some(Frame::Set(all)),
            _ => Some(Frame::Tensors(unwrapped(&tensors))),
        };
    }
    background::run(py, None, |caller| Ok(whole.save_with(&folder, &caller.workers(None))?))
}

macro_rules! algorithms {
    ($($name:literal $variant:ident { $($setting:ident),* })*) => {
        fn describe(algorithm: Algorithm, settings: &Bound<'_, PyDict>) -> Result<&'static str> {
            match algorithm {
                $(Algorithm::$variant { $($setting),* } => {
                    $(settings.set_item(stringify!($setting), $setting)?;)*
                    Ok($name)
                })*
                _ => Err(Failure::Invalid(format!("{algorithm:?} has no Python form"))),
            }
        }

        fn algorithm(name: &str, settings: &Bound<'_, PyDict>) -> Result<Algorithm> {
            $(if name == $name {
                let keys: &[&str] = &[$(stringify!($setting)),*];
                let wrong = || Failure::Invalid(format!("{name} has exactly the settings {keys:?}"));
                if settings.len() != keys.len() {
                    return Err(wrong());
                }
                return Ok(Algorithm::$variant {
                    $($setting: settings.get_item(stringify!($setting))?.ok_or_else(wrong)?.extract()?),*
                });
            })*
            Err(Failure::Invalid(format!("the algorithms are {:?}, not {name:?}", [$($name),*])))
        }
    };
}

algorithms! {
    "adam" Adam {}
    "adamw" AdamW {}
    "muon" Muon { match_rms_adamw, nesterov, ns_steps }
    "sgd" Sgd { momentum, dampening, nesterov }
    "apollo" Apollo {
        rank, update_proj_gap, scale, scale_by_tensor, correct_bias, scale_front,
        disable_norm_growth_limiter
    }
}

fn optimizer_row(py: Python<'_>, optimizer: Optimizer) -> Result<OptimizerRow<'_, Tensor>> {
    let row = |Slot { name, rows, cols, step, seed, prev_norm, m, v, master, .. }| {
        (
            name,
            rows,
            cols,
            step,
            seed,
            prev_norm,
            m.map(Tensor::from),
            v.map(Tensor::from),
            master.map(Tensor::from),
        )
    };
    let rows = |slots: Vec<Slot>| slots.into_iter().map(row).collect();
    let settings = PyDict::new(py);
    let name = describe(optimizer.algorithm, &settings)?;
    Ok((name.into(), settings, rows(optimizer.slots), rows(optimizer.fallback)))
}

fn optimizer((name, settings, slots, fallback): OptimizerRow<'_, Py<Tensor>>) -> Result<Optimizer> {
    let slot = |(name, rows, cols, step, seed, prev_norm, m, v, master): SlotRow<Py<Tensor>>| {
        let mut slot = Slot::new(&name, rows, cols);
        (slot.step, slot.seed, slot.prev_norm) = (step, seed, prev_norm);
        [slot.m, slot.v, slot.master] = [m, v, master].map(|buffer| Some(buffer?.get().0.clone()));
        slot
    };
    let mut optimizer = Optimizer::new(algorithm(&name, &settings)?);
    optimizer.slots = slots.into_iter().map(slot).collect();
    optimizer.fallback = fallback.into_iter().map(slot).collect();
    Ok(optimizer)
}
