//! After any fault of a conversion the input is untouched, and the destination is old or new.

use std::fs;
use std::path::Path;

use super::{ConvertOptions, SetPlan, convert};
use crate::error::Result;
use crate::exec::Workers;
use crate::io::fault::{Fault, Operation};
use crate::model::{Model, SideFile, Tensor, Type};
use crate::open::open;
use crate::quant::mix::Mix;
use crate::store::scenario_tests::{Scenario, assert_has_each_kind, files, scratch};

/// One thread, since faults are armed by thread.
fn options() -> ConvertOptions {
    ConvertOptions::new().force(true).workers(Workers::new().threads(1))
}

/// A model of `count` tensors, whose every byte is `count`.
fn model(count: u8) -> Model {
    let mut model = Model::new();
    let tensor = |at| Tensor::new(&format!("t{at}"), Type::F32, &[2, 32], vec![count; 256]);
    model.extend((0..count).map(tensor)).unwrap();
    model.side_files.push(SideFile::inline("1_Pooling/config.json", format!("[{count}]")));
    model
}

fn check_whole(path: &Path) -> Result<()> {
    let model = open(path)?;
    let count = model.tensors().len() as u8;
    for tensor in model.tensors() {
        assert_eq!(tensor.data()?.to_vec()?, [count; 256]);
    }
    Ok(())
}

/// Converts two tensors from `source`, in place of `old` tensors unless that is zero.
fn survives(source: &str, destination: &str, opened: &str, old: u8, options: &ConvertOptions) {
    let inputs = scratch();
    let source = inputs.path().join(source);
    let compressed = self::options().compress(source.extension().is_some_and(|end| end == "zt"));
    convert(&model(2), &source, &compressed).unwrap();
    let untouched = files(inputs.path());
    let scenario = Scenario {
        prepare: &|home| {
            if old > 0 {
                convert(&model(old), home.join(destination), options).unwrap();
            }
        },
        save: &|home| {
            let outcome = open(&source).and_then(|m| convert(&m, home.join(destination), options));
            assert!(files(inputs.path()) == untouched);
            outcome.map(drop)
        },
        open: &|home| check_whole(&home.join(opened)),
    };
    let operations = scenario.survives_every_fault();
    assert_has_each_kind(&operations);
    assert!(operations.contains(&Operation::Read));
}

#[test]
fn a_file_is_old_or_new_after_any_fault() {
    for (source, destination) in
        [("in.zt", "m.gguf"), ("in.hrry", "m.zt"), ("in.npz", "m.trit"), ("in.trit", "m.npz")]
    {
        survives(source, destination, destination, 1, &options());
    }
}

#[test]
fn a_split_set_is_old_or_new_after_any_fault() {
    let split = options().max_shard_size(1);
    survives("in.gguf", "m.safetensors", "m.safetensors.index.json", 3, &split);
    survives("in.safetensors", "m.gguf", "", 1, &split);
}

#[test]
fn a_new_folder_is_absent_or_whole_after_any_fault() {
    survives("in/", "m/", "m", 0, &options().max_shard_size(1));
}

#[test]
fn a_folder_is_old_or_new_after_any_fault() {
    survives("in/", "m/", "m", 1, &options().max_shard_size(1));
}

#[test]
fn a_release_is_old_or_new_with_its_outputs_after_any_fault() {
    survives("in.gguf", "m.gguf", "", 1, &options().release(true));
    survives("in/", "m/", "m", 0, &options().release(true));
}

#[test]
fn a_set_of_mixes_is_old_or_new_after_any_fault() {
    let save = |count, home: &Path, pattern| {
        let plan =
            SetPlan::new(&model(count), home.join(pattern), &[Mix::F32, Mix::COPY], &options());
        plan?.run().map(drop)
    };
    let scenario = Scenario {
        prepare: &|home| save(1, home, "{quant}.gguf").unwrap(),
        save: &|home| save(2, home, "{quant}.gguf"),
        open: &|home| check_whole(&home.join("f32.gguf")).and(check_whole(&home.join("copy.gguf"))),
    };
    assert_has_each_kind(&scenario.survives_every_fault());

    // In folders of their own they share no journal, but a failure is still undone in all.
    for fails in 0.. {
        let (home, pattern) = (scratch(), "{quant}/m.gguf");
        save(1, home.path(), pattern).unwrap();
        let old = files(home.path());
        let fault = Fault { fails: Some(fails), dies: None, has_exchange: true };
        let (outcome, tried) = fault.during(|| save(2, home.path(), pattern));
        let seen = files(home.path());
        let new = seen.iter().filter(|(name, bytes)| old[*name] != **bytes).count();
        assert_eq!((seen.len(), new), (2, if outcome.is_ok() { 2 } else { 0 }), "{fault:?}");
        if fails >= tried.len() {
            break;
        }
    }
}

#[test]
fn a_file_changed_in_place_is_old_or_new_after_any_fault() {
    for name in ["m.gguf", "m.safetensors", "m.zt", "m.hrry"] {
        let scenario = Scenario {
            prepare: &|home| _ = convert(&model(2), home.join(name), &options()).unwrap(),
            save: &|home| {
                let mut model = open(home.join(name))?;
                model.metadata.set("changed", "yes");
                convert(&model, home.join(name), &options().in_place(true)).map(drop)
            },
            open: &|home| check_whole(&home.join(name)),
        };
        assert_has_each_kind(&scenario.survives_every_fault());
    }
}

/// A `.trit` scale is measured in a pass of its own, before anything is written.
#[test]
#[cfg(unix)]
fn space_is_checked_before_any_tensor_is_read() {
    use crate::io::{ByteSource, Source};
    use crate::model::Part;

    struct Endless;
    impl ByteSource for Endless {
        fn size(&self) -> u64 {
            1 << 62
        }

        fn read_exact_at(&self, _: &mut [u8], _: u64) -> std::io::Result<()> {
            Err(std::io::Error::other("the work has begun"))
        }
    }
    let part = Part::extent(Type::F32, &Source::custom("endless", Endless), 0, 1 << 62);
    let mut model = Model::new();
    model.push(Tensor::dense("a.q_proj.weight", vec![1 << 30, 1 << 30], part)).unwrap();
    let home = scratch();
    for name in ["m.trit", "m.gguf", "deep/m/"] {
        let error = convert(&model, home.path().join(name), &options()).unwrap_err();
        assert_eq!(error.rule(), Some("output.space"), "{error}");
    }
    assert_eq!(fs::read_dir(home.path()).unwrap().count(), 0);
}
