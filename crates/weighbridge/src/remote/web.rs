//! A file at an `http://` or `https://` address.

use std::sync::{Arc, Mutex};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use ureq::http::{Method, Uri};

use super::http::Headers;
use super::{Attempt, Bearer, Failure, Http, Origin, Reply};
use crate::io::locked;

type Explain = dyn Fn(&Reply) -> Failure + Send + Sync;

pub(crate) struct WebFile {
    http: Http,
    uri: Uri,
    bearer: Option<Bearer>,
    /// Says what a refusal means on this service.
    explain: Arc<Explain>,
    /// Where the last redirect led. It saves a round trip, and the Hub's quota, until it expires.
    shortcut: Mutex<Option<Uri>>,
}

impl WebFile {
    pub(crate) fn new(
        http: &Http,
        uri: Uri,
        bearer: Option<Bearer>,
        explain: impl Fn(&Reply) -> Failure + Send + Sync + 'static,
    ) -> Self {
        let (explain, shortcut) = (Arc::new(explain), Mutex::default());
        Self { http: http.clone(), uri, bearer, explain, shortcut }
    }

    fn ask(&self, uri: Uri, headers: Headers) -> Attempt<Reply> {
        let bearer = self.bearer.as_ref();
        let (reply, giver) = self.http.follow((Method::GET, uri), headers, bearer, |_| false)?;
        if !(reply.status().is_success() || reply.status() == 416) {
            return Err((self.explain)(&reply));
        }
        *locked(&self.shortcut) = Some(giver).filter(|giver| *giver != self.uri);
        Ok(reply)
    }
}

impl Origin for WebFile {
    fn get(&self, headers: Headers) -> Attempt<Reply> {
        let shortcut = locked(&self.shortcut).clone();
        let Some(shortcut) = shortcut else { return self.ask(self.uri.clone(), headers) };
        self.ask(shortcut, headers).or_else(|failure| {
            *locked(&self.shortcut) = None;
            match failure {
                Failure::Lasting(_) => self.ask(self.uri.clone(), headers),
                Failure::Passing(..) => Err(failure),
            }
        })
    }

    fn has_query(&self) -> bool {
        self.uri.query().is_some()
    }
}

/// One segment of a path, with all but the unreserved characters escaped.
pub(crate) fn encoded(segment: &str) -> String {
    const RESERVED: &AsciiSet =
        &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');
    utf8_percent_encode(segment, RESERVED).to_string()
}

/// A path, with each of its segments [`encoded`].
pub(crate) fn encoded_path(path: &str) -> String {
    encoded(path).replace("%2F", "/")
}
