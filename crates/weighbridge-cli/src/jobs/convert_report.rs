//! What a conversion wrote, or would write.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use serde::{Serialize, Serializer};
use weighbridge::{Mix, Report};

use super::rows::{Sizes, TensorRow};

/// The report of one model, or of a set of mixes with a report for each.
#[derive(Serialize)]
pub struct ConvertReport {
    format: String,
    pub(crate) dry_run: bool,
    pub(crate) files: Vec<FileRow>,
    pub(crate) bytes: u64,
    /// Otherwise the sizes of the files are upper bounds.
    pub(crate) exact: bool,
    /// A set has this in each of its `mixes` instead.
    #[serde(flatten)]
    pub(crate) contents: Option<Contents>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) mixes: Vec<ConvertReport>,
    /// Its file is not among `files`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) mmproj: Option<Box<ConvertReport>>,
    /// The checksums, the README and the Modelfile, which are not among `files`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) release: Vec<FileRow>,
    notes: Vec<String>,
}

#[derive(Serialize)]
pub(crate) struct Contents {
    #[serde(flatten)]
    pub(crate) sizes: Sizes,
    pub(crate) tensors: Vec<TensorRow>,
    pub(crate) fallbacks: Vec<FallbackRow>,
    pub(crate) quant: Option<String>,
    pub(crate) relative_error: Option<f64>,
}

#[derive(Serialize)]
pub(crate) struct FallbackRow {
    pub(crate) tensor: String,
    pub(crate) wanted: String,
    pub(crate) given: String,
}

#[derive(Clone, Serialize)]
pub(crate) struct FileRow {
    #[serde(serialize_with = "as_text")]
    pub(crate) path: PathBuf,
    bytes: u64,
}

/// Serde refuses a path that is not UTF-8.
fn as_text<S: Serializer>(path: &Path, out: S) -> Result<S::Ok, S::Error> {
    out.collect_str(&path.display())
}

impl ConvertReport {
    pub(crate) fn of(report: &Report, mix: Option<&Mix>, dry_run: bool) -> Self {
        let mut tensors = Vec::from_iter(report.tensors().iter().map(TensorRow::of));
        for (row, &error) in tensors.iter_mut().zip(report.tensor_errors().unwrap_or_default()) {
            row.relative_error = Some(error);
        }
        let fallbacks = report.fallbacks().iter().map(|fallback| FallbackRow {
            tensor: fallback.tensor().to_owned(),
            wanted: fallback.wanted().to_string(),
            given: fallback.given().to_string(),
        });
        let row = |(path, bytes): (&Path, u64)| FileRow { path: path.into(), bytes };
        Self {
            format: report.format().to_string(),
            dry_run,
            files: report.files().map(row).collect(),
            bytes: report.byte_len(),
            exact: report.is_exact(),
            contents: Some(Contents {
                sizes: Sizes::of(report.tensors()),
                tensors,
                fallbacks: fallbacks.collect(),
                quant: mix.map(Mix::to_string),
                relative_error: report.relative_error(),
            }),
            mixes: Vec::new(),
            mmproj: report.projector().map(|own| Self::of(own, None, dry_run).into()),
            release: report.release_files().map(row).collect(),
            notes: report.notes().to_vec(),
        }
    }

    /// The summary's line on the files of a release, or nothing.
    pub(crate) fn release_line(&self) -> String {
        let paths = Vec::from_iter(self.release.iter().map(|file| file.path.to_string_lossy()));
        let verb = if self.dry_run { "would write" } else { "wrote" };
        match paths.is_empty() {
            true => String::new(),
            false => format!("{verb} {}\n", weighbridge::escape(&paths.join(", "))),
        }
    }

    /// `reports` has one for each of `mixes`, and is not empty.
    pub(super) fn of_set(reports: &[Report], mixes: &[Mix], dry_run: bool) -> Self {
        let each = reports.iter().zip(mixes);
        let mut mixes =
            Vec::from_iter(each.map(|(report, mix)| Self::of(report, Some(mix), dry_run)));
        Self {
            format: mixes[0].format.clone(),
            dry_run,
            files: mixes.iter().flat_map(|mix| &mix.files).cloned().collect(),
            bytes: mixes.iter().map(|mix| mix.bytes).fold(0, u64::saturating_add),
            exact: mixes.iter().all(|mix| mix.exact),
            contents: None,
            mmproj: mixes[0].mmproj.take(),
            release: std::mem::take(&mut mixes[0].release),
            mixes,
            notes: distinct_notes(reports.iter()),
        }
    }
}

/// Each note once, as most are the same for every mix.
pub(super) fn distinct_notes<'a>(reports: impl Iterator<Item = &'a Report>) -> Vec<String> {
    let mut seen = HashSet::new();
    reports.flat_map(Report::notes).filter(|note| seen.insert(*note)).cloned().collect()
}
