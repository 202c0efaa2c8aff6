//! Constants of the format, and little-endian fields in and out of bytes.

use std::ops::RangeInclusive;

use crate::error::{Error, ErrorKind, Result, require};
use crate::model::{Name, Type};

/// Starts a descriptor, and ends a file.
pub(super) const MAGIC: &[u8; 4] = b"HRRY";
pub(super) const FILE_MAGIC: &[u8; 8] = b"HRRYFILE";
pub(super) const VERSION: [u8; 2] = [1, 0];
pub(super) const HEADER_LEN: u64 = 64;
pub(super) const TRAILER_LEN: u64 = 40;
pub(super) const ALIGNMENTS: RangeInclusive<u64> = 4 << 10..=2 << 20;
/// Descriptors and sections start at multiples of this.
pub(super) const WORD: u64 = 8;
pub(super) const MAX_RANK: usize = 64;
pub(super) const PRIVATE_TAGS: RangeInclusive<u8> = 0xf0..=0xfe;

pub(super) const HAS_KEYS: u32 = 1;
pub(super) const IS_SORTED: u32 = 2;
pub(super) const HAS_CRC: u32 = 4;

#[rustfmt::skip]
const TYPES: [(u8, Type); 26] = [
    (0x01, Type::F16), (0x02, Type::BF16), (0x03, Type::F32), (0x04, Type::F64),
    (0x10, Type::I8), (0x11, Type::U8), (0x12, Type::I16), (0x13, Type::U16),
    (0x14, Type::I32), (0x15, Type::U32), (0x16, Type::I64), (0x17, Type::U64),
    (0x20, Type::BIT), (0x40, Type::F8_E4M3), (0x41, Type::F8_E5M2), (0x42, Type::F8_E8M0),
    (0x43, Type::F4_E2M1), (0x44, Type::F6_E2M3), (0x45, Type::F6_E3M2), (0x46, Type::F128),
    (0x48, Type::I4), (0x49, Type::U4), (0x4a, Type::I2), (0x4b, Type::U2),
    (0x50, Type::C64), (0x51, Type::C128),
];

pub(super) fn type_of(tag: u8) -> Option<Type> {
    TYPES.iter().find(|row| row.0 == tag).map(|row| row.1)
}

pub(super) fn tag_of(dtype: Type) -> Option<u8> {
    TYPES.iter().find(|row| row.1 == dtype).map(|row| row.0)
}

pub(super) fn holds_name(name: &Name) -> bool {
    name.is_utf8() && (1..=usize::from(u16::MAX)).contains(&name.len())
}

pub(super) fn check_major(major: u8, of: &str) -> Result<()> {
    if major == VERSION[0] {
        return Ok(());
    }
    let message = format!("the {of} has version {major}, and only {} is known", VERSION[0]);
    Err(Error::new(ErrorKind::UnknownVersion, message).with_rule("hurray.version"))
}

/// A number as it is stored.
pub(super) trait Field: bytemuck::Pod {}

impl Field for u8 {}
impl Field for u16 {}
impl Field for u32 {}
impl Field for i32 {}
impl Field for u64 {}
impl Field for i64 {}
impl Field for f32 {}

/// A cursor over one structure's bytes.
pub(super) struct Fields<'a> {
    rest: &'a [u8],
    /// The rule that a read past the end breaks.
    rule: &'static str,
}

impl<'a> Fields<'a> {
    pub(super) fn new(bytes: &'a [u8], rule: &'static str) -> Self {
        Self { rest: bytes, rule }
    }

    pub(super) fn rest(&self) -> &'a [u8] {
        self.rest
    }

    #[inline]
    pub(super) fn take(&mut self, len: usize) -> Result<&'a [u8]> {
        let taken = self.rest.split_off(..len);
        taken.ok_or_else(|| Error::malformed(self.rule, "fields run past their stated length"))
    }

    #[inline]
    pub(super) fn get<T: Field>(&mut self) -> Result<T> {
        self.take(size_of::<T>()).map(bytemuck::pod_read_unaligned)
    }

    pub(super) fn list<T: Field>(&mut self, count: usize) -> Result<Vec<T>> {
        self.take(count.saturating_mul(size_of::<T>())).map(bytemuck::pod_collect_to_vec)
    }

    /// Bytes after their `u32` length.
    pub(super) fn counted(&mut self) -> Result<&'a [u8]> {
        let len = self.get::<u32>()?;
        self.take(len as usize)
    }

    /// A tensor's name or a key, after its `u16` length.
    #[inline]
    pub(super) fn name(&mut self, rule: &'static str) -> Result<&'a str> {
        let len = self.get::<u16>()?;
        let name = str::from_utf8(self.take(len.into())?).ok().filter(|name| !name.is_empty());
        name.ok_or_else(|| Error::malformed(rule, "a name is empty or not UTF-8"))
    }

    pub(super) fn reserved(&mut self, len: usize) -> Result<()> {
        let is_clear = self.take(len)?.iter().all(|&byte| byte == 0);
        require(is_clear, "hurray.reserved", "a reserved byte is not zero")
    }

    pub(super) fn finish(self) -> Result<()> {
        require(self.rest.is_empty(), self.rule, "fields stop short of their stated length")
    }
}

/// Appends fields to bytes.
pub(super) trait Put {
    fn put_all<T: Field>(&mut self, fields: &[T]) -> &mut Self;

    fn put<T: Field>(&mut self, field: T) -> &mut Self {
        self.put_all(&[field])
    }

    fn put_zeros(&mut self, len: usize) -> &mut Self {
        self.put_all(&[0_u8; 32][..len])
    }

    /// `name` has passed [`holds_name`].
    fn put_name(&mut self, name: &str) -> &mut Self {
        self.put(name.len() as u16).put_all(name.as_bytes())
    }
}

impl Put for Vec<u8> {
    fn put_all<T: Field>(&mut self, fields: &[T]) -> &mut Self {
        self.extend_from_slice(bytemuck::cast_slice(fields));
        self
    }
}
