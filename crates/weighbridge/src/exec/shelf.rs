//! Where finished shards wait, out of sight, until all of them can be published.
//!
//! Each shard has a folder of its own on the shelf, with its data and its receipt. Both arrive by
//! a rename and never change afterwards. A worker builds and sweeps only in the folders of its own
//! shards, so workers need no lock between them, which a cluster's file system may not have.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use super::receipt::{Identity, Receipt};
use super::staging::Staging;
use super::write::Writer;
use super::{Publishing, Staged, Workers, folder};
use crate::error::{Error, ErrorKind, Result};
use crate::fit::Output;
use crate::io::Source;
use crate::model::Part;
use crate::store::{Destination, journal};

/// Unlike [`journal::PREFIX`], nothing sweeps it.
pub(super) const PREFIX: &str = ".weigh-shards-";
const DATA: &str = "data";
const RECEIPT: &str = "receipt";
/// Within the hidden folder of an ordinary run.
const RECEIPTS: &str = "receipts";

/// What a worker needs of a shelf, on a disk or in a bucket. Shards are given in order.
pub(crate) trait Shards {
    /// For each of `shards`, its length if it is finished and whole. This may read all of them.
    fn finished(&self, shards: &[usize]) -> Result<Vec<Option<u64>>>;

    /// Writes `shards`, and returns their lengths. `before` may veto each.
    fn write(&self, shards: &[usize], before: &dyn Fn(usize) -> Result<()>) -> Result<Vec<u64>>;
}

pub(crate) struct Shelf<'a> {
    root: PathBuf,
    destination: &'a Destination,
    outputs: &'a [Output],
    plan: Identity,
    publishing: Publishing,
    workers: &'a Workers,
}

impl<'a> Shelf<'a> {
    /// Refuses a shelf that holds a shard of another plan. Shards are numbered as in `outputs`.
    pub(crate) fn open(
        destination: &'a Destination,
        outputs: &'a [Output],
        plan: Identity,
        publishing: Publishing,
        workers: &'a Workers,
    ) -> Result<Self> {
        let root = destination.path_of(&format!("{PREFIX}{}", destination.weights_name()));
        let receipts = entries(&root).filter_map(|place| Receipt::read(&place.join(RECEIPT)));
        receipts.into_iter().try_for_each(|receipt| receipt.check_plan(&plan, &root))?;
        Ok(Self { root, destination, outputs, plan, publishing, workers })
    }

    /// Takes over the finished shards of ordinary runs that were killed.
    pub(crate) fn adopt(&self) -> Result<()> {
        let beside = folder::staging_home(self.destination);
        let mut homes = vec![beside, self.destination.folder.clone()];
        homes.dedup();
        homes.iter().for_each(|home| journal::recover(home));
        let own = receipts_folder(self.destination);
        for (run, lock) in homes.iter().flat_map(|home| journal::dead_runs(home)) {
            let receipts = Vec::from_iter(entries(&run.join(&own)));
            for path in &receipts {
                let Some(receipt) = Receipt::read(path) else { continue };
                receipt.check_plan(&self.plan, &run)?;
                let Some(shard) = self.outputs.iter().position(|o| o.name == receipt.name) else {
                    continue;
                };
                let data = run.join(journal::FRESH).join(&receipt.name);
                if data.is_file() {
                    journal::rename(&data, &self.place(shard).join(DATA))?;
                    journal::rename(path, &self.place(shard).join(RECEIPT))?;
                }
            }
            drop(lock);
            if !receipts.is_empty() {
                journal::discard(&run, self.publishing.sync);
            }
        }
        Ok(())
    }

    /// Stages all outputs: `shards` from the shelf, which keeps them, and the others afresh. It
    /// reads every shard, but for those that this process has `just_checked`.
    pub(crate) fn gather(&self, shards: &[usize], just_checked: bool) -> Result<Staged<'a>> {
        let unfinished = shards.iter().filter_map(|&shard| self.receipt(shard).err());
        Error::all(unfinished.collect(), "shards are not finished")?;
        let staging = super::begin(self.destination, self.publishing)?;
        // What is checked is what is published, even if a late worker replaces a shard meanwhile.
        let link = |shard: usize| {
            let (from, to) =
                (self.place(shard).join(DATA), staging.fresh().join(&self.outputs[shard].name));
            if fs::hard_link(&from, &to).is_err() && from.is_file() {
                fs::copy(&from, &to)?;
            }
            // Its worker may not have waited for the disk. Only Windows needs write access for this.
            if to.is_file() {
                staging.sync(&File::options().read(true).write(cfg!(windows)).open(&to)?)?;
            }
            Ok(to)
        };
        let (mut receipts, mut faults) = (Vec::new(), Vec::new());
        let checked = match just_checked {
            true => shards.iter().map(|&s| link(s).and_then(|_| self.receipt(s))).collect(),
            false => self.check(shards, link)?,
        };
        for outcome in checked {
            outcome.map_or_else(|fault| faults.push(fault), |receipt| receipts.push(receipt));
        }
        Error::all(faults, "shards cannot be published")?;

        let others = self.outputs.iter().enumerate().filter(|(n, _)| !shards.contains(n));
        let mut writer = Writer::new(others.map(|(_, output)| &output.script), self.workers);
        for (number, output) in self.outputs.iter().enumerate() {
            match shards.binary_search(&number) {
                Ok(index) => writer.pass_over(&output.script, Some(&receipts[index])),
                Err(_) => {
                    drop(super::write_output(self.destination, output, &staging, &mut writer)?)
                }
            }
        }
        Ok(Staged::new(self.destination, self.outputs, staging, &writer))
    }

    /// Removes the shelf. The outputs are published by then, so failing to is no failure.
    pub(crate) fn clear(self) {
        let _ = fs::remove_dir_all(self.root);
    }

    fn place(&self, shard: usize) -> PathBuf {
        self.root.join(&self.outputs[shard].name)
    }

    fn path_of(&self, shard: usize) -> PathBuf {
        self.destination.path_of(&self.outputs[shard].name)
    }

    fn receipt(&self, shard: usize) -> Result<Receipt> {
        let receipt = Receipt::read(&self.place(shard).join(RECEIPT));
        let Output { name, script } = &self.outputs[shard];
        receipt.iter().try_for_each(|receipt| receipt.check_plan(&self.plan, &self.root))?;
        let receipt =
            receipt.filter(|it| it.name == *name && it.blobs.len() == script.blob_count());
        receipt.ok_or_else(|| unfinished().in_file(self.path_of(shard).display()))
    }

    /// The receipt of each of `shards`, if the file that `locate` gives agrees with it.
    fn check(
        &self,
        shards: &[usize],
        locate: impl Fn(usize) -> Result<PathBuf>,
    ) -> Result<Vec<Result<Receipt>>> {
        /// Keeps the open files below the usual limit.
        const AT_ONCE: usize = 128;
        let damaged = |shard: usize| damaged().in_file(self.path_of(shard).display());
        let open = |&shard: &usize| {
            let receipt = self.receipt(shard)?;
            match Source::open(&locate(shard)?) {
                Ok(file) if file.len() == receipt.len => Ok((Part::whole(&file), receipt)),
                Err(error) if error.kind() != ErrorKind::NotFound => Err(error),
                _ => Err(damaged(shard)),
            }
        };
        let mut checked = Vec::new();
        for shards in shards.chunks(AT_ONCE) {
            let opened = Vec::from_iter(shards.iter().map(open));
            let requests = opened.iter().flatten().map(|(part, r)| (part, r.digest.algorithm()));
            let mut digests = self.workers.digests(&Vec::from_iter(requests))?.into_iter();
            checked.extend(opened.into_iter().zip(shards).map(|(opened, &shard)| {
                let (_, receipt) = opened?;
                match digests.next().transpose()?.flatten() {
                    Some(digest) if digest == receipt.digest => Ok(receipt),
                    _ => Err(damaged(shard)),
                }
            }));
        }
        Ok(checked)
    }
}

impl Shards for Shelf<'_> {
    fn finished(&self, shards: &[usize]) -> Result<Vec<Option<u64>>> {
        let checked = self.check(shards, |shard| Ok(self.place(shard).join(DATA)))?;
        Ok(checked.into_iter().map(|receipt| Some(receipt.ok()?.len)).collect())
    }

    fn write(&self, shards: &[usize], before: &dyn Fn(usize) -> Result<()>) -> Result<Vec<u64>> {
        let scripts = shards.iter().map(|&shard| &self.outputs[shard].script);
        let mut left = scripts.clone().map(|s| s.least_len()).fold(0, u64::saturating_add);
        let (mut writer, mut sizes) = (Writer::new(scripts, self.workers), Vec::new());
        for (shard, output) in self.outputs.iter().enumerate() {
            if shards.binary_search(&shard).is_err() {
                writer.pass_over(&output.script, None);
                continue;
            }
            before(shard)?;
            let mut write = || {
                let place = self.place(shard);
                let mut staging = Staging::create(&place, self.publishing)?;
                staging.check_space(left)?;
                let data = staging.create_file(DATA)?;
                writer.write_file(&output.script, &data)?;
                staging.sync(&data)?;
                let receipt = writer.receipt(&self.plan, output, Some(&data))?;
                let file = staging.create_file(RECEIPT)?;
                receipt.write(&file)?;
                staging.sync(&file)?;
                staging.move_in(&place, &[DATA], &[])?;
                staging.move_in(&place, &[RECEIPT], &[]).map(|()| receipt.len)
            };
            sizes.push(write().map_err(|error| error.in_file(self.path_of(shard).display()))?);
            left = left.saturating_sub(output.script.least_len());
        }
        Ok(sizes)
    }
}

pub(super) fn unfinished() -> Error {
    Error::new(ErrorKind::NotFound, "no worker has finished this shard")
        .with_rule("shard.unfinished")
        .with_hint("wait for the workers, or pass --resume to write it here")
}

pub(super) fn damaged() -> Error {
    Error::malformed("shard.damaged", "this shard is no longer as its worker wrote it")
        .with_hint("pass --resume to write it again")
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
