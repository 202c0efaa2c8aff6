//! Checkpoints that several processes saved, each its own pieces of every tensor, as one model.
//!
//! Any file of a set stands for all of it, so that one rank's pieces never pass for the model.

mod distributed;
pub(super) mod foreign;
mod fsdp;
mod meta;

use std::collections::HashMap;

use super::listing::{Listing, Subfolder};
use super::side_files;
use crate::error::{Error, Result};
use crate::model::{DigestAlgorithm, Model, Name, Part, SideFile, Tensor};
use crate::ops::Piece;

/// verl keeps the config and the tokenizer here.
const CONFIG_FOLDER: &str = "huggingface/";

/// A set of files, as the name of one of them describes it.
#[derive(Clone, Copy)]
pub(super) enum Set<'a> {
    /// `.metadata` and `__R_N.distcp`, in a folder that is empty or ends in `/`.
    Distributed { folder: &'a str },
    /// `STEM_world_size_N_rank_R.pt`.
    Fsdp { stem: &'a str, ranks: u64 },
    /// `consolidated.NN.pth`.
    Meta { rank: usize, extension: &'a str },
}

impl<'a> Set<'a> {
    pub(super) fn of(name: &'a str) -> Option<Self> {
        let (folder, file) = name.split_at(name.rfind('/').map_or(0, |slash| slash + 1));
        if file == distributed::METADATA || file.ends_with(distributed::EXTENSION) {
            return Some(Self::Distributed { folder });
        }
        let (front, extension) = name.rsplit_once('.')?;
        matches!(extension, "pt" | "pth").then_some(())?;
        if let Some(number) = front.strip_prefix("consolidated.").filter(|it| it.len() == 2) {
            return Some(Self::Meta { rank: number.parse().ok()?, extension });
        }
        let (stem, numbers) = front.rsplit_once("_world_size_").filter(|_| extension == "pt")?;
        let (ranks, rank) = numbers.split_once("_rank_")?;
        let (ranks, rank): (u64, u64) = (ranks.parse().ok()?, rank.parse().ok()?);
        (rank < ranks).then_some(Self::Fsdp { stem, ranks })
    }

    /// What the set would be called as one file.
    pub(super) fn single(self) -> String {
        match self {
            Self::Distributed { folder } => format!("{folder}distributed.pt"),
            Self::Fsdp { stem, ranks } => format!("{stem}_world_size_{ranks}.pt"),
            Self::Meta { extension, .. } => format!("consolidated.{extension}"),
        }
    }

    /// The model, and the files that it takes.
    pub(super) fn read(self, listing: &dyn Listing) -> Result<(Model, Vec<String>)> {
        let read = match self {
            Self::Distributed { folder } => distributed::read(listing, folder),
            Self::Fsdp { stem, ranks } => fsdp::read(listing, stem, ranks),
            Self::Meta { rank, extension } => meta::read(listing, rank, extension),
        };
        let (mut model, mut used) = read.map_err(|error| error.in_file(listing))?;
        let folder = Subfolder::new(listing, CONFIG_FOLDER);
        if !listing.has(SideFile::CONFIG)? && folder.has(SideFile::CONFIG)? {
            for file in side_files::choose(&folder, &folder.names()?)? {
                if !listing.has(file.name())? {
                    used.push(format!("{CONFIG_FOLDER}{}", file.name()));
                    model.side_files.push(file);
                }
            }
        }
        Ok((model, used))
    }
}

/// The files of all ranks, each read as a model of its own, and the one model being made of them.
struct Ranks {
    files: Vec<Model>,
    /// For each file, the storage of each tensor that is only a view of one.
    storages: Vec<HashMap<Name, Part>>,
    joined: Model,
}

impl Ranks {
    /// There is at least one file. All must list the same tensors.
    fn new(mut files: Vec<Model>) -> Result<Self> {
        for (rank, file) in files.iter().enumerate().skip(1) {
            for (lacking, one, other) in [(rank, &files[0], file), (0, file, &files[0])] {
                if let Some(tensor) = one.tensors().iter().find(|it| other.get(it.name()).is_none())
                {
                    let message = format!("the piece of rank {lacking} is missing from its file");
                    let error =
                        Error::malformed("pieces.missing", message).in_tensor(tensor.name());
                    return Err(error.in_file(&other.provenance.sources[0]));
                }
            }
        }
        let storages = files.iter_mut().map(|file| file.provenance.backing.drain(..).collect());
        let storages = storages.collect();
        let mut joined = files[0].clone();
        joined.clear_tensors();
        joined.provenance.sources =
            files.iter().flat_map(|f| f.provenance.sources.clone()).collect();
        Ok(Self { files, storages, joined })
    }

    fn names(&self) -> Vec<Name> {
        self.files[0].tensors().iter().map(|tensor| tensor.name.clone()).collect()
    }

    /// What `rank` holds of the tensor `name`. From now on its checksum vouches for that tensor.
    fn take(&mut self, name: &Name, rank: usize, origin: Vec<u64>) -> Result<Piece> {
        let tensor = self.files[rank].tensor(name)?.clone();
        tensor.check_readable()?;
        let stored = self.storages[rank].get(name).or(tensor.parts.first());
        let stated = stored.filter(|part| part.digest().is_some());
        self.joined.provenance.backing.extend(stated.map(|part| (name.clone(), part.clone())));
        Ok(Piece { tensor, origin, holder: format!("rank {rank}") })
    }

    /// The first rank's tensor `name`, which stands for the copies that the others hold.
    fn first(&mut self, name: &Name) -> Result<Tensor> {
        match self.files[0].tensor(name)? {
            unreadable if unreadable.why_unreadable().is_some() => Ok(unreadable.clone()),
            _ => Ok(self.take(name, 0, Vec::new())?.tensor),
        }
    }

    /// The same, where nothing says that the others are copies, and so they are compared.
    fn replicated(&mut self, name: &Name) -> Result<Tensor> {
        for rank in 1..self.files.len() {
            if !self.are_copies(name, 0, rank)? {
                let message = format!(
                    "ranks 0 and {rank} hold different values, and nothing says how to join them"
                );
                return Err(Error::unsupported("pieces.placement", message).in_tensor(name));
            }
        }
        self.first(name)
    }

    /// Goes by the archives' checksums, and reads only a tensor that has none of its own.
    fn are_copies(&self, name: &str, one: usize, other: usize) -> Result<bool> {
        let [one, other] = [one, other].map(|rank| -> Result<_> {
            let tensor = self.files[rank].tensor(name)?;
            let crc = match &tensor.parts[0] {
                _ if tensor.why_unreadable().is_some() => None,
                part if part.digest().is_some() => part.digest().cloned(),
                part => Some(part.hash(DigestAlgorithm::CRC32)?),
            };
            Ok((tensor.dtype, &tensor.shape, &tensor.layout, crc))
        });
        Ok(one? == other?)
    }
}

fn overlap((one, other): (usize, usize)) -> Error {
    let message = format!("the pieces of rank {one} and rank {other} overlap: both have one place");
    Error::malformed("pieces.overlap", message)
}

/// The error for a rank whose file is not there. `tensor` is the first that needs it.
fn absent(rank: &str, file: &str, tensor: Option<&str>) -> Error {
    let message = format!("the piece of {rank} is missing: there is no {file}");
    let error = Error::malformed("pieces.missing", message)
        .with_hint("gather the files of all ranks, from every node, in one folder");
    tensor.into_iter().fold(error, Error::in_tensor)
}
