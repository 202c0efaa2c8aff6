//! What a format cannot say natively comes back, and a wrong envelope does no harm.

use std::fs;

use serde_json::{Value as Json, json};
use weighbridge::{Array, ConvertOptions, Format, Model, Type, convert, open};

use crate::support::*;

const KEY: &str = "weighbridge.envelope";

fn gguf(dtype: Type) -> Model {
    let mut model = model_of([random("z", dtype, &[2, 256]), random("a", Type::F32, &[3])]);
    model.metadata_mut().set("layers", 30_u16);
    model.metadata_mut().set("name", "sample");
    model.metadata_mut().set("scores", Array::from_iter([0.1_f32, f32::NAN]));
    open_bytes(bytes_of(&model, Format::GGUF)).unwrap()
}

/// `model` as safetensors, after another program has changed the header.
fn tampered(model: &Model, change: impl FnOnce(&mut Json, &mut Json)) -> Vec<u8> {
    let bytes = bytes_with(model, Format::SAFETENSORS, &ConvertOptions::new().wrap(true)).unwrap();
    let (header, data) =
        bytes[8..].split_at(u64::from_le_bytes(bytes[..8].try_into().unwrap()) as usize);
    let mut header: Json = serde_json::from_slice(header).unwrap();
    let mut envelope = serde_json::from_str(header["__metadata__"][KEY].as_str().unwrap()).unwrap();
    change(&mut header, &mut envelope);
    header["__metadata__"][KEY] = envelope.to_string().into();
    let header = header.to_string();
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), data].concat()
}

#[test]
fn a_gguf_comes_back_as_the_same_file_through_other_formats() {
    let original = bytes_of(&gguf(Type::Q4_K), Format::GGUF);
    let mut bytes = original.clone();
    for format in [Format::SAFETENSORS, Format::ZT, Format::SAFETENSORS, Format::GGUF] {
        let model = open_bytes(bytes).unwrap();
        assert!(model.metadata().get(KEY).is_none() && model.notes().is_empty());
        bytes = bytes_with(&model, format, &ConvertOptions::new().wrap(true)).unwrap();
    }
    assert_eq!(bytes, original);
}

#[test]
fn a_refusal_names_the_options_that_work() {
    let write = |options| bytes_with(&gguf(Type::Q4_K), Format::SAFETENSORS, &options);
    let text = write(ConvertOptions::new()).unwrap_err().to_string();
    assert!(text.contains("'z'") && text.contains("`dtype`") && text.contains("`wrap`"), "{text}");
    assert!(write(ConvertOptions::new().dtype(Type::F32)).is_ok());
}

#[test]
fn it_is_written_only_when_needed_and_wanted() {
    let has_envelope =
        |bytes: &[u8]| bytes.windows(KEY.len()).any(|window| window == KEY.as_bytes());
    let plain = bytes_of(
        &model_of([random("b", Type::F16, &[2]), random("a", Type::F32, &[2])]),
        Format::SAFETENSORS,
    );
    let as_gguf = bytes_of(&open_bytes(plain.clone()).unwrap(), Format::GGUF);
    assert!(!has_envelope(&as_gguf));
    assert_eq!(bytes_of(&open_bytes(as_gguf).unwrap(), Format::SAFETENSORS), plain);

    let (mut bytes, options) = (Vec::new(), ConvertOptions::new().envelope(false));
    let report =
        weighbridge::write(&gguf(Type::F16), Format::SAFETENSORS, &mut bytes, &options).unwrap();
    assert!(!has_envelope(&bytes));
    assert_eq!(report.notes(), ["keys left out: layers, scores"]);
}

#[test]
fn side_files_and_scalars_survive_a_single_file() {
    let home = tempfile::tempdir().unwrap();
    let path = |name: &str| home.path().join(name);
    convert(&model_of([floats("step", &[], &[2.0])]), path("a/"), &ConvertOptions::new()).unwrap();
    fs::create_dir(path("a/1_Pooling")).unwrap();
    fs::write(path("a/1_Pooling/config.json"), "{}\r\n").unwrap();
    fs::write(path("a/tokenizer.model"), b"\xff\0").unwrap();
    for (from, to) in [("a", "b.gguf"), ("b.gguf", "c.zt"), ("c.zt", "d/")] {
        convert(&open(path(from)).unwrap(), path(to), &ConvertOptions::new().raw(true)).unwrap();
    }
    for name in ["1_Pooling/config.json", "tokenizer.model", "model.safetensors"] {
        assert_eq!(
            fs::read(path("d").join(name)).unwrap(),
            fs::read(path("a").join(name)).unwrap()
        );
    }
}

#[test]
fn a_stale_newer_or_damaged_one_is_ignored_unless_tensors_are_wrapped() {
    type Change = fn(&mut Json, &mut Json);
    let cases: [(Change, &str); 5] = [
        (|header, _| header["a"]["dtype"] = json!("I32"), "envelope.stale"),
        (|_, envelope| envelope["version"] = json!(2), "envelope.version"),
        (|_, envelope| envelope["keys"][0]["value"] = json!(-1), "envelope.json"),
        (
            |_, envelope| envelope["side_files"] = json!([{"name": "../a.json", "base64": ""}]),
            "envelope.json",
        ),
        (
            |_, envelope| {
                envelope["side_files"] = json!([{"name": "model.safetensors", "base64": ""}])
            },
            "envelope.json",
        ),
    ];
    for (change, expected) in cases {
        let model = open_bytes(tampered(&gguf(Type::F16), change)).unwrap();
        assert!(model.notes()[0].contains(expected), "{:?}", model.notes());
        assert_eq!((model.metadata().len(), model.side_files().len()), (1, 0));
        assert_eq!(rule(open_bytes(tampered(&gguf(Type::Q4_K), change))), expected);
        let in_place = ConvertOptions::new().in_place(true);
        let planned = weighbridge::Plan::new(&model, "model.safetensors", &in_place);
        assert_eq!(rule(planned), "envelope.ignored");
        // Only what a stale one holds may be dropped unasked.
        let copy = |options| bytes_with(&model, Format::ZT, &options);
        match expected {
            "envelope.stale" => assert!(copy(ConvertOptions::new()).is_ok()),
            _ => assert_eq!(rule(copy(ConvertOptions::new())), "envelope.ignored"),
        }
        assert!(copy(ConvertOptions::new().envelope(false)).is_ok());
    }
}

#[test]
fn a_wrapped_description_is_checked_against_its_bytes() {
    let with = |field: &str, value: Json| {
        rule(open_bytes(tampered(&gguf(Type::Q4_K), |_, envelope| {
            envelope["wrapped"][0]["tensor"][field] = value
        })))
    };
    assert_eq!(with("shape", json!([4, 256])), "tensor.length");
    assert_eq!(with("parts", json!([["data", "q4_k", 576]])), "envelope.wrapped");
    assert_eq!(with("type", json!("f32")), "tensor.type");
}

#[test]
fn damage_in_a_wrapped_tensor_of_several_parts_is_found() {
    // Bit planes and their scale, which `--wrap` stores as one vector.
    let ternary = model_of([random("a.q_proj.weight", Type::F32, &[4, 64])]);
    let ternary = open_bytes(bytes_of(&ternary, Format::TRIT)).unwrap();
    let wrap = ConvertOptions::new().wrap(true);
    let mut bytes = bytes_with(&ternary, Format::ZT, &wrap).unwrap();
    let restored = open_bytes(bytes.clone()).unwrap();
    let planes = restored.tensors()[0].parts().iter().max_by_key(|part| part.byte_len()).unwrap();
    assert!(restored.tensors()[0].parts().len() == 2 && planes.digest().is_none());
    assert!(weighbridge::verify(&restored, &Default::default()).unwrap().content_checked);

    let planes = planes.to_vec().unwrap();
    let at = bytes.windows(planes.len()).position(|window| window == planes).unwrap();
    bytes[at..at + planes.len()].fill(0);
    assert_eq!(rule(bytes_with(&open_bytes(bytes).unwrap(), Format::GGUF, &wrap)), "zt.digest");
}
