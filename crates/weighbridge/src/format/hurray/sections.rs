//! The parts of a descriptor that have no bearing on values. They are checked, then kept verbatim
//! as a tensor's leftovers, under the keys here. Envelopes store these keys: never change one.

use super::wire::{Fields, PRIVATE_TAGS};
use crate::error::{Result, require};
use crate::model::{Tensor, Type, Value};

/// Each buffer handle's last 8 bytes, unless all are [`HOST_HANDLE`].
pub(super) const HANDLES: &str = "hurray.handles";
/// The shard section, where no partition or overlay accounts for it.
pub(super) const SHARD: &str = "hurray.shard";
pub(super) const STATISTICS: &str = "hurray.statistics";
/// The type tag, then the extension section.
pub(super) const PRIVATE_TYPE: &str = "hurray.private_type";
/// The member section, where no overlay accounts for it.
pub(super) const MEMBER: &str = "hurray.member";
/// The role and the layer of a paged tensor.
pub(super) const PAGE_USE: &str = "hurray.page_use";
/// The layout tag, then its payload.
pub(super) const PRIVATE_LAYOUT: &str = "hurray.private_layout";
/// On a model's first tensor: the heads of all its groups.
pub(super) const GROUPS: &str = "hurray.groups";

pub(super) const STATISTICS_LEN: usize = 72;
pub(super) const EXTENSION_LEN: usize = 20;
pub(super) const MEMBER_LEN: usize = 16;
/// Aligned to 64 bytes in the CPU's ordinary memory.
pub(super) const HOST_HANDLE: [u8; 8] = [64, 0, 0, 0, 0, 0, 0, 0];

pub(super) fn leftover<'a>(tensor: &'a Tensor, key: &str) -> Option<&'a [u8]> {
    match tensor.leftovers.get(key)? {
        Value::Bytes(bytes) => Some(bytes),
        _ => None,
    }
}

/// The member section of an overlay's base or of one of its corrections.
pub(super) fn member(is_base: bool) -> [u8; MEMBER_LEN] {
    u128::from(is_base).to_le_bytes()
}

/// Checks what follows a buffer's size. `first` is the same of the tensor's first buffer.
pub(super) fn check_handle(size: u64, handle: &[u8], first: &[u8]) -> Result<()> {
    const RULE: &str = "hurray.handle";
    let mut fields = Fields::new(handle, RULE);
    let alignment = fields.get::<u32>()?;
    let (device, sync, class) = (fields.get::<u8>()?, fields.get::<u8>()?, fields.get::<u8>()?);
    fields.reserved(1)?;
    let is_aligned = alignment.is_power_of_two() && (alignment >= 64 || size == 0);
    require(is_aligned, RULE, "a buffer's alignment is no power of two from 64 up")?;
    let has_class = match device {
        5 => class == 0,
        0 | 3 | 6 | 8 => class <= 2,
        1 | 2 | 4 | 7 => class <= 3,
        _ => PRIVATE_TAGS.contains(&device) && (class <= 3 || PRIVATE_TAGS.contains(&class)),
    };
    let has_sync = sync == 0 || (sync <= 2 && device != 0);
    require(has_class && has_sync, RULE, "no device has a buffer's memory class and sync mode")?;
    require([device, class] == [first[4], first[6]], RULE, "its buffers are on different devices")
}

/// `listed` is the number of elements that a sparse layout lists.
pub(super) fn check_statistics(section: &[u8], listed: Option<u64>) -> Result<()> {
    const RULE: &str = "hurray.statistics";
    let mut fields = Fields::new(section, RULE);
    let mask = fields.get::<u32>()?;
    fields.reserved(4)?;
    let (nonzero, _figures) = (fields.get::<u64>()?, fields.take(48)?);
    let (n, m, _flags) = (fields.get::<u8>()?, fields.get::<u8>()?, fields.take(2)?);
    fields.reserved(4)?;
    require(mask < 1 << 6, RULE, "its statistics set an unknown bit")?;
    require(mask & 1 << 4 == 0 || n <= m, RULE, "its N:M sparsity has N above M")?;
    let agrees = mask & 1 == 0 || listed.is_none_or(|listed| listed == nonzero);
    require(agrees, RULE, "its statistics and its layout count different elements")
}

pub(super) fn private_type(section: &[u8]) -> Result<Type> {
    const RULE: &str = "hurray.extension";
    let mut fields = Fields::new(section, RULE);
    let (bits, per_byte) = (fields.get::<u32>()?, u32::from(fields.get::<u8>()?));
    let kind = fields.take(5)?;
    fields.reserved(2)?;
    let (bias, _flags) = (fields.get::<u32>()?, fields.take(2)?);
    fields.reserved(2)?;
    let packs = if bits < 8 { bits * per_byte == 8 } else { per_byte == 1 };
    require(packs, RULE, "its private type's width and packing disagree")?;
    // Is a float, is a signed integer, and the bits of sign, exponent and mantissa.
    let is_valid = matches!((kind, bias), ([1, 0, 0 | 1, _, _], _) | ([0, 0 | 1, 0, 0, 0], 0));
    require(is_valid, RULE, "its private type is neither a float nor an integer")?;
    Ok(Type::opaque(bits))
}
