//! Files that people really bring, in every format where each kind can occur.

use std::fs;

use weighbridge::{Model, Tensor, Type};

use crate::command::Shell;

const ENDINGS: [&str; 9] = ["safetensors", "gguf", "zt", "hrry", "trit", "npy", "npz", "pt", "bin"];
/// Those that are written and hold several tensors.
const WRITTEN: [&str; 6] = ["safetensors", "gguf", "zt", "hrry", "trit", "npz"];
const POINTER: &str = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 4915\n";

fn model(tensors: &[(&str, &[u64], f32)]) -> Model {
    let mut model = Model::new();
    for &(name, shape, first) in tensors {
        let values = (0..shape.iter().product()).map(|at: u64| first + at as f32);
        let bytes = Vec::from_iter(values.flat_map(f32::to_le_bytes));
        model.push(Tensor::new(name, Type::F32, shape, bytes).unwrap()).unwrap();
    }
    model
}

/// A folder with `m.ENDING` for each of [`WRITTEN`].
fn in_every_format() -> Shell {
    let (shell, model) = (Shell::new(), model(&[("a", &[64, 64], 1.0), ("b", &[64, 64], 2.0)]));
    WRITTEN.iter().for_each(|ending| shell.save(&model, &format!("m.{ending}")));
    shell
}

#[track_caller]
fn assert_says(text: &str, phrases: &[&str]) {
    assert!(phrases.iter().all(|phrase| text.contains(phrase)), "{phrases:?} in: {text}");
}

fn is_named_whatever_its_ending(cases: &[(&[u8], &[&str])]) {
    let shell = Shell::new();
    for (bytes, phrases) in cases {
        for name in ENDINGS.map(|ending| format!("x.{ending}")) {
            shell.write(&name, bytes);
            assert_says(&shell.run(2, &format!("ls {name}")).errors, phrases);
        }
        assert_says(&shell.pipe(1, "verify -", bytes).text, phrases);
    }
}

#[test]
fn git_lfs_pointers_in_place_of_weights_or_side_files() {
    let phrases = ["4915 bytes", "git lfs pull"];
    let (lf, crlf) = (POINTER.as_bytes(), POINTER.replace('\n', "\r\n"));
    is_named_whatever_its_ending(&[(lf, &phrases), (crlf.as_bytes(), &phrases)]);

    let shell = Shell::new();
    shell.run(0, "convert a.safetensors m/");
    shell.write("m/tokenizer.model", POINTER);
    assert_says(&shell.run(2, "convert m copy/").errors, &["tokenizer.model", "4915 bytes"]);
    shell.write("m/model.safetensors", POINTER);
    let errors = shell.run(2, "info m").errors;
    assert_says(&errors, &["2 files", "model.safetensors", "tokenizer.model", "git lfs pull"]);
}

#[test]
fn a_web_page_a_servers_error_or_an_empty_file() {
    let utf16 = Vec::from_iter("\u{feff}<html>".encode_utf16().flat_map(u16::to_le_bytes));
    is_named_whatever_its_ending(&[
        (b"<!DOCTYPE html>\n<html>", &["web page", "<!DOCTYPE html>"]),
        (&utf16, &["web page"]),
        (b"Invalid username or password.", &["server's error", "Invalid username"]),
        (b"", &["is empty"]),
        (&[0; 1000], &["nothing but zeros"]),
    ]);
}

#[test]
fn an_archive_an_older_format_or_a_flattened_link() {
    let tar = [&b"model.gguf"[..], &[0; 247], b"ustar\0"].concat();
    is_named_whatever_its_ending(&[
        (b"\x1f\x8b\x08\0\0\0\0\0\0\x03", &["gzip", "unpack"]),
        (&tar, &["tar archive"]),
        (b"tjgg\x03\0\0\0\0\x7d\0\0", &["before GGUF"]),
        (b"../../blobs/0123abcd", &["symbolic link", "cp -rL"]),
    ]);
}

#[test]
fn a_file_under_another_formats_name() {
    let shell = in_every_format();
    for (format, other) in WRITTEN.iter().zip(WRITTEN.iter().cycle().skip(1)) {
        shell.write(&format!("x.{other}"), shell.read(&format!("m.{format}")));
        let errors = shell.run(0, &format!("diff x.{other} m.{format}")).errors;
        assert_says(&errors, &["is named as", "but holds"]);
    }
}

#[test]
fn a_download_cut_short() {
    let shell = in_every_format();
    for ending in WRITTEN {
        let whole = shell.read(&format!("m.{ending}"));
        let len = whole.len() - 1000;
        shell.write(&format!("x.{ending}"), &whole[..len]);
        let errors = shell.run(2, &format!("convert x.{ending} out.zt")).errors;
        assert_says(&errors, &["cut short", &len.to_string(), "download or copy it again"]);
        // The others list their tensors at the end, which is what is missing.
        if ["safetensors", "gguf", "trit"].contains(&ending) {
            assert_says(&errors, &["tensor 'b'", &format!("{} bytes expected", whole.len())]);
        }
        assert!(!shell.path("out.zt").exists());
    }
}

#[test]
fn the_right_length_but_wrong_bytes() {
    let shell = in_every_format();
    for ending in WRITTEN {
        let mut bytes = shell.read(&format!("m.{ending}"));
        let at = bytes.windows(4).position(|value| value == 1234_f32.to_le_bytes()).unwrap();
        bytes[at..at + 4].fill(0xff);
        shell.write(&format!("x.{ending}"), bytes);
        if ["zt", "trit", "npz"].contains(&ending) {
            assert_says(&shell.run(1, &format!("verify x.{ending}")).text, &["fault"]);
        } else {
            let text = shell.run(0, &format!("verify x.{ending}")).text;
            assert_says(&text, &["content is unchecked", "tensor 'a'"]);
        }
    }
}

#[test]
fn bytes_after_the_last_tensor_of_a_safetensors_file() {
    let shell = Shell::new();
    let long = [shell.read("a.safetensors"), b"extra".into()].concat();
    fs::create_dir(shell.path("m")).unwrap();
    shell.write("m/model.safetensors", &long);
    for (code, line) in
        [(2, "ls m"), (2, "cat m/model.safetensors w"), (2, "convert m b.zt"), (1, "verify m")]
    {
        let output = shell.run(code, line);
        assert_says(&(output.text + &output.errors), &["5 trailing bytes"]);
    }
    assert_says(&shell.pipe(2, "ls -", &long).errors, &["5 trailing bytes"]);
}

#[test]
fn tied_weights() {
    let (shell, mut model) = (Shell::new(), model(&[("a", &[64, 64], 1.0)]));
    model.push(model.tensors()[0].renamed("head")).unwrap();
    shell.save(&model, "tied.zt");
    assert_says(&shell.run(0, "ls tied.zt").text, &["alias of a"]);
    for ending in WRITTEN {
        let errors = shell.run(0, &format!("convert tied.zt x.{ending} --no-sync")).errors;
        let is_kept = shell.run(0, &format!("ls x.{ending}")).text.contains("alias of a");
        assert_eq!((is_kept, errors.contains("copied: head")), (ending == "zt", ending != "zt"));
        shell.run(0, &format!("diff tied.zt x.{ending}"));
    }
}

#[test]
fn long_names_and_rank_5_going_to_gguf() {
    let (shell, name) = (Shell::new(), "n".repeat(64));
    shell.save(&model(&[(&name, &[2], 0.0)]), "long.safetensors");
    assert_says(&shell.run(0, "convert long.safetensors long.gguf").errors, &["llama.cpp"]);
    shell.run(0, "diff long.safetensors long.gguf");
    shell.save(&model(&[("deep", &[2, 1, 2, 1, 2], 0.0)]), "deep.safetensors");
    assert_says(
        &shell.run(2, "convert deep.safetensors deep.gguf").errors,
        &["'deep'", "llama.cpp"],
    );
}

#[test]
fn a_cast_that_overflows() {
    let shell = Shell::new();
    shell.save(&model(&[("w", &[2, 2], 70000.0)]), "big.safetensors");
    for line in [
        "convert big.safetensors b.gguf --dtype f16",
        "convert big.safetensors - --format safetensors --dtype f16",
        "cat big.safetensors w --as f16",
        "cat big.safetensors w --as f16 --slice 0 -o w.npy",
    ] {
        assert_says(&shell.run(2, line).errors, &["'w'", "f16"]);
    }
    assert!(!shell.path("b.gguf").exists() && !shell.path("w.npy").exists());
    assert_eq!(shell.run(0, "cat big.safetensors w --as bf16").errors, "");
}

#[test]
fn an_output_that_is_a_shard_or_a_side_file_of_the_input() {
    let shell = in_every_format();
    shell.run(0, "convert m.safetensors m/ --max-shard-size 20KB");
    shell.write("m/config.json", "{}");
    let [first, second] = [1, 2].map(|at| format!("m/model-0000{at}-of-00002.safetensors"));
    for (line, victim) in [
        ("convert FIRST OUT --force", &*second),
        ("meta FIRST --set a=b -o OUT --force", &second),
        ("cat FIRST a -o OUT --force", &second),
        ("cat m a -o OUT --force", "m/config.json"),
        ("convert m OUT --format zt --force", "m/config.json"),
        ("convert m OUT --format zt --force", "m/model.safetensors.index.json"),
    ] {
        let before = shell.read(victim);
        shell.run(2, &line.replace("FIRST", &first).replace("OUT", victim));
        assert_eq!(shell.read(victim), before, "{line}");
    }
}

#[test]
fn files_that_are_neither_weights_nor_side_files() {
    let shell = Shell::new();
    shell.run(0, "convert a.safetensors m/ --max-shard-size 1");
    fs::create_dir(shell.path("m/runs")).unwrap();
    for name in ["logo.png", "runs/1.log", "runs/2.log", ".gitattributes"] {
        shell.write(&format!("m/{name}"), "x");
    }
    assert_says(&shell.run(0, "convert m copy/").errors, &["tokenizer files: logo.png, runs/\n"]);
    assert_eq!(shell.run(0, "ls m").errors, "");
}

#[test]
#[cfg(unix)]
fn a_link_whose_target_is_gone() {
    let shell = Shell::new();
    fs::create_dir(shell.path("m")).unwrap();
    std::os::unix::fs::symlink("../blobs/gone", shell.path("m/model.safetensors")).unwrap();
    for source in ["m", "m/model.safetensors"] {
        assert_says(&shell.run(2, &format!("ls {source}")).errors, &["link to ../blobs/gone"]);
    }
}

#[test]
fn an_adapter_for_a_packed_bitnet_base_going_to_trit() {
    let shell = Shell::new();
    let mut base = model(&[("a.q_proj.weight_scale", &[1], 2.0)]);
    base.push(Tensor::new("a.q_proj.weight", Type::U8, &[1, 64], [0b0110_0100; 64]).unwrap())
        .unwrap();
    shell.save(&base, "m/");
    shell.write("m/config.json", r#"{"quantization_config": {"quant_method": "bitnet"}}"#);
    let [a, b] = ["A", "B"].map(|half| format!("base_model.model.a.q_proj.lora_{half}.weight"));
    shell.save(&model(&[(&a, &[1, 64], 0.0), (&b, &[4, 1], 0.0)]), "l/adapter_model.safetensors");
    shell.write("l/adapter_config.json", r#"{"peft_type": "LORA", "r": 1, "lora_alpha": 1}"#);
    let errors = shell.run(2, "convert m m.trit --lora l").errors;
    assert_says(&errors, &["a merge cannot write", "--dtype"]);
    shell.run(0, "convert m merged/ --lora l --dtype f32");
    shell.run(0, "convert merged m.trit");
}

#[test]
fn an_address_in_the_wrong_place_is_shown_without_its_secrets() {
    let shell = Shell::new();
    // None of these places takes an address, so nothing is requested.
    let places = [
        "cat a.gguf w -o ",
        "cat a.gguf w --output=",
        "cat a.gguf w --slice ",
        "cat a.gguf ",
        "ls https://127.0.0.1/y?key w ",
        "meta a.gguf -o b.gguf --set ",
        "convert a.gguf b.gguf --memory ",
        "meta a.gguf -o b.gguf --set-file template=",
    ];
    for (place, scheme) in places.into_iter().zip(["https", "HTTPS"].into_iter().cycle()) {
        let errors =
            shell.run(2, &format!("{place}{scheme}://me:hush@127.0.0.1/x?key=hush")).errors;
        assert!(errors.contains("://127.0.0.1/x") && !errors.contains("hush"), "{errors}");
    }
}

#[test]
fn fp8_without_any_scale_is_cast_with_a_note() {
    let shell = Shell::new();
    shell.run(0, "convert a.safetensors fp8.safetensors --dtype f8_e4m3");
    let errors = shell.run(0, "convert fp8.safetensors b.safetensors --dtype bf16").errors;
    assert!(errors.contains("no scale is stored or stated"), "{errors}");
}
