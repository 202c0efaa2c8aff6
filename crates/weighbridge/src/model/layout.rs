//! How a tensor's parts combine into its elements.
//!
//! Each layout names its parts by role. The serialized names below are stored in files: never
//! change one.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};

use super::{Order, Part};

/// Where each element lies in the parts. Index parts hold `u32` or `u64`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", deny_unknown_fields)]
pub(crate) enum Layout {
    /// `data`: exactly the elements, the last axis varying fastest.
    #[serde(rename = "row_major")]
    RowMajor,
    /// `data`: every element somewhere in a buffer that may hold more. The first one is at byte
    /// `offset`.
    #[serde(rename = "placed")]
    Placed { order: Order, offset: u64 },
    /// `data`: rows padded to whole blocks of [`Type::TRIT`](super::Type::TRIT). `scales`: one
    /// `f32`, which multiplies them all.
    #[serde(rename = "bit_planes")]
    BitPlanes,
    /// `values`, and `coords` with one whole tuple after another, as in Hurray.
    #[serde(rename = "coo_by_entry")]
    CooByEntry { sorted: bool },
    /// `values`, and `coords` with one whole axis after another, as in zTensor.
    #[serde(rename = "coo_by_axis")]
    CooByAxis,
    /// `values`, their columns in `indices`, and where each row starts in `indptr`.
    #[serde(rename = "csr")]
    Csr,
    /// As [`Csr`](Self::Csr), with rows and columns exchanged.
    #[serde(rename = "csc")]
    Csc,
    /// `values`, then `indptr.L` and `indices.L` for each level of a tree over these axes.
    #[serde(rename = "csf")]
    Csf { axes: Vec<u32> },
    /// `data`: a pool of pages of tokens. `indices`: the pages in use. `indptr`: where each
    /// sequence starts among those.
    #[serde(rename = "paged")]
    Paged { page_size: u32, pages: u64 },
    /// No parts. The members are disjoint boxes, at `origins`, that cover the tensor.
    #[serde(rename = "partition")]
    Partition { origins: Vec<Vec<u64>> },
    /// No parts. The first member spans the tensor; each later one corrects a box of it.
    #[serde(rename = "overlay")]
    Overlay { combine: Combine, origins: Vec<Vec<u64>> },
    /// No parts and no values. The members are unrelated.
    #[serde(rename = "group")]
    Group,
    /// Any parts, in a layout that only its owner knows. It can be listed and copied.
    #[serde(rename = "opaque")]
    Opaque { name: String },
}

/// What an overlay's correction does to the elements under it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Combine {
    #[serde(rename = "replace")]
    Replace,
    #[serde(rename = "add")]
    Add,
}

impl Part {
    /// The stored elements of a sparse tensor.
    pub(crate) const VALUES: &str = "values";
    pub(crate) const COORDS: &str = "coords";
    pub(crate) const INDICES: &str = "indices";
    pub(crate) const POINTERS: &str = "indptr";
    pub(crate) const SCALES: &str = "scales";
    pub(crate) const ZEROS: &str = "zeros";
}

impl Layout {
    /// A word or two for listings and messages.
    pub(crate) fn name(&self) -> &str {
        match self {
            Self::RowMajor => "row-major",
            Self::Placed { order, .. } => order.name(),
            Self::BitPlanes => "bit planes",
            Self::CooByEntry { .. } => "COO",
            Self::CooByAxis => "COO by axis",
            Self::Csr => "CSR",
            Self::Csc => "CSC",
            Self::Csf { .. } => "CSF",
            Self::Paged { .. } => "paged",
            Self::Partition { .. } => "partition",
            Self::Overlay { .. } => "overlay",
            Self::Group => "group",
            Self::Opaque { name } => name,
        }
    }

    /// The roles of its parts, the elements first. `None` for an opaque layout.
    pub(crate) fn roles(&self) -> Option<Vec<Cow<'static, str>>> {
        let fixed: &[&'static str] = match self {
            Self::RowMajor | Self::Placed { .. } => &[Part::DATA],
            Self::BitPlanes => &[Part::DATA, Part::SCALES],
            Self::CooByEntry { .. } | Self::CooByAxis => &[Part::VALUES, Part::COORDS],
            Self::Csr | Self::Csc => &[Part::VALUES, Part::INDICES, Part::POINTERS],
            Self::Paged { .. } => &[Part::DATA, Part::INDICES, Part::POINTERS],
            Self::Partition { .. } | Self::Overlay { .. } | Self::Group => &[],
            Self::Csf { axes } => {
                let levels = (0..axes.len()).flat_map(Self::level_roles).map(Cow::Owned);
                return Some([Part::VALUES.into()].into_iter().chain(levels).collect());
            }
            Self::Opaque { .. } => return None,
        };
        Some(fixed.iter().map(|&role| role.into()).collect())
    }

    /// The roles of the pointers and the indices of one level of a CSF tree.
    pub(crate) fn level_roles(level: usize) -> [String; 2] {
        [Part::POINTERS, Part::INDICES].map(|role| format!("{role}.{level}"))
    }

    /// Whether elements that are not listed are zero.
    pub(crate) fn is_sparse(&self) -> bool {
        use Layout::{CooByAxis, CooByEntry, Csc, Csf, Csr};
        matches!(self, CooByEntry { .. } | CooByAxis | Csr | Csc | Csf { .. })
    }

    /// Whether the tensor has members in place of parts.
    pub(crate) fn is_composite(&self) -> bool {
        matches!(self, Self::Partition { .. } | Self::Overlay { .. } | Self::Group)
    }

    /// Where each member's box starts. Empty but for partitions and overlays.
    pub(crate) fn origins(&self) -> &[Vec<u64>] {
        match self {
            Self::Partition { origins } | Self::Overlay { origins, .. } => origins,
            _ => &[],
        }
    }
}
