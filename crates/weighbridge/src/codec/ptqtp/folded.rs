//! Fucina's `tq2_0_fx4`: two tied planes folded into one nibble, in blocks that span four rows.

use super::GROUP;
use crate::codec::packing::half_at;

/// The rows whose groups share a block.
pub(crate) const FOLDED_ROWS: usize = 4;
/// A binary16 scale for each row, then the nibbles.
pub(crate) const FOLDED_BYTES: usize = FOLDED_ROWS * (2 + GROUP / 2);

/// Decodes one `row` of a block.
pub(crate) fn unfold_row(block: &[u8; FOLDED_BYTES], row: usize) -> [f32; GROUP] {
    let scale = half_at(block, 2 * row);
    let nibbles = &block[2 * FOLDED_ROWS..];
    std::array::from_fn(|column| {
        // The rows take turns in runs of 4 bytes. A byte holds columns that are 16 apart.
        let byte = nibbles[column / 32 * 64 + column % 16 / 4 * 16 + 4 * row + column % 4];
        let code = if column % 32 < 16 { byte & 15 } else { byte >> 4 };
        scale * (f32::from(code) - 4.0)
    })
}
