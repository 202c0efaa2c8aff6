//! `--worker`, `--finish` and `--resume`, as separate processes.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use weighbridge::{Model, Tensor, Type};

use crate::command::Shell;

const NAMES: [&str; 4] = ["m.safetensors", "m/", "m.gguf", "m.zt"];

/// A shell with `big.gguf`, which has `count` different tensors of 128 KiB.
fn shell_with(count: u32) -> Shell {
    let (shell, mut model) = (Shell::new(), Model::new());
    for number in 0..count {
        let bytes = (number as f32).to_le_bytes().repeat(32 << 10);
        let tensor = Tensor::new(&format!("w{number}"), Type::F32, &[128, 256], bytes);
        model.push(tensor.unwrap()).unwrap();
    }
    shell.save(&model, "big.gguf");
    shell
}

/// Every file under `folder`, hidden ones too. Some may vanish meanwhile.
fn walk(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    paths.flat_map(|path| if path.is_dir() { walk(&path) } else { vec![path] }).collect()
}

fn contents(folder: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let entry =
        |path: PathBuf| (path.strip_prefix(folder).unwrap().into(), fs::read(&path).unwrap());
    walk(folder).into_iter().map(entry).collect()
}

#[test]
fn concurrent_workers_give_the_bytes_of_one_process() {
    for name in NAMES {
        let shell = shell_with(7);
        let line =
            |folder| format!("convert big.gguf {folder}/{name} --raw --max-shard-size 300KB");
        shell.run(0, &line("one"));
        assert!(
            shell.run(2, &format!("{} --finish", line("out"))).errors.contains("shard.unfinished")
        );
        let start = |worker| shell.command(&format!("{} --worker {worker}/3", line("out"))).spawn();
        for worker in [3, 1, 2].map(start) {
            let done = worker.unwrap().wait_with_output().unwrap();
            assert!(done.status.success());
            assert!(String::from_utf8_lossy(&done.stdout).contains("ready for --finish"));
        }
        shell.run(0, &format!("{} --finish --verify", line("out")));
        assert!(contents(&shell.path("out")) == contents(&shell.path("one")), "{name}");
    }
}

#[test]
fn a_killed_run_is_resumed_without_redoing_a_finished_shard() {
    let shell = shell_with(40);
    let out = shell.path("out");
    let is_receipt = |path: &PathBuf| path.to_string_lossy().contains("receipt");
    let receipts = || walk(&out).into_iter().filter(is_receipt).count();
    for (name, first_flags) in NAMES.into_iter().flat_map(|name| [(name, ""), (name, " --resume")])
    {
        let line = |folder| {
            format!("convert big.gguf {folder}/{name} --raw --dtype bf16 --max-shard-size 200KB")
        };
        // A run that gets too far before the kill is tried again.
        let was_killed = (0..50).any(|_| {
            let _ = fs::remove_dir_all(&out);
            let mut child = shell.command(&(line("out") + first_flags)).spawn().unwrap();
            while receipts() < 3 && child.try_wait().unwrap().is_none() {}
            child.kill().unwrap();
            !child.wait().unwrap().success() && (3..12).contains(&receipts())
        });
        assert!(was_killed, "{name}");
        let (finished, stamp) = (receipts(), std::time::UNIX_EPOCH);
        for path in walk(&out) {
            fs::File::options().write(true).open(path).unwrap().set_modified(stamp).unwrap();
        }

        let other = shell.run(2, &format!("{} --resume", line("out").replace("bf16", "f16")));
        assert!(other.errors.contains("belongs to a different conversion"), "{}", other.errors);
        let resumed = shell.run(0, &format!("{} --resume", line("out")));
        let is_kept = |path: &&PathBuf| path.metadata().unwrap().modified().unwrap() == stamp;
        let kept = walk(&out).iter().filter(is_kept).count();
        // The last receipt may have been cut short.
        assert!(kept + 1 >= finished && resumed.errors.contains(&format!("kept {kept} of")));
        shell.run(0, &line("one"));
        assert!(contents(&out) == contents(&shell.path("one")), "{name}{first_flags}");
        fs::remove_dir_all(shell.path("one")).unwrap();
    }
}

#[test]
fn flags_that_make_no_job_are_refused() {
    let shell = Shell::new();
    for (flags, message) in [
        ("m.zt --worker 0/3", "from 1 to N"),
        ("m.zt --worker 4/3", "from 1 to N"),
        ("m.zt --worker 1", "from 1 to N"),
        ("m.zt --worker 1/3 --finish", "cannot be used with"),
        ("m.zt --resume --append", "cannot be used with"),
        ("- --format gguf --resume", "needs a file or a folder"),
    ] {
        assert!(
            shell.run(2, &format!("convert a.gguf {flags}")).errors.contains(message),
            "{flags}"
        );
    }
}
