//! Files that belong to a model and are not weights: its config, tokenizer and templates.

use std::borrow::Cow;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use serde::de::DeserializeOwned;

use super::{Fill, Part, Type, limits};
use crate::error::{Error, ErrorKind, Result};
use crate::io::{Source, decode_text};

const EXTENSIONS: [&str; 11] =
    ["json", "txt", "model", "tiktoken", "bpe", "spm", "jinja", "md", "py", "yaml", "yml"];

/// What Python writes for the floats that JSON lacks.
const NON_FINITE: [&str; 3] = ["NaN", "Infinity", "-Infinity"];

/// A file beside the weights, such as `config.json`. It is read only when asked for.
#[derive(Clone, Debug)]
pub struct SideFile {
    /// Relative, with `/` between its components.
    pub(crate) name: String,
    pub(crate) data: Part,
}

impl SideFile {
    pub(crate) const CONFIG: &str = "config.json";

    /// Its path within the model's folder.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its bytes, unchanged.
    pub fn read(&self) -> Result<Vec<u8>> {
        limits::SIDE_FILE.check(self.data.len).map_err(|error| error.in_file(&self.name))?;
        self.data.to_vec()
    }

    /// Whether a name from a file stays inside the folder that it is joined to, on any system.
    pub(crate) fn is_contained(name: &str) -> bool {
        crate::io::is_contained(name)
    }

    /// Whether a file of this name, in a model's folder, belongs to the model.
    pub(crate) fn is_side_file(name: &str) -> bool {
        let (folder, file) = name.split_once('/').unwrap_or(("", name));
        // sentence-transformers keeps its modules in folders such as `1_Pooling`.
        let is_module =
            folder.split_once('_').is_some_and(|(number, _)| number.parse::<u8>().is_ok());
        let is_known = file.rsplit_once('.').is_some_and(|(_, end)| EXTENSIONS.contains(&end));
        Self::is_contained(name)
            && (folder.is_empty() || is_module || folder == "additional_chat_templates")
            && !(file.starts_with('.') || file.contains('/') || file.ends_with(".index.json"))
            && (is_known
                || file.starts_with("tokenizer.model.")
                || matches!(file, "LICENSE" | "NOTICE"))
    }

    pub(crate) fn of_source(name: &str, source: &Source) -> Self {
        Self { name: name.to_owned(), data: Part::extent(Type::U8, source, 0, source.len()) }
    }

    pub(crate) fn inline(name: &str, bytes: impl Into<Vec<u8>>) -> Self {
        Self { name: name.to_owned(), data: Part::inline(Type::U8, bytes.into()) }
    }

    /// A file that is there but cannot be had. Whatever needs its bytes fails with `error`.
    pub(crate) fn unreadable(name: &str, error: Error) -> Self {
        struct Unreadable(Error);
        impl Fill for Unreadable {
            fn fill(&self, _offset: u64, _out: &mut [u8]) -> Result<()> {
                Err(self.0.restated())
            }
        }
        Self { name: name.to_owned(), data: Part::computed(Type::U8, 1, Unreadable(error)) }
    }

    /// A file of `value`, indented, with the non-finite floats of [`Self::json`] as they were.
    pub(crate) fn of_json(name: &str, value: &serde_json::Value) -> Self {
        let bare = |text: String, word| text.replace(&format!("\"float({word})\""), word);
        Self::inline(name, NON_FINITE.into_iter().fold(format!("{value:#}\n"), bare))
    }

    /// Its text. Line ends become `\n`, as they do in the Python tools that these files are
    /// written for.
    pub(crate) fn text(&self) -> Result<String> {
        let text = decode_text(&self.read()?).map_err(|error| error.in_file(&self.name))?;
        if let Some(pointer) = Self::lfs_pointer(&text) {
            return Err(pointer.in_file(&self.name));
        }
        Ok(if text.contains('\r') { text.replace("\r\n", "\n").replace('\r', "\n") } else { text })
    }

    /// Its JSON. Python's bare `NaN` and `Infinity` read as strings, such as `"float(NaN)"`: as
    /// `null` they would pass for a setting that is absent.
    pub(crate) fn json<T: DeserializeOwned>(&self) -> Result<T> {
        let text = self.text()?;
        let text = checked_json(&text).map_err(|error| error.in_file(&self.name))?;
        serde_json::from_str(&text)
            .map_err(|error| Self::bad_json(&text, &error).in_file(&self.name))
    }

    /// Quotes the place in `text`, which shows a comment or a web page for what it is.
    pub(crate) fn bad_json(text: &str, error: &serde_json::Error) -> Error {
        const AROUND: usize = 24;
        let line = text.lines().nth(error.line().saturating_sub(1)).unwrap_or("").as_bytes();
        let at = error.column().min(line.len());
        let near = &line[at.saturating_sub(AROUND)..line.len().min(at + AROUND)];
        let near = String::from_utf8_lossy(near);
        let message = match (text.trim(), error.is_eof()) {
            ("", _) => "the file is empty".to_owned(),
            (_, true) => format!("its JSON is cut short: {error}"),
            (_, false) => format!("cannot read its JSON: {error}, near `{}`", near.trim()),
        };
        Error::malformed("side_file.json", message)
    }

    /// The error for `text`, if Git left it in place of a large file.
    pub(crate) fn lfs_pointer(text: &str) -> Option<Error> {
        let rest = text.strip_prefix("version https://git-lfs")?;
        let size = rest.lines().find_map(|line| line.strip_prefix("size ")).unwrap_or("?").trim();
        let message = format!("this is a Git LFS pointer to {size} bytes, not the file");
        let error = Error::new(ErrorKind::Unrecognized, message).with_rule("open.lfs_pointer");
        Some(error.with_hint("run `git lfs pull` in the repository"))
    }
}

/// Reads a text file, or a pipe, as side files are read: UTF-8 or, after a byte order mark, UTF-16,
/// and at most 256 MiB. Line ends stay as they are.
pub fn read_text(path: impl AsRef<Path>) -> Result<String> {
    let read = || {
        let mut bytes = Vec::new();
        File::open(&path)?.take(limits::SIDE_FILE.most + 1).read_to_end(&mut bytes)?;
        limits::SIDE_FILE.check(bytes.len() as u64)?;
        decode_text(&bytes)
    };
    read().map_err(|error| error.in_file(path.as_ref().display()))
}

/// `json` with its non-finite floats quoted, unless its tree would take too much memory.
fn checked_json(json: &str) -> Result<Cow<'_, str>> {
    const BYTES_OF_A_VALUE: u64 = 128;
    const BYTES_OF_A_CONTAINER: u64 = 512;
    let mut quoted = String::new();
    let (mut at, mut copied, mut in_string, mut memory) = (0, 0, false, 0);
    while let Some(&byte) = json.as_bytes().get(at) {
        match byte {
            b'"' => in_string = !in_string,
            b'\\' if in_string => at += 1,
            _ if in_string => {}
            b',' => memory += BYTES_OF_A_VALUE,
            b'[' | b'{' => memory += BYTES_OF_A_CONTAINER,
            b'N' | b'I' | b'-' => {
                if let Some(word) = NON_FINITE.iter().find(|word| json[at..].starts_with(**word)) {
                    quoted.extend([&json[copied..at], "\"float(", word, ")\""]);
                    copied = at + word.len();
                    at = copied - 1;
                }
            }
            _ => {}
        }
        limits::JSON_TREE.check(memory + quoted.len() as u64)?;
        at += 1;
    }
    Ok(if copied == 0 { json.into() } else { (quoted + &json[copied..]).into() })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn json_reads_the_same_however_it_was_saved() {
        let text = "{\"a\": \"é NaN \\\" Infinity\",\n \"b\": [NaN, -Infinity, -1]}\n";
        let expected = serde_json::json!({"a": "é NaN \" Infinity", "b": ["float(NaN)", "float(-Infinity)", -1]});
        let marked = format!("\u{feff}{text}");
        let saved: [Vec<u8>; 5] = [
            text.into(),
            text.replace('\n', "\r\n").into(),
            marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
            marked.into(),
        ];
        for bytes in saved {
            let json: serde_json::Value = SideFile::inline("config.json", bytes).json().unwrap();
            assert_eq!(json, expected);
        }
    }

    #[test]
    fn another_encoding_is_named_as_the_cause() {
        let error = SideFile::inline("config.json", *b"{\"a\": \"\xe9\"}").text().unwrap_err();
        assert_eq!(error.rule(), Some("side_file.encoding"));
    }
}
