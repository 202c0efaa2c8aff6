//! Leaving layers out: the rest are renumbered, and a GGUF's keys that count layers follow.

use crate::error::{Error, Result};
use crate::model::{Array, Metadata, Tensor, Value};

/// The starts of the keys whose arrays have no entry for each layer, whatever their length.
const OTHER_ARRAYS: [&str; 8] = [
    "rope.dimension_sections",
    "rope.section_order",
    "final_logit_",
    "classifier.",
    "adapters.",
    "engram.",
    "vision.",
    "audio.",
];
/// The keys that count the first layers, which are of another kind.
const LEADING_COUNTS: [&str; 2] = ["leading_dense_block_count", "hash_layer_count"];
/// The key that counts the last layers, which are for multi-token prediction.
pub(crate) const MTP_COUNT: &str = "nextn_predict_layers";

/// The layers to leave out, in order and each once.
#[derive(Clone, Copy)]
pub(crate) struct Pruned<'a>(pub(crate) &'a [u64]);

impl Pruned<'_> {
    /// The new number of `layer`, unless it is left out.
    pub(crate) fn new_number(self, layer: u64) -> Option<u64> {
        self.0.binary_search(&layer).err().map(|before| layer - before as u64)
    }

    /// How many of the first `count` layers stay.
    pub(crate) fn left_of(self, count: u64) -> u64 {
        count - self.0.partition_point(|&layer| layer < count) as u64
    }

    /// The entries, one for each layer, of the layers that stay.
    pub(crate) fn kept<T>(self, entries: impl IntoIterator<Item = T>) -> impl Iterator<Item = T> {
        let numbered = (0..).zip(entries);
        numbered.filter_map(move |(layer, entry)| self.new_number(layer).map(|_| entry))
    }

    /// Whether each of `layers` that stays keeps its place in a pattern that repeats with `period`.
    pub(crate) fn keeps_period(self, period: u64, layers: u64) -> bool {
        // A layer moves by the number of pruned ones before it.
        let mut moves = (1_u64..).zip(self.0).filter_map(|(count, &layer)| {
            (layer + 1 < layers).then(|| self.new_number(layer + 1)).flatten().map(|_| count)
        });
        period == 0 || moves.all(|count| count.is_multiple_of(period))
    }

    /// Refuses a layer that a model of `layers` lacks, and the pruning of all.
    pub(crate) fn check_within(self, layers: u64) -> Result<()> {
        let fault = match self.0.last() {
            Some(last) if *last >= layers => {
                format!("cannot prune layer {last}: the model has {layers}, from 0")
            }
            Some(_) if self.left_of(layers) == 0 => "pruning would leave 0 layers".into(),
            _ => return Ok(()),
        };
        Err(Error::invalid(fault).with_rule("mix.prune"))
    }

    /// `tensor` under its layer's new number, which follows `stack`, or `None` if its layer goes.
    pub(crate) fn renumbered(self, tensor: &Tensor, stack: &str) -> Option<Tensor> {
        let split = tensor.name.strip_prefix(stack).and_then(|rest| rest.split_once('.'));
        match split.and_then(|(layer, rest)| Some((layer.parse().ok()?, rest))) {
            Some((layer, rest)) if self.new_number(layer) != Some(layer) => {
                Some(tensor.renamed(&format!("{stack}{}.{rest}", self.new_number(layer)?)))
            }
            _ => Some(tensor.clone()),
        }
    }

    /// Makes a GGUF's keys describe what is left. A count among `overrides` is that of the pruned
    /// model already.
    pub(crate) fn update_keys(
        self,
        keys: &mut Metadata,
        overrides: &[(String, Value)],
    ) -> Result<()> {
        if self.0.is_empty() {
            return Ok(());
        }
        let prefix = format!("{}.", keys.string("general.architecture").unwrap_or_default());
        let named = |key: &str| format!("{prefix}{key}");
        let Some(layers) = keys.unsigned(&named("block_count")).filter(|&it| it >> 32 == 0) else {
            let fault = "only a GGUF with llama.cpp's names has layers to prune";
            return Err(Error::invalid(fault).with_rule("mix.prune"));
        };
        self.check_within(layers)?;
        let count_of = |key: &str| keys.unsigned(&named(key)).filter(|&count| count <= layers);
        let own_layers = layers - count_of(MTP_COUNT).unwrap_or(0);

        let mut changed = Metadata::new();
        for (key, entries) in keys.iter().filter_map(|(key, it)| Some((key, it.as_array()?))) {
            let own = key.strip_prefix(&prefix).or(key.strip_prefix("xielu."));
            let own = own.filter(|own| !OTHER_ARRAYS.iter().any(|start| own.starts_with(start)));
            if own.is_some() && entries.len() as u64 >= own_layers {
                changed.set(key, Array::of(entries.element_type(), self.kept(entries.iter())));
            }
        }
        let leading = LEADING_COUNTS.map(|key| (key, count_of(key).map(|it| self.left_of(it))));
        let mtp = count_of(MTP_COUNT).map(|_| self.left_of(layers) - self.left_of(own_layers));
        for (key, left) in leading.into_iter().chain([(MTP_COUNT, mtp)]) {
            let key = named(key);
            if let Some(left) = left.filter(|_| overrides.iter().all(|(set, _)| *set != key)) {
                changed.set(&key, left as u32);
            }
        }
        keys.copy_from(&changed, &[]);
        keys.set_last(&named("block_count"), self.left_of(layers) as u32);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_period_is_kept_only_if_no_layer_changes_its_place_in_it() {
        const LAYERS: u64 = 8;
        for (chosen, period) in
            (0..1 << LAYERS).flat_map(|it| (1..5).map(move |period| (it, period)))
        {
            let layers = Vec::from_iter((0..LAYERS).filter(|layer| chosen >> layer & 1 == 1));
            let pruned = Pruned(&layers);
            let stays =
                (0..).zip(pruned.kept(0..LAYERS)).all(|(new, old)| new % period == old % period);
            assert_eq!(pruned.keeps_period(period, LAYERS), stays, "{layers:?} of {period}");
        }
    }
}
