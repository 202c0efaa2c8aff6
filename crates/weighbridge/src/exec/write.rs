//! Carrying out one file's script.

use std::fs::File;
use std::io::{BufWriter, Write};

use super::{Meter, Workers};
use crate::error::Result;
use crate::format::{Script, Step};

/// Small steps are gathered to this size; chunks pass straight through.
const GATHERED: usize = 32 << 10;

pub(super) fn to_file(
    script: &Script,
    file: &mut File,
    workers: &Workers,
    meter: &mut Meter,
) -> Result<()> {
    to_stream(script, file, workers, meter)
}

pub(super) fn to_stream(
    script: &Script,
    out: &mut (dyn Write + Send),
    workers: &Workers,
    meter: &mut Meter,
) -> Result<()> {
    let mut out = BufWriter::with_capacity(GATHERED, out);
    let chunk_len = workers.chunk_len();
    let chunks = script.steps().iter().flat_map(|step| {
        let granule = if let Step::Part(part) = step { part.granule() } else { 1 };
        // The vector codecs work on 16 blocks at once.
        let stride = (chunk_len / granule / 16 * 16).max(1) * granule;
        let starts = (0..step.len()).step_by(stride);
        starts.map(move |start| (step, start, (step.len() - start).min(stride as u64) as usize))
    });
    workers.in_order(
        chunks,
        |(step, start, len), buffer| {
            buffer.resize(len, 0);
            match step {
                Step::Bytes(bytes) => buffer.copy_from_slice(&bytes[start as usize..][..len]),
                Step::Zeros(_) => buffer.fill(0),
                Step::Part(part) => part.read_at(start, buffer)?,
            }
            Ok(())
        },
        |(), chunk| {
            out.write_all(chunk)?;
            meter.advance(chunk.len() as u64)
        },
    )?;
    Ok(out.flush()?)
}
