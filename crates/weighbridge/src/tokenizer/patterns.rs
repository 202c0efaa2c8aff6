//! The pre-tokenizers that llama.cpp has, with the steps of the published tokenizers.

use self::Step::*;

#[derive(Clone, Copy)]
pub(super) enum Step {
    /// Each digit alone.
    Digits,
    /// Each run of digits alone.
    Numbers,
    /// Punctuation apart from the rest, with this `behavior`.
    Punctuation(&'static str),
    /// Each match of one of these alternatives alone.
    Split(&'static [&'static str]),
    /// A cut before each match.
    Before(&'static str),
    /// The mapping of bytes to characters.
    Bytes,
    /// The same, after a split by [`GPT2`].
    Words,
}

pub(super) struct Splitter {
    /// With spaces between. The first is the one that we write; llama.cpp splits alike by all.
    pub names: &'static str,
    pub steps: &'static [Step],
    /// A word that is a token is not merged up from its bytes.
    pub ignore_merges: bool,
}

const fn merging(names: &'static str, steps: &'static [Step]) -> Splitter {
    Splitter { names, steps, ignore_merges: false }
}

const fn whole_words(names: &'static str, steps: &'static [Step]) -> Splitter {
    Splitter { names, steps, ignore_merges: true }
}

pub(super) const GPT2: &str =
    r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
const SUFFIXES: &str = "(?i:'s|'t|'re|'ve|'m|'ll|'d)";
const LETTERS: &str = r"[^\r\n\p{L}\p{N}]?\p{L}+";
const DIGIT: &str = r"\p{N}";
const TRIPLE: &str = r"\p{N}{1,3}";
const SIGNS: &str = r" ?[^\s\p{L}\p{N}]+[\r\n]*";
const SIGNS_AND_SLASHES: &str = r" ?[^\s\p{L}\p{N}]+[\r\n/]*";
const SYMBOLS: &str = r" ?[\p{P}\p{S}]+[\r\n]*";
const SPACES: &str = r"\s*[\r\n]+|\s+(?!\S)|\s+";

/// Words that end where a capital follows a small letter. `$not` narrows the letters.
macro_rules! cased {
    ($not:literal, $tail:literal) => {
        concat!(cased!($not, "*", "+", $tail), "|", cased!($not, "+", "*", $tail))
    };
    ($not:literal, $capitals:literal, $small:literal, $tail:literal) => {
        concat!(
            concat!(r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}", $not, "]", $capitals),
            concat!(r"[\p{Ll}\p{Lm}\p{Lo}\p{M}", $not, "]", $small, $tail),
        )
    };
}
const CASED: &str = cased!("", "");
const CASED_WITH_SUFFIX: &str = cased!("", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?");
const CASED_BUT_HAN: &str = cased!(r"&&[^\p{Han}]", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?");

const QWEN2: Step = Split(&[SUFFIXES, LETTERS, DIGIT, SIGNS, SPACES]);
const QWEN35: Step = Split(&[
    SUFFIXES,
    r"[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+",
    DIGIT,
    r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*",
    SPACES,
]);
const LLAMA3: Step = Split(&[SUFFIXES, LETTERS, TRIPLE, SIGNS, SPACES]);
const GPT_4O: Step = Split(&[CASED_WITH_SUFFIX, TRIPLE, SIGNS_AND_SLASHES, SPACES]);
const TEKKEN_TRIPLES: &str = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}";
const BLOOM: Step =
    Split(&[" ?[^(\\s|[.,!?\u{2026}\u{3002}\u{ff0c}\u{3001}\u{964}\u{6d4}\u{60c}])]+"]);
const JAIS2_SPACES: &str = concat!(
    r"\s*[\r\n]+|\s{512}(?!\S)|\s{256}(?!\S)|\s{128}(?!\S)|\s{64}(?!\S)|\s{32}(?!\S)|",
    r"\s{16}(?!\S)|\s{8}(?!\S)|\s{4}(?!\S)|\s{1,2}(?!\S)|\s{1}",
);
const EXAONE_MOE: Step = Split(&[
    SUFFIXES,
    r"[^\r\n\p{L}\p{N}]?(?:\p{L}\p{M}*(?: \p{L}\p{M}*)*)+",
    DIGIT,
    r" ?[^\s\p{L}\p{N}]+[\r\n/]?",
    SPACES,
]);
const JOINED_LETTERS: &str = r"[^\r\n\p{L}\p{N}]?(?:\p{L}|\p{M}|\u200C|\u200D)+";

const LINES: Step = Split(&[r"[\r\n]"]);
const HAN_AND_HANGUL: Step = Split(&["[\u{4e00}-\u{9fa5}\u{800}-\u{4e00}\u{ac00}-\u{d7ff}]+"]);
const HAN_AND_KANA: &str = "[\u{4e00}-\u{9fa5}\u{3040}-\u{309f}\u{30a0}-\u{30ff}]+";
const DEEPSEEK_WORDS: &str = concat!(
    r##"[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|"##,
    r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+",
);
const DEEPSEEK_V2: &[Step] = &[
    LINES,
    Split(&[CASED_LETTERS]),
    Split(&["\\s?[!-/:-~\u{ff01}-\u{ff0f}\u{ff1a}-\u{ff5e}\u{2018}-\u{201f}\u{3000}-\u{3002}]+"]),
    Split(&[r"\s+$"]),
    HAN_AND_HANGUL,
    Digits,
    Bytes,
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

/// `words` within what is left between groups of digits and East Asian text.
const fn after_han(words: &'static [&'static str]) -> [Step; 4] {
    [Split(&[TRIPLE]), Split(&[HAN_AND_KANA]), Split(words), Bytes]
}

const SPARK: &[Step] = &[
    Split(&[TRIPLE]),
    Split(&[HAN_AND_KANA]),
    Split(&[DEEPSEEK_WORDS, r" ?[\p{P}\p{S}]+|[\r\n]|\s+(?!\S)|\s+"]),
    Digits,
    Bytes,
];
const YOUTU: &[Step] = &[
    Split(&[
        r"\p{Hangul}+",
        "[\u{ff01}\u{2026}\u{201c}\u{201d}\u{2018}\u{2019}\u{2014}\u{ff1a}\u{ff1b}\u{ff0c}\u{3001}-\
         \u{303f}\u{fe30}-\u{fe4f}]+|[\u{3105}-\u{312f}]+",
        HAN_AND_KANA,
    ]),
    Split(&[CASED_WITH_SUFFIX, DIGIT, SIGNS_AND_SLASHES, SPACES]),
    Bytes,
];
/// Its first steps group digits in threes from the right.
const AFMOE: &[Step] = &[
    Split(&[r"\p{Nd}{1,510}(?=(?>\p{Nd}{510})*(?:\P{Nd}|$))|\G\p{Nd}{510}"]),
    Split(&[r"\A\p{Nd}{1,2}(?=\p{Nd}{3}+\z)"]),
    Split(&[r"\A\p{Nd}{3}|\G\p{Nd}{3}"]),
    Split(&[
        concat!(
            r"(?:[\u4E00-\u9FFF\u3040-\u309F\u30A0-\u30FF\u3400-\u4DBF",
            r"\uf900-\uFAFF\uFF65-\uFF9F\u2F00-\u2FDF]+",
        ),
        r"[\u0E00-\u0E7F]+|[\u0E80-\u0EFF]+|[\u1780-\u17FF]+",
        r"[\u1000-\u109F\uAA60-\uAA7F\uA9E0-\uA9FF]+|[\uAC00-\uD7AF\u1100-\u11FF]+)",
    ]),
    Split(&[DEEPSEEK_WORDS, SYMBOLS, SPACES]),
    Bytes,
];
const CHAMELEON: &[Step] = &[
    Split(&["<sentinel:[0-9]+>"]),
    Split(&["(IMGIMG)((A|B|C|D|E|F|G|H|I){1,4})Z"]),
    Split(&[r"([\t\n]|    |  )"]),
    Digits,
    Punctuation("Isolated"),
    Words,
];

/// The names under which llama.cpp adds a start token, unless a key says otherwise.
pub(super) const STARTING: &str = "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 \
    jina-v5-nano lfm2 tekken pixtral tekken-num3 chameleon";

pub(super) const SPLITTERS: &[Splitter] = &[
    merging(
        "gpt-2 phi-2 mpt olmo jais trillion granite-docling modern-bert roberta-bpe exaone4 \
         mellum gigachat a.x-4.0 jina-es jina-de jina-v1-en jina-v2-es jina-v2-de jina-v2-code",
        &[Words],
    ),
    merging(
        "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2",
        &[Digits, Words],
    ),
    merging(
        "qwen2 deepseek-r1-qwen megrez kormo f2llmv2 domyn-edge stablelm2 hunyuan solar-open \
         grok-2 bailingmoe bailingmoe2 llada-moe",
        &[QWEN2, Bytes],
    ),
    merging("qwen35", &[QWEN35, Bytes]),
    merging("dbrx smaug-bpe chatglm-bpe", &[LLAMA3, Bytes]),
    whole_words(
        "llama-bpe llama3 llama-v3 glm4 glm5 lfm2 falcon3 falcon-h1 midm-2.0 jina-v5-nano",
        &[LLAMA3, Bytes],
    ),
    whole_words("tekken pixtral", &[Split(&[CASED, DIGIT, SIGNS_AND_SLASHES, SPACES]), Bytes]),
    whole_words(
        "tekken-num3",
        &[Split(&[CASED, TEKKEN_TRIPLES, SIGNS_AND_SLASHES, SPACES]), Bytes],
    ),
    whole_words("gpt-4o llama4 kanana2 talkie inkling2 granite-embed-multi-97m", &[GPT_4O, Bytes]),
    merging("minimax-m2", &[GPT_4O, Bytes]),
    merging("tiny_aya cohere2moe", &[Split(&[r"\d{1,3}(?=(?:\d{3})*\b)"]), GPT_4O, Bytes]),
    whole_words("kimi-k2", &[Split(&[r"[\p{Han}]+", CASED_BUT_HAN, TRIPLE, SIGNS, SPACES]), Bytes]),
    merging("deepseek-llm", DEEPSEEK_V2),
    merging(
        "deepseek-coder",
        &[LINES, Split(&[r"\s?\p{L}+"]), Split(&[r"\s?\p{P}+"]), HAN_AND_HANGUL, Digits, Bytes],
    ),
    merging(
        "deepseek-v3 hunyuan-dense hy_v4 joyai-llm",
        &after_han(&[DEEPSEEK_WORDS, SYMBOLS, SPACES]),
    ),
    merging("flint", &after_han(&[CASED_WITH_SUFFIX, SYMBOLS, SPACES])),
    merging("spark2_5", SPARK),
    whole_words("youtu", YOUTU),
    merging("afmoe", AFMOE),
    merging("falcon", &[Punctuation("Contiguous"), Words, Numbers, Split(&["[0-9][0-9][0-9]"])]),
    merging("bloom poro-chat gpt3-finnish", &[BLOOM, Bytes]),
    merging("viking", &[BLOOM, Digits, Bytes]),
    merging("chameleon", CHAMELEON),
    merging("jais-2", &[Split(&[SUFFIXES, LETTERS, TRIPLE, SIGNS, JAIS2_SPACES]), Bytes]),
    merging(
        "seed-coder",
        &[Split(&[SUFFIXES, LETTERS, DIGIT, r" ?[^\s\p{L}\p{N}\r\n]+", SPACES]), Bytes],
    ),
    merging("exaone-moe", &[EXAONE_MOE, Bytes]),
    merging("laguna", &[Before(r"(?:\r?\n)+(?!\r?\n)"), QWEN2, Bytes]),
    merging("ufakzeka", &[Split(&[LETTERS, DIGIT, SIGNS, SPACES]), Bytes]),
    whole_words(
        "minicpm5",
        &[Split(&[TRIPLE]), Split(&[SUFFIXES, LETTERS, r"\p{N}+", SIGNS, SPACES]), Bytes],
    ),
    merging("k2-horizon", &[Split(&[SUFFIXES, JOINED_LETTERS, TRIPLE, SIGNS, SPACES]), Bytes]),
    merging("superbpe", &[Numbers, Split(&[r"(?=(\d{3})+(?!\d))"]), Bytes]),
    merging("zonos3", &[Split(&[TRIPLE, r" ?[^\s\p{L}\p{N}]{2,}[\r\n/]*| +(?!\S)"]), Bytes]),
];

/// Other spellings in published patterns, and the usual ones that match the same.
pub(super) const SPELLINGS: &[(&str, &str)] = &[
    ("\r", r"\r"),
    ("\n", r"\n"),
    ("\t", r"\t"),
    ("\u{200c}", r"\u200C"),
    ("\u{200d}", r"\u200D"),
    ("'(?i:[sdmt]|ll|ve|re)", SUFFIXES),
    ("(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])", SUFFIXES),
    (r"\p{N}{1}", DIGIT),
    // What follows these possessive matches could not use what they keep.
    (r"[^\r\n\p{L}\p{N}]?+\p{L}", r"[^\r\n\p{L}\p{N}]?\p{L}"),
    (r"\p{L}++|", r"\p{L}+|"),
    (r"]++[\r\n]*", r"]+[\r\n]*"),
    // Both end at the last line break of a run of spaces.
    (r"|\s*[\r\n]|", r"|\s*[\r\n]+|"),
];
