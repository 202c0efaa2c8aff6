//! Merging models into one, which is then converted like any other. It is lazy: only headers,
//! settings and vocabularies are read here.

mod options;
mod settings;
mod vocabulary;

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use serde_json::Value as Json;

pub use self::options::{Merge, MergeMethod};
use super::ConvertOptions;
use super::edit::OWN_ADAPTER;
use crate::error::{Error, Result};
use crate::exec::Workers;
use crate::lora::{self, Afterwards, Lora};
use crate::model::{Data, Model, Notes, Part, SideFile, Tensor, Type, abridged};
use crate::ops::{self, Angle};
use crate::{arch, normalize, schemes, tokenizer};

/// The output matrix and the embeddings that may serve as it: their names, or how those end.
const HEADS: [&str; 2] = ["lm_head.weight", "output.weight"];
const EMBEDDINGS: [&str; 4] =
    ["token_embd.weight", "embed_tokens.weight", "wte.weight", "word_embeddings.weight"];
/// These go with a vocabulary, and are none.
const TOKENIZER_SETTINGS: [&str; 3] =
    ["tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"];
const TIE: &str = "tie_word_embeddings";

/// Slerp's angles. Those of tensors that no output has any more are gone.
#[derive(Default)]
pub(super) struct Angles(Vec<Weak<Angle>>);

impl Angles {
    /// Finds them on all threads. Writing would find them too, but each on one thread.
    pub(super) fn measure(&self, workers: &Workers) -> Result<()> {
        let mut due = Vec::from_iter(self.0.iter().filter_map(Weak::upgrade));
        due.retain(|angle| !angle.is_settled());
        let spans = || {
            let numbered = due.iter().enumerate();
            numbered.flat_map(|(index, angle)| angle.spans().map(move |span| (index, span)))
        };
        if due.is_empty() {
            return Ok(());
        }
        // Progress is in bytes of `f32`.
        let total = due.iter().map(|angle| angle.elements().saturating_mul(4));
        let mut meter = workers.meter(total.fold(0, u64::saturating_add));
        let mut products = vec![Vec::new(); due.len()];
        workers.in_order(
            spans(),
            |(index, span), _| Ok((index, span.1, due[index].products(span)?)),
            |(index, len, found), _| {
                products[index].push(found);
                meter.advance(4 * len)
            },
        )?;
        due.iter().zip(products).try_for_each(|(angle, spans)| angle.settle(spans).map(drop))
    }
}

/// The merge of `models`, which are the converted one and then [`Merge::models`].
pub(super) fn merged(
    mut models: Vec<Model>,
    merge: &Merge,
    options: &ConvertOptions,
    notes: &mut Notes,
) -> Result<(Model, Angles)> {
    let (factors, mapping) = (merge.factors()?, options.for_mapping());
    if let Some(lender) = borrow_tokenizer(&mut models).filter(|_| options.tokenizer.is_none()) {
        notes.push(format!("the first model has no tokenizer, so that beside {lender} is taken"));
    }
    let neighbours = models[0].provenance.neighbours.clone();
    let own_files = Vec::from_iter(models[0].side_files.iter().map(|file| file.name.clone()));
    let (mut aligned, mut types) = (Vec::<Model>::new(), HashMap::new());
    for (number, model) in models.into_iter().enumerate() {
        let name = name_of(&model, number);
        let model = weights_of(model, &mapping, (number == 0).then_some(&mut types));
        let model = model.and_then(|model| match aligned.first() {
            Some(first) => settings::aligned(first, model, &mapping, notes),
            None => Ok(model),
        });
        aligned.push(model.map_err(|error| error.in_file(name))?);
    }
    give_all_a_head(&mut aligned, &mut types)?;
    check_tensors(&aligned)?;

    let mut model = aligned[0].clone();
    notes.append(std::mem::take(&mut model.notes));
    let is_gguf = arch::is_mapped(&model);
    let decoded_type = if is_gguf { Type::F16 } else { Type::BF16 };
    let (mut angles, mut made) = (Angles::default(), HashMap::new());
    let mut has_decoded = false;
    model.clear_tensors();
    model.extend(aligned[0].tensors().iter().map(|first| {
        if is_setting(first) {
            return Ok(first.clone());
        }
        let all = Vec::from_iter(aligned.iter().filter_map(|model| model.get(&first.name)));
        // Tied weights stay one.
        let identities =
            all.iter().map(|it| it.data().ok().map(|part| (part.identity(), it.dtype)));
        let identity = identities.collect::<Option<Vec<_>>>().map(|it| (it, first.shape.clone()));
        if let Some(twin) = identity.as_ref().and_then(|identity| made.get(identity)) {
            return Ok(Tensor::renamed(twin, &first.name));
        }
        let mut tensor = combine(&all, merge.method, &factors, &mut angles)?;
        if holds_weights(first) && options.dtype.is_none() {
            let stored = types.get(first.name()).copied();
            has_decoded |= stored.is_none();
            tensor = rounded(&tensor, stored.unwrap_or(decoded_type))?;
        }
        made.extend(identity.map(|identity| (identity, tensor.clone())));
        Ok(tensor)
    }))?;

    if has_decoded && is_gguf {
        model.metadata.set("general.file_type", 1_u32);
    }
    describe_as_merge(&mut model);
    // Files beside a named weights file have served to decode it, and are still no part of it.
    let is_neighbour = |file: &SideFile| {
        !own_files.contains(&file.name) && neighbours.iter().any(|it| it.name == file.name)
    };
    (model.provenance.neighbours, model.side_files) =
        std::mem::take(&mut model.side_files).into_iter().partition(is_neighbour);
    Ok((model, angles))
}

/// Trainers often save a checkpoint without its tokenizer, and only the final model with it. Gives
/// the name of the model that lent one.
fn borrow_tokenizer(models: &mut [Model]) -> Option<String> {
    let is_vocabulary = |file: &SideFile| {
        vocabulary::lists_tokens(file) && !TOKENIZER_SETTINGS.contains(&file.name())
    };
    let has_tokenizer = |model: &Model| model.side_files.iter().any(is_vocabulary);
    let lender = models.iter().position(has_tokenizer).filter(|&number| number > 0);
    let number = lender.filter(|_| models[0].side_file(SideFile::CONFIG).is_some())?;
    let is_lent = |file: &&SideFile| {
        tokenizer::is_file(&file.name) && models[0].side_file(&file.name).is_none()
    };
    let files = Vec::from_iter(models[number].side_files.iter().filter(is_lent).cloned());
    models[0].side_files.extend(files);
    Some(name_of(&models[number], number))
}

fn name_of(model: &Model, number: usize) -> String {
    let first = model.provenance.index.iter().chain(&model.provenance.sources).next();
    first.map_or_else(|| format!("model {}", number + 1), ToString::to_string)
}

/// `model` as a loader would see it: decoded, and with its own adapter. `types` gets the types of
/// the tensors that are stored as plain floats.
fn weights_of(
    model: Model,
    mapping: &arch::Options,
    types: Option<&mut HashMap<String, Type>>,
) -> Result<Model> {
    let mut model = model.with_neighbours();
    model.notes = Notes::default();
    model.check_describes_tensors()?;
    model.tensors().iter().try_for_each(Tensor::check_readable)?;
    let own = model.provenance.adapter.clone();
    let is_left_out = mapping.allow_loss.iter().any(|loss| loss == OWN_ADAPTER);
    let own = own.filter(|_| !is_left_out).map(|adapter| Lora::new(&adapter));
    let adapters = Vec::from_iter(lora::take_inner(&mut model)?.into_iter().chain(own));
    if is_adapter(&model) {
        let message = "this is an adapter, and averaging LoRA's A and B matrices does not average \
            the weight updates";
        let error = Error::refused("merge.adapter", message);
        return Err(error.with_option(
            "to merge adapters, convert their base and",
            "lora",
            "PATH:SCALE",
        ));
    }
    let is_mlx = normalize::is_quantized_mlx(&model);
    let stored = normalize::checkpoint(model)?;
    let mut decoded = match adapters.is_empty() {
        true => schemes::decoded(stored.clone())?,
        false => {
            lora::merge(stored.clone(), schemes::decoded, &adapters, Afterwards::Cast, mapping)?
        }
    };
    decoded.provenance.adapter = None;
    if let Some(types) = types {
        let is_float = |it: &&Tensor| it.dtype.is_float() && it.dtype.bits() >= Some(16);
        let floats =
            stored.tensors().iter().filter(is_float).filter(|it| it.quantization.is_none());
        // MLX's matrices were decoded when their layout was undone.
        let is_computed = |part: &Part| !matches!(part.data, Data::Extent { .. });
        let floats = floats.filter(|it| {
            !(is_mlx
                && it.dtype == Type::F32
                && it.shape.len() > 1
                && it.parts().iter().any(is_computed))
        });
        types.extend(floats.map(|tensor| (tensor.name().to_owned(), tensor.dtype)));
    }
    Ok(decoded)
}

pub(super) fn is_adapter(model: &Model) -> bool {
    let is_factor = |name: &str| {
        [".lora_a", ".lora_b", ".lora_up", ".lora_down"]
            .iter()
            .any(|it| name.to_lowercase().contains(it))
    };
    model.tensors().iter().any(|tensor| is_factor(&tensor.name))
}

/// If one model has an output matrix, those that tie it to their embeddings get it too.
fn give_all_a_head(models: &mut [Model], types: &mut HashMap<String, Type>) -> Result<()> {
    fn find<'a>(model: &'a Model, names: &[&str]) -> Option<&'a Tensor> {
        let is_it = |tensor: &&Tensor| {
            let mut starts = names.iter().filter_map(|name| tensor.name.strip_suffix(name));
            starts.any(|start| start.is_empty() || (start.ends_with('.') && names != HEADS))
                || (names == HEADS && tensor.name.ends_with(".lm_head.weight"))
        };
        model.tensors().iter().find(is_it)
    }
    let states_untied = |model: &Model| {
        let config = model.config().ok().flatten().unwrap_or_default();
        config[TIE] != true && (config[TIE] == false || config["text_config"][TIE] == false)
    };
    let Some(head) = models.iter().find_map(|model| find(model, &HEADS)) else { return Ok(()) };
    let (name, is_untied) = (head.name().to_owned(), models.iter().any(states_untied));
    for (number, model) in models.iter_mut().enumerate() {
        let stand_in = find(model, &EMBEDDINGS).filter(|_| !states_untied(model)).cloned();
        let stand_in = stand_in.filter(|_| model.get(&name).is_none());
        if let Some(embeddings) = &stand_in {
            model.push(embeddings.renamed(&name))?;
        }
        if number == 0 && (stand_in.is_some() || is_untied) && !states_untied(model) {
            let dtype = stand_in.and_then(|it| types.get(it.name()).copied());
            types.extend(dtype.map(|dtype| (name.clone(), dtype)));
            untie(model)?;
        }
    }
    Ok(())
}

fn untie(model: &mut Model) -> Result<()> {
    if let Some(file) = model.side_files.iter_mut().find(|file| file.name == SideFile::CONFIG) {
        let mut config: Json = file.json()?;
        for place in ["", "/text_config"] {
            let settings = config.pointer_mut(place).and_then(Json::as_object_mut);
            settings.map(|settings| settings.insert(TIE.into(), false.into()));
        }
        *file = SideFile::of_json(SideFile::CONFIG, &config);
    }
    Ok(())
}

/// Whether it follows from the settings, which have been compared, so that the first model's serves.
fn is_setting(tensor: &Tensor) -> bool {
    tensor.name.starts_with("rope_f") || tensor.name.ends_with("rotary_emb.inv_freq")
}

fn holds_weights(tensor: &Tensor) -> bool {
    tensor.holds_floats() || tensor.dtype == Type::TRIT
}

/// Refuses tensors that not all models have, or not in one shape.
fn check_tensors(models: &[Model]) -> Result<()> {
    let (first, mut faults) = (&models[0], Vec::new());
    for (number, other) in models.iter().enumerate().skip(1) {
        let fault = |rule, message| Error::refused(rule, message).in_file(name_of(other, number));
        for (has, lacks, how) in [(first, other, "lacks"), (other, first, "has")] {
            let lone = has.tensors().iter().filter(|it| lacks.get(&it.name).is_none());
            let names = Vec::from_iter(lone.filter(|it| !is_setting(it)).map(Tensor::name));
            if !names.is_empty() {
                let message =
                    format!("unlike the first model, it {how} {}", abridged(&names, "tensors"));
                let error = fault("merge.tensors", message);
                faults.push(error.with_option("to leave tensors out", "exclude", "PATTERN"));
            }
        }
        for (ours, theirs) in
            first.tensors().iter().filter_map(|it| Some((it, other.get(&it.name)?)))
        {
            let (rule, ours, theirs, name) = match (holds_weights(ours), holds_weights(theirs)) {
                _ if ours.shape != theirs.shape => (
                    "merge.shape",
                    format!("{:?}", ours.shape),
                    format!("{:?}", theirs.shape),
                    &ours.name,
                ),
                (true, true) => continue,
                _ if ours.dtype == theirs.dtype => continue,
                _ => ("merge.not_weights", ours.storage(), theirs.storage(), &ours.name),
            };
            let message = format!("it is {theirs} here, and {ours} in the first model");
            faults.push(fault(rule, message).in_tensor(name));
        }
    }
    Error::all(faults, "differences keep the models from being merged")
}

/// `tensors` has one from each model, with the base's last.
fn combine(
    tensors: &[&Tensor],
    method: MergeMethod,
    factors: &Arc<[f32]>,
    angles: &mut Angles,
) -> Result<Tensor> {
    match (method, tensors) {
        _ if !holds_weights(tensors[0]) => ops::unanimous(tensors),
        (MergeMethod::Slerp, &[one, other]) => {
            let (tensor, angle) = ops::slerp([one, other], factors[1])?;
            angles.0.push(Arc::downgrade(&angle));
            Ok(tensor)
        }
        (MergeMethod::TaskArithmetic, [tuned @ .., base]) => ops::task_sum(tuned, base, factors),
        _ => ops::weighted_sum(tensors, factors),
    }
}

fn rounded(tensor: &Tensor, dtype: Type) -> Result<Tensor> {
    if dtype == Type::F64 {
        let error = Error::refused("merge.type", "it is f64, and a merge computes in f32");
        return Err(error.in_tensor(&tensor.name).with_option("to accept that", "dtype", "f32"));
    }
    ops::cast(tensor, dtype)
}

/// The merge is a new model. The first one's name stays in its own, since llama.cpp tells some
/// tokenizers by a model's name.
fn describe_as_merge(model: &mut Model) {
    const OF_THE_FIRST: [&str; 5] =
        ["quantize.imatrix.", "general.uuid", "general.doi", "general.url", "general.repo_url"];
    model.metadata.retain(|key, _| !OF_THE_FIRST.iter().any(|start| key.starts_with(start)));
    if let Some(name) = model.metadata.string("general.name").map(|name| format!("{name} Merge")) {
        model.metadata.set("general.name", name);
    }
    model.provenance.label = normalize::label(model).map(|label| label + "-merge");
    // The sums are new values, and no longer codes of a scheme.
    model.provenance.code_bits = None;
}
