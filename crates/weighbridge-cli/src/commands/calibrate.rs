//! `weigh calibrate`, which only the Python package's `weigh` can run.

use std::ffi::OsString;

use clap::Args;

use crate::failure::{Failure, Outcome};

/// Run a model on some text to learn which weights matter. It needs the Python package
#[derive(Args)]
pub(crate) struct Calibrate {
    /// A folder, an hf:// address or a GGUF
    model: Option<OsString>,

    /// The file to write
    #[arg(value_name = "OUT.gguf")]
    output: Option<OsString>,

    /// UTF-8 text [default: the model's own]
    #[arg(long, value_name = "FILE")]
    text: Option<OsString>,

    /// Use at most this many [default: 16384]
    #[arg(long, value_name = "N")]
    tokens: Option<u64>,

    /// Where torch computes [default: a GPU if there is one]
    #[arg(long)]
    device: Option<String>,

    /// Replace an existing output
    #[arg(long)]
    force: bool,
}

impl Calibrate {
    pub(crate) fn run(self) -> Outcome {
        Err(Failure::usage(
            "calibrating runs the model in PyTorch, so it takes the Python package's `weigh`: \
             in a checkout, run `pip install '.[calibrate]'` and then `python -m weighbridge calibrate`",
        ))
    }
}
