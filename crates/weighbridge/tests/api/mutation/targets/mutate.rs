//! Mutations that keep most of an input's structure, and aim at its counts, sizes and names.

use std::ops::Range;

/// Values at which lengths and counts tend to go wrong.
const NUMBERS: [u64; 16] = [
    0,
    0,
    1,
    2,
    3,
    32,
    255,
    1 << 16,
    1 << 24,
    1 << 31,
    u32::MAX as u64,
    1 << 32,
    1 << 40,
    1 << 62,
    i64::MAX as u64,
    u64::MAX,
];
const OTHER_JSON: [&str; 8] = ["null", "-1", "0.5", "1e38", "[]", "{}", "true", "\"\""];

/// Changes `input` once. `below(n)` is a random number under `n`.
pub fn mutate(input: &mut Vec<u8>, below: &mut impl FnMut(usize) -> usize) {
    if input.is_empty() {
        return input.push(0);
    }
    // Headers and footers lie at the ends.
    let near = below(input.len().min(256));
    let at = [near, input.len() - 1 - near, below(input.len()), below(input.len())][below(4)];
    let number = NUMBERS[below(NUMBERS.len())];
    let len = (1 << below(4)).min(input.len() - at);
    let is_letter = |byte: &u8| byte.is_ascii_alphanumeric() || *byte == b'_';
    let (digits, word) = (run(input, at, u8::is_ascii_digit), run(input, at, is_letter));
    let (range, bytes) = match below(10) {
        0 => (at..at + 1, vec![input[at] ^ 1 << below(8)]),
        1 | 2 => (at..at + len, number.to_le_bytes()[..len].into()),
        3 => (at..at + len, Vec::new()),
        4 => (at..at, input[at..at + len].into()),
        // CBOR's longest integer.
        5 => (at..at + 1, [&[0x1b][..], &number.to_be_bytes()].concat()),
        6 => (word, input[run(input, below(input.len()), is_letter)].into()),
        7 => (digits, OTHER_JSON[below(OTHER_JSON.len())].into()),
        _ => (digits, number.to_string().into()),
    };
    input.splice(range, bytes);
}

/// The whole of the first run of such bytes that ends after `at`. It is empty if there is none.
fn run(input: &[u8], at: usize, belongs: impl Fn(&u8) -> bool) -> Range<usize> {
    let inside = at + input[at..].iter().position(&belongs).unwrap_or(0);
    let before = input[..inside].iter().rev().take_while(|byte| belongs(byte)).count();
    inside - before..inside + input[inside..].iter().take_while(|byte| belongs(byte)).count()
}
