//! Folders on a web server and prefixes in a bucket, as listings whose files stay where they are.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, OnceLock};

use ureq::http::Uri;

use super::listing::Listing;
use super::{OpenOptions, folder};
use crate::error::{Error, ErrorKind, Result};
use crate::format::Numbered;
use crate::format::safetensors::index;
use crate::io::Source;
use crate::model::{Model, SideFile};
use crate::remote;
use crate::remote::s3::Bucket;
use crate::remote::{Failure, Http, Known, Listener, Reply, Session, WebFile};

/// What is asked for where nothing can be listed.
const USUAL_SIDE_FILES: [&str; 13] = [
    "README.md",
    "adapter_config.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "config.json",
    "generation_config.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
];
const USUAL_WEIGHTS: [&str; 3] =
    ["adapter_model.safetensors", "model.safetensors", "model.safetensors.index.json"];

/// The model at an `http://` or `https://` address.
pub(super) fn read_web(address: &str, options: &OpenOptions) -> Result<Model> {
    // It is not quoted, since it may have a password or a signature in it.
    let invalid = || Error::invalid("this is no valid web address").with_rule("remote.address");
    let uri = address.replace(' ', "%20").parse::<Uri>().ok();
    let uri = uri.filter(|uri| remote::origin(uri).is_some()).ok_or_else(invalid)?;
    let (path, file) = uri.path().rsplit_once('/').ok_or_else(invalid)?;
    let (scheme, authority) = uri.scheme().zip(uri.authority()).ok_or_else(invalid)?;
    let base = format!("{scheme}://{authority}{path}/");
    let name = percent_encoding::percent_decode_str(file).decode_utf8_lossy().into_owned();
    let shown = remote::shown(&base.parse().map_err(|_| invalid())?);
    let http = Http::new(remote::patience(None))?;
    let store = Store::Web { http, base, name: name.clone(), uri };
    Folder::new(store, shown, options).read(&name)
}

/// The model at `s3://` followed by `address`: an object, or else a prefix.
pub(super) fn read_bucket(address: &str, options: &OpenOptions) -> Result<Model> {
    let (bucket, key) = Bucket::at(address)?;
    let folder = |prefix: &str| {
        let store = Store::Bucket { bucket: bucket.clone(), prefix: prefix.to_owned() };
        Folder::new(store, bucket.address(prefix), options)
    };
    let (prefix, name) = key.split_at(key.rfind('/').map_or(0, |slash| slash + 1));
    let parent = folder(prefix);
    match (!name.is_empty()).then(|| parent.open(name)) {
        Some(Err(error)) if error.kind() == ErrorKind::NotFound => {
            let inner = folder(&format!("{key}/"));
            if inner.list().is_ok_and(|files| !files.is_empty()) {
                inner.read("")
            } else {
                Err(error)
            }
        }
        _ => parent.read(name),
    }
}

/// Tells the caller's listener of a download.
pub(super) fn listener(options: &OpenOptions) -> Listener {
    let listener = options.on_download.clone();
    Arc::new(move |file, done, len| match &listener {
        Some(listener) if listener(file, done, len).is_break() => {
            Err(Error::new(ErrorKind::Cancelled, "the download was stopped"))
        }
        _ => Ok(()),
    })
}

enum Store {
    /// `uri` is the address as it was given, of the file `name` in `base`.
    Web {
        http: Http,
        base: String,
        name: String,
        uri: Uri,
    },
    Bucket {
        bucket: Arc<Bucket>,
        prefix: String,
    },
}

/// Each file's length and ETag, where a listing gave them.
type Files = BTreeMap<String, Option<(u64, String)>>;

struct Folder {
    store: Store,
    /// Ends in `/`.
    shown: String,
    /// The file that was named. Empty if the folder was.
    start: String,
    files: OnceLock<Result<Files>>,
    session: Session,
}

impl Folder {
    fn new(store: Store, shown: String, options: &OpenOptions) -> Self {
        let session = Session::new(listener(options));
        Self { store, shown, start: String::new(), files: OnceLock::new(), session }
    }

    fn read(mut self, name: &str) -> Result<Model> {
        self.start = name.to_owned();
        let mut model = match name {
            "" => folder::read(&self)?,
            // Asked first, so that a refusal is told once and not for every shard.
            _ => self.open(name).and_then(|_| folder::read_named(&self, name))?,
        };
        self.session.take_notes().into_iter().for_each(|note| model.notes.push(note));
        Ok(model)
    }

    fn list(&self) -> Result<&Files> {
        let list = || match &self.store {
            Store::Web { .. } => self.probe(),
            Store::Bucket { bucket, prefix } => match list_bucket(bucket, prefix) {
                // One may have the right to read objects and not to list them.
                Err(error) if is_forbidden(&error) && !self.start.is_empty() => self.probe(),
                listed => listed,
            },
        };
        let files = self.files.get_or_init(|| list().map_err(|error| error.in_file(self)));
        files.as_ref().map_err(Error::restated)
    }

    /// Asks for the usual files by name.
    fn probe(&self) -> Result<Files> {
        let set = Numbered::parse(&self.start);
        if set.is_some_and(|set| matches!(set.extension, ".gguf" | ".zt")) {
            return Ok(Files::new());
        }
        let mut names = Vec::from(USUAL_SIDE_FILES.map(String::from));
        names.extend(set.map(|set| set.single() + index::SUFFIX));
        names.extend(USUAL_WEIGHTS.map(String::from).into_iter().filter(|_| self.start.is_empty()));
        Session::each(&names, |name| _ = self.open(name));
        let (mut files, mut denial) = (Files::new(), None);
        for name in names {
            match self.open(&name) {
                Ok(_) => _ = files.insert(name, None),
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                // A store that hides its listing says this of what it lacks.
                Err(error) if is_forbidden(&error) => denial = Some(error),
                Err(error) => return Err(error),
            }
        }
        denial.filter(|_| files.is_empty() && self.start.is_empty()).map_or(Ok(files), Err)
    }
}

impl Listing for Folder {
    fn names(&self) -> Result<Vec<String>> {
        Ok(self.list()?.keys().cloned().collect())
    }

    fn open(&self, name: &str) -> Result<Source> {
        let shown = format!("{}{name}", self.shown);
        match &self.store {
            Store::Web { http, base, name: given, uri } => {
                let path = Vec::from_iter(name.split('/').map(remote::encoded)).join("/");
                // A signature may well be for the whole folder.
                let query = uri.query().map(|query| format!("?{query}")).unwrap_or_default();
                let uri = match name == given {
                    true => Ok(uri.clone()),
                    false => format!("{base}{path}{query}").parse(),
                };
                let uri =
                    uri.map_err(|_| Error::invalid("its name is too long").in_file(&shown))?;
                self.session.open(&shown, WebFile::new(http, uri, None, explain), Known::Nothing)
            }
            Store::Bucket { bucket, prefix } => {
                let listed =
                    self.files.get().and_then(|files| files.as_ref().ok()?.get(name)?.clone());
                let known =
                    listed.map_or(Known::Nothing, |(len, etag)| Known::Listed { etag, len });
                self.session.open(&shown, bucket.object(&format!("{prefix}{name}")), known)
            }
        }
    }

    fn prepare(&self, names: &[String]) {
        let is_weights = |name: &str| crate::format::by_extension(name).is_some();
        // A fault is met again when the file is read.
        Session::each(names, |name| {
            let _ = self.open(name).and_then(|file| file.read_vec(0, is_weights(name).into()));
        });
    }

    fn label(&self) -> Option<String> {
        self.shown.rsplit('/').nth(1).map(str::to_owned)
    }
}

impl fmt::Display for Folder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.shown)
    }
}

/// Goes only into the folders that may hold side files, since a prefix may have thousands.
fn list_bucket(bucket: &Bucket, prefix: &str) -> Result<Files> {
    let top = bucket.list(prefix, "")?;
    let mut files = Files::from_iter(top.files);
    for folder in top.folders {
        if SideFile::is_side_file(&format!("{folder}config.json")) {
            files.extend(bucket.list(prefix, &folder)?.files);
        }
    }
    let is_hidden = |name: &str| name.split('/').any(|part| part.starts_with('.'));
    files.retain(|name, _| SideFile::is_contained(name) && !is_hidden(name));
    Ok(files)
}

fn is_forbidden(error: &Error) -> bool {
    error.rule() == Some("remote.forbidden")
}

fn explain(reply: &Reply) -> Failure {
    let hint = match reply.status().as_u16() {
        401 => "use a signed address, or USER:PASSWORD@HOST; for the Hub, use hf://",
        403 => "a signed address may have expired; check that, and your rights",
        _ => "check the address",
    };
    match remote::denial(reply, None) {
        Failure::Lasting(error) => error.with_hint(hint).into(),
        passing => passing,
    }
}
