//! Ternary matrices: making them, carrying them through every format, and multiplying by them.

use weighbridge::{
    Activations, ConvertOptions, DigestAlgorithm, EmbedType, Format, Model, OpenOptions,
    Quantization, Report, Result, Tensor, TernaryMatrix, Type, Workers,
};

use crate::support::{floats, model_of};

const NAME: &str = "layers.0.q_proj.weight";

fn words(seed: u64) -> impl Iterator<Item = u32> {
    let step = |state: &u64| Some(state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1));
    std::iter::successors(Some(seed), step).skip(2).map(|state| (state >> 32) as u32)
}

fn trits(count: usize) -> Vec<i8> {
    words(count as u64).take(count).map(|word| (word % 3) as i8 - 1).collect()
}

/// Packs bit by bit, as the specification describes it.
fn planes(trits: &[i8], columns: usize) -> Vec<u8> {
    let mask =
        |beat: &[i8], of| beat.iter().rfold(0_u64, |mask, &t| mask << 1 | u64::from(t == of));
    let beats = trits.chunks(columns).flat_map(|row| row.chunks(64));
    beats.flat_map(|beat| [mask(beat, 1), mask(beat, -1)]).flat_map(u64::to_le_bytes).collect()
}

fn matrix(trits: &[i8], columns: usize, scale: f32) -> TernaryMatrix {
    TernaryMatrix::from_planes(trits.len() / columns, columns, scale, planes(trits, columns))
        .unwrap()
}

fn through(model: &Model, format: Format, options: &ConvertOptions) -> Result<(Model, Report)> {
    let mut bytes = Vec::new();
    let report = weighbridge::write(model, format, &mut bytes, options)?;
    Ok((OpenOptions::new().open_bytes(bytes)?, report))
}

fn to_trit(model: &Model) -> Model {
    through(model, Format::TRIT, &ConvertOptions::new()).unwrap().0
}

/// The planes and the scale.
fn stored(tensor: &Tensor) -> (Vec<u8>, f32) {
    (tensor.parts()[0].to_vec().unwrap(), TernaryMatrix::new(tensor).unwrap().scale())
}

fn says(report: &Report, words: &str) -> bool {
    report.notes().iter().any(|note| note.contains(words))
}

#[test]
fn absmean_follows_its_definition_at_any_thread_count() {
    for (rows, columns) in [(1, 1), (700, 513), (3, 70_001), (20_000, 3)] {
        // Magnitudes far apart make the order of the sum matter.
        let value = |word: u32| (word as i32 >> 8) as f32 * 0.5_f32.powi(20 + word as i32 % 2 * 17);
        let values = Vec::from_iter(words(7).take(rows * columns).map(value));
        let sum = values.iter().fold(0.0, |sum, value| sum + f64::from(value.abs()));
        let scale = (sum / values.len() as f64) as f32 + 1e-8;
        let trits =
            Vec::from_iter(values.iter().map(|v| (v / scale).round().clamp(-1.0, 1.0) as i8));
        let source = model_of([floats(NAME, &[rows as u64, columns as u64], &values)]);
        for workers in [Workers::new().threads(1), Workers::new().threads(5).memory(8 << 20)] {
            let options = ConvertOptions::new().workers(workers);
            let (written, _) = through(&source, Format::TRIT, &options).unwrap();
            assert!(stored(&written.tensors()[0]) == (planes(&trits, columns), scale));
        }
    }
}

#[test]
fn ternarizing_reports_its_error() {
    // The scale is 1, so the errors are 2, 0, 0 and 0 against a norm of the root of 10.
    let source = model_of([floats(NAME, &[2, 2], &[3.0, -1.0, 0.0, 0.0])]);
    let (_, report) = through(&source, Format::TRIT, &ConvertOptions::new()).unwrap();
    assert!(says(&report, "error of 63.2%"), "{report:?}");
}

#[test]
fn a_projection_that_is_not_finite_is_refused_by_name_and_leaves_no_file() {
    let folder = tempfile::tempdir().unwrap();
    for bad in [f32::NAN, f32::NEG_INFINITY] {
        let source = model_of([floats(NAME, &[1, 3], &[1.0, bad, 2.0])]);
        let error =
            weighbridge::convert(&source, folder.path().join("a.trit"), &ConvertOptions::new());
        let error = error.unwrap_err();
        assert_eq!((error.rule(), error.tensor()), (Some("ternary.non_finite"), Some(NAME)));
        assert_eq!(folder.path().read_dir().unwrap().count(), 0);
    }
}

#[test]
fn only_dense_matrices_follow_the_embed_type_and_rounding_is_named() {
    let source = model_of([
        floats("exact", &[1, 2], &[1.0, 1.5]),
        floats("fine", &[1, 2], &[1.0, 1.001]),
        floats("half", &[1, 2], &[1.0, 2.0]).cast(Type::BF16).unwrap(),
        floats("vector", &[2], &[1.0, 2.0]).cast(Type::BF16).unwrap(),
    ]);
    let (f, b) = (Type::F32, Type::BF16);
    let cases = [
        (EmbedType::F32, [f; 4]),
        (EmbedType::Keep, [f, f, b, f]),
        (EmbedType::Bf16, [b, b, b, f]),
    ];
    for (embed, expected) in cases {
        let options = ConvertOptions::new().embed_dtype(embed);
        let (written, report) = through(&source, Format::TRIT, &options).unwrap();
        assert_eq!(Vec::from_iter(written.tensors().iter().map(Tensor::dtype)), expected);
        assert_eq!(says(&report, "'fine' is rounded"), embed == EmbedType::Bf16);
        assert!(!says(&report, "'exact'") && !says(&report, "'half'"));
    }
}

#[test]
fn options_that_do_not_apply_are_errors() {
    let source = model_of([floats(NAME, &[1, 1], &[1.0])]);
    let new = ConvertOptions::new;
    let quant = Quantization::new("q8_0".parse().unwrap());
    for options in [new().dtype(Type::BF16), new().quant(quant), new().align(32)] {
        assert!(through(&source, Format::TRIT, &options).is_err(), "{options:?}");
    }
    assert!(through(&source, Format::ZT, &new().embed_dtype(EmbedType::Keep)).is_err());
}

#[test]
fn every_trit_and_scale_comes_back_from_every_format() {
    let shapes = [(1, 1), (3, 3), (2, 6), (5, 63), (4, 65), (3, 256), (70, 512), (301, 333)];
    for (rows, columns) in shapes {
        // The second is all zeros, so only its stated scale can come back.
        for trits in [trits(rows * columns), vec![0; rows * columns]] {
            let tensor = matrix(&trits, columns, 0.375).to_tensor("w");
            let source = model_of([tensor.clone()]);
            let values = Vec::from_iter(trits.iter().map(|&trit| f32::from(trit) * 0.375));
            let plain = ConvertOptions::new();
            let mut ways = vec![(Format::TRIT, plain.clone()), (Format::ZT, plain.clone())];
            ways.push((Format::HURRAY, plain.clone()));
            for format in [Format::SAFETENSORS, Format::GGUF, Format::ZT, Format::HURRAY] {
                ways.push((format, plain.clone().wrap(true)));
            }
            if columns % 256 == 0 {
                let tq1 = Quantization::new("tq1_0".parse().unwrap());
                ways.extend([(Format::GGUF, plain.clone()), (Format::GGUF, plain.quant(tq1))]);
            }
            for (format, options) in ways {
                let (there, _) = through(&source, format, &options).unwrap();
                let place =
                    format!("{format} {}, {rows} x {columns}", there.tensors()[0].storage());
                assert!(there.tensors()[0].to_f32().unwrap() == values, "{place}");
                assert!(stored(&to_trit(&there).tensors()[0]) == stored(&tensor), "{place}");
            }
        }
    }
}

#[test]
fn a_ternary_model_has_the_identity_of_its_zt() {
    let source = model_of([matrix(&trits(12), 6, 0.5).to_tensor("w")]);
    let (zt, _) = through(&source, Format::ZT, &ConvertOptions::new()).unwrap();
    let id = |model| weighbridge::id(model, DigestAlgorithm::XXH3, &Workers::new()).unwrap();
    assert_eq!(id(&source), id(&zt));
}

#[test]
fn gguf_says_when_a_scale_is_rounded_and_refuses_what_it_cannot_hold() {
    let convert = |trits: &[i8], scale, format| {
        let source = model_of([matrix(trits, trits.len(), scale).to_tensor("w")]);
        through(&source, format, &ConvertOptions::new())
    };
    let (written, report) = convert(&trits(256), 0.1, Format::GGUF).unwrap();
    assert!(written.tensors()[0].dtype() == Type::TQ2_0 && says(&report, "rounded to f16"));
    assert!(!says(&convert(&trits(256), 0.5, Format::GGUF).unwrap().1, "rounded"));
    convert(&[0; 256], 1e-8, Format::GGUF).unwrap();

    for (columns, scale, format, rule) in [
        (256, 1e-8, Format::GGUF, "ternary.scale_range"),
        (256, 1e5, Format::GGUF, "ternary.scale_range"),
        (192, 0.5, Format::GGUF, "ternary.row_length"),
        (256, 0.5, Format::SAFETENSORS, "safetensors.layout"),
    ] {
        let error = convert(&trits(columns), scale, format).unwrap_err();
        assert_eq!((error.rule(), error.tensor()), (Some(rule), Some("w")));
        assert!(["`wrap`", "`dtype`"].iter().all(|way| error.to_string().contains(way)), "{error}");
    }
}

#[test]
fn blocks_with_different_scales_are_not_taken_for_one_ternary_matrix() {
    let values = [[1.0; 256], [-2.0; 256]].concat();
    let written = to_trit(&model_of([floats("w", &[2, 256], &values).cast(Type::TQ2_0).unwrap()]));
    assert_eq!(written.tensors()[0].dtype(), Type::F32);
    assert_eq!(written.tensors()[0].to_f32().unwrap(), values);
}

#[test]
fn mapped_planes_give_the_same_product_at_any_thread_count() {
    let (rows, columns) = (1201, 4100);
    let trits = trits(rows * columns);
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("a.trit");
    let source =
        model_of([floats("a", &[3], &[1.0; 3]), matrix(&trits, columns, 0.5).to_tensor("w")]);
    weighbridge::convert(&source, &path, &ConvertOptions::new().sync(false)).unwrap();
    let mapped = weighbridge::open(&path).unwrap();
    for tensor in mapped.tensors() {
        assert_eq!(tensor.parts()[0].view().unwrap().as_ptr().align_offset(64), 0);
    }

    let codes = Vec::from_iter(words(3).take(columns).map(|word| word as i8));
    let dot = |row: &[i8]| row.iter().zip(&codes).map(|(&w, &x)| i32::from(w) * i32::from(x)).sum();
    let expected =
        Vec::from_iter(trits.chunks(columns).map(dot).map(|sum: i32| sum as f32 * 0.125));
    let input = Activations::from_codes(&codes, 0.25).unwrap();
    for threads in [1, 2, 3, 64] {
        let matrix = TernaryMatrix::new(mapped.tensor("w").unwrap()).unwrap().with_threads(threads);
        let mut output = vec![f32::NAN; rows];
        matrix.multiply(&input, &mut output).unwrap();
        assert!(output == expected, "{threads} threads");
    }
}

#[test]
fn the_kernel_refuses_bad_planes_and_lengths() {
    let rule = |columns, scale, beat: [u64; 2]| {
        let planes = beat.map(u64::to_le_bytes).concat();
        TernaryMatrix::from_planes(1, columns, scale, planes)
            .unwrap_err()
            .rule()
            .unwrap()
            .to_owned()
    };
    assert_eq!(rule(3, 1.0, [1, 1]), "trit.planes_overlap");
    assert_eq!(rule(3, 1.0, [0, 8]), "trit.padding_bits");
    assert_eq!(rule(3, 0.0, [0, 0]), "trit.scale");
    assert_eq!(rule(65, 1.0, [0, 0]), "matvec.shape");
    assert_eq!(rule(1 << 24, 1.0, [0, 0]), "matvec.columns");

    let (matrix, input) = (matrix(&[1, 0, -1], 3, 1.0), Activations::quantize(&[1.0; 3]).unwrap());
    assert!(matrix.multiply(&input, &mut [0.0; 2]).is_err());
    assert!(matrix.multiply(&Activations::quantize(&[1.0; 4]).unwrap(), &mut [0.0]).is_err());
    assert!(TernaryMatrix::new(&floats("w", &[1, 1], &[1.0])).is_err());
}

#[test]
fn finding_the_scale_of_one_large_matrix_can_be_stopped() {
    let model = model_of([floats(NAME, &[512, 512], &vec![1.0; 512 * 512])]);
    let workers = Workers::new().threads(1).progress(|at| {
        assert!(at.done < at.total, "the listener heard nothing until the sum was done");
        std::ops::ControlFlow::Break(())
    });
    let options = ConvertOptions::new().workers(workers);
    let error = crate::support::bytes_with(&model, Format::TRIT, &options).unwrap_err();
    assert_eq!(error.kind(), weighbridge::ErrorKind::Cancelled);
}
