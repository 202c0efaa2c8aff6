//! Loading onto an NVIDIA GPU, through a bounded ring of pinned buffers.
//!
//! Each thread has a lane: a stream and two slots. It reads into one slot while the other is being
//! copied. A slot is not touched until its copy has ended, and no copy outlives the load.

mod driver;
#[cfg(test)]
mod tests;

use std::ffi::{c_int, c_void};
use std::fmt;
use std::sync::Mutex;

use self::driver::{Driver, EVENT_FOR_SLEEPING, Handle, STREAM_NON_BLOCKING, no_gpu};
use super::chunks::{self, Chunk, Queue, Reader};
use super::direct::BLOCK;
use crate::error::Result;
use crate::exec::Workers;
use crate::io::locked;
use crate::model::{Data, Part};

const CHUNK_LEN: usize = 2 << 20;
/// A chunk starts as far into a block of its slot as of its file, which direct reads need.
const SLOT_LEN: usize = CHUNK_LEN + BLOCK;
const SLOTS: usize = 2;
const LANE_LEN: usize = SLOTS * SLOT_LEN;
const MOST_LANES: usize = 16;

/// One GPU to load onto. It keeps up to 65 MiB of pinned memory from one load to the next, since
/// pinning is slow.
pub struct Cuda {
    driver: Driver,
    device: c_int,
    context: Handle,
    idle: Mutex<Vec<Lane>>,
    /// Loads take turns, so that the ring stays bounded however many threads call.
    turn: Mutex<()>,
}

/// A field is 0 until the driver has made it.
#[derive(Default)]
struct Lane {
    pinned: usize,
    stream: Handle,
    /// The end of each slot's last copy.
    copied: [Handle; SLOTS],
}

impl Cuda {
    /// Loads the driver and joins the primary context of GPU number `ordinal`, which is the one
    /// that CUDA's runtime and torch use. Without that GPU, the error's rule is `cuda.no_gpu`.
    #[cfg(feature = "cuda")]
    pub fn new(ordinal: u16) -> Result<Self> {
        Self::with_driver(Driver::installed()?, ordinal)
    }

    fn with_driver(driver: Driver, ordinal: u16) -> Result<Self> {
        let (mut device, mut context) = (0, 0);
        let found = |status| match status {
            0 => Ok(()),
            _ => {
                Err(no_gpu(&format!("for device {ordinal}, CUDA says {}", driver.describe(status))))
            }
        };
        // SAFETY: each call only writes through the pointer to a local that it is given.
        unsafe {
            found((driver.init)(0))?;
            found((driver.device)(&mut device, ordinal.into()))?;
            driver.check((driver.retain_context)(&mut context, device), "open the device")?;
        }
        Ok(Self { driver, device, context, idle: Mutex::default(), turn: Mutex::default() })
    }

    /// Copies each part to its address on the device. When this returns, with or without an error,
    /// no copy is under way.
    ///
    /// # Safety
    ///
    /// Each address must start memory of this device that is as long as its part, and that nothing
    /// else uses during the call, queued kernels included.
    pub unsafe fn load(&self, targets: &[(&Part, u64)], workers: &Workers) -> Result<()> {
        let (mut reader, mut jobs) = (Reader::default(), Vec::new());
        for &(part, address) in targets {
            for chunk in reader.cut(part, file_position(part) as usize, CHUNK_LEN)? {
                let address = address + chunk.offset;
                jobs.push((chunk, address));
            }
        }
        let most = workers.waiting_thread_count(LANE_LEN).min(MOST_LANES);
        let threads = reader.thread_count(workers, LANE_LEN).min(most);
        let _turn = locked(&self.turn);
        chunks::spread(jobs, threads, workers, |queue| {
            self.in_context(|| {
                let idle = locked(&self.idle).pop();
                let lane = idle.map_or_else(|| self.new_lane(), Ok)?;
                let sent = self.send(&lane, queue, &reader);
                // SAFETY: the stream is this lane's, and its context is current.
                let status = unsafe { (self.driver.await_stream)(lane.stream) };
                locked(&self.idle).push(lane);
                sent.and(self.driver.check(status, "finish copying"))
            })
        })
    }

    fn send(&self, lane: &Lane, queue: &Queue<u64>, reader: &Reader) -> Result<()> {
        let (driver, mut slot) = (&self.driver, 0);
        queue.serve(|chunk: &Chunk, address| {
            slot = (slot + 1) % SLOTS;
            let phase = ((file_position(chunk.part) + chunk.offset) % BLOCK as u64) as usize;
            let start = (lane.pinned + slot * SLOT_LEN + phase) as *mut u8;
            // SAFETY: a chunk and its phase fit a slot, which is this thread's alone once the
            // event has passed. The caller of `load` vouches for `address`.
            unsafe {
                driver.check((driver.await_event)(lane.copied[slot]), "finish copying")?;
                reader.read(chunk, std::slice::from_raw_parts_mut(start, chunk.len))?;
                let status = (driver.start_copy)(address, start.cast(), chunk.len, lane.stream);
                driver.check(status, "copy to the device")?;
                driver.check((driver.record_event)(lane.copied[slot], lane.stream), "mark a copy")
            }
        })
    }

    fn in_context(&self, work: impl FnOnce() -> Result<()>) -> Result<()> {
        // SAFETY: the context is retained until `self` is dropped.
        self.driver.check(unsafe { (self.driver.push_context)(self.context) }, "use the device")?;
        let outcome = work();
        // SAFETY: this pops what was pushed above, on the same thread.
        unsafe { (self.driver.pop_context)(&mut 0) };
        outcome
    }

    fn new_lane(&self) -> Result<Lane> {
        let (driver, mut lane) = (&self.driver, Lane::default());
        // SAFETY: each call writes through the pointer that it is given, and the pinned memory is
        // as long as what is cleared.
        let mut build = || unsafe {
            let mut pinned = std::ptr::null_mut();
            driver.check((driver.allocate_pinned)(&mut pinned, LANE_LEN, 0), "pin memory")?;
            pinned.cast::<u8>().write_bytes(0, LANE_LEN);
            lane.pinned = pinned as usize;
            let status = (driver.create_stream)(&mut lane.stream, STREAM_NON_BLOCKING);
            driver.check(status, "create a stream")?;
            lane.copied.iter_mut().try_for_each(|event| {
                driver.check((driver.create_event)(event, EVENT_FOR_SLEEPING), "create an event")
            })
        };
        build().inspect_err(|_| self.destroy(&lane))?;
        Ok(lane)
    }

    fn destroy(&self, lane: &Lane) {
        // SAFETY: the lane is idle and is not used again, and only what was made is destroyed.
        unsafe {
            for &event in lane.copied.iter().filter(|&&event| event != 0) {
                (self.driver.destroy_event)(event);
            }
            if lane.stream != 0 {
                (self.driver.destroy_stream)(lane.stream);
            }
            if lane.pinned != 0 {
                (self.driver.free_pinned)(lane.pinned as *mut c_void);
            }
        }
    }
}

/// Where a stored part starts in its file, or else 0.
fn file_position(part: &Part) -> u64 {
    match part.data {
        Data::Extent { offset, .. } => offset,
        _ => 0,
    }
}

impl Drop for Cuda {
    fn drop(&mut self) {
        // A driver that has shut down has freed everything itself.
        let _ = self.in_context(|| {
            locked(&self.idle).drain(..).for_each(|lane| self.destroy(&lane));
            Ok(())
        });
        // SAFETY: this undoes the one retain of `with_driver`.
        unsafe { (self.driver.release_context)(self.device) };
    }
}

impl fmt::Debug for Cuda {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cuda").field("device", &self.device).finish_non_exhaustive()
    }
}
