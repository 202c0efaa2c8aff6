//! The container around the blobs: the magic number and the footer (§2).

use twox_hash::XxHash3_64;

use crate::error::{Error, ErrorKind, Result};
use crate::io::Source;

pub(super) const MAGIC: [u8; 8] = *b"\x89ZT2\r\n\x1a\n";
pub(super) const FOOTER_LEN: u64 = 40;
/// Every blob starts on a multiple of this.
pub(super) const LEAST_ALIGNMENT: u64 = 4096;
pub(super) const CANONICAL_ALIGNMENT: u64 = 65536;
pub(super) const LARGEST_MANIFEST: u64 = 1 << 30;
const VERSION: u32 = 2;

/// A range of a file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) struct Extent {
    pub(super) offset: u64,
    pub(super) len: u64,
}

impl Extent {
    /// Succeeds if this can be a blob of a file of `file_len` bytes (§2.4). Leaving the file's
    /// heap breaks `bounds_rule`.
    pub(super) fn check(self, what: &str, file_len: u64, bounds_rule: &'static str) -> Result<()> {
        let Self { offset, len } = self;
        if offset == 0 || !offset.is_multiple_of(LEAST_ALIGNMENT) {
            let message = format!("{what} starts at {offset}, not at a positive multiple of 4096");
            return Err(Error::malformed("zt.blob_alignment", message));
        }
        let needed = u128::from(offset) + u128::from(len) + u128::from(FOOTER_LEN);
        if needed > file_len.into() {
            let message = format!("{what} needs a file of {needed} bytes, not {file_len}");
            return Err(Error::malformed(bounds_rule, message));
        }
        Ok(())
    }

    /// For an extent that has passed [`check`](Self::check).
    pub(super) fn end(self) -> u64 {
        self.offset + self.len
    }
}

/// Where the manifest lies. All zeros in a data shard.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Footer {
    pub(super) manifest: Extent,
    hash: u64,
    pub(super) reserved: u32,
}

impl Footer {
    pub(super) fn of_manifest(offset: u64, bytes: &[u8]) -> Self {
        let manifest = Extent { offset, len: bytes.len() as u64 };
        Self { manifest, hash: XxHash3_64::oneshot(bytes), reserved: 0 }
    }

    /// Reads and checks both ends of a file.
    pub(super) fn read(source: &Source) -> Result<Self> {
        let len = source.len();
        if len < MAGIC.len() as u64 + FOOTER_LEN {
            let message = format!("cut short: at least 48 bytes expected, {len} present");
            return Err(Error::malformed("zt.file_too_small", message));
        }
        if source.read_vec(0, 8)? != MAGIC {
            let message = "it does not start with zTensor 2's magic number";
            return Err(Error::malformed("zt.header_magic", message));
        }
        let mut words = [0_u64; 5];
        source.read_at(len - FOOTER_LEN, bytemuck::cast_slice_mut(&mut words))?;
        let [offset, manifest_len, hash, version_and_reserved, magic] = words;
        if magic.to_le_bytes() != MAGIC {
            let message = format!(
                "its {len} bytes do not end in a footer: it is cut short, or has bytes appended"
            );
            return Err(
                Error::malformed("zt.footer_magic", message).with_hint("download or copy it again")
            );
        }
        let (version, reserved) =
            (version_and_reserved as u32, (version_and_reserved >> 32) as u32);
        if version != VERSION {
            let message = format!("it is zTensor version {version}; only {VERSION} is known");
            return Err(Error::new(ErrorKind::UnknownVersion, message).with_rule("zt.version"));
        }
        Ok(Self { manifest: Extent { offset, len: manifest_len }, hash, reserved })
    }

    /// The manifest's bytes, checked against their hash. `None` for a data shard.
    pub(super) fn read_manifest(self, source: &Source) -> Result<Option<Vec<u8>>> {
        let Extent { offset, len } = self.manifest;
        if len == 0 {
            if (offset, self.hash) == (0, 0) {
                return Ok(None);
            }
            let message = "the manifest has an offset or a hash, but no length";
            return Err(Error::malformed("zt.manifest_bounds", message));
        }
        if len > LARGEST_MANIFEST {
            let message = format!("the manifest's {len} bytes are more than the 1 GiB allowed");
            return Err(Error::malformed("zt.manifest_too_large", message));
        }
        self.manifest.check("the manifest", source.len(), "zt.manifest_bounds")?;
        crate::model::limits::HEADER.check(len)?;
        let bytes = source.read_vec(offset, len)?;
        if XxHash3_64::oneshot(&bytes) != self.hash {
            let message = "the manifest is damaged: it does not match the footer's hash";
            return Err(Error::malformed("zt.manifest_hash", message));
        }
        Ok(Some(bytes))
    }

    pub(super) fn to_bytes(self) -> Vec<u8> {
        let Extent { offset, len } = self.manifest;
        let words = [offset, len, self.hash, VERSION.into(), u64::from_le_bytes(MAGIC)];
        bytemuck::cast_slice(&words).to_vec()
    }
}
