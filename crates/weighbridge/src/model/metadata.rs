//! Keys and values, in the order in which they were stored.

use std::sync::{Arc, LazyLock};

use indexmap::IndexMap;

use super::{Name, Value};

/// An ordered map from key to [`Value`]. Two are equal when they hold the same pairs, in any order.
///
/// ```
/// use weighbridge::{Metadata, Value};
///
/// let mut metadata = Metadata::new();
/// metadata.set("llama.block_count", 30_u32);
/// assert_eq!(metadata.get("llama.block_count").and_then(Value::as_u64), Some(30));
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Metadata(Arc<IndexMap<Name, Value>>);

impl Default for Metadata {
    /// Every tensor has two, nearly always empty, so the empty ones share one map.
    fn default() -> Self {
        static EMPTY: LazyLock<Metadata> = LazyLock::new(|| Metadata(Arc::default()));
        EMPTY.clone()
    }
}

impl Metadata {
    /// An empty map.
    pub fn new() -> Self {
        Self::default()
    }

    /// The number of keys.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether there are no keys.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The value of `key`.
    pub fn get(&self, key: &str) -> Option<&Value> {
        self.0.get(key)
    }

    /// The pairs, in order.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &Value)> {
        self.0.iter().map(|(key, value)| (&**key, value))
    }

    /// Sets `key`, with the wire type of `value`'s Rust type. An existing key keeps its place; a
    /// new one goes last.
    pub fn set(&mut self, key: &str, value: impl Into<Value>) {
        Arc::make_mut(&mut self.0).insert(key.into(), value.into());
    }

    /// Removes `key`, keeping the order of the rest.
    pub fn remove(&mut self, key: &str) -> Option<Value> {
        Arc::make_mut(&mut self.0).shift_remove(key)
    }

    /// Sets every key of `other` but those in `skip`, verbatim and in `other`'s order.
    pub fn copy_from(&mut self, other: &Metadata, skip: &[&str]) {
        let kept = other.entries().filter(|(key, _)| !skip.contains(&&***key));
        Arc::make_mut(&mut self.0).extend(kept.map(|(key, value)| (key.clone(), value.clone())));
    }

    /// Sets a key as llama.cpp does: wherever it was, it goes to the end.
    pub(crate) fn set_last(&mut self, key: &str, value: impl Into<Value>) {
        self.remove(key);
        self.set(key, value);
    }

    /// Sets a key as read from a file, and returns the value that it replaces.
    pub(crate) fn insert(&mut self, key: Name, value: Value) -> Option<Value> {
        Arc::make_mut(&mut self.0).insert(key, value)
    }

    pub(crate) fn entries(&self) -> impl Iterator<Item = (&Name, &Value)> {
        self.0.iter()
    }

    pub(crate) fn retain(&mut self, mut keep: impl FnMut(&Name, &Value) -> bool) {
        if !self.is_empty() {
            Arc::make_mut(&mut self.0).retain(|key, value| keep(key, value));
        }
    }

    pub(crate) fn string(&self, key: &str) -> Option<&str> {
        self.get(key)?.as_str()
    }

    pub(crate) fn unsigned(&self, key: &str) -> Option<u64> {
        self.get(key)?.as_u64()
    }
}
