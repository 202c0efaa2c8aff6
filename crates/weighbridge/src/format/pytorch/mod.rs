//! What `torch.save` writes: a pickle that describes tensors, and the storages that they view.
//!
//! Since PyTorch 1.6 those are the entries of a zip archive. Before that they follow each other in
//! one stream. The pickle is parsed and never run.

pub(crate) mod distributed;
mod fields;
mod flatten;
mod pickle;
pub(crate) mod placement;
mod storage;
mod tensor;

use std::cmp::Ordering;
use std::collections::HashMap;
use std::ops::Range;

use self::flatten::{flatten, foreign_callables, refusal};
use self::pickle::{Item, Pickle};
use self::placement::Placement;
use self::storage::{Reference, Storages, element_len};
use self::tensor::Rebuilder;
use super::{Container, InFolder, zip};
use crate::error::{Error, ErrorKind, Result};
use crate::io::{Reader, Source};
use crate::model::{DigestAlgorithm, Format, Model, Part, Tensor, Type, limits};

/// The ten-byte integer that the first pickle of an older file holds, with its opcode and length.
const STREAM_MAGIC: &[u8] = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
/// The same integer in protocol 1, which spells it out.
const TEXT_MAGIC: &[u8] = b"L119547037146038801333356L\n.";
const STREAM_VERSION: i64 = 1001;
const TRUNCATED: &str = "pytorch.truncated";

/// The keys and the file names under which trainers keep what is not the model.
const TRAINER_STATE: &str = "optim optimizer optimiser scheduler lr_scheduler scaler grad_scaler \
    sampler dataloader rng random_state training_args trainer_state train_state extra_state \
    callbacks loops hyper_parameters";

/// Whether the key or file `name` is such a one, as `optimizer_states` and `rng_state_0.pth` are.
pub(crate) fn is_trainer_state(name: &str) -> bool {
    let rests = TRAINER_STATE.split(' ').filter_map(|word| name.strip_prefix(word));
    rests
        .map(|rest| rest.trim_start_matches('s'))
        .any(|rest| !rest.starts_with(char::is_alphabetic))
}

/// Whether a value of this name is a weight, whatever form it is saved in.
pub(crate) fn is_weight_name(name: &str) -> bool {
    matches!(name.rsplit('.').next(), Some("weight" | "bias"))
}

/// By the name of each distributed tensor.
pub(crate) type Placements = HashMap<String, Placement>;

/// Reads one rank's file, in which each distributed tensor stands for the piece held there.
pub(crate) fn read_rank(source: &Source) -> Result<(Model, Placements)> {
    let mut placements = Placements::new();
    Ok((read(source, Some(&mut placements))?, placements))
}

fn read(source: &Source, placements: Option<&mut Placements>) -> Result<Model> {
    let head = source.read_vec(0, source.len().min(super::HEAD_LEN))?;
    let (pickle, storages, is_big_endian) = match head.as_slice() {
        [b'P', b'K', ..] => read_archive(source, 0..source.len())?,
        head if is_stream(head) => read_stream(source)?,
        head => return Err(stranger(source, head)),
    };
    let mut model = Model::read_from(Format::PYTORCH, source);
    let rebuilder = Rebuilder { pickle: &pickle, storages: &storages, is_big_endian };
    flatten(rebuilder, &mut model, placements)?;
    Ok(model)
}

pub(crate) struct PyTorch;

impl Container for PyTorch {
    fn format(&self) -> Format {
        Format::PYTORCH
    }

    fn extensions(&self) -> &'static [&'static str] {
        &["pt", "pth", "bin", "ckpt"]
    }

    fn in_folder(&self) -> InFolder {
        InFolder { follows_config: true, ..InFolder::LAST_RESORT }
    }

    fn recognizes(&self, head: &[u8]) -> bool {
        zip::first_name(head).is_some() || is_stream(head)
    }

    fn read(&self, source: &Source) -> Result<Model> {
        read(source, None)
    }

    fn tensor_order(&self) -> Option<fn(&Tensor, &Tensor) -> Ordering> {
        Some(super::any_order)
    }
}

/// Protocols 4 and 5 put a frame's length before the magic number.
fn is_stream(head: &[u8]) -> bool {
    let has_magic = |at| head.get(at..).is_some_and(|rest: &[u8]| rest.starts_with(STREAM_MAGIC));
    head.first() == Some(&0x80) && (has_magic(2) || has_magic(11)) || head.starts_with(TEXT_MAGIC)
}

/// The archive that is `range` of `source`.
fn read_archive(source: &Source, range: Range<u64>) -> Result<(Pickle, Storages, bool)> {
    let entries = zip::entries_within(source, range)?;
    let mut folders = entries.keys().filter_map(|name| name.strip_suffix("/data.pkl"));
    // Deeper ones belong to TorchScript's extra files.
    let folder = folders.find(|folder| !folder.contains('/')).ok_or_else(|| {
        Error::new(ErrorKind::Unrecognized, "this zip archive is neither PyTorch's nor NumPy's")
            .with_rule("pytorch.archive")
            .with_hint("unpack it, and open what it holds")
    })?;
    let read = |name: &str| -> Result<_> {
        let Some(part) = entries.get(format!("{folder}/{name}").as_str()) else { return Ok(None) };
        limits::PICKLE.check(part.len)?;
        let bytes = part.to_vec()?;
        if let Some(stated) = part.digest() {
            stated.check(&DigestAlgorithm::CRC32.of(&bytes))?;
        }
        Ok(Some(bytes))
    };
    let is_big_endian = match read("byteorder")?.as_deref() {
        None | Some(b"little") => false,
        Some(b"big") => true,
        Some(_) => return Err(Error::malformed("pytorch.byte_order", "its byte order is unknown")),
    };
    let text = Source::memory("data.pkl", read("data.pkl")?.unwrap_or_default());
    let pickle = Pickle::read(&mut Reader::new(&text, 0, "pickle.truncated"), source)?;
    let prefix = format!("{folder}/data/");
    let storages = entries
        .iter()
        .filter_map(|(name, part)| Some((name.strip_prefix(&prefix)?.to_owned(), part.clone())));
    Ok((pickle, storages.collect(), is_big_endian))
}

/// Five pickles: the magic number, a version, the writer's system, the object, and the keys of the
/// storages. Each of those follows, as a count and little-endian elements.
fn read_stream(source: &Source) -> Result<(Pickle, Storages, bool)> {
    let mut reader = Reader::new(source, 0, TRUNCATED);
    Pickle::read(&mut reader, source)?;
    if Pickle::read(&mut reader, source)?.root != Item::Int(STREAM_VERSION) {
        let error = Error::new(ErrorKind::UnknownVersion, "this version of torch.save is unknown");
        return Err(error.with_rule("pytorch.version"));
    }
    Pickle::read(&mut reader, source)?;
    let (pickle, keys) = (Pickle::read(&mut reader, source)?, Pickle::read(&mut reader, source)?);

    let references = pickle.objects.iter().filter_map(|o| Reference::of(&pickle, &o.kind));
    let widths: HashMap<_, _> = references.rev().map(|r| (r.key, element_len(r.dtype))).collect();
    let unknown = || Error::malformed("pytorch.storage", "it lists a storage of no known type");
    let mut storages = Storages::new();
    for &key in keys.sequence(keys.root).ok_or_else(unknown)? {
        let key = keys.text(key).filter(|key| !storages.contains_key(*key)).ok_or_else(unknown)?;
        let width = *widths.get(key).ok_or_else(unknown)?;
        let len = u64::from_le_bytes(reader.array()?).saturating_mul(width);
        let start = reader.position();
        if len > reader.remaining() {
            let (expected, present) = (u128::from(start) + u128::from(len), source.len());
            let message =
                format!("cut short: at least {expected} bytes expected, {present} present");
            return Err(Error::malformed(TRUNCATED, message).with_hint("download or copy it again"));
        }
        reader.skip(len)?;
        storages.insert(key.to_owned(), Part::extent(Type::U8, source, start, len));
    }
    if reader.remaining() > 0 {
        let message = format!("{} trailing bytes follow the last storage", reader.remaining());
        return Err(Error::malformed("pytorch.trailing_bytes", message));
    }
    Ok((pickle, storages, false))
}

/// Says what a file is that only its name gives to PyTorch.
fn stranger(source: &Source, head: &[u8]) -> Error {
    let pickle = Pickle::read(&mut Reader::new(source, 0, TRUNCATED), source);
    let message = match pickle.map(|pickle| foreign_callables(&pickle)) {
        Ok(callables) if !callables.is_empty() => return refusal(&callables),
        _ if head.starts_with(b"././@PaxHeader") || head.starts_with(b"sys_info\0") => {
            "this is the tar format of PyTorch 0.1: load it in PyTorch and save it again"
        }
        Ok(_) => "this is a pickle, but not one that torch.save wrote",
        Err(_) => "this is not a file that torch.save wrote, nor in any other known format",
    };
    Error::new(ErrorKind::Unrecognized, message).with_rule("pytorch.magic")
}
