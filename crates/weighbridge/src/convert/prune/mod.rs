//! Pruning a checkpoint or a GGUF so that each layer that stays computes what it did.
//!
//! Much follows from a layer's number: whether it has a sliding window, experts or RoPE. Lists and
//! counts are rewritten. What cannot be rewritten is refused.

mod config;
mod gguf;

use std::collections::BTreeMap;

pub(super) use self::gguf::check as check_gguf;
use crate::error::{Error, Result};
use crate::model::{Model, Value};
use crate::ops::Pruned;

/// The loss to allow for layers that compute differently under their new numbers.
pub(super) const LAYER_NUMBERS: &str = "layer_numbers";

/// What checkpoints call the list of their layers.
const STACKS: [&str; 5] = ["layers", "layer", "h", "blocks", "block"];
/// Pieces of the names of stacks that are not the text model's.
const OTHER_STACKS: &str = "vision visual vit audio speech sound mtp projector connector merger \
                            resampler talker code2wav";

/// The reasons why layers would compute differently.
#[derive(Default)]
struct Obstacles(Vec<String>);

impl Obstacles {
    fn depends_on(&mut self, setting: &str) {
        self.0.push(format!("{setting} ties the model to its layers' numbers"));
    }

    fn check_period(&mut self, what: &str, period: u64, (pruned, layers): (Pruned, u64)) {
        if !pruned.keeps_period(period, layers) {
            self.0.push(format!(
                "{what} repeats every {period} layers, so prune runs of {period} or the last layers"
            ));
        }
    }

    /// The first `count` layers have a role that no later one can take over.
    fn check_leading(&mut self, count: u64, pruned: Pruned) {
        if let Some(layer) = pruned.0.first().filter(|&&layer| layer < count) {
            self.0.push(format!("no other layer can take the place of layer {layer}"));
        }
    }

    /// For a model that computes with each layer's number.
    fn check_unmoved(&mut self, name: &str, (pruned, layers): (Pruned, u64)) {
        if !pruned.keeps_period(u64::MAX, layers) {
            self.0.push(format!("{name} scales each layer by its number, so prune the last ones"));
        }
    }

    /// `kinds` says of each layer whether it has an indexer, as the first does, or reuses the choice
    /// of the last one before it.
    fn check_indexers<T: PartialEq>(&mut self, kinds: &[T], pruned: Pruned) {
        let mut owner = 0;
        for (layer, kind) in (0..).zip(kinds) {
            owner = if *kind == kinds[0] { layer } else { owner };
            if pruned.new_number(owner).is_none() && pruned.new_number(layer).is_some() {
                return self.0.push(format!("layer {layer} uses the indexer of layer {owner}"));
            }
        }
    }

    fn settle(self, model: &mut Model, is_allowed: bool) -> Result<()> {
        if is_allowed {
            self.0.iter().for_each(|it| model.notes.push(format!("pruned although {it}")));
            return Ok(());
        }
        let refusal = |obstacle| {
            let error =
                Error::refused("prune.layer_numbers", obstacle).about_option("prune_layers");
            error.with_option("to prune all the same", "allow_loss", LAYER_NUMBERS)
        };
        Error::all(self.0.into_iter().map(refusal).collect(), "settings prevent pruning")
    }
}

/// For a model that [`check_gguf`] has passed.
pub(super) fn gguf(model: &mut Model, pruned: Pruned, overrides: &[(String, Value)]) -> Result<()> {
    pruned.update_keys(&mut model.metadata, overrides)?;
    renumber(model, pruned, "blk.")
}

pub(super) fn checkpoint(model: &mut Model, pruned: Pruned, is_allowed: bool) -> Result<()> {
    let (stack, depth) = text_stack(model)?;
    pruned.check_within(depth)?;
    config::update(model, pruned, depth)?.settle(model, is_allowed)?;
    renumber(model, pruned, &stack)
}

fn renumber(model: &mut Model, pruned: Pruned, stack: &str) -> Result<()> {
    let tensors = model.take_tensors();
    model.extend(tensors.iter().filter_map(|tensor| pruned.renumbered(tensor, stack)).map(Ok))
}

/// What precedes a layer's number in the text model's names, and how many layers they have.
fn text_stack(model: &Model) -> Result<(String, u64)> {
    let mut stacks = BTreeMap::<&str, u64>::new();
    for name in model.tensors().iter().map(|tensor| tensor.name()) {
        let mut ends = name.match_indices('.').map(|(dot, _)| name.split_at(dot + 1));
        let numbered = ends
            .find_map(|(stack, rest)| Some((stack, rest.split_once('.')?.0.parse::<u32>().ok()?)));
        let is_stack =
            |stack: &str| stack.rsplit('.').nth(1).is_some_and(|it| STACKS.contains(&it));
        if let Some((stack, layer)) = numbered.filter(|(stack, _)| is_stack(stack)) {
            let depth = stacks.entry(stack).or_default();
            *depth = (*depth).max(u64::from(layer) + 1);
        }
    }
    stacks.retain(|stack, _| !OTHER_STACKS.split(' ').any(|piece| stack.contains(piece)));
    let fault = match Vec::from_iter(stacks)[..] {
        [(stack, depth)] => return Ok((stack.to_owned(), depth)),
        [] => "no tensor's name has the number of a layer".to_owned(),
        [(one, _), (other, _), ..] => format!("the model has layers in '{one}' and in '{other}'"),
    };
    Err(Error::invalid(fault).with_rule("mix.prune").about_option("prune_layers"))
}
