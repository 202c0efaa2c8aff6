//! A job's keyword arguments, as the types of its request.

use std::fmt::Display;
use std::path::PathBuf;
use std::str::FromStr;

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyRange, PyString, PyTuple};
use weighbridge_cli::jobs::{self, Adapter, Source};

use crate::error::{Failure, Result};
use crate::model::Model;

/// A value, or what was expected in its place.
type Read<T> = std::result::Result<T, String>;

/// Each keyword is taken once, and `None` stands for one that was not given.
pub(crate) struct Keywords<'py>(pub(crate) Bound<'py, PyDict>);

impl<'py> Keywords<'py> {
    pub(crate) fn optional<T>(
        &self,
        name: &'static str,
        read: impl Fn(&Bound<'py, PyAny>) -> Read<T>,
    ) -> Result<Option<T>> {
        let value = self.0.call_method1("pop", (name,))?;
        let refusal = |problem| jobs::Failure::option(name, format!("is not valid: {problem}"));
        Ok((!value.is_none()).then(|| read(&value)).transpose().map_err(refusal)?)
    }

    pub(crate) fn required<T>(
        &self,
        name: &'static str,
        read: impl Fn(&Bound<'py, PyAny>) -> Read<T>,
    ) -> Result<T> {
        let missing =
            || jobs::Failure::option(name, "is not valid: expected a path or a name, not None");
        Ok(self.optional(name, read)?.ok_or_else(missing)?)
    }

    pub(crate) fn switch(&self, name: &'static str) -> Result<bool> {
        let read = |value: &Bound<'py, PyAny>| {
            let known = [false, true].into_iter().find(|&state| value.eq(state).unwrap_or(false));
            known.ok_or_else(|| expected("True or False", value))
        };
        Ok(self.optional(name, read)?.unwrap_or(false))
    }

    /// One value, or a list of them.
    pub(crate) fn list<T>(
        &self,
        name: &'static str,
        read: impl Fn(&Bound<'py, PyAny>) -> Read<T>,
    ) -> Result<Vec<T>> {
        let all = |value: &Bound<'py, PyAny>| {
            let is_list = value.is_instance_of::<PyList>()
                || value.is_instance_of::<PyTuple>()
                || value.is_instance_of::<PyRange>();
            match value.try_iter() {
                Ok(items) if is_list => items.flatten().map(|item| read(&item)).collect(),
                _ => read(value).map(|item| vec![item]),
            }
        };
        Ok(self.optional(name, all)?.unwrap_or_default())
    }

    /// Like [`list`](Self::list), where a string may also hold several values with commas between.
    pub(crate) fn words<T: FromStr<Err: Display>>(&self, name: &'static str) -> Result<Vec<T>> {
        let read = |value: &Bound<'py, PyAny>| text(value)?.split(',').map(parse).collect();
        Ok(self.list::<Vec<T>>(name, read)?.into_iter().flatten().collect())
    }

    /// A keyword that no field has taken would be ignored.
    pub(crate) fn finish(self) -> Result<()> {
        match self.0.is_empty() {
            true => Ok(()),
            false => Err(Failure::Invalid(format!("this job has no use for {}", self.0.keys()))),
        }
    }
}

fn expected(what: &str, value: &Bound<'_, PyAny>) -> String {
    let kind = value.get_type().name().map(|name| name.to_string()).unwrap_or_default();
    format!("expected {what}, not {kind}")
}

fn parse<T: FromStr<Err: Display>>(text: &str) -> Read<T> {
    text.parse().map_err(|error: T::Err| error.to_string())
}

/// A string, or the digits of an integer.
pub(crate) fn text(value: &Bound<'_, PyAny>) -> Read<String> {
    let digits = || value.extract::<i128>().map(|number| number.to_string());
    value.extract().or_else(|_| digits()).map_err(|_| expected("a string or an integer", value))
}

pub(crate) fn parsed<T: FromStr<Err: Display>>(value: &Bound<'_, PyAny>) -> Read<T> {
    parse(&text(value)?)
}

/// Bytes as a number, or as a string with a unit.
pub(crate) fn size(value: &Bound<'_, PyAny>) -> Read<u64> {
    match value.extract::<f64>() {
        Ok(number) => jobs::parse_size(&number.to_string()),
        Err(_) => jobs::parse_size(&text(value)?),
    }
}

/// `bytes` are refused, as they are more often a file's contents than its name.
pub(crate) fn path(value: &Bound<'_, PyAny>) -> Read<PathBuf> {
    let is_path =
        value.is_instance_of::<PyString>() || value.hasattr("__fspath__").unwrap_or(false);
    let path = value.extract::<PathBuf>().ok().filter(|_| is_path);
    path.ok_or_else(|| expected("a path", value))
}

pub(crate) fn source(value: &Bound<'_, PyAny>) -> Read<Source> {
    match value.cast::<Model>() {
        Ok(model) => Ok(Source::Model(model.get().0.clone())),
        Err(_) => path(value).map(Source::Path).map_err(|_| {
            expected("a path or a model", value) + "; weighbridge.open takes a file's bytes"
        }),
    }
}

pub(crate) fn adapter(value: &Bound<'_, PyAny>) -> Read<Adapter> {
    Ok(match source(value)? {
        Source::Path(path) => path.into_os_string().into(),
        source => Adapter { source, scale: 1.0 },
    })
}
