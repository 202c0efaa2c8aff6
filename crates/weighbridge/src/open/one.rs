//! Opening one tensor without the rest of its model.

use std::path::Path;

use super::OpenOptions;
use crate::error::{Error, Result};
use crate::format::{HEAD_LEN, containers};
use crate::io::Source;
use crate::model::{Model, Tensor};

impl OpenOptions {
    /// The tensor called `name` of the model at `source`. Where the format has an index, as
    /// Hurray has, the other tensors' descriptions are neither read nor checked.
    pub fn open_tensor(&self, source: impl AsRef<Path>, name: &str) -> Result<Tensor> {
        let path = source.as_ref();
        match by_index(path, name).map_err(|error| error.in_file(path.display()))? {
            Some(tensor) => Ok(tensor),
            None => self.open(path)?.tensor(name).cloned(),
        }
    }
}

impl Model {
    /// The tensor of a model that has exactly one, whatever it is called.
    pub fn only_tensor(&self) -> Result<&Tensor> {
        match self.tensors() {
            [only] => Ok(only),
            all => Err(Error::invalid(format!("the model has {} tensors, not one", all.len()))
                .with_rule("tensor.ambiguous")
                .with_hint("name the tensor")),
        }
    }
}

fn by_index(path: &Path, name: &str) -> Result<Option<Tensor>> {
    let Ok(source) = Source::open(path) else { return Ok(None) };
    let head = source.read_vec(0, source.len().min(HEAD_LEN))?;
    let container = containers().find(|container| container.recognizes(&head));
    let model = container.map(|container| container.read_one(&source, name)).transpose()?;
    let model = model.flatten().filter(|model| !crate::fit::envelope::may_change_tensors(model));
    Ok(model.and_then(|model| model.get(name).cloned()))
}
