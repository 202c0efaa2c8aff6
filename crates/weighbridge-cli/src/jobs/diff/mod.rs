//! Comparing two models.

mod page;
mod report;
mod scale;

use std::path::{Path, PathBuf};

use clap::Args;
use weighbridge::{Model, Tensor, Type, Workers};

pub use self::report::DiffReport;
pub(crate) use self::report::{ChangedTensor, LayerChange};
use super::convert::Output;
use super::host::{Digests, Host, Resources, SOURCE_HELP, SideFiles, Source, name_filter};
use crate::failure::{Failure, Outcome, need};

/// Compare two models by their values, across types and formats; exit 1 if they differ
#[derive(Args)]
pub struct Diff {
    /// The first model.
    #[arg(value_name = "A", help = SOURCE_HELP)]
    pub before: Source,

    /// The model to compare it with
    #[arg(value_name = "B")]
    pub after: Source,

    /// Compare only tensors whose name contains this, or matches it if it has * or ?. Keys and
    /// other files are then left out
    pub pattern: Option<String>,

    /// Accept a tensor whose relative error is at most this, such as 0.001
    #[arg(long, value_name = "ERROR")]
    pub tolerance: Option<f64>,

    /// Also draw the error by layer and kind of tensor, as a web page in this .html file
    #[arg(long, value_name = "FILE")]
    pub html: Option<PathBuf>,

    /// How the page is published.
    #[command(flatten)]
    pub output: Output,

    /// Which other files belong to a model.
    #[command(flatten)]
    pub side_files: SideFiles,

    /// Whether the input's digests are checked.
    #[command(flatten)]
    pub digests: Digests,

    /// How much of the machine it may use.
    #[command(flatten)]
    pub resources: Resources,
}

impl Diff {
    /// Runs it.
    pub fn run(&self, host: &dyn Host) -> Outcome<DiffReport> {
        self.check()?;
        let (models, workers) = (self.open(host)?, self.resources.workers(host));
        let [before, after] = &models;
        let diff = match self.pattern.as_deref() {
            None => weighbridge::diff(before, after, &workers),
            pattern => weighbridge::Diff::of_tensors(before, after, name_filter(pattern), &workers),
        }?;
        host.notes(&diff.notes);
        let report = DiffReport::of(&diff, self.tolerance);
        if let Some(path) = &self.html {
            let titles = [&self.before, &self.after].map(title);
            let page =
                page::render(&titles, self.pattern.as_deref(), self.tolerance, &diff, &report);
            host.before_writing(path)?;
            self.publish(page, path, &models, workers)?;
        }
        Ok(report)
    }

    /// Comparing may take minutes, so what is wrong with the page's name is told first.
    fn check(&self) -> Outcome<()> {
        if self.tolerance.is_some_and(|tolerance| !(0.0..f64::INFINITY).contains(&tolerance)) {
            return Err(Failure::option("tolerance", "needs a number of 0 or more, such as 0.001"));
        }
        let publishing = [("force", self.output.force), ("no_sync", self.output.no_sync)];
        need(&publishing, &[("html", self.html.is_some())])?;
        let Some(path) = &self.html else { return Ok(()) };
        let name = path.to_string_lossy().to_ascii_lowercase();
        if !name.ends_with(".html") && !name.ends_with(".htm") {
            return Err(Failure::option("html", "needs a name that ends in .html"));
        }
        if path.is_file() && !self.output.force {
            let problem = format!("names {}, which exists: to replace it, pass", path.display());
            return Err(Failure::Option { name: "html", problem, others: vec!["force"] });
        }
        Ok(())
    }

    fn open(&self, host: &dyn Host) -> Outcome<[Model; 2]> {
        let plain = self.digests.opening(host);
        let open = |source: &Source| source.open(&self.side_files.added_to(plain.clone()), host);
        let is_unmatched = |opened: &Outcome<_>| match opened {
            Err(Failure::Library(error)) => error.rule() == Some("side_file.unmatched"),
            _ => false,
        };
        // A side file's pattern need match on one side only.
        Ok(match (open(&self.before), open(&self.after)) {
            (before, Ok(after)) if is_unmatched(&before) => {
                [self.before.open(&plain, host)?, after]
            }
            (Ok(before), after) if is_unmatched(&after) => [before, self.after.open(&plain, host)?],
            (before, after) => [before?, after?],
        })
    }

    fn publish(
        &self,
        page: String,
        path: &Path,
        [before, after]: &[Model; 2],
        workers: Workers,
    ) -> Outcome<()> {
        let options = self.before.protected_in(self.output.options().workers(workers));
        let mut options = self.after.protected_in(options);
        // The library spares the files of the one model that it is given.
        if let Source::Path(folder) = &self.after {
            let files = after.side_files().iter().map(|file| folder.join(file.name()));
            options = files.fold(options, |options, file| options.protect(file));
        }
        let bytes = Tensor::new("page", Type::U8, &[page.len() as u64], page.into_bytes())?;
        Ok(weighbridge::save_parts(before, bytes.parts(), path, &options)?)
    }
}

/// The last name of a path or an address. A page is passed on, so it tells of no folder, login or
/// signed query.
fn title(source: &Source) -> String {
    let name = source.name();
    let path = match name.split_once("://") {
        Some((_, address)) => address.split('?').next().unwrap_or_default(),
        None => &name,
    };
    let path = Path::new(path);
    let last = path.file_name().map_or(path.as_os_str(), |last| last).to_string_lossy();
    let is_host = name.contains("://") && path.components().count() == 1;
    last.rsplit('@').next().filter(|_| is_host).unwrap_or(&last).to_owned()
}
