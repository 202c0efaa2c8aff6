//! The one cache for what operations keep between chunks: transposed tiles, decompressed frames,
//! an adapter's factors and sorted indices. Whatever leaves it is made again, with the same result.
//!
//! Parts are read without a handle to their job, so the process has one cache, and each running job
//! adds an [`Allowance`] from its memory budget.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use super::locked;
use crate::error::Result;

/// A thread works on a few items at a time. Older ones are not asked for again.
const BYTES_PER_THREAD: u64 = 4 << 20;
/// The items that one chunk may need together stay whatever their size.
const LEAST_ITEMS: usize = 6;
/// An item may hold a file open.
const MOST_ITEMS: usize = 128;
/// For reads outside any job.
const IDLE: Limits = Limits { items: 16 << 20, all: 64 << 20 };

static SHARED: Mutex<Shared> = Mutex::new(Shared::EMPTY);

/// In bytes: for the items alone, and for items and leases together.
#[derive(Clone, Copy, PartialEq)]
struct Limits {
    items: u64,
    all: u64,
}

struct Shared {
    /// The oldest first.
    items: VecDeque<Arc<dyn Item>>,
    item_bytes: u64,
    leased_bytes: u64,
    allowances: Vec<Limits>,
}

impl Shared {
    const EMPTY: Self =
        Self { items: VecDeque::new(), item_bytes: 0, leased_bytes: 0, allowances: Vec::new() };

    fn limits(&self) -> Limits {
        let add = |a: Limits, b: Limits| Limits {
            items: a.items.saturating_add(b.items),
            all: a.all.saturating_add(b.all),
        };
        self.allowances.iter().copied().reduce(add).unwrap_or(IDLE)
    }

    /// Evicts by the clock algorithm, so that a hit needs no shared lock: the oldest item goes,
    /// unless it has been used since its last turn.
    fn admit(&mut self, item: Arc<dyn Item>) {
        let limits = self.limits();
        let room = limits.items.min(limits.all.saturating_sub(self.leased_bytes));
        self.item_bytes += item.bytes();
        let mut chances = self.items.len();
        while self.items.len() >= LEAST_ITEMS
            && (self.item_bytes > room || self.items.len() >= MOST_ITEMS)
            && let Some(oldest) = self.items.pop_front()
        {
            if chances > 0 && oldest.take_use() {
                chances -= 1;
                self.items.push_back(oldest);
            } else {
                self.item_bytes -= oldest.bytes();
            }
        }
        self.items.push_back(item);
    }
}

/// A job's share of its memory budget, which the cache may use while this lives.
pub(crate) struct Allowance(Limits);

impl Allowance {
    pub(crate) fn new(budget: u64, threads: usize) -> Self {
        let all = budget / 2;
        let limits = Limits { items: all.min(BYTES_PER_THREAD * threads as u64), all };
        locked(&SHARED).allowances.push(limits);
        Self(limits)
    }
}

impl Drop for Allowance {
    fn drop(&mut self) {
        let allowances = &mut locked(&SHARED).allowances;
        allowances.iter().position(|limits| *limits == self.0).map(|at| allowances.swap_remove(at));
    }
}

/// Room for a result that waits for a known reader, and so must not be evicted.
pub(crate) struct Lease(u64);

impl Lease {
    /// `None` if the allowances are used up.
    pub(crate) fn take(bytes: u64) -> Option<Self> {
        let mut shared = locked(&SHARED);
        (shared.item_bytes + shared.leased_bytes + bytes <= shared.limits().all).then(|| {
            shared.leased_bytes += bytes;
            Self(bytes)
        })
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        locked(&SHARED).leased_bytes -= self.0;
    }
}

trait Item: Send + Sync {
    fn bytes(&self) -> u64;
    /// Whether it has been used since the last call.
    fn take_use(&self) -> bool;
}

struct Slot<T> {
    /// With its size in bytes.
    value: OnceLock<(Arc<T>, u64)>,
    making: Mutex<()>,
    is_used: AtomicBool,
}

impl<T: Send + Sync> Item for Slot<T> {
    fn bytes(&self) -> u64 {
        self.value.get().map_or(0, |value| value.1)
    }

    fn take_use(&self) -> bool {
        self.is_used.swap(false, Relaxed)
    }
}

/// One operation's numbered items in the cache. They leave it when this is dropped.
pub(crate) struct Cached<T>(Mutex<Vec<(u64, Weak<Slot<T>>)>>);

impl<T> Default for Cached<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T: Send + Sync + 'static> Cached<T> {
    /// Item `number`. If it is not there, one thread calls `make` for it and its size in bytes, and
    /// the others wait.
    pub(crate) fn get(
        &self,
        number: u64,
        make: impl FnOnce() -> Result<(T, u64)>,
    ) -> Result<Arc<T>> {
        let slot = self.slot(number);
        let _making = slot.value.get().is_none().then(|| locked(&slot.making));
        if let Some((value, _)) = slot.value.get() {
            slot.is_used.store(true, Relaxed);
            return Ok(value.clone());
        }
        let (value, bytes) = make()?;
        let value = slot.value.get_or_init(|| (Arc::new(value), bytes)).0.clone();
        locked(&SHARED).admit(slot.clone());
        Ok(value)
    }

    fn slot(&self, number: u64) -> Arc<Slot<T>> {
        let mut slots = locked(&self.0);
        let known = slots.iter().rev().find(|slot| slot.0 == number);
        known.and_then(|slot| slot.1.upgrade()).unwrap_or_else(|| {
            let (value, making, is_used) = Default::default();
            let slot = Arc::new(Slot { value, making, is_used });
            slots.retain(|slot| slot.1.strong_count() > 0);
            slots.push((number, Arc::downgrade(&slot)));
            slot
        })
    }
}

/// `items` with their size, as [`Cached::get`] wants them.
pub(crate) fn sized<T>(items: Vec<T>) -> (Vec<T>, u64) {
    let bytes = size_of_val(items.as_slice()) as u64;
    (items, bytes)
}

impl<T> Drop for Cached<T> {
    fn drop(&mut self) {
        for (_, slot) in locked(&self.0).iter().filter(|slot| slot.1.strong_count() > 0) {
            let mut shared = locked(&SHARED);
            let is_own = |item: &Arc<dyn Item>| std::ptr::addr_eq(Arc::as_ptr(item), slot.as_ptr());
            let own = shared.items.iter().position(is_own).and_then(|at| shared.items.remove(at));
            shared.item_bytes -= own.map_or(0, |item| item.bytes());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn slot(bytes: u64) -> Arc<Slot<()>> {
        let (making, is_used) = Default::default();
        Arc::new(Slot { value: OnceLock::from((Arc::new(()), bytes)), making, is_used })
    }

    #[test]
    fn items_stay_within_the_allowance_and_one_in_use_outlasts_a_stream() {
        let allowances = vec![Limits { items: 1000, all: 1200 }];
        let (mut shared, busy) = (Shared { allowances, ..Shared::EMPTY }, slot(100));
        shared.admit(busy.clone());
        for (leased_bytes, bytes, count) in
            [(0, 100, 10), (400, 100, 8), (0, 5000, LEAST_ITEMS), (0, 0, MOST_ITEMS)]
        {
            shared.leased_bytes = leased_bytes;
            for _ in 0..500 {
                busy.is_used.store(true, Relaxed);
                shared.admit(slot(bytes));
            }
            assert_eq!((shared.items.len(), Arc::strong_count(&busy)), (count, 2));
        }
    }

    #[test]
    fn an_item_is_made_once_and_leaves_with_its_owner() {
        let cached = Cached::default();
        assert!(cached.get(3, || Err(crate::error::Error::invalid("not kept"))).is_err());
        // Other tests share the cache, so this one keeps the slot alive by itself.
        let slot = cached.slot(3);
        let first = cached.get(3, || Ok(("first", 5))).unwrap();
        assert_eq!(*cached.get(3, || Ok(("second", 6))).unwrap(), "first");
        drop((slot, cached));
        assert_eq!(Arc::strong_count(&first), 1);
    }
}
