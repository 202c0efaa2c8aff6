//! A model's `config.json` as transformers would see it: its family's defaults filled in, a
//! wrapper's text model lifted out, and settings under their usual names.

use serde_json::{Map, Value as Json};

use super::dim::Dim;
use super::drafts;
use super::family::Family;
use super::table::FAMILIES;
use crate::error::{Error, ErrorKind, Result};
use crate::model::Model;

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

/// A JSON object with typed access. A null counts as absent.
#[derive(Clone, Default, serde::Deserialize)]
pub(super) struct Settings(pub Map<String, Json>);

impl Settings {
    /// The side file `name`, or no settings if there is none.
    pub(super) fn read(model: &Model, name: &str) -> Result<Self> {
        model.side_file(name).map_or(Ok(Self::default()), |file| file.json())
    }

    pub(super) fn get(&self, name: &str) -> Option<&Json> {
        self.0.get(name).filter(|value| !value.is_null())
    }

    pub(super) fn set(&mut self, name: &str, value: impl Into<Json>) {
        self.0.insert(name.to_owned(), value.into());
    }

    pub(super) fn text(&self, name: &str) -> Option<&str> {
        self.get(name)?.as_str()
    }

    pub(super) fn flag(&self, name: &str) -> Option<bool> {
        self.get(name)?.as_bool()
    }

    pub(super) fn object(&self, name: &str) -> Option<Self> {
        self.get(name)?.as_object().cloned().map(Self)
    }

    pub(super) fn real(&self, name: &str) -> Result<Option<f64>> {
        let Some(value) = self.get(name) else { return Ok(None) };
        let real = value.as_f64().filter(|&real| (real as f32).is_finite());
        real.map(Some).ok_or_else(|| bad_setting(name, format!("{value} is no finite number")))
    }

    /// A whole number that fits GGUF's `u32`.
    pub(super) fn count(&self, name: &str) -> Result<Option<u32>> {
        let Some(real) = self.real(name)? else { return Ok(None) };
        if f64::from(real as u32) != real {
            return Err(bad_setting(name, format!("{real} is no whole number below 2^32")));
        }
        Ok(Some(real as u32))
    }

    /// A count that must be there and above zero.
    pub(super) fn size(&self, name: &str) -> Result<u64> {
        let size = self.count(name)?.filter(|&size| size > 0);
        size.map(u64::from).ok_or_else(|| bad_setting(name, "this must be a number above zero"))
    }

    /// Whether a flag is true, or a number above zero.
    pub(super) fn is_on(&self, name: &str) -> bool {
        self.get(name).is_some_and(|value| value == true || value.as_f64().is_some_and(|n| n > 0.0))
    }

    pub(super) fn size_or(&self, name: &str, otherwise: u64) -> Result<u64> {
        if self.get(name).is_some() { self.size(name) } else { Ok(otherwise) }
    }
}

pub(super) fn bad_setting(name: &str, problem: impl Into<String>) -> Error {
    Error::malformed("arch.config", problem).at_key(name).in_file(FILE)
}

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
        let Some(file) = model.side_file(FILE) else {
            return Err(Error::new(ErrorKind::NotFound, "the model has no config.json")
                .with_rule("arch.config")
                .with_hint("convert the whole folder, or keep the tensors' names with --raw"));
        };
        let mut config = Self::of_settings(file.json()?)?;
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

/// The error for an architecture that no family describes.
pub(super) fn unknown(name: &str) -> Error {
    let plain = FAMILIES.iter().filter(|family| family.wrapper.is_none());
    let supported: Vec<_> = plain.map(|family| family.model_type).collect();
    let message =
        format!("architecture '{name}' is not supported; these are: {}", supported.join(", "));
    Error::unsupported("arch.unknown", message)
        .with_hint("--raw converts the tensors under their own names, without mapping them")
}
