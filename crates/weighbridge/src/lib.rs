//! Open model weight files of any format through one [`Model`], and inspect, check, compare,
//! quantize and convert them, in one pass and in constant memory.
//!
//! ```
//! use weighbridge::{ConvertOptions, Model, Tensor, Type};
//! # let folder = tempfile::tempdir()?;
//! # let path = folder.path().join("model.gguf");
//!
//! let bytes: Vec<u8> = [1.0_f32, -2.0].into_iter().flat_map(f32::to_le_bytes).collect();
//! let mut model = Model::new();
//! model.push(Tensor::new("w", Type::F32, &[1, 2], bytes)?)?;
//! weighbridge::convert(&model, &path, &ConvertOptions::new().dtype(Type::BF16))?;
//!
//! let model = weighbridge::open(&path)?;
//! assert_eq!(model.tensor("w")?.dtype(), Type::BF16);
//! assert_eq!(model.tensor("w")?.to_f32()?, [1.0, -2.0]);
//! # Ok::<(), weighbridge::Error>(())
//! ```
//!
//! | To | Use |
//! |---|---|
//! | Open a file, a folder, bytes or a stream | [`open`], [`OpenOptions`], [`StreamReader`] |
//! | Read or borrow a tensor | [`Tensor`], [`Part`], [`View`] |
//! | Load many tensors fast | [`load`](fn@load), [`Buffer`]; `Cuda`, with the feature `cuda` |
//! | Read and set keys | [`Metadata`], [`Value`] |
//! | Write or convert | [`convert`], [`Plan`], [`write`](fn@write), [`StreamWriter`], [`HurrayWriter`] |
//! | Quantize as llama.cpp does | [`Mix`], [`Quantization`]; [`SetPlan`] for several mixes at once |
//! | Merge models | [`Merge`] |
//! | Check, compare, summarise | [`verify`](fn@verify), [`diff`](fn@diff), [`stats`](fn@stats) |
//! | Save and load state dicts and training checkpoints | [`checkpoint`] |
//! | Encode and decode rows | [`encode`], [`decode`] |
//! | Multiply by a ternary matrix | [`TernaryMatrix`], [`Activations`] |

#[cfg(target_endian = "big")]
compile_error!("weighbridge needs a little-endian machine");

mod arch;
pub mod checkpoint;
mod codec;
mod convert;
mod decode;
mod error;
mod exec;
mod families;
mod fit;
mod format;
mod inspect;
mod io;
mod load;
mod lora;
mod matvec;
mod model;
mod normalize;
mod open;
mod ops;
mod quant;
#[cfg(feature = "remote")]
mod remote;
mod schemes;
mod store;
mod tokenizer;
mod upgrade;

pub use codec::{decode, encode, encode_weighted};
pub use convert::{
    ConvertOptions, Merge, MergeMethod, Plan, Report, SetPlan, StreamWriter, convert, write,
};
pub use error::{Error, ErrorKind, Result, Spelling, escape};
pub use exec::{Progress, Workers};
pub use format::hurray::{HurrayWriter, StreamReader};
pub use inspect::diff::{ChangeSize, Diff, KeyChange, TensorChange, diff};
pub use inspect::identity::{id, id_by};
pub use inspect::stats::{Stats, stats};
pub use inspect::verify::verify;
pub use io::{ByteSource, View};
#[cfg(feature = "cuda")]
pub use load::Cuda;
pub use load::{Buffer, load};
pub use lora::Lora;
pub use matvec::{Activations, TernaryMatrix};
pub use model::{
    Array, Digest, DigestAlgorithm, Format, Metadata, Model, Part, SideFile, Tensor, Type, Value,
    Verification,
};
pub use open::{OpenOptions, open};
pub use quant::mix::{Fallback, Mix, Quantization};
pub use quant::{EmbedType, Ptqtp};
pub use upgrade::upgrade;
// Only the command and the Python package need these, so they are no part of the API.
#[doc(hidden)]
pub use inspect::overview::Overview;
#[doc(hidden)]
pub use {arch::Architecture, convert::save_parts, families::architectures, model::read_text};
#[doc(hidden)]
pub use {arch::MatrixOrigin, convert::to_calibrate};

/// The Rust examples of the manual, and those of each release, as doctests.
#[cfg(doctest)]
#[doc = include_str!("../../../docs/fucina.md")]
#[doc = include_str!("../../../docs/codecs.md")]
#[doc = include_str!("../../../docs/other-formats.md")]
#[doc = include_str!("../../../docs/guide.md")]
#[doc = include_str!("../../../tests/promises/releases/0.1.0/examples.md")]
#[doc = include_str!("../../../tests/promises/releases/0.1.0/names.md")]
struct Manual;
