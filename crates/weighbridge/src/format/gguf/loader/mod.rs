//! Will llama.cpp load it? A GGUF's keys and tensors, held to its architecture.
//!
//! Only what is sure counts as a fault. Whatever the [table] cannot tell passes, and so does a
//! model that the loader takes and that llama.cpp then fails to run.

pub(crate) mod chat_template;
mod companions;
mod formula;
mod settings;
mod table;
mod tensors;
mod vocabulary;

use indexmap::{IndexMap, IndexSet};

use super::known_keys;
use crate::error::{Error, ErrorKind};
use crate::model::{Metadata, Model};

const ARCHITECTURE: &str = "general.architecture";
/// Fucina's files have planes in place of matrices, and are not for llama.cpp.
const FUCINA_PLANES: &str = "fucina.ptqtp.version";

#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) enum Subject {
    Model,
    Key(String),
    Tensor(String),
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Fault {
    pub(crate) rule: &'static str,
    pub(crate) subject: Subject,
    pub(crate) message: String,
}

#[derive(Default)]
pub(crate) struct Findings {
    pub(crate) checks: Vec<String>,
    pub(crate) warnings: Vec<String>,
    pub(crate) faults: IndexSet<Fault>,
}

/// What llama.cpp would say to `model`, but for its keys' types, which [`known_keys`] answers for.
pub(crate) fn check(model: &Model) -> Findings {
    let mut found = Findings::default();
    check_by_kind(model, &mut found);
    found
}

/// The same with the keys' types. A wrong one is a fault only if the loader reads that key.
pub(crate) fn check_with_types(model: &Model) -> Findings {
    let mut found = Findings::default();
    let read = check_by_kind(model, &mut found);
    for (key, value) in known_keys::faults(&model.metadata).iter() {
        let (rule, message) = known_keys::complaint(&model.metadata, key, value);
        if read.iter().any(|it| it == key || (it.ends_with('.') && key.starts_with(it))) {
            found.of_key(rule, key, message);
        } else {
            found.warnings.push(format!("key '{key}': {message}"));
        }
    }
    found
}

/// Returns the keys that llama.cpp reads of such a file. One that ends in a dot is a prefix.
fn check_by_kind(model: &Model, found: &mut Findings) -> Vec<String> {
    let keys = &model.metadata;
    let mut read = vec![ARCHITECTURE];
    match (keys.string("general.type"), keys.string(ARCHITECTURE)) {
        (Some("adapter"), _) => {
            found.checks.push("the keys and pairs of tensors of a LoRA adapter".into());
            companions::check_adapter(model, found);
            read.push("adapter.");
        }
        (Some("imatrix"), _) => {
            found.checks.push("the sums and counts of an importance matrix".into());
            companions::check_imatrix(model, found);
        }
        (_, Some("clip")) => {
            found.warnings.push("a projector is not checked against its architecture".into());
        }
        (_, Some(name)) if table::knows(name) => return check_model(model, name, found),
        (_, name) => check_unknown(model, name, found),
    }
    read.into_iter().map(str::to_owned).collect()
}

fn check_model(model: &Model, architecture: &str, found: &mut Findings) -> Vec<String> {
    let tokens = check_tokenizer(&model.metadata, architecture, found);
    let read = [ARCHITECTURE, "general.file_type", "tokenizer.ggml.", "tokenizer.chat_template"];
    let mut read = Vec::from(read.map(str::to_owned));
    if model.tensors().is_empty() {
        found.warnings.push("it has no tensors, so it loads only as a vocabulary".into());
        return read;
    }
    let facts = table::facts(model, architecture, tokens);
    read.extend(settings::check(&facts, found).into_iter().map(str::to_owned));
    if model.metadata.get(FUCINA_PLANES).is_some() {
        found.checks.push(format!("the keys that llama.cpp needs for '{architecture}'"));
        found.warnings.push("its ternary planes are for Fucina, not for llama.cpp".into());
    } else {
        found
            .checks
            .push(format!("the keys and tensors that llama.cpp needs for '{architecture}'"));
        tensors::check(model, &facts, found);
    }
    read
}

/// GGUF also serves other runtimes, and llama.cpp has more architectures than the table.
fn check_unknown(model: &Model, architecture: Option<&str>, found: &mut Findings) {
    let keys = &model.metadata;
    let layer_count = |name: &str| keys.get(&format!("{name}.block_count"));
    let mut names = keys.iter().filter_map(|(key, _)| key.strip_suffix(".block_count"));
    let meant = names.find(|name| table::knows(name));
    match (architecture, meant) {
        (None, Some(_)) if keys.get(ARCHITECTURE).is_none() => found.missing_key(ARCHITECTURE),
        (Some(name), Some(meant)) if layer_count(name).is_none() => {
            let message = format!("it is '{name}', but the settings are those of '{meant}'");
            found.of_key("gguf.architecture", ARCHITECTURE, message);
        }
        (Some(name), _) => found.warnings.push(format!(
            "the architecture '{name}' is unknown, so its keys and tensors are not checked"
        )),
        (None, _) => found.warnings.push("it names no architecture, which llama.cpp needs".into()),
    }
    if keys.get(vocabulary::MODEL).is_some() {
        check_tokenizer(keys, architecture.unwrap_or_default(), found);
    }
}

fn check_tokenizer(keys: &Metadata, architecture: &str, found: &mut Findings) -> Option<u64> {
    let tokens = vocabulary::check(keys, architecture, found);
    let has_template = chat_template::check(keys, found);
    found.checks.push(match has_template {
        true => "the vocabulary, its special tokens and the chat template".into(),
        false => "the vocabulary and its special tokens".into(),
    });
    tokens
}

impl Findings {
    fn of_model(&mut self, rule: &'static str, message: String) {
        self.faults.insert(Fault { rule, subject: Subject::Model, message });
    }

    fn of_key(&mut self, rule: &'static str, key: &str, message: String) {
        self.faults.insert(Fault { rule, subject: Subject::Key(key.into()), message });
    }

    fn of_tensor(&mut self, rule: &'static str, name: &str, message: impl Into<String>) {
        let (subject, message) = (Subject::Tensor(name.into()), message.into());
        self.faults.insert(Fault { rule, subject, message });
    }

    fn missing_key(&mut self, key: &str) {
        self.of_key("gguf.missing_key", key, "llama.cpp needs it, and it is missing".into());
    }
}

impl Fault {
    pub(crate) fn to_error(&self, kind: ErrorKind) -> Error {
        let error = Error::new(kind, self.message.clone()).with_rule(self.rule);
        match &self.subject {
            Subject::Model => error,
            Subject::Key(key) => error.at_key(key),
            Subject::Tensor(name) => error.in_tensor(name),
        }
    }
}

/// One error for each rule, since a wrong setting can put hundreds of tensors at fault.
pub(super) fn by_rule(faults: &IndexSet<Fault>) -> impl Iterator<Item = Error> {
    let mut groups = IndexMap::<_, Vec<_>>::new();
    for fault in faults {
        groups.entry(fault.rule).or_default().push(fault.to_error(ErrorKind::Malformed));
    }
    groups.into_iter().filter_map(|(rule, errors)| {
        let what = match rule {
            "gguf.missing_tensor" => "tensors are missing",
            "gguf.surplus_tensor" => "tensors are surplus",
            "gguf.shape" => "tensors have the wrong shape",
            "gguf.missing_key" => "keys are missing",
            _ => "keys are wrong",
        };
        Error::all(errors, what).err()
    })
}

/// `name` with `#` for each number between dots, as the table writes it.
pub(crate) fn without_numbers(name: &str) -> String {
    let is_number = |word: &str| !word.is_empty() && word.bytes().all(|it| it.is_ascii_digit());
    Vec::from_iter(name.split('.').map(|word| if is_number(word) { "#" } else { word })).join(".")
}
