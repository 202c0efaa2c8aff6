//! How a tensor's parts combine into its values.

/// Where each element lies in the parts.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Layout {
    /// One part, the last axis varying fastest.
    RowMajor,
}
