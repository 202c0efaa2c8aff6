//! Where finished shards wait on S3: as uploads that have all their parts and are still open.
//!
//! A small hidden object records each, so that whoever finishes can complete it. No byte is copied,
//! and none is read back: the store has checked each part's MD5, and is asked if it still has all.

use std::path::Path;
use std::sync::Mutex;

use serde::{Deserialize, Serialize};

use super::receipt::{Identity, Receipt};
use super::shelf::{self, PREFIX, Shards};
use super::write::Writer;
use super::{Prefix, Workers};
use crate::error::{Error, Result};
use crate::io::locked;
use crate::remote::Session;
use crate::remote::s3::{Parked, Upload};

pub(crate) struct BucketShelf<'a> {
    prefix: Prefix<'a>,
    /// The records' folder within the bucket. It ends in `/`.
    root: String,
    plan: Identity,
    workers: &'a Workers,
}

#[derive(Serialize, Deserialize)]
struct Record {
    receipt: Receipt,
    upload: Parked,
}

impl<'a> BucketShelf<'a> {
    /// Refuses a shelf that holds a shard of another plan.
    pub(crate) fn open(prefix: Prefix<'a>, plan: Identity, workers: &'a Workers) -> Result<Self> {
        let root = prefix.key(&format!("{PREFIX}{}/", prefix.destination.weights_name()));
        let shelf = Self { prefix, root, plan, workers };
        // One is enough here, since every record is checked when it is used.
        let present =
            shelf.prefix.bucket.list(&shelf.root, "").map_err(|e| e.in_file(shelf.address()))?;
        present.files.first().map(|(name, _)| shelf.record(name)).transpose()?;
        Ok(shelf)
    }

    /// Publishes `shards` from the shelf, and the other outputs afresh. Returns all their sizes.
    pub(crate) fn publish(self, shards: &[usize]) -> Result<Vec<u64>> {
        let (mut records, mut faults) = (Vec::new(), Vec::new());
        for outcome in self.check(shards) {
            outcome?.map_or_else(|fault| faults.push(fault), |record| records.push(record));
        }
        Error::all(faults, "shards cannot be published")?;

        let outputs = self.prefix.outputs.iter().enumerate();
        let others = outputs.clone().filter(|(number, _)| !shards.contains(number));
        let mut writer = Writer::new(others.map(|(_, output)| &output.script), self.workers);
        let (mut records, mut fresh, mut all) = (records.into_iter(), Vec::new(), Vec::new());
        for (number, output) in outputs {
            if let Some(record) = shards.contains(&number).then(|| records.next()).flatten() {
                writer.pass_over(&output.script, Some(&record.receipt));
                all.push(record.upload);
            } else {
                let upload = self.prefix.upload(output, &mut writer, self.workers)?;
                all.push(upload.parked());
                fresh.push(upload);
            }
        }
        self.prefix.publish(&all)?;
        fresh.iter().for_each(Upload::keep);
        // The outputs are published, so failing to clear is no failure.
        Session::each(shards, |&shard| {
            _ = self.prefix.bucket.delete(&self.record_key(self.name(shard)))
        });
        Ok(writer.sizes())
    }

    fn name(&self, shard: usize) -> &str {
        &self.prefix.outputs[shard].name
    }

    fn address(&self) -> String {
        self.prefix.bucket.address(&self.root)
    }

    fn record_key(&self, name: &str) -> String {
        format!("{}{name}", self.root)
    }

    fn record(&self, name: &str) -> Result<Option<Record>> {
        let text = self
            .prefix
            .bucket
            .read(&self.record_key(name))
            .map_err(|e| e.in_file(self.address()))?;
        let record: Option<Record> = text.and_then(|text| serde_json::from_str(&text).ok());
        if let Some(record) = &record {
            record.receipt.check_plan(&self.plan, Path::new(&self.address()))?;
        }
        Ok(record)
    }

    /// For each of `shards`, its record or else why it cannot be used; or why there is no telling.
    fn check(&self, shards: &[usize]) -> Vec<Result<Result<Record>>> {
        let check = |shard: usize| {
            let (name, script) = (self.name(shard), &self.prefix.outputs[shard].script);
            let (bucket, key) = (&self.prefix.bucket, self.prefix.key(name));
            let fits = |it: &Record| {
                it.receipt.name == name && it.receipt.blobs.len() == script.blob_count()
            };
            let checked = match self.record(name)?.filter(fits) {
                Some(record) if record.upload.is_whole(bucket, &key)? => Ok(record),
                Some(_) => Err(shelf::damaged()),
                None => Err(shelf::unfinished()),
            };
            Ok(checked.map_err(|fault| fault.in_file(bucket.address(&key))))
        };
        let checked = Mutex::new(std::collections::BTreeMap::new());
        Session::each(shards, |&shard| {
            let outcome = check(shard);
            locked(&checked).insert(shard, outcome);
        });
        std::mem::take(&mut *locked(&checked)).into_values().collect()
    }
}

impl Shards for BucketShelf<'_> {
    fn finished(&self, shards: &[usize]) -> Result<Vec<Option<u64>>> {
        let len = |checked: Result<Record>| Some(checked.ok()?.receipt.len);
        self.check(shards).into_iter().map(|outcome| outcome.map(len)).collect()
    }

    fn write(&self, shards: &[usize], before: &dyn Fn(usize) -> Result<()>) -> Result<Vec<u64>> {
        let Prefix { bucket, outputs, .. } = &self.prefix;
        let scripts = shards.iter().map(|&shard| &outputs[shard].script);
        let (mut writer, mut sizes) = (Writer::new(scripts, self.workers), Vec::new());
        for (shard, output) in outputs.iter().enumerate() {
            if shards.binary_search(&shard).is_err() {
                writer.pass_over(&output.script, None);
                continue;
            }
            before(shard)?;
            let earlier = self.record(&output.name)?;
            let upload = self.prefix.upload(output, &mut writer, self.workers)?;
            let record = Record {
                receipt: writer.receipt(&self.plan, output, None)?,
                upload: upload.parked(),
            };
            let text = serde_json::to_string(&record).map_err(std::io::Error::from)?;
            bucket
                .write(&self.record_key(&output.name), &text)
                .map_err(|e| e.in_file(self.address()))?;
            upload.keep();
            earlier.iter().for_each(|it| it.upload.abort(bucket, &self.prefix.key(&output.name)));
            sizes.push(record.receipt.len);
        }
        Ok(sizes)
    }
}
