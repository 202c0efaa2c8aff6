//! Files that belong to a model and are not weights: its config, tokenizer and templates.

use std::borrow::Cow;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use serde::de::DeserializeOwned;

use super::{Fill, Part, Type, limits};
use crate::error::{Error, ErrorKind, Result};
use crate::io::{Source, decode_text};

/// What transformers, peft, sentence-transformers and their peers read by name, the most common
/// first. A server that lists no files is asked for each.
const LOADER_FILES: &str = "config.json adapter_config.json quantize_config.json \
    quant_config.json hf_quant_config.json quantization_config.json generation_config.json \
    tokenizer.json tokenizer_config.json tokenizer.model special_tokens_map.json \
    added_tokens.json vocab.json vocab.txt merges.txt chat_template.jinja chat_template.json \
    preprocessor_config.json processor_config.json video_preprocessor_config.json \
    audio_tokenizer_config.json modules.json sentence_bert_config.json \
    config_sentence_transformers.json router_config.json params.json tekken.json \
    spiece.model sentencepiece.bpe.model sentencepiece.model spm.model tiktoken.model \
    source.spm target.spm target_vocab.json normalizer.json open_clip_config.json \
    tokenizer.model.v3 tokenizer.model.v7 additional_chat_templates/default.jinja \
    additional_chat_templates/tool_use.jinja additional_chat_templates/rag.jinja";
/// Those of a few older tokenizers and other loaders, which are taken only from a listing.
const RARE_LOADER_FILES: &str = "rwkv_vocab_v20230424.txt qwen.tiktoken hy.tiktoken \
    bpe.codes byte_maps.json dict.txt emoji.json entity_vocab.json \
    prophetnet.tokenizer vocab-src.json vocab-tgt.json word_pronunciation.json word_shape.json \
    configuration.json model_index.json scheduler_config.json \
    recipe.yaml quantization_map.json quanto_qmap.json speaker_embeddings_path.json";
const VOCABULARY_ENDINGS: [&str; 4] = [".model", ".tiktoken", ".bpe", ".spm"];
/// What loaders take for the weights, in any of their formats and variants.
const WEIGHTS_STEMS: [&str; 4] =
    ["model", "pytorch_model", "adapter_model", "diffusion_pytorch_model"];
/// Git LFS allows its pointers no more.
const LARGEST_POINTER: u64 = 1024;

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
    /// The names of a sentence-transformers module's weights, in its own folder.
    pub(crate) const MODULE_WEIGHTS: [&str; 2] = ["model.safetensors", "pytorch_model.bin"];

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

    /// Whether a side file may have this name: it is not hidden, and cannot pass for the weights.
    pub(crate) fn is_side_file(name: &str) -> bool {
        let stem = name.split(['.', '-']).next().unwrap_or_default();
        let is_weights = WEIGHTS_STEMS.contains(&stem)
            && [".safetensors", ".bin", ".gguf", ".zt"].iter().any(|end| name.ends_with(end));
        Self::is_contained(name)
            && !name.split('/').any(|part| part.starts_with('.'))
            && (name.contains('/') || !(is_weights || name.ends_with(".index.json")))
    }

    /// Whether a loader reads a file of this name in a model's folder, whatever its config says.
    pub(crate) fn is_read_by_loaders(name: &str) -> bool {
        let (folder, file) = name.split_once('/').unwrap_or(("", name));
        // sentence-transformers keeps its modules in folders such as `1_Pooling`.
        let is_module = folder
            .split_once('_')
            .is_some_and(|(number, _)| number.len() <= 2 && number.parse::<u8>().is_ok());
        let is_known = Self::usual_names().chain(RARE_LOADER_FILES.split(' ')).any(|n| n == file)
            || VOCABULARY_ENDINGS.iter().any(|ending| file.ends_with(ending))
            || file.starts_with("tokenizer.model.");
        match folder {
            "" => is_known,
            "additional_chat_templates" => file.ends_with(".jinja"),
            _ => is_module && (is_known || file == Self::MODULE_WEIGHTS[0]),
        }
    }

    /// The common names that [`Self::is_read_by_loaders`] knows.
    pub(crate) fn usual_names() -> impl Iterator<Item = &'static str> {
        LOADER_FILES.split(' ')
    }

    /// Whether the side file `name` holds weights: those of a sentence-transformers module.
    pub(crate) fn is_module_weights(name: &str) -> bool {
        name.rsplit_once('/').is_some_and(|(_, file)| Self::MODULE_WEIGHTS.contains(&file))
    }

    /// The file `name` of a local `folder`. A cloned repository may hold a link to any file of the
    /// user's, so a link is followed only if it keeps its name or leads to a blob of the Hub's cache.
    pub(crate) fn in_folder(folder: &Path, name: &str) -> Result<Self> {
        let path = folder.join(name);
        let (source, target) = (Source::open(&path)?, path.canonicalize()?);
        let is_digest = |name: &str| {
            name.len() >= 32 && name.bytes().all(|c| c.is_ascii_hexdigit() || c == b'-')
        };
        let is_blob = target.file_name().and_then(|name| name.to_str()).is_some_and(is_digest)
            && target.iter().any(|part| part == "blobs");
        // The file system may spell a name in another case.
        let is_link = Path::new(name)
            .ancestors()
            .any(|part| part != Path::new("") && folder.join(part).is_symlink());
        if !is_link || target.ends_with(name) || is_blob {
            return Self::checked(name, &source);
        }
        let message = format!("this is a link to another file, {}", target.display());
        let error = Error::refused("side_file.link", message).in_file(&source);
        Ok(Self::unreadable(name, error.with_option("to follow it", "side_file", name)))
    }

    /// `source` as a side file, which cannot be read if Git left a pointer in its place.
    pub(crate) fn checked(name: &str, source: &Source) -> Result<Self> {
        Ok(match Self::lfs_pointer_in(source)? {
            Some(pointer) => Self::unreadable(name, pointer),
            None => Self::of_source(name, source),
        })
    }

    pub(crate) fn lfs_pointer_in(source: &Source) -> Result<Option<Error>> {
        if !Self::may_be_lfs_pointer(source) {
            return Ok(None);
        }
        let text = decode_text(&source.read_vec(0, source.len())?).unwrap_or_default();
        Ok(Self::lfs_pointer(&text).map(|error| error.in_file(source)))
    }

    pub(crate) fn may_be_lfs_pointer(source: &Source) -> bool {
        (1..=LARGEST_POINTER).contains(&source.len())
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
