//! Everything that a conversion reads, as one list.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use super::ConvertOptions;
use super::edit::Edits;
use super::merge::Angles;
use super::sources::Sources;
use crate::error::{Error, Result};
use crate::exec::Workers;
use crate::io::Source;
use crate::model::{Data, Model, SideFile};
use crate::store::{Destination, Medium};

pub(super) struct Inputs {
    /// The sources, then their adapters and the base, and one that stands for any other files.
    pub(super) models: Vec<Model>,
    /// How many of those give the output its values.
    with_values: usize,
    /// Files that the caller has read itself.
    protected: Vec<PathBuf>,
    /// The options that say which of their values go where, which no header need show.
    pub(super) edits: String,
    angles: Angles,
}

impl Inputs {
    pub(super) fn of(sources: Sources, edits: &Edits, options: &ConvertOptions) -> Result<Self> {
        let Sources { opened, angles, .. } = sources;
        let merge =
            options.merge.as_ref().map(|merge| Ok::<_, Error>((merge.method, merge.factors()?)));
        let pruned = (&options.pruned, options.quant.as_ref().map(|quant| &quant.prune_layers));
        let choices = (merge.transpose()?, &options.excluded, &options.renames, pruned);
        let mut inputs = Self::of_source(&opened[0], options);
        if options.merge.is_some() {
            let own = opened.iter().filter_map(|model| model.provenance.adapter.as_deref());
            inputs.models.extend(opened[1..].iter().chain(own).cloned());
        }
        (inputs.edits, inputs.angles) = (format!("{choices:?}"), angles);
        inputs.models.extend(edits.adapters.iter().map(|adapter| Model::clone(&adapter.model)));
        inputs.with_values = inputs.models.len();
        let mut others = Model::new();
        if let Some(folder) = &edits.tokenizer {
            crate::arch::replace_tokenizer(&mut others, folder)?;
        }
        if let Some(path) = options.quant.as_ref().and_then(|quant| quant.imatrix.as_ref()) {
            others.provenance.sources.push(Source::open(path)?);
        }
        inputs.models.extend(options.base.iter().cloned().chain([others]));
        Ok(inputs)
    }

    pub(super) fn of_source(source: &Model, options: &ConvertOptions) -> Self {
        Self {
            models: vec![source.clone()],
            with_values: 1,
            protected: options.protected.clone(),
            edits: String::new(),
            angles: Angles::default(),
        }
    }

    /// Reads them for what a merge must know of whole tensors.
    pub(super) fn measure(&self, workers: &Workers) -> Result<()> {
        self.angles.measure(workers)
    }

    /// The models whose tensors reach the output.
    pub(super) fn with_values(&self) -> &[Model] {
        &self.models[..self.with_values]
    }

    /// Whether they were opened from somewhere that a later run can find them again.
    pub(super) fn outlive_the_process(&self) -> bool {
        let lasts = |source: &Source| source.path().is_some() || source.version().is_some();
        self.with_values().iter().all(|model| model.provenance.sources.first().is_some_and(lasts))
    }

    /// Fails if any has been written to since it was opened.
    pub(super) fn check_unchanged(&self) -> Result<()> {
        self.models.iter().try_for_each(Model::check_unchanged)
    }

    /// Refuses to replace an input, by whatever path or link, in writing the files `names`.
    pub(super) fn check_spared(&self, destination: &Destination, names: &[&str]) -> Result<()> {
        let sources = self.models.iter().flat_map(files_of);
        let endangered = match destination.medium {
            Medium::Stream => None,
            Medium::Bucket => {
                let folder = destination.folder.join("").display().to_string();
                let is_replaced =
                    |name: &str| destination.is_other_form(name) || names.contains(&name);
                sources
                    .map(ToString::to_string)
                    .find(|address| address.strip_prefix(&folder).is_some_and(is_replaced))
            }
            Medium::Disk => {
                let inputs = sources
                    .filter_map(Source::path)
                    .chain(self.protected.iter().map(PathBuf::as_path));
                let inputs = HashSet::<_>::from_iter(inputs.filter_map(file_identity));
                let replaced = destination
                    .replaced(names, true)?
                    .into_iter()
                    .map(|name| destination.path_of(&name));
                let mut replaced = replaced
                    .filter(|path| file_identity(path).is_some_and(|it| inputs.contains(&it)));
                replaced.next().map(|path| path.display().to_string())
            }
        };
        endangered.map_or(Ok(()), |file| {
            let error = Error::refused("output.is_input", "this output is also an input");
            Err(error.in_file(file).with_hint("write to another name"))
        })
    }
}

fn files_of(model: &Model) -> impl Iterator<Item = &Source> {
    let provenance = &model.provenance;
    fn stored(file: &SideFile) -> Option<&Source> {
        if let Data::Extent { source, .. } = &file.data.data { Some(source) } else { None }
    }
    let side_files = model.side_files.iter().chain(&provenance.neighbours).filter_map(stored);
    let optimizer = provenance.training.iter().flat_map(|training| &training.optimizer);
    provenance.sources.iter().chain(&provenance.index).chain(optimizer).chain(side_files)
}

#[cfg(unix)]
fn file_identity(path: &Path) -> Option<(u64, u64)> {
    use std::os::unix::fs::MetadataExt;
    path.metadata().ok().map(|metadata| (metadata.dev(), metadata.ino()))
}

#[cfg(not(unix))]
fn file_identity(path: &Path) -> Option<PathBuf> {
    path.canonicalize().ok()
}
