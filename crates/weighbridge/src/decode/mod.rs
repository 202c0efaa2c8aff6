//! Reading any stored form as values, and values as blocks of a type. All of it is lazy.

pub(crate) mod contents;
pub(crate) mod dequantize;
pub(crate) mod elements;
mod encoded;
mod folded;
mod pieces;
pub(crate) mod trits;
mod values;

use std::ops::Range;
use std::sync::Arc;

pub(crate) use contents::{check_contents, check_exponents};
pub(crate) use encoded::{Encoder, LONGEST_WEIGHTED_ROW, NonFinite, check_finite};
pub(crate) use pieces::pieces;
pub(crate) use values::{PIECE, Values, from_rows};

use self::elements::Elements;
use crate::error::Result;
use crate::io::Source;
use crate::model::{Data, Fill, Inputs, Stretch, Tensor};

/// The elements of a tensor without quantization, as one row-major array of its own type.
pub(crate) fn densified(tensor: &Tensor) -> Result<Tensor> {
    Ok(made_from(tensor.with_data(Elements::of(tensor)?.into_part()?), [tensor]))
}

/// `computed`, which now says that it reads `stored`, roughly in step. Reading ahead and checking
/// digests go by that.
pub(crate) fn made_from<'a>(
    mut computed: Tensor,
    stored: impl IntoIterator<Item = &'a Tensor>,
) -> Tensor {
    let stored = stored.into_iter().flat_map(|tensor| tensor.members.iter().chain([tensor]));
    let mut ranges = Vec::new();
    for part in stored.flat_map(Tensor::parts) {
        part.inputs(0..part.len, &mut |source, range| ranges.push((source.clone(), range)));
    }
    if let Data::Computed(fill) = &mut computed.parts[0].data {
        *fill = Arc::new(Traced { fill: fill.clone(), stored: ranges.into() });
    }
    computed
}

struct Traced {
    fill: Arc<dyn Fill>,
    stored: Box<[(Source, Range<u64>)]>,
}

impl Fill for Traced {
    fn granule(&self) -> usize {
        self.fill.granule()
    }

    fn fill(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        self.fill.fill(offset, out)
    }

    fn measure(&self, advance: &dyn Fn(u64) -> Result<()>) -> Result<()> {
        self.fill.measure(advance)
    }

    fn inputs(&self, stretch: Stretch, inputs: Inputs) {
        self.stored.iter().for_each(|(source, range)| inputs(source, stretch.within(range)));
    }
}
