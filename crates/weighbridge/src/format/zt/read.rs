//! Opening a file: its footer and its manifest, and none of its blobs.

use std::collections::HashMap;

use super::footer::Footer;
use super::manifest::{Manifest, Shard, StoredPart};
use super::{interpret, seekable, shard};
use crate::error::Result;
use crate::io::Source;
use crate::model::limits::KeyCount;
use crate::model::{Format, Model, Part, PartIdentity};

/// A file's footer and its manifest's bytes, which have passed their hash.
pub(super) struct Root {
    pub(super) footer: Footer,
    /// `None` in a data shard.
    bytes: Option<Vec<u8>>,
    pub(super) file_len: u64,
}

impl Root {
    pub(super) fn read(source: &Source) -> Result<Self> {
        let footer = Footer::read(source)?;
        Ok(Self { footer, bytes: footer.read_manifest(source)?, file_len: source.len() })
    }

    pub(super) fn manifest(&self) -> Result<Option<Manifest<'_>>> {
        let parse = |bytes| Manifest::parse(bytes, self.footer.manifest, self.file_len);
        self.bytes.as_deref().map(parse).transpose()
    }
}

/// Succeeds if a file passes for a certain shard, by its headers.
type ShardCheck<'a> = &'a dyn Fn(&Source) -> Result<()>;

/// Reads a root, a lone file or a data shard. `find` gives a source of each shard's size, which
/// may fail when it is read. The model's sources are the root, then the shards by name.
pub(crate) fn read(source: &Source, find: impl Fn(&Shard, ShardCheck) -> Source) -> Result<Model> {
    let root = Root::read(source)?;
    let mut model = Model::read_from(Format::ZT, source);
    let Some(manifest) = root.manifest()? else {
        model.notes.push(format!("{source} is a data shard: only its root says what it holds"));
        model.provenance.is_data_shard = true;
        return Ok(model);
    };
    for (index, entry) in manifest.shards.iter().flatten().enumerate() {
        model
            .provenance
            .sources
            .push(find(entry, &|file| shard::check_headers(&manifest, index, file)));
    }

    let mut count = KeyCount::default();
    let mut parts = Parts::new(model.provenance.sources.clone());
    model.metadata = interpret::attributes(manifest.attributes, &[], &mut count)?;
    for object in &manifest.objects {
        let own = object.parts.iter().map(|stored| parts.make(stored)).collect();
        let tensor = interpret::tensor(object, own, &mut count);
        model.push(tensor.map_err(|error| error.in_tensor(object.name))?)?;
    }
    Ok(model)
}

/// The stored bytes' identity, their encoding and their decoded length.
type EncodedBlob<'a> = (PartIdentity, &'a str, u64);

/// Makes parts, so that those of one encoded blob are known to be tied.
pub(super) struct Parts<'a> {
    /// The root, then the shards.
    files: Vec<Source>,
    decoded: HashMap<EncodedBlob<'a>, Part>,
}

impl<'a> Parts<'a> {
    pub(super) fn new(files: Vec<Source>) -> Self {
        Self { files, decoded: HashMap::new() }
    }

    pub(super) fn make(&mut self, stored: &StoredPart<'a>) -> Part {
        let file = &self.files[stored.shard.map_or(0, |index| index + 1)];
        let (dtype, len) = (stored.dtype.neutral, stored.decoded_len);
        let mut part = Part::extent(dtype, file, stored.blob.offset, stored.blob.len);
        if let Some(encoding) = stored.encoding {
            let entry = self.decoded.entry((part.identity(), encoding, len));
            let decoded = entry.or_insert_with(|| match encoding {
                seekable::ENCODING => seekable::decoded(part, len),
                _ => Part::decoded_from(part, encoding, len, None),
            });
            part = decoded.clone().with_dtype(dtype);
        }
        if stored.name != Part::DATA {
            part = part.with_role(stored.name.to_owned());
        }
        part.with_digest(stored.digest.clone())
    }
}

/// The shards that a root lists, by name.
pub(crate) fn shard_table(source: &Source) -> Result<Vec<Shard>> {
    Ok(Root::read(source)?.manifest()?.and_then(|manifest| manifest.shards).unwrap_or_default())
}
