//! `weigh ls`.

use std::collections::HashMap;
use std::path::PathBuf;

use clap::Args;
use serde::Serialize;
use weighbridge::Tensor;

use crate::args::{self, PATTERN_HELP, SOURCE_HELP};
use crate::console::Console;
use crate::failure::{Answer, Outcome};
use crate::{table, units};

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
struct Listing<'a> {
    tensors: Vec<Row<'a>>,
}

#[derive(Serialize)]
pub(super) struct Row<'a> {
    name: &'a str,
    #[serde(rename = "type")]
    dtype: String,
    /// The type with the layout and the scheme, if it has either.
    #[serde(skip_serializing_if = "Option::is_none")]
    storage: Option<String>,
    shape: &'a [u64],
    bytes: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    alias_of: Option<&'a str>,
}

impl<'a> Row<'a> {
    pub(super) fn of(tensor: &'a Tensor) -> Self {
        let (name, shape, bytes) = (tensor.name(), tensor.shape(), tensor.byte_len());
        let dtype = tensor.dtype().to_string();
        let storage = Some(tensor.storage()).filter(|storage| *storage != dtype);
        Self { name, dtype, storage, shape, bytes, alias_of: None }
    }
}

impl Ls {
    pub(crate) fn run(self, console: &Console) -> Outcome {
        let model = args::open(&self.source, console)?.with_training_state()?;
        let is_wanted = args::name_filter(self.pattern.as_deref());
        let aliases: HashMap<_, _> = model
            .aliases()
            .into_iter()
            .map(|(alias, first)| (alias.name(), first.name()))
            .collect();
        let wanted = model.tensors().iter().filter(|tensor| is_wanted(tensor.name()));
        let row = |tensor| Row {
            alias_of: aliases.get(Tensor::name(tensor)).copied(),
            ..Row::of(tensor)
        };
        let tensors = Vec::from_iter(wanted.map(row));
        if self.json {
            console.json(&Listing { tensors })
        } else {
            console.print(&text(&tensors))
        }?;
        Ok(Answer::Yes)
    }
}

pub(super) fn text(rows: &[Row]) -> String {
    let cells = rows.iter().map(|row| {
        let alias = row.alias_of.map_or_else(String::new, |first| format!("alias of {first}"));
        [
            row.name.to_owned(),
            row.storage.as_ref().unwrap_or(&row.dtype).clone(),
            format!("{:?}", row.shape),
            units::size(row.bytes),
            alias,
        ]
    });
    table::render(["name", "type", "shape", ">size", ""], cells)
}
