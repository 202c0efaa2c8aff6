//! Writing and reading `.zt`: sharing, compression, shards, overlays, generations and damage.

use std::path::Path;
use std::sync::atomic::Ordering;
use std::{fs, io};

use proptest::prelude::*;
use weighbridge::{
    ConvertOptions, DigestAlgorithm, ErrorKind, Format, Model, OpenOptions, Plan, Tensor, Type,
    Workers, convert, open,
};

use crate::support::{bytes_with, counted, open_bytes};

const MIB: usize = 1 << 20;

fn noise(seed: u64, len: usize) -> Vec<u8> {
    let words = (0..len.div_ceil(8) as u64)
        .map(|index| twox_hash::XxHash3_64::oneshot_with_seed(seed, &index.to_le_bytes()));
    words.flat_map(u64::to_le_bytes).take(len).collect()
}

fn model_of(tensors: impl IntoIterator<Item = (impl AsRef<str>, Vec<u8>)>) -> Model {
    let mut model = Model::new();
    for (name, bytes) in tensors {
        let shape = [bytes.len() as u64];
        model.push(Tensor::new(name.as_ref(), Type::U8, &shape, bytes).unwrap()).unwrap();
    }
    model
}

fn contents(model: &Model) -> Vec<(String, Vec<u8>)> {
    let entry = |t: &Tensor| (t.name().to_owned(), t.data().unwrap().to_vec().unwrap());
    model.tensors().iter().map(entry).collect()
}

fn written(model: &Model, options: &ConvertOptions) -> Vec<u8> {
    bytes_with(model, Format::ZT, options).unwrap()
}

fn id(model: &Model) -> String {
    weighbridge::id(model, DigestAlgorithm::XXH3, &Workers::new()).unwrap().to_string()
}

fn size(path: &Path) -> usize {
    path.metadata().unwrap().len() as usize
}

/// Two equal tensors, two that leave them late, and a copy of one of those.
fn near_twins() -> Model {
    let first = noise(1, 2 * MIB + 100);
    let changed = |at: usize| {
        let mut bytes = first.clone();
        bytes[at] ^= 1;
        bytes
    };
    let (late, last) = (changed(MIB + 7), changed(2 * MIB + 99));
    model_of([("a", first.clone()), ("b", late.clone()), ("c", first), ("d", last), ("e", late)])
}

#[test]
fn equal_parts_share_a_blob_and_each_is_produced_once() {
    let (model, folder) = (near_twins(), tempfile::tempdir().unwrap());
    let mut safetensors = Vec::new();
    weighbridge::write(&model, Format::SAFETENSORS, &mut safetensors, &ConvertOptions::new())
        .unwrap();
    let data_len: u64 = model.tensors().iter().map(Tensor::byte_len).sum();
    for compress in [false, true] {
        let options = ConvertOptions::new().compress(compress).force(true);
        let expected = written(&model, &options);
        let back = open_bytes(expected.clone()).unwrap();
        assert!(contents(&back) == contents(&model));
        let aliases = back.aliases().into_iter().map(|(alias, first)| (alias.name(), first.name()));
        assert_eq!(Vec::from_iter(aliases), [("c", "a"), ("e", "b")]);

        let (remote, count) = counted(safetensors.clone());
        let small = options.clone().workers(Workers::new().threads(3).memory(4 << 20));
        count.store(0, Ordering::Relaxed);
        assert!(written(&remote, &small) == expected);
        assert_eq!(count.swap(0, Ordering::Relaxed), data_len);
        let path = folder.path().join("m.zt");
        let plan = Plan::new(&remote, &path, &options).unwrap();
        assert!(!plan.report().is_exact() && plan.report().byte_len() >= expected.len() as u64);
        assert_eq!(plan.run().unwrap().byte_len(), expected.len() as u64);
        assert!(fs::read(&path).unwrap() == expected);
        assert_eq!(count.load(Ordering::Relaxed), data_len);
    }
}

#[test]
fn opening_and_identifying_read_no_blob_and_a_slice_reads_one_frame() {
    let model = model_of([("w", noise(2, 4 * MIB))]);
    let (remote, count) = counted(written(&model, &ConvertOptions::new().compress(true)));
    assert_eq!(id(&remote), id(&model));
    assert!(count.load(Ordering::Relaxed) < 1024);
    let range = 3 * MIB as u64..3 * MIB as u64 + 10;
    let slice = remote.tensor("w").unwrap().slice(&[range]).unwrap();
    assert_eq!(slice.data().unwrap().to_vec().unwrap(), noise(2, 4 * MIB)[3 * MIB..][..10]);
    assert!(count.load(Ordering::Relaxed) < MIB as u64 + 2048);
}

#[test]
fn the_identity_follows_the_tensors_and_nothing_else() {
    let mut model = model_of([("a", vec![1, 2]), ("b", vec![3])]);
    let expected = id(&model);
    model.metadata_mut().set("k", 1_u8);
    assert_eq!(id(&model), expected);
    assert_eq!(id(&model_of([("b", vec![3]), ("a", vec![1, 2])])), expected);
    assert_ne!(id(&model_of([("a", vec![1, 2]), ("b", vec![4])])), expected);
    assert_ne!(id(&model_of([("a", vec![1, 2]), ("c", vec![3])])), expected);

    let strong = |model| weighbridge::id(model, DigestAlgorithm::SHA256, &Workers::new());
    let zt = open_bytes(written(&model, &ConvertOptions::new())).unwrap();
    assert_eq!(strong(&zt).unwrap(), strong(&model).unwrap());
    assert_ne!(strong(&zt).unwrap().to_string(), expected);
    let mut foreign = Model::new();
    foreign.push(Tensor::new("six", Type::F6_E2M3, &[4], [0; 3]).unwrap()).unwrap();
    assert_eq!(strong(&foreign).unwrap_err().tensor(), Some("six"));
}

#[test]
fn a_name_that_is_not_nfc_is_refused_unless_the_file_is_not_canonical() {
    let model = model_of([("e\u{301}", vec![1])]);
    let error =
        weighbridge::write(&model, Format::ZT, io::sink(), &ConvertOptions::new()).unwrap_err();
    assert_eq!((error.rule(), error.tensor()), (Some("zt.nfc"), Some("e\u{301}")));
    let back = open_bytes(written(&model, &ConvertOptions::new().align(4096)));
    assert_eq!(contents(&back.unwrap()), contents(&model));
}

#[test]
fn what_a_reader_would_refuse_is_not_written() {
    let write =
        |model: &Model, options| weighbridge::write(model, Format::ZT, io::sink(), &options);
    let mut bools = Model::new();
    bools.push(Tensor::new("mask", Type::BOOL, &[2], [1, 2]).unwrap()).unwrap();
    let error = write(&bools, ConvertOptions::new()).unwrap_err();
    assert_eq!((error.rule(), error.tensor()), (Some("zt.layout_data"), Some("mask")));
    for name in [String::new(), "a\0".into(), "a".repeat(1025)] {
        let error = write(&model_of([(name, vec![1])]), ConvertOptions::new()).unwrap_err();
        assert_eq!(error.rule(), Some("zt.name"));
    }
    for alignment in [0, 32, 6144, 1 << 40] {
        let error = write(&Model::new(), ConvertOptions::new().align(alignment)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidArgument);
    }
}

#[test]
fn damage_stops_a_conversion_and_is_blamed_on_its_tensor() {
    let folder = tempfile::tempdir().unwrap();
    let mut model = Model::new();
    model.push(Tensor::new("w", Type::F16, &[64], vec![0x3c; 128]).unwrap()).unwrap();
    let mut bytes = written(&model, &ConvertOptions::new());
    bytes[65536 + 6] ^= 1;
    let damaged = open_bytes(bytes).unwrap();
    for name in ["m.zt", "m.gguf", "m.safetensors"] {
        for options in [ConvertOptions::new(), ConvertOptions::new().dtype(Type::F32)] {
            let error = convert(&damaged, folder.path().join(name), &options).unwrap_err();
            assert_eq!((error.rule(), error.tensor()), (Some("zt.digest"), Some("w")));
        }
    }
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
}

#[test]
fn shards_are_found_by_name_in_a_store_or_by_their_digest() {
    let (folder, store) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let model =
        model_of([0, 1, 2, 2].iter().zip(["a", "b", "c", "d"]).map(|(&s, n)| (n, noise(s, 5000))));
    let root = folder.path().join("m.zt");
    convert(&model, &root, &ConvertOptions::new().align(4096).max_shard_size(20_000)).unwrap();
    let [first, second] = [1, 2].map(|n| folder.path().join(format!("m-0000{n}-of-00002.zt")));
    assert!(size(&second) < size(&first) && size(&first) <= 20_000);
    for start in [&root, &second, folder.path()] {
        assert_eq!(contents(&open(start).unwrap()), contents(&model));
    }

    let renamed = folder.path().join("anything");
    fs::rename(&first, &renamed).unwrap();
    assert_eq!(contents(&open(&root).unwrap()), contents(&model));

    let digest = <sha2::Sha256 as sha2::Digest>::digest(fs::read(&renamed).unwrap());
    let hex = String::from_iter(digest.iter().map(|byte| format!("{byte:02x}")));
    fs::create_dir_all(store.path().join("blobs/sha256")).unwrap();
    fs::rename(&renamed, store.path().join("blobs/sha256").join(hex)).unwrap();
    assert_eq!(
        contents(&OpenOptions::new().store(store.path()).open(&root).unwrap()),
        contents(&model)
    );

    let read = |name| open(&root).unwrap().tensor(name).unwrap().to_f32();
    assert_eq!(id(&open(&root).unwrap()), id(&model));
    assert!(read("c").is_ok());
    assert_eq!(read("a").unwrap_err().rule(), Some("zt.shard_missing"));
    fs::copy(&second, &first).unwrap();
    assert_eq!(read("a").unwrap_err().rule(), Some("zt.shard_size"));
}

#[test]
fn an_overlay_stores_what_differs_and_knows_its_base_from_a_look_alike() {
    let folder = tempfile::tempdir().unwrap();
    let [base, overlay, second] = ["base.zt", "tuned.zt", "more.zt"].map(|n| folder.path().join(n));
    let with = |a, b, c| {
        model_of([("a", noise(a, 99_000)), ("b", noise(b, 99_000)), ("c", noise(c, 99_000))])
    };
    for compress in [true, false] {
        let options = ConvertOptions::new().align(4096).force(true);
        convert(&with(1, 2, 3), &base, &options.clone().compress(compress)).unwrap();
        let on_base = options.clone().base(&open(&base).unwrap());
        convert(&with(1, 4, 2), &overlay, &on_base).unwrap();
        assert!(size(&overlay) < 110_000);
        assert!(contents(&open(&overlay).unwrap()) == contents(&with(1, 4, 2)));
        convert(&with(4, 1, 1), &second, &options.base(&open(&overlay).unwrap())).unwrap();
        assert!(size(&second) < 5000);
        assert!(contents(&open(&second).unwrap()) == contents(&with(4, 1, 1)));
        assert_eq!(
            convert(&with(5, 5, 5), &base, &on_base).unwrap_err().rule(),
            Some("output.is_input")
        );
    }
    convert(&with(7, 8, 9), &base, &ConvertOptions::new().align(4096).force(true)).unwrap();
    let error = open(&overlay).unwrap().tensor("a").unwrap().to_f32().unwrap_err();
    assert_eq!(error.rule(), Some("zt.shard_digest"));
}

#[test]
fn a_generation_keeps_the_old_bytes_and_a_failed_one_keeps_the_old_file() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("m.zt");
    let append = ConvertOptions::new().align(4096).append(true);
    let mut first = model_of([("a", noise(1, 50_000)), ("b", vec![2])]);
    assert_eq!(convert(&first, &path, &append).unwrap_err().kind(), ErrorKind::NotFound);
    first.metadata_mut().set("kept", "yes");
    convert(&first, &path, &ConvertOptions::new().compress(true)).unwrap();
    let old = fs::read(&path).unwrap();

    let mut bad = Model::new();
    bad.push(Tensor::new("mask", Type::BOOL, &[1], [2]).unwrap()).unwrap();
    convert(&bad, &path, &append).unwrap_err();
    assert!(fs::read(&path).unwrap() == old);

    convert(&model_of([("b", vec![3]), ("c", noise(1, 50_000))]), &path, &append).unwrap();
    let (new, model) = (fs::read(&path).unwrap(), open(&path).unwrap());
    assert!(new.starts_with(&old) && new.len() < old.len() + 10_000);
    let expected = model_of([("a", noise(1, 50_000)), ("b", vec![3]), ("c", noise(1, 50_000))]);
    assert!(contents(&model) == contents(&expected));
    assert_eq!(model.metadata(), first.metadata());
}

#[test]
fn verifying_climbs_the_shard_ladder_and_sees_what_is_not_canonical() {
    let folder = tempfile::tempdir().unwrap();
    let (root, shard) = (folder.path().join("m.zt"), folder.path().join("m-00001-of-00002.zt"));
    let model = model_of([("a", vec![1; 9]), ("b", vec![2; 9])]);
    let verified = |model: Model| weighbridge::verify(&model, &Workers::new()).unwrap();
    convert(&model, &root, &ConvertOptions::new().max_shard_size(1)).unwrap();
    assert!(verified(open(&root).unwrap()).is_ok());
    let good = fs::read(&shard).unwrap();
    let padded = [&good[..100], &[1], &good[101..]].concat();
    let longer = [&good[..100], &good[..]].concat();
    for (bytes, rule) in [
        (&padded[..], "zt.shard_digest"),
        (&longer, "zt.shard_size"),
        (&good[..99], "zt.footer_magic"),
    ] {
        fs::write(&shard, bytes).unwrap();
        assert_eq!(verified(open(&root).unwrap()).faults[0].rule(), Some(rule));
    }

    let mut bytes = written(&model, &ConvertOptions::new());
    let canonical = |bytes: &[u8]| verified(open_bytes(bytes).unwrap()).canonical;
    assert_eq!(canonical(&bytes), Some(true));
    bytes[100] = 1;
    assert_eq!(canonical(&bytes), Some(false));
}

fn small_file() -> Vec<u8> {
    let mut model = model_of([("a", noise(1, 40)), ("empty", vec![])]);
    model.push(Tensor::new("q", Type::Q8_0, &[1, 32], vec![1; 34]).unwrap()).unwrap();
    model.metadata_mut().set("list", weighbridge::Array::from_iter([1.5_f32, 2.0]));
    written(&model, &ConvertOptions::new().align(4096).compress(true))
}

#[test]
fn no_truncation_opens() {
    let file = small_file();
    for len in (0..file.len()).filter(|len| len % 97 == 0 || len % 4096 < 600) {
        assert!(open_bytes(&file[..len]).is_err(), "{len}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 2000,
        rng_seed: prop::test_runner::RngSeed::Fixed(3),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    /// The hash is mended, so that the changes reach the parser.
    #[test]
    fn a_changed_manifest_is_refused_or_can_be_written_again(
        changes in prop::collection::vec((any::<prop::sample::Index>(), any::<u8>(), any::<bool>()), 1..3),
    ) {
        static FILE: std::sync::LazyLock<Vec<u8>> = std::sync::LazyLock::new(small_file);
        let mut file = FILE.clone();
        let footer = file.len() - 40;
        let start = u64::from_le_bytes(file[footer..][..8].try_into().unwrap()) as usize;
        for (place, byte, is_one_bit) in changes {
            file[start + place.index(footer - start)] ^= if is_one_bit { 1 << (byte % 8) } else { byte };
        }
        let hash = twox_hash::XxHash3_64::oneshot(&file[start..footer]);
        file[footer + 16..][..8].copy_from_slice(&hash.to_le_bytes());
        let Ok(model) = open_bytes(file) else { return Ok(()) };
        model.tensors().iter().for_each(|tensor| drop(tensor.read_f32(0, &mut [0.0])));
        let mut again = Vec::new();
        if weighbridge::write(&model, Format::ZT, &mut again, &ConvertOptions::new().align(4096)).is_ok() {
            prop_assert_eq!(id(&open_bytes(again).unwrap()), id(&model));
        }
    }
}
