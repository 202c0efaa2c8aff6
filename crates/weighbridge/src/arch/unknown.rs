//! The error for an architecture that no family describes.

use std::collections::HashSet;

use super::family::{Family, Registry};
use crate::error::Error;
use crate::model::Tensor;

/// `name` is a class, a `model_type` or a GGUF's architecture. `tensors` are a checkpoint's.
pub(super) fn unknown(registry: &Registry, name: &str, tensors: &[Tensor]) -> Error {
    let modules = HashSet::from_iter(tensors.iter().filter_map(|tensor| module(&tensor.name)));
    let likeness = |family: &&&Family| likeness(family, name, &modules);
    let named = registry.families.iter().filter(|family| !family.classes.is_empty());
    let nearest = named.rev().max_by_key(likeness).map_or(String::new(), |family| {
        format!("; the nearest that is: {} ({})", family.classes[0], family.name)
    });
    let message = format!("architecture '{name}' is not supported{nearest}");
    Error::unsupported("arch.unknown", message).with_hint(
        "if llama.cpp knows it, run `python convert_hf_to_gguf.py FOLDER --outtype bf16 --outfile \
         bf16.gguf` and then `weigh convert bf16.gguf model.gguf --quant q4_k_m`",
    )
}

/// The last word of a tensor's name that says what it is, such as `q_proj`.
fn module(name: &str) -> Option<&str> {
    name.rsplit('.').find(|word| !["weight", "bias"].contains(word))
}

/// The share of modules that both have, in hundredths, and a bonus for names that start alike.
fn likeness(family: &Family, name: &str, modules: &HashSet<&str>) -> usize {
    let rules = family.components.iter().flat_map(|it| it.rules.iter().copied().flatten());
    let sources = rules.filter(|rule| rule.alternative.is_none()).flat_map(|it| it.sources.iter());
    let own = HashSet::from_iter(sources.filter_map(|source| module(source.0)));
    let shared = 100 * own.intersection(modules).count() / own.union(modules).count().max(1);
    let start = |other: &&str| {
        name.bytes().zip(other.bytes()).take_while(|(a, b)| a.eq_ignore_ascii_case(b)).count()
    };
    let start = family.classes.iter().chain([&family.name]).map(start).max().unwrap_or(0);
    shared + if start >= 4 { 30 + start } else { start }
}
