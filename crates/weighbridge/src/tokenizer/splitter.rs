//! `tokenizer.ggml.pre`: llama.cpp's name for the way that text is split before merging.
//!
//! At run time the name selects only patterns and a few flags, so it is chosen from the structure
//! of the pre-tokenizer: a new vocabulary with a known splitter needs no new entry.

use serde_json::{Value as Json, json};

use super::definition::{Definition, Kind, steps};
use super::patterns::{GPT2, SPELLINGS, SPLITTERS, STARTING, Splitter, Step};
use super::{Capability, DEFINITION};
use crate::error::{Error, Result};
use crate::model::Notes;

/// The count and FNV-1a digest of SmolLM's merges, each followed by a newline.
const SMOLLM_MERGES: (usize, u64) = (48_900, 0x3074_7fed_4c76_106b);

/// The name for `definition`'s splitting: the family's own, if that is one of its names.
pub(super) fn choose(
    definition: &Definition,
    capabilities: &[Capability],
    notes: &mut Notes,
) -> Result<&'static str> {
    let found = cuts(&definition.pre_tokenizer);
    let alike = SPLITTERS.iter().filter(|splitter| cuts(&splitter.to_json()) == found);
    let Some(best) = alike.max_by_key(|it| it.ignore_merges == definition.model.ignore_merges)
    else {
        return Err(unknown(capabilities));
    };
    let own = family_names(capabilities).find(|&name| best.names().any(|known| known == name));
    let name = own.unwrap_or(best.name());
    let merges = &definition.model.merges;
    let digest = || {
        let bytes = merges.iter().flat_map(|merge| merge.bytes().chain([b'\n']));
        bytes.fold(0xcbf2_9ce4_8422_2325_u64, |hash, byte| {
            (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
        })
    };
    if name == "gpt-2" && merges.len() == SMOLLM_MERGES.0 && digest() == SMOLLM_MERGES.1 {
        notes.push(
            "the tokenizer is SmolLM's, saved without its splitting of digits; restored that",
        );
        return Ok("smollm");
    }
    Ok(name)
}

fn unknown(capabilities: &[Capability]) -> Error {
    let error =
        Error::unsupported("tokenizer.pre", "its pre-tokenizer matches none of llama.cpp's");
    let error = match family_names(capabilities).last() {
        Some(name) => {
            error.with_option("to split text as it does for this family", "pre_tokenizer", name)
        }
        None => error.with_option("to give llama.cpp's name for it", "pre_tokenizer", "NAME"),
    };
    error.in_file(DEFINITION)
}

fn family_names(capabilities: &[Capability]) -> impl Iterator<Item = &'static str> {
    capabilities.iter().filter_map(|capability| match *capability {
        Capability::PreTokenizerName(name) => Some(name),
        _ => None,
    })
}

/// What a pre-tokenizer does, in one spelling.
#[derive(PartialEq)]
enum Cut {
    Around(String),
    Before(String),
    Punctuation(String),
    Bytes,
}

fn cuts(pre_tokenizer: &Json) -> Option<Vec<Cut>> {
    let mut cuts = Vec::new();
    for step in steps(pre_tokenizer) {
        let pattern = || {
            let pattern = step["pattern"]["Regex"].as_str()?.to_owned();
            Some(SPELLINGS.iter().fold(pattern, |text, (other, usual)| text.replace(other, usual)))
        };
        let behavior = step["behavior"].as_str().unwrap_or("Isolated");
        let cut = match (step["type"].as_str()?, behavior, step["invert"] == true) {
            ("Digits", ..) if step["individual_digits"] == true => Cut::Around(r"\p{N}".into()),
            ("Digits", ..) => Cut::Around(r"\p{N}+".into()),
            ("Punctuation", ..) => Cut::Punctuation(behavior.into()),
            // The inverted patterns match all of any text, so keeping the matches is the same.
            ("Split", "Isolated", _) | ("Split", "Removed", true) => Cut::Around(pattern()?),
            ("Split", "MergedWithNext", false) => Cut::Before(pattern()?),
            ("ByteLevel", ..) if step["add_prefix_space"] != true => {
                cuts.extend((step["use_regex"] != false).then(|| Cut::Around(GPT2.into())));
                Cut::Bytes
            }
            _ => return None,
        };
        cuts.push(cut);
    }
    Some(cuts)
}

/// Gives `definition` the splitting that transformers' tokenizer `class` has built in.
pub(super) fn imply(class: &str, definition: &mut Definition) {
    let name = match class.trim_end_matches("Fast") {
        "GPT2Tokenizer" | "GPTNeoXTokenizer" | "CodeGenTokenizer" | "RobertaTokenizer" => "gpt-2",
        "Qwen2Tokenizer" => "qwen2",
        "Qwen3_5Tokenizer" => "qwen35",
        _ => return,
    };
    definition.pre_tokenizer = named(name).map(Splitter::to_json).unwrap_or_default();
    if name != "gpt-2" || class.starts_with("GPTNeoX") {
        definition.normalizer = json!({"type": "NFC"});
    }
}

pub(super) fn named(name: &str) -> Result<&'static Splitter> {
    let has_it = |it: &&Splitter| it.names().any(|known| known.eq_ignore_ascii_case(name));
    SPLITTERS.iter().find(has_it).ok_or_else(|| {
        let names = Vec::from_iter(SPLITTERS.iter().map(Splitter::name));
        Error::unsupported("tokenizer.pre", format!("cannot rebuild the pre-tokenizer '{name}'"))
            .with_option(format!("to choose one of {}", names.join(", ")), "pre_tokenizer", "NAME")
    })
}

/// The error for a name that the caller gives to a tokenizer of `kind`, which is not byte-level.
pub(super) fn has_none(kind: Kind) -> Error {
    let message = format!("a '{}' tokenizer has no pre-tokenizer to choose", kind.gguf_name());
    Error::invalid(message).with_rule("convert.options").about_option("pre_tokenizer")
}

/// Whether llama.cpp splits text alike under both names.
pub(crate) fn splits_alike(one: &str, other: &str) -> bool {
    // Under `gpt-4o` it merges every word, whatever the published tokenizers do.
    let usual = |name| if name == "minimax-m2" { "gpt-4o" } else { name };
    one == other || named(usual(one)).is_ok_and(|it| it.names().any(|name| name == usual(other)))
}

/// Whether llama.cpp adds a start token under this name, unless a key says otherwise.
pub(crate) fn starts_by_default(name: &str) -> bool {
    STARTING.split(' ').any(|known| known == name)
}

impl Splitter {
    fn names(&self) -> impl Iterator<Item = &'static str> + use<> {
        self.names.split(' ')
    }

    fn name(&self) -> &'static str {
        self.names().next().unwrap_or_default()
    }

    /// The `pre_tokenizer` of `tokenizer.json`.
    pub(super) fn to_json(&self) -> Json {
        let split = |pattern: &str, behavior| {
            json!({
                "type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior,
                "invert": false,
            })
        };
        let step = |step: &Step| match step {
            Step::Digits | Step::Numbers => {
                json!({"type": "Digits", "individual_digits": matches!(step, Step::Digits)})
            }
            Step::Punctuation(behavior) => json!({"type": "Punctuation", "behavior": behavior}),
            Step::Split(alternatives) => split(&alternatives.join("|"), "Isolated"),
            Step::Before(pattern) => split(pattern, "MergedWithNext"),
            Step::Bytes | Step::Words => json!({
                "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true,
                "use_regex": matches!(step, Step::Words),
            }),
        };
        json!({"type": "Sequence", "pretokenizers": Vec::from_iter(self.steps.iter().map(step))})
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_splitter_is_recognised_from_its_own_json() {
        for splitter in SPLITTERS {
            let mut definition =
                Definition { pre_tokenizer: splitter.to_json(), ..Default::default() };
            definition.model.ignore_merges = splitter.ignore_merges;
            assert_eq!(choose(&definition, &[], &mut Notes::default()).unwrap(), splitter.name());
        }
    }
}
