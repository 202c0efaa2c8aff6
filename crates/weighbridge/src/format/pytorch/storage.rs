//! Storages: the flat buffers that tensors are views of, and PyTorch's names for their types.

use std::collections::HashMap;

use super::pickle::{Item, Kind, Pickle};
use crate::error::{Error, Result};
use crate::model::{Part, Type};

/// The name of each type, and of its storage class. Newer types have none.
#[rustfmt::skip]
const TYPES: &[(&str, &str, Type)] = &[
    ("float64", "Double", Type::F64), ("float32", "Float", Type::F32),
    ("float16", "Half", Type::F16), ("bfloat16", "BFloat16", Type::BF16),
    ("int64", "Long", Type::I64), ("int32", "Int", Type::I32), ("int16", "Short", Type::I16),
    ("int8", "Char", Type::I8), ("uint8", "Byte", Type::U8), ("bool", "Bool", Type::BOOL),
    ("complex64", "ComplexFloat", Type::C64), ("complex128", "ComplexDouble", Type::C128),
    ("uint16", "", Type::U16), ("uint32", "", Type::U32), ("uint64", "", Type::U64),
    ("float8_e4m3fn", "", Type::F8_E4M3), ("float8_e5m2", "", Type::F8_E5M2),
    ("float8_e4m3fnuz", "", Type::F8_E4M3FNUZ), ("float8_e5m2fnuz", "", Type::F8_E5M2FNUZ),
    ("float8_e8m0fnu", "", Type::F8_E8M0), ("float4_e2m1fn_x2", "", Type::F4_E2M1),
];

/// The type that a global such as `torch.float32` names.
pub(super) fn element_type(global: &str) -> Option<Type> {
    let name = global.strip_prefix("torch.")?;
    TYPES.iter().find(|row| row.0 == name).map(|row| row.2)
}

/// The bytes of one of PyTorch's elements, which holds two 4-bit floats.
pub(super) fn element_len(dtype: Type) -> u64 {
    dtype.block().map_or(1, |block| block.bytes as u64)
}

/// The bytes of each storage, by its key.
pub(super) type Storages = HashMap<String, Part>;

/// A pickle's reference to a storage.
pub(super) struct Reference<'a> {
    pub(super) key: &'a str,
    pub(super) dtype: Type,
    /// Its elements are codes, which need a scale that only a quantized tensor has.
    pub(super) is_quantized: bool,
    /// The bytes of the whole storage.
    pub(super) len: u64,
    /// Old files can mean a range of it: the start and the length, in bytes.
    pub(super) range: (u64, u64),
}

impl<'a> Reference<'a> {
    /// `None` for anything else, or a storage of an unknown class.
    pub(super) fn of(pickle: &'a Pickle, kind: &Kind) -> Option<Self> {
        let &Kind::Persistent(id) = kind else { return None };
        let &[tag, class, key, _device, count, ref view @ ..] = pickle.sequence(id)? else {
            return None;
        };
        (pickle.text(tag)? == "storage").then_some(())?;
        let class = pickle.global(class)?.strip_prefix("torch.")?.strip_suffix("Storage")?;
        let class = class.rsplit('.').next()?;
        let dtype = match class {
            "Untyped" | "_Untyped" | "QInt8" | "QUInt8" | "QUInt4x2" | "QUInt2x4" => Type::U8,
            "QInt32" => Type::I32,
            _ => TYPES.iter().find(|row| row.1 == class && !class.is_empty())?.2,
        };
        let bytes = |count| natural(count)?.checked_mul(element_len(dtype));
        let len = bytes(count)?;
        let range = match *view {
            [] | [Item::None] => (0, len),
            [view] => match *pickle.sequence(view)? {
                [_key, start, count] => (bytes(start)?, bytes(count)?),
                _ => return None,
            },
            _ => return None,
        };
        (range.0.checked_add(range.1)? <= len).then_some(())?;
        let is_quantized = class.starts_with('Q');
        Some(Self { key: pickle.text(key)?, dtype, is_quantized, len, range })
    }

    /// The whole storage.
    pub(super) fn find<'s>(&self, storages: &'s Storages) -> Result<&'s Part> {
        let Self { key, len, .. } = *self;
        let message = match storages.get(key) {
            Some(part) if part.len == len => return Ok(part),
            Some(part) => format!("storage '{key}' has {} bytes, not {len}", part.len),
            None => format!("storage '{key}' is not in the file"),
        };
        Err(Error::malformed("pytorch.storage", message))
    }
}

pub(super) fn natural(item: Item) -> Option<u64> {
    if let Item::Int(value) = item { value.try_into().ok() } else { None }
}
