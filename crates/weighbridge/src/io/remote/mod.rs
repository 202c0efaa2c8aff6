//! Files on a server, read by ranges. Nothing here knows a protocol.
//!
//! A pass that can tell what it will read has a [`ReadAhead`] fetch that in time. Every other read
//! goes through [`Recent`]. Both only keep copies, so a wrong guess costs time and never a byte.

#![cfg_attr(not(feature = "remote"), allow(dead_code))]

mod ahead;
mod recent;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::io::Read;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, Weak};

use self::ahead::{BLOCK_LEN, Block};
pub(crate) use self::ahead::{Need, ReadAhead};
pub(crate) use self::recent::Recent;
use crate::error::{Error, Result};
use crate::io::locked;

/// Asked during a long wait. An error ends the wait.
pub(crate) type Watch = Arc<dyn Fn() -> Result<()> + Send + Sync>;

static OPEN: AtomicUsize = AtomicUsize::new(0);

/// One version of one file.
pub(crate) trait Ranged: Send + Sync {
    /// Asks for a range that is not empty, and waits for the reply to begin. The reader yields
    /// exactly that range, or fails.
    fn read_range(&self, range: Range<u64>) -> Result<Box<dyn Read + '_>>;

    /// Whether other files may be shown under the same name.
    fn may_share_name(&self) -> bool {
        false
    }
}

pub(crate) struct Remote {
    id: u64,
    pub(super) len: u64,
    /// What tells this content from any other at the same address.
    pub(super) version: Option<String>,
    ranged: Box<dyn Ranged>,
    /// The blocks that passes have sent for, by their index.
    blocks: Mutex<HashMap<u64, Weak<Block>>>,
    recent: Arc<Recent>,
}

impl Remote {
    /// `head` is the start of the file, if that has come already.
    pub(crate) fn new(
        ranged: impl Ranged + 'static,
        (len, version): (u64, Option<String>),
        head: Vec<u8>,
        recent: &Arc<Recent>,
    ) -> Arc<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        OPEN.fetch_add(1, Ordering::Relaxed);
        recent.keep_head(id, head);
        let (ranged, blocks, recent) = (Box::new(ranged), Mutex::default(), recent.clone());
        Arc::new(Self { id, len, version, ranged, blocks, recent })
    }

    /// Whether this process has any open. If not, no pass need work out what it will read.
    pub(crate) fn any_is_open() -> bool {
        OPEN.load(Ordering::Relaxed) > 0
    }

    pub(crate) fn may_share_name(&self) -> bool {
        self.ranged.may_share_name()
    }

    /// Fills `buffer` from `offset`. The rest of `extent`, which holds that range, may follow.
    pub(super) fn read(
        self: &Arc<Self>,
        mut offset: u64,
        mut buffer: &mut [u8],
        extent: &Range<u64>,
    ) -> Result<()> {
        while !buffer.is_empty() {
            let block = locked(&self.blocks).get(&(offset / BLOCK_LEN)).and_then(Weak::upgrade);
            let len = match block {
                Some(block) => copy_front(&block.wait()?[(offset % BLOCK_LEN) as usize..], buffer),
                None => self.recent.read_some(self, offset, buffer, extent)?,
            };
            offset += len as u64;
            buffer = &mut buffer[len..];
        }
        Ok(())
    }
}

impl Drop for Remote {
    fn drop(&mut self) {
        OPEN.fetch_sub(1, Ordering::Relaxed);
    }
}

/// The scheme of an address and what follows its `://`. `None` for a path.
pub(crate) fn split_address(text: &str) -> Option<(&'static str, &str)> {
    let (scheme, rest) = text.split_once("://")?;
    let known = ["hf", "http", "https", "s3"].into_iter().find(|s| s.eq_ignore_ascii_case(scheme));
    known.map(|scheme| (scheme, rest))
}

pub(crate) fn lacking_feature(scheme: &str) -> Error {
    let feature = if scheme == "hf" { "hub" } else { "remote" };
    let message =
        format!("{scheme}:// needs the cargo feature `{feature}`, which this build lacks");
    Error::unsupported("remote.feature", message)
}

fn copy_front(from: &[u8], to: &mut [u8]) -> usize {
    let len = from.len().min(to.len());
    to[..len].copy_from_slice(&from[..len]);
    len
}
