//! `weigh convert` and `weigh merge`.

use std::time::Instant;

use clap::Args;

use super::summary;
use crate::console::Console;
use crate::failure::{Answer, Failure, Outcome};
use crate::jobs;

/// Convert a model to another format, casting or quantizing it on the way
#[derive(Args)]
#[group(skip)]
pub(crate) struct Convert {
    /// Print the summary as JSON
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    request: jobs::Convert,
}

impl Convert {
    pub(crate) fn run(self, console: &Console) -> Outcome {
        summarized(&self.request, "", self.json, console, || self.request.run(self.json, console))
    }
}

/// Merge models of one architecture, converting or quantizing the result on the way
#[derive(Args)]
#[group(skip)]
pub(crate) struct Merge {
    /// Print the summary as JSON
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    request: jobs::Merge,
}

impl Merge {
    pub(crate) fn run(self, console: &Console) -> Outcome {
        let request = &self.request;
        let run = || request.run(self.json, console);
        summarized(&request.conversion, &summary::merge(request), self.json, console, run)
    }
}

/// Has `run` carry out `request`, and prints its report, after what was `merged`.
fn summarized(
    request: &jobs::Convert,
    merged: &str,
    json: bool,
    console: &Console,
    run: impl FnOnce() -> Outcome<jobs::ConvertReport>,
) -> Outcome {
    let started = Instant::now();
    if json && request.is_piped() && !request.dry_run {
        return Err(Failure::option("json", "needs standard output, where the model would go"));
    }
    let report = run()?;
    if json {
        return console.json(&report).map(|()| Answer::Yes);
    }
    let took = started.elapsed();
    let mut text = match request.sharing.worker {
        Some(worker) => summary::share(&report, worker, took),
        None if report.mixes.is_empty() => {
            summary::closing(&report, !request.quant.size.is_empty(), took)
        }
        None => summary::set(
            &report,
            request.quant.imatrix.is_some() || request.quant.calibration.is_some(),
            took,
        ),
    };
    if let (Some(projector), None) = (&report.mmproj, request.sharing.worker) {
        text.insert_str(0, &summary::projector(projector));
    }
    if !request.dry_run {
        text.insert_str(0, &(merged.to_owned() + &summary::adapters(&request.lora)));
    }
    text += &report.release_line();
    match request.dry_run {
        // Only the types go to standard output, so that they can be saved as they are.
        true if request.quant.is_one_size() && report.mixes.is_empty() => {
            console.print(&summary::type_rules(&report)).and_then(|()| console.summary(&text, true))
        }
        true => console.print(&text),
        false => console.summary(&text, request.is_piped()),
    }?;
    Ok(Answer::Yes)
}
