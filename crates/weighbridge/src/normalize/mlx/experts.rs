//! A layer's experts. mlx-lm keeps one stack, `[experts, out, in]`, for each projection.

use std::ops::Range;

use crate::error::{Error, Result};
use crate::model::{Model, Tensor, Type, limits};
use crate::ops;

/// Each projection's name in a checkpoint, and in mlx-lm.
type Projections = &'static [(&'static str, &'static str)];

pub(super) const GATED: Projections =
    &[("gate_proj", "gate_proj"), ("up_proj", "up_proj"), ("down_proj", "down_proj")];

#[derive(Clone, Copy)]
pub(super) struct Experts {
    /// What stands between a block's name and a projection's in mlx-lm.
    pub(super) stack: &'static str,
    pub(super) saved: Saved,
}

/// How the family's checkpoints are published.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Saved {
    /// A matrix for each expert and projection.
    Apart(Projections),
    /// Two stacks, one of them with the gate's rows and then the up projection's.
    Fused,
    /// The same under Granite's names.
    Granite,
    /// gpt-oss alternates gate and up, has biases, and has its matrices as `[in, out]`.
    Interleaved,
}

impl Experts {
    /// The ends of the names of the fused stacks: gate and up, then down.
    fn fused_names(self) -> [&'static str; 2] {
        match self.saved {
            Saved::Granite => [".input_linear.weight", ".output_linear.weight"],
            _ => [".experts.gate_up_proj", ".experts.down_proj"],
        }
    }

    fn projections(self) -> Projections {
        if let Saved::Apart(projections) = self.saved { projections } else { GATED }
    }

    /// The stacks that take the place of `tensor`, if it holds experts. Whichever way a family is
    /// published, trainers and quantizers save it both fused and apart.
    pub(super) fn stacked(self, tensor: &Tensor, model: &Model) -> Result<Option<Vec<Tensor>>> {
        match self.stacked_from_fused(tensor)? {
            None => self.stacked_from_matrices(tensor, model),
            stacks => Ok(stacks),
        }
    }

    fn stacked_from_fused(self, tensor: &Tensor) -> Result<Option<Vec<Tensor>>> {
        let (name, leaf) = match tensor.name.strip_suffix("_bias") {
            Some(name) => (name, "bias"),
            None => (tensor.name(), "weight"),
        };
        let block_of = |end| {
            name.strip_suffix(end).or_else(|| name.strip_suffix(".weight")?.strip_suffix(end))
        };
        let [both, down] = self.fused_names().map(block_of);
        let Some(block) = both.or(down) else { return Ok(None) };
        let is_interleaved = self.saved == Saved::Interleaved;
        let stack = match (leaf, tensor.shape.len()) {
            ("weight", 3) if is_interleaved => ops::transpose(tensor)?,
            ("weight", 3) | ("bias", 2) => tensor.clone(),
            _ => return Err(misshapen(tensor, "is no stack of experts")),
        };
        let named = |stack: Tensor, projection: &str| {
            stack.renamed(&format!("{block}{}{projection}.{leaf}", self.stack))
        };
        if down.is_some() {
            return Ok(Some(vec![named(stack, self.projections().last().map_or("", |it| it.1))]));
        }
        let (count, half) = (stack.shape[0], stack.shape[1] / 2);
        if stack.shape[1] != 2 * half {
            return Err(misshapen(tensor, "has no two halves"));
        }
        let side = |side: u64| match is_interleaved {
            true => reordered_rows(&stack, half, move |row| 2 * row + side),
            false => stack.slice(&[0..count, side * half..(side + 1) * half]),
        };
        Ok(Some(vec![named(side(0)?, "gate_proj"), named(side(1)?, "up_proj")]))
    }

    /// The first expert's matrix stands for its stack, and the others for nothing.
    fn stacked_from_matrices(self, tensor: &Tensor, model: &Model) -> Result<Option<Vec<Tensor>>> {
        let found = tensor.name.split_once(".experts.").and_then(|(block, rest)| {
            let (number, rest) = rest.split_once('.')?;
            let (own, leaf) = rest.split_once('.')?;
            let (_, projection) = self.projections().iter().chain(GATED).find(|it| it.0 == own)?;
            Some((block, number.parse::<u64>().ok()?, rest, format!("{projection}.{leaf}")))
        });
        let Some((block, number, rest, stack_end)) = found else { return Ok(None) };
        let name_of = |number| format!("{block}.experts.{number}.{rest}");
        if number > 0 {
            return model.tensor(&name_of(number - 1)).map(|_| Some(Vec::new()));
        }
        let matrices = Vec::from_iter((0..).map_while(|number| model.get(&name_of(number))));
        if let Some(other) = matrices.iter().find(|other| other.shape != tensor.shape) {
            return Err(misshapen(other, "is not the shape of the first expert"));
        }
        let shape = [&[matrices.len() as u64], &tensor.shape[..]].concat();
        let name = format!("{block}{}{stack_end}", self.stack);
        Ok(Some(vec![ops::concatenate(&name, shape, &of_one_type(&matrices)?)?]))
    }

    /// The block, the projection and the leaf in the name of one of mlx-lm's stacks.
    pub(super) fn parse(self, name: &str) -> Option<(&str, &str, &str)> {
        let (block, rest) = name.split_once(self.stack)?;
        let (projection, leaf) = rest.split_once('.')?;
        let own = self.projections().iter().find(|it| it.1 == projection)?.0;
        ["weight", "bias"].contains(&leaf).then_some((block, own, leaf))
    }

    /// What the published checkpoint has in the place of `tensor`, if that is a stack.
    pub(super) fn unstacked(self, tensor: &Tensor, model: &Model) -> Result<Option<Vec<Tensor>>> {
        let Some((block, projection, leaf)) = self.parse(&tensor.name) else { return Ok(None) };
        let (("weight", &[count, _, _]) | ("bias", &[count, _])) = (leaf, &tensor.shape[..]) else {
            return Err(misshapen(tensor, "is no stack of experts"));
        };
        limits::EXPERTS.check(count).map_err(|error| error.in_tensor(&tensor.name))?;
        if let Saved::Apart(_) = self.saved {
            let matrix = |number| {
                let name = format!("{block}.experts.{number}.{projection}.{leaf}");
                Ok(entries(tensor, number..number + 1)?
                    .reshaped(&tensor.shape[1..])?
                    .renamed(&name))
            };
            return (0..count).map(matrix).collect::<Result<_>>().map(Some);
        }
        let sibling = |own| model.tensor(&format!("{block}{}{own}.{leaf}", self.stack));
        let [both, down] = self.fused_names();
        let (mut stack, end) = match projection {
            "down_proj" => (tensor.clone(), down),
            "gate_proj" => (side_by_side(tensor, sibling("up_proj")?)?, both),
            _ => return sibling("gate_proj").map(|_| Some(Vec::new())),
        };
        if self.saved == Saved::Interleaved && end == both {
            let half = tensor.shape[1];
            stack = reordered_rows(&stack, stack.shape[1], move |row| row % 2 * half + row / 2)?;
        }
        if self.saved == Saved::Interleaved && leaf == "weight" {
            stack = ops::transpose(&stack)?;
        }
        let suffix = if leaf == "bias" { "_bias" } else { "" };
        Ok(Some(vec![stack.renamed(&format!("{block}{end}{suffix}"))]))
    }
}

pub(super) fn misshapen(tensor: &Tensor, problem: &str) -> Error {
    Error::malformed("arch.shape", format!("{:?} {problem}", tensor.shape)).in_tensor(&tensor.name)
}

fn entries(stack: &Tensor, range: Range<u64>) -> Result<Tensor> {
    stack.slice(std::slice::from_ref(&range))
}

/// A stack with `rows` rows in each entry, whose row `i` is the entry's row `source(i)`.
fn reordered_rows(
    stack: &Tensor,
    rows: u64,
    source: impl Fn(u64) -> u64 + Send + Sync + 'static,
) -> Result<Tensor> {
    let (count, stored_rows, inner) = (stack.shape[0], stack.shape[1], &stack.shape[2..]);
    let flat = stack.reshaped(&[&[count * stored_rows], inner].concat())?;
    let source = move |row| row / rows * stored_rows + source(row % rows);
    ops::gather_rows(&flat, count * rows, source)?.reshaped(&[&[count, rows], inner].concat())
}

/// As `f32` if their types differ, as they do where only some were quantized or adapted.
fn of_one_type(tensors: &[&Tensor]) -> Result<Vec<Tensor>> {
    let is_mixed = tensors.iter().any(|tensor| tensor.dtype != tensors[0].dtype);
    tensors.iter().map(|it| it.cast(if is_mixed { Type::F32 } else { it.dtype })).collect()
}

/// Two stacks joined along their second axis.
pub(super) fn side_by_side(first: &Tensor, second: &Tensor) -> Result<Tensor> {
    let shape = match (&first.shape[..], &second.shape[..]) {
        ([count, one, inner @ ..], [same, other, alike @ ..])
            if count == same && inner == alike =>
        {
            [&[*count, one.saturating_add(*other)], inner].concat()
        }
        (_, other) => {
            return Err(misshapen(first, &format!("does not fit '{}' {other:?}", second.name)));
        }
    };
    limits::EXPERTS.check(shape[0]).map_err(|error| error.in_tensor(&first.name))?;
    let stacks = of_one_type(&[first, second])?;
    let pieces = (0..shape[0])
        .flat_map(|index| stacks.iter().map(move |stack| entries(stack, index..index + 1)));
    ops::concatenate(&first.name, shape, &pieces.collect::<Result<Vec<_>>>()?)
}
