//! Dividing a fitted model among files.

use super::Output;
use crate::error::{Error, Result};
use crate::format::safetensors::index;
use crate::format::{Numbered, Script, Step, Writable, WriteOptions, gguf, zt};
use crate::model::{Format, Metadata, Model, Tensor};
use crate::store::Destination;

/// The files that hold `model`, in the order to publish them: the one that a loader starts from
/// comes last. No weights file passes `max_len` unless it holds a single tensor. `counts` fixes
/// the number of tensors in each file instead, and the last takes any that are left.
pub(crate) fn lay_out(
    model: &Model,
    container: &dyn Writable,
    options: &WriteOptions,
    destination: &Destination,
    max_len: Option<u64>,
    counts: Option<&[usize]>,
) -> Result<Vec<Output>> {
    let beside = model.side_files.iter().filter(|file| !container.holds_side_file(&file.name));
    let mut outputs = Vec::from_iter(beside.map(|file| Output {
        name: file.name.clone(),
        script: single_step(Step::Part(file.data.clone())),
    }));
    let name = destination.weights_name();
    if container.format() == Format::ZT {
        if counts.is_some() {
            return Err(
                Error::invalid("--keep-split is for GGUF").with_hint("pass --max-shard-size")
            );
        }
        let (shards, root) = zt::scripts(model, options, max_len)?;
        let shard = |(label, script): (String, _)| Output {
            name: zt::shard_file_name(name, &label),
            script,
        };
        outputs.extend(shards.into_iter().map(shard));
        outputs.push(Output { name: name.to_owned(), script: root });
        return Ok(outputs);
    }
    let sharder = Sharder { model, container, options, is_kept_split: counts.is_some() };
    let whole = container.script(model, options);
    match (max_len, counts) {
        (Some(_), Some(_)) => {
            return Err(Error::invalid(
                "--keep-split and --max-shard-size cannot be used together",
            ));
        }
        (None, Some([counts @ .., _])) if !counts.is_empty() => {
            let mut rest = model.tensors();
            let mut shards = Vec::from_iter(counts.iter().map_while(|&n| rest.split_off(..n)));
            shards.push(rest);
            outputs.extend(sharder.outputs(name, shards)?);
        }
        (Some(max_len), None)
            if model.tensors().len() > 1 && !whole.as_ref().is_ok_and(|s| s.len() <= max_len) =>
        {
            outputs.extend(sharder.outputs(name, sharder.divide(max_len)?)?);
        }
        _ => outputs.push(Output { name: name.to_owned(), script: whole? }),
    }
    Ok(outputs)
}

fn single_step(step: Step) -> Script {
    let mut script = Script::default();
    script.push(step);
    script
}

struct Sharder<'a> {
    model: &'a Model,
    container: &'a dyn Writable,
    options: &'a WriteOptions,
    is_kept_split: bool,
}

impl Sharder<'_> {
    fn outputs(&self, name: &str, shards: Vec<&[Tensor]>) -> Result<Vec<Output>> {
        let mut outputs = Vec::new();
        for (number, name) in Numbered::new(name, shards.len()).names().enumerate() {
            let script = self.script(shards[number], self.keys(number, shards.len())?)?;
            outputs.push(Output { name, script });
        }
        if self.container.format() == Format::SAFETENSORS {
            let text = index::text(outputs.iter().map(|output| output.name.as_str()).zip(shards));
            let script = single_step(Step::Bytes(text.into()));
            outputs.push(Output { name: format!("{name}{}", index::SUFFIX), script });
        } else {
            outputs.rotate_left(1);
        }
        Ok(outputs)
    }

    /// Gives each shard in turn as many tensors as fit, header and padding counted.
    fn divide(&self, max_len: u64) -> Result<Vec<&[Tensor]>> {
        let (mut rest, mut shards) = (self.model.tensors(), Vec::new());
        while !rest.is_empty() {
            let keys = self.keys(shards.len(), shards.len() + 1)?;
            let totals = rest.iter().scan(0_u64, |total, tensor| {
                *total = total.saturating_add(tensor.byte_len());
                Some(*total)
            });
            let counts = Vec::from_iter(1..=totals.take_while(|&total| total <= max_len).count());
            let fitting = counts.partition_point(|&count| {
                self.script(&rest[..count], keys.clone())
                    .is_ok_and(|script| script.len() <= max_len)
            });
            let (shard, later) = rest.split_at(fitting.max(1));
            shards.push(shard);
            rest = later;
        }
        Ok(shards)
    }

    fn keys(&self, number: usize, count: usize) -> Result<Metadata> {
        match self.container.format() {
            Format::GGUF => {
                let mut keys = gguf::split::part_keys(self.model, number, count)?;
                // llama-quantize orders these keys otherwise than llama-gguf-split does.
                if self.is_kept_split {
                    keys.set_last("split.tensors.count", self.model.tensors().len() as i32);
                }
                Ok(keys)
            }
            Format::SAFETENSORS => {
                let mut keys = self.model.metadata.clone();
                // transformers wants `format` in every shard.
                keys.retain(|key, _| number == 0 || &**key == "format");
                Ok(keys)
            }
            other => Err(Error::invalid(format!("{other} has no shards"))
                .with_hint("leave out --max-shard-size")),
        }
    }

    fn script(&self, tensors: &[Tensor], keys: Metadata) -> Result<Script> {
        let mut shard = Model::new();
        shard.metadata = keys;
        shard.extend(tensors.iter().cloned().map(Ok))?;
        self.container.script(&shard, self.options)
    }
}
