//! Noticing an input that is no whole model: a lone data shard, or a file that changed while read.

use crate::error::{Error, Result};
use crate::io::Source;
use crate::model::{Model, Part};

impl Model {
    /// Refuses a file whose bytes only another file describes: it would pass for an empty model.
    pub(crate) fn check_describes_tensors(&self) -> Result<()> {
        match self.provenance.sources.first().filter(|_| self.provenance.is_data_shard) {
            None => Ok(()),
            Some(file) => Err(Error::refused("zt.data_shard", "this is a data shard, not a model")
                .in_file(file)
                .with_hint("name its root, which alone says what it holds")),
        }
    }

    /// Fails if one of its files has been written to since it was opened: what was read from it
    /// may then be a mixture of two models.
    pub(crate) fn check_unchanged(&self) -> Result<()> {
        let provenance = &self.provenance;
        let optimizer = provenance.training.iter().flat_map(|training| &training.optimizer);
        let files = provenance.sources.iter().chain(&provenance.index).chain(optimizer);
        // A model that was put together by hand has its files only behind its parts.
        let parts = self.tensors().iter().flat_map(|tensor| tensor.parts());
        let mut sources = sources_of(parts.chain(self.side_files.iter().map(|file| &file.data)));
        sources.extend(files.cloned());
        check_sources(sources)
    }
}

/// Like [`Model::check_unchanged`], for the files behind `parts`.
pub(crate) fn check_parts<'a>(parts: impl IntoIterator<Item = &'a Part>) -> Result<()> {
    check_sources(sources_of(parts))
}

fn sources_of<'a>(parts: impl IntoIterator<Item = &'a Part>) -> Vec<Source> {
    let mut sources = Vec::<Source>::new();
    for part in parts {
        part.inputs(0..part.len, &mut |source, _| {
            if sources.last().is_none_or(|last| last.identity() != source.identity()) {
                sources.push(source.clone());
            }
        });
    }
    sources
}

fn check_sources(mut sources: Vec<Source>) -> Result<()> {
    sources.sort_by_key(Source::identity);
    sources.dedup_by_key(|source| source.identity());
    sources.iter().try_for_each(Source::check_unchanged)
}
