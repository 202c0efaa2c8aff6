//! `tokenizer.ggml.pre`: llama.cpp's name for the way that text is split before merging.
//!
//! At run time the name selects only patterns and a few flags, so it is chosen from the structure
//! of the pre-tokenizer: a new vocabulary with a known splitter needs no new entry. The patterns
//! are those of the published tokenizers.

use serde_json::{Value as Json, json};

use super::DEFINITION;
use super::definition::{Definition, steps};
use crate::error::{Error, Result};
use crate::model::Notes;

#[derive(Clone, Copy, PartialEq)]
enum Step<'a> {
    /// Each digit alone.
    Digits,
    /// Each match of a pattern alone.
    Split(&'a str),
    /// The mapping of bytes to characters, with GPT-2's pattern or without.
    Bytes { splits: bool },
}

pub(super) struct Splitter {
    /// The first is the one that we write; llama.cpp runs the others the same way.
    names: &'static [&'static str],
    steps: &'static [Step<'static>],
    /// A word that is a token is not merged up from its bytes.
    pub ignore_merges: bool,
}

const WORDS: Step = Step::Bytes { splits: true };
const BYTES: Step = Step::Bytes { splits: false };
const QWEN2: Step = Step::Split(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const QWEN35: Step = Step::Split(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const LLAMA3: Step = Step::Split(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const TEKKEN: Step = Step::Split(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const GPT_4O: Step = Step::Split(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);

const SPLITTERS: &[Splitter] = &[
    Splitter { names: &["gpt-2", "phi-2", "mpt", "olmo"], steps: &[WORDS], ignore_merges: false },
    Splitter {
        names: &["smollm", "starcoder", "refact"],
        steps: &[Step::Digits, WORDS],
        ignore_merges: false,
    },
    Splitter {
        names: &["qwen2", "deepseek-r1-qwen", "megrez"],
        steps: &[QWEN2, BYTES],
        ignore_merges: false,
    },
    Splitter { names: &["qwen35"], steps: &[QWEN35, BYTES], ignore_merges: false },
    Splitter { names: &["dbrx", "smaug-bpe"], steps: &[LLAMA3, BYTES], ignore_merges: false },
    Splitter {
        names: &["llama-bpe", "llama3", "llama-v3"],
        steps: &[LLAMA3, BYTES],
        ignore_merges: true,
    },
    Splitter { names: &["tekken"], steps: &[TEKKEN, BYTES], ignore_merges: true },
    Splitter { names: &["gpt-4o", "llama4"], steps: &[GPT_4O, BYTES], ignore_merges: true },
];

/// The count and FNV-1a digest of SmolLM's merges, each followed by a newline.
const SMOLLM_MERGES: (usize, u64) = (48_900, 0x3074_7fed_4c76_106b);

pub(super) fn choose(definition: &Definition, notes: &mut Notes) -> Result<&'static str> {
    let found: Option<Vec<_>> = steps(&definition.pre_tokenizer).into_iter().map(step).collect();
    let alike = SPLITTERS.iter().filter(|splitter| Some(splitter.steps) == found.as_deref());
    let best = alike.max_by_key(|known| known.ignore_merges == definition.model.ignore_merges);
    let name = best.map(|splitter| splitter.names[0]).ok_or_else(|| {
        let names: Vec<_> = SPLITTERS.iter().map(|splitter| splitter.names[0]).collect();
        let message = format!("its pre-tokenizer is none of {}", names.join(", "));
        Error::unsupported("tokenizer.pre", message)
            .with_hint("give llama.cpp's name for it with --pre-tokenizer NAME")
            .in_file(DEFINITION)
    })?;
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

fn step(step: &Json) -> Option<Step<'_>> {
    let isolates = match step["invert"] == true {
        // These patterns match all of any text, so keeping the matches is the same.
        true => step["behavior"] == "Removed",
        false => step["behavior"] == "Isolated",
    };
    match step["type"].as_str()? {
        "Digits" if step["individual_digits"] == true => Some(Step::Digits),
        "Split" if isolates => step["pattern"]["Regex"].as_str().map(Step::Split),
        "ByteLevel" if step["add_prefix_space"] != true => {
            Some(Step::Bytes { splits: step["use_regex"] != false })
        }
        _ => None,
    }
}

/// Gives `definition` the splitting that transformers' tokenizer `class` has built in.
pub(super) fn imply(class: &str, definition: &mut Definition) {
    let name = match class.trim_end_matches("Fast") {
        "GPT2Tokenizer" => "gpt-2",
        "Qwen2Tokenizer" => "qwen2",
        _ => return,
    };
    definition.pre_tokenizer = named(name).map(Splitter::to_json).unwrap_or_default();
    if name == "qwen2" {
        definition.normalizer = json!({"type": "NFC"});
    }
}

pub(super) fn named(name: &str) -> Result<&'static Splitter> {
    SPLITTERS.iter().find(|splitter| splitter.names.contains(&name)).ok_or_else(|| {
        let names: Vec<_> = SPLITTERS.iter().map(|splitter| splitter.names[0]).collect();
        Error::unsupported("tokenizer.pre", format!("cannot rebuild the pre-tokenizer '{name}'"))
            .with_hint(format!("--pre-tokenizer takes one of {}", names.join(", ")))
    })
}

impl Splitter {
    /// The `pre_tokenizer` of `tokenizer.json`.
    pub(super) fn to_json(&self) -> Json {
        let step = |step: &Step| match step {
            Step::Digits => json!({"type": "Digits", "individual_digits": true}),
            Step::Split(pattern) => json!({
                "type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated",
                "invert": false,
            }),
            Step::Bytes { splits } => json!({
                "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true,
                "use_regex": splits,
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
            assert_eq!(choose(&definition, &mut Notes::default()).unwrap(), splitter.names[0]);
        }
    }
}
