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
pub struct Sharing {
    /// As worker I of N, write only its share of the shards. --finish then completes the output
    #[arg(long, value_name = "I/N", value_parser = parse_worker)]
    pub worker: Option<(usize, usize)>,

    /// Check the shards that the workers wrote, and give them their final names
    #[arg(long)]
    pub finish: bool,

    /// Keep the finished shards of an interrupted run of the same command
    #[arg(long)]
    pub resume: bool,
}

/// Parses `I/N`.
pub fn parse_worker(text: &str) -> Result<(usize, usize), String> {
    let pair = text.split_once('/').and_then(|(i, n)| Some((i.parse().ok()?, n.parse().ok()?)));
    pair.filter(|(worker, workers)| (1..=*workers).contains(worker))
        .ok_or_else(|| "expected I/N with I from 1 to N, such as 1/4".to_owned())
}
