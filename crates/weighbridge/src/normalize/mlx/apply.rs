//! From a checkpoint of transformers to mlx-lm's layout.

use serde_json::Value as Json;

use super::config::{add_older_names, name_as_wrapper};
use super::experts::misshapen;
use super::{
    Head, MlxLayout, Root, ends_with_any, is_convolution, is_of_tower, leave_out, shifted,
    text_config, text_config_mut, unknown_layout,
};
use crate::error::{Error, Result};
use crate::model::{Model, SideFile, Tensor};
use crate::normalize::{rewrite, set_config};
use crate::ops;

const TIE: &str = "tie_word_embeddings";
const EMBEDDINGS: [&str; 3] = ["embed_tokens.weight", "embeddings.weight", "wte.weight"];
/// Buffers that old checkpoints hold, and that every loader computes.
const BUFFERS: [&str; 5] = [
    "rotary_emb.inv_freq",
    ".attn.bias",
    ".attn.masked_bias",
    ".attention.bias",
    ".attention.masked_bias",
];
/// What a text model's body stands under in the checkpoints of multimodal models, longest first.
const BODIES: [&str; 4] =
    ["model.language_model.model.", "model.language_model.", "language_model.model.", "model."];
/// Where all the tensors of mlx-lm's models are.
const ROOTS: [&str; 4] = ["model.", "backbone.", "lm_head.", "language_model."];

/// A decoded checkpoint as mlx-lm would save it unquantized, but in the types that it has, and the
/// layout that says what mlx-lm casts and quantizes. An unknown model type is refused.
pub(crate) fn to_mlx(model: Model) -> Result<(Model, MlxLayout)> {
    let mut model = crate::normalize::checkpoint(model)?;
    let mut config = model.config()?.filter(Json::is_object).ok_or_else(|| {
        Error::refused("mlx.layout", format!("an MLX model needs a {}", SideFile::CONFIG))
    })?;
    let stored = config.clone();
    name_as_wrapper(&mut config);
    let layout = config["model_type"].as_str().and_then(MlxLayout::of);
    let layout = layout.ok_or_else(|| unknown_layout(&config))?;

    leave_out(&mut model, "what mlx-lm has no use for", |name| {
        is_of_tower(name) || is_unused(name, &config)
    })?;
    rewrite(&mut model, |tensor, _| {
        let name = mlx_name(layout, &tensor.name);
        if !ROOTS.iter().any(|root| name.starts_with(root)) {
            let message = "mlx-lm loads only models that generate text, and has no place for it";
            return Err(Error::refused("mlx.layout", message).in_tensor(&tensor.name));
        }
        Ok([tensor.unstrided()?.renamed(&name)])
    })?;
    rewrite(&mut model, |tensor, stored| {
        let ends = |ends| ends_with_any(&tensor.name, ends);
        let stacked = layout.experts.map(|experts| experts.stacked(tensor, stored));
        Ok(match (stacked.transpose()?.flatten(), &tensor.shape[..]) {
            (Some(stacks), _) => stacks,
            (_, [_]) if ends(layout.shifted_norms) => {
                vec![shifted(tensor, 1.0)?.cast(tensor.dtype)?]
            }
            (_, &[channels, 1, width]) if is_convolution(tensor) => {
                vec![tensor.reshaped(&[channels, width, 1])?]
            }
            (_, [_, _]) if ends(layout.transposed) => vec![ops::transpose(tensor)?],
            _ if layout.splits_latent && ends(&[".kv_b_proj.weight"]) => {
                split_latent(tensor, text_config(&config))?
            }
            _ => vec![tensor.clone()],
        })
    })?;
    settle_head(&mut model, layout, &mut config)?;
    add_older_names(&mut config);
    if config != stored {
        set_config(&mut model, &config);
    }
    Ok((model, layout))
}

fn mlx_name(layout: MlxLayout, name: &str) -> String {
    let own = name.strip_prefix("model.").unwrap_or(name);
    let name = match layout.root {
        // transformers 5 calls Mixtral's block `mlp` in memory, and trainers save that.
        Root::Same if ["mixtral", "minimax_m2"].contains(&layout.model_types) => {
            name.replace(".mlp.", ".block_sparse_moe.")
        }
        Root::Same => name.to_owned(),
        Root::Model(_) if name == "lm_head.weight" && layout.head == Head::Never => name.to_owned(),
        Root::Model(_) if name == "lm_head.weight" => "model.embed_out.weight".to_owned(),
        Root::Model(root) => format!("model.{}", own.strip_prefix(root).unwrap_or(own)),
        Root::LanguageModel if name.ends_with("lm_head.weight") => {
            "language_model.lm_head.weight".to_owned()
        }
        Root::LanguageModel => {
            let rest = BODIES.iter().find_map(|body| name.strip_prefix(body)).unwrap_or(name);
            format!("language_model.model.{rest}")
        }
    };
    layout.renames.iter().fold(name, |name, (own, mlx)| name.replace(own, mlx))
}

/// Buffers, MTP (multi-token prediction) layers, and the keys and values of the layers in which
/// Gemma 4 uses an earlier layer's.
fn is_unused(name: &str, config: &Json) -> bool {
    let count = |key: &str| text_config(config)[key].as_u64();
    let layer = name.split_once("layers.").and_then(|(_, rest)| rest.split_once('.'));
    let is_unused_layer = layer.zip(count("num_hidden_layers")).is_some_and(|(layer, layers)| {
        let Ok(number) = layer.0.parse::<u64>() else { return false };
        let is_shared = ["k_proj", "v_proj", "k_norm"]
            .iter()
            .any(|own| layer.1.strip_prefix("self_attn.").is_some_and(|it| it.starts_with(own)));
        let shared = count("num_kv_shared_layers").filter(|_| is_shared).unwrap_or(0);
        number >= layers.saturating_sub(shared)
    });
    is_unused_layer || ends_with_any(name, &BUFFERS) || name.split('.').any(|word| word == "mtp")
}

fn split_latent(matrix: &Tensor, config: &Json) -> Result<Vec<Tensor>> {
    let sizes = ["num_attention_heads", "qk_nope_head_dim"].map(|key| config[key].as_u64());
    let (&[rows, rank], [Some(heads @ 1..), Some(key_len)]) = (&matrix.shape[..], sizes) else {
        return Err(misshapen(matrix, "cannot be split by what the config says of heads"));
    };
    let stack = matrix.reshaped(&[heads, rows / heads, rank])?;
    let keys = ops::transpose(&stack.slice(&[0..heads, 0..key_len])?)?;
    let values = stack.slice(&[0..heads, key_len..rows / heads])?;
    let named = |tensor: Tensor, own| tensor.renamed(&matrix.name.replace(".kv_b_proj.", own));
    Ok(vec![named(keys, ".embed_q."), named(values, ".unembed_out.")])
}

/// mlx-lm refuses a head that it does not expect, and its defaults are not always transformers'.
fn settle_head(model: &mut Model, layout: MlxLayout, config: &mut Json) -> Result<()> {
    let name = mlx_name(layout, "lm_head.weight");
    let refusal = |message| Error::refused("mlx.layout", message).in_tensor(&name);
    let embeddings = model.tensors().iter().find(|it| ends_with_any(&it.name, &EMBEDDINGS));
    let stated = [&*config, text_config(config)].map(|level| level[TIE].as_bool());
    let Some(head) = model.get(&name) else {
        if stated.contains(&Some(false)) && !stated.contains(&Some(true)) {
            return Err(refusal("the config says that the head is untied, and it is missing"));
        }
        let copy = embeddings.filter(|_| layout.head == Head::Always).map(|it| it.renamed(&name));
        if layout.head == Head::Stated {
            text_config_mut(config)[TIE] = true.into();
        }
        return model.extend(copy.map(Ok));
    };
    // transformers ties two stored matrices only if they are equal, whatever the config says.
    let is_copy = || embeddings.map_or(Ok(false), |it| ops::are_equal(head, it));
    let is_tied = match layout.head {
        Head::Always | Head::Stored => return Ok(()),
        Head::Stated => {
            let is_tied = stated[0].or(stated[1]) == Some(true) && is_copy()?;
            if stated[0] == Some(true) {
                config[TIE] = is_tied.into();
            }
            text_config_mut(config)[TIE] = is_tied.into();
            is_tied
        }
        Head::Never if is_copy()? => true,
        Head::Never => {
            let message = "it is a matrix of its own, and mlx-lm uses the embeddings for it";
            return Err(refusal(message));
        }
    };
    rewrite(model, |tensor, _| Ok((!is_tied || tensor.name() != name).then(|| tensor.clone())))
}
