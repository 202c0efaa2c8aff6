//! `weigh meta`: showing keys, and writing a copy with some changed.

mod parse;
mod show;

use std::collections::BTreeMap;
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
#[command(group(ArgGroup::new("edits").multiple(true).requires("target").conflicts_with_all(["key", "json"])))]
#[command(group(ArgGroup::new("target").requires("edits")))]
#[command(mut_arg("threads", |arg| arg.requires("edits")))]
#[command(mut_arg("no_digests", |arg| arg.requires("edits")))]
#[command(mut_arg("memory", |arg| arg.requires("edits")))]
pub(crate) struct Meta {
    #[arg(value_name = "SRC", help = SOURCE_HELP)]
    source: PathBuf,

    /// Print this key's whole value
    key: Option<String>,

    /// Set a key. One that llama.cpp reads gets the type that it needs, and any other keeps its type
    /// or is a string, unless TYPE says u32, f32, bool and so on, or [u32] for a JSON array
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

    /// Replace SRC, which must be a single file, once its changed copy is whole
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
        let opening = self.digests.opening(console).stream(true);
        let mut model = Source::Path(self.source.clone()).open(&opening, console)?;
        match self.output.as_deref().or(self.in_place.then_some(&*self.source)) {
            Some(destination) => {
                self.edit(model.metadata_mut(), console)?;
                self.save(&model, destination, console)?;
            }
            None => self.show(model.with_training_state()?.metadata(), console)?,
        }
        Ok(Answer::Yes)
    }

    fn show(&self, metadata: &Metadata, console: &Console) -> Outcome<()> {
        let key_json = |(key, value)| ValueRow::new(Some(key), value);
        let row =
            |(key, value): (&str, &Value)| [key.to_owned(), value.type_name(), abridged(value)];
        let Some(key) = &self.key else {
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

    fn edit(&self, metadata: &mut Metadata, console: &Console) -> Outcome<()> {
        for key in &self.unset {
            metadata.remove(key).ok_or_else(|| no_such_key(key))?;
        }
        for assignment in &self.set {
            let (key, value) = parse::assignment(assignment, metadata)?;
            metadata.set(key, value);
        }
        for assignment in &self.set_file {
            let (key, text) = parse::file_assignment(assignment, console)?;
            metadata.set(key, text);
        }
        Ok(())
    }

    fn save(&self, model: &Model, destination: &Path, console: &Console) -> Outcome<()> {
        let workers = self.workers.workers(console);
        let mut options =
            ConvertOptions::new().raw(true).wrap(true).force(self.force).workers(workers);
        options = self.allow_loss.iter().fold(options, ConvertOptions::allow_loss);
        if !self.in_place {
            options = Source::Path(self.source.clone()).protected_in(options);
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
        let plan = Plan::new(model, destination, &options)?;
        let format = plan.report().format();
        if ![Format::SAFETENSORS, Format::GGUF, Format::ZT, Format::HURRAY].contains(&format) {
            return Err(Failure::usage(format!(
                "{format} holds no keys; write another format with -o"
            )));
        }
        console.stop_cleanly_on_interrupt()?;
        console.notes(plan.run()?.notes());
        Ok(())
    }
}

fn no_such_key(key: &str) -> Failure {
    Failure::usage(format!("the model has no key '{key}'; `weigh meta SRC` lists them"))
}
