//! `weigh info`.

use std::fmt::Write as _;

use clap::Args;
use serde::Serialize;
use weighbridge::{Overview, escape};

use crate::console::Console;
use crate::failure::Outcome;
use crate::jobs::{Host, SOURCE_HELP, Sizes, Source};
use crate::several::{self, Shown};
use crate::{table, units};

/// Show a model on one screen: name, mix, layers, context length, tokenizer and size
#[derive(Args)]
pub(crate) struct Info {
    #[arg(value_name = "SRC", required = true, help = SOURCE_HELP)]
    sources: Vec<Source>,

    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Report {
    format: Option<String>,
    architecture: Option<String>,
    #[serde(flatten)]
    sizes: Sizes,
    key_count: usize,
    side_files: Vec<String>,
    #[serde(flatten)]
    overview: Overview,
}

impl Info {
    pub(crate) fn run(self, console: &Console) -> Outcome {
        several::each(self.sources, self.json, console, |source| {
            let model = source.open(&console.opening().stream(true), console)?;
            let report = Report {
                format: model.format().map(|format| format.to_string()),
                architecture: model.architecture(),
                sizes: Sizes::of_stored(&model),
                key_count: model.metadata().len(),
                side_files: model.side_files().iter().map(|file| file.name().into()).collect(),
                overview: Overview::of(&model),
            };
            console.notes(&report.overview.notes);
            Ok(Shown { text: text(&report), report, is_yes: true })
        })
    }
}

fn text(report: &Report) -> String {
    let (all, overview) = (&report.sizes.all, &report.overview);
    let number = |number: Option<u64>| number.map(|number| number.to_string());
    let adapter = overview.adapter.as_ref();
    let (weights, tensors) = (units::weights(all.weights), units::count(all.tensors, "tensor"));
    let size = format!(
        "{} of tensors, {:.2} bits per weight",
        units::size(all.bytes),
        all.bits_per_weight
    );
    let lines = [
        ("name", overview.name.clone()),
        ("format", report.format.clone()),
        ("architecture", report.architecture.clone()),
        ("mix", overview.mix.clone()),
        ("adapter rank", adapter.and_then(|it| listed(it.ranks.iter().map(u64::to_string)))),
        ("adapter alpha", adapter.and_then(|it| Some(it.alpha?.to_string()))),
        ("base model", adapter.map(|it| it.base.as_deref().unwrap_or("not stated").into())),
        ("weights", Some(format!("{weights} in {tensors}"))),
        ("size", Some(size)),
        ("layers", number(overview.layers)),
        ("experts", number(overview.experts)),
        ("context length", number(overview.context_length)),
        ("vocabulary", number(overview.vocabulary)),
        ("chat template", templates(overview)),
        ("end tokens", end_tokens(overview)),
        ("keys", Some(report.key_count.to_string())),
        ("side files", listed(report.side_files.iter().cloned())),
    ];
    let mut text = String::new();
    for (label, value) in lines {
        if let Some(value) = value {
            let _ = writeln!(text, "{label:<16}{}", escape(&value));
        }
    }
    text + "\n" + &table::sizes(&report.sizes)
}

fn listed(items: impl Iterator<Item = String>) -> Option<String> {
    Some(Vec::from_iter(items).join(", ")).filter(|list| !list.is_empty())
}

/// That there is none is worth saying only of a language model.
fn templates(overview: &Overview) -> Option<String> {
    let templates = overview.chat_templates.iter().map(|template| {
        let name = if template.name == "default" { "yes" } else { &template.name };
        format!("{name} ({})", units::count(template.characters, "character"))
    });
    let is_known = overview.vocabulary.is_some() && overview.notes.is_empty();
    listed(templates).or(is_known.then(|| "none".into()))
}

fn end_tokens(overview: &Overview) -> Option<String> {
    listed(overview.end_tokens.iter().filter_map(|token| match (&token.text, token.id) {
        (Some(text), Some(id)) => Some(format!("{text} ({id})")),
        (text, id) => text.clone().or(id.map(|id| format!("id {id}"))),
    }))
}
