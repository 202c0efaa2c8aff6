//! PyTorch's distributed checkpoint: choosing the model among all that a trainer saved, and
//! joining its tensors. The optimizer's pieces are never opened.

use indexmap::{IndexMap, IndexSet};

use super::absent;
use crate::error::{Error, ErrorKind, Result};
use crate::format::abridged;
use crate::format::pytorch::distributed::{Chunk, Chunked, Entry, entries};
use crate::format::pytorch::{is_trainer_state, is_weight_name};
use crate::io::{Source, is_contained};
use crate::model::{Format, Model, Tensor, limits};
use crate::open::listing::Listing;
use crate::ops::{Piece, assemble};

pub(super) const METADATA: &str = ".metadata";
pub(super) const EXTENSION: &str = ".distcp";
/// The keys that trainers keep a model's own state dict under.
const MODEL_KEYS: [&str; 5] = ["model", "module", "state_dict", "model_state_dict", "model_state"];

pub(super) fn read(listing: &dyn Listing, folder: &str) -> Result<(Model, Vec<String>)> {
    let metadata = listing.open(&format!("{folder}{METADATA}")).map_err(|error| {
        if error.kind() != ErrorKind::NotFound {
            return error;
        }
        let message = format!("this distributed checkpoint has no {folder}{METADATA}");
        Error::malformed("pieces.metadata", message)
            .with_hint("rank 0 writes that file last; it is hidden, so a copy may have missed it")
    })?;
    let entries = entries(&metadata).map_err(|error| error.in_file(&metadata))?;
    let nesting = nesting(&entries);
    let mut model = Model::read_from(Format::PYTORCH, &metadata);
    let (mut files, mut skipped) =
        (Files { listing, folder, open: IndexMap::new() }, IndexSet::new());
    for entry in &entries {
        let own = entry.path.strip_prefix(nesting).filter(|own| !own.is_empty());
        let name = own.unwrap_or(&entry.path).join(".");
        // Weights beside the model's, such as a second network's, keep their whole names.
        let is_wanted = is_weight_name(&name)
            || entry.tensor.as_ref().is_some_and(|it| own.is_some() || it.shape.len() > 1);
        match &entry.tensor {
            _ if is_state(entry) || !is_wanted => {
                let depth = entry.path.iter().position(|key| is_trainer_state(key));
                let depth = depth.map_or(entry.path.len(), |depth| depth + 1);
                skipped.insert(entry.path[..depth].join("."));
            }
            Some(chunked) => {
                files.join(&name, chunked, &mut model).map_err(|e| e.in_tensor(&name))?
            }
            None => model.push(Tensor::unreadable(&name, "a pickle of its own".into(), 0))?,
        }
    }
    let skipped = abridged(&Vec::from_iter(skipped));
    if files.open.is_empty() {
        let message = format!("this distributed checkpoint has no weights, only: {skipped}");
        return Err(Error::new(ErrorKind::NotFound, message).with_rule("open.no_weights"));
    }
    limits::TENSORS.check(model.tensors().len() as u64)?;
    if !skipped.is_empty() {
        model.notes.push(format!("{listing}: skipped, as they are the trainer's state: {skipped}"));
    }
    files.open.sort_keys();
    model.provenance.sources = files.open.into_values().map(|(file, _)| file).collect();
    model.provenance.index = Some(metadata);
    let mut used = listing.names()?;
    used.retain(|name| name.starts_with(folder) && name.ends_with(EXTENSION));
    Ok((model, used))
}

fn is_state(entry: &Entry) -> bool {
    match &entry.path[..] {
        // Megatron flattens its state dict itself.
        [name] => name.starts_with("optimizer.") || !name.contains('.') && is_trainer_state(name),
        [outer @ .., _] => outer.iter().any(|key| is_trainer_state(key)),
        [] => true,
    }
}

/// The keys that lead to the model's state dict. None, if it is the whole or cannot be told.
fn nesting(entries: &[Entry]) -> &[String] {
    let weights = entries.iter().filter(|entry| {
        let is_matrix = |tensor: &Chunked| tensor.shape.len() > 1;
        !is_state(entry) && entry.tensor.as_ref().is_some_and(is_matrix)
    });
    let dicts: IndexSet<_> = weights.map(|entry| &entry.path[..entry.path.len() - 1]).collect();
    let is_model = |keys: &&&[String]| keys.last().is_some_and(|key| MODEL_KEYS.contains(&&**key));
    match Vec::from_iter(dicts.iter().filter(is_model))[..] {
        [only] => only,
        _ if dicts.len() == 1 => dicts[0],
        _ => &[],
    }
}

struct Files<'a> {
    listing: &'a dyn Listing,
    folder: &'a str,
    /// Each with the number of its bytes that chunks have claimed.
    open: IndexMap<String, (Source, u64)>,
}

impl Files<'_> {
    fn join(&mut self, name: &str, chunked: &Chunked, model: &mut Model) -> Result<()> {
        let mut pieces = Vec::new();
        for chunk in &chunked.chunks {
            let rank = chunk.file.strip_prefix("__").and_then(|rest| rest.split_once('_'));
            let holder = rank.map_or(chunk.file.clone(), |(rank, _)| format!("rank {rank}"));
            let file = self.holding(chunk, &holder)?;
            let (tensor, storage) = chunk.read(name, file).map_err(|error| error.in_file(file))?;
            if storage.digest().is_some() {
                model.provenance.backing.push((name.into(), storage));
            }
            pieces.push(Piece { tensor, origin: chunk.origin.clone(), holder });
        }
        model.push(assemble(name, chunked.dtype, &chunked.shape, &pieces)?)
    }

    /// The file of `chunk`, once it is known to have room for it.
    fn holding(&mut self, chunk: &Chunk, holder: &str) -> Result<&Source> {
        let Chunk { file: name, range, .. } = chunk;
        if !self.open.contains_key(name) {
            if !is_contained(name) {
                let message = format!("its piece in '{name}' lies outside the checkpoint's folder");
                return Err(Error::malformed("index.path", message));
            }
            limits::SHARDS.check(self.open.len() as u64 + 1)?;
            let file = match self.listing.open(&format!("{}{name}", self.folder)) {
                Err(error) if error.kind() == ErrorKind::NotFound => {
                    Err(absent(holder, name, None))
                }
                file => file,
            };
            self.open.insert(name.clone(), (file?, 0));
        }
        let (file, claimed) = &mut self.open[name];
        // Chunks that shared their bytes would make a small file cost any amount of work.
        *claimed = claimed.saturating_add(range.end - range.start);
        let (needed, present) = (range.end.max(*claimed), file.len());
        if needed > present {
            let message = format!(
                "the piece of {holder} is cut short: {needed} bytes expected, {present} present"
            );
            let error = Error::malformed("pieces.truncated", message).in_file(file);
            return Err(error.with_hint("download or copy it again"));
        }
        Ok(file)
    }
}
