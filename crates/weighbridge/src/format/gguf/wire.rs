//! GGUF's numbers for value types and tensor types.

use crate::model::{Type, Value, ValueType};

/// By wire number.
const VALUE_TYPES: [ValueType; 13] = [
    ValueType::U8,
    ValueType::I8,
    ValueType::U16,
    ValueType::I16,
    ValueType::U32,
    ValueType::I32,
    ValueType::F32,
    ValueType::Bool,
    ValueType::String,
    ValueType::Array,
    ValueType::U64,
    ValueType::I64,
    ValueType::F64,
];

/// ggml and Fucina gave this number to blocks of different sizes.
pub(super) const SHARED_NUMBER: u32 = 42;
/// Fucina's folded planes had this number before ggml gave it to `f8_e4m3`.
pub(super) const FP8_NUMBER: u32 = 43;

#[rustfmt::skip]
const TENSOR_TYPES: &[(u32, Type)] = &[
    (0, Type::F32), (1, Type::F16), (2, Type::Q4_0), (3, Type::Q4_1), (6, Type::Q5_0),
    (7, Type::Q5_1), (8, Type::Q8_0), (9, Type::Q8_1), (10, Type::Q2_K), (11, Type::Q3_K),
    (12, Type::Q4_K), (13, Type::Q5_K), (14, Type::Q6_K), (15, Type::Q8_K), (16, Type::IQ2_XXS),
    (17, Type::IQ2_XS), (18, Type::IQ3_XXS), (19, Type::IQ1_S), (20, Type::IQ4_NL),
    (21, Type::IQ3_S), (22, Type::IQ2_S), (23, Type::IQ4_XS), (24, Type::I8), (25, Type::I16),
    (26, Type::I32), (27, Type::I64), (28, Type::F64), (29, Type::IQ1_M), (30, Type::BF16),
    (34, Type::TQ1_0), (35, Type::TQ2_0), (39, Type::MXFP4), (40, Type::NVFP4), (41, Type::Q1_0),
    (SHARED_NUMBER, Type::Q2_0), (SHARED_NUMBER, Type::Q2_0_128),
    (FP8_NUMBER, Type::F8_E4M3), (FP8_NUMBER, Type::TQ2_0_FX4),
];

pub(super) fn value_type(number: u32) -> Option<ValueType> {
    VALUE_TYPES.get(number as usize).copied()
}

pub(super) fn value_type_number(of: ValueType) -> Option<u32> {
    VALUE_TYPES.iter().position(|&known| known == of).map(|number| number as u32)
}

pub(super) fn tensor_type(number: u32) -> Type {
    let known = TENSOR_TYPES.iter().find(|row| row.0 == number);
    known.map_or(Type::unknown_ggml(number), |row| row.1)
}

pub(super) fn tensor_type_number(dtype: Type) -> Option<u32> {
    let known = TENSOR_TYPES.iter().find(|row| row.1 == dtype);
    known.map(|row| row.0).or(dtype.unknown_ggml_number())
}

/// Whether GGUF has a wire form for `value` within `levels` of arrays.
pub(super) fn holds(value: &Value, levels: usize) -> bool {
    match value {
        Value::Array(_) if levels == 0 => false,
        Value::Array(array) if array.element_type() == ValueType::Array => {
            array.iter().all(|item| holds(&item, levels - 1))
        }
        Value::Array(array) => value_type_number(array.element_type()).is_some(),
        other => value_type_number(other.value_type()).is_some(),
    }
}
