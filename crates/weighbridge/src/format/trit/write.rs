//! Laying out a file as the reference writer does: sorted by name, with padding before each tensor.

use std::cmp::Ordering;

use super::hash::UpstreamHash;
use super::{
    ALIGNMENT, CONFIG, DTYPES, MAGIC, MOST_CONFIG_BYTES, MOST_NAME_BYTES, MOST_TENSORS, NO_CONFIG,
    RANKS, VERSION,
};
use crate::error::{Error, Result};
use crate::format::{FileHash, Script, Step, WriteOptions};
use crate::model::{Fill, Layout, Model, Part, Tensor, Type, limits, planes};

/// Where the header holds the payload's hash.
const HASH_OFFSET: u64 = 12;

pub(super) fn by_name(a: &Tensor, b: &Tensor) -> Ordering {
    a.name().cmp(b.name())
}

pub(super) fn check_tensor(tensor: &Tensor) -> Result<()> {
    let is_ternary = tensor.layout == Layout::BitPlanes;
    let is_dense = tensor.is_plain() && matches!(tensor.dtype, Type::F32 | Type::BF16);
    let (rule, limit) = if !is_ternary && !is_dense {
        ("trit.dtype", &*format!("holds ternary, f32 and bf16 tensors, not {}", tensor.storage()))
    } else if !(1..=MOST_NAME_BYTES).contains(&tensor.name.len()) {
        ("trit.name_length", "holds names of 1 to 1024 bytes")
    } else if !tensor.name.is_utf8() {
        ("trit.name_utf8", "holds names in UTF-8")
    } else if !RANKS.contains(&tensor.shape.len()) {
        ("trit.rank", "holds tensors of 1 to 4 axes")
    } else if tensor.shape.iter().any(|&axis| u32::try_from(axis).is_err()) {
        ("trit.axis", "holds axes shorter than 2^32")
    } else if is_ternary && tensor.shape.len() != 2 {
        ("trit.ternary_rank", "holds ternary tensors of 2 axes")
    } else if is_ternary && tensor.row_len() == 0 {
        ("trit.ternary_columns", "holds no ternary tensor without columns")
    } else if !tensor.attributes.is_empty() {
        ("trit.attributes", "has no place for its attributes")
    } else {
        return Ok(());
    };
    Err(Error::refused(rule, format!(".trit {limit}")))
}

pub(super) fn script(model: &Model, options: &WriteOptions) -> Result<Script> {
    if options.alignment.is_some_and(|alignment| alignment != ALIGNMENT) {
        let error = Error::invalid(format!(".trit always aligns to {ALIGNMENT} bytes"));
        return Err(error.about_option("align"));
    }
    let mut tensors = Vec::from_iter(model.tensors());
    if tensors.len() > MOST_TENSORS {
        let message = format!(".trit holds at most {MOST_TENSORS} tensors");
        return Err(Error::refused("trit.tensor_count", message));
    }
    tensors.sort_by(|a, b| by_name(a, b));

    let config = config(model)?;
    let mut header = [MAGIC, VERSION.to_le_bytes(), [0; 4]].concat();
    header.extend(0_u64.to_le_bytes());
    header.extend((config.len() as u32).to_le_bytes());
    header.extend(config);
    header.extend((tensors.len() as u32).to_le_bytes());

    let (mut script, mut payload) = (Script::default(), Vec::new());
    script.push(Step::Bytes(header));
    let mut end = 0_u64;
    for tensor in tensors {
        let is_ternary = tensor.layout == Layout::BitPlanes;
        let data = if is_ternary { planes::checked(tensor)? } else { tensor.data()?.clone() };
        let offset = end.checked_next_multiple_of(ALIGNMENT).unwrap_or(u64::MAX);
        end = offset.checked_add(data.len).ok_or_else(|| {
            Error::over_limit("trit.overflow", "the tensors are too large for one file")
        })?;
        script.push(Step::Bytes(record_before_scale(tensor)));
        script.push(match is_ternary {
            true => Step::Part(Part::computed(Type::F32, 4, CheckedScale(tensor.clone()))),
            false => Step::Bytes(1_f32.to_le_bytes().into()),
        });
        let no_flags = [0; 4];
        script.push(Step::Bytes(
            [&no_flags[..], &offset.to_le_bytes(), &data.len.to_le_bytes()].concat(),
        ));
        payload.push(data);
    }
    limits::HEADER.check(script.len())?;
    script.align(ALIGNMENT);
    let start = || Box::new(UpstreamHash::EMPTY) as _;
    script.hash = Some(FileHash::Field { at: HASH_OFFSET, from: script.len(), start });
    for data in payload {
        script.align(ALIGNMENT);
        script.push(Step::Part(data));
    }
    Ok(script)
}

/// Byte for byte, unless it was saved as UTF-16.
fn config(model: &Model) -> Result<Vec<u8>> {
    let Some(file) = model.side_file(CONFIG) else { return Ok(NO_CONFIG.into()) };
    let config = String::from_utf8(file.read()?).or_else(|_| file.text())?;
    if config.len() as u64 > MOST_CONFIG_BYTES {
        let message = format!(".trit holds a config of at most {MOST_CONFIG_BYTES} bytes");
        return Err(Error::refused("trit.config_length", message).in_file(CONFIG));
    }
    Ok(config.into())
}

fn record_before_scale(tensor: &Tensor) -> Vec<u8> {
    let dtype = DTYPES.iter().position(|&dtype| dtype == tensor.dtype).expect("it was checked");
    let mut record = Vec::from((tensor.name.len() as u16).to_le_bytes());
    record.extend(tensor.name.bytes());
    record.extend([dtype as u8, tensor.shape.len() as u8, 0, 0]);
    record.extend(tensor.shape.iter().flat_map(|&axis| (axis as u32).to_le_bytes()));
    record
}

/// A scale may still have to be computed, so it is a part of its own within the header.
struct CheckedScale(Tensor);

impl Fill for CheckedScale {
    fn granule(&self) -> usize {
        4
    }

    fn fill(&self, _: u64, out: &mut [u8]) -> Result<()> {
        out.copy_from_slice(&planes::scale(&self.0)?.to_le_bytes());
        Ok(())
    }
}
