//! A merge: a conversion with more sources.

use clap::{Arg, Args};
use weighbridge::MergeMethod;

use super::request::Convert;
use crate::failure::Outcome;
use crate::jobs::convert_report::ConvertReport;
use crate::jobs::host::{Host, Source};

/// Merge models of one architecture, converting or quantizing the result on the way
#[derive(Args)]
#[command(
    mut_arg("source", |arg: Arg| arg.value_name("MODEL").index(1).help(FIRST_HELP)),
    mut_arg("destination", |arg: Arg| arg.short('o').long("output")),
    mut_arg("base", |arg: Arg| arg.help(BASE_HELP))
)]
pub struct Merge {
    /// The first model, the base, and what becomes of the result.
    #[command(flatten)]
    pub conversion: Convert,

    /// The models to merge it with, in any format
    #[arg(value_name = "OTHER", index = 2)]
    pub others: Vec<Source>,

    /// linear is the weighted mean; slerp takes two models; task_arithmetic adds each model's
    /// difference from --base
    #[arg(long, value_name = "linear|slerp|task_arithmetic", default_value_t)]
    pub method: MergeMethod,

    /// One for each model; divided by their sum, except in task_arithmetic [default: 1 each]
    #[arg(long, value_name = "W,...", value_delimiter = ',', allow_hyphen_values = true)]
    pub weights: Vec<f32>,
}

const FIRST_HELP: &str = "The model that gives the result its config, and its tokenizer if it has one: any SRC of convert";
const BASE_HELP: &str = "The model that the others were fine-tuned from, for task_arithmetic";

impl Merge {
    /// Runs it, as [`Convert::run`] does.
    pub fn run(&self, measure_error: bool, host: &dyn Host) -> Outcome<ConvertReport> {
        let mut merge = weighbridge::Merge::new(self.method);
        if !self.weights.is_empty() {
            merge = merge.weights(self.weights.iter().copied());
        }
        self.conversion.run_with(Some((merge, &self.others)), measure_error, host)
    }
}
