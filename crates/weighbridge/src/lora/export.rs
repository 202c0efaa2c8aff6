//! A PEFT adapter as the GGUF adapter that llama.cpp applies at run time.
//!
//! That form has plain pairs and one alpha. Whatever else an adapter does is refused, since
//! llama.cpp would run without it.

use std::path::Path;

use super::adapter::{Adapter, Update, not_implemented};
use super::base::{Base, cross, no_target};
use super::suffixed::ALPHA;
use super::{peft, side_files};
use crate::arch::{self, Places};
use crate::decode::Values;
use crate::error::{Error, Result};
use crate::families;
use crate::model::{Metadata, Model, SideFile, Tensor};
use crate::{ops, schemes};

fn merge_instead(error: Error) -> Error {
    error.with_option("to merge it instead, converting the base", "lora", "ADAPTER")
}

/// `base` gives the architecture. Without it, the local folder that the adapter names does.
pub(crate) fn to_gguf(
    mut model: Model,
    base: Option<&Model>,
    allow_loss: &[String],
) -> Result<Model> {
    let base = match base {
        Some(base) => base.clone(),
        None => named_base(&mut model)?,
    };
    let adapter = Adapter::read(&model.clone(), 1.0, allow_loss, &mut model.notes)?;
    let base = schemes::decoded(base)?;
    let (places, base) = (families::places(&base)?, Base::new(&base)?);
    check_nothing_is_saved(&adapter, &base)?;
    let updates = cross(Adapter { saved: Vec::new(), ..adapter }, &places)?.updates;
    let faults = updates.iter().filter_map(|update| check(update, &places, &base).err());
    Error::all(faults.collect(), "pairs have no form in a GGUF adapter")?;

    // llama.cpp divides the one alpha by each pair's rank.
    let alpha_of = |update: &Update| update.scale * update.rank() as f32;
    let alpha = updates.iter().map(alpha_of).find(|&alpha| alpha != 0.0).unwrap_or(1.0);
    let (mut tensors, mut rescaled) = (Vec::new(), 0);
    for update in &updates {
        let (a, mut b) = match update.is_embedding {
            true => (update.left.clone(), ops::transpose(&update.right)?),
            false => (update.right.clone(), update.left.clone()),
        };
        if alpha_of(update) != alpha {
            b = times(&b, alpha_of(update) / alpha)?;
            rescaled += 1;
        }
        let named = |tensor: Tensor, half| tensor.renamed(&format!("{}.{half}", update.target));
        tensors.extend([named(a, "lora_a"), named(b, "lora_b")]);
    }
    if rescaled > 0 {
        let note =
            format!("GGUF has one alpha, so {rescaled} pairs have their own multiplied into B");
        model.notes.push(note);
    }
    let files = side_files::brought_by(&model);
    if !files.is_empty() {
        let names = Vec::from_iter(files.iter().map(SideFile::name)).join(", ");
        model.notes.push(format!("not carried into a GGUF adapter: {names}"));
    }
    (model.metadata, model.side_files) = (Metadata::new(), Vec::new());
    model.metadata.set("general.architecture", places.architecture());
    model.metadata.set("general.type", "adapter");
    model.metadata.set("adapter.type", "lora");
    model.metadata.set(ALPHA, alpha);
    model.take_tensors();
    model.extend(tensors.into_iter().map(Ok))?;
    Ok(model)
}

fn named_base(adapter: &mut Model) -> Result<Model> {
    match peft::base_name(adapter)? {
        Some(name) if Path::new(&name).join("config.json").is_file() => {
            adapter.notes.push(format!("the base is {name}, as {} says", peft::CONFIG));
            crate::open::open(name)
        }
        name => {
            let trained_on =
                name.map_or(String::new(), |name| format!(" (it was trained on {name})"));
            Err(Error::invalid("a GGUF adapter's names and row order depend on its base")
                .with_rule("lora.base")
                .with_option(format!("to name it{trained_on}"), "base", "MODEL"))
        }
    }
}

/// peft saves the embeddings of any adapter that targets them, changed or not.
fn check_nothing_is_saved(adapter: &Adapter, base: &Base) -> Result<()> {
    let only_saved = Adapter { saved: adapter.saved.clone(), ..Adapter::default() };
    for saved in base.adopt(only_saved)?.saved {
        if !arch::are_equal(&saved.tensor, &base.tensor(&saved.target)?)? {
            let message = "it replaces a tensor of the base, which a GGUF adapter cannot do";
            let error = merge_instead(Error::refused("lora.saved", message));
            return Err(error.in_tensor(&saved.tensor.name));
        }
    }
    Ok(())
}

fn check(update: &Update, places: &Places, base: &Base) -> Result<()> {
    let refused = |message| {
        Err(merge_instead(Error::refused("lora.target", message)).in_tensor(&update.left.name))
    };
    let place =
        places.of_gguf(&update.target).ok_or_else(|| no_target(&update.target, &update.left))?;
    let is_tied = base.vocabulary.tied_head().is_some();
    if update.lengths.is_some() {
        let error = not_implemented("use_dora", "a GGUF adapter would have to rescale its rows");
        return Err(merge_instead(error));
    }
    if update.expert.is_some() {
        return refused("it changes one expert, and a GGUF adapter changes whole stacks");
    }
    if is_tied && !update.target.starts_with("blk.") {
        return refused("it changes one of the embeddings and the head, which the base ties");
    }
    if place.shape != update.shape() {
        return Err(update.misfit(&place.shape));
    }
    Ok(())
}

fn times(tensor: &Tensor, factor: f32) -> Result<Tensor> {
    let multiply =
        move |_, values: &mut [f32]| values.iter_mut().for_each(|value| *value *= factor);
    Ok(tensor.with_data(Values::of(tensor)?.map(multiply).into_part()?))
}
