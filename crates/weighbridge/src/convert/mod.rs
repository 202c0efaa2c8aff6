//! Converting: transform a model lazily, fit it to its target, and write it in one pass.

mod options;
mod report;
mod stream_writer;
mod transform;

use std::io::Write;
use std::path::Path;

pub use options::ConvertOptions;
pub use report::Report;
pub use stream_writer::StreamWriter;

use crate::error::{Error, Result};
use crate::exec::{self, Publishing};
use crate::format::{self, Script};
use crate::mix::{self, Mixed};
use crate::model::{Format, Model};
use crate::ops;
use crate::plan::{self, Destination, FitOptions, Output};

/// Writes `model` to `destination`: a file, whose extension names the format, or a Hugging Face
/// folder, if the path ends in a separator.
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
    exec::stream(&script, &mut out, &options.workers)?;
    report.add_findings();
    Ok(report)
}

fn plan_stream(
    model: &Model,
    format: Format,
    options: &ConvertOptions,
) -> Result<(Script, Report)> {
    let mut report = prepare(model, format, false, options)?;
    if options.max_shard_size.is_some() || report.split.is_some() {
        return Err(Error::invalid("a stream is one file, so it cannot be sharded"));
    }
    let script = format::container(format).script(&report.model, &options.write)?;
    report.files.push(("-".into(), script.len()));
    Ok((script, report))
}

/// Transforms and fits. The report holds the model to write.
fn prepare(
    model: &Model,
    format: Format,
    is_folder: bool,
    options: &ConvertOptions,
) -> Result<Report> {
    let mut model = model.clone();
    // The caller has had the notes from opening.
    model.notes = Default::default();
    let model = transform::apply(model, format, options)?;
    let Mixed { model, fallbacks, split } = match &options.quant {
        Some(quant) => mix::apply(ops::decoded(model)?, quant, format)?,
        None => Mixed { model, fallbacks: Vec::new(), split: None },
    };
    let may_shard = options.max_shard_size.is_some() || split.is_some();
    let fit = FitOptions { is_folder, may_shard, ..options.fit };
    let model = plan::fit(model, format::container(format), fit)?;
    let mut report = Report::new(format, model);
    (report.fallbacks, report.split) = (fallbacks, split);
    Ok(report)
}

/// A conversion that has been checked and laid out, and has written nothing yet.
pub struct Plan {
    destination: Destination,
    outputs: Vec<Output>,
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
        let format = destination.format(options.format)?;
        let mut report = prepare(model, format, destination.is_folder(), options)?;
        let container = format::container(format);
        let outputs = plan::lay_out(
            &report.model,
            container,
            &options.write,
            &destination,
            options.max_shard_size,
            report.split.as_deref(),
        )?;
        let file = |output: &Output| (destination.path_of(&output.name), output.script.len());
        report.files = outputs.iter().map(file).collect();
        report.files.sort();

        let names = Vec::from_iter(outputs.iter().map(|output| output.name.as_str()));
        if !(destination.is_device() && names.len() == 1) {
            destination.check_spares_inputs(&destination.replaced(&names, true)?, model)?;
        }
        Ok(Self { destination, outputs, options: options.clone(), report })
    }

    /// What running would write.
    pub fn report(&self) -> &Report {
        &self.report
    }

    /// Writes it.
    pub fn run(self) -> Result<Report> {
        let Self { destination, outputs, options, mut report } = self;
        if let ([only], true) = (&outputs[..], destination.is_device()) {
            exec::stream_to_path(&only.script, &destination.path_of(&only.name), &options.workers)?;
            report.add_findings();
            return Ok(report);
        }
        let names = Vec::from_iter(outputs.iter().map(|output| output.name.as_str()));
        destination.replaced(&names, options.force)?;
        let publishing = Publishing { replace: options.force, sync: !options.skip_sync };
        let staged = exec::stage(&destination, &outputs, publishing, &options.workers)?;
        report.add_findings();
        staged.publish()?;
        Ok(report)
    }
}

impl std::fmt::Debug for Plan {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Plan").field(&self.report).finish()
    }
}
