//! Running a plan in pieces: its shards by several workers, or over several attempts.
//!
//! A shard is a file with weights in it, and depends on no other file. Side files, an index and a
//! root are small, and are written when the shards are gathered.

use std::cmp::Reverse;

use super::{Plan, Report, digests, fingerprint, ternarize};
use crate::error::{Error, Result};
use crate::exec::{Identity, Shards, Shelf};
use crate::fit::Output;
use crate::format::FileHash;
use crate::model::{DigestAlgorithm, Format};

impl Plan {
    /// Writes the share of the shards that falls to `worker`, which counts from 1 to `workers`.
    ///
    /// Each worker makes the same plan, in any process or on any machine that sees the destination's
    /// file system. The shards wait in a hidden folder for [`finish`](Self::finish), and the
    /// destination stays as it was. The report lists this worker's files.
    ///
    /// ```
    /// use weighbridge::{ConvertOptions, Model, Plan, Tensor, Type};
    /// # let folder = tempfile::tempdir()?;
    /// # let path = folder.path().join("model.zt");
    /// # let mut model = Model::new();
    /// # model.push(Tensor::new("a", Type::U8, &[1], [1])?)?;
    /// # model.push(Tensor::new("b", Type::U8, &[1], [2])?)?;
    ///
    /// let options = ConvertOptions::new().max_shard_size(100_000);
    /// for worker in [2, 1] {
    ///     Plan::new(&model, &path, &options)?.write_shards(worker, 2)?;
    /// }
    /// let report = Plan::new(&model, &path, &options)?.finish()?;
    /// assert_eq!(report.files().count(), 3);
    /// # Ok::<(), weighbridge::Error>(())
    /// ```
    pub fn write_shards(mut self, worker: usize, workers: usize) -> Result<Report> {
        if !(1..=workers).contains(&worker) {
            return Err(Error::invalid(format!("there is no worker {worker} of {workers}"))
                .with_hint("workers count from 1"));
        }
        let identity = self.prepare_shards()?;
        let (shards, mut report) = (self.shards(), self.report.clone());
        let lengths = Vec::from_iter(shards.iter().map(|&shard| self.outputs[shard].script.len()));
        let share = Vec::from_iter(share(&lengths, worker - 1, workers).map(|index| shards[index]));
        if share.is_empty() {
            let last = shards.len();
            report.notes.push(format!(
                "worker {worker} has nothing to do: the last shard is number {last}"
            ));
        }
        let sizes = match self.destination.in_bucket() {
            #[cfg(feature = "remote")]
            Some(_) => self.complete(&self.bucket_shelf(identity)?, &share, &mut report),
            _ => self.complete(&self.shelf(identity)?, &share, &mut report),
        }?;
        let paths = share.iter().map(|&shard| self.destination.path_of(&self.outputs[shard].name));
        report.set_files(paths.zip(sizes), true);
        report.add_findings();
        Ok(report)
    }

    /// Checks every byte of the shards that [`write_shards`](Self::write_shards) left, and publishes
    /// them: the same files that [`run`](Self::run) gives. A missing or damaged shard is an error,
    /// or with [`resume`](super::ConvertOptions::resume) is written here. A failure keeps the rest.
    pub fn finish(mut self) -> Result<Report> {
        let identity = self.prepare_shards()?;
        let (shards, mut report) = (self.shards(), self.report.clone());
        #[cfg(feature = "remote")]
        if self.destination.in_bucket().is_some() {
            return self.finish_upload(identity, &shards);
        }
        let shelf = self.shelf(identity)?;
        if self.options.resume {
            self.complete(&shelf, &shards, &mut report)?;
        }
        let report = self.publish(shelf.gather(&shards, self.options.resume)?, report)?;
        shelf.clear();
        Ok(report)
    }

    /// The identity under which an ordinary run records its shards, if a later one could use them.
    pub(super) fn identity_for_resuming(&mut self) -> Option<(Identity, Vec<usize>)> {
        let shards = self.shards();
        if shards.len() < 2 || !self.inputs.outlive_the_process() {
            return None;
        }
        Some((self.prepare_shards().ok()?, shards))
    }

    /// Has every shard hashed as it is written, and returns the plan's identity.
    fn prepare_shards(&mut self) -> Result<Identity> {
        if self.destination.is_device() || self.options.append || self.options.in_place {
            return Err(Error::invalid("only new files can be written by workers or resumed")
                .in_file(&self.destination));
        }
        self.destination.replaced(&Output::names(&self.outputs), self.options.force)?;
        for shard in self.shards() {
            self.outputs[shard].script.hash.get_or_insert(FileHash::Whole(DigestAlgorithm::XXH3));
        }
        fingerprint::of(self)
    }

    /// The shards' places among the outputs.
    fn shards(&self) -> Vec<usize> {
        let is_weights =
            |&at: &usize| self.report.model.side_file(&self.outputs[at].name).is_none();
        let mut shards = Vec::from_iter((0..self.outputs.len()).filter(is_weights));
        // A split GGUF has neither index nor root.
        if shards.len() > 1 && self.report.format() != Format::GGUF {
            shards.pop();
        }
        shards
    }

    fn shelf(&self, identity: Identity) -> Result<Shelf<'_>> {
        let Self { destination, outputs, options, .. } = self;
        let shelf =
            Shelf::open(destination, outputs, identity, options.publishing(), &options.workers)?;
        if options.resume {
            shelf.adopt()?;
        }
        Ok(shelf)
    }

    /// Sees to it that the shelf has all of `wanted`, and returns their lengths.
    pub(super) fn complete(
        &self,
        shelf: &dyn Shards,
        wanted: &[usize],
        report: &mut Report,
    ) -> Result<Vec<u64>> {
        let kept =
            if self.options.resume { shelf.finished(wanted)? } else { vec![None; wanted.len()] };
        let due = wanted.iter().zip(&kept).filter(|(_, len)| len.is_none());
        let due = Vec::from_iter(due.map(|(&shard, _)| shard));
        if due.len() < wanted.len() {
            let (kept, all) = (wanted.len() - due.len(), wanted.len());
            report.notes.push(format!("kept {kept} of {all} shards, which were finished already"));
        }
        let (shards, workers) = (self.shards(), &self.options.workers);
        // Each shard answers for a share of the source's digests, so each is checked once, and all
        // have been by the time that every shard is finished.
        let before = |shard: usize| {
            let place = shards.partition_point(|&earlier| earlier < shard);
            let parts = self.unchecked.iter().skip(place).step_by(shards.len());
            digests::check(&Vec::from_iter(parts.cloned()), workers)?;
            if shards.len() == 1 { ternarize::measure(&self.report.model, workers) } else { Ok(()) }
        };
        let mut written = shelf.write(&due, &before)?.into_iter();
        Ok(kept.into_iter().filter_map(|len| len.or_else(|| written.next())).collect())
    }
}

/// The indices that fall to `worker`, from 0, when each length in turn, the longest first, goes to
/// whoever has least.
fn share(lengths: &[u64], worker: usize, workers: usize) -> impl Iterator<Item = usize> + use<> {
    let mut order = Vec::from_iter(0..lengths.len());
    order.sort_by_key(|&index| Reverse(lengths[index]));
    let mut loads = vec![0_u128; workers.min(lengths.len())];
    order.retain(|&index| {
        let idlest = (0..loads.len()).min_by_key(|&other| loads[other]).unwrap_or_default();
        loads[idlest] += u128::from(lengths[index]);
        idlest == worker
    });
    order.sort_unstable();
    order.into_iter()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: prop::test_runner::RngSeed::Fixed(9),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn shares_cover_each_shard_once_and_differ_by_less_than_the_longest(
            lengths in prop::collection::vec(1..1000_u64, 1..40),
            workers in 1..50_usize,
        ) {
            let shares = (0..workers).map(|worker| Vec::from_iter(share(&lengths, worker, workers)));
            let shares = Vec::from_iter(shares);
            let mut all = shares.concat();
            all.sort_unstable();
            prop_assert_eq!(all, Vec::from_iter(0..lengths.len()));
            let loads = shares.iter().map(|share| share.iter().map(|&i| lengths[i]).sum::<u64>());
            let spread = loads.clone().max().unwrap() - loads.min().unwrap();
            prop_assert!(spread <= *lengths.iter().max().unwrap());
        }
    }
}
