//! From a tensor to its descriptor and buffers, and those of its members.

use super::descriptor::{self, Descriptor};
use super::sections::{self, HOST_HANDLE, leftover};
use super::wire::{self, Put};
use super::{layouts, schemes};
use crate::error::{Error, Result};
use crate::model::{Layout, Name, Part, Quantization, Tensor};

/// One descriptor to write.
pub(super) struct Entry {
    pub(super) name: Name,
    pub(super) descriptor: Vec<u8>,
    pub(super) buffers: Vec<Part>,
}

/// What a head has to say in a member's descriptor.
#[derive(Default)]
struct Membership {
    shard: Option<Vec<u8>>,
    role: Option<[u8; sections::MEMBER_LEN]>,
}

/// The tensor and then its members, or why Hurray cannot hold it.
pub(super) fn entries(tensor: &Tensor) -> Result<Vec<Entry>> {
    let mut entries = Vec::new();
    push_all(tensor, &Membership::default(), &mut entries)?;
    Ok(entries)
}

/// The descriptor of a head, without its members'.
pub(super) fn head(tensor: &Tensor) -> Result<Vec<u8>> {
    Ok(entry(tensor, &Membership::default())?.descriptor)
}

fn push_all(tensor: &Tensor, membership: &Membership, entries: &mut Vec<Entry>) -> Result<()> {
    entries.push(entry(tensor, membership)?);
    let is_overlay = matches!(tensor.layout, Layout::Overlay { .. });
    for (index, member) in tensor.members.iter().enumerate() {
        let shard = |origin: &Vec<u64>| Vec::new().put_all(&tensor.shape).put_all(origin).clone();
        let membership = Membership {
            shard: tensor.layout.origins().get(index).map(shard),
            role: is_overlay.then(|| sections::member(index == 0)),
        };
        push_all(member, &membership, entries)?;
    }
    Ok(())
}

fn entry(tensor: &Tensor, membership: &Membership) -> Result<Entry> {
    if !tensor.attributes.is_empty() {
        return Err(Error::refused("hurray.attributes", "Hurray has no place for its attributes"));
    }
    let private = leftover(tensor, sections::PRIVATE_TYPE).filter(|_| tensor.dtype.is_opaque());
    let (private_tag, extension) = private.and_then(<[u8]>::split_first).unzip();
    let type_tag = wire::tag_of(tensor.dtype).or(private_tag.copied()).ok_or_else(|| {
        Error::refused("hurray.type", format!("Hurray has no type {}", tensor.dtype))
    })?;

    let mut body = Vec::new();
    body.put(tensor.shape.len() as u32).put_all(&tensor.shape);
    let layout_tag = layouts::encode(tensor, &mut body)?;
    let buffers = buffers(tensor)?;
    let handles = leftover(tensor, sections::HANDLES).map_or(&[][..], |bytes| bytes.as_chunks().0);
    body.put(buffers.len() as u8);
    for (number, buffer) in buffers.iter().enumerate() {
        body.put(buffer.len).put_all(handles.get(number).unwrap_or(&HOST_HANDLE));
    }

    let record = tensor.quantization.map(|scheme| -> Result<_> {
        let record =
            schemes::encode(tensor, scheme, (buffers.len() - scheme.roles().len()) as u32)?;
        Ok(Vec::new().put(record.len() as u32).put_all(&record).clone())
    });
    let (record, mut flags) = (record.transpose()?, 0);
    let role = membership.role.as_ref().map(|role| &role[..]);
    for (flag, section) in [
        (descriptor::HAS_QUANTIZATION, record.as_deref()),
        (descriptor::HAS_SHARD, membership.shard.as_deref().or(leftover(tensor, sections::SHARD))),
        (descriptor::HAS_STATISTICS, leftover(tensor, sections::STATISTICS)),
        (descriptor::HAS_EXTENSION, extension),
        (descriptor::HAS_MEMBER, role.or(leftover(tensor, sections::MEMBER))),
    ] {
        flags |= section.map_or(0, |_| flag);
        body.put_all(section.unwrap_or_default());
    }

    let mut bytes = wire::MAGIC.to_vec();
    bytes.put_all(&wire::VERSION).put(body.len() as u32 + 16).put(flags);
    bytes.put(type_tag).put(layout_tag).put_all(&body);
    check_reads_back(tensor, &bytes, &buffers)?;
    Ok(Entry { name: tensor.name.clone(), descriptor: bytes, buffers })
}

/// The layout's parts in Hurray's order, then the scheme's.
fn buffers(tensor: &Tensor) -> Result<Vec<Part>> {
    let parameters = tensor.quantization.map_or(&[][..], Quantization::roles);
    let stored_order = || {
        let roles = tensor.parts.iter().map(|part| part.role.clone());
        roles.filter(|role| !parameters.contains(&&**role)).collect()
    };
    let own = tensor.layout.roles().unwrap_or_else(stored_order);
    let roles = own.iter().map(|role| &**role).chain(parameters.iter().copied());
    roles.map(|role| tensor.part(role).cloned()).collect()
}

/// Leftovers are not trusted, and the reader knows every rule that they could break.
fn check_reads_back(tensor: &Tensor, bytes: &[u8], buffers: &[Part]) -> Result<()> {
    let problem = match Descriptor::parse(bytes) {
        Ok(read) if read.dtype == tensor.dtype && read.buffer_lens.len() == buffers.len() => {
            return Ok(());
        }
        Ok(_) => "it has too many parts, or a type of another width".to_owned(),
        Err(error) => error.to_string(),
    };
    Err(Error::refused("hurray.descriptor", format!("Hurray cannot describe it: {problem}")))
}
