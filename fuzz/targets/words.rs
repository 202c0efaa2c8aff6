//! A command line with a word on each line. It is parsed and not run.
#![no_main]

use std::ffi::OsString;
use std::sync::LazyLock;

/// A hint looks at the files that the words name, so they start from an empty folder.
static HOME: LazyLock<tempfile::TempDir> = LazyLock::new(|| {
    let is_offline = std::env::var("HF_HUB_OFFLINE").is_ok_and(|value| value == "1");
    assert!(is_offline, "set HF_HUB_OFFLINE=1, so that no hf:// address is looked up");
    let home = tempfile::tempdir().expect("a temporary folder");
    std::env::set_current_dir(&home).expect("it can be entered");
    home
});

libfuzzer_sys::fuzz_target!(|text: &str| {
    LazyLock::force(&HOME);
    let leads_out =
        |word: &str| word.starts_with('/') || word.contains("=/") || word.contains("..");
    let mut words = vec![OsString::from("weigh")];
    for word in text.lines().take(32) {
        if word.starts_with("hf://") {
            let _ = weighbridge_fuzz::exercise::shown(weighbridge::open(word));
        }
        words.extend((!leads_out(word)).then(|| word.into()));
    }
    weighbridge_cli::parse_only(&words);
});
