//! The table of what llama.cpp's loader asks of each architecture, and its notation.
//!
//! `table.txt` has a section for each architecture, `[*]` for all of them, and `[terms]`, which
//! names formulas that recur. A line is one fact: `KIND LAYERS WHEN ...`. It applies for each `i`
//! below `LAYERS` for which `WHEN` holds.
//!
//! | Kind | The rest of the line | Meaning |
//! |---|---|---|
//! | `key` | `NAME FORM REQUIRED [LENGTH]` | A key that is read: see [`Form`] |
//! | `tensor` | `NAME LAYER REQUIRED AXIS...` | `#` in the name is `LAYER`. Innermost axis first |
//! | `reshaped` | The same | Only the number of values must fit |
//! | `rule` | `HOLDS` | A condition on the settings |
//!
//! All but names and forms are [formulas](super::formula). A key that starts with a dot follows
//! the architecture's name.

use std::collections::HashMap;
use std::rc::Rc;
use std::sync::LazyLock;

use super::formula::{Formula, Kind, Words};
use crate::model::{Model, Value};

const TABLE: &str = include_str!("table.txt");
/// llama.cpp takes no more, which is a rule in the table.
const MOST_LAYERS: i64 = 512;

pub(super) struct Fact<'a> {
    layers: Rc<Formula<'a>>,
    pub(super) when: Rc<Formula<'a>>,
    pub(super) demand: Demand<'a>,
}

pub(super) enum Demand<'a> {
    Key { key: Key<'a>, form: Form<'a>, required: Rc<Formula<'a>> },
    Tensor(TensorDemand<'a>),
    Rule(Rc<Formula<'a>>),
}

pub(super) struct TensorDemand<'a> {
    /// `*` is any name.
    pub(super) pattern: &'static str,
    pub(super) layer: Rc<Formula<'a>>,
    pub(super) required: Rc<Formula<'a>>,
    pub(super) axes: Vec<Rc<Formula<'a>>>,
    pub(super) is_reshaped: bool,
}

/// How the loader reads a key.
pub(super) enum Form<'a> {
    /// `one`: a single value.
    One,
    /// `one_if`: a single value. An array counts as no key.
    OneIf,
    /// `list`: an array. A single value counts as no key.
    List,
    /// `each`: a single value, or an array of this length.
    Each(Rc<Formula<'a>>),
}

/// A key's whole name, and its value in the model.
pub(super) struct Key<'a> {
    pub(super) name: String,
    pub(super) value: Option<&'a Value>,
}

impl Fact<'_> {
    /// `None` if the settings do not give a count that llama.cpp takes.
    pub(super) fn layers(&self) -> Option<std::ops::Range<i64>> {
        layers_below(self.layers.at(0))
    }
}

pub(super) fn layers_below(count: Option<i64>) -> Option<std::ops::Range<i64>> {
    count.filter(|&count| count <= MOST_LAYERS).map(|count| 0..count)
}

/// The lines of each section.
fn section(name: &str) -> Option<impl Iterator<Item = &'static str> + use<>> {
    static SECTIONS: LazyLock<HashMap<&str, &str>> =
        LazyLock::new(|| TABLE.split("\n[").filter_map(|text| text.split_once(']')).collect());
    Some(SECTIONS.get(name)?.lines().filter(|line| !line.is_empty()))
}

pub(super) fn knows(architecture: &str) -> bool {
    !["*", "terms"].contains(&architecture) && section(architecture).is_some()
}

/// The facts of an `architecture` that the table knows, with the keys of `model` filled in.
pub(super) fn facts<'a>(
    model: &'a Model,
    architecture: &str,
    tokens: Option<u64>,
) -> Vec<Fact<'a>> {
    let mut reader = Reader { model, architecture, tokens, named: HashMap::new() };
    let lines = ["*", architecture].into_iter().filter_map(section).flatten();
    lines.map(|line| reader.fact(&mut Words(line)).expect("the table is well formed")).collect()
}

struct Reader<'a, 'b> {
    model: &'a Model,
    architecture: &'b str,
    tokens: Option<u64>,
    named: HashMap<&'static str, Rc<Formula<'a>>>,
}

impl<'a> Reader<'a, '_> {
    fn fact(&mut self, words: &mut Words) -> Option<Fact<'a>> {
        let (kind, layers, when) = (words.next()?, self.formula(words)?, self.formula(words)?);
        let demand = match kind {
            "key" => {
                let (key, form) = (self.key(words.next()?), words.next()?);
                let required = self.formula(words)?;
                let form = match form {
                    "one" => Form::One,
                    "one_if" => Form::OneIf,
                    "list" => Form::List,
                    _ => Form::Each(self.formula(words)?),
                };
                Demand::Key { key, form, required }
            }
            "rule" => Demand::Rule(self.formula(words)?),
            _ => Demand::Tensor(TensorDemand {
                pattern: words.next()?,
                layer: self.formula(words)?,
                required: self.formula(words)?,
                axes: self.formulas(words),
                is_reshaped: kind == "reshaped",
            }),
        };
        Some(Fact { layers, when, demand })
    }

    fn key(&self, word: &str) -> Key<'a> {
        let prefix = if word.starts_with('.') { self.architecture } else { "" };
        let name = format!("{prefix}{word}");
        Key { value: self.model.metadata.get(&name), name }
    }

    /// Up to the end of the line or of the parentheses.
    fn formulas(&mut self, words: &mut Words) -> Vec<Rc<Formula<'a>>> {
        std::iter::from_fn(|| self.formula(words)).collect()
    }

    fn formula(&mut self, words: &mut Words) -> Option<Rc<Formula<'a>>> {
        static TERMS: LazyLock<HashMap<&str, &str>> = LazyLock::new(|| {
            section("terms").into_iter().flatten().filter_map(|it| it.split_once(' ')).collect()
        });
        let word = words.next().filter(|&word| word != ")")?;
        let kind = match word {
            "(" => match words.next()? {
                "has_tensor" => Kind::HasTensor(self.model, words.next()?),
                "axis" => Kind::Axis(self.model, words.next()?),
                "is" => Kind::Is(self.key(words.next()?), words.next()?),
                name @ ("has" | "has_list" | "length" | "item" | "or_else") => {
                    Kind::OfKey(name, self.key(words.next()?))
                }
                name => Kind::Operation(name),
            },
            "i" => Kind::Layer,
            "?" => Kind::Number(None),
            "vocabulary" => Kind::Vocabulary(self.tokens.and_then(|count| count.try_into().ok())),
            _ if word.starts_with('$') => {
                if !self.named.contains_key(word) {
                    let formula = self.formula(&mut Words(TERMS.get(word)?))?;
                    self.named.insert(word, formula);
                }
                return self.named.get(word).cloned();
            }
            _ => match word.parse() {
                Ok(number) => Kind::Number(Some(number)),
                Err(_) => Kind::OfKey("value", self.key(word)),
            },
        };
        let operands = if word == "(" { self.formulas(words) } else { Vec::new() };
        Some(Rc::new(Formula::new(kind, operands)))
    }
}
