//! From an object of the manifest to a [`Tensor`], by the rules of its layout.
//!
//! An object that is valid but cannot be interpreted, for its layout or a logical type, becomes an
//! opaque tensor: it can be listed, read as bytes and copied to another `.zt`, but never decoded.

use super::cbor::{self, Item, MapBuilder};
use super::describe::{self, Leftover};
use super::manifest::Object;
use super::profile::{LAYOUT_RULE, Profile, broken};
use crate::error::{Error, Result};
use crate::model::limits::KeyCount;
use crate::model::{Layout, Metadata, Part, Quantization, Tensor, Type, Value};

/// `parts` are the object's, in its order.
pub(super) fn tensor(object: &Object, parts: Vec<Part>, count: &mut KeyCount) -> Result<Tensor> {
    let name = object.layout.to_owned();
    let elements = parts.iter().find(|part| [Part::DATA, Part::VALUES].contains(&part.role()));
    let dtype = elements.or(parts.first()).map_or(Type::U8, Part::dtype);
    let mut tensor =
        Tensor::laid_out(object.name, object.shape.clone(), dtype, Layout::Opaque { name }, parts);

    let profile = Profile::parse(object.layout, object.attributes, object.shape.len())?;
    let interpreted = match &profile {
        Some(profile) => apply(profile, &mut tensor)?.then_some(profile),
        None => None,
    };
    let own_keys = interpreted.map_or(&[][..], Profile::keys);
    tensor.attributes = attributes(object.attributes, own_keys, count)?;
    if interpreted.is_none() {
        keep_structure(object, &mut tensor);
    }
    if let Some(stored) = object.attributes {
        keep_spelling(stored, interpreted, &mut tensor);
    }
    describe::set_content_rules(&mut tensor);
    Ok(tensor)
}

/// The entries of a checked attribute map, but for those in `skip`.
pub(super) fn attributes(
    map: Option<Item>,
    skip: &[&str],
    count: &mut KeyCount,
) -> Result<Metadata> {
    let mut metadata = Metadata::new();
    for (key, value) in map.and_then(Item::map).into_iter().flatten() {
        if let Some(key) = key.text().filter(|key| !skip.contains(key)) {
            metadata.set(key, cbor::read_value(value, count)?);
        }
    }
    Ok(metadata)
}

/// Checks an opaque `tensor` by the profile's rules, and gives it the profile's meaning if this
/// library knows that. Returns whether it does.
pub(super) fn apply(profile: &Profile, tensor: &mut Tensor) -> Result<bool> {
    let (layout, scheme) = match *profile {
        Profile::Dense => return apply_dense(tensor),
        Profile::Gguf { block_elements, block_bytes, .. } => {
            let blocks = (tensor.elements() / block_elements).checked_mul(block_bytes);
            let is_whole = tensor.elements().is_multiple_of(block_elements);
            let data = only_part(tensor)?;
            if data.dtype != Type::U8 || !is_whole || blocks != Some(data.len) {
                let (shape, len) = (&tensor.shape, data.len);
                return Err(broken(format!(
                    "{len} bytes of {} are not {shape:?} in u8 blocks of {block_elements} values \
                     and {block_bytes} bytes",
                    data.dtype
                )));
            }
            let has_whole_rows = tensor.row_len().is_multiple_of(block_elements);
            let Some(dtype) = profile.block_type().filter(|_| has_whole_rows) else {
                return Ok(false);
            };
            (tensor.dtype, tensor.parts[0].dtype, tensor.layout) = (dtype, dtype, Layout::RowMajor);
            return Ok(true);
        }
        Profile::Csr => (Layout::Csr, None),
        Profile::Coo => (Layout::CooByAxis, None),
        Profile::Quantized { scheme, word_bits } => {
            let is_grouped = matches!(scheme, Quantization::Group { .. });
            if is_grouped && tensor.dtype.bits() != Some(word_bits) {
                return Err(broken(format!(
                    "its data is {}, not its packing's word",
                    tensor.dtype
                )));
            }
            (Layout::RowMajor, Some(scheme))
        }
    };
    let mut meant = Tensor { layout, quantization: scheme, ..tensor.clone() };
    let is_known = !(meant.layout.is_sparse() && meant.dtype.is_opaque());
    if !is_known {
        // Values of an unknown type may have any size, so a stand-in lets the rest be checked.
        let listed = meant.listed_count().unwrap_or(0);
        meant.dtype = Type::U8;
        for part in meant.parts.iter_mut().filter(|part| part.role == Part::VALUES) {
            (part.dtype, part.len) = (Type::U8, listed);
        }
    }
    meant.validate().map_err(|error| error.with_rule(LAYOUT_RULE))?;
    let type_of = |role| meant.part(role).map(Part::dtype).ok();
    if type_of(Part::INDICES) != type_of(Part::POINTERS) {
        return Err(broken("its 'indices' and 'indptr' differ in type"));
    }
    if is_known {
        *tensor = meant;
    }
    Ok(is_known)
}

fn apply_dense(tensor: &mut Tensor) -> Result<bool> {
    let (len, dtype) = (only_part(tensor)?.len, tensor.dtype);
    if dtype.is_opaque() {
        return Ok(false);
    }
    if dtype.padded_byte_len(tensor.elements()) != Some(len) {
        let message = format!("{len} bytes are not {dtype} {:?}", tensor.shape);
        return Err(Error::malformed("zt.dense_size", message));
    }
    tensor.layout = Layout::RowMajor;
    Ok(true)
}

fn only_part(tensor: &Tensor) -> Result<&Part> {
    match tensor.parts.as_slice() {
        [part] if part.role == Part::DATA => Ok(part),
        _ => Err(broken("its layout has exactly one part, named 'data'")),
    }
}

fn keep_structure(object: &Object, tensor: &mut Tensor) {
    tensor.leftovers.set(Leftover::LAYOUT, object.layout);
    for part in object.parts.iter().filter(|part| part.dtype.neutral.is_opaque()) {
        let [storage, logical] = Leftover::type_keys(part.name);
        tensor.leftovers.set(&storage, part.dtype.storage);
        tensor.leftovers.set(&logical, part.dtype.logical.unwrap_or_default());
    }
}

/// Parameters can be spelled in several ways, and the content digest tells those apart.
fn keep_spelling(stored: Item, profile: Option<&Profile>, tensor: &mut Tensor) {
    let own_keys = profile.map_or(&[][..], Profile::keys);
    let entries = stored.map().into_iter().flatten();
    let own = entries.filter(|(key, _)| key.text().is_some_and(|key| own_keys.contains(&key)));
    let spelled = MapBuilder::from_iter(own.map(|(k, v)| (k.to_cbor(), v.to_cbor()))).finish();
    let usual = profile.map(|profile| profile.attributes(tensor.shape.len())).unwrap_or_default();
    let is_empty_map = own_keys.is_empty() && tensor.attributes.is_empty();
    if is_empty_map || spelled != usual.finish() {
        tensor.leftovers.set(Leftover::ATTRIBUTES, Value::Bytes(spelled.into_bytes()));
    }
}
