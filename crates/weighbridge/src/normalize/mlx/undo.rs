//! From mlx-lm's layout to that of the published checkpoint.
//!
//! Each change is told by names and shapes, as mlx-lm itself tells them.

use serde_json::Value as Json;

use super::config::name_as_text_model;
use super::experts::side_by_side;
use super::{
    MlxLayout, Root, ends_with_any, is_convolution, is_of_tower, is_quantized_mlx, leave_out,
    shifted, unknown_layout,
};
use crate::error::Result;
use crate::model::{Model, Tensor};
use crate::normalize::{model_type, rewrite};
use crate::{ops, schemes};

/// Quantized weights are decoded first, since their groups run along the axes that MLX has last.
pub(in crate::normalize) fn undo(model: &mut Model, config: &mut Json) -> Result<()> {
    let own_type = config["model_type"].as_str().unwrap_or_default();
    let layout =
        MlxLayout::of(own_type).or_else(|| MlxLayout::of(own_type.trim_end_matches("_text")));
    let is_quantized = is_quantized_mlx(model);
    if is_quantized {
        layout.ok_or_else(|| {
            unknown_layout(config).with_hint("start from the checkpoint that it was made from")
        })?;
        let is_wrapper = config["text_config"].is_object() || own_type.ends_with("_vl");
        if is_wrapper && !model.tensors().iter().any(|it| is_of_tower(&it.name)) {
            model.notes.push(
                "this MLX model has only the text model of a multimodal one, so no output of it \
                 takes images or audio",
            );
        }
        // mlx-vlm keeps them, with changes of its own.
        leave_out(model, "the towers, whose layout in MLX is not known", is_of_tower)?;
        *model = schemes::joined(std::mem::take(model))?;
        schemes::remove_settings_from(config);
    }
    let Some(layout) = layout.or_else(|| MlxLayout::of(model_type(config))) else { return Ok(()) };

    let any = |holds: &dyn Fn(&Tensor) -> bool| model.tensors().iter().any(holds);
    let has_turned_convolutions = any(&is_turned_convolution);
    // nanoGPT has GPT-2's matrices this way round too. Codes are turned when they are decoded, and
    // bitsandbytes may keep its own as one column of floats.
    let has_turned_matrices = any(&|tensor| {
        layout.transposed.first().is_some_and(|end| tensor.name.ends_with(end))
            && tensor.dtype.is_float()
            && tensor.dtype.bits() >= Some(16)
            && matches!(tensor.shape[..], [outputs, inputs @ 2..=u64::MAX] if outputs > inputs)
    });
    let is_changed = |tensor: &Tensor| {
        layout.experts.is_some_and(|experts| experts.parse(&tensor.name).is_some())
            || layout.renames.iter().any(|(_, piece)| tensor.name.contains(piece))
            || (layout.splits_latent && tensor.name.ends_with(".embed_q.weight"))
    };
    if !(is_quantized || has_turned_convolutions || has_turned_matrices || any(&is_changed)) {
        return Ok(());
    }
    name_as_text_model(config);
    if model.metadata.string("format") == Some("mlx") {
        model.metadata.set("format", "pt");
    }
    rewrite(model, |tensor, stored| {
        let ends = |ends| ends_with_any(&tensor.name, ends);
        let unstacked = layout.experts.map(|experts| experts.unstacked(tensor, stored));
        let changed = match (unstacked.transpose()?.flatten(), &tensor.shape[..]) {
            (Some(tensors), _) => tensors,
            (_, [_]) if has_turned_convolutions && ends(layout.shifted_norms) => {
                vec![shifted(tensor, -1.0)?]
            }
            (_, &[channels, width, _]) if is_turned_convolution(tensor) => {
                vec![tensor.reshaped(&[channels, 1, width])?]
            }
            (_, [_, _]) if has_turned_matrices && ends(layout.transposed) => {
                vec![ops::transpose(&*tensor.unstrided()?)?]
            }
            (_, [_, _, _]) if ends(&[".embed_q.weight"]) => vec![latent_expansion(tensor, stored)?],
            _ if ends(&[".unembed_out.weight"]) => {
                stored.tensor(&tensor.name.replace(".unembed_out.", ".embed_q."))?;
                Vec::new()
            }
            _ => vec![tensor.clone()],
        };
        let renamed =
            |tensor: Tensor| tensor.renamed(&published_name(layout, &tensor.name, config));
        Ok(Vec::from_iter(changed.into_iter().map(renamed)))
    })
}

fn is_turned_convolution(tensor: &Tensor) -> bool {
    is_convolution(tensor) && matches!(tensor.shape[..], [_, (2..), 1])
}

fn published_name(layout: MlxLayout, name: &str, config: &Json) -> String {
    let name = layout.renames.iter().fold(name.to_owned(), |name, it| name.replace(it.1, it.0));
    let is_multimodal = ["text_config", "vision_config"].iter().any(|key| config[key].is_object());
    let (from, to) = match layout.root {
        Root::Model(_) if name.starts_with("model.embed_out.") => ("model.", ""),
        Root::Model(own) => ("model.", own),
        _ if name.starts_with("language_model.lm_head.") => ("language_model.", ""),
        _ if is_multimodal => ("language_model.model.", "model.language_model."),
        _ => ("language_model.model.", "model."),
    };
    name.strip_prefix(from).map_or_else(|| name.clone(), |rest| format!("{to}{rest}"))
}

fn latent_expansion(keys: &Tensor, stored: &Model) -> Result<Tensor> {
    let values = stored.tensor(&keys.name.replace(".embed_q.", ".unembed_out."))?;
    let joined = side_by_side(&ops::transpose(keys)?, values)?;
    let matrix = joined.reshaped(&[joined.shape[0] * joined.shape[1], joined.shape[2]])?;
    Ok(matrix.renamed(&keys.name.replace(".embed_q.", ".kv_b_proj.")))
}
