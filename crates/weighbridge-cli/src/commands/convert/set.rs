//! `weigh convert` with `{quant}` in the destination: a file for each mix, and a row for each.

use std::path::Path;
use std::time::Instant;

use serde_json::{Value as Json, json};
use weighbridge::{Format, Mix, Report, SetPlan};

use super::summary;
use crate::console::Console;
use crate::failure::{Answer, Outcome};
use crate::table::{self, Sizes};
use crate::units;

/// Whether the command line asks for a set, be it of one mix.
pub(super) fn is_asked(destination: &Path, mixes: &[Mix]) -> bool {
    let name = destination.to_string_lossy();
    mixes.len() > 1 || name.contains("{quant}") || name.contains("{QUANT}")
}

pub(super) struct Set<'a> {
    pub(super) mixes: &'a [Mix],
    pub(super) is_weighted: bool,
    pub(super) dry_run: bool,
    pub(super) json: bool,
    pub(super) started: Instant,
}

impl Set<'_> {
    pub(super) fn run(&self, plan: SetPlan, console: &Console) -> Outcome {
        let mut reports = Vec::from_iter(plan.reports().cloned());
        let told = notes(&reports);
        console.notes(&told);
        if !self.dry_run {
            console.stop_cleanly_on_interrupt()?;
            reports = plan.run()?;
            console
                .notes(&Vec::from_iter(notes(&reports).into_iter().filter(|n| !told.contains(n))));
        }
        match (self.json, self.dry_run) {
            (true, _) => console.json(&self.json(&reports)),
            (false, true) => console.print(&self.text(&reports)),
            (false, false) => console.summary(&self.text(&reports), false),
        }?;
        Ok(Answer::Yes)
    }

    fn json(&self, reports: &[Report]) -> Json {
        let mixes = Vec::from_iter(self.mixes.iter().zip(reports).map(|(mix, report)| {
            let mut entry = json!(summary::json(report, self.dry_run));
            entry["quant"] = json!(mix.to_string());
            entry["relative_error"] = json!(report.relative_error());
            for (position, error) in report.tensor_errors().unwrap_or_default().iter().enumerate() {
                entry["tensors"][position]["relative_error"] = json!(error);
            }
            entry
        }));
        let files = mixes.iter().filter_map(|entry| entry["files"].as_array()).flatten();
        json!({
            "format": Format::GGUF.to_string(),
            "dry_run": self.dry_run,
            "files": Vec::from_iter(files),
            "bytes": byte_len(reports),
            "exact": reports.iter().all(Report::is_exact),
            "mixes": mixes,
            "notes": notes(reports),
        })
    }

    fn text(&self, reports: &[Report]) -> String {
        let rows = reports.iter().map(|report| {
            let first = report.files().next().map(|(path, _)| path.display().to_string());
            let more = report.files().count().saturating_sub(1);
            let more = if more > 0 { format!(" and {more} more") } else { String::new() };
            [
                first.unwrap_or_default() + &more,
                units::size(report.byte_len()),
                format!("{:.2}", Sizes::of(report.tensors()).all.bits_per_weight),
                report.relative_error().map_or("-".into(), |e| format!("{:.2}%", 100.0 * e)),
            ]
        });
        let error = if self.is_weighted { ">weighted error" } else { ">error" };
        let mut text = table::render(["file", ">size", ">bits/weight", error], rows);
        let has_fallbacks = |pair: &(&Mix, &Report)| !pair.1.fallbacks().is_empty();
        let fallen = self.mixes.iter().zip(reports).filter(has_fallbacks);
        let fallen = fallen.map(|(mix, report)| format!("{} in {mix}", report.fallbacks().len()));
        let fallen = Vec::from_iter(fallen).join(", ");
        if !fallen.is_empty() {
            text += &format!("tensors fell back, as rows do not divide: {fallen}\n");
        }
        let files = units::count(reports.iter().flat_map(Report::files).count(), "file");
        let (size, took) = (units::size(byte_len(reports)), self.started.elapsed().as_secs_f64());
        text + &match self.dry_run {
            true => format!("would write {files}: {size} ({} bytes)\n", byte_len(reports)),
            false => format!("wrote {files}: {size}, in {took:.1} s\n"),
        }
    }
}

fn byte_len(reports: &[Report]) -> u64 {
    reports.iter().map(Report::byte_len).fold(0, u64::saturating_add)
}

/// Each once, as most are the same for every mix.
fn notes(reports: &[Report]) -> Vec<String> {
    let mut seen = std::collections::HashSet::new();
    let all = reports.iter().flat_map(Report::notes);
    all.filter(|note| seen.insert(*note)).cloned().collect()
}
