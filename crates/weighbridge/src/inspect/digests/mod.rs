//! Holding what a job reads to every digest at hand.
//!
//! A digest covers a part (`.zt`, a zip entry), a file's payload (`.trit`), or a whole file that is
//! named by it (a blob of the Hub or of Ollama). A part that is copied is checked by whatever
//! copies it. Everything else is listed as [`Due`], and checked by [`check_during`].

mod serial;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ops::Range;

pub(super) use self::serial::run_during;
use super::unchanged;
use crate::error::{Error, Result};
use crate::exec::Workers;
use crate::format::container;
use crate::io::Source;
use crate::model::{Data, Digest, ExtentCheck, Format, Model, Part, Verification};

/// A check that is still to be made.
#[derive(Clone)]
pub(crate) enum Due {
    Part(Part),
    /// A file that is named by its SHA-256.
    Blob(Source),
    /// What the file's format demands of all of its data.
    Payload(Format, Source),
}

/// What a job must check that reads all of `models`, and writes the parts `written`.
pub(crate) fn due<'a>(
    models: &[&Model],
    written: impl Iterator<Item = &'a Part>,
) -> Result<Vec<Due>> {
    let written = Vec::from_iter(written);
    let (mut due, mut seen) = (Vec::new(), stated_keys(&written));
    // A tensor that is joined from pieces states their combined checksum, which its copy checks.
    let is_joined =
        |part: &&Part| matches!(part.data, Data::Computed(_)) && part.digest().is_some();
    let joined = Reads::of(&Vec::from_iter(written.iter().copied().filter(is_joined))).ranges;
    let joined: HashSet<_> = joined.into_iter().collect();
    let is_in_joined = |part: &Part| {
        stored(part).is_some_and(|(source, range)| joined.contains(&(source.identity(), range)))
    };
    let mut reads = None;
    for model in models.iter().filter(|model| !model.provenance.skips_digests) {
        // A model that was put together by hand has no provenance.
        let own = model.tensors().iter().flat_map(|tensor| tensor.parts());
        let parts = model.provenance.digested.iter().chain(own);
        let parts = parts.filter(|part| is_checkable(part) && !is_in_joined(part));
        due.extend(parts.filter(|part| seen.insert(key(part))).cloned().map(Due::Part));
        for source in &model.provenance.sources {
            // A file of which little is needed, such as a vision tower's, is not fetched for this.
            if source.is_local()
                || reads.get_or_insert_with(|| Reads::of(&written)).cover_most_of(source)
            {
                due.extend(of_file(model, source));
            }
        }
        for lender in &model.lenders {
            due.extend(lender.due_behind(&written, &written)?);
        }
    }
    Ok(due)
}

/// Runs `work`, and fails unless all of `due` passes. Nothing that `work` makes may be published
/// before this returns.
pub(crate) fn check_during<T, E: From<Error>>(
    due: &[Due],
    workers: &Workers,
    work: impl FnOnce() -> Result<T, E>,
) -> Result<T, E> {
    let (mut before, mut during, mut after) = (Vec::new(), Vec::new(), Vec::new());
    for due in due {
        match due {
            Due::Blob(source) if source.is_verified() => {}
            Due::Part(part) if is_local(part) => before.push(part),
            // Its digest covers the decoded bytes, which no observer of its source sees.
            Due::Part(part) if part.encoded().is_some() => after.push(part),
            _ => during.extend(due.extent_check()?),
        }
    }
    check_parts(&before, workers)?;
    let mut found = Verification::default();
    let (result, _) = run_during(during, workers, &mut found, work)?;
    Error::all(found.faults, "faults were found in the input")?;
    check_parts(&after, workers)?;
    Ok(result)
}

fn check_parts(parts: &[&Part], workers: &Workers) -> Result<()> {
    if parts.is_empty() {
        return Ok(());
    }
    let requests = Vec::from_iter(parts.iter().map(|&part| (part, part.stated_algorithm())));
    let faults = workers.digests(&requests)?.into_iter().filter_map(Result::err);
    Error::all(faults.collect(), "parts are damaged")
}

/// Like [`check_during`], for `work` that checks some local parts as it reads them, and says which.
pub(super) fn check_rest<T>(
    due: Vec<Due>,
    workers: &Workers,
    work: impl FnOnce() -> Result<(T, Vec<Part>)>,
) -> Result<T> {
    let (mut later, during): (Vec<_>, Vec<_>) =
        due.into_iter().partition(|due| matches!(due, Due::Part(part) if is_local(part)));
    let (result, checked) = check_during(&during, workers, work)?;
    let checked = stated_keys(&Vec::from_iter(&checked));
    later.retain(|due| !matches!(due, Due::Part(part) if checked.contains(&key(part))));
    check_during(&later, workers, || Ok(result))
}

impl Model {
    /// Runs `read`, which reads `parts`, and checks what it read against this model's digests.
    ///
    /// The parts are those of its tensors, or of casts, slices or decoded forms of them. A digest
    /// is checked if they need at least half of what it covers. It is also an error if a file has
    /// been written to since it was opened. On an error, discard whatever `read` produced.
    ///
    /// ```
    /// # use weighbridge::{Model, Tensor, Type, Workers};
    /// # let mut model = Model::new();
    /// # model.push(Tensor::new("w", Type::U8, &[2], [1, 2])?)?;
    /// let data = model.tensor("w")?.data()?;
    /// let bytes = model.with_checks(&[data], &Workers::new(), || data.to_vec())?;
    /// # assert_eq!(bytes, [1, 2]);
    /// # Ok::<(), weighbridge::Error>(())
    /// ```
    pub fn with_checks<T, E: From<Error>>(
        &self,
        parts: &[&Part],
        workers: &Workers,
        read: impl FnOnce() -> Result<T, E>,
    ) -> Result<T, E> {
        let result = check_during(&self.due_behind(parts, &[])?, workers, read)?;
        unchanged::check_parts(parts.iter().copied())?;
        Ok(result)
    }

    /// What is due when `parts` are read, of which the reader itself checks those in `checked`.
    pub(crate) fn due_behind(&self, parts: &[&Part], checked: &[&Part]) -> Result<Vec<Due>> {
        self.check_describes_tensors()?;
        if self.provenance.skips_digests {
            return Ok(Vec::new());
        }
        let (reads, digested) = (Reads::of(parts), &self.provenance.digested);
        let mut read_of = BTreeMap::<usize, u64>::new();
        for (identity, range) in &reads.ranges {
            let end = digested.partition_point(|part| position(part) < (*identity, range.end));
            for (index, part) in digested[..end].iter().enumerate().rev() {
                let extent = stored(part).filter(|(source, _)| source.identity() == *identity);
                let Some((_, own)) = extent.filter(|(_, own)| own.end > range.start) else { break };
                let overlap = own.end.min(range.end) - own.start.max(range.start);
                *read_of.entry(index).or_default() += overlap;
            }
        }
        let mut seen = stated_keys(checked);
        let due = read_of.into_iter().filter_map(|(index, read)| {
            let (part, (_, extent)) = (&digested[index], stored(&digested[index])?);
            (is_most(read, extent.end - extent.start) && seen.insert(key(part)))
                .then(|| Due::Part(part.clone()))
        });
        let files = self.provenance.sources.iter().filter(|source| reads.cover_most_of(source));
        let mut due = Vec::from_iter(due.chain(files.flat_map(|source| of_file(self, source))));
        for lender in &self.lenders {
            due.extend(lender.due_behind(parts, checked)?);
        }
        Ok(due)
    }

    /// What is due when all of its tensors are read.
    pub(super) fn due_for_all(&self) -> Result<Vec<Due>> {
        let parts = Vec::from_iter(self.tensors().iter().flat_map(|tensor| tensor.parts()));
        let (mut due, reads) = (self.due_behind(&parts, &[])?, Reads::of(&parts));
        // In a small file, the tensors may be less than the header and the padding.
        let sources = self.provenance.sources.iter().filter(|_| !self.provenance.skips_digests);
        let small = sources.filter(|source| !reads.cover_most_of(source));
        due.extend(small.flat_map(|source| of_file(self, source)));
        Ok(due)
    }

    /// Lists the digests that its files state, so that they outlast any edit, or else drops them.
    pub(crate) fn collect_digests(&mut self, are_wanted: bool) -> Result<()> {
        if !are_wanted {
            self.provenance.skips_digests = true;
            self.provenance.backing.clear();
            let mut tensors = self.take_tensors();
            for part in tensors.iter_mut().flat_map(|tensor| tensor.parts.iter_mut()) {
                *part = part.clone().with_digest(None);
            }
            return self.extend(tensors.into_iter().map(Ok));
        }
        let own = self.tensors().iter().flat_map(|t| t.parts().iter().map(move |p| (&t.name, p)));
        let backing = self.provenance.backing.iter().map(|(name, part)| (name, part));
        let parts = own.chain(backing).filter(|(_, part)| part.len > 0 && is_checkable(part));
        let mut parts = Vec::from_iter(parts.map(|(name, part)| {
            let mut part = part.clone();
            part.owner.get_or_insert_with(|| name.clone().into());
            part
        }));
        parts.sort_by_key(position);
        self.provenance.digested = parts.into();
        Ok(())
    }
}

/// The checks that need all of `source`, one of the files of `model`.
pub(super) fn of_file(model: &Model, source: &Source) -> impl Iterator<Item = Due> + use<> {
    let blob = source.expected_sha256().map(|_| Due::Blob(source.clone()));
    blob.into_iter().chain(model.format().map(|format| Due::Payload(format, source.clone())))
}

/// All of `source` with the digest that it is named by.
fn blob(source: &Source) -> Option<Part> {
    let digest = Digest::parse(&format!("sha256:{}", source.expected_sha256()?))?;
    Some(Part::whole(source).with_digest(Some(digest)))
}

impl Due {
    pub(super) fn extent_check(&self) -> Result<Option<ExtentCheck>> {
        Ok(match self.clone() {
            Self::Part(part) => {
                ExtentCheck::of_digest(part, |outcome, found| found.faults.extend(outcome.err()))
            }
            Self::Blob(source) => blob(&source).and_then(|whole| {
                ExtentCheck::of_digest(whole, move |outcome, found| {
                    source.set_verified(outcome.is_ok());
                    found.checks.push(format!("the SHA-256 of {source}, against its blob's name"));
                    found.faults.extend(outcome.err().map(|fault| {
                        fault.with_rule("blob.digest").with_hint("delete it and download it again")
                    }));
                })
            }),
            Self::Payload(format, source) => {
                container(format).payload_check(&source).transpose()?
            }
        })
    }
}

/// The stored bytes behind some parts.
struct Reads {
    /// By the identity of their source.
    ranges: Vec<(usize, Range<u64>)>,
    totals: HashMap<usize, u64>,
}

impl Reads {
    fn of(parts: &[&Part]) -> Self {
        let (mut ranges, mut totals) = (Vec::new(), HashMap::<_, u64>::new());
        for part in parts {
            part.inputs(0..part.len, &mut |source, range| {
                let total = totals.entry(source.identity()).or_default();
                *total = total.saturating_add(range.end - range.start);
                ranges.push((source.identity(), range));
            });
        }
        Self { ranges, totals }
    }

    fn cover_most_of(&self, source: &Source) -> bool {
        self.totals.get(&source.identity()).is_some_and(|&read| is_most(read, source.len()))
    }
}

fn is_most(read: u64, len: u64) -> bool {
    read >= len / 2
}

/// A deflated zip entry is computed, and is checked as it is inflated.
fn is_checkable(part: &Part) -> bool {
    part.stated_algorithm().is_some() && stored(part).is_some()
}

pub(super) fn is_local(part: &Part) -> bool {
    stored(part).is_some_and(|(source, _)| source.is_local())
}

/// Where the bytes of `part` lie, compressed or not.
fn stored(part: &Part) -> Option<(&Source, Range<u64>)> {
    let stored = part.encoded().map_or(part, |(_, stored)| stored);
    let Data::Extent { source, offset } = &stored.data else { return None };
    Some((source, *offset..offset + stored.len))
}

fn position(part: &Part) -> (usize, u64) {
    stored(part).map_or((0, 0), |(source, range)| (source.identity(), range.start))
}

/// Equal for parts that one check serves.
type Key = (crate::model::PartIdentity, Option<Digest>);

fn key(part: &Part) -> Key {
    (part.identity(), part.digest().cloned())
}

fn stated_keys(parts: &[&Part]) -> HashSet<Key> {
    parts.iter().filter(|part| part.digest().is_some()).map(|part| key(part)).collect()
}
