//! `weighbridge._native`: the library as the Python package sees it.
//!
//! This layer knows bytes, names and shapes. NumPy, torch and SciPy are the Python half's business.
//! `python/weighbridge/_native.pyi` lists what is here. Whatever can take long runs through `background`.

#![cfg(feature = "extension")]

mod background;
mod buffer;
mod checkpoint;
mod dlpack;
mod error;
mod jobs;
mod keywords;
mod load;
mod model;
mod tensor;
mod value;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::{
        buffer::Buffer,
        checkpoint::{
            load_weights, open_checkpoint, read_state_dict, save_checkpoint, save_state_dict,
            trainer_state,
        },
        jobs::{convert, diff, format_of, id, main, stats, verify},
        load::{Cuda, load},
        model::Model,
        tensor::{Tensor, block_of},
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
