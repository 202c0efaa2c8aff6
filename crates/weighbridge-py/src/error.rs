//! The library's errors as the package's exceptions, whose classes `_errors.py` defines.

use pyo3::prelude::*;
use weighbridge::Error;
use weighbridge_cli::jobs;

pub(crate) type Result<T> = std::result::Result<T, Failure>;

pub(crate) enum Failure {
    Library(Error),
    Invalid(String),
    Python(PyErr),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Library(error)
    }
}

impl From<jobs::Failure> for Failure {
    fn from(failure: jobs::Failure) -> Self {
        match failure {
            jobs::Failure::Library(error) => Self::Library(error),
            other => Self::Invalid(other.worded(as_keyword)),
        }
    }
}

impl From<PyErr> for Failure {
    fn from(error: PyErr) -> Self {
        Self::Python(error)
    }
}

impl From<Failure> for PyErr {
    fn from(failure: Failure) -> Self {
        Python::attach(|py| {
            let exception = match failure {
                Failure::Python(error) => return error,
                Failure::Library(error) => exception(py, &error),
                Failure::Invalid(message) => {
                    builder(py).and_then(|build| build.call1(("InvalidArgument", message)))
                }
            };
            exception.map_or_else(|error| error, PyErr::from_value)
        })
    }
}

/// One of the library's options as a keyword argument: `force=True`, `dtype="bf16"`, `sync=False`.
pub(crate) fn as_keyword(option: &str, value: Option<&str>) -> String {
    match (value, option.strip_prefix("no_")) {
        (Some(value), _) => format!("{option}={value:?}"),
        (None, Some(opposite)) => format!("{opposite}=False"),
        (None, None) => format!("{option}=True"),
    }
}

fn builder(py: Python<'_>) -> PyResult<Bound<'_, PyAny>> {
    py.import("weighbridge._errors")?.getattr("from_native")
}

fn exception<'py>(py: Python<'py>, error: &Error) -> PyResult<Bound<'py, PyAny>> {
    // What a Python stream raised comes back as it was.
    let inner = error.io_error().and_then(|error| error.get_ref()?.downcast_ref::<PyErr>());
    if let Some(raised) = inner {
        return Ok(raised.value(py).clone().into_any());
    }
    let causes = error.causes().iter().map(|cause| exception(py, cause));
    builder(py)?.call1((
        format!("{:?}", error.kind()),
        error.worded(as_keyword),
        error.rule(),
        error.file(),
        error.tensor(),
        error.io_error().and_then(std::io::Error::raw_os_error),
        causes.collect::<PyResult<Vec<_>>>()?,
    ))
}
