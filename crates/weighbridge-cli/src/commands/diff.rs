//! `weigh diff`.

use std::fmt::Write as _;

use clap::Args;
use weighbridge::escape;

use super::meta;
use crate::console::Console;
use crate::failure::{Answer, Outcome};
use crate::jobs::{self, ChangedTensor, DiffReport, LayerChange};
use crate::{table, units};

/// Compare two models by their values, across types and formats. Exit 1 if they differ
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
    if let Some(error) = diff.relative_error {
        let _ = writeln!(text, "relative error {} {}", units::figure(error), diff.scope_of_error());
    }
    if !diff.changed.is_empty() {
        // With one tensor to a layer, the table of tensors says it all.
        if diff.layers.iter().any(|layer| layer.tensor_count > 1) {
            let headings = ["layer", ">tensors", ">relative error", "worst tensor"];
            text += &format!("\n{}", table::render(headings, diff.layers.iter().map(layer_row)));
        }
        text += if text.is_empty() { "" } else { "\n" };
        let headings = ["changed", "from", "to", ">values", ">max error", ">relative error"];
        text += &table::render(headings, diff.changed.iter().map(changed_row));
    }
    for (sign, tensors) in [('-', &diff.removed), ('+', &diff.added)] {
        for tensor in tensors {
            let _ = writeln!(
                text,
                "{sign} tensor {}",
                escape(&format!("{}  {}", tensor.name, tensor.described()))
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
    text + &diff.verdict() + "\n"
}

fn figure(value: Option<f64>) -> String {
    value.map_or("-".into(), units::figure)
}

fn layer_row(layer: &LayerChange) -> [String; 4] {
    let worst = if layer.worst_tensor == layer.name { "" } else { &layer.worst_tensor };
    [layer.name.clone(), layer.tensor_count.to_string(), figure(layer.relative_error), worst.into()]
}

fn changed_row(change: &ChangedTensor) -> [String; 6] {
    let [from, to] = change.sides();
    [
        change.name.clone(),
        from,
        to,
        change.values_changed.map_or("-".into(), |count| count.to_string()),
        figure(change.max_error),
        figure(change.relative_error),
    ]
}
