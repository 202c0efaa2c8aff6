//! llama.cpp's split files: the first part has the model's keys, and every part says which it is.

use super::ALIGNMENT_KEY;
use crate::error::{Error, Result};
use crate::format::Sharding;
use crate::model::{Metadata, Model, limits};

const NUMBER: &str = "split.no";
const COUNT: &str = "split.count";
const TENSORS: &str = "split.tensors.count";

/// A merged file says that it has 0 parts.
pub(super) fn check_whole(model: &Model) -> Result<()> {
    let Some(count @ 2..) = model.metadata.unsigned(COUNT) else { return Ok(()) };
    let source = &model.provenance.sources[0];
    let mut end = 0;
    for part in model.tensors().iter().flat_map(|tensor| tensor.parts()) {
        part.inputs(0..part.len, &mut |_, range| end = end.max(range.end));
    }
    // A first part may have only keys, and then the next one starts within a header's reach.
    let (start, reach) = if end == 0 { (1, limits::HEADER.most / 8) } else { (end, 1 << 20) };
    let rest = source.read_vec(start, (source.len() - start).min(reach))?;
    if rest.windows(8).any(|word| word == b"GGUF\x03\0\0\0") {
        let message = format!("{count} parts were concatenated, though each is a whole file");
        return Err(Error::malformed("gguf.concatenated", message)
            .in_file(source)
            .with_hint("keep the parts apart, and convert the first of them to get one file"));
    }
    let message = format!("this is one of {count} parts, and the others cannot be found");
    Err(Error::malformed("gguf.split", message).in_file(source).with_hint(format!(
        "keep them in one folder, named NAME-00001-of-{count:05}.gguf and so on"
    )))
}

/// The keys of part `index`, from 0, of `count`.
pub(super) fn part_keys(
    model: &Model,
    index: usize,
    count: usize,
    sharding: &Sharding,
) -> Result<Metadata> {
    let too_many = |_| {
        Error::over_limit("gguf.split", "a split GGUF has at most 65535 parts and 2^31 tensors")
            .about_option("max_shard_size")
    };
    let mut keys = Metadata::new();
    if index == 0 {
        keys.copy_from(&model.metadata, &[NUMBER, COUNT, TENSORS]);
    } else if let Some(alignment) = model.metadata.get(ALIGNMENT_KEY) {
        keys.set(ALIGNMENT_KEY, alignment.clone());
    }
    keys.set(NUMBER, u16::try_from(index).map_err(too_many)?);
    let tensors = i32::try_from(model.tensors().len()).map_err(too_many)?;
    keys.set(TENSORS, tensors);
    keys.set(COUNT, u16::try_from(count).map_err(too_many)?);
    // llama-quantize, which keeps a split, orders these keys otherwise than llama-gguf-split does.
    if let Sharding::ByCount(_) = sharding {
        keys.set_last(TENSORS, tensors);
    }
    Ok(keys)
}

/// Checks that `parts` are one whole set, in order, and removes the keys that say so.
pub(super) fn check_and_strip(parts: &mut [Model]) -> Result<()> {
    let count = parts.len() as u64;
    let tensors = parts.iter().map(|part| part.tensors().len() as u64).sum();
    for (index, part) in (0..).zip(parts) {
        for (key, expected) in [(NUMBER, index), (COUNT, count), (TENSORS, tensors)] {
            let stated = part.metadata.remove(key);
            if let Some(stated) = stated.filter(|stated| stated.as_u64() != Some(expected)) {
                let message = format!("it is {stated}, but the files at hand make it {expected}");
                return Err(Error::malformed("gguf.split", message)
                    .at_key(key)
                    .in_file(&part.provenance.sources[0])
                    .with_hint("the parts must come from one run and keep their numbers"));
            }
        }
    }
    Ok(())
}
