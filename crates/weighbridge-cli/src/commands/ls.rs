//! `weigh ls`.

use std::collections::HashMap;
use std::path::PathBuf;

use clap::Args;
use serde::Serialize;
use weighbridge::Tensor;

use crate::args::{self, SOURCE_HELP};
use crate::console::Console;
use crate::failure::{Answer, Outcome};
use crate::jobs::{PATTERN_HELP, TensorRow, name_filter};
use crate::table;

/// List the tensors, a row each
#[derive(Args)]
pub(crate) struct Ls {
    #[arg(value_name = "SRC", help = SOURCE_HELP)]
    source: PathBuf,

    #[arg(help = PATTERN_HELP)]
    pattern: Option<String>,

    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Listing {
    tensors: Vec<TensorRow>,
}

impl Ls {
    pub(crate) fn run(self, console: &Console) -> Outcome {
        let model = args::open(&self.source, console)?.with_training_state()?;
        let is_wanted = name_filter(self.pattern.as_deref());
        let aliases: HashMap<_, _> = model
            .aliases()
            .into_iter()
            .map(|(alias, first)| (alias.name(), first.name()))
            .collect();
        let wanted = model.tensors().iter().filter(|tensor| is_wanted(tensor.name()));
        let row = |tensor| TensorRow {
            alias_of: aliases.get(Tensor::name(tensor)).map(|&first| first.to_owned()),
            ..TensorRow::of(tensor)
        };
        let tensors = Vec::from_iter(wanted.map(row));
        if self.json {
            console.json(&Listing { tensors })
        } else {
            console.print(&table::tensors(&tensors))
        }?;
        Ok(Answer::Yes)
    }
}
