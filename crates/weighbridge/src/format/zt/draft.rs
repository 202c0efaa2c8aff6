//! The manifest of a file that is being written.

use std::collections::HashSet;

use super::cbor::{Cbor, MapBuilder};
use super::describe::Description;
use super::footer::Extent;
use super::heap::{Heap, Reference};
use super::manifest::Shard;
use super::seekable;
use crate::error::Result;
use crate::format::{Committed, Home};
use crate::model::{DigestAlgorithm, Tensor};

/// Shard digests are fit for signing (§6.5).
pub(super) const SHARD_DIGEST: DigestAlgorithm = DigestAlgorithm::SHA256;

/// Where the manifest finds a part's reference.
#[derive(Clone, Copy)]
pub(super) enum Origin {
    /// Among the committed blobs.
    Written(usize),
    /// Among the heap's: the part was read from there, and stays as it is.
    Kept(usize),
}

/// A manifest, but for what committing will tell.
pub(super) struct Draft {
    pub(super) tensors: Vec<Tensor>,
    pub(super) origins: Vec<Vec<Origin>>,
    pub(super) attributes: Option<Cbor>,
    /// Of the files that are written before the root.
    pub(super) shard_names: Vec<String>,
    pub(super) heap: Heap,
}

impl Draft {
    pub(super) fn manifest(&self, committed: &Committed) -> Result<Cbor> {
        let written = self.shard_names.iter().zip(&committed.files);
        let written = written.filter_map(|(name, (size, digest))| {
            Some(Shard { name: name.clone(), size: *size, digest: digest.clone()? })
        });
        let base = self.heap.base.iter().zip(&committed.measured).map(|((name, file), digest)| {
            Shard { name: name.clone(), size: file.len(), digest: digest.clone() }
        });
        let reference = |origin| match origin {
            Origin::Kept(index) => self.heap.blobs[index].reference.clone(),
            Origin::Written(index) => {
                let (home, digest) = committed.blobs[index].clone();
                let place = match home {
                    Home::Existing(index) => self.heap.blobs[index].reference.clone(),
                    Home::Written { file, offset, len, compressed } => Reference {
                        shard: self.shard_names.get(file).cloned(),
                        blob: Extent { offset, len },
                        encoding: compressed.then(|| seekable::ENCODING.to_owned()),
                        digest: None,
                    },
                };
                Reference { digest: Some(digest), ..place }
            }
        };
        self.encode(written.collect(), base.collect(), reference)
    }

    /// No manifest of this draft is longer.
    pub(super) fn longest(&self) -> Result<u64> {
        let base = self.heap.base.iter().map(|base| &base.0);
        let shards = self.shard_names.iter().chain(base).map(|name| Shard {
            name: name.clone(),
            size: u64::MAX,
            digest: SHARD_DIGEST.of(b""),
        });
        let shards: Vec<_> = shards.chain(self.heap.shards.clone()).collect();
        let encodings =
            self.heap.blobs.iter().filter_map(|blob| blob.reference.encoding.as_deref());
        let widest = Reference {
            shard: shards.iter().map(|shard| shard.name.clone()).max_by_key(String::len),
            blob: Extent { offset: u64::MAX, len: u64::MAX },
            encoding: encodings.chain([seekable::ENCODING]).max_by_key(|e| e.len()).map(Into::into),
            digest: Some(DigestAlgorithm::XXH3.of(b"")),
        };
        let manifest = self.encode(shards, Vec::new(), |origin| match origin {
            Origin::Kept(index) => self.heap.blobs[index].reference.clone(),
            Origin::Written(_) => widest.clone(),
        });
        Ok(manifest?.as_bytes().len() as u64)
    }

    /// The table lists all of `listed`, and those of `optional` and the heap's that hold a part.
    fn encode(
        &self,
        listed: Vec<Shard>,
        optional: Vec<Shard>,
        reference: impl Fn(Origin) -> Reference,
    ) -> Result<Cbor> {
        let mut used = HashSet::new();
        let objects = self.tensors.iter().zip(&self.origins).map(|(tensor, origins)| {
            let object = Description::of(tensor)?.encode(|index, fields| {
                let Reference { shard, blob, encoding, digest } = reference(origins[index]);
                let decoded_len = encoding.as_ref().map(|_| tensor.parts[index].len);
                let fields = fields
                    .with("blob", Cbor::array([blob.offset, blob.len].map(Cbor::unsigned)))
                    .with_some("shard", shard.as_deref().map(Cbor::text))
                    .with_some("encoding", encoding.as_deref().map(Cbor::text))
                    .with_some("decoded_length", decoded_len.map(Cbor::unsigned))
                    .with_some("digest", digest.map(|digest| Cbor::text(digest.as_str())));
                used.extend(shard);
                fields
            });
            Ok((Cbor::text(&tensor.name), object))
        });
        let objects = objects.collect::<Result<MapBuilder>>()?.finish();
        let needed = optional.iter().chain(&self.heap.shards).filter(|s| used.contains(&s.name));
        let table = listed.iter().chain(needed).map(|shard| {
            let identity = MapBuilder::default()
                .with("size", Cbor::unsigned(shard.size))
                .with("digest", Cbor::text(shard.digest.as_str()));
            (Cbor::text(&shard.name), identity.finish())
        });
        Ok(MapBuilder::default()
            .with("objects", objects)
            .with_some("attributes", self.attributes.clone())
            .with_some("shards", MapBuilder::from_iter(table).finish_if_any())
            .finish())
    }
}
