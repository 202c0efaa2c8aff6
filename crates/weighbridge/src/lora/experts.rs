//! Updates of experts, which adapters and bases hold in different forms: a matrix for each expert,
//! a stack for each projection, or one stack for gate and up together.

use super::adapter::{OTHER_BASE, Update, floats};
use super::base::{no_target, unwrapped};
use crate::decode::{PIECE, Values, from_rows};
use crate::error::{Error, Result};
use crate::io::{Cached, sized, zeroed};
use crate::model::{Tensor, Type, limits};
use crate::ops;

/// The names of each projection: transformers', Mixtral's and GGUF's.
const GATE: [&str; 3] = ["gate_proj", "w1", "ffn_gate_exps"];
const UP: [&str; 3] = ["up_proj", "w3", "ffn_up_exps"];
const DOWN: [&str; 3] = ["down_proj", "w2", "ffn_down_exps"];
const GATE_AND_UP: [&str; 3] = ["gate_up_proj", "gate_up_proj", "ffn_gate_up_exps"];

/// How many values of a packed factor are unpacked at a time.
const UNPACKED_VALUES: u64 = 1 << 21;

/// What an update with a checkpoint's names changes. Its product is `[out, in]`.
pub(super) struct Target {
    /// All that stands before `.experts`.
    block: String,
    projection: [&'static str; 3],
    expert: u64,
    /// How many experts the adapter says that there are, if it does.
    count: Option<u64>,
}

/// A tensor's name, shape and type.
type Described = (String, Vec<u64>, Type);

/// A base's stacks or single experts.
pub(super) struct Experts<'a> {
    /// The tensor that a name stands for, if the base has it: its own name, shape and type.
    pub find: &'a dyn Fn(&str) -> Option<Described>,
    pub is_gguf: bool,
}

impl Target {
    pub(super) fn of(update: &Update, count: Option<u64>) -> Option<Self> {
        let (block, rest) = update.target.split_once(".experts.")?;
        let (expert, name) = match update.expert {
            Some(expert) => (expert, rest),
            None => {
                let (number, name) = rest.strip_suffix(".weight")?.split_once('.')?;
                (number.parse().ok()?, name)
            }
        };
        let mut projections = [GATE, UP, DOWN, GATE_AND_UP].into_iter();
        let projection = projections.find(|names| names[..2].contains(&name))?;
        Some(Self { block: block.to_owned(), projection, expert, count })
    }
}

impl Experts<'_> {
    /// `update` as changes to the tensors that the base has.
    pub(super) fn place(&self, target: &Target, update: Update) -> Result<Vec<Update>> {
        let rows = update.left.shape[0];
        if let Some(placed) = self.place_as(target, target.projection, &update) {
            return Ok(vec![placed?]);
        }
        let absent = || no_target(&update.target, &update.left);
        if update.lengths.is_some() || target.projection == DOWN {
            return Err(absent());
        }
        // gpt-oss alternates the rows of gate and up. The others have the gate's first.
        let alternates = self.is_gpt_oss(target);
        let position = move |side: u64, row: u64, half: u64| match alternates {
            true => 2 * row + side,
            false => side * half + row,
        };
        if target.projection == GATE_AND_UP {
            if !rows.is_multiple_of(2) {
                return Err(update.misfit(&[rows + 1, update.shape()[1]]));
            }
            let halves = [(0, GATE), (1, UP)].into_iter().map(|(side, projection)| {
                let source = move |row| position(side, row, rows / 2);
                let left = ops::gather_rows(&update.left, rows / 2, source)?;
                let half = Update { left, ..update.clone() };
                self.place_as(target, projection, &half).ok_or_else(absent)?
            });
            return halves.collect();
        }
        // The other projection's rows of the left factor are zero.
        let (side, rank) = (u64::from(target.projection == UP), update.rank());
        let values = Values::of(&update.left)?;
        let shape = vec![rows.saturating_mul(2), rank];
        let left = from_rows(&update.left.name, shape, move |row, column, out| {
            let own = if alternates { row / 2 } else { row % rows };
            out.fill(0.0);
            match position(side, own, rows) == row {
                true => values.read(own * rank + column, out),
                false => Ok(()),
            }
        })?;
        let whole = Update { left, ..update.clone() };
        Ok(vec![self.place_as(target, GATE_AND_UP, &whole).ok_or_else(absent)??])
    }

    /// `None` unless the base has `projection` as it is.
    fn place_as(
        &self,
        target: &Target,
        projection: [&str; 3],
        update: &Update,
    ) -> Option<Result<Update>> {
        let Target { block, expert, count, .. } = target;
        let single = |expert: u64| {
            let find = |name| (self.find)(&format!("{block}.experts.{expert}.{name}.weight"));
            projection[..2].iter().find_map(find)
        };
        let miscounted = |count| {
            let message =
                format!("its rank gives it {count} experts, and the base has another number");
            let error = Error::malformed("lora.shape", message).with_hint(OTHER_BASE);
            Some(Err(error.in_tensor(&update.left.name)))
        };
        if let Some((name, ..)) = single(*expert) {
            if let Some(count) = count.filter(|&count| single(count).is_some()) {
                return miscounted(count);
            }
            return Some(Ok(Update { target: name, expert: None, ..update.clone() }));
        }
        let (name, shape, dtype) = (self.find)(&match self.is_gguf {
            true => format!("blk.{}.{}.weight", layer_of(block)?, projection[2]),
            false => format!("{block}.experts.{}", projection[0]),
        })?;
        if let Some(count) = count.filter(|count| shape.first() != Some(count)) {
            return miscounted(count);
        }
        let [outputs, inputs] = update.shape();
        // gpt-oss has its stacks as `[experts, in, out]`, unless they are in ggml's blocks.
        let is_transposed = !self.is_gguf
            && dtype != Type::MXFP4
            && self.is_gpt_oss(target)
            && shape.ends_with(&[inputs, outputs]);
        let update = Update { target: name, expert: Some(*expert), ..update.clone() };
        Some(if is_transposed { update.transposed() } else { Ok(update) })
    }

    /// Only its experts have biases.
    fn is_gpt_oss(&self, Target { block, .. }: &Target) -> bool {
        let name = match self.is_gguf {
            true => format!("blk.{}.ffn_down_exps.bias", layer_of(block).unwrap_or_default()),
            false => format!("{block}.experts.down_proj_bias"),
        };
        (self.find)(&name).is_some()
    }
}

fn layer_of(block: &str) -> Option<&str> {
    unwrapped(block).strip_prefix("layers.")?.split('.').next()
}

/// Each expert's left and right factor, from peft's pair for a whole stack. A has `rank` rows for
/// each expert in turn, and B has one column for each expert, `rank` times over.
pub(super) fn unpacked(a: &Tensor, b: &Tensor, rank: u64) -> Result<Vec<(Tensor, Tensor)>> {
    let (experts, outputs) = match (&a.shape[..], &b.shape[..]) {
        (&[terms @ (1..), _], &[outputs @ (1..), same])
            if terms == same && terms.is_multiple_of(rank) =>
        {
            (terms / rank, outputs)
        }
        (one, other) => {
            let message =
                format!("{one:?} and {other:?} are no pair of rank {rank} for each expert");
            return Err(Error::malformed("lora.shape", message).in_tensor(&a.name));
        }
    };
    limits::EXPERTS.check(experts).map_err(|error| error.in_tensor(&a.name))?;
    // One expert's values are spread over all of B, so a pass over it serves a group of experts.
    let (len, packed, a) = (outputs * rank, Values::of(&floats(b)?)?, floats(a)?);
    let group = (UNPACKED_VALUES / len).clamp(1, experts);
    let groups = Cached::<Vec<f32>>::default();
    let all = Values::from_fn(packed.len(), move |start, out| {
        let first = start / len / group * group;
        let values = groups.get(first, || {
            let mut values = zeroed(group * len)?;
            let mut band = zeroed((PIECE as u64).next_multiple_of(experts))?;
            for at in (0..packed.len()).step_by(band.len()) {
                let filled = (packed.len() - at).min(band.len() as u64) as usize;
                packed.read(at, &mut band[..filled])?;
                for (index, line) in (at / experts..).zip(band[..filled].chunks(experts as usize)) {
                    let slots = values[index as usize..].iter_mut().step_by(len as usize);
                    slots.zip(&line[first as usize..]).for_each(|(slot, value)| *slot = *value);
                }
            }
            Ok(sized(values))
        })?;
        out.copy_from_slice(&values[(start - first * len) as usize..][..out.len()]);
        Ok(())
    });
    let factors = |expert: u64| {
        let all = all.clone();
        let own = Values::from_fn(len, move |start, out| all.read(expert * len + start, out));
        let left = Tensor::dense(b.name.clone(), vec![outputs, rank], own.into_part()?);
        Ok((left, ops::slice(&a, std::slice::from_ref(&(expert * rank..(expert + 1) * rank)))?))
    };
    (0..experts).map(factors).collect()
}
