//! A whole checkpoint is there after any fault of a save.

use std::fs;

use super::*;
use crate::io::fault::{Fault, Operation};
use crate::model::Type;
use crate::store::scenario_tests::{Scenario, assert_has_each_kind, scratch};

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
                checkpoint(2, has_optimizer).save_with(home.join("run"), &Workers::new().threads(1))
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
        || checkpoint(1, true).save_with(home.path().join("run"), &Workers::new().threads(1));
    let (outcome, mut tried) = sound.during(save);
    outcome.unwrap();
    tried.retain(|&operation| operation != Operation::Write);
    // Three files, their folder, and then its parent.
    assert_eq!(tried, [Sync, Sync, Sync, Sync, Rename, Sync, Remove]);
}
