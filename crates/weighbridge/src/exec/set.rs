//! Writing several outputs side by side, whose tensors are forms of the same originals.
//!
//! A job reads one span of an original, encodes it once for each type that any output wants, and
//! measures the loss. Its bytes come from the outputs' own lazy parts, so each file is the one that
//! its script alone would give.

use std::fs::File;
use std::io::{self, BufWriter, Read, Write};
use std::ops::Range;

use super::staging::Staging;
use super::workers::CHUNKS_PER_THREAD;
use super::{Publishing, Staged, Workers};
use crate::codec::{self, Squares};
use crate::error::{Error, Result};
use crate::fit::Output;
use crate::format::Step;
use crate::io::fault::{self, Operation};
use crate::model::{Hasher, Part, Tensor, Type};
use crate::ops::Original;
use crate::store::Destination;

/// About this many values make a job. It is fixed, so that the sums are the same at any budget.
const SPAN: u64 = 128 << 10;
/// A longer row is cut, as it cannot be weighted anyway.
const LONGEST_WHOLE_ROW: u64 = 1 << 20;
/// A span of the original, and what the operations hold while they run.
const SCRATCH_PER_THREAD: u64 = 2 << 20;

/// One output of a set: a GGUF, split or not.
pub(crate) struct Member<'a> {
    pub(crate) destination: &'a Destination,
    pub(crate) outputs: &'a [Output],
    /// One for each original, in their order.
    pub(crate) tensors: &'a [Tensor],
}

/// Writes `members` out of sight. Each comes back with the relative error of each of its tensors.
pub(crate) fn stage_set<'a>(
    originals: &[Original],
    members: &[Member<'a>],
    publishing: Publishing,
    workers: &Workers,
) -> Result<Vec<(Staged<'a>, Vec<f64>)>> {
    let outputs = members.iter().flat_map(|member| member.outputs);
    let total = outputs.map(|output| output.script.len()).fold(0, u64::saturating_add);
    let lanes = members.iter().map(|member| {
        let lane = Lane::new(member, publishing);
        let lane = lane.and_then(|lane| lane.staging.check_space(total).map(|()| lane));
        lane.map_err(|error| error.in_file(member.destination))
    });
    let mut lanes = lanes.collect::<Result<Vec<_>>>()?;
    let groups =
        originals.iter().enumerate().map(|(at, original)| Group::new(original, members, at));
    let groups = groups.collect::<Result<Vec<_>>>()?;

    let largest = groups.iter().map(Group::job_len).max().unwrap_or(0);
    let affordable = workers.budget() / (SCRATCH_PER_THREAD + CHUNKS_PER_THREAD as u64 * largest);
    let threads = workers.thread_count().min(affordable.clamp(1, 1024) as usize);
    let tensors = members.iter().flat_map(|member| member.tensors);
    let stages = groups.iter().map(|group| {
        let lens = group.form_of_member.iter().map(|&form| group.forms[form].len);
        (lens.fold(0, u64::saturating_add), group.original.tensor.parts())
    });
    let meter = workers.meter(tensors.map(Tensor::byte_len).fold(0, u64::saturating_add));
    let mut meter = meter.reading(stages);
    let mut tallies = Vec::new();
    workers.clone().threads(threads).in_order(
        groups.iter().flat_map(|group| group.spans().map(move |span| (group, span))),
        |(group, span), buffer| {
            let losses = group.produce(&span, buffer);
            Ok((group, span, losses.map_err(|e| e.in_tensor(group.original.tensor.name()))?))
        },
        |(group, span, losses), buffer| {
            let chunks = Vec::from_iter(group.chunks(&span, buffer));
            if span.start == 0 {
                tallies = Vec::from_iter(group.forms.iter().map(|form| Tally::new(form)));
                lanes.iter_mut().try_for_each(Lane::reach_next_part)?;
            }
            for ((tally, chunk), loss) in tallies.iter_mut().zip(&chunks).zip(losses) {
                tally.loss.add(loss);
                tally.hasher.iter_mut().for_each(|hasher| hasher.update(chunk));
            }
            for (lane, &form) in lanes.iter_mut().zip(&group.form_of_member) {
                lane.write(chunks[form])?;
                meter.advance(chunks[form].len() as u64)?;
            }
            if span.end == group.original.tensor.elements() {
                for (tally, form) in tallies.iter_mut().zip(&group.forms) {
                    tally.hasher.take().map_or(Ok(()), |all| form.check_digest(&all.finish()))?;
                }
                for (lane, &form) in lanes.iter_mut().zip(&group.form_of_member) {
                    lane.errors.push(tallies[form].loss.relative_error());
                }
            }
            Ok(())
        },
    )?;
    lanes.into_iter().map(Lane::finish).collect()
}

/// An original, and the distinct forms that the members give it.
struct Group<'a> {
    original: &'a Original,
    forms: Vec<&'a Part>,
    form_of_member: Vec<usize>,
}

impl<'a> Group<'a> {
    fn new(original: &'a Original, members: &[Member<'a>], position: usize) -> Result<Self> {
        let mut group = Self { original, forms: Vec::new(), form_of_member: Vec::new() };
        for member in members {
            let part = member.tensors[position].data()?;
            let is_same =
                |form: &&Part| (form.dtype, form.identity()) == (part.dtype, part.identity());
            let known = group.forms.iter().position(is_same);
            group.form_of_member.push(known.unwrap_or(group.forms.len()));
            group.forms.extend(known.is_none().then_some(part));
        }
        Ok(group)
    }

    fn span_len(&self) -> u64 {
        match self.original.tensor.row_len() {
            row @ 1..=LONGEST_WHOLE_ROW => codec::whole_batches((SPAN / row) as usize) as u64 * row,
            _ => SPAN,
        }
    }

    /// Even an empty tensor has one.
    fn spans(&self) -> impl Iterator<Item = Range<u64>> + use<> {
        let (len, step) = (self.original.tensor.elements(), self.span_len());
        let starts = (0..len.max(1)).step_by(step as usize);
        starts.map(move |start| start..len.min(start.saturating_add(step)))
    }

    /// The bytes of `part` that hold the values of `span`.
    fn bytes_of(&self, part: &Part, span: &Range<u64>) -> Range<u64> {
        let elements = u128::from(self.original.tensor.elements());
        // A wrapped tensor without values may still have bytes, such as a sparse one's pointers.
        if elements == 0 {
            return 0..part.len;
        }
        let offset = |index: u64| (u128::from(index) * u128::from(part.len) / elements) as u64;
        offset(span.start)..offset(span.end)
    }

    fn chunk_lens(&self, span: &Range<u64>) -> impl Iterator<Item = usize> {
        let ranges = self.forms.iter().map(|form| self.bytes_of(form, span));
        ranges.map(|range| (range.end - range.start) as usize)
    }

    fn job_len(&self) -> u64 {
        self.spans().next().map_or(0, |span| self.chunk_lens(&span).sum::<usize>() as u64)
    }

    /// Each form's bytes in a job's buffer.
    fn chunks<'b>(
        &self,
        span: &Range<u64>,
        mut buffer: &'b [u8],
    ) -> impl Iterator<Item = &'b [u8]> {
        self.chunk_lens(span).filter_map(move |len| buffer.split_off(..len))
    }

    /// Puts the chunks of `span` into `buffer`, and returns what each has lost.
    fn produce(&self, span: &Range<u64>, buffer: &mut Vec<u8>) -> Result<Vec<Squares>> {
        buffer.resize(self.chunk_lens(span).sum::<usize>().max(buffer.len()), 0);
        let tensor = &self.original.tensor;
        let stored = tensor.data().ok().filter(|_| tensor.is_plain());
        let mut work = || {
            let mut rest = &mut buffer[..];
            for (form, len) in self.forms.iter().zip(self.chunk_lens(span)) {
                let (chunk, later) = rest.split_at_mut(len);
                form.read_checked(self.bytes_of(form, span).start, chunk)?;
                rest = later;
            }
            // Codes that are only carried, as integers or as bytes, lose nothing.
            let is_changed = |dtype: Type| {
                (dtype.is_float() || dtype.is_quantized())
                    && stored.is_none_or(|part| part.dtype != dtype)
                    && !span.is_empty()
            };
            let dtypes = || self.forms.iter().map(|form| form.dtype);
            let chunks = dtypes().zip(self.chunks(span, buffer));
            let changed = Vec::from_iter(chunks.filter(|&(dtype, _)| is_changed(dtype)));
            let mut losses = self.original.losses(span.clone(), &changed)?.into_iter();
            let loss = |dtype| if is_changed(dtype) { losses.next() } else { None };
            Ok(dtypes().map(loss).map(Option::unwrap_or_default).collect())
        };
        match stored {
            Some(part) => part.holding(self.bytes_of(part, span), work),
            None => work(),
        }
    }
}

/// What is summed over a form as it goes by.
struct Tally {
    loss: Squares,
    /// For a copied part that states a digest.
    hasher: Option<Hasher>,
}

impl Tally {
    fn new(form: &Part) -> Self {
        let algorithm = form.stated_algorithm();
        Self { loss: Squares::default(), hasher: algorithm.map(|algorithm| algorithm.hasher()) }
    }
}

/// How far one member's files have been written.
struct Lane<'a> {
    destination: &'a Destination,
    outputs: &'a [Output],
    /// The files not yet begun, the next one last.
    waiting: Vec<&'a Output>,
    steps: std::slice::Iter<'a, Step>,
    file: Option<BufWriter<File>>,
    staging: Staging,
    errors: Vec<f64>,
}

impl<'a> Lane<'a> {
    fn new(member: &Member<'a>, publishing: Publishing) -> Result<Self> {
        let &Member { destination, outputs, .. } = member;
        // The parts of a split file are numbered in the order of their tensors.
        let mut waiting = Vec::from_iter(outputs);
        waiting.sort_by(|a, b| b.name.cmp(&a.name));
        let staging = Staging::create(&destination.folder, publishing)?;
        let (steps, errors) = ([].iter(), Vec::new());
        Ok(Self { destination, outputs, waiting, steps, file: None, staging, errors })
    }

    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.with_file(|file| file.write_all(bytes))
    }

    fn with_file(
        &mut self,
        act: impl FnOnce(&mut BufWriter<File>) -> io::Result<()>,
    ) -> Result<()> {
        let done =
            fault::before(Operation::Write).and_then(|()| self.file.as_mut().map_or(Ok(()), act));
        done.map_err(|error| Error::from(error).in_file(self.destination))
    }

    /// Writes headers and padding up to the next tensor's bytes, or to the end of the last file.
    fn reach_next_part(&mut self) -> Result<()> {
        loop {
            match self.steps.next() {
                Some(Step::Part(_)) => return Ok(()),
                Some(Step::Bytes(bytes)) => self.write(bytes)?,
                Some(&Step::Zeros(len)) => {
                    self.with_file(|file| io::copy(&mut io::repeat(0).take(len), file).map(drop))?;
                }
                Some(_) => unreachable!("a GGUF's script has no other steps"),
                None => {
                    let began = self.next_file();
                    if !began.map_err(|error| error.in_file(self.destination))? {
                        return Ok(());
                    }
                }
            }
        }
    }

    /// Closes the current file, and begins the next if there is one.
    fn next_file(&mut self) -> Result<bool> {
        if let Some(mut file) = self.file.take() {
            file.flush()?;
            self.staging.sync(file.get_ref())?;
        }
        let Some(output) = self.waiting.pop() else { return Ok(false) };
        self.file = Some(BufWriter::new(self.staging.create_file(&output.name)?));
        self.steps = output.script.steps().iter();
        Ok(true)
    }

    fn finish(mut self) -> Result<(Staged<'a>, Vec<f64>)> {
        self.reach_next_part()?;
        let Self { destination, outputs, staging, errors, .. } = self;
        let names = Output::names(outputs);
        let sizes = outputs.iter().map(|output| output.script.len()).collect();
        Ok((Staged { destination, names, staging, sizes }, errors))
    }
}
