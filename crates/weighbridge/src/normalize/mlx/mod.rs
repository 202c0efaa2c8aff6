//! mlx-lm's layouts: the changes that it makes to a model's weights as it loads them, in each
//! family's `sanitize`, and so saves too. One table serves both directions.

mod apply;
mod config;
mod experts;
mod table;
mod undo;

use serde_json::Value as Json;

pub(crate) use self::apply::to_mlx;
use self::experts::Experts;
pub(super) use self::undo::undo;
use crate::decode::Values;
use crate::error::{Error, Result};
use crate::model::{Model, Tensor, abridged};

/// The modules of a multimodal model beside its text model, under `model.` or on their own.
const TOWERS: [&str; 7] = [
    "visual.",
    "vision_tower.",
    "vision_embedder.",
    "multi_modal_projector.",
    "audio_tower.",
    "embed_audio.",
    "embed_vision.",
];

/// How mlx-lm holds the models of some types, and what it quantizes.
#[derive(Clone, Copy)]
pub(crate) struct MlxLayout {
    /// Separated by spaces.
    model_types: &'static str,
    root: Root,
    head: Head,
    experts: Option<Experts>,
    /// Pieces of names in transformers, and what mlx-lm has in their place.
    renames: &'static [(&'static str, &'static str)],
    /// The ends of the names of norms that multiply by one plus their weight. mlx-lm stores the sum.
    shifted_norms: &'static [&'static str],
    /// The ends of the names of matrices that transformers has as `[in, out]`.
    transposed: &'static [&'static str],
    /// Whether MLA's `kv_b_proj` is split into each head's transposed key and its value.
    splits_latent: bool,
    /// The ends of the paths of matrices that are bare arrays, which mlx-lm cannot quantize.
    bare: &'static [&'static str],
    /// The ends of the paths that `quant_predicate` gives 8 bits.
    eight_bits: &'static [&'static str],
    /// The ends of the names that `cast_predicate` leaves in their stored type.
    uncast: &'static [&'static str],
}

/// Where the text model's tensors are.
#[derive(Clone, Copy, PartialEq)]
enum Root {
    Same,
    /// Under `language_model.`, and without the towers of a multimodal model.
    LanguageModel,
    /// Under `model.`, where transformers has this.
    Model(&'static str),
}

/// What decides whether mlx-lm expects an `lm_head`.
#[derive(Clone, Copy, PartialEq)]
enum Head {
    /// The config's `tie_word_embeddings`.
    Stated,
    /// Whether the checkpoint has one.
    Stored,
    Always,
    Never,
}

/// What mlx-lm's `quantize_model` does with a tensor whose rows divide into groups.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum MlxModule {
    Plain,
    Quantized,
    /// Affine with these settings, whatever is asked for. The config lists them by path.
    Fixed {
        group_size: u64,
        bits: u32,
    },
}

impl MlxLayout {
    /// `tensor` has its name in this layout.
    pub(crate) fn module(self, tensor: &Tensor) -> MlxModule {
        let is_matrix = tensor.shape.len() >= 2 && !is_convolution(tensor);
        match tensor.name.strip_suffix(".weight").filter(|_| is_matrix) {
            Some(path) if ends_with_any(path, self.bare) => MlxModule::Plain,
            Some(path) if ends_with_any(path, self.eight_bits) => {
                MlxModule::Fixed { group_size: 64, bits: 8 }
            }
            Some(_) => MlxModule::Quantized,
            None => MlxModule::Plain,
        }
    }

    /// Whether mlx-lm leaves this tensor out when it casts a model to its config's type.
    pub(crate) fn keeps_type(self, name: &str) -> bool {
        ends_with_any(name, self.uncast)
    }

    fn of(model_type: &str) -> Option<Self> {
        let lists = |layout: &&Self| layout.model_types.split(' ').any(|own| own == model_type);
        table::LAYOUTS.iter().find(lists).copied()
    }
}

/// Whether `model` holds weights that mlx-lm has quantized.
pub(crate) fn is_quantized_mlx(model: &Model) -> bool {
    model.tensors().iter().any(|tensor| crate::schemes::is_mlx_weight(model, tensor))
}

fn unknown_layout(config: &Json) -> Error {
    let model_type = config["model_type"].as_str().unwrap_or_default();
    let message = format!("MLX's layout for the model type '{model_type:.80}' is not known");
    Error::unsupported("mlx.layout", message)
}

fn text_config(config: &Json) -> &Json {
    Some(&config["text_config"]).filter(|inner| inner.is_object()).unwrap_or(config)
}

pub(crate) fn text_config_mut(config: &mut Json) -> &mut Json {
    if config["text_config"].is_object() { &mut config["text_config"] } else { config }
}

fn ends_with_any(name: &str, ends: &[&str]) -> bool {
    ends.iter().any(|end| name.ends_with(end))
}

/// A depthwise convolution is `[channels, 1, width]` in PyTorch and `[channels, width, 1]` in MLX.
fn is_convolution(tensor: &Tensor) -> bool {
    tensor.shape.len() == 3 && ends_with_any(&tensor.name, &[".conv1d.weight", ".conv.weight"])
}

/// `tensor` plus `shift`, as `f32`.
fn shifted(tensor: &Tensor, shift: f32) -> Result<Tensor> {
    let add = move |_, values: &mut [f32]| values.iter_mut().for_each(|value| *value += shift);
    Ok(tensor.with_data(Values::of(tensor)?.map(add).into_part()?))
}

fn is_of_tower(name: &str) -> bool {
    TOWERS.iter().any(|tower| name.strip_prefix("model.").unwrap_or(name).starts_with(tower))
}

/// Takes the tensors out of `model` for whose names `is_left_out` holds, with a note of `what`.
fn leave_out(model: &mut Model, what: &str, is_left_out: impl Fn(&str) -> bool) -> Result<()> {
    let tensors = model.take_tensors().into_iter();
    let (left_out, kept): (Vec<_>, Vec<_>) = tensors.partition(|it| is_left_out(&it.name));
    if !left_out.is_empty() {
        let names = abridged(&Vec::from_iter(left_out.iter().map(Tensor::name)), "tensors");
        model.notes.push(format!("left out {what}: {names}"));
    }
    model.extend(kept.into_iter().map(Ok))
}
