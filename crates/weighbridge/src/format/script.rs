//! A file's contents as a list of steps, which `exec` carries out in order.

use crate::model::Part;

pub(crate) enum Step {
    Bytes(Vec<u8>),
    Zeros(u64),
    Part(Part),
}

impl Step {
    pub(crate) fn len(&self) -> u64 {
        match self {
            Step::Bytes(bytes) => bytes.len() as u64,
            Step::Zeros(len) => *len,
            Step::Part(part) => part.len,
        }
    }
}

/// Everything in one file, from its first byte to its last.
#[derive(Default)]
pub(crate) struct Script {
    steps: Vec<Step>,
    len: u64,
}

impl Script {
    pub(crate) fn push(&mut self, step: Step) {
        self.len = self.len.saturating_add(step.len());
        self.steps.push(step);
    }

    /// Adds zeros up to the next multiple of `alignment`.
    pub(crate) fn align(&mut self, alignment: u64) {
        self.push(Step::Zeros((alignment - self.len % alignment) % alignment));
    }

    /// The size so far, which is the offset of the next step.
    pub(crate) fn len(&self) -> u64 {
        self.len
    }

    pub(crate) fn steps(&self) -> &[Step] {
        &self.steps
    }
}
