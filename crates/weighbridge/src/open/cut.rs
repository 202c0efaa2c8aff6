//! One file that was cut at byte boundaries into `NAME.part1of3` and so on, to pass a size limit.

use std::io;

use super::listing::Listing;
use crate::error::Result;
use crate::io::{ByteSource, Source};
use crate::model::limits;

/// The name of the whole file and the number of its parts, if `name` is one of them.
pub(super) fn parse(name: &str) -> Option<(&str, u64)> {
    let (whole, numbers) = name.rsplit_once(".part")?;
    let (number, count) = numbers.split_once("of")?;
    let count = count.parse().ok()?;
    (1..=count).contains(&number.parse().ok()?).then_some((whole, count))
}

/// The file `whole`, and the names of its parts. `named` is one of them.
pub(super) fn open(
    listing: &dyn Listing,
    named: &str,
    whole: &str,
    count: u64,
) -> Result<(Source, Vec<String>)> {
    limits::SHARDS.check(count).map_err(|error| error.in_file(listing))?;
    let (number, stated) =
        named[whole.len() + ".part".len()..].split_once("of").unwrap_or_default();
    let digits = if number.starts_with('0') || stated.starts_with('0') { number.len() } else { 1 };
    let names = Vec::from_iter((1..=count).map(|n| format!("{whole}.part{n:0digits$}of{stated}")));
    let (mut parts, mut len) = (Vec::new(), 0_u64);
    for name in &names {
        let part = listing.open(name).map_err(|error| {
            error.with_hint(format!("{whole} was cut into {count} parts, and all are needed"))
        })?;
        len = len.saturating_add(part.len());
        parts.push((part, len));
    }
    let shown = parts[0].0.to_string();
    let shown = shown.rsplit_once(".part").map_or(whole, |(front, _)| front);
    Ok((Source::custom(shown, Parts(parts)), names))
}

/// Each with where it ends in the whole.
struct Parts(Vec<(Source, u64)>);

impl ByteSource for Parts {
    fn size(&self) -> u64 {
        self.0.last().map_or(0, |part| part.1)
    }

    fn read_exact_at(&self, mut buffer: &mut [u8], mut offset: u64) -> io::Result<()> {
        while !buffer.is_empty() {
            let (part, end) = &self.0[self.0.partition_point(|part| part.1 <= offset)];
            let left = end - offset;
            let (piece, rest) = buffer.split_at_mut(left.min(buffer.len() as u64) as usize);
            part.read_at(part.len() - left, piece).map_err(io::Error::other)?;
            (offset, buffer) = (offset + piece.len() as u64, rest);
        }
        Ok(())
    }
}
