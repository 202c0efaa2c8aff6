//! Comparing metadata.

use super::KeyChange;
use crate::model::{Metadata, Model, Value};

pub(super) fn compare(before: &Model, after: &Model) -> Vec<KeyChange> {
    // Within one format a key's width matters: llama.cpp refuses the wrong one.
    let is_strict = before.provenance.format == after.provenance.format;
    let mut changes = changes(None, &before.metadata, &after.metadata, is_strict);
    changes.retain(|change| !describes_container(change));
    for tensor in before.tensors() {
        if let Some(other) = after.get(tensor.name()) {
            changes.extend(self::changes(
                Some(tensor.name()),
                &tensor.attributes,
                &other.attributes,
                is_strict,
            ));
        }
    }
    changes
}

pub(super) fn changes(
    tensor: Option<&str>,
    before: &Metadata,
    after: &Metadata,
    is_strict: bool,
) -> Vec<KeyChange> {
    let added = after.iter().filter(|(key, _)| before.get(key).is_none());
    let change = |(key, _): (&str, _)| match (before.get(key), after.get(key)) {
        (Some(a), Some(b)) if a == b || (!is_strict && mean_the_same(a, b)) => None,
        (a, b) => Some(KeyChange {
            tensor: tensor.map(str::to_owned),
            key: key.to_owned(),
            before: a.cloned(),
            after: b.cloned(),
        }),
    };
    before.iter().chain(added).filter_map(change).collect()
}

/// Keys that a writer adds to say how it laid the file out.
fn describes_container(change: &KeyChange) -> bool {
    match (change.key.as_str(), &change.before, &change.after) {
        ("format", None, Some(only)) | ("format", Some(only), None) => only.as_str() == Some("pt"),
        (key, _, _) => {
            matches!(key, "general.alignment" | "split.no" | "split.count" | "split.tensors.count")
        }
    }
}

/// Equal but for the widths that formats lose.
fn mean_the_same(a: &Value, b: &Value) -> bool {
    let items = |value: &Value| match value {
        Value::Array(array) => Some(Vec::from_iter(array.iter())),
        Value::List(items) => Some(items.clone()),
        _ => None,
    };
    if let (Some(a), Some(b)) = (items(a), items(b)) {
        return a.len() == b.len() && a.iter().zip(&b).all(|(a, b)| mean_the_same(a, b));
    }
    match (a.as_integer(), b.as_integer(), a.as_f64(), b.as_f64()) {
        (Some(a), Some(b), _, _) => a == b,
        (None, None, Some(a), Some(b)) => a == b || (a.is_nan() && b.is_nan()),
        _ => a == b,
    }
}
