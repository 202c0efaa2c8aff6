//! Fails each read, write, sync and rename of a run in turn, and kills the run at each.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use crate::error::Result;
use crate::io::fault::{Fault, Operation, PORTABLE};
use crate::store::journal::PREFIX;

/// Every file that is in sight, by its path.
pub(crate) type Files = BTreeMap<String, Vec<u8>>;

pub(crate) fn files(folder: &Path) -> Files {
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
pub(crate) fn scratch() -> tempfile::TempDir {
    tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap()
}

pub(crate) struct Scenario<'a> {
    /// Makes what is there before.
    pub(crate) prepare: &'a dyn Fn(&Path),
    pub(crate) save: &'a dyn Fn(&Path) -> Result<()>,
    pub(crate) open: &'a dyn Fn(&Path) -> Result<()>,
}

impl Scenario<'_> {
    /// Returns the operations of the runs without a fault.
    pub(crate) fn survives_every_fault(&self) -> Vec<Operation> {
        let mut operations = Vec::new();
        // Linux; Linux on a file system that has no exchange; any other system.
        for (has_exchange, is_portable) in [(true, false), (false, false), (false, true)] {
            PORTABLE.set(is_portable);
            let sound = Fault { fails: None, dies: None, has_exchange };
            let home = scratch();
            (self.prepare)(home.path());
            let old = files(home.path());
            let (outcome, tried) = sound.during(|| (self.save)(home.path()));
            outcome.unwrap();
            let new = files(home.path());
            assert!(old != new && !has_litter(home.path()));
            for (number, operation) in tried.iter().enumerate() {
                // The three differ in how they publish, not in how they read.
                if *operation == Operation::Read {
                    if has_exchange {
                        self.survives(Fault { fails: Some(number), ..sound }, &old, &new);
                    }
                    continue;
                }
                self.survives(Fault { dies: Some(number), ..sound }, &old, &new);
                let failing = Fault { fails: Some(number), ..sound };
                let count = self.survives(failing, &old, &new);
                // The run may also die while it undoes its work, which every system does alike.
                for later in (number + 1..count).filter(|_| !is_portable) {
                    self.survives(Fault { dies: Some(later), ..failing }, &old, &new);
                }
            }
            assert!(!is_portable || !tried.contains(&Operation::Exchange));
            operations.extend(tried);
            // Only a folder that is there already is published in more than one way.
            if !operations.contains(&Operation::Exchange) {
                break;
            }
        }
        PORTABLE.set(false);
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

pub(crate) fn assert_has_each_kind(operations: &[Operation]) {
    for kind in [Operation::Write, Operation::Sync, Operation::Rename] {
        assert!(operations.contains(&kind), "no {kind:?} in {operations:?}");
    }
}
