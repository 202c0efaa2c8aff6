//! Encodes little-endian `f32` values from standard input to standard output, or decodes to them.
//!
//! ```text
//! transcode encode TYPE [--importance FILE] [--repeat N]
//! transcode decode TYPE [--repeat N]
//! ```
//!
//! `FILE` holds an `f32` for each column. `--repeat` does the work `N` times, and prints the seconds
//! that each took to standard error.

use std::error::Error;
use std::io::{self, Read, Write};
use std::process::ExitCode;
use std::time::Instant;

use weighbridge::Type;

const USAGE: &str = "usage: transcode encode|decode TYPE [--importance FILE] [--repeat N]";

fn main() -> ExitCode {
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

fn run() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [direction, dtype, options @ ..] = &arguments[..] else { return Err(USAGE.into()) };
    let dtype: Type = dtype.parse()?;
    let (mut importance, mut repeat) = (None, None);
    for option in options.chunks(2) {
        match option {
            [name, file] if name == "--importance" => {
                importance = Some(floats(&std::fs::read(file)?)?);
            }
            [name, count] if name == "--repeat" => repeat = Some(count.parse()?),
            _ => return Err(USAGE.into()),
        }
    }
    let mut input = Vec::new();
    io::stdin().read_to_end(&mut input)?;

    let output = match direction.as_str() {
        "encode" => {
            let values = floats(&input)?;
            let len = dtype.byte_len(values.len() as u64).ok_or("the last block is not whole")?;
            let mut bytes = vec![0; len as usize];
            timed(repeat, || match &importance {
                Some(importance) => {
                    weighbridge::encode_weighted(dtype, &values, importance, &mut bytes)
                }
                None => weighbridge::encode(dtype, &values, &mut bytes),
            })?;
            bytes
        }
        "decode" => {
            let block = dtype.block_elements().ok_or("the type is unknown")?;
            let block_bytes = dtype.byte_len(block).ok_or("the type is unknown")?;
            let mut values = vec![0.0; (input.len() as u64 / block_bytes * block) as usize];
            timed(repeat, || weighbridge::decode(dtype, &input, &mut values))?;
            values.iter().flat_map(|value| value.to_le_bytes()).collect()
        }
        _ => return Err(USAGE.into()),
    };
    Ok(io::stdout().write_all(&output)?)
}

fn floats(bytes: &[u8]) -> weighbridge::Result<Vec<f32>> {
    let mut values = vec![0.0; bytes.len() / 4];
    weighbridge::decode(Type::F32, bytes, &mut values)?;
    Ok(values)
}

fn timed(
    repeat: Option<u32>,
    mut work: impl FnMut() -> weighbridge::Result<()>,
) -> weighbridge::Result<()> {
    let Some(repeat) = repeat else { return work() };
    for _ in 0..repeat {
        let start = Instant::now();
        work()?;
        eprintln!("{}", start.elapsed().as_secs_f64());
    }
    Ok(())
}
