//! Building files on a file system, and publishing them into the destination's folder.
//!
//! A lone file, or a new model folder, is renamed into place. An existing model folder is exchanged
//! in one step, with links to the files that are not ours. Anything else moves in file by file,
//! under a journal.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use super::destination::exists;
use super::journal::{self, PREFIX};
use super::shelf::{self, Shelf};
use super::staging::Staging;
use super::{
    Begun, Destination, Duty, Finished, Order, Receipt, Replace, Store, Written, disk, lock,
};
use crate::error::{Error, ErrorKind, Result};
use crate::format::Script;
use crate::io::Source;
use crate::io::remote::Watch;
use crate::model::{DigestAlgorithm, Part};

pub(crate) struct FolderStore<'a> {
    order: Order<'a>,
    /// The file that is being written, and the folder of its own if it is bound for the shelf.
    open: Option<(File, Option<Staging>)>,
    /// What is to be published. It is made when it is first needed.
    staging: Option<Staging>,
    shelf: Option<Shelf<'a>>,
}

impl<'a> FolderStore<'a> {
    /// Fails if something is in the way.
    pub(crate) fn open(order: Order<'a>) -> Result<Self> {
        let destination = order.destination;
        destination.replaced(&order.names(), order.may_replace())?;
        let plan = order.plan.filter(|_| order.duty != Duty::Whole);
        let shelf = plan.map(|plan| Shelf::open(order, plan)).transpose()?;
        if let Some(shelf) = shelf.as_ref().filter(|_| order.publishing.resume) {
            shelf.adopt(&staging_home(destination))?;
            shelf.adopt(&destination.folder)?;
        }
        Ok(Self { order, open: None, staging: None, shelf })
    }

    fn staging(&mut self) -> io::Result<&Staging> {
        let Order { destination, publishing, .. } = self.order;
        let create = || {
            // Staging sweeps only where it builds, which may be beside the folder.
            journal::sweep(&destination.folder);
            let staging = Staging::create(&staging_home(destination), publishing.sync)?;
            // New files then get the group and the access list that they would get in the folder.
            if destination.is_in_model_folder() {
                disk::inherit_access(&staging.fresh(), &destination.folder)?;
            }
            io::Result::Ok(staging)
        };
        let staging = self.staging.take().map_or_else(create, Ok)?;
        Ok(self.staging.insert(staging))
    }

    /// Where to read a shard that lies at `kept`. One that is to be published is linked in first,
    /// so that what is checked is what is published, even if a late worker replaces it.
    fn take(&mut self, shard: usize, kept: PathBuf) -> io::Result<PathBuf> {
        if self.order.duty == Duty::Worker {
            return Ok(kept);
        }
        let name = &self.order.outputs[shard].name;
        let staging = self.staging()?;
        let staged = staging.fresh().join(name);
        let _ = fs::remove_file(&staged);
        fs::hard_link(&kept, &staged).or_else(|_| fs::copy(&kept, &staged).map(drop))?;
        // Its worker may not have waited for the disk. Only Windows needs write access for this.
        staging.sync(&File::options().read(true).write(cfg!(windows)).open(&staged)?)?;
        Ok(staged)
    }

    fn finished_shard(&mut self, shard: usize) -> Result<Finished> {
        let shelf = self.shelf.as_ref().ok_or_else(shelf::unfinished)?;
        let (receipt, kept) = (shelf.receipt(shard)?, shelf.data(shard));
        if !kept.metadata().is_ok_and(|file| file.is_file() && file.len() == receipt.len) {
            return Err(shelf::damaged());
        }
        let content = Part::whole(&Source::open(&self.take(shard, kept)?)?);
        Ok(Finished { receipt, content: Some(content) })
    }

    /// Asks again what is in the way, since the work may have taken hours, and gives each new file
    /// the access rights of the one that it replaces.
    fn ready(&mut self) -> Result<Batch<'a>> {
        let Order { destination, outputs, publishing, .. } = self.order;
        let places = self.order.in_publishing_order().into_iter();
        let names = Vec::from_iter(places.map(|place| outputs[place].name.as_str()));
        let replaced = destination.replaced(&names, self.order.may_replace())?;
        if let Replace::Only(earlier) = &publishing.replace {
            check_still_there(earlier, &destination.path_of(destination.weights_name()))?;
        }
        let weights = replaced.iter().find(|name| destination.is_other_form(name));
        let fresh = self.staging()?.fresh();
        for &name in &names {
            let old = Some(destination.path_of(name)).filter(|path| path.exists());
            if let Some(old) = old.or_else(|| Some(destination.path_of(weights?))) {
                disk::inherit_access(&fresh.join(name), &old)?;
            }
        }
        let staging = self.staging.take().expect("it has just been made");
        Ok(Batch { order: self.order, staging, names, replaced })
    }
}

impl Write for FolderStore<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.open.as_mut().ok_or(io::ErrorKind::NotConnected)?.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Store for FolderStore<'_> {
    fn check_space(&self, bytes: u64) -> Result<()> {
        let (destination, home) = (self.order.destination, staging_home(self.order.destination));
        // What dead runs hold is freed first, unless another worker may yet adopt it.
        if self.order.duty != Duty::Worker {
            journal::sweep(&destination.folder);
            journal::sweep(&home);
        }
        disk::check_space(&home, bytes).map_err(|error| error.in_file(destination))
    }

    fn finished(&mut self, shards: &[usize]) -> Result<Vec<Result<Finished>>> {
        let each = shards.iter().map(|&shard| match self.finished_shard(shard) {
            Err(error) if !matches!(error.rule(), Some("shard.unfinished" | "shard.damaged")) => {
                Err(error.in_file(self.order.address(shard)))
            }
            outcome => Ok(outcome),
        });
        each.collect()
    }

    fn begin(&mut self, output: usize, script: &Script, _watch: &Watch) -> Result<Begun> {
        let (order, wants_digest) = (self.order, self.order.plan_of(output).is_some());
        let (file, own) = match self.shelf.as_ref().filter(|_| wants_digest) {
            Some(shelf) => {
                let own = shelf.staging(output)?;
                (own.create_file(shelf::DATA)?, Some(own))
            }
            None => (self.staging()?.create_file(&order.outputs[output].name)?, None),
        };
        if order.destination.is_checkpoint() {
            disk::preallocate(&file, script.least_len())?;
        }
        let will_sync = order.publishing.sync;
        let begun =
            Begun { file: Some(file.try_clone()?), may_spool: true, wants_digest, will_sync };
        self.open = Some((file, own));
        Ok(begun)
    }

    fn end(&mut self, output: usize, mut written: Written) -> Result<()> {
        let ((file, own), order) = (self.open.take().expect("a file has been begun"), self.order);
        disk::patch(&file, written.patch.take())?;
        if order.publishing.sync {
            disk::sync_file(&file)?;
        }
        let Some(plan) = order.plan_of(output) else { return Ok(()) };
        if written.digest.is_none() {
            let patched = Source::growing(file.try_clone()?);
            let whole = Part::extent(crate::model::Type::U8, &patched, 0, written.len);
            written.digest = Some(whole.hash(DigestAlgorithm::XXH3)?);
        }
        drop(file);
        let receipt = Receipt::new(plan, &order.outputs[output], written);
        let Some((shelf, own)) = self.shelf.as_ref().zip(own) else {
            return shelf::leave_receipt(order.destination, self.staging()?, &receipt);
        };
        shelf.keep(output, &own, &receipt)?;
        Ok(self.take(output, shelf.data(output)).map(drop)?)
    }

    fn address(&self, output: usize) -> Option<String> {
        Some(self.order.address(output))
    }

    fn staged(&self) -> Option<PathBuf> {
        Some(self.staging.as_ref()?.fresh().join(self.order.names().last()?))
    }

    fn publish(mut set: Vec<Self>) -> Result<()> {
        let folders = set.iter().filter_map(|it| it.order.destination.folder.canonicalize().ok());
        let folders = std::collections::BTreeSet::from_iter(folders);
        let _turns = Vec::from_iter(folders.iter().map(|folder| lock::take_turn(folder)));
        // The files bound for one folder share one journal.
        let mut batches = BTreeMap::<&Path, Batch>::new();
        for store in &mut set {
            let destination = store.order.destination;
            let batch = store.ready().map_err(|error| error.in_file(destination))?;
            match batches.get_mut(&*destination.folder) {
                Some(first) => first.absorb(batch).map_err(|e| failure(e, destination))?,
                None => drop(batches.insert(&destination.folder, batch)),
            }
        }
        match &mut Vec::from_iter(batches.into_values())[..] {
            [only] => only.publish().map_err(|error| failure(error, only.order.destination))?,
            several => publish_together(several)?,
        }
        set.iter().filter_map(|store| store.shelf.as_ref()).for_each(Shelf::clear);
        Ok(())
    }
}

/// Whole files that are bound for one folder.
struct Batch<'a> {
    order: Order<'a>,
    staging: Staging,
    names: Vec<&'a str>,
    replaced: Vec<String>,
}

impl Batch<'_> {
    fn absorb(&mut self, other: Self) -> io::Result<()> {
        for name in &other.names {
            disk::rename(&other.staging.fresh().join(name), &self.staging.fresh().join(name))?;
        }
        self.names.extend(other.names);
        self.replaced.extend(other.replaced);
        Ok(())
    }

    fn publish(&mut self) -> io::Result<()> {
        let Self { order, staging, names, replaced } = self;
        let (folder, fresh) = (&order.destination.folder, staging.fresh());
        if order.destination.is_folder() && !folder.exists() {
            staging.sync_fresh()?;
            disk::rename_new(&fresh, folder)?;
            return staging.sync_folder(disk::parent(folder));
        }
        if order.destination.is_folder() && !replaced.is_empty() {
            let real = fs::canonicalize(folder)?;
            if disk::can_exchange(&real) && link_others(&real, &fresh, "", replaced).is_ok() {
                staging.sync_fresh()?;
                if disk::exchange(&fresh, &real).is_ok() {
                    // Another program may have added a file since the links were made.
                    let _ = link_others(&fresh, &real, "", replaced);
                    return staging.sync_folder(disk::parent(&real));
                }
            }
        }
        match names[..] {
            [name] if replaced.iter().all(|old| old == name) => {
                staging.move_file(folder, name, order.may_replace())
            }
            _ => self.move_set(),
        }
    }

    fn move_set(&mut self) -> io::Result<()> {
        let replaced = Vec::from_iter(self.replaced.iter().map(String::as_str));
        self.staging.move_set(&self.order.destination.folder, &self.names, &replaced)
    }

    fn undo(&self) -> io::Result<()> {
        let replaced = Vec::from_iter(self.replaced.iter().map(String::as_str));
        self.staging.undo(&self.order.destination.folder, &self.names, &replaced)
    }
}

/// If one folder fails, the earlier ones get their old files back.
fn publish_together(batches: &mut [Batch]) -> Result<()> {
    for count in 0..batches.len() {
        let Err(error) = batches[count].move_set() else { continue };
        let stuck = batches[..count].iter().filter(|batch| batch.undo().is_err());
        let error = failure(error, batches[count].order.destination);
        return Err(stuck.fold(error, |error, batch| {
            error.with_hint(format!("{} may be new all the same", batch.order.destination))
        }));
    }
    Ok(())
}

fn failure(error: io::Error, destination: &Destination) -> Error {
    let is_taken = error.kind() == io::ErrorKind::AlreadyExists;
    if is_taken { exists() } else { error.into() }.in_file(destination)
}

/// Refuses to replace `path` unless it is still the file `earlier`, or another run's work is lost.
fn check_still_there(earlier: &Source, path: &Path) -> Result<()> {
    if Source::open(path)?.file_id() != earlier.file_id() {
        let message = "another program replaced it while this run was working from it";
        return Err(Error::new(ErrorKind::AlreadyExists, message)
            .with_rule("output.changed")
            .with_hint("nothing was written; run again"));
    }
    // SMB, exFAT and Windows cannot rename over a file that is open.
    earlier.close();
    Ok(())
}

/// Where to build: a folder on the destination's file system.
fn staging_home(destination: &Destination) -> PathBuf {
    let folder = &destination.folder;
    match fs::canonicalize(folder) {
        _ if !destination.is_in_model_folder() => folder.clone(),
        Ok(real) if disk::can_exchange(&real) => disk::parent(&real).to_owned(),
        Ok(real) => real,
        Err(_) => disk::parent(folder).to_owned(),
    }
}

/// Mirrors `from` in `to` with hard links, but for the `replaced` files and those that `to` has.
fn link_others(from: &Path, to: &Path, prefix: &str, replaced: &[String]) -> io::Result<()> {
    fs::create_dir_all(to)?;
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        let name = format!("{prefix}{}", entry.file_name().to_string_lossy());
        let link = to.join(entry.file_name());
        if entry.file_name().to_string_lossy().starts_with(PREFIX) {
            return Err(io::Error::other("another run is writing into this folder"));
        } else if entry.file_type()?.is_dir() {
            link_others(&entry.path(), &link, &format!("{name}/"), replaced)?;
        } else if !replaced.contains(&name) && link.symlink_metadata().is_err() {
            fs::hard_link(entry.path(), link)?;
        }
    }
    disk::inherit_access(to, from)
}
