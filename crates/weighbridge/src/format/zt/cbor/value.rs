//! Attribute values to and from the neutral [`Value`].
//!
//! CBOR has no widths. A number reads as the type that GGUF's writers would give it, so that most
//! of a GGUF's keys come back as they were and need no place in the envelope.

use super::{Cbor, FALSE, Item, MapBuilder, NULL, TAG, TRUE};
use crate::error::Result;
use crate::model::limits::KeyCount;
use crate::model::{Array, Value, ValueType};

/// `count` bounds the memory that all the attributes of a file take.
pub(crate) fn read_value(item: Item, count: &mut KeyCount) -> Result<Value> {
    count.add_values(1)?;
    Ok(if let Some(text) = item.text() {
        text.into()
    } else if let Some(number) = item.integer() {
        let types = [ValueType::U32, ValueType::I32, ValueType::U64, ValueType::I64];
        types.into_iter().find_map(|of| integer(of, number)).unwrap_or(Value::I128(number))
    } else if let Some(number) = item.float() {
        single(number).unwrap_or(Value::F64(number))
    } else if let Some(flag) = item.bool() {
        Value::Bool(flag)
    } else if let Some(bytes) = item.bytes() {
        Value::Bytes(bytes.to_vec())
    } else if let Some(items) = item.array() {
        match packed(items.clone(), count)? {
            Some(array) => array.into(),
            None => list(items, count)?,
        }
    } else if let Some(pairs) = item.map() {
        let pairs = pairs.map(|(k, v)| Ok((read_value(k, count)?, read_value(v, count)?)));
        Value::Map(pairs.collect::<Result<_>>()?)
    } else {
        Value::Null
    })
}

/// Text that is not UTF-8 becomes a byte string.
pub(crate) fn from_value(value: &Value) -> Cbor {
    match value {
        Value::F32(number) => Cbor::float((*number).into()),
        Value::F64(number) => Cbor::float(*number),
        Value::Bool(flag) => Cbor(vec![if *flag { TRUE } else { FALSE }]),
        Value::String(bytes) => value.as_str().map_or_else(|| Cbor::bytes(bytes), Cbor::text),
        Value::Bytes(bytes) => Cbor::bytes(bytes),
        Value::Array(array) => Cbor::array(array.iter().map(|item| from_value(&item))),
        Value::List(items) => Cbor::array(items.iter().map(from_value)),
        Value::Map(pairs) => {
            MapBuilder::from_iter(pairs.iter().map(|(k, v)| (from_value(k), from_value(v))))
                .finish()
        }
        // It would need a tag, which no reader of zTensor takes, and so neither does `Item::parse`.
        Value::I128(number) if !(-(1 << 64)..1 << 64).contains(number) => Cbor(vec![TAG << 5]),
        _ => value.as_integer().map_or_else(|| Cbor(vec![NULL]), Cbor::integer),
    }
}

fn integer(of: ValueType, number: i128) -> Option<Value> {
    match of {
        ValueType::U32 => number.try_into().ok().map(Value::U32),
        ValueType::I32 => number.try_into().ok().map(Value::I32),
        ValueType::U64 => number.try_into().ok().map(Value::U64),
        ValueType::I64 => number.try_into().ok().map(Value::I64),
        _ => None,
    }
}

fn single(number: f64) -> Option<Value> {
    let narrow = if number.is_nan() { f32::NAN } else { number as f32 };
    (number.is_nan() || f64::from(narrow) == number).then_some(Value::F32(narrow))
}

/// The items as an array of the first plain type that holds them all.
fn packed<'a>(
    items: impl Iterator<Item = Item<'a>> + Clone,
    count: &mut KeyCount,
) -> Result<Option<Array>> {
    use ValueType::{Bool, Bytes, F32, F64, I32, I64, String, U64};
    let convert = |of, item: Item| match of {
        String => item.text().map(Value::from),
        F32 => single(item.float()?),
        F64 => item.float().map(Value::F64),
        Bool => item.bool().map(Value::Bool),
        Bytes => item.bytes().map(|bytes| Value::Bytes(bytes.to_vec())),
        _ => integer(of, item.integer()?),
    };
    let len = items.clone().count() as u64;
    let holds_all = |&of: &ValueType| items.clone().all(|item| convert(of, item).is_some());
    let of = [String, I32, I64, U64, F32, F64, Bool, Bytes].into_iter().find(holds_all);
    let Some(of) = of.filter(|_| len > 0) else { return Ok(None) };
    count.add_elements(len)?;
    Ok(Some(Array::of(of, items.filter_map(|item| convert(of, item)))))
}

fn list<'a>(items: impl Iterator<Item = Item<'a>>, count: &mut KeyCount) -> Result<Value> {
    let values = items.map(|item| read_value(item, count)).collect::<Result<Vec<_>>>()?;
    if !values.is_empty() && values.iter().all(|value| value.as_array().is_some()) {
        return Ok(Array::of(ValueType::Array, values).into());
    }
    Ok(Value::List(values))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn values() -> impl Strategy<Value = Value> {
        let leaf = prop_oneof![
            any::<i64>().prop_map(Value::I64),
            any::<u64>().prop_map(Value::U64),
            (-(1_i128 << 64)..-(1 << 63)).prop_map(Value::I128),
            any::<i8>().prop_map(Value::I8),
            any::<u32>().prop_map(|bits| Value::F32(f32::from_bits(bits))),
            any::<u64>().prop_map(|bits| Value::F64(f64::from_bits(bits))),
            prop::collection::vec(any::<u8>(), 0..3).prop_map(Value::String),
            Just(Value::Null),
        ];
        leaf.prop_recursive(3, 24, 4, |inner| {
            prop_oneof![
                prop::collection::vec(inner.clone(), 0..4).prop_map(Value::List),
                prop::collection::vec((inner.clone(), inner), 0..4).prop_map(Value::Map),
            ]
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: prop::test_runner::RngSeed::Fixed(3),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn what_is_written_passes_the_checks_and_is_written_the_same_again(value in values()) {
            let written = from_value(&value);
            let read = read_value(Item::parse(written.as_bytes()).unwrap(), &mut KeyCount::default()).unwrap();
            prop_assert_eq!(from_value(&read), written);
        }
    }

    #[test]
    fn the_usual_gguf_types_come_back() {
        let arrays = [Array::from_iter([1, -3]), Array::from_iter([0.1_f32, -1e3])];
        for value in [7_u32.into(), 1e-5_f32.into(), Array::from_iter(arrays).into()] {
            let written = from_value(&value);
            assert_eq!(
                read_value(Item::parse(written.as_bytes()).unwrap(), &mut KeyCount::default())
                    .unwrap(),
                value
            );
        }
    }
}
