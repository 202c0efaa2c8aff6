//! Storage types and the logical types over them (§4, appendix A).

use super::manifest::schema;
use crate::error::Result;
use crate::model::Type;

const STORAGE: [(&str, Type); 12] = [
    ("bf16", Type::BF16),
    ("f16", Type::F16),
    ("f32", Type::F32),
    ("f64", Type::F64),
    ("u8", Type::U8),
    ("u16", Type::U16),
    ("u32", Type::U32),
    ("u64", Type::U64),
    ("i8", Type::I8),
    ("i16", Type::I16),
    ("i32", Type::I32),
    ("i64", Type::I64),
];

/// The name, the storage type that it requires, and what it is.
const LOGICAL: [(&str, &str, Type); 9] = [
    ("bool", "u8", Type::BOOL),
    ("f8_e4m3fn", "u8", Type::F8_E4M3),
    ("f8_e5m2", "u8", Type::F8_E5M2),
    ("f8_e4m3fnuz", "u8", Type::F8_E4M3FNUZ),
    ("f8_e5m2fnuz", "u8", Type::F8_E5M2FNUZ),
    ("f8_e8m0", "u8", Type::F8_E8M0),
    ("f4_e2m1", "u8", Type::F4_E2M1),
    ("complex64", "f32", Type::C64),
    ("complex128", "f64", Type::C128),
];

/// A part's `dtype` and `type` fields.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct PartType<'a> {
    pub(super) storage: &'static str,
    pub(super) logical: Option<&'a str>,
    /// Opaque if the logical type is not registered.
    pub(super) neutral: Type,
}

impl<'a> PartType<'a> {
    pub(super) fn parse(storage: &str, logical: Option<&'a str>) -> Result<Self> {
        let &(storage, plain) = STORAGE
            .iter()
            .find(|row| row.0 == storage)
            .ok_or_else(|| schema(format!("there is no storage type '{storage}'")))?;
        let neutral = match logical.map(|name| LOGICAL.iter().find(|row| row.0 == name)) {
            None => plain,
            Some(None) => Type::opaque(plain.bits().unwrap_or(8)),
            Some(Some(&(_, required, dtype))) if required == storage => dtype,
            Some(Some((name, required, _))) => {
                return Err(schema(format!("{name} is stored as {required}, not as {storage}")));
            }
        };
        Ok(Self { storage, logical, neutral })
    }

    /// `None` if the format has no such type.
    pub(super) fn of(dtype: Type) -> Option<Self> {
        let plain = STORAGE.iter().find(|row| row.1 == dtype).map(|row| (row.0, None));
        let logical = || LOGICAL.iter().find(|row| row.2 == dtype).map(|row| (row.1, Some(row.0)));
        let (storage, logical) = plain.or_else(logical)?;
        Some(Self { storage, logical, neutral: dtype })
    }
}
