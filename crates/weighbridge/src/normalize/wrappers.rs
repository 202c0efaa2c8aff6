//! What wrapping a model for training does to its names: prefixes, nesting and its class.

use std::borrow::Cow;

use serde_json::Value as Json;

use super::{model_type, rewrite};
use crate::error::Result;
use crate::model::{Model, Tensor, abridged};

/// The attributes under which wrappers keep a module: those of `torch.compile`, DDP and DeepSpeed,
/// FSDP, activation checkpointing, Lightning, XLA and TRL. Any module of a model may be wrapped.
const WRAPPERS: [&str; 8] = [
    "_orig_mod",
    "module",
    "_fsdp_wrapped_module",
    "_fpw_module",
    "_checkpoint_wrapped_module",
    "_forward_module",
    "_orig_module",
    "pretrained_model",
];
/// The keys under which trainers save the weights.
const NESTS: &str = "model state state_dict model_state model_state_dict app net network \
                     weights params policy actor";
const HEAD: &str = "lm_head.weight";
/// The starts of the model types whose class ties the head unless the config says otherwise.
const TIED_BY_DEFAULT: [&str; 3] = ["gemma", "gpt2", "smollm3"];

/// How to find the root of one kind of model among a file's names.
struct Layout {
    /// A tensor of the first layer, which every such model has.
    anchor: &'static str,
    embeddings: &'static str,
    /// What may stand between the root and these two, the longest first.
    bodies: &'static [&'static str],
}

const LAYOUTS: [Layout; 4] = [
    Layout {
        anchor: "layers.0.input_layernorm.weight",
        embeddings: "embed_tokens.weight",
        bodies: &[
            "model.language_model.model.",
            "model.language_model.",
            "language_model.model.",
            "model.text_model.",
            "language_model.",
            "text_model.",
            "model.",
            "",
        ],
    },
    Layout { anchor: "h.0.ln_1.weight", embeddings: "wte.weight", bodies: &["transformer.", ""] },
    Layout {
        anchor: "encoder.layer.0.attention.self.query.weight",
        embeddings: "embeddings.word_embeddings.weight",
        bodies: &["bert.", ""],
    },
    Layout { anchor: super::native::ANCHOR, embeddings: "tok_embeddings.weight", bodies: &[""] },
];

/// The name of a tensor of a model or of an adapter, without the wrappers anywhere in it.
pub(crate) fn without_wrappers(name: &str) -> Cow<'_, str> {
    let is_suspect = |word| WRAPPERS.contains(&word) || word == "base_model";
    // Some releases of transformers repeat this one with each save.
    if !name.split('.').any(is_suspect) && !name.contains("language_model.language_model.") {
        return name.into();
    }
    let mut words = Vec::new();
    for word in name.split('.').filter(|word| !WRAPPERS.contains(word)) {
        match (words.last(), word) {
            // peft's two levels.
            (Some(&"base_model"), "model") => drop(words.pop()),
            (Some(&"language_model"), "language_model") => {}
            _ => words.push(word),
        }
    }
    words.join(".").into()
}

/// Whether a tensor belongs to an optimizer, a scheduler or a random generator.
pub(crate) fn is_training_state(name: &str) -> bool {
    const STARTS: [&str; 5] = ["optim", "lr_sched", "scheduler", "exp_avg", "rng_state"];
    name.split('.').any(|word| STARTS.iter().any(|start| word.starts_with(start)))
}

/// As [`without_wrappers`]. peft also keeps each adapted module's own weights a level down.
fn unwrapped(name: &str) -> Cow<'_, str> {
    let levels = [".base_layer", ".original_module", ".token_adapter"];
    levels.iter().fold(without_wrappers(name), |name, level| {
        // In an adapter's own names, the levels tell its pairs apart.
        let is_below = name.contains(level) && !name.contains(".lora_");
        if is_below { name.replace(level, "").into() } else { name }
    })
}

/// The nest and the body that stand before the anchor, if `name` is one.
fn around_anchor(name: &str) -> Option<(&str, &'static str, &'static Layout)> {
    fn before<'a>(name: &'a str, end: &str) -> Option<&'a str> {
        name.strip_suffix(end).filter(|rest| rest.is_empty() || rest.ends_with('.'))
    }
    LAYOUTS.iter().find_map(|layout| {
        let prefix = before(name, layout.anchor)?;
        layout.bodies.iter().find_map(|&body| Some((before(prefix, body)?, body, layout)))
    })
}

fn is_usual(nest: &str) -> bool {
    nest.split_terminator('.').all(|word| NESTS.split(' ').any(|usual| usual == word))
}

/// What the names of the model's own tensors start with, if there is one clear answer.
fn choose_nest(nests: &[String], config: &Json) -> Option<String> {
    // In a model of several parts, or one with its own code, any other word may be a part's name.
    let is_part = |key: &String| key.ends_with("_config") && key != "quantization_config";
    let has_parts = config.as_object().is_some_and(|fields| fields.keys().any(is_part));
    let is_plain = !has_parts && config["auto_map"].is_null();
    match (&Vec::from_iter(nests.iter().filter(|nest| is_usual(nest)))[..], nests) {
        ([only], _) => Some((*only).clone()),
        ([], [only]) if is_plain => Some(only.clone()),
        _ => None,
    }
}

/// Takes the wrappers and the nest out of the names, and the training state out of the model.
pub(super) fn remove(model: &mut Model, config: &mut Json) -> Result<()> {
    // FSDP2 swaps in a subclass, whose name `save_pretrained` records.
    if let Some(Json::String(class)) = config.pointer_mut("/architectures/0") {
        *class = class.trim_start_matches("FSDP").to_owned();
    }
    let (mut nests, mut state, mut is_wrapped) = (Vec::new(), Vec::new(), false);
    for stored in model.tensors().iter().map(Tensor::name) {
        if is_training_state(stored) {
            state.push(stored);
            continue;
        }
        let name = unwrapped(stored);
        is_wrapped |= name != stored;
        // Other models have layers of these names too, under a prefix of their own.
        let is_anchor = |(nest, body, layout): &(&str, &str, &Layout)| match layout.bodies[0] {
            "bert." => model_type(config) == "bert",
            "transformer." => model_type(config) == "gpt2",
            // Such as `gpt_neox.`, which stands where the others have `model.`.
            "model.language_model.model." => !body.is_empty() || is_usual(nest),
            _ => true,
        };
        nests.extend(around_anchor(&name).filter(is_anchor).map(|found| found.0.to_owned()));
    }
    let Some(nest) = choose_nest(&nests, config) else { return Ok(()) };
    if nest.is_empty() && state.is_empty() && !is_wrapped {
        return Ok(());
    }
    if !state.is_empty() {
        let note = format!("left out the training state: {}", abridged(&state, "tensors"));
        model.notes.push(note);
    }
    rewrite(model, |tensor, _| {
        let name = unwrapped(&tensor.name);
        let name = name.strip_prefix(&nest).unwrap_or(&name);
        Ok((!is_training_state(&tensor.name)).then(|| tensor.renamed(name)))
    })
}

/// A saver that keeps one name of each shared tensor may keep the head's. transformers then ties
/// the embeddings to that.
pub(super) fn restore_embeddings(model: &mut Model, config: &Json) -> Result<()> {
    let stated = [config, &config["text_config"]].map(|it| it["tie_word_embeddings"].as_bool());
    let is_tied = match stated {
        [None, None] => TIED_BY_DEFAULT.iter().any(|start| model_type(config).starts_with(start)),
        _ => stated.contains(&Some(true)),
    };
    let head = model.get(HEAD).or_else(|| model.get(&format!("language_model.{HEAD}")));
    let Some(head) = head.filter(|head| is_tied && head.dtype.bits() >= Some(16)).cloned() else {
        return Ok(());
    };
    let is_alike = |tensor: &Tensor| tensor.shape == head.shape && tensor.name != head.name;
    if model.tensors().iter().any(is_alike) {
        return Ok(());
    }
    let mut anchors = model.tensors().iter().filter_map(|tensor| around_anchor(&tensor.name));
    let embeddings = anchors.find(|found| found.0.is_empty());
    let embeddings = embeddings.map(|(_, body, layout)| format!("{body}{}", layout.embeddings));
    let Some(name) = embeddings.filter(|name| model.get(name).is_none()) else { return Ok(()) };
    rewrite(model, |tensor, _| {
        Ok(Some(if tensor.name == head.name { tensor.renamed(&name) } else { tensor.clone() }))
    })
}
