//! Working buffers, reused within a thread so that the hot paths neither allocate nor clear.

use std::cell::RefCell;

use crate::error::{Error, Result};

/// Larger buffers go back to the system, so that an idle thread holds little.
const LARGEST_KEPT: usize = 4 << 20;
const MOST_KEPT: usize = 12;

thread_local! {
    static SPARE: RefCell<Vec<Vec<u64>>> = const { RefCell::new(Vec::new()) };
}

/// A buffer aligned for any element type. Its first contents are arbitrary.
pub(crate) struct Scratch {
    words: Vec<u64>,
    len: usize,
}

impl Scratch {
    /// `len` must be bounded by the caller, never a size read from a file.
    pub(crate) fn new(len: usize) -> Self {
        let mut words = SPARE.with_borrow_mut(Vec::pop).unwrap_or_default();
        if words.len() < len.div_ceil(8) {
            words = vec![0; len.div_ceil(8)];
        }
        Self { words, len }
    }

    pub(crate) fn for_floats(count: usize) -> Self {
        Self::new(count * 4)
    }

    pub(crate) fn bytes(&mut self) -> &mut [u8] {
        &mut bytemuck::cast_slice_mut(&mut self.words)[..self.len]
    }

    pub(crate) fn floats(&mut self) -> &mut [f32] {
        &mut bytemuck::cast_slice_mut(&mut self.words)[..self.len / 4]
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        if self.words.len() * 8 <= LARGEST_KEPT {
            // Fails only while the thread is ending.
            let _ = SPARE.try_with(|spare| {
                let mut spare = spare.borrow_mut();
                if spare.len() < MOST_KEPT {
                    spare.push(std::mem::take(&mut self.words));
                }
            });
        }
    }
}

/// A vector of zeros, or an error where `vec!` would abort.
pub(crate) fn zeroed<T: bytemuck::Zeroable>(count: u64) -> Result<Vec<T>> {
    let vector = usize::try_from(count).ok().and_then(|n| bytemuck::try_zeroed_vec(n).ok());
    vector.ok_or_else(|| {
        let bytes = u128::from(count) * size_of::<T>() as u128;
        Error::over_limit("io.memory", format!("{bytes} bytes do not fit in memory"))
    })
}
