//! Parsing one tensor descriptor. Its buffers are not looked at.

use super::layouts::{self, Payload};
use super::schemes::{self, Scheme};
use super::sections::{self, EXTENSION_LEN, HOST_HANDLE, MEMBER_LEN, STATISTICS_LEN};
use super::wire::{self, Fields};
use crate::error::{Error, Result, require};
use crate::model::{Layout, Metadata, Type, Value, box_fits};

pub(super) const HAS_QUANTIZATION: u32 = 1;
pub(super) const HAS_SHARD: u32 = 2;
pub(super) const HAS_EXTENSION: u32 = 4;
pub(super) const HAS_STATISTICS: u32 = 8;
pub(super) const HAS_MEMBER: u32 = 16;

/// The magic, the version and the length.
pub(super) const PREFIX_LEN: usize = 10;
/// Upstream's limit. Only a private layout's payload can come near it.
const LONGEST: u32 = 16 << 20;
const LENGTH_RULE: &str = "hurray.descriptor_length";

pub(super) struct Descriptor {
    pub(super) dtype: Type,
    pub(super) shape: Vec<u64>,
    pub(super) payload: Payload,
    pub(super) buffer_lens: Vec<u64>,
    pub(super) scheme: Option<Scheme>,
    pub(super) leftovers: Metadata,
}

/// The length of the descriptor that starts with `prefix`.
pub(super) fn stated_len(prefix: &[u8]) -> Result<usize> {
    let mut fields = Fields::new(prefix, LENGTH_RULE);
    require(
        fields.take(4)? == wire::MAGIC,
        "hurray.descriptor_magic",
        "no descriptor starts here",
    )?;
    wire::check_major(fields.take(2)?[0], "descriptor")?;
    let len = fields.get::<u32>()?;
    check_len(len)?;
    Ok(len as usize)
}

pub(super) fn check_len(len: u32) -> Result<()> {
    if len > LONGEST {
        let message = format!("its descriptor has {len} bytes, and the limit is {LONGEST}");
        return Err(Error::over_limit(LENGTH_RULE, message));
    }
    require(len as usize > PREFIX_LEN, LENGTH_RULE, "its descriptor has no room for its fields")
}

impl Descriptor {
    pub(super) fn parse(bytes: &[u8]) -> Result<Self> {
        require(
            stated_len(bytes)? == bytes.len(),
            LENGTH_RULE,
            "its descriptor states another length",
        )?;
        let mut fields = Fields::new(&bytes[PREFIX_LEN..], LENGTH_RULE);
        let flags = fields.get::<u32>()?;
        require(flags < HAS_MEMBER << 1, "hurray.descriptor_flags", "it sets an unknown flag")?;
        let (type_tag, layout_tag) = (fields.get::<u8>()?, fields.get::<u8>()?);
        let shape = shape(&mut fields)?;
        let mut leftovers = Metadata::new();
        let payload = layouts::parse(&mut fields, layout_tag, shape.len(), &mut leftovers)?;
        let buffer_lens = handles(&mut fields, &mut leftovers)?;
        let record = (flags & HAS_QUANTIZATION != 0).then(|| fields.counted()).transpose()?;

        let mut section = |flag, len| (flags & flag != 0).then(|| fields.take(len)).transpose();
        if let Some(shard) = section(HAS_SHARD, 16 * shape.len())? {
            let words: Vec<u64> = bytemuck::pod_collect_to_vec(shard);
            let (parent, origin) = words.split_at(shape.len());
            let may_shard = !matches!(payload.layout, Layout::Csf { .. } | Layout::Paged { .. });
            require(may_shard, "hurray.shard", "its layout cannot be a shard")?;
            require(
                box_fits(origin, &shape, parent),
                "hurray.shard",
                "it lies outside its parent",
            )?;
            leftovers.set(sections::SHARD, Value::Bytes(shard.to_vec()));
        }
        if let Some(statistics) = section(HAS_STATISTICS, STATISTICS_LEN)? {
            sections::check_statistics(
                statistics,
                payload.layout.is_sparse().then_some(payload.count),
            )?;
            leftovers.set(sections::STATISTICS, Value::Bytes(statistics.to_vec()));
        }
        let dtype = element_type(type_tag, section(HAS_EXTENSION, EXTENSION_LEN)?, &mut leftovers)?;
        if let Some(member) = section(HAS_MEMBER, MEMBER_LEN)? {
            let is_known = member == sections::member(true) || member == sections::member(false);
            require(is_known, "hurray.member", "its member section has an unknown role")?;
            require(!payload.layout.is_composite(), "hurray.member", "a head has no role")?;
            leftovers.set(sections::MEMBER, Value::Bytes(member.to_vec()));
        }
        // A later minor version may add fields at the end.
        if bytes[5] == wire::VERSION[1] {
            fields.finish()?;
        }
        let scheme = record.map(schemes::parse).transpose()?;
        Ok(Self { dtype, shape, payload, buffer_lens, scheme, leftovers })
    }

    /// How many of the tensors that follow it are its members.
    pub(super) fn member_count(&self) -> u64 {
        if self.payload.layout.is_composite() { self.payload.count } else { 0 }
    }
}

fn shape(fields: &mut Fields) -> Result<Vec<u64>> {
    let rank = fields.get::<u32>()? as usize;
    require(rank <= wire::MAX_RANK, "hurray.rank", "its rank is above 64")?;
    let shape = fields.list(rank)?;
    if shape.contains(&u64::MAX) {
        let message = "it has a dynamic dimension, which nothing here can resolve";
        return Err(Error::unsupported("hurray.dynamic", message));
    }
    Ok(shape)
}

fn handles(fields: &mut Fields, leftovers: &mut Metadata) -> Result<Vec<u64>> {
    let count = usize::from(fields.get::<u8>()?);
    let (handles, _) = fields.take(16 * count)?.as_chunks::<16>();
    let lens =
        Vec::from_iter(handles.iter().map(|handle| bytemuck::pod_read_unaligned(&handle[..8])));
    if handles.iter().any(|handle| handle[8..] != HOST_HANDLE) {
        for (handle, &len) in handles.iter().zip(&lens) {
            sections::check_handle(len, &handle[8..], &handles[0][8..])?;
        }
        let kept = handles.iter().flat_map(|handle| &handle[8..]).copied();
        leftovers.set(sections::HANDLES, Value::Bytes(kept.collect()));
    }
    Ok(lens)
}

fn element_type(tag: u8, extension: Option<&[u8]>, leftovers: &mut Metadata) -> Result<Type> {
    let agrees = extension.is_some() == wire::PRIVATE_TAGS.contains(&tag);
    require(agrees, "hurray.extension", "a private type and an extension section go together")?;
    let Some(section) = extension else {
        let unknown = || Error::malformed("hurray.type_tag", format!("no type has tag {tag:#04x}"));
        return wire::type_of(tag).ok_or_else(unknown);
    };
    leftovers.set(sections::PRIVATE_TYPE, Value::Bytes([&[tag], section].concat()));
    sections::private_type(section)
}
