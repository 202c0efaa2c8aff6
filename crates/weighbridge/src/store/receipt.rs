//! What is recorded of a finished shard: whose it is, how to tell that it is whole, and what the
//! files after it need to know of it.
//!
//! A receipt is written after its shard and ends with its own digest, so a torn one counts as none.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::format::{Home, Output};
use crate::model::{Digest, DigestAlgorithm};

/// More than the receipt of a shard with a million parts.
const LARGEST: u64 = 256 << 20;

/// Tells one plan from another. It has several fields so that a refusal can say what differs.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Identity {
    pub(crate) version: String,
    pub(crate) options: String,
    pub(crate) sources: String,
    pub(crate) layout: String,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Receipt {
    pub(super) plan: Identity,
    pub(super) name: String,
    pub(crate) len: u64,
    #[serde(with = "text")]
    pub(crate) digest: Digest,
    /// In hex, if the plan is that of a release.
    pub(crate) sha256: Option<String>,
    /// One for each blob step.
    pub(crate) blobs: Vec<Placed>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Placed(pub(crate) Home, #[serde(with = "text")] pub(crate) Digest);

impl Receipt {
    pub(super) fn new(plan: &Identity, output: &Output, written: super::Written) -> Self {
        let super::Written { len, digest, sha256, blobs, .. } = written;
        // A bucket checks its parts by its own means.
        let digest = digest.unwrap_or_else(|| DigestAlgorithm::XXH3.of(&[]));
        Self { plan: plan.clone(), name: output.name.clone(), len, digest, sha256, blobs }
    }

    pub(super) fn describes(&self, output: &Output) -> bool {
        self.name == output.name && self.blobs.len() == output.script.blob_count()
    }

    pub(super) fn write(&self, mut file: &File) -> Result<()> {
        let body = serde_json::to_string(self).map_err(std::io::Error::from)?;
        let digest = DigestAlgorithm::XXH3.of(body.as_bytes());
        Ok(file.write_all(format!("{body}\n{digest}").as_bytes())?)
    }

    /// `None` if there is no whole receipt at `path`.
    pub(super) fn read(path: &Path) -> Option<Self> {
        // Opening a named pipe would wait for a writer.
        fs::metadata(path).ok().filter(|file| file.is_file() && file.len() <= LARGEST)?;
        let mut text = String::new();
        File::open(path).ok()?.take(LARGEST).read_to_string(&mut text).ok()?;
        let (body, digest) = text.split_once('\n')?;
        let is_whole = DigestAlgorithm::XXH3.of(body.as_bytes()).as_str() == digest;
        is_whole.then(|| serde_json::from_str(body).ok())?
    }

    /// Refuses a receipt of another plan, which lies somewhere in `folder`.
    pub(super) fn check_plan(&self, ours: &Identity, folder: &Path) -> Result<()> {
        let cause = match &self.plan {
            theirs if theirs == ours => return Ok(()),
            theirs if theirs.version != ours.version => format!("by version {}", theirs.version),
            theirs if theirs.options != ours.options => "with other options".into(),
            theirs if theirs.sources != ours.sources => {
                "from another source, adapter or importance matrix, or one that has changed".into()
            }
            _ => "with other metadata or another tokenizer".into(),
        };
        let message = format!(
            "the shard {} belongs to a different conversion: it was written {cause}",
            self.name
        );
        Err(Error::refused("shard.other_plan", message)
            .in_file(folder.display())
            .with_hint("repeat the command that wrote it, or delete this folder to start again"))
    }
}

mod text {
    use serde::de::Error;
    use serde::{Deserialize, Deserializer, Serializer};

    use crate::model::Digest;

    pub(super) fn serialize<S: Serializer>(digest: &Digest, out: S) -> Result<S::Ok, S::Error> {
        out.serialize_str(digest.as_str())
    }

    pub(super) fn deserialize<'de, D: Deserializer<'de>>(text: D) -> Result<Digest, D::Error> {
        let digest = Digest::parse(&String::deserialize(text)?);
        digest.filter(|digest| digest.algorithm().is_some()).ok_or(D::Error::custom("no digest"))
    }
}
