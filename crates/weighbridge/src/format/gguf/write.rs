//! Laying out a GGUF file as ggml does: every tensor is padded, the last one too, and each offset
//! is the running total, since llama.cpp refuses any other.

use std::collections::HashMap;

use super::{ALIGNMENT_KEY, MAGIC, alignment, wire};
use crate::error::{Error, Result};
use crate::format::{Script, Step, WriteOptions};
use crate::model::{Model, Tensor, Type, Value, ValueType, limits};

const VERSION: u32 = 3;

pub(super) fn script(model: &Model, options: &WriteOptions) -> Result<Script> {
    let mut metadata = model.metadata.clone();
    if let Some(bytes) = options.alignment {
        metadata.set(ALIGNMENT_KEY, u32::try_from(bytes).unwrap_or(u32::MAX));
    }
    let alignment = alignment(metadata.get(ALIGNMENT_KEY))?;
    if metadata.get(ALIGNMENT_KEY).is_some_and(|value| value.value_type() != ValueType::U32) {
        return Err(Error::refused(
            "gguf.alignment",
            "llama.cpp reads the alignment only as a u32",
        )
        .at_key(ALIGNMENT_KEY)
        .with_option("to store it as one", "align", alignment));
    }

    check_one_type_for_each_number(model)?;

    let mut header = Header(MAGIC.to_vec());
    header.u32(VERSION);
    header.u64(model.tensors().len() as u64);
    header.u64(metadata.len() as u64);
    for (key, value) in metadata.entries() {
        header.string(key.stored());
        header.value_type(value.value_type());
        header.value(value);
    }
    let mut offset = 0_u64;
    for tensor in model.tensors() {
        header.string(tensor.name.stored());
        header.u32(tensor.shape.len() as u32);
        tensor.shape.iter().rev().for_each(|&axis| header.u64(axis));
        header.u32(wire::tensor_type_number(tensor.dtype).expect("the tensor was checked"));
        header.u64(offset);
        let end = offset.checked_add(tensor.byte_len());
        offset = end.and_then(|end| end.checked_next_multiple_of(alignment)).ok_or_else(|| {
            Error::over_limit("gguf.size", "the file would pass 2^64 bytes").in_tensor(&tensor.name)
        })?;
    }

    limits::GGUF_HEADER.check(header.0.len() as u64)?;
    check_type_shows(model, alignment)?;

    let mut script = Script::default();
    script.push(Step::Bytes(header.0));
    script.align(alignment);
    for tensor in model.tensors() {
        script.push(Step::Part(tensor.data()?.clone()));
        script.align(alignment);
    }
    Ok(script)
}

/// A reader gives a number one meaning in a file, and would decode the other type as that one.
fn check_one_type_for_each_number(model: &Model) -> Result<()> {
    let mut meanings = HashMap::new();
    for Tensor { name, dtype, .. } in model.tensors() {
        let first = *meanings.entry(wire::tensor_type_number(*dtype)).or_insert(dtype);
        if first != dtype {
            let message = format!("GGUF cannot tell its {dtype} from the {first} of other tensors");
            return Err(Error::refused("gguf.type", message)
                .with_hint("give them one type, or write another format")
                .in_tensor(name));
        }
    }
    Ok(())
}

/// Refuses padding that gives every tensor of a `q2_0` type the extent that the other would have.
fn check_type_shows(model: &Model, alignment: u64) -> Result<()> {
    const TYPES: [Type; 2] = [Type::Q2_0, Type::Q2_0_128];
    let is_ambiguous = |tensor: &Tensor| {
        let padded = |dtype| {
            Tensor::dense_byte_len(dtype, &tensor.shape).ok()?.checked_next_multiple_of(alignment)
        };
        padded(TYPES[0]) == padded(TYPES[1])
    };
    let mut tensors = model.tensors().iter().filter(|t| TYPES.contains(&t.dtype)).peekable();
    let Some(&first) = tensors.peek() else { return Ok(()) };
    if !tensors.all(is_ambiguous) {
        return Ok(());
    }
    let message = format!(
        "the {} tensors of its file are so small that padding would hide their type, and no \
         reader could decode them",
        first.dtype
    );
    Err(Error::refused("gguf.hidden_type", message).in_tensor(&first.name).with_option(
        "for less padding",
        "align",
        2,
    ))
}

struct Header(Vec<u8>);

impl Header {
    fn u32(&mut self, number: u32) {
        self.0.extend(number.to_le_bytes());
    }

    fn u64(&mut self, number: u64) {
        self.0.extend(number.to_le_bytes());
    }

    fn string(&mut self, bytes: &[u8]) {
        self.u64(bytes.len() as u64);
        self.0.extend_from_slice(bytes);
    }

    fn value_type(&mut self, of: ValueType) {
        self.u32(wire::value_type_number(of).expect("the value was checked"));
    }

    fn value(&mut self, value: &Value) {
        match value {
            Value::String(bytes) => self.string(bytes),
            Value::Array(array) => {
                self.value_type(array.element_type());
                self.u64(array.len() as u64);
                if let Some(bytes) = array.le_bytes() {
                    self.0.extend_from_slice(bytes);
                } else if let Some(strings) = array.strings() {
                    strings.for_each(|string| self.string(string));
                } else {
                    array.iter().for_each(|item| self.value(&item));
                }
            }
            number => number.write_le_bytes(&mut self.0),
        }
    }
}
