//! The `weigh` command, both as a program and as the engine of `convert`, `verify` and their kin.

use std::ffi::OsString;
use std::path::PathBuf;

use pyo3::prelude::*;
use weighbridge::Format;
use weighbridge_cli::embedded;

use crate::error::{Failure, Result};
use crate::job;
use crate::model::Model;

#[pyfunction]
pub(crate) fn main(py: Python<'_>, arguments: Vec<OsString>) -> u8 {
    py.detach(|| weighbridge_cli::run(arguments))
}

/// Gives the command's output and its notes.
#[pyfunction]
pub(crate) fn run(
    py: Python<'_>,
    arguments: Vec<OsString>,
    models: Vec<Py<Model>>,
    progress: Option<Py<PyAny>>,
) -> Result<(String, Vec<String>)> {
    job::run(py, progress.as_ref(), |listener| {
        let models = models.iter().map(|model| model.get().0.clone()).collect();
        match embedded::run(arguments, models, listener) {
            Ok(printed) => Ok((printed.text, printed.notes)),
            Err(embedded::Failure::Library(error)) => Err(error.into()),
            Err(usage) => Err(Failure::Invalid(usage.to_string())),
        }
    })
}

#[pyfunction]
pub(crate) fn flags(command: &str) -> Vec<(String, bool)> {
    embedded::flags(command)
}

#[pyfunction]
pub(crate) fn format_of(path: PathBuf) -> Option<String> {
    Format::from_extension(path).map(|format| format.to_string())
}
