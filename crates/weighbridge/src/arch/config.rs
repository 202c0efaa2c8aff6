//! One component's settings, and the sizes that follow from them.

use serde_json::Value as Json;

use crate::error::{Error, Result};
use crate::model::limits::{self, Limit};
use crate::model::{Settings, SideFile, Tensor, bad_setting};

/// Values of `layer_types`.
pub(crate) const FULL: &str = "full_attention";
pub(crate) const SLIDING: &str = "sliding_attention";

/// The length that stands for [`Dim::Any`]. No setting gives it.
const ANY: u64 = 0;

/// A config as transformers would see it, with every setting under its usual name.
#[derive(Clone)]
pub(crate) struct Config {
    pub settings: Settings,
    /// What the config's class assumes for a field that is left out.
    pub defaults: Settings,
    /// How many MTP (multi-token prediction) layers follow the model's own in the GGUF.
    pub mtp_layers: u64,
}

/// The length of an axis, in the config's terms.
#[derive(Clone, Copy)]
pub(crate) enum Dim {
    Vocabulary,
    Positions,
    Hidden,
    Heads,
    HeadSize,
    /// The part of a head that a partial RoPE rotates.
    Rotary,
    Query,
    KeyValue,
    FeedForward,
    Experts,
    ExpertFeedForward,
    Constant(u64),
    /// Whatever length the tensor has, for sizes that no config states. Only a rule without
    /// operations, or with custom code, can have it.
    Any,
    Setting(&'static str),
    Sum(&'static [Dim]),
    Product(&'static [Dim]),
    /// The first over the second, rounded down.
    Quotient(&'static [Dim; 2]),
    /// A function of the config and the layer.
    Computed(fn(&Config, u64) -> Result<u64>),
}

impl Config {
    pub(crate) fn layers(&self) -> Result<u64> {
        within(limits::LAYERS, self.settings.size("num_hidden_layers")?)
    }

    /// The layers of the GGUF, MTP layers included.
    pub(crate) fn blocks(&self) -> Result<u64> {
        Ok(self.layers()? + self.mtp_layers)
    }

    /// Whether `layer` has full attention and not the `other` kind. Without `layer_types`, every
    /// `period`-th has.
    pub(crate) fn attends_fully(&self, layer: u64, other: &str, period: u64) -> Result<bool> {
        let Some(list) = self.settings.get("layer_types") else {
            return Ok((layer + 1).is_multiple_of(period));
        };
        let layers = self.layers()?;
        let list = list.as_array().filter(|list| list.len() as u64 == layers);
        match list.and_then(|list| list.get(layer as usize)?.as_str()) {
            Some(kind) if kind == FULL || kind == other => Ok(kind == FULL),
            _ => {
                let problem =
                    format!("this must name {FULL} or {other} for each of {layers} layers");
                Err(bad_setting("layer_types", problem))
            }
        }
    }

    /// The entry for `layer` of a list with one for each layer. MTP layers may have entries too.
    pub(crate) fn of_layer(&self, name: &str, layer: u64) -> Result<&Json> {
        let entry = self.settings.get(name).and_then(|list| list.get(layer as usize));
        entry.ok_or_else(|| bad_setting(name, format!("this list has no entry for layer {layer}")))
    }

    /// What `value` gives for each layer of the GGUF.
    pub(crate) fn each_layer<T>(&self, value: impl Fn(u64) -> Result<T>) -> Result<Vec<T>> {
        (0..self.blocks()?).map(value).collect()
    }

    /// Gives a list that the config leaves out the entries that transformers derives.
    pub(crate) fn default_list<T: Into<Json>>(
        &mut self,
        name: &str,
        entry: impl Fn(&Self, u64) -> Result<T>,
    ) -> Result<()> {
        if self.settings.get(name).is_none() {
            self.settings.set(name, self.each_layer(|layer| entry(self, layer))?);
        }
        Ok(())
    }

    pub(crate) fn key_value_heads(&self) -> Result<u64> {
        self.settings.size_or("num_key_value_heads", self.dim(Dim::Heads)?)
    }

    /// Whether the class is a bare body, such as `Qwen3Model`, which is saved without a head.
    pub(crate) fn is_headless(&self) -> bool {
        let class = self.settings.get("architectures").and_then(|list| list.get(0)?.as_str());
        class.is_some_and(|class| class.ends_with("Model") && !class.contains("LMHead"))
    }

    /// RoPE's settings in either layout of the config, for the layers with full attention.
    pub(crate) fn rope(&self) -> Settings {
        let mut rope = self.settings.object("rope_parameters").unwrap_or_default();
        rope = rope.object(FULL).unwrap_or(rope);
        let scaling = self.settings.object("rope_scaling").unwrap_or_default();
        if let Some(kind) = scaling.get("type") {
            rope.set("rope_type", kind.clone());
        }
        rope.0.extend(scaling.0);
        for name in ["rope_theta", "partial_rotary_factor"] {
            if let (None, Some(value)) = (rope.get(name), self.settings.get(name)) {
                rope.set(name, value.clone());
            }
        }
        rope
    }

    pub(crate) fn rotary_share(&self) -> Result<f64> {
        Ok(self.rope().real("partial_rotary_factor")?.unwrap_or(1.0))
    }

    pub(crate) fn dim(&self, dim: Dim) -> Result<u64> {
        self.dim_in_layer(dim, 0)
    }

    pub(super) fn dims(&self, dims: &[Dim], layer: u64) -> Result<Vec<u64>> {
        dims.iter().map(|&dim| self.dim_in_layer(dim, layer)).collect()
    }

    pub(crate) fn dim_in_layer(&self, dim: Dim, layer: u64) -> Result<u64> {
        let settings = &self.settings;
        // Each size is below 2^32, so a product of two fits.
        Ok(match dim {
            Dim::Vocabulary => settings.size("vocab_size")?,
            Dim::Positions => settings.size("max_position_embeddings")?,
            Dim::Hidden => settings.size("hidden_size")?,
            Dim::Heads => settings.size("num_attention_heads")?,
            Dim::HeadSize => {
                let share = self.dim(Dim::Hidden)? / self.dim(Dim::Heads)?;
                within(limits::HEAD, settings.size_or("head_dim", share.max(1))?)?
            }
            Dim::Rotary => {
                (self.dim(Dim::HeadSize)? as f64 * self.rotary_share()?.clamp(0.0, 1.0)) as u64
            }
            Dim::Query => self.dim(Dim::Heads)? * self.dim(Dim::HeadSize)?,
            Dim::KeyValue => self.key_value_heads()? * self.dim(Dim::HeadSize)?,
            Dim::FeedForward => {
                settings.size_or("intermediate_size", 4 * self.dim(Dim::Hidden)?)?
            }
            Dim::Experts => within(limits::EXPERTS, settings.size("num_local_experts")?)?,
            Dim::ExpertFeedForward => {
                settings.size_or("moe_intermediate_size", self.dim(Dim::FeedForward)?)?
            }
            Dim::Constant(len) => len,
            Dim::Any => ANY,
            Dim::Quotient(pair) => {
                let pair = self.dims(pair, layer)?;
                (pair[0] / pair[1].max(1)).max(1)
            }
            Dim::Setting(name) => settings.size(name)?,
            Dim::Sum(terms) => self.dims(terms, layer)?.into_iter().fold(0, u64::saturating_add),
            Dim::Product(all) => self.dims(all, layer)?.into_iter().fold(1, u64::saturating_mul),
            Dim::Computed(len) => len(self, layer)?,
        })
    }
}

/// For sizes that size memory too. The weights are no check on them, since a broadcast or
/// compressed tensor can have any shape.
fn within(limit: Limit, size: u64) -> Result<u64> {
    limit.check(size).map(|()| size).map_err(|error| error.in_file(SideFile::CONFIG))
}

pub(super) fn check_shape(tensor: &Tensor, expected: &[u64]) -> Result<()> {
    let fits = |(&len, &expected)| len == expected || expected == ANY;
    if tensor.shape.len() == expected.len() && tensor.shape.iter().zip(expected).all(fits) {
        return Ok(());
    }
    let message = format!("its shape is {:?}, but the settings give {expected:?}", tensor.shape);
    Err(Error::malformed("arch.shape", message).in_tensor(&tensor.name))
}
