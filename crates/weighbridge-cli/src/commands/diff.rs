//! `weigh diff`.

use std::fmt::Write as _;

use clap::Args;
use weighbridge::escape;

use super::meta;
use crate::console::Console;
use crate::failure::{Answer, Outcome};
use crate::jobs::{self, ChangedTensor, DiffReport, TensorRow};
use crate::{table, units};

/// Compare two models by their values, across types and formats; exit 1 if they differ
#[derive(Args)]
#[group(skip)]
pub(crate) struct Diff {
    /// Print JSON
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    request: jobs::Diff,
}

impl Diff {
    pub(crate) fn run(self, console: &Console) -> Outcome {
        let diff = self.request.run(console)?;
        let printed = if self.json { console.json(&diff) } else { console.print(&text(&diff)) };
        Answer::after(printed, diff.same)
    }
}

fn text(diff: &DiffReport) -> String {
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
                escape(&format!("{}  {}", tensor.name, described(tensor)))
            );
        }
    }
    for change in &diff.keys {
        let (tensor, key) = (&change.tensor, &change.key);
        let owner = tensor.as_ref().map_or_else(String::new, |tensor| format!(" of {tensor}"));
        for (sign, value) in [('-', &change.before), ('+', &change.after)] {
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
    let verdict = if diff.same { "same" } else { "different" };
    format!(
        "{text}{verdict}: {} equal{}\n",
        units::count(diff.equal, "tensor"),
        String::from_iter(counts)
    )
}

fn changed_row(change: &ChangedTensor) -> [String; 6] {
    let side = |tensor: &TensorRow| match change.values_changed {
        Some(_) => tensor.storage().to_owned(),
        None => described(tensor),
    };
    let figure = |value: Option<f64>| value.map_or("-".into(), units::figure);
    [
        change.name.clone(),
        side(&change.before),
        side(&change.after),
        change.values_changed.map_or("-".into(), |count| count.to_string()),
        figure(change.max_error),
        figure(change.relative_error),
    ]
}

fn described(tensor: &TensorRow) -> String {
    format!("{} {:?}", tensor.storage(), tensor.shape)
}
