//! Fetching one blob. It gets its name only once its size and hash are the announced ones.
//!
//! Until then it is `TAG.incomplete`, from which a later try or a later run goes on.

use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::path::Path;

use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};

use super::client::{Blob, Client};
use crate::error::{Error, ErrorKind, Result};
use crate::remote::{Attempt, Failure, persistently};

const BUFFER_LEN: usize = 256 << 10;

/// Fetches `route` to `path`. `report` is told how many bytes are there, and may stop the work.
pub(crate) fn fetch(
    client: &Client,
    route: &str,
    blob: &Blob,
    path: &Path,
    report: &dyn Fn(u64) -> Result<()>,
) -> Result<()> {
    let draft_path = path.with_extension("incomplete");
    let mut draft = Draft::open(&draft_path, blob)?;
    let resumed = draft.len > 0;
    draft.complete(client, route, report)?;
    if resumed && draft.fault().is_some() {
        // What an earlier run left may be to blame.
        draft.restart()?;
        draft.complete(client, route, report)?;
    }
    let fault = draft.fault();
    if fault.is_none() {
        draft.file.sync_all()?;
    }
    drop(draft);
    let Some(fault) = fault else { return Ok(fs::rename(draft_path, path)?) };
    fs::remove_file(draft_path)?;
    Err(Error::new(ErrorKind::Io, format!("the download is damaged: {fault}"))
        .with_rule("hub.digest")
        .with_hint("nothing of it was kept; run again, and if it recurs check the mirror or proxy"))
}

struct Draft<'a> {
    blob: &'a Blob,
    file: File,
    len: u64,
    /// The hashes that the tag may be. Empty if it looks like none.
    hashes: Vec<Context>,
}

impl<'a> Draft<'a> {
    fn open(path: &Path, blob: &'a Blob) -> Result<Self> {
        let file =
            File::options().create(true).truncate(false).read(true).write(true).open(path)?;
        let mut draft = Self { blob, file, len: 0, hashes: hashes_for(blob) };
        if draft.hashes.is_empty() {
            draft.restart()?;
        }
        let mut buffer = vec![0; BUFFER_LEN];
        loop {
            match draft.file.read(&mut buffer)? {
                0 => return Ok(draft),
                len => draft.count(&buffer[..len]),
            }
        }
    }

    fn restart(&mut self) -> io::Result<()> {
        (self.len, self.hashes) = (0, hashes_for(self.blob));
        self.file.set_len(0)?;
        self.file.rewind()
    }

    fn count(&mut self, bytes: &[u8]) {
        self.hashes.iter_mut().for_each(|hash| hash.update(bytes));
        self.len += bytes.len() as u64;
    }

    fn complete(
        &mut self,
        client: &Client,
        route: &str,
        report: &dyn Fn(u64) -> Result<()>,
    ) -> Result<()> {
        while self.len < self.blob.len {
            let before = self.len;
            persistently(|| match self.receive(client, route, report) {
                // A connection that brought something earns a fresh set of tries.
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
                    self.file.write_all(&buffer[..len]).map_err(Error::from)?;
                    self.count(&buffer[..len]);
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
