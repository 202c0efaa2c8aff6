//! One model: opened, or built from tensors and keys.

use std::path::PathBuf;
use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict};
use weighbridge::{ConvertOptions, OpenOptions};

use crate::buffer::Lent;
use crate::error::Result;
use crate::keywords::{Keywords, path};
use crate::tensor::Tensor;
use crate::{background, value};

#[pyclass(frozen, module = "weighbridge._native")]
pub(crate) struct Model(pub(crate) Arc<weighbridge::Model>);

/// Takes the keywords that say how to open a source.
pub(crate) fn opening(given: &Keywords) -> Result<OpenOptions> {
    Ok(given.list("store", path)?.into_iter().fold(OpenOptions::new(), OpenOptions::store))
}

#[pymethods]
impl Model {
    #[new]
    fn new(tensors: Vec<Py<Tensor>>, keys: Vec<(String, Bound<'_, PyAny>)>) -> Result<Self> {
        let mut model = weighbridge::Model::new();
        tensors.iter().try_for_each(|tensor| model.push(tensor.get().0.clone()))?;
        for (key, typed) in keys {
            model.metadata_mut().set(&key, value::from_typed(&typed)?);
        }
        Ok(Self(model.into()))
    }

    #[staticmethod]
    fn open(
        py: Python<'_>,
        source: PathBuf,
        keywords: Bound<'_, PyDict>,
        stream: bool,
        progress: Option<Py<PyAny>>,
    ) -> Result<Self> {
        let options = opening(&Keywords(keywords))?.stream(stream);
        background::run_or_abandon(py, progress.as_ref(), move |listener| {
            Ok(Self(background::watched(options, &listener).open(source)?.into()))
        })
    }

    #[staticmethod]
    fn from_bytes(
        py: Python<'_>,
        data: &Bound<'_, PyAny>,
        keywords: Bound<'_, PyDict>,
    ) -> Result<Self> {
        let (bytes, options) = (Lent::of(data)?, opening(&Keywords(keywords))?);
        Ok(Self(py.detach(|| options.open_bytes(bytes))?.into()))
    }

    /// A copy with these keys and side files set, or removed where the value is `None`.
    fn edited(
        &self,
        keys: Vec<(String, Option<Bound<'_, PyAny>>)>,
        side_files: Vec<(String, Option<Vec<u8>>)>,
    ) -> Result<Self> {
        let mut model = weighbridge::Model::clone(&self.0);
        for (key, typed) in keys {
            match typed {
                Some(typed) => model.metadata_mut().set(&key, value::from_typed(&typed)?),
                None => drop(model.metadata_mut().remove(&key)),
            }
        }
        side_files.into_iter().try_for_each(|(name, bytes)| model.set_side_file(&name, bytes))?;
        Ok(Self(model.into()))
    }

    /// The stored type of a key, such as `u32` or `[f32]`.
    fn key_type(&self, key: &str) -> Option<String> {
        self.0.metadata().get(key).map(weighbridge::Value::type_name)
    }

    /// Gives the file's bytes and the notes.
    fn to_bytes<'py>(
        &self,
        py: Python<'py>,
        format: &str,
        raw: bool,
    ) -> Result<(Bound<'py, PyBytes>, Vec<String>)> {
        let (format, mut bytes) = (format.parse()?, Vec::new());
        let report = background::run(py, None, |listener| {
            let options =
                ConvertOptions::new().raw(raw).workers(background::workers(None, listener));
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
        background::run(py, None, |_| Ok(Self(self.0.decoded()?.into())))
    }
}
