//! The variables and files that the AWS tools read, in their order of precedence.

use std::path::PathBuf;

use rusty_s3::{Credentials, UrlStyle};

use crate::error::{Error, Result};
use crate::remote::ini::{self, Section};
use crate::remote::variable;

/// Settings that take a profile's credentials from a service, even if it has keys.
const SERVICES: [&str; 4] = ["role_arn", "sso_session", "sso_start_url", "login_session"];

/// One profile's settings, from both files and from the `[services]` section that it names.
pub(super) struct Profile(Section);

impl Profile {
    pub(super) fn from_environment() -> Result<Self> {
        let name = variable(&["AWS_PROFILE", "AWS_DEFAULT_PROFILE"]).unwrap_or("default".into());
        let text = |name, usual| {
            let usual = || Some(std::env::home_dir()?.join(".aws").join(usual));
            let path = variable(&[name]).map(PathBuf::from).or_else(usual);
            path.map(|path| ini::read(&path)).unwrap_or_default()
        };
        let config = text("AWS_CONFIG_FILE", "config");
        Self::parse(&name, &config, &text("AWS_SHARED_CREDENTIALS_FILE", "credentials"))
    }

    fn parse(name: &str, config: &str, credentials: &str) -> Result<Self> {
        let mut config = ini::sections(config);
        let sections = [
            config.remove(name).filter(|_| name == "default"),
            config.remove(&*format!("profile {name}")),
            ini::sections(credentials).remove(name),
        ];
        if name != "default" && sections.iter().all(Option::is_none) {
            return Err(
                fault(format!("there is no AWS profile '{name}'")).with_hint("check AWS_PROFILE")
            );
        }
        let mut settings: Section = sections.into_iter().flatten().flatten().collect();
        if let Some(title) = settings.get("services").map(|name| format!("services {name}")) {
            let absent = || fault(format!("the AWS config has no section [{title}]"));
            let mut services = config.remove(&*title).ok_or_else(absent)?;
            settings
                .extend(services.remove("s3.endpoint_url").map(|url| ("endpoint_url".into(), url)));
        }
        Ok(Self(settings))
    }

    pub(super) fn endpoint(&self) -> Option<String> {
        let ignored = ["AWS_IGNORE_CONFIGURED_ENDPOINT_URLS"];
        let ignored = self.setting(&ignored, "ignore_configured_endpoint_urls");
        self.setting(&["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"], "endpoint_url")
            .filter(|_| ignored.is_none_or(|value| !value.eq_ignore_ascii_case("true")))
    }

    pub(super) fn region(&self) -> String {
        self.setting(&["AWS_REGION", "AWS_DEFAULT_REGION"], "region").unwrap_or("us-east-1".into())
    }

    /// `None` leaves the choice to us.
    pub(super) fn addressing_style(&self) -> Option<UrlStyle> {
        match self.0.get("s3.addressing_style")?.as_str() {
            "virtual" => Some(UrlStyle::VirtualHost),
            "path" => Some(UrlStyle::Path),
            _ => None,
        }
    }

    /// `None` if no credentials of any kind are set up.
    pub(super) fn credentials(&self) -> Result<Option<Credentials>> {
        let given = ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"];
        let saved = given.map(|name| self.0.get(&name.to_lowercase()).cloned());
        let given = given.map(|name| variable(&[name]));
        let is_given = given[0].is_some() || given[1].is_some();
        let unsupported = |source: &str| {
            Err(fault(format!("the AWS credentials come from {source}, which is not supported"))
                .with_hint(
                    "put them in the environment: see `aws configure export-credentials help`",
                ))
        };
        if let Some(key) = SERVICES.iter().find(|key| !is_given && self.0.contains_key(**key)) {
            return unsupported(key);
        }
        match if is_given { given } else { saved } {
            [Some(key), Some(secret), token] => {
                Ok(Some(Credentials::new_with_token(key, secret, token.unwrap_or_default())))
            }
            [None, None, _] if self.0.contains_key("credential_process") => {
                unsupported("credential_process")
            }
            [None, None, _] if variable(&["AWS_WEB_IDENTITY_TOKEN_FILE"]).is_some() => {
                unsupported("the web identity of AWS_WEB_IDENTITY_TOKEN_FILE")
            }
            [None, None, _] => Ok(None),
            _ => Err(fault("only one of the AWS access key and its secret is set")),
        }
    }

    fn setting(&self, variables: &[&str], key: &str) -> Option<String> {
        variable(variables).or_else(|| self.0.get(key).cloned())
    }
}

fn fault(message: impl Into<String>) -> Error {
    Error::invalid(message).with_rule("s3.credentials")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_addressing_style_is_nested_under_s3() {
        let style = |config| Profile::parse("default", config, "").unwrap().addressing_style();
        let nested = style("[default]\ns3 =\n  addressing_style = virtual");
        assert!(matches!(nested, Some(UrlStyle::VirtualHost)));
        assert!(style("[default]\naddressing_style = virtual").is_none());
    }
}
