//! Bytes that cross between Rust and Python without a copy, by the buffer protocol.

use std::ffi::c_int;
use std::io;
use std::num::NonZeroU64;
use std::sync::Arc;

use pyo3::buffer::PyBuffer;
use pyo3::ffi;
use pyo3::prelude::*;
use weighbridge::{ByteSource, View};

use crate::dlpack;
use crate::error::{Failure, Result};

enum Bytes {
    /// Rust never looks at these again, so Python may write to them.
    Owned(Arc<weighbridge::Buffer>, usize),
    ReadOnly(View),
}

/// Our bytes, lent to Python. Whatever borrows them keeps them alive.
#[pyclass(frozen, module = "weighbridge._native")]
pub(crate) struct Buffer(Bytes);

impl From<weighbridge::Buffer> for Buffer {
    fn from(buffer: weighbridge::Buffer) -> Self {
        let len = buffer.len();
        Self(Bytes::Owned(Arc::new(buffer), len))
    }
}

impl From<View> for Buffer {
    fn from(view: View) -> Self {
        Self(Bytes::ReadOnly(view))
    }
}

#[pymethods]
impl Buffer {
    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let (start, len) = (this.get().address() as *mut _, this.get().__len__() as isize);
        let is_read_only = matches!(this.get().0, Bytes::ReadOnly(_));
        // SAFETY: Python passes a view to fill. It takes a reference to `this`, which owns the bytes.
        match unsafe {
            ffi::PyBuffer_FillInfo(view, this.as_ptr(), start, len, is_read_only.into(), flags)
        } {
            0 => Ok(()),
            _ => Err(PyErr::fetch(this.py())),
        }
    }

    fn __len__(&self) -> usize {
        match &self.0 {
            Bytes::Owned(_, len) => *len,
            Bytes::ReadOnly(view) => view.len(),
        }
    }

    fn address(&self) -> usize {
        match &self.0 {
            Bytes::Owned(buffer, _) => buffer.address() as usize,
            Bytes::ReadOnly(view) => view.as_ptr() as usize,
        }
    }

    fn dlpack<'py>(
        &self,
        py: Python<'py>,
        dtype: (u8, u8),
        shape: Vec<i64>,
        is_versioned: bool,
        is_copy: bool,
    ) -> Result<Bound<'py, PyAny>> {
        let Bytes::Owned(buffer, _) = &self.0 else {
            return Err(Failure::Invalid(
                "DLPack's consumers may write, so a view cannot go to them".into(),
            ));
        };
        Ok(dlpack::capsule(py, buffer.clone(), dtype, shape, is_versioned, is_copy)?)
    }
}

/// Python's bytes, lent to the library. Their owner cannot free or resize them meanwhile.
pub(crate) struct Lent(PyBuffer<u8>);

impl Lent {
    pub(crate) fn of(object: &Bound<'_, PyAny>) -> Result<Self> {
        let buffer = PyBuffer::get(object)?;
        match buffer.is_c_contiguous() {
            true => Ok(Self(buffer)),
            false => Err(Failure::Invalid("the bytes are not contiguous".into())),
        }
    }
}

impl AsRef<[u8]> for Lent {
    fn as_ref(&self) -> &[u8] {
        match self.0.len_bytes() {
            0 => &[],
            // SAFETY: the buffer is contiguous and stays exported while `self` lives. The manual
            // tells callers not to write to an array while it is being read.
            len => unsafe { std::slice::from_raw_parts(self.0.buf_ptr().cast(), len) },
        }
    }
}

/// A run of a torch storage's bytes. torch may move those at any time, as `share_memory_()` and
/// the thread behind a multiprocessing queue do, but only while it has the interpreter's lock. So
/// each read asks for the address again, and copies before it lets go of that lock.
pub(crate) struct Storage {
    pub(crate) storage: Py<PyAny>,
    pub(crate) start: u64,
    pub(crate) len: u64,
}

impl ByteSource for Storage {
    fn size(&self) -> u64 {
        self.len
    }

    fn read_exact_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        Python::attach(|py| {
            let ask = |method| self.storage.bind(py).call_method0(method)?.extract::<usize>();
            let (address, len) = (ask("data_ptr")?, ask("nbytes")?);
            if address == 0 || (len as u64) < self.start + self.len {
                return Err(io::Error::other("its storage has been freed or shortened"));
            }
            let from = (address + (self.start + offset) as usize) as *const u8;
            // SAFETY: the range lies in the storage, and no Python code has run since it was asked.
            unsafe { from.copy_to_nonoverlapping(buffer.as_mut_ptr(), buffer.len()) };
            Ok(())
        })
    }
}

/// Bytes that a Python function gives one block at a time, by the block's number.
pub(crate) struct Blocks {
    pub(crate) fetch: Py<PyAny>,
    pub(crate) block_len: NonZeroU64,
    pub(crate) len: u64,
}

impl ByteSource for Blocks {
    fn size(&self) -> u64 {
        self.len
    }

    fn read_exact_at(&self, mut buffer: &mut [u8], mut offset: u64) -> io::Result<()> {
        Python::attach(move |py| {
            while !buffer.is_empty() {
                let block = self.fetch.bind(py).call1((offset / self.block_len,))?;
                let block = Lent::of(&block).map_err(PyErr::from)?;
                let rest = block.as_ref().get((offset % self.block_len) as usize..);
                let rest = rest.filter(|it| !it.is_empty()).ok_or(io::ErrorKind::UnexpectedEof)?;
                let (filled, after) = buffer.split_at_mut(rest.len().min(buffer.len()));
                filled.copy_from_slice(&rest[..filled.len()]);
                (buffer, offset) = (after, offset + filled.len() as u64);
            }
            Ok(())
        })
    }
}
