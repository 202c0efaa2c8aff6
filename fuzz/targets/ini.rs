//! No public function reads these files without going on to a server, so the parser is compiled in.
#![no_main]

#[expect(dead_code, reason = "the text comes from the fuzzer, and not from a file")]
#[path = "../../crates/weighbridge/src/remote/ini.rs"]
mod ini;

libfuzzer_sys::fuzz_target!(|text: &str| drop(ini::sections(text)));
