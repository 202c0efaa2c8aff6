//! Taking a recipe as far as scripts. Nothing here writes, and all that is refused is refused here.

mod in_place;
mod loadable;

use std::path::{Component, Path, PathBuf};

use super::ConvertOptions;
use super::inputs::Inputs;
use super::projector::Projector;
use super::recipe::{Recipe, Running, conflict};
use super::report::Report;
use crate::error::{Error, Result};
use crate::fit;
use crate::format::fucina::{ADAPTERS_FILE, OPTIMIZER_FILE};
use crate::format::gguf::known_keys;
use crate::format::{self, Output, Script, Sharding, Step, WriteOptions};
use crate::io::Source;
use crate::model::{DigestAlgorithm, Format, Model, Part, SideFile, limits};
use crate::ops::Original;
use crate::quant::{self, Typed};
use crate::store::{Destination, Medium, Replace};

/// A conversion to one destination or several, ready to run.
pub(super) struct Job {
    pub(super) targets: Vec<Target>,
    /// The tensors that the targets have forms of, if their losses are to be measured.
    pub(super) originals: Vec<Original>,
    pub(super) inputs: Inputs,
    pub(super) running: Running,
    /// The files that an overlay or a new generation refers to.
    pub(super) earlier: Vec<Source>,
}

pub(super) struct Target {
    pub(super) destination: Destination,
    pub(super) outputs: Vec<Output>,
    /// With its types, before it was fitted to the format.
    pub(super) typed: Model,
    /// A digest of the choices that shape the tensors' bytes without showing in a header.
    pub(super) choices: String,
    pub(super) forecast: Report,
    /// A job has at most one such target, its last.
    pub(super) is_projector: bool,
}

impl Job {
    pub(super) fn new(recipe: Recipe) -> Result<Self> {
        let (edited, projector) = recipe.edits.apply(&recipe.source)?;
        let (typed, originals) = recipe.types.assign(edited, recipe.running.measure_error)?;
        let (mut targets, mut faults) = (Vec::new(), Vec::new());
        for (typed, destination) in typed.into_iter().zip(&recipe.destinations) {
            match typed
                .and_then(|typed| Target::new(typed, destination.clone(), &recipe.write, &recipe))
            {
                Ok(target) => targets.push(target),
                Err(fault) if recipe.destinations.len() > 1 => {
                    faults.push(fault.in_file(destination))
                }
                Err(fault) => faults.push(fault),
            }
        }
        Error::all(faults, "files of the set cannot be made")?;
        if let Some(projector) = projector {
            let target = Target::of_projector(projector, &targets, &recipe)?;
            let notes =
                target.forecast.notes.iter().map(|note| format!("in the projector, {note}"));
            targets[0].forecast.notes.extend(notes);
            targets[0].forecast.projector = Some(target.forecast.clone().into());
            targets.push(target);
        }
        let Recipe { inputs, running, write, .. } = recipe;
        let earlier = write.earlier.map_or(Vec::new(), |earlier| earlier.files);
        Self { targets, originals, inputs, running, earlier }.with_release()
    }

    pub(super) fn of_stream(
        model: &Model,
        format: Format,
        options: &ConvertOptions,
    ) -> Result<Self> {
        let options = options.clone().format(format);
        Self::new(Recipe::resolve(model, vec![Destination::stream()], None, &options)?)
    }

    /// One file of bare bytes.
    pub(super) fn of_parts(
        source: &Model,
        parts: &[Part],
        destination: Destination,
        options: &ConvertOptions,
    ) -> Result<Self> {
        if destination.is_folder() {
            return Err(Error::invalid("this needs a file, not a folder").in_file(destination));
        }
        let (inputs, mut script) = (Inputs::of_source(source, options), Script::default());
        inputs.check_spared(&destination, &[destination.weights_name()])?;
        parts.iter().for_each(|part| script.push(Step::Part(part.clone())));
        let outputs = vec![Output::whole(destination.weights_name(), script)];
        let forecast =
            Report::forecast(format::OF_FOLDERS, Model::new(), Vec::new(), &destination, &outputs);
        let target = Target {
            destination,
            outputs,
            typed: Model::new(),
            choices: String::new(),
            forecast,
            is_projector: false,
        };
        let running = Running { verify: false, ..Running::of(options) };
        Ok(Self {
            targets: vec![target],
            originals: Vec::new(),
            inputs,
            running,
            earlier: Vec::new(),
        })
    }
}

impl Target {
    fn of_projector(projector: Model, others: &[Self], recipe: &Recipe) -> Result<Self> {
        let Projector::Written { destination, dtype, .. } = &recipe.edits.projector else {
            unreachable!("only a projector that is to be written is mapped");
        };
        let place = |it: &Destination, name: &str| resolved(&it.path_of(name));
        let own = place(destination, destination.weights_name());
        if others
            .iter()
            .any(|it| it.outputs.iter().any(|file| place(&it.destination, &file.name) == own))
        {
            return Err(conflict("mmproj", "the projector needs a file of its own"));
        }
        let typed = quant::projector::assign(projector, *dtype, recipe.types.allows_non_finite)?;
        // llama.cpp reads a projector from one file.
        let write = WriteOptions { sharding: Sharding::None, ..recipe.write.clone() };
        Ok(Self { is_projector: true, ..Self::new(typed, destination.clone(), &write, recipe)? })
    }

    fn new(
        typed: Typed,
        destination: Destination,
        write: &WriteOptions,
        recipe: &Recipe,
    ) -> Result<Self> {
        let Typed { model: mut typed, assignments, split } = typed;
        let container = &recipe.container;
        if container.is_for_llama_cpp() {
            known_keys::conform(&mut typed, &recipe.edits.mapping_options.allow_loss)?;
            loadable::check(&mut typed, recipe)?;
        }
        let mut model = match &recipe.previous {
            Some(previous) => next_generation(previous.clone(), typed.clone())?,
            None => typed.clone(),
        };
        if let Some(base) =
            write.earlier.iter().find(|it| it.base_name.is_some()).map(|it| &it.files[0])
        {
            let folder = base.path().map(|path| path.with_file_name(".").canonicalize().ok());
            if folder != Some(destination.folder.canonicalize().ok()) {
                model.notes.push(format!(
                    "the output stores only its differences from {base}, so it needs \
                     that file in the same folder or in a shard store"
                ));
            }
        }
        let model = fit::fit(model, *container, recipe.fit)?;
        let mut destination = destination.with_weights_name(weights_name(&model));
        let sharding = split.map_or(write.sharding.clone(), Sharding::ByCount);
        let write = WriteOptions { sharding, ..write.clone() };

        let beside = model.side_files.iter().filter(|file| !container.holds_side_file(&file.name));
        let copy = |file: &SideFile| {
            Output::side_file(&file.name, Script::of(Step::Part(file.data.clone())))
        };
        let mut outputs = Vec::from_iter(beside.map(copy));
        if in_place::is_of_split(recipe) {
            let first;
            (destination, first) = in_place::first_part(&model, &destination, recipe)?;
            outputs.push(first);
        } else {
            outputs.extend(container.files(&model, &write, destination.weights_name())?);
        }
        check_outputs(&destination, &outputs, recipe)?;

        let forms = Vec::from_iter(assignments.iter().map(|assignment| &assignment.forms));
        let scales = Vec::from_iter(recipe.edits.adapters.iter().map(|adapter| adapter.scale));
        let choices =
            (forms, scales, recipe.edits.mapping, &write.sharding, write.alignment, write.compress);
        let choices =
            DigestAlgorithm::SHA256.of(format!("{choices:?}").as_bytes()).hex().to_owned();
        let fallbacks =
            assignments.into_iter().flat_map(|assignment| assignment.fallbacks).collect();
        let forecast =
            Report::forecast(container.format(), model, fallbacks, &destination, &outputs);
        Ok(Self { destination, outputs, typed, choices, forecast, is_projector: false })
    }
}

/// `path` without links or `..`, although it may not exist yet.
fn resolved(path: &Path) -> PathBuf {
    let absolute = std::path::absolute(path).unwrap_or_else(|_| path.into());
    absolute.components().fold(PathBuf::new(), |mut all, step| {
        if step == Component::ParentDir {
            all.pop();
        } else {
            all.push(step);
        }
        all.canonicalize().unwrap_or(all)
    })
}

fn check_outputs(destination: &Destination, outputs: &[Output], recipe: &Recipe) -> Result<()> {
    limits::SHARDS.check(outputs.iter().filter(|output| output.is_shard).count() as u64)?;
    if destination.medium == Medium::Stream && outputs.len() > 1 {
        return Err(conflict("max_shard_size", "a stream is one file, so it cannot be sharded"));
    }
    let is_there = |name: &&str| destination.path_of(name).exists();
    if destination.is_folder() && [OPTIMIZER_FILE, ADAPTERS_FILE].iter().any(is_there) {
        let error = Error::refused("output.is_checkpoint", "this folder is a training checkpoint");
        return Err(error.in_file(destination).with_hint("write to another folder"));
    }
    let names = Vec::from_iter(outputs.iter().map(|output| output.name.as_str()));
    match recipe.running.publishing.replace {
        Replace::Only(_) if recipe.previous.is_none() && names.len() > 1 => {
            Err(conflict("in_place", "only a single file can be replaced in place"))
        }
        Replace::Only(_) if recipe.previous.is_none() => Ok(()),
        _ => recipe.inputs.check_spared(destination, &names),
    }
}

/// The name under which the library that a folder's side files are for looks for the weights.
fn weights_name(model: &Model) -> &'static str {
    let has = |name, text: &str| {
        model.side_file(name).is_some_and(|file| file.text().is_ok_and(|all| all.contains(text)))
    };
    match () {
        _ if has(SideFile::CONFIG, "\"_diffusers_version\"")
            || has(SideFile::CONFIG, "\"_class_name\"") =>
        {
            "diffusion_pytorch_model.safetensors"
        }
        _ if has(SideFile::CONFIG, "") => "model.safetensors",
        // MLX's.
        _ if has("adapter_config.json", "\"lora_parameters\"") => "adapters.safetensors",
        _ if has("adapter_config.json", "") => "adapter_model.safetensors",
        _ if has("open_clip_config.json", "") => "open_clip_model.safetensors",
        _ if has("params.json", "") => "consolidated.safetensors",
        _ => "model.safetensors",
    }
}

/// `previous` with the tensors, keys and side files of `added` in place of those of their names.
fn next_generation(mut previous: Model, mut added: Model) -> Result<Model> {
    for tensor in previous.take_tensors() {
        previous.push(added.get(tensor.name()).cloned().unwrap_or(tensor))?;
    }
    for tensor in added.take_tensors() {
        if previous.get(tensor.name()).is_none() {
            previous.push(tensor)?;
        }
    }
    previous.metadata.copy_from(&added.metadata, &[]);
    previous.side_files.retain(|file| added.side_file(&file.name).is_none());
    previous.side_files.append(&mut added.side_files);
    previous.notes.append(added.notes);
    previous.provenance.is_ordered |= added.provenance.is_ordered;
    Ok(previous)
}
