//! One identity for a model, whatever format it is in.

use crate::error::{Error, Result};
use crate::exec::Workers;
use crate::format::{Writable, zt};
use crate::model::{Digest, DigestAlgorithm, Layout, Model, Part, Tensor};
use crate::ops::ternary;

/// zTensor's content digest of `model`: a SHA-256 over the names, shapes, types and layouts of its
/// tensors and a digest of each part. Format, order, shards, metadata and side files do not reach
/// it.
///
/// `parts` is the algorithm for the parts' digests. With `None`, those that a `.zt` states are
/// used, whatever their algorithm, and any other part is hashed with XXH3. With
/// [`DigestAlgorithm::XXH3`], it is the content digest of the model's canonical `.zt`. Someone who
/// wants to can make two models share that one; with [`SHA256`](DigestAlgorithm::SHA256) nobody can.
///
/// A part whose stated digest is used is taken at its word and not read, so verify a `.zt` that you
/// do not trust. A tensor that zTensor cannot hold is an error.
pub fn id(
    model: &Model,
    parts: impl Into<Option<DigestAlgorithm>>,
    workers: &Workers,
) -> Result<Digest> {
    id_by(model, parts.into(), DigestAlgorithm::SHA256, workers)
}

/// Like [`id`], with `algorithm` in place of SHA-256 for the digest of the whole.
pub fn id_by(
    model: &Model,
    parts: Option<DigestAlgorithm>,
    algorithm: DigestAlgorithm,
    workers: &Workers,
) -> Result<Digest> {
    model.check_describes_tensors()?;
    if model.provenance.adapter.is_some() {
        return Err(Error::refused("id.adapter", "this folder holds both weights and an adapter")
            .with_hint("name the file of either, or convert the folder, which merges them"));
    }
    model.tensors().iter().try_for_each(Tensor::check_readable)?;
    let as_in_zt = |tensor: &Tensor| match tensor.layout {
        Layout::BitPlanes => ternary::as_groups(tensor),
        _ => Ok(tensor.clone()),
    };
    let tensors = model.tensors().iter().map(as_in_zt).collect::<Result<Vec<_>>>()?;
    let refusals = tensors.iter().filter_map(|tensor| zt::ZTensor.check_tensor(tensor).err());
    Error::all(refusals.collect(), "tensors have no form in zTensor, and so no identity")?;

    let all = || tensors.iter().flat_map(|tensor| tensor.parts().iter().map(move |p| (tensor, p)));
    let is_usable = |digest: &&Digest| match parts {
        Some(wanted) => digest.algorithm() == Some(wanted),
        None => digest.algorithm() != Some(DigestAlgorithm::CRC32),
    };
    let stated = |part: &Part| part.digest().filter(is_usable).cloned();
    let unstated = all().filter(|(_, part)| stated(part).is_none());
    let requests =
        Vec::from_iter(unstated.map(|(_, part)| (part, parts.or(Some(DigestAlgorithm::XXH3)))));
    let read = Vec::from_iter(requests.iter().map(|request| request.0));
    let mut computed =
        model.with_checks(&read, workers, || workers.digests(&requests))?.into_iter();
    let digests = all().filter_map(|(tensor, part)| match stated(part) {
        Some(digest) => Some(Ok(digest)),
        None => computed.next()?.map_err(|error| error.in_tensor(tensor.name())).transpose(),
    });
    let digests = digests.collect::<Result<Vec<_>>>()?;
    model.check_unchanged()?;
    zt::content_digest(&tensors, &digests, algorithm)
}
