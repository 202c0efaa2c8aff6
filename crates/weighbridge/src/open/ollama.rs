//! Ollama's manifest: the only file in its store that has a model's name. It lists blobs by digest.

use std::path::Path;

use serde::Deserialize;

use super::OpenOptions;
use crate::error::{Error, ErrorKind, Result};
use crate::io::Source;
use crate::model::{Digest, Model, SideFile};

/// Detection gives a manifest this rule.
pub(super) const RULE: &str = "open.ollama_manifest";
const MEDIA_TYPE: &str = "application/vnd.ollama.image.";

#[derive(Deserialize)]
struct Manifest {
    layers: Vec<Layer>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Layer {
    media_type: String,
    digest: String,
}

/// The model that the manifest at `path` names, from the `blobs` folder of its store.
pub(super) fn read(path: &Path, options: &OpenOptions) -> Result<Model> {
    let source = Source::open(path)?;
    let Manifest { layers } = SideFile::of_source(&source.to_string(), &source).json()?;
    let blobs = |kind: &str| {
        let of_kind =
            layers.iter().filter(|it| it.media_type.strip_prefix(MEDIA_TYPE) == Some(kind));
        let digests = of_kind.filter_map(|layer| Digest::parse(&layer.digest));
        Vec::from_iter(digests.map(|digest| format!("blobs/sha256-{}", digest.hex())))
    };
    let [blob] = &blobs("model")[..] else {
        let message = "this manifest does not name one model file among Ollama's blobs";
        return Err(Error::unsupported(RULE, message));
    };
    let real = path.canonicalize()?;
    let found = real.ancestors().map(|folder| folder.join(blob)).find(|blob| blob.exists());
    let found = found.ok_or_else(|| {
        let message = format!("this is an Ollama manifest, and no folder above it has its {blob}");
        Error::new(ErrorKind::NotFound, message).with_rule(RULE)
    })?;
    let mut model = options.read_lone(&Source::open(&found)?)?;
    model.provenance.extra_weights = blobs("adapter");
    let left_out = [blobs("adapter"), blobs("projector")].concat();
    if !left_out.is_empty() {
        let list = crate::format::abridged(&left_out);
        model.notes.push(format!("other weights that {source} names were left out: {list}"));
    }
    model.provenance.index = Some(source);
    Ok(model)
}
