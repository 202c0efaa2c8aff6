//! `tokenizer.ggml.pre`: llama.cpp's name for the way that text is split before merging.
//!
//! At run time the name selects only patterns and a few flags, so it is chosen from the structure
//! of the pre-tokenizer: a new vocabulary with a known splitter needs no new entry. The patterns
//! are those of the published tokenizers.

use serde_json::{Value as Json, json};

use super::DEFINITION;
use super::definition::{Definition, Kind, steps};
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
const DEEPSEEK_V2: &[Step] = &[
    Step::Split("[\r\n]"),
    Step::Split(CASED_LETTERS),
    Step::Split(
        "\\s?[!-/:-~\u{ff01}-\u{ff0f}\u{ff1a}-\u{ff5e}\u{2018}-\u{201f}\u{3000}-\u{3002}]+",
    ),
    Step::Split(r"\s+$"),
    Step::Split("[\u{4e00}-\u{9fa5}\u{800}-\u{4e00}\u{ac00}-\u{d7ff}]+"),
    Step::Digits,
    BYTES,
];
/// Escaped, since an editor that normalizes Unicode would change some of these.
const CASED_LETTERS: &str = "\
    \\s?[A-Za-z\u{b5}\u{c0}-\u{d6}\u{d8}-\u{f6}\u{f8}-\u{1ba}\u{1bc}-\u{1bf}\u{1c4}-\u{293}\
    \u{295}-\u{2af}\u{370}-\u{373}\u{376}\u{377}\u{37b}-\u{37d}\u{37f}\u{386}\u{388}-\u{38a}\
    \u{38c}\u{38e}-\u{3a1}\u{3a3}-\u{3f5}\u{3f7}-\u{481}\u{48a}-\u{52f}\u{531}-\u{556}\u{10a0}-\
    \u{10c5}\u{13a0}-\u{13f5}\u{13f8}-\u{13fd}\u{1c90}-\u{1cba}\u{1cbd}-\u{1cbf}\u{1d00}-\
    \u{1d2b}\u{1d6b}-\u{1d77}\u{1d79}-\u{1d9a}\u{1e00}-\u{1f15}\u{1f18}-\u{1f1d}\u{1f20}-\
    \u{1f45}\u{1f48}-\u{1f4d}\u{1f50}-\u{1f57}\u{1f59}\u{1f5b}\u{1f5d}\u{1f5f}-\u{1f7d}\u{1f80}-\
    \u{1fb4}\u{1fb6}-\u{1fbc}\u{1fbe}\u{1fc2}-\u{1fc4}\u{1fc6}-\u{1fcc}\u{1fd0}-\u{1fd3}\u{1fd6}\
    -\u{1fdb}\u{1fe0}-\u{1fec}\u{1ff2}-\u{1ff4}\u{1ff6}-\u{1ffc}\u{2102}\u{2107}\u{210a}-\
    \u{2113}\u{2115}\u{2119}-\u{211d}\u{2124}\u{2126}\u{2128}\u{212a}-\u{212d}\u{212f}-\u{2134}\
    \u{2139}\u{213c}-\u{213f}\u{2145}-\u{2149}\u{214e}\u{2183}\u{2184}\u{2c00}-\u{2c7b}\u{2c7e}-\
    \u{2ce4}\u{2ceb}-\u{2cee}\u{2cf2}\u{2cf3}\u{a640}-\u{a66d}\u{a680}-\u{a69b}\u{a722}-\u{a76f}\
    \u{a771}-\u{a787}\u{a78b}-\u{a78e}\u{ab70}-\u{abbf}\u{fb00}-\u{fb06}\u{fb13}-\u{fb17}\
    \u{ff21}-\u{ff3a}\u{ff41}-\u{ff5a}\u{10400}-\u{1044f}\u{104b0}-\u{104d3}\u{104d8}-\u{104fb}\
    \u{10c80}-\u{10cb2}\u{10cc0}-\u{10cf2}\u{118a0}-\u{118df}\u{1e900}-\u{1e943}]+";
const DEEPSEEK_V3: &[Step] = &[
    Step::Split(r"\p{N}{1,3}"),
    Step::Split("[\u{4e00}-\u{9fa5}\u{3040}-\u{309f}\u{30a0}-\u{30ff}]+"),
    Step::Split(concat!(
        r##"[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|"##,
        "[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
    )),
    BYTES,
];

const SPLITTERS: &[Splitter] = &[
    Splitter { names: &["gpt-2", "phi-2", "mpt", "olmo"], steps: &[WORDS], ignore_merges: false },
    Splitter {
        names: &["smollm", "starcoder", "refact", "command-r"],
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
        names: &["llama-bpe", "llama3", "llama-v3", "glm4"],
        steps: &[LLAMA3, BYTES],
        ignore_merges: true,
    },
    Splitter { names: &["tekken"], steps: &[TEKKEN, BYTES], ignore_merges: true },
    Splitter { names: &["gpt-4o", "llama4"], steps: &[GPT_4O, BYTES], ignore_merges: true },
    Splitter { names: &["deepseek-llm"], steps: DEEPSEEK_V2, ignore_merges: false },
    Splitter { names: &["deepseek-v3"], steps: DEEPSEEK_V3, ignore_merges: false },
];

/// The count and FNV-1a digest of SmolLM's merges, each followed by a newline.
const SMOLLM_MERGES: (usize, u64) = (48_900, 0x3074_7fed_4c76_106b);

/// The name for `definition`'s splitting: `usual`, if that is one of its names.
pub(super) fn choose(
    definition: &Definition,
    usual: Option<&'static str>,
    notes: &mut Notes,
) -> Result<&'static str> {
    let found: Option<Vec<_>> = steps(&definition.pre_tokenizer).into_iter().map(step).collect();
    let alike = SPLITTERS.iter().filter(|splitter| Some(splitter.steps) == found.as_deref());
    let best = alike.max_by_key(|known| known.ignore_merges == definition.model.ignore_merges);
    let name = |splitter: &Splitter| {
        usual.filter(|name| splitter.names.contains(name)).unwrap_or(splitter.names[0])
    };
    let name = best.map(name).ok_or_else(|| {
        let names: Vec<_> = SPLITTERS.iter().map(|splitter| splitter.names[0]).collect();
        let message = format!("its pre-tokenizer is none of {}", names.join(", "));
        Error::unsupported("tokenizer.pre", message)
            .with_option("to give llama.cpp's name for it", "pre_tokenizer", "NAME")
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
    SPLITTERS
        .iter()
        .find(|splitter| splitter.names.contains(&&*name.to_ascii_lowercase()))
        .ok_or_else(|| {
            let names: Vec<_> = SPLITTERS.iter().map(|splitter| splitter.names[0]).collect();
            Error::unsupported(
                "tokenizer.pre",
                format!("cannot rebuild the pre-tokenizer '{name}'"),
            )
            .with_option(
                format!("to choose one of {}", names.join(", ")),
                "pre_tokenizer",
                "NAME",
            )
        })
}

/// The error for a name that the caller gives to a tokenizer of `kind`, which is not byte-level.
pub(super) fn has_none(kind: Kind) -> Error {
    let message = format!("a '{}' tokenizer has no pre-tokenizer to choose", kind.gguf_name());
    Error::invalid(message).with_rule("convert.options").about_option("pre_tokenizer")
}

/// Whether llama.cpp splits text alike under both names.
pub(crate) fn splits_alike(one: &str, other: &str) -> bool {
    one == other || named(one).is_ok_and(|splitter| splitter.names.contains(&other))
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
            assert_eq!(
                choose(&definition, None, &mut Notes::default()).unwrap(),
                splitter.names[0]
            );
        }
    }
}
