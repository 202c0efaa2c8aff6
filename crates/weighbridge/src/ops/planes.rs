//! A weight as PTQTP planes, each a tensor of its own that is computed as it is read.
//!
//! A file holds one plane after another, but one fit gives the scales of all. So the scales wait
//! until every plane has had them, as far as the memory budget goes. The others are fitted again,
//! with the same result.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};

use crate::codec::SimdPath;
use crate::codec::ptqtp::{GROUP, Loss, Method, PLANE_BYTES, Scales};
use crate::decode::Values;
use crate::error::{Error, Result};
use crate::io::{Lease, Scratch, locked};
use crate::model::{Fill, Name, Notes, Part, Tensor, Type};

/// Enough groups that lanes seldom idle at the end of a piece.
const PIECE_GROUPS: usize = 256;
const PIECE_BYTES: usize = PIECE_GROUPS * PLANE_BYTES;

/// The key that marks a file's planes as parts of weights, and the one version there is.
pub(crate) const PTQTP_VERSION: (&str, u32) = ("fucina.ptqtp.version", 1);
/// Set to 1 where every weight's scales are tied.
pub(crate) const PTQTP_TIED: &str = "fucina.ptqtp.tie_scales";

/// A weight's number, and a piece's number within it.
type PieceKey = (usize, u64);
type Slot = Arc<Mutex<Waiting>>;

#[derive(Default)]
struct Waiting {
    scales: Option<Vec<Scales>>,
    planes_served: usize,
}

/// Turns the weights of one model into planes.
pub(crate) struct PlaneSolver {
    method: Method,
    waiting: Mutex<HashMap<PieceKey, (Slot, Lease)>>,
    /// By piece, so that the sums do not depend on which thread was first.
    losses: Mutex<Vec<(Name, BTreeMap<u64, Loss>)>>,
}

pub(crate) fn plane_name(weight: &str, plane: usize) -> String {
    format!("{weight}.ptqtp{plane}")
}

impl PlaneSolver {
    /// What the planes lose is told in `notes`, once they have been read.
    pub(crate) fn new(method: Method, notes: &mut Notes) -> Arc<Self> {
        let (waiting, losses) = Default::default();
        let solver = Arc::new(Self { method, waiting, losses });
        let finished = solver.clone();
        notes.push_finding(move || Self::error_note(&finished.losses_by_weight()));
        solver
    }

    /// The planes of `tensor`, with its shape.
    pub(crate) fn planes(self: &Arc<Self>, tensor: &Tensor) -> Result<Vec<Tensor>> {
        let len = Tensor::dense_byte_len(Type::TQ2_0, &tensor.shape)?;
        let (values, path) = (Values::of(tensor)?, SimdPath::current()?);
        let mut losses = locked(&self.losses);
        let weight = losses.len();
        losses.push((tensor.name.clone(), BTreeMap::new()));
        let planes = (0..self.method.planes).map(|index| {
            let plane = Plane { solver: self.clone(), values: values.clone(), path, weight, index };
            let data = Part::computed(Type::TQ2_0, len, plane);
            tensor.with_data(data).renamed(&plane_name(&tensor.name, index))
        });
        Ok(planes.collect())
    }

    fn slot(&self, key: PieceKey) -> Slot {
        let mut waiting = locked(&self.waiting);
        if !waiting.contains_key(&key) {
            let lease = Lease::take((PIECE_GROUPS * size_of::<Scales>()) as u64);
            waiting.extend(lease.map(|lease| (key, (Slot::default(), lease))));
        }
        waiting.get(&key).map_or_else(Slot::default, |(slot, _)| slot.clone())
    }

    fn losses_by_weight(&self) -> Vec<(Name, Loss)> {
        let total =
            |(name, pieces): &(Name, BTreeMap<u64, Loss>)| (name.clone(), sum(pieces.values()));
        locked(&self.losses).iter().map(total).collect()
    }

    fn error_note(losses: &[(Name, Loss)]) -> Option<String> {
        let relative = |loss: &Loss| (loss.squared_error / loss.squared_weights).sqrt();
        let nonzero = losses.iter().filter(|(_, loss)| loss.squared_weights > 0.0);
        let (name, worst) = nonzero.max_by(|a, b| relative(&a.1).total_cmp(&relative(&b.1)))?;
        let (all, worst) = (relative(&sum(losses.iter().map(|row| &row.1))), relative(worst));
        Some(format!("PTQTP's relative error is {all:.4}, and at most {worst:.4}, in '{name}'"))
    }
}

fn sum<'a>(losses: impl Iterator<Item = &'a Loss>) -> Loss {
    let mut total = Loss::default();
    losses.for_each(|&loss| total += loss);
    total
}

struct Plane {
    solver: Arc<PlaneSolver>,
    values: Values,
    path: SimdPath,
    weight: usize,
    index: usize,
}

impl Plane {
    fn fill_piece(&self, piece: u64, waiting: &mut Waiting, out: &mut [u8]) -> Result<()> {
        let (solver, method) = (&self.solver, self.solver.method);
        let mut scratch = Scratch::for_floats(out.len() / PLANE_BYTES * GROUP);
        let values = scratch.floats();
        self.values.read(piece * (PIECE_GROUPS * GROUP) as u64, values)?;
        let fitted = waiting.scales.take().map_or_else(|| method.fit(self.path, values), Ok);
        let blame = |error: Error| error.in_tensor(&locked(&solver.losses)[self.weight].0);
        let scales = waiting.scales.insert(fitted.map_err(blame)?);
        let loss = method.pack(self.path, values, scales, self.index, out);
        locked(&solver.losses)[self.weight].1.insert(piece, loss);
        waiting.planes_served += 1;
        if waiting.planes_served == method.planes {
            locked(&solver.waiting).remove(&(self.weight, piece));
        }
        Ok(())
    }
}

impl Fill for Plane {
    fn granule(&self) -> usize {
        PIECE_BYTES
    }

    fn fill(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        // Another thread may be fitting these pieces for another plane. Leaving its current one for
        // last makes the two share the work.
        let mut taken = Vec::new();
        for (piece, out) in (offset / PIECE_BYTES as u64..).zip(out.chunks_mut(PIECE_BYTES)) {
            let slot = self.solver.slot((self.weight, piece));
            match slot.try_lock() {
                Ok(mut waiting) => self.fill_piece(piece, &mut waiting, out)?,
                Err(_) => taken.push((piece, slot.clone(), out)),
            }
        }
        taken
            .into_iter()
            .try_for_each(|(piece, slot, out)| self.fill_piece(piece, &mut locked(&slot), out))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn planes_are_the_same_whether_or_not_their_scales_waited() {
        let values = (0..600 * GROUP as u32).map(|i| (i.wrapping_mul(i) % 1009) as f32 - 500.0);
        let bytes = Vec::from_iter(values.flat_map(f32::to_le_bytes));
        let tensor = Tensor::new("w", Type::F32, &[2, 300, 256], bytes).unwrap();
        let read_planes = |are_forgotten: bool| {
            let solver =
                PlaneSolver::new(Method { planes: 2, is_tied: false }, &mut Notes::default());
            let planes = solver.planes(&tensor).unwrap();
            let first = planes[0].data().unwrap().to_vec().unwrap();
            locked(&solver.waiting).retain(|_, _| !are_forgotten);
            let second = planes[1].data().unwrap().to_vec().unwrap();
            (first, second, solver.losses_by_weight())
        };
        assert!(read_planes(true) == read_planes(false));
    }
}
