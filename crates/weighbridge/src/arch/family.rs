//! The terms in which an architecture is described. One description serves both directions.

use super::config::{Dim, Settings};

/// One kind of Hugging Face model, and its form in GGUF.
pub(super) struct Family {
    /// `general.architecture`. Several families may share one.
    pub name: &'static str,
    pub model_type: &'static str,
    /// Values of `architectures`. The way back writes the first.
    pub classes: &'static [&'static str],
    /// What transformers assumes for a setting that the config leaves out, as a JSON object.
    pub defaults: &'static str,
    /// Settings that this family names in its own way: the usual name, then its own.
    pub spellings: &'static [(&'static str, &'static str)],
    /// The prefix of every tensor but the head. Checkpoints may lack it.
    pub base: &'static str,
    /// Pieces of tensor names that some checkpoints have, and what the rows call them.
    pub renames: &'static [(&'static str, &'static str)],
    /// Pieces of the names of tensors that llama.cpp has no use for.
    pub unused: &'static [&'static str],
    pub tensors: &'static [&'static [Row]],
    pub head: Head,
    pub keys: &'static [&'static [Key]],
    /// Settings that llama.cpp fixes, each with a JSON list of the values that match it. The way
    /// back writes the first.
    pub fixed: &'static [(&'static str, &'static str)],
    pub rope: Rope,
    pub window: Window,
    /// Set where the config has a `query_pre_attn_scalar`. llama.cpp takes the head size for it,
    /// but at this many layers the hidden size per head.
    pub query_scale_exception: Option<u64>,
    pub dialect: Dialect,
}

impl Family {
    pub(super) fn defaults(&self) -> Settings {
        serde_json::from_str(self.defaults).expect("the table's defaults are JSON")
    }

    pub(super) fn has_default(&self, setting: &str) -> bool {
        self.defaults().get(setting).is_some()
    }
}

/// Whether llama.cpp reads an output matrix apart from the embeddings.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Head {
    UnlessTied,
    Always,
    /// It always uses the embeddings.
    Never,
    /// An encoder has no logits.
    None,
}

/// The rope kinds that llama.cpp runs for a family.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Rope {
    None,
    /// Plain, linear and YaRN.
    Scaled,
    /// Those, Llama 3's divisors and LongRoPE.
    Llama,
    /// Those of `Scaled`, and LongRoPE, on all or part of each head.
    Phi3,
    /// Those of `Scaled`, with a plain rope of its own for the sliding layers.
    Gemma3,
}

/// What a family's `sliding_window` means, and what llama.cpp makes of it.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Window {
    None,
    /// It applies to every layer, and GGUF has no place for it.
    Lost,
    /// Likewise, but only with `use_sliding_window`, and perhaps only to the last layers.
    LostIfUsed,
    /// GGUF records it, and llama.cpp runs without it.
    Recorded,
    /// It applies to all layers but every n-th, where `usual` is the default n on both sides. If
    /// it is `optional`, llama.cpp takes a file without a window to have none.
    Periodic {
        usual: u64,
        optional: bool,
    },
}

/// Where the reference converter treats a family's SentencePiece vocabulary in its own way.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Dialect {
    Plain,
    /// Never a space before the text.
    Gemma,
    /// Added tokens are taken as they are, from `tokenizer.json` too.
    Phi3,
}

/// A key under the architecture's name.
pub(super) enum Key {
    /// A `u32` and its setting. Absent on one side, it is absent on the other.
    Count(&'static str, &'static str),
    /// An `f32` and its setting, likewise.
    Real(&'static str, &'static str),
    /// An `f32` that llama.cpp replaces with a default, so that its setting cannot be off.
    AlwaysOn(&'static str, &'static str),
    /// A `u32` that follows from other settings.
    Derived(&'static str, Dim),
    /// A constant `f32`.
    Constant(&'static str, f32),
    /// Constant text.
    Text(&'static str, &'static str),
}

/// One module: its weight and perhaps its bias. In names, `#` is a layer and `@` an expert.
#[derive(Clone, Copy)]
pub(super) struct Row {
    pub hugging_face: &'static str,
    pub gguf: &'static str,
    /// The weight's shape in GGUF, outermost axis first.
    pub shape: &'static [Dim],
    pub change: Change,
    pub bias: Bias,
    /// The Hugging Face weight has no `.weight`, and its bias ends in `_bias`.
    pub bare: bool,
    /// llama.cpp needs it in `f32` although it is a matrix.
    pub always_f32: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Bias {
    Never,
    Always,
    /// Needed when this setting is on, and carried over whenever it is there.
    If(&'static str),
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
}

pub(super) const fn row(
    hugging_face: &'static str,
    gguf: &'static str,
    shape: &'static [Dim],
) -> Row {
    let (change, bias) = (Change::None, Bias::Never);
    Row { hugging_face, gguf, shape, change, bias, bare: false, always_f32: false }
}

impl Row {
    pub(super) const fn change(self, change: Change) -> Self {
        Self { change, ..self }
    }

    pub(super) const fn biased(self) -> Self {
        Self { bias: Bias::Always, ..self }
    }

    pub(super) const fn bias_if(self, setting: &'static str) -> Self {
        Self { bias: Bias::If(setting), ..self }
    }

    pub(super) const fn bare(self) -> Self {
        Self { bare: true, ..self }
    }

    pub(super) const fn f32(self) -> Self {
        Self { always_f32: true, ..self }
    }
}
