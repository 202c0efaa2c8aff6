//! `weigh stats`.

use std::path::PathBuf;

use clap::Args;
use serde_json::json;
use weighbridge::Tensor;

use crate::args::{self, PATTERN_HELP, SOURCE_HELP, WorkerArgs};
use crate::console::Console;
use crate::failure::{Answer, Outcome};
use crate::{table, units};

const BARS: [char; 9] = [' ', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];

/// Show each tensor's range, mean, deviation, zeros, non-finite values and histogram
#[derive(Args)]
pub(crate) struct Stats {
    #[arg(value_name = "SRC", help = SOURCE_HELP)]
    source: PathBuf,

    #[arg(help = PATTERN_HELP)]
    pattern: Option<String>,

    /// Print JSON
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    workers: WorkerArgs,
}

impl Stats {
    pub(crate) fn run(self, console: &Console) -> Outcome {
        let model = args::open(&self.source, console)?.with_training_state()?.decoded()?;
        let is_wanted = args::name_filter(self.pattern.as_deref());
        let tensors = model.tensors().iter().filter(|tensor| is_wanted(tensor.name()));
        let stats = weighbridge::stats(tensors.clone(), &self.workers.workers(console))?;
        let rows = tensors.zip(&stats);
        if self.json {
            console.json(&json!({"tensors": Vec::from_iter(rows.map(json))}))?;
        } else {
            let headings = [
                "name",
                "type",
                ">min",
                ">max",
                ">mean",
                ">deviation",
                ">zeros",
                ">NaN",
                ">inf",
                "histogram",
            ];
            console.print(&table::render(headings, rows.map(cells)))?;
        }
        Ok(Answer::Yes)
    }
}

fn json((tensor, stats): (&Tensor, &weighbridge::Stats)) -> serde_json::Value {
    json!({
        "name": tensor.name(),
        "type": tensor.dtype().to_string(),
        "shape": tensor.shape(),
        "min": stats.min,
        "max": stats.max,
        "mean": stats.mean,
        "deviation": stats.deviation,
        "zeros": stats.zeros,
        "nans": stats.nans,
        "infinities": stats.infinities,
        "histogram": stats.histogram,
    })
}

fn cells((tensor, stats): (&Tensor, &weighbridge::Stats)) -> [String; 10] {
    let figure = |value: Option<f64>| value.map_or("-".into(), units::figure);
    let tallest = stats.histogram.iter().copied().max().unwrap_or(0).max(1) as f64;
    // Rounded up, so that a single outlier shows.
    let bar = |&count: &u64| BARS[(count as f64 / tallest * 8.0).ceil() as usize];
    [
        tensor.name().to_owned(),
        tensor.storage(),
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
