//! The KV section.

use super::wire::{Fields, Put};
use crate::error::{Error, Result, require};
use crate::model::limits::{self, KeyCount};
use crate::model::{Array, Metadata, Value, ValueType};

const ARRAY: u8 = 7;
/// In the order of their tags, from 1.
const SCALARS: [ValueType; 6] = [
    ValueType::String,
    ValueType::I64,
    ValueType::U64,
    ValueType::F64,
    ValueType::Bool,
    ValueType::Bytes,
];

pub(super) fn parse(bytes: &[u8]) -> Result<Metadata> {
    let (mut fields, mut metadata) = (Fields::new(bytes, "hurray.kv_length"), Metadata::new());
    let mut key_count = KeyCount::default();
    for _ in 0..fields.get::<u32>()? {
        key_count.add_values(1)?;
        let key = fields.name("hurray.kv_key")?;
        let value = value(&mut fields, &mut key_count).map_err(|error| error.at_key(key))?;
        if metadata.insert(key.into(), value).is_some() {
            return Err(Error::malformed("hurray.kv_duplicate", "it appears twice").at_key(key));
        }
    }
    fields.finish()?;
    Ok(metadata)
}

fn scalar_type(tag: u8) -> Result<ValueType> {
    let found = SCALARS.get(usize::from(tag).wrapping_sub(1)).copied();
    found.ok_or_else(|| {
        Error::malformed("hurray.kv_type", format!("no value has tag {tag:#04x} here"))
    })
}

fn bad_bool() -> Error {
    Error::malformed("hurray.kv_value", "a bool is neither 0 nor 1")
}

fn value(fields: &mut Fields, key_count: &mut KeyCount) -> Result<Value> {
    let tag = fields.get()?;
    if tag != ARRAY {
        return scalar(fields, scalar_type(tag)?);
    }
    let (element, count) = (scalar_type(fields.get()?)?, fields.get::<u32>()? as usize);
    if let Some(width) = element.width() {
        let bytes = fields.take(count.saturating_mul(width))?;
        key_count.add_elements(count as u64)?;
        return Array::from_le_bytes(element, bytes.to_vec())
            .map(Value::Array)
            .ok_or_else(bad_bool);
    }
    let mut fault = Ok(());
    let mut next = || key_count.add_elements(1).and_then(|()| scalar(fields, element));
    let items = (0..count).map_while(|_| next().map_err(|error| fault = Err(error)).ok());
    let array = Array::of(element, items);
    fault.map(|()| array.into())
}

fn scalar(fields: &mut Fields, of: ValueType) -> Result<Value> {
    match of.width() {
        Some(width) => Value::from_le_bytes(of, fields.take(width)?).ok_or_else(bad_bool),
        None if of == ValueType::Bytes => Ok(Value::Bytes(fields.counted()?.to_vec())),
        None => {
            let text = fields.counted()?;
            require(str::from_utf8(text).is_ok(), "hurray.kv_value", "a string is not UTF-8")?;
            Ok(Value::String(text.to_vec()))
        }
    }
}

fn widened_type(of: ValueType) -> Option<ValueType> {
    use ValueType::{F32, F64, I8, I16, I32, I64, U8, U16, U32, U64};
    match of {
        I8 | I16 | I32 => Some(I64),
        U8 | U16 | U32 => Some(U64),
        F32 => Some(F64),
        _ => SCALARS.contains(&of).then_some(of),
    }
}

/// The value with its numbers widened to 64 bits, if the section can hold it.
pub(super) fn stored(value: &Value) -> Option<Value> {
    match value {
        Value::Array(items) => match widened_type(items.element_type())? {
            element if element.width().is_some() && element == items.element_type() => {
                Some(value.clone())
            }
            element => Array::try_of(element, items.iter().map(|v| stored(&v))).map(Value::Array),
        },
        Value::List(items) => {
            let element = widened_type(items.first()?.value_type())?;
            let alike = |item| stored(item).filter(|item| item.value_type() == element);
            Array::try_of(element, items.iter().map(alike)).map(Value::Array)
        }
        _ => match widened_type(value.value_type())? {
            ValueType::I64 => value.as_i64().map(Value::I64),
            ValueType::U64 => value.as_u64().map(Value::U64),
            ValueType::F64 => value.as_f64().map(Value::F64),
            ValueType::String => value.as_str().map(Value::from),
            _ => Some(value.clone()),
        },
    }
}

pub(super) fn encode(metadata: &Metadata) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    bytes.put(metadata.len() as u32);
    for (key, value) in metadata.iter() {
        let unfit = || Error::refused("hurray.kv_type", "Hurray has no such value").at_key(key);
        let tag = |of| SCALARS.iter().position(|&scalar| scalar == of).map(|at| at as u8 + 1);
        bytes.put_name(key);
        match stored(value).ok_or_else(unfit)? {
            Value::Array(items) => {
                let element = tag(items.element_type()).ok_or_else(unfit)?;
                bytes.put(ARRAY).put(element).put(items.len() as u32);
                items.iter().for_each(|item| put_scalar(&mut bytes, &item));
            }
            scalar => put_scalar(bytes.put(tag(scalar.value_type()).ok_or_else(unfit)?), &scalar),
        }
    }
    // No count or length within the section can have overflowed if it is this short.
    limits::HEADER.check(bytes.len() as u64).map(|()| bytes)
}

fn put_scalar(bytes: &mut Vec<u8>, value: &Value) {
    match value {
        Value::String(item) | Value::Bytes(item) => _ = bytes.put(item.len() as u32).put_all(item),
        number => number.write_le_bytes(bytes),
    }
}
