//! What `weigh convert` says of a plan or a finished run.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::Serialize;
use weighbridge::{Report, escape};

use crate::commands::ls;
use crate::table::Sizes;
use crate::units;

#[derive(Serialize)]
pub(crate) struct Json<'a> {
    format: String,
    dry_run: bool,
    files: Vec<File>,
    bytes: u64,
    /// Otherwise the sizes of the files are upper bounds.
    exact: bool,
    #[serde(flatten)]
    sizes: Sizes,
    tensors: Vec<ls::Row<'a>>,
    fallbacks: Vec<FallbackRow<'a>>,
    notes: &'a [String],
}

#[derive(Serialize)]
struct FallbackRow<'a> {
    tensor: &'a str,
    wanted: String,
    given: String,
}

#[derive(Serialize)]
struct File {
    path: String,
    bytes: u64,
}

pub(crate) fn json(report: &Report, dry_run: bool) -> Json<'_> {
    Json {
        format: report.format().to_string(),
        dry_run,
        files: report
            .files()
            .map(|(path, bytes)| File { path: path.display().to_string(), bytes })
            .collect(),
        bytes: report.byte_len(),
        exact: report.is_exact(),
        sizes: Sizes::of(report.tensors()),
        tensors: report.tensors().iter().map(ls::Row::of).collect(),
        fallbacks: Vec::from_iter(report.fallbacks().iter().map(|fallback| FallbackRow {
            tensor: fallback.tensor(),
            wanted: fallback.wanted().to_string(),
            given: fallback.given().to_string(),
        })),
        notes: report.notes(),
    }
}

pub(super) fn plan(report: &Report) -> String {
    let tensors = ls::text(&Vec::from_iter(report.tensors().iter().map(ls::Row::of)));
    format!("{tensors}\n{} ({} bytes)\n", overview(report, "would write"), report.byte_len())
}

pub(crate) fn closing(report: &Report, took: Duration) -> String {
    format!("{}, in {:.1} s\n", overview(report, "wrote"), took.as_secs_f64())
}

fn overview(report: &Report, verb: &str) -> String {
    let sizes = Sizes::of(report.tensors());
    let paths = Vec::from_iter(report.files().map(|(path, _)| path));
    let files = match paths[..] {
        [only] => only.display().to_string(),
        _ => {
            let folder = paths
                .iter()
                .filter_map(|path| path.parent())
                .min_by_key(|folder| folder.as_os_str().len());
            let folder =
                folder.map(|folder| folder.display().to_string()).filter(|name| !name.is_empty());
            format!("{} in {}", units::count(paths.len(), "file"), folder.as_deref().unwrap_or("."))
        }
    };
    format!(
        "{}{}{verb} {}: {}{}, {:.2} bits per weight",
        sizes.table(),
        fallbacks(report),
        escape(&files),
        if report.is_exact() { "" } else { "at most " },
        units::size(report.byte_len()),
        sizes.all.bits_per_weight
    )
}

/// A line for each change of type. Names that differ only in their numbers are shown once.
fn fallbacks(report: &Report) -> String {
    let mut changes = BTreeMap::<_, (usize, BTreeSet<String>)>::new();
    for fallback in report.fallbacks() {
        let change = format!("{} to {}", fallback.wanted(), fallback.given());
        let (count, names) = changes.entry(change).or_default();
        let parts = fallback.tensor().split('.');
        let parts = parts.map(|part| if part.parse::<u64>().is_ok() { "*" } else { part });
        names.insert(Vec::from_iter(parts).join("."));
        *count += 1;
    }
    let line = |(change, (count, names)): (String, (usize, BTreeSet<String>))| {
        let (tensors, names) = (units::count(count, "tensor"), Vec::from_iter(names).join(", "));
        format!("{tensors} fell back from {change}, as rows do not divide: {}\n", escape(&names))
    };
    changes.into_iter().map(line).collect()
}
