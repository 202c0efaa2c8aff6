//! Hugging Face checkpoints to the GGUF that llama.cpp runs, and back.
//!
//! Each architecture is one [`family::Family`] in [`table`]. Both directions are lazy, and neither
//! guesses: a tensor without a place, a missing one or a shape that contradicts the settings is an
//! error, and a setting that cannot cross is refused by name.

mod changes;
mod checkpoint;
mod compare;
mod config;
mod description;
mod dim;
mod drafts;
mod export;
mod family;
mod heads;
mod import;
mod keys;
mod places;
mod pooling;
mod rope;
mod row;
mod slots;
mod table;
#[cfg(test)]
mod tests;
mod window;

use std::fs;
use std::path::Path;

pub(crate) use self::changes::{are_aliases, are_equal};
pub(crate) use self::compare::compare;
use self::config::Config;
use self::keys::{KeyReader, KeyWriter};
pub(crate) use self::places::{Place, Places};
pub(crate) use self::slots::EMBEDDINGS;
use crate::error::{Error, Result};
use crate::io::Source;
use crate::model::{Losses, Metadata, Model, SideFile, Tensor, Type, abridged, json_file};
use crate::tokenizer;
pub(crate) use crate::tokenizer::is_file as is_tokenizer_file;

const ARCHITECTURE: &str = "general.architecture";
const QUANTIZATION_VERSION: u32 = 2;

#[derive(Clone, Debug, Default)]
pub(crate) struct Options {
    /// Settings that may be dropped.
    pub allow_loss: Vec<String>,
    /// `tokenizer.ggml.pre`, in place of the name that the tokenizer's structure gives.
    pub pre_tokenizer: Option<String>,
}

/// Whether `model` is a Hugging Face checkpoint, of a known architecture or not.
pub(crate) fn has_config(model: &Model) -> bool {
    model.side_file(config::FILE).is_some()
}

/// Whether `model` has llama.cpp's names and keys, of a known architecture or not.
pub(crate) fn is_mapped(model: &Model) -> bool {
    model.metadata.get(ARCHITECTURE).is_some() && model.get(slots::EMBEDDINGS).is_some()
}

/// Gives `model` the tokenizer files of `folder`, in place of its own.
pub(crate) fn replace_tokenizer(model: &mut Model, folder: &Path) -> Result<()> {
    let mut files = Vec::new();
    for prefix in ["", "additional_chat_templates/"] {
        let entries = match fs::read_dir(folder.join(prefix)) {
            Err(_) if !prefix.is_empty() => continue,
            entries => entries.map_err(|error| Error::from(error).in_file(folder.display()))?,
        };
        for entry in entries {
            let entry = entry?;
            let name = format!("{prefix}{}", entry.file_name().to_string_lossy());
            if tokenizer::is_file(&name) && entry.path().is_file() {
                files.push(SideFile::of_source(&name, &Source::open(&entry.path())?));
            }
        }
    }
    if files.is_empty() {
        return Err(tokenizer::missing().in_file(folder.display()));
    }
    files.sort_by(|a, b| a.name.cmp(&b.name));
    model.side_files.retain(|file| !tokenizer::is_file(&file.name));
    model.side_files.extend(files);
    Ok(())
}

/// The checkpoint `model` with llama.cpp's names, order, keys and tokenizer. Its tensors have
/// yet to be given their types: see [`Tensor::widened_from`].
pub(crate) fn to_gguf(mut model: Model, options: &Options) -> Result<Model> {
    let config = Config::read(&model)?;
    let mut losses = Losses::default();
    let mut metadata = Metadata::new();
    metadata.set(ARCHITECTURE, config.family.name);
    metadata.set("general.type", "model");

    // First, since only sizes that the weights confirm may size anything else.
    let (weights, _) = export::tensors(&model, &config, &mut losses)?;
    let drops_window = options.allow_loss.iter().any(|name| name == "sliding_window");
    let mut tensors = write_keys(&config, drops_window, &mut metadata, &mut losses)?;
    tensors.extend(weights);
    let keys = &mut KeyWriter { family: config.family, metadata: &mut metadata };
    pooling::write(&model, keys, &mut losses)?;
    // This holds the key's place until the types are assigned.
    metadata.set("general.file_type", 0_u32);
    metadata.set("general.quantization_version", QUANTIZATION_VERSION);
    let target = config.tokenizer_target(options.pre_tokenizer.as_deref())?;
    tokenizer::write(&model, &target, &mut metadata, &mut losses)?;
    let unnamed = config.family.model_type;
    let metadata = description::added(&metadata, &model, &tensors, unnamed, &mut losses)?;
    model.notes.append(losses.settle(&options.allow_loss)?);

    let was_read = |name: &&str| {
        *name == config::FILE
            || tokenizer::is_file(name)
            || pooling::is_file(name)
            || description::is_file(name)
    };
    let files = model.side_files.iter().map(SideFile::name).filter(|name| !was_read(name));
    let keys = model.metadata.iter().map(|(key, _)| key).filter(|&key| key != "format");
    let dropped = dropped_note("GGUF", &Vec::from_iter(keys), &Vec::from_iter(files));
    dropped.into_iter().for_each(|note| model.notes.push(note));
    replace(model, tensors, metadata, Vec::new())
}

/// Writes the keys that the config gives, and returns the tensors that hold RoPE's settings.
fn write_keys(
    config: &Config,
    drops_window: bool,
    metadata: &mut Metadata,
    losses: &mut Losses,
) -> Result<Vec<Tensor>> {
    let keys = &mut KeyWriter { family: config.family, metadata };
    keys::write(config, keys, losses)?;
    let tensors = rope::write(config, keys, losses)?;
    window::write(config, drops_window, keys, losses)?;
    Ok(tensors)
}

/// The mapped `model` as a checkpoint that transformers loads, config and tokenizer included.
pub(crate) fn from_gguf(mut model: Model, options: &Options) -> Result<Model> {
    let architecture = model.metadata.string(ARCHITECTURE).unwrap_or("(unnamed)");
    let keys = KeyReader { architecture, metadata: &model.metadata, asked: &Default::default() };
    let mut config = config_of_gguf(&model, keys)?;
    let (family, embeddings) = (config.family, model.tensor(slots::EMBEDDINGS)?);
    let mut losses = Losses::default();
    let tensors = import::tensors(&model, &mut config)?;
    rope::read(&model, keys, &mut config)?;
    window::read(keys, &mut config)?;
    let mut files = pooling::read(keys, &config)?;
    let mut rebuilt = Metadata::new();
    write_keys(&config, false, &mut rebuilt, &mut Losses::default())?;
    let refusals = keys::unapplied(keys, &rebuilt).into_iter().filter_map(|(key, _)| {
        let error = Error::refused("arch.key", "it may change the model, and no config says it");
        let error = error.at_key(key).with_option("to convert without it", "allow_loss", key);
        (!options.allow_loss.iter().any(|allowed| allowed == key)).then_some(error)
    });
    Error::all(refusals.collect(), "keys would be lost")?;
    let pre_tokenizer = options.pre_tokenizer.as_deref();
    files.extend(tokenizer::read(
        &model.metadata,
        pre_tokenizer,
        &mut config.settings,
        &mut losses.notes,
    )?);
    let dtype = match embeddings.dtype {
        Type::BF16 => "bfloat16",
        Type::F16 => "float16",
        _ => "float32",
    };
    config.settings.set("dtype", dtype);
    let implied =
        [ARCHITECTURE, "general.type", "general.file_type", "general.quantization_version"];
    let is_carried = |key: &&str| {
        keys.asked.borrow().contains(*key)
            || rebuilt.get(key).is_some_and(|ours| model.metadata.get(key) == Some(ours))
            || implied.contains(key)
            || (key.starts_with("tokenizer.") && *key != tokenizer::SUPPRESSED)
    };
    let dropped = model.metadata.iter().map(|(key, _)| key).filter(|key| !is_carried(key));
    let dropped = dropped_note("a checkpoint", &Vec::from_iter(dropped), &[]);
    for (usual, spelling) in family.spellings {
        let value = config.settings.0.shift_remove(*usual);
        config.settings.set(spelling, value);
    }
    files.insert(0, json_file(config::FILE, &config.settings.0));

    model.notes.append(losses.notes);
    dropped.into_iter().for_each(|note| model.notes.push(note));
    let mut metadata = Metadata::new();
    metadata.set("format", "pt");
    replace(model, tensors, metadata, files)
}

/// The settings that the keys of the mapped `model` describe.
fn config_of_gguf(model: &Model, keys: KeyReader) -> Result<Config> {
    let architecture = keys.architecture;
    // Looking for a family's mark applies no key.
    let probe = KeyReader { asked: &Default::default(), ..keys };
    let mut found = None;
    for &family in table::FAMILIES.iter().filter(|family| family.name == architecture) {
        if found.is_none() || (family.has_mark)(probe)? {
            found = Some(family);
        }
    }
    keys::read(found.ok_or_else(|| config::unknown(architecture))?, model, keys)
}

fn replace(
    mut model: Model,
    tensors: Vec<Tensor>,
    metadata: Metadata,
    side_files: Vec<SideFile>,
) -> Result<Model> {
    model.take_tensors();
    model.extend(tensors.into_iter().map(Ok))?;
    (model.metadata, model.side_files) = (metadata, side_files);
    Ok(model)
}

fn dropped_note(target: &str, keys: &[&str], files: &[&str]) -> Option<String> {
    let lists = [(keys, "keys"), (files, "files")].into_iter().filter(|list| !list.0.is_empty());
    let lists: Vec<_> = lists.map(|(names, what)| abridged(names, what)).collect();
    (!lists.is_empty()).then(|| format!("not carried into {target}: {}", lists.join("; ")))
}
