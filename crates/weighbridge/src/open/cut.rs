//! One file that was cut at byte boundaries into `NAME.part1of3` and so on, to pass a size limit.

use std::io;

use super::detect;
use super::listing::Listing;
use super::pieces::Set;
use crate::error::{Error, Result};
use crate::format::{Numbered, Surroundings};
use crate::io::{ByteSource, Source};
use crate::model::{Model, limits};

const MOST_DIGITS: usize = 20;

/// The name of the whole file and the number of its parts, if `name` is one of them.
pub(super) fn parse(name: &str) -> Option<(&str, u64)> {
    let (whole, numbers) = name.rsplit_once(".part")?;
    let (number, count) = numbers.split_once("of")?;
    let count = count.parse().ok()?;
    (1..=count).contains(&number.parse().ok()?).then_some((whole, count))
}

/// The model in the file `whole`, and the names of its parts. `named` is one of them.
pub(super) fn read(
    listing: &dyn Listing,
    named: &str,
    whole: &str,
    count: u64,
) -> Result<(Model, Vec<String>)> {
    limits::SHARDS.check(count).map_err(|error| error.in_file(listing))?;
    if Numbered::parse(whole).is_some() || Set::of(whole).is_some() {
        let message = format!("{whole} is one file of several, and was itself cut into parts");
        let error = Error::unsupported("open.cut_shard", message).in_file(listing);
        return Err(error.with_hint("join the parts of each file, in order, with `cat`"));
    }
    let stated = named.rsplit("of").next().unwrap_or_default();
    let name = |number: u64, digits: usize| format!("{whole}.part{number:0digits$}of{stated}");
    // `part10of12` does not show whether the first is `part01of12`.
    let padded = stated.len().min(MOST_DIGITS);
    let digits = if listing.has(&name(1, padded))? { padded } else { 1 };
    let names = Vec::from_iter((1..=count).map(|number| name(number, digits)));
    let (mut parts, mut len) = (Vec::new(), 0_u64);
    for name in &names {
        let part = listing.open(name).map_err(|error| {
            error.with_hint(format!("{whole} was cut into {count} parts, and all are needed"))
        })?;
        len = len.saturating_add(part.len());
        parts.push((part, len));
    }
    let first = parts[0].0.clone();
    let shown = first.to_string();
    let shown = shown.rsplit_once(".part").map_or(whole, |(front, _)| front);
    let mut model = detect::read(&Source::custom(shown, Parts(parts)), Surroundings::default())?;
    // The model is no single file that could be replaced.
    model.provenance.index = Some(first);
    Ok((model, names))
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
