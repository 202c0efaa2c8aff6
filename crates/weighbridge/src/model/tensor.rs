//! A named, shaped set of parts.

use super::{Data, Layout, Metadata, Name, Part, Quantization, Type};
use crate::error::{Error, Result};
use crate::io::View;

/// One tensor of a [`Model`](super::Model). It describes its data and holds none, so clones are
/// cheap and stay usable after the model is dropped.
#[derive(Clone, Debug)]
pub struct Tensor {
    pub(crate) name: Name,
    /// Its product fits in a `u64`: readers check with [`element_count`].
    pub(crate) shape: Vec<u64>,
    /// The type of the part that holds the elements, or of a composite's merged elements.
    pub(crate) dtype: Type,
    pub(crate) layout: Layout,
    pub(crate) quantization: Option<Quantization>,
    /// Found by role, so their order means nothing but in an opaque layout.
    pub(crate) parts: Vec<Part>,
    pub(crate) members: Vec<Tensor>,
    pub(crate) attributes: Metadata,
    /// What one format says of this tensor that has no bearing on its values, under keys that
    /// start with the format's name, such as `hurray.statistics`. Only that format's writer reads
    /// them, and it trusts none: they may have come from an envelope.
    pub(crate) leftovers: Metadata,
    /// The type that it was stored as, if mapping it to an architecture had to compute with its
    /// values. They stay `f32` until its type is assigned, so that they are rounded once.
    pub(crate) widened_from: Option<Type>,
    /// Set by such a mapping, where llama.cpp cannot use every float type for it.
    pub(crate) precision: Option<Precision>,
}

/// The float type that one of llama.cpp's operations needs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Precision {
    F32,
    F16,
    /// `f16` in a file of that type, and `f32` in any other.
    F16OrF32,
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

    /// The bytes of all parts together, those of a composite's members included.
    pub fn byte_len(&self) -> u64 {
        let members = self.members.iter().map(Self::byte_len);
        self.parts.iter().map(|part| part.len).chain(members).fold(0, u64::saturating_add)
    }

    /// The tensors that a composite is merged from. Empty for any other tensor.
    pub fn members(&self) -> &[Tensor] {
        &self.members
    }

    /// How it is stored, for people to read: its type, then its layout and its quantization
    /// scheme if it has any, as in `i4 CSR per-tensor`.
    pub fn storage(&self) -> String {
        let layout = (self.layout != Layout::RowMajor).then(|| self.layout.name());
        let words = layout.into_iter().chain(self.quantization.map(Quantization::name));
        words.fold(self.dtype.to_string(), |text, word| text + " " + word)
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
        let part = self.data()?;
        let checked = |view: View| part.check_content(0, &view).map(|()| view);
        part.view().and_then(checked).map_err(|error| error.in_tensor(&self.name))
    }

    /// The same tensor under another name.
    #[must_use]
    pub fn renamed(&self, name: &str) -> Self {
        Self { name: name.into(), ..self.clone() }
    }

    /// How many of the model's weights it holds: its [`elements`](Self::elements), unless a
    /// conversion has packed a matrix into it. The matrix's scales then count as none.
    pub fn weights(&self) -> u64 {
        self.packed_weights().unwrap_or_else(|| self.elements())
    }

    pub(crate) fn packed_weights(&self) -> Option<u64> {
        let Data::Computed(fill) = &self.parts.first()?.data else { return None };
        fill.packed_weights()
    }

    /// Whether the one part holds the elements in row-major order and needs nothing else.
    pub(crate) fn is_plain(&self) -> bool {
        self.layout == Layout::RowMajor && self.quantization.is_none() && self.parts.len() == 1
    }

    /// Whether its values are real numbers, whatever type its codes have.
    pub(crate) fn holds_floats(&self) -> bool {
        self.dtype.is_float() || self.dtype.is_quantized() || self.quantization.is_some()
    }

    pub(crate) fn part(&self, role: &str) -> Result<&Part> {
        self.parts.iter().find(|part| part.role == role).ok_or_else(|| {
            Error::malformed("tensor.parts", format!("it has no part '{role}'"))
                .in_tensor(&self.name)
        })
    }

    /// A tensor of any layout. Add its quantization or members, then call
    /// [`validate`](Self::validate).
    pub(crate) fn laid_out(
        name: impl Into<Name>,
        shape: Vec<u64>,
        dtype: Type,
        layout: Layout,
        parts: Vec<Part>,
    ) -> Self {
        Self {
            name: name.into(),
            shape,
            dtype,
            layout,
            quantization: None,
            parts,
            members: Vec::new(),
            attributes: Metadata::new(),
            leftovers: Metadata::new(),
            widened_from: None,
            precision: None,
        }
    }

    /// A row-major tensor. The caller has checked that `part` fits `shape`.
    pub(crate) fn dense(name: impl Into<Name>, shape: Vec<u64>, part: Part) -> Self {
        Self::laid_out(name, shape, part.dtype, Layout::RowMajor, vec![part.with_role(Part::DATA)])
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
