//! Aligned columns, and the table of size by type that several commands print.

use std::collections::HashMap;
use std::fmt::Write as _;

use serde::Serialize;
use weighbridge::{Tensor, escape};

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

/// What a set of tensors adds up to.
#[derive(Default, Serialize)]
pub(crate) struct Totals {
    #[serde(rename = "tensor_count")]
    pub(crate) tensors: usize,
    pub(crate) weights: u64,
    #[serde(rename = "tensor_bytes")]
    pub(crate) bytes: u64,
    /// Of what is stored, scales and all.
    pub(crate) bits_per_weight: f64,
}

impl Totals {
    fn add(&mut self, tensor: &Tensor) {
        self.tensors += 1;
        self.weights = self.weights.saturating_add(tensor.elements());
        self.bytes = self.bytes.saturating_add(tensor.byte_len());
        self.bits_per_weight = 8.0 * self.bytes as f64 / self.weights.max(1) as f64;
    }
}

#[derive(Serialize)]
pub(crate) struct Sizes {
    #[serde(flatten)]
    pub(crate) all: Totals,
    /// Largest first.
    types: Vec<TypeTotals>,
}

#[derive(Serialize)]
struct TypeTotals {
    #[serde(rename = "type")]
    dtype: String,
    #[serde(flatten)]
    totals: Totals,
}

impl Sizes {
    pub(crate) fn of(tensors: &[Tensor]) -> Self {
        let (mut all, mut by_type) = (Totals::default(), HashMap::<_, Totals>::new());
        for tensor in tensors {
            all.add(tensor);
            by_type.entry(tensor.storage()).or_default().add(tensor);
        }
        let types = by_type.into_iter().map(|(dtype, totals)| TypeTotals { dtype, totals });
        let mut types = Vec::from_iter(types);
        types.sort_by(|a, b| {
            b.totals.bytes.cmp(&a.totals.bytes).then_with(|| a.dtype.cmp(&b.dtype))
        });
        Self { all, types }
    }

    pub(crate) fn table(&self) -> String {
        let rows = self.types.iter().map(|TypeTotals { dtype, totals }| {
            [
                dtype.clone(),
                totals.tensors.to_string(),
                units::weights(totals.weights),
                units::size(totals.bytes),
                format!("{:.2}", totals.bits_per_weight),
            ]
        });
        render(["type", ">tensors", ">weights", ">size", ">bits/weight"], rows)
    }
}
