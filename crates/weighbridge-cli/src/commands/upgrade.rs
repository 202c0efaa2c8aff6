//! `weigh upgrade`: `.trit` version 0 to version 1.

use std::path::PathBuf;
use std::time::Instant;

use clap::Args;
use weighbridge::ConvertOptions;

use super::summary;
use crate::console::Console;
use crate::failure::{Answer, Outcome};
use crate::jobs::{ConvertReport, Host, Resources};

/// Rewrite a .trit version 0 file as version 1, with every trit and scale kept
#[derive(Args)]
pub(crate) struct Upgrade {
    /// The version 0 file
    #[arg(long, value_name = "OLD")]
    input: PathBuf,

    /// The version 1 file to write
    #[arg(long, value_name = "NEW")]
    output: PathBuf,

    /// Replace an existing NEW
    #[arg(long)]
    force: bool,

    /// Print the summary as JSON
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    resources: Resources,
}

impl Upgrade {
    pub(crate) fn run(self, console: &Console) -> Outcome {
        let started = Instant::now();
        let options =
            ConvertOptions::new().force(self.force).workers(self.resources.workers(console));
        console.before_writing(&self.output)?;
        let report = weighbridge::upgrade(&self.input, &self.output, &options)?;
        console.notes(report.notes());
        let report = ConvertReport::of(&report, None, false);
        match self.json {
            true => console.json(&report),
            false => console.summary(&summary::closing(&report, false, started.elapsed()), false),
        }?;
        Ok(Answer::Yes)
    }
}
