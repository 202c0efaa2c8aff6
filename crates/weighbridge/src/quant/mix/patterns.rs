//! The caller's rules that give a type to the tensors whose names match a pattern.
//!
//! A recipe may have a rule for each of thousands of tensors. Those differ in the numbers of their
//! layers and experts, so a name is tried only against the rules whose numbers it has.

use std::collections::HashMap;

use regex_lite::{Regex, RegexBuilder};

use crate::error::{Error, Result};
use crate::model::Type;

/// No layer or expert has a longer number.
const LONGEST_NUMBER: usize = 6;

#[derive(Clone, Debug, Default)]
pub(super) struct Patterns {
    rules: Vec<(Regex, Type)>,
    /// The rules, by a number that every match must hold. Those that need none are under "".
    by_number: HashMap<String, Vec<usize>>,
}

impl Patterns {
    pub(super) fn push(&mut self, pattern: &str, dtype: Type) -> Result<()> {
        let regex = RegexBuilder::new(pattern).case_insensitive(true).build().map_err(|error| {
            Error::invalid(format!("'{pattern}' is no regular expression: {error}"))
                .with_rule("mix.pattern")
        })?;
        // Anything but these could repeat a digit, offer a choice or give it another meaning.
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "._-^$".contains(c);
        let is_literal = pattern.replace(r"\.", ".").replace(".*", ".").chars().all(is_plain);
        let required =
            numbers(pattern).filter(|number| is_literal && number.len() <= LONGEST_NUMBER);
        let rarest = required.min_by_key(|number| self.by_number.get(*number).map_or(0, Vec::len));
        self.by_number
            .entry(rarest.unwrap_or_default().to_owned())
            .or_default()
            .push(self.rules.len());
        self.rules.push((regex, dtype));
        Ok(())
    }

    pub(super) fn len(&self) -> usize {
        self.rules.len()
    }

    /// The places of the rules that match `name`, in any order and perhaps repeated.
    pub(super) fn matching<'a>(&'a self, name: &'a str) -> impl Iterator<Item = usize> {
        let pieces = numbers(name).flat_map(|number| {
            let ends = move |start: usize| start + 1..=number.len().min(start + LONGEST_NUMBER);
            (0..number.len()).flat_map(move |start| ends(start).map(move |end| &number[start..end]))
        });
        let candidates = pieces.chain([""]).filter_map(|piece| self.by_number.get(piece)).flatten();
        candidates.copied().filter(move |&rule| self.rules[rule].0.is_match(name))
    }

    /// The type of the first rule that matches.
    pub(super) fn type_of(&self, name: &str) -> Option<Type> {
        self.matching(name).min().map(|rule| self.rules[rule].1)
    }

    /// A rule that matches nothing is most likely misspelt, and would give another mix unnoticed.
    pub(super) fn check_all_used(&self, is_used: &[bool], allows_idle: bool) -> Result<()> {
        let idle = self.rules.iter().zip(is_used).filter(|(_, is_used)| !**is_used && !allows_idle);
        let faults = idle.map(|((pattern, _), _)| {
            Error::refused(
                "mix.pattern",
                format!("'{pattern}' matches no tensor that can be quantized"),
            )
            .with_option("if that is intended", "allow_loss", super::IDLE_PATTERNS)
        });
        Error::all(faults.collect(), "patterns do nothing")
    }
}

fn numbers(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_ascii_digit()).filter(|number| !number.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_index_finds_every_rule_that_matches() {
        let rules = [
            r"^blk\.1\.",
            "blk.12",
            "1",
            r"blk\.(3|12)\.",
            r"blk\.1*2\.",
            r"\d{2}",
            r"k\.12.*7",
            "up",
            r"\x31",
        ];
        let mut patterns = Patterns::default();
        rules.iter().for_each(|rule| patterns.push(rule, Type::F16).unwrap());
        for name in (0..130).map(|layer| format!("blk.{layer}.experts.{}.up", layer % 9)) {
            let expected = (0..rules.len()).filter(|&rule| patterns.rules[rule].0.is_match(&name));
            let found = std::collections::BTreeSet::from_iter(patterns.matching(&name));
            assert_eq!(Vec::from_iter(found), Vec::from_iter(expected), "{name}");
        }
    }
}
