//! The flags of `weigh convert` that divide a plan among workers, or continue one.

use std::time::Duration;

use clap::Args;
use weighbridge::{Plan, Report};

use crate::units;

#[derive(Args)]
#[command(next_help_heading = "Several workers, and resuming")]
pub(super) struct JobArgs {
    /// Write only the share of the shards that falls to worker I of N, and publish nothing
    #[arg(long, value_name = "I/N", value_parser = parse_worker, conflicts_with_all = ["finish", "append"])]
    worker: Option<(usize, usize)>,

    /// Check the shards that the workers wrote, and publish them
    #[arg(long, conflicts_with = "append")]
    finish: bool,

    /// Keep the finished shards of an earlier attempt at the same plan
    #[arg(long, conflicts_with = "append")]
    pub(super) resume: bool,
}

impl JobArgs {
    pub(super) fn is_given(&self) -> bool {
        self.worker.is_some() || self.finish || self.resume
    }

    pub(super) fn run(&self, plan: Plan) -> weighbridge::Result<Report> {
        match self.worker {
            Some((worker, workers)) => plan.write_shards(worker, workers),
            None if self.finish => plan.finish(),
            None => plan.run(),
        }
    }

    /// A worker's last line, in place of the summary of a whole model.
    pub(super) fn closing(&self, report: &Report, took: Duration) -> Option<String> {
        let (worker, workers) = self.worker?;
        Some(format!(
            "worker {worker} of {workers} has {} ready for --finish: {}, in {:.1} s\n",
            units::count(report.files().count(), "shard"),
            units::size(report.byte_len()),
            took.as_secs_f64()
        ))
    }
}

fn parse_worker(text: &str) -> Result<(usize, usize), &'static str> {
    let pair = text.split_once('/').and_then(|(i, n)| Some((i.parse().ok()?, n.parse().ok()?)));
    pair.filter(|(worker, workers)| (1..=*workers).contains(worker))
        .ok_or("expected I/N with I from 1 to N, such as 1/4")
}
