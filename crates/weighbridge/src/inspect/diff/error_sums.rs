//! Summing up how far two runs of values lie apart.

use super::ChangeSize;
use crate::codec::{Distance, SimdPath, is_trusted};
use crate::decode::Values;
use crate::error::Result;
use crate::model::{Tensor, Type};

/// This many values are summed in `f32` before the sums move to `f64`.
const RUN: usize = 4096;

#[derive(Clone, Copy, Default)]
pub(super) struct ErrorSums {
    differing: u64,
    max_error: f64,
    squared_error: f64,
    squared_norm: f64,
}

impl ErrorSums {
    pub(super) fn add(&mut self, path: SimdPath, before: &[f32], after: &[f32]) {
        for (before, after) in before.chunks(RUN).zip(after.chunks(RUN)) {
            match Self::of_ordinary(path, before, after) {
                Some(sums) => self.merge(sums),
                None => {
                    before.iter().zip(after).for_each(|(&a, &b)| self.add_exact(a.into(), b.into()))
                }
            }
        }
    }

    /// `None` if `f32` will not do: a value is huge, tiny or not finite, or the run is ragged.
    fn of_ordinary(path: SimdPath, before: &[f32], after: &[f32]) -> Option<Self> {
        let Distance { differing, max_error, squared_error, squared_norm } =
            Distance::between(path, before, after)?;
        (is_trusted(squared_norm) && (differing == 0 || is_trusted(squared_error))).then(|| Self {
            differing: differing.into(),
            max_error: max_error.into(),
            squared_error: squared_error.into(),
            squared_norm: squared_norm.into(),
        })
    }

    pub(super) fn add_exact(&mut self, before: Exact, after: Exact) {
        if before.nearest.is_finite() {
            self.squared_norm += before.nearest * before.nearest;
        }
        if before == after || (before.nearest.is_nan() && after.nearest.is_nan()) {
            return;
        }
        let error = ((before.nearest - after.nearest) + (before.rest - after.rest)).abs();
        let error = if error.is_nan() { f64::INFINITY } else { error };
        self.merge(Self {
            differing: 1,
            max_error: error,
            squared_error: error * error,
            squared_norm: 0.0,
        });
    }

    pub(super) fn merge(&mut self, other: Self) {
        self.differing += other.differing;
        self.max_error = self.max_error.max(other.max_error);
        self.squared_error += other.squared_error;
        self.squared_norm += other.squared_norm;
    }

    pub(super) fn size(&self) -> ChangeSize {
        let ratio = if self.differing == 0 { 0.0 } else { self.squared_error / self.squared_norm };
        let relative_error = if ratio.is_nan() { f64::INFINITY } else { ratio.sqrt() };
        let Self { differing: values, max_error, squared_error, squared_norm } = *self;
        ChangeSize { values, max_error, relative_error, squared_error, squared_norm }
    }
}

impl From<ChangeSize> for ErrorSums {
    fn from(size: ChangeSize) -> Self {
        let ChangeSize { values: differing, max_error, squared_error, squared_norm, .. } = size;
        Self { differing, max_error, squared_error, squared_norm }
    }
}

/// Any stored number without rounding: the nearest `f64`, and what a 64-bit integer has beyond it.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Exact {
    nearest: f64,
    rest: f64,
}

impl Exact {
    /// Whether `f32` would round some of the tensor's values.
    pub(super) fn is_needed(tensor: &Tensor) -> bool {
        tensor.is_plain()
            && matches!(tensor.dtype, Type::F64 | Type::I32 | Type::U32 | Type::I64 | Type::U64)
    }

    pub(super) fn read(
        tensor: &Tensor,
        values: &Values,
        start: u64,
        len: usize,
    ) -> Result<Vec<Self>> {
        if !Self::is_needed(tensor) {
            let mut floats = vec![0.0; len];
            values.read(start, &mut floats)?;
            return Ok(floats.into_iter().map(Self::from).collect());
        }
        let width = if tensor.dtype.bits() == Some(32) { 4 } else { 8 };
        let mut bytes = vec![0; len * width];
        tensor.data()?.read_at(start * width as u64, &mut bytes)?;
        let decode = |bytes: &[u8]| {
            let bits = bytes.iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte));
            match tensor.dtype {
                Type::F64 => Self { nearest: f64::from_bits(bits), rest: 0.0 },
                Type::I32 => Self::integer((bits as i32).into()),
                Type::I64 => Self::integer((bits as i64).into()),
                _ => Self::integer(bits.into()),
            }
        };
        Ok(bytes.chunks_exact(width).map(decode).collect())
    }

    fn integer(value: i128) -> Self {
        let nearest = value as f64;
        Self { nearest, rest: (value - nearest as i128) as f64 }
    }
}

impl From<f32> for Exact {
    fn from(value: f32) -> Self {
        Self { nearest: value.into(), rest: 0.0 }
    }
}
