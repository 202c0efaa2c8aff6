//! From a multimodal model's towers to the projector file that llama.cpp's `mtmd` reads.

use super::checkpoint::Checkpoint;
use super::config::Config;
use super::configured::{Configured, locate, own_object};
use super::description;
use super::export::{QUANTIZATION_VERSION, place, replace};
use super::family::Registry;
use super::keys::ARCHITECTURE;
use super::mapping::{Options, read_config};
use crate::error::{Error, Result};
use crate::model::{Losses, Metadata, Model, Settings, Tensor};

/// `general.architecture` of every projector.
pub(super) const CLIP: &str = "clip";
/// The later overrules the earlier.
const PROCESSOR_FILES: [&str; 2] = ["preprocessor_config.json", "processor_config.json"];

pub(super) fn is_file(name: &str) -> bool {
    PROCESSOR_FILES.contains(&name)
}

/// The projector that `towers`, which are tensors of `model`, make up.
pub(super) fn map(
    registry: &'static Registry,
    model: &Model,
    text: &Config,
    towers: Vec<&Tensor>,
    options: &Options,
) -> Result<Model> {
    let (parts, mut losses) = (configure(registry, model, text)?, Losses::default());
    let locate = |name: &str| {
        let roots = ["thinker.", "model."];
        locate(&parts, roots.iter().fold(name, |name, it| name.strip_prefix(it).unwrap_or(name)))
    };
    let (checkpoints, _) = Checkpoint::divide(towers, &parts, locate, &mut losses.notes)?;
    let mut placed = place(model, checkpoints, CLIP, |_| false, &mut losses)?;

    let mut metadata = Metadata::new();
    metadata.set(ARCHITECTURE, CLIP);
    metadata.set("general.type", "mmproj");
    // This holds the key's place until the types are assigned.
    metadata.set("general.file_type", 0_u32);
    for part in &parts {
        placed.tensors.extend(part.write_keys(CLIP, false, &mut metadata, &mut losses)?);
    }
    metadata.copy_from(&placed.keys, &[]);
    metadata.set("general.quantization_version", QUANTIZATION_VERSION);
    // What is amiss with the model card has been said for the text model.
    let (unnamed, said) = (parts[0].component.model_type, &mut Losses::default());
    let metadata = description::added(&metadata, model, &placed.tensors, unnamed, said)?;

    let mut projector = Model::new();
    projector.provenance = model.provenance.clone();
    projector.notes = losses.settle(&options.allow_loss)?;
    replace(projector, placed.tensors, metadata, Vec::new())
}

/// The components that the config has, each with the others' settings too.
fn configure(registry: &'static Registry, model: &Model, text: &Config) -> Result<Vec<Configured>> {
    let outer = read_config(model)?;
    let model_type = outer.text("model_type").unwrap_or("(unnamed)");
    let found = registry.projectors.iter().find(|projector| {
        projector.components[0].model_type == model_type && (projector.applies)(&outer)
    });
    let Some(projector) = found else {
        let message = format!("the towers of this {model_type} model are not supported");
        return Err(Error::unsupported("arch.projector", message));
    };
    let mut shared = Settings::default();
    share(&mut shared, "text_config", &text.settings);
    for name in PROCESSOR_FILES {
        let file = Settings::read(model, name)?;
        let nested = ["feature_extractor", "media_proc_cfg", "image_processor"];
        for settings in
            [file.clone()].into_iter().chain(nested.iter().flat_map(|it| file.object(it)))
        {
            share(&mut shared, "processor", &settings);
        }
    }
    let mut parts = Vec::new();
    for (index, component) in projector.components.iter().enumerate() {
        let object = component.config.first().filter(|_| index > 0);
        if object.is_some() && own_object(component, &outer).is_none() {
            continue;
        }
        let mut part = Configured::new(registry, component, &outer)?;
        part.config.settings.0.extend(shared.0.clone());
        part.complete(model)?;
        let name = object.and_then(|path| path.rsplit('.').next()).unwrap_or("outer");
        share(&mut shared, name, &part.config.settings);
        parts.push(part);
    }
    parts.iter_mut().for_each(|part| part.config.settings.0.extend(shared.0.clone()));
    Ok(parts)
}

/// Adds the settings that are `own`, each as `NAME.SETTING`.
fn share(shared: &mut Settings, name: &str, own: &Settings) {
    for (setting, value) in own.0.iter().filter(|(setting, _)| !setting.contains('.')) {
        shared.set(&format!("{name}.{setting}"), value.clone());
    }
}
