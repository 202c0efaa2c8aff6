//! One model: opened, or built from tensors and keys.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict};
use weighbridge::{ConvertOptions, OpenOptions};

use crate::buffer::Lent;
use crate::error::Result;
use crate::keywords::{Keywords, path, text};
use crate::tensor::{Origin, Tensor};
use crate::{background, value};

#[pyclass(frozen, module = "weighbridge._native")]
pub(crate) struct Model(pub(crate) Arc<weighbridge::Model>, Arc<Origins>);

/// Where each tensor that was taken from another model comes from.
type Origins = HashMap<String, Origin>;

impl From<weighbridge::Model> for Model {
    fn from(model: weighbridge::Model) -> Self {
        Self(model.into(), Arc::default())
    }
}

impl Model {
    fn wrapped(&self, tensor: &weighbridge::Tensor) -> Tensor {
        let lent = self.1.get(tensor.name()).cloned().flatten();
        Tensor(tensor.clone(), lent.or_else(|| Some(self.0.clone())))
    }
}

/// Takes the keywords of `open`.
fn opening(keywords: Bound<'_, PyDict>) -> Result<OpenOptions> {
    let given = Keywords(keywords);
    let options = with_stores(&given)?.check_digests(given.switch("digests")?);
    let options = given.list("side_file", text)?.into_iter().fold(options, OpenOptions::side_file);
    let options = given.optional("config", path)?.into_iter().fold(options, OpenOptions::config);
    given.finish().map(|()| options)
}

pub(crate) fn with_stores(given: &Keywords) -> Result<OpenOptions> {
    Ok(given.list("store", path)?.into_iter().fold(OpenOptions::new(), OpenOptions::store))
}

#[pymethods]
impl Model {
    #[new]
    fn new(tensors: Vec<Py<Tensor>>, keys: Vec<(String, Bound<'_, PyAny>)>) -> Result<Self> {
        let mut model = weighbridge::Model::new();
        tensors.iter().try_for_each(|tensor| model.push(tensor.get().0.clone()))?;
        tensors.iter().flat_map(|tensor| &tensor.get().1).for_each(|it| model.borrows_from(it));
        for (key, typed) in keys {
            model.metadata_mut().set(&key, value::from_typed(&typed)?);
        }
        let origin = |tensor: &Py<Tensor>| (tensor.get().0.name().into(), tensor.get().1.clone());
        Ok(Self(model.into(), Arc::new(tensors.iter().map(origin).collect())))
    }

    #[staticmethod]
    fn open(
        py: Python<'_>,
        source: PathBuf,
        keywords: Bound<'_, PyDict>,
        stream: bool,
        progress: Option<Py<PyAny>>,
    ) -> Result<Self> {
        let options = opening(keywords)?.stream(stream);
        background::run_or_abandon(py, progress.as_ref(), move |caller| {
            Ok(caller.opening(options).open(source)?.into())
        })
    }

    #[staticmethod]
    fn from_bytes(
        py: Python<'_>,
        data: &Bound<'_, PyAny>,
        keywords: Bound<'_, PyDict>,
    ) -> Result<Self> {
        let (bytes, options) = (Lent::of(data)?, opening(keywords)?);
        Ok(py.detach(|| options.open_bytes(bytes))?.into())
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
        Ok(Self(model.into(), self.1.clone()))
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
        let report = background::run(py, None, |caller| {
            let options = ConvertOptions::new().raw(raw).workers(caller.workers(None));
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
        self.0.tensors().iter().map(|tensor| self.wrapped(tensor)).collect()
    }

    fn tensor(&self, name: &str) -> Result<Tensor> {
        Ok(self.wrapped(self.0.tensor(name)?))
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

    fn to_checkpoint(&self, py: Python<'_>) -> Result<Self> {
        background::run(py, None, |_| Ok(self.0.to_checkpoint()?.into()))
    }

    /// The checkpoint as transformers is to load it, and where GGUF's matrices come from.
    fn to_calibrate(&self, py: Python<'_>) -> Result<(Self, Vec<weighbridge::MatrixOrigin>)> {
        background::run(py, None, |_| {
            let (checkpoint, matrices) = weighbridge::to_calibrate(&self.0)?;
            Ok((checkpoint.into(), matrices))
        })
    }

    fn decoded(&self, py: Python<'_>) -> Result<Self> {
        background::run(py, None, |_| Ok(Self(self.0.decoded()?.into(), self.1.clone())))
    }
}
