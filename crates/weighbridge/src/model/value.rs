//! One metadata value, with the exact type that it was stored as.

use std::fmt;

use super::Array;
use super::name::with_stray_bytes_escaped;

/// A metadata value. Nothing is widened on reading, since llama.cpp refuses a key of the wrong
/// width. Two values are equal when type and bits are.
#[derive(Clone, Debug)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Value {
    U8(u8),
    I8(i8),
    U16(u16),
    I16(i16),
    U32(u32),
    I32(i32),
    U64(u64),
    I64(i64),
    /// Only zTensor has integers below `i64::MIN`.
    I128(i128),
    F32(f32),
    F64(f64),
    Bool(bool),
    /// Text as stored. It is nearly always UTF-8, but GGUF does not enforce that.
    String(Vec<u8>),
    /// Bytes that are not text.
    Bytes(Vec<u8>),
    /// Elements of one type.
    Array(Array),
    /// Elements of any types.
    List(Vec<Value>),
    /// Pairs of key and value, in order.
    Map(Vec<(Value, Value)>),
    Null,
}

/// The type of a [`Value`], or of an [`Array`]'s elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ValueType {
    U8,
    I8,
    U16,
    I16,
    U32,
    I32,
    U64,
    I64,
    I128,
    F32,
    F64,
    Bool,
    String,
    Bytes,
    Array,
    List,
    Map,
    Null,
}

impl ValueType {
    const NAMES: [(ValueType, &str); 18] = [
        (Self::U8, "u8"),
        (Self::I8, "i8"),
        (Self::U16, "u16"),
        (Self::I16, "i16"),
        (Self::U32, "u32"),
        (Self::I32, "i32"),
        (Self::U64, "u64"),
        (Self::I64, "i64"),
        (Self::I128, "i128"),
        (Self::F32, "f32"),
        (Self::F64, "f64"),
        (Self::Bool, "bool"),
        (Self::String, "string"),
        (Self::Bytes, "bytes"),
        (Self::Array, "array"),
        (Self::List, "list"),
        (Self::Map, "map"),
        (Self::Null, "null"),
    ];

    pub(crate) fn name(self) -> &'static str {
        Self::NAMES[self as usize].1
    }

    pub(crate) fn from_name(name: &str) -> Option<Self> {
        Self::NAMES.iter().find(|row| row.1 == name).map(|row| row.0)
    }

    /// The size of a number or a bool.
    pub(crate) fn width(self) -> Option<usize> {
        match self {
            Self::U8 | Self::I8 | Self::Bool => Some(1),
            Self::U16 | Self::I16 => Some(2),
            Self::U32 | Self::I32 | Self::F32 => Some(4),
            Self::U64 | Self::I64 | Self::F64 => Some(8),
            Self::I128 => Some(16),
            _ => None,
        }
    }
}

macro_rules! numbers {
    ($($variant:ident $number:ty),*) => {
        impl Value {
            /// Reads a number or a bool. `None` unless `bytes` is exactly one valid value.
            pub(crate) fn from_le_bytes(of: ValueType, bytes: &[u8]) -> Option<Value> {
                match (of, bytes) {
                    $((ValueType::$variant, _) => {
                        Some(Value::$variant(<$number>::from_le_bytes(bytes.try_into().ok()?)))
                    })*
                    (ValueType::Bool, [byte @ (0 | 1)]) => Some(Value::Bool(*byte == 1)),
                    _ => None,
                }
            }

            /// Appends a number or a bool. Any other value appends nothing.
            pub(crate) fn write_le_bytes(&self, out: &mut Vec<u8>) {
                match self {
                    $(Value::$variant(number) => out.extend(number.to_le_bytes()),)*
                    Value::Bool(flag) => out.push(u8::from(*flag)),
                    _ => {}
                }
            }

            pub(crate) fn value_type(&self) -> ValueType {
                match self {
                    $(Value::$variant(_) => ValueType::$variant,)*
                    Value::Bool(_) => ValueType::Bool,
                    Value::String(_) => ValueType::String,
                    Value::Bytes(_) => ValueType::Bytes,
                    Value::Array(_) => ValueType::Array,
                    Value::List(_) => ValueType::List,
                    Value::Map(_) => ValueType::Map,
                    Value::Null => ValueType::Null,
                }
            }
        }

        impl PartialEq for Value {
            fn eq(&self, other: &Self) -> bool {
                match (self, other) {
                    $((Value::$variant(a), Value::$variant(b)) => a.to_le_bytes() == b.to_le_bytes(),)*
                    (Value::Bool(a), Value::Bool(b)) => a == b,
                    (Value::String(a), Value::String(b)) | (Value::Bytes(a), Value::Bytes(b)) => a == b,
                    (Value::Array(a), Value::Array(b)) => a == b,
                    (Value::List(a), Value::List(b)) => a == b,
                    (Value::Map(a), Value::Map(b)) => a == b,
                    (Value::Null, Value::Null) => true,
                    _ => false,
                }
            }
        }

        $(impl From<$number> for Value {
            fn from(number: $number) -> Self {
                Value::$variant(number)
            }
        }

        impl FromIterator<$number> for Array {
            fn from_iter<I: IntoIterator<Item = $number>>(numbers: I) -> Self {
                Array::of(ValueType::$variant, numbers.into_iter().map(Value::$variant))
            }
        })*
    };
}

numbers!(U8 u8, I8 i8, U16 u16, I16 i16, U32 u32, I32 i32, U64 u64, I64 i64, I128 i128, F32 f32, F64 f64);

impl Eq for Value {}

impl Value {
    /// The stored type, such as `u32`, `string` or, for an array, `[f32]`.
    pub fn type_name(&self) -> String {
        match self {
            Value::Array(array) => format!("[{}]", array.element_type().name()),
            other => other.value_type().name().to_owned(),
        }
    }

    /// A string, if it is UTF-8.
    pub fn as_str(&self) -> Option<&str> {
        match self {
            Value::String(bytes) => str::from_utf8(bytes).ok(),
            _ => None,
        }
    }

    /// An integer of any width, if it fits.
    pub fn as_i64(&self) -> Option<i64> {
        self.as_integer()?.try_into().ok()
    }

    /// An integer of any width, if it is not negative.
    pub fn as_u64(&self) -> Option<u64> {
        self.as_integer()?.try_into().ok()
    }

    /// A float or an integer, as the nearest `f64`.
    pub fn as_f64(&self) -> Option<f64> {
        match *self {
            Value::F32(number) => Some(number.into()),
            Value::F64(number) => Some(number),
            _ => Some(self.as_integer()? as f64),
        }
    }

    /// A bool, or whether an integer is other than zero.
    pub fn as_bool(&self) -> Option<bool> {
        match *self {
            Value::Bool(flag) => Some(flag),
            _ => Some(self.as_integer()? != 0),
        }
    }

    /// An array of one element type.
    pub fn as_array(&self) -> Option<&Array> {
        match self {
            Value::Array(array) => Some(array),
            _ => None,
        }
    }

    pub(crate) fn as_integer(&self) -> Option<i128> {
        Some(match *self {
            Value::U8(number) => number.into(),
            Value::I8(number) => number.into(),
            Value::U16(number) => number.into(),
            Value::I16(number) => number.into(),
            Value::U32(number) => number.into(),
            Value::I32(number) => number.into(),
            Value::U64(number) => number.into(),
            Value::I64(number) => number.into(),
            Value::I128(number) => number,
            _ => return None,
        })
    }
}

impl From<bool> for Value {
    fn from(flag: bool) -> Self {
        Value::Bool(flag)
    }
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Value::String(text.into())
    }
}

impl From<String> for Value {
    fn from(text: String) -> Self {
        Value::String(text.into())
    }
}

impl From<Array> for Value {
    fn from(array: Array) -> Self {
        Value::Array(array)
    }
}

/// The whole value on one line, safe for a terminal. Strings are quoted.
impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fn list(
            f: &mut fmt::Formatter<'_>,
            [open, close]: [char; 2],
            items: impl Iterator<Item = impl fmt::Display>,
        ) -> fmt::Result {
            write!(f, "{open}")?;
            for (index, item) in items.enumerate() {
                write!(f, "{}{item}", if index == 0 { "" } else { ", " })?;
            }
            write!(f, "{close}")
        }
        match self {
            Value::F32(number) => write!(f, "{number:?}"),
            Value::F64(number) => write!(f, "{number:?}"),
            Value::Bool(flag) => write!(f, "{flag}"),
            Value::String(bytes) => {
                write!(f, "\"{}\"", crate::error::escape(&with_stray_bytes_escaped(bytes)))
            }
            Value::Bytes(bytes) => write!(f, "b\"{}\"", bytes.escape_ascii()),
            Value::Array(array) => list(f, ['[', ']'], array.iter()),
            Value::List(items) => list(f, ['[', ']'], items.iter()),
            Value::Map(pairs) => {
                list(f, ['{', '}'], pairs.iter().map(|(k, v)| format!("{k}: {v}")))
            }
            _ => match self.as_integer() {
                Some(number) => write!(f, "{number}"),
                None => f.write_str("null"),
            },
        }
    }
}
