//! The files that accompany a release: checksums, a README and an Ollama Modelfile.
//!
//! They have a store of their own. It is filled once the outputs, which are hashed as they are
//! written, are whole, and it is published together with theirs.

mod modelfile;
mod readme;

use std::path::{self, Component, Path, PathBuf};

pub(super) use self::readme::clear_table;
use super::plan::{Job, Target};
use super::recipe::conflict;
use crate::error::{Result, escape};
use crate::exec::{self, Lane, Task, Workers, WrittenFile};
use crate::format::{FileHash, Output, Script, Step};
use crate::model::Metadata;
use crate::quant::mix::Mix;
use crate::store::{Destination, Medium, Replace, Store};

const README: &str = "README.md";
const MODELFILE: &str = "Modelfile";
const CHECKSUMS: &str = "SHA256SUMS";

pub(super) struct Release<'a> {
    pub(super) destination: Destination,
    /// As foreseen, before any size or checksum is certain.
    pub(super) outputs: Vec<Output>,
    members: Vec<Member<'a>>,
    /// The card of a model folder, to which the table of files is added.
    card: Option<String>,
    modelfile: Option<String>,
}

/// One model of the release, or its projector.
struct Member<'a> {
    target: &'a Target,
    /// For each output, its path within the release's folder, with `/` between the components.
    paths: Vec<String>,
    /// Its mix, if no key names that.
    unnamed_mix: Option<Mix>,
}

impl Job {
    /// Adds the release to the plan, if one is asked for.
    pub(super) fn with_release(mut self) -> Result<Self> {
        let Some(named) = &self.running.release else { return Ok(self) };
        if is_model_folder(named) {
            let Target { outputs, forecast, destination, .. } = &mut self.targets[0];
            outputs.retain(|output| !is_card(&output.name));
            forecast.files.retain(|(path, _)| {
                outputs.iter().any(|output| destination.path_of(&output.name) == *path)
            });
        }
        let release = Release::new(named, &self)?;
        let names = Vec::from_iter(release.outputs.iter().map(|output| output.name.as_str()));
        self.inputs.check_spared(&release.destination, &names)?;
        let files = release.files(&release.outputs);
        let note = modelfile::obstacle(&release.members);
        let forecast = &mut self.targets[0].forecast;
        forecast.release = files;
        forecast.notes.extend(note.map(|reason| format!("no {MODELFILE} is written: {reason}")));
        // Only the receipts of a release have checksums.
        self.targets.iter_mut().for_each(|target| target.choices += "+release");
        Ok(self)
    }
}

impl<'a> Release<'a> {
    pub(super) fn of(job: &'a Job) -> Result<Option<Self>> {
        job.running.release.as_ref().map(|named| Self::new(named, job)).transpose()
    }

    /// `named` is the destination as it was given, with the placeholders of a set.
    fn new(named: &Destination, job: &'a Job) -> Result<Self> {
        if named.medium == Medium::Stream {
            return Err(conflict("release", "a stream has no folder for the other files"));
        }
        if matches!(job.running.publishing.replace, Replace::Only(_)) {
            return Err(conflict("release", "a release is written as new files"));
        }
        let destination = named.companion(root(named), CHECKSUMS);
        let members = job.targets.iter().enumerate().map(|(number, target)| {
            let unnamed_mix = job.running.unnamed_mixes.get(number).copied();
            Member::new(target, &destination.folder, unnamed_mix)
        });
        let members = members.collect::<Result<Vec<_>>>()?;
        let side_files = job.targets[0].forecast.model.side_files.iter();
        let card = side_files.filter(|_| is_model_folder(named)).find(|it| is_card(it.name()));
        let card = card.map(|card| card.text()).transpose()?;
        let modelfile = modelfile::text(&members);
        let mut release = Self { destination, outputs: Vec::new(), members, card, modelfile };
        let foreseen = |output: &Output| WrittenFile {
            len: output.script.len(),
            sha256: Some("0".repeat(64)),
        };
        let files = job.targets.iter().map(|target| target.outputs.iter().map(foreseen).collect());
        release.outputs = release.lay_out(&Vec::from_iter(files))?;
        Ok(release)
    }

    /// Fills `store`, given what became of each target's files. Returns the paths and sizes.
    pub(super) fn write(
        &self,
        store: &mut dyn Store,
        written: &[Vec<WrittenFile>],
        workers: &Workers,
    ) -> Result<Vec<(PathBuf, u64)>> {
        let outputs = self.lay_out(written)?;
        let files = Vec::from_iter(outputs.iter().map(|output| (&output.script, Task::Write)));
        exec::run(vec![Lane { store, files: &files, wants_sha256: false }], &[], workers)?;
        Ok(self.files(&outputs))
    }

    fn lay_out(&self, written: &[Vec<WrittenFile>]) -> Result<Vec<Output>> {
        let texts = [
            (README, Some(readme::text(self, written))),
            (MODELFILE, self.modelfile.clone()),
            (CHECKSUMS, Some(self.checksums(written)?)),
        ];
        let output = |(name, text): (&str, Option<String>)| {
            Some(Output::side_file(name, Script::of(Step::Bytes(text?.into_bytes()))))
        };
        Ok(texts.into_iter().filter_map(output).collect())
    }

    /// In the form of `sha256sum`. The README and the Modelfile are left out, as people edit them.
    fn checksums(&self, written: &[Vec<WrittenFile>]) -> Result<String> {
        let files = self.members.iter().zip(written).flat_map(|(it, own)| it.paths.iter().zip(own));
        let line = |(path, file): (&String, &WrittenFile)| {
            let sha256 = file.sha256.as_ref();
            let sha256 = sha256.ok_or_else(|| crate::store::damaged().in_file(path))?;
            Ok(format!("{sha256}  {path}\n"))
        };
        files.map(line).collect()
    }

    fn files(&self, outputs: &[Output]) -> Vec<(PathBuf, u64)> {
        outputs.iter().map(|it| (self.destination.path_of(&it.name), it.script.len())).collect()
    }
}

impl<'a> Member<'a> {
    fn new(target: &'a Target, root: &Path, unnamed_mix: Option<Mix>) -> Result<Self> {
        let path = |output: &Output| {
            let file = target.destination.path_of(&output.name);
            let is_patched = matches!(output.script.hash, Some(FileHash::Field { .. }));
            let problem = match within(root, &file) {
                _ if is_patched => {
                    "this format's header is completed last, so it cannot be hashed \
                    as it is written"
                }
                None => "this file lies outside the release's folder",
                Some(path) if is_reserved(&path) => "the release has a file of this name itself",
                Some(path) if !is_plain(&path) => {
                    "this name has a character that a list of checksums or a Modelfile would lose"
                }
                Some(path) => return Ok(path),
            };
            Err(conflict("release", problem).in_file(file.display()))
        };
        let paths = target.outputs.iter().map(path).collect::<Result<_>>()?;
        Ok(Self { target, paths, unnamed_mix })
    }

    fn keys(&self) -> &Metadata {
        &self.target.forecast.model.metadata
    }

    fn mix(&self) -> Option<Mix> {
        self.unnamed_mix.or_else(|| Mix::of_file_type(self.keys().unsigned("general.file_type")?))
    }
}

/// The innermost folder that holds all the outputs of a set.
fn root(named: &Destination) -> &Path {
    let is_common = |folder: &&Path| {
        let folder = folder.to_string_lossy();
        !folder.contains("{quant}") && !folder.contains("{QUANT}")
    };
    let root = named.folder.ancestors().find(is_common);
    root.filter(|root| !root.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Whether the release's folder is itself the model.
fn is_model_folder(named: &Destination) -> bool {
    named.is_folder() && root(named) == named.folder
}

fn within(root: &Path, file: &Path) -> Option<String> {
    let (root, file) = (path::absolute(root).ok()?, path::absolute(file).ok()?);
    let names = file.strip_prefix(root).ok()?.components().map(|component| match component {
        Component::Normal(name) => name.to_str(),
        _ => None,
    });
    Some(names.collect::<Option<Vec<_>>>()?.join("/"))
}

fn is_card(name: &str) -> bool {
    name.eq_ignore_ascii_case(README)
}

/// Some file systems ignore case.
fn is_reserved(path: &str) -> bool {
    let first = path.split('/').next().unwrap_or_default();
    [README, MODELFILE, CHECKSUMS].iter().any(|name| name.eq_ignore_ascii_case(first))
}

/// Whether `path` can stand as it is on a line of `SHA256SUMS` and of a Modelfile. `sha256sum`
/// takes `-` for its standard input.
fn is_plain(path: &str) -> bool {
    let is_odd = |c: char| c == '\\' || (c.is_whitespace() && c != ' ');
    path != "-" && escape(path) == path && !path.contains(is_odd)
}
