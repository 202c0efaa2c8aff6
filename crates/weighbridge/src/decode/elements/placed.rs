//! Dense layouts: every element has a position in one buffer.

use std::sync::{Arc, OnceLock};

use super::Elements;
use super::sparse::{Indices, index_fault};
use crate::error::{Error, Result};
use crate::model::{Digit, Layout, Order, Part, Tensor};

pub(super) fn ordered(tensor: &Tensor, order: &Order, offset: u64) -> Result<Elements> {
    let (shape, len) = (tensor.shape.clone(), tensor.elements());
    let reach = order.reach(&shape)?;
    let before =
        u128::from(reach.start.unsigned_abs()) * u128::from(super::cell_bits(tensor.dtype)?);
    let first = (u128::from(offset) * 8).saturating_sub(before);
    let stored_len = if *order == Order::RowMajor { len } else { reach.end.abs_diff(reach.start) };
    let stored = Elements::stored_from(tensor.part(Part::DATA)?, tensor.dtype, first, stored_len)?;
    Ok(match *order {
        Order::RowMajor => stored,
        Order::Hilbert { bits } => stored.rearranged(len, move |start, count| {
            Ok(positions(&shape, start, count, |index| hilbert_position(index, bits)))
        }),
        _ => {
            let digits = order.digits(&shape)?;
            stored.rearranged(len, move |start, count| {
                Ok(positions(&shape, start, count, |index| {
                    let terms = digits.iter().zip(index).map(|(digits, &i)| term(digits, i));
                    terms.sum::<i64>().abs_diff(reach.start)
                }))
            })
        }
    })
}

/// The index of the element at `position` in row-major order.
pub(super) fn index_at(shape: &[u64], mut position: u64) -> Vec<u64> {
    let mut index = vec![0; shape.len()];
    for (i, &len) in index.iter_mut().zip(shape).rev() {
        (*i, position) = (position % len, position / len);
    }
    index
}

/// Moves `index` on by one in row-major order.
pub(super) fn advance(index: &mut [u64], shape: &[u64]) {
    for (i, &len) in index.iter_mut().zip(shape).rev() {
        *i += 1;
        if *i < len {
            return;
        }
        *i = 0;
    }
}

fn positions(shape: &[u64], start: u64, count: usize, locate: impl Fn(&[u64]) -> u64) -> Vec<u64> {
    let mut index = index_at(shape, start);
    let next = |_| {
        let position = locate(&index);
        advance(&mut index, shape);
        position
    };
    (0..count).map(next).collect()
}

fn term(digits: &[Digit], mut index: u64) -> i64 {
    let mut sum = 0;
    for &Digit { unit, stride, .. } in digits {
        let (digit, rest) = if unit == 1 { (index, 0) } else { (index / unit, index % unit) };
        sum += digit as i64 * stride;
        index = rest;
    }
    sum
}

/// J. Skilling, "Programming the Hilbert curve" (2004). The rank is below 64.
fn hilbert_position(index: &[u64], bits: u32) -> u64 {
    let mut axes = [0; 64];
    let axes = &mut axes[..index.len()];
    axes.copy_from_slice(index);
    for level in (1..bits).rev() {
        let low = (1 << level) - 1;
        for axis in 0..axes.len() {
            if axes[axis] >> level & 1 == 1 {
                axes[0] ^= low;
            } else {
                let differing = (axes[0] ^ axes[axis]) & low;
                axes[0] ^= differing;
                axes[axis] ^= differing;
            }
        }
    }
    let interleaved = (0..bits).rev().flat_map(|level| axes.iter().map(move |i| i >> level & 1));
    // The inverse Gray code: each bit is the parity of those down to it.
    interleaved.fold(0, |position, bit| position << 1 | (position & 1 ^ bit))
}

pub(super) fn paged(tensor: &Tensor) -> Result<Elements> {
    let pages = Pages::of(tensor)?;
    if !pages.has_dense_view() {
        let message = "its sequences end inside pages, and their lengths are not stored";
        return Err(Error::unsupported("layout.paged", message));
    }
    let (pool, token_len) = (tensor.part(Part::DATA)?, tensor.shape[1] * tensor.shape[2]);
    let pool = Elements::stored(pool, pool.count())?;
    Ok(pool.rearranged(tensor.elements(), move |start, count| {
        let first = start / token_len;
        let slots = pages.slots(first, (start + count as u64 - 1) / token_len + 1)?;
        let position = |i| slots[(i / token_len - first) as usize] * token_len + i % token_len;
        Ok((start..start + count as u64).map(position).collect())
    }))
}

/// The block table of a paged tensor.
pub(crate) struct Pages {
    tensor: Arc<Tensor>,
    page_size: u64,
    pages: u64,
    checked: OnceLock<()>,
}

impl Pages {
    pub(crate) fn of(tensor: &Tensor) -> Result<Self> {
        let Layout::Paged { page_size, pages } = tensor.layout else {
            return Err(Error::invalid("it has no pages"));
        };
        let tensor = Arc::new(tensor.clone());
        Ok(Self { tensor, page_size: page_size.into(), pages, checked: OnceLock::new() })
    }

    fn has_dense_view(&self) -> bool {
        let count = |role| self.tensor.part(role).map_or(0, Part::count);
        let room = count(Part::INDICES).saturating_mul(self.page_size);
        count(Part::POINTERS) == 2 || self.tensor.shape[0] == room
    }

    /// Checks the table and the pointers into it.
    pub(crate) fn check(&self) -> Result<()> {
        let check = || {
            let mut table = Indices::of(self.tensor.part(Part::INDICES)?)?;
            let mut pointers = Indices::pointers(self.tensor.part(Part::POINTERS)?)?;
            for _ in 1..pointers.len() {
                for _ in 0..pointers.next_run(table.len())? {
                    if table.next()? >= self.pages {
                        return Err(index_fault("index.range", "a page is outside the pool"));
                    }
                }
            }
            pointers.expect_end(table.len())
        };
        check().map_err(|error| error.in_tensor(&self.tensor.name))
    }

    /// Where tokens `first..end` are in the pool.
    pub(crate) fn slots(&self, first: u64, end: u64) -> Result<Vec<u64>> {
        if self.checked.get().is_none() {
            self.check()?;
            self.checked.get_or_init(|| ());
        }
        let entries = first / self.page_size..end.div_ceil(self.page_size);
        let mut table = Indices::within(self.tensor.part(Part::INDICES)?, entries.clone())?;
        let pages = entries.clone().map(|_| table.next()).collect::<Result<Vec<_>>>()?;
        let page = |token: u64| pages[(token / self.page_size - entries.start) as usize];
        Ok((first..end)
            .map(|token| page(token) * self.page_size + token % self.page_size)
            .collect())
    }
}
