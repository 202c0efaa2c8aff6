//! One request, and what its answer means (RFC 9110).
//!
//! Redirects are followed here, one by one, so that a token goes to its own scheme, host and port
//! and nowhere else.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use base64::Engine as _;
use ureq::http::header::AUTHORIZATION;
use ureq::http::{HeaderValue, Method, Request, Response, Uri};
use ureq::tls::{PemItem, RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::{Attempt, Failure, variable};
use crate::error::{Error, ErrorKind, Result};

const MOST_REDIRECTS: usize = 10;
const DEFAULT_PATIENCE: Duration = Duration::from_secs(30);
const IDLE_CONNECTIONS: usize = 32;

pub(crate) type Reply = Response<Body>;
pub(super) type Headers<'a> = &'a [(&'a str, &'a str)];

/// A pool of connections. Clones share it.
#[derive(Clone)]
pub(crate) struct Http(Agent);

/// A token, and an address on the one origin that may see it.
#[derive(Clone)]
pub(crate) struct Bearer {
    pub(crate) home: Uri,
    pub(crate) token: String,
}

impl Http {
    /// `patience` is how long a server may stay silent.
    pub(crate) fn new(patience: Duration) -> Result<Self> {
        Self::with_proxy(patience, ureq::Proxy::try_from_env())
    }

    pub(super) fn with_proxy(patience: Duration, proxy: Option<ureq::Proxy>) -> Result<Self> {
        let patience = Some(patience);
        // `ring` has no post-quantum key exchange, but builds in seconds where aws-lc takes minutes.
        #[allow(deprecated)]
        let tls = TlsConfig::builder()
            .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()))
            .root_certs(trusted_roots()?);
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .proxy(proxy)
            .user_agent(concat!("weighbridge/", env!("CARGO_PKG_VERSION")))
            .accept_encoding("identity")
            .http_status_as_error(false)
            .max_redirects(0)
            .max_idle_connections(2 * IDLE_CONNECTIONS)
            .max_idle_connections_per_host(IDLE_CONNECTIONS)
            .timeout_connect(patience)
            .timeout_per_read(patience)
            .timeout_per_write(patience);
        Ok(Self(config.build().new_agent()))
    }

    /// Sends one request, and returns whatever is answered.
    pub(super) fn send(
        &self,
        method: &Method,
        uri: &Uri,
        headers: Headers,
        body: Option<&[u8]>,
    ) -> Attempt<Reply> {
        let broken = || Error::invalid("a token or an address has characters that HTTP forbids");
        let mut request = Request::builder().method(method).uri(uri);
        for &(name, value) in headers {
            let mut value = HeaderValue::try_from(value).map_err(|_| broken())?;
            value.set_sensitive(name == AUTHORIZATION);
            request = request.header(name, value);
        }
        let reply = match body {
            Some(body) => self.0.run(request.body(body).map_err(|_| broken())?),
            None => self.0.run(request.body(()).map_err(|_| broken())?),
        };
        reply.map_err(|cause| unreachable(uri, &cause))
    }

    /// Follows redirects until another answer comes, or one that `suffices`. Also says who gave it.
    pub(crate) fn follow(
        &self,
        (method, mut uri): (Method, Uri),
        headers: Headers,
        bearer: Option<&Bearer>,
        suffices: impl Fn(&Reply) -> bool,
    ) -> Attempt<(Reply, Uri)> {
        for _ in 0..=MOST_REDIRECTS {
            let token = bearer.filter(|bearer| origin(&bearer.home) == origin(&uri));
            let token =
                token.map(|bearer| format!("Bearer {}", bearer.token)).or_else(|| basic(&uri));
            let token = token.as_deref().map(|token| (AUTHORIZATION.as_str(), token));
            let all = Vec::from_iter(headers.iter().copied().chain(token));
            let reply = self.send(&method, &uri, &all, None)?;
            let location = header(&reply, "location").filter(|_| reply.status().is_redirection());
            let Some(location) = location.filter(|_| !suffices(&reply)) else {
                return Ok((reply, uri));
            };
            let next = url::Url::parse(&uri.to_string()).and_then(|base| base.join(location)).ok();
            let next = next
                .and_then(|next| next.as_str().parse().ok())
                .filter(|next| origin(next).is_some());
            let next: Uri = next.ok_or_else(|| unexpected("it redirects to a broken address"))?;
            if uri.scheme_str() == Some("https") && next.scheme_str() != Some("https") {
                return Err(unexpected("it redirects to an address that is not secure").into());
            }
            // A reply that is read to its end leaves its connection to the pool.
            let _ = reply.into_body().into_with_config().limit(64 << 10).read_to_vec();
            uri = next;
        }
        Err(unexpected("it redirects without end").into())
    }
}

/// How long a server may stay silent. `own` is a service's own variable for that.
pub(crate) fn patience(own: Option<&str>) -> Duration {
    let seconds = variable(&Vec::from_iter(own.into_iter().chain(["WEIGHBRIDGE_TIMEOUT"])));
    let seconds = seconds.and_then(|text| text.parse::<f64>().ok());
    seconds
        .filter(|s| (0.001..=86400.0).contains(s))
        .map_or(DEFAULT_PATIENCE, Duration::from_secs_f64)
}

/// What a reply that is no success means. `reason` is the server's own, and free of secrets.
pub(crate) fn denial(reply: &Reply, reason: Option<&str>) -> Failure {
    let status = reply.status();
    let said = |meaning: &str| match reason {
        Some(reason) => format!("{meaning}: the server answered {status}: {reason}"),
        None => format!("{meaning}: the server answered {status}"),
    };
    let (kind, rule, meaning) = match status.as_u16() {
        401 => (ErrorKind::Io, "remote.unauthorized", "it needs valid credentials"),
        403 => (ErrorKind::Io, "remote.forbidden", "access to it is denied"),
        404 | 410 => (ErrorKind::NotFound, "remote.missing", "it does not exist"),
        408 | 429 | 500 | 502.. => {
            let error = Failure::passing(said("it is not served just now")).into_error();
            return Failure::Passing(error, asked_pause(reply));
        }
        501 => (ErrorKind::Io, "remote.unimplemented", "the server cannot do this"),
        _ => (ErrorKind::Io, "remote.answer", "the request was refused"),
    };
    Error::new(kind, said(meaning)).with_rule(rule).into()
}

/// `Retry-After`, in seconds or as a date, or else the `t` of the Hub's `RateLimit`.
fn asked_pause(reply: &Reply) -> Option<Duration> {
    let Some(after) = header(reply, "retry-after") else {
        let limit = header(reply, "ratelimit").filter(|_| reply.status() == 429)?;
        let seconds = limit.split([';', ',']).find_map(|field| field.trim().strip_prefix("t="))?;
        return seconds.parse().ok().map(Duration::from_secs);
    };
    let date = |text| jiff::fmt::rfc2822::DateTimeParser::new().parse_timestamp(text).ok();
    after.parse().ok().map(Duration::from_secs).or_else(|| {
        let now = header(reply, "date").and_then(date).unwrap_or_else(jiff::Timestamp::now);
        Some(Duration::from_secs((date(after)?.as_second() - now.as_second()).try_into().ok()?))
    })
}

pub(crate) fn header<'a>(reply: &'a Reply, name: &str) -> Option<&'a str> {
    reply.headers().get(name)?.to_str().ok()
}

/// Scheme, host and port. `None` unless the scheme is HTTP's and any port is a number.
pub(crate) fn origin(uri: &Uri) -> Option<(&str, String, u16)> {
    let usual_port = match uri.scheme_str()? {
        "http" => 80,
        "https" => 443,
        _ => return None,
    };
    // A password with a `/` in it leaves its start where the port should be.
    let host = uri.host()?;
    let port = match uri.authority()?.as_str().rsplit('@').next()?.strip_prefix(host)? {
        "" | ":" => usual_port,
        _ => uri.port_u16()?,
    };
    Some((uri.scheme_str()?, host.to_lowercase(), port))
}

/// Whether nobody on the network can read what is sent to `uri`: it has TLS, or is this machine.
pub(super) fn is_private(uri: &Uri) -> bool {
    let host = uri.host().unwrap_or_default().trim_matches(['[', ']']);
    uri.scheme_str() == Some("https")
        || host.eq_ignore_ascii_case("localhost")
        || host.parse::<std::net::IpAddr>().is_ok_and(|host| host.is_loopback())
}

/// The authorization for an address's user and password. `ureq` would leave their escapes in.
fn basic(uri: &Uri) -> Option<String> {
    let (login, _) = uri.authority()?.as_str().rsplit_once('@')?;
    let (user, password) = login.split_once(':').unwrap_or((login, ""));
    let login = Vec::from_iter(percent_encoding::percent_decode_str(&format!("{user}:{password}")));
    Some(format!("Basic {}", base64::engine::general_purpose::STANDARD.encode(login)))
}

/// An address without its user, password, query and fragment.
pub(crate) fn shown(uri: &Uri) -> String {
    let authority = uri.authority().map_or("", |authority| authority.as_str());
    let host = authority.rsplit('@').next().unwrap_or_default();
    format!("{}://{host}{}", uri.scheme_str().unwrap_or_default(), uri.path())
}

pub(super) fn unexpected(fault: &str) -> Error {
    Error::new(ErrorKind::Io, format!("the server's answer cannot be used: {fault}"))
        .with_rule("remote.answer")
        .with_hint("check the address and any proxy")
}

/// The system's, unless `SSL_CERT_FILE` is set. Only Linux's verifier would read that by itself.
fn trusted_roots() -> Result<RootCerts> {
    let Some(path) = variable(&["SSL_CERT_FILE"]) else { return Ok(RootCerts::PlatformVerifier) };
    let pem = std::fs::read(path).unwrap_or_default();
    let certificates = ureq::tls::parse_pem(&pem).filter_map(|item| match item {
        Ok(PemItem::Certificate(certificate)) => Some(certificate),
        _ => None,
    });
    match Vec::from_iter(certificates) {
        none if none.is_empty() => {
            Err(Error::invalid("SSL_CERT_FILE names no file of PEM certificates"))
        }
        certificates => Ok(certificates.into()),
    }
}

fn unreachable(uri: &Uri, cause: &ureq::Error) -> Failure {
    let message = format!("cannot reach {}: {cause}", uri.host().unwrap_or_default());
    let untrusted = || {
        let hint =
            "install the system's CA certificates or, for a proxy with its own, set SSL_CERT_FILE";
        Error::new(ErrorKind::Io, &message).with_rule("remote.tls").with_hint(hint).into()
    };
    match cause {
        // Its text may quote the address.
        ureq::Error::BadUri(_) => Error::invalid("this is no valid address").into(),
        ureq::Error::Io(error) if error.kind() == io::ErrorKind::InvalidData => untrusted(),
        ureq::Error::Rustls(_) => untrusted(),
        _ => Failure::passing(message),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_tls_and_loopback_are_private() {
        let is_private = |address: &str| is_private(&address.parse().unwrap());
        let private =
            ["https://a.example", "http://localhost:1", "http://127.0.0.2", "http://[::1]"];
        let open = ["http://a.example", "http://localhost.example", "http://localhost@a.example"];
        assert!(private.into_iter().all(is_private) && !open.into_iter().any(is_private));
    }

    #[test]
    fn the_pause_is_read_in_each_of_its_forms() {
        let date = ("date", "Wed, 21 Oct 2015 07:28:00 GMT");
        let cases: [(Headers, _); 5] = [
            (&[("retry-after", "7")], Some(7)),
            (&[date, ("retry-after", "Wed, 21 Oct 2015 07:28:09 GMT")], Some(9)),
            (&[date, ("retry-after", "Wed, 21 Oct 2015 07:27:00 GMT")], None),
            (&[("ratelimit", "\"resolvers\";r=0;t=55")], Some(55)),
            (&[("retry-after", "soon")], None),
        ];
        for (headers, seconds) in cases {
            let reply = Response::builder().status(429);
            let reply =
                headers.iter().fold(reply, |reply, &(name, value)| reply.header(name, value));
            let reply = reply.body(Body::builder().data("")).unwrap();
            assert_eq!(asked_pause(&reply), seconds.map(Duration::from_secs));
        }
    }
}
