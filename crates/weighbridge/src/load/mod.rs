//! Loading: many parts at once into the memory where they will be used.
//!
//! Threads read chunks straight into the final buffers. A chunk that the page cache lacks is read
//! past the cache, where the system allows that. None of this changes a byte of the result.

mod buffer;
mod chunks;
#[cfg(any(test, feature = "cuda"))]
mod cuda;
mod direct;
#[cfg(target_os = "linux")]
mod pages;

pub use buffer::Buffer;
#[cfg(feature = "cuda")]
pub use cuda::Cuda;

use self::chunks::{Chunk, Reader};
use crate::error::Result;
use crate::exec::Workers;
use crate::inspect::digests;
use crate::model::{Model, Part};

/// Reads each of `parts` into a buffer of its own, in parallel. A part that states a digest is
/// held to it. [`Model::load`] checks all other digests at hand too.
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
    #[cfg(target_os = "linux")]
    let pager = pages::Pager::of(&buffers);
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
        queue.serve(|chunk: &Chunk, out: &mut [u8]| {
            #[cfg(target_os = "linux")]
            pager.iter().for_each(|pager| pager.populate(out));
            reader.read(chunk, out)
        })
    })?;
    let stated = parts.iter().zip(&buffers);
    let stated = stated.filter_map(|(part, buffer)| Some((part, part.stated_algorithm()?, buffer)));
    let stated = Vec::from_iter(stated);
    if stated.is_empty() {
        return Ok(buffers);
    }
    workers.in_order(
        stated.into_iter(),
        |(part, algorithm, buffer), _| part.check_digest(&algorithm.of(buffer)),
        |(), _| Ok(()),
    )?;
    Ok(buffers)
}

impl Model {
    /// Like [`load`], for parts of this model or made from it, with the checks of
    /// [`with_checks`](Self::with_checks).
    pub fn load(&self, parts: &[&Part], workers: &Workers) -> Result<Vec<Buffer>> {
        digests::check_during(&self.due_behind(parts, parts)?, workers, || load(parts, workers))
    }
}

#[cfg(test)]
mod tests;
