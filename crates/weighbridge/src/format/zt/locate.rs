//! Finding the shards of a `.zt` root (zTensor §7, appendix B).
//!
//! Opening looks only where a name or a digest points. A shard that is not there costs nothing
//! until it is read: then folders are searched for a file of its size and digest.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::{fs, io};

use super::manifest::Shard;
use super::read::shard_table;
use super::shard::shard_file_name;
use crate::error::{Error, ErrorKind, Result};
use crate::format::{Numbered, OpenBeside, Surroundings};
use crate::io::{ByteSource, Source};
use crate::model::Model;

/// Reads a `.zt` file, with its shards if it has any.
pub(super) fn read(root: &Source, places: Surroundings) -> Result<Model> {
    super::read::read(root, |shard, check| {
        let mut rejected = None;
        for candidate in likely(places, shard) {
            match candidate
                .and_then(|file| check(&file).map_err(|e| e.in_file(&file)).map(|()| file))
            {
                Ok(file) => return file,
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                Err(error) => _ = rejected.get_or_insert(error),
            }
        }
        let beside =
            root.path().filter(|_| places.home.is_some()).map(|path| path.with_file_name("."));
        let folders = beside.into_iter().chain(places.stores.iter().cloned()).collect();
        let name = shard_file_name(&root.to_string(), &shard.name);
        Source::custom(
            &name,
            Absent { shard: shard.clone(), folders, rejected, found: OnceLock::new() },
        )
    })
}

/// The name of the root beside `name`, if that is numbered and the root lists it as a shard.
pub(super) fn root_of(open: &OpenBeside, name: &str) -> Option<String> {
    let stem = Numbered::parse(name)?.stem;
    // Shards end in `.zt`, however their root spells it.
    ["zt", "ZT", "Zt", "zT"].map(|extension| format!("{stem}.{extension}")).into_iter().find(
        |root| {
            let shards = open(root).and_then(|root| shard_table(&root)).unwrap_or_default();
            shards.iter().any(|shard| shard_file_name(root, &shard.name) == name)
        },
    )
}

fn likely(places: Surroundings, shard: &Shard) -> impl Iterator<Item = Result<Source>> {
    // An overlay names its base after that file.
    let own_name = format!("{}.zt", shard.name);
    let mut stored = Vec::new();
    for store in places.stores {
        // Only a known algorithm's name is safe in a path.
        if let Some(algorithm) = shard.digest.algorithm() {
            let folders = [format!("blobs/{algorithm}"), algorithm.to_string(), String::new()];
            stored.extend(folders.map(|folder| store.join(folder).join(shard.digest.hex())));
        }
        stored.push(store.join(&own_name));
    }
    let beside = places.home.into_iter().flat_map(move |(open, root)| {
        let sibling = Path::new(root).with_file_name(&own_name).to_string_lossy().into_owned();
        [shard_file_name(root, &shard.name), sibling].into_iter().map(move |name| open(&name))
    });
    beside.chain(stored.into_iter().map(|path| Source::open(&path)))
}

/// A shard that was in none of the likely places.
struct Absent {
    shard: Shard,
    folders: Vec<PathBuf>,
    /// What was wrong with the first file that had the right name.
    rejected: Option<Error>,
    found: OnceLock<Option<Source>>,
}

impl Absent {
    fn search(&self) -> Option<Source> {
        let entries = self.folders.iter().flat_map(fs::read_dir).flatten().flatten();
        let has_size = |path: &PathBuf| path.metadata().is_ok_and(|m| m.len() == self.shard.size);
        let mut files =
            entries.map(|entry| entry.path()).filter(has_size).flat_map(|p| Source::open(&p));
        files.find(|file| self.shard.is_identified_with(file))
    }

    fn fault(&self) -> Error {
        let error = self.rejected.as_ref().map_or_else(|| self.shard.missing(), Error::restated);
        error.with_option("put the shard beside its root, or to look elsewhere", "store", "FOLDER")
    }
}

impl ByteSource for Absent {
    fn size(&self) -> u64 {
        self.shard.size
    }

    fn read_exact_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        let file = self.found.get_or_init(|| self.search()).as_ref().ok_or_else(|| self.fault());
        file.and_then(|file| file.read_at(offset, buffer)).map_err(io::Error::other)
    }
}
