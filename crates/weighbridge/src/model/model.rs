//! Tensors, metadata and side files together.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use super::{Data, Format, Metadata, Name, Notes, Part, Provenance, SideFile, Tensor};
use crate::error::{Error, ErrorKind, Result};
use crate::io::Source;

/// A model in any format: tensors in order, metadata in order, and side files.
///
/// Opening one reads headers only. It can be shared between threads, and changing it never
/// touches the file that it came from.
#[derive(Clone, Default)]
pub struct Model {
    /// Clones share it until one changes, since each step of a conversion keeps a model.
    table: Arc<Table>,
    pub(crate) metadata: Metadata,
    pub(crate) side_files: Vec<SideFile>,
    pub(crate) provenance: Provenance,
    pub(crate) notes: Notes,
    /// Opened models that its tensors were taken from, whose digests cover them.
    pub(crate) lenders: Vec<Arc<Model>>,
}

#[derive(Clone, Default)]
struct Table {
    tensors: Vec<Tensor>,
    positions: HashMap<Name, usize>,
}

impl Model {
    /// An empty model, to fill and write.
    pub fn new() -> Self {
        Self::default()
    }

    /// The format that it was read from.
    pub fn format(&self) -> Option<Format> {
        self.provenance.format
    }

    /// The tensors, in stored order.
    pub fn tensors(&self) -> &[Tensor] {
        &self.table.tensors
    }

    /// The tensor called `name`, if there is one.
    pub fn get(&self, name: &str) -> Option<&Tensor> {
        self.table.positions.get(name).map(|&position| &self.table.tensors[position])
    }

    /// The tensor called `name`, or an error that names it.
    pub fn tensor(&self, name: &str) -> Result<&Tensor> {
        self.get(name).ok_or_else(|| {
            Error::new(ErrorKind::NotFound, "the model has no such tensor")
                .with_rule("tensor.missing")
                .in_tensor(name)
        })
    }

    /// Tied weights: each tensor that shares the stored bytes of an earlier one, with that one.
    pub fn aliases(&self) -> Vec<(&Tensor, &Tensor)> {
        let mut firsts = HashMap::new();
        let stored = self.table.tensors.iter().filter(|tensor| tensor.byte_len() > 0);
        let pairs = stored.filter_map(|tensor| {
            Some((tensor, *firsts.entry(tensor.data().ok()?.identity()).or_insert(tensor)))
        });
        pairs.filter(|(tensor, first)| tensor.name != first.name).collect()
    }

    /// The architecture that the model claims, by its keys or its `config.json`.
    pub fn architecture(&self) -> Option<String> {
        let configured = || {
            let config = self.config().ok()??;
            let name = config["model_type"].as_str().or(config["architectures"][0].as_str());
            name.map(str::to_owned)
        };
        self.metadata.string("general.architecture").map(str::to_owned).or_else(configured)
    }

    /// Its `config.json`, if it has one.
    pub(crate) fn config(&self) -> Result<Option<serde_json::Value>> {
        self.side_file(SideFile::CONFIG).map(SideFile::json).transpose()
    }

    /// Adds a tensor at the end. Its name must be new.
    pub fn push(&mut self, tensor: Tensor) -> Result<()> {
        if self.table.positions.contains_key(&*tensor.name) {
            return Err(Error::malformed("tensor.duplicate", "two tensors have this name")
                .in_tensor(&tensor.name));
        }
        let table = Arc::make_mut(&mut self.table);
        table.positions.insert(tensor.name.clone(), table.tensors.len());
        table.tensors.push(tensor);
        Ok(())
    }

    /// Has every job on this model check the digests of `lender`, which some tensors came from.
    #[doc(hidden)]
    pub fn borrows_from(&mut self, lender: &Arc<Model>) {
        if !self.lenders.iter().any(|known| Arc::ptr_eq(known, lender)) {
            self.lenders.push(lender.clone());
        }
    }

    /// The model's keys and values.
    pub fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    /// The model's keys and values, to change.
    pub fn metadata_mut(&mut self) -> &mut Metadata {
        &mut self.metadata
    }

    /// The files that came with the weights.
    pub fn side_files(&self) -> &[SideFile] {
        &self.side_files
    }

    /// Adds or replaces a side file, or with `None` removes it.
    pub fn set_side_file(&mut self, name: &str, bytes: Option<Vec<u8>>) -> Result<()> {
        if bytes.is_some() && !SideFile::is_side_file(name) {
            return Err(Error::invalid("no side file can have this name").in_file(name));
        }
        self.side_files.retain(|file| file.name != name);
        self.side_files.extend(bytes.map(|bytes| SideFile::inline(name, bytes)));
        Ok(())
    }

    /// The side file called `name`, such as `config.json`.
    pub(crate) fn side_file(&self, name: &str) -> Option<&SideFile> {
        self.side_files.iter().find(|file| file.name == name)
    }

    /// The side file called `name`, or else the file of that name beside weights that were named.
    pub(crate) fn side_file_or_neighbour(&self, name: &str) -> Option<&SideFile> {
        self.side_files.iter().chain(&self.provenance.neighbours).find(|file| file.name == name)
    }

    /// It with the files that lie beside its named weights file as side files of its own.
    pub(crate) fn with_neighbours(mut self) -> Self {
        let mut neighbours = std::mem::take(&mut self.provenance.neighbours);
        neighbours.retain(|file| self.side_file(&file.name).is_none());
        self.side_files.append(&mut neighbours);
        self
    }

    /// Which of `sources` holds `tensor`, unless it is computed or comes from elsewhere.
    pub(crate) fn file_of(&self, tensor: &Tensor) -> Option<usize> {
        let Data::Extent { source, .. } = &tensor.parts.first()?.data else { return None };
        self.provenance.sources.iter().position(|file| file.identity() == source.identity())
    }

    /// What opening found worth telling, such as files that were left out. The text may quote the
    /// input: [`escape`](crate::escape) it for a terminal.
    pub fn notes(&self) -> &[String] {
        self.notes.known()
    }

    /// An empty model that a reader is about to fill from `source`.
    pub(crate) fn read_from(format: Format, source: &Source) -> Self {
        let (format, sources) = (Some(format), vec![source.clone()]);
        Self {
            provenance: Provenance { format, sources, ..Provenance::default() },
            ..Self::default()
        }
    }

    /// Adds a tensor that was made from `stored`, whose digest then vouches for it.
    pub(crate) fn push_backed(&mut self, tensor: Tensor, stored: &Part) -> Result<()> {
        if stored.digest().is_some() && tensor.parts.iter().any(|part| part.digest().is_none()) {
            self.provenance.backing.push((tensor.name.clone(), stored.clone()));
        }
        self.push(tensor)
    }

    /// Removes and returns all tensors, for a transform to push back what it makes of them.
    pub(crate) fn take_tensors(&mut self) -> Vec<Tensor> {
        let table = std::mem::take(&mut self.table);
        Arc::try_unwrap(table).map_or_else(|shared| shared.tensors.clone(), |own| own.tensors)
    }

    pub(crate) fn clear_tensors(&mut self) {
        self.table = Arc::default();
    }

    /// Adds each of `tensors`, and reports all that are errors together.
    pub(crate) fn extend(
        &mut self,
        tensors: impl IntoIterator<Item = Result<Tensor>>,
    ) -> Result<()> {
        let (tensors, table) = (tensors.into_iter(), Arc::make_mut(&mut self.table));
        table.tensors.reserve(tensors.size_hint().0);
        table.positions.reserve(tensors.size_hint().0);
        let faults = tensors.filter_map(|tensor| tensor.and_then(|t| self.push(t)).err());
        Error::all(faults.collect(), "tensors cannot be converted")
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Model")
            .field("format", &self.provenance.format)
            .field("tensors", &self.table.tensors.len())
            .field("keys", &self.metadata.len())
            .field("side_files", &self.side_files.len())
            .finish()
    }
}
