//! The fields of a GGUF header: integers, strings and typed values, in either byte order.

use super::{MAX_NESTING, wire};
use crate::error::{Error, Result};
use crate::io::{Reader, Source};
use crate::model::{Array, Value, ValueType, limits};

pub(super) struct Fields<'a> {
    reader: Reader<'a>,
    pub(super) big_endian: bool,
    pub(super) key_count: limits::KeyCount,
}

impl<'a> Fields<'a> {
    pub(super) fn new(source: &'a Source) -> Self {
        let reader = Reader::new(source, 0, "gguf.truncated");
        Self { reader, big_endian: false, key_count: Default::default() }
    }

    pub(super) fn position(&self) -> u64 {
        self.reader.position()
    }

    pub(super) fn bytes(&mut self, len: u64) -> Result<&[u8]> {
        if len <= self.reader.remaining() {
            self.check_limit(len)?;
        }
        self.reader.take(len)
    }

    pub(super) fn u32(&mut self) -> Result<u32> {
        self.little_endian().map(u32::from_le_bytes)
    }

    pub(super) fn u64(&mut self) -> Result<u64> {
        self.little_endian().map(u64::from_le_bytes)
    }

    pub(super) fn string(&mut self) -> Result<&[u8]> {
        let len = self.u64()?;
        self.bytes(len)
    }

    /// A count of things that take at least `least_bytes` each, checked against what is left.
    pub(super) fn count(&mut self, what: &str, least_bytes: u64) -> Result<u64> {
        let (count, left) = (self.u64()?, self.reader.remaining());
        if count > left / least_bytes {
            let message = format!(
                "cut short or damaged: it claims {count} {what}, and only {left} bytes follow"
            );
            return Err(Error::malformed("gguf.count", message));
        }
        self.check_limit(count * least_bytes)?;
        Ok(count)
    }

    /// A value with its type in front.
    pub(super) fn value(&mut self) -> Result<Value> {
        match self.value_type()? {
            ValueType::String => Ok(Value::String(self.string()?.to_vec())),
            ValueType::Array => self.array(MAX_NESTING).map(Value::Array),
            fixed => Value::from_le_bytes(fixed, &self.numbers(fixed, 1)?).ok_or_else(bad_bool),
        }
    }

    fn array(&mut self, levels: usize) -> Result<Array> {
        if levels == 0 {
            return Err(limits::GGUF_NESTING.refusal());
        }
        let element = self.value_type()?;
        // A string has at least its length, and an array its type and its length.
        let is_nested = element == ValueType::Array;
        let least_bytes = element.width().unwrap_or(if is_nested { 12 } else { 8 });
        let len = self.count("array elements", least_bytes as u64)?;
        match is_nested {
            true => self.key_count.add_values(len)?,
            false => self.key_count.add_elements(len)?,
        }
        match element {
            ValueType::String => {
                let (mut bytes, mut ends) = (Vec::new(), Vec::new());
                for _ in 0..len {
                    bytes.extend_from_slice(self.string()?);
                    ends.push(bytes.len());
                }
                Ok(Array::from_joined_strings(bytes, ends))
            }
            ValueType::Array => (0..len).map(|_| self.array(levels - 1)).collect(),
            fixed => Array::from_le_bytes(fixed, self.numbers(fixed, len)?).ok_or_else(bad_bool),
        }
    }

    fn value_type(&mut self) -> Result<ValueType> {
        let number = self.u32()?;
        wire::value_type(number).ok_or_else(|| {
            Error::malformed("gguf.value_type", format!("there is no value type {number}"))
        })
    }

    fn numbers(&mut self, of: ValueType, count: u64) -> Result<Vec<u8>> {
        let width = of.width().unwrap_or(1);
        let mut bytes = self.bytes(count * width as u64)?.to_vec();
        if self.big_endian {
            bytes.chunks_exact_mut(width).for_each(<[u8]>::reverse);
        }
        Ok(bytes)
    }

    fn little_endian<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = self.reader.array()?;
        if self.big_endian {
            bytes.reverse();
        }
        Ok(bytes)
    }

    fn check_limit(&self, more: u64) -> Result<()> {
        limits::GGUF_HEADER.check(self.position() + more)
    }
}

fn bad_bool() -> Error {
    Error::malformed("gguf.bool", "a bool must be 0 or 1")
}
