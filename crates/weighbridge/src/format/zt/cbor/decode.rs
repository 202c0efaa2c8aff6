//! Checking deterministic CBOR, and walking it once checked.

use std::cmp::Ordering;

use half::f16;

use super::encode::shortest_form;
use super::{
    ARRAY, BYTES, Cbor, DEEPEST, DOUBLE, FALSE, HALF, MAP, NEGATIVE, NULL, SIMPLE, SINGLE, TAG,
    TEXT, TRUE, UNSIGNED,
};
use crate::error::{Error, Result};

/// Exactly one item, which has passed every check.
#[derive(Clone, Copy)]
pub(crate) struct Item<'a>(&'a [u8]);

struct Head {
    major: u8,
    argument: u64,
    len: usize,
}

impl Head {
    /// `None` if the bytes end first, or the length is indefinite or reserved.
    fn read(bytes: &[u8]) -> Option<Self> {
        let (&initial, rest) = bytes.split_first()?;
        let (major, info) = (initial >> 5, initial & 31);
        if info < 24 {
            return Some(Self { major, argument: info.into(), len: 1 });
        }
        let following = rest.get(..*[1, 2, 4, 8].get(usize::from(info - 24))?)?;
        let argument = following.iter().fold(0, |sum, &byte| sum << 8 | u64::from(byte));
        Some(Self { major, argument, len: 1 + following.len() })
    }
}

impl<'a> Item<'a> {
    pub(crate) fn parse(bytes: &'a [u8]) -> Result<Self> {
        let end = check(bytes, 0, 0)?;
        if end != bytes.len() {
            return Err(fault("zt.cbor_syntax", end, "more bytes follow the one item"));
        }
        Ok(Self(bytes))
    }

    pub(crate) fn unsigned(self) -> Option<u64> {
        Some(self.body(UNSIGNED)?.0)
    }

    pub(crate) fn integer(self) -> Option<i128> {
        let negative = || Some(!i128::from(self.body(NEGATIVE)?.0));
        self.unsigned().map(i128::from).or_else(negative)
    }

    pub(super) fn float(self) -> Option<f64> {
        let bits = self.body(SIMPLE)?.0;
        match self.0[0] {
            HALF => Some(f16::from_bits(bits as u16).to_f64()),
            SINGLE => Some(f32::from_bits(bits as u32).into()),
            DOUBLE => Some(f64::from_bits(bits)),
            _ => None,
        }
    }

    pub(super) fn bool(self) -> Option<bool> {
        matches!(self.0, [FALSE | TRUE]).then(|| self.0 == [TRUE])
    }

    pub(super) fn bytes(self) -> Option<&'a [u8]> {
        Some(self.body(BYTES)?.1)
    }

    pub(crate) fn text(self) -> Option<&'a str> {
        str::from_utf8(self.body(TEXT)?.1).ok()
    }

    pub(crate) fn array(self) -> Option<impl Iterator<Item = Item<'a>> + Clone + use<'a>> {
        Some(Items(self.body(ARRAY)?.1))
    }

    pub(crate) fn map(self) -> Option<impl Iterator<Item = (Item<'a>, Item<'a>)> + use<'a>> {
        let mut items = Items(self.body(MAP)?.1);
        Some(std::iter::from_fn(move || items.next().zip(items.next())))
    }

    /// The values of `keys` in a map, found in one pass. Other keys are ignored.
    pub(crate) fn fields<const N: usize>(self, keys: [&str; N]) -> Option<[Option<Item<'a>>; N]> {
        let mut found = [None; N];
        for (key, value) in self.map()? {
            let key = key.body(TEXT).map(|(_, text)| text);
            if let Some(index) = keys.iter().position(|wanted| Some(wanted.as_bytes()) == key) {
                found[index] = Some(value);
            }
        }
        Some(found)
    }

    /// The value of `key`, if this is a map that has it.
    pub(crate) fn get(self, key: &str) -> Option<Item<'a>> {
        self.fields([key])?[0]
    }

    pub(crate) fn to_cbor(self) -> Cbor {
        Cbor(self.0.to_vec())
    }

    fn body(self, major: u8) -> Option<(u64, &'a [u8])> {
        let head = Head::read(self.0).filter(|head| head.major == major)?;
        Some((head.argument, &self.0[head.len..]))
    }
}

/// Checked items, one after another.
#[derive(Clone)]
struct Items<'a>(&'a [u8]);

impl<'a> Iterator for Items<'a> {
    type Item = Item<'a>;

    fn next(&mut self) -> Option<Item<'a>> {
        let (mut len, mut awaited) = (0, 1);
        while awaited > 0 {
            let head = Head::read(&self.0[len..])?;
            len += head.len;
            awaited -= 1;
            match head.major {
                BYTES | TEXT => len += head.argument as usize,
                ARRAY => awaited += head.argument,
                MAP => awaited += 2 * head.argument,
                _ => {}
            }
        }
        let (item, rest) = self.0.split_at(len);
        self.0 = rest;
        Some(Item(item))
    }
}

/// Checks the item at `start`, which lies within `depth` others, and returns where it ends. A count
/// sizes nothing: a false one runs into the end of the bytes.
fn check(bytes: &[u8], start: usize, depth: usize) -> Result<usize> {
    let syntax = |problem| fault("zt.cbor_syntax", start, problem);
    let determinism = |problem| fault("zt.cbor_determinism", start, problem);
    if depth > DEEPEST {
        return Err(fault("zt.cbor_depth", start, "items are nested more than 32 deep"));
    }
    let head = Head::read(&bytes[start..])
        .ok_or_else(|| syntax("an item is cut short, or its length is not definite"))?;
    let mut end = start + head.len;
    if head.major != SIMPLE && shortest_form(head.argument).1 + 1 != head.len {
        return Err(determinism("a number or a length is not in its shortest form"));
    }
    match head.major {
        TAG => return Err(syntax("tags are not allowed")),
        BYTES | TEXT => {
            let string = usize::try_from(head.argument).ok().and_then(|n| bytes[end..].get(..n));
            let string = string.ok_or_else(|| syntax("a string is cut short"))?;
            if head.major == TEXT && str::from_utf8(string).is_err() {
                return Err(syntax("text is not UTF-8"));
            }
            end += string.len();
        }
        ARRAY => {
            for _ in 0..head.argument {
                end = check(bytes, end, depth + 1)?;
            }
        }
        MAP => {
            let mut previous: &[u8] = &[];
            for _ in 0..head.argument {
                let key = &bytes[end..check(bytes, end, depth + 1)?];
                match previous.cmp(key) {
                    Ordering::Less => previous = key,
                    Ordering::Equal => {
                        return Err(fault("zt.cbor_duplicate_key", end, "a map repeats a key"));
                    }
                    Ordering::Greater => return Err(determinism("a map's keys are not sorted")),
                }
                end = check(bytes, end + key.len(), depth + 1)?;
            }
        }
        SIMPLE if !matches!(bytes[start], FALSE | TRUE | NULL) => {
            let item = Item(&bytes[start..end]);
            let number = item.float().ok_or_else(|| syntax("a simple value is unknown"))?;
            if Cbor::float(number).0 != item.0 {
                return Err(determinism("a float is not in its shortest form"));
            }
        }
        _ => {}
    }
    Ok(end)
}

fn fault(rule: &'static str, offset: usize, problem: &str) -> Error {
    Error::malformed(rule, format!("at byte {offset} of the manifest, {problem}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn broken_rule(bytes: &[u8]) -> Option<String> {
        Item::parse(bytes).err().map(|error| error.rule().unwrap().to_owned())
    }

    #[test]
    fn a_float_has_one_encoding() {
        // The examples of RFC 8949, appendix A.
        for (number, bytes) in [
            (-0.0, &[0xf9, 0x80, 0][..]),
            (65504.0, &[0xf9, 0x7b, 0xff]),
            (5.960464477539063e-8, &[0xf9, 0, 1]),
            (f64::INFINITY, &[0xf9, 0x7c, 0]),
            (100000.0, &[0xfa, 0x47, 0xc3, 0x50, 0]),
            (1.1, &[0xfb, 0x3f, 0xf1, 0x99, 0x99, 0x99, 0x99, 0x99, 0x9a]),
        ] {
            assert_eq!(Cbor::float(number).0, bytes);
            assert_eq!(Item::parse(bytes).unwrap().float().unwrap().to_bits(), number.to_bits());
        }
        for loose in [&[0xf9, 0x7e, 1][..], &[0xf9, 0xfe, 0], &[0xfa, 0x3f, 0x80, 0, 0]] {
            assert_eq!(broken_rule(loose).unwrap(), "zt.cbor_determinism");
        }
    }

    #[test]
    fn false_counts_and_strange_items_are_syntax_faults() {
        let huge = |initial| [&[initial][..], &[0xff; 8]].concat();
        for bytes in [huge(0x5b), huge(0x9b), huge(0xbb), vec![0x61, 0xff], vec![0xf7], vec![]] {
            assert_eq!(broken_rule(&bytes).unwrap(), "zt.cbor_syntax", "{bytes:?}");
        }
    }

    #[test]
    fn nesting_stops_at_32() {
        let nested = |depth| [vec![0x81; depth], vec![0]].concat();
        assert_eq!(broken_rule(&nested(32)), None);
        assert_eq!(broken_rule(&nested(33)).unwrap(), "zt.cbor_depth");
    }
}
