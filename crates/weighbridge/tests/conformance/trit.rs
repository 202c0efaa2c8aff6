//! `.trit` against the reference converter's files and values.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;
use weighbridge::{Activations, ConvertOptions, EmbedType, Format, TernaryMatrix, Type, Workers};

const F32_FILE: &str = "trit/retyped/model_v1_f32.trit";
const BF16_FILE: &str = "trit/retyped/model_v1_bf16.trit";

fn fixture(name: &str) -> PathBuf {
    crate::fixtures().join(name)
}

fn converted(source: &Path, options: &ConvertOptions) -> Vec<u8> {
    let mut bytes = Vec::new();
    weighbridge::write(&weighbridge::open(source).unwrap(), Format::TRIT, &mut bytes, options)
        .unwrap();
    bytes
}

fn read(name: &str) -> Vec<u8> {
    fs::read(fixture(name)).unwrap()
}

fn list<T: serde::de::DeserializeOwned>(value: &Value) -> Vec<T> {
    serde_json::from_value(value.clone()).unwrap()
}

#[test]
fn the_example_and_the_reference_files_are_written_again_exactly() {
    for file in ["trit/format_example.trit", F32_FILE, BF16_FILE] {
        assert_eq!(converted(&fixture(file), &ConvertOptions::new()), read(file), "{file}");
    }
}

#[test]
fn the_checkpoint_gives_the_reference_files() {
    for threads in [1, 4] {
        let options = ConvertOptions::new().workers(Workers::new().threads(threads));
        assert_eq!(converted(&fixture("trit/checkpoint"), &options), read(F32_FILE));
        let keep = options.embed_dtype(EmbedType::Keep);
        assert_eq!(converted(&fixture("trit/checkpoint"), &keep), read(BF16_FILE));
    }
}

#[test]
fn version_0_is_refused_until_it_is_upgraded() {
    let old = fixture("trit/model_v0.trit");
    let error = weighbridge::open(&old).unwrap_err();
    assert!(error.rule() == Some("trit.v0"), "{error}");

    let folder = tempfile::tempdir().unwrap();
    let new = folder.path().join("new.trit");
    weighbridge::upgrade(&old, &new, &ConvertOptions::new()).unwrap();
    assert_eq!(fs::read(&new).unwrap(), read(F32_FILE));
    let again = weighbridge::upgrade(&new, folder.path().join("again"), &ConvertOptions::new());
    assert_eq!(again.unwrap_err().rule(), Some("trit.not_v0"));
}

#[test]
fn a_damaged_version_0_file_is_not_upgraded() {
    let (whole, folder) = (read("trit/model_v0.trit"), tempfile::tempdir().unwrap());
    let (old, new) = (folder.path().join("old.trit"), folder.path().join("new.trit"));
    let upgrade = |bytes: &[u8]| {
        fs::write(&old, bytes).unwrap();
        weighbridge::upgrade(&old, &new, &ConvertOptions::new()).unwrap_err()
    };
    for len in 0..whole.len() {
        let error = upgrade(&whole[..len]);
        assert!(matches!(error.rule(), Some("trit.truncated" | "trit.bounds")), "{error}");
    }
    let (mut illegal, payload_start) = (whole, 1159);
    illegal[payload_start] |= 0b11;
    let (error, first) = (upgrade(&illegal), "model.layers.0.self_attn.q_proj.weight");
    assert_eq!((error.rule(), error.tensor()), (Some("ternary.code"), Some(first)));
    assert!(!new.exists());
}

#[test]
fn the_reference_file_comes_back_from_each_format() {
    let (model, folder) =
        (weighbridge::open(fixture(BF16_FILE)).unwrap(), tempfile::tempdir().unwrap());
    let ways = [
        (Format::ZT, false),
        (Format::HURRAY, false),
        (Format::GGUF, true),
        (Format::SAFETENSORS, true),
    ];
    for (format, wrap) in ways {
        let path = folder.path().join(format.to_string());
        weighbridge::convert(&model, &path, &ConvertOptions::new().format(format).wrap(wrap))
            .unwrap();
        let keep = ConvertOptions::new().embed_dtype(EmbedType::Keep);
        assert!(converted(&path, &keep) == read(BF16_FILE), "{format}");
    }
}

#[test]
fn every_value_and_matvec_case_matches() {
    let expected: Value = serde_json::from_slice(&read("trit/expected.json")).unwrap();
    let model = weighbridge::open(fixture(BF16_FILE)).unwrap();
    let mut cases = 0;
    for (name, expected) in expected["tensors"].as_object().unwrap() {
        let tensor = model.tensor(name).unwrap();
        assert_eq!(tensor.shape(), list::<u64>(&expected["shape"]), "{name}");
        if tensor.dtype() != Type::TRIT {
            assert_eq!(tensor.to_f32().unwrap(), list::<f32>(&expected["values"]), "{name}");
            continue;
        }
        let (matrix, case) = (TernaryMatrix::new(tensor).unwrap(), &expected["matvec"]);
        assert_eq!(f64::from(matrix.scale()), expected["scale"], "{name}");
        let values = list::<f32>(&expected["trits"]).into_iter().map(|trit| trit * matrix.scale());
        assert_eq!(tensor.to_f32().unwrap(), Vec::from_iter(values), "{name}");

        let input = Activations::quantize(&list(&case["x"])).unwrap();
        assert_eq!(input.codes(), list::<i8>(&case["x_codes"]), "{name}");
        assert_eq!(f64::from(input.scale()), case["x_scale"], "{name}");
        let mut output = vec![0.0; matrix.rows()];
        matrix.multiply(&input, &mut output).unwrap();
        assert_eq!(output, list::<f32>(&case["y"]), "{name}");
        let lowest = Activations::from_codes(&vec![-128; matrix.columns()], 1.0).unwrap();
        for (input, key) in [(input, "acc"), (lowest, "acc_all_minus_128")] {
            let mut sums = vec![0; matrix.rows()];
            matrix.accumulate(&input, &mut sums).unwrap();
            assert_eq!(sums, list::<i32>(&case[key]), "{name} {key}");
        }
        cases += 1;
    }
    assert_eq!(cases, 10);
}
