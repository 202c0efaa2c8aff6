//! Sparse layouts. One pass checks every index and finds where each listed element belongs; no
//! value is given out before that pass has succeeded.

use std::ops::Range;
use std::sync::Arc;

use super::Elements;
use super::table::{Placement, Table, TableBuilder};
use crate::error::{Error, Result};
use crate::io::Cached;
use crate::model::{Layout, Part, Tensor, Type};

const INDICES_A_READ: u64 = 8 << 10;

pub(super) fn index_fault(rule: &'static str, problem: &str) -> Error {
    Error::malformed(rule, format!("its indices are corrupt: {problem}"))
}

/// The elements that a sparse tensor lists, in row-major order.
#[derive(Clone)]
pub(crate) struct Listing {
    tensor: Arc<Tensor>,
    table: Arc<Cached<Table>>,
    len: u64,
}

impl Listing {
    pub(crate) fn of(tensor: &Tensor) -> Result<Self> {
        let len = tensor.listed_count()?;
        Ok(Self { tensor: Arc::new(tensor.clone()), table: Arc::default(), len })
    }

    /// Checks all index parts.
    pub(crate) fn check(&self) -> Result<()> {
        self.table().map(drop)
    }

    /// The listed values.
    pub(crate) fn values(&self) -> Result<Elements> {
        let listing = self.clone();
        Ok(self.stored()?.rearranged(self.len, move |start, count| {
            let entries = listing.table()?.entries(start, count)?;
            Ok(entries.iter().map(|&[_, number]| number).collect())
        }))
    }

    /// Their coordinates as `u64`, one whole axis after another.
    pub(crate) fn coordinates_by_axis(&self) -> Elements {
        let (listing, rank) = (self.clone(), self.tensor.shape.len() as u64);
        Elements::from_fn(Type::U64, self.len * rank, move |mut start, mut cells| {
            let (table, shape) = (listing.table()?, &listing.tensor.shape);
            while !cells.is_empty() {
                let (axis, first) = ((start / listing.len) as usize, start % listing.len);
                let count = (listing.len - first).min(cells.len() as u64 / 8) as usize;
                let (run, rest) = cells.split_at_mut(count * 8);
                let stride: u64 = shape[axis + 1..].iter().product();
                for (cell, [position, _]) in run.chunks_mut(8).zip(table.entries(first, count)?) {
                    cell.copy_from_slice(&(position / stride % shape[axis]).to_le_bytes());
                }
                (start, cells) = (start + count as u64, rest);
            }
            Ok(())
        })
    }

    pub(super) fn into_dense(self) -> Result<Elements> {
        let (dtype, stored) = (self.tensor.dtype, self.stored()?);
        if dtype == Type::F8_E8M0 || dtype.is_opaque() {
            let message = format!("type {dtype} has no known zero for the unlisted elements");
            return Err(Error::unsupported("layout.decoder", message));
        }
        let dense = Elements::from_fn(dtype, self.tensor.elements(), move |start, cells| {
            let (table, end) = (self.table()?, start + (cells.len() / stored.width()) as u64);
            let (first, last) = (table.count_before(start)?, table.count_before(end)?);
            let entries = table.entries(first, (last - first) as usize)?;
            let wanted = entries.iter().map(|&[at, number]| (number, (at - start) as usize));
            stored.gather(wanted.collect(), cells)
        });
        Ok(Elements { is_sparse: true, ..dense })
    }

    fn stored(&self) -> Result<Elements> {
        Elements::stored(self.tensor.part(Part::VALUES)?, self.len)
    }

    fn table(&self) -> Result<Arc<Table>> {
        let build = || {
            let mut walk = Walk { tensor: &self.tensor, table: TableBuilder::default(), listed: 0 };
            match &self.tensor.layout {
                Layout::Csr => walk.compressed(0, 1)?,
                Layout::Csc => walk.compressed(1, 0)?,
                Layout::Csf { axes } => walk.tree(axes)?,
                Layout::CooByEntry { sorted } => walk.tuples(self.len, true, *sorted)?,
                _ => walk.tuples(self.len, false, false)?,
            }
            let table = walk.table.finish()?;
            let bytes = table.held_bytes();
            Ok((table, bytes))
        };
        self.table.get(0, build).map_err(|error| error.in_tensor(&self.tensor.name))
    }
}

/// Visits the listed elements in stored order.
struct Walk<'a> {
    tensor: &'a Tensor,
    table: TableBuilder,
    listed: u64,
}

/// One level of a tree: each parent owns a run of rising indices along `axis`.
struct Level {
    axis: usize,
    pointers: Indices,
    indices: Indices,
}

impl Walk<'_> {
    /// What `index` along `axis` adds to a row-major position.
    fn term(&self, axis: usize, index: u64) -> Result<u64> {
        let shape = &self.tensor.shape;
        if index >= shape[axis] {
            let problem = format!("{index} is outside axis {axis} of {shape:?}");
            return Err(index_fault("index.range", &problem));
        }
        Ok(index * shape[axis + 1..].iter().map(|&len| len.max(1)).product::<u64>())
    }

    fn list(&mut self, position: u64) -> Result<()> {
        let entry: Placement = [position, self.listed];
        self.listed += 1;
        self.table.push(entry)
    }

    fn tuples(&mut self, count: u64, by_entry: bool, sorted: bool) -> Result<()> {
        let (coords, rank) = (self.tensor.part(Part::COORDS)?, self.tensor.shape.len());
        let of_axis = |axis| Indices::within(coords, axis * count..(axis + 1) * count);
        let mut readers = match by_entry {
            true => vec![Indices::of(coords)?],
            false => (0..rank as u64).map(of_axis).collect::<Result<_>>()?,
        };
        let mut last = 0;
        for _ in 0..count {
            let term = |axis| self.term(axis, readers[if by_entry { 0 } else { axis }].next()?);
            let position = (0..rank).map(term).sum::<Result<u64>>()?;
            if sorted && position < last {
                return Err(index_fault("index.order", "they claim to be sorted and are not"));
            }
            last = position;
            self.list(position)?;
        }
        Ok(())
    }

    fn level(&self, axis: usize, [pointers, indices]: [&str; 2]) -> Result<Level> {
        let pointers = Indices::pointers(self.tensor.part(pointers)?)?;
        Ok(Level { axis, pointers, indices: Indices::of(self.tensor.part(indices)?)? })
    }

    fn compressed(&mut self, outer: usize, inner: usize) -> Result<()> {
        let mut levels = [self.level(inner, [Part::POINTERS, Part::INDICES])?];
        for line in 0..self.tensor.shape[outer] {
            self.descend(&mut levels, self.term(outer, line)?)?;
        }
        levels[0].pointers.expect_end(levels[0].indices.len())
    }

    fn tree(&mut self, axes: &[u32]) -> Result<()> {
        let levels = axes.iter().enumerate().map(|(level, &axis)| {
            self.level(axis as usize, Layout::level_roles(level).each_ref().map(String::as_str))
        });
        let mut levels = levels.collect::<Result<Vec<_>>>()?;
        self.descend(&mut levels, 0)?;
        levels.iter().try_for_each(|level| level.pointers.expect_end(level.indices.len()))
    }

    fn descend(&mut self, levels: &mut [Level], position: u64) -> Result<()> {
        let Some((level, below)) = levels.split_first_mut() else { return self.list(position) };
        let mut last = None;
        for _ in 0..level.pointers.next_run(level.indices.len())? {
            let index = level.indices.next()?;
            if last.replace(index) >= Some(index) {
                return Err(index_fault("index.order", "they do not rise within their run"));
            }
            self.descend(below, position + self.term(level.axis, index)?)?;
        }
        Ok(())
    }
}

/// Reads an index part forward.
pub(super) struct Indices {
    stored: Elements,
    unread: Range<u64>,
    buffer: Vec<u8>,
    consumed: usize,
    last: u64,
}

impl Indices {
    pub(super) fn of(part: &Part) -> Result<Self> {
        Self::within(part, 0..part.count())
    }

    pub(super) fn within(part: &Part, unread: Range<u64>) -> Result<Self> {
        let stored = Elements::stored(part, part.count())?;
        Ok(Self { stored, unread, buffer: Vec::new(), consumed: 0, last: 0 })
    }

    /// Takes the leading zero of a part of pointers.
    pub(super) fn pointers(part: &Part) -> Result<Self> {
        let mut pointers = Self::of(part)?;
        match pointers.next()? {
            0 => Ok(pointers),
            _ => Err(index_fault("index.pointers", "the first pointer is not 0")),
        }
    }

    pub(super) fn len(&self) -> u64 {
        self.stored.len
    }

    pub(super) fn next(&mut self) -> Result<u64> {
        let width = if self.stored.dtype == Type::U32 { 4 } else { 8 };
        if self.consumed == self.buffer.len() {
            let count = self.unread.end.saturating_sub(self.unread.start).clamp(1, INDICES_A_READ);
            self.buffer.resize(count as usize * width, 0);
            self.stored.read(self.unread.start, &mut self.buffer)?;
            self.unread.start += count;
            self.consumed = 0;
        }
        let mut bytes = [0; 8];
        bytes[..width].copy_from_slice(&self.buffer[self.consumed..][..width]);
        self.consumed += width;
        self.last = u64::from_le_bytes(bytes);
        Ok(self.last)
    }

    /// The length of the next run, in an array of `len` entries.
    pub(super) fn next_run(&mut self, len: u64) -> Result<u64> {
        let (start, end) = (self.last, self.next()?);
        if end < start || end > len {
            return Err(index_fault("index.pointers", "a pointer falls, or passes the end"));
        }
        Ok(end - start)
    }

    pub(super) fn expect_end(&self, len: u64) -> Result<()> {
        match self.last == len {
            true => Ok(()),
            false => Err(index_fault("index.pointers", "the last pointer stops short of the end")),
        }
    }
}
