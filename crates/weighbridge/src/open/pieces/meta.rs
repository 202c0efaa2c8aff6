//! Meta's `consolidated.NN.pth`: one file for each tensor-parallel rank.
//!
//! The files say neither how a tensor was cut nor how many ranks there are. The first follows from
//! the names in Meta's Llama code, and the second from the size of the query matrix.

use serde::Deserialize;

use super::{Ranks, Set, absent, overlap};
use crate::error::Result;
use crate::model::{Model, Name, Tensor};
use crate::open::folder::PARAMS;
use crate::open::listing::Listing;
use crate::open::{shards, side_files};
use crate::ops::assemble;

/// Two digits count no more.
const MOST_RANKS: usize = 100;
const QUERIES: &str = "layers.0.attention.wq.weight";
const KEYS_AND_VALUES: [&str; 2] = ["attention.wk", "attention.wv"];
/// Column-parallel layers give each rank some outputs, and row-parallel ones some inputs.
const BY_OUTPUTS: [&str; 6] = [
    "attention.wq",
    "attention.wk",
    "attention.wv",
    "feed_forward.w1",
    "feed_forward.w3",
    "output",
];
const BY_INPUTS: [&str; 2] = ["attention.wo", "feed_forward.w2"];

#[derive(Default, Deserialize)]
struct Params {
    n_heads: Option<u64>,
    n_kv_heads: Option<usize>,
    head_dim: Option<u64>,
}

/// The set of which the file of rank `named` is known to be there.
pub(super) fn read(
    listing: &dyn Listing,
    named: usize,
    extension: &str,
) -> Result<(Model, Vec<String>)> {
    let file = |rank: usize| format!("consolidated.{rank:02}.{extension}");
    let mut names = Vec::new();
    while names.len() < MOST_RANKS && listing.has(&file(names.len()))? {
        names.push(file(names.len()));
    }
    let count = names.len();
    let at_hand = if count > 0 { names.clone() } else { vec![file(named)] };
    let mut files = shards::read_each(listing, &at_hand)?;
    let params = listing.has(PARAMS)?.then(|| side_files::open(listing, PARAMS)?.json());
    let params: Params = params.transpose()?.unwrap_or_default();

    let is_later = |name: &String| matches!(Set::of(name), Some(Set::Meta { rank, extension: e }) if rank >= count && e == extension);
    let queries = files[0].get(QUERIES);
    let (rows, width) = match queries.map(Tensor::shape) {
        Some(&[rows, width]) => (rows, Some(width)),
        _ => (0, None),
    };
    let stated = params.n_heads.zip(params.head_dim).map(|(heads, len)| heads.saturating_mul(len));
    let is_short =
        width.is_some_and(|width| rows.saturating_mul(count as u64) < stated.unwrap_or(width));
    if named >= count || is_short || listing.names()?.iter().any(is_later) {
        let tensor = queries.or(files[0].tensors().first()).map(Tensor::name);
        return Err(absent(&format!("rank {count}"), &file(count), tensor));
    }
    if count == 1 {
        return Ok((files.remove(0), names));
    }
    // Only its checksums show that one rank's file is a copy of another's.
    let crc = |rank: usize| files[rank].get(QUERIES)?.parts.first()?.digest();
    let mut pairs = (1..count).flat_map(|other| (0..other).map(move |one| (one, other)));
    if let Some(twins) = pairs.find(|&(one, other)| crc(one).is_some() && crc(one) == crc(other)) {
        return Err(overlap(twins).in_tensor(QUERIES));
    }
    let mut ranks = Ranks::new(files)?;
    for name in ranks.names() {
        let tensor = join(&mut ranks, &name, width, &params)?;
        ranks.joined.push(tensor)?;
    }
    Ok((ranks.joined, names))
}

/// `width` is the model's hidden size.
fn join(ranks: &mut Ranks, name: &Name, width: Option<u64>, params: &Params) -> Result<Tensor> {
    let first = ranks.files[0].tensor(name)?;
    let (dtype, mut shape, count) = (first.dtype, first.shape.clone(), ranks.files.len());
    let (layer, kind) = name.rsplit_once('.').unwrap_or_default();
    let inner = layer.strip_prefix("layers.").and_then(|rest| rest.split_once('.'));
    let layer = inner.map_or(layer, |(_, inner)| inner);
    let axis = match (kind, &shape[..]) {
        ("weight", [_, _]) | ("bias", [_]) if BY_OUTPUTS.contains(&layer) => 0,
        ("weight", [_, _]) if BY_INPUTS.contains(&layer) => 1,
        // Llama 1 and 2 cut each token's vector. Llama 3 divides the vocabulary.
        ("weight", &[_, len]) if layer == "tok_embeddings" && width.is_some() => {
            usize::from(Some(len) != width)
        }
        ("weight", [_]) if layer.ends_with("norm") => return ranks.first(name),
        _ => return ranks.replicated(name),
    };
    // With more ranks than key-value heads, neighbouring ranks hold the same head.
    let heads = params.n_kv_heads.filter(|_| KEYS_AND_VALUES.contains(&layer));
    let copies = heads.and_then(|heads| count.checked_div(heads)).unwrap_or(1).max(1);
    let mut pieces = Vec::new();
    for rank in (0..count).step_by(copies) {
        let mut origin = vec![0; shape.len()];
        origin[axis] = shape[axis].saturating_mul(pieces.len() as u64);
        pieces.push(ranks.take(name, rank, origin)?);
    }
    shape[axis] = shape[axis].saturating_mul(pieces.len() as u64);
    assemble(name, dtype, &shape, &pieces)
}
