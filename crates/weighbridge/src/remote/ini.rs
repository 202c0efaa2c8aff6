//! The INI files of the AWS tools and of the Hub's client, as Python's `configparser` reads them.

use std::collections::HashMap;
use std::path::Path;

pub(super) type Section = HashMap<String, String>;

/// The text of a file, or nothing if there is none. A stray byte in a comment does not hide its keys.
pub(super) fn read(path: &Path) -> String {
    encoding_rs::UTF_8.decode(&std::fs::read(path).unwrap_or_default()).0.into_owned()
}

/// The sections by name. A key that is indented under one without a value is `OUTER.INNER`.
pub(super) fn sections(text: &str) -> HashMap<&str, Section> {
    let (mut sections, mut name, mut outer) = (HashMap::<_, Section>::new(), "", String::new());
    for line in text.lines().filter(|line| !line.trim_start().starts_with(['#', ';'])) {
        if let Some((title, _)) = line.trim().strip_prefix('[').and_then(|s| s.split_once(']')) {
            (name, outer) = (title.trim(), String::new());
            sections.entry(name).or_default();
        } else if let Some((key, value)) = line.split_once('=') {
            if !line.starts_with(char::is_whitespace) {
                outer.clear();
            }
            let key = key.trim().to_lowercase();
            match value.trim() {
                "" => outer = key + ".",
                value => {
                    _ = sections.entry(name).or_default().insert(outer.clone() + &key, value.into())
                }
            }
        }
    }
    sections
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn section<const N: usize>(pairs: [(&str, &str); N]) -> Section {
        pairs.map(|(key, value)| (key.into(), value.into())).into()
    }

    #[test]
    fn a_section_has_only_its_own_keys() {
        let text = "[a]\nx=1\n[profile b] ; why\r\n# x = 2\ns3 =\n  x = 3\nKey = a=b \n[c]\nx=4";
        assert_eq!(sections(text)["profile b"], section([("s3.x", "3"), ("key", "a=b")]));
        assert!(!sections(text).contains_key("b"));
    }

    #[test]
    fn a_file_reads_the_same_however_it_was_saved() {
        let text = "[a]\r\n# é\r\nx = 1";
        let marked = format!("\u{feff}{text}");
        let saved: [Vec<u8>; 3] = [
            text.chars().map(|latin| latin as u8).collect(),
            marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            marked.into(),
        ];
        let file = tempfile::NamedTempFile::new().unwrap();
        for bytes in saved {
            std::fs::write(&file, bytes).unwrap();
            assert_eq!(sections(&read(file.path()))["a"], section([("x", "1")]));
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn no_text_around_a_section_changes_it(around in r"[\[\]b=#; é\t\r\n]{0,40}") {
            let text = format!("{around}\n[a]\nx = 1\n[b]{around}");
            prop_assert_eq!(&sections(&text)["a"], &section([("x", "1")]));
        }
    }
}
