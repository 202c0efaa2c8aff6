//! The requests that write a model: a conversion, and a merge.

pub(super) mod editing;
mod merge;
mod request;
mod sharing;

pub use self::editing::{Editing, Layers};
pub use self::merge::Merge;
pub use self::request::Convert;
pub(crate) use self::request::run_plan;
pub use self::sharing::{Output, Sharing, parse_worker};
