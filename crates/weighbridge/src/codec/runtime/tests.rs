//! What holds for every scheme. The references' bytes are in `tests/reference/test_runtimes.py`.

use proptest::prelude::*;

use super::*;

fn schemes() -> Vec<Scheme> {
    let affine = [2, 3, 4, 5, 6, 8].map(|bits| Scheme::MlxAffine { bits, group: 32 << (bits % 3) });
    let floats = [Scheme::MlxMxfp4, Scheme::Fp8Rows, Scheme::Fp8Blocks, Scheme::Nvfp4];
    [&affine[..], &floats, &[Scheme::Mxfp4, Scheme::Int4 { group: 64 }]].concat()
}

/// The codes, the scales and the restored values of rows of 128.
fn encoded(path: SimdPath, quantizer: Quantizer, values: &[f32]) -> Option<[Vec<u8>; 3]> {
    let scheme = quantizer.scheme;
    let count = (values.len() / scheme.group().unwrap_or(128)).div_ceil(scheme.band());
    let mut scales = vec![0.0; count << u8::from(scheme.has_biases())];
    let (mut codes, mut restored) = (vec![0; values.len() * scheme.bits() / 8], values.to_vec());
    let out = Quantized { codes: &mut codes, scales: &mut scales, restored: Some(&mut restored) };
    quantizer.encode_on(path, values, 128, out).ok()?;
    let bytes = |floats: &[f32]| bytemuck::cast_slice(floats).to_vec();
    Some([codes, bytes(&scales), bytes(&restored)])
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 24,
        rng_seed: prop::test_runner::RngSeed::Fixed(21),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn every_path_gives_the_same_bytes_and_refuses_nan(
        rows in prop::collection::vec((prop::collection::vec(-99..=99_i8, 128), -30..8), 1..20),
        precision in prop::sample::select(vec![Precision::F32, Precision::F16, Precision::Bf16]),
        spoilt: prop::sample::Index,
    ) {
        let values = Vec::from_iter(rows.iter().flat_map(|(row, exponent)| {
            row.iter().map(|&x| precision.round_one(f32::from(x) * 2_f32.powi(*exponent)))
        }));
        let mut with_nan = values.clone();
        *spoilt.get_mut(&mut with_nan) = f32::NAN;
        let global_scale = global_scale(peak(&values).unwrap(), precision);
        for scheme in schemes() {
            let quantizer = Quantizer { scheme, precision, global_scale };
            let expected = encoded(SimdPath::Scalar, quantizer, &values);
            prop_assert!(expected.is_some());
            for path in SimdPath::available() {
                prop_assert!(encoded(path, quantizer, &values) == expected, "{scheme:?} {path}");
                prop_assert!(encoded(path, quantizer, &with_nan).is_none(), "{scheme:?} {path}");
            }
        }
    }
}
