//! The table of architectures, for people to look a class up in.

use std::collections::{BTreeMap, BTreeSet};

use super::family::Registry;

/// One of llama.cpp's architectures, and the checkpoints that are mapped to it.
#[derive(Clone, Debug, Default, serde::Serialize)]
pub struct Architecture {
    /// `general.architecture`.
    pub name: &'static str,
    /// Values of `architectures` in a config, in order.
    pub classes: BTreeSet<&'static str>,
    /// Whether a GGUF of it converts to a checkpoint.
    pub converts_back: bool,
}

/// In order of their names. `clip`, the last, has the classes that get a projector.
pub(crate) fn list(registry: &Registry) -> Vec<Architecture> {
    let mut all = BTreeMap::<_, Architecture>::new();
    for family in registry.families {
        let row = all.entry(family.name).or_default();
        row.name = family.name;
        row.classes.extend(family.classes.iter().chain(family.wrappers.iter().map(|it| &it.1)));
        row.converts_back |= family.is_reversible && !family.classes.is_empty();
    }
    let classes = registry.projectors.iter().flat_map(|it| it.classes).copied().collect();
    let projectors = Architecture { name: super::projector::CLIP, classes, converts_back: false };
    all.into_values().chain([projectors]).collect()
}
