//! Fetching one blob. It gets its name only once its size and hash are the announced ones.
//!
//! Until then it is a draft that no other process writes to, since some file systems have no locks
//! that work. A later run copies what a draft holds, and goes on from there.

use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Read, Seek, Write};
use std::path::{Path, PathBuf};

use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};

use super::client::{Blob, Client};
use crate::error::{Error, ErrorKind, Result};
use crate::remote::{Attempt, Failure};

const BUFFER_LEN: usize = 256 << 10;

/// Fetches `route` to `path`. `report` is told how many bytes are there, and may stop the work.
pub(crate) fn fetch(
    client: &Client,
    route: &str,
    blob: &Blob,
    path: &Path,
    report: &dyn Fn(u64) -> Result<()>,
) -> Result<()> {
    let own = RandomState::new().hash_one(0) as u32;
    let draft_path = path.with_extension(format!("weigh{own:08x}.incomplete"));
    let earlier = drafts_of(path)?;
    let mut draft = Draft::open(&draft_path, blob, earlier.first())?;
    earlier.iter().for_each(|earlier| _ = fs::remove_file(earlier));
    let resumed = draft.len > 0;
    draft.complete(client, route, report)?;
    if resumed && draft.fault().is_some() {
        // What an earlier run left may be to blame.
        draft.restart()?;
        draft.complete(client, route, report)?;
    }
    let Some(fault) = draft.fault() else { return Ok(draft.publish(&draft_path, path)?) };
    drop(draft);
    let _ = fs::remove_file(draft_path);
    Err(Error::new(ErrorKind::Io, format!("the download is damaged: {fault}"))
        .with_rule("hub.digest")
        .with_hint("nothing of it was kept; run again, and if it recurs check the mirror or proxy"))
}

/// The drafts of the blob at `path` that earlier runs have left, the longest first.
fn drafts_of(path: &Path) -> io::Result<Vec<PathBuf>> {
    let (shared, own) = (path.with_extension("incomplete"), path.with_extension("weigh"));
    let is_draft = |found: &PathBuf| {
        *found == shared || found.to_string_lossy().starts_with(&*own.to_string_lossy())
    };
    let files = fs::read_dir(path.with_file_name(""))?.flatten().map(|entry| entry.path());
    let mut drafts = Vec::from_iter(files.filter(is_draft));
    drafts.sort_by_cached_key(|draft| std::cmp::Reverse(draft.metadata().map_or(0, |m| m.len())));
    Ok(drafts)
}

struct Draft<'a> {
    blob: &'a Blob,
    file: File,
    len: u64,
    /// The hashes that the tag may be. Empty if it looks like none.
    hashes: Vec<Context>,
}

impl<'a> Draft<'a> {
    fn open(path: &Path, blob: &'a Blob, earlier: Option<&PathBuf>) -> Result<Self> {
        let mut draft =
            Self { blob, file: File::create_new(path)?, len: 0, hashes: hashes_for(blob) };
        // Without a hash there is no telling whether it is sound.
        let earlier = earlier.filter(|_| !draft.hashes.is_empty()).and_then(|e| File::open(e).ok());
        if let Some(mut earlier) = earlier {
            let mut buffer = vec![0; BUFFER_LEN];
            while let Ok(len @ 1..) = earlier.read(&mut buffer) {
                draft.append(&buffer[..len])?;
            }
        }
        Ok(draft)
    }

    fn publish(mut self, own: &Path, path: &Path) -> io::Result<()> {
        // Where locks do not work, another process may have taken it for one that was left.
        if !own.exists() {
            self.file.rewind()?;
            let mut copy = File::create_new(own)?;
            io::copy(&mut self.file, &mut copy)?;
            self.file = copy;
        }
        self.file.sync_all()?;
        drop(self);
        fs::rename(own, path)
    }

    fn restart(&mut self) -> io::Result<()> {
        (self.len, self.hashes) = (0, hashes_for(self.blob));
        self.file.set_len(0)?;
        self.file.rewind()
    }

    fn append(&mut self, bytes: &[u8]) -> Result<()> {
        self.file.write_all(bytes)?;
        self.hashes.iter_mut().for_each(|hash| hash.update(bytes));
        self.len += bytes.len() as u64;
        Ok(())
    }

    fn complete(
        &mut self,
        client: &Client,
        route: &str,
        report: &dyn Fn(u64) -> Result<()>,
    ) -> Result<()> {
        while self.len < self.blob.len {
            let before = self.len;
            client.persistently(|| match self.receive(client, route, report) {
                // A connection that brought something earns a fresh set of tries. So does the
                // end of a range.
                Err(Failure::Passing(..)) if self.len > before => Ok(()),
                outcome => outcome,
            })?;
        }
        report(self.len.min(self.blob.len))
    }

    /// Takes what one connection brings.
    fn receive(
        &mut self,
        client: &Client,
        route: &str,
        report: &dyn Fn(u64) -> Result<()>,
    ) -> Attempt<()> {
        report(self.len)?;
        let (start, mut content) = client.content(route, self.len)?;
        // A server that cannot skip sends again what is here already.
        io::copy(&mut content.by_ref().take(self.len - start), &mut io::sink())
            .map_err(Failure::passing)?;
        let mut buffer = vec![0; BUFFER_LEN];
        while self.len <= self.blob.len {
            match content.read(&mut buffer).map_err(Failure::passing)? {
                0 if self.len == self.blob.len => break,
                0 => {
                    return Err(Failure::passing(format!(
                        "only {} of {} bytes came",
                        self.len, self.blob.len
                    )));
                }
                len => {
                    self.append(&buffer[..len])?;
                    report(self.len.min(self.blob.len))?;
                }
            }
        }
        Ok(())
    }

    fn fault(&self) -> Option<String> {
        let Blob { tag, len } = self.blob;
        if self.len != *len {
            return Some(format!("it is longer than the {len} bytes announced"));
        }
        let hex = |hash: &Context| -> String {
            hash.clone().finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
        };
        let found: Vec<_> = self.hashes.iter().map(hex).collect();
        let first =
            found.first().filter(|_| !found.iter().any(|hash| hash.eq_ignore_ascii_case(tag)))?;
        Some(format!("its hash is {first}, not {tag}"))
    }
}

/// The Hub tags a large file with its SHA-256, and a small one with its Git object name. Some
/// mirrors use the plain SHA-1.
fn hashes_for(blob: &Blob) -> Vec<Context> {
    let plain = Context::new(&SHA1_FOR_LEGACY_USE_ONLY);
    let mut git = plain.clone();
    git.update(format!("blob {}\0", blob.len).as_bytes());
    match (blob.tag.bytes().all(|byte| byte.is_ascii_hexdigit()), blob.tag.len()) {
        (true, 64) => vec![Context::new(&SHA256)],
        (true, 40) => vec![git, plain],
        _ => Vec::new(),
    }
}
