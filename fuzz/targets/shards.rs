#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| drop(weighbridge_fuzz::shards(input)));
