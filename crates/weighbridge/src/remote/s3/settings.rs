//! The variables and files that the AWS tools read, in their order of precedence.

use std::collections::HashMap;
use std::path::PathBuf;

use rusty_s3::Credentials;

use crate::error::{Error, Result};
use crate::remote::variable;

/// Keys of a profile whose credentials come from a service or a program.
const INDIRECT: [&str; 4] = ["role_arn", "sso_session", "sso_start_url", "credential_process"];

/// One profile's keys, from both files.
pub(super) struct Profile(HashMap<String, String>);

impl Profile {
    pub(super) fn from_environment() -> Result<Self> {
        let chosen = variable(&["AWS_PROFILE", "AWS_DEFAULT_PROFILE"]);
        let name = chosen.as_deref().unwrap_or("default");
        let text = |name, usual| {
            let usual = || Some(std::env::home_dir()?.join(".aws").join(usual));
            let path = variable(&[name]).map(PathBuf::from).or_else(usual);
            decoded(&path.and_then(|path| std::fs::read(path).ok()).unwrap_or_default())
        };
        let config = text("AWS_CONFIG_FILE", "config");
        let credentials = text("AWS_SHARED_CREDENTIALS_FILE", "credentials");
        let sections = [
            section(&config, name).filter(|_| name == "default"),
            section(&config, &format!("profile {name}")),
            section(&credentials, name),
        ];
        if chosen.is_some() && name != "default" && sections.iter().all(Option::is_none) {
            return Err(Error::invalid(format!("there is no AWS profile '{name}'"))
                .with_rule("s3.credentials")
                .with_hint("check AWS_PROFILE"));
        }
        Ok(Self(sections.into_iter().flatten().flatten().collect()))
    }

    pub(super) fn endpoint(&self) -> Option<String> {
        self.setting(&["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"], "endpoint_url")
    }

    pub(super) fn region(&self) -> String {
        self.setting(&["AWS_REGION", "AWS_DEFAULT_REGION"], "region").unwrap_or("us-east-1".into())
    }

    pub(super) fn credentials(&self) -> Result<Option<Credentials>> {
        let given = ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"];
        let saved = given.map(|name| self.0.get(&name.to_lowercase()).cloned());
        let given = given.map(|name| variable(&[name]));
        let is_given = given[0].is_some() || given[1].is_some();
        let fault = |message: &str| Error::invalid(message).with_rule("s3.credentials");
        if let Some(key) = INDIRECT.iter().find(|key| !is_given && self.0.contains_key(**key)) {
            return Err(fault(&format!("the AWS profile has {key}, which is not supported"))
                .with_hint("run `eval \"$(aws configure export-credentials --format env)\"`"));
        }
        match if is_given { given } else { saved } {
            [Some(key), Some(secret), token] => {
                Ok(Some(Credentials::new_with_token(key, secret, token.unwrap_or_default())))
            }
            [None, None, _] => Ok(None),
            _ => Err(fault("only one of the AWS access key and its secret is set")),
        }
    }

    fn setting(&self, variables: &[&str], key: &str) -> Option<String> {
        variable(variables).or_else(|| self.0.get(key).cloned())
    }
}

/// A byte order mark is obeyed, and a stray byte in a comment does not hide the keys.
fn decoded(bytes: &[u8]) -> String {
    encoding_rs::UTF_8.decode(bytes).0.into_owned()
}

/// The keys under `[name]`, without those that are nested in another.
fn section(text: &str, name: &str) -> Option<Vec<(String, String)>> {
    let title =
        |line: &str| Some(line.trim().strip_prefix('[')?.split_once(']')?.0.trim().to_owned());
    let mut lines = text.lines();
    lines.find(|line| title(line).is_some_and(|title| title == name))?;
    let (mut keys, mut in_nest) = (Vec::new(), false);
    for line in lines.take_while(|line| title(line).is_none()) {
        let is_nested = in_nest && line.starts_with(char::is_whitespace);
        let is_comment = line.trim_start().starts_with(['#', ';']);
        if let Some((key, value)) = line.split_once('=').filter(|_| !is_nested && !is_comment) {
            in_nest = value.trim().is_empty();
            keys.extend((!in_nest).then(|| (key.trim().to_lowercase(), value.trim().to_owned())));
        }
    }
    Some(keys)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn a_section_has_only_its_own_keys() {
        let text = "[a]\nx=1\n[profile b] ; why\r\n# x = 2\ns3 =\n  x = 3\nKey = a=b \n[c]\nx=4";
        assert_eq!(section(text, "profile b"), Some(vec![("key".into(), "a=b".into())]));
        assert_eq!(section(text, "b"), None);
    }

    #[test]
    fn a_file_reads_the_same_however_it_was_saved() {
        let text = "[a]\r\n# é\r\nx = 1";
        let marked = format!("\u{feff}{text}");
        let saved: [Vec<u8>; 3] = [
            text.chars().map(|latin| latin as u8).collect(),
            marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            marked.into(),
        ];
        for bytes in saved {
            assert_eq!(section(&decoded(&bytes), "a"), Some(vec![("x".into(), "1".into())]));
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn no_text_around_a_section_changes_it(around in r"[\[\]b=#; é\t\r\n]{0,40}") {
            let text = format!("{around}\n[a]\nx = 1\n[b]{around}");
            prop_assert_eq!(section(&text, "a"), Some(vec![("x".into(), "1".into())]));
        }
    }
}
