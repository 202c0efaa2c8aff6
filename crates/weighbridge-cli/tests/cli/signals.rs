//! Signals while the output is a named pipe, and under `nohup`.
#![cfg(unix)]

use std::io::Read;
use std::process::{Child, Command};
use std::time::Duration;

use weighbridge::{Model, Tensor, Type};

use crate::command::Shell;

fn signal(child: &Child, name: &str) {
    let kill = format!("kill -{name} {}", child.id());
    assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
}

#[test]
fn one_signal_ends_a_run_whose_pipe_is_not_read() {
    let shell = Shell::new();
    let mut model = Model::new();
    model.push(Tensor::new("w", Type::I8, &[1 << 21], vec![1; 1 << 21]).unwrap()).unwrap();
    shell.save(&model, "big.gguf");
    assert!(Command::new("mkfifo").arg(shell.path("p")).status().unwrap().success());
    let lines = ["convert big.gguf p --format gguf --force", "cat big.gguf w -o p --force"];
    for (line, has_reader) in lines.into_iter().flat_map(|line| [(line, false), (line, true)]) {
        let mut child = shell.command(line).spawn().unwrap();
        // A reader that takes one byte and then stalls.
        let mut reader = has_reader.then(|| std::fs::File::open(shell.path("p")).unwrap());
        reader.iter_mut().for_each(|reader| reader.read_exact(&mut [0]).unwrap());
        std::thread::sleep(Duration::from_millis(200));
        assert!(child.try_wait().unwrap().is_none(), "{line}");
        signal(&child, "TERM");
        let ended = (0..3000).find_map(|_| {
            std::thread::sleep(Duration::from_millis(10));
            child.try_wait().unwrap()
        });
        let _ = (child.kill(), child.wait());
        assert!(ended.is_some_and(|status| !status.success()), "{line}");
    }
}

#[test]
fn a_hangup_that_is_ignored_stays_ignored() {
    let shell = Shell::new();
    let mut model = Model::new();
    model.push(Tensor::new("w", Type::F32, &[1 << 21], vec![0; 1 << 23]).unwrap()).unwrap();
    shell.save(&model, "big.gguf");
    let script = "trap '' HUP; echo; exec \"$0\" convert -q big.gguf b.zt --dtype f16";
    let mut command = Command::new("sh");
    command.args(["-c", script, env!("CARGO_BIN_EXE_weigh")]).current_dir(shell.path(""));
    let mut child = command.stdout(std::process::Stdio::piped()).spawn().unwrap();
    child.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    while child.try_wait().unwrap().is_none() {
        signal(&child, "HUP");
    }
    assert!(child.wait().unwrap().success() && shell.path("b.zt").exists());
}
