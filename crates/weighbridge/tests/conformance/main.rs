//! Files that the reference programs wrote. Without the fixtures these fail; they never skip.

mod checkpoint;
mod hurray;
mod trit;
mod ztensor;

use std::path::PathBuf;

fn fixtures() -> PathBuf {
    std::env::var_os("WEIGHBRIDGE_FIXTURES").expect("set WEIGHBRIDGE_FIXTURES").into()
}
