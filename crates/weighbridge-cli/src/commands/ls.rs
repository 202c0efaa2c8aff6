//! `weigh ls`.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;

use clap::Args;
use serde::Serialize;
use weighbridge::Tensor;

use crate::args::{self, SOURCE_HELP};
use crate::console::Console;
use crate::failure::{Answer, Outcome};
use crate::jobs::{PATTERN_HELP, TensorRow, name_filter};
use crate::layers::{self, InLayer};
use crate::table;

/// List the tensors, a row each
#[derive(Args)]
pub(crate) struct Ls {
    #[arg(value_name = "SRC", help = SOURCE_HELP)]
    source: PathBuf,

    #[arg(help = PATTERN_HELP)]
    pattern: Option<String>,

    /// Show tensors that repeat in each layer or expert once, with their count and total size
    #[arg(long)]
    group: bool,

    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Listing {
    tensors: Vec<TensorRow>,
}

#[derive(Serialize)]
struct Groups {
    groups: Vec<Group>,
}

/// Tensors of one type and shape, whose names differ only in their numbers.
#[derive(Serialize)]
struct Group {
    /// With `*` in the name, and the bytes of all.
    #[serde(flatten)]
    row: TensorRow,
    tensor_count: usize,
    layers: Vec<u64>,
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
        match (self.group, self.json) {
            (false, false) => console.print(&table::tensors(&tensors)),
            (false, true) => console.json(&Listing { tensors }),
            (true, false) => console.print(&text(&groups(tensors))),
            (true, true) => console.json(&Groups { groups: groups(tensors) }),
        }?;
        Ok(Answer::Yes)
    }
}

/// In the order in which their names first appear.
fn groups(tensors: Vec<TensorRow>) -> Vec<Group> {
    let (mut positions, mut groups) = (HashMap::new(), BTreeMap::<_, Group>::new());
    for tensor in tensors {
        let (layer, bytes) = (InLayer::of(&tensor.name).map(|place| place.layer), tensor.bytes);
        let (name, next) = (layers::folded(&tensor.name), positions.len());
        let position = *positions.entry(name.clone()).or_insert(next);
        let alias_of = tensor.alias_of.as_deref().map(layers::folded);
        let row = TensorRow { name, bytes: 0, alias_of, ..tensor };
        let key = (position, row.storage().to_owned(), row.shape.clone(), row.alias_of.clone());
        let group = groups.entry(key).or_insert(Group { row, tensor_count: 0, layers: Vec::new() });
        group.row.bytes = group.row.bytes.saturating_add(bytes);
        group.tensor_count += 1;
        group.layers.extend(layer);
    }
    for group in groups.values_mut() {
        group.layers.sort_unstable();
        group.layers.dedup();
    }
    groups.into_values().collect()
}

fn text(groups: &[Group]) -> String {
    let cells = groups.iter().map(|group| {
        let [name, storage, shape, size, alias] = table::tensor(&group.row);
        let count = group.tensor_count.to_string();
        [name, storage, shape, count, size, layers::ranges(&group.layers), alias]
    });
    table::render(["name", "type", "shape", ">tensors", ">size", "layers", ""], cells)
}
