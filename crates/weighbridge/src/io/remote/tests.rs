use proptest::prelude::*;

use super::*;

const MIB: u64 = 1 << 20;

type Log = Arc<Mutex<Vec<Range<u64>>>>;

/// Fails past `sound`.
struct Logged {
    bytes: &'static [u8],
    log: Log,
    sound: u64,
}

impl Ranged for Logged {
    fn read_range(&self, range: Range<u64>) -> Result<Box<dyn Read + '_>> {
        locked(&self.log).push(range.clone());
        if range.end > self.sound {
            return Err(Error::invalid("gone"));
        }
        Ok(Box::new(&self.bytes[range.start as usize..range.end as usize]))
    }
}

/// No two words are equal, and the end is within a block.
fn content() -> &'static [u8] {
    static WORDS: std::sync::LazyLock<Vec<u64>> =
        std::sync::LazyLock::new(|| Vec::from_iter(0..3 * MIB - 5));
    bytemuck::cast_slice(&WORDS)
}

fn remote(sound: u64) -> (Arc<Remote>, Log) {
    let (bytes, log) = (content(), Log::default());
    let ranged = Logged { bytes, log: log.clone(), sound };
    (Remote::new(ranged, (bytes.len() as u64, None), Vec::new(), &Arc::default()), log)
}

fn check(remote: &Arc<Remote>, range: &Range<u64>, extent: &Range<u64>) {
    let mut buffer = vec![0; (range.end - range.start) as usize];
    remote.read(range.start, &mut buffer, extent).unwrap();
    assert!(buffer == content()[range.start as usize..range.end as usize], "{range:?}");
}

fn ahead(remote: &Arc<Remote>, ranges: &[Range<u64>], budget: u64) -> ReadAhead {
    let need = |(range, until): (&Range<u64>, u64)| Need {
        remote: remote.clone(),
        range: range.clone(),
        until,
    };
    let needs = Vec::from_iter(ranges.iter().zip(1..).map(need));
    ReadAhead::new(needs.into_iter(), budget, Arc::new(|| Ok(())))
}

fn chunks(range: Range<u64>, len: u64) -> impl Iterator<Item = Range<u64>> {
    range.clone().step_by(len as usize).map(move |start| start..range.end.min(start + len))
}

fn fetched(log: &Log) -> u64 {
    locked(log).iter().map(|range| range.end - range.start).sum()
}

#[test]
fn a_foreseen_pass_fetches_each_byte_once_in_merged_requests() {
    let (remote, log) = remote(u64::MAX);
    let halves = [16 * MIB..remote.len, 0..16 * MIB];
    let ranges = Vec::from_iter(halves.into_iter().flat_map(|half| chunks(half, 100_000)));
    let mut ahead = ahead(&remote, &ranges, 160 * MIB);
    for (range, progress) in ranges.iter().zip(1..) {
        check(&remote, range, range);
        ahead.advance(progress);
    }
    assert_eq!(fetched(&log), remote.len);
    assert_eq!(locked(&log).len(), 3);
}

#[test]
fn requests_stay_within_twice_the_window() {
    let (remote, log) = remote(u64::MAX);
    let ranges = Vec::from_iter(chunks(0..remote.len, BLOCK_LEN));
    let mut ahead = ahead(&remote, &ranges, 8 * MIB);
    for (range, progress) in ranges.iter().zip(1..) {
        check(&remote, range, range);
        assert!(fetched(&log) <= range.start + 6 * MIB);
        ahead.advance(progress);
    }
}

#[test]
fn a_failure_reaches_the_reader_and_is_not_remembered() {
    let (remote, log) = remote(MIB);
    let range = 2 * MIB..2 * MIB + 8;
    let read = || remote.read(range.start, &mut [0; 8], &range).unwrap_err().to_string();
    assert_eq!([read(), read()], ["gone"; 2]);
    assert_eq!(locked(&log).len(), 2);
    let _pass = ahead(&remote, std::slice::from_ref(&range), 8 * MIB);
    assert_eq!(read(), "gone");
    assert_eq!(fetched(&log), 2 * (64 << 10) + BLOCK_LEN);
}

#[test]
fn an_unforeseen_tensor_is_fetched_to_its_end_and_no_further() {
    let (remote, log) = remote(u64::MAX);
    let extent = 1000..20 * MIB;
    chunks(extent.clone(), 50_000).for_each(|range| check(&remote, &range, &extent));
    assert!(locked(&log).len() <= 9 && fetched(&log) == extent.end - extent.start);
}

#[test]
fn a_tensor_that_is_read_over_and_over_is_copied() {
    let (remote, log) = remote(u64::MAX);
    remote.recent.limit(0);
    let extent = MIB..5 * MIB;
    for _ in 0..8 {
        chunks(extent.clone(), 50_000).for_each(|range| check(&remote, &range, &extent));
    }
    assert!(fetched(&log) < 14 * MIB);
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 24,
        rng_seed: prop::test_runner::RngSeed::Fixed(9),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn reads_are_right_however_wrong_the_forecast(
        starts in prop::collection::vec((0..24 * MIB, 0..24 * MIB, 1..2 * MIB, any::<bool>()), 1..30),
        budget in 0..64 * MIB,
    ) {
        let (remote, _) = remote(u64::MAX);
        let range = |start: u64, len: u64| start.min(remote.len - 1)..(start + len).min(remote.len);
        let foreseen = Vec::from_iter(starts.iter().map(|&(start, _, len, _)| range(start, len)));
        let mut ahead = ahead(&remote, &foreseen, budget);
        for (&(start, other, len, is_right), progress) in starts.iter().zip(1..) {
            check(&remote, &range(if is_right { start } else { other }, len), &(0..remote.len));
            ahead.advance(progress);
        }
    }
}
