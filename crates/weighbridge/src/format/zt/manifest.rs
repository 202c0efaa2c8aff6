//! The manifest as stored, and every rule of §3.6 that needs no knowledge of a layout.

use super::cbor::Item;
use super::footer::{Extent, FOOTER_LEN, MAGIC};
use super::types::PartType;
use crate::error::{Error, Result};
use crate::model::{Digest, element_count, limits};

pub(super) const LONGEST_NAME: usize = 1024;
pub(super) const HIGHEST_RANK: usize = 64;

pub(super) struct Manifest<'a> {
    pub(super) attributes: Option<Item<'a>>,
    /// Sorted by name. `None` if there is no table, not even an empty one.
    pub(super) shards: Option<Vec<Shard>>,
    /// Sorted by the bytes of their names, as canonical blobs are. CBOR's order is another.
    pub(super) objects: Vec<Object<'a>>,
}

/// A file that a root's parts lie in. Its name is a label; size and digest identify it (§7.1).
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Shard {
    /// Safe as one component of a path.
    pub(crate) name: String,
    pub(crate) size: u64,
    pub(crate) digest: Digest,
}

pub(super) struct Object<'a> {
    pub(super) name: &'a str,
    pub(super) shape: Vec<u64>,
    pub(super) layout: &'a str,
    pub(super) attributes: Option<Item<'a>>,
    /// Not empty, and sorted like the objects.
    pub(super) parts: Vec<StoredPart<'a>>,
}

pub(super) struct StoredPart<'a> {
    pub(super) name: &'a str,
    pub(super) dtype: PartType<'a>,
    pub(super) blob: Extent,
    /// An index into the shard table.
    pub(super) shard: Option<usize>,
    pub(super) encoding: Option<&'a str>,
    pub(super) decoded_len: u64,
    pub(super) digest: Option<Digest>,
}

impl<'a> Manifest<'a> {
    /// Parses the manifest that lies at `place` in a file of `file_len` bytes.
    pub(super) fn parse(bytes: &'a [u8], place: Extent, file_len: u64) -> Result<Self> {
        let [attributes, shards, objects] = Item::parse(bytes)?
            .fields(["attributes", "shards", "objects"])
            .ok_or_else(|| schema("the manifest is not a map"))?;
        check_attributes(attributes)?;
        let shards = shards.map(parse_shards).transpose()?;
        let table = shards.as_deref().unwrap_or_default();
        let mut part_count = 0;
        let mut objects = required(objects, "objects", "a map", Item::map)?
            .map(|(name, object)| {
                let name = parse_name(name, "a tensor's name")?;
                Object::parse(name, object, table, file_len, &mut part_count)
                    .map_err(|error| error.in_tensor(name))
            })
            .collect::<Result<Vec<_>>>()?;
        objects.sort_unstable_by_key(|object| object.name);
        let manifest = Self { attributes, shards, objects };
        manifest.check_overlaps(place)?;
        Ok(manifest)
    }

    /// All parts, in the order of canonical blobs.
    pub(super) fn parts(&self) -> impl Iterator<Item = (&Object<'a>, &StoredPart<'a>)> {
        self.objects.iter().flat_map(|object| object.parts.iter().map(move |part| (object, part)))
    }

    /// Within each file, two references are the same or share no byte (§2.4).
    fn check_overlaps(&self, own_place: Extent) -> Result<()> {
        let blobs = self.parts().map(|(object, part)| (part.shard, part.blob, Some(object.name)));
        let mut blobs: Vec<_> = blobs.filter(|(_, blob, _)| blob.len > 0).collect();
        blobs.push((None, own_place, None));
        blobs.sort_unstable_by_key(|&(shard, blob, _)| (shard, blob));
        for (&(file, a, a_name), &(next_file, b, b_name)) in blobs.iter().zip(&blobs[1..]) {
            if file == next_file && a != b && a.end() > b.offset {
                let show = |name: Option<&str>| {
                    name.map_or("the manifest".to_owned(), |name| format!("tensor '{name}'"))
                };
                let message = format!("{} overlaps {} in part", show(a_name), show(b_name));
                return Err(Error::malformed("zt.blob_overlap", message));
            }
        }
        Ok(())
    }
}

impl<'a> Object<'a> {
    fn parse(
        name: &'a str,
        object: Item<'a>,
        shards: &[Shard],
        file_len: u64,
        part_count: &mut u64,
    ) -> Result<Self> {
        let [shape, layout, attributes, parts] = object
            .fields(["shape", "layout", "attributes", "parts"])
            .ok_or_else(|| schema("its description is not a map"))?;
        let shape: Vec<u64> = required(shape, "shape", "an array of sizes", |shape| {
            shape.array()?.take(HIGHEST_RANK + 1).map(Item::unsigned).collect()
        })?;
        if shape.len() > HIGHEST_RANK {
            return Err(Error::malformed("zt.shape", "it has more than 64 axes"));
        }
        if element_count(&shape).is_none() {
            return Err(Error::malformed("zt.shape", format!("the shape {shape:?} overflows")));
        }
        let layout = required(layout, "layout", "text", Item::text)?;
        check_attributes(attributes)?;
        let entries = required(parts, "parts", "a map", Item::map)?;
        // Nearly every object has one part, and a growing vector would start at four.
        let mut parts = Vec::with_capacity(1);
        for (name, part) in entries {
            *part_count += 1;
            limits::TENSORS.check(*part_count)?;
            let name = parse_name(name, "a part's name")?;
            parts.push(StoredPart::parse(name, part, shards, file_len)?);
        }
        if parts.is_empty() {
            return Err(schema("it has no parts"));
        }
        parts.sort_unstable_by_key(|part| part.name);
        Ok(Self { name, shape, layout, attributes, parts })
    }
}

impl<'a> StoredPart<'a> {
    fn parse(name: &'a str, part: Item<'a>, shards: &[Shard], file_len: u64) -> Result<Self> {
        let [dtype, logical, blob, shard, encoding, decoded_len, digest] = part
            .fields(["dtype", "type", "blob", "shard", "encoding", "decoded_length", "digest"])
            .ok_or_else(|| schema("a part's description is not a map"))?;
        let storage = required(dtype, "dtype", "text", Item::text)?;
        let dtype = PartType::parse(storage, optional(logical, "type", "text", Item::text)?)?;
        let blob = required(blob, "blob", "an offset and a length", |blob| {
            let mut numbers = blob.array()?.map(Item::unsigned);
            let blob = Extent { offset: numbers.next()??, len: numbers.next()?? };
            numbers.next().is_none().then_some(blob)
        })?;
        let encoding = optional(encoding, "encoding", "text", Item::text)?;
        let decoded_len = optional(decoded_len, "decoded_length", "a size", Item::unsigned)?;
        if encoding.is_some() != decoded_len.is_some() {
            return Err(schema("'encoding' and 'decoded_length' must come together"));
        }
        let digest = optional(digest, "digest", DIGEST_FORM, parse_digest)?;
        let shard = optional(shard, "shard", "text", Item::text)?.map(|name| {
            shards.binary_search_by_key(&name, |shard| &shard.name).map_err(|_| {
                Error::malformed("zt.shard_ref", format!("the shard '{name}' is not in the table"))
            })
        });
        let shard = shard.transpose()?;
        blob.check("a part", shard.map_or(file_len, |index| shards[index].size), "zt.blob_bounds")?;
        let decoded_len = decoded_len.unwrap_or(blob.len);
        Ok(Self { name, dtype, blob, shard, encoding, decoded_len, digest })
    }
}

fn parse_shards(table: Item) -> Result<Vec<Shard>> {
    let entries = required(Some(table), "shards", "a map", Item::map)?.enumerate();
    let entries = entries.map(|(position, (name, entry))| {
        let name = name.text().ok_or_else(|| schema("a shard's name is not text"))?;
        limits::SHARDS.check(position as u64 + 1)?;
        if !is_shard_name(name) {
            return Err(Error::malformed("zt.shard_name", format!("'{name}' cannot name a shard")));
        }
        let size = required(entry.get("size"), "size", "the size of a zTensor file", |size| {
            size.unsigned().filter(|&size| size >= MAGIC.len() as u64 + FOOTER_LEN)
        })?;
        let digest = required(entry.get("digest"), "digest", DIGEST_FORM, parse_digest)?;
        Ok(Shard { name: name.to_owned(), size, digest })
    });
    let mut shards = entries.collect::<Result<Vec<_>>>()?;
    shards.sort_unstable_by(|a, b| a.name.cmp(&b.name));
    Ok(shards)
}

pub(super) fn is_shard_name(name: &str) -> bool {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    (1..=64).contains(&name.len()) && !name.starts_with('.') && name.bytes().all(is_allowed)
}

/// Whether this may name an object, a part or an attribute (§3.5).
pub(super) fn is_name(name: &str) -> bool {
    (1..=LONGEST_NAME).contains(&name.len()) && !name.contains('\0')
}

fn parse_name<'a>(name: Item<'a>, what: &str) -> Result<&'a str> {
    let name = name.text().ok_or_else(|| schema(format!("{what} is not text")))?;
    if !is_name(name) {
        let message = format!("{what} is empty, is over 1024 bytes or holds a NUL: '{name:.40}'");
        return Err(Error::malformed("zt.name", message));
    }
    Ok(name)
}

fn check_attributes(attributes: Option<Item>) -> Result<()> {
    let mut entries = optional(attributes, "attributes", "a map", Item::map)?.into_iter().flatten();
    entries.try_for_each(|(key, _)| parse_name(key, "an attribute's key").map(drop))
}

const DIGEST_FORM: &str = "an algorithm, a colon and lower-case hexadecimal digits";

fn parse_digest(item: Item) -> Option<Digest> {
    Digest::parse(item.text()?)
}

fn optional<'a, T>(
    field: Option<Item<'a>>,
    key: &str,
    form: &str,
    parse: impl FnOnce(Item<'a>) -> Option<T>,
) -> Result<Option<T>> {
    field
        .map(|item| parse(item).ok_or_else(|| schema(format!("'{key}' is not {form}"))))
        .transpose()
}

fn required<'a, T>(
    field: Option<Item<'a>>,
    key: &str,
    form: &str,
    parse: impl FnOnce(Item<'a>) -> Option<T>,
) -> Result<T> {
    optional(field, key, form, parse)?.ok_or_else(|| schema(format!("'{key}' is missing")))
}

pub(super) fn schema(message: impl Into<String>) -> Error {
    Error::malformed("zt.schema", message)
}
