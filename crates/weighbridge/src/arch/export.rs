//! A checkpoint's tensors as GGUF has them: named, ordered and changed.

use super::changes::{self, is_plain_float};
use super::checkpoint::Checkpoint;
use super::config::Config;
use super::dim::Dim;
use super::family::Head;
use super::heads;
use super::row::{Change, Need, Tiling};
use super::slots::{self, EMBEDDINGS, Slot};
use crate::error::{Error, Result};
use crate::model::{Layout, Losses, Metadata, Model, Notes, Tensor, Type};
use crate::ops;

/// The GGUF tensors, in the reference converter's order.
/// With them come the weights that are left out.
pub(super) fn tensors<'a>(
    model: &'a Model,
    config: &'a Config,
    losses: &mut Losses,
) -> Result<(Vec<Tensor>, Vec<&'a Tensor>)> {
    let mut slots = slots::of_body(config, model.tensors().len())?;
    let mut checkpoint = Checkpoint::new(model, config, &mut losses.notes)?;
    slots.retain(|slot| {
        slot.need == Need::Always
            || slot.condition().is_some_and(|setting| config.settings.is_on(setting))
            || checkpoint.get(&slot.hugging_face).is_some()
    });
    let head = head(config, &slots, &mut checkpoint, losses)?;
    slots.extend(head);

    let (mut placed, mut faults) = (Vec::new(), Vec::new());
    for slot in &slots {
        checkpoint.position = 0;
        let typed = changed(slot, config, &mut checkpoint, &mut losses.notes)
            .map(|(tensor, stored)| named(&tensor, slot, stored));
        match typed {
            Ok(tensor) => placed.push((checkpoint.position, tensor)),
            Err(error) => faults.push(error),
        }
    }
    faults.extend(checkpoint.leftovers());
    // A scheme that renames its weights explains why they are missing.
    faults.sort_by_key(|fault| fault.rule() != Some("arch.packed"));
    Error::all(faults, "tensors do not fit the architecture")?;
    let is_float =
        |slot: &Slot| checkpoint.get(&slot.hugging_face).is_some_and(|t| t.dtype.is_float());
    if slots.iter().any(|slot| slot.change == Change::Ternary && is_float(slot)) {
        losses.notes.push("projections that are not ternary yet are rounded as BitNet rounds them");
    }
    placed.sort_by_key(|(position, tensor)| (tensor.dtype != Type::MXFP4, *position));
    Ok((placed.into_iter().map(|(_, tensor)| tensor).collect(), checkpoint.left_out))
}

/// The slot of the output matrix, if the file is to have one.
fn head(
    config: &Config,
    body: &[Slot],
    checkpoint: &mut Checkpoint,
    losses: &mut Losses,
) -> Result<Option<Slot>> {
    let (kind, slot) = (config.family.head, slots::of_head(config)?);
    let source = body.iter().find(|slot| slot.gguf == EMBEDDINGS).map(|slot| &slot.hugging_face);
    let Some((source, embeddings)) = source.and_then(|name| Some((name, checkpoint.get(name)?)))
    else {
        return Ok(checkpoint.get(&slot.hugging_face).map(|_| slot));
    };
    let is_tied = config.settings.flag("tie_word_embeddings") == Some(true);
    let Some(stored) = checkpoint.get(&slot.hugging_face) else {
        return Ok(match kind {
            Head::Always if is_tied => Some(Slot { hugging_face: source.clone(), ..slot }),
            _ if kind == Head::None || is_tied || config.is_headless() => None,
            _ => Some(slot),
        });
    };
    match kind {
        Head::UnlessTied if changes::are_aliases(stored, embeddings) => {}
        Head::Never if changes::are_equal(stored, embeddings)? => {}
        Head::Never => {
            let effect = "lm_head is a matrix of its own, and llama.cpp uses the embeddings for it";
            losses.lose("tie_word_embeddings", effect);
        }
        Head::None => return Ok(None),
        _ => return Ok(Some(slot)),
    }
    checkpoint.take(&slot.hugging_face, &stored.shape.clone())?;
    Ok(None)
}

/// The tensor of `slot` after its change, and the type that it was stored as.
fn changed(
    slot: &Slot,
    config: &Config,
    checkpoint: &mut Checkpoint,
    notes: &mut Notes,
) -> Result<(Tensor, Type)> {
    let (name, shape) = (slot.hugging_face.as_str(), slot.shape.as_slice());
    let tensor = match slot.change {
        Change::None => checkpoint.take(name, shape)?,
        Change::Rotary => {
            changes::pair_rotary(&checkpoint.take(name, shape)?, config.dim(Dim::HeadSize)?)?
        }
        Change::PlusOne => changes::add(&checkpoint.take(name, shape)?, 1.0)?,
        Change::Transposed => ops::transpose(&checkpoint.take(name, &[shape[1], shape[0]])?)?,
        Change::Trimmed => {
            let stored = checkpoint.get(name).and_then(|tensor| tensor.shape.first().copied());
            let rows = stored.unwrap_or(0).max(shape[0]);
            if rows > shape[0] {
                notes.push(format!("cut {} embedding rows past the vocabulary", rows - shape[0]));
            }
            ops::slice(&checkpoint.take(name, &[rows, shape[1]])?, &[0..shape[0], 0..shape[1]])?
        }
        Change::Ternary => {
            let tensor = checkpoint.take_stored(name, shape)?;
            if tensor.is_plain() && is_plain_float(tensor.dtype) {
                return Ok((changes::ternarize(&tensor)?, tensor.dtype));
            }
            // Trits in rows of whole blocks become TQ2_0, or what a mix asks for, without rounding.
            let fills_blocks = Type::TQ2_0.byte_len(shape[1]).is_some();
            match tensor.layout == Layout::BitPlanes && fills_blocks {
                true => tensor,
                false => checkpoint.take(name, shape)?,
            }
        }
        Change::Stacked { fused, half } => stacked(slot, fused, half, checkpoint)?,
        Change::Experts { parity } => experts(slot, parity, checkpoint)?,
        Change::LatentKeys | Change::LatentValues => {
            let expansion = checkpoint.take(name, &heads::latent_shape(config)?)?;
            heads::split_latent(&expansion, config, slot.change == Change::LatentKeys)?
        }
        Change::Tiled(Tiling::Filters) => {
            let filters = checkpoint.take(name, &[shape[0], 1, shape[1]])?;
            heads::tile(&changes::flatten(&filters), config, Tiling::Filters)?
        }
        Change::Tiled(tiling) => heads::tile(&checkpoint.take(name, shape)?, config, tiling)?,
    };
    let stored = tensor.dtype;
    Ok((tensor, stored))
}

fn stacked(
    slot: &Slot,
    fused: &str,
    half: Option<u64>,
    checkpoint: &mut Checkpoint,
) -> Result<Tensor> {
    let (experts, rows) = (slot.shape[0], slot.shape[1]);
    let module = slot.hugging_face.split('@').next().unwrap_or_default();
    let fused = [format!("{module}{fused}"), format!("{module}{fused}.weight")];
    if let Some(fused) = fused.iter().find(|name| checkpoint.get(name).is_some()) {
        let Some(half) = half else { return checkpoint.take(fused, &slot.shape) };
        let both = checkpoint.take(fused, &[experts, 2 * rows, slot.shape[2]])?;
        return ops::slice(&both, &[0..experts, half * rows..(half + 1) * rows]);
    }
    let name = |expert: u64| slot.hugging_face.replace('@', &expert.to_string());
    // Going on past a missing expert keeps the others from being reported as unknown.
    let (mut pieces, mut faults) = (Vec::new(), Vec::new());
    for expert in 0..experts {
        match checkpoint.take(&name(expert), &slot.shape[1..]) {
            Ok(piece) => pieces.push(piece),
            Err(fault) if checkpoint.get(&name(expert + 1)).is_some() => faults.push(fault),
            Err(fault) => return Err(faults.into_iter().next().unwrap_or(fault)),
        }
    }
    faults.into_iter().next().map_or(Ok(()), Err)?;
    if pieces.iter().any(|piece| piece.dtype != pieces[0].dtype) {
        let widen = |piece| ops::cast(piece, Type::F32);
        pieces = pieces.iter().map(widen).collect::<Result<_>>()?;
    }
    ops::concatenate(&slot.gguf, slot.shape.clone(), &pieces)
}

fn experts(slot: &Slot, parity: Option<u64>, checkpoint: &mut Checkpoint) -> Result<Tensor> {
    let name = &slot.hugging_face;
    let mut shape = slot.shape.clone();
    shape[1] *= if parity.is_some() { 2 } else { 1 };
    let is_packed = checkpoint.get(name).is_some_and(|tensor| tensor.dtype == Type::MXFP4);
    let stack = match slot.is_bias || is_packed {
        true => checkpoint.take(name, &shape)?,
        false => ops::transpose(&checkpoint.take(name, &[shape[0], shape[2], shape[1]])?)?,
    };
    parity.map_or(Ok(stack.clone()), |parity| changes::alternate(&stack, parity))
}

/// `tensor` under its GGUF name. It was `stored` as that type.
fn named(tensor: &Tensor, slot: &Slot, stored: Type) -> Tensor {
    let widened_from = (stored != tensor.dtype).then_some(stored);
    Tensor { attributes: Metadata::new(), widened_from, ..tensor.renamed(&slot.gguf) }
}
