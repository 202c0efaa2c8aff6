//! A GGUF adapter as the folder that peft loads.
//!
//! peft passes over a tensor whose name is no module's, so each name is checked against the base.

use serde_json::{Map, Value as Json, json};

use super::{CONFIG, PREFIX};
use crate::error::{Error, Result};
use crate::lora::adapter::Adapter;
use crate::lora::base::{Base, places_of, unwrapped};
use crate::lora::loading::Loading;
use crate::lora::suffixed;
use crate::model::{Metadata, Model, SideFile};
use crate::{arch, families, normalize, schemes};

/// `base` is the model that the adapter is for, as a checkpoint or a GGUF.
pub(crate) fn to_peft(mut model: Model, base: Option<&Model>) -> Result<Model> {
    let base = base.cloned().ok_or_else(|| {
        Error::invalid("a PEFT adapter's names and row order depend on its base")
            .with_rule("lora.base")
            .with_option("to name it", "base", "MODEL")
    })?;
    let base = schemes::decoded(normalize::checkpoint(base)?)?;
    let base = match arch::is_mapped(&base) {
        true => families::from_gguf(base, &arch::Options::default())?,
        false => base,
    };
    let base = Base::new(&base)?;
    let (places, loading) = (base.known_places()?, base.loading()?);
    let adapter: Adapter = base.adopt(suffixed::read_gguf(&model, 1.0)?, &mut model.notes)?;
    let stated_alpha = suffixed::stated_alpha(&model)?.filter(|&alpha| alpha != 0.0);

    let (mut tensors, mut ranks, mut fan_in_fan_out) = (Vec::new(), Vec::new(), false);
    for mut update in adapter.updates {
        let (module, shape) =
            (module_of(&update.target, &base, &loading)?, base.tensor(&update.target)?.shape);
        if shape != update.shape() {
            return Err(update.misfit(&shape));
        }
        let place = places_of(places, &update.target);
        let is_transposed = place.is_some_and(|(own, _)| own[0].is_transposed());
        fan_in_fan_out |= is_transposed;
        if is_transposed || update.is_embedding {
            update = update.transposed()?;
        }
        let name = |half: &str| match update.is_embedding {
            true => format!("{PREFIX}{module}.lora_embedding_{half}"),
            false => format!("{PREFIX}{module}.lora_{half}.weight"),
        };
        tensors.extend([update.right.renamed(&name("A")), update.left.renamed(&name("B"))]);
        ranks.push((module, update.rank()));
    }
    let mut saved_modules = Vec::new();
    for saved in adapter.saved {
        let module = module_of(&saved.target, &base, &loading)?;
        tensors.push(saved.tensor.renamed(&format!("{PREFIX}{module}.weight")));
        saved_modules.push(module);
    }

    let rank = ranks.first().ok_or_else(Adapter::empty)?.1;
    let others = ranks.iter().filter(|row| row.1 != rank);
    let others = Map::from_iter(others.map(|(module, rank)| (module.clone(), Json::from(*rank))));
    let config = json!({
        "peft_type": "LORA",
        "inference_mode": true,
        "r": rank,
        "rank_pattern": others,
        // Without an alpha, llama.cpp gives every pair the scale 1.
        "lora_alpha": stated_alpha.map_or(json!(rank), |alpha| json!(alpha)),
        "alpha_pattern": if stated_alpha.is_some() { Map::new() } else { others.clone() },
        "fan_in_fan_out": fan_in_fan_out,
        "target_modules": Vec::from_iter(ranks.iter().map(|row| &row.0)),
        "modules_to_save": Some(saved_modules).filter(|modules| !modules.is_empty()),
    });
    (model.metadata, model.side_files) =
        (Metadata::new(), vec![SideFile::of_json(CONFIG, &config)]);
    model.metadata.set("format", "pt");
    model.take_tensors();
    model.extend(tensors.into_iter().map(Ok))?;
    Ok(model)
}

/// The path of the module that has the weight `name`, once transformers has loaded `base`.
fn module_of(name: &str, base: &Base, loading: &Loading) -> Result<String> {
    // transformers keeps experts and their router as bare parameters.
    let is_bare = |module: &&str| {
        module.contains(".experts") || module.ends_with(".gate") || module.ends_with(".router")
    };
    let module = loading
        .loaded_name(name)
        .and_then(|name| name.strip_suffix(".weight"))
        .filter(|module| !is_bare(module))
        .ok_or_else(|| {
            Error::refused("lora.target", "a PEFT adapter changes only the weights of modules")
                .with_option("to merge it into its base instead", "lora", "ADAPTER")
                .in_tensor(name)
        })?;
    let (config, bare) = (base.model.config()?.unwrap_or_default(), unwrapped(module));
    let has_no_body = !base.vocabulary.has_head() || base.known_places()?.has_encoder_stack();
    // Checkpoints may name the body otherwise than the loaded model does, or not at all.
    let body = match &config["model_type"] {
        _ if base.vocabulary.is_head(name) => "",
        _ if module.contains("language_model.") => "model.language_model.",
        _ if module != bare || has_no_body => return Ok(module.to_owned()),
        model_type if model_type == "gpt2" => "transformer.",
        _ => "model.",
    };
    Ok(format!("{body}{bare}"))
}
