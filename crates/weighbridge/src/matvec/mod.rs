//! Matrix times vector, straight on ternary bit planes.
//!
//! Sums are exact integers and threads divide only the rows, so results are the same on every CPU
//! and at every thread count.

mod activations;
mod kernel;
#[cfg(target_arch = "aarch64")]
mod neon;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::fmt;

pub use activations::Activations;

use crate::error::{Error, Result};
use crate::io::View;
use crate::model::{Layout, Part, Tensor, Type, planes};

/// With more, a sum could overflow `i32`.
const MOST_COLUMNS: usize = (1 << 24) - 1;

/// Waking a thread for fewer bytes of planes than this takes longer than summing them.
const LEAST_SHARE: usize = 256 << 10;

fn too_many_columns() -> Error {
    Error::over_limit("matvec.columns", format!("a row may have at most {MOST_COLUMNS} columns"))
}

/// A matrix of -1, 0 and +1 with one scale, ready to multiply vectors. Clones share the planes.
///
/// ```
/// use weighbridge::{Activations, TernaryMatrix};
///
/// // [[+1, -1, 0], [0, +1, +1]]: for each row, a mask of the +1s and one of the -1s.
/// let planes = [0b001_u64, 0b010, 0b110, 0b000].map(u64::to_le_bytes).concat();
/// let matrix = TernaryMatrix::from_planes(2, 3, 0.5, planes)?;
/// let mut output = [0.0; 2];
/// matrix.multiply(&Activations::quantize(&[127.0, 27.0, 3.0])?, &mut output)?;
/// assert_eq!(output, [50.0, 15.0]);
/// # Ok::<(), weighbridge::Error>(())
/// ```
#[derive(Clone)]
pub struct TernaryMatrix {
    rows: usize,
    columns: usize,
    scale: f32,
    planes: View,
    threads: usize,
}

impl TernaryMatrix {
    /// Takes a tensor of [`Type::TRIT`]. Planes in a local file are borrowed from its map, as by
    /// [`Part::view`]; others are copied. They are read once here, to refuse invalid ones.
    pub fn new(tensor: &Tensor) -> Result<Self> {
        let open = || {
            let (Layout::BitPlanes, &[rows, columns]) = (&tensor.layout, tensor.shape()) else {
                return Err(Error::invalid("it is not a ternary matrix").with_rule("matvec.type"));
            };
            let part = tensor.part(Part::DATA)?;
            let view = part.view().or_else(|_| Part::inline(Type::TRIT, part.to_vec()?).view())?;
            let size = |axis| usize::try_from(axis).unwrap_or(usize::MAX);
            Self::checked(size(rows), size(columns), planes::scale(tensor)?, view)
        };
        open().map_err(|error| error.in_tensor(tensor.name()))
    }

    /// Takes planes in the `.trit` layout, which are kept, not copied. Each row is 16 bytes for
    /// every 64 columns, rounded up: a little-endian `u64` that marks the +1s, then one for the -1s.
    ///
    /// No bit may be set in both, or past the last column. `scale` must be finite and positive.
    pub fn from_planes(
        rows: usize,
        columns: usize,
        scale: f32,
        planes: impl AsRef<[u8]> + Send + Sync + 'static,
    ) -> Result<Self> {
        let view = Part::inline(Type::TRIT, planes).view()?;
        Self::checked(rows, columns, planes::check_scale(scale)?, view)
    }

    fn checked(rows: usize, columns: usize, scale: f32, planes: View) -> Result<Self> {
        if columns > MOST_COLUMNS {
            return Err(too_many_columns());
        }
        let len = planes.len() as u64;
        if columns == 0 || planes::byte_len(rows as u64, columns as u64) != Some(len) {
            let message = format!("{len} bytes are not the planes of {rows} x {columns} weights");
            return Err(Error::invalid(message).with_rule("matvec.shape"));
        }
        planes::check(&planes, 0, columns as u64)?;
        Ok(Self { rows, columns, scale, planes, threads: 1 })
    }

    /// Divides the rows among at most `threads` threads: the caller's, and those of Rayon's current
    /// pool. The default is 1, which starts no pool.
    #[must_use]
    pub fn with_threads(self, threads: usize) -> Self {
        Self { threads: threads.max(1), ..self }
    }

    /// The length of the output.
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// The length of the input.
    pub fn columns(&self) -> usize {
        self.columns
    }

    /// What a weight of +1 stands for.
    pub fn scale(&self) -> f32 {
        self.scale
    }

    /// The matrix as a tensor called `name`, to put in a model.
    pub fn to_tensor(&self, name: &str) -> Tensor {
        let shape = vec![self.rows as u64, self.columns as u64];
        let data = Part::inline(Type::TRIT, self.planes.clone());
        planes::tensor(name, shape, data, planes::scale_part(self.scale))
    }

    /// Writes the product with `input`: each row's sum, times the matrix's scale, times the input's.
    pub fn multiply(&self, input: &Activations, output: &mut [f32]) -> Result<()> {
        self.accumulate(input, bytemuck::cast_slice_mut(output))?;
        for value in output {
            *value = value.to_bits() as i32 as f32 * self.scale * input.scale();
        }
        Ok(())
    }

    /// Writes each row's exact sum of weights times codes, without the scales.
    pub fn accumulate(&self, input: &Activations, sums: &mut [i32]) -> Result<()> {
        let (given, wanted) = ((input.codes().len(), sums.len()), (self.columns, self.rows));
        if given != wanted {
            let message = format!(
                "the matrix takes {} values and gives {}, not {} and {}",
                wanted.0, wanted.1, given.0, given.1
            );
            return Err(Error::invalid(message).with_rule("matvec.shape"));
        }
        let shares = self.threads.min(self.planes.len() / LEAST_SHARE);
        if shares <= 1 {
            input.arranged.sum_rows(&self.planes, sums);
            return Ok(());
        }
        let rows = self.rows.div_ceil(shares);
        let planes = self.planes.chunks(self.planes.len() / self.rows * rows);
        let mut shares = planes.zip(sums.chunks_mut(rows));
        let own = shares.next();
        rayon_core::in_place_scope(|scope| {
            for (planes, sums) in shares {
                scope.spawn(move |_| input.arranged.sum_rows(planes, sums));
            }
            if let Some((planes, sums)) = own {
                input.arranged.sum_rows(planes, sums);
            }
        });
        Ok(())
    }
}

impl fmt::Debug for TernaryMatrix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "TernaryMatrix({} x {}, scale {})", self.rows, self.columns, self.scale)
    }
}
