//! The terms in which a family's tensors are described.

use super::config::Config;
use super::dim::Dim;
use crate::error::Result;

/// One module: its weight and perhaps its bias. In names, `#` is a layer and `@` an expert.
#[derive(Clone, Copy)]
pub(super) struct Row {
    pub hugging_face: &'static str,
    pub gguf: &'static str,
    /// The weight's shape in GGUF, outermost axis first.
    pub shape: &'static [Dim],
    pub change: Change,
    pub need: NeedOfLayer,
    /// Within the layers that have the weight.
    pub bias: Need,
    /// Both names are whole: no `.weight` follows them.
    pub whole: bool,
    /// The Hugging Face weight has no `.weight`, and its bias ends in `_bias`.
    pub bare: bool,
    /// The matrix in which other converters put it, after the earlier rows that name the same.
    pub joined: Option<&'static str>,
}

/// Whether a model has a tensor.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Need {
    Never,
    Always,
    /// Needed when this setting is on, and carried over whenever it is there.
    If(&'static str),
    /// Carried over whenever it is there.
    Optional,
}

pub(super) type NeedOfLayer = fn(&Config, u64) -> Result<Need>;

impl From<bool> for Need {
    fn from(is_needed: bool) -> Self {
        if is_needed { Self::Always } else { Self::Never }
    }
}

/// What happens to a tensor on its way to GGUF.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Change {
    None,
    /// The two halves of each head's rows are interleaved, as llama.cpp's rope pairs neighbours.
    Rotary,
    /// The model multiplies by `1 + weight`, llama.cpp by the weight.
    PlusOne,
    Transposed,
    /// Rows past the vocabulary are cut.
    Trimmed,
    /// Training weights become the three values that the model computes with.
    Ternary,
    /// A matrix for each expert becomes one stack. Checkpoints may instead hold the stack `fused`,
    /// of which this tensor may be one `half` of each expert's rows.
    Stacked {
        fused: &'static str,
        half: Option<u64>,
    },
    /// A stack of transposed matrices, or of MXFP4 ones that are not. Of two projections that
    /// alternate in it, this is the one with this `parity`.
    Experts {
        parity: Option<u64>,
    },
    /// Of latent attention's expansion, which holds keys and values head by head, the keys' rows
    /// as a stack of transposed matrices.
    LatentKeys,
    /// The values' rows of the same, as a stack.
    LatentValues,
    /// Linear attention's value heads, grouped by key head, take the key heads in turn instead.
    Tiled(Tiling),
}

/// Where a tensor of linear attention has its value heads.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Tiling {
    /// In its last rows, a head's width of them each.
    Rows,
    /// Likewise, in a convolution whose middle axis of one is dropped.
    Filters,
    /// In one row each.
    Heads,
    /// Likewise, and each logarithm `x` becomes the rate `-exp(x)`.
    Decay,
    Columns,
}

pub(super) const fn row(
    hugging_face: &'static str,
    gguf: &'static str,
    shape: &'static [Dim],
) -> Row {
    let (change, bias) = (Change::None, Need::Never);
    let need: NeedOfLayer = |_, _| Ok(Need::Always);
    Row { hugging_face, gguf, shape, change, need, bias, whole: false, bare: false, joined: None }
}

impl Row {
    pub(super) const fn change(self, change: Change) -> Self {
        Self { change, ..self }
    }

    pub(super) const fn biased(self) -> Self {
        Self { bias: Need::Always, ..self }
    }

    pub(super) const fn bias_if(self, setting: &'static str) -> Self {
        Self { bias: Need::If(setting), ..self }
    }

    pub(super) const fn bare(self) -> Self {
        Self { bare: true, ..self }
    }

    pub(super) const fn whole(self) -> Self {
        Self { whole: true, ..self }
    }

    pub(super) const fn joined_in(self, name: &'static str) -> Self {
        Self { joined: Some(name), ..self }
    }
}

/// `rows`, each in the layers that `need` says.
pub(super) const fn only<const N: usize>(need: NeedOfLayer, mut rows: [Row; N]) -> [Row; N] {
    let mut index = 0;
    while index < N {
        rows[index].need = need;
        index += 1;
    }
    rows
}
