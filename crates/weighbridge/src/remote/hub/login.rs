//! Renewing the token of a browser login, which `hf auth login` saves with an expiry.

use std::fs;
use std::io::Write;
use std::path::Path;

use serde::Deserialize;
use ureq::http::{Method, Uri};

use super::cache;
use crate::error::Result;
use crate::remote::{Http, encoded, ini, variable};

/// The public client that such a token was issued to, and that alone may renew it.
const CLIENT_ID: &str = "26be6b09-91c5-47da-9861-d2d2bb7a7e36";
/// As in `huggingface_hub`. The token then outlasts a long job.
const RENEWAL_SECONDS: i64 = 24 * 3600;

#[derive(Deserialize)]
struct Grant {
    access_token: String,
    refresh_token: Option<String>,
    expires_in: i64,
}

/// A fresh token in place of `token`, which `file` holds, if that expires soon. Where renewing
/// fails, the old token is tried, and the Hub says whether it has expired.
pub(super) fn renewed(
    (token, file): (&str, &Path),
    (http, endpoint): (&Http, &str),
    waiting: &dyn Fn() -> Result<()>,
) -> Option<String> {
    let (path, now) = (file.with_file_name("stored_tokens"), jiff::Timestamp::now().as_second());
    let due = |text: &str| {
        let mut logins = ini::sections(text).into_values();
        let mut login = logins.find(|login| login.get("hf_token").is_some_and(|t| t == token))?;
        let (refresh, expiry) = (login.remove("refresh_token")?, login.remove("expires_at")?);
        (expiry.parse::<i64>().ok()? < now + RENEWAL_SECONDS).then_some((refresh, expiry))
    };
    due(&ini::read(&path))?;
    // A refresh token may work only once, and another process may be using it.
    let _lock = cache::lock(&file.with_file_name("stored_tokens.lock"), waiting).ok()?;
    let text = ini::read(&path);
    let Some((refresh, expiry)) = due(&text) else {
        return Some(ini::read(file).trim().to_owned());
    };
    let client = variable(&["HF_DEVICE_CODE_OAUTH_CLIENT_ID"]).unwrap_or(CLIENT_ID.into());
    let (secret, client) = (encoded(&refresh), encoded(&client));
    let form = format!("grant_type=refresh_token&refresh_token={secret}&client_id={client}");
    let uri: Uri = format!("{endpoint}/oauth/token").parse().ok()?;
    let headers = [("content-type", "application/x-www-form-urlencoded")];
    let reply = http.send(&Method::POST, &uri, &headers, Some(form.as_bytes())).ok()?;
    let grant: Grant = serde_json::from_slice(&reply.into_body().read_to_vec().ok()?).ok()?;
    let rotated = grant.refresh_token.as_deref().unwrap_or(&refresh);
    if !grant.access_token.bytes().chain(rotated.bytes()).all(|byte| byte.is_ascii_graphic()) {
        return None;
    }
    let later = now.saturating_add(grant.expires_in).to_string();
    let changes = [(token, &*grant.access_token), (&refresh, rotated), (&expiry, &later)];
    let line = |value| format!("= {value}");
    let text = changes.iter().fold(text, |text, (old, new)| text.replace(&line(old), &line(new)));
    // The token serves this run even if it cannot be saved.
    let _ = save(&path, &text).and_then(|()| save(file, &grant.access_token));
    Some(grant.access_token)
}

/// Replaces a file by one that only its owner can read.
fn save(path: &Path, text: &str) -> std::io::Result<()> {
    let path = fs::canonicalize(path)?;
    let mut draft = tempfile::NamedTempFile::new_in(path.with_file_name(""))?;
    draft.write_all(text.as_bytes())?;
    Ok(draft.persist(path).map(drop)?)
}
