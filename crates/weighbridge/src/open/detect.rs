//! Telling a file's format by its content, or else saying what the file is.

use super::listing::Listing;
use super::zt_shards::{self, Places};
use crate::error::{Error, ErrorKind, Result};
use crate::format::{self, CONTAINERS, Container, HEAD_LEN};
use crate::io::Source;
use crate::model::{Format, Model};

/// Reads the file `name` of `listing`.
pub(super) fn read_in(listing: &dyn Listing, name: &str) -> Result<Model> {
    read(&listing.open(name)?, Places { home: Some((listing, name)), stores: listing.stores() })
}

/// Reads one file, in whatever format it is.
pub(super) fn read(source: &Source, places: Places) -> Result<Model> {
    let name = source.to_string();
    let head = source.read_vec(0, source.len().min(HEAD_LEN))?;
    let container = identify(&head, &name).map_err(|error| error.in_file(source))?;
    let format = container.format();
    let model =
        if format == Format::ZT { zt_shards::read(source, places) } else { container.read(source) };
    let mut model = model.map_err(|error| error.in_file(source))?;
    if let Some(named) = format::by_extension(&name).filter(|named| named.format() != format)
 // That ending is used for anything.
 && !name.ends_with(".bin")
    {
        model.notes.push(format!("{name} is named as {}, but holds {format}", named.format()));
    }
    Ok(model)
}

/// Where content names no format and is nothing else that we know, the extension picks the reader
/// that reports the fault.
pub(super) fn identify(head: &[u8], name: &str) -> Result<&'static dyn Container> {
    if let Some(container) = CONTAINERS.iter().find(|container| container.recognizes(head)) {
        return Ok(*container);
    }
    if let Some(error) = impostor(head) {
        return Err(error);
    }
    format::by_extension(name).ok_or_else(|| {
        let formats = Vec::from_iter(CONTAINERS.iter().map(|row| row.format().to_string()));
        unrecognized("open.format", format!("this is none of {}", formats.join(", ")))
    })
}

/// The things that people find in place of their weights.
fn impostor(head: &[u8]) -> Option<Error> {
    const AGAIN: &str =
        "the download failed: check the address and your access, and fetch it again";
    let text = String::from_utf8_lossy(head);
    let text = text.trim_start_matches('\u{feff}').trim_start();
    let is_text = !head.iter().any(|&byte| byte < b' ' && !byte.is_ascii_whitespace());
    let first_line: String = text.lines().next().unwrap_or("").chars().take(80).collect();
    Some(if head.is_empty() {
        unrecognized("open.empty", "the file is empty").with_hint(AGAIN)
    } else if text.starts_with("version https://git-lfs") {
        let size = text.lines().find_map(|line| line.strip_prefix("size ")).unwrap_or("?").trim();
        unrecognized(
            "open.lfs_pointer",
            format!("this is a Git LFS pointer to {size} bytes, not the file"),
        )
        .with_hint("run `git lfs pull` in the repository")
    } else if is_text && text.starts_with('<') {
        let message = format!("this is a web page or a server's error, not a model: {first_line}");
        unrecognized("open.web_page", message).with_hint(AGAIN)
    } else if is_text && head.len() >= 8 {
        let message = format!("this is text, perhaps a server's error, not a model: {first_line}");
        unrecognized("open.text", message)
    } else if head.starts_with(b"\x00\x05\x16\x07") {
        unrecognized("open.apple_double", "this holds macOS's attributes for another file")
            .with_hint("open the file of the same name without `._`")
    } else {
        return None;
    })
}

fn unrecognized(rule: &'static str, message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Unrecognized, message).with_rule(rule)
}
