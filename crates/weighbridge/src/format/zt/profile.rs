//! Layout profiles (§5): what an object's `layout` and attributes say, and the way back.

use super::cbor::{Cbor, Item, MapBuilder};
use crate::error::{Error, Result};
use crate::model::{Layout, Quantization, ScaleForm, Tensor, Type, ZeroPoint};

const DENSE: &str = "dense";
const CSR: &str = "zt.sparse_csr/1";
const COO: &str = "zt.sparse_coo/1";
const MX: &str = "zt.mx/1";
const QUANT_GROUP: &str = "zt.quant_group/1";

const SCALE_FORMS: [(&str, ScaleForm); 3] = [
    ("f32_factors", ScaleForm::F32),
    ("f16_factors", ScaleForm::F16),
    ("e8m0_exponent", ScaleForm::Exponent),
];

/// A registered layout with its parameters.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Profile {
    Dense,
    Csr,
    Coo,
    /// `word_bits` is the width of `data`'s type.
    Quantized {
        scheme: Quantization,
        word_bits: u32,
    },
    /// ggml's blocks, of any type that states its geometry.
    Gguf {
        name: String,
        block_elements: u64,
        block_bytes: u64,
    },
}

impl Profile {
    /// `None` for a layout that is not registered.
    pub(super) fn parse(
        layout: &str,
        attributes: Option<Item>,
        rank: usize,
    ) -> Result<Option<Self>> {
        let attributes = Attributes(attributes);
        let gguf_type = layout.strip_prefix("gguf.").and_then(|rest| rest.strip_suffix("/1"));
        Ok(Some(match (layout, gguf_type) {
            (DENSE, _) => Self::Dense,
            (CSR, _) => Self::Csr,
            (COO, _) => Self::Coo,
            (MX, _) => Self::Quantized { scheme: attributes.mx(rank)?, word_bits: 8 },
            (QUANT_GROUP, _) => attributes.quant_group()?,
            (_, Some(name)) => Self::Gguf {
                name: name.to_owned(),
                block_elements: attributes.positive("elems_per_block")?,
                block_bytes: attributes.positive("block_bytes")?,
            },
            _ => return Ok(None),
        }))
    }

    /// The profile that holds `tensor` as it is, if there is one.
    pub(super) fn of(tensor: &Tensor) -> Option<Self> {
        Some(match (&tensor.layout, tensor.quantization) {
            (Layout::RowMajor, None) if is_ggml(tensor.dtype) => Self::of_blocks(tensor.dtype)?,
            (Layout::RowMajor, None) => Self::Dense,
            (Layout::Csr, None) => Self::Csr,
            (Layout::CooByAxis, None) => Self::Coo,
            (Layout::RowMajor, Some(scheme @ Quantization::Mx { .. })) => {
                Self::Quantized { scheme, word_bits: 8 }
            }
            (Layout::RowMajor, Some(scheme @ Quantization::Group { .. })) => {
                Self::Quantized { scheme, word_bits: tensor.dtype.bits()? }
            }
            _ => return None,
        })
    }

    fn of_blocks(dtype: Type) -> Option<Self> {
        let block = dtype.block()?;
        let (block_elements, block_bytes) = (block.elements as u64, block.bytes as u64);
        Some(Self::Gguf { name: dtype.to_string(), block_elements, block_bytes })
    }

    /// The ggml type of this name, if its geometry is the one stated.
    pub(super) fn block_type(&self) -> Option<Type> {
        let Self::Gguf { name, .. } = self else { return None };
        let dtype = name.parse().ok().filter(|&dtype| is_ggml(dtype))?;
        (Self::of_blocks(dtype)? == *self).then_some(dtype)
    }

    pub(super) fn layout_id(&self) -> String {
        match self {
            Self::Dense => DENSE.into(),
            Self::Csr => CSR.into(),
            Self::Coo => COO.into(),
            Self::Quantized { scheme: Quantization::Mx { .. }, .. } => MX.into(),
            Self::Quantized { .. } => QUANT_GROUP.into(),
            Self::Gguf { name, .. } => format!("gguf.{name}/1"),
        }
    }

    /// The attributes that belong to the profile. All others are the user's.
    pub(super) fn keys(&self) -> &'static [&'static str] {
        match self {
            Self::Dense | Self::Csr | Self::Coo => &[],
            Self::Quantized { scheme: Quantization::Mx { .. }, .. } => {
                &["block_size", "scale_form", "axis"]
            }
            Self::Quantized { .. } => {
                &["bits", "axis", "group_size", "packing", "scale_form", "zero_point"]
            }
            Self::Gguf { .. } => &["elems_per_block", "block_bytes"],
        }
    }

    /// The parameters, spelled in the shortest way.
    pub(super) fn attributes(&self, rank: usize) -> MapBuilder {
        let map = MapBuilder::default();
        match *self {
            Self::Quantized { scheme: Quantization::Mx { axis, block }, .. } => map
                .with("block_size", Cbor::unsigned(block))
                .with("scale_form", spell_scale_form(ScaleForm::Exponent))
                .with_some(
                    "axis",
                    (axis as usize + 1 != rank).then(|| Cbor::unsigned(axis.into())),
                ),
            Self::Quantized {
                scheme: Quantization::Group { bits, axis, group, msb_first, scale, zero },
                word_bits,
            } => {
                let packing = MapBuilder::default()
                    .with("word", Cbor::text(&format!("u{word_bits}")))
                    .with("order", Cbor::text(if msb_first { "msb_first" } else { "lsb_first" }))
                    .with("per_word", Cbor::unsigned((word_bits / u32::from(bits)).into()));
                map.with("bits", Cbor::unsigned(bits.into()))
                    .with("axis", Cbor::unsigned(axis.into()))
                    .with("group_size", Cbor::unsigned(group))
                    .with("packing", packing.finish())
                    .with("scale_form", spell_scale_form(scale))
                    .with("zero_point", spell_zero_point(zero))
            }
            Self::Gguf { block_elements, block_bytes, .. } => map
                .with("elems_per_block", Cbor::unsigned(block_elements))
                .with("block_bytes", Cbor::unsigned(block_bytes)),
            _ => map,
        }
    }
}

fn is_ggml(dtype: Type) -> bool {
    dtype.is_quantized() && dtype != Type::TRIT
}

fn spell_scale_form(form: ScaleForm) -> Cbor {
    Cbor::text(SCALE_FORMS.iter().find(|row| row.1 == form).map_or("", |row| row.0))
}

fn spell_zero_point(zero: ZeroPoint) -> Cbor {
    let form = |name| MapBuilder::default().with("form", Cbor::text(name));
    let map = match zero {
        ZeroPoint::None => form("none"),
        ZeroPoint::Implied(value) => form("implied").with("value", Cbor::integer(value.into())),
        ZeroPoint::Plain => form("tensor").with("packing", Cbor::text("plain")),
        ZeroPoint::Packed => form("tensor").with("packing", Cbor::text("same_as_data")),
    };
    map.finish()
}

#[derive(Clone, Copy)]
struct Attributes<'a>(Option<Item<'a>>);

impl<'a> Attributes<'a> {
    fn read<T>(self, key: &str, parse: impl FnOnce(Item<'a>) -> Option<T>) -> Result<T> {
        let item = self.0.and_then(|map| map.get(key));
        let item = item.ok_or_else(|| broken(format!("its layout needs the attribute '{key}'")))?;
        parse(item).ok_or_else(|| broken(format!("its layout does not allow this '{key}'")))
    }

    fn positive(self, key: &str) -> Result<u64> {
        self.read(key, |item| item.unsigned().filter(|&number| number > 0))
    }

    fn axis(self) -> Result<u32> {
        self.read("axis", |axis| axis.unsigned()?.try_into().ok())
    }

    fn scale_form(self) -> Result<ScaleForm> {
        let find = |form: Item| SCALE_FORMS.iter().find(|row| Some(row.0) == form.text());
        Ok(self.read("scale_form", find)?.1)
    }

    fn mx(self, rank: usize) -> Result<Quantization> {
        if self.scale_form()? != ScaleForm::Exponent {
            return Err(broken("its 'scale_form' is not e8m0_exponent"));
        }
        let is_stated = self.0.is_some_and(|map| map.get("axis").is_some());
        let axis = if is_stated { self.axis()? } else { rank.saturating_sub(1) as u32 };
        Ok(Quantization::Mx { axis, block: self.positive("block_size")? })
    }

    fn quant_group(self) -> Result<Profile> {
        // The profile also lists 3, 5 and 6, but asks that they divide a word.
        let bits = self.read("bits", |bits| bits.unsigned().filter(|n| [2, 4, 8].contains(n)))?;
        let (word_bits, msb_first) = self.read("packing", |packing| {
            let word = packing.get("word")?.text()?;
            let word_bits = 8_u32 << ["u8", "u16", "u32", "u64"].iter().position(|&w| w == word)?;
            let order = packing.get("order")?.text()?;
            let fills = packing.get("per_word")?.unsigned()? == u64::from(word_bits) / bits;
            let is_valid = fills && matches!(order, "lsb_first" | "msb_first");
            is_valid.then_some((word_bits, order == "msb_first"))
        })?;
        let zero = self.read("zero_point", |zero| {
            match (zero.get("form")?.text()?, zero.get("packing").and_then(Item::text)) {
                ("none", _) => Some(ZeroPoint::None),
                ("implied", _) => {
                    zero.get("value")?.integer()?.try_into().ok().map(ZeroPoint::Implied)
                }
                ("tensor", Some("plain")) => Some(ZeroPoint::Plain),
                ("tensor", Some("same_as_data")) => Some(ZeroPoint::Packed),
                _ => None,
            }
        })?;
        let (axis, group) = (self.axis()?, self.read("group_size", Item::unsigned)?);
        let (bits, scale) = (bits as u8, self.scale_form()?);
        let scheme = Quantization::Group { bits, axis, group, msb_first, scale, zero };
        Ok(Profile::Quantized { scheme, word_bits })
    }
}

pub(super) const LAYOUT_RULE: &str = "zt.layout_rule";

pub(super) fn broken(message: impl Into<String>) -> Error {
    Error::malformed(LAYOUT_RULE, message)
}
