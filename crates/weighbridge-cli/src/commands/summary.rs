//! What the command says of a plan or a finished conversion.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use weighbridge::escape;

use crate::jobs::{Adapter, ConvertReport, FallbackRow, FileRow, Merge, TensorRow};
use crate::{table, units};

/// One model: its sizes by type, after every tensor if it is a dry run. If it had to fit a size,
/// it `shows_bytes`.
pub(super) fn closing(report: &ConvertReport, shows_bytes: bool, took: Duration) -> String {
    let Some(contents) = &report.contents else { return String::new() };
    let files = match &report.files[..] {
        [only] => only.path.display().to_string(),
        files => {
            let folders = files.iter().filter_map(|file| file.path.parent());
            let folder = folders.min_by_key(|folder| folder.as_os_str().len());
            let folder =
                folder.map(|folder| folder.display().to_string()).filter(|name| !name.is_empty());
            format!("{} in {}", units::count(files.len(), "file"), folder.as_deref().unwrap_or("."))
        }
    };
    let tensors =
        if report.dry_run { table::tensors(&contents.tensors) + "\n" } else { String::new() };
    let mut bits = format!(", {:.2} bits per weight", contents.sizes.all.bits_per_weight);
    if shows_bytes && !report.dry_run {
        bits.insert_str(0, &format!(" ({} bytes)", report.bytes));
    }
    tensors
        + &table::sizes(&contents.sizes)
        + &fallbacks(&contents.fallbacks)
        + &last_line(report, &escape(&files), &bits, took)
}

/// A set: a row for each mix.
pub(super) fn set(report: &ConvertReport, is_weighted: bool, took: Duration) -> String {
    let mixes = || report.mixes.iter().filter_map(|mix| Some((mix, mix.contents.as_ref()?)));
    let rows = mixes().map(|(mix, contents)| {
        [
            output_name(&mix.files),
            units::size(mix.bytes),
            format!("{:.2}", contents.sizes.all.bits_per_weight),
            contents.relative_error.map_or("-".into(), |error| format!("{:.2}%", 100.0 * error)),
        ]
    });
    let error = if is_weighted { ">weighted error" } else { ">error" };
    let mut text = table::render(["file", ">size", ">bits/weight", error], rows);
    let fallen = mixes().filter(|(_, contents)| !contents.fallbacks.is_empty());
    let fallen = fallen.filter_map(|(_, contents)| {
        Some(format!("{} in {}", contents.fallbacks.len(), contents.quant.as_ref()?))
    });
    let fallen = Vec::from_iter(fallen).join(", ");
    if !fallen.is_empty() {
        text += &format!(
            "tensors stored in a fallback type, because their row length is not a multiple \
             of the intended type's block size: {fallen}\n"
        );
    }
    let besides = if report.mmproj.is_some() { " besides the projector" } else { "" };
    text + &last_line(report, &(units::count(report.files.len(), "file") + besides), "", took)
}

/// A folder goes by its own name, and shards by the first of them.
fn output_name(files: &[FileRow]) -> String {
    let configs = files.iter().filter(|file| file.path.ends_with("config.json"));
    let folder =
        configs.filter_map(|file| file.path.parent()).min_by_key(|it| it.as_os_str().len());
    match (folder, files) {
        (Some(folder), _) => format!("{}/", folder.display()),
        (None, []) => String::new(),
        (None, [only]) => only.path.display().to_string(),
        (None, [first, rest @ ..]) => format!("{} and {} more", first.path.display(), rest.len()),
    }
}

/// One worker's share, in place of the summary of a whole model.
pub(super) fn share(
    report: &ConvertReport,
    (worker, workers): (usize, usize),
    took: Duration,
) -> String {
    format!(
        "worker {worker} of {workers} has {} ready for --finish: {}, in {:.1} s\n",
        units::count(report.files.len(), "shard"),
        units::size(report.bytes),
        took.as_secs_f64()
    )
}

/// The types of the matrices, as a `--tensor-type-file` has them.
pub(super) fn type_rules(report: &ConvertReport) -> String {
    let tensors = report.contents.iter().flat_map(|contents| &contents.tensors);
    let chosen = tensors.filter(|row| row.shape.len() > 1 && row.storage() != "f32");
    let rule = |row: &TensorRow| {
        let plain = |c: char| c.is_ascii_alphanumeric() || c == '_';
        let spelt = row.name.chars().map(|c| match c {
            '.' => r"\.".to_owned(),
            _ if plain(c) => c.to_string(),
            _ => format!(r"\x{{{:x}}}", u32::from(c)),
        });
        format!("^{}$={}\n", String::from_iter(spelt), row.storage())
    };
    chosen.map(rule).collect()
}

pub(super) fn merge(request: &Merge) -> String {
    let weights = match &request.weights[..] {
        [] => "equal weights".to_owned(),
        weights => format!("weights {}", listed(weights.iter().copied())),
    };
    let models = units::count(request.others.len() + 1, "model");
    let onto = if request.conversion.base.is_some() { " and the base" } else { "" };
    format!("merged {models}{onto}: {}, with {weights}\n", request.method)
}

pub(super) fn adapters(adapters: &[Adapter]) -> String {
    let (count, scales) = (adapters.len(), adapters.iter().map(|adapter| adapter.scale));
    match (count, scales.clone().all(|scale| scale == 1.0)) {
        (0, _) => String::new(),
        (_, true) => format!("merged {}\n", units::count(count, "adapter")),
        _ => format!("merged {}, scaled by {}\n", units::count(count, "adapter"), listed(scales)),
    }
}

fn listed(numbers: impl Iterator<Item = f32>) -> String {
    Vec::from_iter(numbers.map(|number| number.to_string())).join(", ")
}

pub(super) fn projector(report: &ConvertReport) -> String {
    let verb = if report.dry_run { "would write" } else { "wrote" };
    let line = |file: &FileRow| {
        format!("{verb} the projector {}: {}\n", file.path.display(), units::size(report.bytes))
    };
    report.files.iter().map(line).collect()
}

fn last_line(report: &ConvertReport, files: &str, detail: &str, took: Duration) -> String {
    let (bound, size) = (if report.exact { "" } else { "at most " }, units::size(report.bytes));
    match report.dry_run {
        true => format!("would write {files}: {bound}{size}{detail} ({} bytes)\n", report.bytes),
        false => format!("wrote {files}: {bound}{size}{detail}, in {:.1} s\n", took.as_secs_f64()),
    }
}

/// A line for each change of type. Names that differ only in their numbers are shown once.
fn fallbacks(fallbacks: &[FallbackRow]) -> String {
    let mut changes = BTreeMap::<_, (usize, BTreeSet<String>)>::new();
    for fallback in fallbacks {
        let change = format!(
            "{1} instead of {0}, because the row length is not a multiple of {0}'s block \
             size",
            fallback.wanted, fallback.given
        );
        let (count, names) = changes.entry(change).or_default();
        names.insert(crate::layers::folded(&fallback.tensor));
        *count += 1;
    }
    let line = |(change, (count, names)): (String, (usize, BTreeSet<String>))| {
        let (tensors, names) = (units::count(count, "tensor"), Vec::from_iter(names).join(", "));
        format!("{tensors} stored as {change}: {}\n", escape(&names))
    };
    changes.into_iter().map(line).collect()
}
