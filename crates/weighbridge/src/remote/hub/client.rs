//! Asking the Hub. No error quotes the token or a signed address.

use std::io::Read;
use std::path::PathBuf;

use serde::Deserialize;
use ureq::http::{Method, StatusCode, Uri};

use super::address::{self, Address};
use super::{environment, login};
use crate::error::{Error, ErrorKind, Result};
use crate::io::remote::Watch;
use crate::remote::http::is_private;
use crate::remote::{self, Attempt, Bearer, Failure, Http, Reply, WebFile, header};

const LARGEST_LISTING: u64 = 64 << 20;
/// A revision's own list of files may be cut off from this length on.
const MOST_SIBLINGS: usize = 1000;
/// The Hub allows 100,000 files, which is a hundred pages.
const MOST_PAGES: usize = 1000;
/// The Hub refuses to send a very large file in one reply.
const LARGEST_RANGE: u64 = 1 << 30;

pub(crate) struct Client {
    http: Http,
    endpoint: String,
    bearer: Option<Bearer>,
    /// Whether there is a token that this endpoint must not be sent.
    withholds_token: bool,
    watch: Watch,
}

/// A revision as the server describes it.
#[derive(Deserialize)]
pub(crate) struct Revision {
    #[serde(rename = "sha")]
    pub(crate) commit: String,
    #[serde(default, rename = "siblings")]
    pub(crate) files: Vec<RemoteFile>,
}

/// A file, as a revision or a page of its tree lists it. A mirror may give only its path.
#[derive(Default, Deserialize)]
pub(crate) struct RemoteFile {
    #[serde(alias = "rfilename")]
    pub(crate) path: String,
    pub(crate) size: Option<u64>,
    pub(crate) lfs: Option<LargeFile>,
    r#type: Option<String>,
}

#[derive(Deserialize)]
pub(crate) struct LargeFile {
    #[serde(alias = "oid")]
    pub(crate) sha256: Option<String>,
}

/// A file's content, as the server announces it.
pub(crate) struct Blob {
    /// Its hash and its name in the cache. It is safe as a file name.
    pub(crate) tag: String,
    pub(crate) len: u64,
}

impl Client {
    pub(crate) fn from_environment(watch: Watch) -> Result<Self> {
        let endpoint = environment::endpoint();
        let home = endpoint.parse::<Uri>().ok().filter(|uri| remote::origin(uri).is_some());
        let home =
            home.ok_or_else(|| Error::invalid("HF_ENDPOINT is no http:// or https:// address"))?;
        let http = Http::new(remote::patience(Some("HF_HUB_DOWNLOAD_TIMEOUT")))?;
        let token = environment::token();
        let withholds_token = token.is_some() && !is_private(&home);
        let token = token.filter(|_| !withholds_token).map(|(token, file)| {
            let renewed =
                |file: PathBuf| login::renewed((&token, &file), (&http, &endpoint), &*watch);
            file.and_then(renewed).unwrap_or(token)
        });
        if token.as_ref().is_some_and(|token| !token.bytes().all(|byte| byte.is_ascii_graphic())) {
            return Err(Error::invalid("the Hub token has characters that no token has")
                .with_hint("set HF_TOKEN again, or run `hf auth login`"));
        }
        let bearer = token.map(|token| Bearer { home, token });
        Ok(Self { http, endpoint, bearer, withholds_token, watch })
    }

    pub(crate) fn persistently<T>(&self, attempt: impl FnMut() -> Attempt<T>) -> Result<T> {
        remote::persistently(&*self.watch, attempt)
    }

    pub(crate) fn revision(&self, address: &Address) -> Attempt<Revision> {
        let uri = self.uri(&(address.revision_route() + "?blobs=true"))?;
        let mut revision: Revision = listing(self.ask(Method::GET, uri, None)?)?;
        if !address::is_commit(&revision.commit) {
            return Err(unexpected("it names no commit").into());
        }
        if !(1..MOST_SIBLINGS).contains(&revision.files.len()) {
            revision.files = self.tree(self.uri(&address.tree_route(&revision.commit))?)?;
        }
        Ok(revision)
    }

    fn tree(&self, mut page: Uri) -> Result<Vec<RemoteFile>> {
        let mut files = Vec::new();
        for _ in 0..MOST_PAGES {
            let (next, listed) = self.persistently(|| {
                let reply = self.ask(Method::GET, page.clone(), None)?;
                let mut links = header(&reply, "link").unwrap_or_default().split('<');
                let next =
                    links.find_map(|link| link.split_once('>').filter(|l| l.1.contains("next")));
                let next = next
                    .map(|(address, _)| address.split_once('?').unwrap_or_default().1.to_owned());
                Ok((next, listing::<Vec<RemoteFile>>(reply)?))
            })?;
            files.extend(listed.into_iter().filter(|file| file.r#type.as_deref() == Some("file")));
            // Only the query is taken, since a mirror may pass on a link to the Hub itself.
            let Some(query) = next else { return Ok(files) };
            let route = page.to_string();
            let next = format!("{}?{query}", route.split('?').next().unwrap_or_default()).parse();
            page = next.map_err(|_| unexpected("the address of its next page is broken"))?;
        }
        Err(unexpected("its list of files has no end"))
    }

    pub(crate) fn blob(&self, route: &str) -> Attempt<Blob> {
        let reply = self.ask(Method::HEAD, self.uri(route)?, None)?;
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

    /// A range of the content from `offset` on, or all of it if the server will not skip; and where
    /// it starts.
    pub(crate) fn content(&self, route: &str, offset: u64) -> Attempt<(u64, impl Read + use<>)> {
        let range = format!("bytes={offset}-{}", offset.saturating_add(LARGEST_RANGE - 1));
        let reply = self.ask(Method::GET, self.uri(route)?, Some(&range))?;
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
        let (bearer, withholds_token) = (self.bearer.clone(), self.withholds_token);
        let explain = move |reply: &Reply| denial(reply, bearer.as_ref(), withholds_token);
        Ok(WebFile::new(&self.http, self.uri(route)?, self.bearer.clone(), explain))
    }

    fn uri(&self, route: &str) -> Result<Uri> {
        format!("{}{route}", self.endpoint).parse().map_err(|_| unexpected("a name is too long"))
    }

    fn ask(&self, method: Method, uri: Uri, range: Option<&str>) -> Attempt<Reply> {
        let range = range.map(|range| ("range", range));
        let is_head = method == Method::HEAD;
        let describes_file = |reply: &Reply| {
            is_head && reply.status().is_redirection() && header(reply, "x-linked-size").is_some()
        };
        let (request, bearer) = ((method, uri), self.bearer.as_ref());
        let (reply, _) = self.http.follow(request, range.as_slice(), bearer, describes_file)?;
        match reply.status().is_success() || describes_file(&reply) {
            true => Ok(reply),
            false => Err(denial(&reply, bearer, self.withholds_token)),
        }
    }
}

fn listing<T: serde::de::DeserializeOwned>(reply: Reply) -> Attempt<T> {
    let body = reply.into_body().into_with_config().limit(LARGEST_LISTING).read_to_vec();
    let listing = serde_json::from_slice(&body.map_err(Failure::passing)?);
    Ok(listing.map_err(|_| unexpected("its answer is no list of a commit's files"))?)
}

fn denial(reply: &Reply, bearer: Option<&Bearer>, withholds_token: bool) -> Failure {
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
        (401 | 403, None) if withholds_token => {
            "your token was not sent, since HF_ENDPOINT has no TLS: use an https:// address"
        }
        (401 | 403, None) if is_gated => {
            "the model is gated: accept its terms on its page, then set HF_TOKEN or run `hf auth login`"
        }
        (403, Some(_)) if is_gated => {
            "the model is gated: accept its terms on its page, and let your token read gated models"
        }
        (401 | 403, None) => {
            "check the name; for a private or gated model, set HF_TOKEN or run `hf auth login`"
        }
        (401, Some(_)) => {
            "check the name, and that your token is valid; `hf auth login` gets a new one"
        }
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
