//! Tensors that are missing, surplus or of the wrong shape for the settings.

use std::collections::{HashMap, HashSet};

use indexmap::IndexSet;

use super::formula::{axis, named};
use super::settings::listed;
use super::table::{Demand, Fact, TensorDemand};
use super::{Findings, without_numbers};
use crate::model::{Model, Tensor};

/// What the loader says to a tensor that the model has.
#[derive(Default)]
struct Verdict<'a> {
    may_fit: bool,
    /// A demand that it does not meet, with the layer and whether that demand surely applies.
    misfit: Option<(&'a TensorDemand<'a>, i64, bool)>,
}

pub(super) fn check(model: &Model, facts: &[Fact], found: &mut Findings) {
    let mut verdicts = HashMap::<&str, Verdict>::new();
    // The patterns that may be asked for in layers that cannot be told.
    let mut open = HashSet::new();
    for fact in facts {
        let Demand::Tensor(demand) = &fact.demand else { continue };
        let Some(layers) = fact.layers() else {
            open.insert(demand.pattern);
            continue;
        };
        for layer in layers.filter(|&layer| fact.when.holds(layer) != Some(false)) {
            let Some(name) = demand.layer.at(layer).map(|it| named(demand.pattern, it)) else {
                open.insert(demand.pattern);
                continue;
            };
            let is_sure = fact.when.holds(layer).is_some();
            match model.get(&name) {
                Some(tensor) => {
                    let verdict = verdicts.entry(tensor.name()).or_default();
                    if fits(tensor, demand, layer) {
                        verdict.may_fit = true;
                    } else if is_sure || verdict.misfit.is_none() {
                        verdict.misfit = Some((demand, layer, is_sure));
                    }
                }
                None if is_sure && demand.required.holds(layer) == Some(true) => {
                    let message = "llama.cpp needs it, and it is missing";
                    found.of_tensor("gguf.missing_tensor", &name, message);
                }
                None => {}
            }
        }
    }
    for tensor in model.tensors() {
        let name = tensor.name();
        let is_open = || open.contains("*") || open.contains(&*without_numbers(name));
        match verdicts.get(name) {
            Some(&Verdict { misfit: Some((demand, layer, is_sure)), may_fit })
                if is_sure || !(may_fit || is_open()) =>
            {
                found.of_tensor("gguf.shape", name, misfit(tensor, demand, layer));
            }
            None if !is_open() && !is_scale(model, name) => {
                let message = "llama.cpp has no use for it with these settings, and refuses it";
                found.of_tensor("gguf.surplus_tensor", name, message);
            }
            _ => {}
        }
    }
}

fn fits(tensor: &Tensor, demand: &TensorDemand, layer: i64) -> bool {
    let wanted = |index: usize| demand.axes.get(index).map_or(Some(1), |axis| axis.at(layer));
    let agree = |wanted: Option<i64>, has: u64| wanted.is_none_or(|it| it.try_into() == Ok(has));
    if demand.is_reshaped {
        let count = demand.axes.iter().try_fold(1_i64, |all, it| all.checked_mul(it.at(layer)?));
        return agree(count, tensor.shape.iter().fold(1, |all, &it| it.saturating_mul(all)));
    }
    let rank = demand.axes.len().max(tensor.shape.len());
    (0..rank).all(|index| agree(wanted(index), axis(tensor, index)))
}

fn misfit(tensor: &Tensor, demand: &TensorDemand, layer: i64) -> String {
    let mut settings = IndexSet::new();
    let wanted = Vec::from_iter(demand.axes.iter().rev().map(|axis| {
        axis.explain(layer, &mut settings);
        axis.at(layer).map_or("?".into(), |length| length.to_string())
    }));
    settings.retain(|setting| !setting.starts_with("no "));
    let reason = if settings.is_empty() { "" } else { " for " };
    let (shape, wanted, settings) = (&tensor.shape, wanted.join(", "), listed(settings));
    format!("its shape is {shape:?}, and llama.cpp needs [{wanted}]{reason}{settings}")
}

/// The loader takes these scales beside the matrices of any architecture.
fn is_scale(model: &Model, name: &str) -> bool {
    name.rsplit_once('.').is_some_and(|(stem, suffix)| match suffix {
        "scale" | "input_scale" => model.get(&format!("{stem}.weight")).is_some(),
        "k_scale" => stem.ends_with(".attn_k"),
        "v_scale" => stem.ends_with(".attn_v"),
        _ => false,
    })
}
