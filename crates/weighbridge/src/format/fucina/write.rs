//! Laying out a frame with the bytes that Fucina writes. Everything is checked first.

use super::frame::{
    Algorithm, BUFFER_TYPES, Frame, MOST_AXES, Optimizer, SET_MAGIC, Slot, SlotForm, TAGGED,
    TENSORS_MAGIC, WITH_MASTERS, check_names,
};
use crate::error::{Error, Result};
use crate::format::{Script, Step};
use crate::model::{Tensor, Type, element_count};

pub(crate) fn script(frame: &Frame) -> Result<Script> {
    let mut out = Layout::default();
    match frame {
        Frame::Optimizer(optimizer) => out.optimizer(optimizer)?,
        Frame::Set(members) => {
            out.bytes(SET_MAGIC);
            out.count(members.len())?;
            members.iter().try_for_each(|member| out.optimizer(member))?;
        }
        Frame::Tensors(tensors) => {
            out.bytes(TENSORS_MAGIC);
            out.count(tensors.len())?;
            for tensor in tensors {
                out.positional(tensor).map_err(|error| error.in_tensor(tensor.name()))?;
            }
        }
    }
    out.flush();
    Ok(out.script)
}

#[derive(Default)]
struct Layout {
    script: Script,
    /// The fields since the last buffer.
    pending: Vec<u8>,
}

impl Layout {
    fn optimizer(&mut self, optimizer: &Optimizer) -> Result<()> {
        let (magics, versions) = (optimizer.magics(), optimizer.written_versions());
        let (form, fallback_form) = optimizer.algorithm.forms();
        self.bytes(&magics[0]);
        for (_, value) in optimizer.algorithm.settings() {
            value.write_le_bytes(&mut self.pending);
        }
        self.slots(&optimizer.slots, form, versions[0])?;
        if let Algorithm::Muon { .. } = optimizer.algorithm {
            self.bytes(&magics[1]);
        }
        match fallback_form {
            Some(form) => self.slots(&optimizer.fallback, form, versions[1]),
            None if optimizer.fallback.is_empty() => Ok(()),
            None => Err(Error::invalid(format!("{} has no fallback", optimizer.algorithm.name()))),
        }
    }

    fn slots(&mut self, slots: &[Slot], form: SlotForm, version: u8) -> Result<()> {
        check_names(slots)?;
        self.count(slots.len())?;
        slots.iter().try_for_each(|slot| {
            self.slot(slot, form, version).map_err(|error| error.in_tensor(&slot.name))
        })
    }

    fn slot(&mut self, slot: &Slot, form: SlotForm, version: u8) -> Result<()> {
        if (slot.m.is_some(), slot.v.is_some()) != (form.has_m, form.has_v) {
            let wanted = ["neither m nor v", "m and no v", "both m and v"];
            let wanted = wanted[usize::from(form.has_m) + usize::from(form.has_v)];
            return Err(Error::invalid(format!("this slot must have {wanted}"))
                .with_rule("checkpoint.missing_entry"));
        }
        self.bytes(&(slot.name.len() as u16).to_le_bytes());
        self.bytes(slot.name.as_bytes());
        self.bytes(&slot.rows.to_le_bytes());
        self.bytes(&slot.cols.to_le_bytes());
        if form.has_step {
            self.bytes(&slot.step.to_le_bytes());
        }
        if form.projection.is_some() {
            self.bytes(&slot.seed.to_le_bytes());
            self.bytes(&slot.prev_norm.to_le_bytes());
        }
        let is_tagged = form.has_tags && version >= TAGGED;
        if is_tagged && !form.has_m {
            self.bytes(&[0]);
        }
        for moment in slot.m.iter().chain(&slot.v) {
            self.buffer(moment, &form.shape(slot), is_tagged)?;
        }
        if version >= WITH_MASTERS {
            self.bytes(&[slot.master.is_some().into()]);
        }
        slot.master
            .iter()
            .try_for_each(|master| self.buffer(master, &[slot.rows, slot.cols], false))
    }

    fn positional(&mut self, tensor: &Tensor) -> Result<()> {
        if tensor.shape.len() > MOST_AXES {
            return Err(Error::over_limit("fucina.rank", "it has too many axes"));
        }
        self.count(tensor.shape.len())?;
        tensor.shape.iter().for_each(|axis| self.bytes(&axis.to_le_bytes()));
        self.buffer(tensor, &tensor.shape, false)
    }

    fn buffer(&mut self, tensor: &Tensor, shape: &[u64], is_tagged: bool) -> Result<()> {
        let tag = BUFFER_TYPES.iter().position(|&dtype| dtype == tensor.dtype);
        let Some(tag) = tag.filter(|_| is_tagged || tensor.dtype == Type::F32) else {
            return Err(Error::invalid(format!("this buffer cannot be {}", tensor.dtype))
                .with_rule("checkpoint.unsupported_dtype"));
        };
        if element_count(shape) != Some(tensor.elements()) {
            let message = format!("a buffer of {} elements is not {shape:?}", tensor.elements());
            return Err(Error::invalid(message).with_rule("checkpoint.shape_mismatch"));
        }
        if is_tagged {
            self.bytes(&[tag as u8]);
        }
        self.flush();
        self.script.push(Step::Part(tensor.data()?.clone()));
        Ok(())
    }

    fn count(&mut self, count: usize) -> Result<()> {
        let count = u32::try_from(count);
        let count = count.map_err(|_| Error::over_limit("fucina.count", "a list is too long"))?;
        self.bytes(&count.to_le_bytes());
        Ok(())
    }

    fn bytes(&mut self, bytes: &[u8]) {
        self.pending.extend(bytes);
    }

    fn flush(&mut self) {
        self.script.push(Step::Bytes(std::mem::take(&mut self.pending)));
    }
}
