//! `.trit` version 1: a config, a table, and a payload of ternary bit planes and dense tensors.
//!
//! Section and check numbers are those of the format's specification. Version 0 is only named here;
//! its parser is in `upgrade`.

mod hash;
pub(crate) mod read;
#[cfg(test)]
mod tests;
mod verify;
mod write;

use std::cmp::Ordering;
use std::ops::RangeInclusive;

use super::{Container, Script, Writable, WriteOptions};
use crate::error::Result;
use crate::io::Source;
use crate::model::{ExtentCheck, Format, Model, Tensor, Type};

const MAGIC: [u8; 4] = *b"TRIT";
const VERSION: u32 = 1;
const ALIGNMENT: u64 = 64;
/// By their numbers.
const DTYPES: [Type; 3] = [Type::F32, Type::TRIT, Type::BF16];
const RANKS: RangeInclusive<usize> = 1..=4;
const MOST_CONFIG_BYTES: u64 = 16 << 20;
const MOST_NAME_BYTES: usize = 1024;
const MOST_TENSORS: usize = 1 << 20;

/// The side file that the header holds.
pub(crate) const CONFIG: &str = "config.json";
/// Stands for a config that the model lacks, since the field must be JSON.
const NO_CONFIG: &[u8] = b"{}";

pub(crate) struct Trit;

impl Container for Trit {
    fn format(&self) -> Format {
        Format::TRIT
    }

    fn extensions(&self) -> &'static [&'static str] {
        &["trit"]
    }

    fn recognizes(&self, head: &[u8]) -> bool {
        head.starts_with(&MAGIC)
    }

    fn read(&self, source: &Source) -> Result<Model> {
        Ok(read::read(source)?.0)
    }

    fn payload_check(&self, source: &Source) -> Option<Result<ExtentCheck>> {
        Some(verify::payload_check(source))
    }

    fn tensor_order(&self) -> Option<fn(&Tensor, &Tensor) -> Ordering> {
        Some(write::by_name)
    }
}

impl Writable for Trit {
    fn check_tensor(&self, tensor: &Tensor) -> Result<()> {
        write::check_tensor(tensor)
    }

    fn is_ternary(&self) -> bool {
        true
    }

    fn holds_side_file(&self, name: &str) -> bool {
        name == CONFIG
    }

    fn script(&self, model: &Model, options: &WriteOptions) -> Result<Script> {
        write::script(model, options)
    }
}
