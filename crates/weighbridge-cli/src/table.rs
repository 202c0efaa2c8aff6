//! Aligned columns, and the tables that several commands print.

use std::fmt::Write as _;

use weighbridge::escape;

use crate::jobs::{Sizes, TensorRow};
use crate::units;

/// A cell wider than this does not widen its column for every other row.
const WIDEST: usize = 80;

/// Lays out `rows` under `headings`, escaping every cell. A heading that starts with `>` aligns
/// its column to the right.
pub(crate) fn render<const N: usize>(
    headings: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let titles = headings.map(|heading| heading.trim_start_matches('>').to_owned());
    let escaped = rows.into_iter().map(|row| row.map(|cell| escape(&cell).into_owned()));
    let rows = Vec::from_iter([titles].into_iter().chain(escaped));
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0).min(WIDEST)
    });
    let mut text = String::new();
    for row in &rows {
        for ((cell, width), heading) in row.iter().zip(widths).zip(headings) {
            let _ = match heading.starts_with('>') {
                true => write!(text, "{cell:>width$}  "),
                false => write!(text, "{cell:<width$}  "),
            };
        }
        text.truncate(text.trim_end_matches(' ').len());
        text.push('\n');
    }
    text
}

pub(crate) fn sizes(sizes: &Sizes) -> String {
    let rows = sizes.types.iter().map(|row| {
        [
            row.dtype.clone(),
            row.totals.tensors.to_string(),
            units::weights(row.totals.weights),
            units::size(row.totals.bytes),
            if row.totals.weights > 0 {
                format!("{:.2}", row.totals.bits_per_weight)
            } else {
                "-".into()
            },
        ]
    });
    render(["type", ">tensors", ">weights", ">size", ">bits/weight"], rows)
}

pub(crate) fn tensors(rows: &[TensorRow]) -> String {
    render(["name", "type", "shape", ">size", ""], rows.iter().map(tensor))
}

pub(crate) fn tensor(row: &TensorRow) -> [String; 5] {
    [
        row.name.clone(),
        row.storage().to_owned(),
        format!("{:?}", row.shape),
        units::size(row.bytes),
        row.alias_of.as_ref().map_or_else(String::new, |first| format!("alias of {first}")),
    ]
}
