//! Cutting parts into chunks, reading each in the way that suits it, and sharing them out.

use std::collections::HashMap;
use std::sync::Mutex;

use super::direct::{self, DirectFile};
use crate::error::Result;
use crate::exec::{Meter, Workers};
use crate::inspect::unchanged;
use crate::io::locked;
use crate::model::{Data, Part};

/// Stored bytes are read this many at a time.
pub(super) const LEN: usize = 4 << 20;
/// Computed bytes are slower, and a listener can stop the work only between chunks.
const DECODED_LEN: usize = 1 << 20;
const QUANTIZED_LEN: usize = 16 << 10;

pub(super) struct Chunk<'a> {
    pub(super) part: &'a Part,
    pub(super) offset: u64,
    pub(super) len: usize,
    is_cold: bool,
}

/// Reads the chunks that it has cut.
#[derive(Default)]
pub(super) struct Reader {
    /// Each source with a cold chunk, by identity. `None` if it refuses direct reads.
    direct: HashMap<usize, Option<DirectFile>>,
}

impl Reader {
    /// Cuts `part`, bound for `address`, into chunks of at most `longest` bytes.
    pub(super) fn cut<'a>(
        &mut self,
        part: &'a Part,
        address: usize,
        longest: usize,
    ) -> Result<Vec<Chunk<'a>>> {
        part.check_decodable()?;
        let (step, mut skipped) = match &part.data {
            // Cut where huge pages end, or two threads would both clear one.
            Data::Extent { .. } => (longest, address % longest),
            _ => {
                let len = if part.dtype.is_quantized() { QUANTIZED_LEN } else { DECODED_LEN };
                (len.next_multiple_of(part.granule()).min(longest), 0)
            }
        };
        let (mut chunks, mut offset) = (Vec::new(), 0);
        while offset < part.len {
            let len = (part.len - offset).min((step - skipped) as u64) as usize;
            let is_cold = self.goes_direct(part, offset, len);
            chunks.push(Chunk { part, offset, len, is_cold });
            (offset, skipped) = (offset + len as u64, 0);
        }
        Ok(chunks)
    }

    fn goes_direct(&mut self, part: &Part, offset: u64, len: usize) -> bool {
        let Data::Extent { source, offset: start } = &part.data else { return false };
        part.len >= direct::LEAST_PART
            && !direct::is_cached(source, start + offset + len as u64 / 2)
            && self
                .direct
                .entry(source.identity())
                .or_insert_with(|| DirectFile::open(source))
                .is_some()
    }

    /// How many threads should read, if each holds `buffer_len` bytes while it waits for a disk.
    pub(super) fn thread_count(&self, workers: &Workers, buffer_len: usize) -> usize {
        match self.direct.values().any(Option::is_some) {
            true => workers.waiting_thread_count(buffer_len),
            false => workers.thread_count(),
        }
    }

    /// Fills `out`, which is as long as `chunk`.
    pub(super) fn read(&self, chunk: &Chunk, out: &mut [u8]) -> Result<()> {
        if let (true, Data::Extent { source, offset }) = (chunk.is_cold, &chunk.part.data)
            && let Some(Some(file)) = self.direct.get(&source.identity())
            && file.read(offset + chunk.offset, out)
        {
            return chunk.part.check_content(chunk.offset, out);
        }
        // If a direct read failed for a real fault, this one reports it.
        chunk.part.read_checked(chunk.offset, out)
    }
}

/// The chunks that no thread has taken yet, each with the place where it goes.
pub(super) struct Queue<'a, T> {
    jobs: Mutex<std::vec::IntoIter<(Chunk<'a>, T)>>,
    meter: Mutex<Meter>,
}

impl<T> Queue<'_, T> {
    /// Does `work` on one chunk after another, until none is left or one fails.
    pub(super) fn serve(&self, mut work: impl FnMut(&Chunk, T) -> Result<()>) -> Result<()> {
        loop {
            let Some((chunk, place)) = locked(&self.jobs).next() else { return Ok(()) };
            work(&chunk, place)?;
            locked(&self.meter).advance(chunk.len as u64)?;
        }
    }
}

/// Runs `thread` on up to `threads` threads. The first failure leaves the others no more chunks.
pub(super) fn spread<'a, T: Send>(
    jobs: Vec<(Chunk<'a>, T)>,
    threads: usize,
    workers: &Workers,
    thread: impl Fn(&Queue<'a, T>) -> Result<()> + Sync,
) -> Result<()> {
    let meter = workers.meter(jobs.iter().map(|(chunk, _)| chunk.len as u64).sum());
    let parts = jobs.iter().filter(|(chunk, _)| chunk.offset == 0).map(|(chunk, _)| chunk.part);
    let parts = Vec::from_iter(parts);
    let meter = meter.reading(parts.iter().map(|&part| (part.len, [part])));
    let turns = 0..threads.min(jobs.len());
    let queue = Queue { jobs: Mutex::new(jobs.into_iter()), meter: Mutex::new(meter) };
    let turn = |_, _: &mut Vec<u8>| {
        thread(&queue).inspect_err(|_| *locked(&queue.jobs) = Default::default())
    };
    workers.clone().threads(threads).in_order(turns, turn, |(), _| Ok(()))?;
    unchanged::check_parts(parts)
}
