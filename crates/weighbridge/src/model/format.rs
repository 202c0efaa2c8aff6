//! The names of the containers. What each can do is in `format`.

use std::fmt;
use std::str::FromStr;

use crate::error::{Error, Result};

/// A container format. It prints as its name and parses from it in any letter case.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Format(&'static str);

impl Format {
    /// Hugging Face's safetensors.
    pub const SAFETENSORS: Format = Format("safetensors");
    /// ggml's GGUF.
    pub const GGUF: Format = Format("gguf");
    /// zTensor, version 2.
    pub const ZT: Format = Format("zt");
    /// `.trit`, version 1: ternary weights as bit planes.
    pub const TRIT: Format = Format("trit");
    /// Hurray's file, version 1.
    pub const HURRAY: Format = Format("hurray");
    /// Hurray's plain stream: tensors one after another, without names or keys.
    pub const HURRAY_STREAM: Format = Format("hurray-stream");
    /// What `torch.save` writes. It is only read.
    pub const PYTORCH: Format = Format("pytorch");
    /// NumPy's single array.
    pub const NPY: Format = Format("npy");
    /// NumPy's archive of arrays.
    pub const NPZ: Format = Format("npz");
    /// Fucina's optimizer frames. They are written by [`Frame`](crate::checkpoint::Frame).
    pub const FUCINA: Format = Format("fucina");

    const ALL: &[Format] = &[
        Self::SAFETENSORS,
        Self::GGUF,
        Self::ZT,
        Self::TRIT,
        Self::HURRAY,
        Self::HURRAY_STREAM,
        Self::PYTORCH,
        Self::NPY,
        Self::NPZ,
        Self::FUCINA,
    ];
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.0)
    }
}

impl fmt::Debug for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.0)
    }
}

impl FromStr for Format {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::ALL.iter().copied().find(|format| format.0.eq_ignore_ascii_case(name)).ok_or_else(
            || {
                let names: Vec<_> = Self::ALL.iter().map(|format| format.0).collect();
                Error::invalid(format!("there is no format '{name}'"))
                    .with_hint(format!("the formats are {}", names.join(", ")))
            },
        )
    }
}
