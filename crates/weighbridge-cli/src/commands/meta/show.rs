//! Metadata values for people.

use std::fmt::{self, Write};

use weighbridge::Value;

const CHARACTERS_SHOWN: usize = 72;
const ITEMS_SHOWN: usize = 8;

/// The start of a value, on one line.
pub(crate) fn abridged(value: &Value) -> String {
    let mut start = Start::default();
    let (written, len) = match value {
        Value::Array(array) if array.len() > ITEMS_SHOWN => {
            let mut items = array.iter().take(ITEMS_SHOWN).enumerate();
            let write =
                |(index, item)| write!(start, "{}{item}", if index == 0 { "[" } else { ", " });
            (items.try_for_each(write), Some(format!("{} items", array.len())))
        }
        Value::String(bytes) | Value::Bytes(bytes) if bytes.len() > CHARACTERS_SHOWN => {
            (write!(start, "{value}"), Some(format!("{} bytes", bytes.len())))
        }
        _ => (write!(start, "{value}"), None),
    };
    let shown = String::from_iter(start.0);
    match len {
        Some(len) => format!("{shown}… ({len})"),
        None if written.is_err() => shown + "…",
        None => shown,
    }
}

/// Takes the first characters and then fails, which stops the formatting of a vast value.
#[derive(Default)]
struct Start(Vec<char>);

impl Write for Start {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        let mut characters = text.chars();
        self.0.extend(characters.by_ref().take(CHARACTERS_SHOWN - self.0.len()));
        characters.next().map_or(Ok(()), |_| Err(fmt::Error))
    }
}
