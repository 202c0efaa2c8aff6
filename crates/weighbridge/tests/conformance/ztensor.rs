//! zTensor's corpus, and files that upstream wrote.

use std::path::{Path, PathBuf};

use serde_json::{Value as Json, json};
use sha2::{Digest, Sha256};
use weighbridge::{
    ConvertOptions, DigestAlgorithm, ErrorKind, Format, Model, Part, Result, Value, Workers,
};

fn folder() -> PathBuf {
    crate::fixtures().join("zt")
}

/// Each file of a group, with what is expected of it.
fn cases(group: &str) -> Vec<(PathBuf, Json)> {
    let all: Json =
        serde_json::from_slice(&std::fs::read(folder().join("expected.json")).unwrap()).unwrap();
    let cases = all[group].as_object().unwrap().iter();
    cases.map(|(name, case)| (folder().join(name), case.clone())).collect()
}

fn accepted() -> impl Iterator<Item = (PathBuf, Json)> {
    let all = cases("corpus").into_iter().chain(cases("written"));
    all.filter(|(_, case)| case["outcome"] != "reject")
}

/// Our name for upstream's rule: `CborDepth` is `zt.cbor_depth`.
fn rule(upstream: &str) -> String {
    let words = upstream.chars().map(|c| match c.is_uppercase() {
        true => format!("_{}", c.to_lowercase()),
        false => c.to_string(),
    });
    format!("zt.{}", &words.collect::<String>()[1..])
}

fn sha256(bytes: &[u8]) -> String {
    Sha256::digest(bytes).iter().map(|byte| format!("{byte:02x}")).collect()
}

fn id(model: &Model) -> Result<String> {
    Ok(weighbridge::id(model, DigestAlgorithm::XXH3, &Workers::new())?.to_string())
}

/// The first fault that verifying finds.
fn verdict(path: &Path) -> Result<()> {
    let found = weighbridge::verify(&weighbridge::open(path)?, &Workers::new())?;
    found.faults.into_iter().next().map_or(Ok(()), Err)
}

fn rewritten(model: &Model, options: &ConvertOptions) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    weighbridge::write(model, Format::ZT, &mut bytes, options)?;
    Ok(bytes)
}

fn reopened(bytes: Vec<u8>) -> Model {
    weighbridge::OpenOptions::new().open_bytes(bytes).unwrap()
}

fn to_json(value: &Value) -> Json {
    match value {
        Value::Bool(flag) => json!(flag),
        Value::String(_) => json!(value.as_str()),
        Value::Bytes(bytes) => {
            json!({"bytes_hex": String::from_iter(bytes.iter().map(|b| format!("{b:02x}")))})
        }
        Value::Array(array) => array.iter().map(|item| to_json(&item)).collect(),
        Value::List(items) => items.iter().map(to_json).collect(),
        Value::Null => Json::Null,
        _ => value.as_i64().map_or_else(|| json!(value.as_f64()), Json::from),
    }
}

#[test]
fn the_corpus_has_its_outcomes_at_their_stages_for_their_rules() {
    let cases = cases("corpus");
    assert_eq!(cases.len(), 76);
    for (path, case) in cases {
        let (name, stage) = (path.display(), case["stage"].as_str().unwrap());
        let opened = weighbridge::open(&path);
        let fault = match (stage, opened) {
            ("open", opened) => opened.err().map(|e| (e.kind(), e.rule().map(str::to_owned))),
            (_, Err(error)) => panic!("{name} must open: {error}"),
            (_, Ok(model)) => {
                let tensor = model.tensor(case["target"][0].as_str().unwrap()).unwrap();
                let error = match stage {
                    "decode" => tensor.parts()[0].to_vec().err(),
                    "assemble" => {
                        let verdict = verdict(&path);
                        assert_eq!(tensor.to_f32().is_ok(), verdict.is_ok(), "{name}");
                        verdict.err()
                    }
                    _ => verdict(&path).err(),
                };
                assert!(error.iter().all(|e| e.tensor() == Some(tensor.name())), "{name}");
                error.map(|error| (error.kind(), error.rule().map(str::to_owned)))
            }
        };
        match case["outcome"].as_str().unwrap() {
            "accept" => assert_eq!(fault, None, "{name}"),
            "unsupported" => assert_eq!(fault.unwrap().0, ErrorKind::Unsupported, "{name}"),
            _ => {
                let kind = match case["rule"].as_str().unwrap() {
                    "Version" => ErrorKind::UnknownVersion,
                    _ => ErrorKind::Malformed,
                };
                assert_eq!(fault, Some((kind, case["rule"].as_str().map(rule))), "{name}");
            }
        }
    }
}

#[test]
fn valid_files_fail_the_later_stages_that_they_should() {
    let mut count = 0;
    for (path, case) in accepted() {
        let model = weighbridge::open(&path).unwrap();
        for (stage, outcome) in case["later_stages"].as_object().into_iter().flatten() {
            let decoded = model.tensors().iter().try_for_each(|tensor| tensor.to_f32().map(drop));
            let error = if stage == "verify" { verdict(&path) } else { decoded }.unwrap_err();
            match outcome.as_str().unwrap() {
                "unsupported" => assert_eq!(error.kind(), ErrorKind::Unsupported),
                "reject:LayoutData" => assert_eq!(error.rule(), Some("zt.layout_data")),
                _ => assert_eq!(error.rule(), Some("zt.shard_missing")),
            }
            count += 1;
        }
    }
    assert_eq!(count, 7);
    let bools = weighbridge::open(folder().join("corpus/reject/bool-invalid-byte.zt")).unwrap();
    assert_eq!(bools.tensors()[0].to_f32().unwrap_err().rule(), Some("zt.layout_data"));
}

fn check_part(part: &Part, expected: &Json, path: &Path) {
    assert_eq!(part.byte_len(), expected["decoded_size"]);
    assert_eq!(json!(part.digest().map(ToString::to_string)), expected["digest"]);
    assert_eq!(json!(part.encoded().map(|(name, _)| name)), expected["encoding"]);
    assert_eq!(part.encoded().map_or(part, |(_, stored)| stored).byte_len(), expected["blob"][1]);
    let digest = part.to_vec().ok().map(|bytes| sha256(&bytes));
    assert_eq!(json!(digest), expected["sha256"], "{}", path.display());
}

#[test]
fn accepted_files_give_their_bytes_values_keys_and_content_digests() {
    let mut decoded = 0;
    for (path, case) in accepted() {
        let model = weighbridge::open(&path).unwrap();
        let objects = case["objects"].as_object().unwrap();
        assert_eq!(model.tensors().len(), objects.len());
        for (name, object) in objects {
            let tensor = model.tensor(name).unwrap();
            assert_eq!(json!(tensor.shape()), object["shape"]);
            assert_eq!(tensor.parts().len(), object["parts"].as_object().unwrap().len());
            tensor.parts().iter().for_each(|p| check_part(p, &object["parts"][p.role()], &path));
            if let Some(values) = object["values"].as_array() {
                let expected =
                    values.iter().map(|value| (value.as_f64().unwrap() as f32).to_bits());
                assert!(
                    tensor.to_f32().unwrap().into_iter().map(f32::to_bits).eq(expected),
                    "{name}"
                );
                decoded += 1;
            }
        }
        let keys = model.metadata().iter().map(|(key, value)| (key, to_json(value)));
        assert_eq!(&Json::from_iter(keys), case.get("attributes").unwrap_or(&json!({})));
        if let Some(expected) = case["content_digest"]["sha256"].as_str() {
            assert_eq!(id(&model).unwrap(), expected, "{}", path.display());
        }
    }
    assert!(decoded >= 4);
}

#[test]
fn written_files_verify_and_are_told_canonical_or_not() {
    for (path, case) in accepted().filter(|(_, case)| case["later_stages"].is_null()) {
        // Upstream's checker disowns its writer's placement of empty parts; we follow the writer.
        let expected = case["canonical"] == true || path.ends_with("canonical-empty.zt");
        let found =
            weighbridge::verify(&weighbridge::open(&path).unwrap(), &Workers::new()).unwrap();
        assert!(
            found.is_ok() && found.canonical == Some(expected),
            "{}: {found:?}",
            path.display()
        );
    }
}

#[test]
fn rewriting_keeps_the_identity_and_gives_upstreams_canonical_bytes() {
    let mut canonical = 0;
    for (path, case) in accepted().filter(|(_, case)| case["outcome"] == "accept") {
        let (name, model) = (path.display(), weighbridge::open(&path).unwrap());
        if path.ends_with("data-shard.zt") {
            let error = rewritten(&model, &ConvertOptions::new()).unwrap_err();
            assert_eq!(error.rule(), Some("zt.data_shard"));
            continue;
        }
        let later = case["later_stages"].as_object().into_iter().flatten();
        if later.into_iter().any(|(_, outcome)| outcome != "unsupported") {
            assert!(rewritten(&model, &ConvertOptions::new()).is_err(), "{name}");
            continue;
        }
        let bytes = rewritten(&model, &ConvertOptions::new()).unwrap();
        if path.file_name().unwrap().to_string_lossy().starts_with("canonical-") {
            assert!(bytes == std::fs::read(&path).unwrap(), "{name}");
            canonical += 1;
        }
        let compressed =
            reopened(rewritten(&model, &ConvertOptions::new().compress(true)).unwrap());
        assert_eq!(id(&compressed).unwrap(), id(&model).unwrap(), "{name}");
        assert!(rewritten(&compressed, &ConvertOptions::new()).unwrap() == bytes, "{name}");
    }
    assert_eq!(canonical, 4);
}

#[test]
fn upstreams_sources_have_the_identity_of_its_conversions() {
    for (source, converted) in
        [("source.gguf", "from-gguf.zt"), ("source.safetensors", "from-safetensors.zt")]
    {
        let [source, converted] =
            [source, converted].map(|name| weighbridge::open(folder().join("written").join(name)));
        assert_eq!(id(&source.unwrap()).unwrap(), id(&converted.unwrap()).unwrap());
    }
}
