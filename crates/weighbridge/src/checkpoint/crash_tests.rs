//! Fails each write, sync and rename of a save in turn, and kills the run at each.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use super::*;
use crate::convert::{ConvertOptions, convert};
use crate::io::fault::{Fault, Operation};
use crate::io::journal::PREFIX;
use crate::model::{SideFile, Type};

/// Every file that is in sight, by its path.
type Files = BTreeMap<String, Vec<u8>>;

fn files(folder: &Path) -> Files {
    let mut found = Files::new();
    for entry in fs::read_dir(folder).into_iter().flatten().map(Result::unwrap) {
        let name = entry.file_name().into_string().unwrap();
        if entry.path().is_file() {
            found.insert(name, fs::read(entry.path()).unwrap());
        } else if !name.starts_with(PREFIX) {
            found.extend(files(&entry.path()).into_iter().map(|(n, b)| (format!("{name}/{n}"), b)));
        }
    }
    found
}

fn has_litter(folder: &Path) -> bool {
    fs::read_dir(folder).unwrap().map(Result::unwrap).any(|entry| {
        entry.file_name().to_string_lossy().starts_with(PREFIX)
            || entry.path().is_dir() && has_litter(&entry.path())
    })
}

/// Where syncs cost nothing, if there is such a place.
fn scratch() -> tempfile::TempDir {
    tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap()
}

struct Scenario<'a> {
    /// Makes what is there before.
    prepare: &'a dyn Fn(&Path),
    save: &'a dyn Fn(&Path) -> Result<()>,
    open: &'a dyn Fn(&Path) -> Result<()>,
}

impl Scenario<'_> {
    /// Returns the operations of the runs without a fault.
    fn survives_every_fault(&self) -> Vec<Operation> {
        let mut operations = Vec::new();
        for has_exchange in [true, false] {
            let sound = Fault { fails: None, dies: None, has_exchange };
            let home = scratch();
            (self.prepare)(home.path());
            let old = files(home.path());
            let (outcome, tried) = sound.during(|| (self.save)(home.path()));
            outcome.unwrap();
            let new = files(home.path());
            assert!(old != new && !has_litter(home.path()));
            for number in 0..tried.len() {
                self.survives(Fault { dies: Some(number), ..sound }, &old, &new);
                let failing = Fault { fails: Some(number), ..sound };
                // The run may also die while it undoes its work.
                for later in number + 1..self.survives(failing, &old, &new) {
                    self.survives(Fault { dies: Some(later), ..failing }, &old, &new);
                }
            }
            operations.extend(tried);
        }
        operations
    }

    /// Returns how many operations the run tried.
    fn survives(&self, fault: Fault, old: &Files, new: &Files) -> usize {
        let mut count = 0;
        for opens_first in [true, false] {
            let home = scratch();
            let home = home.path();
            (self.prepare)(home);
            let (outcome, tried) = fault.during(|| (self.save)(home));
            let context = format!("{fault:?} in {tried:?}");
            count = tried.len();

            // What another program would see: perhaps part of a set, but never a mixture.
            let seen = files(home);
            let is_within =
                |set: &Files| seen.iter().all(|(name, bytes)| set.get(name) == Some(bytes));
            assert!(is_within(old) || is_within(new), "{context}");
            assert!(outcome.is_err() || seen == *new, "{context}");
            assert!(fault.dies.is_some() || seen == *old || seen == *new, "{context}");

            if opens_first {
                // Recovery can be killed too.
                let killed = Fault { fails: None, dies: Some(1), has_exchange: false };
                let _ = killed.during(|| (self.open)(home));
                let opened = (self.open)(home);
                let seen = files(home);
                assert!(seen == *old || seen == *new, "{context}");
                assert!(opened.is_ok() || seen.is_empty(), "{context}: {opened:?}");
            }
            (self.save)(home).unwrap();
            assert!(files(home) == *new && !has_litter(home), "{context}");
        }
        count
    }
}

fn assert_has_each_kind(operations: &[Operation]) {
    for kind in [Operation::Write, Operation::Sync, Operation::Rename] {
        assert!(operations.contains(&kind), "no {kind:?} in {operations:?}");
    }
}

fn tensor(name: &str, byte: u8) -> Tensor {
    Tensor::new(name, Type::F32, &[2, 32], vec![byte; 256]).unwrap()
}

fn checkpoint(step: u8, has_optimizer: bool) -> Checkpoint {
    let mut slot = Slot::new("w", 2, 32);
    (slot.step, slot.m, slot.v) = (step.into(), Some(tensor("m", step)), Some(tensor("v", step)));
    let mut optimizer = Optimizer::new(Algorithm::AdamW);
    optimizer.slots.push(slot);
    Checkpoint {
        state: TrainerState::new(step.into(), 7),
        weights: vec![tensor("w", step)],
        optimizer: has_optimizer.then_some(Frame::Optimizer(optimizer)),
    }
}

#[test]
fn a_whole_checkpoint_loads_after_any_fault() {
    for (has_old, has_optimizer) in [(true, true), (true, false), (false, true)] {
        let scenario = Scenario {
            prepare: &|home| {
                if has_old {
                    checkpoint(1, true).save(home.join("run")).unwrap();
                    fs::write(home.join("run/notes.log"), "kept").unwrap();
                }
            },
            // One thread, since faults are armed by thread.
            save: &|home| {
                checkpoint(2, has_optimizer)
                    .save_with(&home.join("run"), &Workers::new().threads(1))
            },
            open: &|home| {
                let Checkpoint { state, weights, optimizer } = Checkpoint::open(home.join("run"))?;
                assert_eq!(weights[0].data()?.to_vec()?, [state.step as u8; 256]);
                match optimizer {
                    Some(Frame::Optimizer(saved)) => assert_eq!(saved.slots[0].step, state.step),
                    _ => assert!(state.step == 2 && !has_optimizer),
                }
                assert_eq!(home.join("run/notes.log").exists(), has_old);
                Ok(())
            },
        };
        let operations = scenario.survives_every_fault();
        assert_has_each_kind(&operations);
        let can_exchange = has_old && cfg!(target_os = "linux");
        assert_eq!(operations.contains(&Operation::Exchange), can_exchange);
    }
}

#[test]
fn a_checkpoint_is_synced_before_and_after_it_takes_its_name() {
    use Operation::{Remove, Rename, Sync};
    let home = scratch();
    let sound = Fault { fails: None, dies: None, has_exchange: true };
    let save =
        || checkpoint(1, true).save_with(&home.path().join("run"), &Workers::new().threads(1));
    let (outcome, mut tried) = sound.during(save);
    outcome.unwrap();
    tried.retain(|&operation| operation != Operation::Write);
    // Three files, their folder, and then its parent.
    assert_eq!(tried, [Sync, Sync, Sync, Sync, Rename, Sync, Remove]);
}

/// Replaces a model of `counts[0]` tensors by one of `counts[1]`, with a shard for each.
fn converting_survives(destination: &str, opened: &str, counts: [u8; 2], is_split: bool) {
    let write = |home: &Path, count: u8| {
        let mut model = Model::new();
        (0..count).try_for_each(|at| model.push(tensor(&format!("t{at}"), count)))?;
        model.side_files.push(SideFile::inline("1_Pooling/config.json", format!("[{count}]")));
        let options = ConvertOptions::new().force(true).workers(Workers::new().threads(1));
        let options = if is_split { options.max_shard_size(1) } else { options };
        convert(&model, home.join(destination), &options).map(drop)
    };
    let scenario = Scenario {
        prepare: &|home| write(home, counts[0]).unwrap(),
        save: &|home| write(home, counts[1]),
        open: &|home| {
            let model = open::open(home.join(opened))?;
            let count = model.tensors().len() as u8;
            for tensor in model.tensors() {
                assert_eq!(tensor.data()?.to_vec()?, [count; 256]);
            }
            Ok(())
        },
    };
    assert_has_each_kind(&scenario.survives_every_fault());
}

#[test]
fn a_converted_file_is_old_or_new_after_any_fault() {
    converting_survives("m.gguf", "m.gguf", [1, 2], false);
}

#[test]
fn a_split_set_is_old_or_new_after_any_fault() {
    converting_survives("m.safetensors", "m.safetensors.index.json", [3, 2], true);
    converting_survives("m.gguf", "", [1, 2], true);
}

#[test]
fn a_converted_folder_is_old_or_new_after_any_fault() {
    converting_survives("m/", "m", [1, 2], true);
}
