//! `weigh verify`.

use std::fmt::Write as _;
use std::path::PathBuf;

use clap::Args;
use serde_json::json;
use weighbridge::{Error, ErrorKind, Verification, escape};

use crate::args::{self, SOURCE_HELP, WorkerArgs};
use crate::console::Console;
use crate::failure::{Answer, Failure, Outcome};
use crate::units;

/// Run every check that the format allows; exit 1 if the model is wrong
#[derive(Args)]
pub(crate) struct Verify {
    #[arg(value_name = "SRC", help = SOURCE_HELP)]
    source: PathBuf,

    /// Print JSON
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    workers: WorkerArgs,
}

impl Verify {
    pub(crate) fn run(self, console: &Console) -> Outcome {
        let found = match args::open(&self.source, console) {
            Ok(model) => weighbridge::verify(&model, &self.workers.workers(console))?,
            Err(Failure::Library(error)) if blames_the_file(&error) => {
                let mut found = Verification::default();
                found.faults.push(error);
                found
            }
            Err(failure) => return Err(failure),
        };
        let printed =
            if self.json { console.json(&json(&found)) } else { console.print(&text(&found)) };
        Answer::after(printed, found.is_ok())
    }
}

fn blames_the_file(error: &Error) -> bool {
    use ErrorKind::{Malformed, OverLimit, UnknownVersion, Unrecognized};
    matches!(error.kind(), Malformed | Unrecognized | UnknownVersion | OverLimit)
        || error.causes().iter().any(blames_the_file)
}

fn json(found: &Verification) -> serde_json::Value {
    let singly = found.faults.iter().flat_map(|fault| match fault.causes() {
        [] => std::slice::from_ref(fault),
        causes => causes,
    });
    let fault = |fault: &Error| json!({"rule": fault.rule(), "file": fault.file(), "tensor": fault.tensor(), "message": fault.to_string()});
    json!({
        "ok": found.is_ok(),
        "content_checked": found.content_checked,
        "canonical": found.canonical,
        "checks": found.checks,
        "warnings": found.warnings,
        "faults": Vec::from_iter(singly.map(fault)),
    })
}

fn text(found: &Verification) -> String {
    let mut text = String::new();
    for (label, lines) in [("checked", &found.checks), ("warning", &found.warnings)] {
        lines.iter().for_each(|line| _ = writeln!(text, "{label}  {}", escape(line)));
    }
    found.faults.iter().for_each(|fault| _ = writeln!(text, "fault    {fault}"));
    let verdict = match (found.faults.len(), found.content_checked) {
        (0, true) => "ok".to_owned(),
        (0, false) => "ok, as far as can be told without digests".to_owned(),
        (faults, _) => format!("wrong: {}", units::count(faults, "fault")),
    };
    text + &verdict + "\n"
}
