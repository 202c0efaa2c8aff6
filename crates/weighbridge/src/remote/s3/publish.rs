//! Making a set of uploads appear, all or nothing.
//!
//! S3 changes one object at a time. So the store first copies the objects that are in the way to a
//! hidden folder. They are then deleted, which leaves nothing that a loader could mix with the new
//! files, and the uploads are completed. If a step fails, the copies are copied back.

use std::hash::{BuildHasher, RandomState};
use std::sync::Mutex;

use ureq::http::Method;

use super::parked::{Parked, Parts};
use super::{Bucket, Sign, signed};
use crate::error::{Error, Result};
use crate::io::locked;
use crate::remote::http::unexpected;
use crate::remote::{Session, encoded, encoded_path, header};

const BACKUPS: &str = ".weigh-replaced-";
/// S3 copies no more in one request.
const LARGEST_COPY: u64 = 5 << 30;

/// An object that is in the way.
struct Replaced<'a> {
    key: &'a str,
    len: u64,
    backup: String,
}

impl Bucket {
    /// Completes `uploads` in their order, which ends with the file that a loader starts from, and
    /// deletes the keys `stale`, which begin with such a file.
    pub(crate) fn publish(
        &self,
        uploads: &[(String, Parked)],
        stale: &[String],
        may_replace: bool,
    ) -> Result<()> {
        let Some(((start, upload), others)) = uploads.split_last() else { return Ok(()) };
        if others.is_empty() && stale.is_empty() {
            return upload.complete(self, start, may_replace).map_err(self.blame(start));
        }
        let (folder, name) = start.split_at(start.rfind('/').map_or(0, |slash| slash + 1));
        let backups = format!("{folder}{BACKUPS}{name}/");
        // What an earlier run has left there may be the only copy, so this run has its own names.
        let run = RandomState::new().hash_one(0) as u32;
        let keys = [start].into_iter().chain(stale).chain(others.iter().rev().map(|(key, _)| key));
        let keys = Vec::from_iter(keys.filter(|_| may_replace));
        let lens = each(&keys, |key| self.len(key).map_err(self.blame(key)))?;
        let replaced = Vec::from_iter(keys.into_iter().zip(lens).filter_map(|(key, len)| {
            let name = encoded(key.strip_prefix(folder).unwrap_or(key));
            Some(Replaced { key, len: len?, backup: format!("{backups}{run:08x}-{name}") })
        }));
        let drop_backups = || Session::each(&replaced, |old| _ = self.delete(&old.backup));
        let keep =
            |old: &Replaced| self.copy(old.key, &old.backup, old.len).map_err(self.blame(old.key));
        each(&replaced, keep).inspect_err(|_| drop_backups())?;

        // A request that failed may have been carried out all the same, so it counts as done.
        let (mut deleted, mut completed) = (0, 0);
        let mut swap = || {
            for old in &replaced {
                deleted += 1;
                self.delete(old.key).map_err(self.blame(old.key))?;
            }
            for (key, upload) in uploads {
                upload.complete(self, key, may_replace).map_err(self.blame(key))?;
                completed += 1;
            }
            Ok(())
        };
        let Err(error): Result<()> = swap() else {
            if may_replace {
                // The set is in place, so a copy that stays costs only its space.
                let left = self.list(&backups, "").map(|found| found.files).unwrap_or_default();
                Session::each(&left, |(name, _)| _ = self.delete(&format!("{backups}{name}")));
            }
            return Ok(());
        };
        match self.roll_back(&uploads[..completed], &replaced[..deleted]) {
            Ok(()) => drop_backups(),
            Err(state) => return Err(error.with_hint(state)),
        }
        Err(error)
    }

    /// Deletes the `new` objects and brings back the `old`, or says how far that came.
    fn roll_back(&self, mut new: &[(String, Parked)], mut old: &[Replaced]) -> Result<(), String> {
        while let [earlier @ .., (key, _)] = new
            && self.delete(key).is_ok()
        {
            new = earlier;
        }
        while let ([], [earlier @ .., last]) = (new, old)
            && self.copy(&last.backup, last.key, last.len).is_ok()
        {
            old = earlier;
        }
        if new.is_empty() && old.is_empty() {
            return Ok(());
        }
        let new = new.iter().map(|(key, _)| format!("{} is new", self.address(key)));
        let old = old.iter().map(|old| {
            format!("the old {} is kept as {}", self.address(old.key), self.address(&old.backup))
        });
        Err(format!("this could not be undone: {}", Vec::from_iter(new.chain(old)).join("; ")))
    }

    fn blame(&self, key: &str) -> impl Fn(Error) -> Error {
        move |error| error.in_file(self.address(key))
    }

    fn len(&self, key: &str) -> Result<Option<u64>> {
        let Some(reply) = self.head(key)? else { return Ok(None) };
        let len = header(&reply, "content-length").and_then(|len| len.parse().ok());
        len.map(Some).ok_or_else(|| unexpected("it gives an object no length"))
    }

    /// Has the store copy an object of `len` bytes.
    fn copy(&self, from: &str, to: &str, len: u64) -> Result<()> {
        let source = format!("/{}/{}", self.name, encoded_path(from));
        let source = ("x-amz-copy-source", source.as_str());
        let copy = |sign: Sign, headers: &[(&str, &str)]| {
            self.persistently(|| self.outcome(Method::PUT, sign, headers, &[]))
        };
        if len <= LARGEST_COPY {
            let sign: Sign = &|bucket, keys| signed(&bucket.put_object(keys, to), &[source]);
            return copy(sign, &[source]).map(drop);
        }
        let id = self.start_upload(to)?;
        let part = |&(number, first): &(u16, u64)| {
            let range = format!("bytes={first}-{}", len.min(first + LARGEST_COPY) - 1);
            let headers = [source, ("x-amz-copy-source-range", &range)];
            let sign: Sign =
                &|bucket, keys| signed(&bucket.upload_part(keys, to, number, &id), &headers);
            let answer = copy(sign, &headers)?;
            let etag = answer.split_once("<ETag>").and_then(|(_, rest)| rest.split_once('<'));
            let etag = etag.ok_or_else(|| unexpected("it gives a part no ETag"))?.0;
            let etag = etag.replace("&quot;", "\"").replace("&#34;", "\"");
            Ok((number, (etag, [0; 16])))
        };
        let starts = Vec::from_iter((1..=u16::MAX).zip((0..len).step_by(LARGEST_COPY as usize)));
        each(&starts, part)
            .and_then(|parts| Parked::new(&id, Parts::from_iter(parts)).complete(self, to, true))
            .inspect_err(|_| Parked::new(&id, Parts::new()).abort(self, to))
    }
}

/// The results of `work` on all `items`, which are done several at a time, or the first error.
fn each<T: Sync, R: Send>(items: &[T], work: impl Fn(&T) -> Result<R> + Sync) -> Result<Vec<R>> {
    let results = Mutex::new(std::collections::BTreeMap::new());
    Session::each(&Vec::from_iter(0..items.len()), |&at| {
        let result = work(&items[at]);
        locked(&results).insert(at, result);
    });
    std::mem::take(&mut *locked(&results)).into_values().collect()
}
