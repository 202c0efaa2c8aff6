//! Exporting a buffer by DLPack, whose `dlpack.h` fixes the layout of the structs here.

use std::ffi::{CStr, c_void};
use std::sync::Arc;

use pyo3::ffi;
use pyo3::prelude::*;
use weighbridge::Buffer;

const VERSION: [u32; 2] = [1, 1];
/// `kDLCPU`, number 0.
const CPU: [i32; 2] = [1, 0];
const FLAG_IS_COPIED: u64 = 1 << 1;

#[repr(C)]
struct Array {
    data: *mut u8,
    device: [i32; 2],
    rank: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *mut i64,
    strides: *mut i64,
    byte_offset: u64,
}

#[repr(C)]
struct Unversioned {
    array: Array,
    context: *mut c_void,
    delete: unsafe extern "C" fn(*mut Self),
}

#[repr(C)]
struct Versioned {
    version: [u32; 2],
    context: *mut c_void,
    delete: unsafe extern "C" fn(*mut Self),
    flags: u64,
    array: Array,
}

trait Header {
    /// A capsule has this name until a consumer takes it over.
    const NAME: &CStr;
}

impl Header for Unversioned {
    const NAME: &CStr = c"dltensor";
}

impl Header for Versioned {
    const NAME: &CStr = c"dltensor_versioned";
}

/// The bytes, the shape and the strides. None needs the interpreter to be dropped.
type Owned = (Arc<Buffer>, Vec<i64>, Vec<i64>);

/// A header's address is also that of all that it points to.
#[repr(C)]
struct Export<H>(H, Owned);

/// `buffer` must hold a row-major array of `shape`, whose elements have this code and width.
pub(crate) fn capsule(
    py: Python<'_>,
    buffer: Arc<Buffer>,
    (code, bits): (u8, u8),
    mut shape: Vec<i64>,
    is_versioned: bool,
    is_copy: bool,
) -> PyResult<Bound<'_, PyAny>> {
    let mut strides = vec![1_i64; shape.len()];
    for axis in (1..shape.len()).rev() {
        strides[axis - 1] = strides[axis].saturating_mul(shape[axis].max(1));
    }
    let array = Array {
        data: buffer.address(),
        device: CPU,
        rank: shape.len() as i32,
        code,
        bits,
        lanes: 1,
        shape: shape.as_mut_ptr(),
        strides: strides.as_mut_ptr(),
        byte_offset: 0,
    };
    let (context, owned) = (std::ptr::null_mut(), (buffer, shape, strides));
    if !is_versioned {
        return enclose(py, Export(Unversioned { array, context, delete }, owned));
    }
    let flags = if is_copy { FLAG_IS_COPIED } else { 0 };
    enclose(py, Export(Versioned { version: VERSION, context, delete, flags, array }, owned))
}

fn enclose<H: Header>(py: Python<'_>, export: Export<H>) -> PyResult<Bound<'_, PyAny>> {
    let header = Box::into_raw(Box::new(export)).cast::<H>();
    // SAFETY: the name is static, and `header` goes to the capsule or else is freed here.
    unsafe {
        let capsule =
            ffi::PyCapsule_New(header.cast(), H::NAME.as_ptr(), Some(delete_if_unused::<H>));
        Bound::from_owned_ptr_or_err(py, capsule).inspect_err(|_| delete(header))
    }
}

unsafe extern "C" fn delete<H>(header: *mut H) {
    // SAFETY: DLPack calls this once, with the pointer that `enclose` made from a box.
    drop(unsafe { Box::from_raw(header.cast::<Export<H>>()) });
}

unsafe extern "C" fn delete_if_unused<H: Header>(capsule: *mut ffi::PyObject) {
    // SAFETY: Python passes the capsule that is ending. If it still has its name, it owns `header`.
    unsafe {
        if ffi::PyCapsule_IsValid(capsule, H::NAME.as_ptr()) == 1 {
            delete(ffi::PyCapsule_GetPointer(capsule, H::NAME.as_ptr()).cast::<H>());
        }
    }
}
