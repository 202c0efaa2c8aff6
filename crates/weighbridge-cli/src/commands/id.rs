//! `weigh id`.

use clap::Args;

use crate::console::Console;
use crate::failure::Outcome;
use crate::jobs::{self, Source};
use crate::several::{self, MORE_HELP, Shown};

/// Print a hash of the tensors that is the same in every format. Metadata, config and tokenizer
/// do not count. Checksums that a file states are trusted: verify checks them
#[derive(Args)]
#[group(skip)]
pub(crate) struct Id {
    /// Print JSON
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    request: jobs::Id,

    #[arg(value_name = "SRC", help = MORE_HELP)]
    more: Vec<Source>,
}

impl Id {
    pub(crate) fn run(mut self, console: &Console) -> Outcome {
        let sources = [self.request.source.clone()].into_iter().chain(self.more);
        several::each(sources, self.json, console, |source| {
            self.request.source = source;
            let report = self.request.run(console)?;
            Ok(Shown { text: format!("{}\n", report.id), report, is_yes: true })
        })
    }
}
