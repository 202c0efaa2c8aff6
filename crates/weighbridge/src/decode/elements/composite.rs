//! Merging the members of a partition or an overlay, in the composite's own type.

use super::Elements;
use super::placed::{advance, index_at};
use crate::codec;
use crate::decode::{Encoder, NonFinite, Values};
use crate::error::{Error, Result};
use crate::io::Scratch;
use crate::model::{Class, Combine, Layout, Tensor, Type};

struct Member {
    elements: Elements,
    origin: Vec<u64>,
    shape: Vec<u64>,
    /// What it does to the cells under it. A partition's member or a base just fills them.
    combine: Option<Combine>,
}

pub(super) fn merged(tensor: &Tensor) -> Result<Elements> {
    let width = super::cell_bits(tensor.dtype)?.div_ceil(8) as usize;
    let mut members = Vec::new();
    for (index, (member, origin)) in tensor.members.iter().zip(tensor.layout.origins()).enumerate()
    {
        let combine = match tensor.layout {
            Layout::Overlay { combine, .. } if index > 0 => Some(combine),
            _ => None,
        };
        let elements = member_elements(member, tensor.dtype, combine)?;
        let (origin, shape) = (origin.clone(), member.shape.clone());
        members.push(Member { elements, origin, shape, combine });
    }
    members.retain(|member| member.elements.len > 0);
    let (name, shape) = (tensor.name.clone(), tensor.shape.clone());
    Ok(Elements::from_fn(tensor.dtype, tensor.elements(), move |start, cells| {
        let last = index_at(&shape, start + (cells.len() / width) as u64 - 1);
        let first = index_at(&shape, start);
        members
            .iter()
            .try_for_each(|member| member.apply(&shape, start, [&first, &last], cells))
            .map_err(|error| error.in_tensor(&name))
    }))
}

fn member_elements(member: &Tensor, dtype: Type, combine: Option<Combine>) -> Result<Elements> {
    let unsupported = |problem: String| Err(Error::unsupported("composite.merge", problem));
    let rounds = dtype.is_float() && codec::can_encode(dtype) && dtype != Type::F8_E8M0;
    if combine == Some(Combine::Add) && !rounds && !dtype.is_integer() {
        return unsupported(format!("cannot add corrections of type {dtype}"));
    }
    match member.quantization {
        None => Elements::unbounded(member),
        Some(_) if !rounds => unsupported(format!("cannot dequantize a member to type {dtype}")),
        Some(_) if member.layout.is_sparse() && combine == Some(Combine::Replace) => {
            unsupported("cannot replace elements by a quantized sparse correction".into())
        }
        Some(_) => {
            let rounded =
                Encoder::new(member, dtype, NonFinite::Carry)?.part(Values::of(member)?)?;
            Elements::of(&member.with_data(rounded))
        }
    }
}

impl Member {
    /// How many of its elements come before `index` of the composite, and whether one is there.
    fn count_before(&self, index: &[u64]) -> (u64, bool) {
        let (mut count, mut inner) = (0, self.elements.len);
        for ((&i, &origin), &len) in index.iter().zip(&self.origin).zip(&self.shape) {
            inner /= len;
            count += i.saturating_sub(origin).min(len) * inner;
            if !(origin..origin + len).contains(&i) {
                return (count, false);
            }
        }
        (count, true)
    }

    /// Works on `cells`, which hold the composite from position `start` on: indices `first` to
    /// `last`. The member's share of a row-major range is itself one such range.
    fn apply(
        &self,
        shape: &[u64],
        start: u64,
        [first, last]: [&[u64]; 2],
        cells: &mut [u8],
    ) -> Result<()> {
        let ((from, _), (to, has_last)) = (self.count_before(first), self.count_before(last));
        let (count, width) = ((to + u64::from(has_last) - from) as usize, self.elements.width());
        if count == 0 {
            return Ok(());
        }
        let mut index = index_at(&self.shape, from);
        let offset = |_| {
            let axes = index.iter().zip(&self.origin).zip(shape);
            let position = axes.fold(0, |sum, ((i, origin), len)| sum * len + origin + i);
            advance(&mut index, &self.shape);
            (position - start) as usize * width
        };
        let offsets: Vec<_> = (0..count).map(offset).collect();
        let mut scratch = Scratch::new(count * width);
        let share = scratch.bytes();
        if self.combine.is_some() {
            for (cell, &at) in share.chunks_exact_mut(width).zip(&offsets) {
                cell.copy_from_slice(&cells[at..][..width]);
            }
        }
        match self.combine {
            None => self.elements.read(from, share)?,
            Some(Combine::Replace) => self.elements.read_over(from, share)?,
            Some(Combine::Add) => {
                let mut addends = Scratch::new(share.len());
                self.elements.read(from, addends.bytes())?;
                add(self.elements.dtype, share, addends.bytes(), width)?;
            }
        }
        for (cell, &at) in share.chunks_exact(width).zip(&offsets) {
            cells[at..][..width].copy_from_slice(cell);
        }
        Ok(())
    }
}

fn add(dtype: Type, sums: &mut [u8], addends: &[u8], width: usize) -> Result<()> {
    if dtype == Type::F64 {
        for (sum, &addend) in sums.as_chunks_mut().0.iter_mut().zip(addends.as_chunks().0) {
            *sum = (f64::from_le_bytes(*sum) + f64::from_le_bytes(addend)).to_le_bytes();
        }
    } else if dtype.class() == Class::Float {
        let [mut left, mut right] = [(); 2].map(|()| Scratch::for_floats(sums.len() / width));
        codec::decode(dtype, sums, left.floats())?;
        codec::decode(dtype, addends, right.floats())?;
        left.floats().iter_mut().zip(right.floats()).for_each(|(sum, addend)| *sum += *addend);
        codec::encode(dtype, left.floats(), sums)?;
    } else {
        let mask = (1_i128 << dtype.bits().unwrap_or(64)) - 1;
        for (sum, addend) in sums.chunks_exact_mut(width).zip(addends.chunks_exact(width)) {
            let exact = Elements::integer(dtype, sum) + Elements::integer(dtype, addend);
            sum.copy_from_slice(&(exact & mask).to_le_bytes()[..width]);
            if Elements::integer(dtype, sum) != exact {
                let message = format!("a correction gives {exact}, which is outside type {dtype}");
                return Err(Error::unsupported("composite.overflow", message));
            }
        }
    }
    Ok(())
}
