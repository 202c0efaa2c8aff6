//! What the class in a config's `architectures` says about a model, beside its `model_type`.

use super::family::{Family, Registry};
use crate::model::Settings;

/// How the tasks of the classes that generate text start.
const GENERATING: [&str; 2] = ["CausalLM", "ConditionalGeneration"];

pub(super) fn class_of(config: &Settings) -> Option<&str> {
    config.get("architectures")?.get(0)?.as_str()
}

/// Whether the class names another task than generating text, such as classifying it.
pub(super) fn is_for_another_task(class: &str) -> bool {
    let task = class.split_once("For").map(|halves| halves.1);
    class.contains("Reward")
        || task.is_some_and(|task| !GENERATING.iter().any(|start| task.starts_with(start)))
}

/// transformers chooses a class by `model_type`, whatever a trainer's subclass or wrapper left in
/// `architectures`. A class for another task, or one with its own code, is another model.
pub(super) fn follow_model_type(registry: &Registry, config: &mut Settings) {
    let of_type = |family: &&&Family| {
        config.text("model_type") == Some(family.components[0].model_type)
            && !family.classes.is_empty()
    };
    if let (Some(class), Some(family)) = (class_of(config), registry.families.iter().find(of_type))
        && !registry.families.iter().filter(of_type).any(|family| family.classes.contains(&class))
        && !registry.families.iter().flat_map(|it| it.wrappers).any(|it| it.1 == class)
        && !is_for_another_task(class)
        && config.get("auto_map").is_none()
    {
        config.set("architectures", [family.classes[0]].as_slice());
    }
}

/// Tells by its name whether a model with this config does without a module beside it.
pub(super) fn spare_modules(registry: &Registry, config: &Settings) -> fn(&str) -> bool {
    let is_known = |class: &str| {
        GENERATING.iter().any(|task| class.contains(task))
            || registry.families.iter().any(|family| family.classes.contains(&class))
    };
    match (class_of(config).map(is_known), config.get("auto_map")) {
        // A critic's or a retriever's output comes from such a module.
        (Some(false), _) => |_| false,
        // peft's trained prompt is no spare.
        (Some(true), None) => |module| module != "prompt_encoder",
        // Its own code may use any other module, and a classifier's is called `score`.
        _ => |module| module.ends_with("head"),
    }
}
