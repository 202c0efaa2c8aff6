//! The environment variables of `huggingface_hub`, read as it reads them.

use std::env;
use std::path::PathBuf;

use crate::error::{Error, Result};
use crate::remote::{is_on, variable};

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";

pub(crate) fn endpoint() -> String {
    variable(&["HF_ENDPOINT"])
        .as_deref()
        .unwrap_or(DEFAULT_ENDPOINT)
        .trim_end_matches('/')
        .to_owned()
}

pub(crate) fn is_offline() -> bool {
    is_on(&["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"])
}

pub(crate) fn cache() -> Result<PathBuf> {
    path(&["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"])
        .or_else(|| Some(home()?.join("hub")))
        .ok_or_else(|| {
            Error::invalid("there is no home folder for the Hub's cache").with_hint("set HF_HOME")
        })
}

pub(crate) fn token() -> Option<String> {
    if is_on(&["HF_HUB_DISABLE_IMPLICIT_TOKEN"]) {
        return None;
    }
    let saved = || {
        let file = path(&["HF_TOKEN_PATH"]).or_else(|| Some(home()?.join("token")))?;
        Some(std::fs::read_to_string(file).ok()?.trim().to_owned())
    };
    variable(&["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"])
        .or_else(saved)
        .filter(|token| !token.is_empty())
}

fn home() -> Option<PathBuf> {
    let caches = || path(&["XDG_CACHE_HOME"]).or_else(|| Some(env::home_dir()?.join(".cache")));
    path(&["HF_HOME"]).or_else(|| Some(caches()?.join("huggingface")))
}

fn path(names: &[&str]) -> Option<PathBuf> {
    let path = PathBuf::from(names.iter().filter_map(env::var_os).find(|value| !value.is_empty())?);
    match path.strip_prefix("~") {
        Ok(rest) => Some(env::home_dir()?.join(rest)),
        Err(_) => Some(path),
    }
}
