//! The one way that bytes become text.

use crate::error::{Error, Result};

/// The text of a file: UTF-8 or, after a byte order mark, UTF-16.
pub(crate) fn decode_text(bytes: &[u8]) -> Result<String> {
    let (text, encoding, has_errors) = encoding_rs::UTF_8.decode(bytes);
    // Other encodings can decode without an error, but no line of text has a NUL in it.
    if has_errors || text.lines().next().is_some_and(|line| line.contains('\0')) {
        let message = format!("this is not {} text", encoding.name());
        return Err(
            Error::malformed("side_file.encoding", message).with_hint("save the file as UTF-8")
        );
    }
    Ok(text.into_owned())
}
