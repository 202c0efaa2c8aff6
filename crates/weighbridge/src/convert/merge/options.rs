//! What a caller can ask of a merge.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use crate::convert::recipe::conflict;
use crate::error::{Error, Result};
use crate::model::Model;

/// How a [`Merge`] combines the models' tensors. The names and formulas are mergekit's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum MergeMethod {
    /// The weighted mean.
    #[default]
    Linear,
    /// Spherical interpolation between two models, tensor by tensor. The second model's share of
    /// the weights is the position on the arc.
    Slerp,
    /// The base, plus each model's difference from it times that model's weight.
    TaskArithmetic,
}

const METHODS: [(MergeMethod, &str); 3] = [
    (MergeMethod::Linear, "linear"),
    (MergeMethod::Slerp, "slerp"),
    (MergeMethod::TaskArithmetic, "task_arithmetic"),
];

impl FromStr for MergeMethod {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let name = text.to_lowercase().replace('-', "_");
        METHODS.iter().find(|row| row.1 == name).map(|row| row.0).ok_or_else(|| {
            Error::invalid(format!("'{text}' is none of linear, slerp and task_arithmetic"))
        })
    }
}

impl fmt::Display for MergeMethod {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(METHODS.iter().find(|row| row.0 == *self).map_or("", |row| row.1))
    }
}

/// Models to merge with the one that is converted, for
/// [`ConvertOptions::merge`](crate::ConvertOptions::merge). That one comes first, and gives the
/// output its names, types, config and, if it has one, its tokenizer.
///
/// ```no_run
/// use weighbridge::{ConvertOptions, Merge, MergeMethod, Mix};
///
/// let (chat, code) = (weighbridge::open("chat")?, weighbridge::open("code")?);
/// let merge = Merge::new(MergeMethod::Slerp).with(&code).weights([0.7, 0.3]);
/// let options = ConvertOptions::new().merge(merge).quant(Mix::Q4_K_M);
/// weighbridge::convert(&chat, "merged.gguf", &options)?;
/// # Ok::<(), weighbridge::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Merge {
    pub(in crate::convert) method: MergeMethod,
    others: Vec<Model>,
    weights: Option<Vec<f32>>,
    base: Option<Model>,
}

impl Merge {
    /// A merge in which every model has the weight 1.
    pub fn new(method: MergeMethod) -> Self {
        Self { method, others: Vec::new(), weights: None, base: None }
    }

    /// Adds a model. Call it once for each.
    pub fn with(mut self, model: &Model) -> Self {
        self.others.push(model.clone());
        self
    }

    /// One for each model, the converted one first. They are divided by their sum, except in task
    /// arithmetic.
    pub fn weights(self, weights: impl IntoIterator<Item = f32>) -> Self {
        Self { weights: Some(weights.into_iter().collect()), ..self }
    }

    /// The model that the others were fine-tuned from, which task arithmetic needs.
    pub fn base(self, base: &Model) -> Self {
        Self { base: Some(base.clone()), ..self }
    }

    /// All but the first, with the base last.
    pub(in crate::convert) fn models(&self) -> impl Iterator<Item = &Model> {
        self.others.iter().chain(&self.base)
    }

    /// The weights as the method applies them, unless the options do not fit together.
    pub(in crate::convert) fn factors(&self) -> Result<Arc<[f32]>> {
        let (method, count) = (self.method, 1 + self.others.len());
        let is_relative = method == MergeMethod::TaskArithmetic;
        let weights = self.weights.clone().unwrap_or_else(|| vec![1.0; count]);
        let (sum, size) = weights
            .iter()
            .map(|&it| f64::from(it))
            .fold((0.0, 0.0), |(sum, size), it| (sum + it, size + it.abs()));
        let (option, fault) = match &self.base {
            None if is_relative => {
                let error = conflict("method", "task arithmetic needs the models' common base");
                return Err(error.with_option("to name it", "base", "MODEL"));
            }
            Some(_) if !is_relative => {
                ("base", format!("only task_arithmetic has one, not {method}"))
            }
            _ if method == MergeMethod::Slerp && count != 2 => {
                ("method", format!("slerp takes two models, not {count}"))
            }
            None if count < 2 => ("method", "linear takes two models or more".to_owned()),
            _ if weights.len() != count => {
                ("weights", format!("{count} models need {count} weights, not {}", weights.len()))
            }
            _ if !size.is_finite() => ("weights", "each must be a finite number".to_owned()),
            _ if is_relative => return Ok(weights.into()),
            // Weights that cancel leave only their rounding errors.
            _ if sum.abs() <= 1e-6 * size => ("weights", "their sum must not be zero".to_owned()),
            _ => return Ok(weights.iter().map(|&it| (f64::from(it) / sum) as f32).collect()),
        };
        Err(conflict(option, fault))
    }
}
