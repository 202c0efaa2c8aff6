//! Gives the library a digest of its own source, so that a shard from other code is never resumed.

use std::hash::Hasher;
use std::path::Path;
use std::{fs, io};

fn main() -> io::Result<()> {
    let mut hasher = twox_hash::XxHash3_64::new();
    add(Path::new("src"), &mut hasher)?;
    println!("cargo::rustc-env=SOURCE_DIGEST={:016x}", hasher.finish());
    println!("cargo::rerun-if-changed=src");
    Ok(())
}

fn add(folder: &Path, hasher: &mut impl Hasher) -> io::Result<()> {
    let paths = fs::read_dir(folder)?.map(|entry| Ok(entry?.path()));
    let mut paths = paths.collect::<io::Result<Vec<_>>>()?;
    paths.sort();
    for path in paths {
        if path.is_dir() {
            add(&path, hasher)?;
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            // Git may have changed the line ends.
            fs::read_to_string(path)?.lines().for_each(|line| hasher.write(line.as_bytes()));
        }
    }
    Ok(())
}
