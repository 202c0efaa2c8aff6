//! Laying out a file or a stream, in one forward pass.

use super::directory::{self, Header, Place};
use super::wire::{self, HEADER_LEN, WORD};
use super::{groups, keys};
use crate::error::{Error, Result};
use crate::format::{Script, Step, WriteOptions};
use crate::model::Model;

pub(super) fn file(model: &Model, options: &WriteOptions) -> Result<Script> {
    let alignment = options.alignment.unwrap_or(*wire::ALIGNMENTS.start());
    if !directory::is_alignment(alignment) {
        let message =
            format!("Hurray aligns to a power of two from 4 KiB to 2 MiB, not {alignment}");
        return Err(Error::invalid(message).with_rule("hurray.alignment"));
    }
    let (entries, has_keys) = (groups::entries(model)?, !model.metadata.is_empty());
    let flags = wire::IS_SORTED | wire::HAS_CRC | if has_keys { wire::HAS_KEYS } else { 0 };
    let header = Header { flags, alignment, first_descriptor: HEADER_LEN };
    let (mut script, mut index) = (Script::default(), Vec::new());
    script.push(Step::Bytes(header.encode(entries.len() as u64)));
    for entry in &entries {
        if !wire::holds_name(&entry.name) {
            return Err(Error::refused("hurray.name", "Hurray cannot hold this name")
                .in_tensor(&entry.name));
        }
        let (descriptor, descriptor_len) = (script.len(), entry.descriptor.len() as u32);
        script.push(Step::Bytes(entry.descriptor.clone()));
        script.align(if entry.buffers.is_empty() { WORD } else { alignment });
        let data = script.len();
        for buffer in &entry.buffers {
            script.align(alignment);
            script.push(Step::Part(buffer.clone()));
        }
        let data_len = script.len() - data;
        index.push((&*entry.name, Place { descriptor, descriptor_len, data, data_len }));
        script.align(WORD);
    }
    index.sort_unstable_by_key(|&(name, _)| name);
    if let Some(pair) = index.windows(2).find(|pair| pair[0].0 == pair[1].0) {
        let message = "a member of a composite has this name too";
        return Err(Error::refused("hurray.duplicate", message).in_tensor(pair[0].0));
    }

    let mut key_range = 0..0;
    if has_keys {
        let start = script.len();
        script.push(Step::Bytes(keys::encode(&model.metadata)?));
        key_range = start..script.len();
        script.align(WORD);
    }
    script.push(Step::Bytes(directory::encode_tail(&index, script.len(), key_range)));
    Ok(script)
}

pub(super) fn stream(model: &Model) -> Result<Script> {
    let mut script = Script::default();
    for entry in groups::entries(model)? {
        script.push(Step::Bytes(entry.descriptor));
        entry.buffers.into_iter().for_each(|buffer| script.push(Step::Part(buffer)));
    }
    Ok(script)
}
