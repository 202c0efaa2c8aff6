//! One model: opened, or built from tensors and keys.

use std::path::PathBuf;

use pyo3::prelude::*;
use pyo3::types::PyBytes;
use weighbridge::{ConvertOptions, OpenOptions};

use crate::buffer::Lent;
use crate::error::Result;
use crate::tensor::Tensor;
use crate::{job, value};

#[pyclass(frozen, module = "weighbridge._native")]
pub(crate) struct Model(pub(crate) weighbridge::Model);

#[pymethods]
impl Model {
    #[new]
    fn new(tensors: Vec<Py<Tensor>>, keys: Vec<(String, Bound<'_, PyAny>)>) -> Result<Self> {
        let mut model = weighbridge::Model::new();
        tensors.iter().try_for_each(|tensor| model.push(tensor.get().0.clone()))?;
        for (key, typed) in keys {
            model.metadata_mut().set(&key, value::from_typed(&typed)?);
        }
        Ok(Self(model))
    }

    #[staticmethod]
    fn open(
        py: Python<'_>,
        source: PathBuf,
        stores: Vec<PathBuf>,
        stream: bool,
        progress: Option<Py<PyAny>>,
    ) -> Result<Self> {
        job::run_or_abandon(py, progress.as_ref(), move |listener| {
            let options =
                stores.into_iter().fold(OpenOptions::new().stream(stream), OpenOptions::store);
            Ok(Self(options.on_download(move |_, done, total| listener(done, total)).open(source)?))
        })
    }

    #[staticmethod]
    fn from_bytes(py: Python<'_>, data: &Bound<'_, PyAny>) -> Result<Self> {
        let bytes = Lent::of(data)?;
        Ok(Self(py.detach(|| OpenOptions::new().open_bytes(bytes))?))
    }

    /// Gives the file's bytes and the notes.
    fn to_bytes<'py>(
        &self,
        py: Python<'py>,
        format: &str,
    ) -> Result<(Bound<'py, PyBytes>, Vec<String>)> {
        let (format, mut bytes) = (format.parse()?, Vec::new());
        let report = job::run(py, None, |listener| {
            let options = ConvertOptions::new().workers(job::workers(None, listener));
            Ok(weighbridge::write(&self.0, format, &mut bytes, &options)?)
        })?;
        Ok((PyBytes::new(py, &bytes), report.notes().to_vec()))
    }

    #[getter]
    fn format(&self) -> Option<String> {
        self.0.format().map(|format| format.to_string())
    }

    #[getter]
    fn architecture(&self) -> Option<String> {
        self.0.architecture()
    }

    #[getter]
    fn notes(&self) -> Vec<String> {
        self.0.notes().to_vec()
    }

    fn tensors(&self) -> Vec<Tensor> {
        self.0.tensors().iter().cloned().map(Tensor).collect()
    }

    fn tensor(&self, name: &str) -> Result<Tensor> {
        Ok(Tensor(self.0.tensor(name)?.clone()))
    }

    fn metadata<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        value::dictionary(py, self.0.metadata())
    }

    fn side_files<'py>(&self, py: Python<'py>) -> Result<Vec<(String, Bound<'py, PyBytes>)>> {
        let read = |file: &weighbridge::SideFile| {
            Ok((file.name().to_owned(), PyBytes::new(py, &py.detach(|| file.read())?)))
        };
        self.0.side_files().iter().map(read).collect()
    }

    fn decoded(&self, py: Python<'_>) -> Result<Self> {
        job::run(py, None, |_| Ok(Self(self.0.decoded()?)))
    }
}
