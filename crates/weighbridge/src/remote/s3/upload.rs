//! Writing one object in parts, several at a time.
//!
//! Nothing is under the key until it is completed. Dropping an upload that is not kept aborts it,
//! so that the store keeps and bills no part. Each part carries its MD5, which the store checks.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

use base64::Engine as _;
use md5::{Digest as _, Md5};
use ureq::http::Method;

use super::parked::{Parked, Parts};
use super::{Bucket, Sign, signed};
use crate::error::{Error, ErrorKind, Result};
use crate::io::remote::Watch;
use crate::remote::header;
use crate::remote::http::unexpected;
use crate::remote::retry::Tries;

/// S3 takes up to 10,000 parts, of 5 MiB to 5 GiB but for the last.
const MOST_PARTS: u64 = 10_000;
const PART_LEN: std::ops::RangeInclusive<u64> = 8 << 20..=5 << 30;
const MOST_UNDER_WAY: u64 = 16;
const WATCH_PERIOD: Duration = Duration::from_millis(200);

/// A part's number, its ETag and MD5, and its buffer.
type Sent = (u16, Result<(String, [u8; 16])>, Vec<u8>);

pub(crate) struct Upload {
    target: Arc<Target>,
    part_len: usize,
    filling: Vec<u8>,
    /// The first part, if it waits for a change to its bytes.
    first: Option<Vec<u8>>,
    holds_first: bool,
    count: u16,
    under_way: u64,
    most_under_way: u64,
    channel: (Sender<Sent>, Receiver<Sent>),
    sent: Parts,
    watch: Watch,
}

struct Target {
    bucket: Arc<Bucket>,
    key: String,
    id: String,
    /// Whether it has been completed or given up.
    is_over: AtomicBool,
}

impl Upload {
    /// Starts an object of at most `most_len` bytes, whose parts may take `memory` bytes, or two
    /// parts if that is more. With `holds_first`, [`finish`](Self::finish) may change its start.
    pub(crate) fn start(
        (bucket, key): (&Arc<Bucket>, &str),
        (most_len, holds_first): (u64, bool),
        memory: u64,
        watch: Watch,
    ) -> Result<Self> {
        let part_len = part_len(most_len)?;
        bucket.stop_on(watch.clone());
        let id = bucket.start_upload(key)?;
        let (bucket, key, is_over) = (bucket.clone(), key.to_owned(), AtomicBool::new(false));
        Ok(Self {
            target: Arc::new(Target { bucket, key, id, is_over }),
            part_len: part_len as usize,
            filling: Vec::new(),
            first: None,
            holds_first,
            count: 0,
            under_way: 0,
            most_under_way: (memory / part_len).clamp(2, MOST_UNDER_WAY + 1) - 1,
            channel: mpsc::channel(),
            sent: Parts::new(),
            watch,
        })
    }

    /// Sends the rest, with `patch` written over the first part, and waits until all has arrived.
    pub(crate) fn finish(&mut self, patch: Option<(u64, Vec<u8>)>) -> Result<()> {
        if !self.filling.is_empty() || self.count == 0 {
            self.end_part()?;
        }
        if let Some(mut first) = self.first.take() {
            if let Some((at, bytes)) = patch {
                first[at as usize..][..bytes.len()].copy_from_slice(&bytes);
            }
            self.send(1, first)?;
        }
        while self.under_way > 0 {
            self.receive()?;
        }
        self.filling = Vec::new();
        (self.watch)()
    }

    pub(crate) fn parked(&self) -> Parked {
        Parked::new(&self.target.id, self.sent.clone())
    }

    /// Leaves it to the store: it has been completed, or someone else will see to it.
    pub(crate) fn keep(&self) {
        self.target.is_over.store(true, Ordering::Relaxed);
    }

    fn end_part(&mut self) -> Result<()> {
        self.count += 1;
        let full = std::mem::take(&mut self.filling);
        if self.count == 1 && self.holds_first {
            self.first = Some(full);
            return Ok(());
        }
        if self.under_way == self.most_under_way {
            self.filling = self.receive()?;
            self.filling.clear();
        }
        self.send(self.count, full)
    }

    fn send(&mut self, number: u16, bytes: Vec<u8>) -> Result<()> {
        let (target, sender) = (self.target.clone(), self.channel.0.clone());
        std::thread::Builder::new()
            .spawn(move || _ = sender.send((number, target.put(number, &bytes), bytes)))?;
        self.under_way += 1;
        Ok(())
    }

    /// Waits for any part, and returns its buffer.
    fn receive(&mut self) -> Result<Vec<u8>> {
        loop {
            let Ok((number, outcome, buffer)) = self.channel.1.recv_timeout(WATCH_PERIOD) else {
                (self.watch)()?;
                continue;
            };
            self.under_way -= 1;
            self.sent.insert(number, outcome?);
            return Ok(buffer);
        }
    }
}

impl Write for Upload {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.filling.len() == self.part_len {
            self.end_part().map_err(io::Error::other)?;
        }
        let room = self.part_len - self.filling.len();
        self.filling.try_reserve_exact(room)?;
        self.filling.extend_from_slice(&bytes[..bytes.len().min(room)]);
        Ok(bytes.len().min(room))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        let Target { bucket, key, is_over, .. } = &*self.target;
        if !is_over.swap(true, Ordering::Relaxed) {
            // A part that arrived after the abort could outlive it.
            self.channel.1.iter().take(self.under_way as usize).for_each(drop);
            self.parked().abort(bucket, key);
        }
    }
}

impl Target {
    fn put(&self, number: u16, bytes: &[u8]) -> Result<(String, [u8; 16])> {
        let md5: [u8; 16] = Md5::digest(bytes).into();
        let digest = base64::engine::general_purpose::STANDARD.encode(md5);
        let headers = [("content-md5", digest.as_str())];
        let sign: Sign = &|bucket, keys| {
            signed(&bucket.upload_part(keys, &self.key, number, &self.id), &headers)
        };
        let watch = || match self.is_over.load(Ordering::Relaxed) {
            true => Err(Error::new(ErrorKind::Cancelled, "the upload was given up")),
            false => Ok(()),
        };
        let reply = Tries::midway()
            .run(&watch, || self.bucket.call(Method::PUT, sign, &headers, Some(bytes)))?;
        let etag = header(&reply, "etag").ok_or_else(|| unexpected("it gives a part no ETag"))?;
        Ok((etag.to_owned(), md5))
    }
}

fn part_len(most_len: u64) -> Result<u64> {
    let len = most_len.div_ceil(MOST_PARTS).next_multiple_of(1 << 20).max(*PART_LEN.start());
    PART_LEN.contains(&len).then_some(len).ok_or_else(|| {
        Error::over_limit("s3.size", format!("{most_len} bytes are more than one object holds"))
            .with_option("to split it", "max_shard_size", "500GB")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_keep_to_the_limits_of_s3() {
        for len in [0, 1, 80_000 << 20, (80_000 << 20) + 1, 1 << 40, 50_000 << 30] {
            let part = part_len(len).unwrap();
            assert!((5 << 20..=5 << 30).contains(&part) && len.div_ceil(part) <= 10_000);
        }
        assert!(part_len((50_000 << 30) + 1).is_err() && part_len(u64::MAX).is_err());
    }
}
