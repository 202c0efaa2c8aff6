//! Comparing two models, and the report of it.

use clap::Args;
use serde::{Serialize, Serializer};
use weighbridge::Value;

use super::host::{Digests, Host, Resources, SOURCE_HELP, SideFiles, Source};
use super::rows::{TensorRow, ValueRow, float_json};
use crate::failure::{Failure, Outcome};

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
