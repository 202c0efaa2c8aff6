//! `weigh stats`.

use clap::Args;

use crate::console::Console;
use crate::failure::{Answer, Outcome};
use crate::jobs::{self, TensorStats};
use crate::{table, units};

const BARS: [char; 9] = [' ', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
const HEADINGS: [&str; 10] =
    ["name", "type", ">min", ">max", ">mean", ">deviation", ">zeros", ">NaN", ">inf", "histogram"];

/// Show each tensor's range, mean, deviation, zeros, non-finite values and histogram
#[derive(Args)]
#[group(skip)]
pub(crate) struct Stats {
    /// Print JSON
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    request: jobs::Stats,
}

impl Stats {
    pub(crate) fn run(self, console: &Console) -> Outcome {
        let report = self.request.run(console)?;
        match self.json {
            true => console.json(&report),
            false => console.print(&table::render(HEADINGS, report.tensors.iter().map(cells))),
        }?;
        Ok(Answer::Yes)
    }
}

fn cells(stats: &TensorStats) -> [String; 10] {
    let figure = |value: Option<f64>| value.map_or("-".into(), units::figure);
    let tallest = stats.histogram.iter().copied().max().unwrap_or(0).max(1) as f64;
    // Rounded up, so that a single outlier shows.
    let bar = |&count: &u64| BARS[(count as f64 / tallest * 8.0).ceil() as usize];
    [
        stats.name.clone(),
        stats.storage.clone(),
        figure(stats.min),
        figure(stats.max),
        figure(stats.mean),
        figure(stats.deviation),
        stats.zeros.to_string(),
        stats.nans.to_string(),
        stats.infinities.to_string(),
        stats.histogram.iter().map(bar).collect(),
    ]
}
