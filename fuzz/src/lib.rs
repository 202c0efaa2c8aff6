//! The targets' bodies. They live with the library's tests, which run them too.

#[path = "../../crates/weighbridge/tests/api/mutation/targets/mod.rs"]
mod targets;

pub use targets::*;

/// Makes a fuzzer of one of those bodies.
#[macro_export]
macro_rules! target {
    ($name:ident) => {
        libfuzzer_sys::fuzz_target!(|input: &[u8]| drop($crate::$name(input)));
        libfuzzer_sys::fuzz_mutator!(|buffer: &mut [u8], len: usize, most: usize, seed: u32| {
            $crate::mutate_either_way(buffer, len, most, seed)
        });
    };
}

/// Changes the input, the first `len` bytes of `buffer`, by our mutations or by libFuzzer's.
/// Returns its new length.
pub fn mutate_either_way(buffer: &mut [u8], len: usize, most: usize, seed: u32) -> usize {
    let mut state = u64::from(seed);
    let mut below = |bound: usize| {
        state = twox_hash::XxHash3_64::oneshot(&state.to_le_bytes());
        state as usize % bound
    };
    if below(2) == 0 {
        return libfuzzer_sys::fuzzer_mutate(buffer, len, most.min(len + 256));
    }
    let mut input = buffer[..len].to_vec();
    mutate::mutate(&mut input, &mut below);
    input.truncate(most);
    buffer[..input.len()].copy_from_slice(&input);
    input.len()
}
