//! Opens a model and borrows one tensor, `RUNS` times, and prints the least seconds that took:
//! first by the index alone, then with the whole model opened.
//!
//! `borrow PATH NAME RUNS`

use std::error::Error;
use std::time::Instant;

use weighbridge::{OpenOptions, Tensor};

fn least_seconds(
    runs: u32,
    open: impl Fn() -> weighbridge::Result<Tensor>,
) -> weighbridge::Result<f64> {
    let mut least = f64::INFINITY;
    for _ in 0..runs {
        let started = Instant::now();
        let bytes = open()?.view()?;
        std::hint::black_box(bytes.iter().fold(0, |sum, byte| sum ^ byte));
        least = least.min(started.elapsed().as_secs_f64());
    }
    Ok(least)
}

fn main() -> Result<(), Box<dyn Error>> {
    let [path, name, runs] = &Vec::from_iter(std::env::args().skip(1))[..] else {
        return Err("usage: borrow PATH NAME RUNS".into());
    };
    let one = least_seconds(runs.parse()?, || OpenOptions::new().open_tensor(path, name))?;
    let all = least_seconds(runs.parse()?, || weighbridge::open(path)?.tensor(name).cloned())?;
    println!("{one} {all}");
    Ok(())
}
