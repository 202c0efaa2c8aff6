//! What a name such as `Qwen/Qwen3-30B-A3B-Instruct` tells, by llama.cpp's naming convention.

use std::sync::LazyLock;

use regex_lite::Regex;

use crate::model::Tensor;

/// What a word between hyphens is.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Version,
    /// Such as `fp16`. It goes into no key.
    Precision,
    /// Such as `7B` or `8x7B`.
    Count,
    /// Such as `mini`.
    Adjective,
    Finetune,
    Other,
}

/// The first that fits a word wins. A name's first word can be only one of the first two.
static KINDS: LazyLock<[(Regex, Kind); 5]> = LazyLock::new(|| {
    let rows = [
        (r"(v|iter)?\d+(\.\d+)*", Kind::Version),
        (r"i?q\d(_\w)*|b?fp?(16|32)", Kind::Precision),
        (r"(a|\d+x)?\d+([._]\d+)?[kmbt]\d?", Kind::Count),
        ("small|mini|medium|large|xl|xxl", Kind::Adjective),
        ("chat|instruct|vision|lora", Kind::Finetune),
    ];
    rows.map(|(form, kind)| (Regex::new(&format!("(?i)^({form})$")).expect("it is valid"), kind))
});

const UNITS: [(char, f64); 4] = [('K', 1e3), ('M', 1e6), ('B', 1e9), ('T', 1e12)];

/// The pieces of a repository's or a folder's name. One that it lacks is empty.
#[derive(Default)]
pub(super) struct Naming<'a> {
    pub owner: &'a str,
    /// All that follows the owner.
    pub name: &'a str,
    pub basename: String,
    pub size_label: String,
    pub finetune: String,
    pub version: String,
}

impl<'a> Naming<'a> {
    /// The model's number of `weights` tells a size from a context length.
    pub(super) fn of(id: &'a str, weights: u64) -> Self {
        if id.contains(' ') {
            return Self { name: id, ..Self::default() };
        }
        let (owner, name) = id.split_once('/').unwrap_or(("", id));
        let words = name.split('-').filter(|word| !word.is_empty()).enumerate();
        let mut words = Vec::from_iter(words.map(|(at, word)| classified(word, at == 0, weights)));
        if words.iter().any(|word| word.1 == Kind::Count) {
            let adjectives = words.iter_mut().filter(|word| word.1 == Kind::Adjective);
            adjectives.for_each(|word| word.1 = Kind::Other);
        }

        // The base name runs up to the first word that says something else. Versions within it
        // are part of it, as in Llama-3-8B, but not those that end the whole name.
        let is_basic = |(word, kind): &&(String, Kind)| {
            *kind == Kind::Version
                || (*kind == Kind::Other && word.starts_with(char::is_alphabetic))
        };
        let mut end = words.iter().take_while(is_basic).count();
        if end == words.len() {
            end -= words.iter().rev().take_while(|word| word.1 == Kind::Version).count();
        }
        let (base, rest) = words.split_at(end);
        let of_kinds = |kinds: &'static [Kind]| {
            rest.iter().filter(|word| kinds.contains(&word.1)).map(|word| word.0.as_str())
        };
        let sizes = indexmap::IndexSet::<_>::from_iter(of_kinds(&[Kind::Count, Kind::Adjective]));
        let is_telling = rest.iter().any(|word| word.1 != Kind::Precision);
        Self {
            owner: if owner.starts_with('.') { "" } else { owner },
            name,
            basename: joined(base.iter().filter(|_| is_telling).map(|word| word.0.as_str())),
            size_label: joined(sizes),
            finetune: joined(of_kinds(&[Kind::Finetune, Kind::Other])),
            version: joined(of_kinds(&[Kind::Version])),
        }
    }
}

fn joined<'a>(words: impl IntoIterator<Item = &'a str>) -> String {
    Vec::from_iter(words).join("-")
}

fn classified(word: &str, is_first: bool, weights: u64) -> (String, Kind) {
    let kinds = if is_first { &KINDS[..2] } else { &KINDS[..] };
    let kind = kinds.iter().find(|row| row.0.is_match(word)).map_or(Kind::Other, |row| row.1);
    if kind != Kind::Count {
        return (word.to_owned(), kind);
    }
    // BLOOM writes 7.1B as 7b1.
    let at = word.rfind(char::is_alphabetic).unwrap_or(0);
    let (whole, unit, tenths) = (&word[..at], word[at..=at].to_uppercase(), &word[at + 1..]);
    let number = whole.replace('_', ".") + if tenths.is_empty() { "" } else { "." } + tenths;
    let scale = UNITS.iter().find(|row| unit.starts_with(row.0)).map_or(1.0, |row| row.1);
    let slack = (u128::from(weights) * 7 / 8) as f64;
    match number.parse::<f64>() {
        Ok(count) if (count * scale - weights as f64).abs() > slack => {
            (number + &unit.to_lowercase(), Kind::Finetune)
        }
        _ => (number + &unit, Kind::Count),
    }
}

/// `name` as words. Those in lower case get capitals, unless they are numbers or versions.
pub(crate) fn title(name: &str) -> String {
    let words = name.split(|c: char| c == '-' || c.is_whitespace()).filter(|word| !word.is_empty());
    let capitalized = |word: &str| {
        let is_version = word.starts_with('v') && KINDS[0].0.is_match(word);
        if is_version || word.starts_with(char::is_numeric) || word.contains(char::is_uppercase) {
            return word.to_owned();
        }
        // Each run of letters counts, as in Wiki_Atomic.
        let runs = word.split_inclusive(|c: char| !c.is_lowercase());
        let capital = |run: &str| {
            let mut letters = run.chars();
            String::from_iter(
                letters.next().into_iter().flat_map(char::to_uppercase).chain(letters),
            )
        };
        runs.map(capital).collect()
    };
    Vec::from_iter(words.map(capitalized)).join(" ")
}

/// Such as `135M`, or with experts `8x7.2B`, where the second number counts one of them.
pub(super) fn size_label(tensors: &[Tensor]) -> String {
    let experts_of = |tensor: &Tensor| match tensor.shape[..] {
        [.., experts, _, _] if tensor.name.contains("_exps.") => Some(experts.max(1)),
        _ => None,
    };
    let weights = tensors.iter().map(|tensor| tensor.elements() / experts_of(tensor).unwrap_or(1));
    let weights = weights.fold(0, u64::saturating_add) as f64;
    let (unit, scale) = UNITS.into_iter().rfind(|row| weights > row.1).unwrap_or(UNITS[0]);
    // Multiplied, so that a tie rounds as it does in llama.cpp's converter.
    let number = weights * scale.recip();
    let decimals = usize::from(number < 9.5) + usize::from(number <= 0.5);
    let stacks = Vec::from_iter(tensors.iter().filter_map(experts_of).map(u128::from));
    match stacks.iter().sum::<u128>().checked_div(stacks.len() as u128) {
        Some(experts) => format!("{experts}x{number:.decimals$}{unit}"),
        None => format!("{number:.decimals$}{unit}"),
    }
}
