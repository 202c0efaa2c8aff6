//! A family's rows spelt out for one model: every tensor that its GGUF can have.

use super::config::Config;
use super::dim::Dim;
use super::row::{Change, Need, Row};
use crate::error::{Error, Result};
use crate::model::Tensor;

pub(crate) const EMBEDDINGS: &str = "token_embd.weight";

pub(super) struct Slot {
    /// Without the family's base prefix. `@` stands for an expert.
    pub hugging_face: String,
    pub gguf: String,
    /// In GGUF, outermost axis first.
    pub shape: Vec<u64>,
    pub change: Change,
    pub is_bias: bool,
    pub need: Need,
    /// The matrix that a GGUF may hold it in.
    pub joined: Option<String>,
}

impl Slot {
    /// The setting that says whether the tensor exists, if one does.
    pub(super) fn condition(&self) -> Option<&'static str> {
        match self.need {
            Need::If(setting) => Some(setting),
            _ => None,
        }
    }
}

/// The slots of all but the head. A model of `tensors` tensors has no more layers than that, which
/// bounds the work that a config can ask for.
pub(super) fn of_body(config: &Config, tensors: usize) -> Result<Vec<Slot>> {
    let layers = config.blocks()?;
    if layers > tensors as u64 {
        let message = format!("{tensors} tensors cannot make up {layers} layers");
        return Err(Error::malformed("arch.missing", message));
    }
    let mut slots = Vec::new();
    for row in config.family.tensors.iter().copied().flatten() {
        for layer in 0..if row.gguf.contains('#') { layers } else { 1 } {
            let need = (row.need)(config, layer)?;
            if need == Need::Never {
                continue;
            }
            let shape = shape(config, row, layer)?;
            slots.push(Slot { need, ..weight(row, layer, shape.clone()) });
            slots.extend((row.bias != Need::Never).then(|| bias(row, layer, &shape)));
        }
    }
    Ok(slots)
}

pub(super) fn of_head(config: &Config) -> Result<Slot> {
    Ok(weight(&super::table::OUTPUT, 0, shape(config, &super::table::OUTPUT, 0)?))
}

fn shape(config: &Config, row: &Row, layer: u64) -> Result<Vec<u64>> {
    if row.change == Change::Rotary && !config.dim(Dim::HeadSize)?.is_multiple_of(2) {
        return Err(super::config::bad_setting("head_dim", "a rope needs an even head size"));
    }
    row.shape.iter().map(|&dim| config.dim_in_layer(dim, layer)).collect()
}

fn name(pattern: &str, layer: u64, suffix: &str) -> String {
    pattern.replace('#', &layer.to_string()) + suffix
}

fn weight(row: &Row, layer: u64, shape: Vec<u64>) -> Slot {
    let suffix = if row.whole { "" } else { ".weight" };
    Slot {
        hugging_face: name(row.hugging_face, layer, if row.bare { "" } else { suffix }),
        gguf: name(row.gguf, layer, suffix),
        shape,
        change: row.change,
        is_bias: false,
        need: Need::Always,
        joined: row.joined.map(|joined| name(joined, layer, suffix)),
    }
}

fn bias(row: &Row, layer: u64, weight_shape: &[u64]) -> Slot {
    Slot {
        hugging_face: name(row.hugging_face, layer, if row.bare { "_bias" } else { ".bias" }),
        gguf: name(row.gguf, layer, ".bias"),
        shape: weight_shape[..(weight_shape.len() - 1).max(1)].to_vec(),
        change: match row.change {
            Change::Rotary | Change::Experts { .. } => row.change,
            _ => Change::None,
        },
        is_bias: true,
        need: row.bias,
        joined: None,
    }
}

pub(super) fn missing(name: &str) -> Error {
    Error::malformed("arch.missing", "the model needs it, but it is not there").in_tensor(name)
}

pub(super) fn unmapped(config: &Config, name: &str) -> Error {
    let message = format!("this {} model has no place for it", config.family.model_type);
    Error::unsupported("arch.unmapped", message).in_tensor(name)
}

pub(super) fn check_shape(tensor: &Tensor, expected: &[u64]) -> Result<()> {
    if tensor.shape == expected {
        return Ok(());
    }
    let message = format!("its shape is {:?}, but the settings give {expected:?}", tensor.shape);
    Err(Error::malformed("arch.shape", message).in_tensor(&tensor.name))
}
