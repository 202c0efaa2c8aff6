//! Tensors to and from the forms that array libraries have: dense, COO and CSR.

use super::quantize;
use crate::decode::elements::Listing;
use crate::decode::{Values, densified};
use crate::error::{Error, Result};
use crate::io::{ByteSource, Source};
use crate::model::{Layout, Part, Tensor, Type};

impl Tensor {
    /// Like [`new`](Self::new), over bytes that cannot be borrowed and are fetched at each read.
    pub fn from_source(
        name: &str,
        dtype: Type,
        shape: &[u64],
        bytes: impl ByteSource + 'static,
    ) -> Result<Self> {
        let part = Part::whole(&Source::custom("memory", bytes)).with_dtype(dtype);
        let tensor = Self::dense(name, shape.to_vec(), part);
        tensor.validate().map(|()| tensor)
    }

    /// A sparse tensor of `values`, after a check of all its indices, which are `u64`.
    ///
    /// Without `pointers` it is COO, and `indices` holds the coordinates, one whole axis after
    /// another. With them it is CSR, and `indices` holds the columns.
    pub fn sparse(
        name: &str,
        shape: &[u64],
        values: &Tensor,
        indices: &Tensor,
        pointers: Option<&Tensor>,
    ) -> Result<Self> {
        let part = |tensor: &Tensor, role| Ok::<_, Error>(tensor.data()?.clone().with_role(role));
        let mut parts = vec![part(values, Part::VALUES)?];
        let layout = if let Some(pointers) = pointers {
            parts.extend([part(indices, Part::INDICES)?, part(pointers, Part::POINTERS)?]);
            Layout::Csr
        } else {
            parts.push(part(indices, Part::COORDS)?);
            Layout::CooByAxis
        };
        let tensor = Self::laid_out(name, shape.to_vec(), values.dtype, layout, parts);
        tensor.validate()?;
        Listing::of(&tensor)?.check()?;
        Ok(tensor)
    }

    /// What a sparse tensor lists, in row-major order: the values, and their coordinates as `u64`
    /// of shape `[rank, count]`. The indices are checked when either is first read. `None` for a
    /// tensor that is not sparse, or whose values are codes of a quantization scheme.
    pub fn entries(&self) -> Result<Option<(Tensor, Tensor)>> {
        if !self.layout.is_sparse() || self.quantization.is_some() {
            return Ok(None);
        }
        let (listing, count) = (Listing::of(self)?, self.listed_count()?);
        let values = Self::dense(self.name.clone(), vec![count], listing.values()?.into_part()?);
        let shape = vec![self.shape.len() as u64, count];
        let coordinates = listing.coordinates_by_axis().into_part()?;
        Ok(Some((values, Self::dense(self.name.clone(), shape, coordinates))))
    }

    /// The same values as one row-major array, which [`data`](Self::data) then gives. Elements keep
    /// their type and their bits, unless separate scales apply to them: then they become `f32`.
    pub fn to_dense(&self) -> Result<Tensor> {
        if self.is_plain() {
            return Ok(self.clone());
        }
        let has_scales =
            |tensor: &Tensor| tensor.quantization.is_some() || tensor.dtype.is_quantized();
        if has_scales(self) { self.cast(Type::F32) } else { densified(self) }
    }

    /// Like [`cast`](Self::cast), but as [`encode_weighted`](crate::encode_weighted) does it.
    /// `importance` has a number for each column of each matrix in the stack.
    pub fn cast_weighted(&self, dtype: Type, importance: &Tensor) -> Result<Tensor> {
        let matrices: u64 = self.shape.iter().rev().skip(2).product();
        let (wanted, given) = (matrices * self.row_len(), importance.elements());
        if wanted != given {
            let message = format!("it needs {wanted} importances, not {given}");
            return Err(Error::invalid(message).in_tensor(&self.name));
        }
        quantize(self, dtype, Values::of(importance)?)
    }
}
