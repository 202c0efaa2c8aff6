//! A place with named files in it: a folder here, a repository elsewhere.

use std::path::{Path, PathBuf};
use std::{fmt, fs};

use crate::error::{Error, Result};
use crate::io::Source;

/// Displays as the user would name it.
pub(super) trait Listing: fmt::Display {
    /// The files down to one folder deep, sorted, with `/` in their names. None is hidden.
    fn names(&self) -> Result<Vec<String>>;

    fn open(&self, name: &str) -> Result<Source>;

    /// Hears that these files are about to be opened, so that a server is asked for all at once.
    fn prepare(&self, _names: &[String]) {}

    /// What the model is called, by its place.
    fn label(&self) -> Option<String>;

    /// Further folders that may hold the shards of a `.zt` here.
    fn stores(&self) -> &[PathBuf] {
        &[]
    }
}

pub(super) struct LocalFolder(PathBuf, Vec<PathBuf>);

impl LocalFolder {
    /// An empty path is the current folder.
    pub(super) fn new(path: &Path, stores: &[PathBuf]) -> Self {
        Self(path.to_owned(), stores.to_vec())
    }

    fn path(&self) -> &Path {
        if self.0.as_os_str().is_empty() { Path::new(".") } else { &self.0 }
    }
}

impl Listing for LocalFolder {
    fn names(&self) -> Result<Vec<String>> {
        let mut names = Vec::new();
        for name in visible(self.path()).map_err(|error| Error::from(error).in_file(self))? {
            let path = self.0.join(&name);
            if path.is_dir() {
                let inner =
                    visible(&path).into_iter().flatten().filter(|inner| !path.join(inner).is_dir());
                names.extend(inner.map(|inner| format!("{name}/{inner}")));
            } else {
                names.push(name);
            }
        }
        names.sort();
        Ok(names)
    }

    fn open(&self, name: &str) -> Result<Source> {
        Source::open(&self.0.join(name))
    }

    fn stores(&self) -> &[PathBuf] {
        &self.1
    }

    fn label(&self) -> Option<String> {
        let path = self.path().canonicalize().ok()?;
        let mut names = path.iter().rev().map(|name| name.to_string_lossy());
        let own = names.next()?;
        // In the Hub's cache a folder is named by its commit: `models--OWNER--NAME/snapshots/HEX`.
        match (names.next().as_deref(), names.next()) {
            (Some("snapshots"), Some(repository)) => {
                repository.rsplit("--").next().map(str::to_owned)
            }
            _ => Some(own.into_owned()),
        }
    }
}

impl fmt::Display for LocalFolder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.path().display().fmt(f)
    }
}

fn visible(folder: &Path) -> std::io::Result<Vec<String>> {
    let mut names = Vec::new();
    for entry in fs::read_dir(folder)? {
        names.extend(entry?.file_name().into_string().ok().filter(|name| !name.starts_with('.')));
    }
    Ok(names)
}
