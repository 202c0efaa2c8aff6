//! Where finished shards wait, out of sight, until all of them can be published.
//!
//! Each shard has a folder of its own on the shelf, with its data and its receipt. Both arrive by
//! a rename and never change afterwards. A worker builds and sweeps only in the folders of its own
//! shards, so workers need no lock between them, which a cluster's file system may not have.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use super::receipt::{Identity, Receipt};
use super::staging::Staging;
use super::{Destination, Order, disk, journal};
use crate::error::{Error, ErrorKind, Result};

/// Unlike [`journal::PREFIX`], nothing sweeps it.
pub(super) const PREFIX: &str = ".weigh-shards-";
pub(super) const DATA: &str = "data";
const RECEIPT: &str = "receipt";
/// Within the hidden folder of an ordinary run.
const RECEIPTS: &str = "receipts";

pub(super) struct Shelf<'a> {
    root: PathBuf,
    order: Order<'a>,
    plan: &'a Identity,
}

impl<'a> Shelf<'a> {
    /// Refuses a shelf that holds a shard of another plan.
    pub(super) fn open(order: Order<'a>, plan: &'a Identity) -> Result<Self> {
        let destination = order.destination;
        let root = destination.path_of(&format!("{PREFIX}{}", destination.weights_name()));
        let receipts = entries(&root).filter_map(|place| Receipt::read(&place.join(RECEIPT)));
        receipts.into_iter().try_for_each(|receipt| receipt.check_plan(plan, &root))?;
        Ok(Self { root, order, plan })
    }

    /// Takes over the finished shards of ordinary runs that were killed while they built in `home`.
    pub(super) fn adopt(&self, home: &Path) -> Result<()> {
        journal::recover(home);
        let own = receipts_folder(self.order.destination);
        for (run, lock) in journal::dead_runs(home) {
            let receipts = Vec::from_iter(entries(&run.join(&own)));
            for path in &receipts {
                let Some(receipt) = Receipt::read(path) else { continue };
                receipt.check_plan(self.plan, &run)?;
                let shard = self.order.outputs.iter().position(|it| it.name == receipt.name);
                let data = run.join(journal::FRESH).join(&receipt.name);
                if let Some(shard) = shard.filter(|_| data.is_file()) {
                    self.create()?;
                    disk::rename(&data, &self.data(shard))?;
                    disk::rename(path, &self.place(shard).join(RECEIPT))?;
                }
            }
            drop(lock);
            if !receipts.is_empty() {
                journal::discard(&run, self.order.publishing.sync);
            }
        }
        Ok(())
    }

    /// A folder in which to build `shard`, as the file [`DATA`].
    pub(super) fn staging(&self, shard: usize) -> io::Result<Staging> {
        self.create()?;
        Staging::create(&self.place(shard), self.order.publishing.sync)
    }

    /// Keeps the shard that was built in `staging`.
    pub(super) fn keep(&self, shard: usize, staging: &Staging, receipt: &Receipt) -> Result<()> {
        let file = staging.create_file(RECEIPT)?;
        receipt.write(&file)?;
        staging.sync(&file)?;
        staging.move_file(&self.place(shard), DATA, true)?;
        Ok(staging.move_file(&self.place(shard), RECEIPT, true)?)
    }

    pub(super) fn data(&self, shard: usize) -> PathBuf {
        self.place(shard).join(DATA)
    }

    pub(super) fn receipt(&self, shard: usize) -> Result<Receipt> {
        let receipt = Receipt::read(&self.place(shard).join(RECEIPT));
        receipt.iter().try_for_each(|receipt| receipt.check_plan(self.plan, &self.root))?;
        receipt.filter(|it| it.describes(&self.order.outputs[shard])).ok_or_else(unfinished)
    }

    /// Removes the shelf. The outputs are published by then, so failing to is no failure.
    pub(super) fn clear(&self) {
        let _ = fs::remove_dir_all(&self.root);
    }

    fn create(&self) -> io::Result<()> {
        disk::create_private(&self.root)
            .or_else(|e| if self.root.is_dir() { Ok(()) } else { Err(e) })
    }

    fn place(&self, shard: usize) -> PathBuf {
        self.root.join(&self.order.outputs[shard].name)
    }
}

pub(super) fn unfinished() -> Error {
    Error::new(ErrorKind::NotFound, "no worker has finished this shard")
        .with_rule("shard.unfinished")
        .with_switch("wait for the workers, or to write it here", "resume")
}

pub(crate) fn damaged() -> Error {
    Error::malformed("shard.damaged", "this shard is no longer as its worker wrote it")
        .with_switch("to write it again", "resume")
}

/// Records a shard of an ordinary run, so that [`Shelf::adopt`] finds it if the run is killed.
pub(super) fn leave_receipt(
    destination: &Destination,
    staging: &Staging,
    receipt: &Receipt,
) -> Result<()> {
    let folder = staging.fresh().with_file_name(receipts_folder(destination));
    fs::create_dir_all(&folder)?;
    receipt.write(&File::create(folder.join(&receipt.name))?)
}

/// Runs for other destinations build in the same place, so each names its own.
fn receipts_folder(destination: &Destination) -> PathBuf {
    let folder = std::path::absolute(&destination.folder).unwrap_or_default();
    let name = folder.file_name().filter(|_| destination.is_folder());
    Path::new(RECEIPTS).join(name.unwrap_or(destination.weights_name().as_ref()))
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}
