//! `weigh id`.

use std::path::PathBuf;

use clap::Args;
use serde::Serialize;
use weighbridge::DigestAlgorithm;

use crate::args::{self, SOURCE_HELP, WorkerArgs};
use crate::console::Console;
use crate::failure::{Answer, Outcome};

/// Print a digest of the tensors that is the same in every format
#[derive(Args)]
pub(crate) struct Id {
    #[arg(value_name = "SRC", help = SOURCE_HELP)]
    source: PathBuf,

    /// Hash the tensors' bytes with xxh3, which is fast, or sha256, which cannot be forged
    #[arg(long, value_name = "ALGORITHM", default_value_t = DigestAlgorithm::XXH3)]
    parts: DigestAlgorithm,

    /// Print JSON
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    workers: WorkerArgs,
}

#[derive(Serialize)]
struct Identity {
    id: String,
    parts: String,
}

impl Id {
    pub(crate) fn run(self, console: &Console) -> Outcome {
        let model = args::open(&self.source, console)?;
        let id = weighbridge::id(&model, self.parts, &self.workers.workers(console))?.to_string();
        match self.json {
            true => console.json(&Identity { id, parts: self.parts.to_string() }),
            false => console.print(&(id + "\n")),
        }?;
        Ok(Answer::Yes)
    }
}
