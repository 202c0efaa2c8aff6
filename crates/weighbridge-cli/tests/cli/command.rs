//! Running `weigh` in a folder of its own.

use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use tempfile::TempDir;
use weighbridge::{ConvertOptions, Model, Tensor, Type};

pub struct Shell(TempDir);

pub struct Output {
    pub bytes: Vec<u8>,
    pub text: String,
    pub errors: String,
}

impl Shell {
    /// A folder with `a.safetensors`, whose `w` counts from 0 over `[2, 32]`, and `a.gguf`, which
    /// also has keys.
    pub fn new() -> Self {
        let shell = Self(tempfile::tempdir().unwrap());
        let counting = Vec::from_iter((0..64_u8).flat_map(|value| f32::from(value).to_le_bytes()));
        let mut model = Model::new();
        model.push(Tensor::new("w", Type::F32, &[2, 32], counting).unwrap()).unwrap();
        model.push(Tensor::new("step", Type::I32, &[1], [7, 0, 0, 0]).unwrap()).unwrap();
        shell.save(&model, "a.safetensors");
        model.metadata_mut().set("layers", 30_u16);
        model.metadata_mut().set("template", "old");
        shell.save(&model, "a.gguf");
        shell
    }

    pub fn save(&self, model: &Model, name: &str) {
        weighbridge::convert(model, self.path(name), &ConvertOptions::new().sync(false)).unwrap();
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        std::fs::read(self.path(name)).unwrap()
    }

    pub fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        std::fs::write(self.path(name), bytes).unwrap();
    }

    /// The command for `line`, which is split at its spaces.
    pub fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_weigh"));
        command.args(line.split(' ')).current_dir(self.0.path());
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    #[track_caller]
    pub fn run(&self, code: i32, line: &str) -> Output {
        self.pipe(code, line, &[])
    }

    #[track_caller]
    pub fn pipe(&self, code: i32, line: &str, input: &[u8]) -> Output {
        let mut child = self.command(line).spawn().unwrap();
        child.stdin.take().unwrap().write_all(input).unwrap();
        let done = child.wait_with_output().unwrap();
        let [text, errors] =
            [&done.stdout, &done.stderr].map(|bytes| String::from_utf8_lossy(bytes).into_owned());
        assert_eq!(done.status.code(), Some(code), "weigh {line}\n{text}{errors}");
        Output { bytes: done.stdout, text, errors }
    }

    #[track_caller]
    pub fn json(&self, code: i32, line: &str) -> serde_json::Value {
        serde_json::from_slice(&self.run(code, &format!("{line} --json")).bytes).unwrap()
    }
}
