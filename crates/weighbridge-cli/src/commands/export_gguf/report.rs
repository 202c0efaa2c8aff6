//! What `weigh export-gguf` says of a plan or a finished run.

use std::collections::HashMap;
use std::path::Path;

use serde::Serialize;
use weighbridge::{Model, Tensor, escape};

use super::memory::MemoryWatch;
use crate::{table, units};

#[derive(Serialize)]
pub(super) struct Report<'a> {
    source: String,
    output: Option<String>,
    dry_run: bool,
    bytes: u64,
    tensors: Vec<Row<'a>>,
    merged: usize,
    peak_working_set: Option<u64>,
    peak_rss: Option<u64>,
    notes: &'a [String],
}

/// One tensor of the source, and what becomes of it.
#[derive(Serialize)]
struct Row<'a> {
    name: &'a str,
    shape: &'a [u64],
    source_type: String,
    #[serde(rename = "type")]
    dtype: String,
    /// Zero unless PTQTP replaces it.
    planes: usize,
    source_bytes: u64,
    bytes: u64,
}

impl<'a> Report<'a> {
    pub(super) fn new(
        (from, to): (&Path, Option<&Path>),
        dry_run: bool,
        source: &'a Model,
        written: &'a weighbridge::Report,
        merged: usize,
        memory: &MemoryWatch,
    ) -> Self {
        let mut outputs = HashMap::<_, Vec<&Tensor>>::new();
        for tensor in written.tensors() {
            let weight = tensor.name().rsplit_once(".ptqtp").map(|(weight, _)| weight);
            let name = weight.filter(|_| source.get(tensor.name()).is_none());
            outputs.entry(name.unwrap_or(tensor.name())).or_default().push(tensor);
        }
        let row = |tensor: &'a Tensor| {
            let outputs = outputs.get(tensor.name())?;
            Some(Row {
                name: tensor.name(),
                shape: tensor.shape(),
                source_type: tensor.dtype().to_string(),
                dtype: outputs[0].dtype().to_string(),
                planes: outputs.iter().filter(|output| output.name() != tensor.name()).count(),
                source_bytes: tensor.byte_len(),
                bytes: outputs.iter().map(|output| output.byte_len()).sum(),
            })
        };
        Self {
            source: from.display().to_string(),
            output: to.map(|out| out.display().to_string()),
            dry_run,
            bytes: written.byte_len(),
            tensors: source.tensors().iter().filter_map(row).collect(),
            merged,
            peak_working_set: memory.peak_working_set(),
            peak_rss: memory.peak_resident(),
            notes: written.notes(),
        }
    }

    pub(super) fn plan(&self) -> String {
        let rows = self.tensors.iter().map(|row| {
            let target = match row.planes {
                0 => "kept".to_owned(),
                planes => format!("{} x{planes}", row.dtype),
            };
            let (before, after) = (row.source_bytes.to_string(), row.bytes.to_string());
            [
                row.name.into(),
                format!("{:?}", row.shape),
                row.source_type.clone(),
                target,
                before,
                after,
            ]
        });
        let headings = ["name", "shape", "source", "target", ">bytes before", ">bytes after"];
        let (table, totals) = (table::render(headings, rows), self.totals());
        format!("{table}\n{totals}dry run: would write {} bytes\n", self.bytes)
    }

    pub(super) fn closing(&self) -> String {
        let peak = |bytes: Option<u64>| match bytes {
            Some(bytes) => format!("{:.1} MiB", bytes as f64 / f64::from(1 << 20)),
            None => "not measured on this system".to_owned(),
        };
        format!(
            "exported {} -> {}\n{}peak working set: {}\npeak RSS: {}\n",
            escape(&self.source),
            escape(self.output.as_deref().unwrap_or_default()),
            self.totals(),
            peak(self.peak_working_set),
            peak(self.peak_rss),
        )
    }

    fn totals(&self) -> String {
        let rows = || self.tensors.iter();
        let quantized = || rows().filter(|row| row.planes > 0);
        let transcoded =
            rows().filter(|row| row.planes == 0 && row.dtype != row.source_type).count();
        let verbatim =
            (rows().count() - quantized().count() - transcoded).saturating_sub(self.merged);
        let counts = match quantized().count() {
            0 => format!("{transcoded} transcoded, {} merged", self.merged),
            weights => format!(
                "{weights} quantized into {} ({})",
                units::count(quantized().map(|row| row.planes).sum(), "plane"),
                units::count(
                    quantized().filter(|row| row.shape.len() == 3).count(),
                    "expert stack"
                ),
            ),
        };
        let before = units::size(rows().map(|row| row.source_bytes).fold(0, u64::saturating_add));
        let after = units::size(rows().map(|row| row.bytes).fold(0, u64::saturating_add));
        format!("tensors: {verbatim} verbatim, {counts}\nbytes: {before} -> {after}\n")
    }
}
