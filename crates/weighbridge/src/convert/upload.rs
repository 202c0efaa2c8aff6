//! Running a plan whose destination is on S3.

use super::{Plan, Report};
use crate::error::Result;
use crate::exec::{BucketShelf, Identity, Prefix};

impl Plan {
    pub(super) fn upload(&self) -> Result<Report> {
        let (prefix, workers) = (self.prefix()?, &self.options.workers);
        self.first_passes()?;
        Ok(self.published(self.report.clone(), prefix.write(workers)?))
    }

    pub(super) fn finish_upload(&self, identity: Identity, shards: &[usize]) -> Result<Report> {
        let (shelf, mut report) = (self.bucket_shelf(identity)?, self.report.clone());
        if self.options.resume {
            self.complete(&shelf, shards, &mut report)?;
        }
        Ok(self.published(report, shelf.publish(shards)?))
    }

    pub(super) fn bucket_shelf(&self, identity: Identity) -> Result<BucketShelf<'_>> {
        BucketShelf::open(self.prefix()?, identity, &self.options.workers)
    }

    fn prefix(&self) -> Result<Prefix<'_>> {
        Prefix::open(&self.destination, &self.outputs, self.options.force)
    }

    fn published(&self, mut report: Report, sizes: Vec<u64>) -> Report {
        let paths = self.outputs.iter().map(|output| self.destination.path_of(&output.name));
        report.set_files(paths.zip(sizes), true);
        report.add_findings();
        report
    }
}
