//! Each check of the GGUF reader and writer.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use weighbridge::{
    Array, ConvertOptions, ErrorKind, Format, Metadata, Model, StreamWriter, Tensor, Type, Value,
};

use crate::support::*;

/// A file to be built field by field.
#[derive(Default)]
struct Raw {
    big_endian: bool,
    version: Option<u32>,
    keys: Vec<Vec<u8>>,
    tensors: Vec<Vec<u8>>,
}

impl Raw {
    fn number(&self, value: u64, width: usize) -> Vec<u8> {
        let bytes = value.to_le_bytes().into_iter().take(width);
        if self.big_endian { bytes.rev().collect() } else { bytes.collect() }
    }

    fn string(&self, text: &[u8]) -> Vec<u8> {
        [&self.number(text.len() as u64, 8), text].concat()
    }

    fn key(mut self, name: impl AsRef<[u8]>, wire_type: u64, payload: &[u8]) -> Self {
        self.keys.push([&self.string(name.as_ref()), &self.number(wire_type, 4), payload].concat());
        self
    }

    fn tensor(mut self, name: impl AsRef<[u8]>, dims: &[u64], wire_type: u64, offset: u64) -> Self {
        let mut entry = [self.string(name.as_ref()), self.number(dims.len() as u64, 4)].concat();
        entry.extend(dims.iter().flat_map(|&dim| self.number(dim, 8)));
        self.tensors.push([entry, self.number(wire_type, 4), self.number(offset, 8)].concat());
        self
    }

    fn with_data(&self, data: &[u8]) -> Vec<u8> {
        let version = self.number(self.version.unwrap_or(3).into(), 4);
        let counts = [&self.tensors, &self.keys].map(|list| self.number(list.len() as u64, 8));
        let mut file =
            [b"GGUF".to_vec(), version, counts.concat(), self.keys.concat(), self.tensors.concat()]
                .concat();
        file.resize(file.len().next_multiple_of(32), 0);
        [&file, data].concat()
    }

    #[track_caller]
    fn broken_rule(&self, data_len: usize) -> String {
        rule(open_bytes(self.with_data(&vec![0; data_len])))
    }
}

fn array(element: u32, len: u64, items: &[u8]) -> Vec<u8> {
    [&element.to_le_bytes()[..], &len.to_le_bytes(), items].concat()
}

fn sample() -> Model {
    let mut model = model_of([random("z", Type::Q8_0, &[2, 32]), random("a", Type::F32, &[2, 4])]);
    let values: [Value; 14] = [
        1_u8.into(),
        (-2_i8).into(),
        3_u16.into(),
        (-4_i16).into(),
        5_u32.into(),
        (-6_i32).into(),
        u64::MAX.into(),
        i64::MIN.into(),
        0.5_f32.into(),
        0.25_f64.into(),
        true.into(),
        "text".into(),
        Array::from_iter(["a", "", "ç"]).into(),
        Array::from_iter([Array::from_iter([1_i16, 2]), Array::from_iter([0.5_f32])]).into(),
    ];
    for (value, number) in values.into_iter().zip((0..14).rev()) {
        model.metadata_mut().set(&format!("key{number}"), value);
    }
    model
}

#[test]
fn keys_keep_type_and_order_and_a_rewrite_is_the_same_file() {
    let bytes = bytes_of(&sample(), Format::GGUF);
    let model = open_bytes(bytes.clone()).unwrap();
    assert!(model.metadata().iter().eq(sample().metadata().iter()));
    assert_eq!(names(&model), ["z", "a"]);
    assert_eq!(bytes_of(&model, Format::GGUF), bytes);
}

#[test]
fn dimensions_are_reversed_and_every_tensor_is_padded() {
    let model = model_of([floats("a", &[1, 3], &[1.0, 2.0, 3.0]), floats("b", &[1], &[4.0])]);
    let mut data = [0; 64];
    data[..12].copy_from_slice(&crate::support::data(&model, "a"));
    data[32..36].copy_from_slice(&4_f32.to_le_bytes());
    let expected =
        Raw::default().tensor("a", &[3, 1], 0, 0).tensor("b", &[1], 0, 32).with_data(&data);
    assert_eq!(bytes_of(&model, Format::GGUF), expected);
}

#[test]
fn typed_lookups_widen_and_are_none_for_the_wrong_kind() {
    let model = sample();
    let get = |key| model.metadata().get(key).unwrap();
    assert_eq!((get("key12").as_i64(), get("key12").as_u64()), (Some(-2), None));
    assert_eq!((get("key7").as_u64(), get("key7").as_i64()), (Some(u64::MAX), None));
    assert_eq!((get("key9").as_f64(), get("key5").as_f64()), (Some(5.0), Some(0.5)));
    assert_eq!((get("key9").as_bool(), get("key2").as_bool()), (Some(true), None));
    assert_eq!((get("key2").as_str(), get("key9").as_str()), (Some("text"), None));
    let strings = Vec::from_iter(get("key1").as_array().unwrap().strings().unwrap());
    assert_eq!(strings, [&b"a"[..], b"", "ç".as_bytes()]);
    assert!(get("key0").as_array().unwrap().strings().is_none());
    assert!(model.metadata().get("absent").is_none());
    assert_eq!(model.tensor("absent").unwrap_err().kind(), ErrorKind::NotFound);
}

#[test]
fn a_key_is_replaced_in_place_and_copied_verbatim_but_for_a_skip_list() {
    let mut copy = Metadata::new();
    copy.copy_from(sample().metadata(), &["key12", "key0"]);
    copy.set("key13", 7_u64);
    let first = Vec::from_iter(copy.iter().take(2));
    assert_eq!(first, [("key13", &Value::U64(7)), ("key11", &Value::U16(3))]);
    assert_eq!(copy.len(), 12);
}

#[test]
fn versions_2_and_3_are_read_and_3_is_written() {
    let version = |version| Raw { version: Some(version), ..Raw::default() }.with_data(&[]);
    assert_eq!(bytes_of(&open_bytes(version(2)).unwrap(), Format::GGUF), version(3));
    for unknown in [0, 1, 4] {
        assert_eq!(open_bytes(version(unknown)).unwrap_err().kind(), ErrorKind::UnknownVersion);
    }
    assert_eq!(rule(open_named("a.gguf", b"GGML\x03\0\0\0")), "gguf.magic");
    assert_eq!(rule(open_named("a.gguf", b"")), "open.empty");
}

#[test]
fn counts_beyond_the_file_are_refused_before_any_allocation() {
    for field in [8..16, 16..24] {
        let mut bytes = Raw::default().with_data(&[]);
        bytes[field].copy_from_slice(&(1_u64 << 60).to_le_bytes());
        assert_eq!(rule(open_bytes(bytes)), "gguf.count");
    }
    assert_eq!(Raw::default().key("k", 9, &array(8, 1 << 60, &[])).broken_rule(0), "gguf.count");
    assert_eq!(
        Raw::default().key("k", 8, &u64::MAX.to_le_bytes()).broken_rule(0),
        "gguf.truncated"
    );
}

#[test]
fn wrong_keys_are_refused() {
    assert_eq!(Raw::default().key("k", 13, &[0]).broken_rule(0), "gguf.value_type");
    assert_eq!(Raw::default().key("k", 7, &[2]).broken_rule(0), "gguf.bool");
    assert_eq!(
        Raw::default().key("k", 0, &[1]).key("k", 0, &[1]).broken_rule(0),
        "gguf.duplicate_key"
    );
    let nested = (0..40).fold(array(0, 0, &[]), |inner, _| array(9, 1, &inner));
    assert_eq!(Raw::default().key("k", 9, &nested).broken_rule(0), "gguf.nesting");
}

#[test]
fn the_alignment_is_checked_both_ways() {
    let key = "general.alignment";
    let wrong: [(u64, &[u8]); 6] = [
        (4, &[0; 4]),
        (4, &48_u32.to_le_bytes()),
        (4, &(2_u32 << 20).to_le_bytes()),
        (5, &(-32_i32).to_le_bytes()),
        (6, &32_f32.to_le_bytes()),
        (10, &(1_u64 << 63).to_le_bytes()),
    ];
    for (wire_type, payload) in wrong {
        assert_eq!(Raw::default().key(key, wire_type, payload).broken_rule(0), "gguf.alignment");
    }
    for value in [Value::U32(48), Value::U32(2 << 20)] {
        let mut model = sample();
        model.metadata_mut().set(key, value);
        assert_eq!(
            rule(bytes_with(&model, Format::GGUF, &ConvertOptions::new())),
            "gguf.alignment"
        );
    }
    let bytes = bytes_with(&sample(), Format::GGUF, &ConvertOptions::new().align(1024)).unwrap();
    assert_eq!(bytes.len(), 3 * 1024);
    assert_eq!(bytes[2048..2080], data(&sample(), "a"));
    assert_eq!(bytes_of(&open_bytes(bytes.clone()).unwrap(), Format::GGUF), bytes);
}

#[test]
fn wrong_tensors_are_refused() {
    let one = |dims: &[u64], wire_type, offset| Raw::default().tensor("a", dims, wire_type, offset);
    assert_eq!(one(&[1; 9], 0, 0).broken_rule(32), "gguf.rank");
    assert_eq!(one(&[16, 2], 8, 0).broken_rule(64), "gguf.shape");
    assert_eq!(one(&[1 << 40, 1 << 40], 0, 0).broken_rule(32), "gguf.shape");
    assert_eq!(one(&[1], 0, 4).broken_rule(32), "gguf.offset");
    assert_eq!(one(&[1], 0, u64::MAX - 31).broken_rule(32), "gguf.truncated");
    assert_eq!(one(&[16], 0, 0).tensor("b", &[8], 0, 32).broken_rule(64), "gguf.overlap");
    assert_eq!(one(&[8], 0, 0).tensor("a", &[8], 0, 32).broken_rule(64), "tensor.duplicate");
}

#[test]
fn a_cut_file_names_the_first_tensor_hit_and_both_sizes() {
    let bytes = bytes_of(&sample(), Format::GGUF);
    let error = open_bytes(&bytes[..bytes.len() - 70]).unwrap_err();
    let sizes = format!("{} bytes expected, {} present", bytes.len(), bytes.len() - 70);
    assert_eq!(error.tensor(), Some("z"));
    assert!(error.to_string().contains(&sizes), "{error}");
    for len in 0..bytes.len() {
        assert!(open_bytes(&bytes[..len]).is_err(), "{len} bytes were accepted");
    }
}

#[test]
fn empty_tensors_and_tied_weights_are_read() {
    let raw = Raw::default().tensor("none", &[0, 7], 8, 0).tensor("a", &[8], 0, 0).tensor(
        "b",
        &[8],
        0,
        0,
    );
    let model = open_bytes(raw.with_data(&[1; 32])).unwrap();
    assert_eq!(model.tensor("none").unwrap().byte_len(), 0);
    let aliases = Vec::from_iter(model.aliases().into_iter().map(|(b, a)| (b.name(), a.name())));
    assert_eq!(aliases, [("b", "a")]);
    let report =
        weighbridge::write(&model, Format::GGUF, Vec::new(), &ConvertOptions::new()).unwrap();
    assert!(report.notes()[0].contains("tied weights"));
}

#[test]
fn stray_bytes_and_unknown_types_are_kept() {
    let text = Raw::default().string(b"a\0\xff");
    let raw = Raw::default().key(b"k\xff", 8, &text).tensor(b"t\xfe", &[128], 36, 0).tensor(
        "b",
        &[8],
        0,
        64,
    );
    let bytes = raw.with_data(&[7; 96]);
    let model = open_bytes(bytes.clone()).unwrap();
    let unknown = model.tensor(r"t\xfe").unwrap();
    assert_eq!(unknown.dtype().to_string(), "ggml_36");
    assert_eq!(rule(unknown.to_f32()), "codec.no_decoder");
    assert_eq!(model.metadata().get(r"k\xff").unwrap().to_string(), r#""a\u{0}\xff""#);
    assert_eq!(bytes_of(&model, Format::GGUF), bytes);

    let wrap = ConvertOptions::new().wrap(true);
    let wrapped = bytes_with(&model, Format::SAFETENSORS, &wrap).unwrap();
    assert_eq!(bytes_of(&open_bytes(wrapped).unwrap(), Format::GGUF), bytes);
}

#[test]
fn type_42_is_told_by_its_extents() {
    let dtype = |elements, len| {
        let bytes = Raw::default().tensor("a", &[elements], 42, 0).with_data(&vec![0; len]);
        open_bytes(bytes).unwrap().tensors()[0].dtype()
    };
    assert_eq!(dtype(2048, 32 * 18), Type::Q2_0);
    assert_eq!(dtype(2048, 16 * 34), Type::Q2_0_128);
    assert_eq!(dtype(128, 64).to_string(), "ggml_42");
}

#[test]
fn padding_that_would_hide_type_42_is_refused() {
    let mut seen = [false; 2];
    for dtype in [Type::Q2_0, Type::Q2_0_128] {
        for (rows, alignment) in (1..20).flat_map(|rows| [(rows, 8), (rows, 32), (rows, 4096)]) {
            let model = model_of([random("a", dtype, &[rows, 128]), random("b", dtype, &[1, 128])]);
            let written = bytes_with(&model, Format::GGUF, &ConvertOptions::new().align(alignment));
            let padded =
                |row_bytes: u64| [rows, 1].map(|n| (n * row_bytes).next_multiple_of(alignment));
            let is_hidden = padded(36) == padded(34);
            match is_hidden {
                true => assert_eq!(rule(written), "gguf.hidden_type"),
                false => {
                    assert_eq!(open_bytes(written.unwrap()).unwrap().tensors()[0].dtype(), dtype)
                }
            }
            seen[usize::from(is_hidden)] = true;
        }
    }
    assert_eq!(seen, [true; 2]);
}

#[test]
fn padding_that_the_source_lacked_must_not_hide_type_42() {
    // As q2_0 these would take 144 bytes, which fit once the 136 are padded to 160.
    let source = Raw::default().tensor("a", &[256, 2], 42, 0).with_data(&[7; 136]);
    let model = open_bytes(source).unwrap();
    assert_eq!(model.tensors()[0].dtype(), Type::Q2_0_128);
    assert_eq!(rule(bytes_with(&model, Format::GGUF, &ConvertOptions::new())), "gguf.hidden_type");
    let bytes = bytes_with(&model, Format::GGUF, &ConvertOptions::new().align(2)).unwrap();
    let copy = open_bytes(bytes).unwrap();
    assert_eq!((copy.tensors()[0].dtype(), data(&copy, "a")), (Type::Q2_0_128, vec![7; 136]));
}

#[test]
fn each_part_of_a_split_model_must_show_its_type_42() {
    let model =
        model_of([("a", 256), ("b", 1)].map(|(n, rows)| random(n, Type::Q2_0, &[rows, 128])));
    let folder = tempfile::tempdir().unwrap();
    let split = ConvertOptions::new().max_shard_size(4096);
    let error = weighbridge::convert(&model, folder.path().join("m.gguf"), &split).unwrap_err();
    assert_eq!((error.rule(), error.tensor()), (Some("gguf.hidden_type"), Some("b")));
}

#[test]
fn two_types_with_one_number_are_refused() {
    // The small tensor would be decoded as the type that the large one shows.
    let tensors = [random("a", Type::Q2_0, &[64, 128]), random("b", Type::Q2_0_128, &[1, 128])];
    let written = bytes_with(&model_of(tensors), Format::GGUF, &ConvertOptions::new());
    assert_eq!(rule(written), "gguf.type");
}

#[test]
fn big_endian_values_are_converted_and_blocks_are_refused() {
    let raw = Raw { big_endian: true, ..Raw::default() };
    let raw = raw.key("k", 4, &[0, 0, 1, 2]).tensor("a", &[1], 0, 0).tensor("q", &[32], 8, 32);
    let model =
        open_bytes(raw.with_data(&[&1.5_f32.to_be_bytes()[..], &[0; 92]].concat())).unwrap();
    assert_eq!(model.metadata().get("k"), Some(&Value::U32(258)));
    assert_eq!(model.tensor("a").unwrap().to_f32().unwrap(), [1.5]);
    let error = bytes_with(&model, Format::GGUF, &ConvertOptions::new()).unwrap_err();
    assert!(error.to_string().contains("big-endian q8_0"), "{error}");
}

#[test]
fn the_writer_refuses_all_that_it_cannot_hold_together() {
    let bytes = Tensor::new("bytes", Type::U8, &[1], [0]).unwrap();
    let model = model_of([floats("", &[1], &[0.0]), floats("deep", &[1; 5], &[0.0]), bytes]);
    let error = bytes_with(&model, Format::GGUF, &ConvertOptions::new()).unwrap_err();
    let rules = Vec::from_iter(error.causes().iter().filter_map(|cause| cause.rule()));
    assert_eq!(rules, ["gguf.name", "gguf.rank", "gguf.type"]);

    assert_eq!(rule(Tensor::new("a", Type::F32, &[2], [0; 4])), "tensor.length");
    assert_eq!(rule(Tensor::new("a", Type::Q8_0, &[2, 16], [0; 34])), "tensor.blocks");
    assert_eq!(rule(sample().push(floats("a", &[1], &[0.0]))), "tensor.duplicate");
}

#[test]
fn a_long_name_is_kept_whole_with_a_warning() {
    let (name, mut bytes) = ("n".repeat(64), Vec::new());
    let model = model_of([floats(&name, &[1], &[0.0])]);
    let report =
        weighbridge::write(&model, Format::GGUF, &mut bytes, &ConvertOptions::new()).unwrap();
    assert!(report.notes()[0].starts_with("llama.cpp will refuse"));
    assert_eq!(names(&open_bytes(bytes).unwrap()), [name]);
}

#[test]
fn streaming_gives_the_same_bytes_and_checks_each_tensor() {
    let model = sample();
    let start = |format| {
        let declared = model.tensors().iter().map(|t| (t.name(), t.dtype(), t.shape()));
        StreamWriter::new(Vec::new(), format, model.metadata(), declared)
    };
    let mut writer = start(Format::GGUF).unwrap();
    assert_eq!(rule(writer.write_tensor("a", &data(&model, "a"))), "stream.order");
    assert_eq!(rule(writer.write_tensor("z", &[0])), "tensor.length");
    for name in ["z", "a"] {
        assert_eq!(writer.next_tensor(), Some(name));
        writer.write_tensor(name, &data(&model, name)).unwrap();
    }
    assert_eq!(rule(writer.write_tensor("a", &data(&model, "a"))), "stream.order");
    assert_eq!(writer.finish().unwrap(), bytes_of(&model, Format::GGUF));
    assert_eq!(rule(start(Format::GGUF).unwrap().finish()), "stream.incomplete");
    assert_eq!(rule(start(Format::SAFETENSORS)), "safetensors.dtype");
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn whatever_opens_after_damage_can_be_written_again(damage in prop::collection::vec(any::<(u16, u8)>(), 1..4)) {
        let mut bytes = bytes_of(&sample(), Format::GGUF);
        let len = bytes.len();
        damage.into_iter().for_each(|(at, byte)| bytes[usize::from(at) % len] = byte);
        if let Ok(model) = open_bytes(bytes) {
            let again = bytes_with(&model, Format::GGUF, &ConvertOptions::new().wrap(true)).unwrap();
            let again = open_bytes(again).unwrap();
            prop_assert_eq!(again.metadata(), model.metadata());
            prop_assert_eq!(names(&again), names(&model));
        }
    }
}
