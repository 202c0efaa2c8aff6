//! Telling a file's format by its content, or else saying what the file is.

use super::impostor::{self, unrecognized};
use super::listing::Listing;
use crate::error::Result;
use crate::format::{self, Container, HEAD_LEN, Surroundings};
use crate::io::Source;
use crate::model::Model;

/// Reads the file `name` of `listing`.
pub(super) fn read_in(listing: &dyn Listing, name: &str) -> Result<Model> {
    let open = |name: &str| listing.open(name);
    read(&open(name)?, Surroundings { home: Some((&open, name)), stores: listing.stores() })
}

/// Reads one file, in whatever format it is.
pub(super) fn read(source: &Source, others: Surroundings) -> Result<Model> {
    let name = source.to_string();
    let head = source.read_vec(0, source.len().min(HEAD_LEN))?;
    let container = identify(&head, &name).map_err(|error| error.in_file(source))?;
    let format = container.format();
    let mut model = container.read_among(source, others).map_err(|error| error.in_file(source))?;
    // That ending is used for anything.
    let named =
        format::by_extension(&name).filter(|_| !name.to_ascii_lowercase().ends_with(".bin"));
    if let Some(named) = named.filter(|named| named.format() != format) {
        model.notes.push(format!("{name} is named as {}, but holds {format}", named.format()));
    }
    Ok(model)
}

/// Where content names no format and is nothing else that we know, the extension picks the reader
/// that reports the fault.
pub(super) fn identify(head: &[u8], name: &str) -> Result<&'static dyn Container> {
    if let Some(container) = format::containers().find(|container| container.recognizes(head)) {
        return Ok(container);
    }
    if let Some(error) = impostor::identify(head) {
        return Err(error);
    }
    format::by_extension(name).ok_or_else(|| {
        let formats = Vec::from_iter(format::containers().map(|row| row.format().to_string()));
        unrecognized("open.format", format!("this is none of {}", formats.join(", ")))
    })
}
