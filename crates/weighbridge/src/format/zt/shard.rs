//! Telling whether a file is the shard that a root means (§7.3).

use std::collections::HashMap;
use std::io;
use std::path::Path;

use super::footer::Footer;
use super::manifest::{Manifest, Shard};
use super::read::Root;
use crate::error::{Error, ErrorKind, Result};
use crate::io::{ByteSource, Source};
use crate::model::Part;

/// The file that holds the shard `name` of the file `root`, by the specification's convention.
pub(crate) fn shard_file_name(root: &str, name: &str) -> String {
    let extension = Path::new(root).extension().map_or(0, |extension| extension.len() + 1);
    format!("{}-{name}.zt", root.get(..root.len() - extension).unwrap_or(root))
}

impl Shard {
    /// The two cheap rungs of the ladder: the footer, then the size.
    pub(crate) fn check_frame(&self, file: &Source) -> Result<()> {
        Footer::read(file)?;
        if file.len() == self.size {
            return Ok(());
        }
        let (name, size, len) = (&self.name, self.size, file.len());
        let message = format!("it is not the shard '{name}': {size} bytes expected, {len} present");
        Err(Error::malformed("zt.shard_size", message))
    }

    /// Climbs the whole ladder, which reads all of `file`.
    pub(crate) fn is_identified_with(&self, file: &Source) -> bool {
        let Some(algorithm) = self.digest.algorithm() else { return false };
        self.check_frame(file).is_ok()
            && Part::whole(file).hash(algorithm).is_ok_and(|found| found == self.digest)
    }

    pub(crate) fn missing(&self) -> Error {
        let Self { name, size, digest } = self;
        let message = format!("the shard '{name}' ({size} bytes, {digest}) is missing");
        Error::new(ErrorKind::NotFound, message).with_rule("zt.shard_missing")
    }
}

/// A shard that nobody has looked for.
impl ByteSource for Shard {
    fn size(&self) -> u64 {
        self.size
    }

    fn read_exact_at(&self, _buffer: &mut [u8], _offset: u64) -> io::Result<()> {
        Err(io::Error::other(self.missing()))
    }
}

/// Checks what can be checked of `file` as the shard `index` of `root` without reading a blob.
///
/// Two fine-tunes of one model have the same size. So where a shard has a manifest, as an
/// overlay's base does, the digests in that must agree with the root's.
pub(super) fn check_headers(root: &Manifest, index: usize, file: &Source) -> Result<()> {
    let Some(shard) = root.shards.iter().flatten().nth(index) else { return Ok(()) };
    shard.check_frame(file)?;
    // A shard is only a heap of blobs, so a manifest that cannot be read is no fault.
    let Ok(own) = Root::read(file) else { return Ok(()) };
    let Ok(Some(own)) = own.manifest() else { return Ok(()) };
    let local = own.parts().filter(|(_, part)| part.shard.is_none());
    let digests: HashMap<_, _> = local
        .filter_map(|(_, part)| Some(((part.blob, part.encoding), part.digest.as_ref()?)))
        .collect();
    for (object, part) in root.parts().filter(|(_, part)| part.shard == Some(index)) {
        let both = part.digest.as_ref().zip(digests.get(&(part.blob, part.encoding)));
        if both
            .is_some_and(|(ours, &theirs)| ours.algorithm() == theirs.algorithm() && ours != theirs)
        {
            let message = format!("it is not the shard '{}': it holds other values", shard.name);
            return Err(Error::malformed("zt.shard_digest", message).in_tensor(object.name));
        }
    }
    Ok(())
}
