//! `info`, `ls`, `cat`, `verify`, `diff`, `stats` and `meta`.

use serde_json::json;
use weighbridge::{Model, Tensor, Type};

use crate::command::Shell;

fn floats(bytes: &[u8]) -> Vec<f32> {
    bytes.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect()
}

#[test]
fn ls_and_info_report_what_is_stored() {
    let shell = Shell::new();
    let w = json!({"tensors": [{"name": "w", "type": "f32", "shape": [2, 32], "bytes": 256}]});
    assert_eq!(shell.json(0, "ls a.gguf w"), w);
    assert_eq!(shell.json(0, "ls a.safetensors ?"), w);
    let info = shell.json(0, "info a.gguf");
    assert_eq!(
        [&info["format"], &info["weights"], &info["bits_per_weight"]],
        [&json!("gguf"), &json!(65), &json!(32.0)]
    );
    assert!(shell.pipe(0, "ls -", &shell.read("a.gguf")).text.contains("[2, 32]"));
    assert!(shell.run(2, "ls absent.gguf").errors.starts_with("error: absent.gguf: "));
}

#[test]
fn cat_gives_bytes_values_and_slices() {
    let shell = Shell::new();
    assert_eq!(shell.run(0, "cat a.gguf step").bytes, [7, 0, 0, 0]);
    assert_eq!(floats(&shell.run(0, "cat a.gguf step --as f32").bytes), [7.0]);
    assert_eq!(floats(&shell.run(0, "cat a.gguf w --slice :,1:3").bytes), [1.0, 2.0, 33.0, 34.0]);
    assert_eq!(floats(&shell.run(0, "cat a.gguf w --slice -1,-1:").bytes), [63.0]);
    for wrong in
        ["absent", "w --slice 0:3", "w --slice x", "w --slice 0,0,0", "w -o a.gguf --force"]
    {
        assert!(shell.run(2, &format!("cat a.gguf {wrong}")).bytes.is_empty());
    }
}

#[test]
fn text_from_a_file_cannot_steer_the_terminal() {
    let (shell, name) = (Shell::new(), "a\x1b[2J\u{9b}\u{202e}\nb");
    let mut model = Model::new();
    model.push(Tensor::new(name, Type::F32, &[1], f32::NAN.to_le_bytes()).unwrap()).unwrap();
    model.metadata_mut().set(name, name);
    model.metadata_mut().set("general.architecture", name);
    shell.save(&model, "b.gguf");
    shell.write("cut.gguf", &shell.read("b.gguf")[..shell.read("b.gguf").len() - 30]);
    let lines = [
        (0, "ls b.gguf"),
        (0, "info b.gguf"),
        (0, "meta b.gguf"),
        (0, "stats b.gguf"),
        (0, "verify b.gguf"),
        (1, "diff a.gguf b.gguf"),
        (0, "convert b.gguf c.zt --dry-run"),
        (2, "ls cut.gguf"),
    ];
    for (code, line) in lines {
        for flags in ["", " --json"] {
            let output = shell.run(code, &format!("{line}{flags}"));
            let all = output.text + &output.errors;
            assert!(
                all.contains("[2J")
                    && !all.contains(['\x1b', '\u{9b}', '\u{202e}'])
                    && !all.contains("\nb"),
                "{all:?}"
            );
        }
    }
    assert_eq!(shell.json(0, "ls b.gguf")["tensors"][0]["name"], name);
}

#[test]
fn a_closed_pipe_is_no_failure() {
    let shell = Shell::new();
    for (line, code) in
        [("ls -", 0), ("cat - w", 0), ("convert - - --format gguf", 0), ("diff - a.safetensors", 1)]
    {
        let mut child = shell.command(&format!("{line} --quiet")).spawn().unwrap();
        drop(child.stdout.take());
        std::io::Write::write_all(&mut child.stdin.take().unwrap(), &shell.read("a.gguf")).unwrap();
        let done = child.wait_with_output().unwrap();
        assert_eq!((done.status.code(), done.stderr), (Some(code), vec![]), "{line}");
    }
}

#[test]
fn verify_tells_a_wrong_file_from_one_that_it_cannot_read() {
    let shell = Shell::new();
    assert_eq!(shell.json(0, "verify a.gguf")["content_checked"], false);
    shell.write("cut.gguf", &shell.read("a.gguf")[..200]);
    assert_eq!(shell.json(1, "verify cut.gguf")["faults"][0]["tensor"], "w");
    shell.write("newer.gguf", b"GGUF\x09\0\0\0");
    assert_eq!(shell.json(1, "verify newer.gguf")["faults"][0]["rule"], "gguf.version");
    shell.write("other", [1; 50]);
    shell.run(1, "verify other");
    shell.run(2, "verify absent");
}

#[test]
fn diff_answers_by_its_exit_code() {
    let shell = Shell::new();
    shell.run(0, "convert a.gguf b.zt --dtype bf16");
    assert_eq!(
        shell.run(0, "diff a.gguf b.zt").text,
        "same: 2 tensors equal, 1 of them stored differently\n"
    );
    shell.run(0, "convert a.gguf c.safetensors --dtype f8_e4m3");
    let changed = &shell.json(1, "diff a.gguf c.safetensors")["changed"][0];
    assert_eq!([&changed["name"], &changed["max_error"]], [&json!("w"), &json!(2.0)]);
    assert_eq!(
        shell.json(1, "diff a.safetensors a.gguf")["keys"][0]["after"],
        json!({"type": "u16", "value": 30})
    );
}

#[test]
fn stats_are_reported_for_the_tensors_asked_for() {
    let stats = Shell::new().json(0, "stats a.gguf w");
    let [only] = &stats["tensors"].as_array().unwrap()[..] else { panic!("{stats}") };
    assert_eq!(
        [&only["max"], &only["mean"], &only["zeros"]],
        [&json!(63.0), &json!(31.5), &json!(1)]
    );
    assert_eq!(only["histogram"], json!(vec![4; 16]));
}

#[test]
fn meta_changes_keys_and_keeps_types_order_and_tensors() {
    let (shell, template) = (Shell::new(), "{{ 'é' }}\n");
    let original = shell.read("a.gguf");
    shell.write("t.jinja", template);
    shell.run(
        0,
        "meta a.gguf --set layers=31 --set ids:[i32]=[1,-2] --set-file template=t.jinja -o b.gguf",
    );
    let keys = json!({"keys": [
        {"key": "layers", "type": "u16", "value": 31},
        {"key": "template", "type": "string", "value": template},
        {"key": "ids", "type": "[i32]", "value": [1, -2]},
    ]});
    assert_eq!(shell.json(0, "meta b.gguf"), keys);
    assert_eq!(shell.run(0, "meta b.gguf template").text, template);
    shell.run(0, "meta b.gguf --set layers=30 --set template=old --unset ids --in-place");
    assert_eq!(shell.read("b.gguf"), original);

    for wrong in [
        "absent",
        "--set a=b",
        "--in-place",
        "--set layers=70000 --in-place",
        "--set a:u7=1 --in-place",
        "--set a:f32=1e60 --in-place",
        "--set split.count:u16=3 --in-place",
        "--set a=b -o b.npz",
        "--unset absent --in-place",
        "--set a=b -o a.gguf --force",
    ] {
        shell.run(2, &format!("meta a.gguf {wrong}"));
    }
    assert_eq!(shell.read("a.gguf"), original);
}

#[test]
fn completions_and_the_man_page_have_every_command_and_flag() {
    let shell = Shell::new();
    let page = shell.run(0, "man").text.replace("\\-", "-");
    let scripts = ["bash", "zsh", "fish"].map(|name| shell.run(0, &format!("completions {name}")));
    for command in ["convert", "cat", "export-gguf", "meta"] {
        assert!(page.contains(&format!(".SH \"WEIGH {}\"", command.to_uppercase())));
        let help = shell.run(0, &format!("{command} -h")).text;
        let flags = help.lines().filter_map(|line| line.trim_start().strip_prefix("--"));
        let flags = Vec::from_iter(flags.filter_map(|rest| rest.split([' ', '[']).next()));
        assert!(flags.len() > 3, "{help}");
        for flag in flags {
            assert!(page.contains(&format!("--{flag}")), "{flag}");
            assert!(scripts.iter().all(|script| script.text.contains(flag)), "{flag}");
        }
    }
    shell.run(2, "completions nosuchshell");
}
