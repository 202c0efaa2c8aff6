//! Files that released versions wrote, which every later version must open whole.
//!
//! Each folder of `tests/golden` is one release's set. Its `contents.txt` says what each file held
//! when it was written. Neither is ever changed; a release that writes anything new adds a set.

mod write;

use std::fmt::Write;
use std::fs;
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};
use weighbridge::{Format, Metadata, Model, Tensor, Workers};

const SETS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/golden");
const CONTENTS: &str = "contents.txt";
const HEADING: &str = "== ";

fn hash(bytes: &[u8]) -> String {
    Sha256::digest(bytes)[..8].iter().map(|byte| format!("{byte:02x}")).collect()
}

fn describe_keys(keys: &Metadata, indent: &str, text: &mut String) {
    for (key, value) in keys.iter() {
        let items = value.as_array().map_or(vec![value.clone()], |array| array.iter().collect());
        let items = Vec::from_iter(items.iter().map(|item| item.to_string())).join(", ");
        writeln!(text, "{indent}key {key} {} {items:?}", value.type_name()).unwrap();
    }
}

fn describe_tensor(tensor: &Tensor, indent: &str, text: &mut String) {
    let (name, storage, shape) = (tensor.name(), tensor.storage(), tensor.shape());
    write!(text, "{indent}tensor {name:?} {storage} {shape:?}").unwrap();
    for part in tensor.parts() {
        write!(text, " {}={}", part.role(), hash(&part.to_vec().unwrap())).unwrap();
    }
    // Private types and layouts have bytes but no values.
    if let Ok(values) = tensor.to_f32() {
        let one_nan = values.iter().map(|value| if value.is_nan() { f32::NAN } else { *value });
        let bytes = Vec::from_iter(one_nan.flat_map(f32::to_le_bytes));
        write!(text, " decoded={}", hash(&bytes)).unwrap();
    }
    text.push('\n');
    let indent = format!("{indent}  ");
    describe_keys(tensor.attributes(), &indent, text);
    tensor.members().iter().for_each(|member| describe_tensor(member, &indent, text));
}

fn describe(model: &Model) -> String {
    let mut text = String::new();
    model.tensors().iter().for_each(|tensor| describe_tensor(tensor, "", &mut text));
    describe_keys(model.metadata(), "", &mut text);
    for file in model.side_files() {
        writeln!(text, "file {} {}", file.name(), hash(&file.read().unwrap())).unwrap();
    }
    text
}

/// Opens an entry of a set, with all that it holds, and checks it.
fn opened(set: &Path, name: &str) -> Model {
    let model = weighbridge::open(set.join(name)).unwrap();
    let faults = weighbridge::verify(&model, &Workers::new()).unwrap().faults;
    assert!(faults.is_empty(), "{name}: {faults:?}");
    model.with_training_state().unwrap()
}

#[test]
fn every_released_file_opens_as_it_was_written() {
    let mut formats = Vec::new();
    for set in fs::read_dir(SETS).unwrap().map(|entry| entry.unwrap().path()) {
        let contents = fs::read_to_string(set.join(CONTENTS)).unwrap();
        for entry in contents.split(&format!("\n{HEADING}")).skip(1) {
            let (name, expected) = entry.split_once('\n').unwrap();
            let model = opened(&set, name);
            assert_eq!(describe(&model), expected, "{name} of {}", set.display());
            formats.extend(model.format());
        }
    }
    for format in write::FORMATS.map(|(format, _)| format).into_iter().chain([Format::FUCINA]) {
        assert!(formats.contains(&format), "no golden file is {format}");
    }
}

/// With `NEW_GOLDEN_SET=NAME`, the set is kept as `tests/golden/NAME`.
#[test]
fn a_new_set_holds_what_was_put_into_it() {
    let scratch = tempfile::tempdir().unwrap();
    let home = match std::env::var_os("NEW_GOLDEN_SET") {
        Some(name) => PathBuf::from(SETS).join(name),
        None => scratch.path().join("set"),
    };
    fs::create_dir(&home).expect("a set is never written twice");
    let mut contents = format!("Written by weighbridge {}.\n", env!("CARGO_PKG_VERSION"));
    for (name, source) in write::set(&home) {
        let model = opened(&home, &name);
        let source = source.tensors().iter();
        for (tensor, values) in source.filter_map(|tensor| Some((tensor, tensor.to_f32().ok()?))) {
            let back = model.tensor(tensor.name()).unwrap().to_f32().unwrap();
            let is_same = |(a, b): (&f32, &f32)| a == b || a.is_nan() && b.is_nan();
            let are_same = back.len() == values.len() && back.iter().zip(&values).all(is_same);
            assert!(are_same, "{} of {name}", tensor.name());
        }
        write!(contents, "\n{HEADING}{name}\n{}", describe(&model)).unwrap();
    }
    fs::write(home.join(CONTENTS), contents).unwrap();
}
