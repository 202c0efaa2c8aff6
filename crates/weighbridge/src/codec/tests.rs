//! Properties of every codec, on every path that this CPU has.

use super::*;

/// Three of the largest blocks, so that batches straddle rows.
const WIDTH: usize = 768;

/// A generator with only exact arithmetic, so that its values are the same on every CPU.
pub(super) struct Random(pub(super) u64);

impl Random {
    fn next(&mut self) -> u32 {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (self.0 >> 32) as u32
    }

    /// Bell-shaped, in -2..2.
    fn bell(&mut self) -> f32 {
        (0..4).map(|_| (self.next() >> 12) as f32 / 1_048_576.0 - 0.5).sum()
    }

    pub(super) fn values(&mut self, len: usize) -> Vec<f32> {
        (0..len).map(|_| self.bell()).collect()
    }
}

/// Rows of several shapes at magnitudes from subnormal to the largest.
pub(super) fn awkward_rows() -> Vec<f32> {
    let mut random = Random(1);
    let mut rows = Vec::new();
    for magnitude in [0.0, 1e-42, 3e-38, 1e-20, 1e-14, 1e-7, 0.02, 1.0, 1e7, 1e13, 1e19, 1.7e38] {
        for shape in 0..5 {
            rows.extend((0..WIDTH).map(|i| {
                let x = random.bell();
                let shaped = match shape {
                    0 => x,
                    1 => (i / 32 % 3) as f32 - 1.0,
                    2 => (x * 4.0).round() / 4.0,
                    3 if i % 97 != 0 => x / 1000.0,
                    _ => x.abs(),
                };
                shaped * magnitude
            }));
        }
    }
    rows
}

fn importance() -> Vec<f32> {
    let squares = Random(2).values(WIDTH).into_iter().map(|x| x * x);
    squares.enumerate().map(|(i, square)| if i % 100 < 97 { square } else { 0.0 }).collect()
}

/// Each encoder, with importance and, where it can, without.
fn encoders() -> Vec<(Type, Option<Vec<f32>>)> {
    let types = || Type::known().filter(|&dtype| can_encode(dtype));
    let plain = types().filter(|&dtype| !needs_importance(dtype)).map(|dtype| (dtype, None));
    let weighted = types().filter(|dtype| dtype.is_quantized());
    plain.chain(weighted.map(|dtype| (dtype, Some(importance())))).collect()
}

fn byte_len(dtype: Type, values: usize) -> usize {
    dtype.byte_len(values as u64).unwrap() as usize
}

fn encoded(path: SimdPath, dtype: Type, values: &[f32], importance: Option<&[f32]>) -> Vec<u8> {
    // Out of alignment, and full of bytes that must not show through.
    let mut bytes = vec![0xa5; 1 + byte_len(dtype, values.len())];
    encode_on(path, dtype, values, importance, &mut bytes[1..]).unwrap();
    bytes.split_off(1)
}

fn decoded(path: SimdPath, dtype: Type, bytes: &[u8]) -> Vec<f32> {
    let block = dtype.block().unwrap();
    let mut values = vec![f32::MAX; bytes.len() / block.bytes * block.elements];
    decode_on(path, dtype, &[&[0], bytes].concat()[1..], &mut values).unwrap();
    values
}

fn best_path() -> SimdPath {
    SimdPath::available().last().unwrap()
}

/// FNV-1a.
fn digest(state: u64, bytes: &[u8]) -> u64 {
    bytes.iter().fold(state, |state, &byte| (state ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3))
}

/// The digests were taken on x86-64, from a build that passed the tests against libggml.
#[test]
fn every_cpu_and_path_encodes_the_same_bytes() {
    let values = awkward_rows();
    let mut state = 0;
    for (dtype, importance) in encoders() {
        let expected = encoded(SimdPath::Scalar, dtype, &values, importance.as_deref());
        for path in SimdPath::available().skip(1) {
            let bytes = encoded(path, dtype, &values, importance.as_deref());
            assert!(bytes == expected, "{dtype} on {path}, weighted: {}", importance.is_some());
        }
        state = digest(state, &expected);
    }
    assert_eq!(state, 0x7491_5ff5_0fc3_3432);
}

/// Values of six bits with equal importances often tie, or fall right between two codes. There the
/// lattice encoders' estimates must give way to ggml's arithmetic. The digests are of libggml's
/// bytes.
#[test]
fn near_ties_between_grid_points_end_as_in_ggml() {
    let values = Random(7).values(32 * WIDTH).into_iter();
    let values: Vec<_> = values.map(|x| f32::from_bits(x.to_bits() & 0xfffc_0000)).collect();
    let digests = [
        (Type::IQ1_S, 0x679e_a7c6_103f_14b8),
        (Type::IQ1_M, 0x7f3c_de89_e4c9_f9d5),
        (Type::IQ2_XXS, 0x7dc4_14fe_3fb2_08c2),
        (Type::IQ2_XS, 0x10b1_f64e_864b_449d),
        (Type::IQ2_S, 0x73a8_6092_2cfa_d902),
        (Type::IQ3_XXS, 0x583e_52c6_57b5_d978),
        (Type::IQ3_S, 0x9c39_25e6_9e79_0b7f),
    ];
    for (dtype, expected) in digests {
        for path in SimdPath::available() {
            let bytes = encoded(path, dtype, &values, Some(&[1.0; WIDTH]));
            assert_eq!(digest(0, &bytes), expected, "{dtype} on {path}");
        }
    }
}

#[test]
fn every_cpu_and_path_decodes_the_same_values() {
    let mut random = Random(3);
    let mut state = 0;
    for dtype in Type::known().filter(|&dtype| can_decode(dtype)) {
        let len = dtype.block().unwrap().bytes * 301;
        let bytes: Vec<u8> = (0..len).map(|_| random.next() as u8).collect();
        let on = |path| -> Vec<u8> {
            let values = decoded(path, dtype, &bytes).into_iter();
            values.flat_map(|x| if x.is_nan() { [0xff; 4] } else { x.to_le_bytes() }).collect()
        };
        let expected = on(SimdPath::Scalar);
        for path in SimdPath::available().skip(1) {
            assert!(on(path) == expected, "{dtype} on {path}");
        }
        state = digest(state, &expected);
    }
    assert_eq!(state, 0xcff4_463c_2915_2b03);
}

#[test]
fn bytes_do_not_depend_on_how_values_are_split() {
    let values = Random(4).values(7 * WIDTH);
    for (dtype, importance) in encoders() {
        let importance = importance.as_deref();
        let unit = importance.map_or(dtype.block().unwrap().elements, <[f32]>::len);
        let whole = encoded(best_path(), dtype, &values, importance);
        for cut in [0, unit, 5 * unit] {
            let (head, tail) = values.split_at(cut);
            let parts = [head, tail].map(|part| encoded(best_path(), dtype, part, importance));
            assert!(parts.concat() == whole, "{dtype} cut at {cut}");
        }
    }
}

#[test]
fn values_come_back_as_well_as_their_bits_allow() {
    let mut values = Random(5).values(4 * WIDTH);
    // ggml's `iq3_s` loses what follows a group of zeros.
    values[..32].fill(0.0);
    let squares = |x: &mut dyn Iterator<Item = f32>| x.map(|x| x * x).sum::<f32>();
    for (dtype, importance) in encoders().into_iter().filter(|row| row.0 != Type::F8_E8M0) {
        let even = importance.map(|_| [1.0; WIDTH]);
        let bytes = encoded(best_path(), dtype, &values, even.as_ref().map(|even| &even[..]));
        let back = decoded(best_path(), dtype, &bytes);
        let error = squares(&mut values.iter().zip(&back).map(|(x, y)| x - y));
        let error = (error / squares(&mut values.iter().copied())).sqrt();
        let limit = match bytes.len() * 8 / values.len() {
            0..=2 => 0.8,
            3 => 0.23,
            4 => 0.13,
            5..=8 => 0.08,
            _ => 0.003,
        };
        assert!(error < limit, "{dtype}: {error}");
    }
}

#[test]
fn blocks_refuse_nan_and_infinity_wherever_they_are() {
    for (dtype, importance) in encoders() {
        for (at, bad) in [(0, f32::NAN), (1001, f32::INFINITY), (6 * WIDTH - 1, f32::NEG_INFINITY)]
        {
            let mut values = vec![0.0; 6 * WIDTH];
            values[at] = bad;
            let mut bytes = vec![0; byte_len(dtype, values.len())];
            for path in SimdPath::available() {
                let error =
                    encode_on(path, dtype, &values, importance.as_deref(), &mut bytes).err();
                let expected = dtype.is_quantized().then_some("codec.non_finite");
                assert_eq!(error.as_ref().and_then(Error::rule), expected, "{dtype} on {path}");
            }
        }
    }
}

#[test]
fn values_too_large_for_a_type_are_found() {
    for (dtype, importance) in encoders().into_iter().filter(|row| row.0.is_quantized()) {
        for (magnitude, offset) in [(1.0, 0.0), (2e4, 0.0), (1e6, 0.0), (1e20, 0.0), (1.0, -1e7)] {
            let mut values = Random(6).values(WIDTH);
            values[512..].iter_mut().for_each(|x| *x = *x * magnitude + offset);
            let bytes = encoded(best_path(), dtype, &values, importance.as_deref());
            let is_lost = match dtype {
                Type::MXFP4 => false,
                Type::NVFP4 => (magnitude, offset) != (1.0, 0.0),
                _ if magnitude > 1e9 => true,
                _ => decoded(best_path(), dtype, &bytes).iter().any(|x| !x.is_finite()),
            };
            let error = check_range(dtype, &values, &bytes).err();
            let expected = is_lost.then_some("codec.overflow");
            assert_eq!(error.as_ref().and_then(Error::rule), expected, "{dtype} at {magnitude}");
        }
    }
}

#[test]
fn bad_arguments_name_their_rule() {
    let x = [1.0; 256];
    let weighted = |importance: &[f32]| encode_weighted(Type::Q8_0, &x, importance, &mut [0; 272]);
    let cases = [
        (encode(Type::Q8_0, &x[..32], &mut [0; 35]), "codec.length"),
        (encode(Type::Q8_0, &x[..31], &mut [0; 34]), "codec.length"),
        (decode(Type::F16, &[0; 3], &mut [0.0; 2]), "codec.length"),
        (decode(Type::F4_E2M1, &[0; 1], &mut [0.0; 1]), "codec.length"),
        (encode(Type::I32, &x[..1], &mut [0; 4]), "codec.no_encoder"),
        (decode(Type::C64, &[0; 8], &mut [0.0; 1]), "codec.no_decoder"),
        (decode(Type::unknown_ggml(99), &[], &mut []), "codec.no_decoder"),
        (encode(Type::IQ2_XS, &x, &mut [0; 74]), "codec.needs_importance"),
        (weighted(&[]), "codec.importance"),
        (weighted(&[1.0; 96]), "codec.importance"),
        (weighted(&[1.0; 16]), "codec.importance"),
        (weighted(&[-1.0; 32]), "codec.importance"),
        (weighted(&[f32::NAN; 32]), "codec.importance"),
        (weighted(&[f32::INFINITY; 32]), "codec.importance"),
    ];
    for (i, (result, rule)) in cases.into_iter().enumerate() {
        assert_eq!(result.unwrap_err().rule(), Some(rule), "case {i}");
    }
}

/// The types that no reference program decodes, against OCP's tables and ggml's layout.
#[test]
fn narrow_types_and_q8_1_decode_to_their_stated_values() {
    let values = |dtype, bytes: &[u8]| decoded(best_path(), dtype, bytes);
    let e2m1 = values(Type::F4_E2M1, &[0x10, 0x32, 0x54, 0x76, 0xf9]);
    assert_eq!(e2m1, [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.5, -6.0]);
    let codes = (1u32 | 7 << 6 | 8 << 12 | 63 << 18).to_le_bytes();
    assert_eq!(values(Type::F6_E2M3, &codes[..3]), [0.125, 0.875, 1.0, -7.5]);
    assert_eq!(values(Type::F6_E3M2, &codes[..3]), [0.0625, 0.4375, 0.5, -28.0]);
    assert_eq!(values(Type::BOOL, &[0, 1, 2]), [0.0, 1.0, 1.0]);
    assert_eq!(values(Type::BIT, &[0x83]), [1.0, 1.0, 0.0, 0.0, 0.0, 0.0, 0.0, 1.0]);
    assert_eq!(values(Type::U2, &[0xe4]), [0.0, 1.0, 2.0, 3.0]);
    assert_eq!(values(Type::I2, &[0xe4]), [0.0, 1.0, -2.0, -1.0]);
    assert_eq!(values(Type::U4, &[0x87]), [7.0, 8.0]);
    assert_eq!(values(Type::I4, &[0x87]), [7.0, -8.0]);
    let block = [&[0x00, 0x38, 0xff, 0xff, 3, 0x80][..], &[0; 30]].concat();
    assert_eq!(values(Type::Q8_1, &block)[..3], [1.5, -64.0, 0.0]);
}

#[test]
fn casts_keep_a_nans_sign_on_every_path() {
    let values = [0x7f80_0001, 0xffa1_2345, 0x477f_f000].map(f32::from_bits);
    for path in SimdPath::available() {
        assert_eq!(encoded(path, Type::F16, &values, None), [0x00, 0x7e, 0x00, 0xfe, 0x00, 0x7c]);
        assert_eq!(encoded(path, Type::BF16, &values, None), [0xc0, 0x7f, 0xe1, 0xff, 0x80, 0x47]);
    }
}
