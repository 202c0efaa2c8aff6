//! Producing several forms of one tensor side by side.
//!
//! A job reads one span of the original, encodes it once for each type that is wanted, and measures
//! the loss. The encoders are those of the forms' own parts, so the bytes are the same.

use std::ops::Range;

use crate::codec::{self, Squares};
use crate::decode::LONGEST_WEIGHTED_ROW;
use crate::error::Result;
use crate::format::Step;
use crate::io::Scratch;
use crate::model::Part;
use crate::ops::{Original, Variant};
use crate::quant::runtime::Packed;

/// About this many values make a job. It is fixed, so that the sums are the same at any budget.
const SPAN: u64 = 128 << 10;

pub(super) struct Joint<'a> {
    pub(super) original: &'a Original,
    /// Each with the lanes that take it, and their steps.
    pub(super) forms: Vec<(&'a Variant, Vec<(usize, &'a Step)>)>,
}

impl<'a> Joint<'a> {
    pub(super) fn new(original: &'a Original) -> Self {
        Self { original, forms: Vec::new() }
    }

    /// Has the original's variant of this number produced, for `taker` or only to measure it.
    pub(super) fn add(&mut self, variant: usize, taker: Option<(usize, &'a Step)>) {
        let variant = &self.original.variants[variant];
        match self.forms.iter_mut().find(|form| std::ptr::eq(form.0, variant)) {
            Some((_, takers)) => takers.extend(taker),
            None => self.forms.push((variant, Vec::from_iter(taker))),
        }
    }

    /// The bytes of progress that it stands for, and the parts that it reads.
    pub(super) fn work(&self) -> (u64, &[Part]) {
        let lens = self.forms.iter().map(|(variant, _)| variant.part.len);
        (lens.fold(0, u64::saturating_add), self.original.tensor.parts())
    }

    /// Ranges of values, in whole rows unless those are too long to be weighted. Even an empty
    /// tensor has one.
    pub(super) fn spans(&self) -> impl Iterator<Item = Range<u64>> + use<> {
        let (len, row) = (self.original.tensor.elements(), self.original.tensor.row_len());
        let step = match row {
            1..=LONGEST_WEIGHTED_ROW => codec::whole_batches((SPAN / row) as usize) as u64 * row,
            _ => SPAN,
        };
        let packed = self.forms.iter().filter_map(|(variant, _)| Packed::of(&variant.part));
        let step = packed.map(Packed::slab_len).max().unwrap_or(step);
        let starts = (0..len.max(1)).step_by(step as usize);
        starts.map(move |start| start..len.min(start.saturating_add(step)))
    }

    /// The bytes of each form that hold the values of `span`.
    pub(super) fn ranges(&self, span: &Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let elements = u128::from(self.original.tensor.elements().max(1));
        self.forms.iter().map(move |(variant, _)| {
            let offset =
                |index| (u128::from(index) * u128::from(variant.part.len) / elements) as u64;
            offset(span.start)..offset(span.end)
        })
    }

    /// What one job holds: its chunks, and the values that they are made from.
    pub(super) fn memory(&self) -> (u64, u64) {
        let span = self.spans().next().unwrap_or_default();
        (self.ranges(&span).map(|range| range.end - range.start).sum(), 4 * span.end)
    }

    /// Puts each form's chunk of `span` into `buffer`, one after another, and returns their losses.
    pub(super) fn produce(&self, span: &Range<u64>, buffer: &mut Vec<u8>) -> Result<Vec<Squares>> {
        let lens =
            Vec::from_iter(self.ranges(span).map(|range| (range.end - range.start) as usize));
        buffer.resize(lens.iter().sum::<usize>().max(buffer.len()), 0);
        let mut rest = &mut buffer[..];
        let chunks = lens.iter().filter_map(|&len| rest.split_off_mut(..len));
        let mut chunks = Vec::from_iter(self.forms.iter().map(|form| form.0).zip(chunks));
        for ((variant, chunk), range) in chunks.iter_mut().zip(self.ranges(span)) {
            if !is_encoded(variant) {
                variant.part.read_checked(range.start, chunk)?;
            }
        }
        let mut losses = vec![Squares::default(); chunks.len()];
        let is_encoding = chunks.iter().any(|(variant, _)| is_encoded(variant));
        let values = self.original.values.as_ref();
        let Some(source) = values.filter(|_| is_encoding && !span.is_empty()) else {
            return Ok(losses);
        };

        let mut values = Scratch::for_floats((span.end - span.start) as usize);
        let values = values.floats();
        // A form that is carried as it is stored has read these values already.
        let stored = self.original.tensor.dtype;
        let is_stored = |it: &Variant| !is_encoded(it) && it.part.dtype == stored;
        match chunks.iter().find(|(variant, _)| is_stored(variant) && codec::can_decode(stored)) {
            Some((_, chunk)) => codec::decode(stored, chunk, values)?,
            None => source.read(span.start, values)?,
        }
        for ((variant, chunk), loss) in chunks.iter_mut().zip(&mut losses) {
            if let Some(encoder) = &variant.encoder {
                encoder.encode(span.start, values, chunk)?;
                *loss = self.original.loss((span, values), (variant.part.dtype, chunk))?;
            } else if let Some(packed) = Packed::of(&variant.part) {
                *loss = packed.encode(span.start, values, chunk)?;
            }
        }
        Ok(losses)
    }
}

/// Whether it is made from the original's values, and not read as it is.
fn is_encoded(variant: &Variant) -> bool {
    variant.encoder.is_some() || Packed::of(&variant.part).is_some()
}
