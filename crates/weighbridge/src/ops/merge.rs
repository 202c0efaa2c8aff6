//! Merging several models' tensors of one name and shape, in `f32`. The formulas are mergekit's.

use std::sync::{Arc, Mutex, OnceLock};

use crate::decode::{PIECE, Values};
use crate::error::{Error, Result};
use crate::io::{Scratch, locked};
use crate::model::{Fill, Inputs, Name, Part, Stretch, Tensor};

/// Past this cosine two tensors count as parallel, and slerp interpolates linearly.
const PARALLEL: f64 = 0.9995;
/// A norm up to this counts as zero, and is not divided by.
const TINY_NORM: f64 = 1e-8;
/// The values in a span. Sums are taken span by span, so threads can share a tensor and still round
/// alike.
const SPAN: u64 = 1 << 20;

/// `tensors` times their `weights`, summed. There are at least two.
pub(crate) fn weighted_sum(tensors: &[&Tensor], weights: &Arc<[f32]>) -> Result<Tensor> {
    let (terms, weights) = (values_of(tensors)?, weights.clone());
    made_of(tensors, move |start, out| sum_into(&terms, &weights, start, out))
}

/// `base` plus each of `tensors`' differences from it, times its weight.
pub(crate) fn task_sum(tensors: &[&Tensor], base: &Tensor, weights: &Arc<[f32]>) -> Result<Tensor> {
    let (terms, origin, weights) = (values_of(tensors)?, Values::of(base)?, weights.clone());
    made_of(&[tensors, &[base]].concat(), move |start, out| {
        let mut scratch = Scratch::for_floats(2 * out.len());
        let (base, term) = scratch.floats().split_at_mut(out.len());
        origin.read(start, base)?;
        out.copy_from_slice(base);
        for (values, &weight) in terms.iter().zip(&*weights) {
            values.read(start, term)?;
            for ((sum, value), base) in out.iter_mut().zip(&*term).zip(&*base) {
                *sum += weight * (value - base);
            }
        }
        Ok(())
    })
}

/// The point at `share` of the arc from one tensor to the other, and the angle that this needs.
pub(crate) fn slerp(pair: [&Tensor; 2], share: f32) -> Result<(Tensor, Arc<Angle>)> {
    let angle = Arc::new(Angle {
        name: pair[0].name.clone(),
        pair: [Values::of(pair[0])?, Values::of(pair[1])?],
        share: share.into(),
        weights: OnceLock::new(),
        turn: Mutex::new(()),
    });
    let own = angle.clone();
    let merged = made_of(&pair, move |start, out| sum_into(&own.pair, &own.weights()?, start, out));
    Ok((merged?, angle))
}

/// The first of `tensors`, which hold no weights. Reading it fails where another's bytes differ.
pub(crate) fn unanimous(tensors: &[&Tensor]) -> Result<Tensor> {
    let parts = tensors.iter().map(|tensor| tensor.data().cloned()).collect::<Result<Vec<_>>>()?;
    let (dtype, len) = (parts[0].dtype, parts[0].len);
    let fill = Unanimous { name: tensors[0].name.clone(), parts };
    Ok(tensors[0].with_data(Part::computed(dtype, len, fill)))
}

fn values_of(tensors: &[&Tensor]) -> Result<Vec<Values>> {
    tensors.iter().map(|tensor| Values::of(tensor)).collect()
}

fn made_of(
    tensors: &[&Tensor],
    produce: impl Fn(u64, &mut [f32]) -> Result<()> + Send + Sync + 'static,
) -> Result<Tensor> {
    let parts = Vec::from_iter(tensors.iter().flat_map(|tensor| tensor.parts()).cloned());
    let values = Values::from_fn(tensors[0].elements(), produce).reading(&parts);
    Ok(tensors[0].with_data(values.into_part()?))
}

fn sum_into(terms: &[Values], weights: &[f32], start: u64, out: &mut [f32]) -> Result<()> {
    let mut scratch = Scratch::for_floats(out.len());
    terms[0].read(start, out)?;
    // The first term is scaled while the second is added, which saves a pass.
    let mut own_weight = weights[0];
    for (values, &weight) in terms.iter().zip(weights).skip(1) {
        let term = scratch.floats();
        values.read(start, term)?;
        out.iter_mut()
            .zip(&*term)
            .for_each(|(sum, value)| *sum = own_weight * *sum + weight * value);
        own_weight = 1.0;
    }
    Ok(())
}

/// The two squared norms and the dot product.
pub(crate) type Products = [f64; 3];

/// What slerp must know of two whole tensors. A pass can [`settle`](Self::settle) it beforehand;
/// otherwise the first read finds it.
pub(crate) struct Angle {
    name: Name,
    pair: [Values; 2],
    share: f64,
    weights: OnceLock<[f32; 2]>,
    /// Locked while summing, so that other threads wait for the sums and do not repeat them.
    turn: Mutex<()>,
}

impl Angle {
    pub(crate) fn is_settled(&self) -> bool {
        self.weights.get().is_some()
    }

    /// The number of values in each tensor.
    pub(crate) fn elements(&self) -> u64 {
        self.pair[0].len()
    }

    /// The first index and the length of each span.
    pub(crate) fn spans(&self) -> impl Iterator<Item = (u64, u64)> + use<> {
        let len = self.elements();
        (0..len).step_by(SPAN as usize).map(move |start| (start, SPAN.min(len - start)))
    }

    pub(crate) fn products(&self, (start, len): (u64, u64)) -> Result<Products> {
        let (mut scratch, mut sums) = (Scratch::for_floats(2 * PIECE), Products::default());
        for offset in (0..len).step_by(PIECE) {
            let count = (len - offset).min(PIECE as u64) as usize;
            let (one, other) = scratch.floats()[..2 * count].split_at_mut(count);
            self.pair[0].read(start + offset, one)?;
            self.pair[1].read(start + offset, other)?;
            sums = add(sums, products(one, other));
        }
        Ok(sums)
    }

    /// Takes the products of all spans, in order.
    pub(crate) fn settle(&self, spans: impl IntoIterator<Item = Products>) -> Result<[f32; 2]> {
        let sums @ [one, other, dot] = spans.into_iter().fold(Products::default(), add);
        if !sums.iter().all(|sum| sum.is_finite()) {
            let message = "it holds NaN, infinity or a huge value, so slerp finds no angle";
            return Err(Error::refused("merge.non_finite", message).in_tensor(&self.name));
        }
        let norm = |squared: f64| Some(squared.sqrt()).filter(|&it| it > TINY_NORM).unwrap_or(1.0);
        let cosine = dot / (norm(one) * norm(other));
        let weights = [1.0 - self.share, self.share].map(|share| match cosine.abs() > PARALLEL {
            true => share as f32,
            false => ((share * cosine.acos()).sin() / cosine.acos().sin()) as f32,
        });
        Ok(*self.weights.get_or_init(|| weights))
    }

    fn weights(&self) -> Result<[f32; 2]> {
        let _turn = locked(&self.turn);
        match self.weights.get() {
            Some(weights) => Ok(*weights),
            None => {
                let spans = self.spans().map(|span| self.products(span));
                self.settle(spans.collect::<Result<Vec<_>>>()?)
            }
        }
    }
}

fn add(sums: Products, more: Products) -> Products {
    std::array::from_fn(|index| sums[index] + more[index])
}

/// Each sum has 16 partial ones, which vectorise and round alike on every CPU. They are `f32` only
/// for a short run.
fn products(one: &[f32], other: &[f32]) -> Products {
    const LANES: usize = 16;
    const RUN: usize = 4096;
    let dot = |one: &[f32], other: &[f32]| {
        let (one, one_rest) = one.as_chunks::<LANES>();
        let (other, other_rest) = other.as_chunks::<LANES>();
        let mut lanes = [0.0_f32; LANES];
        for (one, other) in one.iter().zip(other) {
            for lane in 0..LANES {
                lanes[lane] += one[lane] * other[lane];
            }
        }
        let rest = one_rest.iter().zip(other_rest).map(|(one, other)| one * other);
        lanes.into_iter().chain(rest).map(f64::from).sum::<f64>()
    };
    let runs = one.chunks(RUN).zip(other.chunks(RUN));
    runs.map(|(one, other)| [dot(one, one), dot(other, other), dot(one, other)])
        .fold(Products::default(), add)
}

struct Unanimous {
    name: Name,
    parts: Vec<Part>,
}

impl Fill for Unanimous {
    fn fill(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        self.parts[0].read_checked(offset, out)?;
        for (offset, piece) in (offset..).step_by(PIECE).zip(out.chunks(PIECE)) {
            let mut other = Scratch::new(piece.len());
            for part in &self.parts[1..] {
                part.read_at(offset, other.bytes())?;
                if other.bytes() != piece {
                    let message = "it holds no weights to merge, and differs between the models";
                    return Err(Error::refused("merge.not_weights", message).in_tensor(&self.name));
                }
            }
        }
        Ok(())
    }

    fn inputs(&self, stretch: Stretch, inputs: Inputs) {
        self.parts.iter().for_each(|part| part.inputs(stretch.of(part), inputs));
    }
}
