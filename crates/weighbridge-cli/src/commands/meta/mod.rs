//! `weigh meta`: showing keys, and writing a copy with some changed.

pub(super) mod parse;
mod show;

use std::collections::{BTreeMap, HashSet};
use std::io::IsTerminal;
use std::path::{Path, PathBuf};

use clap::{ArgGroup, Args};
use weighbridge::{ConvertOptions, Format, Metadata, Model, Plan, Value, escape};

pub(super) use self::show::abridged;
use crate::args::{SOURCE_HELP, WorkerArgs};
use crate::console::Console;
use crate::failure::{Answer, Failure, Outcome};
use crate::jobs::{Digests, Source, ValueRow};
use crate::table;

/// Show metadata, or change it without touching any tensor's bytes
#[derive(Args)]
#[command(group(ArgGroup::new("edits").multiple(true).requires("target").conflicts_with("json")))]
#[command(group(ArgGroup::new("target").requires("edits")))]
#[command(mut_arg("threads", |arg| arg.requires("edits")))]
#[command(mut_arg("no_digests", |arg| arg.requires("edits")))]
#[command(mut_arg("memory", |arg| arg.requires("edits")))]
pub(crate) struct Meta {
    #[arg(value_name = "SRC", help = SOURCE_HELP)]
    source: PathBuf,

    /// Print this key's whole value. With --in-place: more models to change alike
    #[arg(value_name = "KEY")]
    rest: Vec<PathBuf>,

    /// Set a key. One that llama.cpp reads gets the type that it needs, and any other keeps its
    /// type or is a string, unless TYPE says u32, f32, bool and so on, or [u32] for a JSON array
    #[arg(long, value_name = "KEY[:TYPE]=VALUE", group = "edits")]
    set: Vec<String>,

    /// Set a key to the text of a file
    #[arg(long, value_name = "KEY=PATH", group = "edits")]
    set_file: Vec<String>,

    /// Remove a key
    #[arg(long, value_name = "KEY", group = "edits")]
    unset: Vec<String>,

    /// Write the changed model here
    #[arg(short, long, value_name = "DST", group = "target")]
    output: Option<PathBuf>,

    /// Replace SRC, a single file or a split GGUF, once its changed copy is whole
    #[arg(long, group = "target")]
    in_place: bool,

    /// Replace an existing DST
    #[arg(long, requires = "edits")]
    force: bool,

    /// Accept the loss that a refusal names, such as a pre-tokenizer that llama.cpp may not know
    #[arg(long, value_name = "NAME", requires = "edits")]
    allow_loss: Vec<String>,

    /// Print JSON
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    digests: Digests,

    #[command(flatten)]
    workers: WorkerArgs,
}

impl Meta {
    pub(crate) fn run(self, console: &Console) -> Outcome {
        match (&self.output, &self.rest[..]) {
            _ if self.in_place => return self.change_in_place(console),
            (Some(output), []) => {
                let plan = self.plan(&self.source, output, &self.texts(console)?, console)?;
                console.stop_cleanly_on_interrupt()?;
                console.notes(plan.run()?.notes());
            }
            (None, [] | [_]) => {
                let model = self.open(&self.source, console)?.with_training_state()?;
                self.show(model.metadata(), console)?;
            }
            (Some(_), _) => return Err(Failure::usage("-o takes one model and no KEY")),
            (None, _) => return Err(Failure::usage("one KEY of one model is shown at a time")),
        }
        Ok(Answer::Yes)
    }

    fn open(&self, source: &Path, console: &Console) -> Outcome<Model> {
        Source::Path(source.into()).open(&self.digests.opening(console).stream(true), console)
    }

    /// Nothing is written unless the edit suits every model.
    fn change_in_place(&self, console: &Console) -> Outcome {
        let texts = self.texts(console)?;
        let report = |source: &Path, failure: Failure| {
            if self.rest.is_empty() || failure.is_cancelled() {
                return Err(failure);
            }
            console.error(&failure.naming(&console.without_secrets(&source.to_string_lossy())));
            Ok(Answer::Failed)
        };
        let (mut plans, mut seen, mut answer) = (Vec::new(), HashSet::new(), Answer::Yes);
        for source in [&self.source].into_iter().chain(&self.rest) {
            match self.plan(source, source, &texts, console) {
                // A pattern such as *.gguf names a split model once for each part.
                Ok(plan) if !seen.insert(place(&plan)) => {}
                Ok(plan) => plans.push((source, plan)),
                Err(failure) => answer = report(source, failure)?,
            }
        }
        if answer != Answer::Yes {
            console.notes(&["no model was changed".into()]);
            return Ok(answer);
        }
        console.stop_cleanly_on_interrupt()?;
        for (source, plan) in plans {
            match plan.run() {
                Ok(done) => console.notes(done.notes()),
                Err(error) => answer = report(source, error.into())?,
            }
        }
        Ok(answer)
    }

    fn show(&self, metadata: &Metadata, console: &Console) -> Outcome<()> {
        let key_json = |(key, value)| ValueRow::new(Some(key), value);
        let row =
            |(key, value): (&str, &Value)| [key.to_owned(), value.type_name(), abridged(value)];
        let Some(key) = &self.rest.first().map(|key| key.to_string_lossy()) else {
            return match self.json {
                true => console.json(&BTreeMap::from([(
                    "keys",
                    Vec::from_iter(metadata.iter().map(key_json)),
                )])),
                false => console
                    .print(&table::render(["key", "type", "value"], metadata.iter().map(row))),
            };
        };
        let value = metadata.get(key).ok_or_else(|| no_such_key(key))?;
        match value.as_str() {
            _ if self.json => console.json(&ValueRow::new(Some(key), value)),
            // Exactly, so that `--set-file` takes it back.
            Some(text) if !std::io::stdout().is_terminal() => console.print(text),
            Some(text) => {
                console.print(&String::from_iter(text.split('\n').map(|line| escape(line) + "\n")))
            }
            None => console.print(&format_args!("{value}\n")),
        }
    }

    /// The keys of `--set-file` with their texts. Each is read once, since it may be a pipe.
    fn texts(&self, console: &Console) -> Outcome<Vec<(&str, String)>> {
        self.set_file.iter().map(|it| parse::file_assignment(it, console)).collect()
    }

    fn edit(&self, metadata: &mut Metadata, texts: &[(&str, String)]) -> Outcome<()> {
        for key in &self.unset {
            metadata.remove(key).ok_or_else(|| no_such_key(key))?;
        }
        for assignment in &self.set {
            let (key, value) = parse::assignment(assignment, metadata)?;
            metadata.set(key, value);
        }
        for (key, text) in texts {
            metadata.set(key, text.clone());
        }
        Ok(())
    }

    fn plan(
        &self,
        source: &Path,
        destination: &Path,
        texts: &[(&str, String)],
        console: &Console,
    ) -> Outcome<Plan> {
        let mut model = self.open(source, console)?;
        self.edit(model.metadata_mut(), texts)?;
        let workers = self.workers.workers(console);
        let mut options =
            ConvertOptions::new().raw(true).wrap(true).force(self.force).workers(workers);
        options = self.allow_loss.iter().fold(options, ConvertOptions::allow_loss);
        if !self.in_place {
            options = Source::Path(source.into()).protected_in(options);
        }
        for assignment in &self.set_file {
            options = options.protect(parse::split(assignment, "KEY=PATH")?.1);
        }
        if let Some(format) = model.format().filter(|_| self.in_place) {
            let mut parts = model.tensors().iter().flat_map(|tensor| tensor.parts());
            let is_compressed = format == Format::ZT && parts.any(|part| part.encoded().is_some());
            options = options.format(format).in_place(true).compress(is_compressed);
            if destination.is_symlink() {
                console
                    .notes(&["the link is replaced by the changed file; its target stays".into()]);
            }
        }
        let plan = Plan::new(&model, destination, &options)?;
        let format = plan.report().format();
        if ![Format::SAFETENSORS, Format::GGUF, Format::ZT, Format::HURRAY].contains(&format) {
            return Err(Failure::usage(format!(
                "{format} holds no keys; write another format with -o"
            )));
        }
        Ok(plan)
    }
}

/// The file that `plan` replaces, by whatever path its folder was named.
fn place(plan: &Plan) -> Option<PathBuf> {
    let path = std::path::absolute(plan.report().files().next()?.0).ok()?;
    let real = || Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?));
    real().or(Some(path.clone()))
}

fn no_such_key(key: &str) -> Failure {
    Failure::usage(format!("the model has no key '{key}'; `weigh meta SRC` lists them"))
}
