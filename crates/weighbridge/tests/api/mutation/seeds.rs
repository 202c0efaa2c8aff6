//! Sound inputs for the targets that take one file.

use serde_json::Value as Json;
use weighbridge::checkpoint::{Frame, TrainerState};
use weighbridge::{Array, ConvertOptions, Format, Model, Tensor, Type, Value};

use super::folder_seeds;
use super::targets::input::{self, NEXT_PIECE, PADDING, PAGE};
use crate::hurray::kinds::{KINDS, Maker, Random};
use crate::support::{bytes_of, bytes_with, floats, model_of, open_bytes, random};
use crate::{checkpoint, pytorch_numpy};

/// A model of one tensor `w` for each kind of tensor, and one with each kind of key.
fn models() -> Vec<Model> {
    let mut seeded = Random::new(0);
    let mut maker = Maker { random: &mut seeded, name: "w", rows: 2, columns: 256 };
    let mut models = Vec::from_iter(KINDS.iter().map(|kind| model_of([kind.1(&mut maker).tensor])));
    models.push(with_keys());
    models
}

pub fn with_keys() -> Model {
    let mut model = model_of([random("b", Type::F32, &[2, 3]), random("a", Type::BF16, &[4])]);
    let keys: [(&str, Value); 6] = [
        ("count", 3_u16.into()),
        ("offset", (-3_i64).into()),
        ("flag", true.into()),
        ("name", "sample".into()),
        ("scores", Array::from_iter([0.5_f32, f32::NAN]).into()),
        ("tokens", Array::from_iter(["a", "bc"]).into()),
    ];
    keys.into_iter().for_each(|(key, value)| model.metadata_mut().set(key, value));
    model
}

/// The files of those models that `format` can hold.
fn written(format: Format, options: &ConvertOptions) -> Vec<Vec<u8>> {
    let files = models().into_iter().filter_map(|model| bytes_with(&model, format, options).ok());
    files.filter(|file| file.len() < 16 * PAGE).collect()
}

/// `file` with a mark in place of the zeros that end each page.
pub fn unpadded(file: &[u8]) -> Vec<u8> {
    let shorten = |page: &[u8]| match page.iter().rposition(|&byte| byte != 0) {
        Some(last) if page.len() == PAGE && last + 32 < PAGE => [&page[..=last], PADDING].concat(),
        _ => page.to_vec(),
    };
    file.chunks(PAGE).flat_map(shorten).collect()
}

fn header_and_data(safetensors: &[u8]) -> (&[u8], &[u8]) {
    let (len, rest) = safetensors.split_first_chunk().unwrap();
    rest.split_at(u64::from_le_bytes(*len) as usize)
}

pub fn in_pieces(safetensors: &[u8]) -> Vec<u8> {
    let (header, data) = header_and_data(safetensors);
    [header, NEXT_PIECE, data].concat()
}

pub fn gguf() -> Vec<Vec<u8>> {
    let mapped = folder_seeds::checkpoints().into_iter().filter_map(|checkpoint| {
        let folder = input::Folder::new(&checkpoint);
        bytes_with(&folder.open().unwrap(), Format::GGUF, &ConvertOptions::new()).ok()
    });
    [written(Format::GGUF, &ConvertOptions::new()), mapped.collect()].concat()
}

pub fn safetensors() -> Vec<Vec<u8>> {
    let files = written(Format::SAFETENSORS, &ConvertOptions::new());
    let whole = bytes_of(&with_keys(), Format::SAFETENSORS);
    files.iter().map(|file| in_pieces(file)).chain([whole]).collect()
}

/// Half have digests of an unknown kind, which let changed data through.
pub fn zt() -> Vec<Vec<u8>> {
    let options = ConvertOptions::new().align(PAGE as u64);
    let files = [written(Format::ZT, &options), written(Format::ZT, &options.compress(true))];
    let mut seeds = Vec::from_iter(files.iter().flatten().map(|file| unpadded(file)));
    for seed in seeds.iter_mut().step_by(2) {
        while let Some(at) = seed.windows(5).position(|word| word == b"xxh3:") {
            seed[at] = b'y';
        }
    }
    seeds
}

pub fn hurray() -> Vec<Vec<u8>> {
    let options = ConvertOptions::new();
    let files = Vec::from_iter(written(Format::HURRAY, &options).iter().map(|file| unpadded(file)));
    [files, written(Format::HURRAY_STREAM, &options)].concat()
}

pub fn trit() -> Vec<Vec<u8>> {
    let matrix = random("layers.0.q_proj.weight", Type::F32, &[2, 70]);
    let model = model_of([matrix, random("norm.weight", Type::F32, &[3])]);
    let version_0 = [
        &b"TRIT\0\0\0\0\x02\0\0\0{}\x01\0\0\0\x01\0w\x01\x02\x02\0\0\0\x04\0\0\0"[..],
        &0.5_f32.to_le_bytes(),
        &[0, 2].map(u64::to_le_bytes).concat(),
        &[0b0110_0001, 0b1000_0100],
    ];
    vec![bytes_of(&model, Format::TRIT), version_0.concat()]
}

pub fn pytorch() -> Vec<Vec<u8>> {
    use pytorch_numpy::{dict, text, view, views};
    let wrapped = |call: &[u8], rest: &[u8]| [call, &view(0, &[12], &[1]), rest].concat();
    let objects = [
        views(),
        view(2, &[3, 4], &[0, 1]),
        wrapped(b"ctorch._utils\n_rebuild_parameter\n(", b"\x88ccollections\nOrderedDict\n)RtR"),
        wrapped(b"]q\0(", b"q\x01h\x01G\0\0\0\0\0\0\0\0X\x01\0\0\0xNe"),
        dict(&[("w", view(0, &[], &[])), ("hook", b"cplugin\nHook\n)\x81}b".into())]),
    ];
    let in_archive = objects.iter().map(|object| [b"\x80\x02", &object[..], b"."].concat());
    in_archive.chain([[b"}.", &views()[..], b".]", &text("0"), b"a."].concat()]).collect()
}

pub fn numpy() -> Vec<Vec<u8>> {
    let array = |descr: &str, order: &str, shape: &str| {
        let header = format!("{{'descr': '{descr}', 'fortran_order': {order}, 'shape': {shape}}}");
        [header.as_bytes(), NEXT_PIECE, &[1; 24]].concat()
    };
    let whole = pytorch_numpy::npy("'<i2'", "False", "(2,)", &[1; 4]);
    let deflated = miniz_oxide::deflate::compress_to_vec(&whole, 1);
    vec![
        array("<f4", "False", "(2, 3)"),
        array(">f2", "True", "(2, 3, 2)"),
        array(">c8", "True", "(3,)"),
        array("|b1", "False", "(24L,)"),
        bytes_of(&model_of([random("w", Type::F32, &[2])]), Format::NPZ),
        pytorch_numpy::npz(true),
        pytorch_numpy::archive(&pytorch_numpy::views()),
        input::zip(&[("a.npy", &whole), ("b.npy", &whole)]),
        input::zip_with(8, &[("a.npy", &deflated, whole.len() as u32)]),
        whole,
    ]
}

pub fn fucina() -> Vec<Vec<u8>> {
    let mut state = TrainerState::new(12, 42);
    (state.learning_rate, state.es_population) = (Some(1e-7), Some(8));
    let frames = checkpoint::optimizers(1).into_iter().map(Frame::Optimizer).chain([
        Frame::Set(checkpoint::optimizers(1)),
        Frame::Tensors(vec![floats("w", &[1, 2], &[1.0, 2.0])]),
    ]);
    let frames = frames.map(|frame| checkpoint::bytes_of(&frame));
    frames.chain([state.to_json().unwrap().into()]).collect()
}

pub fn envelope() -> Vec<Vec<u8>> {
    let mut keyed = model_of([Tensor::new("w", Type::U8, &[1], [0]).unwrap()]);
    keyed.metadata_mut().copy_from(with_keys().metadata(), &[]);
    let ordered = open_bytes(bytes_with(&keyed, Format::HURRAY, &ConvertOptions::new()).unwrap());
    let seed = |model: Model| {
        let options = ConvertOptions::new().wrap(true);
        let file = bytes_with(&model, Format::SAFETENSORS, &options).ok()?;
        let (header, data) = header_and_data(&file);
        let header: Json = serde_json::from_slice(header).unwrap();
        let text = header["__metadata__"]["weighbridge.envelope"].as_str()?;
        let mut envelope: Json = serde_json::from_str(text).unwrap();
        envelope["tensors"] = "FINGERPRINT".into();
        envelope["side_files"] = serde_json::json!([{"name": "config.json", "base64": "e30="}]);
        let seed = [envelope.to_string().as_bytes(), NEXT_PIECE, data].concat();
        (header["w"]["dtype"] == "U8").then_some(seed)
    };
    models().into_iter().chain([keyed, ordered.unwrap()]).filter_map(seed).collect()
}

pub fn imatrix() -> Vec<Vec<u8>> {
    const NAME: &str = "blk.0.ffn_up.weight";
    let sums = floats(&format!("{NAME}.in_sum2"), &[1, 32], &[2.0; 32]);
    let mut newer = model_of([sums, floats(&format!("{NAME}.counts"), &[1, 1], &[4.0])]);
    newer.metadata_mut().set("imatrix.datasets", Array::from_iter(["text"]));
    newer.metadata_mut().set("imatrix.chunk_count", 3_u32);
    let words = |numbers: [u32; 2]| numbers.map(u32::to_le_bytes).concat();
    let older = [
        words([1, NAME.len() as u32]),
        NAME.into(),
        words([4, 32]),
        [2.0_f32.to_le_bytes(); 32].concat(),
        words([3, 4]),
        b"text".into(),
    ];
    let mut calibration = newer.clone();
    for (kind, shape) in [("sensitivity", [1, 32]), ("in_factor", [32, 1])] {
        calibration.push(floats(&format!("{NAME}.{kind}"), &shape, &[0.5; 32])).unwrap();
    }
    vec![bytes_of(&newer, Format::GGUF), older.concat(), bytes_of(&calibration, Format::GGUF)]
}
