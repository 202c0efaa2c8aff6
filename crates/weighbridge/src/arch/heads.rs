//! The regrouping of heads that latent and linear attention need, each beside its inverse. All
//! are lazy.

use super::changes::flatten;
use super::config::Config;
use super::dim::Dim::{self, Heads, Product, Setting, Sum};
use super::row::Tiling;
use crate::decode::Values;
use crate::error::{Error, Result};
use crate::model::{Tensor, Type};
use crate::ops;

/// The width of the compressed keys and values.
pub(super) const LATENT: Dim = Setting("kv_lora_rank");
/// The part of a key that the rope does not turn.
pub(super) const LATENT_KEY: Dim = Setting("qk_nope_head_dim");
pub(super) const LATENT_VALUE: Dim = Setting("v_head_dim");

pub(super) const LINEAR_KEY_HEADS: Dim = Setting("linear_num_key_heads");
pub(super) const LINEAR_VALUE_HEADS: Dim = Setting("linear_num_value_heads");
pub(super) const LINEAR_HEAD_SIZE: Dim = Setting("linear_value_head_dim");

/// The shape of the matrix that expands the latent into each head's key, then its value.
pub(super) fn latent_shape(config: &Config) -> Result<[u64; 2]> {
    Ok([config.dim(Product(&[Heads, Sum(&[LATENT_KEY, LATENT_VALUE])]))?, config.dim(LATENT)?])
}

pub(super) fn split_latent(expansion: &Tensor, config: &Config, keys: bool) -> Result<Tensor> {
    let (heads, key_rows) = (config.dim(Heads)?, config.dim(LATENT_KEY)?);
    let rows = expansion.shape[0] / heads;
    let stack = Tensor { shape: vec![heads, rows, expansion.shape[1]], ..expansion.clone() };
    match keys {
        true => ops::transpose(&unblocked(&ops::slice(&stack, &[0..heads, 0..key_rows])?)?),
        false => ops::slice(&stack, &[0..heads, key_rows..rows]),
    }
}

/// `keys` and `values` must have one float type.
pub(super) fn join_latent(keys: &Tensor, values: &Tensor) -> Result<Tensor> {
    let (heads, key_rows, value_rows) = (keys.shape[0], keys.shape[2], values.shape[1]);
    let rows = key_rows + value_rows;
    let pieces = [ops::transpose(keys)?, values.clone()];
    let both = ops::concatenate(&keys.name, vec![heads * rows, keys.shape[1]], &pieces)?;
    ops::gather_rows(&both, heads * rows, move |row| match (row / rows, row % rows) {
        (head, row) if row < key_rows => head * key_rows + row,
        (head, row) => heads * key_rows + head * value_rows + row - key_rows,
    })
}

pub(super) fn tile(tensor: &Tensor, config: &Config, tiling: Tiling) -> Result<Tensor> {
    let tiled = regroup(tensor, config, tiling, config.dim(LINEAR_KEY_HEADS)?)?;
    match tiling {
        // Rounded from f64, the result does not depend on the system's `expf`.
        Tiling::Decay => mapped(&tiled, |logarithm| Some(-logarithm.exp())),
        _ => Ok(tiled),
    }
}

pub(super) fn untile(tensor: &Tensor, config: &Config, tiling: Tiling) -> Result<Tensor> {
    let per_key_head = config.dim(LINEAR_VALUE_HEADS)? / config.dim(LINEAR_KEY_HEADS)?;
    let grouped = regroup(tensor, config, tiling, per_key_head)?;
    match tiling {
        Tiling::Decay => mapped(&grouped, |rate| (rate <= 0.0).then(|| (-rate).ln())),
        Tiling::Filters => {
            Ok(Tensor { shape: vec![tensor.shape[0], 1, tensor.shape[1]], ..grouped })
        }
        _ => Ok(grouped),
    }
}

/// Value heads that lie in `groups` equal groups, reordered to take one from each group in turn.
fn regroup(tensor: &Tensor, config: &Config, tiling: Tiling, groups: u64) -> Result<Tensor> {
    let (heads, size) = (config.dim(LINEAR_VALUE_HEADS)?, config.dim(LINEAR_HEAD_SIZE)?);
    if groups == 1 || groups == heads {
        return Ok(tensor.clone());
    }
    let source = move |head: u64| head % groups * (heads / groups) + head / groups;
    let rows = tensor.shape[0];
    if tiling == Tiling::Columns {
        let runs = flatten(&Tensor { shape: vec![rows, heads, size], ..unblocked(tensor)? });
        let moved = move |run| run - run % heads + source(run % heads);
        let gathered = ops::gather_rows(&runs, rows * heads, moved)?;
        return Ok(Tensor { shape: tensor.shape.clone(), ..gathered });
    }
    let size = if matches!(tiling, Tiling::Rows | Tiling::Filters) { size } else { 1 };
    let first = rows - heads * size;
    ops::gather_rows(tensor, rows, move |row| match row.checked_sub(first) {
        Some(row) => first + source(row / size) * size + row % size,
        None => row,
    })
}

/// `tensor` in a type whose rows can be cut anywhere.
fn unblocked(tensor: &Tensor) -> Result<Tensor> {
    match tensor.dtype.is_quantized() {
        true => ops::cast(tensor, Type::F32),
        false => Ok(tensor.clone()),
    }
}

/// `tensor` with `change` applied to each rate of decay, or to its logarithm.
fn mapped(tensor: &Tensor, change: fn(f64) -> Option<f64>) -> Result<Tensor> {
    let (source, name) = (Values::of(tensor)?, tensor.name.clone());
    let values = Values::from_fn(source.len(), move |start, out| {
        source.read(start, out)?;
        for value in out {
            let fault = || Error::malformed("arch.decay", format!("{value} is no rate of decay"));
            *value = change((*value).into()).ok_or_else(|| fault().in_tensor(&name))? as f32;
        }
        Ok(())
    });
    Ok(tensor.with_data(values.into_part()?))
}
