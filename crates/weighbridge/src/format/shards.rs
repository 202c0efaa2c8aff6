//! Dividing a model among files.

use super::{Numbered, Script, Writable, WriteOptions};
use crate::error::Result;
use crate::model::{Metadata, Model, Tensor};

/// One file to write.
pub(crate) struct Output {
    /// Relative to the destination's folder.
    pub(crate) name: String,
    pub(crate) script: Script,
    /// A shard holds weights and depends on no other file, so that any worker can write it. The
    /// other files are small: side files, an index or a root.
    pub(crate) is_shard: bool,
    /// Whether a loader starts from this file, which is therefore published last.
    pub(crate) is_entry: bool,
}

impl Output {
    /// A file that is all of a model's weights.
    pub(crate) fn whole(name: &str, script: Script) -> Self {
        Self { name: name.to_owned(), script, is_shard: true, is_entry: true }
    }

    pub(crate) fn shard(name: String, script: Script) -> Self {
        Self { name, script, is_shard: true, is_entry: false }
    }

    /// An index or a root.
    pub(crate) fn entry(name: String, script: Script) -> Self {
        Self { name, script, is_shard: false, is_entry: true }
    }

    pub(crate) fn side_file(name: &str, script: Script) -> Self {
        Self { name: name.to_owned(), script, is_shard: false, is_entry: false }
    }
}

/// How the weights are to be divided.
#[derive(Clone, Debug, Default, PartialEq, serde::Serialize)]
pub(crate) enum Sharding {
    #[default]
    None,
    /// No file passes this size, unless it holds a single tensor.
    BySize(u64),
    /// Each file takes so many tensors, and the last also any that are left.
    ByCount(Vec<usize>),
}

/// A format whose shards are whole files of its own, named `NAME-00001-of-00005.EXT`.
pub(super) struct NumberedShards<'a> {
    pub(super) container: &'a dyn Writable,
    pub(super) model: &'a Model,
    pub(super) options: &'a WriteOptions,
    /// The keys of the shard with this number, from 0, among so many.
    pub(super) keys: &'a dyn Fn(usize, usize) -> Result<Metadata>,
}

impl<'a> NumberedShards<'a> {
    /// The files that stand for the file `name`, each with its tensors. It may be that file alone.
    pub(super) fn files(&self, name: &str) -> Result<Vec<(Output, &'a [Tensor])>> {
        let mut rest = self.model.tensors();
        let whole = self.container.script(self.model, self.options);
        let shards = match &self.options.sharding {
            Sharding::ByCount(counts) if counts.len() > 1 => {
                // Pruning leaves fewer tensors than were counted, and the name still fixes how many
                // files there are. So each gives up its share.
                let (counted, present) = (counts.iter().sum::<usize>().max(1), rest.len());
                let (mut shards, mut sum) = (Vec::new(), 0);
                for count in &counts[..counts.len() - 1] {
                    sum += count;
                    let end = sum * present.min(counted) / counted;
                    shards.extend(rest.split_off(..end - (present - rest.len())));
                }
                shards.push(rest);
                shards
            }
            &Sharding::BySize(most)
                if rest.len() > 1 && !whole.as_ref().is_ok_and(|whole| whole.len() <= most) =>
            {
                self.divide(most)?
            }
            _ => return Ok(vec![(Output::whole(name, whole?), rest)]),
        };
        let names = Numbered::new(name, shards.len()).names().enumerate();
        let file = |(number, name): (usize, String)| {
            let script = self.script(shards[number], (self.keys)(number, shards.len())?)?;
            Ok((Output::shard(name, script), shards[number]))
        };
        names.map(file).collect()
    }

    /// Gives each shard in turn as many tensors as fit, header and padding counted.
    fn divide(&self, most: u64) -> Result<Vec<&'a [Tensor]>> {
        let (mut rest, mut shards) = (self.model.tensors(), Vec::new());
        while !rest.is_empty() {
            let keys = (self.keys)(shards.len(), shards.len() + 1)?;
            let totals = rest.iter().scan(0_u64, |total, tensor| {
                *total = total.saturating_add(tensor.byte_len());
                Some(*total)
            });
            let counts = Vec::from_iter(1..=totals.take_while(|&total| total <= most).count());
            let fitting = counts.partition_point(|&count| {
                self.script(&rest[..count], keys.clone()).is_ok_and(|script| script.len() <= most)
            });
            let (shard, later) = rest.split_at(fitting.max(1));
            shards.push(shard);
            rest = later;
        }
        Ok(shards)
    }

    fn script(&self, tensors: &[Tensor], keys: Metadata) -> Result<Script> {
        let mut shard = Model::new();
        shard.metadata = keys;
        shard.extend(tensors.iter().cloned().map(Ok))?;
        self.container.script(&shard, self.options)
    }
}
