//! The jobs that only read, each with its report.

use clap::Args;
use serde::{Serialize, Serializer};
use weighbridge::{DigestAlgorithm, Error, ErrorKind, Part, Spelling, Tensor, Value, Verification};

use super::host::{
    Digests, Host, PATTERN_HELP, Resources, SOURCE_HELP, SideFiles, Source, name_filter,
};
use super::rows::{TensorRow, ValueRow, float_json};
use crate::failure::{Failure, Outcome};

/// Run every check that the format allows; exit 1 if the model is wrong
#[derive(Args)]
pub struct Verify {
    /// The model to check.
    #[arg(value_name = "SRC", help = SOURCE_HELP)]
    pub source: Source,

    /// How much of the machine it may use.
    #[command(flatten)]
    pub resources: Resources,
}

/// What [`Verify`] checked and found.
#[derive(Serialize)]
pub struct VerifyReport {
    pub(crate) ok: bool,
    pub(crate) content_checked: bool,
    canonical: Option<bool>,
    pub(crate) checks: Vec<String>,
    pub(crate) warnings: Vec<String>,
    /// Those that were found together are listed singly.
    faults: Vec<FaultRow>,
    /// The text of each fault as it was found.
    #[serde(skip)]
    pub(crate) messages: Vec<String>,
}

#[derive(Serialize)]
struct FaultRow {
    rule: Option<String>,
    file: Option<String>,
    tensor: Option<String>,
    message: String,
}

impl Verify {
    /// Runs it. A wrong file is a result, whose messages name options by `spelling`.
    pub fn run(&self, spelling: Spelling, host: &dyn Host) -> Outcome<VerifyReport> {
        let found = match self.source.open(&host.opening(), host) {
            Ok(model) => weighbridge::verify(&model, &self.resources.workers(host))?,
            Err(Failure::Library(error)) if blames_the_file(&error) => {
                let mut found = Verification::default();
                found.faults.push(error);
                found
            }
            Err(failure) => return Err(failure),
        };
        let singly = found.faults.iter().flat_map(|fault| match fault.causes() {
            [] => std::slice::from_ref(fault),
            causes => causes,
        });
        let row = |fault: &Error| FaultRow {
            rule: fault.rule().map(str::to_owned),
            file: fault.file().map(str::to_owned),
            tensor: fault.tensor().map(str::to_owned),
            message: fault.worded(spelling),
        };
        Ok(VerifyReport {
            ok: found.is_ok(),
            content_checked: found.content_checked,
            canonical: found.canonical,
            faults: singly.map(row).collect(),
            messages: found.faults.iter().map(|fault| fault.worded(spelling)).collect(),
            checks: found.checks,
            warnings: found.warnings,
        })
    }
}

fn blames_the_file(error: &Error) -> bool {
    use ErrorKind::{Malformed, OverLimit, UnknownVersion, Unrecognized};
    matches!(error.kind(), Malformed | Unrecognized | UnknownVersion | OverLimit)
        || error.causes().iter().any(blames_the_file)
}

/// Compare two models by their values, across types and formats; exit 1 if they differ
#[derive(Args)]
pub struct Diff {
    /// The first model.
    #[arg(value_name = "A", help = SOURCE_HELP)]
    pub before: Source,

    /// The model to compare it with
    #[arg(value_name = "B")]
    pub after: Source,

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

/// How two models differ.
#[derive(Serialize)]
pub struct DiffReport {
    pub(crate) same: bool,
    pub(crate) equal: usize,
    pub(crate) retyped: usize,
    pub(crate) added: Vec<TensorRow>,
    pub(crate) removed: Vec<TensorRow>,
    pub(crate) changed: Vec<ChangedTensor>,
    pub(crate) keys: Vec<ChangedKey>,
    pub(crate) side_files: Vec<String>,
    notes: Vec<String>,
}

/// The figures are missing where the values cannot be compared.
#[derive(Serialize)]
pub(crate) struct ChangedTensor {
    pub(crate) name: String,
    pub(crate) before: TensorRow,
    pub(crate) after: TensorRow,
    pub(crate) values_changed: Option<u64>,
    #[serde(serialize_with = "as_float")]
    pub(crate) max_error: Option<f64>,
    #[serde(serialize_with = "as_float")]
    pub(crate) relative_error: Option<f64>,
}

#[derive(Serialize)]
pub(crate) struct ChangedKey {
    pub(crate) key: String,
    pub(crate) tensor: Option<String>,
    #[serde(serialize_with = "with_type")]
    pub(crate) before: Option<Value>,
    #[serde(serialize_with = "with_type")]
    pub(crate) after: Option<Value>,
}

fn as_float<S: Serializer>(number: &Option<f64>, out: S) -> Result<S::Ok, S::Error> {
    number.map(float_json).serialize(out)
}

fn with_type<S: Serializer>(value: &Option<Value>, out: S) -> Result<S::Ok, S::Error> {
    value.as_ref().map(|value| ValueRow::new(None, value)).serialize(out)
}

impl Diff {
    /// Runs it.
    pub fn run(&self, host: &dyn Host) -> Outcome<DiffReport> {
        let plain = self.digests.opening(host);
        let open = |source: &Source| source.open(&self.side_files.added_to(plain.clone()), host);
        let is_unmatched = |opened: &Outcome<_>| matches!(opened, Err(Failure::Library(error)) if error.rule() == Some("side_file.unmatched"));
        // A pattern need match on one side only.
        let (before, after) = match (open(&self.before), open(&self.after)) {
            (before, Ok(after)) if is_unmatched(&before) => {
                (self.before.open(&plain, host)?, after)
            }
            (Ok(before), after) if is_unmatched(&after) => (before, self.after.open(&plain, host)?),
            (before, after) => (before?, after?),
        };
        let diff = weighbridge::diff(&before, &after, &self.resources.workers(host))?;
        host.notes(&diff.notes);
        Ok(DiffReport {
            same: diff.is_empty(),
            equal: diff.equal,
            retyped: diff.retyped,
            added: diff.added.iter().map(TensorRow::of).collect(),
            removed: diff.removed.iter().map(TensorRow::of).collect(),
            changed: Vec::from_iter(diff.changed.iter().map(|change| ChangedTensor {
                name: change.before.name().to_owned(),
                before: TensorRow::of(&change.before),
                after: TensorRow::of(&change.after),
                values_changed: change.size.map(|size| size.values),
                max_error: change.size.map(|size| size.max_error),
                relative_error: change.size.map(|size| size.relative_error),
            })),
            keys: Vec::from_iter(diff.keys.into_iter().map(|change| ChangedKey {
                key: change.key,
                tensor: change.tensor,
                before: change.before,
                after: change.after,
            })),
            side_files: diff.side_files,
            notes: diff.notes,
        })
    }
}

/// Show each tensor's range, mean, deviation, zeros, non-finite values and histogram
#[derive(Args)]
pub struct Stats {
    /// The model to summarise.
    #[arg(value_name = "SRC", help = SOURCE_HELP)]
    pub source: Source,

    /// Which of its tensors.
    #[arg(help = PATTERN_HELP)]
    pub pattern: Option<String>,

    /// Whether the input's digests are checked.
    #[command(flatten)]
    pub digests: Digests,

    /// How much of the machine it may use.
    #[command(flatten)]
    pub resources: Resources,
}

/// The figures of each tensor that [`Stats`] chose.
#[derive(Serialize)]
pub struct StatsReport {
    pub(crate) tensors: Vec<TensorStats>,
}

#[derive(Serialize)]
pub(crate) struct TensorStats {
    pub(crate) name: String,
    #[serde(rename = "type")]
    dtype: String,
    #[serde(skip)]
    pub(crate) storage: String,
    shape: Vec<u64>,
    pub(crate) min: Option<f64>,
    pub(crate) max: Option<f64>,
    pub(crate) mean: Option<f64>,
    pub(crate) deviation: Option<f64>,
    pub(crate) zeros: u64,
    pub(crate) nans: u64,
    pub(crate) infinities: u64,
    pub(crate) histogram: Vec<u64>,
}

impl Stats {
    /// Runs it.
    pub fn run(&self, host: &dyn Host) -> Outcome<StatsReport> {
        let stored = self.source.open(&self.digests.opening(host), host)?;
        let model = stored.with_training_state()?.decoded()?;
        let is_wanted = name_filter(self.pattern.as_deref());
        let tensors = model.tensors().iter().filter(|tensor| is_wanted(tensor.name()));
        let workers = self.resources.workers(host);
        let parts = Vec::from_iter(tensors.clone().flat_map(Tensor::parts));
        let stats = model
            .with_checks(&parts, &workers, || weighbridge::stats(tensors.clone(), &workers))?;
        let rows = tensors.zip(stats).map(|(tensor, stats)| TensorStats {
            name: tensor.name().to_owned(),
            dtype: tensor.dtype().to_string(),
            storage: tensor.storage(),
            shape: tensor.shape().to_vec(),
            min: stats.min,
            max: stats.max,
            mean: stats.mean,
            deviation: stats.deviation,
            zeros: stats.zeros,
            nans: stats.nans,
            infinities: stats.infinities,
            histogram: stats.histogram,
        });
        Ok(StatsReport { tensors: rows.collect() })
    }
}

/// Print a digest of the tensors that is the same in every format. It leaves keys and side files
/// out, and trusts the digests that a file states, which verify checks
#[derive(Args)]
pub struct Id {
    /// The model to identify.
    #[arg(value_name = "SRC", help = SOURCE_HELP)]
    pub source: Source,

    /// Hash the tensors' bytes with xxh3, which is fast, or sha256, which cannot be forged
    /// [default: as a .zt states, else xxh3]
    #[arg(long, value_name = "ALGORITHM")]
    pub parts: Option<DigestAlgorithm>,

    /// Hash the whole with this
    #[arg(long, default_value_t = DigestAlgorithm::SHA256)]
    pub algorithm: DigestAlgorithm,

    /// How much of the machine it may use.
    #[command(flatten)]
    pub resources: Resources,
}

/// A model's identity, and how its parts were hashed.
#[derive(Serialize)]
pub struct IdReport {
    pub(crate) id: String,
    parts: String,
}

impl Id {
    /// Runs it.
    pub fn run(&self, host: &dyn Host) -> Outcome<IdReport> {
        let model = self.source.open(&host.opening(), host)?;
        let id =
            weighbridge::id_by(&model, self.parts, self.algorithm, &self.resources.workers(host))?;
        // A zip archive's CRC-32 is too weak to stand for a part.
        let stated = model.tensors().iter().flat_map(Tensor::parts).filter_map(Part::digest);
        let stated = stated.filter_map(|digest| Some(digest.to_string().split_once(':')?.0.into()));
        let mut names = self.parts.iter().map(ToString::to_string).chain(stated);
        let parts = names.find(|name| name != "crc32").unwrap_or(DigestAlgorithm::XXH3.to_string());
        Ok(IdReport { id: id.to_string(), parts })
    }
}
