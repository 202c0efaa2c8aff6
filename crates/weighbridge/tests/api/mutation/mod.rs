//! The fuzz targets, run briefly on seeded mutations of their seeds. See `fuzz/README.md`.

mod folder_seeds;
mod seeds;
pub mod targets;

use std::{fs, panic};

use crate::hurray::kinds::Random;

/// Mutations for each target, spread over its seeds.
const ROUNDS: usize = 300;

type Target = fn(&[u8]) -> weighbridge::Result<()>;

/// Values at which lengths and counts tend to go wrong, as text and as bytes.
const NUMBERS: [u64; 8] = [0, 1, 3, 255, 1 << 31, u32::MAX as u64, 1 << 62, u64::MAX];

fn mutate(input: &mut Vec<u8>, random: &mut Random) {
    let (at, number) = (random.below(input.len()), NUMBERS[random.below(NUMBERS.len())]);
    let end = input.len().min(at + (1 << random.below(4)));
    match random.below(6) {
        0 => input[at] ^= 1 << random.below(8),
        1 => input[at..end].copy_from_slice(&number.to_le_bytes()[..end - at]),
        2 if input.len() > 8 => drop(input.drain(at..end)),
        3 => drop(input.splice(at..at, input[at..end].to_vec())),
        _ => match input[at..].iter().position(u8::is_ascii_digit) {
            Some(digit) => drop(input.splice(at + digit..=at + digit, number.to_string().bytes())),
            None => input[at] = number as u8,
        },
    }
}

fn run(name: &str, target: Target, seeds: &[Vec<u8>]) {
    for (index, seed) in seeds.iter().enumerate() {
        target(seed).unwrap_or_else(|error| panic!("seed {index} is refused: {error}"));
    }
    if let Some(corpus) = std::env::var_os("WEIGHBRIDGE_FUZZ_CORPUS") {
        let folder = std::path::Path::new(&corpus).join(name);
        fs::create_dir_all(&folder).unwrap();
        for (index, seed) in seeds.iter().enumerate() {
            fs::write(folder.join(format!("seed-{index}")), seed).unwrap();
        }
    }
    let (mut random, mut passed) = (Random::new(1), 0);
    for seed in seeds.iter().cycle().take(ROUNDS) {
        let mut input = seed.clone();
        (0..=random.below(2)).for_each(|_| mutate(&mut input, &mut random));
        let outcome = panic::catch_unwind(|| target(&input).is_ok());
        passed += usize::from(outcome.unwrap_or_else(|_| panic!("on {}", input.escape_ascii())));
    }
    assert!(0 < passed && passed < ROUNDS, "{passed} mutations got through: they test little");
}

macro_rules! mutations {
    ($($module:ident::$name:ident),*) => {$(
        #[test]
        fn $name() {
            run(stringify!($name), targets::$name, &$module::$name());
        }
    )*};
}

mutations!(
    folder_seeds::adapter,
    seeds::envelope,
    seeds::fucina,
    seeds::gguf,
    seeds::hurray,
    seeds::imatrix,
    folder_seeds::mapping,
    seeds::numpy,
    seeds::pytorch,
    seeds::safetensors,
    folder_seeds::shards,
    seeds::trit,
    seeds::zt
);
