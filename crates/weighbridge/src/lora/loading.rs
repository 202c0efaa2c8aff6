//! What transformers does to a checkpoint's tensors as it loads them, undone for an adapter.
//!
//! peft names its pairs after the loaded model, whose modules may be renamed, fused or split. The
//! steps of each class are in `loading.json`, which `tests/reference/loading_steps.py` writes.

use std::collections::HashMap;

use regex_lite::Regex;
use serde::Deserialize;
use serde_json::Value as Json;

use super::adapter::{Adapter, OTHER_BASE, Update};
use super::base::unwrapped;
use crate::decode::{Values, from_rows};
use crate::error::{Error, Result};
use crate::model::Tensor;
use crate::ops::{self, Lines};

const TABLE: &str = include_str!("loading.json");
/// Stands for all the experts that are stored one by one.
const FIRST_EXPERT: &str = ".experts.0.";

#[derive(Deserialize)]
struct Step {
    sources: Vec<Pattern>,
    targets: Vec<String>,
    /// If there are any, it applies to what follows one of these prefixes.
    #[serde(default)]
    scopes: Vec<String>,
    /// A plain rename has none.
    #[serde(default)]
    operations: Vec<Operation>,
}

#[derive(Deserialize)]
struct Pattern {
    #[serde(deserialize_with = "compiled")]
    text: Option<Regex>,
    /// What must not follow the group `stop`.
    #[serde(default, deserialize_with = "compiled")]
    unless: Option<Regex>,
}

fn compiled<'a, D: serde::Deserializer<'a>>(from: D) -> Result<Option<Regex>, D::Error> {
    Regex::new(&String::deserialize(from)?).map(Some).map_err(serde::de::Error::custom)
}

/// From stored tensors towards a loaded one. Most act on the rows of a matrix or of each expert.
#[derive(Clone, Deserialize)]
enum Operation {
    Stack,
    Concatenate,
    /// An equal share of the rows for each target.
    Chunk,
    /// The even rows, then the odd ones.
    Unzip,
    /// Likewise within each head, if the name has one of `modules` in it.
    UnzipHeads {
        config: Option<String>,
        modules: Vec<String>,
    },
    Transpose,
    TransposeToFit,
    /// Drops the padding after the last row.
    Trim,
    /// Applies the other sources, which are scales, if there are any.
    Dequantize,
    Other,
}

/// How one tensor of the loaded model comes about.
struct Origin {
    loaded: String,
    /// Each with the position of its pattern in the step, its name and its shape.
    sources: Vec<(usize, String, Vec<u64>)>,
    operations: Vec<Operation>,
    /// Which of the step's targets it is, and how many there are.
    share: (u64, u64),
}

/// The loaded model's tensors that have another name or form than in the checkpoint.
pub(super) struct Loading {
    /// By [`unwrapped`] name.
    origins: HashMap<String, Origin>,
    config: Json,
}

impl Step {
    /// Which source `name` is, and its name as each of the targets.
    fn rename(&self, name: &str) -> Option<(usize, Vec<String>)> {
        let scope = self.scopes.iter().find(|scope| name.starts_with(*scope));
        let scope = scope.map(String::as_str).or(self.scopes.is_empty().then_some(""))?;
        let rest = &name[scope.len()..];
        self.sources.iter().enumerate().find_map(|(index, Pattern { text, unless })| {
            let found = text.as_ref()?.captures_iter(rest).find(|found| {
                let stop = found.name("stop").zip(unless.as_ref());
                !stop.is_some_and(|(stop, unless)| unless.is_match(&rest[stop.end()..]))
            })?;
            let group = found.iter().skip(1).flatten().find(|group| !group.is_empty());
            let renamed = self.targets.iter().map(|target| {
                let target = target.replace(r"\1", group.map_or("", |group| group.as_str()));
                format!("{scope}{}", rest.replacen(&found[0], &target, 1))
            });
            Some((index, renamed.collect()))
        })
    }
}

/// Those of the config's class, or else of another class of its `model_type`.
fn steps_of(config: &Json) -> Vec<Step> {
    let model_type = config["model_type"].as_str().unwrap_or_default();
    let class = config["architectures"][0].as_str().unwrap_or_default();
    let keys = [format!(" {class}\": ["), format!("\"{model_type} ")];
    let line = keys.iter().find_map(|key| TABLE.lines().find(|line| line.contains(key)));
    line.and_then(|line| line.split_once(": ")).map_or(Vec::new(), |(_, steps)| {
        serde_json::from_str(steps.trim_end_matches(',')).expect("the table is generated")
    })
}

fn is_later_expert(name: &str) -> bool {
    let number = name.split_once(".experts.").and_then(|(_, rest)| rest.split_once('.'));
    number.is_some_and(|(number, _)| number.parse::<u64>().is_ok_and(|number| number > 0))
}

impl Loading {
    /// `stored` has the names and shapes of a checkpoint with this `config`.
    pub(super) fn new<'a>(
        config: Json,
        stored: impl Iterator<Item = (&'a str, &'a [u64])>,
    ) -> Self {
        let (renames, conversions): (Vec<_>, Vec<_>) =
            steps_of(&config).into_iter().partition(|step| step.operations.is_empty());
        let mut origins = HashMap::<_, Origin>::new();
        for (name, shape) in stored.filter(|(name, _)| !is_later_expert(name)) {
            let renamed = renames.iter().fold(name.to_owned(), |name, step| {
                step.rename(&name).and_then(|found| found.1.into_iter().next()).unwrap_or(name)
            });
            let converted = conversions.iter().find_map(|it| Some((it, it.rename(&renamed)?)));
            let (operations, (position, targets)) = match converted {
                Some((step, found)) => (&step.operations[..], found),
                // An adapter for single experts has the checkpoint's names.
                None if renamed == name || name.contains(FIRST_EXPERT) => continue,
                None => (&[][..], (0, vec![renamed])),
            };
            let count = targets.len() as u64;
            for (index, loaded) in (0..).zip(targets) {
                let origin = origins.entry(unwrapped(&loaded).to_owned()).or_insert_with(|| {
                    let operations = operations.to_vec();
                    Origin { loaded, sources: Vec::new(), operations, share: (index, count) }
                });
                origin.sources.push((position, name.to_owned(), shape.to_vec()));
            }
        }
        for origin in origins.values_mut() {
            // Numbered shards go by their numbers.
            origin.sources.sort_by_key(|(position, name, _)| (*position, name.len(), name.clone()));
        }
        Self { origins, config }
    }

    /// The loaded model's name for the tensor `stored`. `None` if that has it in another form.
    pub(super) fn loaded_name<'a>(&'a self, stored: &'a str) -> Option<&'a str> {
        let mut origins = self.origins.values();
        match origins.find(|origin| origin.sources.iter().any(|source| source.1 == stored)) {
            Some(origin) => origin.operations.is_empty().then_some(&origin.loaded),
            None => Some(stored),
        }
    }

    /// Gives `adapter` the checkpoint's names. The updates that need more than a name are taken
    /// out, and returned as the stored tensors have them. `has` tells whether a name is stored.
    pub(super) fn undo(
        &self,
        adapter: &mut Adapter,
        has: impl Fn(&str) -> bool,
    ) -> Result<Vec<Update>> {
        let origin = |name: &str| self.origins.get(unwrapped(name));
        for (name, experts) in &adapter.stacks {
            let Some(Origin { sources, .. }) = origin(name) else { continue };
            let (_, first, shape) = &sources[0];
            let fits = match first.contains(FIRST_EXPERT) {
                true => !has(&of_expert(first, *experts)),
                false => shape.first() == Some(experts),
            };
            if !fits {
                let message =
                    format!("its rank gives it {experts} experts, and the base has another number");
                let error = Error::malformed("lora.shape", message).with_hint(OTHER_BASE);
                return Err(error.in_tensor(name));
            }
        }
        let mut converted = Vec::new();
        for update in std::mem::take(&mut adapter.updates) {
            match origin(&update.target).filter(|origin| !origin.operations.is_empty()) {
                Some(origin) => converted.extend(origin.undo(update, &self.config)?),
                None => adapter.updates.push(update),
            }
        }
        for (target, tensor) in adapter.targets() {
            match origin(target).map(|origin| (&origin.operations[..], &origin.sources[..])) {
                None => {}
                Some(([] | [Operation::Trim], [(_, stored, _)])) => target.clone_from(stored),
                // Of two tensors that load under one name, only the name itself is certain.
                Some(([], _)) => {}
                Some(_) => return Err(rearranged(tensor)),
            }
        }
        Ok(converted)
    }
}

fn of_expert(first: &str, expert: u64) -> String {
    first.replacen(FIRST_EXPERT, &format!(".experts.{expert}."), 1)
}

fn rearranged(tensor: &Tensor) -> Error {
    let message = "it cannot be traced back through the way that transformers loads its target";
    let hint = "merge it with peft, and convert the result";
    Error::unsupported("lora.target", message).with_hint(hint).in_tensor(&tensor.name)
}

impl Origin {
    /// `update` as one for each source.
    fn undo(&self, update: Update, config: &Json) -> Result<Vec<Update>> {
        let rows_of = |shape: &[u64]| shape.iter().rev().nth(1).copied().unwrap_or(0);
        let total = self.sources.iter().map(|source| rows_of(&source.2)).sum::<u64>();
        let (mut pieces, mut start) = (Vec::new(), 0);
        for (_, name, shape) in &self.sources {
            let (mut piece, stored) = (update.clone(), rows_of(shape));
            for operation in self.operations.iter().rev() {
                let [rows, columns] = piece.shape();
                let (index, count) = self.share;
                piece = match operation {
                    Operation::Stack => {
                        let expert = piece.expert.take().ok_or_else(|| piece.misfit(shape))?;
                        Update { target: of_expert(name, expert), ..piece }
                    }
                    Operation::Concatenate if rows == total => {
                        piece.with_rows(stored, move |row| Some(start + row))?
                    }
                    Operation::Chunk if rows.checked_mul(count) == Some(stored) => {
                        piece.with_rows(stored, move |row| row.checked_sub(index * rows))?
                    }
                    Operation::Trim if rows <= stored => piece.with_rows(stored, Some)?,
                    Operation::Unzip => zipped(piece, 1, shape)?,
                    Operation::UnzipHeads { modules, .. }
                        if !modules.iter().any(|module| self.loaded.contains(module)) =>
                    {
                        piece
                    }
                    Operation::UnzipHeads { config: object, .. } => {
                        let own = object.as_ref().and_then(|it| config.get(it)).unwrap_or(config);
                        let heads = own["num_attention_heads"].as_u64().or(own["heads"].as_u64());
                        zipped(piece, heads.ok_or_else(|| rearranged(&update.left))?, shape)?
                    }
                    Operation::TransposeToFit if shape.ends_with(&[rows, columns]) => piece,
                    Operation::Transpose | Operation::TransposeToFit => piece.transposed()?,
                    Operation::Dequantize if self.sources.len() == 1 => piece,
                    Operation::Dequantize | Operation::Other => {
                        return Err(rearranged(&update.left));
                    }
                    _ => return Err(piece.misfit(shape)),
                };
            }
            if !matches!(self.operations.first(), Some(Operation::Stack)) {
                piece.target.clone_from(name);
            }
            pieces.push(piece);
            start += stored;
        }
        Ok(pieces)
    }
}

/// `update` with the two halves of each of its `blocks` of rows alternating.
fn zipped(update: Update, blocks: u64, stored: &[u64]) -> Result<Update> {
    let rows = update.shape()[0];
    let Some(block) = rows.checked_div(blocks).filter(|it| it / 2 * 2 * blocks == rows) else {
        return Err(update.misfit(stored));
    };
    update.with_rows(rows, move |row| {
        let within = row % block;
        Some(row - within + within % 2 * (block / 2) + within / 2)
    })
}

impl Update {
    /// The update of a matrix of `rows` rows, each of which is this one's row `source`, if it has
    /// that. The others do not change.
    fn with_rows(
        self,
        rows: u64,
        source: impl Fn(u64) -> Option<u64> + Copy + Send + Sync + 'static,
    ) -> Result<Self> {
        let (own, rank) = (self.shape()[0], self.rank());
        let lengths = match &self.lengths {
            None => None,
            // DoRA has no length for a row that does not change.
            Some((lengths, Lines::Rows)) if rows <= own => {
                let moved =
                    ops::gather_rows(lengths, rows, move |row| source(row).unwrap_or_default());
                Some((moved?, Lines::Rows))
            }
            Some((lengths, _)) => return Err(rearranged(lengths)),
        };
        let values = Values::of(&self.left)?;
        let left = from_rows(&self.left.name, vec![rows, rank], move |row, column, out| {
            out.fill(0.0);
            let source = source(row).filter(|&source| source < own);
            source.map_or(Ok(()), |source| values.read(source * rank + column, out))
        })?;
        Ok(Self { left, lengths, ..self })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_line_of_the_table_is_read() {
        let classes: HashMap<String, Vec<Step>> = serde_json::from_str(TABLE).unwrap();
        for (key, steps) in classes {
            let (model_type, class) = key.split_once(' ').unwrap();
            let config = serde_json::json!({"model_type": model_type, "architectures": [class]});
            assert_eq!(steps_of(&config).len(), steps.len());
        }
    }
}
