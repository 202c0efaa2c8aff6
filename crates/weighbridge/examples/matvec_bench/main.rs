//! Times the ternary kernel against the `.trit` specification's method and a plain read of the same
//! planes, on the shapes of BitNet b1.58 2B4T. `python -m bench trit` runs it.
//!
//! Usage: `matvec_bench [MIB]`, where MIB is the size of the planes: 512 unless given.

mod baseline;

use std::hint::black_box;
use std::sync::Arc;
use std::time::Instant;

use weighbridge::{Activations, TernaryMatrix};

type Failure = Box<dyn std::error::Error>;

const SHAPES: [[usize; 2]; 3] = [[2560, 2560], [6912, 2560], [2560, 6912]];
const ROUNDS: usize = 7;

/// A matrix's planes within a larger buffer, on a cache line as they are in a mapped file.
#[derive(Clone)]
struct Planes {
    words: Arc<Vec<u64>>,
    start: usize,
    len: usize,
}

impl AsRef<[u8]> for Planes {
    fn as_ref(&self) -> &[u8] {
        let bytes: &[u8] = bytemuck::cast_slice(&self.words);
        &bytes[bytes.as_ptr().align_offset(64) + self.start..][..self.len]
    }
}

fn main() -> Result<(), Failure> {
    let len = std::env::args().nth(1).map_or(Ok(512), |mib| mib.parse::<usize>())? << 20;
    let chosen = std::env::var("WEIGHBRIDGE_SIMD").unwrap_or_default().to_lowercase();
    let (name, specified) = ["avx512", "avx2", "neon"]
        .into_iter()
        .filter(|name| chosen.is_empty() || chosen == *name)
        .find_map(|name| Some((name, baseline::kernel(name)?)))
        .ok_or("the specification's method needs AVX-512 with VNNI, AVX2 or NEON")?;
    // SAFETY: no other thread runs yet.
    unsafe { std::env::set_var("WEIGHBRIDGE_SIMD", name) };
    let cores = std::thread::available_parallelism()?.get();

    let mut state = 0x9e37_79b9_7f4a_7c15_u64;
    let mut random = move || {
        state ^= state << 13;
        state ^= state >> 7;
        state ^= state << 17;
        state
    };
    // Any two neighbouring words are disjoint, wherever the alignment puts the first beat.
    let mut previous = 0;
    let word = |_| {
        previous = random() & !previous;
        previous
    };
    let words = Arc::new(Vec::from_iter((0..len / 8 + 8).map(word)));

    println!("GB/s of planes with {name}, over {} MiB, on one core unless stated.\n", len >> 20);
    println!("| Shape | Ours | Specification | Ratio | Plain read | Share | Ours, {cores} cores |");
    println!("|---|--:|--:|--:|--:|--:|--:|");
    for [rows, columns] in SHAPES {
        let size = rows * columns / 4;
        let planes: Vec<_> = (0..len / size)
            .map(|index| Planes { words: words.clone(), start: index * size, len: size })
            .collect();
        let matrix =
            |planes: &Planes| TernaryMatrix::from_planes(rows, columns, 1.0, planes.clone());
        let matrices = planes.iter().map(matrix).collect::<Result<Vec<_>, _>>()?;
        let codes: Vec<i8> = (0..columns).map(|_| random() as i8).collect();

        // Our time includes laying out the activations, anew for each matrix.
        let ours = |threads: usize, sums: &mut [i32]| {
            for (matrix, sums) in matrices.iter().zip(sums.chunks_mut(rows)) {
                let activations = Activations::from_codes(&codes, 1.0)?;
                matrix.clone().with_threads(threads).accumulate(&activations, sums)?;
            }
            Ok::<(), Failure>(())
        };
        let theirs = |sums: &mut [i32]| {
            let all_rows = planes.iter().flat_map(|planes| planes.as_ref().chunks(columns / 4));
            // SAFETY: `baseline::kernel` gives only what this CPU can run.
            all_rows.zip(sums).for_each(|(row, sum)| *sum = unsafe { specified(row, &codes) });
        };

        let mut best = [f64::INFINITY; 4];
        for _ in 0..ROUNDS {
            let [mut one, mut expected, mut all] = [0; 3].map(|_| vec![1; rows * planes.len()]);
            let start = Instant::now();
            ours(1, &mut one)?;
            let after_ours = Instant::now();
            theirs(&mut expected);
            let after_theirs = Instant::now();
            planes.iter().for_each(|planes| _ = black_box(read(planes.as_ref())));
            let after_read = Instant::now();
            ours(cores, &mut all)?;
            let marks = [start, after_ours, after_theirs, after_read, Instant::now()];
            for (best, pair) in best.iter_mut().zip(marks.windows(2)) {
                *best = best.min((pair[1] - pair[0]).as_secs_f64());
            }
            if one != expected || all != expected {
                return Err("the two methods disagree".into());
            }
        }
        let [ours, theirs, read, all] = best.map(|time| (size * planes.len()) as f64 / time / 1e9);
        let (ratio, share) = (ours / theirs, 100.0 * ours / read);
        println!(
            "| {rows} x {columns} | {ours:.1} | {theirs:.1} | {ratio:.2}x | {read:.1} | \
             {share:.0}% | {all:.1} |"
        );
    }
    Ok(())
}

/// Reads every byte with the widest loads that the CPU has.
fn read(bytes: &[u8]) -> u64 {
    #[inline(always)]
    fn fold(bytes: &[u8]) -> u64 {
        bytes.as_chunks().0.iter().fold(0, |all, word| all ^ u64::from_le_bytes(*word))
    }
    #[cfg(target_arch = "x86_64")]
    {
        #[target_feature(enable = "avx512f")]
        fn avx512(bytes: &[u8]) -> u64 {
            fold(bytes)
        }
        #[target_feature(enable = "avx2")]
        fn avx2(bytes: &[u8]) -> u64 {
            fold(bytes)
        }
        if is_x86_feature_detected!("avx512f") {
            // SAFETY: the CPU has the feature.
            return unsafe { avx512(bytes) };
        } else if is_x86_feature_detected!("avx2") {
            // SAFETY: the CPU has the feature.
            return unsafe { avx2(bytes) };
        }
    }
    fold(bytes)
}
