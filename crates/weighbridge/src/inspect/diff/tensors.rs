//! Comparing tensors: by their bytes where they are stored alike, and by their values where that
//! does not settle it.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

use super::error_sums::{ErrorSums, Exact};
use super::{Diff, TensorChange};
use crate::codec::SimdPath;
use crate::decode::{Values, pieces};
use crate::error::Result;
use crate::exec::Workers;
use crate::inspect::digests;
use crate::io::Scratch;
use crate::model::{DigestAlgorithm, Model, Part, Tensor};

const BYTES_PER_JOB: u64 = 4 << 20;
const BYTES_PER_READ: usize = 128 << 10;

type Pair<'a> = (&'a Tensor, &'a Tensor);

/// The part of a [`Diff`] that concerns the tensors, taken as they are, and the parts whose digests
/// were checked on the way.
pub(crate) fn compare_tensors(
    before: &Model,
    after: &Model,
    workers: &Workers,
) -> Result<(Diff, Vec<Part>)> {
    let only_in = |one: &Model, other: &Model| {
        one.tensors().iter().filter(|tensor| other.get(tensor.name()).is_none()).cloned().collect()
    };
    let mut diff =
        Diff { added: only_in(after, before), removed: only_in(before, after), ..Diff::default() };

    let pairs =
        before.tensors().iter().filter_map(|tensor| Some((tensor, after.get(tensor.name())?)));
    let pairs = Vec::from_iter(pairs);
    let same_bytes = same_bytes(&pairs, workers)?;
    let open = pairs.iter().zip(same_bytes).filter(|(_, same)| !same).map(|(&pair, _)| pair);
    let (measurable, others): (Vec<_>, Vec<_>) = open
        .partition(|(a, b)| a.shape == b.shape && Values::of(a).is_ok() && Values::of(b).is_ok());

    let change = |(before, after): Pair, size| TensorChange {
        before: before.clone(),
        after: after.clone(),
        size,
    };
    diff.changed.extend(others.into_iter().map(|pair| change(pair, None)));
    for (&(a, b), sums) in measurable.iter().zip(error_sums(&measurable, workers)?) {
        // In one plain type, other bytes are other values, if only in the sign of a zero.
        let is_recoded = !(a.is_plain() && b.is_plain() && a.dtype == b.dtype);
        match sums.size() {
            size if size.values == 0 && is_recoded => diff.retyped += 1,
            size => diff.changed.push(change((a, b), Some(size))),
        }
    }
    let badness =
        |change: &TensorChange| change.size.map_or(f64::INFINITY, |size| size.relative_error);
    diff.changed.sort_by(|a, b| badness(b).total_cmp(&badness(a)));
    let changed = HashSet::<_>::from_iter(diff.changed.iter().map(|change| change.before.name()));
    let names = pairs.iter().map(|pair| pair.0.name());
    diff.equal_names = names.filter(|name| !changed.contains(name)).map(String::from).collect();
    diff.equal = diff.equal_names.len();
    let parts = pairs.iter().filter_map(|&pair| paired_parts(pair)).flatten();
    let checked = parts.flat_map(|(a, b)| [a, b]).filter(|part| hasher(part).is_some());
    Ok((diff, checked.cloned().collect()))
}

/// The matching parts of two tensors that are described alike. `None` if they are not.
fn paired_parts<'a>((a, b): Pair<'a>) -> Option<Vec<(&'a Part, &'a Part)>> {
    let describe = |t: &'a Tensor| {
        (&t.shape, t.dtype, &t.layout, t.quantization, t.parts.len(), t.members.len())
    };
    (describe(a) == describe(b)).then_some(())?;
    let mut parts = Vec::new();
    for part in &a.parts {
        let other = b
            .part(part.role())
            .ok()
            .filter(|other| (other.dtype, other.len) == (part.dtype, part.len))?;
        parts.push((part, other));
    }
    for members in a.members.iter().zip(&b.members) {
        parts.extend(paired_parts(members)?);
    }
    Some(parts)
}

fn same_bytes(pairs: &[Pair], workers: &Workers) -> Result<Vec<bool>> {
    let parts = Vec::from_iter(pairs.iter().map(|&pair| paired_parts(pair)));
    let same = Vec::from_iter(parts.iter().map(|parts| AtomicBool::new(parts.is_some())));
    let indexed = parts.iter().enumerate();
    let parts =
        indexed.flat_map(|(index, parts)| parts.iter().flatten().map(move |&(a, b)| (index, a, b)));
    let total = parts.clone().map(|(_, a, _)| a.len).fold(0, u64::saturating_add);
    let mut meter = workers.meter(total).reading(parts.clone().map(|(_, a, b)| (a.len, [a, b])));
    let jobs = parts.flat_map(|(index, a, b)| {
        // A digest is taken in order, so its part is one job.
        let step = if hasher(a).or(hasher(b)).is_some() { a.len } else { BYTES_PER_JOB };
        let starts = (0..a.len).step_by(step as usize);
        starts.map(move |start| (index, a, b, start..a.len.min(start.saturating_add(step))))
    });
    workers.in_order(
        jobs,
        |(index, a, b, range): (usize, _, _, Range<u64>), _| {
            compare([a, b], range.clone(), &same[index])
                .map_err(|error| error.in_tensor(pairs[index].0.name()))?;
            Ok(range.end - range.start)
        },
        |len, _| meter.advance(len),
    )?;
    Ok(same.into_iter().map(AtomicBool::into_inner).collect())
}

/// How to hash a part while it is compared, which spares reading it again for its digest.
fn hasher(part: &Part) -> Option<DigestAlgorithm> {
    let is_read_as_stored = part.len > 0 && part.encoded().is_none() && digests::is_local(part);
    part.stated_algorithm().filter(|_| is_read_as_stored)
}

/// Clears `is_same` if the two differ in `range`, which is all of any that has a [`hasher`].
fn compare(parts: [&Part; 2], range: Range<u64>, is_same: &AtomicBool) -> Result<()> {
    let mut hashers = parts.map(|part| hasher(part).map(DigestAlgorithm::hasher));
    // A compressed part decodes a whole frame for any read.
    let stride = BYTES_PER_READ.max(parts[0].granule()).max(parts[1].granule());
    for start in range.clone().step_by(stride) {
        if !is_same.load(Ordering::Relaxed) && hashers.iter().all(Option::is_none) {
            break;
        }
        let len = (range.end - start).min(stride as u64) as usize;
        let mut read = [Scratch::new(len), Scratch::new(len)];
        for ((part, hasher), bytes) in parts.iter().zip(&mut hashers).zip(&mut read) {
            part.read_at(start, bytes.bytes())?;
            hasher.iter_mut().for_each(|hasher| hasher.update(bytes.bytes()));
        }
        let [left, right] = &mut read;
        is_same.fetch_and(left.bytes() == right.bytes(), Ordering::Relaxed);
    }
    let mut hashed = parts.into_iter().zip(hashers);
    hashed
        .try_for_each(|(part, hasher)| hasher.map_or(Ok(()), |it| part.check_digest(&it.finish())))
}

fn error_sums(pairs: &[Pair], workers: &Workers) -> Result<Vec<ErrorSums>> {
    let values = pairs.iter().map(|(a, b)| Ok((Values::of(a)?, Values::of(b)?)));
    let values: Vec<_> = values.collect::<Result<_>>()?;
    let path = SimdPath::current()?;
    let mut totals = vec![ErrorSums::default(); pairs.len()];
    workers.over_spans(
        &Vec::from_iter(pairs.iter().map(|pair| pair.0)),
        |index, span| {
            let ((a, b), (a_values, b_values)) = (pairs[index], &values[index]);
            let mut sums = ErrorSums::default();
            for (start, len) in pieces(span) {
                if Exact::is_needed(a) || Exact::is_needed(b) {
                    let left = Exact::read(a, a_values, start, len)?;
                    let right = Exact::read(b, b_values, start, len)?;
                    left.into_iter().zip(right).for_each(|(a, b)| sums.add_exact(a, b));
                } else {
                    let (mut left, mut right) =
                        (Scratch::for_floats(len), Scratch::for_floats(len));
                    a_values.read(start, left.floats())?;
                    b_values.read(start, right.floats())?;
                    sums.add(path, left.floats(), right.floats());
                }
            }
            Ok(sums)
        },
        |index, _, sums| totals[index].merge(sums),
    )?;
    Ok(totals)
}
