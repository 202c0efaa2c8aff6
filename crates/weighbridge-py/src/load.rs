//! Loading dense tensors into host or device memory.

use std::collections::BTreeMap;

use pyo3::prelude::*;
use weighbridge::{Model, Part, Workers};

use crate::background;
use crate::buffer::Buffer;
use crate::error::Result;
use crate::tensor::Tensor;

/// Borrowable bytes up to this many are read sooner than a thread starts.
const QUICK_LEN: u64 = 1 << 20;

/// The tensors that come from one model.
struct Group<'a> {
    origin: Option<&'a Model>,
    positions: Vec<usize>,
    parts: Vec<&'a Part>,
}

fn groups(tensors: &[Py<Tensor>]) -> Result<Vec<Group<'_>>> {
    let mut groups = BTreeMap::new();
    for (position, tensor) in tensors.iter().enumerate() {
        let origin = tensor.get().1.as_deref();
        let empty = Group { origin, positions: Vec::new(), parts: Vec::new() };
        let group = groups.entry(origin.map(std::ptr::from_ref)).or_insert(empty);
        group.positions.push(position);
        group.parts.push(tensor.get().0.data()?);
    }
    Ok(groups.into_values().collect())
}

#[pyfunction]
pub(crate) fn load(
    py: Python<'_>,
    tensors: Vec<Py<Tensor>>,
    threads: Option<usize>,
    progress: Option<Py<PyAny>>,
) -> Result<Vec<Buffer>> {
    let groups = groups(&tensors)?;
    let load = |workers: Workers| -> Result<_> {
        let mut loaded = BTreeMap::new();
        for Group { origin, positions, parts } in &groups {
            let buffers = match origin {
                Some(model) => model.load(parts, &workers)?,
                None => weighbridge::load(parts, &workers)?,
            };
            loaded.extend(positions.iter().zip(buffers));
        }
        Ok(loaded.into_values().map(Buffer::from).collect())
    };
    let is_quick = |part: &Part| part.byte_len() <= QUICK_LEN && part.view().is_ok();
    if tensors.len() == 1 && progress.is_none() && is_quick(groups[0].parts[0]) {
        return py.detach(|| load(Workers::new().threads(1)));
    }
    background::run(py, progress.as_ref(), |caller| load(caller.workers(threads)))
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
        let groups = groups(&tensors)?;
        background::run(py, progress.as_ref(), |caller| {
            let workers = caller.workers(threads);
            for Group { origin, positions, parts } in &groups {
                let places = positions.iter().map(|&position| addresses[position]);
                let targets = Vec::from_iter(parts.iter().copied().zip(places));
                // SAFETY: the one caller, in `_torch.py`, has had torch allocate each part's bytes
                // on this device, has waited for its stream, and holds the tensors until this ends.
                let copy = || unsafe { self.0.load(&targets, &workers) };
                origin.map_or_else(copy, |model| model.with_checks(parts, &workers, copy))?;
            }
            Ok(())
        })
    }
}
