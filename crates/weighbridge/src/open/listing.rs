//! A place with named files in it: a folder here, a repository elsewhere.

use std::path::{Path, PathBuf};
use std::{fmt, fs};

use super::OpenOptions;
use crate::error::{Error, Result};
use crate::io::Source;
use crate::model::SideFile;

/// Displays as the user would name it.
pub(super) trait Listing: fmt::Display {
    /// The files down to one folder deep, sorted, with `/` in their names. None is hidden.
    fn names(&self) -> Result<Vec<String>>;

    /// Whether there is a file `name`, at any depth.
    fn has(&self, name: &str) -> Result<bool>;

    fn open(&self, name: &str) -> Result<Source>;

    fn options(&self) -> &OpenOptions;

    /// Where it is, if it is a folder of this machine.
    fn local_path(&self) -> Option<&Path> {
        None
    }

    /// Hears that these files are about to be opened, so that a server is asked for all at once.
    fn prepare(&self, _names: &[String]) {}

    /// What the model is called, by its place.
    fn label(&self) -> Option<String>;

    /// Further folders that may hold the shards of a `.zt` here.
    fn stores(&self) -> &[PathBuf] {
        &self.options().stores
    }
}

pub(super) struct LocalFolder<'a>(&'a Path, &'a OpenOptions);

impl<'a> LocalFolder<'a> {
    /// An empty path is the current folder.
    pub(super) fn new(path: &'a Path, options: &'a OpenOptions) -> Self {
        Self(path, options)
    }

    fn path(&self) -> &Path {
        if self.0.as_os_str().is_empty() { Path::new(".") } else { self.0 }
    }
}

impl Listing for LocalFolder<'_> {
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

    fn has(&self, name: &str) -> Result<bool> {
        // A link that leads nowhere is a file that cannot be read, not one that is absent.
        Ok(self.0.join(name).symlink_metadata().is_ok_and(|found| !found.is_dir()))
    }

    fn options(&self) -> &OpenOptions {
        self.1
    }

    fn local_path(&self) -> Option<&Path> {
        Some(self.0)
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

impl fmt::Display for LocalFolder<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.path().display().fmt(f)
    }
}

/// A folder within another listing.
pub(super) struct Subfolder<'a> {
    outer: &'a dyn Listing,
    /// Ends in `/`.
    prefix: &'a str,
    path: Option<PathBuf>,
}

impl<'a> Subfolder<'a> {
    pub(super) fn new(outer: &'a dyn Listing, prefix: &'a str) -> Self {
        Self { outer, prefix, path: outer.local_path().map(|path| path.join(prefix)) }
    }
}

impl Listing for Subfolder<'_> {
    /// A server may not have listed it, so there the usual names stand in, present or not.
    fn names(&self) -> Result<Vec<String>> {
        match &self.path {
            Some(path) => LocalFolder::new(path, self.options()).names(),
            None => Ok(SideFile::usual_names().map(str::to_owned).collect()),
        }
    }

    fn has(&self, name: &str) -> Result<bool> {
        self.outer.has(&format!("{}{name}", self.prefix))
    }

    fn open(&self, name: &str) -> Result<Source> {
        self.outer.open(&format!("{}{name}", self.prefix))
    }

    fn options(&self) -> &OpenOptions {
        self.outer.options()
    }

    fn local_path(&self) -> Option<&Path> {
        self.path.as_deref()
    }

    fn label(&self) -> Option<String> {
        self.outer.label()
    }
}

impl fmt::Display for Subfolder<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.outer, self.prefix)
    }
}

fn visible(folder: &Path) -> std::io::Result<Vec<String>> {
    let mut names = Vec::new();
    for entry in fs::read_dir(folder)? {
        names.extend(entry?.file_name().into_string().ok().filter(|name| !name.starts_with('.')));
    }
    Ok(names)
}
