//! A component's rules spelt out for one model: a slot for each rule in each layer.

use std::collections::HashMap;

use super::config::Dim::{Hidden, Vocabulary};
use super::configured::Configured;
use super::operation::{Operation, Shape, Step};
use super::rule::{Need, Rule, rule};
use crate::error::{Error, Result};
use crate::model::{Model, Precision, Tensor, abridged};

pub(super) struct Slot {
    /// Without the component's prefix. `@` stands for each piece of a stack.
    pub sources: Vec<(String, Shape)>,
    pub steps: Vec<Step>,
    pub targets: Vec<(String, Shape)>,
    pub need: Need,
    pub alternative: Option<fn(&Tensor) -> bool>,
    pub precision: Option<Precision>,
}

impl Slot {
    /// The setting that says whether its tensors exist, if one does.
    pub(super) fn condition(&self) -> Option<&'static str> {
        if let Need::If(setting) = self.need { Some(setting) } else { None }
    }

    /// Each source, with a stack's pieces one by one.
    pub(super) fn each_source(&self) -> impl Iterator<Item = (String, &Shape)> {
        let stack = self.steps.iter().find(|step| matches!(step.operation, Operation::Stack(_)));
        let pieces = stack.map_or(1, |stack| stack.after[0][0]);
        self.sources.iter().flat_map(move |(name, shape)| {
            (0..pieces).map(move |piece| (name.replace('@', &piece.to_string()), shape))
        })
    }
}

impl Configured {
    /// The slots of all but the head. A model of `tensors` tensors has no more layers than that,
    /// which bounds the work that a config can ask for.
    pub(super) fn slots(&self, tensors: usize) -> Result<Vec<Slot>> {
        let rules = self.component.rules.iter().copied().flatten();
        self.spell_out(rules, self.component.stack, tensors)
    }

    /// The slots of [`Component::joined`](super::family::Component::joined).
    pub(super) fn joined_slots(&self, tensors: usize) -> Result<Vec<Slot>> {
        self.spell_out(self.component.joined.iter(), [self.component.stack[1]; 2], tensors)
    }

    pub(super) fn head_slot(&self) -> Result<Slot> {
        let head = rule(self.component.outside[0], "output", &[Vocabulary, Hidden]);
        self.slot(&head, &Default::default(), 0, Need::Always)
    }

    fn spell_out<'a>(
        &self,
        rules: impl Iterator<Item = &'a Rule>,
        stack: [&str; 2],
        tensors: usize,
    ) -> Result<Vec<Slot>> {
        let mut slots = Vec::new();
        for rule in rules {
            let mut names = rule.targets.iter().chain(rule.sources.iter().map(|source| &source.0));
            let layers = match rule.series {
                Some(series) => self.config.dim(series.count)?,
                None if names.any(|name| name.starts_with('#')) => self.config.blocks()?,
                None => 1,
            };
            if layers > tensors.max(1) as u64 {
                let message = format!("{tensors} tensors cannot make up {layers} layers");
                return Err(Error::malformed("arch.missing", message));
            }
            for layer in 0..layers {
                let need = (rule.need)(&self.config, layer)?;
                if need == Need::Never {
                    continue;
                }
                let modules = match rule.series {
                    Some(series) => (series.names)(&self.config, layer)?,
                    None => stack.map(|stack| format!("{stack}{layer}")),
                };
                let weight = self.slot(rule, &modules, layer, need)?;
                let bias_need = match (rule.bias, need) {
                    (Need::Always, need) => need,
                    (own, _) => own,
                };
                let bias =
                    (bias_need != Need::Never).then(|| self.bias(rule, &weight, bias_need, layer));
                slots.push(weight);
                slots.extend(bias.transpose()?);
            }
        }
        Ok(slots)
    }

    /// `modules` stand for `#` in a checkpoint and in GGUF.
    fn slot(&self, rule: &Rule, modules: &[String; 2], layer: u64, need: Need) -> Result<Slot> {
        let name =
            |side: usize, name: &str| name.replace('#', &modules[side]) + rule.suffixes[side];
        let sources = rule
            .sources
            .iter()
            .map(|(own, dims)| self.config.dims(dims, layer).map(|shape| (name(0, own), shape)));
        let targets = rule.targets.iter().map(|own| name(1, own)).collect();
        let operations = rule.operations.iter().copied();
        let slot = self.chain(sources.collect::<Result<_>>()?, operations, targets, layer)?;
        Ok(Slot { need, alternative: rule.alternative, precision: rule.precision, ..slot })
    }

    fn bias(&self, rule: &Rule, weight: &Slot, need: Need, layer: u64) -> Result<Slot> {
        let name = |name: &str| name.trim_end_matches("weight").to_owned() + "bias";
        let rows = usize::from(matches!(rule.operations.first(), Some(Operation::Transpose)));
        let sources = weight.sources.iter().map(|(own, shape)| (name(own), vec![shape[rows]]));
        let targets = weight.targets.iter().map(|(own, _)| name(own)).collect();
        let moves = rule.operations.iter().copied().filter(Operation::acts_on_rows);
        let slot = self.chain(sources.collect(), moves, targets, layer)?;
        let is_there: fn(&Tensor) -> bool = |_| true;
        Ok(Slot { need, alternative: rule.alternative.map(|_| is_there), ..slot })
    }

    /// Works out the shapes from the sources to the targets.
    fn chain(
        &self,
        sources: Vec<(String, Shape)>,
        operations: impl Iterator<Item = Operation>,
        targets: Vec<String>,
        layer: u64,
    ) -> Result<Slot> {
        let mut shapes = Vec::from_iter(sources.iter().map(|source| source.1.clone()));
        let mut steps = Vec::new();
        for operation in operations {
            let step = Step::new(operation, shapes, &self.config, layer);
            let step = step.map_err(|error| match sources.first() {
                Some((name, _)) => error.in_tensor(name),
                None => error,
            })?;
            shapes = step.after.clone();
            steps.push(step);
        }
        let targets = targets.into_iter().zip(shapes).collect();
        Ok(Slot { sources, steps, targets, need: Need::Always, alternative: None, precision: None })
    }
}

/// Fails if there are `faults`. A few of each rule stand for the rest, so that the names which
/// `model` has are seen beside those that were expected.
pub(super) fn report_misfits(mut faults: Vec<Error>, model: &Model) -> Result<()> {
    const OF_EACH_RULE: usize = 3;
    let (total, mut counts) = (faults.len(), HashMap::new());
    // A scheme that renames its weights explains why they are missing.
    faults.sort_by_key(|fault| fault.rule() != Some("arch.packed"));
    faults.retain(|fault| {
        let count = counts.entry(fault.rule().unwrap_or_default().to_owned()).or_insert(0);
        *count += 1;
        *count <= OF_EACH_RULE
    });
    let what = match faults.len() < total {
        true => format!("of the {total} tensors that do not fit the architecture"),
        false => "tensors do not fit the architecture".to_owned(),
    };
    Error::all(faults, &what).map_err(|error| {
        let names = Vec::from_iter(model.tensors().iter().map(Tensor::name));
        if names.iter().any(|name| name.contains(".lora_")) {
            error.with_hint("to merge the adapter in it, put its adapter_config.json in the folder")
        } else if counts.keys().eq(["arch.missing"]) && total > OF_EACH_RULE {
            error.with_hint(format!("it has only {}", abridged(&names, "tensors")))
        } else {
            error
        }
    })
}

pub(super) fn missing(name: &str) -> Error {
    Error::malformed("arch.missing", "the model needs it, but it is not there").in_tensor(name)
}

pub(super) fn unmapped(part: &Configured, name: &str) -> Error {
    let message = format!("this {} model has no tensor of this name", part.component.model_type);
    Error::unsupported("arch.unmapped", message).in_tensor(name)
}
