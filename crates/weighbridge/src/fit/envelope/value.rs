//! Metadata as JSON, exactly. What JSON cannot hold, such as a NaN's bits, goes as base64.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::{Value as Json, json};

use crate::model::{Array, Metadata, Name, Value, ValueType};

/// Bytes, serialized as base64.
pub(super) struct Blob(pub(super) Vec<u8>);

impl Serialize for Blob {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&BASE64_STANDARD.encode(&self.0))
    }
}

impl<'de> Deserialize<'de> for Blob {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        BASE64_STANDARD
            .decode(String::deserialize(deserializer)?)
            .map(Self)
            .map_err(serde::de::Error::custom)
    }
}

/// A key with its type. Without a value, the file holds the key natively in a looser type.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Entry {
    pub(super) name: Json,
    #[serde(rename = "type")]
    type_name: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    value: Option<Json>,
}

impl Entry {
    pub(super) fn whole(key: &Name, value: &Value) -> Self {
        Self { value: Some(encode(value)), ..Self::type_of(key, value) }
    }

    pub(super) fn type_of(key: &Name, value: &Value) -> Self {
        Self { name: encode_text(key.stored()), type_name: value.type_name(), value: None }
    }

    /// Puts the key back. One that another tool has set since stays as it is. `None` if the entry
    /// makes no sense.
    pub(super) fn restore(&self, metadata: &mut Metadata) -> Option<()> {
        let key = decode_name(&self.name)?;
        let value = match (&self.value, metadata.get(&key)) {
            (Some(json), None) => Some(decode(&self.type_name, json)?),
            (None, Some(native)) => narrow(native, &self.type_name),
            _ => None,
        };
        if let Some(value) = value {
            metadata.insert(key, value);
        }
        Some(())
    }
}

pub(super) fn entries(metadata: &Metadata) -> Vec<Entry> {
    metadata.entries().map(|(key, value)| Entry::whole(key, value)).collect()
}

pub(super) fn restore_all(entries: &[Entry], metadata: &mut Metadata) -> Option<()> {
    entries.iter().try_for_each(|entry| entry.restore(metadata))
}

/// The value of type `type_name` that a format widened to `native`.
pub(super) fn narrow(native: &Value, type_name: &str) -> Option<Value> {
    let Some(element) = element_type(type_name) else {
        return narrow_one(native, ValueType::from_name(type_name)?);
    };
    let array = match native {
        Value::Array(array) => {
            Array::try_of(element, array.iter().map(|v| narrow_one(&v, element)))
        }
        Value::List(items) => Array::try_of(element, items.iter().map(|v| narrow_one(v, element))),
        _ => None,
    };
    array.map(Value::Array)
}

fn narrow_one(native: &Value, to: ValueType) -> Option<Value> {
    match (native, to) {
        _ if native.value_type() == to => Some(native.clone()),
        (Value::F64(number), ValueType::F32) => Some(Value::F32(*number as f32)),
        (Value::F32(number), ValueType::F64) => Some(Value::F64((*number).into())),
        (Value::Bytes(bytes), ValueType::String) => Some(Value::String(bytes.clone())),
        (Value::Array(array), ValueType::List) => Some(Value::List(array.iter().collect())),
        _ => {
            let number = native.as_integer()?;
            let narrowed = Value::from_le_bytes(to, &number.to_le_bytes()[..to.width()?])?;
            (narrowed.as_integer() == Some(number)).then_some(narrowed)
        }
    }
}

fn element_type(type_name: &str) -> Option<ValueType> {
    ValueType::from_name(type_name.strip_prefix('[')?.strip_suffix(']')?)
}

fn encode(value: &Value) -> Json {
    let typed = |item: &Value| json!([item.type_name(), encode(item)]);
    match value {
        Value::Bool(flag) => json!(flag),
        Value::Null => json!({}),
        Value::String(bytes) => encode_text(bytes),
        Value::Bytes(bytes) => encode_bytes(bytes),
        Value::Array(array) => match (array.le_bytes(), array.strings()) {
            (Some(bytes), _) => encode_bytes(bytes),
            (_, Some(strings)) => strings.map(encode_text).collect(),
            _ => array.iter().map(|item| typed(&item)).collect(),
        },
        Value::List(items) => items.iter().map(typed).collect(),
        Value::Map(pairs) => {
            pairs.iter().flat_map(|(key, value)| [typed(key), typed(value)]).collect()
        }
        number => {
            let integer = number.as_i64().map(Json::from).or(number.as_u64().map(Json::from));
            let finite = number.as_f64().filter(|number| number.is_finite()).map(Json::from);
            integer.or(finite.filter(|_| number.as_integer().is_none())).unwrap_or_else(|| {
                let mut bytes = Vec::new();
                number.write_le_bytes(&mut bytes);
                encode_bytes(&bytes)
            })
        }
    }
}

fn decode(type_name: &str, json: &Json) -> Option<Value> {
    let typed_items = || -> Option<Vec<Value>> {
        json.as_array()?.iter().map(|pair| decode(pair.get(0)?.as_str()?, pair.get(1)?)).collect()
    };
    if let Some(element) = element_type(type_name) {
        let items = match element {
            _ if element.width().is_some() => {
                return Array::from_le_bytes(element, decode_bytes(json)?).map(Value::Array);
            }
            ValueType::String | ValueType::Bytes => {
                json.as_array()?.iter().map(|item| decode(element.name(), item)).collect()
            }
            _ => typed_items(),
        }?;
        let are_alike = items.iter().all(|item| item.value_type() == element);
        return are_alike.then(|| Array::of(element, items).into());
    }
    match (ValueType::from_name(type_name)?, json) {
        (ValueType::Null, _) => Some(Value::Null),
        (ValueType::Bool, Json::Bool(flag)) => Some(Value::Bool(*flag)),
        (ValueType::String, _) => decode_bytes(json).map(Value::String),
        (ValueType::Bytes, _) => decode_bytes(json).map(Value::Bytes),
        (ValueType::List, _) => typed_items().map(Value::List),
        (ValueType::Map, _) => {
            let items = typed_items().filter(|items| items.len().is_multiple_of(2))?;
            Some(Value::Map(
                items.chunks(2).map(|pair| (pair[0].clone(), pair[1].clone())).collect(),
            ))
        }
        (of @ (ValueType::F32 | ValueType::F64), Json::Number(number)) => {
            narrow_one(&Value::F64(number.as_f64()?), of)
        }
        (of, Json::Number(number)) => {
            narrow_one(&number.as_i64().map(Value::I64).or(number.as_u64().map(Value::U64))?, of)
        }
        (of, _) => Value::from_le_bytes(of, &decode_bytes(json)?),
    }
}

pub(super) fn encode_text(bytes: &[u8]) -> Json {
    str::from_utf8(bytes).map_or_else(|_| encode_bytes(bytes), Json::from)
}

pub(super) fn decode_name(json: &Json) -> Option<Name> {
    Some(Name::from_bytes(&decode_bytes(json)?))
}

fn encode_bytes(bytes: &[u8]) -> Json {
    json!({"base64": BASE64_STANDARD.encode(bytes)})
}

fn decode_bytes(json: &Json) -> Option<Vec<u8>> {
    match json {
        Json::String(text) => Some(text.as_bytes().into()),
        _ => BASE64_STANDARD.decode(json.get("base64")?.as_str()?).ok(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kind_of_value_comes_back_exactly() {
        let nested = Array::from_iter([Array::from_iter([1_u8]), Array::from_iter(["a", ""])]);
        let values = [
            Value::U64(u64::MAX),
            Value::I64(i64::MIN),
            Value::I8(-1),
            Value::I128(-(1 << 64) + 1),
            Value::F32(1e-5),
            Value::F32(-0.0),
            Value::F32(f32::from_bits(0xffc0_1234)),
            Value::F64(5e-324),
            Value::F64(f64::NEG_INFINITY),
            Value::String(b"\xff\0".into()),
            Value::Bytes(b"text".into()),
            Value::Null,
            Array::from_iter([0.5_f32, f32::NAN]).into(),
            Array::from_iter([true; 0]).into(),
            Array::of(ValueType::Bytes, [Value::Bytes(b"a".into())]).into(),
            nested.into(),
            Value::Map(vec![(Value::U8(1), Value::List(vec![Value::Null, false.into()]))]),
        ];
        for value in values {
            let text =
                serde_json::to_string(&Entry::whole(&Name::from_bytes(b"k\xfe"), &value)).unwrap();
            let mut metadata = Metadata::new();
            serde_json::from_str::<Entry>(&text).unwrap().restore(&mut metadata).unwrap();
            let (key, restored) = metadata.entries().next().unwrap();
            assert_eq!((key.stored(), restored), (&b"k\xfe"[..], &value), "{text}");
        }
    }

    #[test]
    fn narrowing_never_wraps_an_integer() {
        assert_eq!(narrow(&Value::I64(255), "u8"), Some(Value::U8(255)));
        assert_eq!(narrow(&Value::I64(255), "i8"), None);
        assert_eq!(narrow(&Value::I64(-1), "u64"), None);
        assert_eq!(narrow(&Value::I64(1), "f32"), None);
    }
}
