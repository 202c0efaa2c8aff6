//! The environment variables of `huggingface_hub`, read as it reads them.

use std::env;
use std::path::PathBuf;
use std::time::Duration;

use crate::error::{Error, Result};

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
const DEFAULT_PATIENCE: Duration = Duration::from_secs(30);

pub(super) fn endpoint() -> String {
    text(&["HF_ENDPOINT"]).as_deref().unwrap_or(DEFAULT_ENDPOINT).trim_end_matches('/').to_owned()
}

pub(super) fn is_offline() -> bool {
    is_on(&["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"])
}

/// How long the server may stay silent.
pub(super) fn patience() -> Duration {
    let seconds = text(&["HF_HUB_DOWNLOAD_TIMEOUT"]).and_then(|text| text.parse::<u16>().ok());
    seconds
        .filter(|&seconds| seconds > 0)
        .map_or(DEFAULT_PATIENCE, |s| Duration::from_secs(s.into()))
}

pub(super) fn cache() -> Result<PathBuf> {
    path(&["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"])
        .or_else(|| Some(home()?.join("hub")))
        .ok_or_else(|| {
            Error::invalid("there is no home folder for the Hub's cache").with_hint("set HF_HOME")
        })
}

pub(super) fn token() -> Option<String> {
    if is_on(&["HF_HUB_DISABLE_IMPLICIT_TOKEN"]) {
        return None;
    }
    let saved = || {
        let file = path(&["HF_TOKEN_PATH"]).or_else(|| Some(home()?.join("token")))?;
        Some(std::fs::read_to_string(file).ok()?.trim().to_owned())
    };
    text(&["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"]).or_else(saved).filter(|token| !token.is_empty())
}

fn home() -> Option<PathBuf> {
    let caches = || path(&["XDG_CACHE_HOME"]).or_else(|| Some(env::home_dir()?.join(".cache")));
    path(&["HF_HOME"]).or_else(|| Some(caches()?.join("huggingface")))
}

/// The first of `names` that is set and not blank.
fn text(names: &[&str]) -> Option<String> {
    let values = names.iter().filter_map(|name| env::var(name).ok());
    values.map(|value| value.trim().to_owned()).find(|value| !value.is_empty())
}

fn path(names: &[&str]) -> Option<PathBuf> {
    let path = PathBuf::from(names.iter().filter_map(env::var_os).find(|value| !value.is_empty())?);
    match path.strip_prefix("~") {
        Ok(rest) => Some(env::home_dir()?.join(rest)),
        Err(_) => Some(path),
    }
}

fn is_on(names: &[&str]) -> bool {
    text(names).is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()))
}
