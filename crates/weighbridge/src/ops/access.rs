//! The operations that a program can apply to a single tensor.

use std::borrow::Cow;
use std::ops::Range;

use super::{cast, slice};
use crate::decode::elements::Elements;
use crate::decode::{Values, densified};
use crate::error::{Error, Result};
use crate::model::{Layout, Tensor, Type, element_count};

impl Tensor {
    /// Fills `out` with the values from row-major index `start` on, decoded.
    pub fn read_f32(&self, start: u64, out: &mut [f32]) -> Result<()> {
        let values = match self.layout.is_sparse() && self.quantization.is_none() {
            true => Elements::unbounded(self).and_then(Elements::into_values),
            false => Values::of(self),
        };
        values.and_then(|values| values.read(start, out)).map_err(|e| e.in_tensor(&self.name))
    }

    /// All values in row-major order, decoded.
    pub fn to_f32(&self) -> Result<Vec<f32>> {
        Values::of(self)?.to_vec().map_err(|error| error.in_tensor(&self.name))
    }

    /// The same values as a dense tensor of `dtype`: cast, quantized or decoded as they are read.
    /// Reading a value that is too large for `dtype` is an error.
    pub fn cast(&self, dtype: Type) -> Result<Tensor> {
        cast(self, dtype)
    }

    /// The box that `ranges` cuts from the leading axes; the other axes stay whole. Only its bytes
    /// are read. A cut may not fall inside a byte or a quantized block.
    pub fn slice(&self, ranges: &[Range<u64>]) -> Result<Tensor> {
        slice(&*self.unstrided()?, ranges)
    }

    /// The same elements, in row-major order, in another shape of the same size.
    pub fn reshaped(&self, shape: &[u64]) -> Result<Tensor> {
        let tensor = self.unstrided()?;
        tensor.data()?;
        if element_count(shape) != Some(self.elements()) {
            let error = Error::invalid(format!("{:?} cannot become {shape:?}", self.shape));
            return Err(error.with_rule("tensor.length").in_tensor(&self.name));
        }
        let reshaped = Tensor { shape: shape.to_vec(), ..tensor.into_owned() };
        reshaped.validate().map(|()| reshaped)
    }

    /// Row-major, if only the order of its elements keeps it from being so.
    pub(crate) fn unstrided(&self) -> Result<Cow<'_, Tensor>> {
        match (&self.layout, self.quantization) {
            (Layout::Placed { .. }, None) => densified(self).map(Cow::Owned),
            _ => Ok(Cow::Borrowed(self)),
        }
    }
}
