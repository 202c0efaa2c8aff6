//! The fuzz targets, run briefly on seeded mutations of their seeds. See `fuzz/README.md`.

mod checkpoint_seeds;
mod folder_seeds;
mod seeds;
pub mod targets;

use std::{fs, panic};

use self::targets::mutate::mutate;
use crate::hurray::kinds::Random;

/// Mutations for each target, spread over its seeds.
const ROUNDS: usize = 300;

type Target = fn(&[u8]) -> weighbridge::Result<()>;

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
        (0..=random.below(2)).for_each(|_| mutate(&mut input, &mut |n| random.below(n)));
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
    folder_seeds::card,
    checkpoint_seeds::edits,
    seeds::envelope,
    seeds::fucina,
    seeds::gguf,
    seeds::hurray,
    seeds::imatrix,
    folder_seeds::mapping,
    seeds::numpy,
    checkpoint_seeds::pieces,
    seeds::pytorch,
    checkpoint_seeds::quantized,
    folder_seeds::records,
    seeds::safetensors,
    folder_seeds::shards,
    seeds::trit,
    checkpoint_seeds::vocabulary,
    seeds::zt
);
