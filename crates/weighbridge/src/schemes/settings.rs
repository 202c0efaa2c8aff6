//! How a checkpoint says that it is quantized: a section of its config, or a file beside it.

use serde_json::{Map, Value};

use crate::error::Result;
use crate::model::{Model, SideFile};

const CONFIG: &str = "config.json";
const SECTIONS: [&str; 2] = ["quantization_config", "compression_config"];
/// Where a section may stand, as JSON pointers.
const LEVELS: [&str; 2] = ["", "/text_config"];
/// Files from before the config had a section, and the method that each implies.
const FILES: [(&str, &str); 3] = [
    ("quantize_config.json", "gptq"),
    ("quant_config.json", "awq"),
    ("hf_quant_config.json", "modelopt"),
];

/// Empty where the checkpoint says nothing, as a lone file does.
#[derive(Default)]
pub(super) struct Settings {
    pub(super) method: Option<String>,
    fields: Map<String, Value>,
}

impl Settings {
    pub(super) fn of(model: &Model) -> Result<Self> {
        let config: Value = model.side_file(CONFIG).map_or(Ok(Value::Null), SideFile::json)?;
        if config["quantization"].get("bits").is_some() {
            return Ok(Self::new(Map::new(), "MLX"));
        }
        let sections = LEVELS.iter().flat_map(|level| SECTIONS.map(|key| format!("{level}/{key}")));
        let mut sections = sections.filter_map(|pointer| config.pointer(&pointer)?.as_object());
        if let Some(fields) = sections.find(|fields| !fields.is_empty()) {
            return Ok(Self::new(fields.clone(), "unnamed quantized"));
        }
        match FILES.iter().find_map(|(name, method)| Some((model.side_file(name)?, method))) {
            Some((file, method)) => Ok(Self::new(file.json()?, method)),
            None => Ok(Self::default()),
        }
    }

    fn new(fields: Map<String, Value>, implied_method: &str) -> Self {
        let method = match fields.get("quant_method").and_then(Value::as_str) {
            Some(method) => method,
            None if fields.contains_key("load_in_8bit") => "bitsandbytes",
            None => implied_method,
        };
        Self { method: Some(method.to_owned()), fields }
    }

    pub(super) fn is(&self, method: &str) -> bool {
        self.method.as_ref().is_some_and(|own| own.eq_ignore_ascii_case(method))
    }

    /// The first of `keys` that is set, or null.
    pub(super) fn get(&self, keys: &[&str]) -> &Value {
        let mut values = keys.iter().filter_map(|key| self.fields.get(*key));
        values.find(|value| !value.is_null()).unwrap_or(&Value::Null)
    }
}

/// Takes the settings out of the side files, so that a loader expects plain weights.
pub(super) fn remove(model: &mut Model) -> Result<()> {
    model.side_files.retain(|file| FILES.iter().all(|(name, _)| file.name != *name));
    let Some(file) = model.side_files.iter_mut().find(|file| file.name == CONFIG) else {
        return Ok(());
    };
    let stored: Value = file.json()?;
    let mut config = stored.clone();
    for pointer in LEVELS {
        if let Some(Value::Object(fields)) = config.pointer_mut(pointer) {
            fields.retain(|key, _| !SECTIONS.contains(&key.as_str()));
        }
    }
    if config != stored {
        // Reading made strings of the bare words that Python writes for these.
        let bare = |text: String, word| text.replace(&format!("\"{word}\""), word);
        let text = ["NaN", "Infinity", "-Infinity"].into_iter().fold(format!("{config:#}\n"), bare);
        *file = SideFile::inline(CONFIG, text);
    }
    Ok(())
}
