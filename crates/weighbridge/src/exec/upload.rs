//! Publishing to a bucket.
//!
//! Every file goes up as an upload that stays open, and none is completed until all are whole. So
//! a run that fails before then leaves the bucket as it was, and nothing touches the local disk.

use std::sync::Arc;

use super::Workers;
use super::write::Writer;
use crate::error::{Error, Result};
use crate::fit::Output;
use crate::format::FileHash;
use crate::remote::s3;
use crate::remote::s3::{Bucket, Parked, Upload};
use crate::store::Destination;

/// The folder of a destination on S3.
pub(crate) struct Prefix<'a> {
    pub(super) destination: &'a Destination,
    pub(super) bucket: Arc<Bucket>,
    /// Empty, or ends in `/`.
    prefix: String,
    pub(super) outputs: &'a [Output],
    replace: bool,
}

impl<'a> Prefix<'a> {
    /// Fails if something is in the way of `outputs`.
    pub(crate) fn open(
        destination: &'a Destination,
        outputs: &'a [Output],
        replace: bool,
    ) -> Result<Self> {
        let (bucket, prefix) = Bucket::at(destination.in_bucket().unwrap_or_default())?;
        let prefix = if prefix.is_empty() { String::new() } else { format!("{prefix}/") };
        let opened = Self { destination, bucket, prefix, outputs, replace };
        opened.superseded().map_err(|error| error.in_file(destination))?;
        Ok(opened)
    }

    /// Writes and publishes all outputs, and returns their sizes.
    pub(crate) fn write(&self, workers: &Workers) -> Result<Vec<u64>> {
        let mut writer = Writer::new(self.outputs.iter().map(|output| &output.script), workers);
        let uploads = self.outputs.iter().map(|output| self.upload(output, &mut writer, workers));
        let uploads = uploads.collect::<Result<Vec<_>>>()?;
        self.publish(&Vec::from_iter(uploads.iter().map(Upload::parked)))?;
        uploads.iter().for_each(Upload::keep);
        Ok(writer.sizes())
    }

    pub(super) fn key(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }

    pub(super) fn upload(
        &self,
        output: &Output,
        writer: &mut Writer,
        workers: &Workers,
    ) -> Result<Upload> {
        let (key, script) = (self.key(&output.name), &output.script);
        let mut send = || {
            let shape = (script.len(), matches!(script.hash, Some(FileHash::Field { .. })));
            let memory = workers.budget() / 8 * 3;
            let mut upload = Upload::start((&self.bucket, &key), shape, memory, writer.watch())?;
            let patch = writer.write_forward(script, &mut upload)?;
            upload.finish(patch).map(|()| upload)
        };
        send().map_err(|error: Error| error.in_file(self.bucket.address(&key)))
    }

    /// Completes one upload for each output, the one that a loader starts from last.
    pub(super) fn publish(&self, uploads: &[Parked]) -> Result<()> {
        // Asked again, since the work may have taken hours.
        let superseded = self.superseded().map_err(|error| error.in_file(self.destination))?;
        let delete = |name: &str| {
            let key = self.key(name);
            self.bucket.delete(&key).map_err(|error| error.in_file(self.bucket.address(&key)))
        };
        // The old set goes first, so that nobody ever loads a mix of the two.
        superseded.iter().try_for_each(|name| delete(name))?;
        for (count, (upload, output)) in uploads.iter().zip(self.outputs).enumerate() {
            if let Err(error) = upload.complete(&self.bucket, &self.key(&output.name), self.replace)
            {
                if !self.replace {
                    self.outputs[..count].iter().for_each(|output| _ = delete(&output.name));
                }
                return Err(error.in_file(self.bucket.address(&self.key(&output.name))));
            }
        }
        Ok(())
    }

    /// The weights there now that must go, those that a loader starts from first. A lone file is
    /// replaced in one step instead. Unless replacing, anything in the way is an error.
    fn superseded(&self) -> Result<Vec<String>> {
        let destination = self.destination;
        if let ([only], false) = (self.outputs, destination.is_folder()) {
            // Without the right to list, an absent key is forbidden too. Completing will tell.
            let is_there =
                !self.replace && matches!(self.bucket.etag(&self.key(&only.name)), Ok(Some(_)));
            return if is_there { Err(s3::exists()) } else { Ok(Vec::new()) };
        }
        let present = self.bucket.list(&self.prefix, "")?;
        let names = present.files.into_iter().map(|(name, _)| name).chain(present.folders);
        let mut names = Vec::from_iter(names.filter(|name| !name.starts_with('.')));
        let is_weights = |name: &String| destination.is_other_form(name);
        let is_ours = |name: &String| self.outputs.iter().any(|output| output.name == *name);
        let is_in_the_way =
            |name: &&String| destination.is_folder() || is_weights(name) || is_ours(name);
        if let Some(name) = names.iter().find(is_in_the_way).filter(|_| !self.replace) {
            return Err(s3::exists().in_file(self.bucket.address(&self.key(name))));
        }
        names.retain(is_weights);
        names.sort_by_key(|name| (crate::format::Numbered::parse(name).is_some(), name.clone()));
        Ok(names)
    }
}
