//! The files of `torch.distributed.checkpoint`.
//!
//! `.metadata` is a pickle that lists each tensor's chunks, and where each lies in the `.distcp`
//! files. There a chunk is a whole archive, as `torch.save` writes one for a bare tensor.

use std::collections::HashMap;
use std::ops::Range;

use super::pickle::{Item, Pickle};
use super::read_archive;
use super::storage::{element_type, natural};
use super::tensor::{Rebuilder, Rebuilt};
use crate::error::{Error, Result};
use crate::io::{Reader, Source};
use crate::model::{Part, Tensor, Type, limits};

/// Texts and lists may be shared, so each use of one must be cheap.
const LONGEST_NAME: usize = 1024;
const DEEPEST_PATH: usize = 16;
/// Fewer bytes than a value or a chunk takes in `.metadata`, unless it only repeats another.
const LEAST_ENTRY_LEN: u64 = 32;

/// One value of the saved state dict.
pub(crate) struct Entry {
    /// The keys that lead to it, outermost first. There is at least one.
    pub(crate) path: Vec<String>,
    /// `None` for what is no tensor of a known type.
    pub(crate) tensor: Option<Chunked>,
}

pub(crate) struct Chunked {
    pub(crate) dtype: Type,
    pub(crate) shape: Vec<u64>,
    pub(crate) chunks: Vec<Chunk>,
}

/// A box of a tensor. It is not empty.
pub(crate) struct Chunk {
    pub(crate) origin: Vec<u64>,
    pub(crate) shape: Vec<u64>,
    pub(crate) file: String,
    pub(crate) range: Range<u64>,
}

/// Reads `.metadata`.
pub(crate) fn entries(source: &Source) -> Result<Vec<Entry>> {
    let limit = limits::CHECKPOINT_METADATA.in_proportion_to(source);
    let pickle = Pickle::read_within(&mut Reader::new(source, 0, "pickle.truncated"), limit)?;
    let mut infos =
        pickle.field(pickle.root, "storage_data").into_iter().flat_map(|d| pickle.pairs(d));
    if infos.any(|(_, info)| pickle.field(info, "transform_descriptors").is_some()) {
        let message = "this distributed checkpoint was saved through an extension, such as zstd";
        return Err(Error::unsupported("pieces.extension", message)
            .with_hint("load it in PyTorch and save it without"));
    }
    parse(&pickle, source.len() / LEAST_ENTRY_LEN).ok_or_else(|| {
        let message = "this does not describe the tensors of a distributed checkpoint";
        Error::malformed("pieces.metadata", message)
    })
}

/// `allowance` bounds the number of values and chunks.
fn parse(pickle: &Pickle, mut allowance: u64) -> Option<Vec<Entry>> {
    let text = |item| pickle.text(item).filter(|text| text.len() <= LONGEST_NAME);
    let axes = |item, name| pickle.axes(pickle.field(item, name)?);
    let mut places = HashMap::new();
    for (index, info) in pickle.pairs(pickle.field(pickle.root, "storage_data")?) {
        places.insert((text(pickle.field(index, "fqn")?)?, axes(index, "offset")), info);
    }
    // The planner records how it flattened the state dict, whose keys have dots of their own.
    let paths = pickle.field(pickle.root, "planner_data").into_iter().flat_map(|d| pickle.pairs(d));
    let paths: HashMap<_, _> = paths.filter_map(|(name, path)| Some((text(name)?, path))).collect();
    let path_of = |name: &str| {
        let keys = pickle.sequence(*paths.get(name)?)?;
        let key =
            |&key: &Item| text(key).map(str::to_owned).or(natural(key).map(|n| n.to_string()));
        let path: Vec<_> = keys.iter().take(DEEPEST_PATH).map(key).collect::<Option<_>>()?;
        (!path.is_empty() && path.join(".") == name).then_some(path)
    };
    let mut entries = Vec::new();
    for (name, value) in pickle.pairs(pickle.field(pickle.root, "state_dict_metadata")?) {
        let name = text(name)?;
        let path = path_of(name).unwrap_or_else(|| vec![name.to_owned()]);
        allowance = allowance.checked_sub(1)?;
        let Some(dtype) = dtype_of(pickle, value) else {
            entries.push(Entry { path, tensor: None });
            continue;
        };
        let mut chunks = Vec::new();
        for &chunk in pickle.sequence(pickle.field(value, "chunks")?)? {
            allowance = allowance.checked_sub(1)?;
            let (origin, shape) = (axes(chunk, "offsets")?, axes(chunk, "sizes")?);
            // One that is stored nowhere leaves a gap, which joining reports.
            let info = places.get(&(name, Some(origin.clone()))).filter(|_| !shape.contains(&0));
            let Some(&info) = info else { continue };
            let number = |name| natural(pickle.field(info, name)?);
            let (file, start) = (text(pickle.field(info, "relative_path")?)?, number("offset")?);
            let range = start..start + number("length")?;
            chunks.push(Chunk { origin, shape, file: file.to_owned(), range });
        }
        let tensor = Some(Chunked { dtype, shape: axes(value, "size")?, chunks });
        entries.push(Entry { path, tensor });
    }
    Some(entries)
}

/// The properties were a dictionary before PyTorch 2.3, and are a tuple since.
fn dtype_of(pickle: &Pickle, value: Item) -> Option<Type> {
    let properties = pickle.field(value, "properties")?;
    let first = || pickle.sequence(pickle.object(properties)?.state?)?.first().copied();
    element_type(pickle.global(pickle.field(properties, "dtype").or_else(first)?)?)
}

impl Chunk {
    /// Its elements and their whole storage. Its range must lie within `file`.
    pub(crate) fn read(&self, name: &str, file: &Source) -> Result<(Tensor, Part)> {
        let (pickle, storages, is_big_endian) = read_archive(file, self.range.clone())?;
        let rebuilder = Rebuilder { pickle: &pickle, storages: &storages, is_big_endian };
        match pickle.object(pickle.root).map(|root| rebuilder.rebuild(name, root)).transpose()? {
            Some(Rebuilt::Tensor(tensor, storage)) if tensor.shape == self.shape => {
                Ok((*tensor, storage))
            }
            _ => {
                let message =
                    format!("its piece here is not the dense {:?} that is listed", self.shape);
                Err(Error::malformed("pieces.misfit", message))
            }
        }
    }
}
