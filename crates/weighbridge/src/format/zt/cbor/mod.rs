//! CBOR in the core deterministic encoding of RFC 8949 §4.2.1, without tags (zTensor §3.1).
//!
//! Reading is one strict pass that allocates nothing, after which [`Item`]s borrow from the bytes.

mod decode;
mod encode;
mod value;

pub(super) use decode::Item;
pub(super) use encode::{Cbor, MapBuilder};
pub(super) use value::{from_value, read_value};

/// An item may lie within this many arrays and maps.
const DEEPEST: usize = 32;

// Major types.
const UNSIGNED: u8 = 0;
const NEGATIVE: u8 = 1;
const BYTES: u8 = 2;
const TEXT: u8 = 3;
const ARRAY: u8 = 4;
const MAP: u8 = 5;
const TAG: u8 = 6;
const SIMPLE: u8 = 7;

// Initial bytes of major type 7.
const FALSE: u8 = 0xf4;
const TRUE: u8 = 0xf5;
const NULL: u8 = 0xf6;
const HALF: u8 = 0xf9;
const SINGLE: u8 = 0xfa;
const DOUBLE: u8 = 0xfb;

pub(super) fn to_value(item: Item, _: &mut bool) -> crate::model::Value {
    read_value(item, &mut Default::default()).unwrap_or(crate::model::Value::Null)
}
