//! Folders, indexes, shards, and files that are not what their names say.

use std::fs;
use std::path::{Path, PathBuf};

use tempfile::TempDir;
use weighbridge::{ConvertOptions, ErrorKind, Format, Model, SideFile, Type, convert, open};

use crate::support::*;

const SHARDS: [&str; 3] = [
    "model-00001-of-00003.safetensors",
    "model-00002-of-00003.safetensors",
    "model-00003-of-00003.safetensors",
];
const INDEX: &str = "model.safetensors.index.json";

fn sample() -> Model {
    let mut model = model_of(["a", "b", "c"].map(|name| random(name, Type::F32, &[4, 64])));
    model.metadata_mut().set("name", "sample");
    model
}

fn sharded(destination: &str) -> TempDir {
    let home = tempfile::tempdir().unwrap();
    convert(&sample(), home.path().join(destination), &ConvertOptions::new().max_shard_size(2000))
        .unwrap();
    home
}

fn sharded_folder() -> (TempDir, PathBuf) {
    let home = sharded("m/");
    let folder = home.path().join("m");
    fs::write(folder.join("config.json"), "\u{feff}{}\r\n").unwrap();
    (home, folder)
}

fn edit_index(folder: &Path, from: &str, to: &str) {
    let text = fs::read_to_string(folder.join(INDEX)).unwrap();
    assert!(text.contains(from));
    fs::write(folder.join(INDEX), text.replace(from, to)).unwrap();
}

#[test]
fn a_folder_its_index_and_any_shard_open_the_whole_model() {
    let (_home, folder) = sharded_folder();
    assert_eq!(files_in(&folder), [&["config.json"], &SHARDS[..], &[INDEX]].concat());
    assert!(SHARDS.iter().all(|shard| folder.join(shard).metadata().unwrap().len() <= 2000));
    for source in ["", INDEX, SHARDS[1]] {
        let model = open(folder.join(source)).unwrap();
        assert_eq!(names(&model), ["a", "b", "c"]);
        assert_eq!(data(&model, "c"), data(&sample(), "c"));
        assert_eq!(model.metadata().get("format").unwrap().as_str(), Some("pt"));
        let config = model.side_files().iter().find(|file| file.name() == "config.json");
        assert_eq!(config.unwrap().read().unwrap(), "\u{feff}{}\r\n".as_bytes());
    }
    fs::remove_file(folder.join(INDEX)).unwrap();
    assert_eq!(names(&open(&folder).unwrap()), ["a", "b", "c"]);
}

#[test]
fn a_named_file_is_lone() {
    let (_home, folder) = sharded_folder();
    fs::copy(folder.join(SHARDS[0]), folder.join("one.safetensors")).unwrap();
    let model = open(folder.join("one.safetensors")).unwrap();
    assert_eq!((names(&model), model.side_files().len()), (vec!["a"], 0));
}

#[test]
fn twins_are_left_out_by_name_and_apple_doubles_skipped() {
    let (_home, folder) = sharded_folder();
    for twin in
        ["consolidated.safetensors", "pytorch_model.bin", "._model.safetensors", "._config.json"]
    {
        fs::write(folder.join(twin), "x").unwrap();
    }
    let model = open(&folder).unwrap();
    assert!(model.notes()[0].ends_with("left out: consolidated.safetensors, pytorch_model.bin"));
    assert_eq!(Vec::from_iter(model.side_files().iter().map(SideFile::name)), ["config.json"]);
}

#[test]
fn whole_weights_outrank_an_index_that_does_not_name_them() {
    let (_home, folder) = sharded_folder();
    let tuned = model_of([random("tuned", Type::F32, &[1])]);
    fs::write(folder.join("model.safetensors"), bytes_of(&tuned, Format::SAFETENSORS)).unwrap();
    let model = open(&folder).unwrap();
    assert!(names(&model) == ["tuned"] && model.notes()[0].contains(SHARDS[0]));

    fs::rename(folder.join(SHARDS[0]), folder.join("model.safetensors")).unwrap();
    edit_index(&folder, SHARDS[0], "model.safetensors");
    assert_eq!(data(&open(&folder).unwrap(), "c"), data(&sample(), "c"));
}

#[test]
fn an_index_is_not_replaced_in_place_by_its_only_shard() {
    let home = tempfile::tempdir().unwrap();
    convert(&sample(), home.path().join(""), &ConvertOptions::new()).unwrap();
    let (index, text) = (home.path().join(INDEX), r#"{"weight_map": {"a": "model.safetensors"}}"#);
    fs::write(&index, text).unwrap();
    let options = ConvertOptions::new().format(Format::SAFETENSORS).in_place(true);
    let error = convert(&open(&index).unwrap(), &index, &options).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidArgument);
    assert_eq!(fs::read_to_string(index).unwrap(), text);
}

#[test]
fn an_index_is_held_to_its_shards() {
    let broken = |from: &str, to: &str| {
        let (_home, folder) = sharded_folder();
        edit_index(&folder, from, to);
        open(&folder)
    };
    assert_eq!(rule(broken("\"b\":", "\"x\":")), "index.missing_tensor");
    assert_eq!(rule(broken(SHARDS[1], "../elsewhere.safetensors")), "index.path");
    assert_eq!(rule(broken(SHARDS[1], "/etc/hostname")), "index.path");
    assert_eq!(broken(SHARDS[1], "absent.safetensors").unwrap_err().kind(), ErrorKind::NotFound);

    let (_home, folder) = sharded_folder();
    let extra = model_of([random("a", Type::F32, &[4, 64]), random("extra", Type::F32, &[1])]);
    fs::write(folder.join(SHARDS[0]), bytes_of(&extra, Format::SAFETENSORS)).unwrap();
    let model = open(&folder).unwrap();
    assert!(
        model.get("extra").is_some() && model.notes()[0].ends_with("does not list there: extra")
    );
}

#[test]
fn all_lfs_pointers_of_a_folder_are_listed() {
    let (_home, folder) = sharded_folder();
    for shard in &SHARDS[1..] {
        fs::write(
            folder.join(shard),
            "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 4915\n",
        )
        .unwrap();
    }
    let text = open(&folder).unwrap_err().to_string();
    assert!(
        [SHARDS[1], SHARDS[2], "4915 bytes", "git lfs pull"].iter().all(|part| text.contains(part)),
        "{text}"
    );
}

#[test]
fn what_is_no_model_is_named_and_content_beats_the_extension() {
    assert_eq!(rule(open_named("a.gguf", b"\n<!DOCTYPE html><html>")), "open.web_page");
    assert_eq!(rule(open_named("a.safetensors", br#"{"error":"Entry not found"}"#)), "open.text");
    assert_eq!(rule(open_named("a.dat", &[1; 99])), "open.format");
    let model = open_named("a.safetensors", &bytes_of(&sample(), Format::GGUF)).unwrap();
    assert!(model.format() == Some(Format::GGUF) && model.notes()[0].ends_with("but holds gguf"));

    let home = tempfile::tempdir().unwrap();
    assert_eq!(rule(open(home.path())), "open.no_weights");
    for name in ["a.gguf", "b.gguf"] {
        convert(&sample(), home.path().join(name), &ConvertOptions::new()).unwrap();
    }
    assert_eq!(rule(open(home.path())), "open.several_models");
}

#[test]
fn a_split_gguf_joins_into_the_single_file() {
    let home = sharded("m.gguf");
    let part = |number: u8| home.path().join(format!("m-0000{number}-of-00003.gguf"));
    for source in [part(1), part(3), home.path().into()] {
        assert_eq!(
            bytes_of(&open(source).unwrap(), Format::GGUF),
            bytes_of(&sample(), Format::GGUF)
        );
    }
    assert_eq!(rule(open_bytes(fs::read(part(1)).unwrap())), "gguf.split");
    fs::copy(part(2), part(3)).unwrap();
    assert_eq!(rule(open(part(1))), "gguf.split");
    fs::remove_file(part(3)).unwrap();
    assert_eq!(open(part(1)).unwrap_err().file(), part(3).to_str());
}

#[test]
#[cfg(unix)]
fn a_folder_of_symbolic_links_is_read() {
    let (home, folder) = sharded_folder();
    let links = home.path().join("links");
    fs::create_dir(&links).unwrap();
    for name in files_in(&folder) {
        std::os::unix::fs::symlink(folder.join(&name), links.join(&name)).unwrap();
    }
    let model = open(links).unwrap();
    assert_eq!((model.tensors().len(), model.side_files().len()), (3, 1));
}
