//! Converting. Every conversion takes the same steps, for one output or for a set of them:
//!
//! 1. [`recipe`] resolves the options, and refuses those that conflict or would do nothing.
//! 2. [`sources`] selects tensors and merges models, and [`edit`] merges adapters, decodes, maps and
//!    prunes. All of that is lazy.
//! 3. [`quant`](crate::quant) assigns each tensor's type.
//! 4. [`plan`] fits the model to its format and lays out the files.
//! 5. [`run`] measures, writes and publishes.

mod amendments;
mod calibration;
mod chat_template;
#[cfg(test)]
mod crash_tests;
mod edit;
mod identity;
mod inputs;
mod losses;
mod merge;
mod options;
mod plan;
mod projector;
mod prune;
mod read_back;
mod recipe;
mod release;
mod report;
mod run;
mod selection;
mod set;
mod sources;
mod stream_writer;
mod types;

use std::io::Write;
use std::path::Path;

pub use calibration::to_calibrate;
pub use merge::{Merge, MergeMethod};
pub use options::ConvertOptions;
pub use report::Report;
pub use set::SetPlan;
pub use stream_writer::StreamWriter;

use self::plan::Job;
use self::recipe::Recipe;
use self::run::Share;
use crate::error::Result;
use crate::model::{Format, Model, Part};
use crate::store::Destination;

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
    out: impl Write + Send,
    options: &ConvertOptions,
) -> Result<Report> {
    Ok(Job::of_stream(model, format, options)?.run_into(out)?.remove(0))
}

/// Writes the bytes of `parts`, which come from `source`, one after another as the file at
/// `destination`. It is published as a model is, and `options` serve only for that.
pub fn save_parts(
    source: &Model,
    parts: &[Part],
    destination: impl AsRef<Path>,
    options: &ConvertOptions,
) -> Result<()> {
    let destination = Destination::new(destination.as_ref())?;
    Job::of_parts(source, parts, destination, options)?.run(Share::All).map(drop)
}

/// A conversion that has been checked and laid out, and has written nothing yet.
pub struct Plan(Job);

impl Plan {
    /// Plans what [`convert`] would do. Everything that would be refused is reported here, together.
    pub fn new(
        model: &Model,
        destination: impl AsRef<Path>,
        options: &ConvertOptions,
    ) -> Result<Self> {
        let destinations = vec![Destination::new(destination.as_ref())?];
        Job::new(Recipe::resolve(model, destinations, None, options)?).map(Self)
    }

    /// What running would write.
    pub fn report(&self) -> &Report {
        &self.0.targets[0].forecast
    }

    /// Writes it.
    pub fn run(self) -> Result<Report> {
        Ok(self.0.run(Share::All)?.remove(0))
    }

    /// Writes the share of the shards that falls to `worker`, which counts from 1 to `workers`.
    ///
    /// Each worker makes the same plan, in any process or on any machine that sees the destination's
    /// file system. The shards wait in a hidden folder for [`finish`](Self::finish), and the
    /// destination stays as it was. The report lists this worker's files.
    ///
    /// ```
    /// use weighbridge::{ConvertOptions, Model, Plan, Tensor, Type};
    /// # let folder = tempfile::tempdir()?;
    /// # let path = folder.path().join("model.zt");
    /// # let mut model = Model::new();
    /// # model.push(Tensor::new("a", Type::U8, &[1], [1])?)?;
    /// # model.push(Tensor::new("b", Type::U8, &[1], [2])?)?;
    ///
    /// let options = ConvertOptions::new().max_shard_size(100_000);
    /// for worker in [2, 1] {
    ///     Plan::new(&model, &path, &options)?.write_shards(worker, 2)?;
    /// }
    /// let report = Plan::new(&model, &path, &options)?.finish()?;
    /// assert_eq!(report.files().count(), 3);
    /// # Ok::<(), weighbridge::Error>(())
    /// ```
    pub fn write_shards(self, worker: usize, workers: usize) -> Result<Report> {
        Ok(self.0.run(Share::Worker { worker, workers })?.remove(0))
    }

    /// Checks every byte of the shards that [`write_shards`](Self::write_shards) left, and publishes
    /// them: the same files that [`run`](Self::run) gives. A missing or damaged shard is an error,
    /// or with [`resume`](ConvertOptions::resume) is written here. A failure keeps the rest.
    pub fn finish(self) -> Result<Report> {
        Ok(self.0.run(Share::Finish)?.remove(0))
    }
}

impl std::fmt::Debug for Plan {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Plan").field(self.report()).finish()
    }
}
