//! Undoing what trainers and other makers do to a checkpoint, before any family sees it.
//!
//! Every step is lazy, and leaves a checkpoint alone unless its names or shapes show the need. So
//! a clean one comes back untouched, and a second pass changes nothing.

mod label;
mod mlx;
mod native;
mod params;
mod wrappers;

use serde_json::Value as Json;

pub(crate) use self::label::label;
pub(crate) use self::mlx::{MlxLayout, MlxModule, is_quantized_mlx, text_config_mut, to_mlx};
pub(crate) use self::wrappers::{is_training_state, without_wrappers};
use crate::error::Result;
use crate::model::{Model, SideFile, Tensor};

/// Whether a file of or beside `model` says which architecture it has.
pub(crate) fn has_settings(model: &Model) -> bool {
    let has = |name| model.side_file_or_neighbour(name).is_some();
    has(SideFile::CONFIG) || (has(params::FILE) && native::is_native(model))
}

/// `model` as `save_pretrained` would have saved it. Without settings, it is left as it is.
pub(crate) fn checkpoint(mut model: Model) -> Result<Model> {
    if [SideFile::CONFIG, params::FILE].iter().all(|name| model.side_file(name).is_none()) {
        return Ok(model);
    }
    let stored = model.config()?.unwrap_or_default();
    let mut config = stored.clone();
    wrappers::remove(&mut model, &mut config)?;
    native::convert(&mut model, &mut config)?;
    mlx::undo(&mut model, &mut config)?;
    wrappers::restore_embeddings(&mut model, &config)?;
    if config != stored {
        set_config(&mut model, &config);
    }
    Ok(model)
}

fn set_config(model: &mut Model, config: &Json) {
    let file = SideFile::of_json(SideFile::CONFIG, config);
    match model.side_files.iter_mut().find(|file| file.name == SideFile::CONFIG) {
        Some(old) => *old = file,
        None => model.side_files.push(file),
    }
}

/// That of the text model, if the config wraps one.
pub(crate) fn model_type(config: &Json) -> &str {
    let inner = config["text_config"]["model_type"].as_str();
    inner.or(config["model_type"].as_str()).unwrap_or_default()
}

/// Puts the tensors that `change` makes of each tensor in its place. `change` is also given the
/// model as it was.
fn rewrite<Made: IntoIterator<Item = Tensor>>(
    model: &mut Model,
    mut change: impl FnMut(&Tensor, &Model) -> Result<Made>,
) -> Result<()> {
    let stored = model.clone();
    model.clear_tensors();
    let (mut tensors, mut faults) = (Vec::new(), Vec::new());
    for tensor in stored.tensors() {
        change(tensor, &stored).map_or_else(|it| faults.push(Err(it)), |it| tensors.extend(it));
    }
    model.extend(faults.into_iter().chain(tensors.into_iter().map(Ok)))
}
