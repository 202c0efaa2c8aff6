//! The operations that publishing needs of a file system, on each system that has its own way.

use std::fs::{self, File};
use std::io::{self, Seek, SeekFrom, Write};
use std::path::Path;

use crate::error::{Error, ErrorKind, Result};
use crate::io::fault::{self, Operation};

pub(super) fn parent(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Renames over whatever is at `to`.
pub(super) fn rename(from: &Path, to: &Path) -> io::Result<()> {
    fault::before(Operation::Rename)?;
    fs::create_dir_all(parent(to))?;
    fs::rename(from, to)
}

/// Renames unless something is at `to`, even if it appears at the last moment.
pub(super) fn rename_new(from: &Path, to: &Path) -> io::Result<()> {
    fault::before(Operation::Rename)?;
    fs::create_dir_all(parent(to))?;
    #[cfg(any(target_os = "linux", target_vendor = "apple"))]
    {
        use rustix::fs::{CWD, RenameFlags, renameat_with};
        use rustix::io::Errno;
        match renameat_with(CWD, from, CWD, to, RenameFlags::NOREPLACE) {
            Err(Errno::INVAL | Errno::NOSYS | Errno::NOTSUP) => {}
            outcome => return Ok(outcome?),
        }
    }
    // NFS and Lustre lack that call, but a link refuses too. A folder, or exFAT, takes no link.
    match fs::hard_link(from, to) {
        Ok(()) => fs::remove_file(from),
        Err(_) if to.symlink_metadata().is_ok() => Err(io::ErrorKind::AlreadyExists.into()),
        Err(_) => fs::rename(from, to),
    }
}

/// Whether two folders could change places in one step. A mount point cannot, and the shell that
/// stands in a folder would be left in the old one.
#[cfg(target_os = "linux")]
pub(super) fn can_exchange(folder: &Path) -> bool {
    use rustix::fs::{Access, AtFlags, CWD, StatxAttributes, StatxFlags, access, statx};
    let is_mount = statx(CWD, folder, AtFlags::empty(), StatxFlags::empty())
        .map_or(true, |stats| stats.stx_attributes.contains(StatxAttributes::MOUNT_ROOT));
    !(is_mount || fault::is_portable())
        && folder.parent().is_some_and(|parent| access(parent, Access::WRITE_OK).is_ok())
        && !std::env::current_dir().is_ok_and(|current| current.starts_with(folder))
}

#[cfg(target_os = "linux")]
pub(super) fn exchange(a: &Path, b: &Path) -> io::Result<()> {
    use rustix::fs::{CWD, RenameFlags, renameat_with};
    fault::before(Operation::Exchange)?;
    Ok(renameat_with(CWD, a, CWD, b, RenameFlags::EXCHANGE)?)
}

#[cfg(not(target_os = "linux"))]
pub(super) fn can_exchange(_folder: &Path) -> bool {
    false
}

#[cfg(not(target_os = "linux"))]
pub(super) fn exchange(_a: &Path, _b: &Path) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

pub(super) fn sync_file(file: &File) -> io::Result<()> {
    fault::before(Operation::Sync)?;
    let synced = file.sync_all();
    // There this is F_FULLFSYNC, which SMB refuses. A plain fsync then reaches the server.
    #[cfg(target_vendor = "apple")]
    let synced = synced.or_else(|error| {
        use rustix::io::Errno;
        match Errno::from_io_error(&error) {
            Some(Errno::NOTSUP | Errno::INVAL | Errno::NOTTY) => Ok(rustix::fs::fsync(file)?),
            _ => Err(error),
        }
    });
    synced
}

/// Makes renames within `folder` durable, on the systems that can open a folder.
pub(super) fn sync_folder(folder: &Path) -> io::Result<()> {
    use io::ErrorKind::{InvalidInput, PermissionDenied, Unsupported};
    match File::open(folder).and_then(|folder| sync_file(&folder)) {
        Err(error) if matches!(error.kind(), InvalidInput | PermissionDenied | Unsupported) => {
            Ok(())
        }
        outcome => outcome,
    }
}

/// Puts a file's hash field in place, if it has one.
pub(super) fn patch(mut file: &File, patch: Option<(u64, Vec<u8>)>) -> io::Result<()> {
    patch.map_or(Ok(()), |(at, bytes)| file.seek(SeekFrom::Start(at)).and(file.write_all(&bytes)))
}

/// Reserves `len` bytes for a new file, so that a full disk shows before any is written.
#[cfg_attr(not(target_os = "linux"), allow(unused_variables))]
pub(super) fn preallocate(file: &File, len: u64) -> io::Result<()> {
    #[cfg(target_os = "linux")]
    {
        use rustix::fs::{FallocateFlags, fallocate};
        use rustix::io::Errno;
        // Any other error means only that this file system does not reserve.
        if let Err(full @ (Errno::NOSPC | Errno::DQUOT)) =
            fallocate(file, FallocateFlags::KEEP_SIZE, 0, len)
        {
            return Err(full.into());
        }
    }
    Ok(())
}

/// Makes a folder, and any above it. Only its owner can enter the last.
pub(super) fn create_private(folder: &Path) -> io::Result<()> {
    fs::create_dir_all(parent(folder))?;
    #[cfg_attr(not(unix), allow(unused_mut))]
    let mut builder = fs::DirBuilder::new();
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
    builder.create(folder)
}

/// Opens `new` to the same people as `old`, which it will replace, and to no others.
#[cfg(unix)]
pub(super) fn inherit_access(new: &Path, old: &Path) -> io::Result<()> {
    use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
    let Ok(before) = old.metadata() else { return Ok(()) };
    // Only root may give a file away, and others only to a group of their own.
    let _ = chown(new, Some(before.uid()), Some(before.gid()))
        .or_else(|_| chown(new, None, Some(before.gid())));
    let now = new.metadata()?;
    #[cfg(target_os = "linux")]
    for list in ["system.posix_acl_access", "system.posix_acl_default"] {
        use rustix::fs::{XattrFlags, getxattr, removexattr, setxattr};
        let mut value = vec![0; 64 << 10];
        match getxattr(old, list, &mut value[..]) {
            Ok(len) => setxattr(new, list, &value[..len], XattrFlags::empty())?,
            Err(_) => _ = removexattr(new, list),
        }
    }
    let mut mode = before.mode() & 0o7777;
    if now.gid() != before.gid() {
        // Another group gets no more than everyone has.
        mode &= !0o2070 | (mode & 0o007) << 3;
    }
    // FAT and some network file systems have one mode for all files, and refuse a change.
    match now.mode() & 0o7777 == mode {
        true => Ok(()),
        false => fs::set_permissions(new, fs::Permissions::from_mode(mode)),
    }
}

#[cfg(not(unix))]
pub(super) fn inherit_access(new: &Path, old: &Path) -> io::Result<()> {
    old.metadata().map_or(Ok(()), |before| fs::set_permissions(new, before.permissions()))
}

/// `place` need not exist yet.
pub(super) fn check_space(place: &Path, needed: u64) -> Result<()> {
    let existing = place.ancestors().find(|folder| folder.exists()).unwrap_or(Path::new("."));
    match free_space(existing) {
        Some(free) if free < needed => {
            let message = format!("the output needs {needed} bytes, and {free} are free there");
            Err(Error::new(ErrorKind::Io, message).with_rule("output.space"))
        }
        _ => Ok(()),
    }
}

#[cfg(unix)]
fn free_space(path: &Path) -> Option<u64> {
    // On macOS, statvfs counts blocks in 32 bits and wraps.
    #[cfg(target_vendor = "apple")]
    let (stats, block) = rustix::fs::statfs(path).ok().map(|it| (it, u64::from(it.f_bsize)))?;
    #[cfg(not(target_vendor = "apple"))]
    let (block, stats) = rustix::fs::statvfs(path).ok().map(|it| (it.f_frsize, it))?;
    let blocks = if rustix::process::geteuid().is_root() { stats.f_bfree } else { stats.f_bavail };
    // Some network file systems report a size of zero.
    (stats.f_blocks > 0).then(|| blocks.saturating_mul(block))
}

#[cfg(not(unix))]
fn free_space(_path: &Path) -> Option<u64> {
    None
}

#[cfg(target_os = "linux")]
#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    #[test]
    fn room_is_reserved_and_the_length_stays() {
        let file = tempfile::tempfile().unwrap();
        super::preallocate(&file, 1 << 20).unwrap();
        let found = file.metadata().unwrap();
        assert!(found.len() == 0 && found.blocks() * 512 >= 1 << 20);
    }
}
