//! A model's `config.json` as transformers would see it: its family's defaults filled in, a
//! wrapper's text model lifted out, and settings under their usual names.

use serde_json::Value as Json;

use super::dim::Dim;
use super::drafts;
use super::family::Family;
use super::table::FAMILIES;
use crate::error::{Error, ErrorKind, Result};
use crate::model::Model;
pub(super) use crate::model::{Settings, bad_setting};
use crate::tokenizer::Target;

pub(super) const FILE: &str = "config.json";
pub(super) const FULL: &str = "full_attention";
/// Wrappers, and the text model that each has if its config names none.
const TEXT_MODELS: [(&str, &str); 6] = [
    ("gemma3", "gemma3_text"),
    ("gemma4", "gemma4_text"),
    ("gemma4_unified", "gemma4_unified_text"),
    ("mistral3", "mistral"),
    ("qwen3_5", "qwen3_5_text"),
    ("qwen3_5_moe", "qwen3_5_moe_text"),
];

pub(super) struct Config {
    pub family: &'static Family,
    pub settings: Settings,
    /// The class of the multimodal model whose text model this is.
    pub wrapper: Option<String>,
    /// How many layers for multi-token prediction the tensors hold.
    pub drafts: u64,
}

impl Config {
    pub(super) fn read(model: &Model) -> Result<Self> {
        let Some(mut json) = model.config()? else {
            return Err(Error::new(ErrorKind::NotFound, "the model has no config.json")
                .with_rule("arch.config")
                .with_hint("convert the whole folder"));
        };
        whole_numbers_to_integers(&mut json);
        let settings = serde_json::from_value(json)
            .map_err(|_| Error::malformed("arch.config", "this is no JSON object").in_file(FILE))?;
        let mut config = Self::of_settings(settings)?;
        config.drafts = drafts::count(model, &config)?;
        Ok(config)
    }

    fn of_settings(outer: Settings) -> Result<Self> {
        let class = outer.get("architectures").and_then(|list| list.get(0)?.as_str());
        let named = class.or(outer.text("model_type")).unwrap_or("(unnamed)").to_owned();
        let text = ["text_config", "llm_config"].iter().find_map(|name| outer.object(name));
        let by_class = FAMILIES.iter().find(|family| family.classes.contains(&&*named));
        let by_type = |model_type: Option<&str>| {
            let mut alike = FAMILIES.iter().filter(|family| Some(family.model_type) == model_type);
            let is_wrapped = |family: &&&Family| family.wrapper == outer.text("model_type");
            alike.clone().find(is_wrapped).or_else(|| alike.next())
        };
        let Some(mut text) = text else {
            let family = if class.is_some() { by_class } else { by_type(outer.text("model_type")) };
            return Self::new(family.ok_or_else(|| unknown(&named).in_file(FILE))?, outer, None);
        };
        let implied = TEXT_MODELS.iter().find(|pair| outer.text("model_type") == Some(pair.0));
        let implied = implied.map(|pair| pair.1);
        let family = by_type(text.text("model_type").or(implied)).or(by_class);
        let family = family.ok_or_else(|| unknown(&named).in_file(FILE))?;
        for (name, value) in outer.0 {
            let ties = name == "tie_word_embeddings" && value == true;
            let is_shared = name.ends_with("_token_id") || name == "quantization_config";
            if ties || (is_shared && !value.is_null()) {
                text.set(&name, value);
            }
        }
        text.0.remove("architectures");
        Self::new(family, text, Some(named))
    }

    fn new(family: &'static Family, own: Settings, wrapper: Option<String>) -> Result<Self> {
        let mut settings = family.defaults();
        settings.0.extend(own.0);
        for (usual, spelling) in family.spellings {
            if let Some(value) = settings.get(spelling).cloned() {
                settings.set(usual, value);
            }
        }
        let mut config = Self { family, settings, wrapper, drafts: 0 };
        (family.complete)(&mut config)?;
        config.settings.set("num_key_value_heads", config.key_value_heads()?);
        Ok(config)
    }

    /// What the tokenizer needs to know of this model.
    pub(super) fn tokenizer_target<'a>(&'a self, pre: Option<&'a str>) -> Result<Target<'a>> {
        let (rows, capabilities) = (self.dim(Dim::Vocabulary)?, self.family.tokenizer);
        Ok(Target { rows, config: &self.settings, capabilities, pre_tokenizer: pre })
    }

    pub(super) fn layers(&self) -> Result<u64> {
        self.settings.size("num_hidden_layers")
    }

    /// The layers of the GGUF, those for drafting included.
    pub(super) fn blocks(&self) -> Result<u64> {
        Ok(self.layers()? + drafts::kept(self))
    }

    /// Whether `layer` has full attention and not the `other` kind. Without `layer_types`, every
    /// `period`-th has.
    pub(super) fn attends_fully(&self, layer: u64, other: &str, period: u64) -> Result<bool> {
        let Some(list) = self.settings.get("layer_types") else {
            return Ok((layer + 1).is_multiple_of(period));
        };
        let layers = self.layers()?;
        let list = list.as_array().filter(|list| list.len() as u64 == layers);
        match list.and_then(|list| list.get(layer as usize)?.as_str()) {
            Some(kind) if kind == FULL || kind == other => Ok(kind == FULL),
            _ => {
                let problem =
                    format!("this must name {FULL} or {other} for each of {layers} layers");
                Err(bad_setting("layer_types", problem))
            }
        }
    }

    pub(super) fn key_value_heads(&self) -> Result<u64> {
        self.settings.size_or("num_key_value_heads", self.dim(Dim::Heads)?)
    }

    /// Whether the class is a bare body, such as `Qwen3Model`, which is saved without a head.
    pub(super) fn is_headless(&self) -> bool {
        let class = self.settings.get("architectures").and_then(|list| list.get(0)?.as_str());
        class.is_some_and(|class| class.ends_with("Model") && !class.contains("LMHead"))
    }

    /// The rope's settings in either layout, for the layers with full attention.
    pub(super) fn rope(&self) -> Settings {
        // transformers lets the old key win, but a family's default must not hide the new one.
        let nested = self.settings.object("rope_parameters");
        let mut rope = nested.unwrap_or_default();
        rope = rope.object("full_attention").unwrap_or(rope);
        let scaling = self.settings.object("rope_scaling").unwrap_or_default();
        if rope.0.is_empty() || !self.family.has_default("rope_scaling") {
            if let Some(kind) = scaling.get("type") {
                rope.set("rope_type", kind.clone());
            }
            rope.0.extend(scaling.0);
        }
        for name in ["rope_theta", "partial_rotary_factor"] {
            if let (None, Some(value)) = (rope.get(name), self.settings.get(name)) {
                rope.set(name, value.clone());
            }
        }
        rope
    }

    pub(super) fn rotary_share(&self) -> Result<f64> {
        Ok(self.rope().real("partial_rotary_factor")?.unwrap_or(1.0))
    }
}

/// Some trainers save every number as a float, so that a token's id is `0.0`.
fn whole_numbers_to_integers(json: &mut Json) {
    match json {
        Json::Array(items) => items.iter_mut().for_each(whole_numbers_to_integers),
        Json::Object(fields) => fields.values_mut().for_each(whole_numbers_to_integers),
        _ => {
            if let Some(real) = json.as_f64().filter(|&real| f64::from(real as u32) == real) {
                *json = (real as u32).into();
            }
        }
    }
}

/// The error for an architecture that no family describes.
pub(super) fn unknown(name: &str) -> Error {
    let plain = FAMILIES.iter().filter(|family| family.wrapper.is_none());
    let supported: Vec<_> = plain.map(|family| family.model_type).collect();
    let message =
        format!("architecture '{name}' is not supported; these are: {}", supported.join(", "));
    Error::unsupported("arch.unknown", message)
}
