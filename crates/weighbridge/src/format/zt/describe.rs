//! From a [`Tensor`] to an object of the manifest, and the content digest of such objects (§6.4).

use super::cbor::{self, Cbor, Item, MapBuilder};
use super::interpret;
use super::manifest::{HIGHEST_RANK, is_name};
use super::profile::Profile;
use super::types::PartType;
use crate::error::{Error, Result};
use crate::model::{
    ContentRule, Digest, DigestAlgorithm, Layout, Name, Part, Quantization, Tensor, Type, Value,
};

/// The keys of this format among a tensor's leftovers.
pub(super) struct Leftover;

impl Leftover {
    /// Marks an opaque layout as one of this format's.
    pub(super) const LAYOUT: &str = "zt.layout";
    /// The profile's attributes as CBOR, where they were spelled in an unusual way.
    pub(super) const ATTRIBUTES: &str = "zt.attributes";

    /// For the storage type and the name of a part's unregistered logical type.
    pub(super) fn type_keys(role: &str) -> [String; 2] {
        [format!("zt.dtype.{role}"), format!("zt.type.{role}")]
    }
}

/// An object, but for what is known only of its written parts.
pub(super) struct Description<'a> {
    pub(super) tensor: &'a Tensor,
    layout: String,
    attributes: Option<Cbor>,
    /// In the order of the tensor's parts.
    types: Vec<PartType<'a>>,
}

impl<'a> Description<'a> {
    /// The error says why the format cannot hold `tensor`.
    pub(super) fn of(tensor: &'a Tensor) -> Result<Self> {
        Self::build(tensor).map_err(|error| error.in_tensor(&tensor.name))
    }

    fn build(tensor: &'a Tensor) -> Result<Self> {
        if !holds_name(&tensor.name) || !tensor.parts.iter().all(|part| is_name(&part.role)) {
            let message = "a name in zTensor is 1 to 1024 bytes of UTF-8 without NUL";
            return Err(Error::refused("zt.name", message));
        }
        if tensor.shape.len() > HIGHEST_RANK {
            return Err(Error::refused("zt.shape", "zTensor holds at most 64 axes"));
        }
        let profile = Profile::of(tensor);
        let layout = match (&profile, &tensor.layout) {
            (Some(profile), _) => profile.layout_id(),
            (None, Layout::Opaque { name })
                if tensor.leftovers.string(Leftover::LAYOUT) == Some(name) =>
            {
                name.clone()
            }
            _ => return Err(no_place_for("zt.layout", tensor)),
        };
        let types = tensor.parts.iter().map(|part| match profile {
            Some(Profile::Gguf { .. }) => PartType::of(Type::U8),
            Some(_) => PartType::of(part.dtype),
            None => PartType::of(part.dtype).or_else(|| unregistered_type(tensor, part)),
        });
        let types = types.collect::<Option<Vec<_>>>().filter(|types| !types.is_empty());
        let types = types.ok_or_else(|| no_place_for("zt.type", tensor))?;
        let attributes = attributes(tensor, profile.as_ref(), &layout)?;
        let description = Self { tensor, layout, attributes, types };
        if !matches!(profile, Some(Profile::Dense | Profile::Gguf { .. })) {
            description.check_layout_rules()?;
        }
        Ok(description)
    }

    /// Holds the object to what a reader will ask of it: the neutral model allows a little more,
    /// and leftovers may have been forged.
    fn check_layout_rules(&self) -> Result<()> {
        let attributes = self.attributes.as_ref().map(|map| Item::parse(map.as_bytes()));
        match Profile::parse(&self.layout, attributes.transpose()?, self.tensor.shape.len())? {
            Some(profile) => interpret::apply(&profile, &mut self.tensor.clone()).map(drop),
            None => Ok(()),
        }
    }

    /// Encodes the object. `complete` adds the remaining fields to each part's map.
    pub(super) fn encode(&self, mut complete: impl FnMut(usize, MapBuilder) -> MapBuilder) -> Cbor {
        let parts = self.tensor.parts.iter().zip(&self.types).enumerate();
        let parts = parts.map(|(index, (part, dtype))| {
            let fields = MapBuilder::default()
                .with("dtype", Cbor::text(dtype.storage))
                .with_some("type", dtype.logical.map(Cbor::text));
            (Cbor::text(&part.role), complete(index, fields).finish())
        });
        MapBuilder::default()
            .with("shape", Cbor::array(self.tensor.shape.iter().copied().map(Cbor::unsigned)))
            .with("layout", Cbor::text(&self.layout))
            .with_some("attributes", self.attributes.clone())
            .with("parts", MapBuilder::from_iter(parts).finish())
            .finish()
    }
}

/// The content digest of `tensors`, whose parts have `digests`, one after another.
pub(crate) fn content_digest(
    tensors: &[Tensor],
    digests: &[Digest],
    algorithm: DigestAlgorithm,
) -> Result<Digest> {
    let mut digests = digests.iter().map(|digest| Cbor::text(digest.as_str()));
    let objects = tensors.iter().map(|tensor| {
        let object =
            Description::of(tensor)?.encode(|_, part| part.with_some("digest", digests.next()));
        Ok((Cbor::text(&tensor.name), object))
    });
    let objects = objects.collect::<Result<MapBuilder>>()?.finish();
    Ok(algorithm.of(Cbor::array([Cbor::text("zt.content/1"), objects]).as_bytes()))
}

pub(super) fn holds_name(name: &Name) -> bool {
    name.is_utf8() && is_name(name)
}

/// `value` as it is written inside `depth` maps. `None` if it is nested too deep for that.
pub(super) fn attribute_value(value: &Value, depth: usize) -> Option<Cbor> {
    let written = cbor::from_value(value);
    let nested = (0..depth).fold(written.clone(), |inner, _| Cbor::array([inner]));
    Item::parse(nested.as_bytes()).is_ok().then_some(written)
}

/// Marks the parts whose logical type forbids some bytes (appendix A), and whose they all are.
pub(super) fn set_content_rules(tensor: &mut Tensor) {
    let count = match (&tensor.layout, tensor.quantization) {
        (Layout::RowMajor, None | Some(Quantization::Mx { .. })) => Some(tensor.elements()),
        (Layout::Csr | Layout::CooByAxis, _) => tensor.listed_count().ok(),
        _ => None,
    };
    for part in &mut tensor.parts {
        part.owner.get_or_insert_with(|| tensor.name.clone().into());
        let holds_elements = [Part::DATA, Part::VALUES].contains(&part.role());
        if part.dtype == Type::BOOL {
            part.rule = Some(ContentRule::ZerosAndOnes);
        } else if part.dtype == Type::F4_E2M1 && holds_elements && count.is_some_and(|n| n % 2 == 1)
        {
            part.rule = Some(ContentRule::LastNibbleZero);
        }
    }
}

fn attributes(tensor: &Tensor, profile: Option<&Profile>, layout: &str) -> Result<Option<Cbor>> {
    let rank = tensor.shape.len();
    let own_keys = profile.map_or(&[][..], Profile::keys);
    let spelled = match tensor.leftovers.get(Leftover::ATTRIBUTES) {
        Some(Value::Bytes(bytes)) => Item::parse(bytes).ok().filter(|&map| {
            let is_own = |(key, _): (Item, Item)| key.text().is_some_and(|k| own_keys.contains(&k));
            let means_the_same = own_keys.is_empty()
                || Profile::parse(layout, Some(map), rank).is_ok_and(|p| p.as_ref() == profile);
            map.map().is_some_and(|mut entries| entries.all(is_own)) && means_the_same
        }),
        _ => None,
    };
    let mut map = match spelled.and_then(Item::map) {
        Some(entries) => entries.map(|(key, value)| (key.to_cbor(), value.to_cbor())).collect(),
        None => profile.map(|profile| profile.attributes(rank)).unwrap_or_default(),
    };
    for (key, value) in tensor.attributes.entries() {
        let is_free = holds_name(key) && !own_keys.contains(&&**key);
        let value = attribute_value(value, 4).filter(|_| is_free).ok_or_else(|| {
            Error::refused("zt.attribute", "zTensor has no place for this attribute").at_key(key)
        })?;
        map = map.with(key, value);
    }
    Ok(if spelled.is_some() { Some(map.finish()) } else { map.finish_if_any() })
}

fn unregistered_type<'a>(tensor: &'a Tensor, part: &Part) -> Option<PartType<'a>> {
    let [storage, logical] =
        Leftover::type_keys(&part.role).map(|key| tensor.leftovers.string(&key));
    PartType::parse(storage?, logical).ok().filter(|dtype| dtype.neutral == part.dtype)
}

fn no_place_for(rule: &'static str, tensor: &Tensor) -> Error {
    Error::refused(rule, format!("zTensor has no place for {}", tensor.storage()))
}
