//! A matrix as the lazy tensors of its codes and its scales.
//!
//! Encoding a slab of rows gives both. Its scales wait in memory until their tensor is written, a
//! little later. Those that are not there, because another worker wrote the codes or memory is
//! short, are found by encoding the slab again.

use std::any::Any;
use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex};

use super::global_scale::{GlobalScale, Peak};
use crate::codec::runtime::{Precision, Quantized, Quantizer, Scheme};
use crate::codec::{self, SimdPath, Squares};
use crate::decode::{LONGEST_WEIGHTED_ROW, Values};
use crate::error::{Error, Result};
use crate::io::{Lease, Scratch, locked};
use crate::model::{Data, Fill, Inputs, Part, Stretch, Tensor, Type};

/// A slab has at most this many values, unless one band has more.
const SLAB: u64 = 64 << 10;
/// A band of FP8 blocks is encoded so many columns at a time.
const WIDEST_TILE: usize = 8192;
/// Scales follow their codes by this many bytes, so that no thread is still encoding those.
const LAG: u64 = 32 << 20;
/// The weights of as many errors as are summed at once.
static ALIKE: [f32; 2048] = [1.0; 2048];

/// Gives the matrices of one model their tensors, in the order in which they are best written.
#[derive(Default)]
pub(in crate::quant) struct Packer {
    global_scales: HashMap<usize, Arc<GlobalScale>>,
    /// Scales, each with the bytes that had been packed when it was made.
    waiting: VecDeque<(u64, Tensor)>,
    packed_bytes: u64,
}

impl Packer {
    /// The codes of `tensor`. Those with the same `fused_with` share a global scale.
    pub(in crate::quant) fn codes(
        &mut self,
        tensor: &Tensor,
        scheme: Scheme,
        fused_with: Option<usize>,
    ) -> Result<Tensor> {
        let mut matrix = Matrix::new(tensor, scheme).map_err(|e| e.in_tensor(&tensor.name))?;
        if let Some(leader) = fused_with {
            let new = || Arc::new(GlobalScale::new(matrix.precision));
            let shared = self.global_scales.entry(leader).or_insert_with(new).clone();
            matrix.peak = Some(shared.join(tensor.name.clone(), matrix.values.clone()));
            matrix.global_scale = Some(shared);
        }
        let (codes, scales) = Arc::new(matrix).tensors()?;
        self.packed_bytes = self.packed_bytes.saturating_add(codes.byte_len());
        self.waiting.extend(scales.into_iter().map(|scales| (self.packed_bytes, scales)));
        Ok(codes)
    }

    /// The scales that are to be written now. At the model's end, that is all of them.
    pub(in crate::quant) fn due(&mut self, is_end: bool) -> impl Iterator<Item = Tensor> {
        let is_due = |(made, _): &(u64, Tensor)| is_end || self.packed_bytes - made >= LAG;
        let count = self.waiting.partition_point(is_due);
        self.waiting.drain(..count).map(|(_, scales)| scales)
    }
}

struct Matrix {
    source: Tensor,
    values: Values,
    scheme: Scheme,
    precision: Precision,
    row_len: usize,
    /// The values in a slab, whose rows are a power of two.
    slab_len: usize,
    peak: Option<Arc<Peak>>,
    global_scale: Option<Arc<GlobalScale>>,
    /// For the scales, and for any biases.
    stashes: Vec<Mutex<Stash>>,
}

/// The scales of slabs whose codes have been made.
#[derive(Default)]
struct Stash {
    slabs: HashMap<u64, (Vec<u8>, Lease)>,
    /// The slabs before this one have been asked for, so nothing would fetch them again.
    first_wanted: u64,
}

impl Matrix {
    /// `source` is not empty, and its rows are whole groups.
    fn new(source: &Tensor, scheme: Scheme) -> Result<Self> {
        let precision = match source.dtype {
            Type::F32 => Precision::F32,
            Type::F16 => Precision::F16,
            Type::BF16 => Precision::Bf16,
            other => return Err(Error::invalid(format!("{other} has to be cast first"))),
        };
        let (row_len, band) = (source.row_len(), scheme.band() as u64);
        let longest = if band > 1 { LONGEST_WEIGHTED_ROW / 8 } else { LONGEST_WEIGHTED_ROW };
        if row_len > longest {
            let message = format!("a row of this scheme may have at most {longest} values");
            return Err(Error::over_limit("quantize.row", message));
        }
        let stashes = (0..=u8::from(scheme.has_biases())).map(|_| Mutex::default()).collect();
        Ok(Self {
            source: source.clone(),
            values: Values::of(source)?,
            scheme,
            precision,
            row_len: row_len as usize,
            slab_len: (row_len << (SLAB / row_len).max(band).ilog2()) as usize,
            peak: None,
            global_scale: None,
            stashes,
        })
    }

    /// The codes, and what goes with them.
    fn tensors(self: Arc<Self>) -> Result<(Tensor, Vec<Tensor>)> {
        let (name, stored_shape) = (self.source.name(), &self.source.shape);
        let module = name.strip_suffix(".weight").unwrap_or(name);
        let (own, dtype) = match self.scheme {
            Scheme::MlxAffine { .. } | Scheme::MlxMxfp4 => ("weight", Type::U32),
            Scheme::Fp8Rows | Scheme::Fp8Blocks => ("weight", Type::F8_E4M3),
            Scheme::Int4 { .. } => ("weight_packed", Type::I32),
            Scheme::Nvfp4 | Scheme::Mxfp4 => ("weight_packed", Type::U8),
        };
        let computed = |own: &str, shape: Vec<u64>, part: &dyn Fn(u64) -> Part, dtype| {
            let part = part(Tensor::dense_byte_len(dtype, &shape)?).with_dtype(dtype);
            Ok::<_, Error>(Tensor::dense(format!("{module}.{own}").as_str(), shape, part))
        };
        let (mut shape, last) = (stored_shape.clone(), stored_shape.len() - 1);
        shape[last] = (self.code_len(self.row_len) / byte_width(dtype)) as u64;
        let part = |len| Part::computed(dtype, len, Packed(self.clone()));
        let codes = computed(own, shape.clone(), &part, dtype)?;

        shape[last] = self.scale_count(self.row_len) as u64;
        shape[last - 1] = shape[last - 1].div_ceil(self.scheme.band() as u64);
        let names = if self.scheme.is_mlx() { ["scales", "biases"] } else { ["weight_scale"; 2] };
        let dtype = Some(self.scale_type()).filter(|&it| it != Type::F8_E8M0).unwrap_or(Type::U8);
        let mut others = Vec::new();
        for (stash, own) in names.iter().enumerate().take(self.stashes.len()) {
            let part = |len| Part::computed(dtype, len, Scales { matrix: self.clone(), stash });
            others.push(computed(own, shape.clone(), &part, dtype)?);
        }
        if let Some(scale) = &self.global_scale {
            let part = |len| Part::computed(Type::F32, len, scale.clone());
            others.push(computed("weight_global_scale", vec![1], &part, Type::F32)?);
        }
        if matches!(self.scheme, Scheme::Int4 { .. }) {
            let axes = Vec::from_iter(stored_shape.iter().flat_map(|axis| axis.to_le_bytes()));
            others.push(Tensor::new(&format!("{module}.weight_shape"), Type::I64, &[2], axes)?);
        }
        Ok((codes, others))
    }

    fn scale_type(&self) -> Type {
        match self.scheme {
            Scheme::MlxMxfp4 | Scheme::Mxfp4 => Type::F8_E8M0,
            Scheme::Nvfp4 => Type::F8_E4M3,
            _ => self.source.dtype,
        }
    }

    fn code_len(&self, values: usize) -> usize {
        values * self.scheme.bits() / 8
    }

    /// For so many values, in whole rows.
    fn scale_count(&self, values: usize) -> usize {
        let across = self.row_len / self.scheme.group().unwrap_or(self.row_len);
        (values / self.row_len).div_ceil(self.scheme.band()) * across
    }

    /// Where a slab's values start, and how many they are.
    fn span(&self, slab: u64) -> (u64, usize) {
        let start = slab * self.slab_len as u64;
        (start, (self.values.len() - start).min(self.slab_len as u64) as usize)
    }

    fn quantizer(&self) -> Result<Quantizer> {
        let global_scale = self.global_scale.as_ref().map_or(Ok(1.0), |scale| scale.get())?;
        Ok(Quantizer { scheme: self.scheme, precision: self.precision, global_scale })
    }

    /// Has `encode` fill in the scales and biases of `len` values, and gives each as it is stored.
    fn with_scales(
        &self,
        len: usize,
        encode: impl FnOnce(Quantizer, &mut [f32]) -> Result<()>,
    ) -> Result<Vec<Vec<u8>>> {
        let (count, dtype) = (self.scale_count(len), self.scale_type());
        let mut scales = Scratch::for_floats(count * self.stashes.len());
        encode(self.quantizer()?, scales.floats()).map_err(|e| e.in_tensor(&self.source.name))?;
        let stored = |scales: &[f32]| {
            let mut bytes = vec![0; count * byte_width(dtype)];
            codec::encode(dtype, scales, &mut bytes).map(|()| bytes)
        };
        scales.floats().chunks_exact(count).map(stored).collect()
    }

    /// Reads and encodes a slab.
    fn encode(&self, slab: u64, codes: &mut [u8]) -> Result<Vec<Vec<u8>>> {
        let ((start, len), row_len) = (self.span(slab), self.row_len);
        self.with_scales(len, |quantizer, scales| {
            if self.scheme != Scheme::Fp8Blocks || row_len <= WIDEST_TILE {
                let mut values = Scratch::for_floats(len);
                self.values.read(start, values.floats())?;
                let out = Quantized { codes, scales, restored: None };
                return quantizer.encode(values.floats(), row_len, out);
            }
            let tiles = scales.chunks_mut(WIDEST_TILE / self.scheme.band());
            for (left, scales) in (0..row_len).step_by(WIDEST_TILE).zip(tiles) {
                let width = WIDEST_TILE.min(row_len - left);
                let mut values = Scratch::for_floats(len / row_len * width);
                for (row, out) in values.floats().chunks_mut(width).enumerate() {
                    self.values.read(start + (row * row_len + left) as u64, out)?;
                }
                let mut tile = Scratch::new(len / row_len * width);
                let out = Quantized { codes: tile.bytes(), scales, restored: None };
                quantizer.encode(values.floats(), width, out)?;
                for (row, own) in codes.chunks_mut(row_len).zip(tile.bytes().chunks(width)) {
                    row[left..][..width].copy_from_slice(own);
                }
            }
            Ok(())
        })
    }

    fn stash(&self, slab: u64, scales: Vec<Vec<u8>>) {
        for (stash, bytes) in self.stashes.iter().zip(scales) {
            let Some(lease) = Lease::take(bytes.len() as u64) else { return };
            let mut stash = locked(stash);
            if slab >= stash.first_wanted {
                stash.slabs.insert(slab, (bytes, lease));
            }
        }
    }
}

fn byte_width(dtype: Type) -> usize {
    dtype.byte_len(1).unwrap_or(1) as usize
}

/// The codes of a matrix.
pub(crate) struct Packed(Arc<Matrix>);

impl Packed {
    pub(crate) fn of(part: &Part) -> Option<&Self> {
        let Data::Computed(fill) = &part.data else { return None };
        fill.as_any()?.downcast_ref()
    }

    /// The matrix, if its codes need [`Fill::measure`] to have read all of it.
    pub(crate) fn to_measure(&self) -> Option<&Tensor> {
        self.0.peak.as_ref().map(|_| &self.0.source)
    }

    /// The values in a slab. Of one matrix's schemes, the longest slab is a multiple of the others.
    pub(crate) fn slab_len(&self) -> u64 {
        self.0.slab_len as u64
    }

    /// Encodes `values`, which are whole slabs from the index `start` on, and gives their loss.
    pub(crate) fn encode(&self, start: u64, values: &[f32], out: &mut [u8]) -> Result<Squares> {
        let (matrix, path, mut loss) = (&self.0, SimdPath::current()?, Squares::default());
        let slabs = values.chunks(matrix.slab_len).zip(out.chunks_mut(self.granule()));
        for (slab, (values, codes)) in (start / self.slab_len()..).zip(slabs) {
            let mut restored = Scratch::for_floats(values.len());
            let scales = matrix.with_scales(values.len(), |quantizer, scales| {
                let out = Quantized { codes, scales, restored: Some(restored.floats()) };
                quantizer.encode(values, matrix.row_len, out)
            })?;
            matrix.stash(slab, scales);
            for (before, after) in
                values.chunks(ALIKE.len()).zip(restored.floats().chunks(ALIKE.len()))
            {
                loss.add(Squares::of(path, before, after, &ALIKE[..before.len()]));
            }
        }
        Ok(loss)
    }
}

impl Fill for Packed {
    fn granule(&self) -> usize {
        self.0.code_len(self.0.slab_len)
    }

    fn fill(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        for (slab, codes) in (offset / self.granule() as u64..).zip(out.chunks_mut(self.granule()))
        {
            self.0.stash(slab, self.0.encode(slab, codes)?);
        }
        Ok(())
    }

    fn measure(&self, advance: &dyn Fn(u64) -> Result<()>) -> Result<()> {
        self.0.peak.as_ref().map_or(Ok(()), |peak| peak.get(advance).map(drop))
    }

    fn inputs(&self, stretch: Stretch, inputs: Inputs) {
        self.0.values.inputs(stretch, inputs);
    }

    fn packed_weights(&self) -> Option<u64> {
        Some(self.0.values.len())
    }

    fn as_any(&self) -> Option<&dyn Any> {
        Some(self)
    }
}

/// The scales or the biases of a matrix. They name no inputs, as they seldom read any.
struct Scales {
    matrix: Arc<Matrix>,
    stash: usize,
}

impl Fill for Scales {
    fn granule(&self) -> usize {
        self.matrix.scale_count(self.matrix.slab_len) * byte_width(self.matrix.scale_type())
    }

    fn fill(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        let matrix = &self.matrix;
        for (slab, out) in (offset / self.granule() as u64..).zip(out.chunks_mut(self.granule())) {
            let mut stash = locked(&matrix.stashes[self.stash]);
            stash.first_wanted = stash.first_wanted.max(slab + 1);
            let stashed = stash.slabs.remove(&slab);
            drop(stash);
            if let Some((bytes, _)) = stashed {
                out.copy_from_slice(&bytes);
                continue;
            }
            let mut codes = Scratch::new(matrix.code_len(matrix.span(slab).1));
            let scales = matrix.encode(slab, codes.bytes())?;
            out.copy_from_slice(&scales[self.stash]);
            matrix.stash(slab, scales);
        }
        Ok(())
    }

    fn packed_weights(&self) -> Option<u64> {
        Some(0)
    }
}
