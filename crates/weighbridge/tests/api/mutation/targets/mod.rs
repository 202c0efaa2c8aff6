//! What each fuzz target does with its input. `fuzz/` compiles this folder too, so it uses only the
//! library's public API.
//!
//! A target repairs the lengths and checksums that would stop most inputs at the door. It returns
//! `Ok` if the input got through its parser, and panics on a finding.

pub mod exercise;
pub mod input;
pub mod mutate;

use weighbridge::checkpoint::{Checkpoint, Frame, TrainerState};
use weighbridge::{
    ConvertOptions, ErrorKind, Format, Lora, Merge, Mix, Model, OpenOptions, Quantization, Result,
    StreamReader, Type,
};

use self::exercise::{exercise, is_small, options, shown, write};
use self::input::{Folder, padded, split};

fn open(bytes: Vec<u8>) -> Result<Model> {
    shown(OpenOptions::new().open_bytes(bytes))
}

/// A GGUF, which is also quantized and mapped back to a checkpoint.
pub fn gguf(input: &[u8]) -> Result<()> {
    let model = open(input.to_vec())?;
    exercise(&model, input);
    if is_small(&model) && model.metadata().get("general.architecture").is_some() {
        let folder = Folder::new(&[]);
        let _ = shown(weighbridge::Plan::new(&model, folder.path("out/"), &options()));
        let quant = Quantization::new(mix("q4_k_m")).allow_requantize(true);
        let _ = write(&model, Format::GGUF, &options().quant(quant));
    }
    Ok(())
}

/// A whole file, or a header and data.
pub fn safetensors(input: &[u8]) -> Result<()> {
    let bytes = input::safetensors(input);
    let _ = shown(OpenOptions::new().read_frame(bytes.as_slice()));
    open(bytes).map(|model| exercise(&model, input))
}

/// A folder of shards, with their index or root.
pub fn shards(input: &[u8]) -> Result<()> {
    Folder::new(input).open().map(|model| exercise(&model, input))
}

/// A `.zt`: its CBOR, its manifest and its seekable zstd.
pub fn zt(input: &[u8]) -> Result<()> {
    open(input::zt(input)).map(|model| exercise(&model, input))
}

/// A Hurray file or stream, by its index and forward.
pub fn hurray(input: &[u8]) -> Result<()> {
    let mut bytes = padded(input);
    input::repair_hurray(&mut bytes);
    StreamReader::new(bytes.as_slice()).map_while(|tensor| shown(tensor).ok()).for_each(drop);
    open(bytes).map(|model| exercise(&model, input))
}

/// A `.trit` of either version.
pub fn trit(input: &[u8]) -> Result<()> {
    if input.get(4..8) != Some(&[0; 4]) {
        return open(input.to_vec()).map(|model| exercise(&model, input));
    }
    let folder = Folder::new(&[]);
    let (old, new) = (folder.file("old.trit", input), folder.path("new.trit"));
    shown(weighbridge::upgrade(old, &new, &options().sync(false)))?;
    weighbridge::open(new).expect("an upgraded file opens");
    Ok(())
}

/// A pickle, in an archive if it starts with a protocol's number, or else in the older stream.
pub fn pytorch(input: &[u8]) -> Result<()> {
    let bytes = if input.starts_with(b"\x80") {
        input::torch_archive(input)
    } else {
        let start = b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19.\x80\x02M\xe9\x03.";
        [start, input, &12_u64.to_le_bytes(), &input::torch_storage()].concat()
    };
    open(bytes).map(|model| exercise(&model, input))
}

/// A whole `.npy` or zip archive, or an array's header and data.
pub fn numpy(input: &[u8]) -> Result<()> {
    let bytes = match split(input)[..] {
        [header, data] => {
            [b"\x93NUMPY\x02\0", &(header.len() as u32).to_le_bytes()[..], header, data].concat()
        }
        _ => input.to_vec(),
    };
    open(bytes).map(|model| exercise(&model, input))
}

/// An optimizer's frame, or a checkpoint with this trainer state.
pub fn fucina(input: &[u8]) -> Result<()> {
    if input.starts_with(b"{") {
        let folder = Folder::new(b"tensors\nw F32 2");
        folder.file("trainer_state.json", input);
        let _ = folder.open().and_then(Model::with_training_state);
        let state = shown(Checkpoint::open(folder.path("")))?.state;
        let again = TrainerState::from_json(&state.to_json()?).expect("a written state is read");
        assert_eq!(again, state);
        return Ok(());
    }
    if let Ok(frame) = shown(Frame::read(input)) {
        let mut bytes = Vec::new();
        if frame.write(&mut bytes).is_ok() {
            Frame::read(bytes.as_slice()).expect("a written frame is read");
        }
        let _ = frame.clone().load(&frame);
    }
    open(input.to_vec()).map(|model| exercise(&model, input))
}

/// An envelope and the bytes of the one tensor `w`. The word `FINGERPRINT` stands for theirs.
pub fn envelope(input: &[u8]) -> Result<()> {
    use sha2::Digest as _;
    let pieces = split(input);
    let data = pieces.get(1).copied().unwrap_or_default();
    let hash = sha2::Sha256::digest(format!("[\"w\",\"u8\",[{}]]\n", data.len()));
    let hex = String::from_iter(hash.iter().map(|byte| format!("{byte:02x}")));
    let text = String::from_utf8_lossy(pieces[0]).replace("FINGERPRINT", &format!("sha256:{hex}"));
    let header = serde_json::json!({
        "__metadata__": {"weighbridge.envelope": text},
        "w": {"dtype": "U8", "shape": [data.len()], "data_offsets": [0, data.len()]},
    });
    let model = open(input::framed(header.to_string().as_bytes(), data))?;
    exercise(&model, input);
    Ok(())
}

/// An importance matrix in either format, or a calibration, for a model with one matrix of 32 columns.
pub fn imatrix(input: &[u8]) -> Result<()> {
    let folder = Folder::new(b"tensors\nblk.0.ffn_up.weight F32 2 32");
    let mut model = folder.open()?;
    model.metadata_mut().set("general.architecture", "llama");
    model.metadata_mut().set("llama.block_count", 1_u32);
    let file = folder.file("imatrix", input);
    let sized = Quantization::new(Mix::of_size(1024)).calibration(&file);
    let _ = write(&model, Format::GGUF, &options().quant(sized));
    let quant = Quantization::new(mix("iq4_nl")).imatrix(file);
    write(&model, Format::GGUF, &options().quant(quant)).map(drop)
}

/// A checkpoint's folder, with its config and tokenizer, mapped to GGUF and back.
pub fn mapping(input: &[u8]) -> Result<()> {
    there_and_back(input, &options())
}

/// The same, with a vocabulary in a publisher's own format.
pub fn vocabulary(input: &[u8]) -> Result<()> {
    there_and_back(input, &options().pre_tokenizer("gpt-2").allow_loss("vocabulary"))
}

fn there_and_back(input: &[u8], options: &ConvertOptions) -> Result<()> {
    let folder = Folder::new(input);
    let mapped = write(&folder.open()?, Format::GGUF, options)?;
    let _ = shown(weighbridge::Plan::new(&mapped, folder.path("out/"), &self::options()));
    Ok(())
}

/// A quantized checkpoint's folder, which is decoded.
pub fn quantized(input: &[u8]) -> Result<()> {
    let folder = Folder::new(input);
    let model = folder.open()?;
    exercise(&shown(model.decoded())?, input);
    write(&model, Format::SAFETENSORS, &options().dtype(Type::F32)).map(drop)
}

/// A folder with a piece of each tensor from each rank, or in Meta's or Mistral's layout.
pub fn pieces(input: &[u8]) -> Result<()> {
    let folder = Folder::new(input);
    let model = folder.open()?;
    exercise(&model, input);
    shown(weighbridge::Plan::new(&model, folder.path("out/"), &options().dtype(Type::F16)))
        .map(drop)
}

/// An edit on each line, and the folders of a checkpoint and of one to merge with it. The result is
/// written as a GGUF, and planned as a folder.
pub fn edits(input: &[u8]) -> Result<()> {
    let (lines, folders) = input::split_once(input, input::NEXT_FOLDER);
    let (first, second) = input::split_once(folders, input::NEXT_FOLDER);
    let (first, second) = (Folder::new(first), Folder::new(second));
    let (model, mut options) = (first.open()?, options());
    for line in String::from_utf8_lossy(lines).lines().take(8) {
        let (edit, text) = line.split_once(' ').unwrap_or_default();
        options = match (edit, text.rsplit_once('=')) {
            ("exclude", _) => options.exclude(text),
            ("rename", Some((regex, text))) => options.rename(regex, text),
            ("prune", _) => options.prune_layers(text.split(',').filter_map(|it| it.parse().ok())),
            ("template", _) => options.chat_template(text),
            ("merge", _) => options.merge(Merge::new(shown(text.parse())?).with(&second.open()?)),
            ("type", _) => {
                options.quant(shown(Quantization::new(mix("f16")).tensor_type(text, Type::F32))?)
            }
            _ => options,
        };
    }
    let planned = shown(weighbridge::Plan::new(&model, first.path("out/"), &options));
    write(&model, Format::GGUF, &options).map(drop).or(planned.map(drop))
}

/// A model's name on one line, and then its card. Gets through if the card gives a licence.
pub fn card(input: &[u8]) -> Result<()> {
    const TENSORS: &str = "tensors
model.embed_tokens.weight F32 2 2
model.norm.weight F32 2
model.layers.0.input_layernorm.weight F32 2
model.layers.0.post_attention_layernorm.weight F32 2
model.layers.0.self_attn.q_proj.weight F32 2 2
model.layers.0.self_attn.k_proj.weight F32 2 2
model.layers.0.self_attn.v_proj.weight F32 2 2
model.layers.0.self_attn.o_proj.weight F32 2 2
model.layers.0.mlp.gate_proj.weight F32 2 2
model.layers.0.mlp.up_proj.weight F32 2 2
model.layers.0.mlp.down_proj.weight F32 2 2";
    let (name, card) = input::split_once(input, b"\n");
    let config = serde_json::json!({
        "model_type": "llama", "vocab_size": 2, "num_hidden_layers": 1, "hidden_size": 2,
        "intermediate_size": 2, "num_attention_heads": 1, "tie_word_embeddings": true,
        "_name_or_path": String::from_utf8_lossy(name),
    });
    let tokenizer = serde_json::json!({
        "pre_tokenizer": {"type": "ByteLevel"}, "model": {"vocab": {"a": 0, "b": 1}, "merges": []},
    });
    let folder = Folder::new(TENSORS.as_bytes());
    folder.file("config.json", config.to_string().as_bytes());
    folder.file("tokenizer.json", tokenizer.to_string().as_bytes());
    folder.file("README.md", card);
    // Only the cap on the output's size may stop it.
    let mapped = write(&folder.open()?, Format::GGUF, &options())
        .inspect_err(|error| assert_eq!(error.kind(), ErrorKind::Io, "{error}"))?;
    let licence = mapped.metadata().get("general.license").map(drop);
    Ok(licence.ok_or_else(|| std::io::Error::other("the card gives no licence"))?)
}

/// Two folders, an adapter and its base. The adapter is merged, and converted.
pub fn adapter(input: &[u8]) -> Result<()> {
    let (adapter, base) = input::split_once(input, input::NEXT_FOLDER);
    let (adapter, base) = (Folder::new(adapter), Folder::new(base));
    let (adapter, base) = (adapter.open()?, base.open()?);
    if !(is_small(&adapter) && is_small(&base)) {
        return Ok(());
    }
    let _ = write(&adapter, Format::GGUF, &options().base(&base));
    let merging: ConvertOptions = options().lora(Lora::new(&adapter));
    write(&base, base.format().unwrap_or(Format::SAFETENSORS), &merging).map(drop)
}

/// A small file that says where other files are. A first letter makes it the receipt of a worker's
/// shard, the journal of a killed run, or an Ollama manifest.
pub fn records(input: &[u8]) -> Result<()> {
    let (kind, record) = input.split_first().unwrap_or((&0, &[]));
    let folder = Folder::new(b"tensors\na F32 2\nb F32 2");
    match kind {
        b'r' => finish_with_receipt(&folder, &String::from_utf8_lossy(record)),
        b'j' => {
            std::fs::create_dir_all(folder.path(".weigh-tmp-dead/new"))?;
            let waiting = folder.path(".weigh-tmp-dead/new/model.safetensors");
            std::fs::rename(folder.path("model.safetensors"), waiting)?;
            folder.file(".weigh-tmp-dead/lock", b"");
            folder.file(".weigh-tmp-dead/bring-new", record);
            folder.open().map(drop)
        }
        _ => {
            std::fs::create_dir(folder.path("blobs"))?;
            let blob = folder.path(&format!("blobs/sha256-{}", "0".repeat(64)));
            std::fs::rename(folder.path("model.safetensors"), blob)?;
            shown(weighbridge::open(folder.file("latest", record))).map(drop)
        }
    }
}

/// `changes` has fields that replace those of a true receipt.
fn finish_with_receipt(folder: &Folder, changes: &str) -> Result<()> {
    type Fields = serde_json::Map<String, serde_json::Value>;
    let changes: Fields = serde_json::from_str(changes).map_err(std::io::Error::from)?;
    let (model, options) = (folder.open()?, options().sync(false).align(4096).max_shard_size(8));
    let plan = || weighbridge::Plan::new(&model, folder.path("out.zt"), &options);
    plan()?.write_shards(1, 1)?;
    let shelf = std::fs::read_dir(folder.path(".weigh-shards-out.zt"))?;
    let path = shelf.flatten().map(|it| it.path()).min().expect("a shard waits").join("receipt");
    let receipt = std::fs::read_to_string(&path)?;
    let body = receipt.lines().next().unwrap_or_default();
    let mut fields: Fields = serde_json::from_str(body).expect("a receipt starts with JSON");
    fields.extend(changes);
    let body = serde_json::Value::from(fields).to_string();
    let digest = twox_hash::XxHash3_64::oneshot(body.as_bytes());
    std::fs::write(path, format!("{body}\nxxh3:{digest:016x}"))?;
    shown(plan()?.finish()).map(drop)
}

fn mix(name: &str) -> Mix {
    name.parse().expect("the mix exists")
}
