//! What a conversion wrote, or would write.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use super::plan::Target;
use crate::exec::{Task, WrittenFile};
use crate::format::Output;
use crate::model::{Format, Model, PartIdentity, Tensor};
use crate::quant::mix::Fallback;
use crate::store::Destination;

/// The outcome of a conversion, or its forecast.
#[derive(Clone, Debug)]
pub struct Report {
    format: Format,
    /// As fitted to the format.
    pub(super) model: Model,
    pub(super) files: Vec<(PathBuf, u64)>,
    pub(super) release: Vec<(PathBuf, u64)>,
    fallbacks: Vec<Fallback>,
    /// The relative error of each tensor, if it was measured.
    errors: Option<Vec<f64>>,
    is_exact: bool,
    pub(super) notes: Vec<String>,
    pub(super) projector: Option<Box<Report>>,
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

    /// The files that accompany a [release](super::ConvertOptions::release), which are not among
    /// [`files`](Self::files). Of a set's reports, the first has them. A worker writes none.
    pub fn release_files(&self) -> impl Iterator<Item = (&Path, u64)> {
        self.release.iter().map(|(path, len)| (path.as_path(), *len))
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
    /// values, with each column weighted by the importance matrix if that has an entry. It is measured
    /// by a run that writes every shard of a set, or of a lone mix with
    /// [`measure_error`](super::ConvertOptions::measure_error).
    pub fn tensor_errors(&self) -> Option<&[f64]> {
        self.errors.as_deref()
    }

    /// The root mean square of the [`tensor_errors`](Self::tensor_errors), in which each tensor
    /// counts by its number of weights.
    pub fn relative_error(&self) -> Option<f64> {
        let counts = self.tensors().iter().map(|tensor| tensor.weights() as f64);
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

    /// The report on a multimodal model's projector, whose file is not among [`files`](Self::files).
    /// Of a set's reports, the first has it.
    pub fn projector(&self) -> Option<&Report> {
        self.projector.as_deref()
    }

    /// What writing `outputs`, which hold the fitted `model`, would give.
    pub(super) fn forecast(
        format: Format,
        model: Model,
        fallbacks: Vec<Fallback>,
        destination: &Destination,
        outputs: &[Output],
    ) -> Self {
        let mut files = Vec::from_iter(
            outputs.iter().map(|it| (destination.path_of(&it.name), it.script.len())),
        );
        files.sort();
        let is_exact = outputs.iter().all(|output| output.script.is_exact());
        let notes = model.notes().to_vec();
        let (release, errors, projector) = Default::default();
        Self { format, model, files, release, fallbacks, errors, is_exact, notes, projector }
    }

    /// What a run with these `tasks` has made of `target`, given what became of each file.
    pub(super) fn of_run(
        target: &Target,
        tasks: &[&Task],
        written: &[WrittenFile],
        errors: Option<&HashMap<PartIdentity, f64>>,
    ) -> Self {
        let mut report = Self { is_exact: true, release: Vec::new(), ..target.forecast.clone() };
        let files = target.outputs.iter().zip(written).zip(tasks);
        let ours = files.filter(|(_, task)| !matches!(task, Task::Elsewhere));
        report.files =
            ours.map(|((it, file), _)| (target.destination.path_of(&it.name), file.len)).collect();
        report.files.sort();
        report.errors = errors.map(|errors| {
            let error = |tensor: &Tensor| {
                errors.get(&target.typed.get(tensor.name())?.data().ok()?.identity())
            };
            report.tensors().iter().map(|tensor| error(tensor).copied().unwrap_or(0.0)).collect()
        });
        report.notes.extend(report.model.notes.findings());
        report
    }
}
