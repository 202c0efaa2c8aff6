//! Each rule that a reader can check, broken.

use weighbridge::Format;

use super::build::{self, F32, I8, NO_BUFFER, Raw, U8, bytes};
use super::kinds::{KINDS, Random};
use super::matrix::small;
use super::{model_of, open, written};

/// `t` at 64 with its data at 4096, `t.1` at 4104 with its data at 8192, and two keys at 8200.
fn good() -> Vec<u8> {
    let keys = b"\x02\0\0\0\x01\0a\x05\x01\x01\0b\x01\x01\0\0\0x";
    build::file("t", &[four(), four()], keys)
}

fn four() -> Raw {
    Raw::dense(U8, &[4], vec![1, 2, 3, 4])
}

const KEYS: usize = 8200;
const INDEX: usize = 8224;
/// The fields after the first entry's name, and the second entry's name.
const ENTRY: usize = INDEX + 11;
const SECOND_NAME: usize = ENTRY + 34;
const TRAILER: usize = SECOND_NAME + 35;

fn rule_of(file: Vec<u8>) -> String {
    open(file).map_or_else(|error| error.rule().unwrap_or("none").to_owned(), |_| "accepted".into())
}

#[test]
fn each_rule_of_the_container_has_its_error() {
    assert_eq!((rule_of(good()), good().len()), ("accepted".into(), TRAILER + 40));
    let far = &bytes(&[u64::MAX - 4095])[..];
    type Patch<'a> = (usize, &'a [u8]);
    let cases: &[(&str, &[Patch])] = &[
        ("hurray.version", &[(8, &[2])]),
        ("hurray.version", &[(8, &[0])]),
        ("accepted", &[(9, &[7])]),
        ("hurray.reserved", &[(10, &[1])]),
        ("hurray.reserved", &[(63, &[1])]),
        ("hurray.flags", &[(12, &[9])]),
        ("hurray.alignment", &[(17, &[0x08])]),
        ("hurray.alignment", &[(17, &[0x18])]),
        ("hurray.alignment", &[(17, &[0, 0x40])]),
        ("hurray.first_descriptor", &[(20, &[56])]),
        ("hurray.first_descriptor", &[(20, &[68])]),
        ("hurray.first_descriptor", &[(20, &[72])]),
        ("hurray.trailer", &[(TRAILER + 39, b"X")]),
        ("hurray.reserved", &[(TRAILER + 32, &[1])]),
        ("hurray.crc", &[(12, &[5])]),
        ("hurray.crc_flag", &[(TRAILER + 28, &[1])]),
        ("hurray.index_place", &[(TRAILER + 8, &[81])]),
        ("hurray.index_place", &[(TRAILER + 8, far)]),
        ("hurray.index_place", &[(TRAILER, &[0x1f])]),
        ("hurray.index_length", &[(INDEX, far)]),
        ("hurray.index_length", &[(INDEX, &[1])]),
        ("hurray.name", &[(INDEX + 8, &[0])]),
        ("hurray.name", &[(INDEX + 10, &[0xff])]),
        ("hurray.sorted", &[(12, &[3]), (SECOND_NAME, b"a")]),
        ("hurray.reserved", &[(ENTRY + 28, &[1])]),
        ("hurray.descriptor_place", &[(SECOND_NAME + 3, &[9])]),
        ("hurray.descriptor_length", &[(ENTRY + 8, &[61])]),
        ("hurray.overlap", &[(SECOND_NAME + 3, &[64, 0])]),
        ("hurray.overlap", &[(SECOND_NAME + 16, &[0x10])]),
        ("hurray.data_place", &[(ENTRY + 12, &[8])]),
        ("hurray.bounds", &[(ENTRY + 12, far)]),
        ("hurray.bounds", &[(64 + 37, far)]),
        ("hurray.data_length", &[(ENTRY + 20, &[5])]),
        ("hurray.kv_place", &[(TRAILER + 16, &[9])]),
        ("hurray.kv_place", &[(TRAILER + 24, &[25])]),
        ("hurray.kv_place", &[(TRAILER + 16, &[0; 12])]),
        ("accepted", &[(12, &[0])]),
        ("hurray.kv_length", &[(KEYS, &[3])]),
        ("hurray.kv_length", &[(KEYS, &[1])]),
        ("hurray.kv_length", &[(KEYS + 7, &[7, 1, 0xff, 0xff, 0xff, 0xff])]),
        ("hurray.kv_key", &[(KEYS + 4, &[0])]),
        ("hurray.kv_key", &[(KEYS + 6, &[0xff])]),
        ("hurray.kv_duplicate", &[(KEYS + 11, b"a")]),
        ("hurray.kv_type", &[(KEYS + 7, &[0xf0])]),
        ("hurray.kv_type", &[(KEYS + 7, &[7, 7])]),
        ("hurray.kv_value", &[(KEYS + 8, &[2])]),
        ("hurray.kv_value", &[(KEYS + 17, &[0xff])]),
        ("hurray.descriptor_magic", &[(64, b"X")]),
        ("hurray.version", &[(64 + 4, &[2])]),
        ("hurray.descriptor_flags", &[(64 + 10, &[32])]),
        ("hurray.type_tag", &[(64 + 14, &[0x47])]),
        ("hurray.extension", &[(64 + 14, &[0xf0])]),
        ("hurray.layout_tag", &[(64 + 15, &[0x0c])]),
        ("hurray.rank", &[(64 + 16, &[65])]),
        ("hurray.dynamic", &[(64 + 20, &[0xff; 8])]),
        ("hurray.handle", &[(64 + 45, &[32])]),
        ("hurray.handle", &[(64 + 49, &[9])]),
        ("hurray.handle", &[(64 + 50, &[1])]),
        ("hurray.handle", &[(64 + 51, &[3])]),
    ];
    for (rule, edits) in cases {
        let mut file = good();
        edits.iter().for_each(|(at, new)| file[*at..][..new.len()].copy_from_slice(new));
        assert_eq!(rule_of(file), *rule, "{edits:?}");
    }
}

#[test]
fn a_name_may_not_repeat() {
    let mut file = build::file("t", &[four(), four(), four()], &[]);
    let last = file.len() - 73;
    file[last] = b'1';
    assert_eq!(rule_of(file), "hurray.duplicate");
}

#[test]
fn a_file_named_as_hurray_needs_its_magic() {
    let (folder, mut file) = (tempfile::tempdir().unwrap(), good());
    file[7] = b'X';
    std::fs::write(folder.path().join("m.hrry"), file).unwrap();
    assert_eq!(
        weighbridge::open(folder.path().join("m.hrry")).unwrap_err().rule(),
        Some("hurray.magic")
    );
}

#[test]
fn each_rule_of_a_tensor_has_its_error() {
    let shaped = |shape: &[u64]| Raw { shape: shape.into(), ..four() };
    let strided = |stride: i64, offset| Raw { offset, ..four().laid_out(3, bytes(&[stride]), []) };
    let tiles = |depth: usize| {
        [
            [bytes(&[1_u64]), vec![1, 4, 0, 0]].concat().repeat(depth - 1),
            bytes(&[1_u64]),
            vec![1, 1, 0, 0],
        ]
        .concat()
    };
    let blocks = |block, scales: usize| {
        four().quantized(3, 1, &[0, block, 1, NO_BUFFER, F32.into()], vec![vec![1; scales]])
    };
    let piece =
        |len: u64, origin| Raw::dense(U8, &[len], vec![0; len as usize]).shard(&[4], &[origin]);
    let (partition, overlay) =
        (|count| Raw::head(U8, &[4], 1, 0, count), |count| Raw::head(U8, &[4], 2, 1, count));
    let nested = |depth| [vec![Raw::head(U8, &[4], 3, 0, 1); depth], vec![four()]].concat();
    let cases = [
        ("layout.bounds", vec![shaped(&[5])]),
        ("layout.bounds", vec![shaped(&[1 << 40, 1 << 20])]),
        ("tensor.overflow", vec![shaped(&[1 << 40, 1 << 40])]),
        ("layout.bounds", vec![Raw { offset: 1, ..four() }]),
        ("layout.bounds", vec![Raw { offset: 5, ..shaped(&[0]) }]),
        ("layout.bounds", vec![strided(2, 0)]),
        ("layout.bounds", vec![strided(-1, 2)]),
        ("layout.bounds", vec![strided(i64::MIN, 0)]),
        ("accepted", vec![strided(-1, 3)]),
        (
            "layout.bounds",
            vec![four().laid_out(4, [bytes(&[3_u64]), vec![1, 1, 0, 0]].concat(), [])],
        ),
        (
            "layout.parameters",
            vec![four().laid_out(4, [bytes(&[0_u64]), vec![1, 1, 0, 0]].concat(), [])],
        ),
        ("accepted", vec![four().laid_out(4, tiles(8), [])]),
        ("hurray.layout", vec![four().laid_out(4, tiles(9), [])]),
        ("layout.parameters", vec![four().laid_out(5, bytes(&[1_u32]), [])]),
        (
            "layout.bounds",
            vec![Raw::dense(U8, &[2, 8], vec![0; 16]).laid_out(5, bytes(&[1_u32, 3]), [])],
        ),
        ("layout.parameters", vec![shaped(&[1, 4]).laid_out(0x40, bytes(&[1_u32, 2]), [])]),
        ("hurray.layout", vec![shaped(&[]).laid_out(2, vec![], [])]),
        ("hurray.buffers", vec![four().laid_out(1, vec![], [vec![]])]),
        ("hurray.buffers", vec![four().laid_out(6, bytes(&[4_u64, 0]), [vec![0; 24]])]),
        ("hurray.descriptor_length", vec![four().section(0, vec![0])]),
        ("accepted", vec![blocks(2, 8)]),
        ("tensor.length", vec![blocks(2, 4)]),
        ("quantization.parameters", vec![blocks(0, 8)]),
        ("quantization.parameters", vec![blocks(8, 4)]),
        ("quantization.parameters", vec![four().quantized(1, 0, &[0, 0, 0], vec![])]),
        ("quantization.parameters", vec![four().quantized(1, 0, &[1, 256, 0], vec![])]),
        ("hurray.quantization", vec![four().quantized(6, 0, &[0, 0, 0], vec![])]),
        ("hurray.statistics", vec![four().section(8, [vec![64], vec![0; 71]].concat())]),
        ("hurray.shard", vec![piece(4, 1)]),
        ("accepted", vec![partition(2), piece(3, 1), piece(1, 0)]),
        ("hurray.torn", vec![partition(2), piece(4, 0)]),
        ("composite.cover", vec![partition(2), piece(2, 0), piece(2, 1)]),
        ("composite.cover", vec![partition(1), piece(3, 0)]),
        ("composite.type", vec![partition(1), Raw { type_tag: I8, ..piece(4, 0) }]),
        ("hurray.shard", vec![partition(1), four()]),
        ("hurray.member", vec![partition(1), piece(4, 0).role(true)]),
        ("hurray.member", vec![overlay(1), piece(4, 0).role(false)]),
        ("composite.base", vec![overlay(1), piece(3, 0).role(true)]),
        ("composite.base", vec![overlay(0)]),
        ("hurray.layout", vec![partition(u32::MAX)]),
        ("accepted", nested(8)),
        ("composite.depth", nested(9)),
        ("composite.depth", nested(20_000)),
    ];
    for (number, (rule, raws)) in cases.iter().enumerate() {
        assert_eq!(rule_of(build::stream(raws)), *rule, "case {number} as a stream");
        assert_eq!(rule_of(build::file("t", raws, &[])), *rule, "case {number} as a file");
    }
}

#[test]
fn no_cut_of_a_file_opens() {
    let file = good();
    for len in (1..130).chain(KEYS..file.len()) {
        assert!(open(file[..len].to_vec()).is_err(), "{len}");
    }
}

#[test]
fn damaged_descriptors_and_indices_cause_no_panic() {
    let (random, mut opened) = (&mut Random::new(1), 0);
    for kind in KINDS {
        let Ok(stream) = written(&model_of([small(kind, 0).tensor]), Format::HURRAY_STREAM, false)
        else {
            continue;
        };
        for _ in 0..300 {
            let mut damaged = stream.clone();
            for _ in 0..1 + random.below(2) {
                let at = random
                    .below([stream.len(), stream.len().min(130), stream.len().min(70)][opened % 3]);
                damaged[at] = [0, 1, 2, 0x40, 0x80, 0xff, random.below(256) as u8][random.below(7)];
            }
            let Ok(model) = open(damaged) else { continue };
            opened += 1;
            for tensor in model.tensors() {
                let mut values = vec![0.0; tensor.elements().min(600) as usize];
                _ = tensor.read_f32(tensor.elements() - values.len() as u64, &mut values);
            }
            let again = open(written(&model, Format::HURRAY, true).unwrap()).unwrap();
            assert_eq!(again.tensors().len(), model.tensors().len());
        }
    }
    assert!(opened > 500, "{opened}");
}
