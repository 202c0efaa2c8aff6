//! Naming the things that people find in place of their weights.

use crate::error::{Error, ErrorKind};
use crate::model::SideFile;

const AGAIN: &str = "the download failed: check the address and your access, and fetch it again";
const UNPACK: &str = "unpack it first";
const ORIGINAL: &str = "start from the model's safetensors, PyTorch or GGUF files";
const OLDER_ZT: &str = "export it to safetensors with the release of ztensor that wrote it";

/// A mark's offset and bytes, what it marks, and what to do.
const FOREIGN: [(usize, &[u8], &str, &str); 13] = [
    (0, b"\x1f\x8b\x08", "a gzip archive", UNPACK),
    (0, b"\xfd7zXZ\0", "an xz archive", UNPACK),
    (0, b"\x28\xb5\x2f\xfd", "a zstd archive", UNPACK),
    (0, b"7z\xbc\xaf\x27\x1c", "a 7z archive", UNPACK),
    (0, b"Rar!\x1a\x07", "a RAR archive", UNPACK),
    (4, b"1AY&SY", "a bzip2 archive", UNPACK),
    (257, b"ustar", "a tar archive", UNPACK),
    (0, b"\x89HDF\r\n", "an HDF5 file, as Keras writes", ORIGINAL),
    (0, b"ZTEN1000", "zTensor version 1; only version 2 is read", OLDER_ZT),
    (0, b"ZTEN0001", "zTensor version 0.1; only version 2 is read", OLDER_ZT),
    (0, b"lmgg", "a GGML file, from before GGUF", ORIGINAL),
    (0, b"fmgg", "a GGMF file, from before GGUF", ORIGINAL),
    (0, b"tjgg", "a GGJT file, from before GGUF", ORIGINAL),
];

const MANIFEST_MARKS: [&str; 2] = ["vnd.ollama.", "vnd.docker.distribution.manifest"];

/// What a file that starts with `head` is, if no format has recognised it.
pub(super) fn identify(head: &[u8]) -> Option<Error> {
    let is_marked = |at: usize, mark| head.get(at..).is_some_and(|rest| rest.starts_with(mark));
    Some(if head.is_empty() {
        unrecognized("open.empty", "the file is empty").with_hint(AGAIN)
    } else if head.len() >= 64 && head.iter().all(|&byte| byte == 0) {
        unrecognized("open.zeros", "it starts with nothing but zeros")
            .with_hint("a download that reserved its space and did not finish does this")
    } else if head.starts_with(b"\x00\x05\x16\x07") {
        unrecognized("open.apple_double", "this holds macOS's attributes for another file")
            .with_hint("open the file of the same name without `._`")
    } else if let Some((.., what, hint)) = FOREIGN.iter().find(|row| is_marked(row.0, row.1)) {
        unrecognized("open.foreign", format!("this is {what}")).with_hint(*hint)
    } else {
        return identify_text(head);
    })
}

fn identify_text(head: &[u8]) -> Option<Error> {
    // PowerShell saves what it is given as UTF-16.
    let (text, ..) = encoding_rs::UTF_8.decode(head);
    let text = text.trim_start();
    if text.chars().any(|c| c < ' ' && !c.is_ascii_whitespace()) {
        return None;
    }
    let first_line: String = text.lines().next().unwrap_or("").chars().take(80).collect();
    Some(if let Some(pointer) = SideFile::lfs_pointer(text) {
        pointer
    } else if text.starts_with('<') {
        let message = format!("this is a web page or a server's error, not a model: {first_line}");
        unrecognized("open.web_page", message).with_hint(AGAIN)
    } else if text.starts_with('{') && MANIFEST_MARKS.iter().any(|mark| text.contains(mark)) {
        unrecognized(super::ollama::RULE, "this is an Ollama manifest, which only names blobs")
            .with_hint(
                "name it where it lies in Ollama's store, or name its largest file in blobs/",
            )
    } else if text.starts_with("../") && !text.contains('\n') {
        unrecognized("open.link_text", format!("this was a symbolic link to {first_line}"))
            .with_hint("copy the folder again and follow its links, as `cp -rL` does")
    } else if head.len() >= 8 {
        let message = format!("this is text, perhaps a server's error, not a model: {first_line}");
        unrecognized("open.text", message)
    } else {
        return None;
    })
}

pub(super) fn unrecognized(rule: &'static str, message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Unrecognized, message).with_rule(rule)
}
