//! From the caller's options to what each step is to do. Every conflict is refused here, and so is
//! an option that would have no effect.

use std::path::Path;

use super::edit::Edits;
use super::inputs::Inputs;
use super::sources::Sources;
use super::{ConvertOptions, losses, types};
use crate::error::{Error, Result};
use crate::exec::Workers;
use crate::fit::FitOptions;
use crate::format::{Earlier, Numbered, Sharding, Writable, WriteOptions};
use crate::model::Model;
use crate::quant::mix::Mix;
use crate::quant::{Policy, Types};
use crate::store::{Destination, Medium, Publishing, Replace};

/// What is to be done. Nothing changes it once it is resolved.
pub(super) struct Recipe {
    /// As it was opened. Of several that are merged, the first.
    pub(super) source: Model,
    pub(super) inputs: Inputs,
    pub(super) edits: Edits,
    pub(super) types: Types,
    /// The file that the output continues, whose other tensors and keys it keeps.
    pub(super) previous: Option<Model>,
    pub(super) container: &'static dyn Writable,
    pub(super) fit: FitOptions,
    pub(super) write: WriteOptions,
    /// One for each model that the types give.
    pub(super) destinations: Vec<Destination>,
    pub(super) running: Running,
}

/// How the files are written. None of it changes their bytes.
#[derive(Clone)]
pub(super) struct Running {
    pub(super) publishing: Publishing,
    pub(super) verify: bool,
    /// If a release is asked for, the destination as it was named, with the placeholders of a set.
    pub(super) release: Option<Destination>,
    /// The mix of each output, where no key will name it: a size, or one for MLX or vLLM.
    pub(super) unnamed_mixes: Vec<Mix>,
    pub(super) measure_error: bool,
    pub(super) workers: Workers,
}

impl Recipe {
    /// A `set` is the pattern of the destinations, and a mix for each in place of that of `options`.
    pub(super) fn resolve(
        model: &Model,
        mut destinations: Vec<Destination>,
        set: Option<(&Destination, &[Mix])>,
        options: &ConvertOptions,
    ) -> Result<Self> {
        let (output, mixes) = set.map_or((&destinations[0], None), |set| (set.0, Some(set.1)));
        let container = destinations[0].container(options.format)?;
        destinations.iter().try_for_each(|destination| check_destination(destination, options))?;
        let is_folder = destinations[0].is_folder();
        let release = options.release.then(|| output.clone());
        let sources = Sources::of(model, options)?;
        let edits = Edits::resolve(&sources, container, output, options, mixes.is_some())?;
        let first_mix = mixes.and_then(<[Mix]>::first).copied();
        if options.merge.is_some() && container.is_ternary() {
            return Err(
                conflict("format", "a merge is not ternary").with_hint("write floats first")
            );
        }
        let for_types = edits.amendments.for_types(options, first_mix);
        let types =
            types::resolve(&sources.model, &edits, (container, is_folder), mixes, &for_types)?;
        let sharding = sharding(&sources.selected, &mut destinations, options)?;
        let keeps_split = options.quant.as_ref().is_some_and(|quant| quant.keep_split);
        let fit = FitOptions {
            is_folder,
            may_shard: sharding != Sharding::None
                || (keeps_split && model.provenance.sources.len() > 1),
            wrap: options.wrap,
            no_envelope: options.no_envelope,
        };
        if options.compress && !container.compresses() {
            return Err(not_for(container, "compress"));
        }
        let mut running = Running { release, ..Running::of(options) };
        running.measure_error |= mixes.is_some();
        running.unnamed_mixes = match &types.policy {
            Policy::Runtimes(runtimes) => {
                mixes.map_or(vec![runtimes.settings.mix], <[Mix]>::to_vec)
            }
            Policy::Mixes { mixes, .. } if mixes.iter().any(|it| it.budget().is_some()) => {
                mixes.clone()
            }
            _ => Vec::new(),
        };
        let (earlier, previous) = earlier(container, &destinations[0], &edits, options)?;
        if let Some(replaced) = previous.as_ref().or(options.in_place.then_some(model)) {
            running.publishing.replace = Replace::Only(only_file(replaced, container, options)?);
        }
        let write = WriteOptions {
            alignment: options.align,
            compress: options.compress,
            earlier,
            sharding,
        };
        let inputs = Inputs::of(sources, &edits, options)?;
        losses::check_names(&options.allow_loss, &inputs.models)?;
        Ok(Self {
            source: model.clone(),
            inputs,
            edits,
            types,
            previous,
            container,
            fit,
            write,
            destinations,
            running,
        })
    }
}

impl Running {
    pub(super) fn of(options: &ConvertOptions) -> Self {
        let replace = if options.force { Replace::Anything } else { Replace::Nothing };
        Self {
            publishing: Publishing { replace, sync: !options.skip_sync, resume: options.resume },
            verify: options.verify,
            release: None,
            unnamed_mixes: Vec::new(),
            measure_error: options.measure_error,
            workers: options.workers.clone(),
        }
    }
}

pub(super) fn conflict(option: &'static str, reason: impl Into<String>) -> Error {
    Error::invalid(reason).with_rule("convert.options").about_option(option)
}

pub(super) fn not_for(container: &dyn Writable, option: &'static str) -> Error {
    conflict(option, format!("{} has no use for it", container.format()))
}

/// Refuses what the destination's medium cannot do.
fn check_destination(destination: &Destination, options: &ConvertOptions) -> Result<()> {
    let is_stream = destination.medium == Medium::Stream;
    let is_one_file = destination.medium == Medium::Disk
        && !destination.is_folder()
        && options.max_shard_size.is_none();
    let (option, reason) = match () {
        _ if is_stream && options.verify => ("verify", "a stream cannot be read back"),
        _ if is_stream && options.resume => ("resume", "a stream keeps nothing to resume from"),
        _ if options.append && !is_one_file => ("append", "it adds to one existing file on a disk"),
        _ if options.in_place && !is_one_file => {
            ("in_place", "only a single file can be replaced in place")
        }
        _ => return Ok(()),
    };
    Err(conflict(option, reason))
}

/// A destination that is named as one of several shards stands for all of them, divided as the
/// source is. A whole model under such a name would not open.
fn sharding(
    model: &Model,
    destinations: &mut [Destination],
    options: &ConvertOptions,
) -> Result<Sharding> {
    let keeps_split = options.quant.as_ref().is_some_and(|quant| quant.keep_split);
    if keeps_split && options.max_shard_size.is_some() {
        return Err(conflict("keep_split", "the shards cannot also be divided by size"));
    }
    let mut sharding = options.max_shard_size.map_or(Sharding::None, Sharding::BySize);
    for destination in destinations.iter_mut().filter(|_| !options.in_place) {
        let name = destination.weights_name().to_owned();
        let Some(set) = Numbered::parse(&name).filter(|set| set.count > 1) else { continue };
        let files = model.provenance.sources.len();
        if set.count != files || options.max_shard_size.is_some() {
            let message = format!("this name says that the file is one of {} shards", set.count);
            return Err(Error::invalid(message)
                .with_rule("output.shard_name")
                .in_file(&*destination)
                .with_hint(format!("name the model instead, as {}", set.single())));
        }
        let mut counts = vec![0; files];
        model.tensors().iter().for_each(|tensor| counts[model.file_of(tensor).unwrap_or(0)] += 1);
        *destination = Destination::new(&destination.path_of(&set.single()))?;
        sharding = Sharding::ByCount(counts);
    }
    Ok(sharding)
}

/// What an overlay or a new generation builds on, and for the latter the model that is there.
fn earlier(
    container: &dyn Writable,
    destination: &Destination,
    edits: &Edits,
    options: &ConvertOptions,
) -> Result<(Option<Earlier>, Option<Model>)> {
    let files = |model: &Model, option| {
        container.files_to_build_on(model).unwrap_or_else(|| Err(not_for(container, option)))
    };
    let is_adapter = edits.mapping.is_of_adapter();
    match options.base.as_ref().filter(|_| !is_adapter) {
        Some(_) if options.append => {
            Err(conflict("append", "a file is an overlay or a new generation, not both"))
        }
        Some(base) => {
            let files = files(base, "base")?;
            let base_name = Some(base_name(&files[0].to_string(), destination));
            Ok((Some(Earlier { files, base_name }), None))
        }
        None if options.append => {
            container
                .files_to_build_on(&Model::new())
                .ok_or_else(|| not_for(container, "append"))
                .map(drop)?;
            let previous = crate::open::open(destination.path_of(destination.weights_name()))?;
            Ok((
                Some(Earlier { files: files(&previous, "append")?, base_name: None }),
                Some(previous),
            ))
        }
        None => Ok((None, None)),
    }
}

/// A name by which readers find the base: the specification's `OUT-NAME.zt`, or else `NAME.zt`.
fn base_name(base: &str, destination: &Destination) -> String {
    let stem =
        |name: &str| Path::new(name).file_stem().unwrap_or_default().to_string_lossy().into_owned();
    let (base, prefix) = (stem(base), stem(destination.weights_name()) + "-");
    base.strip_prefix(&prefix).unwrap_or(&base).to_owned()
}

/// The file of `model` that the output replaces, unless the output would hold less than it does.
fn only_file(
    model: &Model,
    container: &dyn Writable,
    options: &ConvertOptions,
) -> Result<crate::io::Source> {
    let provenance = &model.provenance;
    let is_gguf = container.is_for_llama_cpp() && model.format() == Some(container.format());
    let error = match &provenance.sources[..] {
        _ if provenance.has_ignored_envelope => {
            Error::refused("envelope.ignored", "the file would lose the envelope that was ignored")
        }
        [root, ..] if options.append => return Ok(root.clone()),
        // Only its first part has keys: see `plan::in_place`.
        [first, ..] if is_gguf && provenance.index.is_none() => {
            return Ok(first.clone());
        }
        [only] if provenance.index.is_none() => return Ok(only.clone()),
        _ => Error::invalid("only a single file can be replaced in place"),
    };
    Err(error.with_hint("write a changed copy instead"))
}
