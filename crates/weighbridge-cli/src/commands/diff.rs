//! `weigh diff`.

use std::fmt::Write as _;
use std::path::PathBuf;

use clap::Args;
use serde_json::json;
use weighbridge::{KeyChange, Tensor, TensorChange, Value, escape};

use super::{ls, meta};
use crate::args::{self, SOURCE_HELP, WorkerArgs};
use crate::console::Console;
use crate::failure::{Answer, Outcome};
use crate::{table, units};

/// Compare two models by their values, across types and formats; exit 1 if they differ
#[derive(Args)]
pub(crate) struct Diff {
    #[arg(value_name = "A", help = SOURCE_HELP)]
    before: PathBuf,

    /// The model to compare it with
    #[arg(value_name = "B")]
    after: PathBuf,

    /// Print JSON
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    workers: WorkerArgs,
}

impl Diff {
    pub(crate) fn run(self, console: &Console) -> Outcome {
        let (before, after) =
            (args::open(&self.before, console)?, args::open(&self.after, console)?);
        let diff = weighbridge::diff(&before, &after, &self.workers.workers(console))?;
        console.notes(&diff.notes);
        let printed =
            if self.json { console.json(&json(&diff)) } else { console.print(&text(&diff)) };
        Answer::after(printed, diff.is_empty())
    }
}

fn json(diff: &weighbridge::Diff) -> serde_json::Value {
    let rows = |tensors: &[Tensor]| json!(Vec::from_iter(tensors.iter().map(ls::Row::of)));
    let tensor = |change: &TensorChange| {
        json!({
            "name": change.before.name(),
            "before": ls::Row::of(&change.before),
            "after": ls::Row::of(&change.after),
            "values_changed": change.size.map(|size| size.values),
            "max_error": change.size.map(|size| meta::float_json(size.max_error)),
            "relative_error": change.size.map(|size| meta::float_json(size.relative_error)),
        })
    };
    let key = |change: &KeyChange| {
        let typed =
            |value: &Value| json!({"type": value.type_name(), "value": meta::value_json(value)});
        let (before, after) = (change.before.as_ref().map(typed), change.after.as_ref().map(typed));
        json!({"key": change.key, "tensor": change.tensor, "before": before, "after": after})
    };
    json!({
        "same": diff.is_empty(),
        "equal": diff.equal,
        "retyped": diff.retyped,
        "added": rows(&diff.added),
        "removed": rows(&diff.removed),
        "changed": Vec::from_iter(diff.changed.iter().map(tensor)),
        "keys": Vec::from_iter(diff.keys.iter().map(key)),
        "side_files": diff.side_files,
        "notes": diff.notes,
    })
}

fn text(diff: &weighbridge::Diff) -> String {
    let mut text = String::new();
    if !diff.changed.is_empty() {
        let headings = ["changed", "from", "to", ">values", ">max error", ">relative error"];
        text += &table::render(headings, diff.changed.iter().map(changed_row));
    }
    for (sign, tensors) in [('-', &diff.removed), ('+', &diff.added)] {
        for tensor in tensors {
            let _ = writeln!(
                text,
                "{sign} tensor {}",
                escape(&format!("{}  {}", tensor.name(), described(tensor)))
            );
        }
    }
    for KeyChange { tensor, key, before, after, .. } in &diff.keys {
        let owner = tensor.as_ref().map_or_else(String::new, |tensor| format!(" of {tensor}"));
        for (sign, value) in [('-', before), ('+', after)] {
            if let Some(value) = value {
                let line = format!("{key}{owner}  {} {}", value.type_name(), meta::abridged(value));
                let _ = writeln!(text, "{sign} key {}", escape(&line));
            }
        }
    }
    diff.side_files.iter().for_each(|name| _ = writeln!(text, "~ side file {}", escape(name)));

    let counts = [
        (diff.retyped, "of them stored differently"),
        (diff.changed.len(), "changed"),
        (diff.added.len(), "added"),
        (diff.removed.len(), "removed"),
        (diff.keys.len(), "of the keys changed"),
        (diff.side_files.len(), "of the side files changed"),
    ];
    let counts = counts
        .iter()
        .filter(|(count, _)| *count > 0)
        .map(|(count, what)| format!(", {count} {what}"));
    let verdict = if diff.is_empty() { "same" } else { "different" };
    format!(
        "{text}{verdict}: {} equal{}\n",
        units::count(diff.equal, "tensor"),
        String::from_iter(counts)
    )
}

fn changed_row(TensorChange { before, after, size, .. }: &TensorChange) -> [String; 6] {
    let name = before.name().to_owned();
    let Some(size) = size else {
        return [name, described(before), described(after), "-".into(), "-".into(), "-".into()];
    };
    let (max, relative) = (units::figure(size.max_error), units::figure(size.relative_error));
    [name, before.storage(), after.storage(), size.values.to_string(), max, relative]
}

fn described(tensor: &Tensor) -> String {
    format!("{} {:?}", tensor.storage(), tensor.shape())
}
