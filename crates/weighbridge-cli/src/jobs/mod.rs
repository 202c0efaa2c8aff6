//! The jobs that the command and the Python package share: a typed request in, a typed report out.
//!
//! The command fills a request from its flags and Python from its keywords, field by field. Whatever
//! two fields cannot mean together is refused when the request runs, so both front ends refuse it.

mod adapter;
mod convert;
mod convert_report;
mod diff;
mod host;
mod inspect;
mod quant;
mod rows;
mod verify;

pub use self::adapter::Adapter;
pub use self::convert::*;
pub use self::convert_report::ConvertReport;
pub use self::diff::{Diff, DiffReport};
pub use self::host::{Digests, Host, Listener, Resources, SideFiles, Source};
pub use self::inspect::{Id, IdReport, Stats, StatsReport};
pub use self::quant::{Quant, parse_override};
pub use self::verify::{Verify, VerifyReport};
pub use crate::failure::{Failure, Outcome};
pub use crate::units::parse_size;

pub(crate) use self::convert_report::{FallbackRow, FileRow};
pub(crate) use self::diff::{ChangedTensor, LayerChange};
pub(crate) use self::host::{PATTERN_HELP, SOURCE_HELP, name_filter};
pub(crate) use self::inspect::TensorStats;
pub(crate) use self::rows::{Sizes, TensorRow, ValueRow};
