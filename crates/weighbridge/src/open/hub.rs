//! Repositories on the Hugging Face Hub, read through the cache that its own tools keep.
//!
//! A repository is a [`Listing`] whose files are fetched as they are opened. So the folder reader
//! chooses them, and nothing that it passes over is fetched. When streaming, a file that the cache
//! lacks is read in place instead, at the same commit, and the cache is left as it is.

use std::collections::BTreeMap;
use std::fmt;

use super::listing::Listing;
use super::{OpenOptions, folder, remote};
use crate::error::{Error, ErrorKind, Result};
use crate::io::{Source, is_contained};
use crate::model::Model;
use crate::remote::hub::{Address, Cache, Client, RemoteFile, download, environment};
use crate::remote::{Failure, Known, Listener, Session};

/// The model at `hf://` followed by `address`.
pub(super) fn read(address: &str, options: &OpenOptions) -> Result<Model> {
    let address = Address::parse(address)?;
    let cache = Cache::new(&environment::cache()?, &address);
    let (snapshot, note) =
        Snapshot::find(&address, &cache, options).map_err(|error| error.in_file(&address))?;
    let is_file = snapshot.files.contains_key(&address.path);
    let (prefix, file) = match is_file {
        true => address.path.split_at(address.path.rfind('/').map_or(0, |slash| slash + 1)),
        false => (address.path.as_str(), ""),
    };
    let prefix =
        if is_file || prefix.is_empty() { prefix.to_owned() } else { format!("{prefix}/") };
    let listener = remote::listener(options);
    let session = options.stream.then(|| Session::new(listener.clone(), remote::watch(options)));
    let listing = Folder {
        address: &address,
        cache: &cache,
        snapshot: &snapshot,
        prefix,
        listener,
        session,
        options,
    };
    let mut model = match is_file {
        true => folder::read_named(&listing, file)?,
        false if listing.names()?.is_empty() => return Err(snapshot.lacks().in_file(&listing)),
        false => folder::read(&listing)?,
    };
    if let Some(session) = &listing.session {
        session.take_notes().into_iter().for_each(|note| model.notes.push(note));
    // Only now, so that a later run without a network never meets a snapshot half fetched.
    } else if let Err(error) = cache.set_commit(&address.revision, &snapshot.commit) {
        model.notes.push(format!("the cache cannot record which commit {address} is: {error}"));
    }
    note.into_iter().for_each(|note| model.notes.push(note));
    Ok(model)
}

/// The files of one commit.
struct Snapshot {
    commit: String,
    /// All stay inside the folder that they are joined to.
    files: BTreeMap<String, RemoteFile>,
    /// `None` if only the cache can be asked, and `files` are those that it has.
    client: Option<Client>,
}

impl Snapshot {
    /// Asks the server or, failing that, the cache. A note tells of the failure.
    fn find(
        address: &Address,
        cache: &Cache,
        options: &OpenOptions,
    ) -> Result<(Self, Option<String>)> {
        let cached = cache.commit(&address.revision);
        let from_cache = |commit: String| -> Result<Self> {
            let files = cache
                .files(&commit)?
                .into_iter()
                .map(|path| (path, RemoteFile::default()))
                .collect();
            Ok(Self { files, commit, client: None })
        };
        if environment::is_offline() {
            let absent = || {
                Error::new(ErrorKind::NotFound, "it is not in the cache, and HF_HUB_OFFLINE is set")
                    .with_rule("hub.offline")
                    .with_hint("run once without HF_HUB_OFFLINE")
            };
            return Ok((from_cache(cached.ok_or_else(absent)?)?, None));
        }
        let client = Client::from_environment(remote::watch(options))?;
        let revision = match cached {
            Some(_) => client.revision(address).map_err(Failure::into_error),
            None => client.persistently(|| client.revision(address)),
        };
        match (revision, cached) {
            (Ok(revision), _) => {
                let files = revision.files.into_iter().map(|file| (file.path.clone(), file));
                let files = files.filter(|(path, _)| is_contained(path)).collect();
                Ok((Self { commit: revision.commit, files, client: Some(client) }, None))
            }
            (Err(error), Some(commit)) if error.kind() == ErrorKind::Io => {
                let cause = error.to_string();
                let cause = cause.lines().next().unwrap_or_default();
                let note = format!("using the cached files of commit {commit}: {cause}");
                Ok((from_cache(commit)?, Some(note)))
            }
            (Err(error), _) => Err(error),
        }
    }

    fn lacks(&self) -> Error {
        let (rule, message) = match self.client {
            Some(_) => ("remote.missing", "the repository has no such file or folder"),
            None => ("hub.offline", "it is not in the cache, and the Hub cannot be asked"),
        };
        Error::new(ErrorKind::NotFound, message).with_rule(rule)
    }
}

/// The root of a snapshot, or a folder in it.
struct Folder<'a> {
    address: &'a Address,
    cache: &'a Cache,
    snapshot: &'a Snapshot,
    /// Empty, or ends in `/`.
    prefix: String,
    listener: Listener,
    /// For streaming.
    session: Option<Session>,
    options: &'a OpenOptions,
}

impl Folder<'_> {
    fn stream(&self, session: &Session, path: &str, listed: &RemoteFile) -> Result<Source> {
        let Snapshot { commit, client, .. } = self.snapshot;
        let client = client.as_ref().ok_or_else(|| self.snapshot.lacks())?;
        let file = client.file(&self.address.file_route(commit, path))?;
        // Weights are asked for at once, so that a server without ranges is noted now.
        let len = listed.size.filter(|_| crate::format::by_extension(path).is_none());
        let known = Known::Commit { commit: commit.clone(), len };
        let source = session.open(&format!("{}/{path}", self.address), file, known)?;
        listed.lfs.iter().flat_map(|lfs| &lfs.sha256).for_each(|hex| source.state_sha256(hex));
        Ok(source)
    }

    fn fetch(&self, path: &str) -> Result<()> {
        let Snapshot { commit, client, .. } = self.snapshot;
        let client = client.as_ref().ok_or_else(|| self.snapshot.lacks())?;
        let route = self.address.file_route(commit, path);
        let blob = client.persistently(|| client.blob(&route))?;
        let report = |done| (self.listener)(path, done, blob.len);
        let _lock = self.cache.lock(&blob.tag, || report(0))?;
        if self.cache.snapshot(commit).join(path).is_file() {
            return Ok(());
        }
        let blob_path = self.cache.blob(&blob.tag);
        if !blob_path.metadata().is_ok_and(|found| found.len() == blob.len) {
            download::fetch(client, &route, &blob, &blob_path, &report)?;
            Source::open(&blob_path)?.set_verified(true);
        }
        Ok(self.cache.link(&blob.tag, commit, path)?)
    }
}

impl Listing for Folder<'_> {
    fn names(&self) -> Result<Vec<String>> {
        let names = self.snapshot.files.keys().filter_map(|path| path.strip_prefix(&self.prefix));
        let is_listed = |name: &&str| {
            name.split('/').count() <= 2 && !name.split('/').any(|part| part.starts_with('.'))
        };
        Ok(names.filter(is_listed).map(str::to_owned).collect())
    }

    fn has(&self, name: &str) -> Result<bool> {
        Ok(self.snapshot.files.contains_key(&format!("{}{name}", self.prefix)))
    }

    fn options(&self) -> &OpenOptions {
        self.options
    }

    fn open(&self, name: &str) -> Result<Source> {
        let path = format!("{}{name}", self.prefix);
        let local = self.cache.snapshot(&self.snapshot.commit).join(&path);
        let source = match (self.snapshot.files.get(&path), &self.session) {
            (None, _) => Err(self.snapshot.lacks()),
            _ if local.is_file() => Source::open(&local),
            (Some(listed), Some(session)) => self.stream(session, &path, listed),
            (Some(_), None) => self.fetch(&path).and_then(|()| Source::open(&local)),
        };
        source.map_err(|error| error.in_file(format!("{}/{path}", self.address)))
    }

    fn prepare(&self, names: &[String]) {
        if self.session.is_some() {
            remote::prepare(names, |name| self.open(name));
        }
    }

    fn label(&self) -> Option<String> {
        Some(self.address.name.clone())
    }
}

impl fmt::Display for Folder<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.prefix.strip_suffix('/') {
            Some(folder) => write!(f, "{}/{folder}", self.address),
            None => self.address.fmt(f),
        }
    }
}
