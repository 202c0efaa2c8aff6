//! `.trit` version 0 to version 1: the same tensors, trits, scales and config in the new layout.

mod v0;

use std::path::Path;

use crate::convert::{ConvertOptions, Report, convert};
use crate::error::Result;
use crate::io::Source;
use crate::model::Format;

/// Writes the `.trit` version 0 file `old` as version 1 to `new`. Nothing else reads version 0.
///
/// `options` is as for [`convert`], but the format is always `.trit` and no tensor is ternarized.
pub fn upgrade(
    old: impl AsRef<Path>,
    new: impl AsRef<Path>,
    options: &ConvertOptions,
) -> Result<Report> {
    let source = Source::open(old.as_ref())?;
    let model = v0::read(&source).map_err(|error| error.in_file(&source))?;
    convert(&model, new, &options.clone().format(Format::TRIT))
}
