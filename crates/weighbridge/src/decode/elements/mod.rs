//! A tensor's stored elements in row-major order, whatever its layout, and not yet decoded.
//!
//! Each element is a cell of whole bytes; one narrower than a byte sits in the low bits of its own.
//! Working on cells keeps 64-bit integers and NaN payloads exact.

mod composite;
mod numbers;
mod placed;
mod sparse;
mod table;

use std::sync::Arc;

pub(crate) use placed::Pages;
pub(crate) use sparse::Listing;

use crate::decode::PIECE;
use crate::error::{Error, Result};
use crate::io::Scratch;
use crate::model::{Fill, Layout, Part, Tensor, Type, limits};

/// Wanted cells this many bytes apart or less are fetched by one read.
const LARGEST_GAP: u64 = 2 << 10;
const LARGEST_SPAN: u64 = 512 << 10;

type Produce = dyn Fn(u64, &mut [u8]) -> Result<()> + Send + Sync;

/// A lazy sequence of cells, readable at any position.
#[derive(Clone)]
pub(crate) struct Elements {
    dtype: Type,
    len: u64,
    /// `produce` then leaves the cells that are not listed as they were.
    is_sparse: bool,
    produce: Arc<Produce>,
}

/// The width of `dtype`, if its elements can be told apart without a codec.
fn cell_bits(dtype: Type) -> Result<u32> {
    let is_cell = |&bits: &u32| bits < 8 || (bits <= 128 && bits.is_multiple_of(8));
    dtype.bits().filter(is_cell).ok_or_else(|| {
        Error::unsupported("codec.no_decoder", format!("cannot rearrange elements of type {dtype}"))
    })
}

impl Elements {
    /// `produce(start, cells)` is given any range within `len` of 1 to [`PIECE`] cells.
    pub(crate) fn from_fn(
        dtype: Type,
        len: u64,
        produce: impl Fn(u64, &mut [u8]) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        Self { dtype, len, is_sparse: false, produce: Arc::new(produce) }
    }

    /// The elements of a tensor that has passed [`Tensor::validate`]. Those of a quantized tensor
    /// are its codes.
    pub(crate) fn of(tensor: &Tensor) -> Result<Self> {
        let elements = Self::unbounded(tensor)?;
        if tensor.layout != Layout::RowMajor {
            limits::check_dense_form(tensor).map_err(|error| error.in_tensor(&tensor.name))?;
        }
        Ok(elements)
    }

    /// Without the limit on expansion: for a range that the caller has sized, and for a member of a
    /// composite, which meets the limit as a whole.
    pub(crate) fn unbounded(tensor: &Tensor) -> Result<Self> {
        let elements = match &tensor.layout {
            Layout::RowMajor => Self::stored(tensor.part(Part::DATA)?, tensor.elements()),
            Layout::Placed { order, offset } => placed::ordered(tensor, order, *offset),
            Layout::Paged { .. } => placed::paged(tensor),
            Layout::Partition { .. } | Layout::Overlay { .. } => composite::merged(tensor),
            layout if layout.is_sparse() => Listing::of(tensor).and_then(Listing::into_dense),
            layout => {
                let message = format!("cannot decode layout '{}'", layout.name());
                Err(Error::unsupported("layout.decoder", message))
            }
        };
        elements.map_err(|error| error.in_tensor(&tensor.name))
    }

    /// The first `len` elements of `part`, in storage order.
    pub(crate) fn stored(part: &Part, len: u64) -> Result<Self> {
        Self::stored_from(part, part.dtype, 0, len)
    }

    /// `len` elements of `dtype`, packed from bit `first` of `part` on.
    pub(crate) fn stored_from(part: &Part, dtype: Type, first: u128, len: u64) -> Result<Self> {
        let (bits, part) = (cell_bits(dtype)? as usize, part.clone());
        Ok(Self::from_fn(dtype, len, move |start, cells| {
            let bit = first + u128::from(start) * bits as u128;
            let (offset, skip) = ((bit / 8) as u64, (bit % 8) as usize);
            if bits >= 8 {
                return part.read_checked(offset, cells);
            }
            // One spare byte lets every code be cut from a pair.
            let len = (skip + cells.len() * bits).div_ceil(8);
            let mut scratch = Scratch::new(len + 1);
            let packed = scratch.bytes();
            part.read_checked(offset, &mut packed[..len])?;
            for (cell, bit) in cells.iter_mut().zip((skip..).step_by(bits)) {
                let pair = u16::from_le_bytes([packed[bit / 8], packed[bit / 8 + 1]]);
                *cell = (pair >> (bit % 8)) as u8 & ((1 << bits) - 1);
            }
            Ok(())
        }))
    }

    pub(crate) fn len(&self) -> u64 {
        self.len
    }

    pub(crate) fn dtype(&self) -> Type {
        self.dtype
    }

    /// The bytes in one cell.
    pub(crate) fn width(&self) -> usize {
        self.dtype.bits().map_or(1, |bits| bits.div_ceil(8) as usize)
    }

    /// Fills `cells` from element `start` on.
    pub(crate) fn read(&self, start: u64, cells: &mut [u8]) -> Result<()> {
        if self.is_sparse {
            cells.fill(0);
        }
        self.read_over(start, cells)
    }

    /// Like [`read`](Self::read), but keeps what `cells` holds where a sparse tensor lists nothing.
    fn read_over(&self, start: u64, cells: &mut [u8]) -> Result<()> {
        let (wanted, len) = (cells.len() / self.width(), self.len);
        if start.checked_add(wanted as u64).is_none_or(|end| end > len) {
            return Err(Error::invalid(format!(
                "cannot read {wanted} elements at {start} of {len}"
            )));
        }
        let mut pieces = cells.chunks_mut(PIECE * self.width()).enumerate();
        pieces.try_for_each(|(index, piece)| (self.produce)(start + (index * PIECE) as u64, piece))
    }

    /// For each `(position, slot)`, copies that element to that slot of `cells`. Neighbours share a
    /// read.
    pub(crate) fn gather(&self, mut wanted: Vec<(u64, usize)>, cells: &mut [u8]) -> Result<()> {
        let width = self.width();
        let (gap, span) = (LARGEST_GAP / width as u64, LARGEST_SPAN / width as u64);
        wanted.sort_unstable_by_key(|&(position, _)| position);
        let mut rest = wanted.as_slice();
        while let Some(&(first, _)) = rest.first() {
            let joins =
                |pair: &&[(u64, usize)]| pair[1].0 - pair[0].0 <= gap && pair[1].0 - first < span;
            let (near, far) = rest.split_at(1 + rest.windows(2).take_while(joins).count());
            let mut scratch = Scratch::new((near[near.len() - 1].0 - first + 1) as usize * width);
            let stretch = scratch.bytes();
            self.read(first, stretch)?;
            for &(position, slot) in near {
                let cell = &stretch[(position - first) as usize * width..][..width];
                cells[slot * width..][..width].copy_from_slice(cell);
            }
            rest = far;
        }
        Ok(())
    }

    /// `len` elements, taken from the positions that `locate(start, count)` lists.
    pub(crate) fn rearranged(
        self,
        len: u64,
        locate: impl Fn(u64, usize) -> Result<Vec<u64>> + Send + Sync + 'static,
    ) -> Self {
        Self::from_fn(self.dtype, len, move |start, cells| {
            let positions = locate(start, cells.len() / self.width())?;
            self.gather(positions.into_iter().zip(0..).collect(), cells)
        })
    }

    /// Elements of `dtype`, each made by `change(cell, new_cell)`.
    pub(crate) fn map(
        self,
        dtype: Type,
        change: impl Fn(&[u8], &mut [u8]) -> Result<()> + Send + Sync + 'static,
    ) -> Result<Self> {
        let width = cell_bits(dtype)?.div_ceil(8) as usize;
        Ok(Self::from_fn(dtype, self.len, move |start, cells| {
            let mut old = Scratch::new(cells.len() / width * self.width());
            self.read(start, old.bytes())?;
            let mut pairs =
                old.bytes().chunks_exact(self.width()).zip(cells.chunks_exact_mut(width));
            pairs.try_for_each(|(old, new)| change(old, new))
        }))
    }

    /// The elements packed, with spare bits clear.
    pub(crate) fn into_part(self) -> Result<Part> {
        let len = self.dtype.padded_byte_len(self.len);
        let len = len.ok_or_else(|| Error::over_limit("tensor.overflow", "it is too large"))?;
        Ok(Part::computed(self.dtype, len, self))
    }
}

impl Fill for Elements {
    fn granule(&self) -> usize {
        self.dtype.block().map_or(1, |block| block.bytes)
    }

    fn fill(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        let bits = cell_bits(self.dtype)? as usize;
        let mut start = (u128::from(offset) * 8 / bits as u128) as u64;
        if bits >= 8 {
            return self.read(start, out);
        }
        for piece in out.chunks_mut(PIECE * bits / 8) {
            let mut cells =
                Scratch::new((self.len - start).min((piece.len() * 8 / bits) as u64) as usize);
            self.read(start, cells.bytes())?;
            start += cells.bytes().len() as u64;
            for (packed, codes) in piece.chunks_mut(bits).zip(cells.bytes().chunks(8)) {
                let word = codes.iter().rev().fold(0, |word, &code| word << bits | u64::from(code));
                packed.copy_from_slice(&word.to_le_bytes()[..packed.len()]);
            }
        }
        Ok(())
    }
}
