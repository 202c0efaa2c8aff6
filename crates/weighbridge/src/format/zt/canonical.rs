//! Whether a file is in canonical form (§6.3).

use std::collections::{HashMap, HashSet};

use unicode_normalization::is_nfc;

use super::cbor::Item;
use super::footer::{CANONICAL_ALIGNMENT, Extent, FOOTER_LEN, MAGIC};
use super::manifest::Manifest;
use super::read::Root;
use crate::error::Result;
use crate::io::{Scratch, Source};
use crate::model::DigestAlgorithm;

const PIECE: u64 = 256 << 10;

/// The first reason why the file is not canonical, if there is one. It reads the padding, and the
/// blobs that state one digest. The digests themselves are the caller's to check.
pub(crate) fn why_not_canonical(source: &Source) -> Result<Option<String>> {
    let root = Root::read(source)?;
    let Some(manifest) = root.manifest()? else { return Ok(Some("it is a data shard".into())) };
    let blobs = match check_fields(&manifest).and_then(|()| check_placement(&manifest, &root)) {
        Ok(blobs) => blobs,
        Err(reason) => return Ok(Some(reason)),
    };
    let mut by_digest: HashMap<_, Vec<(Extent, &str)>> = HashMap::new();
    for (object, part) in manifest.parts() {
        let others = by_digest.entry((&part.digest, part.blob.len)).or_default();
        if others.iter().all(|other| other.0 != part.blob) {
            for &(other, name) in others.iter() {
                if are_equal(source, other, part.blob)? {
                    let names = format!("'{name}' and '{}'", object.name);
                    return Ok(Some(format!("{names} are equal but do not share a blob")));
                }
            }
            others.push((part.blob, object.name));
        }
    }
    let mut end = MAGIC.len() as u64;
    for blob in blobs {
        if source.read_vec(end, blob.offset - end)?.iter().fold(0, |any, byte| any | byte) != 0 {
            return Ok(Some(format!("the padding before offset {} is not zero", blob.offset)));
        }
        end = blob.end();
    }
    Ok(None)
}

fn check_fields(manifest: &Manifest) -> Result<(), String> {
    if manifest.shards.is_some() {
        return Err("it has a shard table".into());
    }
    let maps = manifest.objects.iter().map(|object| object.attributes).chain([manifest.attributes]);
    let keys = maps.flatten().filter_map(Item::map).flatten().filter_map(|(key, _)| key.text());
    let names = manifest.parts().flat_map(|(object, part)| [object.name, part.name]);
    if let Some(name) = names.chain(keys).find(|name| !is_nfc(name)) {
        return Err(format!("the name '{name}' is not in Unicode NFC"));
    }
    for (object, part) in manifest.parts() {
        if part.encoding.is_some() {
            return Err(format!("'{}' is compressed or encoded", object.name));
        }
        if part.digest.as_ref().and_then(|d| d.algorithm()) != Some(DigestAlgorithm::XXH3) {
            return Err(format!("'{}' has no xxh3 digest", object.name));
        }
    }
    Ok(())
}

/// Returns the blobs in the file's order, the manifest last. An empty blob takes the next offset
/// without using it up, as the reference writer has it.
fn check_placement(manifest: &Manifest, root: &Root) -> Result<Vec<Extent>, String> {
    let (mut seen, mut blobs, mut next) = (HashSet::new(), Vec::new(), CANONICAL_ALIGNMENT);
    let parts = manifest.parts().map(|(object, part)| (part.blob, Some(object.name)));
    for (blob, name) in parts.chain([(root.footer.manifest, None)]) {
        if seen.insert(blob) {
            if blob.offset != next {
                let what = name.map_or("the manifest".to_owned(), |name| format!("'{name}'"));
                return Err(format!("{what} lies at offset {}, not at {next}", blob.offset));
            }
            next = blob.end().next_multiple_of(CANONICAL_ALIGNMENT);
            blobs.push(blob);
        }
    }
    if root.footer.manifest.end() + FOOTER_LEN != root.file_len {
        return Err("the footer does not follow the manifest".into());
    }
    if root.footer.reserved != 0 {
        return Err("the footer's reserved field is not zero".into());
    }
    Ok(blobs)
}

fn are_equal(source: &Source, a: Extent, b: Extent) -> Result<bool> {
    for start in (0..a.len).step_by(PIECE as usize) {
        let len = PIECE.min(a.len - start) as usize;
        let (mut first, mut second) = (Scratch::new(len), Scratch::new(len));
        source.read_at(a.offset + start, first.bytes())?;
        source.read_at(b.offset + start, second.bytes())?;
        if first.bytes() != second.bytes() {
            return Ok(false);
        }
    }
    Ok(true)
}
