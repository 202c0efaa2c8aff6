//! Metadata values to and from Python's.

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyList};
use weighbridge::{Array, Metadata, Value};

use crate::error::{Failure, Result};

pub(crate) fn dictionary<'py>(py: Python<'py>, metadata: &Metadata) -> PyResult<Bound<'py, PyAny>> {
    let dictionary = PyDict::new(py);
    metadata.iter().try_for_each(|(key, value)| dictionary.set_item(key, object(py, value)?))?;
    Ok(dictionary.into_any())
}

/// Text that is not UTF-8 comes as bytes. A map with a key that cannot be hashed comes as pairs.
fn object<'py>(py: Python<'py>, value: &Value) -> PyResult<Bound<'py, PyAny>> {
    let list = |items: PyResult<Vec<_>>| Ok(PyList::new(py, items?)?.into_any());
    match value {
        Value::String(bytes) | Value::Bytes(bytes) => match value.as_str() {
            Some(text) => text.into_bound_py_any(py),
            None => Ok(PyBytes::new(py, bytes).into_any()),
        },
        Value::Bool(flag) => flag.into_bound_py_any(py),
        Value::F32(_) | Value::F64(_) => value.as_f64().into_bound_py_any(py),
        Value::I128(number) => number.into_bound_py_any(py),
        Value::U64(number) => number.into_bound_py_any(py),
        Value::Array(array) => list(array.iter().map(|item| object(py, &item)).collect()),
        Value::List(items) => list(items.iter().map(|item| object(py, item)).collect()),
        Value::Map(pairs) => {
            let pair =
                |(key, value): &_| (object(py, key)?, object(py, value)?).into_bound_py_any(py);
            let pairs = list(pairs.iter().map(pair).collect())?;
            match PyDict::from_sequence(&pairs) {
                Ok(map) if map.len() == pairs.len()? => Ok(map.into_any()),
                _ => Ok(pairs),
            }
        }
        _ => value.as_i64().into_bound_py_any(py),
    }
}

/// Takes a pair of a type's name, with `[]` after it for an array, and a value of that type.
pub(crate) fn from_typed(typed: &Bound<'_, PyAny>) -> Result<Value> {
    let (kind, value): (String, Bound<'_, PyAny>) = typed.extract()?;
    macro_rules! extract {
        ($($name:literal $rust:ty),*) => {
            match kind.as_str() {
                $($name => value.extract::<$rust>()?.into(),
                concat!($name, "[]") => Array::from_iter(value.extract::<Vec<$rust>>()?).into(),)*
                "null" => Value::Null,
                "bytes" => Value::Bytes(value.extract()?),
                "list" => Value::List(value.try_iter()?.map(|item| from_typed(&item?)).collect::<Result<_>>()?),
                "map" => {
                    let pairs: Vec<(Bound<'_, PyAny>, Bound<'_, PyAny>)> = value.extract()?;
                    let pair = |(key, value): &_| Ok((from_typed(key)?, from_typed(value)?));
                    Value::Map(pairs.iter().map(pair).collect::<Result<_>>()?)
                }
                _ => return Err(Failure::Invalid(format!("metadata cannot hold a value of type {kind}"))),
            }
        };
    }
    Ok(extract!("u8" u8, "i8" i8, "u16" u16, "i16" i16, "u32" u32, "i32" i32, "u64" u64, "i64" i64,
        "f32" f32, "f64" f64, "bool" bool, "string" String))
}
