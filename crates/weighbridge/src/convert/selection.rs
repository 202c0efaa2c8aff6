//! Leaving tensors out and renaming them. Both go by the names that the sources have, and come
//! before every other change.

use regex_lite::Regex;

use super::ConvertOptions;
use super::recipe::conflict;
use crate::error::{Error, Result};
use crate::model::{Model, Notes, Tensor, abridged};
use crate::quant::mix::IDLE_PATTERNS;
use crate::schemes;

/// Changes each of `models`. A pattern has to match in one of them.
pub(super) fn apply(
    models: &mut [Model],
    options: &ConvertOptions,
    notes: &mut Notes,
) -> Result<()> {
    let mut idle = Vec::new();
    for pattern in &options.excluded {
        let (matcher, mut gone) = (matcher(pattern)?, Vec::new());
        for model in models.iter_mut() {
            let tensors = model.take_tensors().into_iter();
            let (out, kept): (Vec<_>, Vec<_>) = tensors.partition(|it| matcher.is_match(&it.name));
            if kept.is_empty() && !out.is_empty() {
                return Err(conflict("exclude", format!("'{pattern}' leaves no tensor")));
            }
            model.extend(kept.into_iter().map(Ok))?;
            gone = if gone.is_empty() { out } else { gone };
        }
        match Vec::from_iter(gone.iter().map(Tensor::name)) {
            names if names.is_empty() => idle.push(("exclude", pattern)),
            names => notes.push(format!("left out, as asked: {}", abridged(&names, "tensors"))),
        }
    }
    for (pattern, text) in &options.renames {
        let rule = Rename::new(pattern, text)?;
        let counts = models.iter_mut().map(|model| rule.apply(model));
        if counts.sum::<Result<usize>>().map_err(|error| error.about_option("rename"))? == 0 {
            idle.push(("rename", pattern));
        }
    }
    let names = Vec::from_iter(models[0].tensors().iter().map(Tensor::name));
    let refusals =
        idle.into_iter().filter(|_| !options.allows(IDLE_PATTERNS)).map(|(option, it)| {
            Error::refused("edit.pattern", format!("'{it}' matches no tensor"))
                .about_option(option)
                .with_hint(format!(
                    "patterns are matched against the source's names: {}",
                    abridged(&names, "tensors")
                ))
                .with_option("if that is intended", "allow_loss", IDLE_PATTERNS)
        });
    Error::all(refusals.collect(), "patterns do nothing")
}

/// Finds a part of a name, or matches a whole one if `pattern` has `*` or `?`.
fn matcher(pattern: &str) -> Result<Regex> {
    let plain = regex_lite::escape(pattern);
    let translated = match pattern.contains(['*', '?']) {
        true => format!("(?s)^{}$", plain.replace(r"\*", ".*").replace(r"\?", ".")),
        false => plain,
    };
    Regex::new(&translated).map_err(|error| conflict("exclude", error.to_string()))
}

struct Rename {
    regex: Regex,
    text: String,
}

impl Rename {
    fn new(pattern: &str, text: &str) -> Result<Self> {
        let regex = Regex::new(pattern).map_err(|error| {
            conflict("rename", format!("'{pattern}' is no regular expression: {error}"))
        })?;
        let valid = |pattern| Regex::new(pattern).expect("the pattern is valid");
        // sed and Python write `\1`. Braces keep `$1_proj` from naming a group `1_proj`.
        let text = valid(r"[\\$](\d+)").replace_all(text, "$${$1}").into_owned();
        for reference in valid(r"\$\$|\$\{([^}]*)\}|\$(\w+)").captures_iter(&text) {
            let Some(group) = reference.get(1).or(reference.get(2)) else { continue };
            let group = group.as_str();
            let is_known = match group.parse::<usize>() {
                Ok(number) => number < regex.captures_len(),
                Err(_) => regex.capture_names().any(|name| name == Some(group)),
            };
            if !is_known {
                return Err(conflict("rename", format!("'{pattern}' has no group {group}")));
            }
        }
        Ok(Self { regex, text })
    }

    /// Gives the number of names that matched.
    fn apply(&self, model: &mut Model) -> Result<usize> {
        let (stored, mut count) = (model.clone(), 0);
        let is_rotated = schemes::is_rotated(model);
        model.clear_tensors();
        model.extend(stored.tensors().iter().map(|tensor| {
            if !self.regex.is_match(&tensor.name) {
                return Ok(tensor.clone());
            }
            count += 1;
            let name = self.regex.replace_all(&tensor.name, &self.text);
            let shape_key = format!("comfy.gguf.orig_shape.{}", tensor.name());
            let fault = match () {
                _ if name.is_empty() => "its new name would be empty",
                _ if is_rotated || stored.metadata.get(&shape_key).is_some() => {
                    "the keys that say how to decode it need this name"
                }
                _ => return Ok(tensor.renamed(&name)),
            };
            Err(Error::refused("edit.rename", fault).in_tensor(&tensor.name))
        }))?;
        Ok(count)
    }
}
