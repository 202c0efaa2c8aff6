//! The options of a conversion that edit the model.

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::str::FromStr;

use clap::Args;
use weighbridge::ConvertOptions;

use crate::failure::{Failure, Outcome};

/// How to edit the model.
#[derive(Args)]
pub struct Editing {
    /// Leave out the source's tensors whose names contain this, or match it if it has * or ?; may be
    /// repeated
    #[arg(long, value_name = "PATTERN")]
    pub exclude: Vec<String>,

    /// Replace each match in the source's tensor names; $1 is the first group. May be repeated
    #[arg(long, value_name = "REGEX=TEXT")]
    pub rename: Vec<String>,

    /// Replace the model's chat templates by the one in this Jinja or JSON file
    #[arg(long, value_name = "FILE")]
    pub chat_template: Option<PathBuf>,
}

impl Editing {
    pub(super) fn added_to(&self, options: ConvertOptions) -> Outcome<ConvertOptions> {
        let mut options = self.exclude.iter().fold(options, ConvertOptions::exclude);
        for rule in &self.rename {
            let halves = rule.rsplit_once('=').filter(|(regex, _)| !regex.is_empty());
            let malformed = || Failure::option("rename", format!("needs REGEX=TEXT, not '{rule}'"));
            let (regex, text) = halves.ok_or_else(malformed)?;
            options = options.rename(regex, text);
        }
        if let Some(file) = &self.chat_template {
            options = options.chat_template(weighbridge::read_text(file)?).protect(file);
        }
        Ok(options)
    }
}

/// A layer, such as `7`, or a range with both its ends, such as `20-23`.
#[derive(Clone)]
pub struct Layers(RangeInclusive<u16>);

impl Layers {
    pub(super) fn numbers(&self) -> impl Iterator<Item = u64> {
        self.0.clone().map(u64::from)
    }
}

impl FromStr for Layers {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        match (first.trim().parse(), last.trim().parse()) {
            (Ok(first), Ok(last)) if first <= last => Ok(Self(first..=last)),
            _ => Err("expected a layer or a rising range, such as 7 or 20-23".into()),
        }
    }
}
