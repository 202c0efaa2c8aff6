//! FSDP's sharded state dict, which each rank saves to a file of its own, as verl has them do.

use std::collections::HashMap;

use super::{Ranks, absent, overlap};
use crate::error::{Error, Result};
use crate::format::HEAD_LEN;
use crate::format::pytorch::placement::{Cut, Place, Placement};
use crate::format::pytorch::read_rank;
use crate::model::{Model, Name, Tensor, limits};
use crate::open::detect;
use crate::open::listing::Listing;
use crate::ops::{Piece, assemble};

pub(super) fn read(listing: &dyn Listing, stem: &str, count: u64) -> Result<(Model, Vec<String>)> {
    limits::SHARDS.check(count)?;
    let name = |rank| format!("{stem}_world_size_{count}_rank_{rank}.pt");
    let names = Vec::from_iter((0..count).map(name));
    let (mut files, mut placements, mut missing) = (Vec::new(), Vec::new(), None);
    for (rank, name) in names.iter().enumerate() {
        if listing.has(name)? {
            let source = listing.open(name)?;
            let head = source.read_vec(0, source.len().min(HEAD_LEN))?;
            let read = detect::identify(&head, name).and_then(|_| read_rank(&source));
            let (file, placed) = read.map_err(|error| error.in_file(&source))?;
            files.push(file);
            placements.push(placed);
        } else {
            missing.get_or_insert(rank);
        }
        if missing.is_some() && !files.is_empty() {
            break;
        }
    }
    if let Some(rank) = missing {
        let tensors = files.iter().flat_map(|file| file.tensors()).map(Tensor::name);
        let sharded = tensors.clone().find(|name| placements[0].contains_key(*name));
        let tensor = sharded.or(tensors.min());
        return Err(absent(&format!("rank {rank}"), &names[rank], tensor));
    }
    let mut ranks = Ranks::new(files)?;
    for name in ranks.names() {
        let placed: Option<Vec<_>> = placements.iter().map(|placed| placed.get(&*name)).collect();
        let tensor = match placed {
            Some(placed) => join(&mut ranks, &name, &placed).map_err(|e| e.in_tensor(&name))?,
            None => ranks.replicated(&name)?,
        };
        ranks.joined.push(tensor)?;
    }
    Ok((ranks.joined, names))
}

/// The tensor `name`, from where each rank says that its piece lies.
fn join(ranks: &mut Ranks, name: &Name, placed: &[&Placement]) -> Result<Tensor> {
    let Placement { dtype, shape, .. } = placed[0];
    if let Some(rank) = placed.iter().position(|it| (it.dtype, &it.shape) != (*dtype, shape)) {
        let message = format!("ranks 0 and {rank} disagree on its type or shape");
        return Err(Error::malformed("pieces.misfit", message));
    }
    let mesh = mesh_shape(placed);
    let (mut pieces, mut holders, mut twins) = (Vec::<Piece>::new(), HashMap::new(), None);
    let mut outcome = Ok(());
    for (rank, placement) in placed.iter().enumerate() {
        let (coordinate, cuts) = match &placement.place {
            Place::Nowhere => continue,
            Place::Origin(origin) => {
                pieces.push(ranks.take(name, rank, origin.clone())?);
                continue;
            }
            Place::Mesh { coordinate, cuts } => (coordinate, cuts),
        };
        // A mesh over some of the ranks is repeated over the others.
        if let Some(&first) = holders.get(coordinate) {
            twins.get_or_insert((first, rank));
            if !ranks.are_copies(name, first, rank)? {
                return Err(overlap((first, rank)));
            }
            continue;
        }
        holders.insert(coordinate, rank);
        if cuts.iter().zip(coordinate).any(|(cut, &index)| cut.is_none() && index > 0) {
            continue;
        }
        let (origin, expected) = locate(shape, &mesh, coordinate, cuts).ok_or_else(|| {
            let message =
                format!("the placements of rank {rank} do not describe one contiguous slice of it");
            Error::unsupported("pieces.placement", message)
        })?;
        let piece = ranks.take(name, rank, origin)?;
        let found = &piece.tensor.shape;
        if *found != expected && !(found.contains(&0) && expected.contains(&0)) {
            let message = format!("the piece of rank {rank} is {found:?}, not {expected:?}");
            outcome = outcome.and(Err(Error::malformed("pieces.misfit", message)));
        }
        pieces.push(piece);
    }
    // Where one rank's file is a copy of another's, that is the cause of whatever else is wrong.
    let joined = outcome.and_then(|()| assemble(name, *dtype, shape, &pieces));
    joined.map_err(|error| twins.map_or(error, overlap))
}

/// Every rank is at hand, so their coordinates give the mesh, which each version of PyTorch
/// pickles in another form.
fn mesh_shape(placed: &[&Placement]) -> Vec<u64> {
    let mut mesh = Vec::new();
    for placement in placed {
        if let Place::Mesh { coordinate, .. } = &placement.place {
            mesh.resize(mesh.len().max(coordinate.len()), 1);
            mesh.iter_mut().zip(coordinate).for_each(|(len, index)| *len = (*len).max(index + 1));
        }
    }
    mesh
}

/// The origin and the shape of the piece at `coordinate`. Each cut divides what is left of its axis
/// as `torch.chunk` does: the last pieces may be shorter, or empty.
fn locate(
    shape: &[u64],
    mesh: &[u64],
    coordinate: &[u64],
    cuts: &[Option<Cut>],
) -> Option<(Vec<u64>, Vec<u64>)> {
    // For each axis, the dimensions of the mesh in the order in which they cut it.
    let mut orders = vec![Vec::<usize>::new(); shape.len()];
    for (dimension, cut) in cuts.iter().enumerate().rev() {
        let Some(Cut { axis, split_factor }) = *cut else { continue };
        let order = orders.get_mut(axis)?;
        let pieces =
            |cutting: &[usize]| cutting.iter().map(|&d| mesh[d]).fold(1, u64::saturating_mul);
        let position = (0..=order.len()).find(|&count| pieces(&order[..count]) == split_factor)?;
        order.insert(position, dimension);
    }
    let axes = orders.iter().zip(shape).map(|(order, &len)| {
        order.iter().fold((0, len), |(start, len), &dimension| {
            let step = len.div_ceil(mesh[dimension]);
            let skipped = step.saturating_mul(coordinate[dimension]).min(len);
            (start + skipped, step.min(len - skipped))
        })
    });
    Some(axes.unzip())
}
