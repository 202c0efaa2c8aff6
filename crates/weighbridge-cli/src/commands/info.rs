//! `weigh info`.

use std::fmt::Write as _;
use std::path::PathBuf;

use clap::Args;
use serde::Serialize;
use weighbridge::{SideFile, escape};

use crate::args::{self, SOURCE_HELP};
use crate::console::Console;
use crate::failure::{Answer, Outcome};
use crate::jobs::Sizes;
use crate::{table, units};

/// Show a model on one screen: format, architecture, weights and size by type
#[derive(Args)]
pub(crate) struct Info {
    #[arg(value_name = "SRC", help = SOURCE_HELP)]
    source: PathBuf,

    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Report<'a> {
    format: Option<String>,
    architecture: Option<String>,
    #[serde(flatten)]
    sizes: Sizes,
    key_count: usize,
    side_files: Vec<&'a str>,
}

impl Info {
    pub(crate) fn run(self, console: &Console) -> Outcome {
        let model = args::open(&self.source, console)?;
        let report = Report {
            format: model.format().map(|format| format.to_string()),
            architecture: model.architecture(),
            sizes: Sizes::of(model.tensors()),
            key_count: model.metadata().len(),
            side_files: model.side_files().iter().map(SideFile::name).collect(),
        };
        if self.json { console.json(&report) } else { console.print(&text(report)) }?;
        Ok(Answer::Yes)
    }
}

fn text(report: Report) -> String {
    let all = &report.sizes.all;
    let lines = [
        ("format", report.format),
        ("architecture", report.architecture),
        (
            "weights",
            Some(format!(
                "{} in {}",
                units::weights(all.weights),
                units::count(all.tensors, "tensor")
            )),
        ),
        (
            "size",
            Some(format!("{}, {:.2} bits per weight", units::size(all.bytes), all.bits_per_weight)),
        ),
        ("keys", Some(report.key_count.to_string())),
        ("side files", (!report.side_files.is_empty()).then(|| report.side_files.join(", "))),
    ];
    let mut text = String::new();
    for (label, value) in lines {
        if let Some(value) = value {
            let _ = writeln!(text, "{label:<14}{}", escape(&value));
        }
    }
    text + "\n" + &table::sizes(&report.sizes)
}
