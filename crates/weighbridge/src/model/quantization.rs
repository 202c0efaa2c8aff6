//! Schemes that keep their scales apart from their codes.
//!
//! Hurray's and zTensor's schemes look alike, yet order their scales differently and forbid
//! different values, so each has its own variant. The serialized names are stored in files: never
//! change one.

use serde::{Deserialize, Serialize};

use super::{Class, Layout, Part, Tensor, Type};
use crate::error::{self, Result};

/// How stored codes become values. Parameters are in the parts `scales` and `zeros`.
///
/// In Hurray's block schemes the block number varies fastest among the scales, whichever the axis.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", deny_unknown_fields)]
pub(crate) enum Quantization {
    /// Hurray: `scale * (code - zero)`.
    #[serde(rename = "per_tensor")]
    PerTensor { scale: f32, zero: i32 },
    /// Hurray: an `f32` scale and, unless symmetric, an `i32` zero for each index of `axis`.
    #[serde(rename = "per_channel")]
    PerChannel { axis: u32, symmetric: bool },
    /// Hurray: an `f16`, `bf16` or `f32` scale and, unless symmetric, an `i32` zero for each block.
    #[serde(rename = "per_block")]
    PerBlock { axis: u32, block: u32, symmetric: bool },
    /// Hurray: `u4` codes for the NormalFloat levels, and an `f32` scale for each block.
    #[serde(rename = "nf4")]
    Nf4 { axis: u32, block: u32 },
    /// Hurray: an `f8_e8m0` scale for each block, never 0x00 or 0xFF.
    #[serde(rename = "mxfp")]
    Mxfp { axis: u32, block: u32 },
    /// zTensor's `zt.mx`: an exponent byte, `u8` or `f8_e8m0`, for each run of `block` elements.
    #[serde(rename = "mx")]
    Mx { axis: u32, block: u64 },
    /// zTensor's `zt.quant_group`. `data` holds whole integer words, and the codes in them are
    /// signed if the words are. Scales are in row-major order. A `group` of 0 is per channel.
    #[serde(rename = "group")]
    Group { bits: u8, axis: u32, group: u64, msb_first: bool, scale: ScaleForm, zero: ZeroPoint },
}

/// What the scales of [`Quantization::Group`] are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum ScaleForm {
    #[serde(rename = "f32_factors")]
    F32,
    /// Floats that are rounded to 16 bits, if they are wider.
    #[serde(rename = "f16_factors")]
    F16,
    #[serde(rename = "e8m0_exponent")]
    Exponent,
}

/// Where the zero points of [`Quantization::Group`] are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum ZeroPoint {
    #[serde(rename = "none")]
    None,
    #[serde(rename = "implied")]
    Implied(i64),
    /// One element of `zeros` for each group.
    #[serde(rename = "plain")]
    Plain,
    /// `zeros` is packed as `data` is.
    #[serde(rename = "packed")]
    Packed,
}

fn require(holds: bool, problem: &str) -> Result<()> {
    error::require(holds, "quantization.parameters", problem)
}

impl Quantization {
    /// A word or two for listings and messages.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::PerTensor { .. } => "per-tensor",
            Self::PerChannel { .. } => "per-channel",
            Self::PerBlock { .. } => "per-block",
            Self::Nf4 { .. } => "NF4",
            Self::Mxfp { .. } => "MXFP",
            Self::Mx { .. } => "MX",
            Self::Group { .. } => "grouped",
        }
    }

    /// The roles of the parts that it adds to the layout's.
    pub(crate) fn roles(self) -> &'static [&'static str] {
        match self {
            Self::PerTensor { .. } => &[],
            Self::PerChannel { symmetric: false, .. }
            | Self::PerBlock { symmetric: false, .. }
            | Self::Group { zero: ZeroPoint::Plain | ZeroPoint::Packed, .. } => {
                &[Part::SCALES, Part::ZEROS]
            }
            _ => &[Part::SCALES],
        }
    }

    pub(crate) fn axis(self) -> Option<usize> {
        match self {
            Self::PerTensor { .. } => None,
            Self::PerChannel { axis, .. }
            | Self::PerBlock { axis, .. }
            | Self::Nf4 { axis, .. }
            | Self::Mxfp { axis, .. }
            | Self::Mx { axis, .. }
            | Self::Group { axis, .. } => Some(axis as usize),
        }
    }

    /// How many scales a tensor has, once the axis and the block size are known to be valid.
    pub(crate) fn scale_count(self, tensor: &Tensor) -> u64 {
        let Some(axis) = self.axis() else { return 0 };
        let (len, elements) = (tensor.shape[axis], tensor.elements());
        match (self, &tensor.layout) {
            (Self::PerTensor { .. }, _) => 0,
            (Self::PerChannel { .. }, _) => len,
            (Self::PerBlock { .. }, Layout::Paged { page_size, pages }) => {
                pages.saturating_mul((*page_size).into())
            }
            (Self::PerBlock { block, .. } | Self::Nf4 { block, .. }, _)
            | (Self::Mxfp { block, .. }, _) => elements / len.max(1) * len.div_ceil(block.into()),
            // The profile leaves this count open, so the part's own size settles it.
            (Self::Group { group: 0, .. }, _) => tensor.part(Part::SCALES).map_or(0, Part::count),
            (Self::Mx { block, .. } | Self::Group { group: block, .. }, _) => elements / block,
        }
    }

    /// Checks the parameters, and the types and sizes of `scales` and `zeros`.
    pub(super) fn validate(self, tensor: &Tensor) -> Result<()> {
        let len = match self.axis() {
            Some(axis) => tensor.shape.get(axis).copied(),
            None => Some(0),
        };
        require(len.is_some(), "its quantization axis is not below its rank")?;
        require(self.takes(tensor.dtype), "its scheme does not take its element type")?;
        self.validate_geometry(tensor, len.unwrap_or(0))?;
        if self.roles().is_empty() {
            return Ok(());
        }
        let (count, scales) = (self.scale_count(tensor), tensor.part(Part::SCALES)?);
        require(self.takes_scales(scales.dtype), "its scheme does not take its scales' type")?;
        scales.expect_count(count)?;
        if self.roles().len() == 1 {
            return Ok(());
        }
        let zeros = tensor.part(Part::ZEROS)?;
        match self {
            Self::Group { zero: ZeroPoint::Packed, bits, .. } => {
                let is_word = zeros.dtype.is_integer() && zeros.dtype.bits() == tensor.dtype.bits();
                require(is_word, "its zero points are not words like its data")?;
                zeros.expect_codes(count, bits)
            }
            Self::Group { .. } => {
                let is_number = zeros.dtype.is_integer() || zeros.dtype.is_float();
                require(is_number, "its zero points are not numbers")?;
                zeros.expect_count(count)
            }
            _ => {
                require(zeros.dtype == Type::I32, "its zero points are not i32")?;
                zeros.expect_count(count)
            }
        }
    }

    fn takes(self, dtype: Type) -> bool {
        let integer_bits = dtype.bits().filter(|_| dtype.is_integer()).unwrap_or(0);
        let is_mx = matches!(dtype, Type::F4_E2M1 | Type::F8_E4M3 | Type::F8_E5M2 | Type::I8);
        match self {
            Self::PerTensor { .. } | Self::PerChannel { .. } => (2..=32).contains(&integer_bits),
            Self::PerBlock { .. } => (2..=8).contains(&integer_bits),
            Self::Nf4 { .. } => dtype == Type::U4,
            Self::Mxfp { .. } => is_mx || matches!(dtype, Type::F6_E2M3 | Type::F6_E3M2 | Type::I4),
            Self::Mx { .. } => is_mx,
            Self::Group { .. } => integer_bits >= 8,
        }
    }

    fn takes_scales(self, dtype: Type) -> bool {
        match self {
            Self::PerBlock { .. } => matches!(dtype, Type::F16 | Type::BF16 | Type::F32),
            Self::Mxfp { .. } => dtype == Type::F8_E8M0,
            Self::Mx { .. } | Self::Group { scale: ScaleForm::Exponent, .. } => {
                matches!(dtype, Type::F8_E8M0 | Type::U8)
            }
            Self::Group { .. } => dtype.is_float(),
            _ => dtype == Type::F32,
        }
    }

    /// `len` is the length of the scheme's axis.
    fn validate_geometry(self, tensor: &Tensor, len: u64) -> Result<()> {
        const BLOCK: &str = "its block size does not suit its scheme and axis";
        let fits = |block: u32, least: u32| {
            block.is_power_of_two() && block >= least && (len == 0 || u64::from(block) <= len)
        };
        match (self, &tensor.layout) {
            (Self::PerTensor { scale, zero }, _) => {
                require(scale.is_finite() && scale != 0.0, "its scale is zero or not finite")?;
                require(tensor.dtype.holds_integer(zero), "its zero point is outside its type")
            }
            (Self::PerChannel { axis, .. }, Layout::Paged { .. }) => {
                require(axis != 0, "pages cannot have a scale for each token")
            }
            (Self::PerChannel { .. }, _) => Ok(()),
            (Self::PerBlock { axis, block, .. }, Layout::Paged { page_size, .. }) => {
                require(axis == 0 && block == *page_size, "its blocks are not its pages")
            }
            (Self::PerBlock { block, .. }, _) => require(fits(block, 2), BLOCK),
            (Self::Nf4 { block, .. }, _) => require(fits(block, 8), BLOCK),
            (Self::Mxfp { block, .. }, _) => {
                let divides = len > 0 && len.is_multiple_of(block.into());
                require(fits(block, 16) && block <= 2048 && divides, BLOCK)
            }
            (Self::Mx { block, .. }, Layout::RowMajor) => {
                require(block >= 2 && len.is_multiple_of(block), BLOCK)
            }
            (Self::Group { bits, group, .. }, Layout::RowMajor) => {
                require(matches!(bits, 2 | 4 | 8), "its codes do not divide its words")?;
                let (count, elements) = match group {
                    0 => (self.scale_count(tensor), tensor.elements()),
                    _ => return require(len.is_multiple_of(group), BLOCK),
                };
                let counts = [len, elements / len.max(1), elements];
                require(counts.contains(&count), "it has not one scale for each channel")
            }
            _ => require(false, "its scheme needs row-major data"),
        }
    }
}

impl Type {
    /// Whether `number` is a value of this integer type.
    pub(crate) fn holds_integer(self, number: i32) -> bool {
        let (bits, number) = (self.bits().unwrap_or(0).min(64), i128::from(number));
        match self.class() {
            Class::Signed => (-(1 << (bits - 1))..1 << (bits - 1)).contains(&number),
            _ => (0..1 << bits).contains(&number),
        }
    }
}
