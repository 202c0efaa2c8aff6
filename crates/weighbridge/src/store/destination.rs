//! Where output goes, and what it would replace there.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::{fmt, fs, io};

use crate::error::{Error, ErrorKind, Result};
use crate::format::safetensors::index;
use crate::format::{self, Numbered, Writable};
use crate::io::remote::{lacking_feature, split_address};
use crate::model::{Format, SideFile};

const USUAL_WEIGHTS: &str = "model.safetensors";
const CONFIG: &str = "config.json";
const ADAPTER_CONFIG: &str = "adapter_config.json";
/// The one inner folder whose files a loader takes without being told their names.
pub(super) const TEMPLATES: &str = "additional_chat_templates";

/// A file, or a Hugging Face folder.
#[derive(Clone, Debug)]
pub(crate) struct Destination {
    /// The folder that the outputs land in.
    pub(crate) folder: PathBuf,
    pub(crate) medium: Medium,
    /// The name of the weights, were they one file.
    weights: String,
    /// Whether the folder itself is the model.
    is_folder: bool,
    /// Whether the files join a model that is the folder, and so are built where that is.
    joins_folder: bool,
    /// In a training checkpoint: a file that no new checkpoint may inherit.
    stale_in_checkpoint: Option<&'static str>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Medium {
    Disk,
    Bucket,
    /// A caller's sink, a device or a named pipe.
    Stream,
}

impl Destination {
    /// A path that ends in a separator is a folder.
    pub(crate) fn new(path: &Path) -> Result<Self> {
        if let Some((scheme, rest)) = path.to_str().and_then(split_address) {
            return Self::remote(scheme, rest);
        }
        if path.to_string_lossy().ends_with(std::path::is_separator) {
            return Ok(Self::of(Medium::Disk, path.components().collect(), None));
        }
        if path.is_dir() {
            return Err(Error::invalid("this is a folder")
                .in_file(path.display())
                .with_hint("end it with / to write a Hugging Face folder, or name a file in it"));
        }
        let file = path.file_name().and_then(|name| name.to_str()).ok_or_else(|| {
            Error::invalid("the output needs a file name in UTF-8").in_file(path.display())
        })?;
        let is_device = path.metadata().is_ok_and(|found| !found.is_file());
        let medium = if is_device { Medium::Stream } else { Medium::Disk };
        Ok(Self::of(medium, super::disk::parent(path).to_owned(), Some(file)))
    }

    /// A caller's sink.
    pub(crate) fn stream() -> Self {
        Self::of(Medium::Stream, ".".into(), Some("-"))
    }

    pub(crate) fn checkpoint(folder: &Path, weights: &str, stale: &'static str) -> Result<Self> {
        if folder.to_str().and_then(split_address).is_some() {
            let error = Error::invalid("a checkpoint needs a local folder");
            return Err(error.with_rule("output.remote"));
        }
        if folder.is_file() || folder.as_os_str().is_empty() {
            return Err(Error::invalid("a checkpoint needs a folder").in_file(folder.display()));
        }
        let folder = Self::of(Medium::Disk, folder.components().collect(), None);
        Ok(Self { stale_in_checkpoint: Some(stale), ..folder.with_weights_name(weights) })
    }

    fn remote(scheme: &str, rest: &str) -> Result<Self> {
        if scheme != "s3" {
            return Err(Error::invalid(format!("nothing can be written to {scheme}://"))
                .in_file(format!("{scheme}://{rest}"))
                .with_rule("output.remote")
                .with_hint("write to a file or to s3://"));
        }
        if !cfg!(feature = "remote") {
            return Err(lacking_feature(scheme));
        }
        // An address that is not valid is not quoted, since it may have a password in it.
        let (folder, file) = rest
            .rsplit_once('/')
            .filter(|_| !rest.split('/').take(1).any(|bucket| bucket.contains([':', '@'])))
            .ok_or_else(|| {
                Error::invalid("this is no destination on S3")
                    .with_rule("s3.address")
                    .with_hint("write s3://BUCKET/FILE or s3://BUCKET/FOLDER/")
            })?;
        let file = Some(file).filter(|file| !file.is_empty());
        Ok(Self::of(Medium::Bucket, format!("s3://{folder}").into(), file))
    }

    fn of(medium: Medium, folder: PathBuf, file: Option<&str>) -> Self {
        let (weights, is_folder) = (file.unwrap_or(USUAL_WEIGHTS).to_owned(), file.is_none());
        Self { folder, medium, weights, is_folder, joins_folder: false, stale_in_checkpoint: None }
    }

    /// For further files in `folder`, such as `name`, that are published with this destination's.
    pub(crate) fn companion(&self, folder: &Path, name: &str) -> Self {
        let joins_folder = self.is_folder && self.folder == folder;
        Self { joins_folder, ..Self::of(self.medium, folder.to_owned(), Some(name)) }
    }

    /// The same, with the weights of a folder under the name that its loader looks for.
    pub(crate) fn with_weights_name(self, name: &str) -> Self {
        if self.is_folder { Self { weights: name.to_owned(), ..self } } else { self }
    }

    /// The folder of a destination on S3, as `BUCKET/PREFIX`.
    #[cfg(feature = "remote")]
    pub(crate) fn in_bucket(&self) -> &str {
        self.folder.to_str().and_then(|folder| folder.strip_prefix("s3://")).unwrap_or_default()
    }

    pub(crate) fn is_folder(&self) -> bool {
        self.is_folder
    }

    /// Whether the folder that the files land in is published as a whole.
    pub(super) fn is_in_model_folder(&self) -> bool {
        self.is_folder || self.joins_folder
    }

    pub(super) fn is_checkpoint(&self) -> bool {
        self.stale_in_checkpoint.is_some()
    }

    pub(crate) fn weights_name(&self) -> &str {
        &self.weights
    }

    /// The path of the output called `name`, as the user would write it.
    pub(crate) fn path_of(&self, name: &str) -> PathBuf {
        if self.folder == Path::new(".") { name.into() } else { self.folder.join(name) }
    }

    /// The format that was asked for, or else the one that the name gives.
    pub(crate) fn container(&self, asked: Option<Format>) -> Result<&'static dyn Writable> {
        let error = match asked.or_else(|| Format::from_extension(&self.weights)) {
            Some(asked) if self.is_folder && asked != format::OF_FOLDERS => {
                Error::invalid(format!("a folder holds {}, not {asked}", format::OF_FOLDERS))
                    .with_hint("name a file in the folder")
            }
            Some(format) => return format::writable(format).map_err(|error| error.in_file(self)),
            None => {
                let known = format::writables().filter_map(|row| row.extensions().first());
                let known = Vec::from_iter(known.map(|extension| format!(".{extension}")));
                Error::invalid("its name does not say which format to write")
                    .with_hint(format!("end it with {}, or / for a folder", known.join(", ")))
                    .with_option("to keep the name", "format", "FORMAT")
            }
        };
        Err(error.in_file(self))
    }

    /// Whether `name` is these weights, whole or as a shard or an index.
    pub(crate) fn is_other_form(&self, name: &str) -> bool {
        name == self.weights
            || Some(name) == self.stale_in_checkpoint
            || name.strip_suffix(index::SUFFIX) == Some(&self.weights)
            || Numbered::parse(name).is_some_and(|set| set.single() == self.weights)
    }

    /// The files on the disk that writing `names` supersedes: see [`superseded`](Self::superseded).
    pub(crate) fn replaced(&self, names: &[&str], may_replace: bool) -> Result<Vec<String>> {
        let is_there = |name: &&&str| self.path_of(name).symlink_metadata().is_ok();
        let mut present =
            Vec::from_iter(names.iter().filter(is_there).map(|&name| name.to_owned()));
        if self.is_folder || names.len() > 1 {
            present.extend(self.list("")?);
        }
        if self.is_folder && self.path_of(TEMPLATES).is_dir() {
            present.extend(self.list(&format!("{TEMPLATES}/"))?);
        }
        let replaced = self.superseded(&present, names, may_replace)?;
        match replaced.iter().map(|name| self.path_of(name)).find(|path| path.is_dir()) {
            Some(path) => Err(Error::invalid("a folder has this name").in_file(path.display())),
            None => Ok(replaced),
        }
    }

    /// Those of the files `present` that must go when `names` come: files of the same names, and
    /// whatever else of the old model a loader would take. The ones that it starts from come first.
    /// Unless `may_replace`, anything in the way is an error.
    pub(super) fn superseded(
        &self,
        present: &[String],
        names: &[&str],
        may_replace: bool,
    ) -> Result<Vec<String>> {
        let is_there = HashSet::<&str>::from_iter(present.iter().map(String::as_str));
        let mut replaced = indexmap::IndexSet::new();
        replaced.extend(names.iter().rev().copied().filter(|name| is_there.contains(name)));
        let present = present.iter().map(String::as_str);
        let mut weights = Vec::from_iter(present.clone().filter(|name| self.is_other_form(name)));
        weights.sort_by_key(|name| (Numbered::parse(name).is_some(), *name));
        replaced.extend(&weights);
        if !may_replace {
            if self.is_folder && present.clone().any(|name| !name.starts_with('.')) {
                return Err(exists().in_file(self));
            }
            if let Some(name) = replaced.first() {
                return Err(exists().in_file(self.path_of(name).display()));
            }
        }
        if self.is_folder && !self.is_checkpoint() {
            let is_stale =
                |name: &&str| SideFile::is_read_by_loaders(name) && !names.contains(name);
            let mut stale = Vec::from_iter(present.filter(is_stale));
            stale.sort_unstable();
            // Only a whole model shows that the old one's files are no longer wanted.
            let is_whole = names.contains(&CONFIG) || names.contains(&ADAPTER_CONFIG);
            let is_another_kind = stale.contains(&CONFIG) || stale.contains(&ADAPTER_CONFIG);
            if !stale.is_empty() && (weights.is_empty() || !is_whole || is_another_kind) {
                let message = "these existing files do not belong to the new weights, but would be \
                    loaded with them";
                return Err(Error::refused(
                    "output.stale",
                    format!("{message}: {}", stale.join(", ")),
                )
                .in_file(self)
                .with_hint(format!(
                    "move them away, or name {} in this folder to write only the weights",
                    self.weights
                )));
            }
            replaced.extend(stale);
        }
        Ok(replaced.into_iter().map(str::to_owned).collect())
    }

    /// A folder that cannot be listed is an error: old weights in it could outrank the new ones.
    fn list(&self, inner: &str) -> Result<Vec<String>> {
        let name = |entry: io::Result<fs::DirEntry>| {
            Ok(format!("{inner}{}", entry?.file_name().to_string_lossy()))
        };
        match fs::read_dir(self.folder.join(inner)).and_then(|entries| entries.map(name).collect())
        {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
            listed => listed.map_err(|error| Error::from(error).in_file(self.folder.display())),
        }
    }
}

pub(super) fn exists() -> Error {
    Error::new(ErrorKind::AlreadyExists, "it exists already")
        .with_rule("output.exists")
        .with_switch("to replace it", "force")
}

impl fmt::Display for Destination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let path = if self.is_folder { self.folder.join("") } else { self.path_of(&self.weights) };
        path.display().fmt(f)
    }
}
