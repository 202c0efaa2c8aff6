//! Swapping the last two axes of stored elements.
//!
//! An output row is a column of the source, which touches every source row. So columns are turned
//! a tile at a time, and the tiles are cached for the ranges that follow.

use std::sync::Arc;

use crate::error::{Error, Result};
use crate::io::{Cached, Scratch, sized};
use crate::model::{Block, Fill, Inputs, Part, Stretch, Tensor};

const TILE_BYTES: u64 = 1 << 20;
/// Source rows that are turned together, so that each write fills a cache line.
const STRIP_ROWS: u64 = 64;

/// `tensor` with each of its matrices transposed.
pub(crate) fn transpose(tensor: &Tensor) -> Result<Tensor> {
    transpose_in_tiles(tensor, TILE_BYTES)
}

fn transpose_in_tiles(tensor: &Tensor, tile_bytes: u64) -> Result<Tensor> {
    let (&[.., rows, columns], Some(Block { elements: 1, bytes: width })) =
        (tensor.shape.as_slice(), tensor.dtype.block())
    else {
        let message = format!("{} {:?} cannot be transposed", tensor.dtype, tensor.shape);
        return Err(Error::unsupported("tensor.transpose", message).in_tensor(&tensor.name));
    };
    let source = tensor.data()?.clone();
    let tile_elements = tile_bytes / width as u64;
    let tile_rows = rows.clamp(1, tile_elements);
    let (len, tiles) = (source.len, Cached::default());
    let tile_columns = tile_elements / tile_rows;
    let fill = Transposed { tiles, source, width, rows, columns, tile_rows, tile_columns };
    let mut transposed = tensor.with_data(Part::computed(tensor.dtype, len, fill));
    transposed.shape.swap(tensor.shape.len() - 2, tensor.shape.len() - 1);
    Ok(transposed)
}

/// Rows and columns are the source's. A tile has every row or only one column, so it is one range
/// of the output.
struct Transposed {
    /// By their first element in the output.
    tiles: Cached<Vec<u8>>,
    source: Part,
    width: usize,
    rows: u64,
    columns: u64,
    tile_rows: u64,
    tile_columns: u64,
}

impl Transposed {
    /// The tile that holds output element `index`, and the index of its first element.
    fn tile_at(&self, index: u64) -> Result<(u64, Arc<Vec<u8>>)> {
        let matrix_start = index - index % (self.rows * self.columns);
        let (column, row) = ((index - matrix_start) / self.rows, index % self.rows);
        let (column, row) = (column - column % self.tile_columns, row - row % self.tile_rows);
        let start = matrix_start + column * self.rows + row;
        Ok((start, self.tiles.get(start, || self.read_tile(matrix_start, row, column).map(sized))?))
    }

    fn read_tile(&self, matrix_start: u64, first_row: u64, first_column: u64) -> Result<Vec<u8>> {
        let rows = self.tile_rows.min(self.rows - first_row);
        let columns = self.tile_columns.min(self.columns - first_column);
        let line = columns as usize * self.width;
        let mut tile = vec![0; rows as usize * line];
        for row in (0..rows).step_by(STRIP_ROWS as usize) {
            let mut strip = Scratch::new(STRIP_ROWS.min(rows - row) as usize * line);
            let strip = strip.bytes();
            let one_read = if columns == self.columns { strip.len() } else { line };
            for (source_row, out) in (first_row + row..).zip(strip.chunks_mut(one_read)) {
                let start = matrix_start + source_row * self.columns + first_column;
                self.source.read_at(start * self.width as u64, out)?;
            }
            let turn = match self.width {
                1 => turn::<1>,
                2 => turn::<2>,
                4 => turn::<4>,
                8 => turn::<8>,
                _ => turn::<16>,
            };
            turn(strip, columns as usize, &mut tile[row as usize * self.width..], rows as usize);
        }
        Ok(tile)
    }
}

/// Writes each column of `strip` to the start of a run of `stride` elements in `out`.
fn turn<const WIDTH: usize>(strip: &[u8], columns: usize, out: &mut [u8], stride: usize) {
    let strip = strip.as_chunks::<WIDTH>().0;
    for (column, run) in out.as_chunks_mut::<WIDTH>().0.chunks_mut(stride).enumerate() {
        run.iter_mut().zip(strip.chunks_exact(columns)).for_each(|(to, row)| *to = row[column]);
    }
}

impl Fill for Transposed {
    fn inputs(&self, stretch: Stretch, inputs: Inputs) {
        let matrix = self.rows * self.columns * self.width as u64;
        self.source
            .inputs(stretch.start / matrix * matrix..stretch.end.next_multiple_of(matrix), inputs);
    }

    fn fill(&self, mut offset: u64, mut out: &mut [u8]) -> Result<()> {
        let width = self.width as u64;
        while !out.is_empty() {
            let (start, tile) = self.tile_at(offset / width)?;
            let available = &tile[(offset - start * width) as usize..];
            let (piece, rest) = out.split_at_mut(out.len().min(available.len()));
            piece.copy_from_slice(&available[..piece.len()]);
            (offset, out) = (offset + piece.len() as u64, rest);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::model::Type;

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            ..ProptestConfig::default()
        })]

        #[test]
        fn any_range_is_the_transpose_whatever_the_tile(
            (stack, rows, columns) in (1..4_u64, 0..150_u64, 0..20_u64),
            tile_bytes in 2..2000_u64,
            skip in 0..500_usize,
        ) {
            let bytes = |indices: Vec<u64>| -> Vec<u8> {
                indices.into_iter().flat_map(|index| (index as u16).to_le_bytes()).collect()
            };
            let all = 0..stack * rows * columns;
            let shape = [stack, rows, columns];
            let tensor = Tensor::new("t", Type::U16, &shape, bytes(all.clone().collect())).unwrap();
            let source_of = |i: u64| i - i % (rows * columns) + i % rows * columns + i / rows % columns;
            let expected = bytes(all.map(source_of).collect());

            let transposed = transpose_in_tiles(&tensor, tile_bytes).unwrap();
            prop_assert_eq!(transposed.shape(), [stack, columns, rows]);
            let skip = skip.min(expected.len());
            let mut tail = vec![0; expected.len() - skip];
            transposed.data().unwrap().read_at(skip as u64, &mut tail).unwrap();
            prop_assert_eq!(tail, &expected[skip..]);
        }
    }
}
