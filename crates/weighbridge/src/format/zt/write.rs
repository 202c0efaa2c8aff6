//! Laying out files: canonical unless an option asks otherwise.
//!
//! Parts become blobs in the order of their names. Where each lands, and whether it is shared, is
//! known only once it is committed, so the manifest is a deferred step.

use std::collections::HashSet;
use std::sync::Arc;

use unicode_normalization::is_nfc;

use super::cbor::{self, Cbor, MapBuilder};
use super::describe::set_content_rules;
use super::draft::{Draft, Origin, SHARD_DIGEST};
use super::footer::{
    CANONICAL_ALIGNMENT, FOOTER_LEN, Footer, LARGEST_MANIFEST, LEAST_ALIGNMENT, MAGIC,
};
use super::heap::Heap;
use super::seekable;
use crate::error::{Error, Result};
use crate::format::{Blob, Compression, FileHash, Script, Step, WriteOptions};
use crate::model::{Model, Part, Tensor};

const LARGEST_ALIGNMENT: u64 = 1 << 30;
static SEEKABLE_ZSTD: Compression = Compression {
    frame_len: seekable::FRAME_LEN,
    frame: seekable::compress,
    table: seekable::table,
    stored_bound: seekable::stored_bound,
    decoded: seekable::decoded,
};

/// The data shards by name, if the model needs several of `shard_size` bytes, and then the root.
pub(crate) fn scripts(
    model: &Model,
    options: &WriteOptions,
    shard_size: Option<u64>,
) -> Result<(Vec<(String, Script)>, Script)> {
    let alignment = options.alignment.unwrap_or(CANONICAL_ALIGNMENT);
    if !(1..=LARGEST_ALIGNMENT).contains(&alignment) || !alignment.is_multiple_of(LEAST_ALIGNMENT) {
        return Err(Error::invalid("zTensor aligns to a multiple of 4096, up to 1 GiB"));
    }
    let heap = options.earlier.as_ref().map(Heap::read).transpose()?.unwrap_or_default();
    let mut tensors = model.tensors().to_vec();
    tensors.sort_unstable_by(|a, b| a.name().cmp(b.name()));
    tensors.iter_mut().for_each(set_content_rules);
    let (origins, blobs) = blobs(&tensors, &heap, alignment, options.compress)?;
    let mut groups = split(blobs, shard_size);
    let own_blobs = if groups.len() == 1 { groups.remove(0) } else { Vec::new() };
    let is_plain = options.earlier.is_none() && !options.compress && groups.is_empty();
    if is_plain && alignment == CANONICAL_ALIGNMENT {
        check_normal_names(model)?;
    }

    let count = groups.len();
    let mut shards = Vec::new();
    for (group, number) in groups.into_iter().zip(1..) {
        let mut script = Script::default();
        script.push(Step::Bytes(MAGIC.to_vec()));
        group.into_iter().for_each(|blob| script.push(Step::Blob(blob)));
        script.push(Step::Bytes(Footer::default().to_bytes()));
        script.hash = Some(FileHash::Whole(SHARD_DIGEST));
        shards.push((heap.unused_name(&format!("{number:05}-of-{count:05}")), script));
    }

    let mut root = Script::default();
    root.push(match &heap.previous {
        Some(file) => Step::Clone(Part::whole(file)),
        None => Step::Bytes(MAGIC.to_vec()),
    });
    own_blobs.into_iter().for_each(|blob| root.push(Step::Blob(blob)));
    if let Some((_, file)) = &heap.base {
        root.push(Step::Measure(Part::whole(file), SHARD_DIGEST));
    }
    root.align(alignment);
    let existing: Arc<[Part]> = heap.blobs.iter().map(|blob| blob.part.clone()).collect();
    for script in shards.iter_mut().map(|shard| &mut shard.1).chain([&mut root]) {
        script.existing = existing.clone();
    }

    let keys =
        model.metadata.entries().map(|(key, value)| (Cbor::text(key), cbor::from_value(value)));
    let attributes = MapBuilder::from_iter(keys).finish_if_any();
    let shard_names = shards.iter().map(|shard| shard.0.clone()).collect();
    let draft = Draft { tensors, origins, attributes, shard_names, heap };
    let most = draft.longest()?;
    if most > LARGEST_MANIFEST {
        return Err(Error::over_limit("zt.manifest_too_large", "the manifest would pass 1 GiB"));
    }
    root.push(Step::deferred(most + FOOTER_LEN, move |committed| {
        let mut bytes = draft.manifest(committed)?.into_bytes();
        bytes.extend(Footer::of_manifest(committed.position, &bytes).to_bytes());
        Ok(bytes)
    }));
    Ok((shards, root))
}

/// The origins of each tensor's parts, and the blobs to commit.
fn blobs(
    tensors: &[Tensor],
    heap: &Heap,
    alignment: u64,
    compress: bool,
) -> Result<(Vec<Vec<Origin>>, Vec<Blob>)> {
    let (mut origins, mut blobs, mut faults) = (Vec::new(), Vec::new(), Vec::new());
    for tensor in tensors {
        let mut parts = Vec::from_iter(tensor.parts.iter().enumerate());
        parts.sort_unstable_by_key(|(_, part)| part.role());
        let mut own = vec![Origin::Written(0); parts.len()];
        for (index, part) in parts {
            own[index] = heap.position(part).map(Origin::Kept).unwrap_or_else(|| {
                faults.extend(part.check_decodable().err().map(|e| e.in_tensor(&tensor.name)));
                let compression = compress.then_some(&SEEKABLE_ZSTD);
                blobs.push(Blob { part: part.clone(), alignment, compression });
                Origin::Written(blobs.len() - 1)
            });
        }
        origins.push(own);
    }
    Error::all(faults, "tensors cannot be converted")?;
    Ok((origins, blobs))
}

/// Fills each file to at most `limit` bytes, unless one blob is larger. Always at least one group.
fn split(blobs: Vec<Blob>, limit: Option<u64>) -> Vec<Vec<Blob>> {
    let Some(limit) = limit else { return vec![blobs] };
    let (mut groups, mut group, mut seen) = (Vec::new(), Vec::new(), HashSet::new());
    let empty = MAGIC.len() as u64;
    let mut end = empty;
    for blob in blobs {
        // A tied blob takes no room.
        if seen.insert(blob.tie_key()) && blob.part.len > 0 {
            if end > empty && blob.end_bound(end).saturating_add(FOOTER_LEN) > limit {
                groups.push(std::mem::take(&mut group));
                end = empty;
            }
            end = blob.end_bound(end);
        }
        group.push(blob);
    }
    groups.push(group);
    groups
}

fn check_normal_names(model: &Model) -> Result<()> {
    let refusal = || {
        Error::refused("zt.nfc", "a canonical file needs its names in Unicode NFC").with_option(
            "to keep the name in a file that is not canonical",
            "align",
            4096,
        )
    };
    let keys = model.metadata.iter().filter(|(key, _)| !is_nfc(key));
    let mut faults: Vec<_> = keys.map(|(key, _)| refusal().at_key(key)).collect();
    for tensor in model.tensors() {
        let keys = tensor.attributes.iter().map(|(key, _)| key);
        let mut names = keys.chain(tensor.parts.iter().map(Part::role)).chain([tensor.name()]);
        if !names.all(is_nfc) {
            faults.push(refusal().in_tensor(tensor.name()));
        }
    }
    Error::all(faults, "names cannot be written")
}
