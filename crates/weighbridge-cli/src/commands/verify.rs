//! `weigh verify`.

use std::fmt::Write as _;

use clap::Args;
use weighbridge::escape;

use crate::console::Console;
use crate::failure::{Outcome, as_flag};
use crate::jobs::{self, Source, VerifyReport};
use crate::several::{self, MORE_HELP, Shown};
use crate::units;

/// Check that a model is whole, and that llama.cpp will load a GGUF. Exit 1 if not
#[derive(Args)]
#[group(skip)]
pub(crate) struct Verify {
    /// Print JSON
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    request: jobs::Verify,

    #[arg(value_name = "SRC", help = MORE_HELP)]
    more: Vec<Source>,
}

impl Verify {
    pub(crate) fn run(mut self, console: &Console) -> Outcome {
        let sources = [self.request.source.clone()].into_iter().chain(self.more);
        several::each(sources, self.json, console, |source| {
            self.request.source = source;
            let report = self.request.run(as_flag, console)?;
            Ok(Shown { text: text(&report), is_yes: report.ok, report })
        })
    }
}

fn text(found: &VerifyReport) -> String {
    let mut text = String::new();
    for (label, lines) in [("checked", &found.checks), ("warning", &found.warnings)] {
        lines.iter().for_each(|line| _ = writeln!(text, "{label}  {}", escape(line)));
    }
    found.messages.iter().for_each(|fault| _ = writeln!(text, "fault    {fault}"));
    let verdict = match (found.messages.len(), found.content_checked) {
        (0, true) => "ok".to_owned(),
        (0, false) => "ok, as far as can be told without checksums".to_owned(),
        (faults, _) => format!("wrong: {}", units::count(faults, "fault")),
    };
    text + &verdict + "\n"
}
