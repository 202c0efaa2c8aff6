//! Running a job, whole or in pieces: its shards by several workers, or over several attempts.

use std::cmp::Reverse;
use std::io::Write;

use super::plan::{Job, Target};
use super::release::Release;
use super::{Report, identity, read_back};
use crate::error::{Error, Result};
use crate::exec::{self, Lane, Task, Workers};
use crate::format::Step;
use crate::inspect::digests;
use crate::quant;
use crate::store::{
    self, Duty, FolderStore, Identity, Medium, Order, Receipt, Replace, Store, StreamStore,
};

/// What one run is to do of a job.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Share {
    All,
    /// The shards that fall to this worker, which counts from 1.
    Worker {
        worker: usize,
        workers: usize,
    },
    /// The files that are no shards, and publishing.
    Finish,
}

impl Job {
    /// Gives a report for each target but the projector, whose report is within the first.
    pub(super) fn run(&self, share: Share) -> Result<Vec<Report>> {
        let publishing = &self.running.publishing;
        let duty = match share {
            Share::Worker { worker, workers } if !(1..=workers).contains(&worker) => {
                let error = Error::invalid(format!("there is no worker {worker} of {workers}"));
                return Err(error.with_hint("workers count from 1"));
            }
            Share::Worker { .. } => Duty::Worker,
            Share::All if !publishing.resume => Duty::Whole,
            _ => Duty::Finish,
        };
        let first = &self.targets[0].destination;
        let is_new =
            first.medium != Medium::Stream && !matches!(publishing.replace, Replace::Only(_));
        if duty != Duty::Whole && !is_new {
            return Err(Error::invalid("only new files can be written by workers or resumed")
                .in_file(first));
        }
        // An ordinary run records its shards too, in case it is killed and then resumed.
        let is_split = |target: &Target| target.outputs.iter().filter(|it| it.is_shard).count() > 1;
        let may_be_resumed = first.medium == Medium::Disk
            && self.inputs.outlive_the_process()
            && self.targets.iter().any(is_split);
        let plans = if duty != Duty::Whole || may_be_resumed {
            identity::of(self)?
        } else {
            Vec::<Identity>::new()
        };
        let orders =
            self.targets.iter().enumerate().map(|(number, Target { destination, outputs, .. })| {
                Order { destination, outputs, publishing, duty, plan: plans.get(number) }
            });
        let release = Release::of(self)?;
        let release = release.as_ref();
        let orders = orders.chain(release.map(|Release { destination, outputs, .. }| Order {
            destination,
            outputs,
            publishing,
            duty,
            plan: None,
        }));
        match first.medium {
            Medium::Stream => {
                let store = StreamStore::at(&first.path_of(first.weights_name()));
                self.run_in(vec![store], None, share)
            }
            #[cfg(feature = "remote")]
            Medium::Bucket => {
                let workers = &self.running.workers;
                let memory = workers.budget() / 8 * 3 / self.targets.len() as u64;
                let stores = orders
                    .map(|order| store::BucketStore::open(order, memory, workers.meter(0).watch()));
                self.run_in(stores.collect::<Result<_>>()?, release, share)
            }
            _ => self.run_in(orders.map(FolderStore::open).collect::<Result<_>>()?, release, share),
        }
    }

    pub(super) fn run_into(&self, out: impl Write + Send) -> Result<Vec<Report>> {
        self.run_in(vec![StreamStore::new(out)], None, Share::All)
    }

    /// There is a store for each target, and then one for the `release`.
    fn run_in<S: Store>(
        &self,
        mut stores: Vec<S>,
        release: Option<&Release>,
        share: Share,
    ) -> Result<Vec<Report>> {
        let workers = &self.running.workers;
        let tasks = self.tasks(&mut stores, share)?;
        let files = Vec::from_iter(self.targets.iter().zip(tasks).map(|(target, tasks)| {
            Vec::from_iter(target.outputs.iter().map(|output| &output.script).zip(tasks))
        }));
        let due = files.iter().flatten().filter(|(_, task)| matches!(task, Task::Write));
        let bytes = due.map(|(script, _)| script.least_len()).fold(0, u64::saturating_add);
        stores[..files.len()].iter().try_for_each(|store| store.check_space(bytes))?;

        // Each shard answers for a share of the inputs' digests, so that all have been checked by
        // the time that every shard is finished.
        let outputs = self.targets.iter().flat_map(|target| &target.outputs);
        let parts = outputs.flat_map(|output| output.script.steps()).filter_map(Step::part);
        let digests = digests::due(&Vec::from_iter(self.inputs.with_values()), parts)?.into_iter();
        let written_shards =
            Vec::from_iter(self.targets.iter().zip(&files).map(|(target, files)| {
                let shards = target.outputs.iter().zip(files).filter(|(output, _)| output.is_shard);
                Vec::from_iter(shards.map(|(_, (_, task))| matches!(task, Task::Write)))
            }));
        let is_ours =
            |number: usize| written_shards.iter().any(|shards| shards[number % shards.len()]);
        let digests = Vec::from_iter(
            digests.enumerate().filter(|(number, _)| is_ours(*number)).map(|(_, it)| it),
        );
        let write = || {
            if !written_shards.iter().flatten().any(|is_written| !is_written) {
                self.inputs.measure(workers)?;
            }
            for (target, shards) in self.targets.iter().zip(&written_shards) {
                if !shards.contains(&false) {
                    exec::measure(target.typed.tensors(), workers)?;
                }
            }
            let (lanes, wants_sha256) = (stores.iter_mut().zip(&files), release.is_some());
            let lanes = lanes.map(|(store, files)| Lane { store, files, wants_sha256 });
            exec::run(lanes.collect(), &self.originals, workers)
        };
        let outcome =
            digests::check_during(&digests, workers, write).map_err(with_way_past_non_finite)?;
        self.inputs.check_unchanged()?;

        // Before any reading back, which would count each finding again.
        let reports = self.targets.iter().zip(&files).zip(&outcome.files).map(
            |((target, files), written)| {
                let tasks = Vec::from_iter(files.iter().map(|(_, task)| task));
                let errors = outcome
                    .errors
                    .as_ref()
                    .filter(|_| !self.originals.is_empty() && !target.is_projector);
                let mut report = Report::of_run(target, &tasks, written, errors);
                report.notes.extend(self.note_on_shards(target, &tasks, share));
                report
            },
        );
        let mut reports = Vec::from_iter(reports);
        if self.targets.last().is_some_and(|target| target.is_projector) {
            reports[0].projector = reports.pop().map(Box::new);
        }
        if !matches!(share, Share::Worker { .. }) {
            if let Some((release, store)) = release.zip(stores.last_mut()) {
                reports[0].release = release.write(store, &outcome.files, workers)?;
            }
            self.publish(stores)?;
        }
        Ok(reports)
    }

    fn publish<S: Store>(&self, stores: Vec<S>) -> Result<()> {
        let verified = self.targets.iter().zip(&stores).filter(|_| self.running.verify);
        let (staged, unreadable): (Vec<_>, Vec<_>) = verified
            .map(|(target, store)| (target, store.staged()))
            .partition(|(_, path)| path.is_some());
        for (target, path) in staged {
            read_back::check(&path.unwrap_or_default(), target, self)?;
        }
        S::publish(stores)?;
        // An upload cannot be read before it is completed.
        unreadable.into_iter().try_for_each(|(target, _)| {
            let entry =
                target.outputs.iter().find(|output| output.is_entry).map_or("", |it| &it.name);
            let checked = read_back::check(&target.destination.path_of(entry), target, self);
            checked.map_err(|error| error.with_hint("the files are published already: delete them"))
        })
    }

    /// What this run does about each file of each target.
    fn tasks<S: Store>(&self, stores: &mut [S], share: Share) -> Result<Vec<Vec<Task>>> {
        let outputs = self.targets.iter().flat_map(|target| &target.outputs);
        let lengths = Vec::from_iter(outputs.filter(|it| it.is_shard).map(|it| it.script.len()));
        let mut is_ours = vec![!matches!(share, Share::Worker { .. }); lengths.len()];
        if let Share::Worker { worker, workers } = share {
            share_of(&lengths, worker - 1, workers).for_each(|shard| is_ours[shard] = true);
        }
        let (resumes, mut is_ours) = (self.running.publishing.resume, is_ours.into_iter());
        let (mut all, mut faults) = (Vec::new(), Vec::new());
        for (target, store) in self.targets.iter().zip(stores) {
            let mut tasks = Vec::from_iter(target.outputs.iter().map(|output| {
                let is_ours = if output.is_shard {
                    is_ours.next()
                } else {
                    Some(!matches!(share, Share::Worker { .. }))
                };
                if is_ours == Some(true) { Task::Write } else { Task::Elsewhere }
            }));
            let may_be_kept = |&at: &usize| {
                target.outputs[at].is_shard
                    && matches!(tasks[at], Task::Write)
                    && (resumes || share == Share::Finish)
            };
            let shards = Vec::from_iter((0..tasks.len()).filter(may_be_kept));
            for (&shard, kept) in shards.iter().zip(kept(store, &shards, &self.running.workers)?) {
                match kept {
                    Ok(receipt) => tasks[shard] = Task::Kept(receipt),
                    Err(_) if resumes => {}
                    Err(fault) => {
                        let is_there =
                            target.destination.path_of(&target.outputs[shard].name).exists();
                        let fault = match is_there && fault.rule() == Some("shard.unfinished") {
                            true => fault.without_hints().with_hint(
                                "it is published already: if an earlier finish did that, nothing is left to do",
                            ),
                            false => fault,
                        };
                        faults.push(fault.in_file(store.address(shard).unwrap_or_default()))
                    }
                }
            }
            all.push(tasks);
        }
        Error::all(faults, "shards cannot be published").map(|()| all)
    }

    fn note_on_shards(&self, target: &Target, tasks: &[&Task], share: Share) -> Option<String> {
        let shards = target.outputs.iter().zip(tasks).filter(|(output, _)| output.is_shard);
        let ours = shards.clone().filter(|(_, task)| !matches!(task, Task::Elsewhere)).count();
        let kept = tasks.iter().filter(|task| matches!(task, Task::Kept(_))).count();
        match share {
            Share::Worker { worker, .. } if ours == 0 && self.targets.len() == 1 => Some(format!(
                "worker {worker} has nothing to do: the last shard is number {}",
                shards.count()
            )),
            _ if kept > 0 && self.running.publishing.resume => {
                Some(format!("kept {kept} of {ours} shards, which were finished already"))
            }
            _ => None,
        }
    }
}

/// The receipt of each of `shards`, if an earlier run finished it and it is still as written.
fn kept(
    store: &mut dyn Store,
    shards: &[usize],
    workers: &Workers,
) -> Result<Vec<Result<Receipt>>> {
    let found = store.finished(shards)?;
    let contents = found
        .iter()
        .flatten()
        .filter_map(|it| Some((it.content.as_ref()?, it.receipt.digest.algorithm())));
    let mut digests = workers.digests(&Vec::from_iter(contents))?.into_iter();
    let check = |found: Result<store::Finished>| {
        let store::Finished { receipt, content } = found?;
        match content.and_then(|_| digests.next()).transpose()? {
            Some(digest) if digest.as_ref() != Some(&receipt.digest) => Err(store::damaged()),
            _ => Ok(receipt),
        }
    };
    Ok(found.into_iter().map(check).collect())
}

fn with_way_past_non_finite(error: Error) -> Error {
    match error.rule() {
        Some("cast.overflow" | "cast.non_finite") => {
            error.with_option("to write it all the same", "allow_loss", quant::NON_FINITE)
        }
        _ => error,
    }
}

/// The indices that fall to `worker`, from 0, when each length in turn, the longest first, goes to
/// whoever has least.
fn share_of(lengths: &[u64], worker: usize, workers: usize) -> impl Iterator<Item = usize> + use<> {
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
            let shares = (0..workers).map(|worker| Vec::from_iter(share_of(&lengths, worker, workers)));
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
