//! Where output goes, and what it would replace there.

use std::path::{Path, PathBuf};
use std::{fmt, fs, io};

use crate::error::{Error, ErrorKind, Result};
use crate::format::safetensors::index;
use crate::format::{self, Numbered};
use crate::io::remote::{lacking_feature, split_address};
use crate::model::{Data, Format, Model, SideFile};

/// A file, or a Hugging Face folder.
#[derive(Clone, Debug)]
pub(crate) struct Destination {
    /// The folder that the outputs land in.
    pub(crate) folder: PathBuf,
    /// The file within it. `None` if the folder itself is the model.
    file: Option<String>,
    /// In a training checkpoint: the weights' file, and one that no new checkpoint may inherit.
    checkpoint: Option<(&'static str, &'static str)>,
}

impl Destination {
    /// A path that ends in a separator is a folder.
    pub(crate) fn new(path: &Path) -> Result<Self> {
        if let Some((scheme, rest)) = path.to_str().and_then(split_address) {
            return Self::remote(scheme, rest);
        }
        if path.to_string_lossy().ends_with(std::path::is_separator) {
            return Ok(Self { folder: path.components().collect(), file: None, checkpoint: None });
        }
        if path.is_dir() {
            return Err(Error::invalid("this is a folder")
                .in_file(path.display())
                .with_hint("end it with / to write a Hugging Face folder, or name a file in it"));
        }
        let file = path.file_name().and_then(|name| name.to_str()).ok_or_else(|| {
            Error::invalid("the output needs a file name in UTF-8").in_file(path.display())
        })?;
        let folder = path.parent().filter(|parent| !parent.as_os_str().is_empty());
        Ok(Self {
            folder: folder.unwrap_or(Path::new(".")).to_owned(),
            file: Some(file.to_owned()),
            checkpoint: None,
        })
    }

    fn remote(scheme: &str, rest: &str) -> Result<Self> {
        if scheme != "s3" {
            return Err(Error::invalid(format!("nothing can be written to {scheme}://"))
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
        let file = (!file.is_empty()).then(|| file.to_owned());
        Ok(Self { folder: format!("s3://{folder}").into(), file, checkpoint: None })
    }

    /// The folder as `BUCKET/PREFIX`, if it is on S3.
    pub(crate) fn in_bucket(&self) -> Option<&str> {
        self.folder.to_str()?.strip_prefix("s3://")
    }

    /// Refuses a destination on S3 for `what`, which needs a file system.
    pub(crate) fn check_local(&self, what: &str) -> Result<()> {
        self.in_bucket().map_or(Ok(()), |_| {
            Err(Error::invalid(format!("{what} cannot be used with a destination on S3"))
                .with_rule("output.remote")
                .in_file(self))
        })
    }

    pub(crate) fn checkpoint(
        folder: &Path,
        weights: &'static str,
        stale: &'static str,
    ) -> Result<Self> {
        let is_address = folder.to_str().and_then(split_address).is_some();
        if is_address {
            return Err(
                Error::invalid("a checkpoint needs a local folder").with_rule("output.remote")
            );
        }
        if folder.is_file() || folder.as_os_str().is_empty() {
            return Err(Error::invalid("a checkpoint needs a folder").in_file(folder.display()));
        }
        let folder = folder.components().collect();
        Ok(Self { folder, file: None, checkpoint: Some((weights, stale)) })
    }

    pub(crate) fn is_folder(&self) -> bool {
        self.file.is_none()
    }

    /// The name of the weights, were they one file.
    pub(crate) fn weights_name(&self) -> &str {
        self.file.as_deref().or(self.checkpoint.map(|files| files.0)).unwrap_or("model.safetensors")
    }

    /// The path of the output called `name`, as the user would write it.
    pub(crate) fn path_of(&self, name: &str) -> PathBuf {
        if self.folder == Path::new(".") { name.into() } else { self.folder.join(name) }
    }

    /// Whether this is something like `/dev/null` or a named pipe.
    pub(crate) fn is_device(&self) -> bool {
        !self.is_folder()
            && self.path_of(self.weights_name()).metadata().is_ok_and(|m| !m.is_file())
    }

    /// The format that was asked for, or else the one that the name gives.
    pub(crate) fn format(&self, asked: Option<Format>) -> Result<Format> {
        match (asked, format::by_extension(self.weights_name())) {
            (Some(asked), _) if self.is_folder() && asked != Format::SAFETENSORS => {
                Err(Error::invalid(format!("a folder holds safetensors, not {asked}"))
                    .in_file(self)
                    .with_hint("name a file in the folder"))
            }
            (Some(format), _) => self.writable(format),
            (None, Some(container)) => self.writable(container.format()),
            (None, None) => {
                let known = format::writables().filter_map(|row| row.extensions().first());
                let known: Vec<_> = known.map(|extension| format!(".{extension}")).collect();
                Err(Error::invalid("its name does not say which format to write")
                    .in_file(self)
                    .with_hint(format!(
                        "end it with {}, or / for a folder, or pass --format",
                        known.join(", ")
                    )))
            }
        }
    }

    fn writable(&self, format: Format) -> Result<Format> {
        format::writable(format).map(|_| format).map_err(|error| error.in_file(self))
    }

    /// Whether `name` is these weights, whole or as a shard or an index.
    pub(crate) fn is_other_form(&self, name: &str) -> bool {
        let weights = self.weights_name();
        name == weights
            || self.checkpoint.is_some_and(|(_, stale)| name == stale)
            || name.strip_suffix(index::SUFFIX) == Some(weights)
            || Numbered::parse(name).is_some_and(|set| set.single() == weights)
    }

    /// The files there now that writing `names` supersedes: those of the same names, and every
    /// other form of the same weights, which a loader might otherwise prefer. The ones that a
    /// loader starts from come first. Unless `may_replace`, anything in the way is an error.
    pub(crate) fn replaced(&self, names: &[&str], may_replace: bool) -> Result<Vec<String>> {
        let is_set = self.is_folder() || names.len() > 1;
        let present = if is_set { self.present()? } else { Vec::new() };
        let mut replaced = indexmap::IndexSet::new();
        let same_names =
            names.iter().rev().filter(|name| self.path_of(name).symlink_metadata().is_ok());
        replaced.extend(same_names.map(|&name| name.to_owned()));
        replaced.extend(present.iter().filter(|name| self.is_other_form(name)).cloned());

        if let Some(name) = replaced.iter().find(|name| self.path_of(name).is_dir()) {
            return Err(
                Error::invalid("a folder has this name").in_file(self.path_of(name).display())
            );
        }
        let in_the_way = match self.is_folder() && present.iter().any(|name| !name.starts_with('.'))
        {
            true => Some(self.to_string()),
            false => replaced.first().map(|name| self.path_of(name).display().to_string()),
        };
        match in_the_way {
            Some(path) if !may_replace => {
                Err(Error::new(ErrorKind::AlreadyExists, "it exists already")
                    .with_rule("output.exists")
                    .in_file(path)
                    .with_switch("to replace it", "force"))
            }
            _ => Ok(replaced.into_iter().collect()),
        }
    }

    /// A folder that cannot be listed is an error: old weights in it could outrank the new ones.
    fn present(&self) -> Result<Vec<String>> {
        let name =
            |entry: io::Result<fs::DirEntry>| Ok(entry?.file_name().to_string_lossy().into());
        match fs::read_dir(&self.folder).and_then(|entries| entries.map(name).collect()) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
            listed => listed.map_err(|error| Error::from(error).in_file(self.folder.display())),
        }
    }

    /// The side files in a folder that writing `names` leaves there, perhaps from another model.
    pub(crate) fn other_side_files(&self, names: &[&str]) -> Vec<String> {
        let entries =
            self.is_folder().then(|| fs::read_dir(&self.folder)).into_iter().flatten().flatten();
        let present = entries.flatten().filter_map(|entry| entry.file_name().into_string().ok());
        let mut others = Vec::from_iter(
            present.filter(|name| SideFile::is_side_file(name) && !names.contains(&name.as_str())),
        );
        others.sort();
        others
    }

    /// Refuses to replace a file that `model` was read from, by whatever path or link.
    pub(crate) fn check_spares_inputs(&self, replaced: &[String], model: &Model) -> Result<()> {
        let side_files = model.side_files.iter().filter_map(|file| match &file.data.data {
            Data::Extent { source, .. } => Some(source),
            _ => None,
        });
        let sources =
            model.provenance.sources.iter().chain(&model.provenance.index).chain(side_files);
        let folder = self.folder.join("").display().to_string();
        let remote = sources.clone().filter(|source| source.as_remote().is_some());
        let remote = remote.map(ToString::to_string).find(|address| {
            address.strip_prefix(&folder).is_some_and(|name| self.is_other_form(name))
        });
        let inputs = sources.filter_map(|source| source.path());
        let inputs: std::collections::HashSet<_> = inputs.filter_map(file_identity).collect();
        let is_input =
            |path: &PathBuf| file_identity(path).is_some_and(|file| inputs.contains(&file));
        match replaced
            .iter()
            .map(|name| self.path_of(name))
            .find(is_input)
            .or(remote.map(PathBuf::from))
        {
            None => Ok(()),
            Some(path) => Err(Error::refused("output.is_input", "this output is also an input")
                .in_file(path.display())
                .with_hint("write to another name")),
        }
    }
}

impl fmt::Display for Destination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.file {
            Some(file) => self.path_of(file).display().fmt(f),
            None => self.folder.join("").display().fmt(f),
        }
    }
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
