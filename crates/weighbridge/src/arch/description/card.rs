//! The YAML at the head of a model card.

use serde::Deserialize;
use serde_json::Value as Json;
use serde_saphyr::{DuplicateKeyPolicy, NonFiniteFloatPolicy};

use crate::model::SideFile;

pub(crate) const FILE: &str = "README.md";

/// The fields that are text although they look like numbers: version `1.10` is not `1.1`.
#[derive(Deserialize)]
struct Versions {
    version: Option<String>,
    model_version: Option<String>,
}

/// The card's fields, which are null if it has none, or why they cannot be read.
pub(crate) fn read(file: &SideFile) -> Result<Json, String> {
    let yaml = front_matter(&file.text().map_err(|error| error.to_string())?)?;
    let mut fields: Json = parse(&yaml)?;
    if !fields.is_object() {
        return fields.is_null().then_some(fields).ok_or("its YAML is no mapping".into());
    }
    if fields["version"].is_number() || fields["model_version"].is_number() {
        let Versions { version, model_version } = parse(&yaml)?;
        (fields["version"], fields["model_version"]) = (version.into(), model_version.into());
    }
    Ok(fields)
}

fn parse<'a, T: Deserialize<'a>>(yaml: &'a str) -> Result<T, String> {
    let options = serde_saphyr::options! {
        // Cards that list every benchmark's result come to half of this.
        budget: serde_saphyr::budget! { max_nodes: 500_000, max_total_scalar_bytes: 32 << 20 },
        duplicate_keys: DuplicateKeyPolicy::LastWins,
        non_finite_float_policy: NonFiniteFloatPolicy::AsString,
        // The language `no` is Norwegian.
        strict_booleans: true,
        leading_zero_numbers_as_strings: true,
        allow_numeric_underscores: false,
        with_snippet: false,
    };
    serde_saphyr::from_str_with_options(yaml, options).map_err(|error| format!("its YAML: {error}"))
}

/// The lines between the two `---`. Tabs become spaces, as some published cards indent with them.
fn front_matter(card: &str) -> Result<String, String> {
    let is_fence = |line: &str| line.trim_end() == "---";
    // The empty line stands for the fence, so that errors have the card's line numbers.
    let (mut lines, mut yaml) = (card.trim_start().lines(), String::from("\n"));
    if !lines.next().is_some_and(is_fence) {
        return Ok(yaml);
    }
    for line in lines {
        if is_fence(line) {
            return Ok(yaml);
        }
        yaml.extend([&line.replace('\t', "  "), "\n"]);
    }
    Err("its YAML has no closing ---".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read_bytes(bytes: impl Into<Vec<u8>>) -> Result<Json, String> {
        read(&SideFile::inline(FILE, bytes))
    }

    #[test]
    fn a_card_reads_the_same_however_it_was_saved() {
        let card =
            "---\nlanguage: &all\n\t- no\ntags: *all\nversion: 1.10\nlicense:\n---\n# Café\n---\n";
        let fields = read_bytes(card).unwrap();
        let expected = serde_json::json!({"language": ["no"], "tags": ["no"], "version": "1.10"});
        assert!(expected.as_object().unwrap().iter().all(|(key, value)| fields[key] == *value));
        let marked = format!("\u{feff}{}", card.replace('\n', "\r\n"));
        let saved: [Vec<u8>; 3] = [
            format!("\n{}", card.replace("---", "--- ")).into(),
            marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            marked.into(),
        ];
        saved.into_iter().for_each(|bytes| assert_eq!(read_bytes(bytes).unwrap(), fields));
        assert_eq!(read_bytes("# No fields\n"), Ok(Json::Null));
    }

    #[test]
    fn what_would_exhaust_memory_or_the_stack_is_refused() {
        let chain = |count, items: &dyn Fn(usize) -> String| {
            let levels = (1..count).map(|n| format!("a{n}: &a{n} [{}]\n", items(n - 1)));
            format!("a0: &a0 {}\n{}", "x".repeat(1000), String::from_iter(levels))
        };
        let cases = [
            (chain(30, &|n| format!("*a{n},").repeat(9)), "its YAML"),
            (chain(500, &|n| format!("*a{n}")), "its YAML"),
            ("- ".repeat(10_000), "its YAML"),
            (format!("a: &a {}\nb: [{}]", "x".repeat(1 << 20), "*a,".repeat(64)), "its YAML"),
            ("a: &a [*a]".into(), "its YAML"),
            ("a: b\nc: d: e".into(), "line 3"),
            ("text".into(), "no mapping"),
        ];
        for (yaml, reason) in cases {
            let fault = read_bytes(format!("---\n{yaml}\n---\n")).unwrap_err();
            assert!(fault.contains(reason), "{fault}");
        }
    }
}
