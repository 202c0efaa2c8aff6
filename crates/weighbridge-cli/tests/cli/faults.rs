//! Real signals and real failures of the system, against each command that writes.
#![cfg(unix)]

use std::collections::BTreeMap;
use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use crate::command::Shell;

/// Each reads `out/in.safetensors` and replaces something beside it, or the file itself.
const WRITERS: [&str; 7] = [
    "convert out/in.safetensors out/old.gguf --dtype f16 --force",
    "convert out/in.safetensors out/old.gguf --dtype f16 --force --max-shard-size 1",
    "convert out/in.safetensors out/new/ --dtype f16",
    "convert out/in.safetensors out/old/ --dtype f16 --force",
    "meta out/in.safetensors --set a=b --in-place",
    "cat out/in.safetensors w --as f16 -o out/old.raw --force",
    "cat out/in.safetensors w --as f16 -o out/old.npy --force",
];
/// So much that no run ends before its fault. The input is sparse, and takes no room.
const LONG: u64 = 1 << 31;

fn prepared(len: u64) -> Shell {
    let shell = Shell::new();
    shell.run(0, "convert a.safetensors out/old/ --no-sync");
    for name in ["out/old.gguf", "out/old.raw", "out/old.npy"] {
        shell.write(name, "old");
    }
    let header = serde_json::json!({
        "b": {"dtype": "BF16", "shape": [2], "data_offsets": [0, 4]},
        "w": {"dtype": "BF16", "shape": [len / 512, 256], "data_offsets": [4, 4 + len]},
    });
    let header = header.to_string();
    let start = [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &[0; 4]].concat();
    shell.write("out/in.safetensors", &start);
    set_len(&shell, start.len() as u64 + len);
    shell
}

fn set_len(shell: &Shell, len: u64) {
    let input = fs::File::options().write(true).open(shell.path("out/in.safetensors"));
    input.unwrap().set_len(len).unwrap();
}

fn is_hidden(path: &Path) -> bool {
    path.file_name().unwrap().to_string_lossy().starts_with(".weigh-")
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// The length and the start of each file that is in sight.
fn visible(folder: &Path) -> BTreeMap<PathBuf, (u64, Vec<u8>)> {
    let mut found = BTreeMap::new();
    for path in entries(folder).filter(|path| !is_hidden(path)) {
        if path.is_dir() {
            found.extend(visible(&path));
        } else {
            let mut start = Vec::new();
            fs::File::open(&path).unwrap().take(4096).read_to_end(&mut start).unwrap();
            found.insert(path.clone(), (path.metadata().unwrap().len(), start));
        }
    }
    found
}

/// Without an exchange of folders, a folder's new files are built within it.
fn hidden(shell: &Shell) -> Vec<PathBuf> {
    let places = ["out", "out/old"].map(|folder| entries(&shell.path(folder)));
    places.into_iter().flatten().filter(|path| is_hidden(path)).collect()
}

fn has_bytes(path: &Path) -> bool {
    path.metadata().is_ok_and(|file| file.is_file() && file.len() > 0)
        || entries(path).any(|inner| has_bytes(&inner))
}

/// Returns once the command has begun to write.
fn started(shell: &Shell, line: &str) -> Child {
    let earlier = hidden(shell);
    let mut child = shell.command(line).spawn().unwrap();
    while !hidden(shell).iter().any(|path| !earlier.contains(path) && has_bytes(path)) {
        assert!(child.try_wait().unwrap().is_none(), "it ended before it wrote: {line}");
        std::thread::sleep(Duration::from_millis(1));
    }
    child
}

fn assert_failed(child: Child, cause: &str, line: &str) {
    let done = child.wait_with_output().unwrap();
    let errors = String::from_utf8_lossy(&done.stderr);
    assert!(done.status.code() == Some(2) && errors.contains(cause), "{line}: {errors}");
}

#[test]
fn a_signal_leaves_every_file_as_it_was_and_no_pile() {
    // Under `nohup` the command would inherit an ignored SIGHUP. A handler is not inherited.
    let heard = Arc::new(AtomicBool::new(false));
    signal_hook::flag::register(signal_hook::consts::SIGHUP, heard).unwrap();
    let shell = prepared(LONG);
    let before = visible(&shell.path("out"));
    for line in WRITERS {
        for signal in ["KILL", "KILL", "INT", "TERM", "HUP"] {
            let mut child = started(&shell, line);
            let kill = format!("kill -{signal} {}", child.id());
            assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
            if signal == "KILL" {
                assert_eq!(child.wait().unwrap().code(), None);
            } else {
                assert_failed(child, "interrupted", line);
            }
            assert_eq!(hidden(&shell).len(), usize::from(signal == "KILL"), "{signal}: {line}");
            assert!(visible(&shell.path("out")) == before, "{signal}: {line}");
        }
    }
}

#[test]
fn an_input_that_shrinks_while_it_is_read_changes_no_output() {
    for line in WRITERS {
        let shell = prepared(LONG);
        let mut expected = visible(&shell.path("out"));
        let child = started(&shell, line);
        set_len(&shell, 4096);
        assert_failed(child, "became shorter", line);
        expected.get_mut(&shell.path("out/in.safetensors")).unwrap().0 = 4096;
        assert!(visible(&shell.path("out")) == expected && hidden(&shell).is_empty(), "{line}");
    }
}

/// A limit on the size of files fails a write halfway, as a disk does that others have filled.
#[test]
fn a_disk_that_fills_up_leaves_every_file_as_it_was() {
    let shell = prepared(1 << 16);
    let before = visible(&shell.path("out"));
    for line in WRITERS {
        let script = format!("ulimit -f 8; exec \"$0\" {line}");
        let mut command = Command::new("sh");
        command.args(["-c", &script, env!("CARGO_BIN_EXE_weigh")]).current_dir(shell.path(""));
        let child = command.stderr(std::process::Stdio::piped()).spawn().unwrap();
        assert_failed(child, "too large", line);
        assert!(visible(&shell.path("out")) == before && hidden(&shell).is_empty(), "{line}");
    }
}

/// The current folder is never exchanged, so it goes the way that other systems always take.
#[test]
fn a_folder_is_replaced_without_an_exchange() {
    let shell = prepared(512);
    shell.write("out/old/run.log", "mine");
    let mut command = shell.command("convert ../in.safetensors ./ --force --max-shard-size 1");
    assert!(command.current_dir(shell.path("out/old")).output().unwrap().status.success());
    shell.run(0, "diff out/old out/in.safetensors");
    assert!(shell.read("out/old/run.log") == b"mine" && hidden(&shell).is_empty());
}
