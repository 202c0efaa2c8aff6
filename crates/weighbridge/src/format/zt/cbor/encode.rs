//! Writing deterministic CBOR.

use half::f16;

use super::{ARRAY, BYTES, DOUBLE, HALF, MAP, NEGATIVE, SINGLE, TEXT, UNSIGNED};

/// One encoded item.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Cbor(pub(super) Vec<u8>);

impl Cbor {
    pub(crate) fn unsigned(number: u64) -> Self {
        Self::head(UNSIGNED, number, 0)
    }

    /// `number` must lie within -2^64..2^64.
    pub(crate) fn integer(number: i128) -> Self {
        match u64::try_from(number) {
            Ok(number) => Self::unsigned(number),
            Err(_) => Self::head(NEGATIVE, !number as u64, 0),
        }
    }

    /// The narrowest float that keeps the value, and one NaN for all.
    pub(super) fn float(number: f64) -> Self {
        let (half, single) = (f16::from_f64(number), number as f32);
        Self(if number.is_nan() {
            vec![HALF, 0x7e, 0]
        } else if half.to_f64() == number {
            [&[HALF][..], &half.to_be_bytes()].concat()
        } else if f64::from(single) == number {
            [&[SINGLE][..], &single.to_be_bytes()].concat()
        } else {
            [&[DOUBLE][..], &number.to_be_bytes()].concat()
        })
    }

    pub(crate) fn text(text: &str) -> Self {
        Self::string(TEXT, text.as_bytes())
    }

    pub(super) fn bytes(bytes: &[u8]) -> Self {
        Self::string(BYTES, bytes)
    }

    pub(crate) fn array(items: impl IntoIterator<Item = Cbor>) -> Self {
        let (mut count, mut body) = (0, Vec::new());
        for item in items {
            body.extend(item.0);
            count += 1;
        }
        let mut array = Self::head(ARRAY, count, body.len());
        array.0.extend(body);
        array
    }

    pub(crate) fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    pub(crate) fn into_bytes(self) -> Vec<u8> {
        self.0
    }

    fn string(major: u8, bytes: &[u8]) -> Self {
        let mut string = Self::head(major, bytes.len() as u64, bytes.len());
        string.0.extend(bytes);
        string
    }

    fn head(major: u8, argument: u64, room: usize) -> Self {
        let (info, width) = shortest_form(argument);
        let mut bytes = Vec::with_capacity(1 + width + room);
        bytes.push(major << 5 | info);
        bytes.extend(&argument.to_be_bytes()[8 - width..]);
        Self(bytes)
    }
}

/// The low five bits of the initial byte, and how many bytes follow it.
pub(super) fn shortest_form(argument: u64) -> (u8, usize) {
    match argument {
        0..24 => (argument as u8, 0),
        24..0x100 => (24, 1),
        0x100..0x1_0000 => (25, 2),
        0x1_0000..0x1_0000_0000 => (26, 4),
        _ => (27, 8),
    }
}

/// A map whose entries come in any order.
#[derive(Clone, Debug, Default)]
pub(crate) struct MapBuilder(Vec<(Cbor, Cbor)>);

impl MapBuilder {
    /// Adds an entry under a key that is not there yet.
    pub(crate) fn with(mut self, key: &str, value: Cbor) -> Self {
        self.0.push((Cbor::text(key), value));
        self
    }

    pub(crate) fn with_some(self, key: &str, value: Option<Cbor>) -> Self {
        match value {
            Some(value) => self.with(key, value),
            None => self,
        }
    }

    /// Sorts the entries by their encoded keys. Of entries with one key, the first stays.
    pub(crate) fn finish(mut self) -> Cbor {
        self.0.sort_by(|a, b| a.0.cmp(&b.0));
        self.0.dedup_by(|a, b| a.0 == b.0);
        let len = self.0.iter().map(|(key, value)| key.0.len() + value.0.len()).sum();
        let mut map = Cbor::head(MAP, self.0.len() as u64, len);
        for (key, value) in self.0 {
            map.0.extend(key.0);
            map.0.extend(value.0);
        }
        map
    }

    /// The map, unless it has no entries.
    pub(crate) fn finish_if_any(self) -> Option<Cbor> {
        (!self.0.is_empty()).then(|| self.finish())
    }
}

impl FromIterator<(Cbor, Cbor)> for MapBuilder {
    fn from_iter<I: IntoIterator<Item = (Cbor, Cbor)>>(entries: I) -> Self {
        Self(entries.into_iter().collect())
    }
}

impl Extend<(Cbor, Cbor)> for MapBuilder {
    fn extend<I: IntoIterator<Item = (Cbor, Cbor)>>(&mut self, entries: I) {
        self.0.extend(entries);
    }
}
