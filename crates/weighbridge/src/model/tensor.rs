//! A named, shaped set of parts.

use super::{Layout, Metadata, Name, Part, Type};
use crate::error::{Error, Result};
use crate::io::View;

/// One tensor of a [`Model`](super::Model). It describes its data and holds none, so clones are
/// cheap and stay usable after the model is dropped.
#[derive(Clone, Debug)]
pub struct Tensor {
    pub(crate) name: Name,
    /// Its product fits in a `u64`: readers check with [`element_count`].
    pub(crate) shape: Vec<u64>,
    pub(crate) dtype: Type,
    pub(crate) layout: Layout,
    pub(crate) parts: Vec<Part>,
    pub(crate) attributes: Metadata,
}

/// The product of `shape`, or `None` if it overflows. A zero does not excuse the other axes, so
/// that every partial product, such as a stride, fits too.
pub(crate) fn element_count(shape: &[u64]) -> Option<u64> {
    let product =
        shape.iter().try_fold(1_u64, |product, &axis| product.checked_mul(axis.max(1)))?;
    Some(if shape.contains(&0) { 0 } else { product })
}

impl Tensor {
    /// A dense row-major tensor over little-endian `bytes`, which are kept, not copied. `shape`
    /// lists the outermost axis first.
    pub fn new(
        name: &str,
        dtype: Type,
        shape: &[u64],
        bytes: impl AsRef<[u8]> + Send + Sync + 'static,
    ) -> Result<Self> {
        let part = Part::inline(dtype, bytes);
        let expected = Self::dense_byte_len(dtype, shape).map_err(|error| error.in_tensor(name))?;
        if expected != part.len {
            let message = format!("{dtype} {shape:?} takes {expected} bytes, not {}", part.len);
            return Err(Error::invalid(message).with_rule("tensor.length").in_tensor(name));
        }
        Ok(Self::dense(name, shape.to_vec(), part))
    }

    /// The name. Bytes of it that are not UTF-8 read as `\xNN`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The logical shape, outermost axis first, whatever order the format stores it in.
    pub fn shape(&self) -> &[u64] {
        &self.shape
    }

    /// The number of values: the product of the shape.
    pub fn elements(&self) -> u64 {
        self.shape.iter().product()
    }

    /// The type of the stored elements.
    pub fn dtype(&self) -> Type {
        self.dtype
    }

    /// The bytes of all parts together.
    pub fn byte_len(&self) -> u64 {
        self.parts.iter().fold(0, |sum, part| sum.saturating_add(part.len))
    }

    /// The stored runs of bytes. A dense tensor has one.
    pub fn parts(&self) -> &[Part] {
        &self.parts
    }

    /// Keys that belong to this tensor alone. Few formats have any.
    pub fn attributes(&self) -> &Metadata {
        &self.attributes
    }

    /// The one part of a dense row-major tensor. Any other tensor is an error.
    pub fn data(&self) -> Result<&Part> {
        match self.parts.as_slice() {
            [part] if self.is_plain() => Ok(part),
            _ => Err(Error::unsupported("tensor.dense", "it is not stored as one row-major array")
                .in_tensor(&self.name)),
        }
    }

    /// Borrows [`data`](Self::data) without a copy.
    pub fn view(&self) -> Result<View> {
        self.data()?.view().map_err(|error| error.in_tensor(&self.name))
    }

    /// The same tensor under another name.
    #[must_use]
    pub fn renamed(&self, name: &str) -> Self {
        Self { name: name.into(), ..self.clone() }
    }

    /// Whether the one part holds the elements in row-major order and needs nothing else.
    pub(crate) fn is_plain(&self) -> bool {
        self.layout == Layout::RowMajor && self.parts.len() == 1
    }

    /// A row-major tensor. The caller has checked that `part` fits `shape`.
    pub(crate) fn dense(name: impl Into<Name>, shape: Vec<u64>, part: Part) -> Self {
        Self {
            name: name.into(),
            shape,
            dtype: part.dtype,
            layout: Layout::RowMajor,
            parts: vec![part.with_role(Part::DATA)],
            attributes: Metadata::new(),
        }
    }

    /// A row-major tensor of this name, shape and attributes over other data.
    pub(crate) fn with_data(&self, part: Part) -> Self {
        let tensor = Self::dense(self.name.clone(), self.shape.clone(), part);
        Self { attributes: self.attributes.clone(), ..tensor }
    }

    /// The length of the innermost axis: 1 for a scalar.
    pub(crate) fn row_len(&self) -> u64 {
        self.shape.last().copied().unwrap_or(1)
    }

    /// The size of a dense tensor. Quantized blocks may not straddle rows.
    pub(crate) fn dense_byte_len(dtype: Type, shape: &[u64]) -> Result<u64> {
        let invalid = |rule, problem: &str| {
            Error::invalid(format!("{dtype} {shape:?} {problem}")).with_rule(rule)
        };
        let block =
            dtype.block_elements().ok_or_else(|| invalid("tensor.type", "has no known size"))?;
        let elements =
            element_count(shape).ok_or_else(|| invalid("tensor.overflow", "is too large"))?;
        let run = if dtype.is_quantized() { shape.last().copied().unwrap_or(1) } else { elements };
        if !run.is_multiple_of(block) {
            return Err(invalid(
                "tensor.blocks",
                &format!("does not divide into blocks of {block}"),
            ));
        }
        dtype.byte_len(elements).ok_or_else(|| invalid("tensor.overflow", "is too large"))
    }
}
