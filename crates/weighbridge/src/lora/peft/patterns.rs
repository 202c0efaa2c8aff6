//! peft's `rank_pattern` and `alpha_pattern`: the first regular expression that matches the end of a
//! module's name, from a dot on, gives its number.
//!
//! Many adapters list every module by name, so trying each pattern in turn would take quadratic
//! time. They are one automaton instead, which reads a name backwards.

use std::cell::RefCell;

use regex_automata::hybrid::dfa::{Cache, DFA, OverlappingState};
use regex_automata::nfa::thompson::{self, NFA, WhichCaptures};
use regex_automata::util::syntax;
use regex_automata::{Anchored, Input, MatchKind};

use crate::error::{Error, Result};
use crate::model::limits;

/// Room for the states of some hundred thousand names. It is taken only as they are met.
const CACHE_BYTES: usize = 64 << 20;

pub(super) struct Patterns {
    automaton: DFA,
    cache: RefCell<Cache>,
}

impl Patterns {
    pub(super) fn new<'a>(patterns: impl Iterator<Item = &'a str>) -> Result<Self> {
        let patterns = Vec::from_iter(patterns.map(|pattern| format!(r"(?:^|\.)(?:{pattern})")));
        let characters = patterns.iter().map(String::len).sum::<usize>() + 1;
        let config =
            thompson::Config::new().reverse(true).utf8(false).which_captures(WhichCaptures::None);
        let nfa = NFA::compiler()
            .syntax(syntax::Config::new().unicode(false).utf8(false))
            .configure(config.nfa_size_limit(Some(characters * limits::PATTERN.most as usize)))
            .build_many(&patterns)
            .map_err(|error| match error.size_limit() {
                Some(_) => limits::PATTERN.refusal(),
                None => unusable(std::error::Error::source(&error).unwrap_or(&error)),
            })?;
        let config = DFA::config().match_kind(MatchKind::All).cache_capacity(CACHE_BYTES);
        let automaton = DFA::builder().configure(config).build_from_nfa(nfa).map_err(unusable)?;
        Ok(Self { cache: automaton.create_cache().into(), automaton })
    }

    /// The position of the first pattern that matches.
    pub(super) fn find(&self, module: &str) -> Result<Option<usize>> {
        let (input, cache) =
            (Input::new(module).anchored(Anchored::Yes), &mut self.cache.borrow_mut());
        let (mut state, mut first) = (OverlappingState::start(), None);
        loop {
            self.automaton
                .try_search_overlapping_rev(cache, &input, &mut state)
                .map_err(unusable)?;
            let Some(found) = state.get_match() else { return Ok(first) };
            first = first.into_iter().chain([found.pattern().as_usize()]).min();
        }
    }
}

fn unusable(cause: impl std::fmt::Display) -> Error {
    Error::malformed("lora.config", format!("cannot use a pattern: {cause}"))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn the_automaton_agrees_with_trying_each_in_turn(
            list in prop::collection::vec(r"([ab.]|a|b\+){0,3}", 0..8),
            modules in prop::collection::vec("[aab..c]{0,5}", 16),
        ) {
            let patterns = Patterns::new(list.iter().map(String::as_str)).unwrap();
            let compile = |pattern| regex_lite::Regex::new(&format!(r"^(.*\.)?({pattern})$"));
            let compiled = Vec::from_iter(list.iter().map(|pattern| compile(pattern).unwrap()));
            for module in modules {
                let first = compiled.iter().position(|regex| regex.is_match(&module));
                prop_assert_eq!(patterns.find(&module).unwrap(), first);
            }
        }
    }
}
