//! PyTorch and NumPy files, built here byte by byte: good ones, bad ones and damaged ones.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use weighbridge::{ConvertOptions, ErrorKind, Format, Model, OpenOptions, Result, Tensor, Type};

fn open(bytes: &[u8]) -> Result<Model> {
    OpenOptions::new().open_bytes(bytes.to_vec())
}

#[track_caller]
fn rule(bytes: &[u8]) -> String {
    open(bytes).unwrap_err().rule().unwrap().to_owned()
}

fn written(model: &Model, format: Format) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    weighbridge::write(model, format, &mut bytes, &ConvertOptions::new()).map(|_| bytes)
}

fn counting(count: u32) -> Vec<u8> {
    (0..count).flat_map(|number| (number as f32).to_le_bytes()).collect()
}

fn zip(files: &[(&str, &[u8])], deflates: bool) -> Vec<u8> {
    let (mut archive, mut directory) = (Vec::new(), Vec::new());
    for &(name, bytes) in files {
        let stored = match deflates {
            true => miniz_oxide::deflate::compress_to_vec(bytes, 1),
            false => bytes.to_vec(),
        };
        let words =
            [crc32fast::hash(bytes), stored.len() as u32, bytes.len() as u32, name.len() as u32];
        let start = [20, 0, 0, 0, if deflates { 8 } else { 0 }, 0, 0, 0, 0x21, 0];
        let fields = [&start, words.map(u32::to_le_bytes).as_flattened()].concat();
        let offset = (archive.len() as u32).to_le_bytes();
        directory.extend(
            [&b"PK\x01\x02\x14\0"[..], &fields, &[0; 10], &offset, name.as_bytes()].concat(),
        );
        archive.extend([&b"PK\x03\x04"[..], &fields, name.as_bytes(), &stored].concat());
    }
    let words = [0, files.len() as u32 * 0x1_0001, directory.len() as u32, archive.len() as u32];
    [&archive, &directory, &b"PK\x05\x06"[..], words.map(u32::to_le_bytes).as_flattened(), &[0; 2]]
        .concat()
}

pub fn text(word: &str) -> Vec<u8> {
    [&[0x8c, word.len() as u8], word.as_bytes()].concat()
}

pub fn tuple(numbers: &[i64]) -> Vec<u8> {
    let items = numbers.iter().flat_map(|number| [&[0x8a, 8][..], &number.to_le_bytes()].concat());
    [b'('].into_iter().chain(items).chain([b't']).collect()
}

/// A view of storage `0`, which has twelve floats.
pub fn view(offset: u8, shape: &[i64], strides: &[i64]) -> Vec<u8> {
    let pieces = [
        &b"ctorch._utils\n_rebuild_tensor_v2\n(("[..],
        &text("storage"),
        b"ctorch\nFloatStorage\n",
        &text("0"),
        &text("cpu"),
        b"K\x0ctQK",
        &[offset],
        &tuple(shape),
        &tuple(strides),
        b"\x89}tR",
    ];
    pieces.concat()
}

pub fn dict(entries: &[(&str, Vec<u8>)]) -> Vec<u8> {
    let pairs = entries.iter().flat_map(|(key, value)| [text(key), value.clone()].concat());
    [&b"}("[..], &Vec::from_iter(pairs), b"u"].concat()
}

pub fn archive(object: &[u8]) -> Vec<u8> {
    zip(
        &[("m/data.pkl", &[b"\x80\x02", object, b"."].concat()), ("m/data/0", &counting(12))],
        false,
    )
}

fn stream(object: &[u8]) -> Vec<u8> {
    let start = b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19.\x80\x02M\xe9\x03.}.";
    [&start[..], object, b".]", &text("0"), b"a.", &12_u64.to_le_bytes(), &counting(12)].concat()
}

pub fn views() -> Vec<u8> {
    let inner = dict(&[("turned", view(1, &[2, 3], &[1, 4])), ("epoch", b"K\x03".into())]);
    dict(&[("w", view(0, &[3, 4], &[4, 1])), ("tied", view(0, &[3, 4], &[4, 1])), ("inner", inner)])
}

pub fn npy(descr: &str, fortran: &str, shape: &str, data: &[u8]) -> Vec<u8> {
    let header = format!("{{'descr': {descr}, 'fortran_order': {fortran}, 'shape': {shape}}}\n");
    [&b"\x93NUMPY\x01\x00"[..], &(header.len() as u16).to_le_bytes(), header.as_bytes(), data]
        .concat()
}

pub fn npz(deflates: bool) -> Vec<u8> {
    let (plain, turned) = (
        npy("'<f4'", "False", "(12,)", &counting(12)),
        npy("'>f4'", "True", "(3, 4)", &counting(12)),
    );
    zip(&[("a.npy", &plain), ("b.npy", &turned)], deflates)
}

#[test]
fn views_ties_and_nesting_are_read_from_both_kinds_of_file() {
    for bytes in [archive(&views()), stream(&views())] {
        let model = open(&bytes).unwrap();
        assert_eq!(
            Vec::from_iter(model.tensors().iter().map(Tensor::name)),
            ["w", "tied", "inner.turned"]
        );
        assert_eq!(
            model.tensor("inner.turned").unwrap().to_f32().unwrap(),
            [1., 5., 9., 2., 6., 10.]
        );
        assert_eq!(model.aliases()[0].0.name(), "tied");
        assert!(model.notes()[0].ends_with("not tensors: inner.epoch"));
    }
}

#[test]
fn a_foreign_call_is_named_whichever_opcode_makes_it() {
    let calls: [&[u8]; 6] = [
        b"cplugin\nHook\n)R",
        b"cplugin\nHook\n)\x81",
        b"cplugin\nHook\n)}\x92",
        b"(iplugin\nHook\n",
        b"(cplugin\nHook\no",
        b"\x8c\x06plugin\x8c\x04Hook\x93)R",
    ];
    for call in calls {
        let error = open(&archive(call)).unwrap_err();
        assert_eq!((error.kind(), error.rule()), (ErrorKind::Refused, Some("pickle.callable")));
        assert!(error.to_string().contains("plugin.Hook"));

        let beside = dict(&[("w", view(0, &[12], &[1])), ("hook", call.into())]);
        let model = open(&archive(&beside)).unwrap();
        assert_eq!(model.tensors().len(), 1);
        assert!(model.notes()[0].ends_with("hook (plugin.Hook)"));

        let dropped = [call, b"0", &view(0, &[12], &[1])].concat();
        assert!(open(&archive(&dropped)).unwrap().notes()[0].ends_with("not run: plugin.Hook"));
    }
}

#[test]
fn a_tensor_that_the_pickle_changes_afterwards_is_not_trusted() {
    for change in [&b")b"[..], b"K\x00K\x01s"] {
        assert_eq!(rule(&archive(&[&view(0, &[12], &[1]), change].concat())), "pickle.callable");
    }
}

#[test]
fn a_view_must_lie_within_its_storage() {
    assert_eq!(rule(&archive(&view(1, &[12], &[1]))), "pytorch.bounds");
    assert_eq!(rule(&archive(&view(0, &[3, 3], &[i64::MAX, i64::MAX]))), "pytorch.bounds");
    assert_eq!(rule(&archive(&view(11, &[12], &[-1]))), "pytorch.tensor");
    assert_eq!(rule(&archive(&view(0, &[3, 4], &[1]))), "pytorch.tensor");
    assert_eq!(rule(&archive(&view(0, &[i64::MAX, 4], &[0, 0]))), "pytorch.tensor");
    let pickle = [&view(0, &[2], &[1]), &b"."[..]].concat();
    assert_eq!(
        rule(&zip(&[("m/data.pkl", &pickle), ("m/data/0", &counting(11))], false)),
        "pytorch.storage"
    );
    assert_eq!(rule(&zip(&[("m/data.pkl", &pickle)], false)), "pytorch.storage");
}

#[test]
fn depth_expansion_and_size_are_bounded() {
    let nested = |depth| [view(0, &[12], &[1]), vec![0x85; depth]].concat();
    assert!(open(&archive(&nested(64))).is_ok());
    assert_eq!(rule(&archive(&nested(200_000))), "pickle.depth");
    // Each level holds the one below twice: 2^60 ways down.
    let doubled = |seed: &[u8]| [seed, &b"q\x00h\x00\x86".repeat(60)].concat();
    assert_eq!(rule(&archive(&doubled(b"}"))), "pickle.expansion");
    assert_eq!(rule(&archive(&doubled(&view(0, &[12], &[1])))), "pickle.expansion");
    assert_eq!(rule(&archive(&vec![b']'; 4 << 20])), "pickle.size");
    assert_eq!(rule(&archive(b"\x8d\xff\xff\xff\xff\xff\xff\xff\x7f")), "pickle.truncated");

    let cycle =
        [&b"}q\x00("[..], &text("me"), b"h\x00", &text("w"), &view(0, &[12], &[1]), b"u"].concat();
    assert_eq!(open(&archive(&cycle)).unwrap().tensors().len(), 1);
}

#[test]
fn bad_arrays_break_a_named_rule() {
    let data = counting(12);
    assert_eq!(rule(&npy("'<f4'", "False", "(13,)", &data)), "npy.truncated");
    assert_eq!(rule(&npy("'<f4'", "False", "(11,)", &data)), "npy.trailing_bytes");
    assert_eq!(rule(&npy("'<f4'", "False", "(4294967296, 4294967296)", &data)), "npy.shape");
    assert_eq!(rule(&npy("'<f4'", "False", "(-12,)", &data)), "npy.header");
    assert_eq!(rule(&npy("'<f4'", "bool(0)", "(12,)", &data)), "npy.header");
    for descr in ["'|O'", "'<U1'", "[('a', '<f4')]", "'<f16'"] {
        assert_eq!(rule(&npy(descr, "False", "(12,)", &data)), "npy.dtype");
    }
    let array = npy("'<f4'", "False", "(12,)", &data);
    assert_eq!(rule(&zip(&[("a.npy", &array), ("a.npy", &array)], false)), "zip.duplicate");
    assert_eq!(rule(&zip(&[("notes.txt", b"words")], false)), "npz.no_arrays");
    assert_eq!(rule(&zip(&[("folder/notes.txt", b"words")], false)), "pytorch.archive");
}

#[test]
fn a_deflated_array_serves_ranges_in_any_order() {
    let data = counting(200_000);
    let model = open(&zip(&[("a.npy", &npy("'<f4'", "False", "(200000,)", &data))], true)).unwrap();
    let part = model.tensor("a").unwrap().data().unwrap();
    for (start, len) in [(500_001, 9), (3, 70), (799_000, 1000), (20_000, 300_000), (0, 800_000)] {
        let mut bytes = vec![0; len];
        part.read_at(start as u64, &mut bytes).unwrap();
        assert!(bytes == data[start..][..len]);
    }
}

#[test]
fn damaged_data_in_an_archive_is_not_converted() {
    let array = npy("'<f4'", "False", "(12,)", &counting(12));
    for mut bytes in [archive(&view(0, &[12], &[1])), zip(&[("a.npy", &array)], false)] {
        assert!(written(&open(&bytes).unwrap(), Format::SAFETENSORS).is_ok());
        let at = bytes.windows(4).position(|word| word == 7_f32.to_le_bytes()).unwrap();
        bytes[at] ^= 1;
        let error = written(&open(&bytes).unwrap(), Format::SAFETENSORS).unwrap_err();
        assert_eq!(error.rule(), Some("zip.crc"));
    }
}

#[test]
fn what_cannot_be_written_is_refused() {
    let model_of = |name, dtype| {
        let mut model = Model::new();
        model.push(Tensor::new(name, dtype, &[1], [0; 2]).unwrap()).unwrap();
        model
    };
    let refusal = |model, format| written(&model, format).unwrap_err().rule().unwrap().to_owned();
    assert_eq!(refusal(model_of("a", Type::BF16), Format::NPZ), "npy.dtype");
    assert_eq!(refusal(model_of("../a", Type::F16), Format::NPZ), "npz.name");
    assert_eq!(refusal(open(&npz(false)).unwrap(), Format::NPY), "npy.count");
    assert_eq!(refusal(model_of("a", Type::F16), Format::PYTORCH), "output.read_only");
}

fn samples() -> Vec<Vec<u8>> {
    let ours = written(&open(&npz(false)).unwrap(), Format::NPZ).unwrap();
    let array = npy("'<f4'", "True", "(3, 4)", &counting(12));
    vec![archive(&views()), stream(&views()), array, npz(false), npz(true), ours]
}

#[test]
fn every_truncation_is_an_error() {
    for sample in samples() {
        assert!(open(&sample).is_ok());
        for len in 0..sample.len() {
            assert!(open(&sample[..len]).is_err(), "{len} of {}", sample.len());
        }
    }
}

proptest! {
    #![proptest_config(Config {
        cases: 4000,
        rng_seed: RngSeed::Fixed(7),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn a_mutated_file_is_an_error_or_consistent(
        sample in prop::sample::select(samples()),
        edits in prop::collection::vec((any::<prop::sample::Index>(), prop_oneof![any::<u8>(), Just(0), Just(255)]), 1..4),
    ) {
        let mut bytes = sample;
        for (place, byte) in edits {
            *place.get_mut(&mut bytes) = byte;
        }
        for tensor in open(&bytes).iter().flat_map(Model::tensors) {
            if let Ok(part) = tensor.data() {
                prop_assert_eq!(tensor.dtype().byte_len(tensor.elements()), Some(part.byte_len()));
            }
            // Only a compressed entry can turn out to be damaged after opening.
            if let Err(error) = tensor.read_f32(0, &mut [0.0; 12][..tensor.elements().min(12) as usize]) {
                let is_expected = matches!(error.rule(), Some("zip.deflate" | "zip.crc"));
                prop_assert!(is_expected || tensor.dtype() != Type::F32, "{error}");
            }
        }
    }

    #[test]
    fn any_run_of_opcodes_is_an_error_or_has_no_tensor(
        opcodes in prop::collection::vec(prop::sample::select(&b"()]}N\x88012abdelostuqhRQ\x81\x85\x86\x87\x90\x92\x93\x94\x00"[..]), 0..24),
    ) {
        let pickle = [b"}q\x00]c_\n_\n", &opcodes[..]].concat();
        prop_assert!(open(&archive(&pickle)).iter().all(|model| model.tensors().is_empty()));
    }
}
