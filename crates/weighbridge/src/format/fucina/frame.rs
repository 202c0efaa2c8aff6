//! What an optimizer frame holds.

use crate::error::{Error, Result};
use crate::model::{Tensor, Type, Value};

/// One of Fucina's binary frames, such as the contents of `optimizer.fucina`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Frame {
    /// The state of one optimizer.
    Optimizer(Optimizer),
    /// Several optimizers, in the order of their registration: `FZO3`.
    Set(Vec<Optimizer>),
    /// `f32` tensors by position: `FZT1`. Names are not stored, and read as `0`, `1` and so on.
    Tensors(Vec<Tensor>),
}

/// An optimizer, with the settings that its state depends on. The learning rate, betas, epsilon
/// and weight decay are not stored.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Algorithm {
    Adam,
    AdamW,
    /// Without `match_rms_adamw`, updates have the spectral scale.
    Muon {
        match_rms_adamw: bool,
        nesterov: bool,
        ns_steps: u32,
    },
    Sgd {
        momentum: f32,
        dampening: f32,
        nesterov: bool,
    },
    /// Without `scale_by_tensor`, each channel has its own scale.
    Apollo {
        rank: u64,
        update_proj_gap: u64,
        scale: f32,
        scale_by_tensor: bool,
        correct_bias: bool,
        scale_front: bool,
        disable_norm_growth_limiter: bool,
    },
}

/// The state of one optimizer.
#[derive(Clone, Debug)]
pub struct Optimizer {
    /// Which optimizer it is.
    pub algorithm: Algorithm,
    /// One for each parameter that the algorithm updates.
    pub slots: Vec<Slot>,
    /// One for each parameter that Muon or Apollo leaves to AdamW. Empty for the others.
    pub fallback: Vec<Slot>,
    /// The versions that it and Muon's fallback were read in. They are written in no earlier one.
    pub(super) versions: [u8; 2],
}

/// The state of one parameter. Of a buffer, only the type and the elements are stored.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Slot {
    /// Unique in its list. Fucina calls an unnamed parameter `param0`, `param1` and so on.
    pub name: String,
    /// The parameter's first axis.
    pub rows: u64,
    /// The product of its other axes.
    pub cols: u64,
    /// Updates so far. Muon's own slots store none.
    pub step: u64,
    /// The seed of Apollo's projection.
    pub seed: u64,
    /// The norm of Apollo's last update, or -1 before there is one.
    pub prev_norm: f32,
    /// The first moment, or momentum. SGD without momentum has none.
    pub m: Option<Tensor>,
    /// The second moment. SGD and Muon's own slots have none.
    pub v: Option<Tensor>,
    /// The `f32` copy of a 16-bit parameter.
    pub master: Option<Tensor>,
}

impl Slot {
    /// A slot that has made no step and has no buffers yet.
    pub fn new(name: &str, rows: u64, cols: u64) -> Self {
        let (name, m, v, master) = (name.to_owned(), None, None, None);
        Self { name, rows, cols, step: 0, seed: 0, prev_norm: -1.0, m, v, master }
    }

    pub(crate) fn buffers(&self) -> [(&'static str, Option<&Tensor>); 3] {
        [("m", self.m.as_ref()), ("v", self.v.as_ref()), ("master", self.master.as_ref())]
    }
}

pub(super) const SET_MAGIC: &[u8; 4] = b"FZO3";
pub(super) const TENSORS_MAGIC: &[u8; 4] = b"FZT1";
/// Buffers have a type from version 4 on, and slots a master from version 5 on.
pub(super) const TAGGED: u8 = 4;
pub(super) const WITH_MASTERS: u8 = 5;
/// By their tags.
pub(super) const BUFFER_TYPES: [Type; 2] = [Type::F32, Type::BF16];
pub(super) const MOST_AXES: usize = 64;

impl Optimizer {
    /// An optimizer without slots.
    pub fn new(algorithm: Algorithm) -> Self {
        Self { algorithm, slots: Vec::new(), fallback: Vec::new(), versions: [3; 2] }
    }

    /// The magic number that it is written with, such as `FZA3`, and that of Muon's fallback.
    pub(super) fn magics(&self) -> [[u8; 4]; 2] {
        let [own, fallback] = self.written_versions();
        [self.algorithm.magic(own), Algorithm::AdamW.magic(fallback)]
    }

    /// The earliest versions that hold its slots and its fallback's.
    pub(super) fn written_versions(&self) -> [u8; 2] {
        let needed = |slots: &[Slot], least: u8| {
            let buffers = slots.iter().flat_map(Slot::buffers);
            let versions = buffers.map(|buffer| match buffer {
                ("master", Some(_)) => WITH_MASTERS,
                (_, Some(tensor)) if tensor.dtype != Type::F32 => TAGGED,
                _ => least,
            });
            versions.fold(least, u8::max)
        };
        let own = needed(&self.slots, self.versions[0]);
        match self.algorithm {
            Algorithm::Apollo { .. } => {
                [if needed(&self.fallback, own) > 3 { WITH_MASTERS } else { 3 }; 2]
            }
            _ => [own, needed(&self.fallback, self.versions[1])],
        }
    }
}

/// What the slots of one list store.
#[derive(Clone, Copy)]
pub(super) struct SlotForm {
    pub(super) has_step: bool,
    pub(super) has_m: bool,
    pub(super) has_v: bool,
    /// Whether the buffers may be `bf16`.
    pub(super) has_tags: bool,
    /// Apollo's own slots have moments of this rank, a seed and a norm.
    pub(super) projection: Option<u64>,
}

impl SlotForm {
    const ADAM: Self =
        Self { has_step: true, has_m: true, has_v: true, has_tags: true, projection: None };

    /// The shape of the moments.
    pub(super) fn shape(self, slot: &Slot) -> Vec<u64> {
        match self.projection {
            Some(rank) => vec![slot.rows.max(slot.cols).saturating_mul(rank)],
            None => vec![slot.rows, slot.cols],
        }
    }
}

impl Algorithm {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Adam => "Adam",
            Self::AdamW => "AdamW",
            Self::Muon { .. } => "Muon",
            Self::Sgd { .. } => "SGD",
            Self::Apollo { .. } => "Apollo",
        }
    }

    fn magic(self, version: u8) -> [u8; 4] {
        let letter = match self {
            Self::Adam if version == 3 => return *b"FZAD",
            Self::Adam => b'D',
            Self::AdamW => b'A',
            Self::Muon { .. } => b'M',
            Self::Sgd { .. } => b'S',
            Self::Apollo { .. } => b'P',
        };
        [b'F', b'Z', letter, b'0' + version]
    }

    /// The forms of its own slots and, if it has them, of its fallback's.
    pub(super) fn forms(self) -> (SlotForm, Option<SlotForm>) {
        let adam = SlotForm::ADAM;
        match self {
            Self::Adam | Self::AdamW => (adam, None),
            Self::Muon { .. } => (SlotForm { has_step: false, has_v: false, ..adam }, Some(adam)),
            Self::Sgd { momentum, .. } => {
                (SlotForm { has_m: momentum != 0.0, has_v: false, ..adam }, None)
            }
            Self::Apollo { rank, .. } => {
                let fallback = SlotForm { has_tags: false, ..adam };
                (SlotForm { projection: Some(rank), ..fallback }, Some(fallback))
            }
        }
    }

    /// Its settings in stored order, under Fucina's names and with their wire types.
    pub(crate) fn settings(self) -> Vec<(&'static str, Value)> {
        let byte = |flag: bool| u8::from(flag).into();
        match self {
            Self::Adam | Self::AdamW => Vec::new(),
            Self::Muon { match_rms_adamw, nesterov, ns_steps } => vec![
                ("scale", byte(match_rms_adamw)),
                ("nesterov", byte(nesterov)),
                ("ns_steps", ns_steps.into()),
            ],
            Self::Sgd { momentum, dampening, nesterov } => vec![
                ("momentum", momentum.into()),
                ("dampening", dampening.into()),
                ("nesterov", byte(nesterov)),
            ],
            Self::Apollo {
                rank,
                update_proj_gap,
                scale,
                scale_by_tensor,
                correct_bias,
                scale_front,
                disable_norm_growth_limiter,
            } => vec![
                ("rank", rank.into()),
                ("update_proj_gap", update_proj_gap.into()),
                ("scale", scale.into()),
                ("scale_type", byte(scale_by_tensor)),
                ("correct_bias", byte(correct_bias)),
                ("scale_front", byte(scale_front)),
                ("disable_norm_growth_limiter", byte(disable_norm_growth_limiter)),
            ],
        }
    }
}

/// Checks the names of one list of slots.
pub(super) fn check_names(slots: &[Slot]) -> Result<()> {
    let mut seen = std::collections::HashSet::new();
    for Slot { name, .. } in slots {
        if !(1..=u16::MAX.into()).contains(&name.len()) || name.contains('\0') {
            let message = "a slot's name must have 1 to 65535 bytes and no NUL";
            return Err(Error::malformed("checkpoint.invalid_name", message).in_tensor(name));
        }
        if !seen.insert(name) {
            let error = Error::malformed("checkpoint.duplicate_name", "two slots have this name");
            return Err(error.in_tensor(name));
        }
    }
    Ok(())
}
