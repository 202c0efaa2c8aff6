//! Upstream's Hurray reader, for the reference tests and the benchmark.
//!
//! `file PATH` and `stream PATH` print all that it reads, a line for each key and descriptor.
//! `time PATH NAME RUNS` prints the least seconds taken to open the file and read one tensor.

use std::error::Error;
use std::time::Instant;

use hurray_io::file::FileReader;
use hurray_io::stream::StreamReader;
use tokio::fs::File;

type Outcome = Result<(), Box<dyn Error>>;

fn hex(buffers: &[impl AsRef<[u8]>]) -> String {
    let one = |bytes: &[u8]| String::from_iter(bytes.iter().map(|byte| format!("{byte:02x}")));
    Vec::from_iter(buffers.iter().map(|buffer| one(buffer.as_ref()))).join(",")
}

async fn print_file(path: &str) -> Outcome {
    let mut reader = FileReader::open(File::open(path).await?).await?;
    for (key, value) in reader.kv() {
        println!("key\t{key}\t{value:?}");
    }
    let mut entries = reader.index.clone();
    entries.sort_by_key(|entry| entry.descriptor_offset);
    for entry in entries {
        let tensor = reader.read_tensor(&entry.name).await?;
        if tensor.buffers.is_empty() {
            // Runs upstream's checks of the members.
            reader.read_composite(&entry.name).await?;
        }
        println!("tensor\t{}\t{:?}\t{}", entry.name, tensor.descriptor, hex(&tensor.buffers));
    }
    Ok(())
}

async fn print_stream(path: &str) -> Outcome {
    let mut reader = StreamReader::new(File::open(path).await?);
    while let Some(tensor) = reader.next_tensor().await? {
        println!("tensor\t\t{:?}\t{}", tensor.descriptor, hex(&tensor.buffers));
    }
    Ok(())
}

async fn time(path: &str, name: &str, runs: u32) -> Outcome {
    let mut least = f64::INFINITY;
    for _ in 0..runs {
        let started = Instant::now();
        let mut reader = FileReader::open(File::open(path).await?).await?;
        let tensor = reader.read_tensor(name).await?;
        std::hint::black_box(tensor.buffers[0].iter().fold(0, |sum, byte| sum ^ byte));
        least = least.min(started.elapsed().as_secs_f64());
    }
    println!("{least}");
    Ok(())
}

fn main() -> Outcome {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let runtime = tokio::runtime::Builder::new_current_thread().build()?;
    match Vec::from_iter(arguments.iter().map(String::as_str))[..] {
        ["file", path] => runtime.block_on(print_file(path)),
        ["stream", path] => runtime.block_on(print_stream(path)),
        ["time", path, name, runs] => runtime.block_on(time(path, name, runs.parse()?)),
        _ => Err("usage: hurray-peer file PATH | stream PATH | time PATH NAME RUNS".into()),
    }
}
