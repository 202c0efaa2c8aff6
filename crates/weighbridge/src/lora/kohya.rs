//! The LoRAs of image and video models, as kohya's scripts and ComfyUI save them: one file, with
//! each module's alpha as a tensor.

use indexmap::IndexMap;

use super::adapter::{Adapter, Update, floats, half_pair};
use crate::error::{Error, Result};
use crate::model::{Model, Tensor, Type};

/// The ends of the names of a module's down projection, its up projection and its alpha.
const PIECES: [&[&str]; 3] = [
    &[".lora_down.weight", ".lora.down.weight", ".lora_A.weight"],
    &[".lora_up.weight", ".lora.up.weight", ".lora_B.weight"],
    &[".alpha"],
];
/// ComfyUI's differences to whole vectors, and the parameter that each is added to.
const DIFFERENCES: [(&str, &str); 2] = [(".diff", "weight"), (".diff_b", "bias")];
/// What these adapters put before a module's path, with underscores for dots.
const DENOISER: [&str; 4] = ["lora_unet_", "lora_transformer_", "diffusion_model_", "unet_"];
const TEXT_ENCODER: [&str; 3] = ["lora_te", "text_encoder", "lora_prior_te"];

/// A pair with PEFT's endings counts only with a sign that no config holds its alpha.
pub(super) fn is_kohya(model: &Model) -> bool {
    model.tensors().iter().map(Tensor::name).any(|name| {
        [PIECES[0][0], PIECES[0][1], ".alpha"].iter().any(|end| name.ends_with(end))
            || name.starts_with("diffusion_model.")
            || name.starts_with("lora_unet_")
    })
}

/// Without an alpha, a pair's scale is 1.
pub(super) fn read(model: &Model, scale: f32) -> Result<Adapter> {
    let mut adapter = Adapter { is_flat: true, ..Adapter::default() };
    let (mut modules, mut faults) = (IndexMap::<_, [Option<&Tensor>; 3]>::new(), Vec::new());
    for tensor in model.tensors() {
        let before = |end: &&str| tensor.name.strip_suffix(end);
        let piece =
            (0..).zip(PIECES).find_map(|(at, ends)| Some((at, ends.iter().find_map(before)?)));
        let vector = DIFFERENCES.iter().find_map(|(end, leaf)| Some((before(end)?, leaf)));
        match (piece, vector, &tensor.shape[..]) {
            (Some((at, module)), ..) if modules.entry(module).or_default()[at].is_none() => {
                modules[module][at] = Some(tensor);
            }
            (_, Some((module, leaf)), &[len]) => {
                let one = Tensor::new(&tensor.name, Type::F32, &[1, 1], 1_f32.to_le_bytes())?;
                let factors = (floats(tensor)?.reshaped(&[len, 1])?, one);
                let target = format!("{module}.{leaf}");
                adapter.updates.push(Update::new(target, factors, |_| Ok(scale.into()))?);
            }
            _ => {
                let message = "of kohya's and ComfyUI's kinds, only plain LoRA pairs are merged";
                faults.push(Error::unsupported("lora.tensor", message).in_tensor(&tensor.name));
            }
        }
    }
    Error::all(faults, "tensors of the adapter cannot be used")?;
    for (module, pieces) in modules {
        let (down, up, alpha) = match pieces {
            [Some(down), Some(up), alpha] => (down, up, alpha),
            [Some(down), ..] => return Err(half_pair(down, "lora_up")),
            [_, Some(other), _] | [.., Some(other)] => return Err(half_pair(other, "lora_down")),
            _ => continue,
        };
        let alpha = alpha.map(|alpha| alpha.reshaped(&[1])?.to_f32()).transpose()?;
        let own = |rank| alpha.map_or(1.0, |alpha| f64::from(alpha[0]) / rank as f64);
        let scale = |rank| Ok(f64::from(scale) * own(rank));
        let factors = (as_matrix(&floats(up)?)?, as_matrix(&floats(down)?)?);
        adapter.updates.push(Update::new(format!("{module}.weight"), factors, scale)?);
    }
    Ok(adapter)
}

/// A convolution's kernel counts as more inputs.
pub(super) fn as_matrix(tensor: &Tensor) -> Result<Tensor> {
    match tensor.shape.split_first() {
        Some((&rows, inner)) if inner.len() != 1 => {
            floats(tensor)?.reshaped(&[rows, inner.iter().product()])
        }
        _ => Ok(tensor.clone()),
    }
}

/// Whether a target of such an adapter lies in a text encoder.
pub(super) fn is_in_text_encoder(target: &str) -> bool {
    TEXT_ENCODER.iter().any(|start| target.starts_with(start))
}

/// A target's or a base tensor's name from the root of its denoiser or text encoder on, with
/// underscores for dots.
pub(super) fn flat_name(name: &str) -> String {
    let flat = name.replace('.', "_");
    let flat = flat.strip_prefix("model_diffusion_model_").unwrap_or(&flat);
    let in_denoiser = DENOISER.iter().find_map(|start| flat.strip_prefix(start));
    let root = ["text_model_", "encoder_block_"].iter().find_map(|root| flat.find(root));
    in_denoiser.unwrap_or(&flat[root.unwrap_or(0)..]).to_owned()
}
