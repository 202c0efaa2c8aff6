use std::io::Write;
use std::ops::ControlFlow;
use std::path::Path;

use super::chunks::LEN;
use super::*;
use crate::error::ErrorKind;
use crate::io::Source;
use crate::model::{Tensor, Type};

/// Bytes in which no stretch repeats another.
pub(super) fn noise(len: usize) -> Vec<u8> {
    let byte = |index: u64| (index.wrapping_mul(index ^ 0x9e37_79b9_7f4a_7c15) >> 43) as u8;
    (0..len as u64).map(byte).collect()
}

/// A file that the page cache does not hold, if its file system has a disk.
pub(super) fn stored(bytes: &[u8]) -> Source {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(bytes).unwrap();
    file.sync_all().unwrap();
    #[cfg(target_os = "linux")]
    rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::DontNeed).unwrap();
    Source::from_file(file, Path::new("stored")).unwrap()
}

#[test]
fn every_extent_is_loaded_and_aligned_whether_cold_or_warm() {
    let bytes = noise(2 * LEN + 12_345);
    let source = stored(&bytes);
    let end = bytes.len();
    let ranges = [0..end, 8..LEN + 8, 4160..end, 5..5, 4095..4097, 1..end - 1, end - 1..end];
    let extent = |r: &std::ops::Range<usize>| {
        Part::extent(Type::U8, &source, r.start as u64, r.len() as u64)
    };
    let parts = Vec::from_iter(ranges.iter().map(extent));
    for threads in [3, 1] {
        let buffers = load(&Vec::from_iter(&parts), &Workers::new().threads(threads)).unwrap();
        for (buffer, range) in buffers.iter().zip(&ranges) {
            assert!(**buffer == bytes[range.clone()], "{range:?}");
            assert!(buffer.as_ptr().addr().is_multiple_of(64));
        }
        parts[0].to_vec().unwrap();
    }
}

#[test]
#[cfg(target_os = "linux")]
fn direct_reads_serve_any_position_address_and_length() {
    use super::direct::{BLOCK, DirectFile};

    let bytes = noise(3 * BLOCK + 100);
    let source = stored(&bytes);
    // Some file systems have no direct reads.
    let plain = || DirectFile::new(source.file().unwrap().try_clone().unwrap());
    let file = DirectFile::open(&source).unwrap_or_else(plain);
    let mut memory = Buffer::allocate([(5 * BLOCK as u64, Some(0))].into_iter()).unwrap();
    let edges = [0, 1, BLOCK - 1, BLOCK, BLOCK + 1, 3 * BLOCK, bytes.len()];
    for (index, &start) in edges.iter().enumerate() {
        for &end in &edges[index..] {
            for phase in [start % BLOCK, 0, 7, BLOCK - 1] {
                memory[0].fill(0);
                let out = &mut memory[0][phase..][..end - start];
                assert!(file.read(start as u64, out));
                assert_eq!(*out, bytes[start..end]);
            }
        }
    }
    assert!(!file.read(bytes.len() as u64 - 1, &mut [0; 2]));
    assert!(!file.read(0, &mut [0; 2]), "a failed file is left to plain reads");
}

#[test]
fn a_file_that_shrank_is_an_error() {
    let source = stored(&noise(LEN));
    source.file().unwrap().set_len(100).unwrap();
    let part = Part::whole(&source);
    assert_eq!(load(&[&part], &Workers::new()).unwrap_err().rule(), Some("io.shrunk"));
    assert_eq!(Buffer::map(&part).unwrap_err().rule(), Some("io.shrunk"));
}

#[test]
fn dropping_a_buffer_spares_its_neighbours() {
    let bytes = noise(300_001);
    let part = Part::inline(Type::U8, bytes.clone());
    let mut buffers = load(&[&part; 5], &Workers::new()).unwrap();
    buffers.remove(3);
    buffers.remove(1);
    assert!(buffers.iter().all(|buffer| **buffer == bytes));
}

#[test]
fn writing_to_a_mapped_buffer_spares_the_file() {
    let bytes = noise(9000);
    let part = Part::extent(Type::U8, &stored(&bytes), 4099, 4000);
    let mut buffer = Buffer::map(&part).unwrap();
    assert_eq!(*buffer, bytes[4099..8099]);
    buffer.fill(0);
    assert_eq!(part.to_vec().unwrap(), bytes[4099..8099]);
}

#[test]
fn computed_parts_load_as_they_read() {
    let codes = Tensor::new("w", Type::I8, &[1100, 256], noise(1100 * 256)).unwrap();
    for dtype in [Type::F32, Type::Q8_0] {
        let cast = codes.cast(dtype).unwrap();
        let part = cast.data().unwrap();
        assert!(*load(&[part], &Workers::new()).unwrap()[0] == part.to_vec().unwrap());
    }
}

#[test]
fn impossible_sizes_and_interrupts_are_errors() {
    let part = Part::inline(Type::U8, [1; 9]);
    let stopping = Workers::new().progress(|_| ControlFlow::Break(()));
    assert_eq!(load(&[&part], &stopping).unwrap_err().kind(), ErrorKind::Cancelled);
    for len in [1 << 62, u64::MAX] {
        let error = Buffer::allocate([(len, None)].into_iter()).unwrap_err();
        assert_eq!(error.rule(), Some("io.memory"));
    }
    assert!(load(&[], &Workers::new()).unwrap().is_empty());
}
