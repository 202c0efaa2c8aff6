//! Each check of the safetensors reader and writer, and the ways to get at a tensor.

use std::io;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use weighbridge::{
    ByteSource, ConvertOptions, Format, Model, OpenOptions, StreamWriter, Tensor, Type,
};

use crate::support::*;

fn file(header: impl AsRef<[u8]>, data_len: usize) -> Vec<u8> {
    let header = header.as_ref();
    [&(header.len() as u64).to_le_bytes()[..], header, &Vec::from_iter(0..data_len as u8)].concat()
}

fn entry(name: &str, dtype: &str, shape: &str, start: u64, end: u64) -> String {
    format!(r#""{name}":{{"dtype":"{dtype}","shape":{shape},"data_offsets":[{start},{end}]}}"#)
}

fn sample() -> Model {
    let mut model = model_of([
        random("b", Type::BF16, &[2, 3]),
        random("a", Type::F16, &[3]),
        random("c", Type::F32, &[]),
    ]);
    model.metadata_mut().set("format", "pt");
    model
}

#[test]
fn every_rule_of_the_header_is_checked() {
    let a = |dtype, shape, start, end| format!("{{{}}}", entry("a", dtype, shape, start, end));
    let two = |name, start, end| {
        format!("{{{},{}}}", entry("a", "U8", "[2]", 0, 2), entry(name, "U8", "[2]", start, end))
    };
    let cases = [
        (vec![1, 0, 0], "safetensors.truncated"),
        ([&100_u64.to_le_bytes()[..], b"{}"].concat(), "safetensors.truncated"),
        ([&100_000_001_u64.to_le_bytes()[..], b"{}"].concat(), "safetensors.header_too_large"),
        (file(b"{\"\xff\":1}", 0), "safetensors.utf8"),
        (file("{", 0), "safetensors.json"),
        (file("[]", 0), "safetensors.json"),
        (file("{} x", 0), "safetensors.json"),
        (file(r#"{"a":{"dtype":"U8","shape":[0]}}"#, 0), "safetensors.json"),
        (file(a("U8", r#"[1],"shape":[1]"#, 0, 1), 1), "safetensors.json"),
        (file(a("U8", "[-1]", 0, 1), 1), "safetensors.json"),
        (file(a("U7", "[1]", 0, 1), 1), "safetensors.dtype"),
        (file(a("U8", "[1]", 1, 2), 2), "safetensors.offsets"),
        (file(a("U8", "[1]", 1, 0), 1), "safetensors.offsets"),
        (file(two("b", 3, 5), 5), "safetensors.offsets"),
        (file(two("b", 1, 3), 3), "safetensors.offsets"),
        (file(two("b", 0, 2), 2), "safetensors.offsets"),
        (file(two("a", 2, 4), 4), "tensor.duplicate"),
        (file(a("F32", "[2]", 0, 4), 4), "safetensors.length"),
        (file(a("F4", "[3]", 0, 2), 2), "safetensors.partial_byte"),
        (file(a("F6_E2M3", "[2]", 0, 2), 2), "safetensors.partial_byte"),
        (file(a("U8", "[4294967296,4294967296]", 0, 0), 0), "safetensors.overflow"),
        (file(a("F64", "[4611686018427387904]", 0, 0), 0), "safetensors.overflow"),
        (file(a("U8", "[2]", 0, 2), 1), "safetensors.truncated"),
        (file(a("U8", "[2]", 0, 2), 3), "safetensors.trailing_bytes"),
        (file(r#"{"__metadata__":{"a":1}}"#, 0), "safetensors.metadata"),
        (file(r#"{"__metadata__":{"a":"1","a":"2"}}"#, 0), "safetensors.metadata"),
    ];
    for (bytes, expected) in cases {
        assert_eq!(rule(open_named("a.safetensors", &bytes)), expected, "{}", bytes.escape_ascii());
    }
}

#[test]
fn unpadded_headers_and_any_form_of_no_metadata_are_read() {
    for metadata in ["", r#""__metadata__":null,"#, r#""__metadata__":{},"#] {
        let entries = [
            entry("b", "F32", "[1]", 1, 5),
            entry("a", "U8", "[]", 0, 1),
            entry("e", "F64", "[0,9]", 5, 5),
        ];
        let model = open_bytes(file(format!("{{{metadata}{}}}", entries.join(",")), 5)).unwrap();
        assert_eq!(names(&model), ["a", "b", "e"]);
        assert_eq!(data(&model, "b"), [1, 2, 3, 4]);
        assert!(model.metadata().is_empty());
    }
}

#[test]
fn every_type_round_trips_in_upstreams_order() {
    let descending = "u64 i64 f64 c64 f32 u32 i32 bf16 f16 u16 i16 f8_e5m2fnuz f8_e4m3fnuz f8_e8m0 \
                      f8_e4m3 f8_e5m2 i8 u8 f6_e3m2 f6_e2m3 f4_e2m1 bool";
    let descending = Vec::from_iter(descending.split(' '));
    let model = model_of(descending.iter().rev().map(|name| {
        let dtype: Type = name.parse().unwrap();
        Tensor::new(name, dtype, &[2, 2], vec![1; dtype.byte_len(4).unwrap() as usize]).unwrap()
    }));
    let bytes = bytes_of(&model, Format::SAFETENSORS);
    assert_eq!(bytes[0] % 8, 0);
    let read = open_bytes(bytes).unwrap();
    assert_eq!(names(&read), descending);
    assert!(read.tensors().iter().all(|tensor| tensor.dtype().to_string() == tensor.name()));
}

#[test]
fn the_writer_checks_everything_before_its_first_byte() {
    let mut oversized = sample();
    oversized.metadata_mut().set("large", "x".repeat(100_000_000));
    let named = |name| model_of([floats(name, &[1], &[0.0])]);
    let cases = [
        (named(""), "safetensors.name"),
        (named("__metadata__"), "safetensors.name"),
        (oversized, "safetensors.header_too_large"),
    ];
    for (model, expected) in cases {
        let mut out = Vec::new();
        assert_eq!(
            rule(weighbridge::write(&model, Format::SAFETENSORS, &mut out, &ConvertOptions::new())),
            expected
        );
        assert!(out.is_empty());
    }
}

#[test]
fn every_truncation_is_an_error_on_every_path() {
    let bytes = bytes_of(&sample(), Format::SAFETENSORS);
    for len in 1..bytes.len() {
        assert!(open_bytes(&bytes[..len]).is_err());
        assert_eq!(rule(OpenOptions::new().read_frame(&bytes[..len])), "safetensors.truncated");
    }
    let longer = [&bytes[..], b"x"].concat();
    assert_eq!(
        rule(OpenOptions::new().open_reader("pipe", &longer[..])),
        "safetensors.trailing_bytes"
    );
}

#[test]
fn frames_share_a_stream() {
    let second = model_of([floats("x", &[1], &[2.0])]);
    let bytes = [sample(), second].map(|model| bytes_of(&model, Format::SAFETENSORS)).concat();
    let mut stream = &bytes[..];
    let mut next = || OpenOptions::new().read_frame(&mut stream).unwrap();
    assert_eq!(names(&next().unwrap()), ["c", "b", "a"]);
    assert_eq!(next().unwrap().tensor("x").unwrap().to_f32().unwrap(), [2.0]);
    assert!(next().is_none());
}

#[test]
fn streaming_follows_the_formats_own_order() {
    let model = sample();
    let declared = model.tensors().iter().map(|t| (t.name(), t.dtype(), t.shape()));
    let mut writer =
        StreamWriter::new(Vec::new(), Format::SAFETENSORS, model.metadata(), declared).unwrap();
    while let Some(name) = writer.next_tensor().map(str::to_owned) {
        writer.write_tensor(&name, &data(&model, &name)).unwrap();
    }
    assert_eq!(writer.finish().unwrap(), bytes_of(&model, Format::SAFETENSORS));
}

#[test]
fn a_view_is_no_copy_and_outlives_its_model_and_file() {
    let model = open_named("a.safetensors", &bytes_of(&sample(), Format::SAFETENSORS)).unwrap();
    let view = || model.tensor("b").unwrap().view().unwrap();
    let (first, second) = (view(), view());
    assert_eq!(first.as_ptr(), second.as_ptr());
    drop((model, second));
    first.prefetch();
    first.release();
    assert_eq!(*first, data(&sample(), "b"));
    assert_eq!(rule(sample().tensor("b").unwrap().view()), "part.view");
}

#[test]
fn a_source_of_the_callers_own_is_read_and_its_failure_reported() {
    struct HeaderOnly(Vec<u8>);
    impl ByteSource for HeaderOnly {
        fn size(&self) -> u64 {
            self.0.len() as u64
        }

        fn read_exact_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
            if offset > 8 {
                return Err(io::Error::other("out of reach"));
            }
            buffer.copy_from_slice(&self.0[offset as usize..][..buffer.len()]);
            Ok(())
        }
    }
    let model = OpenOptions::new()
        .open_source("store", HeaderOnly(bytes_of(&sample(), Format::SAFETENSORS)))
        .unwrap();
    assert_eq!(
        model.tensor("a").unwrap().to_f32().unwrap_err().to_string(),
        "store: tensor 'a': out of reach"
    );
}

#[test]
#[allow(clippy::reversed_empty_ranges, clippy::single_range_in_vec_init)]
fn impossible_slices_are_refused() {
    let tensor = random("t", Type::F32, &[4, 64]);
    for ranges in [&[0..5][..], &[2..1], &[0..1, 0..1, 0..1]] {
        assert_eq!(rule(tensor.slice(ranges)), "slice.range");
    }
    let nibbles = Tensor::new("n", Type::F4_E2M1, &[2, 2], [0; 2]).unwrap();
    assert_eq!(rule(nibbles.slice(&[0..2, 1..2])), "slice.alignment");
    let blocks = tensor.cast(Type::Q8_0).unwrap();
    assert_eq!(rule(blocks.slice(&[0..1, 16..48])), "slice.alignment");
    assert_eq!(
        blocks.slice(&[1..2, 32..64]).unwrap().to_f32().unwrap(),
        blocks.to_f32().unwrap()[96..128]
    );
    assert_eq!(floats("s", &[], &[3.0]).slice(&[]).unwrap().to_f32().unwrap(), [3.0]);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(2), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_slice_holds_the_values_inside_its_box(axes in prop::collection::vec((0..3_u64, 0..4_u64, 0..2_u64), 1..5), cut in 0..5_usize) {
        let shape = Vec::from_iter(axes.iter().map(|(before, inside, after)| before + inside + after));
        let ranges = Vec::from_iter(axes.iter().take(cut).map(|&(before, inside, _)| before..before + inside));
        let count: u64 = shape.iter().product();
        let is_inside = |&index: &u64| {
            let coordinate = |axis: usize| index / shape[axis + 1..].iter().product::<u64>() % shape[axis];
            ranges.iter().enumerate().all(|(axis, range)| range.contains(&coordinate(axis)))
        };
        let tensor = floats("t", &shape, &Vec::from_iter((0..count).map(|index| index as f32)));
        let expected = Vec::from_iter((0..count).filter(is_inside).map(|index| index as f32));
        prop_assert_eq!(tensor.slice(&ranges).unwrap().to_f32().unwrap(), expected);
    }

    #[test]
    fn whatever_opens_after_damage_can_be_read(damage in prop::collection::vec((any::<u16>(), 0x20..0x7f_u8), 1..3)) {
        let mut bytes = bytes_of(&sample(), Format::SAFETENSORS);
        let len = bytes.len();
        damage.into_iter().for_each(|(at, byte)| bytes[usize::from(at) % len] = byte);
        for tensor in open_bytes(bytes).iter().flat_map(Model::tensors) {
            prop_assert_eq!(tensor.to_f32().unwrap().len() as u64, tensor.elements());
        }
    }
}
