//! The ring against a device made of host memory.
//!
//! The device copies as late as CUDA allows: only when something waits for the copy. So a slot that
//! is reused too early, or a stream that nobody waits for, gives wrong bytes.

use std::cell::Cell;
use std::collections::{BTreeMap, VecDeque};
use std::ffi::{c_char, c_uint};
use std::ops::ControlFlow;
use std::sync::MutexGuard;

use super::driver::Status;
use super::*;
use crate::load::tests::{noise, stored};
use crate::model::{Tensor, Type};

const FAILURE: Status = 2;

struct Transfer {
    number: usize,
    to: u64,
    from: usize,
    len: usize,
}

#[derive(Default)]
struct Device {
    /// Counts calls, and so names handles and orders copies.
    clock: usize,
    fails_at: Option<usize>,
    contexts: usize,
    pinned: BTreeMap<usize, Vec<u8>>,
    streams: BTreeMap<Handle, VecDeque<Transfer>>,
    /// The stream and the time of each event's last record.
    events: BTreeMap<Handle, (Handle, usize)>,
    most_in_flight: usize,
}

static DEVICE: Mutex<Option<Device>> = Mutex::new(None);
thread_local!(static DEPTH: Cell<usize> = const { Cell::new(0) });

fn with<R>(act: impl FnOnce(&mut Device) -> R) -> R {
    act(locked(&DEVICE).as_mut().unwrap())
}

/// A call that needs a current context, and that a test can make fail.
fn call(act: impl FnOnce(&mut Device)) -> Status {
    with(|device| {
        device.clock += 1;
        if DEPTH.get() != 1 || device.fails_at == Some(device.clock) {
            return FAILURE;
        }
        act(device);
        0
    })
}

fn put<T>(place: *mut T, value: T) -> Status {
    // SAFETY: the code under test passes pointers to its own variables.
    unsafe { place.write(value) };
    0
}

impl Device {
    fn run(&mut self, stream: Handle, until: usize) {
        let Some(queue) = self.streams.get_mut(&stream) else { return };
        let due = queue.partition_point(|copy| copy.number <= until);
        for copy in queue.drain(..due) {
            // SAFETY: the source is pinned memory, and the tests own the target.
            unsafe { (copy.to as *mut u8).copy_from(copy.from as *const u8, copy.len) };
        }
    }

    fn in_flight(&self) -> usize {
        self.streams.values().map(VecDeque::len).sum()
    }
}

macro_rules! host_driver {
    ($($field:ident ($($name:tt: $kind:ty),*) $body:block)*) => {
        Driver { $($field: { extern "system" fn $field($($name: $kind),*) -> Status $body $field },)* }
    };
}

const HOST: Driver = host_driver! {
    init(_: c_uint) { 0 }
    error_name(_: Status, name: *mut *const c_char) { put(name, c"HOST_FAILURE".as_ptr()) }
    device(found: *mut c_int, ordinal: c_int) { if ordinal == 0 { put(found, 7) } else { FAILURE } }
    retain_context(context: *mut Handle, _: c_int) { with(|d| d.contexts += 1); put(context, 1) }
    release_context(_: c_int) { with(|d| d.contexts -= 1); 0 }
    push_context(_: Handle) { DEPTH.set(DEPTH.get() + 1); 0 }
    pop_context(_: *mut Handle) { DEPTH.set(DEPTH.get() - 1); 0 }
    allocate_pinned(start: *mut *mut c_void, len: usize, _: c_uint) {
        call(|d| {
            let mut memory = vec![0; len + BLOCK];
            let address = (memory.as_mut_ptr() as usize).next_multiple_of(BLOCK);
            put(start, address as *mut c_void);
            d.pinned.insert(address, memory);
        })
    }
    free_pinned(start: *mut c_void) { call(|d| _ = d.pinned.remove(&(start as usize)).unwrap()) }
    create_stream(stream: *mut Handle, _: c_uint) {
        call(|d| { put(stream, d.clock); d.streams.insert(d.clock, VecDeque::new()); })
    }
    await_stream(stream: Handle) { with(|d| d.run(stream, usize::MAX)); call(|_| ()) }
    destroy_stream(stream: Handle) { call(|d| _ = d.streams.remove(&stream).unwrap()) }
    create_event(event: *mut Handle, _: c_uint) {
        call(|d| { put(event, d.clock); d.events.insert(d.clock, (0, 0)); })
    }
    record_event(event: Handle, stream: Handle) { call(|d| _ = d.events.insert(event, (stream, d.clock))) }
    await_event(event: Handle) { call(|d| { let (stream, at) = d.events[&event]; d.run(stream, at) }) }
    destroy_event(event: Handle) { call(|d| _ = d.events.remove(&event).unwrap()) }
    start_copy(to: u64, from: *const c_void, len: usize, stream: Handle) {
        call(|d| {
            let from = from as usize;
            let (start, _) = d.pinned.range(..=from).next_back().unwrap();
            assert!(from + len <= start + LANE_LEN);
            d.streams.get_mut(&stream).unwrap().push_back(Transfer { number: d.clock, to, from, len });
            d.most_in_flight = d.most_in_flight.max(d.in_flight());
        })
    }
};

/// A fresh device, which is this test's until the guard is dropped.
fn plug_in(fails_at: Option<usize>) -> (MutexGuard<'static, ()>, Cuda) {
    static TURN: Mutex<()> = Mutex::new(());
    let turn = locked(&TURN);
    *locked(&DEVICE) = Some(Device { fails_at, ..Device::default() });
    (turn, Cuda::with_driver(HOST, 0).unwrap())
}

fn load(cuda: &Cuda, parts: &[Part], workers: &Workers) -> Result<Vec<Vec<u8>>> {
    let mut memory = Vec::from_iter(parts.iter().map(|part| vec![0xa5; part.len as usize]));
    let targets =
        Vec::from_iter(parts.iter().zip(memory.iter_mut().map(|m| m.as_mut_ptr() as u64)));
    // SAFETY: for this device, the vectors are device memory of the right lengths.
    let outcome = unsafe { cuda.load(&targets, workers) };
    assert_eq!((with(|d| d.in_flight()), DEPTH.get()), (0, 0));
    outcome.map(|()| memory)
}

fn unplug(cuda: Cuda) {
    with(|d| d.fails_at = None);
    drop(cuda);
    let left = with(|d| [d.pinned.len(), d.streams.len(), d.events.len(), d.contexts]);
    assert_eq!(left, [0; 4]);
}

#[test]
fn the_ring_delivers_every_byte_within_its_bounds() {
    let source = stored(&noise(9 * CHUNK_LEN + 77));
    let extent = |offset, len: usize| Part::extent(Type::U8, &source, offset, len as u64);
    let narrow = Tensor::new("w", Type::I8, &[900_001], noise(900_001)).unwrap();
    let computed = narrow.cast(Type::F32).unwrap().data().unwrap().clone();
    let parts = [extent(4095, 8 * CHUNK_LEN + 9), extent(3, 0), extent(0, 1), computed];
    let expected = Vec::from_iter(parts.iter().map(|part| part.to_vec().unwrap()));
    for (workers, lanes) in [
        (Workers::new().threads(1), 1),
        (Workers::new().threads(3), 3),
        (Workers::new().threads(99), MOST_LANES),
        (Workers::new().threads(99).memory(2 * LANE_LEN as u64), 2),
    ] {
        let (_turn, cuda) = plug_in(None);
        for _ in 0..2 {
            assert!(load(&cuda, &parts, &workers).unwrap() == expected);
        }
        let (pinned, in_flight) = with(|d| (d.pinned.len(), d.most_in_flight));
        assert!(pinned <= lanes && in_flight <= lanes * SLOTS);
        assert!(lanes > 1 || in_flight == SLOTS, "a read must overlap a copy");
        unplug(cuda);
    }
}

#[test]
fn a_failure_of_any_call_is_reported_and_leaks_nothing() {
    let parts = [Part::inline(Type::U8, vec![1; 2 * CHUNK_LEN + 1])];
    // Four calls make the lane, three send each chunk, and one ends the load.
    for call in 1..=4 + 3 * 3 + 1 {
        let (_turn, cuda) = plug_in(Some(call));
        let error = load(&cuda, &parts, &Workers::new().threads(1)).unwrap_err();
        assert_eq!(error.rule(), Some("cuda.driver"));
        assert!(error.to_string().contains("HOST_FAILURE"));
        unplug(cuda);
    }
}

#[test]
fn a_stopped_load_leaves_no_copy_under_way() {
    let (_turn, cuda) = plug_in(None);
    let parts = [Part::inline(Type::U8, vec![1; 3 * CHUNK_LEN])];
    let workers = Workers::new().progress(|_| ControlFlow::Break(()));
    assert_eq!(
        load(&cuda, &parts, &workers).unwrap_err().kind(),
        crate::error::ErrorKind::Cancelled
    );
    unplug(cuda);
}

#[test]
fn a_missing_gpu_is_named() {
    let error = Cuda::with_driver(HOST, 1).unwrap_err();
    assert_eq!(error.rule(), Some("cuda.no_gpu"));
}
