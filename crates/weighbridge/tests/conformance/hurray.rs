//! Upstream's Hurray files, stream and descriptors, as they are and after we rewrite them.

use std::collections::BTreeMap;

use serde_json::{Value as Json, json};
use sha2::{Digest, Sha256};
use weighbridge::{
    ConvertOptions, Format, Model, OpenOptions, StreamReader, Tensor, Value, Workers,
};

fn fixture(name: &str) -> Vec<u8> {
    std::fs::read(crate::fixtures().join("hurray").join(name)).unwrap()
}

fn expected(name: &str) -> Json {
    serde_json::from_slice(&fixture(name)).unwrap()
}

fn open(bytes: &[u8]) -> Model {
    OpenOptions::new().open_bytes(bytes.to_vec()).unwrap()
}

fn written(model: &Model, format: Format) -> Vec<u8> {
    let mut bytes = Vec::new();
    weighbridge::write(model, format, &mut bytes, &ConvertOptions::new().wrap(true)).unwrap();
    bytes
}

fn items(list: &Json) -> &[Json] {
    list.as_array().map_or(&[], Vec::as_slice)
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Each descriptor's bytes by name, found without the library.
fn descriptors(file: &[u8]) -> BTreeMap<&[u8], &[u8]> {
    let number = |at: usize, len: usize| {
        file[at..at + len].iter().rev().fold(0, |n, &b| n << 8 | usize::from(b))
    };
    let index = number(file.len() - 40, 8);
    let mut at = index + 8;
    let entry = |_| {
        let name = &file[at + 2..][..number(at, 2)];
        at += 2 + name.len() + 32;
        (name, &file[number(at - 32, 8)..][..number(at - 24, 4)])
    };
    (0..number(index, 8)).map(entry).collect()
}

fn listed(tensors: &Json) -> Vec<&Json> {
    let is_group = |tensor: &Json| tensor["layout"]["rule"] == 3;
    items(tensors)
        .iter()
        .flat_map(|tensor| if is_group(tensor) { listed(&tensor["members"]) } else { vec![tensor] })
        .collect()
}

fn type_name(upstream: &str) -> String {
    let shorter = [
        ("bfloat", "bf"),
        ("float", "f"),
        ("uint", "u"),
        ("int", "i"),
        ("complex", "c"),
        ("bool", "bit"),
    ];
    shorter.iter().fold(upstream.to_owned(), |name, (long, short)| name.replace(long, short))
}

fn check_fields(tensor: &Tensor, expected: &Json) {
    let (storage, name) = (tensor.storage().to_lowercase(), tensor.name());
    assert_eq!(json!(tensor.shape()), expected["shape"], "{name}");
    assert_eq!(
        json!(Vec::from_iter(tensor.parts().iter().map(|part| part.byte_len()))),
        expected["buffer_sizes"],
        "{name}"
    );
    let layout = match expected["layout"]["kind"].as_str().unwrap() {
        "row_major" => "",
        "col_major" => "column-major",
        "block_paged" => "paged",
        "composite" => ["partition", "overlay"][usize::from(expected["layout"]["rule"] == 2)],
        other => other,
    };
    let scheme = expected["quantization"]["scheme"].as_str().unwrap_or("").replace('_', "-");
    assert!(storage.contains(layout) && storage.ends_with(&scheme), "{name}: {storage}");
}

/// Returns how many tensors had values to compare.
fn check_tensor(tensor: &Tensor, expected: &Json) -> usize {
    let name = tensor.name();
    check_fields(tensor, expected);
    let dtype = match expected["type"].as_str().unwrap() {
        "private" => format!("opaque_{}", expected["extension_type"]["bits"]),
        upstream => type_name(upstream),
    };
    assert_eq!(tensor.dtype().to_string(), dtype);
    let digests = tensor.parts().iter().map(|part| hex(&Sha256::digest(part.to_vec().unwrap())));
    assert_eq!(json!(Vec::from_iter(digests)), expected["buffer_sha256"], "{name}");
    let members = items(&expected["members"]);
    assert_eq!(tensor.members().len(), members.len(), "{name}");
    let compared = tensor
        .members()
        .iter()
        .zip(members)
        .map(|(member, expected)| check_tensor(member, expected))
        .sum();

    let values = items(&expected["values"]);
    if expected["values"].is_null() || dtype.starts_with('c') {
        assert!(tensor.to_f32().is_err(), "{name}");
        return compared;
    }
    let number = |value: &Json| match value {
        Json::Bool(flag) => f32::from(*flag),
        Json::String(word) => word.parse().unwrap(),
        _ => value.as_f64().unwrap() as f32,
    };
    let bits = |value: f32| if value.is_nan() { u32::MAX } else { value.to_bits() };
    let found = Vec::from_iter(tensor.to_f32().unwrap().into_iter().map(bits));
    assert_eq!(found, Vec::from_iter(values.iter().map(number).map(bits)), "{name}");
    compared + 1
}

fn check_tensors(found: &[Tensor], expected: &Json) -> usize {
    let expected = listed(&expected["tensors"]);
    assert_eq!(found.len(), expected.len());
    found.iter().zip(expected).map(|(tensor, expected)| check_tensor(tensor, expected)).sum()
}

fn key_json(value: &Value) -> Json {
    match value {
        Value::Array(items) => items.iter().map(|item| key_json(&item)).collect(),
        Value::Bytes(bytes) => hex(bytes).into(),
        Value::I64(number) => json!(number),
        Value::U64(number) => json!(number),
        Value::F64(number) => json!(number),
        Value::Bool(flag) => json!(flag),
        text => json!(text.as_str().unwrap()),
    }
}

#[test]
fn every_file_gives_its_fields_and_values_also_once_rewritten() {
    let (all, mut compared) = (expected("expected.json"), 0);
    for (name, expected) in all["files"].as_object().unwrap() {
        let original = fixture(name);
        let copy = written(&open(&original), Format::HURRAY);
        let by_way_of = |format| written(&open(&written(&open(&original), format)), Format::HURRAY);
        let travelled = [Format::SAFETENSORS, Format::GGUF, Format::ZT].map(by_way_of);
        for file in [&original, &copy].into_iter().chain(&travelled) {
            let model = open(file);
            compared += check_tensors(model.tensors(), expected);
            let names = listed(&expected["tensors"])
                .into_iter()
                .map(|tensor| tensor["name"].as_str().unwrap());
            assert!(model.tensors().iter().map(Tensor::name).eq(names), "{name}");
            let keys = model.metadata().iter().map(|(key, value)| (json!(key), key_json(value)));
            assert!(
                keys.eq(items(&expected["kv"])
                    .iter()
                    .map(|pair| (pair["key"].clone(), pair["value"].clone()))),
                "{name}"
            );
            assert_eq!(descriptors(file), descriptors(&original), "{name}");
            let found = weighbridge::verify(&model, &Workers::new()).unwrap();
            assert!(found.is_ok(), "{name}: {:?}", found.faults);

            let mut reader = StreamReader::new(file.as_slice());
            check_tensors(&Vec::from_iter(reader.by_ref().map(Result::unwrap)), expected);
            assert_eq!(
                (reader.names().len(), reader.metadata()),
                (descriptors(file).len(), model.metadata())
            );
        }
    }
    assert!(compared > 5 * 120, "{compared}");
}

#[test]
fn every_repacking_of_a_fixture_keeps_its_values() {
    let mut repacked = 0;
    for name in expected("expected.json")["files"].as_object().unwrap().keys() {
        for tensor in open(&fixture(name)).tensors() {
            let mut model = Model::new();
            model.push(tensor.clone()).unwrap();
            for format in [Format::ZT, Format::HURRAY, Format::GGUF, Format::SAFETENSORS] {
                let mut file = Vec::new();
                if weighbridge::write(&model, format, &mut file, &ConvertOptions::new()).is_ok() {
                    model = open(&file);
                }
                let back = &model.tensors()[0];
                repacked += usize::from(back.storage() != tensor.storage());
                let values = |tensor: &Tensor| {
                    format!("{:?}", tensor.to_f32().ok())
                        .replace("-0.0,", "0.0,")
                        .replace("-0.0]", "0.0]")
                };
                assert_eq!(values(back), values(tensor), "{} to {format}", tensor.name());
            }
        }
    }
    assert!(repacked > 100, "{repacked}");
}

#[test]
fn the_stream_gives_its_values_and_is_rewritten_to_the_byte() {
    let (all, stream) = (expected("expected.json"), fixture("written/stream.bin"));
    let (model, expected) = (open(&stream), &all["streams"]["written/stream.bin"]);
    assert!(check_tensors(model.tensors(), expected) > 5);
    check_tensors(
        &Vec::from_iter(StreamReader::new(stream.as_slice()).map(Result::unwrap)),
        expected,
    );
    assert_eq!(written(&open(&written(&model, Format::HURRAY)), Format::HURRAY_STREAM), stream);
}

#[test]
fn every_descriptor_vector_gives_its_fields_and_is_rewritten_to_the_byte() {
    let (all, manifest) = (expected("expected.json"), expected("vectors/manifest.json"));
    assert_eq!(items(&manifest["descriptors"]).len(), 11);
    for vector in items(&manifest["descriptors"]) {
        let name = format!("vectors/{}", vector["file"].as_str().unwrap());
        let (expected, mut stream) = (&all["vectors"][&name], fixture(&name));
        let data_len: u64 = items(&expected["buffer_sizes"]).iter().filter_map(Json::as_u64).sum();
        stream.resize(stream.len() + data_len as usize, 0);
        if expected["layout"]["kind"] == "composite" {
            // Its members are the sharded vector, as the right half and as the left.
            for column in [4, 0] {
                let mut member = fixture("vectors/descriptors/sharded_f32_8x4.bin");
                member[85] = column;
                stream.extend(member.into_iter().chain([0; 128]));
            }
        }
        let model = open(&stream);
        check_fields(&model.tensors()[0], expected);
        assert_eq!(
            model.tensors()[0].dtype().to_string(),
            type_name(vector["expect"]["element_type"].as_str().unwrap())
        );
        assert_eq!(written(&model, Format::HURRAY_STREAM), stream, "{name}");
    }
}

#[test]
fn upstreams_own_file_vector_agrees_with_its_manifest() {
    let (manifest, original) =
        (expected("vectors/manifest.json"), fixture("vectors/files/basic.hrry"));
    for model in [open(&original), open(&written(&open(&original), Format::HURRAY))] {
        let rows = model.tensors().iter().map(|t| json!([t.name(), t.shape(), t.byte_len()]));
        let stated = items(&manifest["files"][0]["tensors"]).iter();
        assert!(rows.eq(stated.map(|t| json!([t["name"], t["shape"], t["data_bytes"]]))));
        assert_eq!(model.metadata().len(), 2);
    }
}
