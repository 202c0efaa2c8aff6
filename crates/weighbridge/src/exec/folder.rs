//! Publishing into the destination's folder.
//!
//! A model folder is built beside its place and renamed there. Over an existing one it is swapped
//! in atomically, with links to the files that are not ours. Where that cannot be done, and for
//! anything that is not a whole folder, the files are moved in one by one, under a journal.

use std::path::{Path, PathBuf};
use std::{fs, io};

use super::staging::Staging;
use crate::error::Result;
use crate::io::fault::{self, Operation};
use crate::store::journal::PREFIX;
use crate::store::{Destination, journal};

/// Where to build: a folder on the destination's file system.
pub(super) fn staging_home(destination: &Destination) -> PathBuf {
    let folder = &destination.folder;
    if !destination.is_folder() {
        return folder.clone();
    }
    match fs::canonicalize(folder) {
        Ok(real) if can_swap(&real) => real.parent().unwrap_or(&real).to_owned(),
        Ok(real) => real,
        Err(_) => parent(folder).to_owned(),
    }
}

pub(super) fn publish(
    destination: &Destination,
    names: &[&str],
    staging: &mut Staging,
) -> Result<()> {
    let folder = &destination.folder;
    // Asked again, since the work may have taken hours.
    let replaced = destination.replaced(names, staging.publishing.replace)?;
    if destination.is_folder() && !folder.exists() {
        staging.sync_fresh()?;
        journal::rename(&staging.fresh(), folder)?;
        return staging.sync_folder(parent(folder));
    }
    if destination.is_folder() && !replaced.is_empty() {
        let real = fs::canonicalize(folder)?;
        if can_swap(&real) && link_others(&real, &staging.fresh(), "", &replaced).is_ok() {
            staging.sync_fresh()?;
            if fault::before(Operation::Exchange)
                .and_then(|()| exchange(&staging.fresh(), &real))
                .is_ok()
            {
                return staging.sync_folder(parent(&real));
            }
        }
    }
    staging.move_in(folder, names, &replaced)
}

fn parent(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Mirrors `from` in `to` with hard links, but for the `replaced` files.
fn link_others(from: &Path, to: &Path, prefix: &str, replaced: &[String]) -> io::Result<()> {
    fs::create_dir_all(to)?;
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        let name = format!("{prefix}{}", entry.file_name().to_string_lossy());
        if name.starts_with(PREFIX) {
            return Err(io::Error::other("another run is writing into this folder"));
        } else if entry.file_type()?.is_dir() {
            link_others(&entry.path(), &to.join(entry.file_name()), &format!("{name}/"), replaced)?;
        } else if !replaced.contains(&name) {
            fs::hard_link(entry.path(), to.join(entry.file_name()))?;
        }
    }
    fs::set_permissions(to, from.metadata()?.permissions())
}

/// A mount point cannot be swapped, and the shell that stands in a folder would be left in the
/// old one.
#[cfg(target_os = "linux")]
fn can_swap(folder: &Path) -> bool {
    use rustix::fs::{Access, AtFlags, CWD, StatxAttributes, StatxFlags, access, statx};
    let is_mount = statx(CWD, folder, AtFlags::empty(), StatxFlags::empty())
        .map_or(true, |stats| stats.stx_attributes.contains(StatxAttributes::MOUNT_ROOT));
    !(is_mount || fault::is_portable())
        && folder.parent().is_some_and(|parent| access(parent, Access::WRITE_OK).is_ok())
        && !std::env::current_dir().is_ok_and(|current| current.starts_with(folder))
}

#[cfg(target_os = "linux")]
fn exchange(a: &Path, b: &Path) -> io::Result<()> {
    use rustix::fs::{CWD, RenameFlags, renameat_with};
    Ok(renameat_with(CWD, a, CWD, b, RenameFlags::EXCHANGE)?)
}

#[cfg(not(target_os = "linux"))]
fn can_swap(_folder: &Path) -> bool {
    false
}

#[cfg(not(target_os = "linux"))]
fn exchange(_a: &Path, _b: &Path) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}
