//! Folders on a web server and prefixes in a bucket, as listings whose files stay where they are.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use ureq::http::Uri;

use super::listing::Listing;
use super::{OpenOptions, folder};
use crate::error::{Error, ErrorKind, Result};
use crate::format::Numbered;
use crate::format::safetensors::index;
use crate::io::Source;
use crate::io::remote::Watch;
use crate::model::{Model, SideFile};
use crate::remote;
use crate::remote::s3::Bucket;
use crate::remote::{Failure, Http, Known, Listener, Reply, Session, WebFile};

/// What is asked for where nothing can be listed, beside the files that loaders read.
const USUAL_DOCUMENTS: [&str; 4] = ["README.md", "LICENSE", "LICENSE.txt", "NOTICE"];
const USUAL_ADAPTERS: [&str; 2] = ["adapter_model.bin", "adapter_model.safetensors"];
const USUAL_WEIGHTS: [&str; 6] = [
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "diffusion_pytorch_model.safetensors",
    "diffusion_pytorch_model.safetensors.index.json",
];
/// Fetching so much costs less than waiting for one more reply later.
const SMALL_FILE: u64 = 64 << 10;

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
    bucket.stop_on(watch(options));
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

/// Ends a pause between tries once the caller wants to stop.
pub(super) fn watch(options: &OpenOptions) -> Watch {
    let is_stopped = options.is_stopped.clone();
    Arc::new(move || match is_stopped.as_ref().is_some_and(|is_stopped| is_stopped()) {
        true => Err(Error::new(ErrorKind::Cancelled, "the work was interrupted")),
        false => Ok(()),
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
    /// Whether `files` come from asking for the usual names.
    is_probed: AtomicBool,
    session: Session,
    options: OpenOptions,
}

impl Folder {
    fn new(store: Store, shown: String, options: &OpenOptions) -> Self {
        let (session, options) = (Session::new(listener(options), watch(options)), options.clone());
        let (start, files, is_probed) = Default::default();
        Self { store, shown, start, files, is_probed, session, options }
    }

    fn read(mut self, name: &str) -> Result<Model> {
        self.start = name.to_owned();
        let mut model = match name {
            "" => folder::read(&self)?,
            // Asked first, so that a refusal is told once and not for every shard.
            _ => self.open(name).and_then(|_| folder::read_named(&self, name))?,
        };
        self.session.take_notes().into_iter().for_each(|note| model.notes.push(note));
        if self.is_probed.load(Ordering::Relaxed) && self.hides_absence() {
            model.notes.push(format!(
                "{self} denies access to files that do not exist, so those it denies count as absent"
            ));
        }
        Ok(model)
    }

    fn list(&self) -> Result<&Files> {
        let list = || match &self.store {
            Store::Web { .. } => self.probe(),
            Store::Bucket { bucket, prefix } => {
                match list_bucket(bucket, prefix, &self.options.side_files) {
                    // One may have the right to read objects and not to list them.
                    Err(error) if is_forbidden(&error) && !self.start.is_empty() => self.probe(),
                    listed => listed,
                }
            }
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
        self.is_probed.store(true, Ordering::Relaxed);
        let weights = USUAL_WEIGHTS.into_iter().filter(|_| self.start.is_empty());
        let names = SideFile::usual_names().chain(USUAL_DOCUMENTS).chain(USUAL_ADAPTERS);
        let mut names = Vec::from_iter(names.chain(weights).map(String::from));
        names.extend(set.map(|set| set.single() + index::SUFFIX));
        Session::each(&names, |name| _ = self.open(name));
        let mut files = Files::new();
        for name in names {
            files.extend(self.is_served(&name)?.then_some((name, None)));
        }
        match self.open(SideFile::CONFIG) {
            Err(denial) if is_forbidden(&denial) && files.is_empty() && self.start.is_empty() => {
                Err(denial)
            }
            _ => Ok(files),
        }
    }

    fn is_served(&self, name: &str) -> Result<bool> {
        match self.open(name) {
            Ok(_) => Ok(self.start.is_empty() || !self.answers_anything()),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
            Err(error) if is_forbidden(&error) && self.hides_absence() => Ok(false),
            Err(error) => Err(error),
        }
    }

    /// No model has every kind of config, but some servers have a page for any address.
    fn answers_anything(&self) -> bool {
        folder::CONFIGS.iter().all(|name| self.open(name).is_ok())
    }

    /// A store that hides its listing denies access to what it lacks. Any other says "not found" of
    /// some config, since no model has them all, and its denials then hide a file.
    fn hides_absence(&self) -> bool {
        let kinds = folder::CONFIGS.map(|name| self.open(name).err().map(|error| error.kind()));
        !kinds.contains(&Some(ErrorKind::NotFound)) && kinds.iter().any(Option::is_some)
    }
}

impl Listing for Folder {
    fn names(&self) -> Result<Vec<String>> {
        Ok(self.list()?.keys().cloned().collect())
    }

    fn has(&self, name: &str) -> Result<bool> {
        match self.files.get() {
            Some(Ok(files)) if !self.is_probed.load(Ordering::Relaxed) && !name.contains('/') => {
                Ok(files.contains_key(name))
            }
            _ => self.is_served(name),
        }
    }

    fn options(&self) -> &OpenOptions {
        &self.options
    }

    fn open(&self, name: &str) -> Result<Source> {
        let shown = format!("{}{name}", self.shown);
        // A file of weights states its own length, and an index is JSON.
        let states_len = name == self.start || crate::format::by_extension(name).is_some();
        let unknown = Known::Nothing { states_len: states_len && !name.contains('/') };
        match &self.store {
            Store::Web { http, base, name: given, uri } => {
                let path = remote::encoded_path(name);
                // A signature may well be for the whole folder.
                let query = uri.query().map(|query| format!("?{query}")).unwrap_or_default();
                let uri = match name == given {
                    true => Ok(uri.clone()),
                    false => format!("{base}{path}{query}").parse(),
                };
                let uri =
                    uri.map_err(|_| Error::invalid("its name is too long").in_file(&shown))?;
                self.session.open(&shown, WebFile::new(http, uri, None, explain), unknown)
            }
            Store::Bucket { bucket, prefix } => {
                let listed =
                    self.files.get().and_then(|files| files.as_ref().ok()?.get(name)?.clone());
                let known = listed.map_or(unknown, |(len, etag)| Known::Listed { etag, len });
                self.session.open(&shown, bucket.object(&format!("{prefix}{name}")), known)
            }
        }
    }

    fn prepare(&self, names: &[String]) {
        prepare(names, |name| self.open(name));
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

/// Opens `names` several at a time, and fetches the start of weights and all of small files.
pub(super) fn prepare(names: &[String], open: impl Fn(&str) -> Result<Source> + Sync) {
    // A fault is met again when the file is read.
    Session::each(names, |name| {
        let Ok(file) = open(name) else { return };
        let is_weights = crate::format::by_extension(name).is_some();
        let _ = file.read_vec(0, (is_weights || file.len() <= SMALL_FILE).into());
    });
}

/// Goes only into the folders that may hold side files, since a prefix may have thousands.
fn list_bucket(bucket: &Bucket, prefix: &str, asked: &[String]) -> Result<Files> {
    let top = bucket.list(prefix, "")?;
    let mut files = Files::from_iter(top.files);
    for folder in top.folders {
        let holds = |name| SideFile::is_read_by_loaders(&format!("{folder}{name}"));
        let is_asked = |pattern: &String| pattern.starts_with(&folder);
        if holds(SideFile::CONFIG)
            || holds("a.jinja")
            || folder == "custom_generate/"
            || asked.iter().any(is_asked)
        {
            files.extend(bucket.list(prefix, &folder)?.files);
        }
    }
    let is_hidden = |name: &str| name.split('/').any(|part| part.starts_with('.'));
    files.retain(|name, _| crate::io::is_contained(name) && !is_hidden(name));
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
