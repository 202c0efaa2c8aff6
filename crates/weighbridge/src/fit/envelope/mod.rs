//! The envelope: one JSON value, under one key, for all that a target cannot say natively.
//!
//! It is a stored format, described in `docs/formats.md`. Later releases must read version 1, so
//! no name in this module's serialized types may change.

mod restore;
mod seal;
mod tensor;
mod value;

pub(crate) use restore::restore;
pub(crate) use seal::Sealer;
use serde::{Deserialize, Serialize};

use self::tensor::{Annotated, Wrapped};
use self::value::{Blob, Entry};
use crate::error::Result;
use crate::model::{DigestAlgorithm, Model, limits};

pub(crate) const KEY: &str = "weighbridge.envelope";
const VERSION: u64 = 1;

#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Envelope {
    version: u64,
    /// The [`fingerprint`] of the tensors that it was written with.
    tensors: String,
    /// Whether the order of tensors and keys matters, be it recorded below or the stored one.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    ordered: bool,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tensor_order: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    key_order: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    keys: Vec<Entry>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    side_files: Vec<EnclosedFile>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    annotated: Vec<Annotated>,
    /// Every version must have this field exactly when tensors cannot be read without it.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    wrapped: Vec<Wrapped>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct EnclosedFile {
    name: String,
    base64: Blob,
}

/// Whether restoring the envelope of `model` could change any of its tensors.
pub(crate) fn may_change_tensors(model: &Model) -> bool {
    model.metadata.get(KEY).is_some_and(|stored| {
        let text = stored.as_str();
        text.is_none_or(|text| text.contains("\"wrapped\"") || text.contains("\"annotated\""))
    })
}

/// A value takes far more room in memory than as text. Commas within strings count too.
fn check_size(text: &str) -> Result<()> {
    limits::ENVELOPE.check(text.bytes().filter(|&byte| byte == b',').count() as u64)
}

/// A digest of the stored tensors' names, types and shapes. Other tools copy keys blindly while
/// they change tensors, and this is how that shows.
fn fingerprint(model: &Model) -> String {
    let mut tensors = Vec::from_iter(model.tensors());
    tensors.sort_unstable_by_key(|tensor| tensor.name());
    let mut hasher = DigestAlgorithm::SHA256.hasher();
    for tensor in tensors {
        // ggml's type 42 reads back as either of its meanings, or as neither.
        let dtype = tensor.dtype.to_string();
        let dtype = if matches!(&*dtype, "q2_0" | "q2_0_128") { "ggml_42" } else { &dtype };
        hasher.update(
            format!("{}\n", serde_json::json!([tensor.name(), dtype, tensor.shape])).as_bytes(),
        );
    }
    hasher.finish().to_string()
}
