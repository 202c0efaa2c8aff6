//! Undoing what trainers and other makers do to a checkpoint, before any family sees it.

use crate::error::Result;
use crate::model::{Model, SideFile};

/// Whether a file of or beside `model` says which architecture it has.
pub(crate) fn has_settings(model: &Model) -> bool {
    model.side_file_or_neighbour(SideFile::CONFIG).is_some()
}

/// `model` as `save_pretrained` would have saved it.
pub(crate) fn checkpoint(model: Model) -> Result<Model> {
    Ok(model)
}
