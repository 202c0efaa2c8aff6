//! Checking a model, and the report of it.

use clap::Args;
use serde::Serialize;
use weighbridge::{Error, ErrorKind, Spelling, Verification};

use super::host::{Host, Resources, SOURCE_HELP, Source};
use crate::failure::{Failure, Outcome};

/// Run every check that the format allows; exit 1 if the model is wrong
#[derive(Args)]
pub struct Verify {
    /// The model to check.
    #[arg(value_name = "SRC", help = SOURCE_HELP)]
    pub source: Source,

    /// How much of the machine it may use.
    #[command(flatten)]
    pub resources: Resources,
}

/// What [`Verify`] checked and found.
#[derive(Serialize)]
pub struct VerifyReport {
    pub(crate) ok: bool,
    pub(crate) content_checked: bool,
    canonical: Option<bool>,
    pub(crate) checks: Vec<String>,
    pub(crate) warnings: Vec<String>,
    /// Those that were found together are listed singly.
    faults: Vec<FaultRow>,
    /// The text of each fault as it was found.
    #[serde(skip)]
    pub(crate) messages: Vec<String>,
}

#[derive(Serialize)]
struct FaultRow {
    rule: Option<String>,
    file: Option<String>,
    tensor: Option<String>,
    message: String,
}

impl Verify {
    /// Runs it. A wrong file is a result, whose messages name options by `spelling`.
    pub fn run(&self, spelling: Spelling, host: &dyn Host) -> Outcome<VerifyReport> {
        let found = match self.source.open(&host.opening(), host) {
            Ok(model) => weighbridge::verify(&model, &self.resources.workers(host))?,
            Err(Failure::Library(error)) if blames_the_file(&error) => {
                let mut found = Verification::default();
                found.faults.push(error);
                found
            }
            Err(failure) => return Err(failure),
        };
        let singly = found.faults.iter().flat_map(|fault| match fault.causes() {
            [] => std::slice::from_ref(fault),
            causes => causes,
        });
        let row = |fault: &Error| FaultRow {
            rule: fault.rule().map(str::to_owned),
            file: fault.file().map(str::to_owned),
            tensor: fault.tensor().map(str::to_owned),
            message: fault.worded(spelling),
        };
        Ok(VerifyReport {
            ok: found.is_ok(),
            content_checked: found.content_checked,
            canonical: found.canonical,
            faults: singly.map(row).collect(),
            messages: found.faults.iter().map(|fault| fault.worded(spelling)).collect(),
            checks: found.checks,
            warnings: found.warnings,
        })
    }
}

fn blames_the_file(error: &Error) -> bool {
    use ErrorKind::{Malformed, OverLimit, UnknownVersion, Unrecognized};
    matches!(error.kind(), Malformed | Unrecognized | UnknownVersion | OverLimit)
        || error.causes().iter().any(blames_the_file)
}
