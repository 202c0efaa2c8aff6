//! Prints the `.trit` hash of a whole file, and the seconds that the hashing alone took: a floor
//! for writing that file. `python -m bench trit` runs it.

use std::io::Read;
use std::time::{Duration, Instant};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut file = std::fs::File::open(std::env::args().nth(1).ok_or("usage: serial_hash FILE")?)?;
    let (mut hash, mut took) = (0xcbf2_9ce4_8422_2325_u64, Duration::ZERO);
    let mut buffer = vec![0; 256 << 10];
    while let len @ 1.. = file.read(&mut buffer)? {
        let started = Instant::now();
        for &byte in &buffer[..len] {
            hash = (hash ^ u64::from(byte)).wrapping_mul(0x1000_0000_01b3);
        }
        hash = std::hint::black_box(hash);
        took += started.elapsed();
    }
    println!("{hash:#018x} {}", took.as_secs_f64());
    Ok(())
}
