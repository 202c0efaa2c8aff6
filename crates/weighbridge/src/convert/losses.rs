//! Which names can stand for a loss. A misspelt one would otherwise pass unnoticed.

use serde_json::Value as Json;

use super::recipe::conflict;
use crate::error::{Error, Result};
use crate::families::REGISTRY;
use crate::model::{Metadata, Model};

/// The losses that are named after no field of a config class and after no key.
const NAMES: &str = "adapter add_prefix_space attention_factor audio_frames beta_fast beta_slow \
    byte_fallback chat_template do_lower_case eos_token_id extra_weights ffn_act_fn \
    generation_config layer_numbers loadable lstrip merges modules moe_normalize_expert_weights \
    mrope_section non_finite normalizer pooling_mode post_processor pre_tokenizer resample \
    rope_scaling rope_theta rstrip single_word special_tokens stop_strings ternary tile_order \
    token_type_ids truncate unmatched_patterns unreadable_tensors untested_family vocabulary";

/// Refuses each of `allowed` that no conversion of `models` could lose. One that is merely not
/// needed passes, so that a script can serve many models.
pub(super) fn check_names(allowed: &[String], models: &[Model]) -> Result<()> {
    let is_known = |name: &str| {
        NAMES.split(' ').any(|known| known == name)
            || is_field(name)
            || is_key(name)
            || models.iter().any(|model| states(model, name))
    };
    let refusals = allowed.iter().filter(|name| !is_known(name)).map(|name| {
        conflict("allow_loss", format!("no loss is called '{name}'"))
            .with_hint("run without it: a refusal gives the name to allow")
    });
    Error::all(refusals.collect(), "names of losses are unknown")
}

fn is_field(name: &str) -> bool {
    let families = REGISTRY.families.iter().map(|family| family.components);
    let components = families.chain(REGISTRY.projectors.iter().map(|it| it.components)).flatten();
    let mut fields = components.flat_map(|component| component.fields.iter().copied().flatten());
    REGISTRY.classes.contains(&format!("\"{name}\":"))
        || fields.any(|field| field.names().contains(&name))
}

/// Whether llama.cpp reads this key, for some architecture.
fn is_key(name: &str) -> bool {
    let mut keys = Metadata::new();
    keys.set("general.architecture", name.split('.').next().unwrap_or_default());
    !keys.known_types(name).is_empty()
}

/// Whether the model has this key, or a config with this field.
fn states(model: &Model, name: &str) -> bool {
    fn has(json: &Json, name: &str) -> bool {
        json.as_object().into_iter().flatten().any(|(own, inner)| own == name || has(inner, name))
    }
    let files = model.side_files.iter().chain(&model.provenance.neighbours);
    let mut configs = files.filter(|file| file.name.ends_with("config.json"));
    model.metadata.get(name).is_some()
        || configs.any(|file| file.json().is_ok_and(|json| has(&json, name)))
}
