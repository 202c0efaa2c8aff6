//! `weigh id`.

use clap::Args;

use crate::console::Console;
use crate::failure::{Answer, Outcome};
use crate::jobs;

/// Print a digest of the tensors that is the same in every format. It leaves keys and side files
/// out, and trusts the digests that a file states, which verify checks
#[derive(Args)]
#[group(skip)]
pub(crate) struct Id {
    /// Print JSON
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    request: jobs::Id,
}

impl Id {
    pub(crate) fn run(self, console: &Console) -> Outcome {
        let report = self.request.run(console)?;
        if self.json { console.json(&report) } else { console.print(&(report.id + "\n")) }?;
        Ok(Answer::Yes)
    }
}
