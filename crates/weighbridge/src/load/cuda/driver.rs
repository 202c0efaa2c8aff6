//! The few calls of CUDA's driver API that loading needs, found at run time.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};

use crate::error::{Error, ErrorKind, Result};

/// `CUresult`, which is 0 for success.
pub(super) type Status = c_int;
/// A context, a stream or an event. Each is a pointer that only the driver follows.
pub(super) type Handle = usize;

/// `CU_STREAM_NON_BLOCKING`
pub(super) const STREAM_NON_BLOCKING: c_uint = 1;
/// `CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING`: a thread that waits gives up its core.
pub(super) const EVENT_FOR_SLEEPING: c_uint = 1 | 2;

macro_rules! driver {
    ($($field:ident $symbol:literal ($($argument:ty),*);)*) => {
        #[derive(Clone, Copy)]
        pub(super) struct Driver {
            $(pub(super) $field: unsafe extern "system" fn($($argument),*) -> Status,)*
        }

        #[cfg(feature = "cuda")]
        impl Driver {
            fn find(name: &str) -> Result<Self, libloading::Error> {
                // SAFETY: the library is NVIDIA's driver, whose `cuda.h` gives these signatures.
                // It is never unloaded, so the pointers stay valid.
                unsafe {
                    let library = std::mem::ManuallyDrop::new(libloading::Library::new(name)?);
                    Ok(Self { $($field: *library.get($symbol)?,)* })
                }
            }
        }
    };
}

driver! {
    init b"cuInit\0" (c_uint);
    error_name b"cuGetErrorName\0" (Status, *mut *const c_char);
    device b"cuDeviceGet\0" (*mut c_int, c_int);
    retain_context b"cuDevicePrimaryCtxRetain\0" (*mut Handle, c_int);
    release_context b"cuDevicePrimaryCtxRelease_v2\0" (c_int);
    push_context b"cuCtxPushCurrent_v2\0" (Handle);
    pop_context b"cuCtxPopCurrent_v2\0" (*mut Handle);
    allocate_pinned b"cuMemHostAlloc\0" (*mut *mut c_void, usize, c_uint);
    free_pinned b"cuMemFreeHost\0" (*mut c_void);
    create_stream b"cuStreamCreate\0" (*mut Handle, c_uint);
    await_stream b"cuStreamSynchronize\0" (Handle);
    destroy_stream b"cuStreamDestroy_v2\0" (Handle);
    create_event b"cuEventCreate\0" (*mut Handle, c_uint);
    record_event b"cuEventRecord\0" (Handle, Handle);
    await_event b"cuEventSynchronize\0" (Handle);
    destroy_event b"cuEventDestroy_v2\0" (Handle);
    start_copy b"cuMemcpyHtoDAsync_v2\0" (u64, *const c_void, usize, Handle);
}

impl Driver {
    /// The driver that this machine has installed.
    #[cfg(feature = "cuda")]
    pub(super) fn installed() -> Result<Self> {
        let name = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };
        Self::find(name).map_err(|_| no_gpu(&format!("NVIDIA's driver, {name}, cannot be loaded")))
    }

    pub(super) fn check(&self, status: Status, action: &str) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        let message = format!("CUDA could not {action}: {}", self.describe(status));
        Err(Error::new(ErrorKind::Io, message).with_rule("cuda.driver"))
    }

    pub(super) fn describe(&self, status: Status) -> String {
        let mut name = std::ptr::null();
        // SAFETY: on success, the driver points `name` at a static C string.
        unsafe {
            match (self.error_name)(status, &mut name) {
                0 if !name.is_null() => CStr::from_ptr(name).to_string_lossy().into_owned(),
                _ => format!("error {status}"),
            }
        }
    }
}

pub(super) fn no_gpu(reason: &str) -> Error {
    Error::unsupported("cuda.no_gpu", format!("no GPU is available: {reason}"))
        .with_hint("load onto the CPU instead")
}
