//! Reading and writing frames, and loading a saved one into a trainer's own.

use std::collections::HashMap;
use std::io::{Read, Write};

use super::{Frame, Optimizer, Slot, mismatch, to_memory};
use crate::error::Result;
use crate::exec::{self, Workers};
use crate::format::fucina;
use crate::model::Tensor;

const SHAPE: &str = "checkpoint.shape_mismatch";
const MAGIC: &str = "checkpoint.magic_mismatch";

impl Frame {
    /// Reads exactly one frame into memory, and leaves `stream` just after it.
    pub fn read(mut stream: impl Read) -> Result<Self> {
        fucina::read::from_stream(&mut stream)
    }

    /// Writes it in the earliest version that holds it, or else the one that it was read in.
    /// Nothing is written unless every buffer fits its slot.
    pub fn write(&self, mut out: impl Write + Send) -> Result<()> {
        exec::stream(&fucina::write::script(self)?, &mut out, &Workers::new()).map(drop)
    }

    /// Takes on the state of `saved`, in memory. On any error nothing has changed, in any member of
    /// a set.
    ///
    /// The two must have the same algorithms and settings, and slots of the same names, sizes and
    /// types. Slots keep their order here. A slot ends without a master if none was saved: rebuild
    /// it from the parameter.
    pub fn load(&mut self, saved: &Frame) -> Result<()> {
        // Saved frames that were built by hand have not been checked yet.
        fucina::write::script(saved)?;
        *self = match (&*self, saved) {
            (Self::Optimizer(own), Self::Optimizer(saved)) => Self::Optimizer(loaded(own, saved)?),
            (Self::Set(own), Self::Set(saved)) => Self::Set(pairwise(own, saved, loaded)?),
            (Self::Tensors(own), Self::Tensors(saved)) => {
                Self::Tensors(pairwise(own, saved, |own, saved| {
                    if own.shape != saved.shape {
                        let text = format!("it is saved as {:?}, not {:?}", saved.shape, own.shape);
                        return Err(mismatch(SHAPE, text).in_tensor(own.name()));
                    }
                    loaded_buffer(own, saved)
                })?)
            }
            _ => return Err(mismatch(MAGIC, "the saved frame is of another kind")),
        };
        Ok(())
    }
}

fn pairwise<T>(own: &[T], saved: &[T], load: impl Fn(&T, &T) -> Result<T>) -> Result<Vec<T>> {
    if own.len() != saved.len() {
        return Err(mismatch(SHAPE, format!("{} are saved, not {}", saved.len(), own.len())));
    }
    own.iter().zip(saved).map(|(own, saved)| load(own, saved)).collect()
}

fn loaded(own: &Optimizer, saved: &Optimizer) -> Result<Optimizer> {
    let (name, saved_name) = (own.algorithm.name(), saved.algorithm.name());
    if name != saved_name {
        return Err(mismatch(MAGIC, format!("the saved state is {saved_name}'s, not {name}'s")));
    }
    // Values compare by their bits.
    let mut settings = own.algorithm.settings().into_iter().zip(saved.algorithm.settings());
    if let Some(((key, own), (_, saved))) = settings.find(|(own, saved)| own != saved) {
        let text = format!("{name} was saved with {saved}, not {own}");
        return Err(mismatch("checkpoint.config_mismatch", text).at_key(key));
    }
    let mut loaded = own.clone();
    loaded.slots = loaded_slots(&own.slots, &saved.slots)?;
    loaded.fallback = loaded_slots(&own.fallback, &saved.fallback)?;
    Ok(loaded)
}

fn loaded_slots(own: &[Slot], saved: &[Slot]) -> Result<Vec<Slot>> {
    let positions: HashMap<_, _> = own.iter().enumerate().map(|(at, s)| (&s.name, at)).collect();
    let mut loaded = vec![None; own.len()];
    for slot in saved {
        let position = positions.get(&slot.name).ok_or_else(|| {
            mismatch("checkpoint.unknown_name", "the optimizer has no such slot")
                .in_tensor(&slot.name)
        })?;
        let slot = loaded_slot(&own[*position], slot).map_err(|e| e.in_tensor(&slot.name))?;
        loaded[*position] = Some(slot);
    }
    let missing = |own: &Slot| {
        mismatch("checkpoint.missing_entry", "no state is saved for this slot").in_tensor(&own.name)
    };
    own.iter().zip(loaded).map(|(own, loaded)| loaded.ok_or_else(|| missing(own))).collect()
}

fn loaded_slot(own: &Slot, saved: &Slot) -> Result<Slot> {
    let (size, saved_size) = ([own.rows, own.cols], [saved.rows, saved.cols]);
    if size != saved_size {
        return Err(mismatch(SHAPE, format!("it is saved as {saved_size:?}, not {size:?}")));
    }
    let buffer = |what: &str, own: &Option<Tensor>, saved: &Option<Tensor>| match (own, saved) {
        (_, None) => Ok(None),
        (Some(own), Some(saved)) => loaded_buffer(own, saved).map(Some),
        (None, Some(_)) => Err(mismatch(
            "checkpoint.dtype_mismatch",
            format!("it has no {what}, but one is saved"),
        )),
    };
    Ok(Slot {
        m: buffer("m", &own.m, &saved.m)?,
        v: buffer("v", &own.v, &saved.v)?,
        master: buffer("master", &own.master, &saved.master)?,
        ..saved.clone()
    })
}

/// The elements of `saved`, under the name and shape of `own`.
fn loaded_buffer(own: &Tensor, saved: &Tensor) -> Result<Tensor> {
    if own.dtype != saved.dtype {
        let text = format!("a buffer is saved as {}, not {}", saved.dtype, own.dtype);
        return Err(mismatch("checkpoint.dtype_mismatch", text));
    }
    if own.elements() != saved.elements() {
        let text = format!("a buffer has {} elements, not {}", saved.elements(), own.elements());
        return Err(mismatch(SHAPE, text));
    }
    Ok(own.with_data(to_memory(saved)?))
}
