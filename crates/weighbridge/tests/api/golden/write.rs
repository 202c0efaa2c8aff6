//! Writing a set: every format, and every way in which we store something in it.

use std::fs;
use std::path::Path;

use weighbridge::checkpoint::{Algorithm, Checkpoint, Frame, Optimizer, Slot, TrainerState};
use weighbridge::{Array, ConvertOptions, Format, Mix, Model, Ptqtp, Tensor, Type};

use crate::hurray::kinds::{KINDS, Maker, Random};
use crate::support::{floats, model_of, random};

/// Each format that a model converts to, with its extension.
pub const FORMATS: [(Format, &str); 8] = [
    (Format::SAFETENSORS, "safetensors"),
    (Format::GGUF, "gguf"),
    (Format::ZT, "zt"),
    (Format::HURRAY, "hrry"),
    (Format::HURRAY_STREAM, "hrrystream"),
    (Format::TRIT, "trit"),
    (Format::NPY, "npy"),
    (Format::NPZ, "npz"),
];
const BLOCK_TYPES: &str = "q1_0 q4_0 q4_1 q5_0 q5_1 q8_0 q2_k q3_k q4_k q5_k q6_k iq1_s iq1_m \
    iq2_xxs iq2_xs iq2_s iq3_xxs iq3_s iq4_nl iq4_xs tq1_0 tq2_0 mxfp4 nvfp4 q2_0";

/// Writes the files, and gives each name to open with the tensors whose values it must hold.
pub fn set(home: &Path) -> Vec<(String, Model)> {
    let mut entries = Vec::new();
    let mut write = |model: &Model, name: &str, options: ConvertOptions| {
        let report = weighbridge::convert(model, home.join(name), &options.sync(false)).unwrap();
        let files = Vec::from_iter(report.files().map(|(path, _)| path.file_name().unwrap()));
        // A split set may have no file of the name that was asked for.
        let exists = home.join(name).exists();
        let name = if exists { name } else { files.iter().min().unwrap().to_str().unwrap() };
        entries.push((
            name.to_owned(),
            model_of(report.tensors().iter().filter_map(|written| {
                model
                    .get(written.name())
                    .filter(|source| source.dtype() == written.dtype())
                    .cloned()
            })),
        ));
    };
    let plain = ConvertOptions::new;
    // The canonical alignment makes a .zt large, so only one has it.
    let packed = |format| if format == Format::ZT { plain().align(4096) } else { plain() };

    let (llama, lone) = (llama(), model_of([random("tensor", Type::F32, &[2, 3])]));
    for (format, extension) in FORMATS {
        // A stream has no names, so its tensors are known by their places.
        let name = if format == Format::HURRAY_STREAM { "0" } else { "tensor" };
        let model = model_of([lone.tensors()[0].renamed(name)]);
        write(&model, &format!("plain.{extension}"), plain().format(format));
    }
    let folder = tempfile::tempdir().unwrap();
    let llama = with_side_files(&llama, folder.path());
    for (format, extension) in &FORMATS[..4] {
        let options = || packed(*format).format(*format).raw(true);
        write(&llama, &format!("side-files.{extension}"), options());
        write(&with_keys(), &format!("keys.{extension}"), options());
        if *format != Format::ZT {
            write(&every_kind(), &format!("wrapped.{extension}"), options().wrap(true));
        }
    }
    write(&block_types(), "blocks.gguf", plain());
    write(&block_types(), "blocks-wrapped.safetensors", plain().wrap(true));
    write(&every_kind(), "wrapped-compressed.zt", packed(Format::ZT).wrap(true).compress(true));
    write(&llama, "folder/", plain().max_shard_size(12_000));
    write(&llama, "split.gguf", plain().max_shard_size(12_000));
    write(&llama, "sharded.zt", packed(Format::ZT).max_shard_size(40_000));
    write(&llama, "mapped-q4_0.gguf", plain().quant(Mix::Q4_0));
    write(&llama, "ternary.trit", plain().allow_loss("ternary"));
    let matrix = model_of([random("blk.0.ffn_up.weight", Type::F32, &[2, 256])]);
    write(&matrix, "ptqtp.gguf", plain().ptqtp(Ptqtp::new(2)));

    let mut tuned = lone.clone();
    tuned.push(random("added", Type::F16, &[4])).unwrap();
    let base = weighbridge::open(home.join("plain.zt")).unwrap();
    write(&tuned, "overlay.zt", packed(Format::ZT).base(&base));
    weighbridge::convert(&lone, home.join("appended.zt"), &packed(Format::ZT)).unwrap();
    write(&tuned, "appended.zt", packed(Format::ZT).append(true));

    checkpoint(&lone).save(home.join("checkpoint")).unwrap();
    entries.push(("checkpoint".into(), lone));
    entries.push(("checkpoint/optimizer.fucina".into(), Model::new()));
    entries
}

fn llama() -> Model {
    let layer = |name: &str, shape: &[u64]| (format!("model.layers.0.{name}"), shape.to_vec());
    let square = ["q", "k", "v", "o"].map(|own| format!("self_attn.{own}_proj"));
    let square =
        square.into_iter().chain(["gate", "up", "down"].map(|own| format!("mlp.{own}_proj")));
    let mut shapes = Vec::from_iter(square.map(|name| layer(&name, &[32, 32])));
    shapes.extend(["input_layernorm", "post_attention_layernorm"].map(|name| layer(name, &[32])));
    shapes.extend([("model.embed_tokens".into(), vec![4, 32]), ("model.norm".into(), vec![32])]);
    model_of(
        shapes.iter().map(|(name, shape)| random(&format!("{name}.weight"), Type::BF16, shape)),
    )
}

fn with_side_files(model: &Model, home: &Path) -> Model {
    let config = r#"{"model_type": "llama", "vocab_size": 4, "hidden_size": 32,
        "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2,
        "max_position_embeddings": 16, "rms_norm_eps": 1e-5, "tie_word_embeddings": true}"#;
    let tokenizer = r#"{"added_tokens": [{"id": 3, "content": "<|end|>", "special": true}],
        "pre_tokenizer": {"type": "ByteLevel"},
        "model": {"type": "BPE", "vocab": {"a": 0, "b": 1, "ab": 2}, "merges": [["a", "b"]]}}"#;
    let folder = home.join("Golden-Tiny-Instruct");
    fs::create_dir(&folder).unwrap();
    weighbridge::convert(model, folder.join("model.safetensors"), &ConvertOptions::new()).unwrap();
    for (name, text) in [
        ("config.json", config),
        ("tokenizer.json", tokenizer),
        ("generation_config.json", r#"{"temperature": 0.5}"#),
        ("README.md", "---\nlicense: mit\nlanguage: [en]\n---\n"),
    ] {
        fs::write(folder.join(name), text).unwrap();
    }
    weighbridge::open(folder).unwrap()
}

/// Keys that only the envelope keeps in most formats, and a scalar, which GGUF lacks.
fn with_keys() -> Model {
    let mut model = model_of([random("z", Type::F16, &[2]), floats("scalar", &[], &[1.5])]);
    let keys = model.metadata_mut();
    keys.set("wide", u64::MAX);
    keys.set("narrow", -3_i8);
    keys.set("infinite", f32::INFINITY);
    keys.set("precise", 0.1_f64);
    keys.set("flag", true);
    keys.set("text", "nul \0 and é");
    keys.set("numbers", Array::from_iter([1_u16, 2, 3]));
    keys.set("words", Array::from_iter(["a", ""]));
    model
}

fn every_kind() -> Model {
    model_of(KINDS.iter().enumerate().map(|(index, (_, make))| {
        let (name, random) = (&format!("kind.{index:02}"), &mut Random::new(index as u64));
        make(&mut Maker { random, name, rows: 2, columns: 256 }).tensor
    }))
}

fn block_types() -> Model {
    let importance = floats("importance", &[256], &[1.0; 256]);
    model_of(BLOCK_TYPES.split(' ').map(|name| -> Tensor {
        // With fewer rows, padding would hide which of the two `q2_0` types this is.
        let values = random(name, Type::F32, &[8, 256]);
        values.cast_weighted(name.parse().unwrap(), &importance).unwrap()
    }))
}

fn checkpoint(weights: &Model) -> Checkpoint {
    let mut slot = Slot::new("tensor", 2, 3);
    slot.step = 100;
    [slot.m, slot.v] = ["m", "v"].map(|name| Some(random(name, Type::F32, &[2, 3])));
    let mut optimizer = Optimizer::new(Algorithm::AdamW);
    optimizer.slots.push(slot);
    let mut checkpoint = Checkpoint::new(TrainerState::new(100, 7), weights.tensors().to_vec());
    checkpoint.optimizer = Some(Frame::Optimizer(optimizer));
    checkpoint
}
