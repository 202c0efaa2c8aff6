//! The two kinds whose pairs end in `.lora_a` and `.lora_b`, and are in GGUF's row order already:
//! llama.cpp's and Fucina's.

use super::adapter::{Adapter, Saved, Update, floats, half_pair, matrix_of, not_implemented};
use crate::error::{Error, Result};
use crate::model::{Model, Tensor, Type, limits};
use crate::ops;

pub(super) const ALPHA: &str = "adapter.lora.alpha";
pub(super) const EMBEDDINGS: &str = "token_embd.weight";
const INVOCATION: &str = "adapter.alora.invocation_tokens";

const FUCINA_TARGETS: [(&str, &str); 7] = [
    ("q", "attn_q"),
    ("k", "attn_k"),
    ("v", "attn_v"),
    ("o", "attn_output"),
    ("gate", "ffn_gate"),
    ("up", "ffn_up"),
    ("down", "ffn_down"),
];

/// Whether `model` is an adapter for llama.cpp, in whatever format.
pub(crate) fn is_gguf_adapter(model: &Model) -> bool {
    model.metadata.string("general.type") == Some("adapter")
}

pub(super) fn is_fucina(model: &Model) -> bool {
    model.tensors().iter().filter_map(stem).any(|stem| fucina_target(stem).is_some())
}

pub(super) fn read_gguf(model: &Model, scale: f32) -> Result<Adapter> {
    if model.metadata.string("adapter.type") != Some("lora") {
        return Err(not_implemented("adapter.type", "this is another kind of adapter than LoRA"));
    }
    if model.metadata.get(INVOCATION).is_some() {
        return Err(not_implemented(INVOCATION, "the adapter acts only after certain tokens"));
    }
    // llama.cpp takes a missing or zero alpha for the rank.
    let alpha = stated_alpha(model)?.filter(|&alpha| alpha != 0.0);
    let scale = |rank| Ok(f64::from(scale) * alpha.map_or(1.0, |alpha| alpha / rank as f64));
    let (mut updates, mut stacks) = (Vec::new(), Vec::new());
    for (target, a, b) in pairs(model)? {
        let (a, b) = (floats(a)?, floats(b)?);
        match (&a.shape[..], &b.shape[..]) {
            (&[experts, _, _], &[same, _, _]) if experts == same => {
                limits::EXPERTS.check(experts).map_err(|error| error.in_tensor(target))?;
                stacks.push((target.to_owned(), experts));
                for expert in 0..experts {
                    let factors = (matrix_of(&b, expert)?, matrix_of(&a, expert)?);
                    let update = Update::new(target.into(), factors, scale)?;
                    updates.push(Update { expert: Some(expert), ..update });
                }
            }
            _ if target == EMBEDDINGS => {
                let update = Update::new(target.into(), (a, ops::transpose(&b)?), scale)?;
                updates.push(Update { is_embedding: true, ..update });
            }
            _ => updates.push(Update::new(target.into(), (b, a), scale)?),
        }
    }
    // llama.cpp's converter carries saved norms over, although its own merge passes them by.
    let whole = model.tensors().iter().filter(|tensor| stem(tensor).is_none()).map(|tensor| {
        Ok(Saved { target: tensor.name().into(), tensor: floats(tensor)?, is_own_copy: true })
    });
    Ok(Adapter {
        is_gguf: true,
        architecture: model.metadata.string("general.architecture").map(str::to_owned),
        stacks,
        updates,
        saved: whole.collect::<Result<_>>()?,
        ..Adapter::default()
    })
}

/// Entries that are no half of a pair are the trainer's own, and are ignored as Fucina ignores them.
pub(super) fn read_fucina(model: &Model, scale: f32) -> Result<Adapter> {
    let mut adapter = Adapter { is_gguf: true, ..Adapter::default() };
    let pairs = pairs(model)?;
    if pairs.is_empty() {
        return Ok(adapter);
    }
    let alpha = fucina_alpha(model)?;
    for (stem, a, b) in pairs {
        if let Some(factor) = [a, b].into_iter().find(|factor| factor.dtype != Type::F32) {
            let message = format!("Fucina's adapters are f32, not {}", factor.dtype);
            return Err(Error::malformed("lora.type", message).in_tensor(&factor.name));
        }
        let target = fucina_target(stem).ok_or_else(|| {
            let message = "it is not layers.N.T.lora_a, with T one of q, k, v, o, gate, up, down";
            Error::malformed("lora.target", message).in_tensor(&a.name)
        })?;
        let scale = |rank| Ok(f64::from(scale) * f64::from(alpha as f32 / rank as f32));
        let update = Update::new(target, (floats(b)?, floats(a)?), scale)?;
        if update.shape().iter().any(|&axis| axis < update.rank()) {
            let message = format!("rank {} is too high for {:?}", update.rank(), update.shape());
            return Err(Error::malformed("lora.shape", message).in_tensor(&a.name));
        }
        adapter.updates.push(update);
    }
    Ok(adapter)
}

fn fucina_target(stem: &str) -> Option<String> {
    let (layer, module) = stem.strip_prefix("layers.")?.split_once('.')?;
    let (_, name) = FUCINA_TARGETS.iter().find(|row| row.0 == module)?;
    Some(format!("blk.{}.{name}.weight", layer.parse::<u32>().ok()?))
}

fn fucina_alpha(model: &Model) -> Result<f64> {
    if let Some(alpha) = stated_alpha(model)? {
        return Ok(alpha);
    }
    let state = model.side_file("trainer_state.json").map(|file| file.json::<serde_json::Value>());
    state.transpose()?.and_then(|state| state["lora_alpha"].as_f64()).ok_or_else(|| {
        let hint = "name the checkpoint folder, whose trainer_state.json has lora_alpha";
        Error::malformed("lora.config", "the adapter does not say its alpha").with_hint(hint)
    })
}

pub(super) fn stated_alpha(model: &Model) -> Result<Option<f64>> {
    let Some(value) = model.metadata.get(ALPHA) else { return Ok(None) };
    let fault = || Error::malformed("lora.config", "this must be a number").at_key(ALPHA);
    value.as_f64().map(Some).ok_or_else(fault)
}

fn stem(tensor: &Tensor) -> Option<&str> {
    tensor.name.strip_suffix(".lora_a").or(tensor.name.strip_suffix(".lora_b"))
}

/// Each stem with its A and its B.
pub(super) fn pairs(model: &Model) -> Result<Vec<(&str, &Tensor, &Tensor)>> {
    let (mut pairs, mut faults) = (Vec::new(), Vec::new());
    for (tensor, stem) in model.tensors().iter().filter_map(|tensor| Some((tensor, stem(tensor)?)))
    {
        match [".lora_a", ".lora_b"].map(|half| model.get(&format!("{stem}{half}"))) {
            [Some(a), Some(b)] if a.name == tensor.name => pairs.push((stem, a, b)),
            [Some(_), Some(_)] => {}
            [None, _] => faults.push(half_pair(tensor, ".lora_a")),
            [_, None] => faults.push(half_pair(tensor, ".lora_b")),
        }
    }
    Error::all(faults, "tensors lack the other matrix of their LoRA pair")?;
    Ok(pairs)
}
