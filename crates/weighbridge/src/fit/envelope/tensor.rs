//! What the envelope says of single tensors.

use serde::{Deserialize, Serialize};
use serde_json::Value as Json;

use super::value::{self, Entry};
use crate::error::{Error, Result};
use crate::model::{Layout, Part, Quantization, Tensor, Type, planes};
use crate::ops;

/// A tensor that is stored natively, but for details that do not bear on its values.
#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Annotated {
    pub(super) name: String,
    /// Stored with shape `[1]`.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(super) scalar: bool,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) attributes: Vec<Entry>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) leftovers: Vec<Entry>,
}

impl Annotated {
    pub(super) fn restore(&self, mut tensor: Tensor) -> Option<Tensor> {
        if self.scalar {
            (tensor.is_plain() && tensor.shape == [1]).then_some(())?;
            tensor.shape.clear();
        }
        value::restore_all(&self.attributes, &mut tensor.attributes)?;
        value::restore_all(&self.leftovers, &mut tensor.leftovers)?;
        Some(tensor)
    }
}

/// A tensor whose bytes are stored as one vector of `u8`: its parts, then its members', in order.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Wrapped {
    /// The name of the vector.
    pub(super) stored_as: String,
    tensor: Description,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Description {
    name: Json,
    #[serde(rename = "type")]
    dtype: String,
    shape: Vec<u64>,
    layout: Layout,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    quantization: Option<Quantization>,
    /// Role, type and length in bytes.
    parts: Vec<(String, String, u64)>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    members: Vec<Description>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    attributes: Vec<Entry>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    leftovers: Vec<Entry>,
}

impl Wrapped {
    /// The description, and the vector to store.
    pub(super) fn new(tensor: &Tensor, stored_as: &str) -> Result<(Self, Tensor)> {
        let mut pieces = Vec::new();
        let description = Description::new(tensor, &mut pieces)?;
        let vector = match &pieces[..] {
            [] => Tensor::new(stored_as, Type::U8, &[0], [])?,
            [only] => only.renamed(stored_as),
            _ => ops::concatenate(stored_as, vec![tensor.byte_len()], &pieces)?,
        };
        Ok((Self { stored_as: stored_as.to_owned(), tensor: description }, vector))
    }

    pub(super) fn restore(&self, vector: &Tensor) -> Result<Tensor> {
        let (bytes, mut used) = (vector.data()?, 0);
        let tensor =
            self.tensor.build(bytes, &mut used).filter(|_| used == bytes.len).ok_or_else(|| {
                Error::malformed("envelope.wrapped", "its description does not fit its bytes")
                    .in_tensor(&self.stored_as)
            })?;
        tensor.validate()?;
        Ok(tensor)
    }
}

impl Description {
    fn new(tensor: &Tensor, pieces: &mut Vec<Tensor>) -> Result<Self> {
        for part in &tensor.parts {
            part.check_decodable()?;
            // Every consumer of bit planes must check them.
            let is_planes = tensor.layout == Layout::BitPlanes && part.role() == Part::DATA;
            let bytes = if is_planes { planes::checked(tensor)? } else { part.clone() };
            pieces.push(Tensor::dense("", vec![part.len], bytes.with_dtype(Type::U8)));
        }
        let describe = |part: &Part| (part.role().to_owned(), part.dtype.to_string(), part.len);
        Ok(Self {
            name: value::encode_text(tensor.name.stored()),
            dtype: tensor.dtype.to_string(),
            shape: tensor.shape.clone(),
            layout: tensor.layout.clone(),
            quantization: tensor.quantization,
            parts: tensor.parts.iter().map(describe).collect(),
            members: tensor
                .members
                .iter()
                .map(|member| Self::new(member, pieces))
                .collect::<Result<_>>()?,
            attributes: value::entries(&tensor.attributes),
            leftovers: value::entries(&tensor.leftovers),
        })
    }

    fn build(&self, bytes: &Part, used: &mut u64) -> Option<Tensor> {
        let mut parts = Vec::new();
        for (role, dtype, len) in &self.parts {
            let part = bytes.range(*used, *len)?;
            parts.push(part.with_dtype(Type::from_stored_name(dtype)?).with_role(role.clone()));
            *used += len;
        }
        let (name, dtype) = (value::decode_name(&self.name)?, Type::from_stored_name(&self.dtype)?);
        let mut tensor =
            Tensor::laid_out(name, self.shape.clone(), dtype, self.layout.clone(), parts);
        tensor.quantization = self.quantization;
        tensor.members =
            self.members.iter().map(|member| member.build(bytes, used)).collect::<Option<_>>()?;
        value::restore_all(&self.attributes, &mut tensor.attributes)?;
        value::restore_all(&self.leftovers, &mut tensor.leftovers)?;
        Some(tensor)
    }
}
