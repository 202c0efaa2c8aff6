//! Reading a safetensors file, or one frame of a stream.

use std::io::Read;

use super::header::{Header, check_len, is_padded_with_nul};
use crate::error::{Error, Result};
use crate::format::{Container, HEAD_LEN};
use crate::io::Source;
use crate::model::{Format, Model, Part, Tensor};

const TRUNCATED: &str = "safetensors.truncated";
const NUL_PADDING: &str =
    "its header is padded with NUL bytes, which the reference reader of safetensors refuses";

pub(super) fn read(source: &Source) -> Result<Model> {
    let present = source.len();
    let mut len = [0; 8];
    check_present(8, present)?;
    source.read_at(0, &mut len)?;
    let data_start = 8 + check_len(u64::from_le_bytes(len))?;
    check_present(data_start, present)?;
    let header = Header::parse(&source.read_vec(8, data_start - 8)?)?;

    let data_present = present - data_start;
    if let Some(first_hit) = header.entries.iter().find(|entry| entry.end > data_present) {
        let expected = u128::from(data_start) + u128::from(header.data_len);
        return Err(crate::format::cut_short(TRUNCATED, expected, present, &first_hit.name));
    }
    if data_present > header.data_len {
        let end = data_start + header.data_len;
        if super::Safetensors.recognizes(&source.read_vec(end, (present - end).min(HEAD_LEN))?) {
            let message = format!("shards were concatenated: another one starts at byte {end}");
            return Err(Error::malformed("safetensors.concatenated", message)
                .with_hint("each shard is a whole file: convert their folder to get one file"));
        }
        let message =
            format!("{} trailing bytes follow the last tensor", data_present - header.data_len);
        return Err(Error::malformed("safetensors.trailing_bytes", message)
            .with_hint("a download that was resumed wrongly does this: fetch the file again"));
    }

    let mut model = Model::read_from(Format::SAFETENSORS, source);
    if header.is_padded_with_nul {
        model.notes.push(format!("{source}: {NUL_PADDING}; a converted copy has spaces"));
    }
    model.metadata = header.metadata;
    for entry in header.entries {
        let part =
            Part::extent(entry.dtype, source, data_start + entry.start, entry.end - entry.start);
        model.push(Tensor::dense(entry.name, entry.shape, part))?;
    }
    Ok(model)
}

/// Holds a file that has been read to the format's padding.
pub(super) fn check_padding(source: &Source) -> Result<()> {
    let mut len = [0; 8];
    source.read_at(0, &mut len)?;
    match is_padded_with_nul(&source.read_vec(8, check_len(u64::from_le_bytes(len))?)?) {
        true => Err(Error::malformed("safetensors.padding", NUL_PADDING).in_file(source)),
        false => Ok(()),
    }
}

/// The bytes of exactly one frame, or of as much of it as the stream has. `None` at the stream's
/// end. Memory grows with the bytes that arrive, not with those that the header claims.
pub(crate) fn read_frame(stream: &mut dyn Read) -> Result<Option<Vec<u8>>> {
    let mut frame = Vec::new();
    stream.take(8).read_to_end(&mut frame)?;
    let Some(&len) = frame.first_chunk() else {
        return Ok((!frame.is_empty()).then_some(frame));
    };
    let header_len = check_len(u64::from_le_bytes(len))?;
    if stream.take(header_len).read_to_end(&mut frame)? as u64 == header_len {
        stream.take(Header::parse(&frame[8..])?.data_len).read_to_end(&mut frame)?;
    }
    Ok(Some(frame))
}

fn check_present(expected: u64, present: u64) -> Result<()> {
    if expected > present {
        let message = format!(
            "cut short in the header: at least {expected} bytes expected, {present} present"
        );
        return Err(Error::malformed(TRUNCATED, message));
    }
    Ok(())
}
