//! Building files in an S3 bucket, without touching the local disk.
//!
//! Every file goes up as a multipart upload that stays open, and none is completed until all are
//! whole. A finished shard waits as such an upload, with a small hidden object that records it. It
//! is never read back: the store has checked each part's MD5, and is asked if it still has all.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::Path;
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};

use super::destination::{TEMPLATES, exists};
use super::{Begun, Duty, Finished, Order, Receipt, Store, Written, shelf};
use crate::error::Result;
use crate::format::{FileHash, Script};
use crate::io::locked;
use crate::io::remote::Watch;
use crate::remote::Session;
use crate::remote::s3::{Bucket, Parked, Upload};

pub(crate) struct BucketStore<'a> {
    prefix: Prefix<'a>,
    /// What the parts of one upload may take.
    memory: u64,
    open: Option<Upload>,
    /// The whole files, by their places among the outputs.
    parked: BTreeMap<usize, Parked>,
    /// Those without a record. They are aborted unless they are published.
    unrecorded: Vec<Upload>,
}

/// The destination's folder in its bucket.
struct Prefix<'a> {
    order: Order<'a>,
    bucket: Arc<Bucket>,
    /// Empty, or ends in `/`.
    prefix: String,
}

#[derive(Serialize, Deserialize)]
struct Record {
    receipt: Receipt,
    upload: Parked,
}

impl<'a> BucketStore<'a> {
    /// Fails if something is in the way, or if shards of another plan are waiting.
    pub(crate) fn open(order: Order<'a>, memory: u64, watch: Watch) -> Result<Self> {
        let (bucket, prefix) = Bucket::at(order.destination.in_bucket())?;
        bucket.stop_on(watch);
        let prefix = if prefix.is_empty() { String::new() } else { format!("{prefix}/") };
        let place = Prefix { order, bucket, prefix };
        place.superseded().map_err(|error| error.in_file(order.destination))?;
        if order.duty != Duty::Whole {
            // One is enough here, since every record is checked when it is used.
            let records = place.bucket.list(&place.record_key(""), "");
            let records = records.map_err(|error| error.in_file(order.destination))?;
            records.files.first().map(|(name, _)| place.record(name)).transpose()?;
        }
        let (parked, unrecorded) = Default::default();
        Ok(Self { prefix: place, memory, open: None, parked, unrecorded })
    }
}

impl Prefix<'_> {
    fn key(&self, output: usize) -> String {
        format!("{}{}", self.prefix, self.order.outputs[output].name)
    }

    fn record_key(&self, name: &str) -> String {
        format!("{}{}{}/{name}", self.prefix, shelf::PREFIX, self.order.destination.weights_name())
    }

    fn record(&self, name: &str) -> Result<Option<Record>> {
        let records = self.bucket.address(&self.record_key(""));
        let text = self.bucket.read(&self.record_key(name)).map_err(|e| e.in_file(&records))?;
        let record: Option<Record> = text.and_then(|text| serde_json::from_str(&text).ok());
        if let Some((record, plan)) = record.as_ref().zip(self.order.plan) {
            record.receipt.check_plan(plan, Path::new(&records))?;
        }
        Ok(record)
    }

    /// The keys of the files there now that the outputs supersede. Unless they may be replaced,
    /// any is an error.
    fn superseded(&self) -> Result<Vec<String>> {
        let (destination, may_replace) = (self.order.destination, self.order.may_replace());
        let stem = destination.weights_name().rsplit_once('.').map_or("", |halves| halves.0);
        let is_lone = self.order.outputs.len() == 1 && !destination.is_folder();
        let start = if destination.is_folder() { "" } else { stem };
        let listed = match self.bucket.list(&self.prefix, start) {
            Err(error) if is_lone && error.rule() == Some("remote.forbidden") => {
                // Without the right to list, an absent key is forbidden too. Completing will tell.
                let is_taken = matches!(self.bucket.etag(&self.key(0)), Ok(Some(_)));
                return if is_taken && !may_replace { Err(exists()) } else { Ok(Vec::new()) };
            }
            listed => listed?,
        };
        let mut present = Vec::from_iter(listed.files.into_iter().map(|(name, _)| name));
        if listed.folders.iter().any(|name| name.trim_end_matches('/') == TEMPLATES) {
            let templates = self.bucket.list(&format!("{}{TEMPLATES}/", self.prefix), "")?.files;
            present.extend(templates.iter().map(|(name, _)| format!("{TEMPLATES}/{name}")));
        }
        present.extend(listed.folders);
        let names = destination.superseded(&present, &self.order.names(), may_replace)?;
        Ok(names.iter().map(|name| format!("{}{name}", self.prefix)).collect())
    }
}

impl Write for BucketStore<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.open.as_mut().ok_or(io::ErrorKind::NotConnected)?.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Store for BucketStore<'_> {
    fn finished(&mut self, shards: &[usize]) -> Result<Vec<Result<Finished>>> {
        let (order, bucket) = (self.prefix.order, &self.prefix.bucket);
        let place = &self.prefix;
        let check = |shard: usize| -> Result<Result<Record>> {
            let output = &order.outputs[shard];
            let record = place.record(&output.name)?;
            Ok(match record.filter(|record| record.receipt.describes(output)) {
                Some(record) if record.upload.is_whole(bucket, &place.key(shard))? => Ok(record),
                Some(_) => Err(shelf::damaged()),
                None => Err(shelf::unfinished()),
            })
        };
        let checked = Mutex::new(BTreeMap::new());
        Session::each(shards, |&shard| {
            let outcome = check(shard);
            locked(&checked).insert(shard, outcome);
        });
        let checked = std::mem::take(&mut *locked(&checked)).into_iter();
        let keep = |(shard, outcome): (usize, Result<Result<Record>>)| {
            Ok(outcome?.map(|Record { receipt, upload }| {
                self.parked.insert(shard, upload);
                Finished { receipt, content: None }
            }))
        };
        checked.map(keep).collect()
    }

    fn begin(&mut self, output: usize, script: &Script, watch: &Watch) -> Result<Begun> {
        let shape = (script.len(), matches!(script.hash, Some(FileHash::Field { .. })));
        let target = (&self.prefix.bucket, &*self.prefix.key(output));
        self.open = Some(Upload::start(target, shape, self.memory, watch.clone())?);
        Ok(Begun::default())
    }

    fn end(&mut self, output: usize, mut written: Written) -> Result<()> {
        let mut upload = self.open.take().expect("a file has been begun");
        upload.finish(written.patch.take())?;
        self.parked.insert(output, upload.parked());
        let Some(plan) =
            self.prefix.order.plan_of(output).filter(|_| self.prefix.order.duty != Duty::Whole)
        else {
            self.unrecorded.push(upload);
            return Ok(());
        };
        let shard = &self.prefix.order.outputs[output];
        let earlier = self.prefix.record(&shard.name)?;
        let record =
            Record { receipt: Receipt::new(plan, shard, written), upload: upload.parked() };
        let text = serde_json::to_string(&record).map_err(io::Error::from)?;
        self.prefix.bucket.write(&self.prefix.record_key(&shard.name), &text)?;
        upload.keep();
        earlier
            .iter()
            .for_each(|it| it.upload.abort(&self.prefix.bucket, &self.prefix.key(output)));
        Ok(())
    }

    fn address(&self, output: usize) -> Option<String> {
        Some(self.prefix.order.address(output))
    }

    fn publish(mut set: Vec<Self>) -> Result<()> {
        let (mut uploads, mut stale) = (Vec::new(), Vec::new());
        for store in &mut set {
            // Asked again, since the work may have taken hours.
            stale.extend(
                store.prefix.superseded().map_err(|e| e.in_file(store.prefix.order.destination))?,
            );
            for output in store.prefix.order.in_publishing_order() {
                let upload = store.parked.remove(&output).expect("every output is whole");
                uploads.push((store.prefix.key(output), upload));
            }
        }
        stale.retain(|key| uploads.iter().all(|(new, _)| new != key));
        set[0].prefix.bucket.publish(&uploads, &stale, set[0].prefix.order.may_replace())?;
        for store in &set {
            store.unrecorded.iter().for_each(Upload::keep);
            let recorded = store.prefix.order.outputs.iter().filter(|output| output.is_shard);
            let recorded = recorded.filter(|_| store.prefix.order.duty != Duty::Whole);
            let (keys, bucket) =
                (recorded.map(|shard| store.prefix.record_key(&shard.name)), &store.prefix.bucket);
            // The outputs are published, so failing to clear is no failure.
            Session::each(&Vec::from_iter(keys), |key| _ = bucket.delete(key));
        }
        Ok(())
    }
}
