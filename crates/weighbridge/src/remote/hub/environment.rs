//! The environment variables of `huggingface_hub`, read as it reads them.

use std::env;
use std::path::PathBuf;

use regex_lite::{Captures, Regex};

use crate::error::{Error, Result};
use crate::remote::{ini, is_on, variable};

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

/// The token, and the file that holds it unless a variable does.
pub(crate) fn token() -> Option<(String, Option<PathBuf>)> {
    if is_on(&["HF_HUB_DISABLE_IMPLICIT_TOKEN"]) {
        return None;
    }
    let saved = || {
        let file = path(&["HF_TOKEN_PATH"]).or_else(|| Some(home()?.join("token")))?;
        Some((ini::read(&file).trim().to_owned(), Some(file)))
    };
    let given = variable(&["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"]).map(|token| (token, None));
    given.or_else(saved).filter(|(token, _)| !token.is_empty())
}

fn home() -> Option<PathBuf> {
    let caches = || path(&["XDG_CACHE_HOME"]).or_else(|| Some(env::home_dir()?.join(".cache")));
    path(&["HF_HOME"]).or_else(|| Some(caches()?.join("huggingface")))
}

/// With `~`, `$NAME` and `${NAME}` expanded, as in a Dockerfile or a `.env` file no shell has.
fn path(names: &[&str]) -> Option<PathBuf> {
    let value = names.iter().filter_map(env::var_os).find(|value| !value.is_empty())?;
    let pattern = if cfg!(windows) { r"\$(\w+|\{[^}]*\})|%[^%]+%" } else { r"\$(\w+|\{[^}]*\})" };
    let expand = |found: &Captures| {
        env::var(found[0].trim_matches(['$', '{', '}', '%'])).unwrap_or(found[0].to_owned())
    };
    let path = match value.to_str() {
        Some(text) => PathBuf::from(&*Regex::new(pattern).ok()?.replace_all(text, expand)),
        None => value.into(),
    };
    match path.strip_prefix("~") {
        Ok(rest) => Some(env::home_dir()?.join(rest)),
        Err(_) => Some(path),
    }
}
