//! The operations that a program can apply to a single tensor.

use std::ops::Range;

use super::{Values, cast, slice};
use crate::error::Result;
use crate::model::{Notes, Tensor, Type};

impl Tensor {
    /// Fills `out` with the values from row-major index `start` on, decoded.
    pub fn read_f32(&self, start: u64, out: &mut [f32]) -> Result<()> {
        Values::of(self)?.read(start, out).map_err(|error| error.in_tensor(&self.name))
    }

    /// All values in row-major order, decoded.
    pub fn to_f32(&self) -> Result<Vec<f32>> {
        Values::of(self)?.to_vec().map_err(|error| error.in_tensor(&self.name))
    }

    /// The same values as a dense tensor of `dtype`: cast, quantized or decoded as they are read.
    pub fn cast(&self, dtype: Type) -> Result<Tensor> {
        cast(self, dtype, &mut Notes::default())
    }

    /// The box that `ranges` cuts from the leading axes; the other axes stay whole. Only its bytes
    /// are read. A cut may not fall inside a byte or a quantized block.
    pub fn slice(&self, ranges: &[Range<u64>]) -> Result<Tensor> {
        slice(self, ranges)
    }
}
