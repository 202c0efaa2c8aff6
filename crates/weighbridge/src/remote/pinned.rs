//! Ranges of one version of a file, whatever befalls the connections.
//!
//! The first reply, or a listing, fixes the length and a validator. Every later reply must repeat
//! both before a byte of it is used, which holds even on a server that ignores `If-Match`.

use std::collections::HashMap;
use std::io::{self, Read, Seek, Write};
use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, Mutex, OnceLock};

use ureq::BodyReader;

use super::http::{Headers, unexpected};
use super::retry::Tries;
use super::{Attempt, Failure, Reply, header, persistently};
use crate::error::{Error, ErrorKind, Result};
use crate::io::remote::{Ranged, Recent, Remote, Watch};
use crate::io::{Source, locked};

/// Most headers fit.
const HEAD_LEN: u64 = 64 << 10;
const OPENED_AT_ONCE: usize = 24;

/// Hears of a download's file, bytes done and bytes in all. An error ends it.
pub(crate) type Listener = Arc<dyn Fn(&str, u64, u64) -> Result<()> + Send + Sync>;

/// Whoever serves one file.
pub(crate) trait Origin: Send + Sync + 'static {
    /// One `GET`. The reply is a success, or says that the range cannot be served.
    fn get(&self, headers: Headers) -> Attempt<Reply>;

    /// A query is never shown, since it may be a signature. But it may also choose the file.
    fn has_query(&self) -> bool {
        false
    }
}

/// What is known of a file before it is asked for.
pub(crate) enum Known {
    /// `states_len` if its content tells where it ends, so that a cut would be noticed.
    Nothing {
        states_len: bool,
    },
    /// Its address names this commit, so its content cannot change.
    Commit {
        commit: String,
        len: Option<u64>,
    },
    Listed {
        etag: String,
        len: u64,
    },
}

/// The files of one model, each opened once.
pub(crate) struct Session {
    recent: Arc<Recent>,
    listener: Listener,
    watch: Watch,
    opened: Mutex<HashMap<String, Result<Source>>>,
    notes: Arc<Mutex<Vec<String>>>,
}

impl Session {
    pub(crate) fn new(listener: Listener, watch: Watch) -> Self {
        Self {
            recent: Arc::default(),
            listener,
            watch,
            opened: Mutex::default(),
            notes: Arc::default(),
        }
    }

    /// The file that is shown as `name`. If its length is known, nothing is asked yet.
    pub(crate) fn open(&self, name: &str, origin: impl Origin, known: Known) -> Result<Source> {
        if !locked(&self.opened).contains_key(name) {
            let source = self.pin(name, Box::new(origin), known).map_err(|e| e.in_file(name));
            locked(&self.opened).entry(name.to_owned()).or_insert(source);
        }
        locked(&self.opened)[name].as_ref().cloned().map_err(Error::restated)
    }

    /// Calls `work` on all `items`, several at a time, so that their waits overlap.
    pub(crate) fn each<T: Sync>(items: &[T], work: impl Fn(&T) + Sync) {
        let left = Mutex::new(items.iter());
        let serve = || std::iter::from_fn(|| locked(&left).next()).for_each(&work);
        std::thread::scope(|scope| {
            for _ in 1..items.len().min(OPENED_AT_ONCE) {
                // If the system has no thread to spare, the others do its share.
                let _ = std::thread::Builder::new().spawn_scoped(scope, serve);
            }
            serve();
        });
    }

    pub(crate) fn take_notes(&self) -> Vec<String> {
        let mut notes = std::mem::take(&mut *locked(&self.notes));
        notes.sort();
        notes
    }

    fn pin(&self, name: &str, origin: Box<dyn Origin>, known: Known) -> Result<Source> {
        let (listener, notes) = (self.listener.clone(), self.notes.clone());
        let (name, copy) = (name.to_owned(), OnceLock::new());
        // A job that reads the model later can be stopped too.
        let (opener, recent) = (self.watch.clone(), self.recent.clone());
        let watch = Arc::new(move || opener().and_then(|()| recent.watch_pass()));
        let mut file =
            Pinned { name, origin, len: None, validator: None, copy, listener, watch, notes };
        let states_len = !matches!(known, Known::Nothing { states_len: false });
        let commit = match known {
            Known::Nothing { .. } => None,
            Known::Commit { commit, len } => {
                file.len = len;
                Some(commit)
            }
            Known::Listed { etag, len } => {
                (file.len, file.validator) = (Some(len), Some(("etag", bare(&etag).to_owned())));
                None
            }
        };
        let head =
            if file.len.is_none() { file.meet(commit.is_none(), states_len)? } else { Vec::new() };
        let version = commit.or_else(|| Some(file.validator.as_ref()?.1.clone()));
        let (name, len) = (file.name.clone(), file.len.unwrap_or_default());
        Ok(Source::remote(&name, Remote::new(file, (len, version), head, &self.recent)))
    }
}

struct Pinned {
    name: String,
    origin: Box<dyn Origin>,
    len: Option<u64>,
    /// A header's name and value.
    validator: Option<(&'static str, String)>,
    /// The whole file, from a server that ignores ranges.
    copy: OnceLock<Result<Source>>,
    listener: Listener,
    watch: Watch,
    notes: Arc<Mutex<Vec<String>>>,
}

/// What a reply holds.
enum Content {
    Range(Range<u64>, BodyReader<'static>),
    Whole(BodyReader<'static>),
}

impl Pinned {
    /// Learns the length and the validator. Returns the file's start, unless it has all of it.
    fn meet(&mut self, may_change: bool, states_len: bool) -> Result<Vec<u8>> {
        let watch = self.watch.clone();
        let head = persistently(&*watch, || {
            let mut reply = self.ask(0..HEAD_LEN)?;
            self.len = stated_len(&reply);
            // A range may come without the file's length, or even pass for the whole file.
            let is_bare = reply.status() == 200 && header(&reply, "content-range").is_none();
            if (reply.status() == 206 && self.len.is_none())
                || (is_bare && self.len == Some(HEAD_LEN))
            {
                let whole = self.origin.get(&[])?;
                self.len = stated_len(&whole);
                if is_bare || self.len.is_none() {
                    reply = whole;
                }
            }
            let is_chunked = header(&reply, "transfer-encoding").is_some();
            if reply.status() == 200 && self.len.is_none() && !is_chunked && !states_len {
                return Err(unexpected("it gives no length, so the file may be cut short").into());
            }
            self.validator = ["etag", "last-modified"]
                .into_iter()
                .find_map(|name| Some((name, bare(header(&reply, name)?).to_owned())))
                .filter(|_| may_change);
            if reply.status() == 416 {
                if self.len.is_some_and(|len| len > 0) {
                    return Err(unexpected("it refuses a range that the file has").into());
                }
                self.len = Some(0);
                return Ok(Vec::new());
            }
            match self.content(reply, 0..HEAD_LEN)? {
                Content::Range(range, body) => read_small(body, range.end),
                Content::Whole(body) => match self.len {
                    Some(len @ ..=HEAD_LEN) => read_small(body, len),
                    _ => {
                        self.len = Some(self.copy_from(body)?.len());
                        Ok(Vec::new())
                    }
                },
            }
        })?;
        let has_all = self.copy.get().is_some() || self.len == Some(head.len() as u64);
        if may_change && self.validator.is_none() && !has_all {
            // Nothing would show that two ranges come from different versions.
            persistently(&*watch, || match self.content(self.origin.get(&[])?, 0..0)? {
                Content::Whole(body) | Content::Range(_, body) => {
                    Ok(self.copy_from(body).map(drop)?)
                }
            })?;
            return Ok(Vec::new());
        }
        Ok(head)
    }

    fn ask(&self, range: Range<u64>) -> Attempt<Reply> {
        self.origin.get(&[("range", &format!("bytes={}-{}", range.start, range.end - 1))])
    }

    /// Holds a reply to the version that was pinned, and to the range that was asked for.
    fn content(&self, reply: Reply, asked: Range<u64>) -> Result<Content> {
        let is_other =
            |(name, value): &(&str, String)| header(&reply, name).map(bare) != Some(value.as_str());
        let is_resized = stated_len(&reply).zip(self.len).is_some_and(|(now, then)| now != then);
        if reply.status() == 416 || is_resized || self.validator.as_ref().is_some_and(is_other) {
            return Err(changed());
        }
        if header(&reply, "content-encoding").is_some_and(|encoding| encoding != "identity") {
            return Err(unexpected("it is compressed for transport, which was not asked for"));
        }
        let (range, len) = (stated_range(&reply), stated_len(&reply));
        // Some servers send a range under the status of a whole file.
        let is_all = |range: &Range<u64>| len == body_len(&reply).or(Some(range.end - range.start));
        if reply.status() == 200 && range.as_ref().is_none_or(is_all) {
            return Ok(Content::Whole(reply.into_body().into_reader()));
        }
        let fits = |range: &Range<u64>| {
            range.start == asked.start
                && self.len.is_some_and(|len| range.end <= asked.end.min(len))
                && body_len(&reply).is_none_or(|len| len == range.end - range.start)
        };
        let range = range.filter(fits).ok_or_else(other_range)?;
        Ok(Content::Range(range, reply.into_body().into_reader()))
    }

    /// Downloads the whole file once, however many threads were sent all of it.
    fn copy_from(&self, body: BodyReader<'static>) -> Result<&Source> {
        self.copy.get_or_init(|| self.download(body)).as_ref().map_err(Error::restated)
    }

    fn download(&self, body: BodyReader<'static>) -> Result<Source> {
        let (mut file, mut first, mut buffer) =
            (tempfile::tempfile()?, Some(body), vec![0; 1 << 18]);
        Tries::midway().run(&*self.watch, || {
            let mut body = match first.take() {
                Some(body) => body,
                None => match self.content(self.origin.get(&[])?, 0..0)? {
                    Content::Whole(body) | Content::Range(_, body) => body,
                },
            };
            file.set_len(0).and_then(|()| file.rewind()).map_err(Error::from)?;
            let mut done = 0;
            while let len @ 1.. = body.read(&mut buffer).map_err(cut)? {
                done += len as u64;
                if self.len.is_some_and(|len| done > len) {
                    return Err(changed().into());
                }
                file.write_all(&buffer[..len]).map_err(Error::from)?;
                (self.listener)(&self.name, done, self.len.unwrap_or(done))?;
            }
            if self.len.is_some_and(|len| done < len) { Err(cut("it ended early")) } else { Ok(()) }
        })?;
        let copy = Source::from_file(file, Path::new(&self.name))?;
        if copy.len() > HEAD_LEN {
            let cause = "its server ignores ranges, or gives no ETag or date";
            locked(&self.notes)
                .push(format!("{} was downloaded to a temporary file: {cause}", self.name));
        }
        Ok(copy)
    }
}

impl Ranged for Pinned {
    fn read_range(&self, left: Range<u64>) -> Result<Box<dyn Read + '_>> {
        let mut reader = Resuming { file: self, left, body: None, tries: Tries::midway() };
        reader.connect()?;
        Ok(Box::new(reader))
    }

    fn may_share_name(&self) -> bool {
        self.origin.has_query()
    }
}

/// Reads a range, and asks for the rest of it whenever a reply stops short.
struct Resuming<'a> {
    file: &'a Pinned,
    left: Range<u64>,
    /// With the offset that it ends at.
    body: Option<(BodyReader<'static>, u64)>,
    tries: Tries,
}

impl Resuming<'_> {
    /// Afterwards there is a body, or else a copy of the whole file.
    fn connect(&mut self) -> Result<()> {
        let Self { file, left, body, tries } = self;
        if body.is_some() || file.copy.get().is_some() {
            return Ok(());
        }
        match file.content(tries.run(&*file.watch, || file.ask(left.clone()))?, left.clone())? {
            Content::Range(range, reader) => *body = Some((reader, range.end)),
            Content::Whole(reader) => _ = file.copy_from(reader)?,
        }
        Ok(())
    }

    fn read_some(&mut self, buffer: &mut [u8]) -> Result<usize> {
        loop {
            self.connect()?;
            let Some((body, end)) = &mut self.body else {
                let copy = self.file.copy.wait().as_ref().map_err(Error::restated)?;
                copy.read_at(self.left.start, buffer)?;
                self.left.start += buffer.len() as u64;
                return Ok(buffer.len());
            };
            let most = (*end - self.left.start).min(buffer.len() as u64) as usize;
            let failure = match body.read(&mut buffer[..most]) {
                Ok(0) => cut("it ended early"),
                Err(error) => cut(error),
                Ok(len) => {
                    // A connection that brings something earns a fresh set of tries.
                    (self.left.start, self.tries) = (self.left.start + len as u64, Tries::midway());
                    if self.left.start == *end {
                        expect_end(body)?;
                        self.body = None;
                    }
                    return Ok(len);
                }
            };
            self.body = None;
            self.tries.after(failure, &*self.file.watch)?;
        }
    }
}

impl Read for Resuming<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match (self.left.end - self.left.start).min(buffer.len() as u64) as usize {
            0 => Ok(0),
            len => self.read_some(&mut buffer[..len]).map_err(io::Error::other),
        }
    }
}

/// The length of the whole file.
fn stated_len(reply: &Reply) -> Option<u64> {
    match header(reply, "content-range") {
        Some(range) => range.rsplit_once('/')?.1.parse().ok(),
        None => body_len(reply).filter(|_| reply.status() == 200),
    }
}

/// It is never empty.
fn stated_range(reply: &Reply) -> Option<Range<u64>> {
    let (first, rest) = header(reply, "content-range")?.strip_prefix("bytes ")?.split_once('-')?;
    let last: u64 = rest.split_once('/')?.0.parse().ok()?;
    Some(first.parse().ok()?..last.checked_add(1)?).filter(|range| !range.is_empty())
}

fn body_len(reply: &Reply) -> Option<u64> {
    header(reply, "content-length")?.parse().ok()
}

/// Seeing the end is also what leaves the connection to the pool.
fn expect_end(body: &mut BodyReader<'static>) -> Result<()> {
    if matches!(body.read(&mut [0]), Ok(1)) { Err(other_range()) } else { Ok(()) }
}

fn read_small(mut body: BodyReader<'static>, len: u64) -> Attempt<Vec<u8>> {
    let mut bytes = vec![0; len as usize];
    body.read_exact(&mut bytes).map_err(cut)?;
    expect_end(&mut body)?;
    Ok(bytes)
}

fn bare(tag: &str) -> &str {
    tag.trim_start_matches("W/").trim_matches('"')
}

fn cut(cause: impl std::fmt::Display) -> Failure {
    Failure::passing(format!("the reply was cut: {cause}"))
}

fn other_range() -> Error {
    unexpected("it is not the range that was asked for")
}

fn changed() -> Error {
    Error::new(ErrorKind::Io, "it changed on the server while it was being read")
        .with_rule("remote.changed")
        .with_hint("run again once nothing writes to it")
}
