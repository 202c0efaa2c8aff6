//! What a conversion wrote, or would write.

use std::path::{Path, PathBuf};

use crate::model::{Format, Model, Tensor};
use crate::quant::mix::Fallback;

/// The outcome of a conversion, or its forecast.
#[derive(Clone, Debug)]
pub struct Report {
    format: Format,
    /// As fitted to the format.
    pub(super) model: Model,
    files: Vec<(PathBuf, u64)>,
    pub(super) fallbacks: Vec<Fallback>,
    /// How many tensors each file takes, if the output is split as the source was.
    pub(super) split: Option<Vec<usize>>,
    /// The relative error of each tensor, if it was measured.
    pub(super) errors: Option<Vec<f64>>,
    is_exact: bool,
    pub(super) notes: Vec<String>,
}

impl Report {
    /// The output's format.
    pub fn format(&self) -> Format {
        self.format
    }

    /// The tensors as they are stored in the output.
    pub fn tensors(&self) -> &[Tensor] {
        self.model.tensors()
    }

    /// Each file with its size. A stream is the one file `-`.
    pub fn files(&self) -> impl Iterator<Item = (&Path, u64)> {
        self.files.iter().map(|(path, len)| (path.as_path(), *len))
    }

    /// The size of all files together.
    pub fn byte_len(&self) -> u64 {
        self.files().fold(0, |sum, (_, len)| sum.saturating_add(len))
    }

    /// The tensors whose rows could not take the type that their mix wanted.
    pub fn fallbacks(&self) -> &[Fallback] {
        &self.fallbacks
    }

    /// For each of the [`tensors`](Self::tensors), the length of its error over the length of its
    /// values, with each column weighted by the importance matrix if that has an entry. Only
    /// [`SetPlan::run`](super::SetPlan::run) measures this.
    pub fn tensor_errors(&self) -> Option<&[f64]> {
        self.errors.as_deref()
    }

    /// The root mean square of the [`tensor_errors`](Self::tensor_errors), in which each tensor
    /// counts by its number of weights.
    pub fn relative_error(&self) -> Option<f64> {
        let counts = self.tensors().iter().map(|tensor| tensor.elements() as f64);
        let squares = counts.clone().zip(self.tensor_errors()?).map(|(n, error)| n * error * error);
        Some((squares.fold(0.0, |sum, x| sum + x) / counts.sum::<f64>().max(1.0)).sqrt())
    }

    /// Whether the sizes are exact. Those of a forecast are upper bounds where they depend on the
    /// content, as in a `.zt`.
    pub fn is_exact(&self) -> bool {
        self.is_exact
    }

    /// Warnings, and what was left out. The text may quote the input: [`escape`](crate::escape) it
    /// for a terminal.
    pub fn notes(&self) -> &[String] {
        &self.notes
    }

    pub(super) fn new(format: Format, model: Model) -> Self {
        Self {
            format,
            notes: model.notes().to_vec(),
            model,
            files: Vec::new(),
            fallbacks: Vec::new(),
            split: None,
            errors: None,
            is_exact: true,
        }
    }

    pub(super) fn set_files(
        &mut self,
        files: impl IntoIterator<Item = (PathBuf, u64)>,
        is_exact: bool,
    ) {
        self.files = files.into_iter().collect();
        self.files.sort();
        self.is_exact = is_exact;
    }

    /// Adds what came to light while the data was produced.
    pub(super) fn add_findings(&mut self) {
        self.notes.extend(self.model.notes.findings());
    }
}
