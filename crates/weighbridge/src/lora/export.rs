//! A PEFT adapter as the GGUF adapter that llama.cpp applies at run time.
//!
//! That form has plain pairs and one alpha. Whatever else an adapter does is refused, since
//! llama.cpp would run without it.

use std::path::Path;

use indexmap::IndexMap;

use super::adapter::{Adapter, Update, not_implemented};
use super::base::{Base, no_target};
use super::suffixed::{ALPHA, EMBEDDINGS};
use super::{peft, side_files, unadapted};
use crate::arch::{self, Places};
use crate::decode::Values;
use crate::error::{Error, Result};
use crate::model::{Losses, Metadata, Model, Notes, SideFile, Tensor, Type};
use crate::{normalize, ops, schemes};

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
    let base = schemes::decoded(normalize::checkpoint(base)?)?;
    check_template(&mut model, &base, allow_loss)?;
    let base = Base::new(&base)?;
    let places = base.known_places()?;
    let changed = without_unchanged(adapter, &base)?;
    let adapter = base.to_gguf(changed, &mut model.notes)?;
    check_nothing_is_saved(&adapter)?;
    let faults = adapter.updates.iter().filter_map(|update| check(update, places, &base).err());
    Error::all(faults.collect(), "LoRA pairs cannot be stored in a GGUF adapter")?;
    let mut updates = one_for_each_matrix(adapter.updates)?;
    base.follow_expert_factors(&mut updates, |scale, factor| scale * factor)?;

    // llama.cpp divides the one alpha by each pair's rank.
    let alpha_of = |update: &Update| update.scale * update.rank() as f32;
    let alpha = updates.iter().map(alpha_of).find(|&alpha| alpha != 0.0).unwrap_or(1.0);
    let (mut pairs, mut rescaled) = (IndexMap::<_, Vec<_>>::new(), 0);
    for update in &updates {
        let (a, mut b) = match update.is_embedding {
            true => (update.left.clone(), ops::transpose(&update.right)?),
            false => (update.right.clone(), update.left.clone()),
        };
        if alpha_of(update) != alpha {
            b = times(&b, alpha_of(update) / alpha)?;
            rescaled += 1;
        }
        pairs.entry(&update.target).or_default().push((update.expert, [a, b]));
    }
    let mut tensors = Vec::new();
    for (target, mut pairs) in pairs {
        pairs.sort_by_key(|pair| pair.0);
        for (half, suffix) in ["lora_a", "lora_b"].into_iter().enumerate() {
            let factor = stacked(&pairs, half, places.of_gguf(target).map(|it| it.shape[0]));
            let factor = factor.map_err(|error| error.in_tensor(target))?;
            tensors.push(factor.renamed(&format!("{target}.{suffix}")));
        }
    }
    if rescaled > 0 {
        let note = format!(
            "a GGUF adapter has only one alpha, so {rescaled} LoRA pairs with another \
             scale have it multiplied into their B matrix"
        );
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

/// One half of a target's only pair, or of the pairs of all its `experts` as a stack.
fn stacked(
    pairs: &[(Option<u64>, [Tensor; 2])],
    half: usize,
    experts: Option<u64>,
) -> Result<Tensor> {
    let (first, count) = (&pairs[0].1[half], pairs.len() as u64);
    if let [(None, _)] = pairs {
        return Ok(first.clone());
    }
    let fits = |(index, (expert, pair)): (u64, &(_, [Tensor; 2]))| {
        *expert == Some(index) && pair[half].shape == first.shape
    };
    if experts != Some(count) || !(0..).zip(pairs).all(fits) {
        let message = "a GGUF adapter needs one pair for each of its experts, all of one rank";
        return Err(merge_instead(Error::refused("lora.target", message)));
    }
    let factors = pairs.iter().map(|(_, pair)| ops::cast(&pair[half], Type::F32));
    let shape = [&[count], &first.shape[..]].concat();
    ops::concatenate(&first.name, shape, &factors.collect::<Result<Vec<_>>>()?)
}

/// llama.cpp takes the template from the base, which is not the one that the adapter was trained
/// with if that brings another.
fn check_template(adapter: &mut Model, base: &Model, allow_loss: &[String]) -> Result<()> {
    let mut losses = Losses::default();
    if let Some(own) = side_files::template(adapter)?
        && side_files::template(base)?.is_none_or(|theirs| theirs.trim() != own.trim())
    {
        let effect = "the adapter has a chat template of its own, and llama.cpp uses the base's";
        losses.lose("chat_template", effect);
    }
    adapter.notes.append(losses.settle(allow_loss).map_err(merge_instead)?);
    Ok(())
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
fn without_unchanged(mut adapter: Adapter, base: &Base) -> Result<Adapter> {
    let only_saved = Adapter { saved: adapter.saved.clone(), ..Adapter::default() };
    // What keeps them from being adopted is reported, unless they are left out.
    for saved in base.adopt(only_saved, &mut Notes::default()).unwrap_or_default().saved {
        if ops::are_equal(&saved.tensor, &base.tensor(&saved.target)?)? {
            adapter.saved.retain(|own| own.tensor.name != saved.tensor.name);
        }
    }
    Ok(adapter)
}

fn check_nothing_is_saved(adapter: &Adapter) -> Result<()> {
    if let Some(rows) = adapter.rows.first() {
        let error = not_implemented("trainable_token_indices", "a GGUF adapter would replace rows");
        return Err(merge_instead(error).in_tensor(&rows.tensor.name));
    }
    adapter.saved.first().map_or(Ok(()), |saved| {
        let message = "it replaces a tensor of the base, which a GGUF adapter cannot do";
        Err(merge_instead(Error::refused("lora.saved", message)).in_tensor(&saved.tensor.name))
    })
}

/// Modules that are fused in GGUF have one pair there, whose rank is the sum of theirs.
fn one_for_each_matrix(updates: Vec<Update>) -> Result<Vec<Update>> {
    let mut groups = IndexMap::<_, Vec<_>>::new();
    for update in updates {
        groups.entry((update.target.clone(), update.expert)).or_default().push(update);
    }
    let join = |mut group: Vec<Update>| {
        if group.len() == 1 {
            return Ok(group.remove(0));
        }
        let ([rows, columns], rank) = (group[0].shape(), group.iter().map(Update::rank).sum());
        let lefts = group.iter().map(|update| times(&update.left, update.scale));
        let rights = group.iter().map(|update| ops::cast(&update.right, Type::F32));
        let left = arch::join(lefts.collect::<Result<_>>()?, 1, &[rows, rank])?;
        let right = arch::join(rights.collect::<Result<_>>()?, 0, &[rank, columns])?;
        Ok(Update { left, right, scale: 1.0, ..group.remove(0) })
    };
    groups.into_values().map(join).collect()
}

fn check(update: &Update, places: &Places, base: &Base) -> Result<()> {
    let refused = |message: &str| {
        Err(merge_instead(Error::refused("lora.target", message)).in_tensor(&update.left.name))
    };
    let place =
        places.of_gguf(&update.target).ok_or_else(|| no_target(&update.target, &update.left))?;
    let is_tied = base.vocabulary.tied_head().is_some();
    if update.lengths.is_some() {
        let error = not_implemented("use_dora", "a GGUF adapter would have to rescale its rows");
        return Err(merge_instead(error));
    }
    let (name, is_stack) = (&update.target, place.shape.len() > 2);
    if !unadapted::takes_pair(places.architecture(), name, is_stack)
        || update.is_embedding != (name == EMBEDDINGS)
    {
        return refused(&format!("llama.cpp would run '{name}' without its pair"));
    }
    if is_tied && !name.contains("blk.") {
        return refused(
            "it changes the embeddings or the output head alone, but the base model ties \
             them",
        );
    }
    if place.shape[usize::from(update.expert.is_some())..] != update.shape() {
        return Err(update.misfit(&place.shape));
    }
    Ok(())
}

fn times(tensor: &Tensor, factor: f32) -> Result<Tensor> {
    let multiply =
        move |_, values: &mut [f32]| values.iter_mut().for_each(|value| *value *= factor);
    Ok(tensor.with_data(Values::of(tensor)?.map(multiply).into_part()?))
}
