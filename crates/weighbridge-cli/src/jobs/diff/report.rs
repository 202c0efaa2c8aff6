//! How two models differ, overall, by layer and by tensor.

use std::collections::BTreeMap;

use serde::{Serialize, Serializer};
use weighbridge::{ChangeSize, Diff, TensorChange, Value};

use crate::jobs::rows::{TensorRow, ValueRow, float_json};
use crate::layers::InLayer;
use crate::units;

/// How two models differ.
#[derive(Serialize)]
pub struct DiffReport {
    pub(crate) same: bool,
    /// Of all tensors whose values differ, taken as one. It is missing if there are none.
    #[serde(serialize_with = "as_float")]
    pub(crate) relative_error: Option<f64>,
    pub(crate) layers: Vec<LayerChange>,
    equal: usize,
    retyped: usize,
    /// These are not in `changed`, but they count in the errors above.
    within_tolerance: usize,
    pub(crate) added: Vec<TensorRow>,
    pub(crate) removed: Vec<TensorRow>,
    pub(crate) changed: Vec<ChangedTensor>,
    pub(crate) keys: Vec<ChangedKey>,
    pub(crate) side_files: Vec<String>,
    notes: Vec<String>,
}

/// The tensors of one layer whose values differ. A tensor outside the layers stands for itself.
#[derive(Serialize)]
pub(crate) struct LayerChange {
    pub(crate) name: String,
    pub(crate) tensor_count: usize,
    #[serde(serialize_with = "as_float")]
    pub(crate) relative_error: Option<f64>,
    /// The one with the largest relative error.
    pub(crate) worst_tensor: String,
}

/// The figures are missing where the values cannot be compared.
#[derive(Serialize)]
pub(crate) struct ChangedTensor {
    pub(crate) name: String,
    pub(crate) before: TensorRow,
    pub(crate) after: TensorRow,
    pub(crate) values_changed: Option<u64>,
    #[serde(serialize_with = "as_float")]
    pub(crate) max_error: Option<f64>,
    #[serde(serialize_with = "as_float")]
    pub(crate) relative_error: Option<f64>,
}

#[derive(Serialize)]
pub(crate) struct ChangedKey {
    pub(crate) key: String,
    pub(crate) tensor: Option<String>,
    #[serde(serialize_with = "with_type")]
    pub(crate) before: Option<Value>,
    #[serde(serialize_with = "with_type")]
    pub(crate) after: Option<Value>,
}

fn as_float<S: Serializer>(number: &Option<f64>, out: S) -> Result<S::Ok, S::Error> {
    number.map(float_json).serialize(out)
}

fn with_type<S: Serializer>(value: &Option<Value>, out: S) -> Result<S::Ok, S::Error> {
    value.as_ref().map(|value| ValueRow::new(None, value)).serialize(out)
}

impl DiffReport {
    pub(super) fn of(diff: &Diff, tolerance: Option<f64>) -> Self {
        let counts = |change: &&TensorChange| {
            change.size.zip(tolerance).is_none_or(|(size, most)| size.relative_error > most)
        };
        let changed = Vec::from_iter(diff.changed.iter().filter(counts).map(ChangedTensor::of));
        let mut others = diff.clone();
        others.changed.clear();
        Self {
            same: changed.is_empty() && others.is_empty(),
            relative_error: joint_error(&diff.changed),
            layers: by_layer(&diff.changed),
            equal: diff.equal,
            retyped: diff.retyped,
            within_tolerance: diff.changed.len() - changed.len(),
            added: diff.added.iter().map(TensorRow::of).collect(),
            removed: diff.removed.iter().map(TensorRow::of).collect(),
            changed,
            keys: Vec::from_iter(others.keys.into_iter().map(|change| ChangedKey {
                key: change.key,
                tensor: change.tensor,
                before: change.before,
                after: change.after,
            })),
            side_files: others.side_files,
            notes: others.notes,
        }
    }

    /// Such as "over the 12 tensors whose values differ".
    pub(crate) fn scope_of_error(&self) -> String {
        let count = self.layers.iter().map(|layer| layer.tensor_count).sum();
        format!("over the {} whose values differ", units::count(count, "tensor"))
    }

    /// Such as "different: 9 tensors equal, 12 changed".
    pub(crate) fn verdict(&self) -> String {
        let counts = [
            (self.retyped, "of them stored differently"),
            (self.within_tolerance, "within the tolerance"),
            (self.changed.len(), "changed"),
            (self.added.len(), "added"),
            (self.removed.len(), "removed"),
            (self.keys.len(), "of the keys changed"),
            (self.side_files.len(), "of the side files changed"),
        ];
        let counts = counts.iter().filter(|(count, _)| *count > 0);
        let counts = String::from_iter(counts.map(|(count, what)| format!(", {count} {what}")));
        let verdict = if self.same { "same" } else { "different" };
        format!("{verdict}: {} equal{counts}", units::count(self.equal, "tensor"))
    }
}

impl ChangedTensor {
    pub(super) fn of(change: &TensorChange) -> Self {
        Self {
            name: change.before.name().to_owned(),
            before: TensorRow::of(&change.before),
            after: TensorRow::of(&change.after),
            values_changed: change.size.map(|size| size.values),
            max_error: change.size.map(|size| size.max_error),
            relative_error: change.size.map(|size| size.relative_error),
        }
    }

    /// The two types, with the shapes if the values could not be compared.
    pub(crate) fn sides(&self) -> [String; 2] {
        [&self.before, &self.after].map(|tensor| match self.values_changed {
            Some(_) => tensor.storage().to_owned(),
            None => tensor.described(),
        })
    }
}

/// The relative error of those of `changes` that could be measured, taken as one tensor.
pub(super) fn joint_error<'a>(changes: impl IntoIterator<Item = &'a TensorChange>) -> Option<f64> {
    let sizes = changes.into_iter().filter_map(|change| change.size);
    sizes.reduce(ChangeSize::and).map(|size| size.relative_error)
}

/// `changes` come worst first. Layers go in their order, before the tensors outside them.
fn by_layer(changes: &[TensorChange]) -> Vec<LayerChange> {
    let mut layers = BTreeMap::<_, (String, Vec<_>)>::new();
    for change in changes.iter().filter(|change| change.size.is_some()) {
        let own = change.before.name();
        let (key, name) = match InLayer::of(own) {
            Some(place) => ((false, place.stack, place.layer), place.layer_name()),
            None => ((true, own, 0), own.to_owned()),
        };
        layers.entry(key).or_insert((name, Vec::new())).1.push(change);
    }
    let row = |(name, changes): (String, Vec<&TensorChange>)| LayerChange {
        name,
        tensor_count: changes.len(),
        worst_tensor: changes[0].before.name().to_owned(),
        relative_error: joint_error(changes),
    };
    layers.into_values().map(row).collect()
}
