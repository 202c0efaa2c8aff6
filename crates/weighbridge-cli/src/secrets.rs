//! Keeping the logins and queries of typed addresses out of the messages that repeat an argument.

use std::cmp::Reverse;
use std::ffi::OsString;

pub(crate) struct Secrets(Vec<String>);

impl Secrets {
    pub(crate) fn among(arguments: &[OsString]) -> Self {
        let mut secrets = Vec::<String>::new();
        for argument in arguments.iter().map(|argument| argument.to_string_lossy()) {
            let Some((_, rest)) = argument.split_once("://") else { continue };
            let (before, query) = rest.split_at(rest.find('?').unwrap_or(rest.len()));
            let authority = before.split('/').next().unwrap_or_default();
            let login = &authority[..authority.rfind('@').map_or(0, |at| at + 1)];
            secrets.extend([login, query].into_iter().filter(|it| it.len() > 1).map(String::from));
        }
        // One may begin with another.
        secrets.sort_by_key(|secret| Reverse(secret.len()));
        Self(secrets)
    }

    pub(crate) fn removed_from(&self, text: &str) -> String {
        self.0.iter().fold(text.to_owned(), |text, secret| text.replace(secret, ""))
    }
}
