//! A plan's identity: equal for two plans only if each may take the other's shards.
//!
//! It holds no path or device number, so machines that share a file system agree on it.
//! Reading a source whole would cost as much as the work, so a file is known by its length, its
//! time of change and samples of its bytes, or on a server by its address and its ETag or commit.

use std::collections::HashMap;
use std::fmt::{self, Write};

use super::plan::{Job, Target};
use crate::error::Result;
use crate::format::Step;
use crate::io::Source;
use crate::model::{Data, DigestAlgorithm, Hasher, Metadata, Model, Part, Tensor, Value};
use crate::store::Identity;

const SAMPLES: u64 = 8;
const SAMPLE_LEN: u64 = 4096;

/// One for each target.
pub(super) fn of(job: &Job) -> Result<Vec<Identity>> {
    let mut sources = Fingerprint::new();
    job.inputs.models.iter().try_for_each(|model| sources.model(model))?;
    let sources = sources.finish();
    let options = |target: &Target| {
        let mut options = Fingerprint::new();
        options.describe((&target.choices, &job.inputs.edits));
        options.finish()
    };
    let identity = |target: &Target| Identity {
        // Two builds of one version may differ in their bytes, if their code does.
        version: concat!(env!("CARGO_PKG_VERSION"), "+", env!("SOURCE_DIGEST")).to_owned(),
        options: options(target),
        sources: sources.clone(),
        layout: layout(target),
    };
    Ok(job.targets.iter().map(identity).collect())
}

fn layout(target: &Target) -> String {
    let mut layout = Fingerprint::new();
    layout.keys(&target.forecast.model.metadata);
    layout.describe(target.forecast.tensors());
    for output in &target.outputs {
        layout.describe((&output.name, output.script.len()));
        for step in output.script.steps() {
            match step {
                Step::Bytes(bytes) => layout.bytes(bytes),
                _ => layout.describe(step.part()),
            }
        }
    }
    layout.finish()
}

struct Fingerprint {
    hasher: Hasher,
    /// The sources met so far, numbered in that order.
    seen: HashMap<usize, usize>,
}

impl Fingerprint {
    fn new() -> Self {
        Self { hasher: DigestAlgorithm::SHA256.hasher(), seen: HashMap::new() }
    }

    fn finish(self) -> String {
        self.hasher.finish().hex().to_owned()
    }

    fn bytes(&mut self, bytes: &[u8]) {
        self.hasher.update(&(bytes.len() as u64).to_le_bytes());
        self.hasher.update(bytes);
    }

    /// `Debug` text changes only with the code, and then so does the identity.
    fn describe(&mut self, value: impl fmt::Debug) {
        let _ = writeln!(self, "{value:?}");
    }

    fn keys(&mut self, metadata: &Metadata) {
        for (key, value) in metadata.entries() {
            self.describe(key);
            let Value::Array(array) = value else {
                self.describe(value);
                continue;
            };
            // A vocabulary is too long to format.
            self.describe((array.element_type(), array.len()));
            match (array.le_bytes(), array.strings()) {
                (Some(bytes), _) => self.bytes(bytes),
                (_, Some(strings)) => strings.for_each(|string| self.bytes(string)),
                _ => self.describe(array),
            }
        }
    }

    fn model(&mut self, model: &Model) -> Result<()> {
        model.provenance.sources.iter().try_for_each(|source| self.source(source))?;
        self.keys(&model.metadata);
        self.describe(model.provenance.training.as_ref().map(|training| &training.state));
        self.describe((model.tensors(), &model.side_files));
        model.tensors().iter().try_for_each(|tensor| self.tensor(tensor))?;
        let mut files = model.side_files.iter().chain(&model.provenance.neighbours);
        files.try_for_each(|file| self.part(&file.data))
    }

    fn tensor(&mut self, tensor: &Tensor) -> Result<()> {
        tensor.parts.iter().try_for_each(|part| self.part(part))?;
        tensor.members.iter().try_for_each(|member| self.tensor(member))
    }

    fn part(&mut self, part: &Part) -> Result<()> {
        self.describe(part.digest());
        let stored = part.encoded().map_or(part, |(_, stored)| stored);
        match &stored.data {
            Data::Extent { source, offset } => {
                self.describe(offset);
                self.source(source)
            }
            // What it is computed from cannot be seen from here.
            _ => self.sample(stored),
        }
    }

    fn source(&mut self, source: &Source) -> Result<()> {
        let next = self.seen.len();
        let number = *self.seen.entry(source.identity()).or_insert(next);
        self.describe((number, source.len()));
        if number != next {
            return Ok(());
        }
        if let Some(version) = source.version() {
            // One commit, or one date, is that of many files.
            self.describe((source.to_string(), version));
            if !source.as_remote().is_some_and(|remote| remote.may_share_name()) {
                return Ok(());
            }
        } else if let Some(file) = source.file() {
            // Each machine may have fetched its own copy, at its own time.
            match source.hub_blob() {
                Some(digest) => self.describe(digest),
                None => self.describe(file.metadata()?.modified()?),
            }
        } else if let Some(memory) = source.view(0, source.len())? {
            self.describe(DigestAlgorithm::XXH3.of(&memory));
            return Ok(());
        }
        self.sample(&Part::whole(source))
    }

    /// Evenly spaced pieces, the first and the last bytes among them.
    fn sample(&mut self, part: &Part) -> Result<()> {
        if part.len <= SAMPLES * SAMPLE_LEN {
            self.bytes(&part.to_vec()?);
            return Ok(());
        }
        let (mut piece, last) = ([0; SAMPLE_LEN as usize], part.len - SAMPLE_LEN);
        for start in (0..SAMPLES - 1).map(|index| last / (SAMPLES - 1) * index).chain([last]) {
            part.read_at(start, &mut piece)?;
            self.bytes(&piece);
        }
        Ok(())
    }
}

impl Write for Fingerprint {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.hasher.update(text.as_bytes());
        Ok(())
    }
}
