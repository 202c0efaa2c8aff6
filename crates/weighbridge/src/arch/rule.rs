//! The terms in which a component's tensors are described.

use super::config::{Config, Dim};
use super::operation::Operation;
use crate::error::Result;
use crate::model::{Precision, Tensor};

/// A checkpoint's name for a module, and the shape of its weight there.
type Source = (&'static str, &'static [Dim]);

/// Sources in a checkpoint, operations, and targets in GGUF. It serves both directions.
///
/// A name that starts with `#` is in each layer of the component's stack, or of the rule's own
/// [`Series`]. `@` stands for each piece of a [`Operation::Stack`].
#[derive(Clone, Copy)]
pub(crate) struct Rule {
    pub sources: List<Source>,
    pub operations: &'static [Operation],
    pub targets: List<&'static str>,
    /// What follows the names of the sources, and those of the targets.
    pub suffixes: [&'static str; 2],
    pub need: NeedOfLayer,
    /// Within the layers that have the weight. A bias takes the operations on the weight's rows.
    pub bias: Need,
    /// Set for another layout of the sources, and given the first of them to recognise it. The
    /// rule then replaces the others for its targets. The way back does not use it.
    pub alternative: Option<fn(&Tensor) -> bool>,
    pub series: Option<&'static Series>,
    /// For targets whose names do not tell which float types llama.cpp can use.
    pub precision: Option<Precision>,
}

/// Repeated modules that are not the component's layers, or that GGUF numbers in another way.
/// Wherever a rule is given a layer, it then gets the index of one of these.
pub(crate) struct Series {
    pub count: Dim,
    /// What `#` stands for in a checkpoint, and in GGUF.
    pub names: fn(&Config, u64) -> Result<[String; 2]>,
}

/// A constant list. A `const fn` cannot make a slice of its argument.
#[derive(Clone, Copy)]
pub(crate) enum List<T: 'static> {
    One(T),
    Many(&'static [T]),
}

impl<T> List<T> {
    pub(super) fn iter(&self) -> std::slice::Iter<'_, T> {
        match self {
            Self::One(only) => std::slice::from_ref(only).iter(),
            Self::Many(all) => all.iter(),
        }
    }
}

/// Whether a model has a tensor.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Need {
    Never,
    Always,
    /// Needed when this setting is on, and a loss when it is off.
    If(&'static str),
    /// Carried over whenever it is there.
    Optional,
}

type NeedOfLayer = fn(&Config, u64) -> Result<Need>;

impl From<bool> for Need {
    fn from(is_needed: bool) -> Self {
        if is_needed { Self::Always } else { Self::Never }
    }
}

/// One weight of this `shape` under another name.
pub(crate) const fn rule(
    source: &'static str,
    target: &'static str,
    shape: &'static [Dim],
) -> Rule {
    Rule { sources: List::One((source, shape)), targets: List::One(target), ..many(&[], &[], &[]) }
}

pub(crate) const fn many(
    sources: &'static [Source],
    operations: &'static [Operation],
    targets: &'static [&'static str],
) -> Rule {
    Rule {
        sources: List::Many(sources),
        operations,
        targets: List::Many(targets),
        suffixes: [".weight"; 2],
        need: |_, _| Ok(Need::Always),
        bias: Need::Never,
        alternative: None,
        series: None,
        precision: None,
    }
}

impl Rule {
    pub(crate) const fn with(self, operations: &'static [Operation]) -> Self {
        Self { operations, ..self }
    }

    /// This rule of one source, with another name for it.
    pub(crate) const fn named(self, name: &'static str) -> Self {
        let List::One((_, shape)) = self.sources else { panic!("it has several sources") };
        Self { sources: List::One((name, shape)), ..self }
    }

    /// Likewise, with another shape.
    pub(crate) const fn shaped(self, shape: &'static [Dim]) -> Self {
        let List::One((name, _)) = self.sources else { panic!("it has several sources") };
        Self { sources: List::One((name, shape)), ..self }
    }

    pub(crate) const fn into(self, target: &'static str) -> Self {
        Self { targets: List::One(target), ..self }
    }

    pub(crate) const fn into_all(self, targets: &'static [&'static str]) -> Self {
        Self { targets: List::Many(targets), ..self }
    }

    pub(crate) const fn when(self, need: NeedOfLayer) -> Self {
        Self { need, ..self }
    }

    pub(crate) const fn biased(self) -> Self {
        Self { bias: Need::Always, ..self }
    }

    pub(crate) const fn bias_if(self, setting: &'static str) -> Self {
        Self { bias: Need::If(setting), ..self }
    }

    /// It has a bias if the checkpoint has one.
    pub(crate) const fn maybe_biased(self) -> Self {
        Self { bias: Need::Optional, ..self }
    }

    pub(crate) const fn optional(self) -> Self {
        self.when(|_, _| Ok(Need::Optional))
    }

    pub(crate) const fn stored_as(self, precision: Precision) -> Self {
        Self { precision: Some(precision), ..self }
    }

    /// The sources are bare parameters, without `.weight`.
    pub(crate) const fn bare(self) -> Self {
        Self { suffixes: ["", ".weight"], ..self }
    }

    /// All names are whole: no `.weight` follows them.
    pub(crate) const fn whole(self) -> Self {
        Self { suffixes: [""; 2], ..self }
    }

    pub(crate) const fn alternative(self, recognises: fn(&Tensor) -> bool) -> Self {
        Self { alternative: Some(recognises), ..self }
    }
}

/// `rules`, each in the layers that `need` says.
pub(crate) const fn only<const N: usize>(need: NeedOfLayer, mut rules: [Rule; N]) -> [Rule; N] {
    let mut index = 0;
    while index < N {
        rules[index].need = need;
        index += 1;
    }
    rules
}

/// `rules`, each in every module of `series`.
pub(crate) const fn over<const N: usize>(
    series: &'static Series,
    mut rules: [Rule; N],
) -> [Rule; N] {
    let mut index = 0;
    while index < N {
        rules[index].series = Some(series);
        index += 1;
    }
    rules
}
