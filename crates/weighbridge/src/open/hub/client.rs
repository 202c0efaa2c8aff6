//! Asking the Hub over HTTP.
//!
//! Redirects are followed here, one by one, so that the token goes to the endpoint's own scheme,
//! host and port and nowhere else. No error quotes the token or a signed address.

use std::io::{self, Read};
use std::sync::Arc;

use serde::Deserialize;
use ureq::http::{HeaderValue, Method, Request, Response, StatusCode, Uri, header};
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::address::{self, Address};
use super::environment;
use crate::error::{Error, ErrorKind, Result};

const MOST_REDIRECTS: usize = 10;
const LARGEST_LISTING: u64 = 64 << 20;
/// The rule of a failure that another try may not meet.
pub(super) const PASSING: &str = "hub.network";

pub(super) struct Client {
    agent: Agent,
    endpoint: String,
    token: Option<String>,
}

/// A revision as the server describes it.
#[derive(Deserialize)]
pub(super) struct Revision {
    #[serde(rename = "sha")]
    pub(super) commit: String,
    #[serde(rename = "siblings")]
    pub(super) files: Vec<Entry>,
}

#[derive(Deserialize)]
pub(super) struct Entry {
    #[serde(rename = "rfilename")]
    pub(super) path: String,
}

/// A file's content, as the server announces it.
pub(super) struct Blob {
    /// Its hash and its name in the cache. It is safe as a file name.
    pub(super) tag: String,
    pub(super) len: u64,
}

impl Client {
    pub(super) fn from_environment() -> Result<Self> {
        let endpoint = environment::endpoint();
        if endpoint.parse().ok().as_ref().and_then(origin).is_none() {
            return Err(Error::invalid("HF_ENDPOINT is no http:// or https:// address"));
        }
        let token = environment::token();
        if token.as_ref().is_some_and(|token| !token.bytes().all(|byte| byte.is_ascii_graphic())) {
            return Err(Error::invalid("the Hub token has characters that no token has")
                .with_hint("set HF_TOKEN again, or run `hf auth login`"));
        }
        let patience = Some(environment::patience());
        // `ring` has no post-quantum key exchange, but builds in seconds where aws-lc takes minutes.
        #[allow(deprecated)]
        let tls = TlsConfig::builder()
            .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()))
            .root_certs(trusted_roots()?);
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("weighbridge/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            .max_redirects(0)
            .timeout_connect(patience)
            .timeout_recv_response(patience)
            .timeout_per_read(patience);
        Ok(Self { agent: config.build().new_agent(), endpoint, token })
    }

    pub(super) fn revision(&self, address: &Address) -> Result<Revision> {
        let response = self.ask(Method::GET, &address.revision_route(), 0)?;
        let body = response.into_body().into_with_config().limit(LARGEST_LISTING).read_to_vec();
        let revision = serde_json::from_slice(&body.map_err(passing)?).ok();
        revision
            .filter(|revision: &Revision| address::is_commit(&revision.commit))
            .ok_or_else(|| unexpected("its answer is no list of a commit's files"))
    }

    pub(super) fn blob(&self, route: &str) -> Result<Blob> {
        let response = self.ask(Method::HEAD, route, 0)?;
        let first = |names: [&str; 2]| names.iter().find_map(|name| text(&response, name));
        let tag = first(["x-linked-etag", "etag"])
            .map(|tag| tag.trim_start_matches("W/").trim_matches('"'));
        let is_safe = |tag: &&str| {
            (1..=128).contains(&tag.len())
                && tag.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'-')
        };
        let len = first(["x-linked-size", "content-length"]).and_then(|len| len.parse().ok());
        match (tag.filter(is_safe), len) {
            (Some(tag), Some(len)) => Ok(Blob { tag: tag.to_owned(), len }),
            _ => Err(unexpected("it gives no usable hash and size for the file")),
        }
    }

    /// The content from `offset` on, or from 0 if the server will not skip; and which of the two.
    pub(super) fn content(&self, route: &str, offset: u64) -> Result<(u64, impl Read + use<>)> {
        let response = self.ask(Method::GET, route, offset)?;
        let start = match response.status() {
            StatusCode::PARTIAL_CONTENT => text(&response, "content-range")
                .filter(|range| range.starts_with(&format!("bytes {offset}-")))
                .map(|_| offset)
                .ok_or_else(|| unexpected("it sent another range than was asked for"))?,
            _ => 0,
        };
        Ok((start, response.into_body().into_reader()))
    }

    fn ask(&self, method: Method, route: &str, offset: u64) -> Result<Response<Body>> {
        let parse = |text: String| text.parse().map_err(|_| unexpected("it gave a broken address"));
        let mut uri: Uri = parse(format!("{}{route}", self.endpoint))?;
        let home = origin(&uri);
        for _ in 0..=MOST_REDIRECTS {
            let mut request = Request::builder().method(&method).uri(&uri);
            if let Some(token) = self.token.as_ref().filter(|_| origin(&uri) == home) {
                let mut value =
                    HeaderValue::try_from(format!("Bearer {token}")).map_err(passing)?;
                value.set_sensitive(true);
                request = request.header(header::AUTHORIZATION, value);
            }
            if offset > 0 {
                request = request.header(header::RANGE, format!("bytes={offset}-"));
            }
            let response = self.agent.run(request.body(()).map_err(passing)?);
            let response = response.map_err(|error| unreachable(&uri, &error))?;
            let describes_file =
                method == Method::HEAD && text(&response, "x-linked-size").is_some();
            match text(&response, "location").filter(|_| response.status().is_redirection()) {
                Some(_) if describes_file => return Ok(response),
                Some(location) => {
                    let next: Uri = parse(resolved(&uri, location))?;
                    if origin(&next)
                        .is_none_or(|next| next.0 != "https" && uri.scheme_str() == Some("https"))
                    {
                        return Err(unexpected("it redirects to an address that is not secure"));
                    }
                    uri = next;
                }
                None if response.status().is_success() => return Ok(response),
                None => return Err(self.denial(&response)),
            }
        }
        Err(unexpected("it redirects without end"))
    }

    fn denial(&self, response: &Response<Body>) -> Error {
        let status = response.status();
        let mut message = format!("the server answered {status}");
        if let Some(reason) = text(response, "x-error-message") {
            let hidden = self.token.as_ref().map(|token| reason.replace(token, "[token]"));
            message = format!("{message}: {}", hidden.as_deref().unwrap_or(reason));
        }
        match status.as_u16() {
            401 | 403 => Error::new(ErrorKind::Io, message).with_rule("hub.access").with_hint(
                match self.token {
                    Some(_) => "check the name, that your token is valid, and that you have accepted the model's terms",
                    None => "check the name; for a private or gated model, set HF_TOKEN or run `hf auth login`",
                },
            ),
            404 => Error::new(ErrorKind::NotFound, message)
                .with_rule("hub.missing")
                .with_hint("check the name and the revision"),
            408 | 429 | 500.. => passing(message),
            _ => Error::new(ErrorKind::Io, message).with_rule("hub.answer"),
        }
    }
}

/// Those of `SSL_CERT_FILE` and `SSL_CERT_DIR`, or else the system's, or else Mozilla's.
fn trusted_roots() -> Result<RootCerts> {
    let found = rustls_native_certs::load_native_certs().certs;
    let is_chosen = std::env::var_os("SSL_CERT_FILE").is_some_and(|path| !path.is_empty());
    match found.is_empty() {
        false => Ok(found.iter().map(|der| Certificate::from_der(der).to_owned()).into()),
        true if is_chosen => Err(Error::invalid("SSL_CERT_FILE names no file of PEM certificates")),
        true => Ok(RootCerts::WebPki),
    }
}

/// Scheme, host and port. `None` unless the scheme is HTTP's.
fn origin(uri: &Uri) -> Option<(String, String, u16)> {
    let usual_port = match uri.scheme_str()? {
        "http" => 80,
        "https" => 443,
        _ => return None,
    };
    Some((
        uri.scheme_str()?.to_owned(),
        uri.host()?.to_lowercase(),
        uri.port_u16().unwrap_or(usual_port),
    ))
}

fn resolved(base: &Uri, location: &str) -> String {
    let scheme = base.scheme_str().unwrap_or_default();
    let authority = base.authority().map_or("", |authority| authority.as_str());
    let folder = base.path().rsplit_once('/').map_or("", |(folder, _)| folder);
    match location.split('/').next() {
        Some(first) if first.ends_with(':') => location.to_owned(),
        _ if location.starts_with("//") => format!("{scheme}:{location}"),
        _ if location.starts_with('/') => format!("{scheme}://{authority}{location}"),
        _ => format!("{scheme}://{authority}{folder}/{location}"),
    }
}

fn text<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

fn unreachable(uri: &Uri, cause: &ureq::Error) -> Error {
    let message = format!("cannot reach {}: {cause}", uri.host().unwrap_or_default());
    match cause {
        ureq::Error::Io(error) if error.kind() == io::ErrorKind::InvalidData => {
            Error::new(ErrorKind::Io, message)
                .with_rule("hub.tls")
                .with_hint("behind a proxy with its own certificates, set SSL_CERT_FILE")
        }
        _ => passing(message),
    }
}

pub(super) fn passing(cause: impl ToString) -> Error {
    Error::new(ErrorKind::Io, cause.to_string())
        .with_rule(PASSING)
        .with_hint("check the network and any proxy, then run again: a download resumes")
}

fn unexpected(fault: &str) -> Error {
    Error::new(ErrorKind::Io, format!("the server does not answer as the Hub does: {fault}"))
        .with_rule("hub.answer")
        .with_hint("check HF_ENDPOINT and any proxy")
}
