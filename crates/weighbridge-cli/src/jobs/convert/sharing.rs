//! How an output is published, and how several runs share the work on it.

use clap::Args;
use weighbridge::ConvertOptions;

/// How an output is published.
#[derive(Args)]
pub struct Output {
    /// Replace an existing output
    #[arg(long)]
    pub force: bool,

    /// Do not wait until the output is on the disk
    #[arg(long)]
    pub no_sync: bool,
}

impl Output {
    pub(crate) fn options(&self) -> ConvertOptions {
        ConvertOptions::new().force(self.force).sync(!self.no_sync)
    }
}

/// Which part of a plan one run carries out.
#[derive(Args)]
#[command(next_help_heading = "Several workers, and resuming")]
pub struct Sharing {
    /// Write only the share of the shards that falls to worker I of N, and publish nothing
    #[arg(long, value_name = "I/N", value_parser = parse_worker)]
    pub worker: Option<(usize, usize)>,

    /// Check the shards that the workers wrote, and publish them
    #[arg(long)]
    pub finish: bool,

    /// Keep the finished shards of an earlier attempt at the same plan
    #[arg(long)]
    pub resume: bool,
}

/// Parses `I/N`.
pub fn parse_worker(text: &str) -> Result<(usize, usize), String> {
    let pair = text.split_once('/').and_then(|(i, n)| Some((i.parse().ok()?, n.parse().ok()?)));
    pair.filter(|(worker, workers)| (1..=*workers).contains(worker))
        .ok_or_else(|| "expected I/N with I from 1 to N, such as 1/4".to_owned())
}
