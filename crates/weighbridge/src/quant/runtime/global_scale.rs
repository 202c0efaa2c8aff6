//! NVFP4's global scale, which the matrices that vLLM joins must share.

use std::sync::{Arc, Mutex, OnceLock};

use crate::codec::runtime::{self, Precision};
use crate::decode::{PIECE, Values, pieces};
use crate::error::Result;
use crate::io::{Scratch, locked};
use crate::model::{Fill, Name};

/// The greatest magnitude of a matrix, which is found once, when it is first needed.
pub(super) struct Peak {
    name: Name,
    values: Values,
    /// Locked while reading, so that other threads wait and do not repeat it.
    found: Mutex<Option<f32>>,
}

impl Peak {
    pub(super) fn get(&self, advance: &dyn Fn(u64) -> Result<()>) -> Result<f32> {
        let mut found = locked(&self.found);
        if let Some(peak) = *found {
            return Ok(peak);
        }
        let (mut peak, mut scratch) = (0_f32, Scratch::for_floats(PIECE));
        for (start, len) in pieces(0..self.values.len()) {
            let values = &mut scratch.floats()[..len];
            let own = self.values.read(start, values).and_then(|()| runtime::peak(values));
            peak = peak.max(own.map_err(|error| error.in_tensor(&self.name))?);
            advance(len as u64)?;
        }
        Ok(*found.insert(peak))
    }
}

/// The scale of some matrices. All of them join before it is first read.
pub(super) struct GlobalScale {
    precision: Precision,
    peaks: Mutex<Vec<Arc<Peak>>>,
    found: OnceLock<f32>,
}

impl GlobalScale {
    pub(super) fn new(precision: Precision) -> Self {
        Self { precision, peaks: Mutex::default(), found: OnceLock::new() }
    }

    pub(super) fn join(&self, name: Name, values: Values) -> Arc<Peak> {
        let peak = Arc::new(Peak { name, values, found: Mutex::default() });
        locked(&self.peaks).push(peak.clone());
        peak
    }

    pub(super) fn get(&self) -> Result<f32> {
        if let Some(&scale) = self.found.get() {
            return Ok(scale);
        }
        let (peaks, mut greatest) = (locked(&self.peaks).clone(), 0_f32);
        for peak in peaks {
            greatest = greatest.max(peak.get(&|_| Ok(()))?);
        }
        Ok(*self.found.get_or_init(|| runtime::global_scale(greatest, self.precision)))
    }
}

impl Fill for Arc<GlobalScale> {
    fn granule(&self) -> usize {
        4
    }

    fn fill(&self, _: u64, out: &mut [u8]) -> Result<()> {
        out.copy_from_slice(&self.get()?.to_le_bytes());
        Ok(())
    }

    fn packed_weights(&self) -> Option<u64> {
        Some(0)
    }
}
