//! Choosing a model's side files among the files of its folder.
//!
//! People keep keys, logs and training data beside their weights, so a file belongs to the model
//! only if a loader reads it, if it is the card or the licence, or if the caller asks for it.

use std::collections::BTreeMap;

use regex_lite::Regex;
use serde::Deserialize;
use serde_json::Value;

use super::OpenOptions;
use super::folder::ADAPTER_CONFIG;
use super::listing::Listing;
use crate::error::{Error, ErrorKind, Result};
use crate::io::is_contained;
use crate::model::{Model, SideFile, limits};

/// The files in which `auto_map` may name the model's own code.
const NAMING_CODE: [&str; 5] = [
    SideFile::CONFIG,
    "preprocessor_config.json",
    "processor_config.json",
    "tokenizer_config.json",
    "video_preprocessor_config.json",
];
const TOKENIZER_SETTINGS: [&str; 4] =
    ["tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt"];
const GENERATION_CODE: &str = "custom_generate/generate.py";
/// sentence-transformers lists its modules here. One that holds others lists them in its config.
const MODULES: &str = "modules.json";
const ROUTER_CONFIGS: [&str; 2] = ["router_config.json", SideFile::CONFIG];

#[derive(Deserialize)]
struct NamedCode {
    auto_map: Option<Value>,
    custom_pipelines: Option<Value>,
}

#[derive(Deserialize)]
struct Module {
    path: String,
    r#type: String,
}

#[derive(Deserialize)]
struct Router {
    /// By the name of each module's folder.
    types: BTreeMap<String, Value>,
}

/// The side files among `names`, with those that they refer to, sorted by name.
pub(super) fn choose(listing: &dyn Listing, names: &[String]) -> Result<Vec<SideFile>> {
    let mut chosen = Chosen::asked(listing, names)?;
    let is_wanted = |name: &&String| SideFile::is_read_by_loaders(name) || is_card_or_licence(name);
    chosen.add(names.iter().filter(is_wanted).cloned())?;

    // A file that does not parse names nothing. Whatever needs its settings reports the fault.
    let mut classes = String::new();
    for named in NAMING_CODE.iter().filter_map(|name| chosen.files.get(*name)?.json().ok()) {
        let NamedCode { auto_map, custom_pipelines } = named;
        classes.extend(auto_map.iter().chain(&custom_pipelines).map(Value::to_string));
    }
    let modules = chosen.files.get(MODULES).and_then(|file| file.json::<Vec<Module>>().ok());
    for Module { path, r#type } in modules.into_iter().flatten() {
        if !r#type.starts_with("sentence_transformers.") {
            classes += &format!("\"{type}\"");
        }
        let is_router = r#type.ends_with(".Router") || r#type.ends_with(".Asym");
        chosen.add_module(&path, is_router)?;
    }
    let code = captures(r#"["-](\w[\w-]*)\.\w+""#, &classes)
        .map(|module| format!("{}.py", module.rsplit("--").next().unwrap_or_default()));
    chosen
        .add_code(code.chain(names.iter().filter(|n| *n == GENERATION_CODE).cloned()).collect())?;
    Ok(chosen.files.into_values().collect())
}

/// The files of `listing` that the caller asks for, and no others.
pub(super) fn only_asked(listing: &dyn Listing) -> Result<Vec<SideFile>> {
    if listing.options().side_files.is_empty() {
        return Ok(Vec::new());
    }
    Ok(Chosen::asked(listing, &listing.names()?)?.files.into_values().collect())
}

/// Refuses a pattern that brought no file: the copy would lack what the caller meant it to have.
pub(super) fn check_asked(options: &OpenOptions, model: &Model) -> Result<()> {
    for pattern in &options.side_files {
        let asked = matcher(std::slice::from_ref(pattern));
        if !model.side_files.iter().any(|file| asked.is_match(file.name())) {
            let hint = match model.container().filter(|it| it.in_folder().is_self_contained) {
                Some(container) => {
                    format!(
                        "a {} file is self-contained, so the other files in its folder are \
                         not read",
                        container.format()
                    )
                }
                None => {
                    "paths are relative to the model's folder, and hidden files never match".into()
                }
            };
            let error = Error::invalid(format!(
                "no side file (config, tokenizer or other file beside the weights) matches \
                 '{pattern}'"
            ));
            return Err(error.with_rule("side_file.unmatched").with_hint(hint));
        }
    }
    Ok(())
}

/// The side files of the folder that the caller names for `model`'s config and tokenizer.
pub(super) fn of_config_folder(listing: &dyn Listing, model: &Model) -> Result<Vec<SideFile>> {
    let mut names = listing.names()?;
    // With that file, full weights would pass for an adapter.
    if !model.tensors().iter().any(|tensor| tensor.name().contains("lora_")) {
        names.retain(|name| name != ADAPTER_CONFIG);
    }
    let files = choose(listing, &names)?;
    if files.iter().any(|file| SideFile::is_read_by_loaders(file.name())) {
        return Ok(files);
    }
    let error = Error::new(ErrorKind::NotFound, "there is no config and no tokenizer here");
    Err(error.with_rule("open.no_config").in_file(listing))
}

/// Gives `model` these files in place of its own of the same kinds. A tokenizer is replaced whole,
/// since a file that stayed behind would add its tokens or its template to the new one.
pub(super) fn replace(model: &mut Model, given: Vec<SideFile>) {
    let is_template = |name: &str| name.contains("chat_template");
    let has_vocabulary = given.iter().any(|file| is_vocabulary(file.name()));
    let has_template = given.iter().any(|file| is_template(file.name()));
    let is_replaced = |name: &str| {
        given.iter().any(|file| file.name() == name)
            || has_vocabulary && (is_vocabulary(name) || TOKENIZER_SETTINGS.contains(&name))
            || (has_vocabulary || has_template) && is_template(name)
    };
    model.side_files.retain(|file| !is_replaced(file.name()));
    model.provenance.neighbours.retain(|file| !is_replaced(file.name()));
    model.side_files.extend(given);
}

fn is_vocabulary(name: &str) -> bool {
    let marks = ["tokenizer.json", "tekken.json", "vocab", ".model", ".tiktoken", ".bpe", ".spm"];
    !name.contains('/')
        && SideFile::is_read_by_loaders(name)
        && marks.iter().any(|mark| name.contains(mark))
}

/// The file `name`, which is there.
pub(super) fn open(listing: &dyn Listing, name: &str) -> Result<SideFile> {
    match listing.local_path() {
        Some(folder) if !matcher(&listing.options().side_files).is_match(name) => {
            SideFile::in_folder(folder, name)
        }
        _ => SideFile::checked(name, &listing.open(name)?),
    }
}

/// Matches the names that any of `globs` does.
fn matcher(globs: &[String]) -> Regex {
    let translated =
        |glob: &String| regex_lite::escape(glob).replace(r"\*", ".*").replace(r"\?", ".");
    let patterns = Vec::from_iter(globs.iter().map(translated));
    Regex::new(&format!("^(?:{})$", patterns.join("|"))).expect("all else is escaped")
}

struct Chosen<'a> {
    listing: &'a dyn Listing,
    /// How many names have been looked for.
    sought: u64,
    files: BTreeMap<String, SideFile>,
}

impl<'a> Chosen<'a> {
    /// Starts with those of `names` that the caller asks for.
    fn asked(listing: &'a dyn Listing, names: &[String]) -> Result<Self> {
        let globs = &listing.options().side_files;
        let (mut chosen, asked) =
            (Self { listing, sought: 0, files: BTreeMap::new() }, matcher(globs));
        chosen.add(names.iter().filter(|name| asked.is_match(name)).cloned())?;
        // These may lie deeper than the listing goes, or on a server that has none.
        chosen.add(globs.iter().filter(|glob| !glob.contains(['*', '?'])).cloned())?;
        Ok(chosen)
    }

    /// Adds those of `names` that are there.
    fn add(&mut self, names: impl IntoIterator<Item = String>) -> Result<()> {
        let is_new = |name: &String| SideFile::is_side_file(name) && !self.files.contains_key(name);
        let names = Vec::from_iter(names.into_iter().filter(is_new));
        self.sought += names.len() as u64;
        limits::SIDE_FILES.check(self.sought).map_err(|error| error.in_file(self.listing))?;
        self.listing.prepare(&names);
        for name in names {
            if self.listing.has(&name)? {
                self.files.insert(name.clone(), open(self.listing, &name)?);
            }
        }
        Ok(())
    }

    /// The files of the sentence-transformers module in `folder`, with its weights.
    fn add_module(&mut self, folder: &str, is_router: bool) -> Result<()> {
        let within = |name: &str| format!("{folder}/{name}").trim_start_matches('/').to_owned();
        if is_contained(folder) {
            self.add(SideFile::usual_names().map(within))?;
            // The pickle is only an older copy of the safetensors file.
            for weights in SideFile::MODULE_WEIGHTS.map(within) {
                self.add([weights.clone()])?;
                if self.files.contains_key(&weights) {
                    break;
                }
            }
        }
        let config = ROUTER_CONFIGS.iter().find_map(|name| self.files.get(&within(name)));
        let router = config.filter(|_| is_router).and_then(|file| file.json::<Router>().ok());
        let mut inner = router.into_iter().flat_map(|router| router.types.into_keys());
        inner.try_for_each(|name| self.add_module(&within(&name), false))
    }

    /// Python files, with the modules that they import from their own folder, as transformers
    /// loads them, and the vocabularies that they name.
    fn add_code(&mut self, mut pending: Vec<String>) -> Result<()> {
        let mut seen = std::collections::HashSet::new();
        while let Some(name) = pending.pop() {
            self.add([name.clone()])?;
            let Some(file) = self.files.get(&name).filter(|_| seen.insert(name.clone())) else {
                continue;
            };
            let bytes = match file.read() {
                Err(error) if error.kind() != ErrorKind::Io => continue,
                bytes => bytes?,
            };
            // Only its ASCII matters here, and Python allows other encodings.
            let code = String::from_utf8_lossy(&bytes);
            let folder = &name[..name.rfind('/').map_or(0, |slash| slash + 1)];
            let modules = captures(r"(?m)^\s*(?:from|import)\s+\.(\w[\w.]*)", &code);
            let lists = captures(r"(?m)^\s*from\s+\.\s+import\s+(\([^)]*|.*)", &code);
            let listed = lists.flat_map(|list| list.split(',')).filter_map(|item| {
                item.trim_start_matches(['(', ' ', '\n', '\r']).split_whitespace().next()
            });
            let path = |module: &str| format!("{folder}{}.py", module.replace('.', "/"));
            pending.extend(modules.chain(listed).map(path));
            let tables = captures(r"(?i)vocab_files_names[^={\n]*=\s*\{([^}]*)", &code);
            let vocabularies = tables.flat_map(|table| captures(r#":\s*["']([^"']+)"#, table));
            self.add(vocabularies.map(str::to_owned))?;
        }
        Ok(())
    }
}

/// The first group of each match of `pattern`.
fn captures<'t>(pattern: &str, text: &'t str) -> impl Iterator<Item = &'t str> + use<'t> {
    let pattern = Regex::new(pattern).expect("the patterns of this file are valid");
    let groups = pattern.captures_iter(text).filter_map(|found| found.get(1));
    Vec::from_iter(groups.map(|group| group.as_str())).into_iter()
}

fn is_card_or_licence(name: &str) -> bool {
    let name = name.to_ascii_uppercase();
    let stem = name.strip_suffix(".MD").or(name.strip_suffix(".TXT")).unwrap_or(&name);
    // As in `LICENSE-MIT` and `MODEL_LICENSE`.
    let stem = stem.strip_prefix("MODEL_").unwrap_or(stem).split('-').next().unwrap_or_default();
    let is_known = matches!(stem, "LICENSE" | "LICENCE" | "COPYING" | "NOTICE" | "USE_POLICY");
    name == "README.MD" || (is_known && !name.contains('/'))
}
