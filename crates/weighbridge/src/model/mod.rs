//! The neutral description of a model: what every format is read into and written from.
//!
//! A description holds no weights. Each [`Part`] knows how to fill a buffer with a range of its
//! bytes, from a file or by computing them.

mod array;
mod digest;
mod dtype;
mod format;
mod inputs;
mod layout;
pub(crate) mod limits;
mod losses;
mod metadata;
#[allow(clippy::module_inception)]
mod model;
mod name;
mod notes;
mod order;
mod part;
pub(crate) mod planes;
mod privacy;
mod provenance;
mod quantization;
mod settings;
mod side_file;
mod tensor;
mod unreadable;
mod validate;
mod value;
mod verification;

pub(crate) use self::tensor::Precision;
pub use array::Array;
pub(crate) use digest::Hasher;
pub use digest::{Digest, DigestAlgorithm};
pub use dtype::Type;
pub(crate) use dtype::{Block, Class};
pub use format::Format;
pub(crate) use inputs::{Inputs, Stretch};
pub(crate) use layout::{Combine, Layout};
pub(crate) use losses::Losses;
pub use metadata::Metadata;
pub use model::Model;
pub(crate) use name::Name;
pub(crate) use notes::{Notes, abridged};
pub(crate) use order::{Digit, MOST_TILE_LEVELS, Order};
pub use part::Part;
pub(crate) use part::{ContentRule, Data, Fill, PartIdentity};
pub(crate) use privacy::publishable;
pub(crate) use provenance::{Provenance, Training};
pub(crate) use quantization::{Quantization, ScaleForm, ZeroPoint};
pub(crate) use settings::{Settings, bad_setting, json_file};
pub use side_file::{SideFile, read_text};
pub use tensor::Tensor;
pub(crate) use tensor::element_count;
pub(crate) use validate::{MOST_COMPOSITE_LEVELS, box_fits};
pub use value::Value;
pub(crate) use value::ValueType;
pub use verification::Verification;
pub(crate) use verification::{ExtentCheck, SerialCheck};
