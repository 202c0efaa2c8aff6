//! A random tensor of every kind, with values that are worked out here, not by the library.

use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};
use weighbridge::{Format, Tensor, Type};

use super::build::{self, F16, F32, I8, I32, NO_BUFFER, Raw, U8, bytes, packed};
use super::{model_of, open, written};

pub struct Random(TestRng);

impl Random {
    pub fn new(seed: u64) -> Self {
        Self(TestRng::from_seed(RngAlgorithm::ChaCha, &bytes(&[seed; 4])))
    }

    pub fn below(&mut self, bound: usize) -> usize {
        self.0.next_u64() as usize % bound
    }

    fn codes(&mut self, count: usize, bits: usize) -> Vec<u8> {
        (0..count).map(|_| self.below(1 << bits) as u8).collect()
    }

    /// Small multiples of a quarter, never zero: every sum and product of a few is exact.
    fn numbers(&mut self, count: usize) -> Vec<f32> {
        (0..count).map(|_| self.below(64) as f32 / 2.0 - 15.75).collect()
    }
}

pub struct Sample {
    pub tensor: Tensor,
    /// `None` if it has no real values.
    pub values: Option<Vec<f32>>,
}

/// What a kind is made with: a name, and a shape of `rows` by `columns`, a multiple of 256.
pub struct Maker<'a> {
    pub random: &'a mut Random,
    pub name: &'a str,
    pub rows: usize,
    pub columns: usize,
}

pub type Kind = (&'static str, fn(&mut Maker) -> Sample);

pub const KINDS: &[Kind] = &[
    ("`f16`, `bf16`, `f32`, `f64`", |m| m.plain(&[Type::F16, Type::BF16, Type::F32, Type::F64])),
    ("`i8`, `i16`, `i32`, `i64`", |m| m.plain(&[Type::I8, Type::I16, Type::I32, Type::I64])),
    ("`u8`, `u16`, `u32`, `u64`", |m| m.plain(&[Type::U8, Type::U16, Type::U32, Type::U64])),
    ("`i2`, `i4`", |m| m.plain(&[Type::I2, Type::I4])),
    ("`u2`, `u4`", |m| m.plain(&[Type::U2, Type::U4])),
    ("`bool`: a byte", |m| m.plain(&[Type::BOOL])),
    ("`bit`: a bool in one bit", |m| m.plain(&[Type::BIT])),
    ("`f8_e4m3`", |m| m.plain(&[Type::F8_E4M3])),
    ("`f8_e5m2`, `f4_e2m1`", |m| m.plain(&[Type::F8_E5M2, Type::F4_E2M1])),
    ("`f8_e4m3fnuz`, `f8_e5m2fnuz`", |m| m.plain(&[Type::F8_E4M3FNUZ, Type::F8_E5M2FNUZ])),
    ("`f8_e8m0`", |m| m.filled(Type::F8_E8M0, 130)),
    ("`f8_e8m0` with a byte 0x00 or 0xFF", |m| m.filled(Type::F8_E8M0, 0)),
    ("`f6_e2m3`, `f6_e3m2`", |m| m.plain(&[Type::F6_E2M3, Type::F6_E3M2])),
    ("`f128`", |m| m.plain(&[Type::F128])),
    ("`c64`", |m| m.plain(&[Type::C64])),
    ("`c128`", |m| m.plain(&[Type::C128])),
    ("An `f32` scalar", |m| m.shaped(&[])),
    ("`f32` of rank 5 or more", |m| m.shaped(&[2, 1, 3, 1, 2])),
    ("`q8_0`, `q4_0`", |m| m.blocks(&[Type::Q8_0, Type::Q4_0])),
    ("`q8_0`, `q4_0` with a scale that is not finite", |m| m.filled(Type::Q4_0, 0x7c)),
    ("`mxfp4`", |m| m.blocks(&[Type::MXFP4])),
    ("ggml's other block types", |m| m.blocks(&[Type::Q4_K, Type::Q6_K, Type::Q5_1, Type::IQ4_NL])),
    ("Column-major, strided, tiled or space-filling `f32`", |m| m.placed()),
    ("CSR `f32`", |m| m.sparse(7)),
    ("COO `f32`, by entry (Hurray)", |m| m.sparse(6)),
    ("COO `f32`, by axis (zTensor)", |m| through_zt(m.sparse(6))),
    ("CSC `f32`", |m| m.sparse(8)),
    ("CSF `f32`", |m| m.sparse(9)),
    ("Block-paged", |m| m.paged()),
    ("Per-tensor affine `i8`", |m| m.affine(1, 0, true)),
    ("Per-channel affine `i8`", |m| m.affine(2, 0, false)),
    ("Per-block affine: symmetric `i8`, `f16` scales, 32 along a row", |m| m.affine(3, 32, true)),
    ("Per-block affine: others, in whole blocks", |m| m.affine(3, 2, false)),
    ("Affine groups of even size (zTensor)", |m| through_zt(m.affine(3, 2, false))),
    ("NF4", |m| m.nf4()),
    ("MX `f4_e2m1`, 32 along a row (Hurray)", |m| m.mx(0x43, Type::F4_E2M1)),
    ("MX `f4_e2m1`, 32 along a row (zTensor)", |m| through_zt(m.mx(0x43, Type::F4_E2M1))),
    ("MX `f8_e4m3`, along a row (Hurray)", |m| m.mx(0x40, Type::F8_E4M3)),
    ("MX `f6_e2m3` (Hurray)", |m| m.mx(0x44, Type::F6_E2M3)),
    ("Partition", |m| m.partition()),
    ("Overlay", |m| m.overlay()),
    ("Hurray's private type", |m| m.private_type()),
    ("Hurray's private layout", |m| m.private_layout()),
];

fn through_zt(sample: Sample) -> Sample {
    let model = open(written(&model_of([sample.tensor]), Format::ZT, false).unwrap()).unwrap();
    Sample { tensor: model.tensors()[0].clone(), ..sample }
}

fn decoded(dtype: Type, data: &[u8], count: usize) -> Option<Vec<f32>> {
    let mut values = vec![0.0; count];
    weighbridge::decode(dtype, data, &mut values).ok().map(|()| values)
}

impl Maker<'_> {
    fn shape(&self) -> [u64; 2] {
        [self.rows as u64, self.columns as u64]
    }

    fn len(&self) -> usize {
        self.rows * self.columns
    }

    fn sample(&self, raws: &[Raw], values: impl Into<Option<Vec<f32>>>) -> Sample {
        let model = open(build::file(self.name, raws, &[])).unwrap();
        Sample { tensor: model.tensors()[0].clone(), values: values.into() }
    }

    fn of_bytes(&self, dtype: Type, data: Vec<u8>) -> Sample {
        let tensor = Tensor::new(self.name, dtype, &self.shape(), data.clone()).unwrap();
        // The conformance tests pin the values of the types that have no codec.
        Sample { values: decoded(dtype, &data, self.len()).or(tensor.to_f32().ok()), tensor }
    }

    fn plain(&mut self, types: &[Type]) -> Sample {
        let dtype = types[self.random.below(types.len())];
        let len = dtype.byte_len(self.len() as u64).unwrap() as usize;
        let data = self.random.codes(len, if dtype == Type::BOOL { 1 } else { 8 });
        self.of_bytes(dtype, data)
    }

    fn filled(&mut self, dtype: Type, byte: u8) -> Sample {
        self.of_bytes(dtype, vec![byte; dtype.byte_len(self.len() as u64).unwrap() as usize])
    }

    fn shaped(&mut self, shape: &[u64]) -> Sample {
        let values = self.random.numbers(shape.iter().product::<u64>() as usize);
        self.sample(&[Raw::dense(F32, shape, bytes(&values))], values)
    }

    /// One block is zeros, and one so small that an `f16` scale is zero while its codes are not.
    fn blocks(&mut self, types: &[Type]) -> Sample {
        let dtype = types[self.random.below(types.len())];
        let mut values = self.random.numbers(self.len());
        values[32..64].fill(0.0);
        values[96..128].iter_mut().for_each(|value| *value *= 1e-12);
        let mut data = vec![0; dtype.byte_len(self.len() as u64).unwrap() as usize];
        weighbridge::encode(dtype, &values, &mut data).unwrap();
        self.of_bytes(dtype, data)
    }

    fn placed(&mut self) -> Sample {
        let (rows, columns) = (self.rows, self.columns);
        let spread =
            |index: usize| (0..16).map(|bit| (index >> bit & 1) << (2 * bit)).sum::<usize>();
        let bits = rows.max(columns).next_power_of_two().ilog2();
        let (tag, payload, offset, len, position): (_, _, _, _, &dyn Fn(usize, usize) -> usize) =
            match self.random.below(4) {
                0 => (2, vec![], 0, self.len(), &|row, column| column * rows + row),
                1 => {
                    let (strides, first) = ([-2 * columns as i64, 2], 2 * columns * (rows - 1));
                    (3, bytes(&strides), first, 2 * self.len(), &|row, column| {
                        2 * columns * (rows - 1 - row) + 2 * column
                    })
                }
                2 => {
                    let payload = [bytes(&[3_u64, 8]), vec![2, 1, 0, 0]].concat();
                    (4, payload, 0, rows.next_multiple_of(3) * columns, &|row, column| {
                        (column / 8 * rows.div_ceil(3) + row / 3) * 24 + row % 3 * 8 + column % 8
                    })
                }
                _ => (5, bytes(&[bits, bits]), 0, 1 << (2 * bits), &|row, column| {
                    spread(row) + 2 * spread(column)
                }),
            };
        let (values, mut data) = (self.random.numbers(self.len()), vec![f32::NAN; len]);
        for (index, &value) in values.iter().enumerate() {
            data[position(index / columns, index % columns)] = value;
        }
        let raw = Raw::dense(F32, &self.shape(), bytes(&data)).laid_out(tag, payload, []);
        self.sample(&[Raw { offset: 4 * offset as u64, ..raw }], values)
    }

    fn sparse(&mut self, tag: u8) -> Sample {
        let (raw, values) = self.raw_sparse(tag);
        self.sample(&[raw], values)
    }

    fn raw_sparse(&mut self, tag: u8) -> (Raw, Vec<f32>) {
        let mut values = self.random.numbers(self.len());
        values.iter_mut().for_each(|value| *value = [*value, 0.0, 0.0][self.random.below(3)]);
        let (rows, columns) = (self.rows as u64, self.columns as u64);
        let listed = (0..rows * columns).filter(|&at| values[at as usize] != 0.0);
        let mut cells = Vec::from_iter(listed.map(|at| [at / columns, at % columns]));
        match tag {
            6 => cells.sort_by_cached_key(|_| self.random.below(1 << 30)),
            8 | 9 => cells.sort_by_key(|&[row, column]| [column, row]),
            _ => {}
        }
        let stored = Vec::from_iter(
            cells.iter().map(|[row, column]| values[(row * columns + column) as usize]),
        );
        let along = |axis: usize| bytes(&Vec::from_iter(cells.iter().map(|cell| cell[axis])));
        let pointers = |axis: usize, len: u64| {
            bytes(&Vec::from_iter(
                (0..=len).map(|line| cells.partition_point(|cell| cell[axis] < line) as u64),
            ))
        };
        let (raw, count) = (Raw::dense(F32, &self.shape(), bytes(&stored)), cells.len() as u64);
        let raw = match tag {
            6 => raw.laid_out(6, bytes(&[count, 0]), [bytes(&cells)]),
            7 => raw.laid_out(7, bytes(&[count, 0]), [along(1), pointers(0, rows)]),
            8 => raw.laid_out(8, bytes(&[count, 0]), [along(0), pointers(1, columns)]),
            _ => {
                let payload = [bytes(&[count]), bytes(&[0_u32, 2, 1]), vec![0; 8]].concat();
                let (root, all_columns) =
                    ([bytes(&[0_u64, 1]), bytes(&[0_u64])], Vec::from_iter(0..columns));
                let [first, second] = root;
                let tree = [
                    first,
                    second,
                    bytes(&[0, columns]),
                    bytes(&all_columns),
                    pointers(1, columns),
                    along(0),
                ];
                Raw { shape: vec![1, rows, columns], ..raw }.laid_out(9, payload, tree)
            }
        };
        (raw, values)
    }

    /// One sequence, in pages of two tokens that lie in the pool in reverse.
    fn paged(&mut self) -> Sample {
        let (pages, page_len) = (self.rows.div_ceil(2), 2 * self.columns);
        let pool = self.random.numbers(pages * page_len);
        let values = Vec::from_iter(pool.rchunks(page_len).flatten().copied().take(self.len()));
        let (table, count) = (Vec::from_iter((0..pages as u32).rev()), pages as u32);
        let payload = [bytes(&[2, count, 0, 0, 1]), vec![1, 7, 0, 0, 0], vec![0; 7]].concat();
        let raw = Raw::dense(F32, &[self.rows as u64, 2, self.columns as u64 / 2], bytes(&pool));
        self.sample(&[raw.laid_out(10, payload, [bytes(&table), bytes(&[0, count])])], values)
    }

    /// Blocks of 2 and channels run along either axis.
    fn affine(&mut self, scheme: u8, block: usize, symmetric: bool) -> Sample {
        let axis = if block == 32 || self.rows % 2 == 1 { 1 } else { self.random.below(2) };
        let (len, codes) = (self.shape()[axis] as usize, self.random.codes(self.len(), 8));
        let count = [1, len, self.len() / block.max(1)][usize::from(scheme) - 1];
        let scales = self.random.numbers(count);
        let zeros =
            Vec::from_iter((0..count).map(|_| self.random.below(9) as i32 * i32::from(!symmetric)));
        let value = |(at, &code): (usize, &u8)| {
            let index = [at / self.columns, at % self.columns];
            let in_blocks = (index[1 - axis] * len + index[axis]) / block.max(1);
            let which = [0, index[axis], in_blocks][usize::from(scheme) - 1];
            (i32::from(code as i8) - zeros[which]) as f32 * scales[which]
        };
        let (raw, axis) = (Raw::dense(I8, &self.shape(), codes.clone()), axis as u32);
        let halves =
            Vec::from_iter(scales.iter().map(|&scale| half::f16::from_f32(scale).to_bits()));
        let raw = match (scheme, symmetric) {
            (1, _) => raw.quantized(1, 0, &[scales[0].to_bits(), 0, 0], vec![]),
            (2, _) => {
                raw.quantized(2, 0, &[axis, 1, 2, F32.into()], vec![bytes(&scales), bytes(&zeros)])
            }
            (_, true) => raw.quantized(
                3,
                1,
                &[axis, block as u32, 1, NO_BUFFER, F16.into()],
                vec![bytes(&halves)],
            ),
            _ => raw.quantized(
                3,
                0,
                &[axis, block as u32, 1, 2, F32.into()],
                vec![bytes(&scales), bytes(&zeros)],
            ),
        };
        self.sample(&[raw], Vec::from_iter(codes.iter().enumerate().map(value)))
    }

    /// Only the codes for -1, 0 and 1.
    fn nf4(&mut self) -> Sample {
        let levels = Vec::from_iter((0..self.len()).map(|_| self.random.below(3)));
        let scales = Vec::from_iter(self.random.numbers(self.len() / 64).into_iter().map(f32::abs));
        let codes = Vec::from_iter(levels.iter().map(|&level| [0, 7, 15][level]));
        let values =
            levels.iter().enumerate().map(|(at, &level)| (level as f32 - 1.0) * scales[at / 64]);
        let raw = Raw::dense(0x49, &self.shape(), packed(&codes, 4));
        self.sample(
            &[raw.quantized(4, 0, &[1, 64, 1], vec![bytes(&scales)])],
            Vec::from_iter(values),
        )
    }

    fn mx(&mut self, tag: u8, dtype: Type) -> Sample {
        let data = self.random.codes(dtype.byte_len(self.len() as u64).unwrap() as usize, 8);
        let exponents =
            Vec::from_iter(self.random.codes(self.len() / 32, 4).iter().map(|low| 120 + low));
        let mut values = decoded(dtype, &data, self.len()).unwrap();
        for (at, value) in values.iter_mut().enumerate() {
            *value *= 2_f32.powi(i32::from(exponents[at / 32]) - 127);
        }
        self.sample(
            &[Raw::dense(tag, &self.shape(), data).quantized(5, 0, &[1, 32, 1], vec![exponents])],
            values,
        )
    }

    fn partition(&mut self) -> Sample {
        let (shape, cut) = (self.shape(), 1 + self.random.below(self.columns - 1));
        let numbers = Vec::from_iter((0..self.len()).map(|_| self.random.below(1000) as i32));
        let member = |columns: std::ops::Range<usize>| {
            let data = numbers.chunks(self.columns).flat_map(|row| bytes(&row[columns.clone()]));
            Raw::dense(I32, &[shape[0], columns.len() as u64], data.collect())
                .shard(&shape, &[0, columns.start as u64])
        };
        let raws = [Raw::head(I32, &shape, 1, 0, 2), member(cut..self.columns), member(0..cut)];
        self.sample(&raws, Vec::from_iter(numbers.iter().map(|&number| number as f32)))
    }

    /// A dense base, a sparse correction of all of it, and a dense one of three columns.
    fn overlay(&mut self) -> Sample {
        let (shape, adds) = (self.shape(), self.random.below(2) == 1);
        let (base, patch) = (self.random.numbers(self.len()), self.random.numbers(self.rows * 3));
        let (sparse, listed) = self.raw_sparse(6);
        let apply = |old: f32, new: f32| if adds || new == 0.0 { old + new } else { new };
        let value = |at: usize| match at % self.columns {
            column @ 5..8 => {
                apply(apply(base[at], listed[at]), patch[at / self.columns * 3 + column - 5])
            }
            _ => apply(base[at], listed[at]),
        };
        let raws = [
            Raw::head(F32, &shape, 2, 1 + u8::from(adds), 3),
            Raw::dense(F32, &shape, bytes(&base)).shard(&shape, &[0, 0]).role(true),
            sparse.shard(&shape, &[0, 0]).role(false),
            Raw::dense(F32, &[shape[0], 3], bytes(&patch)).shard(&shape, &[0, 5]).role(false),
        ];
        self.sample(&raws, Vec::from_iter((0..self.len()).map(value)))
    }

    fn private_type(&mut self) -> Sample {
        let raw = Raw::dense(0xf3, &self.shape(), self.random.codes(self.len() * 3, 8));
        self.sample(&[raw.section(4, [vec![24, 0, 0, 0, 1, 0, 1], vec![0; 13]].concat())], None)
    }

    fn private_layout(&mut self) -> Sample {
        let payload = [bytes(&[77_u64]), bytes(&[2_u32]), vec![8, 9]].concat();
        let raw = Raw::dense(U8, &self.shape(), self.random.codes(5, 8));
        self.sample(&[raw.laid_out(0xf0, payload, [vec![1, 2, 3]])], None)
    }
}

/// Equal as numbers, or both NaN.
pub fn assert_values(tensor: &Tensor, expected: Option<&[f32]>, context: &str) {
    let Some(expected) = expected else { return assert!(tensor.to_f32().is_err(), "{context}") };
    let values = tensor.to_f32().unwrap_or_else(|error| panic!("{context}: {error}"));
    let differs = |(a, b): (&f32, &f32)| a != b && !(a.is_nan() && b.is_nan());
    assert_eq!(
        (values.len(), values.iter().zip(expected).position(differs)),
        (expected.len(), None),
        "{context}"
    );
}
