//! Where the listed elements of a sparse tensor belong, sorted by position.
//!
//! A large table is sorted in runs and kept in a temporary file. Tables live in the cache,
//! so memory grows neither with one tensor nor with their number.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;

use super::sparse::index_fault;
use crate::error::Result;
use crate::io::Source;

/// A row-major position, and the number of the stored value that belongs there.
pub(super) type Placement = [u64; 2];

const PLACEMENT_LEN: u64 = size_of::<Placement>() as u64;
/// Tests take the path through a file with small tensors.
const RUN_LEN: usize = if cfg!(test) { 64 } else { 512 << 10 };
const LARGEST_IN_MEMORY: usize = RUN_LEN / 16;
/// Entries buffered for all runs of a merge together.
const MERGE_BUFFER: u64 = RUN_LEN as u64;

pub(super) struct Table(Source);

impl Table {
    fn in_file(file: BufWriter<File>) -> Result<Self> {
        let file = file.into_inner().map_err(|error| error.into_error())?;
        Source::from_file(file, Path::new("a temporary file")).map(Self)
    }

    fn len(&self) -> u64 {
        self.0.len() / PLACEMENT_LEN
    }

    /// The memory that it takes. One in a file takes none.
    pub(super) fn held_bytes(&self) -> u64 {
        if self.len() <= LARGEST_IN_MEMORY as u64 { self.0.len() } else { 0 }
    }

    pub(super) fn entries(&self, first: u64, count: usize) -> Result<Vec<Placement>> {
        let mut entries = vec![Placement::default(); count];
        self.0.read_at(first * PLACEMENT_LEN, bytemuck::cast_slice_mut(&mut entries))?;
        Ok(entries)
    }

    /// How many entries lie before `position`.
    pub(super) fn count_before(&self, position: u64) -> Result<u64> {
        let (mut low, mut high) = (0, self.len());
        while low < high {
            let middle = low.midpoint(high);
            if self.entries(middle, 1)?[0][0] < position { low = middle + 1 } else { high = middle }
        }
        Ok(low)
    }
}

#[derive(Default)]
pub(super) struct TableBuilder {
    run: Vec<Placement>,
    earlier_runs: Option<BufWriter<File>>,
    last: Option<u64>,
    is_shuffled: bool,
}

fn expect_distinct(first: Option<u64>, second: u64) -> Result<()> {
    match first == Some(second) {
        true => Err(index_fault("index.duplicate", "an element is listed twice")),
        false => Ok(()),
    }
}

impl TableBuilder {
    pub(super) fn push(&mut self, entry: Placement) -> Result<()> {
        self.is_shuffled |= self.last.replace(entry[0]) >= Some(entry[0]);
        self.run.push(entry);
        if self.run.len() == RUN_LEN {
            self.earlier_runs = Some(self.spill()?);
        }
        Ok(())
    }

    pub(super) fn finish(mut self) -> Result<Table> {
        if self.earlier_runs.is_none() && self.run.len() <= LARGEST_IN_MEMORY {
            self.run.sort_unstable();
            self.run
                .windows(2)
                .try_for_each(|pair| expect_distinct(Some(pair[0][0]), pair[1][0]))?;
            let bytes: Vec<u8> = bytemuck::cast_slice(&self.run).to_vec();
            return Ok(Table(Source::memory("memory", bytes)));
        }
        let runs = Table::in_file(self.spill()?)?;
        if self.is_shuffled { merge(&runs) } else { Ok(runs) }
    }

    fn spill(&mut self) -> Result<BufWriter<File>> {
        let mut file = match self.earlier_runs.take() {
            Some(file) => file,
            None => BufWriter::new(tempfile::tempfile()?),
        };
        self.run.sort_unstable();
        file.write_all(bytemuck::cast_slice(&self.run))?;
        self.run.clear();
        Ok(file)
    }
}

fn merge(runs: &Table) -> Result<Table> {
    let starts = (0..runs.len()).step_by(RUN_LEN);
    let mut cursors: Vec<_> = starts
        .map(|start| (start..runs.len().min(start + RUN_LEN as u64), Vec::new().into_iter()))
        .collect();
    let step = (MERGE_BUFFER / cursors.len() as u64).max(16);
    let run_count = cursors.len();
    let mut next = |run: usize| -> Result<Option<Reverse<(Placement, usize)>>> {
        let (unread, buffered) = &mut cursors[run];
        if buffered.len() == 0 {
            let count = step.min(unread.end - unread.start);
            *buffered = runs.entries(unread.start, count as usize)?.into_iter();
            unread.start += count;
        }
        Ok(buffered.next().map(|entry| Reverse((entry, run))))
    };
    let mut heads = BinaryHeap::new();
    for run in 0..run_count {
        heads.extend(next(run)?);
    }
    let (mut merged, mut last) = (BufWriter::with_capacity(64 << 10, tempfile::tempfile()?), None);
    while let Some(Reverse((entry, run))) = heads.pop() {
        expect_distinct(last.replace(entry[0]), entry[0])?;
        merged.write_all(bytemuck::bytes_of(&entry))?;
        heads.extend(next(run)?);
    }
    Table::in_file(merged)
}
