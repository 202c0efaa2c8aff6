//! Asking the Hub. No error quotes the token or a signed address.

use std::io::Read;

use serde::Deserialize;
use ureq::http::{Method, StatusCode, Uri};

use super::address::{self, Address};
use super::environment;
use crate::error::{Error, ErrorKind, Result};
use crate::remote;
use crate::remote::{Attempt, Bearer, Failure, Http, Reply, WebFile, header};

const LARGEST_LISTING: u64 = 64 << 20;

pub(crate) struct Client {
    http: Http,
    endpoint: String,
    bearer: Option<Bearer>,
}

/// A revision as the server describes it.
#[derive(Deserialize)]
pub(crate) struct Revision {
    #[serde(rename = "sha")]
    pub(crate) commit: String,
    #[serde(rename = "siblings")]
    pub(crate) files: Vec<Entry>,
}

#[derive(Deserialize)]
pub(crate) struct Entry {
    #[serde(rename = "rfilename")]
    pub(crate) path: String,
    /// A mirror may not give it.
    pub(crate) size: Option<u64>,
}

/// A file's content, as the server announces it.
pub(crate) struct Blob {
    /// Its hash and its name in the cache. It is safe as a file name.
    pub(crate) tag: String,
    pub(crate) len: u64,
}

impl Client {
    pub(crate) fn from_environment() -> Result<Self> {
        let endpoint = environment::endpoint();
        let home = endpoint.parse::<Uri>().ok().filter(|uri| remote::origin(uri).is_some());
        let home =
            home.ok_or_else(|| Error::invalid("HF_ENDPOINT is no http:// or https:// address"))?;
        let token = environment::token();
        if token.as_ref().is_some_and(|token| !token.bytes().all(|byte| byte.is_ascii_graphic())) {
            return Err(Error::invalid("the Hub token has characters that no token has")
                .with_hint("set HF_TOKEN again, or run `hf auth login`"));
        }
        let http = Http::new(remote::patience(Some("HF_HUB_DOWNLOAD_TIMEOUT")))?;
        Ok(Self { http, endpoint, bearer: token.map(|token| Bearer { home, token }) })
    }

    pub(crate) fn revision(&self, address: &Address) -> Attempt<Revision> {
        let reply = self.ask(Method::GET, &(address.revision_route() + "?blobs=true"), 0)?;
        let body = reply.into_body().into_with_config().limit(LARGEST_LISTING).read_to_vec();
        let revision = serde_json::from_slice(&body.map_err(Failure::passing)?).ok();
        Ok(revision
            .filter(|revision: &Revision| address::is_commit(&revision.commit))
            .ok_or_else(|| unexpected("its answer is no list of a commit's files"))?)
    }

    pub(crate) fn blob(&self, route: &str) -> Attempt<Blob> {
        let reply = self.ask(Method::HEAD, route, 0)?;
        let first = |names: [&str; 2]| names.iter().find_map(|name| header(&reply, name));
        let tag = first(["x-linked-etag", "etag"])
            .map(|tag| tag.trim_start_matches("W/").trim_matches('"'));
        let is_safe = |tag: &&str| {
            (1..=128).contains(&tag.len())
                && tag.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'-')
        };
        let len = first(["x-linked-size", "content-length"]).and_then(|len| len.parse().ok());
        match (tag.filter(is_safe), len) {
            (Some(tag), Some(len)) => Ok(Blob { tag: tag.to_owned(), len }),
            _ => Err(unexpected("it gives no usable hash and size for the file").into()),
        }
    }

    /// The content from `offset` on, or from 0 if the server will not skip; and which of the two.
    pub(crate) fn content(&self, route: &str, offset: u64) -> Attempt<(u64, impl Read + use<>)> {
        let reply = self.ask(Method::GET, route, offset)?;
        let start = match reply.status() {
            StatusCode::PARTIAL_CONTENT => header(&reply, "content-range")
                .filter(|range| range.starts_with(&format!("bytes {offset}-")))
                .map(|_| offset)
                .ok_or_else(|| unexpected("it sent another range than was asked for"))?,
            _ => 0,
        };
        Ok((start, reply.into_body().into_reader()))
    }

    /// A file to read by ranges.
    pub(crate) fn file(&self, route: &str) -> Result<WebFile> {
        let bearer = self.bearer.clone();
        let explain = move |reply: &Reply| denial(reply, bearer.as_ref());
        Ok(WebFile::new(&self.http, self.uri(route)?, self.bearer.clone(), explain))
    }

    fn uri(&self, route: &str) -> Result<Uri> {
        format!("{}{route}", self.endpoint).parse().map_err(|_| unexpected("a name is too long"))
    }

    fn ask(&self, method: Method, route: &str, offset: u64) -> Attempt<Reply> {
        let range = format!("bytes={offset}-");
        let range = (offset > 0).then_some(("range", range.as_str()));
        let is_head = method == Method::HEAD;
        let describes_file = |reply: &Reply| {
            is_head && reply.status().is_redirection() && header(reply, "x-linked-size").is_some()
        };
        let (request, bearer) = ((method, self.uri(route)?), self.bearer.as_ref());
        let (reply, _) = self.http.follow(request, range.as_slice(), bearer, describes_file)?;
        match reply.status().is_success() || describes_file(&reply) {
            true => Ok(reply),
            false => Err(denial(&reply, bearer)),
        }
    }
}

fn denial(reply: &Reply, bearer: Option<&Bearer>) -> Failure {
    let reason = header(reply, "x-error-message").map(|reason| match bearer {
        Some(bearer) => reason.replace(&bearer.token, "[token]"),
        None => reason.to_owned(),
    });
    let error = match remote::denial(reply, reason.as_deref()) {
        Failure::Lasting(error) => error,
        passing => return passing,
    };
    let is_gated = header(reply, "x-error-code") == Some("GatedRepo");
    let hint = match (reply.status().as_u16(), bearer) {
        (401 | 403, None) if is_gated => {
            "the model is gated: accept its terms on its page, then set HF_TOKEN or run `hf auth login`"
        }
        (403, Some(_)) if is_gated => {
            "the model is gated: accept its terms on its page, and let your token read gated models"
        }
        (401 | 403, None) => {
            "check the name; for a private or gated model, set HF_TOKEN or run `hf auth login`"
        }
        (401, Some(_)) => "check the name, and that your token is valid",
        (403, Some(_)) => "check that your token may read this repository",
        _ => "check the name and the revision",
    };
    error.with_hint(hint).into()
}

fn unexpected(fault: &str) -> Error {
    Error::new(ErrorKind::Io, format!("the server does not answer as the Hub does: {fault}"))
        .with_rule("hub.answer")
        .with_hint("check HF_ENDPOINT and any proxy")
}
