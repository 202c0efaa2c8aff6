//! From what a user names to one model: detection, folders, indexes and shards.

mod checkpoint;
mod choice;
mod cut;
mod detect;
mod folder;
#[cfg(feature = "hub")]
mod hub;
mod impostor;
mod left_out;
mod listing;
mod ollama;
mod one;
mod pieces;
#[cfg(feature = "remote")]
mod remote;
mod shards;
mod side_files;

use std::io::{self, Read};
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use self::listing::LocalFolder;
use crate::error::{Error, Result};
use crate::format::{self, safetensors};
use crate::io::{ByteSource, Source};
use crate::model::{Format, Model, limits};
use crate::store::journal;

/// Opens a file, any part of a split model or of a checkpoint in pieces, an index or a folder.
/// Only headers are read.
///
/// The format is told by content. If you name one file, the model has only what that file holds.
/// Name its folder, its index or a numbered shard to include the config and the tokenizer.
///
/// With the `hub` feature, `hf://OWNER/NAME[@REVISION][/PATH]` opens a repository on the Hugging
/// Face Hub, or a file or folder in it. The files that it needs are first fetched into the Hub's
/// shared cache, unless [`OpenOptions::stream`] is set. With the `remote` feature, `http://`,
/// `https://` and `s3://` addresses are read in place.
pub fn open(source: impl AsRef<Path>) -> Result<Model> {
    OpenOptions::new().open(source)
}

/// Completes a set of files that a killed run left half replaced. A lone file that is there is whole.
fn recover(path: &Path) {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    if path.is_dir() {
        journal::recover(path);
    } else if !path.exists() || format::Numbered::parse(&name).is_some() {
        path.parent().into_iter().for_each(journal::recover);
    }
}

type DownloadListener = dyn Fn(&str, u64, u64) -> ControlFlow<()> + Send + Sync;

/// Other ways to open a model than [`open`].
#[derive(Clone, Default)]
pub struct OpenOptions {
    on_download: Option<Arc<DownloadListener>>,
    is_stopped: Option<Arc<dyn Fn() -> bool + Send + Sync>>,
    side_files: Vec<String>,
    config: Option<PathBuf>,
    stores: Vec<PathBuf>,
    stream: bool,
    skips_digests: bool,
}

impl std::fmt::Debug for OpenOptions {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("OpenOptions").finish_non_exhaustive()
    }
}

impl OpenOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Calls `listener(file, bytes done, bytes in all)` while a file is fetched. If it breaks,
    /// opening ends with [`ErrorKind::Cancelled`](crate::ErrorKind::Cancelled), and the next try
    /// goes on from there. The name comes from the server: [`escape`](crate::escape) it.
    #[must_use]
    pub fn on_download(
        mut self,
        listener: impl Fn(&str, u64, u64) -> ControlFlow<()> + Send + Sync + 'static,
    ) -> Self {
        self.on_download = Some(Arc::new(listener));
        self
    }

    /// Asks `is_stopped` in each pause before a server is tried again, also after opening. If it is
    /// true, the read ends with [`ErrorKind::Cancelled`](crate::ErrorKind::Cancelled).
    #[must_use]
    pub fn stop_when(mut self, is_stopped: impl Fn() -> bool + Send + Sync + 'static) -> Self {
        self.is_stopped = Some(Arc::new(is_stopped));
        self
    }

    /// Also takes the files of a folder that match `pattern` as side files, such as `notes/*.txt`,
    /// and follows them if they are links. By default only the files that loaders read, the code
    /// that `auto_map` names, the model card and the licence are side files. Opening fails if no
    /// side file matches.
    #[must_use]
    pub fn side_file(mut self, pattern: impl Into<String>) -> Self {
        self.side_files.push(pattern.into());
        self
    }

    /// Takes the config, the tokenizer and the other side files from the local `folder`, for
    /// weights that were saved without them. They replace the model's own of the same kinds.
    #[must_use]
    pub fn config(mut self, folder: impl Into<PathBuf>) -> Self {
        self.config = Some(folder.into());
        self
    }

    /// Also looks in `folder` for the shards of a `.zt`: as `blobs/ALGORITHM/HEX`, `ALGORITHM/HEX`
    /// or `HEX`, or under any name by size and digest.
    #[must_use]
    pub fn store(mut self, folder: impl Into<PathBuf>) -> Self {
        self.stores.push(folder.into());
        self
    }

    /// Reads the files of an `hf://` source in place, by ranges, unless the cache has them already.
    #[must_use]
    pub fn stream(mut self, stream: bool) -> Self {
        self.stream = stream;
        self
    }

    /// By default, whatever is converted, compared or loaded is held to the digests at hand: those
    /// of a `.zt`, a `.trit` and a zip archive, and the name of a blob of the Hub or of Ollama. With
    /// `false` the model is read as if it had none, so damage can pass.
    #[must_use]
    pub fn check_digests(mut self, check: bool) -> Self {
        self.skips_digests = !check;
        self
    }

    /// Like [`open`], with these options.
    pub fn open(&self, source: impl AsRef<Path>) -> Result<Model> {
        let path = source.as_ref();
        if let Some(model) = path.to_str().and_then(|text| self.read_remote(text)) {
            return self.finish(model?);
        }
        recover(path);
        let kind = crate::io::metadata(path).map_err(|error| error.in_file(path.display()))?;
        if kind.is_dir() {
            return self.finish(folder::read(&LocalFolder::new(path, self))?);
        }
        if !kind.is_file() {
            let pipe =
                std::fs::File::open(path).map_err(|e| Error::from(e).in_file(path.display()))?;
            return self.open_reader(&path.display().to_string(), pipe);
        }
        self.finish(match (path.parent(), path.file_name().and_then(|name| name.to_str())) {
            (Some(parent), Some(name)) => {
                match folder::read_named(&LocalFolder::new(parent, self), name) {
                    Err(error) if error.rule() == Some(ollama::RULE) => {
                        ollama::read(path, self).map_err(|error| error.in_file(path.display()))?
                    }
                    model => model?,
                }
            }
            _ => self.read_lone(&Source::open(path)?)?,
        })
    }

    /// Opens one file's bytes in memory. They are kept, not copied.
    pub fn open_bytes(&self, bytes: impl AsRef<[u8]> + Send + Sync + 'static) -> Result<Model> {
        self.finish(self.read_lone(&Source::memory("memory", bytes))?)
    }

    /// Opens one file's bytes wherever `source` finds them. `name` stands for it in errors.
    pub fn open_source(&self, name: &str, source: impl ByteSource + 'static) -> Result<Model> {
        self.finish(self.read_lone(&Source::custom(name, source))?)
    }

    /// Opens the one file that `reader` yields, by way of a temporary file. `name` stands for it in
    /// errors.
    pub fn open_reader(&self, name: &str, reader: impl Read) -> Result<Model> {
        let spool = || {
            let mut reader = reader;
            let mut head = Vec::new();
            reader.by_ref().take(format::HEAD_LEN).read_to_end(&mut head)?;
            // Asked first, so that an endless stream of something else ends here.
            detect::identify(&head, name)?;
            let mut file = tempfile::tempfile()?;
            io::copy(&mut head.as_slice(), &mut file)?;
            io::copy(&mut reader, &mut file)?;
            Source::from_file(file, Path::new(name))
        };
        let mut model = self.read_lone(&spool().map_err(|error| error.in_file(name))?)?;
        model.notes.push(format!("{name} cannot seek, so it was spooled to a temporary file"));
        self.finish(model)
    }

    /// Reads exactly one safetensors frame into memory and leaves `stream` just after it. Gives
    /// `None` if the stream has ended.
    pub fn read_frame(&self, mut stream: impl Read) -> Result<Option<Model>> {
        let Some(frame) = safetensors::read_frame(&mut stream)? else { return Ok(None) };
        let model =
            format::container(Format::SAFETENSORS).read(&Source::memory("stream", frame))?;
        self.finish(model).map(Some)
    }

    /// `None` if `text` is no address.
    fn read_remote(&self, text: &str) -> Option<Result<Model>> {
        #[cfg_attr(not(feature = "remote"), allow(unused_variables))]
        let (scheme, rest) = crate::io::remote::split_address(text)?;
        Some(match scheme {
            #[cfg(feature = "hub")]
            "hf" => hub::read(rest, self),
            #[cfg(feature = "remote")]
            "s3" => remote::read_bucket(rest, self),
            #[cfg(feature = "remote")]
            "http" | "https" => remote::read_web(&format!("{scheme}://{rest}"), self),
            _ => Err(crate::io::remote::lacking_feature(scheme)),
        })
    }

    fn read_lone(&self, source: &Source) -> Result<Model> {
        detect::read(source, format::Surroundings { home: None, stores: &self.stores })
    }

    /// The steps that need the whole model, after its files have been joined.
    fn finish(&self, mut model: Model) -> Result<Model> {
        if let Some(container) = model.container() {
            container.check_whole(&model)?;
            model.provenance.is_ordered = container.tensor_order().is_none();
        }
        crate::fit::envelope::restore(&mut model)
            .map_err(|error| error.in_file(&model.provenance.sources[0]))?;
        if let Some(folder) = &self.config {
            let given = side_files::of_config_folder(&LocalFolder::new(folder, self), &model)?;
            side_files::replace(&mut model, given);
        }
        side_files::check_asked(self, &model)?;
        limits::check_tensors_of_files(&model)
            .map_err(|error| error.in_file(&model.provenance.sources[0]))?;
        if model.container().is_some_and(|container| container.in_folder().is_self_contained) {
            model.provenance.opened_keys = model.metadata.clone();
        }
        model.collect_digests(!self.skips_digests)?;
        Ok(model)
    }
}
