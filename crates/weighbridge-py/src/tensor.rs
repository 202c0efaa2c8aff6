//! One tensor. Every operation here is lazy, or reads indices only.

use std::num::NonZeroU64;
use std::sync::Arc;

use pyo3::prelude::*;
use weighbridge::Type;

use crate::buffer::{Blocks, Buffer, Lent, Storage};
use crate::error::{Failure, Result};
use crate::{background, value};

#[pyclass(frozen, module = "weighbridge._native")]
pub(crate) struct Tensor(pub(crate) weighbridge::Tensor, pub(crate) Origin);

/// The opened model that a tensor comes from, whose digests cover it.
pub(crate) type Origin = Option<Arc<weighbridge::Model>>;

impl From<weighbridge::Tensor> for Tensor {
    fn from(tensor: weighbridge::Tensor) -> Self {
        Self(tensor, None)
    }
}

impl Tensor {
    fn derived(&self, tensor: weighbridge::Tensor) -> Self {
        Self(tensor, self.1.clone())
    }
}

#[pymethods]
impl Tensor {
    #[new]
    fn new(name: &str, dtype: &str, shape: Vec<u64>, data: &Bound<'_, PyAny>) -> Result<Self> {
        Ok(Self::from(weighbridge::Tensor::new(name, dtype.parse()?, &shape, Lent::of(data)?)?))
    }

    /// Over the `span`, a start and a length, of a torch storage on the CPU.
    #[staticmethod]
    fn in_storage(
        name: &str,
        dtype: &str,
        shape: Vec<u64>,
        storage: Py<PyAny>,
        span: (u64, u64),
    ) -> Result<Self> {
        let bytes = Storage { storage, start: span.0, len: span.1 };
        Ok(Self::from(weighbridge::Tensor::from_source(name, dtype.parse()?, &shape, bytes)?))
    }

    /// Over the blocks of `block_len` bytes that `fetch` gives when they are read.
    #[staticmethod]
    fn in_blocks(
        name: &str,
        dtype: &str,
        shape: Vec<u64>,
        fetch: Py<PyAny>,
        block_len: NonZeroU64,
    ) -> Result<Self> {
        let dtype: Type = dtype.parse()?;
        let elements = shape.iter().try_fold(1_u64, |count, &axis| count.checked_mul(axis));
        let len = elements.and_then(|elements| dtype.byte_len(elements));
        let len = len.ok_or_else(|| Failure::Invalid("the shape does not fit the type".into()))?;
        let bytes = Blocks { fetch, block_len, len };
        Ok(Self::from(weighbridge::Tensor::from_source(name, dtype, &shape, bytes)?))
    }

    #[staticmethod]
    fn sparse(
        py: Python<'_>,
        shape: Vec<u64>,
        values: &Self,
        indices: &Self,
        pointers: Option<&Self>,
    ) -> Result<Self> {
        let (values, pointers) = (&values.0, pointers.map(|pointers| &pointers.0));
        background::run(py, None, |_| {
            Ok(Self::from(weighbridge::Tensor::sparse(
                values.name(),
                &shape,
                values,
                &indices.0,
                pointers,
            )?))
        })
    }

    #[getter]
    fn name(&self) -> &str {
        self.0.name()
    }

    #[getter]
    fn shape(&self) -> Vec<u64> {
        self.0.shape().to_vec()
    }

    #[getter]
    fn dtype(&self) -> String {
        self.0.dtype().to_string()
    }

    #[getter]
    fn storage(&self) -> String {
        self.0.storage()
    }

    #[getter]
    fn nbytes(&self) -> u64 {
        self.0.byte_len()
    }

    #[getter]
    fn is_dense(&self) -> bool {
        self.0.data().is_ok()
    }

    #[getter]
    fn is_float(&self) -> bool {
        self.0.dtype().is_float()
    }

    #[getter]
    fn is_quantized(&self) -> bool {
        self.0.dtype().is_quantized()
    }

    fn attributes<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        value::dictionary(py, self.0.attributes())
    }

    fn members(&self) -> Vec<Self> {
        self.0.members().iter().cloned().map(|member| self.derived(member)).collect()
    }

    fn renamed(&self, name: &str) -> Self {
        self.derived(self.0.renamed(name))
    }

    fn dense(&self, py: Python<'_>) -> Result<Self> {
        Ok(self.derived(py.detach(|| self.0.to_dense())?))
    }

    fn entries(&self) -> Result<Option<(Self, Self)>> {
        Ok(self
            .0
            .entries()?
            .map(|(values, coordinates)| (self.derived(values), self.derived(coordinates))))
    }

    fn cast(&self, py: Python<'_>, dtype: &str, importance: Option<&Self>) -> Result<Self> {
        let dtype = dtype.parse()?;
        let cast = py.detach(|| match importance {
            Some(importance) => self.0.cast_weighted(dtype, &importance.0),
            None => self.0.cast(dtype),
        });
        Ok(self.derived(cast?))
    }

    fn slice(&self, ranges: Vec<(u64, u64)>) -> Result<Self> {
        Ok(self.derived(
            self.0.slice(&Vec::from_iter(ranges.into_iter().map(|(start, end)| start..end)))?,
        ))
    }

    fn view(&self) -> Result<Buffer> {
        Ok(self.0.view()?.into())
    }

    fn map(&self) -> Result<Buffer> {
        Ok(weighbridge::Buffer::map(self.0.data()?)?.into())
    }
}

/// The values and the bytes in one block of a type.
#[pyfunction]
pub(crate) fn block_of(dtype: &str) -> Result<(u64, u64)> {
    let dtype: Type = dtype.parse()?;
    let elements = dtype.block_elements().expect("a type with a name has a size");
    Ok((elements, dtype.byte_len(elements).expect("one block is whole")))
}
