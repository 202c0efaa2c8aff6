//! The header of an `.npy` array: a magic number, a version, a length and a Python literal.

use crate::error::{Error, ErrorKind, Result};
use crate::model::{Part, Type, limits};

pub(super) const MAGIC: &[u8] = b"\x93NUMPY";
pub(super) const MOST_AXES: usize = 64;
const ALIGNMENT: usize = 64;
/// NumPy leaves room for the first axis to grow to this many digits.
const GROWTH_DIGITS: usize = 21;

#[rustfmt::skip]
const TYPES: &[(&str, Type)] = &[
    ("b1", Type::BOOL), ("u1", Type::U8), ("i1", Type::I8), ("u2", Type::U16), ("i2", Type::I16),
    ("u4", Type::U32), ("i4", Type::I32), ("u8", Type::U64), ("i8", Type::I64), ("f2", Type::F16),
    ("f4", Type::F32), ("f8", Type::F64), ("c8", Type::C64), ("c16", Type::C128),
];

/// NumPy has no names for the types of `ml_dtypes`, and saves only their width and kind. These are
/// the ones that no other type shares.
const EXTENSION_TYPES: &[(&str, Type)] = &[("V2", Type::BF16), ("f1", Type::F8_E5M2)];

pub(super) fn type_code(dtype: Type) -> Option<&'static str> {
    TYPES.iter().find(|row| row.1 == dtype).map(|row| row.0)
}

pub(super) struct Header {
    /// Everything before the data.
    pub(super) bytes: Vec<u8>,
    pub(super) dtype: Type,
    pub(super) is_big_endian: bool,
    pub(super) is_fortran: bool,
    pub(super) shape: Vec<u64>,
}

/// The rule for arrays of objects, strings, records and dates.
pub(super) const NOT_NUMBERS: &str = "npy.dtype";

impl Header {
    pub(super) fn read(array: &Part) -> Result<Self> {
        let first = |len: u64| {
            if len > array.len {
                let present = array.len;
                let message =
                    format!("cut short in the header: {len} bytes expected, {present} present");
                return Err(Error::malformed("npy.truncated", message));
            }
            let mut bytes = vec![0; len as usize];
            array.read_at(0, &mut bytes).map(|()| bytes)
        };
        let start = first(12)?;
        let (text_start, len) = match start.strip_prefix(MAGIC) {
            Some(&[1, 0, a, b, ..]) => (10, u32::from_le_bytes([a, b, 0, 0])),
            Some(&[2 | 3, 0, a, b, c, d]) => (12, u32::from_le_bytes([a, b, c, d])),
            Some(&[major, minor, ..]) => {
                let message = format!("version {major}.{minor} of NumPy's format is unknown");
                return Err(Error::new(ErrorKind::UnknownVersion, message).with_rule("npy.version"));
            }
            _ => return Err(Error::malformed("npy.magic", "it does not start as an array does")),
        };
        limits::NPY_HEADER.check(len.into())?;
        let bytes = first(text_start + u64::from(len))?;
        let text = String::from_utf8_lossy(&bytes[text_start as usize..]).into_owned();
        let (descr, is_fortran, shape) = Literal(&text).fields().ok_or_else(|| {
            Error::malformed("npy.header", "its header is not a type, an order and a shape")
        })?;
        let code = descr.trim_start_matches(['<', '>', '|', '=']);
        let row = TYPES.iter().chain(EXTENSION_TYPES).find(|row| row.0 == code);
        let &(_, dtype) = row.ok_or_else(|| {
            let kind = match code {
                "V1" => "bytes that do not say which 8-bit or smaller type of ml_dtypes they are",
                _ if descr.contains('O') => "pickled objects",
                _ => "not plain numbers",
            };
            let descr = String::from_iter(descr.chars().take(60));
            Error::unsupported(NOT_NUMBERS, format!("its elements, of type {descr}, are {kind}"))
        })?;
        Ok(Self { bytes, dtype, is_big_endian: descr.starts_with('>'), is_fortran, shape })
    }
}

/// The header that NumPy writes for a row-major array of a type that it has.
pub(super) fn write(dtype: Type, shape: &[u64]) -> Vec<u8> {
    let order = if dtype.byte_len(1) == Some(1) { '|' } else { '<' };
    let code = type_code(dtype).expect("the tensor was checked");
    let axes = Vec::from_iter(shape.iter().map(u64::to_string));
    let tuple = axes.join(", ") + if axes.len() == 1 { "," } else { "" };
    let text =
        format!("{{'descr': '{order}{code}', 'fortran_order': False, 'shape': ({tuple}), }}");
    let room = axes.first().map_or(0, |first| GROWTH_DIGITS - first.len());
    let len = (10 + text.len() + room + 2).next_multiple_of(ALIGNMENT) - 10;
    let padded = format!("{text:<0$}\n", len - 1);
    [MAGIC, &[1, 0], &(len as u16).to_le_bytes(), padded.as_bytes()].concat()
}

/// What is left of the literal. Nothing is evaluated.
struct Literal<'a>(&'a str);

impl<'a> Literal<'a> {
    fn fields(mut self) -> Option<(&'a str, bool, Vec<u64>)> {
        let (mut descr, mut is_fortran, mut shape) = (None, None, None);
        self.eat("{")?;
        self.items("}", |rest| {
            let key = rest.string()?;
            rest.eat(":")?;
            let is_repeated = match key {
                "descr" => descr.replace(rest.string().or_else(|| rest.records())?).is_some(),
                "fortran_order" => is_fortran.replace(rest.boolean()?).is_some(),
                "shape" => shape.replace(rest.shape()?).is_some(),
                _ => return None,
            };
            (!is_repeated).then_some(())
        })?;
        self.0.trim().is_empty().then_some((descr?, is_fortran?, shape?))
    }

    fn eat(&mut self, token: &str) -> Option<()> {
        self.0 = self.0.trim_start().strip_prefix(token)?;
        Some(())
    }

    fn items(&mut self, end: &str, mut item: impl FnMut(&mut Self) -> Option<()>) -> Option<()> {
        while self.eat(end).is_none() {
            item(self)?;
            if self.eat(",").is_none() {
                return self.eat(end);
            }
        }
        Some(())
    }

    fn string(&mut self) -> Option<&'a str> {
        let quote = ["'", "\""].into_iter().find(|quote| self.eat(quote).is_some())?;
        let (text, rest) = self.0.split_once(quote)?;
        self.0 = rest;
        Some(text)
    }

    /// The list that describes a record type. No later field has a bracket.
    fn records(&mut self) -> Option<&'a str> {
        let (list, rest) = self.0.split_at(self.0.rfind(']')? + 1);
        self.0 = rest;
        Some(list.trim_start()).filter(|list| list.starts_with('['))
    }

    fn boolean(&mut self) -> Option<bool> {
        self.eat("True").map(|()| true).or_else(|| self.eat("False").map(|()| false))
    }

    fn shape(&mut self) -> Option<Vec<u64>> {
        let mut shape = Vec::new();
        self.eat("(")?;
        self.items(")", |rest| {
            let text = rest.0.trim_start();
            let (digits, after) = text.split_at(text.find(|c: char| !c.is_ascii_digit())?);
            // Python 2 marked long integers.
            rest.0 = after.strip_prefix('L').unwrap_or(after);
            shape.push(digits.parse().ok()?);
            (shape.len() <= MOST_AXES).then_some(())
        })?;
        Some(shape)
    }
}
