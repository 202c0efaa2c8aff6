//! Replacing what is there loses nobody's work, and opens it to nobody new.

use std::fs;
use std::ops::ControlFlow;
use std::path::Path;
use std::sync::Once;

use weighbridge::{ConvertOptions, Mix, Model, Plan, SetPlan, Type, Workers, convert, open};

use crate::support::{files_in, model_of, names, random, rule};

fn model(names: &[&str]) -> Model {
    model_of(names.iter().map(|name| random(name, Type::F32, &[4, 32])))
}

/// Options under which `meddle` happens while the output is being written.
fn meddling(meddle: impl Fn() + Send + Sync + 'static) -> ConvertOptions {
    let once = Once::new();
    ConvertOptions::new().workers(Workers::new().progress(move |_| {
        once.call_once(&meddle);
        ControlFlow::Continue(())
    }))
}

#[test]
fn of_two_changes_at_once_the_later_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("m.zt");
    convert(&model(&["a"]), &path, &ConvertOptions::new()).unwrap();
    let append = ConvertOptions::new().append(true);
    let late_append = Plan::new(&model(&["late"]), &path, &append).unwrap();
    let late_edit = Plan::new(&open(&path).unwrap(), &path, &ConvertOptions::new().in_place(true));
    convert(&model(&["b"]), &path, &append).unwrap();
    assert_eq!(rule(late_append.run()), "output.changed");
    assert_eq!(rule(late_edit.unwrap().run()), "output.changed");
    assert_eq!(names(&open(&path).unwrap()), ["a", "b"]);
    assert_eq!(files_in(folder.path()), ["m.zt"]);
}

#[test]
fn an_input_that_is_rewritten_meanwhile_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let source = folder.path().join("in.safetensors");
    convert(&model(&["a", "b"]), &source, &ConvertOptions::new()).unwrap();
    let file = fs::File::options().write(true).open(&source).unwrap();
    let options = meddling(move || file.set_modified(std::time::UNIX_EPOCH).unwrap());
    let outcome = convert(&open(&source).unwrap(), folder.path().join("out.gguf"), &options);
    assert_eq!(rule(outcome), "io.changed");
    assert_eq!(files_in(folder.path()), ["in.safetensors"]);
}

#[test]
fn a_set_is_published_whole_or_not_at_all() {
    let folder = tempfile::tempdir().unwrap();
    let theirs = folder.path().join("q4_0.gguf");
    let options = meddling(move || fs::write(&theirs, "theirs").unwrap());
    let pattern = folder.path().join("{quant}.gguf");
    let plan = SetPlan::new(&model(&["a"]), pattern, &[Mix::Q8_0, Mix::Q4_0], &options).unwrap();
    assert_eq!(rule(plan.run()), "output.exists");
    assert_eq!(files_in(folder.path()), ["q4_0.gguf"]);
}

#[test]
fn no_input_is_replaced() {
    let folder = tempfile::tempdir().unwrap();
    let (rules, tokenizer) = (folder.path().join("rules.gguf"), folder.path().join("tokenizer/"));
    fs::write(&rules, "mine").unwrap();
    fs::create_dir(&tokenizer).unwrap();
    fs::write(tokenizer.join("tokenizer.json"), "{}").unwrap();
    let force = ConvertOptions::new().force(true);
    let outcome = |to: &Path, options| convert(&model(&["a"]), to, &options);
    assert_eq!(rule(outcome(&rules, force.clone().protect(&rules))), "output.is_input");
    assert_eq!(rule(outcome(&tokenizer, force.tokenizer(&tokenizer))), "output.is_input");
}

#[cfg(unix)]
mod access {
    use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};

    use super::*;

    fn access(path: &Path) -> (u32, u32) {
        let found = path.metadata().unwrap();
        (found.mode() & 0o7777, found.gid())
    }

    /// Gives it another group too, if this user may.
    fn restrict(path: &Path, mode: u32) -> (u32, u32) {
        let _ = chown(path, None, Some(4242));
        fs::set_permissions(path, fs::Permissions::from_mode(mode)).unwrap();
        access(path)
    }

    #[test]
    fn a_replaced_file_keeps_its_mode_and_its_group() {
        let folder = tempfile::tempdir().unwrap();
        let (path, plain) = (folder.path().join("m.zt"), ConvertOptions::new());
        convert(&model(&["a", "b"]), &path, &plain).unwrap();
        let before = restrict(&path, 0o640);
        let (force, append) = (plain.clone().force(true), plain.clone().append(true));
        for options in [&force, &append, &force.clone().max_shard_size(1)] {
            let report = convert(&model(&["a", "b"]), &path, options).unwrap();
            report.files().for_each(|(file, _)| assert_eq!(access(file), before));
        }
    }

    #[test]
    fn a_folder_is_built_in_private_and_keeps_its_access() {
        let folder = tempfile::tempdir().unwrap();
        let (home, out) = (folder.path().to_owned(), folder.path().join("out/"));
        convert(&model(&["a"]), &out, &ConvertOptions::new()).unwrap();
        let before = restrict(&out, 0o2750);
        let options = meddling(move || {
            let hidden = files_in(&home).remove(0);
            assert_eq!(access(&home.join(&hidden)).0, 0o700, "{hidden}");
        });
        convert(&model(&["b"]), &out, &options.force(true)).unwrap();
        assert_eq!(access(&out), before);
    }

    #[test]
    fn a_pipe_without_a_reader_does_not_hold_a_stopped_run() {
        let folder = tempfile::tempdir().unwrap();
        let pipe = folder.path().join("pipe.gguf");
        assert!(std::process::Command::new("mkfifo").arg(&pipe).status().unwrap().success());
        let stopped = Workers::new().progress(|_| ControlFlow::Break(()));
        let error = convert(&model(&["a"]), &pipe, &ConvertOptions::new().workers(stopped));
        assert_eq!(error.unwrap_err().kind(), weighbridge::ErrorKind::Cancelled);
    }
}
