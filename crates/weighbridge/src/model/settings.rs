//! A model's JSON files of settings, such as `config.json` and `tokenizer_config.json`.

use serde::de::{Deserialize, DeserializeOwned};
use serde_json::{Map, Value as Json};

use super::{Model, SideFile};
use crate::error::{Error, Result};

/// A JSON object with typed access. A null counts as absent.
#[derive(Clone, Default, serde::Deserialize)]
pub(crate) struct Settings(pub Map<String, Json>);

impl Settings {
    /// The side file `name`, or no settings if there is none.
    pub(crate) fn read(model: &Model, name: &str) -> Result<Self> {
        model.side_file(name).map_or(Ok(Self::default()), |file| file.json())
    }

    pub(crate) fn get(&self, name: &str) -> Option<&Json> {
        self.0.get(name).filter(|value| !value.is_null())
    }

    pub(crate) fn set(&mut self, name: &str, value: impl Into<Json>) {
        self.0.insert(name.to_owned(), value.into());
    }

    pub(crate) fn text(&self, name: &str) -> Option<&str> {
        self.get(name)?.as_str()
    }

    pub(crate) fn flag(&self, name: &str) -> Option<bool> {
        self.get(name)?.as_bool()
    }

    pub(crate) fn object(&self, name: &str) -> Option<Self> {
        self.get(name)?.as_object().cloned().map(Self)
    }

    /// The object at a `path` whose steps are separated by dots.
    pub(crate) fn object_at(&self, path: &str) -> Option<Self> {
        match path.split_once('.') {
            Some((first, rest)) => self.object(first)?.object_at(rest),
            None => self.object(path),
        }
    }

    /// A list whose items all have one type.
    pub(crate) fn list<T: DeserializeOwned>(&self, name: &str) -> Result<Option<Vec<T>>> {
        let list = self.get(name).map(Vec::deserialize).transpose();
        list.map_err(|error| bad_setting(name, error.to_string()))
    }

    pub(crate) fn real(&self, name: &str) -> Result<Option<f64>> {
        let Some(value) = self.get(name) else { return Ok(None) };
        let real = value.as_f64().filter(|&real| (real as f32).is_finite());
        real.map(Some).ok_or_else(|| bad_setting(name, format!("{value} is no finite number")))
    }

    /// A number that must be there.
    pub(crate) fn number(&self, name: &str) -> Result<f64> {
        self.real(name)?.ok_or_else(|| bad_setting(name, "this must be a number"))
    }

    /// A count, which is zero if it is absent.
    pub(crate) fn count_or_zero(&self, name: &str) -> Result<u64> {
        Ok(self.count(name)?.map_or(0, u64::from))
    }

    /// A whole number that fits GGUF's `u32`.
    pub(crate) fn count(&self, name: &str) -> Result<Option<u32>> {
        let Some(real) = self.real(name)? else { return Ok(None) };
        if f64::from(real as u32) != real {
            return Err(bad_setting(name, format!("{real} is no whole number below 2^32")));
        }
        Ok(Some(real as u32))
    }

    /// A count that must be there and above zero.
    pub(crate) fn size(&self, name: &str) -> Result<u64> {
        let size = self.count(name)?.filter(|&size| size > 0);
        size.map(u64::from).ok_or_else(|| bad_setting(name, "this must be a number above zero"))
    }

    /// Whether a flag is true, or a number above zero.
    pub(crate) fn is_on(&self, name: &str) -> bool {
        self.get(name).is_some_and(|value| value == true || value.as_f64().is_some_and(|n| n > 0.0))
    }

    pub(crate) fn size_or(&self, name: &str, otherwise: u64) -> Result<u64> {
        if self.get(name).is_some() { self.size(name) } else { Ok(otherwise) }
    }
}

pub(crate) fn bad_setting(name: &str, problem: impl Into<String>) -> Error {
    let (name, file) = match name.strip_prefix("processor.") {
        Some(name) => (name, "preprocessor_config.json"),
        None => (name.trim_start_matches("outer."), SideFile::CONFIG),
    };
    Error::malformed("arch.config", problem).at_key(name).in_file(file)
}

pub(crate) fn json_file(name: &str, json: &impl serde::Serialize) -> SideFile {
    let text = serde_json::to_string_pretty(json).expect("these values have text for keys");
    SideFile::inline(name, text + "\n")
}
