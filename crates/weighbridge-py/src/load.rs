//! Loading dense tensors into host or device memory.

use pyo3::prelude::*;
use weighbridge::{Part, Workers};

use crate::background;
use crate::buffer::Buffer;
use crate::error::Result;
use crate::tensor::Tensor;

/// Borrowable bytes up to this many are read sooner than a thread starts.
const QUICK_LEN: u64 = 1 << 20;

fn parts(tensors: &[Py<Tensor>]) -> Result<Vec<&Part>> {
    tensors.iter().map(|tensor| Ok(tensor.get().0.data()?)).collect()
}

#[pyfunction]
pub(crate) fn load(
    py: Python<'_>,
    tensors: Vec<Py<Tensor>>,
    threads: Option<usize>,
    progress: Option<Py<PyAny>>,
) -> Result<Vec<Buffer>> {
    let parts = parts(&tensors)?;
    let buffers = match parts[..] {
        [part] if progress.is_none() && part.byte_len() <= QUICK_LEN && part.view().is_ok() => {
            py.detach(|| weighbridge::load(&parts, &Workers::new().threads(1)))?
        }
        _ => background::run(py, progress.as_ref(), |listener| {
            Ok(weighbridge::load(&parts, &background::workers(threads, listener))?)
        })?,
    };
    Ok(buffers.into_iter().map(Buffer::from).collect())
}

#[pyclass(frozen, module = "weighbridge._native")]
pub(crate) struct Cuda(weighbridge::Cuda);

#[pymethods]
impl Cuda {
    #[new]
    fn new(py: Python<'_>, ordinal: u16) -> Result<Self> {
        Ok(Self(py.detach(|| weighbridge::Cuda::new(ordinal))?))
    }

    fn load(
        &self,
        py: Python<'_>,
        tensors: Vec<Py<Tensor>>,
        addresses: Vec<u64>,
        threads: Option<usize>,
        progress: Option<Py<PyAny>>,
    ) -> Result<()> {
        let targets = Vec::from_iter(parts(&tensors)?.into_iter().zip(addresses));
        background::run(py, progress.as_ref(), |listener| {
            // SAFETY: the one caller, in `_torch.py`, has had torch allocate each part's bytes on
            // this device, has waited for its stream, and holds the tensors until this returns.
            Ok(unsafe { self.0.load(&targets, &background::workers(threads, listener)) }?)
        })
    }
}
