//! What a caller can ask of a mix. Most options are `llama-quantize`'s, under the same names.

use std::path::{Path, PathBuf};

use super::Mix;
use super::patterns::Patterns;
use crate::error::{Error, Result};
use crate::model::{Type, Value};

/// A [`Mix`] with its options.
///
/// ```
/// use weighbridge::{Mix, Quantization, Type};
///
/// let quantization = Quantization::new(Mix::Q4_K_M)
///     .token_embedding_type(Type::Q8_0)
///     .tensor_type(r"blk\.[01]\.ffn_down", Type::Q8_0)?;
/// # Ok::<(), weighbridge::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Quantization {
    pub(crate) mix: Mix,
    pub(super) pure: bool,
    pub(crate) allow_requantize: bool,
    pub(super) leave_output_tensor: bool,
    pub(super) output_tensor_type: Option<Type>,
    pub(super) token_embedding_type: Option<Type>,
    pub(super) tensor_types: Patterns,
    pub(crate) allows_idle_patterns: bool,
    pub(crate) imatrix: Option<PathBuf>,
    /// Whether that file is from a calibration, and all of it is to be used.
    pub(super) is_calibrated: bool,
    pub(super) include_weights: Vec<String>,
    pub(super) exclude_weights: Vec<String>,
    pub(crate) prune_layers: Vec<u64>,
    pub(crate) keep_split: bool,
    /// What the output pads each tensor to, if the caller has chosen that.
    pub(crate) alignment: u64,
    pub(super) overrides: Vec<(String, Value)>,
    pub(super) group_size: Option<u32>,
}

impl Quantization {
    /// The mix as llama.cpp applies it by default.
    pub fn new(mix: Mix) -> Self {
        Self {
            mix,
            pure: false,
            allow_requantize: false,
            leave_output_tensor: false,
            output_tensor_type: None,
            token_embedding_type: None,
            tensor_types: Patterns::default(),
            allows_idle_patterns: false,
            imatrix: None,
            is_calibrated: false,
            include_weights: Vec::new(),
            exclude_weights: Vec::new(),
            prune_layers: Vec::new(),
            keep_split: false,
            alignment: 0,
            overrides: Vec::new(),
            group_size: None,
        }
    }

    /// Gives every matrix the mix's base type.
    pub fn pure(self, pure: bool) -> Self {
        Self { pure, ..self }
    }

    /// Lets a tensor that is quantized already change its type, which adds a second error to the
    /// first.
    pub fn allow_requantize(self, allow_requantize: bool) -> Self {
        Self { allow_requantize, ..self }
    }

    /// Keeps `output.weight` as it is.
    pub fn leave_output_tensor(self, leave_output_tensor: bool) -> Self {
        Self { leave_output_tensor, ..self }
    }

    /// The type of `output.weight`, or of the embedding where that serves as the output too.
    pub fn output_tensor_type(self, dtype: Type) -> Self {
        Self { output_tensor_type: Some(dtype), ..self }
    }

    /// The type of `token_embd.weight`.
    pub fn token_embedding_type(self, dtype: Type) -> Self {
        Self { token_embedding_type: Some(dtype), ..self }
    }

    /// The type of the matrices in whose names the regular expression `pattern` is found, in any
    /// letter case. Of several patterns that match, the one given first wins. A pattern that
    /// matches no such matrix is refused.
    pub fn tensor_type(mut self, pattern: &str, dtype: Type) -> Result<Self> {
        self.tensor_types.push(pattern, dtype)?;
        Ok(self)
    }

    /// Spends precision as this importance matrix from `llama-imatrix` says, in either of its
    /// formats.
    pub fn imatrix(self, path: impl AsRef<Path>) -> Self {
        Self { imatrix: Some(path.as_ref().to_owned()), is_calibrated: false, ..self }
    }

    /// Takes the statistics that `weigh calibrate` wrote, in place of an importance matrix. The
    /// encoders then feed errors back, and a size is shared out by measured sensitivities.
    pub fn calibration(self, path: impl AsRef<Path>) -> Self {
        Self { is_calibrated: true, ..self.imatrix(path) }
    }

    /// Uses the importance matrix only for tensors whose names hold `text`, or another text given
    /// this way.
    pub fn include_weights(mut self, text: &str) -> Self {
        self.include_weights.push(text.to_owned());
        self
    }

    /// Does not use the importance matrix for tensors whose names hold `text`.
    pub fn exclude_weights(mut self, text: &str) -> Self {
        self.exclude_weights.push(text.to_owned());
        self
    }

    /// Leaves these layers out and renumbers the rest.
    pub fn prune_layers(mut self, layers: impl IntoIterator<Item = u64>) -> Self {
        self.prune_layers.extend(layers);
        self.prune_layers.sort_unstable();
        self.prune_layers.dedup();
        self
    }

    /// Splits the output as the source is split, with the same tensors in each part.
    pub fn keep_split(self, keep_split: bool) -> Self {
        Self { keep_split, ..self }
    }

    /// Sets a key of the output. The mix's rules see the new value.
    pub fn override_kv(mut self, key: &str, value: impl Into<Value>) -> Self {
        self.overrides.push((key.to_owned(), value.into()));
        self
    }

    /// How many weights share a scale: 32, 64 or 128. It is 64 by default for [`Mix::MLX_2BIT`] to
    /// [`Mix::MLX_8BIT`], and 128 for [`Mix::W4A16`]. No other mix has a choice.
    pub fn group_size(self, weights: u32) -> Self {
        Self { group_size: Some(weights), ..self }
    }

    pub(crate) fn check(&self, mixes: &[Mix]) -> Result<()> {
        let names_types = self.tensor_types.len() > 0
            || self.output_tensor_type.or(self.token_embedding_type).is_some();
        let (option, fault) =
            match (self.include_weights.is_empty(), self.exclude_weights.is_empty()) {
                (false, false) => {
                    ("exclude_weights", "weights can be included or excluded, but not both")
                }
                (false, _) if self.imatrix.is_none() => {
                    ("include_weights", "it needs an importance matrix")
                }
                (_, false) if self.imatrix.is_none() => {
                    ("exclude_weights", "it needs an importance matrix")
                }
                _ if self.leave_output_tensor && self.output_tensor_type.is_some() => (
                    "output_tensor_type",
                    "the output tensor cannot both get a type and be left as it is",
                ),
                _ if self.pure && mixes.iter().any(|mix| mix.budget().is_some()) => (
                    "pure",
                    "a target size chooses a type for each tensor, so there is no single \
                     type to use",
                ),
                _ if self.overrides.iter().any(|(key, _)| key.is_empty()) => {
                    ("override_kv", "a key needs a name")
                }
                _ if names_types && mixes.iter().all(|mix| mix.recipe().base.is_none()) => {
                    ("quant", "a copy changes no tensor's type, so none can be named")
                }
                _ => return Ok(()),
            };
        Err(Error::invalid(fault).with_rule("mix.options").about_option(option))
    }

    /// Whether the importance matrix's entry for `name` is to be used.
    pub(super) fn weighs(&self, name: &str) -> bool {
        let holds = |texts: &[String]| texts.iter().any(|text| name.contains(text));
        (self.include_weights.is_empty() || holds(&self.include_weights))
            && !holds(&self.exclude_weights)
    }

    pub(super) fn type_by_pattern(&self, name: &str) -> Option<Type> {
        self.tensor_types.type_of(name)
    }
}

impl From<Mix> for Quantization {
    fn from(mix: Mix) -> Self {
        Self::new(mix)
    }
}
