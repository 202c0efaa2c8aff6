//! What a pickled `DTensor` or `ShardedTensor` says of the piece that its process holds.

use super::pickle::{Item, Object, Pickle};
use super::storage::{element_type, natural};
use crate::error::{Error, Result};
use crate::model::Type;

const WITH_CLASS: &str = "torch._tensor._rebuild_from_type_v2";

/// Where one rank's piece lies in its tensor.
pub(crate) struct Placement {
    pub(crate) dtype: Type,
    /// Of the whole tensor.
    pub(crate) shape: Vec<u64>,
    pub(crate) place: Place,
}

pub(crate) enum Place {
    /// The index of its first element.
    Origin(Vec<u64>),
    /// The rank's coordinate in a device mesh, and what each dimension of the mesh does to the
    /// tensor: `None` replicates it.
    Mesh { coordinate: Vec<u64>, cuts: Vec<Option<Cut>> },
    /// The rank has no piece.
    Nowhere,
}

/// `Shard(axis)`, or `_StridedShard(axis, split_factor)`.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Cut {
    pub(crate) axis: usize,
    /// Into how many pieces later dimensions of the mesh have cut the axis before this one does.
    pub(crate) split_factor: u64,
}

/// The placement and the call that makes the local piece, if `object` is a distributed tensor.
pub(super) fn of(pickle: &Pickle, object: &Object) -> Result<Option<(Placement, Option<Item>)>> {
    let Some((WITH_CLASS, &[_, class, arguments, state])) = pickle.call(object) else {
        return Ok(None);
    };
    let (class, local) = match pickle.distributed_class(class) {
        Some(class @ "DTensor") => (class, in_mesh(pickle, state)),
        Some(class @ "ShardedTensor") => (class, at_origin(pickle, state)),
        _ => return Ok(None),
    };
    let read = || {
        let (&[_, dtype, shape, ..], (place, local)) = (pickle.sequence(arguments)?, local?) else {
            return None;
        };
        let (dtype, shape) = (element_type(pickle.global(dtype)?)?, pickle.axes(shape)?);
        Some((Placement { dtype, shape, place }, local))
    };
    let is_untouched = object.state.is_none() && object.items.is_empty();
    read().filter(|_| is_untouched).map(Some).ok_or_else(|| {
        let message = format!(
            "this {class} is not simply sharded or replicated: it may be a partial sum, or have \
             several pieces in one rank"
        );
        Error::unsupported("pieces.placement", message)
            .with_hint("save the model with torch.distributed.checkpoint, or gather it first")
    })
}

fn in_mesh(pickle: &Pickle, state: Item) -> Option<(Place, Option<Item>)> {
    let spec = pickle.in_state(state, "_spec")?;
    let coordinate = match pickle.field(pickle.field(spec, "mesh")?, "_coordinate_on_dim")? {
        Item::None => return Some((Place::Nowhere, None)),
        coordinate => pickle.axes(coordinate)?,
    };
    let cut = |&placement: &Item| {
        let number = |name| natural(pickle.field(placement, name)?);
        let split_factor = match pickle.class_of(placement)? {
            "Replicate" => return Some(None),
            "Shard" => 1,
            "_StridedShard" => number("split_factor")?,
            _ => return None,
        };
        Some(Some(Cut { axis: number("dim")?.try_into().ok()?, split_factor }))
    };
    let placements = pickle.sequence(pickle.field(spec, "placements")?)?;
    (placements.len() == coordinate.len()).then_some(())?;
    let cuts = placements.iter().map(cut).collect::<Option<_>>()?;
    // Newer versions can also state another order in which the mesh's dimensions cut an axis.
    let orders = pickle.field(spec, "shard_order").and_then(|orders| pickle.sequence(orders));
    for &order in orders.unwrap_or(&[]).iter().take(coordinate.len()) {
        let (_, &[_, dimensions]) = pickle.call(pickle.object(order)?)? else { return None };
        pickle.axes(dimensions)?.is_sorted().then_some(())?;
    }
    Some((Place::Mesh { coordinate, cuts }, Some(pickle.in_state(state, "_local_tensor")?)))
}

/// The state of a `ShardedTensor` starts with its local shards.
fn at_origin(pickle: &Pickle, state: Item) -> Option<(Place, Option<Item>)> {
    match *pickle.sequence(*pickle.sequence(state)?.first()?)? {
        [] => Some((Place::Nowhere, None)),
        [shard] => {
            let origin = pickle.field(pickle.field(shard, "metadata")?, "shard_offsets")?;
            Some((Place::Origin(pickle.axes(origin)?), Some(pickle.field(shard, "tensor")?)))
        }
        _ => None,
    }
}
