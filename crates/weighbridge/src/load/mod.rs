//! Loading: many parts at once into the memory where they will be used.
//!
//! Threads read chunks straight into the final buffers. A chunk that the page cache lacks is read
//! past the cache, where the system allows that. None of this changes a byte of the result.

mod buffer;
mod chunks;
#[cfg(any(test, feature = "cuda"))]
mod cuda;
mod direct;

pub use buffer::Buffer;
#[cfg(feature = "cuda")]
pub use cuda::Cuda;

use self::chunks::{Chunk, Reader};
use crate::error::Result;
use crate::exec::Workers;
use crate::model::Part;

/// Reads each of `parts` into a buffer of its own, in parallel. As in any read, stated digests are
/// not checked.
///
/// ```
/// use weighbridge::{Tensor, Type, Workers};
///
/// let stored = Tensor::new("w", Type::BF16, &[1], [0xc0, 0x3f])?;
/// let buffers = weighbridge::load(&[stored.cast(Type::F32)?.data()?], &Workers::new())?;
/// assert_eq!(*buffers[0], 1.5_f32.to_le_bytes());
/// # Ok::<(), weighbridge::Error>(())
/// ```
pub fn load(parts: &[&Part], workers: &Workers) -> Result<Vec<Buffer>> {
    let mut buffers = Buffer::allocate(parts.iter().map(|part| (part.len, direct::phase(part))))?;
    let (mut reader, mut jobs) = (Reader::default(), Vec::new());
    for (part, buffer) in parts.iter().zip(&mut buffers) {
        let mut rest = &mut buffer[..];
        for chunk in reader.cut(part, rest.as_ptr().addr(), chunks::LEN)? {
            let (out, after) = rest.split_at_mut(chunk.len);
            jobs.push((chunk, out));
            rest = after;
        }
    }
    let threads = reader.thread_count(workers, chunks::LEN);
    chunks::spread(jobs, threads, workers, |queue| {
        let mut bounce = None;
        queue.serve(|chunk: &Chunk, out| reader.read(chunk, out, &mut bounce))
    })?;
    Ok(buffers)
}

#[cfg(test)]
mod tests;
