//! Combining each number with the scale, or the zero point, of its group or block.

use super::settings::Settings;
use crate::decode::Values;
use crate::error::{Error, Result};
use crate::io::Scratch;
use crate::model::Part;

/// The side of a block where no setting gives it.
const USUAL_BLOCK: u64 = 128;

/// What a number and its parameter make.
pub(super) trait Combine: Fn(f32, f32) -> f32 + Send + Sync + 'static {}
impl<F: Fn(f32, f32) -> f32 + Send + Sync + 'static> Combine for F {}

/// `numbers` in groups of `size`, each with the next of `parameters`. The last may be cut short.
pub(super) fn by_group(
    numbers: Values,
    size: u64,
    parameters: Values,
    combine: impl Combine,
) -> Values {
    Values::from_fn(numbers.len(), move |start, out| {
        numbers.read(start, out)?;
        combine_run(out, start % size, size, (&parameters, start / size), &combine)
    })
}

/// `numbers` start `skip` into a group, whose parameter is number `first`.
fn combine_run(
    numbers: &mut [f32],
    skip: u64,
    size: u64,
    (parameters, first): (&Values, u64),
    combine: &impl Combine,
) -> Result<()> {
    let (head, others) = numbers.split_at_mut((size - skip).min(numbers.len() as u64) as usize);
    let mut own = Scratch::for_floats(1 + others.len().div_ceil(size as usize));
    parameters.read(first, own.floats())?;
    let groups = [head].into_iter().chain(others.chunks_mut(size as usize));
    for (group, &parameter) in groups.zip(&*own.floats()) {
        // A fixed length is vectorised without a prologue, which small groups could not pay for.
        let (runs, rest) = group.as_chunks_mut::<16>();
        runs.iter_mut().for_each(|run| *run = run.map(|number| combine(number, parameter)));
        rest.iter_mut().for_each(|number| *number = combine(*number, parameter));
    }
    Ok(())
}

/// `numbers` in rows, with a row of `groups` parameters for each. `listed` has an `i32` for each
/// column, which names its group.
pub(super) fn by_listed_group(
    numbers: Values,
    (listed, groups): (Part, u64),
    parameters: Values,
    combine: impl Combine,
) -> Values {
    let columns = listed.len / 4;
    Values::from_fn(numbers.len(), move |start, out| {
        numbers.read(start, out)?;
        let mut own = Scratch::for_floats(groups as usize);
        let own = own.floats();
        each_row(start, out, columns, |row, column, run| {
            parameters.read(row * groups, own)?;
            let mut indices = Scratch::new(4 * run.len());
            listed.read_at(4 * column, indices.bytes())?;
            for (number, &group) in run.iter_mut().zip(bytemuck::cast_slice(indices.bytes())) {
                let group: i32 = group;
                let parameter = own.get(group as usize).ok_or_else(|| no_group(group, groups))?;
                *number = combine(*number, *parameter);
            }
            Ok(())
        })
    })
}

pub(super) fn no_group(group: i32, count: u64) -> Error {
    Error::malformed("decoded.group", format!("g_idx names group {group}, of {count}"))
}

/// Calls `visit(row, first_column, run)` for each row's share of `out`, which starts at `start`.
pub(super) fn each_row(
    mut start: u64,
    mut out: &mut [f32],
    columns: u64,
    mut visit: impl FnMut(u64, u64, &mut [f32]) -> Result<()>,
) -> Result<()> {
    while !out.is_empty() {
        let len = (columns - start % columns).min(out.len() as u64);
        let (run, rest) = out.split_at_mut(len as usize);
        visit(start / columns, start % columns, run)?;
        (start, out) = (start + len, rest);
    }
    Ok(())
}

/// One axis of a weight, cut into `scales` blocks. The last may be cut short.
#[derive(Clone, Copy)]
pub(super) struct Axis {
    pub(super) len: u64,
    pub(super) block: u64,
    pub(super) scales: u64,
}

/// `numbers` in blocks along `axes`, with `parameters` in the blocks' row-major order.
pub(super) fn by_block(
    numbers: Values,
    axes: &[Axis],
    parameters: Values,
    combine: impl Combine,
) -> Values {
    let mut cut = axes.iter().skip_while(|axis| axis.scales == axis.len);
    let is_flat = cut.next().is_none_or(|axis| axis.len.is_multiple_of(axis.block))
        && cut.all(|axis| axis.scales == 1);
    let Some((&last, outer)) = axes.split_last().filter(|_| !is_flat) else {
        let size = numbers.len() / parameters.len().max(1);
        return by_group(numbers, size, parameters, combine);
    };
    let outer = Box::<[_]>::from(outer);
    Values::from_fn(numbers.len(), move |start, out| {
        numbers.read(start, out)?;
        each_row(start, out, last.len, |row, column, run| {
            let (mut rest, mut stride, mut first) = (row, last.scales, column / last.block);
            for axis in outer.iter().rev() {
                first += rest % axis.len / axis.block * stride;
                (rest, stride) = (rest / axis.len, stride * axis.scales);
            }
            combine_run(run, column % last.block, last.block, (&parameters, first), &combine)
        })
    })
}

/// The axes of a weight of `shape` whose scales have `scale_shape`. `None` unless exactly one size
/// of block explains them.
pub(super) fn axes(shape: &[u64], scale_shape: &[u64], settings: &Settings) -> Option<Vec<Axis>> {
    let rank = shape.len();
    let counts = match *scale_shape {
        _ if scale_shape.iter().all(|&count| count == 1) => &[][..],
        // ModelOpt keeps the axes inside a block.
        [rows, 1, columns, 1] if rank == 2 => &[rows, columns],
        _ => scale_shape,
    };
    let axis = |(index, &len): (usize, &u64)| {
        // A scale with fewer axes lacks the inner ones.
        let scales = counts.get(index).copied().unwrap_or(1);
        let fits = |block: &u64| *block > 0 && len.div_ceil(*block) == scales;
        if let Some(block) = [len.max(1), 1].into_iter().find(fits) {
            return Some(Axis { len, block, scales });
        }
        let side = (index + 2).checked_sub(rank).filter(|_| counts.len() == rank)?;
        // Groups of layers may differ in their blocks, so any that is stated can be this weight's.
        let blocks = settings.all("weight_block_size block_structure").map(|block| &block[side]);
        let groups = settings.all("group_size").filter(|_| side == 1);
        let mut sizes = Vec::from_iter(blocks.chain(groups).filter_map(|size| size.as_u64()));
        if sizes.is_empty() {
            let is_default = settings.is("fp8") && fits(&USUAL_BLOCK);
            sizes.push(USUAL_BLOCK);
            sizes
                .extend(len.checked_div(scales).filter(|size| !is_default && size * scales == len));
        }
        let mut fitting = sizes.into_iter().filter(fits);
        let block = fitting.next()?;
        fitting.all(|other| other == block).then_some(Axis { len, block, scales })
    };
    (counts.len() <= rank).then(|| shape.iter().enumerate().map(axis).collect())?
}
