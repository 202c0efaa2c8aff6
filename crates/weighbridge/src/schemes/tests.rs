//! Refusals, and that ranges agree. The values are checked in `tests/reference/test_decoded.py`.

use super::*;
use crate::decode::Values;
use crate::model::{SideFile, Type};

type Entries<'a> = &'a [(&'a str, Type, &'a [u64])];

/// Bytes under 0x40 are finite in every float type.
fn checkpoint(config: Option<&str>, entries: Entries<'_>) -> Model {
    let mut model = Model::new();
    for &(name, dtype, shape) in entries {
        let len = Tensor::dense_byte_len(dtype, shape).unwrap();
        let bytes: Vec<u8> = (0..len).map(|i| ((i * i + 7 * i) % 61) as u8).collect();
        model.push(Tensor::new(name, dtype, shape, bytes).unwrap()).unwrap();
    }
    let config =
        config.map(|fields| format!(r#"{{"a": Infinity, "quantization_config": {{{fields}}}}}"#));
    model.side_files.extend(config.map(|config| SideFile::inline("config.json", config)));
    model
}

const FP8: Entries<'_> =
    &[("l.weight", Type::F8_E4M3, &[5, 7]), ("l.weight_scale_inv", Type::F32, &[3, 2])];
const FP8_CONFIG: &str = r#""quant_method": "fp8", "weight_block_size": [2, 4]"#;
const GPTQ_CONFIG: &str = r#""quant_method": "gptq""#;
const AWQ: Entries<'_> = &[
    ("l.qweight", Type::I32, &[12, 2]),
    ("l.qzeros", Type::I32, &[3, 2]),
    ("l.scales", Type::F16, &[3, 16]),
];
const GPTQ_3_BITS: Entries<'_> = &[
    ("l.qweight", Type::I32, &[3, 32]),
    ("l.qzeros", Type::I32, &[2, 3]),
    ("l.scales", Type::F16, &[2, 32]),
];
const CT_CONFIG: &str = r#""quant_method": "compressed-tensors", "block_structure": [2, 4]"#;
const INT8_BLOCKS: Entries<'_> = &[
    ("l.weight", Type::I8, &[5, 7]),
    ("l.weight_scale", Type::F16, &[3, 2]),
    ("l.weight_zero_point", Type::I8, &[3, 2]),
];
const NVFP4: Entries<'_> = &[
    ("l.weight_packed", Type::U8, &[3, 16]),
    ("l.weight_scale", Type::F8_E4M3, &[3, 2]),
    ("l.weight_global_scale", Type::F32, &[1]),
];
const MLX_3_BITS: Entries<'_> = &[
    ("l.weight", Type::U32, &[2, 6]),
    ("l.scales", Type::F16, &[2, 2]),
    ("l.biases", Type::F16, &[2, 2]),
];
const INT8_ROWS: Entries<'_> = &[("l.weight", Type::I8, &[3, 21]), ("l.SCB", Type::F32, &[3])];
const MXFP4: Entries<'_> =
    &[("l_blocks", Type::U8, &[2, 3, 2, 16]), ("l_scales", Type::U8, &[2, 3, 2])];

#[test]
fn any_range_of_a_weight_agrees_with_the_whole() {
    let lone_mxfp4: Entries<'_> =
        &[("l.blocks", Type::U8, &[3, 2, 16]), ("l.scales", Type::U8, &[3, 2])];
    let cases = [
        (Some(FP8_CONFIG), FP8),
        (None, AWQ),
        (Some(GPTQ_CONFIG), GPTQ_3_BITS),
        (None, MXFP4),
        (None, lone_mxfp4),
        (Some(CT_CONFIG), INT8_BLOCKS),
        (None, NVFP4),
        (None, MLX_3_BITS),
        (None, INT8_ROWS),
    ];
    for (config, entries) in cases {
        let model = decoded(checkpoint(config, entries)).unwrap();
        let [weight] = model.tensors() else { panic!("{entries:?} were not joined") };
        let values = Values::of(weight).unwrap();
        let whole = values.to_vec().unwrap();
        for start in 0..whole.len() {
            let mut piece = vec![0.0; (whole.len() - start).min(start % 41)];
            values.read(start as u64, &mut piece).unwrap();
            assert_eq!(piece, whole[start..][..piece.len()], "{entries:?}");
        }
    }
}

#[test]
fn mxfp4_is_repacked_for_ggml_without_a_change_of_value() {
    let weight = |view: fn(Model) -> Result<Model>| {
        view(checkpoint(None, MXFP4)).unwrap().tensors()[0].clone()
    };
    let (blocks, floats) = (weight(decoded_for_ggml), weight(decoded));
    assert_eq!((blocks.dtype, blocks.shape()), (Type::MXFP4, &[2, 3, 64][..]));
    let values = |tensor: &Tensor| Values::of(tensor).unwrap().to_vec().unwrap();
    assert_eq!(values(&blocks), values(&crate::ops::transpose(&floats).unwrap()));
}

#[test]
fn the_settings_and_the_scales_of_activations_go() {
    let entries = [FP8, &[("l.input_scale", Type::F32, &[])]].concat();
    let model = decoded(checkpoint(Some(FP8_CONFIG), &entries)).unwrap();
    assert_eq!(model.tensors().len(), 1);
    assert!(model.notes()[0].contains("l.input_scale"));
    assert_eq!(model.side_files[0].text().unwrap(), "{\n  \"a\": Infinity\n}\n");
}

#[test]
fn the_width_of_narrow_codes_is_recorded() {
    let cases = [
        (Some(FP8_CONFIG), FP8, None),
        (None, AWQ, Some(4)),
        (Some(GPTQ_CONFIG), GPTQ_3_BITS, Some(3)),
        (None, MXFP4, Some(4)),
        (None, NVFP4, Some(4)),
        (None, MLX_3_BITS, Some(3)),
        (None, INT8_ROWS, None),
    ];
    for (config, entries, bits) in cases {
        assert_eq!(decoded(checkpoint(config, entries)).unwrap().provenance.code_bits, bits);
    }
}

#[test]
fn a_plain_model_is_untouched() {
    let entries: Entries<'_> = &[
        ("a.weight", Type::F8_E4M3, &[2, 2]),
        ("b.weight", Type::I8, &[2, 2]),
        ("c.weight", Type::BF16, &[2, 2]),
        ("c.scale", Type::F32, &[]),
        ("c.input_scale", Type::F32, &[]),
    ];
    assert_eq!(decoded(checkpoint(None, entries)).unwrap().tensors().len(), entries.len());
}

#[test]
fn other_schemes_are_refused_by_name() {
    let pair = |dtype, sibling| [("l.weight", dtype, &[4_u64, 4][..]), (sibling, Type::F16, &[4])];
    let cases: [(Option<&str>, Entries<'_>, &str); 10] = [
        (Some(r#""quant_method": "hqq""#), &[], "hqq"),
        (Some(r#""quant_method": "brand-new""#), &[], "brand-new"),
        (Some(r#""quant_method": "awq", "version": "GEMV""#), AWQ, "version = GEMV"),
        (
            Some(r#""quant_method": "gptq", "checkpoint_format": "marlin""#),
            GPTQ_3_BITS,
            "format = marlin",
        ),
        (None, &pair(Type::U32, "l.weight.scale"), "MLX"),
        (None, &pair(Type::U8, "l.weight.quant_map"), "bitsandbytes"),
        (None, &pair(Type::U8, "l.SCB"), "bitsandbytes"),
        (None, &pair(Type::U8, "l.weight_scale_2"), "NVFP4"),
        (None, &pair(Type::I8, "l.weight_scale"), "scaled integer"),
        (None, &[("l.weight_packed", Type::I16, &[4, 4])], "compressed-tensors"),
    ];
    for (config, entries, scheme) in cases {
        let error = decoded(checkpoint(config, entries)).unwrap_err();
        assert!(
            error.rule() == Some("decoded.scheme") && error.to_string().contains(scheme),
            "{error}"
        );
    }
}

#[test]
fn a_weight_with_a_piece_missing_or_misshapen_is_refused() {
    for (config, entries) in
        [(Some(FP8_CONFIG), FP8), (None, AWQ), (Some(GPTQ_CONFIG), GPTQ_3_BITS), (None, MXFP4)]
    {
        for index in 0..entries.len() {
            let mut changed = entries.to_vec();
            let shape = [&[entries[index].2[0] + 8], &entries[index].2[1..]].concat();
            changed[index].2 = &shape;
            let error = decoded(checkpoint(config, &changed)).unwrap_err();
            assert_eq!(error.rule(), Some("decoded.shape"), "{changed:?}");
            // Exponents alone are just bytes.
            if changed.remove(index).0 != "l_blocks" {
                let error = decoded(checkpoint(config, &changed)).unwrap_err();
                assert_eq!(error.rule(), Some("decoded.missing"), "{changed:?}");
            }
        }
    }
}

#[test]
fn a_group_that_does_not_exist_is_an_error() {
    let entries = [GPTQ_3_BITS, &[("l.g_idx", Type::I32, &[32])]].concat();
    let model = decoded(checkpoint(Some(GPTQ_CONFIG), &entries)).unwrap();
    let error = Values::of(&model.tensors()[0]).unwrap().to_vec().unwrap_err();
    assert_eq!(error.rule(), Some("decoded.group"));
}

#[test]
fn a_bit_stream_gives_its_codes_from_any_position() {
    let bytes = Vec::from_iter((0..40_u32).map(|i| (i * i * 37 + 11 * i + 200) as u8));
    let bit = |at: u64| u64::from(bytes[at as usize / 8] >> (at % 8) & 1);
    let part = crate::model::Part::inline(Type::U8, bytes.clone());
    for (bits, is_centered) in (1..=8).flat_map(|bits| [(bits, false), (bits, true)]) {
        let len = 8 * part.len / bits;
        let zero = if is_centered { (1 << (bits - 1)) as f32 } else { 0.0 };
        let code = |index| (0..bits).map(|i| bit(index * bits + i) << i).sum::<u64>() as f32 - zero;
        let values = codes::bit_stream(&part, len, bits, is_centered);
        for start in 0..len {
            let mut tail = vec![0.0; (len - start) as usize];
            values.read(start, &mut tail).unwrap();
            assert_eq!(tail, Vec::from_iter((start..len).map(code)), "{bits} bits");
        }
    }
}

#[test]
fn a_weight_without_values_is_refused_or_empty() {
    for entries in [FP8, INT8_BLOCKS, NVFP4, MLX_3_BITS, INT8_ROWS] {
        for axis in [0, 1] {
            let empty = |shape: &[u64]| {
                Vec::from_iter(shape.iter().enumerate().map(|(i, &n)| n * u64::from(i != axis)))
            };
            let shapes = Vec::from_iter(entries.iter().map(|entry| empty(entry.2)));
            let emptied = entries.iter().zip(&shapes).map(|(it, shape)| (it.0, it.1, &shape[..]));
            match decoded(checkpoint(Some(CT_CONFIG), &Vec::from_iter(emptied))) {
                Ok(model) => assert_eq!(model.tensors()[0].to_f32().unwrap(), [0.0_f32; 0]),
                Err(error) => assert_eq!(error.rule(), Some("decoded.shape")),
            }
        }
    }
}
