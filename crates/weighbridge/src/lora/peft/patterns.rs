//! peft's `rank_pattern` and `alpha_pattern`: the first regular expression that matches the end of a
//! module's name, from a dot on, gives its number.
//!
//! Many adapters list every module by name. Trying each of those in turn would take quadratic time,
//! so a pattern whose only special character is the dot is looked up instead.

use std::collections::{HashMap, HashSet};

use regex_lite::{Regex, RegexBuilder};

use crate::error::{Error, Result};
use crate::model::limits;

#[derive(Default)]
pub(super) struct Patterns {
    /// In order. The others hold positions in it.
    numbers: Vec<f64>,
    plain: HashMap<String, usize>,
    /// For the plain ones, which of their characters are dots.
    outlines: HashSet<Vec<bool>>,
    others: Vec<(Regex, usize)>,
}

impl Patterns {
    pub(super) fn push(&mut self, pattern: &str, number: f64) -> Result<()> {
        if pattern.chars().all(|c| c.is_ascii_alphanumeric() || "._".contains(c)) {
            self.plain.entry(pattern.to_owned()).or_insert(self.numbers.len());
            self.outlines.insert(pattern.chars().map(|c| c == '.').collect());
        } else {
            self.others.push((compile(pattern)?, self.numbers.len()));
        }
        self.numbers.push(number);
        Ok(())
    }

    pub(super) fn find(&self, module: &str) -> Option<f64> {
        let name = Vec::from_iter(module.chars());
        let plain = self.outlines.iter().filter_map(|dots| {
            let (before, end) = name.split_at(name.len().checked_sub(dots.len())?);
            // A dot matches anything but the end of a line.
            (matches!(before, [] | [.., '.']) && !module.contains('\n')).then_some(())?;
            let pattern = end.iter().zip(dots).map(|(&c, &is_dot)| if is_dot { '.' } else { c });
            self.plain.get(&String::from_iter(pattern))
        });
        let other = self.others.iter().find(|row| row.0.is_match(module)).map(|row| &row.1);
        plain.chain(other).min().map(|&first| self.numbers[first])
    }
}

fn compile(pattern: &str) -> Result<Regex> {
    let whole = format!(r"^(.*\.)?({pattern})$");
    let mut builder = RegexBuilder::new(&whole);
    builder.size_limit(whole.len() * limits::PATTERN.most as usize).build().map_err(|_| {
        // The error has no kind, so only a second try tells a bad pattern from a large one.
        match builder.size_limit(16 << 20).build() {
            Ok(_) => limits::PATTERN.refusal(),
            Err(error) => {
                let message = format!("cannot use the pattern '{pattern}': {error}");
                Error::malformed("lora.config", message)
            }
        }
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn looking_up_agrees_with_trying_each_in_turn(
            list in prop::collection::vec(r"([ab.]|a|b\+){0,3}", 0..8),
            modules in prop::collection::vec("[aab..é\n]{0,5}", 16),
        ) {
            let mut patterns = Patterns::default();
            for (position, pattern) in list.iter().enumerate() {
                patterns.push(pattern, position as f64).unwrap();
            }
            let compiled = Vec::from_iter(list.iter().map(|pattern| compile(pattern).unwrap()));
            for module in modules {
                let first = compiled.iter().position(|regex| regex.is_match(&module));
                prop_assert_eq!(patterns.find(&module), first.map(|position| position as f64));
            }
        }
    }
}
