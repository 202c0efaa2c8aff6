//! `convert`, `verify` and their kin: keywords to the requests that the command also runs.
//!
//! Each gives its report, with the notes of opening and running.

use std::io::Write;
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};

use pyo3::prelude::*;
use pyo3::types::PyDict;
use serde::Serialize;
use weighbridge::OpenOptions;
use weighbridge_cli::jobs::{self, Failure, Host, Listener, Outcome};

use crate::background;
use crate::error::{Result, as_keyword};
use crate::keywords::{Keywords, adapter, parsed, path, size, source, text};
use crate::model::with_stores;

type Answer<'py> = Result<(Bound<'py, PyAny>, Vec<String>)>;

struct Interpreter {
    opening: OpenOptions,
    listener: Listener,
    notes: Mutex<Vec<String>>,
}

impl Host for Interpreter {
    fn opening(&self) -> OpenOptions {
        self.opening.clone()
    }

    fn listener(&self) -> Listener {
        self.listener.clone()
    }

    fn notes(&self, notes: &[String]) {
        self.notes.lock().unwrap_or_else(PoisonError::into_inner).extend_from_slice(notes);
    }

    fn standard_output(&self) -> Outcome<Box<dyn Write + Send>> {
        Err(Failure::option("destination", "cannot be '-' here; save() gives a file's bytes"))
    }
}

/// Takes the keywords that every job has left, and runs `job`.
fn run<'py, R: Serialize + Send>(
    keywords: Keywords<'py>,
    progress: Option<Py<PyAny>>,
    job: impl FnOnce(&dyn Host) -> Outcome<R> + Send,
) -> Answer<'py> {
    let (py, opening) = (keywords.0.py(), with_stores(&keywords)?);
    keywords.finish()?;
    let (report, notes) = background::run(py, progress.as_ref(), |caller| {
        let opening = caller.opening(opening);
        let host = Interpreter { opening, listener: caller.listener, notes: Mutex::default() };
        let report = job(&host)?;
        Ok((report, host.notes.into_inner().unwrap_or_else(PoisonError::into_inner)))
    })?;
    Ok((pythonize::pythonize(py, &report).map_err(PyErr::from)?, notes))
}

fn resources(given: &Keywords) -> Result<jobs::Resources> {
    Ok(jobs::Resources {
        threads: given.optional("threads", parsed)?,
        memory: given.optional("memory", size)?,
    })
}

fn side_files(given: &Keywords) -> Result<jobs::SideFiles> {
    Ok(jobs::SideFiles { side_file: given.list("side_file", text)? })
}

fn digests(given: &Keywords) -> Result<jobs::Digests> {
    Ok(jobs::Digests { no_digests: given.switch("no_digests")? })
}

fn quant(given: &Keywords) -> Result<jobs::Quant> {
    Ok(jobs::Quant {
        quant: given.words("quant")?,
        size: given.list("size", size)?,
        bpw: given.words("bpw")?,
        calibration: given.optional("calibration", path)?,
        group_size: given.optional("group_size", parsed)?,
        pure: given.switch("pure")?,
        imatrix: given.optional("imatrix", path)?,
        include_weights: given.list("include_weights", text)?,
        exclude_weights: given.list("exclude_weights", text)?,
        allow_requantize: given.switch("allow_requantize")?,
        leave_output_tensor: given.switch("leave_output_tensor")?,
        output_tensor_type: given.optional("output_tensor_type", parsed)?,
        token_embedding_type: given.optional("token_embedding_type", parsed)?,
        tensor_type: given.list("tensor_type", text)?,
        tensor_type_file: given.list("tensor_type_file", path)?,
        prune_layers: given.words("prune_layers")?,
        keep_split: given.switch("keep_split")?,
        override_kv: given.list("override_kv", |value| jobs::parse_override(&text(value)?))?,
    })
}

fn conversion(given: &Keywords) -> Result<jobs::Convert> {
    Ok(jobs::Convert {
        source: given.required("source", source)?,
        destination: given.required("destination", path)?,
        format: given.optional("format", parsed)?,
        dtype: given.optional("dtype", parsed)?,
        embed_dtype: given.optional("embed_dtype", parsed)?,
        lora: given.list("lora", adapter)?,
        raw: given.switch("raw")?,
        allow_loss: given.words("allow_loss")?,
        pre_tokenizer: given.optional("pre_tokenizer", text)?,
        config: given.optional("config", path)?,
        tokenizer: given.optional("tokenizer", path)?,
        wrap: given.switch("wrap")?,
        no_envelope: given.switch("no_envelope")?,
        mmproj: given.optional("mmproj", path)?,
        no_mmproj: given.switch("no_mmproj")?,
        release: given.switch("release")?,
        mmproj_type: given.optional("mmproj_type", parsed)?,
        max_shard_size: given.optional("max_shard_size", size)?,
        align: given.optional("align", size)?,
        compress: given.switch("compress")?,
        base: given.optional("base", source)?,
        append: given.switch("append")?,
        stream: given.switch("stream")?,
        dry_run: given.switch("dry_run")?,
        verify: given.switch("verify")?,
        output: jobs::Output { force: given.switch("force")?, no_sync: given.switch("no_sync")? },
        side_files: side_files(given)?,
        digests: digests(given)?,
        editing: jobs::Editing {
            exclude: given.list("exclude", text)?,
            rename: given.list("rename", text)?,
            chat_template: given.optional("chat_template", path)?,
        },
        quant: quant(given)?,
        sharing: jobs::Sharing {
            worker: given.optional("worker", |value| jobs::parse_worker(&text(value)?))?,
            finish: given.switch("finish")?,
            resume: given.switch("resume")?,
        },
        resources: resources(given)?,
    })
}

/// With the keyword `others`, a merge.
#[pyfunction]
pub(crate) fn convert(keywords: Bound<'_, PyDict>, progress: Option<Py<PyAny>>) -> Answer<'_> {
    let given = Keywords(keywords);
    let conversion = conversion(&given)?;
    if !given.0.contains("others")? {
        return run(given, progress, |host| conversion.run(true, host));
    }
    let request = jobs::Merge {
        conversion,
        others: given.list("others", source)?,
        method: given.required("method", parsed)?,
        weights: given.words("weights")?,
    };
    run(given, progress, |host| request.run(true, host))
}

#[pyfunction]
pub(crate) fn verify(keywords: Bound<'_, PyDict>, progress: Option<Py<PyAny>>) -> Answer<'_> {
    let given = Keywords(keywords);
    let request =
        jobs::Verify { source: given.required("source", source)?, resources: resources(&given)? };
    run(given, progress, |host| request.run(as_keyword, host))
}

#[pyfunction]
pub(crate) fn diff(keywords: Bound<'_, PyDict>, progress: Option<Py<PyAny>>) -> Answer<'_> {
    let given = Keywords(keywords);
    let request = jobs::Diff {
        before: given.required("before", source)?,
        after: given.required("after", source)?,
        pattern: given.optional("pattern", text)?,
        tolerance: given
            .optional("tolerance", |value| value.extract().or_else(|_| parsed(value)))?,
        html: given.optional("html", path)?,
        output: jobs::Output { force: given.switch("force")?, no_sync: given.switch("no_sync")? },
        side_files: side_files(&given)?,
        digests: digests(&given)?,
        resources: resources(&given)?,
    };
    run(given, progress, |host| request.run(host))
}

#[pyfunction]
pub(crate) fn stats(keywords: Bound<'_, PyDict>, progress: Option<Py<PyAny>>) -> Answer<'_> {
    let given = Keywords(keywords);
    let request = jobs::Stats {
        source: given.required("source", source)?,
        pattern: given.optional("pattern", text)?,
        digests: digests(&given)?,
        resources: resources(&given)?,
    };
    run(given, progress, |host| request.run(host))
}

#[pyfunction]
pub(crate) fn id(keywords: Bound<'_, PyDict>, progress: Option<Py<PyAny>>) -> Answer<'_> {
    let given = Keywords(keywords);
    let request = jobs::Id {
        source: given.required("source", source)?,
        parts: given.optional("parts", parsed)?,
        algorithm: given.required("algorithm", parsed)?,
        resources: resources(&given)?,
    };
    run(given, progress, |host| request.run(host))
}

/// The `weigh` script.
#[pyfunction]
pub(crate) fn main(py: Python<'_>, arguments: Vec<std::ffi::OsString>) -> u8 {
    py.detach(|| weighbridge_cli::run(arguments))
}

#[pyfunction]
pub(crate) fn format_of(path: PathBuf) -> Option<String> {
    weighbridge::Format::from_extension(path).map(|format| format.to_string())
}
