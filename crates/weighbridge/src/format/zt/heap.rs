//! The blobs of an earlier file, which an overlay (§7.2) or a new generation (§2.5) refers to.

use std::collections::HashMap;
use std::fmt;

use super::footer::Extent;
use super::manifest::{Shard, is_shard_name};
use super::read::{Parts, Root};
use crate::error::{Error, Result};
use crate::io::Source;
use crate::model::{Digest, Part, PartIdentity};

/// A `.zt` model that a new file builds on.
#[derive(Clone)]
pub(crate) struct Earlier {
    /// Its root, then its shards, as reading it gave them.
    pub(crate) files: Vec<Source>,
    /// The name that its root has as a shard of an overlay. `None` if the new file continues it.
    pub(crate) base_name: Option<String>,
}

impl fmt::Debug for Earlier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.files.iter().map(Source::to_string)).finish()
    }
}

/// The fields of a part that say where its bytes are.
#[derive(Clone)]
pub(super) struct Reference {
    pub(super) shard: Option<String>,
    pub(super) blob: Extent,
    pub(super) encoding: Option<String>,
    pub(super) digest: Option<Digest>,
}

pub(super) struct HeapBlob {
    pub(super) part: Part,
    /// As the new manifest must have it.
    pub(super) reference: Reference,
}

#[derive(Default)]
pub(super) struct Heap {
    /// The file that the new one starts with.
    pub(super) previous: Option<Source>,
    /// The file that becomes a shard, and its name.
    pub(super) base: Option<(String, Source)>,
    /// The earlier file's own shards.
    pub(super) shards: Vec<Shard>,
    pub(super) blobs: Vec<HeapBlob>,
    positions: HashMap<Key, usize>,
}

/// Where the stored bytes are, their encoding, and their decoded length.
type Key = (PartIdentity, Option<String>, u64);

fn key(part: &Part) -> Key {
    let (encoding, stored) =
        part.encoded().map_or((None, part), |(name, p)| (Some(name.into()), p));
    (stored.identity(), encoding, part.len)
}

impl Heap {
    pub(super) fn read(earlier: &Earlier) -> Result<Self> {
        let file = &earlier.files[0];
        let root = Root::read(file).map_err(|error| error.in_file(file))?;
        let manifest = root.manifest()?.ok_or_else(|| {
            Error::invalid("a data shard has no tensors to build on").in_file(file)
        })?;
        let mut heap =
            Self { shards: manifest.shards.clone().unwrap_or_default(), ..Self::default() };
        match earlier.base_name.as_deref() {
            Some(name) => {
                let name = heap.unused_name(if is_shard_name(name) { name } else { "base" });
                heap.base = Some((name, file.clone()));
            }
            None => heap.previous = Some(file.clone()),
        }
        let mut parts = Parts::new(earlier.files.clone());
        for (_, stored) in manifest.parts() {
            let shard = stored.shard.map(|index| &heap.shards[index].name);
            let reference = Reference {
                shard: shard.or(heap.base.as_ref().map(|base| &base.0)).cloned(),
                blob: stored.blob,
                encoding: stored.encoding.map(Into::into),
                digest: stored.digest.clone(),
            };
            let part = parts.make(stored);
            heap.positions.entry(key(&part)).or_insert_with(|| {
                heap.blobs.push(HeapBlob { part, reference });
                heap.blobs.len() - 1
            });
        }
        Ok(heap)
    }

    /// Which of the blobs `part` was read from, if any.
    pub(super) fn position(&self, part: &Part) -> Option<usize> {
        self.positions.get(&key(part)).copied()
    }

    /// `wanted`, or a name like it if a shard has that one.
    pub(super) fn unused_name(&self, wanted: &str) -> String {
        let taken =
            self.shards.iter().map(|shard| &shard.name).chain(self.base.iter().map(|b| &b.0));
        let mut name = wanted.to_owned();
        let mut number = 1;
        while taken.clone().any(|other| *other == name) {
            number += 1;
            name = format!("{wanted:.40}.{number}");
        }
        name
    }
}
