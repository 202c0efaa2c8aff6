//! Formulas over a model's keys, in prefix notation: `(* .attention.key_length 2)`.
//!
//! A value is a whole number, with 0 for false, or it is unknown: the table wrote `?`, or a key is
//! missing or no whole number. Nothing that rests on an unknown value counts as a fault.

use std::rc::Rc;

use indexmap::IndexSet;

use super::table::{Key, layers_below};
use crate::model::{Model, Tensor, Value};

pub(super) struct Formula<'a> {
    kind: Kind<'a>,
    operands: Vec<Rc<Formula<'a>>>,
    /// The value, if it is the same in every layer.
    constant: Option<Option<i64>>,
}

pub(super) enum Kind<'a> {
    Number(Option<i64>),
    /// `vocabulary`: the number of tokens.
    Vocabulary(Option<i64>),
    /// `i`.
    Layer,
    /// A bare key, `(has KEY)`, `(has_list KEY)`, `(length KEY)`, `(or_else KEY DEFAULT)`, or
    /// `(item KEY INDEX)`, where a single value stands for every item.
    OfKey(&'static str, Key<'a>),
    /// `(is KEY TEXT)`.
    Is(Key<'a>, &'static str),
    /// `(has_tensor NAME LAYER)`.
    HasTensor(&'a Model, &'static str),
    /// `(axis NAME LAYER INDEX)`.
    Axis(&'a Model, &'static str),
    /// Arithmetic and logic, and `(most LAYERS X)`, the greatest `X` of any layer.
    Operation(&'static str),
}

impl<'a> Formula<'a> {
    pub(super) fn new(kind: Kind<'a>, operands: Vec<Rc<Self>>) -> Self {
        let is_constant = match kind {
            Kind::Layer => false,
            Kind::Operation("most") => true,
            _ => operands.iter().all(|operand| operand.constant.is_some()),
        };
        let formula = Self { kind, operands, constant: None };
        Self { constant: is_constant.then(|| formula.at(0)), ..formula }
    }

    pub(super) fn holds(&self, layer: i64) -> Option<bool> {
        self.at(layer).map(|value| value != 0)
    }

    pub(super) fn at(&self, layer: i64) -> Option<i64> {
        if let Some(value) = self.constant {
            return value;
        }
        let operand = |index: usize| self.operands.get(index)?.at(layer);
        let tensor = |model: &'a Model, pattern| Some(model.get(&named(pattern, operand(0)?)));
        match &self.kind {
            Kind::Number(number) | Kind::Vocabulary(number) => *number,
            Kind::Layer => Some(layer),
            Kind::Is(key, text) => Some((key.value.and_then(Value::as_str) == Some(text)).into()),
            Kind::HasTensor(model, pattern) => Some(tensor(model, pattern)?.is_some().into()),
            Kind::Axis(model, pattern) => {
                axis(tensor(model, pattern)??, operand(1)?.try_into().ok()?).try_into().ok()
            }
            Kind::OfKey(name, Key { value, .. }) => {
                match (*name, value.and_then(Value::as_array)) {
                    ("has", _) => Some(value.is_some().into()),
                    ("has_list", array) => Some(array.is_some().into()),
                    ("length", array) => array.map_or(0, |array| array.len()).try_into().ok(),
                    ("item", Some(array)) => whole(&array.get(operand(0)?.try_into().ok()?)?),
                    ("or_else", _) if value.is_none() => operand(0),
                    _ => whole((*value)?),
                }
            }
            Kind::Operation(name) => self.operate(name, layer),
        }
    }

    fn operate(&self, name: &str, layer: i64) -> Option<i64> {
        let operand = |index: usize| self.operands.get(index)?.at(layer);
        match name {
            "and" | "or" => {
                let (decisive, mut is_known) = (name == "or", true);
                for holds in self.operands.iter().map(|operand| operand.holds(layer)) {
                    if holds == Some(decisive) {
                        return Some(decisive.into());
                    }
                    is_known &= holds.is_some();
                }
                is_known.then_some((!decisive).into())
            }
            "not" => Some((operand(0)? == 0).into()),
            "if" => operand(if operand(0)? == 0 { 2 } else { 1 }),
            "most" => layers_below(operand(0))?
                .try_fold(0, |most, layer| Some(self.operands.get(1)?.at(layer)?.max(most))),
            _ => {
                let (left, right) = (operand(0)?, operand(1)?);
                match name {
                    "+" => left.checked_add(right),
                    "-" => left.checked_sub(right),
                    "*" => left.checked_mul(right),
                    "/" => left.checked_div(right),
                    "%" => left.checked_rem(right),
                    "<" => Some((left < right).into()),
                    "==" => Some((left == right).into()),
                    "|" => Some(left | right),
                    "max" => Some(left.max(right)),
                    "min" => Some(left.min(right)),
                    _ => None,
                }
            }
        }
    }

    /// Adds the settings that give the value in `layer`, each as `name = value`.
    pub(super) fn explain(&self, layer: i64, settings: &mut IndexSet<String>) {
        let mut operands = &self.operands[..];
        match &self.kind {
            Kind::Vocabulary(Some(count)) => _ = settings.insert(format!("{count} tokens")),
            Kind::OfKey(_, key) | Kind::Is(key, _) => {
                if let Some(value) = key.value {
                    let shown = match value.as_array() {
                        Some(array) => format!("{} values", array.len()),
                        None => value.to_string().chars().take(40).collect(),
                    };
                    settings.insert(format!("{} = {shown}", key.name));
                    return;
                }
                if operands.iter().all(|operand| matches!(operand.kind, Kind::Number(_))) {
                    settings.insert(format!("no {}", key.name));
                }
            }
            Kind::Operation("most") => operands = &operands[1..],
            Kind::Operation("if") => {
                let side = if operands[0].holds(layer) == Some(false) { 2 } else { 1 };
                // A plain number is explained by what chose it.
                let is_plain = matches!(operands[side].kind, Kind::Number(_));
                operands = if is_plain { &operands[..1] } else { &operands[side..=side] };
            }
            _ => {}
        }
        operands.iter().for_each(|operand| operand.explain(layer, settings));
    }
}

fn whole(value: &Value) -> Option<i64> {
    value.as_i64().or(value.as_bool().map(i64::from))
}

/// A tensor's name, from the table's pattern.
pub(super) fn named(pattern: &str, layer: i64) -> String {
    pattern.replacen('#', &layer.to_string(), 1)
}

/// Counted from the innermost, as ggml does, for which every further axis is 1.
pub(super) fn axis(tensor: &Tensor, index: usize) -> u64 {
    tensor.shape.iter().rev().nth(index).copied().unwrap_or(1)
}

/// The words and parentheses of a line.
pub(super) struct Words(pub(super) &'static str);

impl Iterator for Words {
    type Item = &'static str;

    fn next(&mut self) -> Option<&'static str> {
        let line = self.0.trim_start();
        let end = line.find([' ', '(', ')']).map_or(line.len(), |end| end.max(1));
        let word;
        (word, self.0) = line.split_at(end);
        (!word.is_empty()).then_some(word)
    }
}
