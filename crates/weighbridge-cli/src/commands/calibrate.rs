//! `weigh calibrate`, which only the Python package's `weigh` can run.

use std::ffi::OsString;

use clap::Args;

use crate::failure::{Failure, Outcome};

/// Run a model on some text, for --calibration. It needs: pip install 'weighbridge[calibrate]'
#[derive(Args)]
#[allow(rustdoc::broken_intra_doc_links)]
pub(crate) struct Calibrate {
    /// MODEL OUT.gguf, then any of --text FILE, --tokens N, --device DEVICE and --force
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    arguments: Vec<OsString>,
}

impl Calibrate {
    pub(crate) fn run(self) -> Outcome {
        Err(Failure::usage(
            "calibrating runs the model in PyTorch, so it takes the Python package's `weigh`: \
             pip install 'weighbridge[calibrate]', then run `python -m weighbridge calibrate`",
        ))
    }
}
