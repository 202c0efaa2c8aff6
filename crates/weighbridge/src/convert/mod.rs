//! Converting: transform a model lazily, fit it to its target, and write it in one pass.

mod adapters;
#[cfg(test)]
mod crash_tests;
mod digests;
mod earlier;
mod fingerprint;
mod fucina;
mod jobs;
mod options;
mod read_back;
mod report;
mod set;
mod stream_writer;
mod ternarize;
mod transform;
#[cfg(feature = "remote")]
mod upload;

use std::io::Write;
use std::path::Path;

pub use fucina::Ptqtp;
pub use options::ConvertOptions;
pub use report::Report;
pub use set::SetPlan;
pub use stream_writer::StreamWriter;
pub use ternarize::EmbedType;

use crate::error::{Error, Result};
use crate::exec::{self, Staged};
use crate::fit::{FitOptions, Output};
use crate::format::fucina::{ADAPTERS_FILE, OPTIMIZER_FILE};
use crate::format::{self, Script};
use crate::inspect::verify;
use crate::model::{Format, Model, Part};
use crate::quant::mix;
use crate::quant::mix::Mixed;
use crate::store::Destination;
use crate::{fit, schemes};

/// Writes `model` to `destination`: a file, whose extension names the format, or a Hugging Face
/// folder, if the path ends in a separator.
///
/// With the `remote` feature, either may be at an `s3://` address.
///
/// The destination appears whole or not at all, and a failure leaves what was there.
pub fn convert(
    model: &Model,
    destination: impl AsRef<Path>,
    options: &ConvertOptions,
) -> Result<Report> {
    Plan::new(model, destination, options)?.run()
}

/// Writes `model` as one file of `format` to a pipe, a buffer or any other sink.
pub fn write(
    model: &Model,
    format: Format,
    mut out: impl Write + Send,
    options: &ConvertOptions,
) -> Result<Report> {
    let (script, mut report) = plan_stream(model, format, options)?;
    for source in adapters::with_adapters(model, options) {
        digests::check(&digests::not_copied(source, [&script].into_iter()), &options.workers)?;
    }
    ternarize::measure(&report.model, &options.workers)?;
    let len = exec::stream(&script, &mut out, &options.workers)?;
    report.set_files([("-".into(), len)], true);
    report.add_findings();
    Ok(report)
}

fn plan_stream(
    model: &Model,
    format: Format,
    options: &ConvertOptions,
) -> Result<(Script, Report)> {
    if options.verify {
        return Err(read_back::impossible());
    }
    let mut options = options.clone();
    let mut report = prepare(model, format, None, &mut options)?;
    if options.max_shard_size.is_some() || report.split.is_some() {
        return Err(Error::invalid("a stream is one file, so it cannot be sharded"));
    }
    let script = format::writable(format)?.script(&report.model, &options.write)?;
    report.notes.extend(script.warning.clone());
    Ok((script, report))
}

/// Transforms and fits. The report holds the model to write, and `options` what to write it on.
fn prepare(
    model: &Model,
    format: Format,
    destination: Option<&Destination>,
    options: &mut ConvertOptions,
) -> Result<Report> {
    let is_folder = destination.is_some_and(Destination::is_folder);
    let model = transformed(model, format, is_folder, options)?;
    let mixed = match &options.quant {
        Some(quant) => mix::apply(schemes::decoded(model)?, quant, format)?,
        None => Mixed { model, fallbacks: Vec::new(), split: None, originals: Vec::new() },
    };
    fitted(mixed, format, destination, options)
}

/// The steps before a mix, which several mixes can share.
fn transformed(
    model: &Model,
    format: Format,
    is_folder: bool,
    options: &mut ConvertOptions,
) -> Result<Model> {
    let mut model = model.clone();
    // The caller has had the notes from opening.
    model.notes = Default::default();
    let model = adapters::apply(model, format, options)?;
    earlier::check_format(format, options)?;
    let model = transform::apply(model, format, is_folder, options)?;
    fucina::apply(model, options)
}

/// The steps after a mix.
fn fitted(
    Mixed { model, fallbacks, split, .. }: Mixed,
    format: Format,
    destination: Option<&Destination>,
    options: &mut ConvertOptions,
) -> Result<Report> {
    let is_folder = destination.is_some_and(Destination::is_folder);
    let may_shard = options.max_shard_size.is_some() || split.is_some();
    let fit = FitOptions { is_folder, may_shard, ..options.fit };
    let model = earlier::apply(model, destination, options)?;
    let model = fit::fit(model, format::writable(format)?, fit)?;
    let mut report = Report::new(format, model);
    (report.fallbacks, report.split) = (fallbacks, split);
    Ok(report)
}

/// Refuses to replace a model's file with one that would hold less than it does.
fn check_replaceable(model: &Model, is_output_one_file: bool) -> Result<()> {
    let error = if model.provenance.sources.len() != 1
        || model.provenance.index.is_some()
        || !is_output_one_file
    {
        Error::invalid("only a single file can be replaced in place")
    } else if model.provenance.has_ignored_envelope {
        Error::refused("envelope.ignored", "the file would lose the envelope that was ignored")
    } else {
        return Ok(());
    };
    Err(error.with_hint("write a changed copy instead"))
}

/// A conversion that has been checked and laid out, and has written nothing yet.
pub struct Plan {
    destination: Destination,
    outputs: Vec<Output>,
    /// Parts of the source whose digests writing would not check.
    unchecked: Vec<Part>,
    inputs: fingerprint::Inputs,
    options: ConvertOptions,
    report: Report,
}

impl Plan {
    /// Plans what [`convert`] would do. Everything that would be refused is reported here, together.
    pub fn new(
        model: &Model,
        destination: impl AsRef<Path>,
        options: &ConvertOptions,
    ) -> Result<Self> {
        let destination = Destination::new(destination.as_ref())?;
        for (flag, is_set) in [("--verify", options.verify), ("--append", options.append)] {
            if is_set {
                destination.check_local(flag)?;
            }
        }
        let format = destination.format(options.format)?;
        let mut left = options.clone();
        let report = prepare(model, format, Some(&destination), &mut left)?;
        Self::laid_out(model, destination, options, left, report)
    }

    /// `options` are what preparing has left of those `asked`.
    fn laid_out(
        model: &Model,
        destination: Destination,
        asked: &ConvertOptions,
        mut options: ConvertOptions,
        mut report: Report,
    ) -> Result<Self> {
        let (base, sources) = (asked.base.as_ref(), adapters::with_adapters(model, asked));
        let container = format::writable(report.format())?;
        let outputs = fit::lay_out(
            &report.model,
            container,
            &options.write,
            &destination,
            options.max_shard_size,
            report.split.as_deref(),
        )?;
        let file = |output: &Output| (destination.path_of(&output.name), output.script.len());
        let is_exact = outputs.iter().all(|output| output.script.is_exact());
        report.set_files(outputs.iter().map(file), is_exact);
        report.notes.extend(outputs.iter().filter_map(|output| output.script.warning.clone()));

        let names = Output::names(&outputs);
        if destination.is_folder()
            && [OPTIMIZER_FILE, ADAPTERS_FILE].iter().any(|name| destination.path_of(name).exists())
        {
            return Err(Error::refused(
                "output.is_checkpoint",
                "this folder is a training checkpoint",
            )
            .in_file(&destination)
            .with_hint("write to another folder"));
        }
        let others = destination.other_side_files(&names).join(", ");
        if !others.is_empty() {
            report.notes.push(format!(
                "{destination} keeps side files that are not this model's: {others}"
            ));
        }
        if options.verify && destination.is_device() {
            return Err(read_back::impossible());
        }
        if options.in_place {
            check_replaceable(model, names.len() == 1 && !destination.is_device())?;
            options.force = true;
        } else if !(destination.is_device() && names.len() == 1) {
            let replaced = destination.replaced(&names, true)?;
            let imatrix = options.quant.as_ref().and_then(mix::imatrix_as_input);
            for input in base.into_iter().chain(&imatrix).chain(sources.iter().copied()) {
                destination.check_spares_inputs(&replaced, input)?;
            }
        }
        let scripts = || outputs.iter().map(|output| &output.script);
        let mut unchecked = Vec::from_iter(
            sources.iter().flat_map(|source| digests::not_copied(source, scripts())),
        );
        if options.verify {
            unchecked.extend(sources.iter().flat_map(|source| verify::hub_blobs(source)));
        }
        let inputs = fingerprint::Inputs::new(model, asked);
        Ok(Self { destination, outputs, unchecked, inputs, options, report })
    }

    /// What running would write.
    pub fn report(&self) -> &Report {
        &self.report
    }

    /// Writes it.
    pub fn run(mut self) -> Result<Report> {
        if self.options.resume {
            return self.finish();
        }
        #[cfg(feature = "remote")]
        if self.destination.in_bucket().is_some() {
            return self.upload();
        }
        let resumable = self.identity_for_resuming();
        let Self { destination, outputs, options, .. } = &self;
        let mut report = self.report.clone();
        if let ([only], true) = (&outputs[..], destination.is_device()) {
            self.first_passes()?;
            let path = destination.path_of(&only.name);
            let len = exec::stream_to_path(&only.script, &path, &options.workers)?;
            report.set_files([(path, len)], true);
            report.add_findings();
            return Ok(report);
        }
        self.check_room()?;
        self.first_passes()?;
        let publishing = options.publishing();
        let resumable = resumable.as_ref().map(|(identity, shards)| (identity, &shards[..]));
        let staged = exec::stage(destination, outputs, resumable, publishing, &options.workers)?;
        self.publish(staged, report)
    }

    /// Refuses a destination that is taken or too small, ahead of any long pass.
    fn check_room(&self) -> Result<()> {
        self.destination.replaced(&Output::names(&self.outputs), self.options.force)?;
        exec::check_space(&self.destination, &self.outputs)
    }

    /// The read-only passes that come before the first byte is written.
    fn first_passes(&self) -> Result<()> {
        digests::check(&self.unchecked, &self.options.workers)?;
        ternarize::measure(&self.report.model, &self.options.workers)
    }

    fn publish(&self, staged: Staged, mut report: Report) -> Result<Report> {
        let Self { destination, outputs, options, .. } = self;
        let names = Output::names(outputs);
        let paths = names.iter().map(|name| destination.path_of(name));
        report.set_files(paths.zip(staged.sizes.iter().copied()), true);
        report.add_findings();
        let start = names.last().copied().unwrap_or_default();
        if options.verify {
            read_back::check(&staged.folder().join(start), destination, &report.model, options)?;
        }
        if options.in_place {
            let mode = destination.path_of(start).metadata()?.permissions();
            std::fs::set_permissions(staged.folder().join(start), mode)?;
        }
        staged.publish()?;
        Ok(report)
    }
}

impl std::fmt::Debug for Plan {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Plan").field(&self.report).finish()
    }
}
